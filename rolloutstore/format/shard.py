"""A wide column on disk: a Zarr v3 array in one shard file, whose inner chunks are whole rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from rolloutstore.format import disk
from rolloutstore.format.checksums import FileEntry, crc32c, hex_crc32c
from rolloutstore.format.damage import BadFileError
from rolloutstore.format.files import FileBytes
from rolloutstore.format.schema import Column
from rolloutstore.format.segment import Location
from rolloutstore.kernel.source import Indices
from rolloutstore.platform import sync

MAX_CHUNK_BYTES = 1 << 26
_LEVEL = 5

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


def blosc_settings(codec: str, column: Column) -> dict[str, Any]:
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
        return with_checksum(bytes(chunk))
    settings = blosc_settings(codec, column)
    items = np.frombuffer(chunk, f"u{settings['typesize']}")
    shuffle = int(settings["shuffle"] == "shuffle")
    return with_checksum(blosc.compress(items, settings["cname"].encode(), _LEVEL, shuffle, settings["blocksize"]))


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
