"""Writing to the local disk so that it lasts, and the checksums of what was written."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Any

import google_crc32c
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from rolloutstore.errors import RolloutStoreError, StorageError
from rolloutstore.format.schema import Column
from rolloutstore.platform import FileLock, allocated_bytes, map_file, sync

BLOCK_BYTES = 1 << 18
Count = Annotated[int, Meta(ge=0, le=1 << 48)]


class FileEntry(Struct, frozen=True, gc=False):
    """A file's size and checksums: eight hex digits a block, or for a shard those of its tables."""

    size: Annotated[int, Meta(ge=1, le=1 << 48)]
    crc32c: Annotated[str, Meta(pattern=r"\A[0-9a-f]*\Z")]

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK_BYTES)

    def block_checksums(self) -> NDArray[np.uint32]:
        return np.frombuffer(bytes.fromhex(self.crc32c), ">u4").astype(np.uint32)


def crc32c(data: bytes | NDArray[np.uint8]) -> int:
    return int(google_crc32c.value(data if isinstance(data, bytes) else data.tobytes()))


def hex_crc32c(data: bytes | NDArray[np.uint8]) -> str:
    return f"{crc32c(data):08x}"


def entry_of_bytes(data: bytes | NDArray[np.uint8]) -> FileEntry:
    blocks = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
    return FileEntry(len(data), "".join(map(hex_crc32c, blocks)))


def entry_of_file(path: Path) -> FileEntry:
    with path.open("rb") as file:
        checksums = "".join(map(hex_crc32c, iter(lambda: file.read(BLOCK_BYTES), b"")))
        return FileEntry(file.tell(), checksums)


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, RolloutStoreError):
            raise
        failure = StorageError(f"Could not {action}: {error}. Fix that and try again; the store is intact.")
        failure.errno = error.errno
        raise failure from error


def write_durably(path: Path, data: bytes) -> FileEntry:
    path.write_bytes(data)
    sync(path)
    return entry_of_bytes(data)


def write_at(path: Path, offset: int, pieces: Iterable[bytes | bytearray]) -> int:
    """Continues a file from `offset`, and returns its new size.

    The file is opened each time, since a store may have more columns than a process has descriptors.
    """
    with path.open("r+b" if offset else "wb") as file:
        check_scratch(path, offset)
        file.seek(offset)
        file.writelines(pieces)
        return file.truncate()


def write_all(file: IO[bytes], offset: int, data: bytes | memoryview) -> None:
    """To an unbuffered file, which may take only a part at a time."""
    file.seek(offset)
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def is_locked(path: Path) -> bool:
    """Whether the process that locked this file still runs, as far as one can tell."""
    try:
        with closing(FileLock(path, create=False)) as lock:
            return not lock.acquire(wait=False)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # another user's, for example
        return True


def check_scratch(path: Path, size: int) -> None:
    """Raises if a file that waits for its commit has lost bytes, which would otherwise become zeros."""
    if path.stat().st_size < size:
        raise OSError(errno.EIO, "Another program has cut short a file that was being written", str(path))


def make_directory(path: Path) -> None:
    """Creates a folder and its missing parents so that they survive a power loss."""
    if not path.parent.is_dir():
        make_directory(path.parent)
    path.mkdir(exist_ok=True)
    with suppress(PermissionError):  # a parent that may be entered but not listed
        sync(path.parent)


def folder_bytes(path: Path, *, allocated: bool = False) -> int:
    """The bytes in the files of a folder, or in one file; or else the disk space that all of it takes."""
    total = 0
    with suppress(FileNotFoundError, NotADirectoryError):  # other processes may be deleting from it
        status = os.lstat(path)
        is_folder = stat.S_ISDIR(status.st_mode)
        total = allocated_bytes(status) if allocated else 0 if is_folder else status.st_size
        if is_folder:
            total += sum(folder_bytes(child, allocated=allocated) for child in path.iterdir())
    return total


_SPILL_BYTES = 1 << 22


class RowSpool:
    """Collects numeric rows, in a scratch file once they are many."""

    def __init__(self, path: Path, column: Column) -> None:
        self._path, self._column = path, column
        self._spilled = self._address = 0
        self._recent = bytearray()

    def append(self, rows: NDArray[Any]) -> None:
        self._recent += rows.tobytes()
        if len(self._recent) >= _SPILL_BYTES:
            self._spill()

    def mark(self) -> int:
        return self._spilled + len(self._recent)

    def roll_back(self, mark: int) -> None:
        self._spilled = min(self._spilled, mark)
        del self._recent[mark - self._spilled :]

    def rows(self) -> NDArray[Any]:
        if self._spilled:
            self._spill()
            data = map_file(self._path)
            self._address = data.ctypes.data
        else:
            data = np.frombuffer(bytes(self._recent), np.uint8)
        return data.view(self._column.dtype).reshape(-1, *self._column.shape)

    def copy_if_mapped(self, data: Any, file: IO[bytes]) -> bool:
        """If `data` is its `rows()`, this writes them without the map, through which they would all become resident."""
        if not self._spilled or (getattr(data, "address", 0), len(data)) != (self._address, self._spilled):
            return False
        with self._path.open("rb") as rows:
            for start in range(0, self._spilled, _SPILL_BYTES):
                file.write(rows.read(min(_SPILL_BYTES, self._spilled - start)))
        return True

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def _spill(self) -> None:
        self._spilled = write_at(self._path, self._spilled, [self._recent])
        self._recent.clear()
