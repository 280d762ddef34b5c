"""Next and NStep: the fields that look n steps ahead."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import keep_whole_numbers, number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.format.schema import DTYPES, is_one_number
from rolloutstore.indices import Flags, Indices, expand_runs
from rolloutstore.sampling.fields.field import Field, FormattedReader
from rolloutstore.sampling.fields.reader import FLOAT32, INT64, AnyField, Arrays, Cursor, Need, Outputs, Reader
from rolloutstore.sampling.fields.row_format import FormattedField
from rolloutstore.sampling.placement import UNBOUNDED, Geometry, RowRange
from rolloutstore.store.column_view import ColumnView
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

_SCANNED_STEPS = 1 << 16  # at once, unless one episode is longer
_MAY_END = re.compile("done|termin", re.IGNORECASE)
_TELLS_ENDS = re.compile(r"done|termin|discount|(^|[_./])(masks?|cont|continues?|is_last)$", re.IGNORECASE)
_STORED_NEXT = re.compile("next_obs(/|$)")


@dataclass(frozen=True, repr=False)
class Next(FormattedField):
    """At step t, row `t + min(n, T - t)` of the column, or the stored `next_<column>` of the step before it.

    Where the final observation was never stored, windows that need it stay only if the episode ended in
    termination, and have `fill` in its place. `terminated` names the column that says so, and False leaves such
    windows out. The other options are those of Field.

    >>> transitions = rs.Windows(store, fields={"obs": "obs", "next_obs": rs.Next("obs")})
    """

    column: str = "obs"
    n: int = 1
    _: KW_ONLY
    offset: int | None = None
    rows: int | None = None
    terminated: str | Literal[False] | None = None

    def __post_init__(self) -> None:
        keep_whole_numbers(self, n=1, offset=None, rows=1, optional=("offset", "rows"))
        super().__post_init__()

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        return _NextReader(store, name, self, geometry)


@dataclass(frozen=True, repr=False)
class NStep(AnyField):
    """At step t, the discounted sum of the next n rewards, up to a termination or the episode's end, as `<name>`.

    Also serves `<name>/steps`, how many they are, and `<name>/discount`: `gamma ** steps`, or 0 after a
    termination. `terminated` names the column that marks those; False means that no episode terminates.
    `discount` names a column that multiplies gamma at each step. With `n=None`, the sum has no limit.

    >>> targets = rs.Windows(store, fields={"return": rs.NStep("reward", n=3, gamma=0.5)})
    >>> targets[0]["return"].tolist(), targets[0]["return/discount"].tolist()
    ([1.0], [0.125])
    """

    column: str
    n: int | None
    gamma: float
    _: KW_ONLY
    offset: int | None = None
    rows: int | None = None
    terminated: str | Literal[False] | None = None
    discount: str | None = None

    def __post_init__(self) -> None:
        keep_whole_numbers(self, n=1, offset=None, rows=1, optional=("n", "offset", "rows"))
        if not isinstance(self.discount, str | None):
            raise ArgumentError(f"discount names a column, not {self.discount!r:.60}. The constant factor is gamma.")
        number_between("gamma", self.gamma, 0, 1)

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        return (_ReturnReader if self.n is None else _NStepReader)(store, name, self)


def check_horizons(fields: Mapping[str, AnyField], geometry: Geometry) -> None:
    """An n-step target bootstraps from the observation n steps on, so that is the one that has to be served."""
    for name, total in fields.items():
        if not (isinstance(total, NStep) and total.n):
            continue
        served = {other: n for other, field in fields.items() if (n := _horizon(field, total, geometry))}
        if served and total.n not in served.values():
            other = min(served, key=served.__getitem__)
            raise ArgumentError(
                f"{name!r} sums {total.n} rewards, but {other!r} looks {served[other]} ahead, so a target would "
                f"bootstrap from the wrong observation. Add or use Next(..., n={total.n}) of the observation itself."
            )


def check_ends_are_told(store: ReadOnlyStore, fields: Mapping[str, AnyField], geometry: Geometry) -> None:
    """What Next serves for a final observation that was not stored is harmless only if the learner can mask it."""
    if any(isinstance(field, NStep) or _TELLS_ENDS.search(getattr(field, "column", "")) for field in fields.values()):
        return
    for name, field in fields.items():
        if not (isinstance(field, Next) and field.terminated is None and field.fill == 0):
            continue
        if flags := _NextReader(store, name, Next(field.column, offset=field.offset), geometry).zeros_follow():
            raise ArgumentError(
                f"{name!r} would be zeros after a termination, since no final {field.column!r} is stored, and no field "
                f"tells those rows from real ones. To learn values, add the field {flags!r} or an NStep. To learn "
                "dynamics, leave those steps out with Next(..., terminated=False)."
            )


def _horizon(field: AnyField, total: NStep, geometry: Geometry) -> int:
    """How many steps past the sum's first it looks, or else 0. A stored `next_obs` is one step ahead already."""
    is_stored_ahead = bool(_STORED_NEXT.match(getattr(field, "column", "")))
    if isinstance(field, Next):
        return field.n + is_stored_ahead
    if is_stored_ahead and isinstance(field, Field) and (field.rows or (geometry.length and geometry.span)) == 1:
        return max(field.offset - (total.offset or 0), 0) + 1
    return 0


