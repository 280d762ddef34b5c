"""What a codec provides: a way to write one column of one segment, and a way to read it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column, is_wide
from rolloutstore.format.segment import Location
from rolloutstore.indices import Indices
from rolloutstore.kernel.gather import SourceTable
from rolloutstore.kernel.source import COPY, SKIP, Conversion, GatherError, MappedColumn, Status
from rolloutstore.media.encoded import EncodedRows

SLICE_BYTES = 1 << 22
Written = tuple[Location, dict[str, FileEntry]]


def empty_rows(column: Column, *counts: int) -> NDArray[Any]:
    return np.empty((*counts, *column.in_array.shape), column.in_array.dtype)


def blank_rows(column: Column, count: int) -> NDArray[Any]:
    rows = empty_rows(column, count)
    rows.fill(np.zeros((0, *column.item.shape), column.dtype) if column.is_ragged else "" if column.is_text else 0)
    return rows


def slices(count: int, row_bytes: int) -> Iterator[slice]:
    """Cuts `count` rows into pieces of a few megabytes."""
    step = max(1, SLICE_BYTES // row_bytes)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def joined_items(rows: NDArray[Any]) -> Iterator[tuple[Indices, NDArray[Any]]]:
    """The items of rows of changing length, a few megabytes at a time, with the position of each item's row."""
    pieces = np.cumsum([row.nbytes for row in rows]) // SLICE_BYTES
    for part in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(pieces)) + 1):
        if len(owners := np.repeat(part, list(map(len, rows[part])))):
            yield owners, np.concatenate(list(rows[part]))


class ColumnWriter(ABC):
    """Streams rows into files, in bounded memory."""

    @property
    @abstractmethod
    def working_bytes(self) -> int:
        """What the rows count towards a segment's size: their decoded bytes, but JPEG and video as they are stored."""

    def announce(self, counts: Indices) -> None:  # noqa: B027  most codecs do not care where episodes end
        """The rows that come next form episodes of these many rows each, history and final rows included."""

    @abstractmethod
    def append(self, rows: NDArray[Any]) -> None:
        """Decoded rows of the column's dtype and shape. They may end anywhere in an episode."""

    def takes(self, rows: EncodedRows) -> bool:
        """Whether `append_encoded` would store these frames as they are."""
        return False

    def can_follow(self, rows: EncodedRows) -> bool:
        """Whether stock readers would show these frames rightly if they came next in the same file."""
        return True

    def append_encoded(self, rows: EncodedRows) -> None:
        """Rows that were not announced, given while no announced ones are due."""
        raise NotImplementedError

    @abstractmethod
    def mark(self) -> Any:
        """The state between two episodes."""

    @abstractmethod
    def roll_back(self, mark: Any) -> None:
        """Forgets all that came after the mark."""

    @abstractmethod
    def finish(self) -> Written:
        """Makes the files durable. They share one `top_name`."""


class Storage(ABC):
    """One column of one segment, open for reading by any number of threads. Damage raises BadFileError.

    No byte reaches a decoder before it has passed a checksum that the manifest vouches for.
    """

    # What the kernel needs, if it can read the column. Its runs then join one call with those of other segments.
    source: MappedColumn | None = None

    def __init__(self, column: Column, rows: int) -> None:
        self.column, self.rows = column, rows

    @abstractmethod
    def fetch(self, rows: Indices, count: int) -> None:
        """Ensures the bytes that a run of `count` rows from each of `rows` needs. Lazy files get this call first."""

    @abstractmethod
    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        """Fills `out[runs[i]]` with `count` converted rows from `rows[i]`, and returns the bytes decoded.

        `out` is contiguous, with one row for each run of the whole gather.
        """

    def encoded(self, start: int, stop: int) -> EncodedRows | None:
        """These rows as JPEG or video frames, if that is how they are stored. Ask each of its `parts`."""
        return None

    def read(self, start: int, stop: int) -> NDArray[Any]:
        rows, out = np.array([start]), empty_rows(self.column, stop - start)
        self.fetch(rows, stop - start)
        self.gather(rows, stop - start, out.reshape(1, -1), np.array([0]), COPY)
        return out

    def verify(self) -> None:
        for part in slices(self.rows, self.column.row_bytes):
            self.read(part.start, part.stop)

    def parts(self, bounds: Indices) -> Iterator[tuple["Storage", Indices]]:
        """Cuts the episodes between these bounds wherever their codec changes, and gives each piece's own bounds."""
        yield self, bounds


class KernelStorage(Storage):
    """A column that the kernel, or its twin, reads."""

    source: MappedColumn

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        every = np.full(len(out), SKIP)
        every[runs] = rows
        table = SourceTable(1, self.column.row_bytes, lambda slot: self.source)
        try:
            return table.gather(np.zeros_like(every), every, count, out, conversion)
        except GatherError as error:
            raise bad_file(error) from None


def bad_file(error: GatherError) -> BadFileError:
    return BadFileError("it fails its checksum" if error.status == Status.BAD_CHECKSUM else "it cannot be decoded")


class Codec(ABC):
    """A module of `format/codecs` lists its codecs in `CODECS`, and that is all that it takes to add one."""

    name: str
    is_lossy = False
    is_offered = True  # whether `codec=` may name it

    def suits(self, name: str, column: Column) -> bool:
        """Whether it applies to this column when it is given for all columns, or for a group."""
        return is_wide(column)

    def check_column(self, name: str, column: Column) -> None:
        """Raises ArgumentError if it cannot hold a column for which it was named."""
        if column.in_array.is_text:
            raise ArgumentError(f"{name!r} is {column}, which {self.name} cannot hold. Leave it out of codec.")

    def settings(self, option: str | None) -> dict[str, int | str]:
        """What follows the colon in a name such as "jpeg:95", as a Location's settings."""
        if option is not None:
            raise ArgumentError(f"The codec {self.name} takes no option. Leave ':{option}' out.")
        return {}

    @abstractmethod
    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> ColumnWriter:
        """Its files are `<stem>.<suffix>` in the folder, or lie in a folder of such a name."""

    @abstractmethod
    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        """Raises ValueError if a manifest's entry is impossible for a file of this size. Nothing is read."""

    @abstractmethod
    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        """`open_file` takes a name in the segment's folder."""


class Encoding(NamedTuple):
    """How one column is written."""

    codec: Codec
    settings: dict[str, int | str]
    automatic: bool
    keeps_loose_files: bool = False

    def keeps(self, rows: EncodedRows) -> bool:
        """Whether frames that are encoded already stay as they are."""
        if self.codec.is_lossy:
            return rows.codec == self.codec.name and self.settings.items() <= rows.settings.items()
        return self.automatic and (self.keeps_loose_files or not rows.is_loose)
