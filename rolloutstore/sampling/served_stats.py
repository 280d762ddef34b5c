"""Statistics of what a field serves over all windows, without its padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.format.storage import slices
from rolloutstore.sampling.binding import reader_of
from rolloutstore.sampling.fields.ragged import RaggedReader
from rolloutstore.sampling.fields.reader import Noise, Reader, derived_seed
from rolloutstore.sampling.fields.row_format import FormattedField
from rolloutstore.sampling.source import WindowSource
from rolloutstore.store.stats import Stats, stats_of

_RAGGED_ROW_BYTES = 1 << 15  # what a row of changing length is taken to have, before it is read


def served_stats(source: WindowSource, name: str, quantiles: Sequence[float], per_row: bool) -> Stats:
    reader = _reader_serving(source, name)
    shape, dtype = reader.outputs(-1)[name]
    has_time = reader.row_range is not None or shape[:1] == (-1,)
    if isinstance(reader, RaggedReader) and name == reader.name:
        if per_row:
            raise ArgumentError(f"{name!r} has rows of changing length, whose statistics are over all items.")
        return stats_of(_items(source, reader), source.store.schema[reader.columns[0]].item.shape, quantiles)
    if dtype.hasobject:
        raise ArgumentError(f"{name!r} is text, so it has no numbers to take statistics of.")
    if not (has_time and per_row):
        rows = (batch[name] if exist is None else batch[name][exist] for batch, exist in _batches(source, reader))
        row_shape = shape[has_time:]
        return stats_of((piece.reshape(-1, *row_shape) for piece in rows if piece.size), row_shape, quantiles)
    if source.geometry.length is None and shape[0] == -1:
        raise ArgumentError("Whole episodes differ in length, so they have no statistics for each row. Give a length.")
    shape = reader.outputs(source.geometry.span)[name][0]
    padding = np.zeros(shape, np.int64)

    def with_nan_for_padding() -> Iterator[NDArray[Any]]:
        for batch, exist in _batches(source, reader):
            rows = batch[name].astype(np.result_type(dtype, np.float32), copy=False)
            if exist is not None:
                rows[~exist] = np.nan
                padding.T[...] += (~exist).sum(axis=0)
            yield rows

    stats = stats_of(with_nan_for_padding(), shape, quantiles)
    return replace(stats, nans=stats.nans - padding)


def _reader_serving(source: WindowSource, name: str) -> Reader:
    served: list[str] = []
    for own_name, field in source.fields.items():
        unpadded = replace(field, pad_to=None) if isinstance(field, FormattedField) else field
        reader = reader_of(source.store, own_name, unpadded, source.geometry)
        served += reader.outputs(1)
        if name in served:
            return reader
    raise unknown_column(name, served, "field")


def _batches(source: WindowSource, reader: Reader) -> Iterator[tuple[dict[str, NDArray[Any]], Any]]:
    """All windows in order, each batch with the mask of its rows that exist, or None if all do."""
    longest = source.geometry.span if source.geometry.length else int(source.snapshot.lengths.max())
    outputs = reader.outputs(longest).values()
    size = sum(
        math.prod(shape) * (_RAGGED_ROW_BYTES if dtype.hasobject else dtype.itemsize) for shape, dtype in outputs
    )
    key = partial(derived_seed, 0)  # so that random fields give the same statistics each time
    for part in slices(len(source), size):
        indices = np.arange(part.start, part.stop)
        cursor = source.cursor(indices, source.span(indices), Noise(key, part.start, (part.start,)))
        batch = {name: np.empty((len(indices), *s), dtype) for name, (s, dtype) in reader.outputs(cursor.span).items()}
        reader.fill(cursor, batch)
        has_padding = reader.row_range is not None or (source.geometry.join and source.geometry.padded)
        exist = reader.rows_that_exist(cursor) if has_padding else None
        yield batch, None if exist is None or exist.all() else exist


def _items(source: WindowSource, reader: RaggedReader) -> Iterator[NDArray[Any]]:
    for batch, exist in _batches(source, reader):
        rows, counts = batch[reader.name], batch[f"_count/{reader.name}"]
        if exist is not None:
            counts[~exist] = 0
        if counts.any():
            is_padded = not rows.dtype.hasobject
            yield (
                rows[np.arange(rows.shape[counts.ndim]) < counts[..., None]]
                if is_padded
                else np.concatenate(list(rows[counts > 0]))
            )
