"""Narrow columns and episode tables on disk: uncompressed Arrow IPC files of one record batch.

Arrays cross through their buffers, since pa.array and to_numpy import pandas where it is installed, which
takes longer than opening a store.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.format.disk import FileEntry, RowSpool, entry_of_file
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column
from rolloutstore.platform import map_file, sync


def arrow_type(column: Column) -> pa.DataType:
    kind = pa.large_string() if column.is_text else pa.from_numpy_dtype(column.dtype)
    for size in reversed(column.shape):
        kind = pa.large_list(kind) if size is None else pa.list_(kind, size)
    return kind


def to_arrow(rows: NDArray[Any]) -> pa.Array:
    """One nested fixed-size list for each axis of a row."""
    flat = np.ascontiguousarray(rows).reshape(-1)
    if flat.dtype.hasobject:
        texts = [text.encode() for text in flat]
        array = text_array(np.cumsum([0, *map(len, texts)], dtype=np.int64), b"".join(texts))
    else:
        values = np.packbits(flat, bitorder="little") if flat.dtype.kind == "b" else flat
        array = pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(values)])
    for size in reversed(rows.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def column_to_arrow(rows: NDArray[Any], column: Column) -> pa.Array:
    """As `to_arrow`, also for rows of changing length."""
    if not column.is_ragged:
        return to_arrow(rows)
    items = np.concatenate([np.empty((0, *column.item.shape), column.dtype), *rows])
    return ragged_array(np.cumsum([0, *map(len, rows)], dtype=np.int64), items)


def ragged_array(offsets: NDArray[np.int64], items: NDArray[Any]) -> pa.Array:
    return pa.LargeListArray.from_arrays(to_arrow(offsets), to_arrow(items))


def text_array(offsets: NDArray[np.int64], data: bytes | NDArray[np.uint8]) -> pa.Array:
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def with_nulls(values: pa.Array | pa.ChunkedArray, given: NDArray[np.bool_]) -> pa.Array | pa.ChunkedArray:
    """The values where `given` is true, in order, and null elsewhere."""
    if given.all():
        return values
    buffers = np.packbits(given, bitorder="little"), np.cumsum(given, dtype=np.int64) - given
    return values.take(pa.Array.from_buffers(pa.int64(), len(given), list(map(pa.py_buffer, buffers))))


def to_numpy(array: pa.Array, column: Column) -> NDArray[Any]:
    """The rows of an array without nulls. They may be read-only."""
    count = len(array)
    for _ in column.shape:
        array = array.flatten()
    rows: NDArray[Any]
    if column.is_text or not count:
        rows = np.array(array.to_pylist(), column.dtype)
    else:
        data = np.frombuffer(array.buffers()[1], np.uint8)
        data = np.unpackbits(data, bitorder="little") if column.dtype.kind == "b" else data
        size = column.dtype.itemsize
        rows = data[array.offset * size : (array.offset + len(array)) * size].view(column.dtype)
    return rows.reshape(count, *column.shape)


class _Sink:
    closed = False

    def __init__(self, file: IO[bytes], spools: Sequence[RowSpool]) -> None:
        self._file, self._spools = file, spools

    def write(self, data: Any) -> None:
        if not any(spool.copy_if_mapped(data, self._file) for spool in self._spools):
            self._file.write(data)


def write_table(
    path: Path, arrays: Mapping[str, pa.Array], spools: Sequence[RowSpool] = ()
) -> tuple[FileEntry, dict[str, list[int]]]:
    """Writes durably, and returns where in the file each array's buffers begin. Its values are in the last.

    `spools` are those whose rows the arrays hold.
    """
    batch = pa.record_batch(list(arrays.values()), names=list(arrays))
    with path.open("wb") as file, pa.ipc.new_file(_Sink(file, spools), batch.schema) as writer:
        writer.write_batch(batch)
    sync(path)
    entry = entry_of_file(path)
    mapped = pa.py_buffer(map_file(path))
    stored = pa.ipc.open_file(mapped).get_batch(0)
    offsets = {
        name: [buffer.address - mapped.address if buffer else 0 for buffer in array.buffers()]
        for name, array in zip(arrays, stored.columns, strict=True)
    }
    return entry, offsets


def read_table(data: bytes | NDArray[np.uint8]) -> pa.Table:
    """Parses a file whose checksums have passed: Arrow can abort the process on a flipped bit."""
    try:
        table = pa.ipc.open_file(pa.py_buffer(data)).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise BadFileError(f"Arrow cannot read it ({error})") from None
    return table


def count_fields(file: FileBytes) -> int:
    """Reads only the footer, which the file ends with: then come its size in 4 bytes, and 6 magic ones."""
    end = max(0, file.entry.size - 10)
    footer_bytes = int.from_bytes(file.checked_part(end, file.entry.size)[:4].data, "little")
    file.checked_part(max(0, end - footer_bytes), end)
    try:
        return len(pa.ipc.open_file(pa.py_buffer(file.data)).schema)
    except (pa.ArrowException, OSError) as error:
        raise BadFileError(f"Arrow cannot read it ({error})") from None