def _row_range(store: ReadOnlyStore, field: Next | NStep) -> RowRange:
    if field.offset is None and store.alignment == "action_first":
        raise ArgumentError(
            f"{type(field).__name__}({field.column!r}) needs an offset: the store is action_first, so row t has the "
            "action and reward that led to its observation. For what follows observation t, use "
            "Field('action', offset=1), NStep(..., offset=1) and Next(..., offset=0)."
        )
    return RowRange(field.offset or 0, field.rows, 1, extra=0)


def _one_a_step(snapshot: Snapshot, name: str, purpose: str, kind: str) -> ColumnView:
    view = snapshot.column(name)
    if not is_one_number(view.column):
        raise ArgumentError(f"{name!r} is {view.column}. {purpose} needs a column with one {kind} a step.")
    return view


class _Terminations:
    """Which steps terminate, by the named or the usual column. Without one, none does."""

    def __init__(self, store: ReadOnlyStore, name: str | Literal[False] | None) -> None:
        if name is None:
            name = next((usual for usual in ("terminated", "is_terminal") if usual in store.schema), None)
        self.is_unknown = name is None
        self.candidates = [name for name, c in store.schema.items() if _MAY_END.search(name) and is_one_number(c)]
        self._snapshot = snapshot_of(store)
        self.view = view = _one_a_step(self._snapshot, name, "Termination", "flag") if name else None
        # With a final row, `is_terminal` describes observations, so a step's flag is in the row after it.
        self._shift = int(view is not None and view.column.final and name == "is_terminal")

    def refuse_to_guess(self, field: str) -> None:
        advice = "Name the column that says so, as in terminated='done', or pass terminated=False if none terminates."
        if self.candidates:
            names = " and ".join(map(repr, self.candidates))
            advice = (
                f"The store has {names}, which may also mark time limits. If {self.candidates[0]!r} marks only true "
                f"ends, pass terminated={self.candidates[0]!r}. To treat every end as a time limit, as a world model "
                "does, pass terminated=False."
            )
        raise ArgumentError(f"{field} needs to know where episodes terminate. {advice}")

    def at(self, episodes: Indices, t: Indices, wanted: Flags) -> Flags:
        if self.view is None:
            return np.zeros_like(wanted)
        return self.view.read(episodes, t + self._shift, wanted).reshape(t.shape).astype(bool, copy=False)

    def check(self) -> None:
        if self.view and self.view.column.dtype != bool:
            for piece in self.view.scan(self._snapshot.lengths * self.view.present):
                if len(others := piece[(piece != 0) & (piece != 1)]):
                    raise ArgumentError(
                        f"{self.view.name!r} holds {others[0]}. Termination needs flags: bool, or 0 and 1."
                    )


