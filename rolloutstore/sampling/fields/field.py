"""Field and Latent: the rows of a step column, a per-episode value, or samples from stored Gaussians."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import keep_whole_numbers
from rolloutstore.errors import ArgumentError
from rolloutstore.format import arrow
from rolloutstore.format.schema import TEXT, Column, describe
from rolloutstore.indices import Flags, Indices
from rolloutstore.sampling.fields.framing import Draws
from rolloutstore.sampling.fields.reader import FLOAT32, INT64, AnyField, Arrays, Cursor, Need, Outputs, Reader
from rolloutstore.sampling.fields.row_format import FormattedField, RowFormat
from rolloutstore.sampling.placement import Geometry, RowRange
from rolloutstore.store.column_view import ColumnView, Places
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

_SCATTERED_BYTES = 512  # for less, a Mix copies faster than it skips other sources' places


@dataclass(frozen=True, repr=False)
class Field(FormattedField):
    """How a column is served. Row i is the column's row `_start + offset + i * every`, for `rows` rows.

    `rows` defaults to the window's span. `stack=k` adds an axis after time with the k latest rows; before step 0 it
    reads stored history, else repeats the first row. Then come `dtype`, `scale`, `normalize`, `channels_first`, and
    last `fill`, the value of missing rows: a number, or "edge" for the nearest row that exists. `pad_to` widens the
    last axis with `fill`, and adds `_width/<name>`. Rows of changing length are padded to the batch's longest, or
    padded and sampled to `items`, and add `_count/<name>`.

    Before those, pictures get `augment` and `resize=(height, width)`. `fit` says how another shape becomes that one:
    "stretch", "pad" with black bars, or "crop" off its sides.

    >>> frames = rs.Field("obs", rows=2, scale=1 / 255, channels_first=True)
    >>> rs.Windows(store, length=8, fields={"image": frames})[0]["image"].shape
    (2, 3, 16, 16)
    """

    column: str
    _: KW_ONLY
    offset: int = 0
    rows: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        keep_whole_numbers(self, offset=None, rows=1, every=1, optional=("rows",))
        super().__post_init__()

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        if self.column in store.schema:
            return StepReader(store, name, self, geometry)
        if self.column not in value_columns(store):
            raise snapshot_of(store).unknown(self.column, [*store.schema, *value_columns(store)])
        self._refuse_time("It is a per-episode value")
        return _ValueReader(store, name, self, geometry.join)

    def prepare_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Formats the input of add_columns."""
        self._refuse_time("add_columns works on single rows")
        if self.pad_to:
            raise ArgumentError(f"add_columns takes no pad_to. Pad {self.column!r} in the function.")
        row_format = RowFormat(self, self.column, describe(self.column, rows.dtype, rows.shape[1:]))
        if row_format.framing and row_format.framing.is_random:
            raise ArgumentError(f"add_columns would store one random draw of {self.column!r}. Use augment.centred().")
        return row_format.apply(rows)

    def _refuse_time(self, reason: str) -> None:
        if (self.offset, self.rows, self.every, self.stack) != (0, None, 1, None):
            raise ArgumentError(f"The Field of {self.column!r} cannot have offset, rows, every or stack. {reason}.")


class FormattedReader(Reader):
    """Stacks, formats and fills the rows of one column."""

    def __init__(self, store: ReadOnlyStore, name: str, column: str, field: FormattedField) -> None:
        self._name, self._field, self.columns = name, field, (column,)
        self._view = snapshot_of(store).column(column)
        self._format = RowFormat(field, column, self._view.column.in_array)
        self.framing = self._format.framing
        self._shape = (field.stack, *self._format.shape) if field.stack else self._format.shape
        self._consider_scattering(1)
        back = np.arange(field.stack or 1)
        self._back = back if field.newest_first else back[::-1]

    def outputs(self, span: int) -> Outputs:
        return {self._name: (((self.row_range and self.row_range.rows) or span, *self._shape), self._format.dtype)}

    def _consider_scattering(self, rows: int) -> None:
        """`rows` are read from each place."""
        column = self._view.column
        if self._format.is_one_gather and not column.in_array.is_text and rows * column.row_bytes >= _SCATTERED_BYTES:
            self.scatters = (self._name,)

    def _stacked(self, t: Indices) -> Indices:
        """The steps with a last axis for the stack, none before the column's first row."""
        stacked: Indices = np.maximum(t[..., None] - self._back, -self._view.column.history)
        return stacked

    def _read(
        self,
        view: ColumnView,
        episodes: Indices,
        t: Indices,
        wanted: Flags | None,
        out: NDArray[Any],
        draws: Draws | None,
    ) -> None:
        # With `revisit`, a frame is decoded once, however many stacks hold it.
        self._gather(view, view.locate(episodes, t, wanted), 1, out, draws, len(self._back) - 1)

    def _gather(
        self, view: ColumnView, places: Places, count: int, out: NDArray[Any], draws: Draws | None, revisit: int = 0
    ) -> None:
        # Threads may lose an addition, which does not matter to a ratio.
        decoded = self._format.read(view, places, count, out, revisit, draws)
        self.decoded_bytes += decoded
        self.served_bytes += places.rows.size * count * view.column.row_bytes

    def _pad(self, out: NDArray[Any], exist: Flags) -> None:
        if not self._view.column.in_array.is_text:
            out[~exist] = 0 if self._field.fill == "edge" else self._field.fill


