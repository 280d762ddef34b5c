"""`keyframe`: a shard in which each row is decoded by itself, from a few key frames of its chunk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.codecs import chunks
from rolloutstore.format.codecs.chunks import ChunkWriter
from rolloutstore.format.disk import crc32c
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column, is_wide
from rolloutstore.format.segment import Location, is_shard
from rolloutstore.format.storage import Codec, ColumnWriter, KernelStorage, Storage, Written
from rolloutstore.indices import Indices
from rolloutstore.kernel import backend
from rolloutstore.kernel.gather import MAX_ROW_BYTES, encode_chunk
from rolloutstore.kernel.source import KEY_BLOCK, Layout, Source, first_key_flag
from rolloutstore.kernel.twin import BadChunkError, KeyChunk
from rolloutstore.messages import warn

ZARR_NAME = "rolloutstore.keyframe"
# Rows share key frames within a chunk, and a writer holds one chunk in memory.
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 24, 1024


class Keyframes(Codec):
    name = "keyframe"

    def suits(self, name: str, column: Column) -> bool:
        return is_wide(column) and column.row_bytes <= MAX_ROW_BYTES

    def check_column(self, name: str, column: Column) -> None:
        super().check_column(name, column)
        if column.row_bytes > MAX_ROW_BYTES:
            raise ArgumentError(f"A row of {name!r} is over 64 MiB, which keyframe cannot hold. Choose lz4 for it.")

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> ColumnWriter:
        if backend.native is None:
            message = f"Only the C kernel encodes key frames, so these rows are stored as lz4. {backend.why_missing()}"
            warn(message)
            return ChunkWriter(folder, stem, column, "lz4")
        return _KeyframeWriter(folder, stem, column)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not is_shard(location.file) or column.in_array.is_text:
            raise ValueError("a column lies in the wrong kind of file")
        if not 1 <= location.chunk_rows <= min(_CHUNK_ROWS, chunks.MAX_CHUNK_BYTES // column.row_bytes):
            raise ValueError("a chunk is empty or too large")
        if chunks.tables_bytes(location, rows) + 4 * rows > size:  # even a repeated row takes four bytes
            raise ValueError("a column is larger than its file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        return _KeyframeStorage(open_file(location.file), location, column, rows)


class _KeyframeStorage(KernelStorage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        index, checksums = chunks.read_tables(file, location, rows)
        flags, layout = file.flags(first_key_flag(len(index), len(file.data))), Layout.KEYFRAME_CHUNKS
        self.source = Source(layout, file.data, index, flags, rows, column.row_bytes, 0, location.chunk_rows, checksums)
        self._file = file

    def fetch(self, rows: Indices, count: int) -> None:
        """In two turns: a chunk's ends say where its key frames and records lie, and hold their checksums."""
        source, file = self.source, self._file
        numbers, wanted = np.divmod(np.unique(rows[:, None] + np.arange(count, dtype=np.int64)), source.unit)
        distinct, firsts = np.unique(numbers, return_index=True)
        starts, sizes = np.minimum(source.table[distinct], len(file.data)).astype(np.int64).T
        ends = np.minimum(starts + sizes, len(file.data))
        listings = np.minimum(starts + 8 + 4 * source.unit, ends)
        checksums = np.maximum(ends - 4 * (sizes // KEY_BLOCK + 2), starts)
        file.ensure(np.concatenate([starts, checksums]), np.concatenate([listings, ends]))
        ranges = []
        for start, end, members in zip(starts.tolist(), ends.tolist(), np.split(wanted, firsts[1:]), strict=True):
            try:
                chunk = KeyChunk(file.data[start : max(start, end - 4)], source.unit, source.row_bytes)
                low, high = chunk.records(members)
            except BadChunkError:
                raise BadFileError("it cannot be decoded") from None
            blocks = np.stack([np.append(low, 0) // KEY_BLOCK, -(-np.append(high, chunk.head_size) // KEY_BLOCK)])
            ranges.append(np.minimum(start + KEY_BLOCK * blocks, end))
        file.ensure(*np.unique(np.concatenate(ranges, axis=1), axis=1))

    def verify(self) -> None:
        super().verify()
        # No row needs a block that holds only padding, but other Zarr readers check whole chunks.
        for start, size in self.source.table.tolist():
            chunk = self._file.part(start, start + size)
            if crc32c(chunk[:-4]) != int.from_bytes(chunk[-4:].data, "little"):
                raise BadFileError("it fails its checksum")


class _KeyframeWriter(ColumnWriter):
    """It need not know where episodes end, since the encoder finds each scene's key frames by their content."""

    def __init__(self, folder: Path, stem: str, column: Column) -> None:
        self._shard, self._column = chunks.ShardFile(folder, stem, column), column
        self._chunk_rows = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // column.row_bytes))
        self._rows = 0
        self._waiting = self._new_buffer()

    def append(self, rows: NDArray[Any]) -> None:
        while len(rows):
            filled = self._rows % self._chunk_rows
            taken, rows = rows[: self._chunk_rows - filled], rows[self._chunk_rows - filled :]
            self._waiting[filled : filled + len(taken)] = taken
            self._rows += len(taken)
            if self._rows % self._chunk_rows == 0:
                self._write(self._waiting)
                self._waiting = self._new_buffer()  # a mark may still hold the old one

    def mark(self) -> Any:
        return self._rows, self._waiting

    def roll_back(self, mark: Any) -> None:
        self._rows, self._waiting = mark
        self._shard.keep(self._rows // self._chunk_rows)

    def finish(self) -> Written:
        left = self._rows % self._chunk_rows
        self._chunk_rows = min(self._chunk_rows, self._rows)
        if left:
            self._write(self._waiting[:left])
        compression = {"name": ZARR_NAME, "configuration": {"row_bytes": self._column.row_bytes}}
        files = self._shard.finish(self._rows, self._chunk_rows, [compression])
        return Location(Keyframes.name, self._shard.name, chunk_rows=self._chunk_rows, chunk_checksums=True), files

    def _new_buffer(self) -> NDArray[Any]:
        return np.empty((self._chunk_rows, *self._column.shape), self._column.dtype)

    def _write(self, rows: NDArray[Any]) -> None:
        self._shard.extend([chunks.with_checksum(encode_chunk(rows, self._chunk_rows))])


CODECS = [Keyframes()]
