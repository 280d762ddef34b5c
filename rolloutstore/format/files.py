"""Where a store's bytes come from, and how damage to them is reported."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.errors import CorruptStoreError
from rolloutstore.format.disk import BLOCK_BYTES, FileEntry, entry_of_bytes, hex_crc32c, storage_errors
from rolloutstore.format.segment import SegmentEntry, describe_ids
from rolloutstore.indices import Indices


class BadFileError(Exception):
    """A file is not what the manifest says. The message is the cause alone, such as "it fails its checksum"."""


class DamageError(CorruptStoreError):
    """What users see. `file` is counted from the store's root."""

    file = cause = ""
    segment: SegmentEntry | None = None  # None for the manifest's own files, and attachments


def damage_error(files: "Files", file: str, cause: object, segment: SegmentEntry | None = None) -> DamageError:
    subject = repr(files.describe(file)) + (f", which holds {describe_ids(segment.id_span)}," if segment else "")
    error = DamageError(
        f"{subject} is damaged: {cause}. Restore it with `rolloutstore pull` from a copy, "
        "or run `rolloutstore verify --repair`."
    )
    error.file, error.cause, error.segment = file, str(cause), segment
    return error


_T = TypeVar("_T")
_R = TypeVar("_R")
MISSING = "it is missing"
FETCHES = 6  # how often bytes that fail their checksum are fetched, before the file counts as damaged


class Provenance(NamedTuple):
    """For a shard of format 1, whose checksums in the manifest do not cover its rows."""

    origin: str  # differs between files that may differ
    check: Callable[[], None]  # raises BadFileError if what was just read may be another store's