class StepReader(FormattedReader):
    row_range: RowRange

    def __init__(self, store: ReadOnlyStore, name: str, field: Field, geometry: Geometry) -> None:
        super().__init__(store, name, field.column, field)
        self.row_range = RowRange(field.offset, field.rows, field.every, self._view.column.final)
        self._is_run = field.every == 1 and not field.stack
        if self._is_run and not geometry.padded:
            self._consider_scattering(field.rows or geometry.span)

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        episodes, first, last = cursor.extents(self.row_range)
        yield self._view, episodes, first - self._back.max(), last

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target, draws = out[self._name], self._format.draws(self._name, cursor)
        if cursor.is_simple and self._is_run:
            self._gather(self._view, cursor.places(self._view, self.row_range.offset), target.shape[1], target, draws)
            return
        episodes, t, lengths = steps = cursor.steps(*self.row_range.grid)
        exist = steps.exist(self.row_range.extra)
        if self._field.fill == "edge" or exist.all():
            t = np.clip(t, 0, lengths + self.row_range.extra - 1)
            self._read(self._view, episodes[..., None], self._stacked(t), None, target, draws)
        else:
            self._read(self._view, episodes[..., None], self._stacked(t), exist[..., None], target, draws)
            self._pad(target, exist)


class _ValueReader(Reader):
    """It has no time axis, except in joined windows, whose steps belong to several episodes."""

    def __init__(self, store: ReadOnlyStore, name: str, field: Field, joined: bool) -> None:
        self._name, self._joined = name, joined
        self._values, column = episode_values(store, field.column, awaited=True)
        self.awaits = (field.column,) if field.column in snapshot_of(store).schema.inputs else ()
        self._format = RowFormat(field, field.column, column)
        self.framing = self._format.framing

    def outputs(self, span: int) -> Outputs:
        return {self._name: ((span, *self._format.shape) if self._joined else self._format.shape, self._format.dtype)}

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        episodes = cursor.steps().episodes if self._joined else cursor.episodes
        rows = self._format.apply(self._values[episodes.reshape(-1)], self._format.draws(self._name, cursor))
        out[self._name][...] = rows.reshape(out[self._name].shape)


def value_columns(store: ReadOnlyStore) -> dict[str, Column]:
    """What `store.episodes` has."""
    built_in = {"id": Column(INT64, ()), "length": Column(INT64, ()), "source": Column(TEXT, ())}
    return {**built_in, **snapshot_of(store).schema.values}


def episode_values(store: ReadOnlyStore, name: str, *, awaited: bool = False) -> tuple[NDArray[Any], Column]:
    """If it is `awaited`, episodes may lack a value that add_columns fills in, and have zeros for it."""
    values, column = store.episodes[name].combine_chunks(), value_columns(store)[name]
    if values.null_count and awaited and name in snapshot_of(store).schema.inputs:
        filled = np.full((len(store), *column.shape), "" if column.is_text else 0, column.dtype)
        filled[snapshot_of(store).has(name)] = arrow.to_numpy(values.drop_null(), column)
        return filled, column
    if values.null_count:
        raise ArgumentError(
            f"{values.null_count} of {len(store)} episodes have no {name!r}. "
            f"Keep the others with store.filter(pc.field({name!r}).is_valid())."
        )
    return arrow.to_numpy(values, column), column


@dataclass(frozen=True, repr=False)
class Latent(AnyField):
    """`mu + exp(logvar / 2) * noise` in float32, or `mu + exp(logvar) * noise` with `log_std`.

    The noise follows the Loader's seed. Outside a Loader it is fresh on every call.

    >>> store = store.add_columns(lambda state: {"mu": state, "logvar": 0 * state}, inputs=["state"])
    >>> sampled = rs.Windows(store, length=8, fields={"z": rs.Latent("mu", "logvar")})
    """

    mu: str = "mu"
    logvar: str = "logvar"
    _: KW_ONLY
    log_std: bool = False
    offset: int = 0
    rows: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        keep_whole_numbers(self, offset=None, rows=1, every=1, optional=("rows",))

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        return _LatentReader(store, name, self, geometry)


class _LatentReader(Reader):
    row_range: RowRange
    needs_whole_batch = True  # a normal draw takes a varying number of random bits, so a part cannot skip ahead

    def __init__(self, store: ReadOnlyStore, name: str, latent: Latent, geometry: Geometry) -> None:
        self._name, self._log_std, self.columns = name, latent.log_std, (latent.mu, latent.logvar)
        fields = (
            Field(c, offset=latent.offset, rows=latent.rows, every=latent.every, dtype=FLOAT32) for c in self.columns
        )
        self._mu, self._spread = (StepReader(store, name, field, geometry) for field in fields)
        mu, logvar = (store.schema[column] for column in self.columns)
        if (mu.shape, mu.final) != (logvar.shape, logvar.final) or mu.is_ragged:
            raise ArgumentError(f"{latent.mu!r} is {mu} and {latent.logvar!r} is {logvar}. A Latent needs them alike.")
        self.row_range = self._mu.row_range

    def outputs(self, span: int) -> Outputs:
        return self._mu.outputs(span)

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        return [*self._mu.needs(cursor), *self._spread.needs(cursor)]

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target = out[self._name]
        std = np.empty_like(target)
        self._spread.fill(cursor, {self._name: std})
        if not self._log_std:
            std *= 0.5
        np.exp(std, out=std)
        std *= cursor.noise.stream().standard_normal(dtype=np.float32, out=target)
        self._mu.fill(cursor, out)
        target += std
        if not cursor.is_simple:
            target[~cursor.steps(*self.row_range.grid).exist(self.row_range.extra)] = 0
