"""Windows' priorities: how per-step values become one, and the table that holds them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import as_array
from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.format.schema import is_one_number
from rolloutstore.format.storage import slices
from rolloutstore.indices import Flags, Floats, Indices, expand_runs, find_ids
from rolloutstore.kernel.draw import SumTree, locate
from rolloutstore.sampling.fields.field import episode_values, value_columns
from rolloutstore.sampling.schedule import check_distinct_episodes
from rolloutstore.sampling.source import WindowSource

_LARGEST = 1e150  # sums and powers of these stay finite


def check_priorities(priorities: Floats, what: str) -> float:
    """Returns the largest."""
    largest = float(priorities.max(initial=0))
    if not (largest < _LARGEST and priorities.min(initial=0) >= 0):
        bad = priorities[~((priorities >= 0) & (priorities < _LARGEST))][0]
        shown = "NaN" if np.isnan(bad) else bad
        advice = "Pass errors as their abs()." if -_LARGEST < bad < 0 else "Look for where it was computed."
        raise ArgumentError(f"{what} must be finite and not negative, but one is {shown}. {advice}")
    return largest


def of_errors(values: NDArray[Any], learn: Flags, eta: float | None) -> Floats:
    """[batch, time] values to [batch] priorities. Rows that are not learned do not count, even if NaN."""
    magnitudes = np.where(learn, np.abs(values, dtype=np.float64), 0)
    if eta is None:
        first: Floats = magnitudes[np.arange(len(learn)), learn.argmax(axis=1)]
        return first
    with np.errstate(invalid="ignore"):
        mixed: Floats = eta * magnitudes.max(axis=1) + (1 - eta) * magnitudes.sum(axis=1) / np.maximum(learn.sum(1), 1)
    return mixed


def _stored_priorities(windows: WindowSource, indices: Indices, name: str, eta: float | None, default: float) -> Floats:
    """From a step column or a per-episode value. Windows of episodes that lack the column get `default`."""
    store, geometry = windows.store, windows.geometry
    columns = {**value_columns(store), **store.schema}
    if name not in columns:
        raise unknown_column(name, columns)
    if not is_one_number(columns[name]):
        raise ArgumentError(f"{name!r} is {columns[name]}. Priorities need one number a step or an episode.")
    if name not in store.schema:
        values = episode_values(store, name, awaited=True)[0].reshape(-1).astype(np.float64)
        if name in windows.snapshot.schema.values:
            values[~windows.snapshot.has(name)] = default
        priorities = values[windows.placement.locate(indices)[0]]
    else:
        rows = windows.snapshot.column(name)
        present, length = rows.present, geometry.length or int(windows.snapshot.lengths.max())
        priorities = np.empty(len(indices))
        for part in slices(len(indices), 16 * length):
            cursor = windows.cursor(indices[part], length)
            episodes, t, lengths = cursor.steps(geometry.burn_in)
            learn = (t >= 0) & (t < lengths - (0 if geometry.length else geometry.lookahead)) & present[episodes]
            mixed = of_errors(rows.read(episodes, t, learn).reshape(t.shape), learn, eta)
            priorities[part] = np.where(present[cursor.episodes], mixed, default)
    check_priorities(priorities, f"Priorities from {name!r}")
    return priorities


class PriorityTable:
    """The priority of each window. Window i is leaf `offset + i` of a sum tree.

    Spare leaves at the end let windows leave and enter at the cost of those alone.
    """

    def __init__(self, windows: WindowSource, alpha: float, column: str | None, eta: float | None) -> None:
        self._alpha, self._column, self._eta, self._largest = alpha, column, eta, 1.0
        check_distinct_episodes(windows, "Prioritized")
        self._adopt(windows)
        priorities = self._initial(windows, np.arange(len(windows)))
        if not priorities.any():
            raise ArgumentError(f"Every priority in {column!r} is 0, so nothing can be drawn. Add a floor.")
        self._build(priorities)

    @property
    def priorities(self) -> Floats:
        return self._leaves[self._offset : self._offset + self._count]

    @property
    def _spare(self) -> int:
        return self._tree.size - self._offset - self._count

    def draw(self, fractions: Floats) -> tuple[Indices, Floats]:
        """A window for each number in [0, 1), and its `priority ** alpha`."""
        if not self._tree.total > 0:
            raise ArgumentError("Every priority is 0, so nothing can be drawn. Add a small floor to the updates.")
        leaves = self._tree.draw(fractions)
        return leaves - self._offset, self._tree.weights.take(leaves)

    def update(self, ids: Indices, starts: Indices, priorities: Floats, largest: float) -> None:
        nearest = locate(self._sorted_ids, ids)
        indices = self.windows.placement.find(self._id_order.take(nearest), starts)
        known = (self._sorted_ids.take(nearest) == ids) & (indices >= 0)
        if not known.all():
            indices, priorities = indices[known], priorities[known]
            largest = float(priorities.max(initial=0))
        self._set(indices, np.ascontiguousarray(priorities))
        self._largest = max(self._largest, largest)

    def prepare_to_follow(self, windows: WindowSource) -> Callable[[], None]:
        """For the same windows over a later state of the store. This may raise; what it returns makes the change."""
        old = self.windows
        return self._carrying_over(windows, old.snapshot.ids, old.placement.counts, old)

    def state(self) -> dict[str, Any]:
        arrays = {
            "ids": self.windows.snapshot.ids,
            "counts": self.windows.placement.counts,
            "priorities": self.priorities,
        }
        numbers = {"largest": self._largest, "offset": self._offset, "spare": self._spare}
        return {**numbers, **{name: array.copy() for name, array in arrays.items()}}

    def restore(self, state: Mapping[str, Any], same_data: bool) -> None:
        priorities = as_array(state["priorities"], np.float64)
        check_priorities(priorities, "The state's priorities")
        self._build(priorities, state["offset"], state["spare"])
        self._largest = state["largest"]
        if not same_data:
            self._carrying_over(self.windows, as_array(state["ids"], np.int64), as_array(state["counts"], np.int64))()

    def _adopt(self, windows: WindowSource) -> None:
        self.windows, self._id_order = windows, np.argsort(windows.snapshot.ids, kind="stable")
        self._sorted_ids = windows.snapshot.ids[self._id_order]

    def _initial(self, windows: WindowSource, indices: Indices) -> Floats:
        if self._column is None:
            return np.full(len(indices), self._largest)
        priorities = _stored_priorities(windows, indices, self._column, self._eta, self._largest)
        self._largest = max(self._largest, float(priorities.max(initial=0)))
        return priorities

    def _build(self, priorities: Floats, offset: int = 0, spare: int = 0) -> None:
        self._offset, self._count = offset, len(priorities)
        self._leaves = np.concatenate([np.zeros(offset), priorities, np.zeros(spare)])
        self._tree = SumTree(self._weights(self._leaves))

    def _set(self, indices: Indices, priorities: Floats) -> None:
        leaves = indices + self._offset if self._offset else indices
        self._leaves[leaves] = priorities
        self._tree.set(leaves, self._weights(priorities))

    def _weights(self, priorities: Floats) -> Floats:
        return priorities**self._alpha if self._alpha else np.sign(priorities)  # 0 ** 0 would be 1

    def _carrying_over(
        self, windows: WindowSource, old_ids: Indices, old_counts: Indices, old: WindowSource | None = None
    ) -> Callable[[], None]:
        """From the leaves of the old episodes to those of `windows`. A window that both have keeps its priority."""
        counts, bounds = windows.placement.counts, windows.placement.bounds[:-1]
        before = find_ids(old_ids, windows.snapshot.ids)
        kept = (before >= 0) & (old_counts[before] == counts)
        marks, old_marks = windows.coverage.marks, old and old.coverage.marks
        if marks and old_marks and marks.revision != old_marks.revision:
            kept[:] = False  # as many windows may start elsewhere
        old_bounds = (np.cumsum(old_counts) - old_counts)[before[kept]]
        fresh = expand_runs(bounds[~kept], counts[~kept])
        entering, found = np.empty(len(fresh)), np.full(len(fresh), -1)
        if old is not None:  # an edit changes some of an episode's windows, and the others stay
            episodes, starts = windows.placement.locate(fresh)
            was_there = before[episodes] >= 0
            found[was_there] = old.placement.find(before[episodes[was_there]], starts[was_there])
        entering[found >= 0] = self.priorities[found[found >= 0]]
        entering[found < 0] = self._initial(windows, fresh[found < 0])
        leaving = int(old_counts.sum() - counts[kept].sum())

        def slide() -> None:
            self._set(np.arange(leaving), np.zeros(leaving))
            self._set(self._count + np.arange(len(fresh)), entering)
            self._offset, self._count = self._offset + leaving, len(windows)
            self._adopt(windows)

        def rebuild() -> None:
            priorities = np.empty(len(windows))
            priorities[fresh] = entering
            priorities[expand_runs(bounds[kept], counts[kept])] = self.priorities[expand_runs(old_bounds, counts[kept])]
            self._build(priorities, spare=len(priorities) // 2)
            self._adopt(windows)

        return slide if (old_bounds - leaving == bounds[kept]).all() and len(fresh) <= self._spare else rebuild
