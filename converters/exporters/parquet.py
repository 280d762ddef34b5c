"""One Parquet table with a row for each step."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rolloutstore.exporting import Export
from rolloutstore.format.arrow import column_to_arrow
from rolloutstore.format.schema import usual_row_bytes
from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.ingest.protocol import EXPORT_KEY

from ..formats.exported import STEP
from .description import Description

_EPISODE = "_episode"


def write(export: Export, path: Path) -> None:
    description, store = Description(export, "table", [_EPISODE, STEP]), export.store
    description.place_columns(final_apart=True)
    description.place_values()
    lengths = export.snapshot.lengths
    starts = np.cumsum(lengths) - lengths

    def table(part: slice) -> pa.Table:
        positions = np.arange(part.start, part.stop)
        owners = np.searchsorted(starts, positions, side="right") - 1
        return _table(description, owners, positions - starts[owners])

    tables = map(table, slices(store.num_steps, sum(map(usual_row_bytes, export.columns.values()))))
    first = next(tables)
    schema = first.schema.with_metadata({EXPORT_KEY: description.text()})
    with path.open("xb") as file, pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as out:
        out.write_table(first)
        for later in tables:
            out.write_table(later)


def _table(description: Description, owners: Indices, steps: Indices) -> pa.Table:
    export, store = description.export, description.export.store
    is_first, is_last = steps == 0, steps == export.snapshot.lengths[owners] - 1
    arrays = {_EPISODE: pa.array(export.snapshot.ids[owners]), STEP: pa.array(steps)}
    for name, column in export.columns.items():
        placed = description.columns[name]
        arrays[placed.keys[0]] = column_to_arrow(export.read(name, owners, steps)[:, 0], column)
        if column.final:
            finals = export.read(name, owners[is_last], steps[is_last] + 1)
            arrays[placed.keys[1]] = _lists(column_to_arrow(finals[:, 0], column), is_last)
        if placed.history:
            before = export.read(name, owners[is_first], steps[is_first] - column.history, column.history)
            rows = column_to_arrow(before.reshape(-1, *column.in_array.shape), column)
            arrays[placed.history] = _lists(rows, is_first * column.history)
    for name, column in export.values.items():
        values, key = store.episodes[name], description.values[name].keys[0]
        if column.shape:
            given = is_first & values.is_valid().take(owners).to_numpy()
            arrays[key] = _lists(values.take(owners[given]).combine_chunks(), given)
        else:
            arrays[key] = values.take(owners)
    return pa.table(arrays)


def _lists(rows: pa.Array, counts: NDArray[Any]) -> pa.Array:
    """For what only some steps have. A null array would take its full size in the memory of every reader."""
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(counts)]), rows)
