"""`arrow`: narrow columns, text and rows of changing length, uncompressed in an Arrow file."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.format import arrow
from rolloutstore.format.disk import BLOCK_BYTES, FileEntry, RowSpool
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column, check_text, is_wide
from rolloutstore.format.segment import Location
from rolloutstore.format.storage import Codec, ColumnWriter, KernelStorage, Storage, Written
from rolloutstore.indices import Indices
from rolloutstore.kernel.source import ByteLayout, Conversion, MappedColumn

_BYTE = Column(np.dtype(np.uint8), ())


class _Arrow(Codec):
    name, is_offered = "arrow", False

    def suits(self, name: str, column: Column) -> bool:
        return not is_wide(column)

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> "FieldWriter":
        return FieldWriter(folder, stem, column)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not location.file.endswith(".arrow"):
            raise ValueError("a column lies in the wrong kind of file")
        check_text(location.field, "A field")
        start = location.ends if column.is_ragged else location.offset
        if start > size - value_bytes(column.in_array, rows + column.is_ragged):
            raise ValueError("a column is larger than its file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        kind = _Texts if column.is_text else _RaggedRows if column.is_ragged else _Numbers
        return kind(open_file(location.file), location, column, rows)


def value_bytes(column: Column, rows: int) -> int:
    """What the rows take in a file. Of text and rows of changing length, that is their offsets alone."""
    return math.ceil(rows * column.row_bytes / (8 if column.dtype.kind == "b" else 1))


class _Numbers(KernelStorage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        self._file = file
        layout, unit = ByteLayout.BITS if column.dtype.kind == "b" else ByteLayout.FLAT, BLOCK_BYTES.bit_length() - 1
        table, flags = file.entry.block_checksums(), file.flags(file.entry.blocks)
        self.source = MappedColumn(layout, file.data, table, flags, rows, column.row_bytes, location.offset, unit)

    def fetch(self, rows: Indices, count: int) -> None:
        offset, size, per_byte = self.source.offset, self.column.row_bytes, 8 if self.column.dtype.kind == "b" else 1
        self._file.ensure_blocks(offset + rows * size // per_byte, offset - (-(rows + count) * size // per_byte))


class _Texts(Storage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        table = arrow.read_table(file.checked_part(0, file.entry.size))
        position = table.schema.get_field_index(location.field)
        if position < 0 or table[position].type != pa.large_string() or len(table) != rows:
            raise BadFileError(f"it lacks the text of {location.field!r}")
        self._texts = table[position]

    def fetch(self, rows: Indices, count: int) -> None:
        """The whole file was read to parse it."""

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        wanted = arrow.to_arrow((rows[:, None] + np.arange(count)).reshape(-1))
        out[runs] = np.array(self._texts.take(wanted).to_pylist(), object).reshape(-1, count)
        return 0


class _RaggedRows(Storage):
    """It gives read-only views of the file, so that a reader which picks some items copies only those."""

    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        start, self._file, self._offset = location.ends, file, location.offset
        self._ends = np.frombuffer(file.checked_part(start, start + 8 * (rows + 1)).tobytes(), "<i8")
        self._is_bits, self._item_bytes = column.dtype.kind == "b", column.item.row_bytes
        size = value_bytes(column.item, int(self._ends[-1]))
        if self._ends[0] or (np.diff(self._ends) < 0).any() or self._offset + size > file.entry.size:
            raise BadFileError(f"the lengths of its {location.field!r} are impossible")
        self._values = file.data[self._offset : self._offset + size].view()
        self._values.flags.writeable = False
        self._items = None if self._is_bits else self._values.view(column.dtype).reshape(-1, *column.item.shape)

    def _byte_ranges(self, rows: Indices, count: int) -> tuple[Indices, Indices]:
        size, per_byte = self._item_bytes, 8 if self._is_bits else 1
        starts, stops = self._ends[rows] * size // per_byte, -(-self._ends[rows + count] * size // per_byte)
        return self._offset + starts, self._offset + stops

    def fetch(self, rows: Indices, count: int) -> None:
        self._file.ensure_blocks(*self._byte_ranges(rows, count))

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        starts, stops = self._byte_ranges(rows, count)
        unchecked = np.append(0, np.cumsum(self._file.flags(self._file.entry.blocks) == 0))
        for run in np.flatnonzero(unchecked[-(-stops // BLOCK_BYTES)] > unchecked[starts // BLOCK_BYTES]).tolist():
            self._file.checked_part(int(starts[run]), int(stops[run]))
        ends = self._ends[rows[:, None] + np.arange(count + 1)].tolist()
        for run, own in zip(runs.tolist(), ends, strict=True):
            for step in range(count):
                out[run, step] = self._row(own[step], own[step + 1])
        return 0

    def _row(self, first: int, stop: int) -> NDArray[Any]:
        if self._items is not None:
            return self._items[first:stop]
        first, stop = first * self._item_bytes, stop * self._item_bytes
        bits = np.unpackbits(self._values[first // 8 : -(-stop // 8)], bitorder="little")
        return bits[first % 8 : first % 8 + stop - first].view(bool).reshape(-1, *self.column.item.shape)


class FieldWriter(ColumnWriter):
    """Collects one field of an Arrow file."""

    def __init__(self, folder: Path, stem: str, column: Column) -> None:
        self._folder, self._stem, self._column = folder, stem, column
        # Rows of changing length are kept as Arrow has them: all their items, and where each row ends among those.
        self._item = _BYTE if column.is_text else column.item if column.is_ragged else column
        self.values = RowSpool(folder / f"{stem}.rows", self._item)
        self._ends = [0]

    @property
    def working_bytes(self) -> int:
        return self.values.mark() + 8 * (len(self._ends) - 1)

    def append(self, rows: NDArray[Any]) -> None:
        if not rows.dtype.hasobject:
            self.values.append(rows)
            return
        for row in rows.tolist():
            items = np.frombuffer(row.encode(), np.uint8) if self._column.is_text else row
            self.values.append(items)
            self._ends.append(self._ends[-1] + len(items))

    def location(self, file: str, field: str, buffers: list[int]) -> Location:
        offset = 0 if self._column.is_text else buffers[-1]
        return Location(ARROW.name, file, field, offset, ends=buffers[1] if self._column.is_ragged else 0)

    def mark(self) -> Any:
        return self.values.mark(), len(self._ends)

    def roll_back(self, mark: Any) -> None:
        self.values.roll_back(mark[0])
        del self._ends[mark[1] :]

    def finish(self) -> Written:
        locations, files = write_fields(self._folder, f"{self._stem}.arrow", {self._stem: self})
        return locations[self._stem], files

    def array(self) -> pa.Array:
        if self._column.is_text:
            return arrow.text_array(np.array(self._ends, np.int64), self.values.rows())
        if self._column.is_ragged:
            return arrow.ragged_array(np.array(self._ends, np.int64), self.values.rows())
        return arrow.to_arrow(self.values.rows())


def write_fields(
    folder: Path, file: str, fields: Mapping[str, FieldWriter]
) -> tuple[dict[str, Location], dict[str, FileEntry]]:
    """Finishes columns of equally many rows in one file."""
    arrays = {name: writer.array() for name, writer in fields.items()}
    entry, offsets = arrow.write_table(folder / file, arrays, [writer.values for writer in fields.values()])
    for writer in fields.values():
        writer.values.discard()
    return {name: writer.location(file, name, offsets[name]) for name, writer in fields.items()}, {file: entry}


ARROW = _Arrow()
CODECS = [ARROW]
