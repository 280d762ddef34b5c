"""Opens a file through whatever compressed it, up to the limit on decoded size."""

import bz2
import gzip
import io
import lzma
import re
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from isal import isal_zlib

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import LOADED_RATIO, check_decoded_size

COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".z", ".lz4", ".zst")
READ_BYTES = 1 << 20
_LFS_POINTER = b"version https://git-lfs"
# By the first bytes, since joblib compresses under any name. Its default is bare zlib, which Arrow's gzip reads.
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.(1A|\x17r)": bz2.open,
    rb"\xfd7zXZ|\x5d\x00\x00": lzma.open,
    rb"x[\x01\x5e\x9c\xda]": partial(pa.input_stream, compression="gzip"),
    rb"\x04\x22M\x18": partial(pa.input_stream, compression="lz4"),
    rb"\x28\xb5\x2f\xfd": partial(pa.input_stream, compression="zstd"),
}


def also_compressed(*suffixes: str) -> tuple[str, ...]:
    return tuple(suffix + ending for suffix in suffixes for ending in ("", *COMPRESSED))


def check_present(start: bytes) -> None:
    """`start` is how a file begins."""
    if not start:
        raise SourceError("the file is empty (0 bytes).")
    if start.startswith(_LFS_POINTER):
        raise SourceError("it is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")


def check_file_present(path: Path) -> None:
    with path.open("rb") as file:
        check_present(file.read(len(_LFS_POINTER)))


def read_exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) != size:
        raise EOFError(f"{size:,} bytes were expected and {len(data):,} found")
    return data


def read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return read_exactly(file, size)


def open_decompressed(path: Path, ratio: int = LOADED_RATIO) -> io.BufferedReader:
    with path.open("rb") as file:
        start = file.read(6)
    opener = next((opener for magic, opener in _OPENERS.items() if re.match(magic, start)), None)
    return io.BufferedReader(_Bounded(opener(path), path.stat().st_size, ratio)) if opener else path.open("rb")


class _Bounded(io.RawIOBase):
    def __init__(self, stream: Any, stored_bytes: int, ratio: int) -> None:
        self._stream, self._stored_bytes, self._ratio, self._decoded = stream, stored_bytes, ratio, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._decoded

    def close(self) -> None:
        self._stream.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        # A huge value is asked for all at once, so it is refused before it is decoded.
        check_decoded_size(self._decoded + len(buffer), self._stored_bytes, self._ratio)
        data = self._stream.read(min(len(buffer), READ_BYTES))
        buffer[: len(data)] = data
        self._decoded += len(data)
        return len(data)


def open_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    is_deflated = member.compress_type == zipfile.ZIP_DEFLATED
    return io.BufferedReader(_Inflating(Path(str(archive.filename)), member)) if is_deflated else archive.open(member)


class _Inflating(io.RawIOBase):
    """A deflated member of a zip file. ISA-L inflates it about twice as fast as the zlib in `zipfile`."""

    def __init__(self, path: Path, member: zipfile.ZipInfo) -> None:
        self._path, self._member, self._inflater = path, member, isal_zlib.decompressobj(-15)
        self._checksum = self._size = 0
        name_bytes, extra_bytes = struct.unpack("<HH", read_at(path, member.header_offset + 26, 4))
        self._offset = member.header_offset + 30 + name_bytes + extra_bytes
        self._end = self._offset + member.compress_size

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data and not self._inflater.eof:
            packed = self._inflater.unconsumed_tail
            if not packed:
                packed = read_at(self._path, self._offset, min(READ_BYTES // 4, self._end - self._offset))
                self._offset += len(packed)
            data = self._inflater.decompress(packed, len(buffer))
            if not data and not packed and not self._inflater.eof:
                raise zipfile.BadZipFile(f"{self._member.filename} ends early")
        buffer[: len(data)] = data
        self._checksum, self._size = isal_zlib.crc32(data, self._checksum), self._size + len(data)
        if self._size > self._member.file_size or (self._inflater.eof and self._checksum != self._member.CRC):
            raise zipfile.BadZipFile(f"{self._member.filename} fails its checksum")
        return len(data)
