"""The file operations that durability and safe mapping rest on."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import RolloutStoreError, StorageError
from rolloutstore.format.checksums import FileEntry, entry_of_bytes


class DamagedFileError(Exception):
    """A file is not what the manifest says. The store turns this into an error that names episodes."""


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


def sync(path: Path) -> None:
    """Makes a file's bytes or a folder's names durable. A failure must not be retried: the pages are gone."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some file systems cannot sync a folder at all
            raise
    finally:
        os.close(descriptor)


def write_durably(path: Path, data: bytes) -> FileEntry:
    path.write_bytes(data)
    sync(path)
    return entry_of_bytes(data)


def make_directory(path: Path) -> None:
    """Creates a folder and its missing parents so that they survive a power loss."""
    if not path.parent.is_dir():
        make_directory(path.parent)
    path.mkdir(exist_ok=True)
    with suppress(PermissionError):  # a parent that may be entered but not listed
        sync(path.parent)


def folder_bytes(root: Path) -> int:
    total = 0
    for folder, _, files in os.walk(root):
        for file in files:
            with suppress(FileNotFoundError):  # a writer may be at work
                total += Path(folder, file).stat().st_size
    return total


def map_file(path: Path, size: int) -> NDArray[np.uint8]:
    """Maps a file without holding a descriptor. Its size is checked since a short map raises SIGBUS."""
    _check_size(path.stat().st_size, size)
    with pa.memory_map(str(path)) as file:
        data = np.frombuffer(file.read_buffer(), np.uint8)
    _check_size(len(data), size)
    return data


def read_checked(path: Path, entry: FileEntry) -> bytes:
    _check_size(path.stat().st_size, entry.size)
    data = path.read_bytes()
    check_blocks(data, entry)
    return data


def check_blocks(data: bytes | NDArray[np.uint8], entry: FileEntry) -> None:
    if entry_of_bytes(data) != entry:
        raise DamagedFileError("it fails its checksum")


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise DamagedFileError(f"it has {found} bytes instead of {expected}")