class FileBytes:
    """A file as one array. A part of `data` may be read only after `ensure` has covered it."""

    def __init__(self, data: NDArray[np.uint8], entry: FileEntry) -> None:
        self.data, self.entry = data, entry
        # A flag for each block or chunk, set once it has passed its checksum. Whoever opens the file sizes it.
        self.checked = np.zeros(0, np.uint8)

    def ensure(self, starts: Indices, stops: Indices) -> None:
        """Returns once these byte ranges are in `data`, as all of a local file's are. They may overlap."""

    def discard(self) -> None:
        """Keeps none of what was fetched for whoever opens the file next, since some of it is wrong."""

    def when_evicted(self, let_go: Callable[[], None]) -> None:
        """`let_go` is called if the bytes leave a cache. They stay readable, and take up space, while held."""

    def part(self, start: int, stop: int) -> NDArray[np.uint8]:
        """These bytes, unchecked."""
        self.ensure(np.array([start]), np.array([stop]))
        return self.data[start:stop]

    def flags(self, count: int) -> NDArray[np.uint8]:
        if len(self.checked) != count:
            self.checked = np.zeros(count, np.uint8)
        return self.checked

    def ensure_blocks(self, starts: Indices, stops: Indices) -> None:
        """As `ensure`, for the whole blocks that checking these ranges will read."""
        ends = np.minimum(-(-stops // BLOCK_BYTES) * BLOCK_BYTES, self.entry.size)
        self.ensure(starts // BLOCK_BYTES * BLOCK_BYTES, ends)

    def checked_part(self, start: int, stop: int) -> NDArray[np.uint8]:
        """These bytes of a file that has a checksum for each block."""
        self.ensure_blocks(np.array([start]), np.array([stop]))
        flags, first = self.flags(self.entry.blocks), start // BLOCK_BYTES
        for block in (first + np.flatnonzero(flags[first : -(-stop // BLOCK_BYTES)] == 0)).tolist():
            found = hex_crc32c(self.data[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES])
            if found != self.entry.crc32c[8 * block : 8 * block + 8]:
                raise BadFileError("it fails its checksum")
            flags[block] = 1
        return self.data[start:stop]


class Files(ABC):
    """The files of one store, by their names from its root, with `/` between folders.

    A file that is missing or has the wrong size raises BadFileError; any other failure raises StorageError.
    It pickles, and survives a fork.
    """

    # Whether `FileBytes.ensure` has work to do, so that readers must call it before each gather.
    is_lazy = False
    root: Path | None = None  # its folder, unless it lies at a URL
    frame_cache_bytes: int | None = 0  # the bound that `rs.open` was given. None is the default one

    @property
    def room(self) -> int:
        """How many fetched bytes are kept."""
        return 0

    @abstractmethod
    def describe(self, name: str = "") -> str:
        """Where a file or the store lies, for messages."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str] | None:
        """What a folder holds, or None if nothing has that name. It serves only to explain a missing manifest."""

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes:
        """The file as it is now, or its first `limit` bytes."""

    @abstractmethod
    def open(self, name: str, entry: FileEntry, provenance: Provenance | None = None) -> FileBytes:
        """A file that never changes. Callers check what they read of it."""

    def each(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterable[_R]:
        """As `map`, for a function that reads. Where each read waits long, many may run at once."""
        return map(function, items)

    def in_background(self, fetch: Callable[[], None]) -> Future[None]:
        """Starts a fetch of what will be needed later. Here it is done at once."""
        fetch()
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def period(self) -> int:
        """Once this has changed, readers ensure the ranges that they use again, which keeps those in the cache."""
        return 0

    def uncached(self) -> AbstractContextManager["Files"]:
        """The files as they are where they lie."""
        return nullcontext(self)

    def read_checked(self, name: str, entry: FileEntry) -> bytes:
        """All of a small file that has a checksum for each block."""
        data = self.read(name, entry.size + 1)
        check_size(len(data), entry)
        if entry_of_bytes(data) != entry:
            raise BadFileError("it fails its checksum")
        return data


class LocalFiles(Files):
    root: Path

    def __init__(self, root: Path) -> None:
        self.root = root

    def describe(self, name: str = "") -> str:
        return str(self.root / name)

    def names(self, folder: str = "") -> list[str] | None:
        path = self.root / folder
        with storage_errors(f"read {str(path)!r}"):
            return os.listdir(path) if path.is_dir() else [] if path.exists() else None

    def read(self, name: str, limit: int) -> bytes:
        def read(path: str) -> bytes:
            with open(path, "rb", buffering=0) as file:
                return file.readall() if os.fstat(file.fileno()).st_size <= limit else file.read(limit)

        return self._using(name, read)

    def open(self, name: str, entry: FileEntry, provenance: Provenance | None = None) -> FileBytes:
        def mapped(path: str) -> NDArray[np.uint8]:
            check_size(os.stat(path).st_size, entry)  # an empty file cannot be mapped
            return platform.map_file(path)

        data = self._using(name, mapped)
        check_size(len(data), entry)
        if provenance:
            provenance.check()
        return FileBytes(data, entry)

    def _using(self, name: str, action: Callable[[str], _R]) -> _R:
        path = os.path.join(self.root, name)  # making a Path takes as long as reading a small file
        try:
            return platform.when_not_in_use(partial(action, path))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise BadFileError(MISSING) from None
        except OSError:
            with storage_errors(f"read {self.describe(name)!r}"):
                raise


def refetching(read: Callable[[], _R], discard: Callable[[], object] = lambda: None) -> _R:
    """Calls `read` again while it finds wrong bytes, which may be the network's. `discard` forgets them each time."""
    fetches = 0
    while True:
        try:
            return read()
        except (BadFileError, DamageError) as error:
            if (error.cause if isinstance(error, DamageError) else str(error)) == MISSING:
                raise
            discard()
            fetches += 1
            if fetches == FETCHES:
                raise


def files_at(store: Path | Files) -> Files:
    return store if isinstance(store, Files) else LocalFiles(store)


def check_size(found: int, entry: FileEntry) -> None:
    if found != entry.size:
        count = f"{found} bytes instead of" if found < entry.size else "more bytes than"
        raise BadFileError(f"it has {count} {entry.size}")