class _NextReader(FormattedReader):
    row_range: RowRange

    def __init__(self, store: ReadOnlyStore, name: str, field: Next, geometry: Geometry) -> None:
        super().__init__(store, name, field.column, field)
        self.row_range, self._n, self._geometry = _row_range(store, field), field.n, geometry
        self._lengths, self._stored_next = snapshot_of(store).lengths, None
        column, stored = self._view.column, f"next_{field.column}"
        if not column.final and stored in store.schema:
            self._stored_next, self.columns = snapshot_of(store).column(stored), (field.column, stored)
            if (self._stored_next.column.dtype, self._stored_next.column.shape) != (column.dtype, column.shape):
                raise ArgumentError(f"{stored!r} and {field.column!r} differ in dtype or shape. Use Field({stored!r}).")
        self._has_last = column.final or self._stored_next is not None
        if not self._has_last and store.alignment == "action_first":
            # The last row is the final observation, and no step follows it.
            self._has_last, self.row_range = True, self.row_range._replace(extra=-1)
        self._terminations = _Terminations(store, field.terminated or False if self._has_last else field.terminated)
        if self._terminations.is_unknown and self._terminations.candidates:  # or every last step would be left out
            self._terminations.refuse_to_guess("Next")
        if self._terminations.view and not self._has_last:
            self.awaits = (self._terminations.view.name,)

    def check(self) -> None:
        self._terminations.check()

    def zeros_follow(self) -> str | None:
        """The column of terminations, if an episode ends in one and lacks its final observation."""
        flags, last = self._terminations.view, self._lengths - 1
        if self._has_last or flags is None:
            return None
        return flags.name if self._terminations.at(np.arange(len(last)), last, flags.present).any() else None

    def latest_starts(self, usable: Flags) -> Indices | None:
        """An episode that lacks its final observation keeps the windows that need it only if it terminated."""
        if self._has_last:
            return None
        geometry, last = self._geometry, self._lengths - 1
        lacking = usable & ~self._terminations.at(np.arange(len(last)), last, usable)
        if geometry.join and lacking.any():
            raise ArgumentError(
                f"Next needs the final observation of {lacking.sum()} episodes that lack it, and joined windows "
                "cannot leave their ends out. Use join=False, or Field(..., offset=1) together with `_first`."
            )
        whole = geometry.length is None and self.row_range.rows is None
        return np.where(lacking, -1 if whole else last - self._n - self.row_range.last(geometry.span), UNBOUNDED)

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        episodes, first, last = cursor.extents(self.row_range)
        ahead = self._n - (self._stored_next is not None)
        yield self._stored_next or self._view, episodes, first + ahead - self._back.max(), last + ahead

    def rows_that_exist(self, cursor: Cursor) -> Flags:
        _, t, lengths = cursor.steps(*self.row_range.grid)
        return super().rows_that_exist(cursor) & (self._has_last | (t + self._n < lengths))

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target, is_edge = out[self._name], self._field.fill == "edge"
        draws = self._format.draws(self._name, cursor)
        if cursor.is_simple and self._n == 1 and self._has_last and not self._field.stack:
            view = self._stored_next or self._view
            places = cursor.places(view, self.row_range.offset + (view is self._view))
            self._gather(view, places, target.shape[1], target, draws)
            return
        episodes, t, lengths = steps = cursor.steps(*self.row_range.grid)
        last = lengths - 1 if is_edge and not self._has_last else lengths + self.row_range.extra
        ahead = np.minimum(np.clip(t, 0, lengths - 1) + self._n, last)
        exist = (steps.exist(self.row_range.extra) | is_edge) & (ahead < lengths + self._has_last)
        episodes, rows = episodes[..., None], self._stacked(ahead)
        if self._stored_next is None:
            self._read(self._view, episodes, rows, exist[..., None], target, draws)
        else:
            self._read(self._stored_next, episodes, rows - 1, exist[..., None] & (rows > 0), target, draws)
            if (early := exist[..., None] & (rows <= 0)).any():  # a stack goes back past the first next_obs
                patch = np.empty((int(early.sum()), *self._format.shape), target.dtype)
                draws = None if draws is None else draws[np.nonzero(early)[0]]
                self._read(self._view, np.broadcast_to(episodes, rows.shape)[early], rows[early], None, patch, draws)
                target[early] = patch
        if not exist.all():
            self._pad(target, exist)


