"""NumPy's `.npy` and `.npz`. Large arrays stream, also from compressed archives."""

import io
import math
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import STREAMED_RATIO, check_decoded_size
from rolloutstore.ingest.protocol import EXPORT_KEY, Attribute, Unstorable
from rolloutstore.ingest.rows import BLOCK_BYTES, FileError, LateDamageError, LazyRows, from_file

from .pickles import load_pickle
from .streams import open_decompressed, open_zip_member, read_at, read_exactly

_MAX_HEADER_BYTES = 1 << 20
_ISAL_ERROR: Any = isal_zlib.error  # its stubs call the class an instance
_Reader = Callable[[int, int], bytes]  # offset and size to bytes
_Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # shape, Fortran order and dtype


def read(path: Path) -> Any:
    size = path.stat().st_size
    with path.open("rb") as file:
        magic = file.read(6)
        if magic == np.lib.format.MAGIC_PREFIX:
            file.seek(0)
            arrays = []
            while file.tell() < size:  # np.save may be called again and again on one open file
                arrays.append(_array(path, file, size, partial(read_at, path)))
            return arrays[0] if len(arrays) == 1 else arrays
    if magic.startswith(b"PK"):
        return _archive(path)
    with open_decompressed(path) as file:
        return _array(path, file, None, _ForwardReader(path, partial(open_decompressed, path, STREAMED_RATIO)), False)


def _archive(path: Path) -> dict[str, Any]:
    archive = zipfile.ZipFile(path)  # closed when the last of its arrays goes
    members = [member for member in archive.infolist() if not member.is_dir()]
    size = sum(member.file_size for member in members)
    check_decoded_size(size, path.stat().st_size, STREAMED_RATIO)
    tree: dict[str, Any] = {}
    for member in members:
        if not member.filename.endswith(".npy"):
            tree[member.filename] = Unstorable("it is not an array")
            continue
        with archive.open(member) as file:
            reopen = partial(open_zip_member, archive, member)
            reader = _ForwardReader(path, reopen) if size > BLOCK_BYTES else _read_once(partial(archive.read, member))
            value = _array(path, file, member.file_size, reader, skip=False)
        tree[member.filename.removesuffix(".npy")] = value
    if archive.comment.startswith(b'{"version":'):
        tree.setdefault(EXPORT_KEY, Attribute(archive.comment))
    return tree


def _read_once(read_all: Callable[[], bytes]) -> _Reader:
    """Cutting, auditing and writing each ask for rows, and opening a small array costs more than keeping it."""
    data = cache(read_all)
    return lambda offset, size: data()[offset : offset + size]


def _header(file: IO[bytes]) -> _Header:
    major, _ = np.lib.format.read_magic(file)
    length = file.read(2 if major == 1 else 4)
    return _parsed_header(major, length + file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES)))


@lru_cache(maxsize=64)  # NumPy compiles each header as Python, and the files of a series repeat theirs
def _parsed_header(major: int, data: bytes) -> _Header:
    read_header: Any = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran, dtype = read_header(io.BytesIO(data), max_header_size=_MAX_HEADER_BYTES)
    if major > 2 and dtype.names:  # version 3 is version 2 in UTF-8, and has no public reader
        dtype.names = [name.encode("latin-1").decode() for name in dtype.names]
    if min(shape, default=0) < 0:
        raise SourceError(f"an array has the shape {shape}: the file is corrupt.")
    return shape, fortran, dtype


def _array(path: Path, file: IO[bytes], end: int | None, reader: _Reader, skip: bool = True) -> Any:
    """`end` is the size of the stream, where that is known."""
    shape, fortran, dtype = _header(file)
    start, size = file.tell(), math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        check_decoded_size(end or 0, path.stat().st_size)
    elif end is None:
        check_decoded_size(size, path.stat().st_size, STREAMED_RATIO)
    elif start + size > end:
        raise SourceError(
            f"the file is cut off: an array of shape {shape} needs {size:,} bytes and has {end - start:,}."
        )
    if dtype.hasobject or not shape or not size or (fortran and len(shape) > 1):
        return _loaded(path, file, shape, fortran, dtype)
    if skip:
        file.seek(start + size)
    if isinstance(reader, _ForwardReader):
        reader.end = start + size
    return raw_rows(path, shape, dtype, reader, start)


def raw_rows(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], reader: _Reader, start: int = 0) -> LazyRows:
    """An array that lies in C order from byte `start` on."""

    def rows(first: int, stop: int, row: tuple[int, ...] = shape[1:]) -> NDArray[Any]:
        size = math.prod(row) * dtype.itemsize
        return np.frombuffer(reader(start + first * size, (stop - first) * size), dtype).reshape(stop - first, *row)

    return from_file(path, shape, dtype, rows, lambda i, a, b: rows(i * shape[1] + a, i * shape[1] + b, shape[2:]))


def _loaded(path: Path, file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype[Any]) -> Any:
    stored_bytes = path.stat().st_size
    if dtype.hasobject:
        return load_pickle(file, stored_bytes)
    size = math.prod(shape) * dtype.itemsize
    check_decoded_size(size, stored_bytes)
    if not size:
        return np.empty(shape, dtype)
    return np.frombuffer(read_exactly(file, size), dtype).reshape(shape, order="F" if fortran else "C")


class _ForwardReader:
    """Reads a compressed stream only forwards and through to its end, so that its checksum is tested."""

    def __init__(self, path: Path, reopen: Callable[[], IO[bytes]]) -> None:
        self._path, self._reopen = path, reopen
        self._file: IO[bytes] | None = None
        self.end = 0

    def __call__(self, offset: int, size: int) -> bytes:
        try:
            return self._read(offset, size)
        except (zipfile.BadZipFile, zlib.error, _ISAL_ERROR, OSError) as error:
            kind = LateDamageError if self.end > BLOCK_BYTES else FileError
            raise kind(f"{self._path}: the file is cut off or corrupt ({error}).") from error

    def _read(self, offset: int, size: int) -> bytes:
        file, self._file = self._file, None
        if file is None or file.tell() > offset:
            file = self._reopen()
        while (gap := offset - file.tell()) > 0:
            read_exactly(file, min(gap, BLOCK_BYTES))
        data = read_exactly(file, size)
        if file.tell() < self.end and self.end > BLOCK_BYTES:
            self._file = file
        else:
            with file:
                while file.read(BLOCK_BYTES):
                    pass
        return data
