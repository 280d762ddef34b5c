"""A wide column on disk: a Zarr v3 array in one shard file, whose inner chunks are whole rows."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format import disk
from rolloutstore.format.checksums import FileEntry, crc32c, hex_crc32c
from rolloutstore.format.schema import Column
from rolloutstore.format.segment import ShardLocation

STORED_CODECS = ("lz4", "zstd", "raw")
CODECS = ("auto", *STORED_CODECS)
MAX_CHUNK_BYTES = 1 << 26
CHUNK_BYTES = 200_000
_LEVEL = 5
_SAMPLE_BYTES = 1 << 22
_SAMPLE_CHUNKS = 6
_WORTHWHILE_RATIO = 1.5

# Blosc's own threads order the blocks differently from run to run. zarr-python sets this too.
blosc.use_threads = False


def check_codec(codec: str) -> str:
    if codec not in CODECS:
        raise ArgumentError(f"codec must be one of {', '.join(CODECS)}, not {codec!r}.")
    return codec


def index_bytes(rows: int, chunk_rows: int) -> int:
    return 16 * -(-rows // chunk_rows) + 4


def read_index(data: NDArray[np.uint8], entry: FileEntry, rows: int, chunk_rows: int) -> NDArray[np.uint64]:
    """Each chunk's offset and size. Whoever uses one checks it against the file's size."""
    index = data[len(data) - index_bytes(rows, chunk_rows) :]
    if not hex_crc32c(index[:-4]) == index[:-5:-1].tobytes().hex() == entry.crc32c:
        raise disk.DamagedFileError("its chunk index fails its checksum")
    return index[:-4].view("<u8").reshape(-1, 2)


def _blosc_settings(codec: str, column: Column) -> dict[str, Any]:
    # LZ4 chunks stay unshuffled, so that the kernel can stop decoding at the last row it needs.
    typesize = column.dtype.itemsize if codec == "zstd" else 1
    return {
        "cname": "lz4hc" if codec == "lz4" else "zstd",
        "clevel": _LEVEL,
        "shuffle": "shuffle" if typesize > 1 else "noshuffle",
        "typesize": typesize,
        "blocksize": 1 << 18,
    }


def encode_chunk(chunk: bytes | memoryview, codec: str, column: Column) -> bytes:
    if codec == "raw":
        encoded = bytes(chunk)
    else:
        settings = _blosc_settings(codec, column)
        items = np.frombuffer(chunk, f"u{settings['typesize']}")
        shuffle = int(settings["shuffle"] == "shuffle")
        encoded = blosc.compress(items, settings["cname"].encode(), _LEVEL, shuffle, settings["blocksize"])
    return encoded + crc32c(encoded).to_bytes(4, "little")


def _metadata(column: Column, rows: int, location: ShardLocation) -> bytes:
    little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
    compression = [{"name": "blosc", "configuration": _blosc_settings(location.codec, column)}]
    shard_rows = -(-rows // location.chunk_rows) * location.chunk_rows
    sharding = {
        "chunk_shape": [location.chunk_rows, *column.shape],
        "codecs": [little_endian, *compression * (location.codec != "raw"), {"name": "crc32c"}],
        "index_codecs": [little_endian, {"name": "crc32c"}],
        "index_location": "end",
    }
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *column.shape],
        "data_type": column.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [shard_rows, *column.shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": False if column.dtype.kind == "b" else 0,
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    return json.dumps(document).encode()


class ShardWriter:
    """Streams rows into a shard. A sample of the first few megabytes decides the codec, where that is "auto"."""

    def __init__(self, directory: Path, stem: str, column: Column, codec: str) -> None:
        self._directory, self._column, self._codec = directory, column, codec
        self._array = f"{stem}.zarr"
        self._file = f"{self._array}/c" + ".0" * (1 + len(column.shape))
        self._chunk_rows = max(1, CHUNK_BYTES // column.row_bytes)
        self._rows = 0
        self._sizes: list[int] = []
        self._written = 0
        self._waiting = b""
        (directory / self._array).mkdir()
        (directory / self._file).touch()

    def append(self, rows: NDArray[Any]) -> None:
        self._rows += len(rows)
        data = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
        if len(self._waiting) + len(data) < (_SAMPLE_BYTES if self._codec == "auto" else CHUNK_BYTES):
            self._waiting += data
        else:
            self._write_whole_chunks(data)

    def mark(self) -> Any:
        return self._rows, len(self._sizes), self._written, self._waiting, self._codec

    def roll_back(self, mark: Any) -> None:
        self._rows, chunks, self._written, self._waiting, self._codec = mark
        del self._sizes[chunks:]

    def finish(self) -> tuple[ShardLocation, dict[str, FileEntry]]:
        self._chunk_rows = min(self._chunk_rows, self._rows)
        self._write_whole_chunks(b"")  # first, so that padding has no say in the codec
        self._write_whole_chunks(bytes(-self._rows % self._chunk_rows * self._column.row_bytes))
        sizes = np.array(self._sizes, np.uint64)
        index = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1).astype("<u8").tobytes()
        self._write([index + crc32c(index).to_bytes(4, "little")])
        disk.sync(self._directory / self._file)
        location = ShardLocation(self._file, self._codec, self._chunk_rows)
        metadata = f"{self._array}/zarr.json"
        described = disk.write_durably(self._directory / metadata, _metadata(self._column, self._rows, location))
        disk.sync(self._directory / self._array)
        return location, {metadata: described, self._file: FileEntry(self._written, hex_crc32c(index))}

    def _encode(self, chunks: list[Any]) -> list[bytes]:
        tried: dict[int, bytes] = {}
        if self._codec == "auto":
            # Spread out, since frames come in spells: a blank start, a noisy night.
            sample = range(len(chunks) - 1, -1, -math.ceil(len(chunks) / _SAMPLE_CHUNKS))
            tried = {i: encode_chunk(chunks[i], "lz4", self._column) for i in sample}
            gain = len(tried) * len(chunks[0]) / sum(map(len, tried.values()))
            self._codec, tried = ("lz4", tried) if gain >= _WORTHWHILE_RATIO else ("raw", {})
        return [tried.get(i) or encode_chunk(chunk, self._codec, self._column) for i, chunk in enumerate(chunks)]

    def _write_whole_chunks(self, data: bytes | memoryview) -> None:
        """Of the waiting bytes and `data`. Only what completes a waiting chunk is copied."""
        size = self._chunk_rows * self._column.row_bytes
        completing = -len(self._waiting) % size
        parts = memoryview(self._waiting + data[:completing]), data[completing:]
        chunks = [part[at : at + size] for part in parts for at in range(0, len(part), size)]
        rest = chunks.pop() if chunks and len(chunks[-1]) < size else b""
        if chunks:
            encoded = self._encode(chunks)
            self._write(encoded)
            self._sizes += map(len, encoded)
        self._waiting = bytes(rest)

    def _write(self, pieces: list[bytes]) -> None:
        # Opened for each write: a store may have more wide columns than a process has descriptors.
        with (self._directory / self._file).open("r+b") as file:
            file.seek(self._written)
            file.writelines(pieces)
            self._written = file.truncate()
