"""Field: the rows of a step column, or a per-episode value."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.format import arrow
from rolloutstore.format.schema import TEXT, Column, describe
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.fields.reader import INT64, Arrays, Cursor, Flags, Need, Outputs, Reader
from rolloutstore.sampling.fields.row_format import FormattedField, RowFormat
from rolloutstore.sampling.placement import Geometry, Reach
from rolloutstore.store.arguments import keep_whole_numbers
from rolloutstore.store.read.column_view import ColumnView, Places
from rolloutstore.store.store import Store, contents_of

_SCATTERED_BYTES = 512  # for less, a Mix copies faster than it skips other sources' places


@dataclass(frozen=True, repr=False)
class Field(FormattedField):
    """Row i is the column's row `_start + offset + i * every`, for `rows` rows (by default the span).

    `stack=k` adds an axis after time with the k latest rows; before step 0 it reads stored history, else
    repeats the first row. Then come `dtype`, `scale`, `normalize`, `channels_first`, and last `fill`, the
    value of missing rows: a number, or "edge" for the nearest row that exists. `pad_to` widens the last axis
    with `fill`, and adds `_width/<name>`.
    """

    column: str
    _: KW_ONLY
    offset: int = 0
    rows: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        keep_whole_numbers(self, offset=None, rows=1, every=1, optional=("rows",))
        super().__post_init__()

    def _bind(self, store: Store, name: str, geometry: Geometry) -> Reader:
        if self.column in store.schema:
            return StepReader(store, name, self, geometry)
        if self.column not in value_columns(store):
            raise unknown_column(self.column, [*store.schema, *value_columns(store)])
        self._refuse_time("It is a per-episode value")
        return _ValueReader(store, name, self, geometry.join)

    def _prepare_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Formats the input of add_columns."""
        self._refuse_time("add_columns works on single rows")
        if self.pad_to:
            raise ArgumentError(f"add_columns takes no pad_to. Pad {self.column!r} in the function.")
        return RowFormat(self, self.column, describe(self.column, rows.dtype, rows.shape[1:])).apply(rows)

    def _refuse_time(self, reason: str) -> None:
        if (self.offset, self.rows, self.every, self.stack) != (0, None, 1, None):
            raise ArgumentError(f"The Field of {self.column!r} cannot have offset, rows, every or stack. {reason}.")


class FormattedReader(Reader):
    """Stacks, formats and fills the rows of one column."""

    def __init__(self, store: Store, name: str, column: str, field: FormattedField) -> None:
        self._name, self._field, self.columns = name, field, (column,)
        self._view = contents_of(store).column(column)
        self._format = RowFormat(field, column, self._view.column)
        self._shape = (field.stack, *self._format.shape) if field.stack else self._format.shape
        self._consider_scattering(1)
        back = np.arange(field.stack or 1)
        self._back = back if field.newest_first else back[::-1]

    def outputs(self, span: int) -> Outputs:
        return {self._name: (((self.reach and self.reach.rows) or span, *self._shape), self._format.dtype)}

    def _consider_scattering(self, rows: int) -> None:
        """`rows` are read from each place."""
        column = self._view.column
        if self._format.is_one_gather and not column.is_text and rows * column.row_bytes >= _SCATTERED_BYTES:
            self.scatters = (self._name,)

    def _stacked(self, t: Indices) -> Indices:
        """The steps with a last axis for the stack, none before the column's first row."""
        stacked: Indices = np.maximum(t[..., None] - self._back, -self._view.column.history)
        return stacked

    def _read(self, view: ColumnView, episodes: Indices, t: Indices, wanted: Flags | None, out: NDArray[Any]) -> None:
        # With `revisit`, a frame is decoded once, however many stacks hold it.
        self._gather(view, view.locate(episodes, t, wanted), 1, out, revisit=len(self._back) - 1)

    def _gather(self, view: ColumnView, places: Places, count: int, out: NDArray[Any], revisit: int = 0) -> None:
        # Threads may lose an addition, which does not matter to a ratio.
        decoded = self._format.read(view, places, count, out, revisit)
        self.decoded_bytes += decoded
        self.served_bytes += places.rows.size * count * view.column.row_bytes

    def _pad(self, out: NDArray[Any], exist: Flags) -> None:
        if not self._view.column.is_text:
            out[~exist] = 0 if self._field.fill == "edge" else self._field.fill


class StepReader(FormattedReader):
    reach: Reach

    def __init__(self, store: Store, name: str, field: Field, geometry: Geometry) -> None:
        super().__init__(store, name, field.column, field)
        self.reach = Reach(field.offset, field.rows, field.every, self._view.column.final)
        self._is_run = field.every == 1 and not field.stack
        if self._is_run and not geometry.padded:
            self._consider_scattering(field.rows or geometry.span)

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        episodes, first, last = cursor.extents(self.reach)
        yield self._view, episodes, first - self._back.max(), last

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target = out[self._name]
        if cursor.is_simple and self._is_run:
            self._gather(self._view, cursor.places(self._view, self.reach.offset), target.shape[1], target)
            return
        episodes, t, lengths = steps = cursor.steps(*self.reach.grid)
        exist = steps.exist(self.reach.extra)
        if self._field.fill == "edge" or exist.all():
            t = np.clip(t, 0, lengths + self.reach.extra - 1)
            self._read(self._view, episodes[..., None], self._stacked(t), None, target)
        else:
            self._read(self._view, episodes[..., None], self._stacked(t), exist[..., None], target)
            self._pad(target, exist)


class _ValueReader(Reader):
    """It has no time axis, except in joined windows, whose steps belong to several episodes."""

    def __init__(self, store: Store, name: str, field: Field, joined: bool) -> None:
        self._name, self._joined = name, joined
        self._values, column = episode_values(store, field.column, awaited=True)
        self.awaits = (field.column,) if field.column in contents_of(store).schema.inputs else ()
        self._format = RowFormat(field, field.column, column)

    def outputs(self, span: int) -> Outputs:
        return {self._name: ((span, *self._format.shape) if self._joined else self._format.shape, self._format.dtype)}

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        episodes = cursor.steps().episodes if self._joined else cursor.episodes
        out[self._name][...] = self._format.apply(self._values[episodes.reshape(-1)]).reshape(out[self._name].shape)


def value_columns(store: Store) -> dict[str, Column]:
    """What `store.episodes` has."""
    built_in = {"id": Column(INT64, ()), "length": Column(INT64, ()), "source": Column(TEXT, ())}
    return {**built_in, **contents_of(store).schema.values}


def episode_values(store: Store, name: str, *, awaited: bool = False) -> tuple[NDArray[Any], Column]:
    """If it is `awaited`, episodes may lack a value that add_columns fills in, and have zeros for it."""
    values, column = store.episodes[name].combine_chunks(), value_columns(store)[name]
    if values.null_count and awaited and name in contents_of(store).schema.inputs:
        filled = np.full((len(store), *column.shape), "" if column.is_text else 0, column.dtype)
        filled[contents_of(store).has(name)] = arrow.to_numpy(values.drop_null(), column)
        return filled, column
    if values.null_count:
        raise ArgumentError(
            f"{values.null_count} of {len(store)} episodes have no {name!r}. "
            f"Keep the others with store.filter(pc.field({name!r}).is_valid())."
        )
    return arrow.to_numpy(values, column), column
