"""Turns the `fields` argument of Windows into readers of one store."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Indices
from rolloutstore.sampling.fields import Field
from rolloutstore.sampling.fields.framing import draw_readers
from rolloutstore.sampling.fields.ragged import RaggedReader
from rolloutstore.sampling.fields.reader import (
    BOOL,
    INT64,
    AnyField,
    Arrays,
    Cursor,
    Outputs,
    Reader,
    WrappingReader,
)
from rolloutstore.sampling.fields.relative import ChunkReader, has_a_normalizer_for_each_row
from rolloutstore.sampling.fields.row_format import FormattedField
from rolloutstore.sampling.fields.transitions import check_ends_are_told, check_horizons
from rolloutstore.sampling.placement import Geometry, RowRange
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

Fields = Mapping[str, str | AnyField] | Sequence[str | Field]


def named_fields(fields: Fields) -> dict[str, AnyField]:
    if not isinstance(fields, Mapping):
        listed = list(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else [fields]
        fields = {field.column if isinstance(field, Field) else field: field for field in listed}
        if len(fields) < len(listed):
            raise ArgumentError("fields lists a column twice. Give a dict, with a name for each.")
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, str | AnyField):
            raise ArgumentError(f"fields maps names to column names or fields, but has {name!r:.60}: {field!r:.60}.")
    return {name: Field(field) if isinstance(field, str) else field for name, field in fields.items()}


def bind(store: ReadOnlyStore, fields: Mapping[str, AnyField], geometry: Geometry) -> list[Reader]:
    """A reader for each field, for each of their own masks, and for the batch's flags."""
    check_horizons(fields, geometry)
    check_ends_are_told(store, fields, geometry)
    readers: list[Reader] = []
    for name, field in fields.items():
        reader = reader_of(store, name, field, geometry)
        for draw, rules in reader.shared_draws.items():
            if any(other.shared_draws.get(draw, rules) != rules for other in readers):
                raise ArgumentError(
                    f"{name!r} shares its draw by {draw} with a field that has other shares, another discount, or "
                    "differs in having a final row. Make them alike, or give it another key."
                )
        readers.append(_Widened(reader, name, field) if isinstance(field, FormattedField) and field.pad_to else reader)
        readers += draw_readers(name, reader, readers)
        row_range, span = reader.row_range, geometry.length and geometry.span
        own_rows = row_range and (row_range.offset, row_range.rows or span, row_range.every) != (0, span, 1)
        if row_range and (
            (geometry.padded and own_rows) or (row_range.extra < 0 and (geometry.padded or geometry.join))
        ):
            readers.append(_FieldMask(f"_mask/{name}", row_range))
    readers.append(_BatchFlags(geometry, snapshot_of(store).ids))
    names = ["_weight", *(name for reader in readers for name in reader.outputs(1))]
    for name in set(names):
        if names.count(name) > 1:
            raise ArgumentError(f"Two arrays of a batch would be named {name!r}. Give that field another name.")
    return readers


def reader_of(store: ReadOnlyStore, name: str, field: AnyField, geometry: Geometry) -> Reader:
    if isinstance(field, FormattedField):
        column = store.schema.get(getattr(field, "column", ""))
        if column is not None and type(field) is Field and has_a_normalizer_for_each_row(field, column):
            return ChunkReader(store, name, field, geometry)
        if column is not None and column.is_ragged:
            return RaggedReader(store, name, field, geometry, column)
        if column is not None and field.items is not None:
            raise ArgumentError(f"items is for rows of changing length, which {name!r} does not have. Remove it.")
    return field.bind(store, name, geometry)


class _Widened(WrappingReader):
    """Pads another reader's last axis to `pad_to`."""

    def __init__(self, inner: Reader, name: str, field: FormattedField) -> None:
        super().__init__(inner)
        self._name, self._fill = name, 0 if field.fill == "edge" else field.fill
        shape, dtype = inner.outputs(-1)[name]
        row_axes = len(shape) - bool(field.stack) - (inner.row_range is not None or shape[:1] == (-1,))
        self._wanted = field.pad_to or 0
        if dtype.hasobject or not row_axes or shape[-1] > self._wanted:
            found = "has no axis of numbers to pad" if dtype.hasobject or not row_axes else f"is {shape[-1]} wide"
            raise ArgumentError(f"{name!r} has pad_to={field.pad_to}, but {found}.")
        self._width = shape[-1]

    def outputs(self, span: int) -> Outputs:
        outputs = self._inner.outputs(span)
        shape, dtype = outputs[self._name]
        return {**outputs, self._name: ((*shape[:-1], self._wanted), dtype), f"_width/{self._name}": ((), INT64)}

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target = out[self._name]
        narrow = np.empty((*target.shape[:-1], self._width), target.dtype)
        self._inner.fill(cursor, {**out, self._name: narrow})
        target.fill(self._fill)
        target[..., : self._width], out[f"_width/{self._name}"][...] = narrow, self._width


class _FieldMask(Reader):
    def __init__(self, name: str, row_range: RowRange) -> None:
        self._name, self._row_range = name, row_range

    def outputs(self, span: int) -> Outputs:
        return {self._name: ((self._row_range.rows or span,), BOOL)}

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        out[self._name][...] = cursor.steps(*self._row_range.grid).exist(self._row_range.extra)


class _BatchFlags(Reader):
    def __init__(self, geometry: Geometry, ids: Indices) -> None:
        self._geometry, self._ids = geometry, ids

    def outputs(self, span: int) -> Outputs:
        flags = dict.fromkeys(("_mask", "_learn", "_first"), ((span,), BOOL))
        return {"_episode": ((span,) if self._geometry.join else (), INT64), "_start": ((), INT64), **flags}

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        geometry, mask, learn, first = self._geometry, out["_mask"], out["_learn"], out["_first"]
        out["_start"][...] = cursor.starts
        if cursor.is_simple:
            mask.fill(True)
            first.fill(False)
            first[:, 0] = cursor.starts == 0
        else:
            steps = cursor.steps()
            mask[...], first[...] = steps.exist(), steps.t == 0
        learn[...] = mask
        if geometry.burn_in:
            learn[:, : geometry.burn_in] = False
        if geometry.lookahead and geometry.length is None:
            learn &= steps.t < steps.lengths - geometry.lookahead
        elif geometry.lookahead:
            learn[:, -geometry.lookahead :] = False
        if geometry.join:
            out["_episode"][...] = np.where(mask, self._ids[steps.episodes], -1)
        else:
            out["_episode"][...] = self._ids.take(cursor.episodes)
