"""`lz4`, `zstd` and `raw`: a Zarr v3 array in one shard file, whose chunks are whole rows."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from rolloutstore.format import disk
from rolloutstore.format.disk import FileEntry, crc32c, hex_crc32c
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column
from rolloutstore.format.segment import Location, is_shard
from rolloutstore.format.storage import Codec, ColumnWriter, KernelStorage, Storage, Written
from rolloutstore.indices import Indices
from rolloutstore.kernel.source import ByteLayout, MappedColumn, first_key_flag
from rolloutstore.platform import sync

MAX_CHUNK_BYTES = 1 << 26
_LEVEL, _BLOCK_BYTES = 5, 1 << 18
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # in the order of Blosc's numbers

# Blosc's own threads order the blocks differently from run to run. zarr-python sets this too.
blosc.use_threads = False


def _tables_bytes(location: Location, rows: int) -> int:
    return (20 if location.chunk_checksums else 16) * -(-rows // location.chunk_rows) + 4


def _parse_tables(
    tail: NDArray[np.uint8], chunks: int, entry: FileEntry
) -> tuple[NDArray[np.uint64], NDArray[np.uint32] | None]:
    """Each chunk's offset and size, which may still lie outside the file, and from format 2 on its checksum."""
    split = len(tail) - 4 - 16 * chunks
    if hex_crc32c(tail[:-4]) != entry.crc32c or crc32c(tail[split:-4]) != int.from_bytes(tail[-4:].data, "little"):
        raise BadFileError("its chunk index fails its checksum, or belongs to another store")
    return tail[split:-4].view("<u8").reshape(-1, 2), tail[:split].view("<u4") if split else None


def checked_chunks(file: BinaryIO, entry: FileEntry) -> Iterator[bytes]:
    """Reads a whole shard, whatever its codec and rows: the index's last entry says where the tables begin."""
    file.seek(max(entry.size - 20, 0))
    file.seek(min(int.from_bytes(file.read(8), "little") + int.from_bytes(file.read(8), "little"), entry.size))
    tail = file.read()
    # In format 1 the index is the only table, so its own checksum is the one that the manifest has.
    has_checksums = tail[:-5:-1].hex() != entry.crc32c
    count = (len(tail) - 4) // (20 if has_checksums else 16)
    places, checksums = _parse_tables(np.frombuffer(tail, np.uint8), count, entry)
    for number, (start, size) in enumerate(places.tolist()):
        file.seek(start)
        chunk = file.read(size)
        stated = int.from_bytes(chunk[-4:], "little")
        if stated != crc32c(chunk[:-4]) or (checksums is not None and stated != checksums[number]):
            raise BadFileError("it fails its checksum")
        yield chunk


class Compression(NamedTuple):
    """A codec, and how Blosc first regroups the bytes or bits of each number. Every chunk's header repeats that."""

    codec: str
    shuffle: str = "noshuffle"

    def zarr_codecs(self, column: Column) -> list[dict[str, Any]]:
        """Those between `bytes` and `crc32c`."""
        settings = {
            "cname": "lz4hc" if self.codec == "lz4" else "zstd",
            "clevel": _LEVEL,
            "shuffle": self.shuffle,
            "typesize": column.dtype.itemsize if self.codec == "zstd" else 1,
            "blocksize": _BLOCK_BYTES,
        }
        return [] if self.codec == "raw" else [{"name": "blosc", "configuration": settings}]

    def encode(self, chunk: bytes | memoryview, column: Column, rows: int) -> bytes:
        """With its checksum. A last chunk is padded to so many rows."""
        if missing := rows * column.row_bytes - len(chunk):
            chunk = bytes(chunk) + bytes(missing)
        if self.codec == "raw":
            return with_checksum(bytes(chunk))
        settings = self.zarr_codecs(column)[0]["configuration"]
        items, name = np.frombuffer(chunk, f"u{settings['typesize']}"), settings["cname"].encode()
        return with_checksum(blosc.compress(items, name, _LEVEL, _SHUFFLES.index(self.shuffle), _BLOCK_BYTES))


def with_checksum(encoded: bytes) -> bytes:
    return encoded + crc32c(encoded).to_bytes(4, "little")