class _NStepReader(Reader):
    row_range: RowRange

    def __init__(self, store: ReadOnlyStore, name: str, field: NStep) -> None:
        self._name, self.row_range, snapshot = name, _row_range(store, field), snapshot_of(store)
        self._n, self._gamma = field.n or UNBOUNDED, float(field.gamma)
        self._discounts = (
            None if field.discount is None else _one_a_step(snapshot, field.discount, "A discount", "number")
        )
        self._rewards, self._terminations = snapshot.column(field.column), _Terminations(store, field.terminated)
        flags = self._terminations.view
        if self._rewards.column.in_array.is_text:
            raise ArgumentError(
                f"{field.column!r} is {self._rewards.column}. NStep sums rows of numbers of one length."
            )
        if self._terminations.is_unknown and field.discount is None:  # a discount of 0 marks a termination too
            self._terminations.refuse_to_guess("NStep")
        self.columns = (field.column,) if field.discount is None else (field.column, field.discount)
        # Saved states digest this list, and the oldest have no `is_terminal` in it.
        if flags and (field.terminated or flags.name == "terminated" or flags.revision):
            self.columns += (flags.name,)
        # One reward a step has the shape of the discount, or their sum would broadcast.
        self._shape = self._rewards.column.shape if np.prod(self._rewards.column.shape) > 1 else ()
        self._powers = self._gamma ** np.arange(min(self._n, int(snapshot.lengths.max(initial=1))) + 1)
        self._dtype = DTYPES["float64"] if self._rewards.column.dtype == np.float64 else FLOAT32

    def check(self) -> None:
        self._terminations.check()

    def outputs(self, span: int) -> Outputs:
        rows = self.row_range.rows or span
        return {
            self._name: ((rows, *self._shape), self._dtype),
            f"{self._name}/steps": ((rows,), INT64),
            f"{self._name}/discount": ((rows,), self._dtype),
        }

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        episodes, first, last = cursor.extents(self.row_range)
        views = filter(None, (self._rewards, self._discounts, self._terminations.view))
        return [(view, episodes, first, last + self._n) for view in views]

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        episodes, t, lengths = steps = cursor.steps(*self.row_range.grid)
        taken = np.minimum(self._n, lengths - t) * steps.exist()
        total, kept = np.zeros(out[self._name].shape), (taken > 0).astype(np.float64)
        for k, power in enumerate(self._powers[: taken.max()]):
            wanted = k < taken
            rewards = self._rewards.read(episodes, t + k, wanted).reshape(total.shape)
            if self._discounts is None:
                total += power * rewards
            else:
                total += _times(power * kept, rewards)
                kept *= np.where(wanted, self._discounts.read(episodes, t + k, wanted).reshape(t.shape), 1)
            if (ended := self._terminations.at(episodes, t + k, wanted)).any():
                taken[ended], kept[ended] = k + 1, 0
        out[self._name][...] = total
        out[f"{self._name}/steps"][...] = taken
        out[f"{self._name}/discount"][...] = self._powers[taken] * kept


class _ReturnReader(_NStepReader):
    """Sums to the end. Each episode is summed once from its earliest step wanted, however many rows lie in it."""

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        episodes, t, _ = steps = cursor.steps(*self.row_range.grid)
        exist = steps.exist()
        distinct, owners = np.unique(np.broadcast_to(episodes, t.shape)[exist], return_inverse=True)
        t, firsts = t[exist], cursor.lengths[distinct]
        np.minimum.at(firsts, owners, t)
        counts = cursor.lengths[distinct] - firsts
        origins = np.cumsum(counts) - counts
        rounds = origins // _SCANNED_STEPS
        targets = [out[self._name + part] for part in ("", "/steps", "/discount")]
        results = [np.empty((len(t), *target.shape[2:]), target.dtype) for target in targets]
        for number in np.unique(rounds):
            chosen, rows = np.flatnonzero(rounds == number), rounds[owners] == number
            places = (origins - origins[chosen[0]] - firsts)[owners[rows]] + t[rows]
            for result, values in zip(
                results, self._to_the_end(distinct[chosen], firsts[chosen], counts[chosen]), strict=True
            ):
                result[rows] = values[places]
        for target, result in zip(targets, results, strict=True):
            target[...] = 0
            target[exist] = result

    def _to_the_end(self, episodes: Indices, firsts: Indices, counts: Indices) -> list[NDArray[Any]]:
        """The sums, steps and discounts of some episodes' last steps, joined. Each pass doubles what a sum covers."""
        episodes, t = np.repeat(episodes, counts), expand_runs(firsts, counts)
        total = self._rewards.read(episodes, t).astype(np.float64).reshape(len(t), *self._shape)
        factors = np.full(len(t), self._gamma)
        if self._discounts is not None:
            factors *= self._discounts.read(episodes, t).reshape(-1)
        ends = self._terminations.at(episodes, t, np.ones(len(t), bool))
        factors[ends], ends[np.cumsum(counts) - 1] = 0, True
        stops = np.flatnonzero(ends) + 1
        taken = np.repeat(stops, np.diff(stops, prepend=0)) - np.arange(len(t))
        for covered in (2**power for power in range(int(taken.max() - 1).bit_length())):
            goes_on = taken[:-covered] > covered
            total[:-covered] += _times(np.where(goes_on, factors[:-covered], 0), total[covered:])
            factors[:-covered] *= np.where(goes_on, factors[covered:], 1)
        return [total, taken, factors]


def _times(factors: NDArray[Any], rewards: NDArray[Any]) -> NDArray[Any]:
    """A factor of 0 gives 0, even for NaN."""
    factors = factors.reshape(factors.shape + (1,) * (rewards.ndim - factors.ndim))
    product: NDArray[Any] = factors * np.where(factors == 0, 0, rewards)
    return product
