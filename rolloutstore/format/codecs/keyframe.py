"""`keyframe`: a shard in which each row is decoded by itself, from a few key frames of its chunk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.format.codecs.chunks import LZ4, Chunks, Compression, ShardStorage, ShardWriter, with_checksum
from rolloutstore.format.disk import crc32c
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column, is_wide
from rolloutstore.format.segment import Location
from rolloutstore.format.storage import ColumnWriter, Storage
from rolloutstore.indices import Indices
from rolloutstore.kernel import backend
from rolloutstore.kernel.gather import MAX_ROW_BYTES, encode_chunk
from rolloutstore.kernel.source import KEY_BLOCK, ByteLayout
from rolloutstore.kernel.twin import BadChunkError, KeyChunk
from rolloutstore.messages import warn

ZARR_NAME = "rolloutstore.keyframe"
# Rows share key frames within a chunk, and a writer holds one chunk in memory.
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 24, 1024


class Keyframes(Chunks):
    def suits(self, name: str, column: Column) -> bool:
        return is_wide(column) and column.row_bytes <= MAX_ROW_BYTES

    def check_column(self, name: str, column: Column) -> None:
        super().check_column(name, column)
        if column.row_bytes > MAX_ROW_BYTES:
            raise ArgumentError(f"A row of {name!r} is over 64 MiB, which keyframe cannot hold. Choose lz4 for it.")

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> ColumnWriter:
        if backend.native is None:
            warn(f"Only the C kernel encodes key frames, so these rows are stored as lz4. {backend.why_missing()}")
            return LZ4.writer(folder, stem, column, settings)
        chunk_rows = min(_CHUNK_ROWS, _CHUNK_BYTES // column.row_bytes)
        return ShardWriter(folder, stem, column, [_KeyframeCompression(self.name)], chunk_rows)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        super().check(location, column, rows, size - 4 * rows)  # even a repeated row takes four bytes
        if location.chunk_rows > _CHUNK_ROWS or column.row_bytes > MAX_ROW_BYTES:
            raise ValueError("a chunk is empty or too large")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        return _KeyframeStorage(open_file(location.file), location, column, rows, self._layout)


class _KeyframeStorage(ShardStorage):
    def fetch(self, rows: Indices, count: int) -> None:
        """In two turns: a chunk's ends say where its key frames and records lie, and hold their checksums."""
        source, file = self.source, self._file
        numbers, wanted = np.divmod(np.unique(rows[:, None] + np.arange(count, dtype=np.int64)), source.unit)
        distinct, firsts = np.unique(numbers, return_index=True)
        starts, ends = self._byte_ranges(distinct)
        listings = np.minimum(starts + 8 + 4 * source.unit, ends)
        checksums = np.maximum(ends - 4 * ((ends - starts) // KEY_BLOCK + 2), starts)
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


class _KeyframeCompression(Compression):
    """It need not know where episodes end, since the encoder finds each scene's key frames by their content."""

    def zarr_codecs(self, column: Column) -> list[dict[str, Any]]:
        return [{"name": ZARR_NAME, "configuration": {"row_bytes": column.row_bytes}}]

    def encode(self, chunk: bytes | memoryview, column: Column, rows: int) -> bytes:
        return with_checksum(encode_chunk(np.frombuffer(chunk, column.dtype).reshape(-1, *column.shape), rows))


CODECS = [Keyframes("keyframe", ByteLayout.KEYFRAME_CHUNKS, best_ratio=MAX_ROW_BYTES)]