CHUNK_BYTES = 200_000
_SAMPLE_BYTES = 1 << 22
_SAMPLE_CHUNKS = 6
# The share of the raw bytes that a codec must save to be worth its slower reading.
_READING_COSTS = {"raw": 0, "lz4": 1 / 3, "zstd": 0.37}


def _candidates(codec: str, column: Column) -> list[Compression]:
    """LZ4 chunks stay unshuffled, so that the kernel can stop decoding at the last row it needs."""
    shuffles = _SHUFFLES[1:] if column.dtype.itemsize > 1 else _SHUFFLES[:1]
    zstd = [Compression("zstd", shuffle) for shuffle in shuffles]
    if codec != "auto":
        return zstd if codec == "zstd" else [Compression(codec)]
    # zstd decodes whole chunks, which only large rows can afford. Shuffling parts depth's noise from its smooth bits.
    may_be_depth = column.dtype.itemsize > 1 and len(column.shape) > 1 and column.row_bytes > CHUNK_BYTES // 4
    return [Compression("raw"), Compression("lz4"), *(zstd if may_be_depth else [])]


class Chunks(Codec):
    """No data shrinks further than `best_ratio`, so a file's size bounds the memory that its rows take."""

    def __init__(self, name: str, layout: ByteLayout, best_ratio: int) -> None:
        self.name, self._layout, self._best_ratio = name, layout, best_ratio

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> ColumnWriter:
        return ShardWriter(folder, stem, column, _candidates(self.name, column), CHUNK_BYTES // column.row_bytes)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not is_shard(location.file) or column.in_array.is_text:
            raise ValueError("a column lies in the wrong kind of file")
        if not 1 <= location.chunk_rows <= max(1, MAX_CHUNK_BYTES // column.row_bytes):
            raise ValueError("a chunk is empty or too large")
        decoded = max(rows, location.chunk_rows) * column.row_bytes
        if _tables_bytes(location, rows) + decoded // self._best_ratio > size:
            raise ValueError("a column is larger than its file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        return ShardStorage(open_file(location.file), location, column, rows, self._layout)


class ShardStorage(KernelStorage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int, layout: ByteLayout) -> None:
        super().__init__(column, rows)
        self._file, size = file, file.entry.size
        tail = file.part(size - _tables_bytes(location, rows), size)
        index, checksums = _parse_tables(tail, -(-rows // location.chunk_rows), file.entry)
        flags = file.flags(first_key_flag(len(index), size) if layout == ByteLayout.KEYFRAME_CHUNKS else len(index))
        self.source = MappedColumn(
            layout, file.data, index, flags, rows, column.row_bytes, 0, location.chunk_rows, checksums
        )

    def fetch(self, rows: Indices, count: int) -> None:
        unit = self.source.unit
        firsts = rows[:, None] + np.minimum(np.arange(0, count + unit - 1, unit), count - 1)
        self._file.ensure(*self._byte_ranges(np.unique(firsts // unit)))

    def _byte_ranges(self, chunks: Indices) -> tuple[Indices, Indices]:
        starts, sizes = np.minimum(self.source.table[chunks], self._file.entry.size).astype(np.int64).T
        return starts, np.minimum(starts + sizes, self._file.entry.size)


class ShardWriter(ColumnWriter):
    """Among several candidates, a sample of the first few megabytes decides."""

    def __init__(self, folder: Path, stem: str, column: Column, candidates: list[Compression], chunk_rows: int) -> None:
        self._folder, self._column, self._array = folder, column, f"{stem}.zarr"
        self._name = f"{self._array}/c" + ".0" * (1 + len(column.shape))
        self._candidates, self._chunk_rows = candidates, max(1, chunk_rows)
        self._sizes: list[int] = []
        self._checksums, self._waiting = bytearray(), bytearray()
        self._rows = self._written = 0
        (folder / self._array).mkdir()

    @property
    def working_bytes(self) -> int:
        return self._rows * self._column.row_bytes

    def append(self, rows: NDArray[Any]) -> None:
        self._rows += len(rows)
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
        enough = _SAMPLE_BYTES if len(self._candidates) > 1 else self._chunk_rows * self._column.row_bytes
        if len(self._waiting) + len(data) < enough:
            self._waiting += data
        else:
            self._write_whole_chunks(data)

    def mark(self) -> Any:
        """The waiting bytes need no copy, since a buffer only grows until another takes its place."""
        return len(self._sizes), self._written, self._rows, self._candidates, self._waiting, len(self._waiting)

    def roll_back(self, mark: Any) -> None:
        chunks, self._written, self._rows, self._candidates, waiting, size = mark
        del self._sizes[chunks:], self._checksums[4 * chunks :]
        self._waiting = waiting[:size]

    def finish(self) -> Written:
        self._chunk_rows = min(self._chunk_rows, self._rows)
        self._write_whole_chunks(b"")  # first, so that padding has no say in the codec
        if self._waiting:
            self._write([self._waiting])
        (chosen,) = self._candidates
        sizes = np.array(self._sizes, np.uint64)
        index = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
        size = disk.write_at(self._folder / self._name, self._written, [self._checksums, with_checksum(index)])
        sync(self._folder / self._name)
        metadata = f"{self._array}/zarr.json"
        described = disk.write_durably(self._folder / metadata, self._metadata(chosen))
        sync(self._folder / self._array)
        files = {metadata: described, self._name: FileEntry(size, hex_crc32c(bytes(self._checksums) + index))}
        return Location(chosen.codec, self._name, chunk_rows=self._chunk_rows, chunk_checksums=True), files

    def _write_whole_chunks(self, data: bytes | memoryview) -> None:
        """Of the waiting bytes and `data`. Only what completes a waiting chunk is copied."""
        size = self._chunk_rows * self._column.row_bytes
        completing = -len(self._waiting) % size
        self._waiting += data[:completing]
        parts = memoryview(self._waiting), data[completing:]
        chunks = [part[at : at + size] for part in parts for at in range(0, len(part), size)]
        rest = chunks.pop() if chunks and len(chunks[-1]) < size else b""
        if chunks:
            self._write(chunks)
        self._waiting = bytearray(rest)

    def _write(self, chunks: list[Any]) -> None:
        tried = self._choose(chunks) if len(self._candidates) > 1 else {}
        encoded = [tried.get(i) or self._encode(self._candidates[0], chunk) for i, chunk in enumerate(chunks)]
        self._written = disk.write_at(self._folder / self._name, self._written, encoded)
        self._sizes += map(len, encoded)
        self._checksums += b"".join(chunk[-4:] for chunk in encoded)

    def _encode(self, way: Compression, chunk: memoryview) -> bytes:
        return way.encode(chunk, self._column, self._chunk_rows)

    def _choose(self, chunks: list[Any]) -> dict[int, bytes]:
        """Leaves one candidate, and returns the chunks that it has encoded."""
        # Spread out, since frames come in spells: a blank start, a noisy night.
        sample = range(len(chunks) - 1, -1, -math.ceil(len(chunks) / _SAMPLE_CHUNKS))
        tried = {way: {i: self._encode(way, chunks[i]) for i in sample} for way in self._candidates}
        raw_bytes = len(sample) * len(chunks[0])
        best = min(tried, key=lambda way: sum(map(len, tried[way].values())) + _READING_COSTS[way.codec] * raw_bytes)
        self._candidates = [best]
        return tried[best]

    def _metadata(self, compression: Compression) -> bytes:
        column, little_endian = self._column, {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": [self._chunk_rows, *column.shape],
            "codecs": [little_endian, *compression.zarr_codecs(column), {"name": "crc32c"}],
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self._rows, *column.shape],
            "data_type": column.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [len(self._sizes) * self._chunk_rows, *column.shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": False if column.dtype.kind == "b" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        return json.dumps(document).encode()


AUTO = Chunks("auto", ByteLayout.LZ4_CHUNKS, 1)  # only for writing, so it is not registered
LZ4 = Chunks("lz4", ByteLayout.LZ4_CHUNKS, 1 << 8)
CODECS = [LZ4, Chunks("zstd", ByteLayout.BLOSC_CHUNKS, 1 << 15), Chunks("raw", ByteLayout.RAW_CHUNKS, 1)]
