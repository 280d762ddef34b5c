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
from rolloutstore.kernel.source import Layout, Source
from rolloutstore.platform import sync

MAX_CHUNK_BYTES = 1 << 26
_LEVEL, _BLOCK_BYTES = 5, 1 << 18
_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # in the order of Blosc's numbers

# Blosc's own threads order the blocks differently from run to run. zarr-python sets this too.
blosc.use_threads = False


class Tables(NamedTuple):
    """What ends a shard. Whoever uses an offset checks it against the file's size."""

    places: NDArray[np.uint64]  # each chunk's offset and size
    checksums: NDArray[np.uint32] | None  # each chunk's, in format 2

    def ensure(self, file: FileBytes, chunks: Indices) -> None:
        offsets, sizes = np.minimum(self.places[chunks], file.entry.size).astype(np.int64).T
        file.ensure(offsets, np.minimum(offsets + sizes, file.entry.size))


def tables_bytes(location: Location, rows: int) -> int:
    return (20 if location.chunk_checksums else 16) * -(-rows // location.chunk_rows) + 4


def read_tables(file: FileBytes, location: Location, rows: int) -> Tables:
    tail = file.part(file.entry.size - tables_bytes(location, rows), file.entry.size)
    return _parse_tables(tail, -(-rows // location.chunk_rows), file.entry)


def _parse_tables(tail: NDArray[np.uint8], chunks: int, entry: FileEntry) -> Tables:
    split = len(tail) - 4 - 16 * chunks
    if hex_crc32c(tail[:-4]) != entry.crc32c or crc32c(tail[split:-4]) != int.from_bytes(tail[-4:].data, "little"):
        raise BadFileError("its chunk index fails its checksum, or belongs to another store")
    return Tables(tail[split:-4].view("<u8").reshape(-1, 2), tail[:split].view("<u4") if split else None)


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

    def settings(self, column: Column) -> dict[str, Any]:
        return {
            "cname": "lz4hc" if self.codec == "lz4" else "zstd",
            "clevel": _LEVEL,
            "shuffle": self.shuffle,
            "typesize": column.dtype.itemsize if self.codec == "zstd" else 1,
            "blocksize": _BLOCK_BYTES,
        }

    def encode(self, chunk: bytes | memoryview, column: Column) -> bytes:
        if self.codec == "raw":
            return with_checksum(bytes(chunk))
        settings = self.settings(column)
        items, name = np.frombuffer(chunk, f"u{settings['typesize']}"), settings["cname"].encode()
        return with_checksum(blosc.compress(items, name, _LEVEL, _SHUFFLES.index(self.shuffle), _BLOCK_BYTES))


def with_checksum(encoded: bytes) -> bytes:
    return encoded + crc32c(encoded).to_bytes(4, "little")


class ShardFile:
    """A shard that is being written. Its chunks are encoded, and each ends with its checksum."""

    def __init__(self, folder: Path, stem: str, column: Column) -> None:
        self._folder, self._column, self._array = folder, column, f"{stem}.zarr"
        self.name = f"{self._array}/c" + ".0" * (1 + len(column.shape))
        self._sizes: list[int] = []
        self._checksums = bytearray()
        self._written = 0
        (folder / self._array).mkdir()

    def __len__(self) -> int:
        return len(self._sizes)

    def extend(self, chunks: list[bytes]) -> None:
        self._written = disk.write_at(self._folder / self.name, self._written, chunks)
        self._sizes += map(len, chunks)
        self._checksums += b"".join(chunk[-4:] for chunk in chunks)

    def keep(self, chunks: int) -> None:
        """Forgets all later chunks."""
        del self._sizes[chunks:], self._checksums[4 * chunks :]
        self._written = sum(self._sizes)

    def finish(self, rows: int, chunk_rows: int, compression: list[dict[str, Any]]) -> dict[str, FileEntry]:
        """`compression` has the Zarr codecs between `bytes` and `crc32c`."""
        sizes = np.array(self._sizes, np.uint64)
        index = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
        size = disk.write_at(self._folder / self.name, self._written, [self._checksums, with_checksum(index)])
        sync(self._folder / self.name)
        metadata = f"{self._array}/zarr.json"
        described = disk.write_durably(self._folder / metadata, self._metadata(rows, chunk_rows, compression))
        sync(self._folder / self._array)
        return {metadata: described, self.name: FileEntry(size, hex_crc32c(bytes(self._checksums) + index))}

    def _metadata(self, rows: int, chunk_rows: int, compression: list[dict[str, Any]]) -> bytes:
        column, little_endian = self._column, {"name": "bytes", "configuration": {"endian": "little"}}
        sharding = {
            "chunk_shape": [chunk_rows, *column.shape],
            "codecs": [little_endian, *compression, {"name": "crc32c"}],
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        document = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [rows, *column.shape],
            "data_type": column.dtype.name,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": [len(self) * chunk_rows, *column.shape]},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": False if column.dtype.kind == "b" else 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        return json.dumps(document).encode()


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

    def __init__(self, name: str, layout: Layout, best_ratio: int) -> None:
        self.name, self._layout, self._best_ratio = name, layout, best_ratio

    def writer(self, folder: Path, stem: str, column: Column, settings: dict[str, int | str]) -> ColumnWriter:
        return ChunkWriter(folder, stem, column, self.name)

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not is_shard(location.file) or column.in_array.is_text:
            raise ValueError("a column lies in the wrong kind of file")
        if not 1 <= location.chunk_rows <= max(1, MAX_CHUNK_BYTES // column.row_bytes):
            raise ValueError("a chunk is empty or too large")
        decoded = max(rows, location.chunk_rows) * column.row_bytes
        if tables_bytes(location, rows) + decoded // self._best_ratio > size:
            raise ValueError("a column is larger than its file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        return _ChunkStorage(open_file(location.file), location, column, rows, self._layout)


class _ChunkStorage(KernelStorage):
    def __init__(self, file: FileBytes, location: Location, column: Column, rows: int, layout: Layout) -> None:
        super().__init__(column, rows)
        self._file, self._tables = file, read_tables(file, location, rows)
        index, checksums = self._tables
        flags = file.flags(len(index))
        self.source = Source(layout, file.data, index, flags, rows, column.row_bytes, 0, location.chunk_rows, checksums)

    def fetch(self, rows: Indices, count: int) -> None:
        unit = self.source.unit
        firsts = rows[:, None] + np.minimum(np.arange(0, count + unit - 1, unit), count - 1)
        self._tables.ensure(self._file, np.unique(firsts // unit))


class ChunkWriter(ColumnWriter):
    """Where several compressions are possible, a sample of the first few megabytes decides."""

    def __init__(self, folder: Path, stem: str, column: Column, codec: str) -> None:
        self._shard, self._column = ShardFile(folder, stem, column), column
        self._candidates = _candidates(codec, column)
        self._chunk_rows = max(1, CHUNK_BYTES // column.row_bytes)
        self._rows = 0
        self._waiting = b""

    def append(self, rows: NDArray[Any]) -> None:
        self._rows += len(rows)
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
        if len(self._waiting) + len(data) < (_SAMPLE_BYTES if len(self._candidates) > 1 else CHUNK_BYTES):
            self._waiting += data
        else:
            self._write_whole_chunks(data)

    def mark(self) -> Any:
        return len(self._shard), self._rows, self._waiting, self._candidates

    def roll_back(self, mark: Any) -> None:
        chunks, self._rows, self._waiting, self._candidates = mark
        self._shard.keep(chunks)

    def finish(self) -> Written:
        self._chunk_rows = min(self._chunk_rows, self._rows)
        self._write_whole_chunks(b"")  # first, so that padding has no say in the codec
        self._write_whole_chunks(bytes(-self._rows % self._chunk_rows * self._column.row_bytes))
        (chosen,) = self._candidates
        blosc = {"name": "blosc", "configuration": chosen.settings(self._column)}
        files = self._shard.finish(self._rows, self._chunk_rows, [] if chosen.codec == "raw" else [blosc])
        return Location(chosen.codec, self._shard.name, chunk_rows=self._chunk_rows, chunk_checksums=True), files

    def _encode(self, chunks: list[Any]) -> list[bytes]:
        tried = self._choose(chunks) if len(self._candidates) > 1 else {}
        return [tried.get(i) or self._candidates[0].encode(chunk, self._column) for i, chunk in enumerate(chunks)]

    def _choose(self, chunks: list[Any]) -> dict[int, bytes]:
        """Leaves one candidate, and returns the chunks that it has encoded."""
        # Spread out, since frames come in spells: a blank start, a noisy night.
        sample = range(len(chunks) - 1, -1, -math.ceil(len(chunks) / _SAMPLE_CHUNKS))
        tried = {way: {i: way.encode(chunks[i], self._column) for i in sample} for way in self._candidates}
        raw_bytes = len(sample) * len(chunks[0])
        best = min(tried, key=lambda way: sum(map(len, tried[way].values())) + _READING_COSTS[way.codec] * raw_bytes)
        self._candidates = [best]
        return tried[best]

    def _write_whole_chunks(self, data: bytes | memoryview) -> None:
        """Of the waiting bytes and `data`. Only what completes a waiting chunk is copied."""
        size = self._chunk_rows * self._column.row_bytes
        completing = -len(self._waiting) % size
        parts = memoryview(self._waiting + data[:completing]), data[completing:]
        chunks = [part[at : at + size] for part in parts for at in range(0, len(part), size)]
        rest = chunks.pop() if chunks and len(chunks[-1]) < size else b""
        if chunks:
            self._shard.extend(self._encode(chunks))
        self._waiting = bytes(rest)


AUTO = Chunks("auto", Layout.LZ4_CHUNKS, 1)  # only for writing, so it is not registered
CODECS = [
    Chunks("lz4", Layout.LZ4_CHUNKS, 1 << 8),
    Chunks("zstd", Layout.BLOSC_CHUNKS, 1 << 15),
    Chunks("raw", Layout.RAW_CHUNKS, 1),
]
