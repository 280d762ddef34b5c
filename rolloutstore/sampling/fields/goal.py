"""Goals for goal-conditioned RL: a row of the same step, of a later one, or of any."""

import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np

from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Flags, Indices
from rolloutstore.kernel.draw import locate
from rolloutstore.sampling.fields.field import FormattedReader
from rolloutstore.sampling.fields.reader import BOOL, INT64, Arrays, Cursor, Need, Outputs, Reader
from rolloutstore.sampling.fields.row_format import FormattedField
from rolloutstore.sampling.placement import Geometry
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

_USUAL_SHARES = {"current": 0.2, "future": 0.5, "random": 0.3}


@dataclass(frozen=True, repr=False)
class Goal(FormattedField):
    """One row for each window: of its first learning step, of a later step of the episode, or of any step of the view.

    `current`, `future` and `random` are the shares of those, and sum to 1. One that is left out is 0; without any,
    they are 0.2, 0.5 and 0.3. Later offsets start at 1, are geometric with `discount`, or uniform if that is None,
    and stop at the column's last row. Goals with the same `key` share a draw. Also serves `<name>/offset`, the
    steps ahead or -1 if random, and `<name>/reached`, whether the goal is that very step.

    >>> relabelled = rs.Windows(store, fields={"obs": "obs", "goal": rs.Goal("obs", future=1.0, discount=0.99)})
    """

    column: str = "obs"
    _: KW_ONLY
    current: float | None = None
    future: float | None = None
    random: float | None = None
    discount: float | None = 0.99
    key: str | None = None

    def __post_init__(self) -> None:
        given = {name: getattr(self, name) for name in _USUAL_SHARES if getattr(self, name) is not None}
        shares = {name: number_between(name, (given or _USUAL_SHARES).get(name, 0), 0, 1) for name in _USUAL_SHARES}
        if not math.isclose(sum(shares.values()), 1, abs_tol=1e-6):
            raise ArgumentError(f"A Goal's shares must sum to 1, but they are {shares}.")
        vars(self).update(shares)
        if self.discount is not None and number_between("discount", self.discount, 0, 1) == 1:
            raise ArgumentError("discount must be below 1. For uniform offsets, pass discount=None.")
        if not isinstance(self.key, str | None):
            raise ArgumentError(f"key must be a string, not {self.key!r:.60}.")
        super().__post_init__()

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        if geometry.join:
            raise ArgumentError("A Goal needs each window to lie in one episode. Make the windows with join=False.")
        return _GoalReader(store, name, self, geometry.burn_in)


class _Drawn(NamedTuple):
    episodes: Indices
    t: Indices
    offsets: Indices
    reached: Flags


class _GoalReader(FormattedReader):
    def __init__(self, store: ReadOnlyStore, name: str, goal: Goal, burn_in: int) -> None:
        super().__init__(store, name, goal.column, goal)
        self._goal, self._burn_in, self._ids = goal, burn_in, snapshot_of(store).ids
        self._purpose = f"goal named {name}" if goal.key is None else f"goal with key {goal.key}"
        rules = (goal.current, goal.future, goal.discount, self._view.column.final)
        self.shared_draws = {f"key={goal.key!r}": rules} if goal.key is not None else {}

    def outputs(self, span: int) -> Outputs:
        name = self._name
        return {name: (self._shape, self._format.dtype), f"{name}/offset": ((), INT64), f"{name}/reached": ((), BOOL)}

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        episodes, t, _, _ = self._draw(cursor)
        yield self._view, episodes, t - self._back.max(), t

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        if self._purpose not in cursor.shared:
            cursor.shared[self._purpose] = self._draw(cursor)
        episodes, t, out[f"{self._name}/offset"][...], out[f"{self._name}/reached"][...] = cursor.shared[self._purpose]
        if self._field.stack:
            episodes, t = episodes[:, None], self._stacked(t)
        self._read(self._view, episodes, t, None, out[self._name], self._format.draws(self._name, cursor))

    def _draw(self, cursor: Cursor) -> _Drawn:
        goal, lengths = self._goal, cursor.lengths.take(cursor.episodes)
        kinds, fractions = cursor.noise.uniform(self._purpose, len(lengths), 2).T
        now = cursor.starts + self._burn_in
        if not cursor.is_simple:
            now = np.clip(now, 0, lengths - 1)
        room = lengths - (not self._view.column.final) - now
        if goal.discount is None:
            beyond_next = fractions * room
        else:
            beyond_next = np.log(1 - fractions) / (math.log(goal.discount) if goal.discount else -math.inf)
        offsets = np.minimum(beyond_next.astype(np.int64) + 1, room)
        offsets *= kinds >= (goal.current or 0)
        episodes, t, reached = cursor.episodes, now + offsets, offsets == 0
        if goal.random:
            anywhere = np.flatnonzero(kinds >= 1 - goal.random)
            steps = (fractions[anywhere] * cursor.step_bounds[-1]).astype(np.int64)
            owners = locate(cursor.step_bounds, steps)
            steps -= cursor.step_bounds.take(owners)
            reached[anywhere] = (steps == now[anywhere]) & (self._ids[owners] == self._ids[episodes[anywhere]])
            episodes = episodes.copy()
            episodes[anywhere], t[anywhere], offsets[anywhere] = owners, steps, -1
        return _Drawn(episodes, t, offsets, reached)
