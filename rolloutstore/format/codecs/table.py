"""`arrow`: narrow columns and text, uncompressed in an Arrow file that several columns may share."""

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
from rolloutstore.kernel.source import Conversion, Layout, Source

_BYTE = Column(np.dtype(np.uint8), ())


class _Arrow(Codec):
    name = "arrow"

    def suits(self, name: str, column: Column) -> bool:
        return not is_wide(column)

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> "FieldWriter":
        return FieldWriter(folder, stem, column)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not location.file.endswith(".arrow"):
            raise ValueError("a column lies in the wrong kind of file")
        check_text(location.field, "A field")
        if location.offset + value_bytes(column, rows) > size:
            raise ValueError("a column is larger than its file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        return (_Texts if column.is_text else _Numbers)(open_file(location.file), location, column, rows)


def value_bytes(column: Column, rows: int) -> int:
    """What the rows take in a file. Of text, that is their offsets alone."""
    return math.ceil(rows * column.row_bytes / (8 if column.dtype.kind == "b" else 1))


class _Numbers(KernelStorage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        self._file = file
        layout, unit = Layout.BITS if column.dtype.kind == "b" else Layout.FLAT, BLOCK_BYTES.bit_length() - 1
        table, flags = file.entry.block_checksums(), file.flags(file.entry.blocks)
        self.source = Source(layout, file.data, table, flags, rows, column.row_bytes, location.offset, unit)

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


class FieldWriter(ColumnWriter):
    """Collects one field of an Arrow file."""

    def __init__(self, folder: Path, stem: str, column: Column) -> None:
        self._folder, self._stem, self._column = folder, stem, column
        # Text is kept as Arrow has it: the bytes of all rows, and where each row ends among them.
        self._values = RowSpool(folder / f"{stem}.rows", _BYTE if column.is_text else column)
        self._ends = [0]

    @property
    def text_bytes(self) -> int:
        return self._ends[-1]

    def append(self, rows: NDArray[Any]) -> None:
        if not self._column.is_text:
            self._values.append(rows)
            return
        for text in rows.tolist():
            self._values.append(np.frombuffer(text.encode(), np.uint8))
            self._ends.append(self._values.mark())

    def mark(self) -> Any:
        return self._values.mark(), len(self._ends)

    def roll_back(self, mark: Any) -> None:
        self._values.roll_back(mark[0])
        del self._ends[mark[1] :]

    def finish(self) -> Written:
        locations, files = write_fields(self._folder, f"{self._stem}.arrow", {self._stem: self})
        return locations[self._stem], files

    def discard(self) -> None:
        self._values.discard()

    def array(self) -> pa.Array:
        if self._column.is_text:
            return arrow.text_array(np.array(self._ends, np.int64), self._values.rows())
        return arrow.to_arrow(self._values.rows())


def write_fields(
    folder: Path, file: str, fields: Mapping[str, FieldWriter]
) -> tuple[dict[str, Location], dict[str, FileEntry]]:
    """Finishes columns of equally many rows in one file."""
    entry, offsets = arrow.write_table(folder / file, {name: writer.array() for name, writer in fields.items()})
    for writer in fields.values():
        writer.discard()
    return {name: Location("arrow", file, name, offsets[name]) for name in fields}, {file: entry}


ARROW = _Arrow()
CODECS = [ARROW]
