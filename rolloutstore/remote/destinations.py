"""Where a transfer puts a store's files: a folder, or an object store. No file is passed on unless it is sound."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from rolloutstore import platform
from rolloutstore.format import disk
from rolloutstore.format.codecs import chunks
from rolloutstore.format.disk import BLOCK_BYTES, FileEntry, crc32c
from rolloutstore.format.files import MISSING, BadFileError, Files, LocalFiles, check_size, refetching
from rolloutstore.format.manifest import LOCK
from rolloutstore.format.segment import SEGMENTS, is_shard
from rolloutstore.remote.clients import Listed
from rolloutstore.remote.files import RemoteFiles
from rolloutstore.remote.requests import Remote
from rolloutstore.remote.threads import StoppablePool, raise_if_unwanted
from rolloutstore.urls import place_of
from rolloutstore.writing.transaction import is_inside

# Which state an unfinished transfer was bringing. It shows whose the files are that no manifest names yet.
INCOMING = "incoming.json"
_PARTIAL = ".partial"
_PIECE_BYTES, _PIECES_AT_ONCE = 1 << 23, 4
Advance = Callable[[int], object]  # told of each piece of work, in bytes


class File(NamedTuple):
    """One that the manifest names."""

    name: str
    entry: FileEntry

    def check(self, path: Path) -> None:
        """Raises BadFileError unless the path holds this file. It is not mapped, since a bad sector would then kill."""
        try:
            with path.open("rb") as file:
                check_size(os.fstat(file.fileno()).st_size, self.entry)
                if is_shard(self.name):
                    for _ in chunks.checked_chunks(file, self.entry):
                        raise_if_unwanted()
                else:
                    for checksum in self.entry.block_checksums():
                        raise_if_unwanted()
                        if crc32c(file.read(BLOCK_BYTES)) != checksum:
                            raise BadFileError("it fails its checksum")
        except FileNotFoundError:
            raise BadFileError(MISSING) from None


class Bucket:
    """It has no lock, and nothing is ever deleted from it."""

    def __init__(self, files: RemoteFiles, source: Path) -> None:
        self.files, self.source = files, LocalFiles(source)

    def listing(self) -> dict[str, Listed]:
        return {name: listed for name, listed in self.files.remote.listing().items() if name != f"{INCOMING}.new"}

    def has_sound(self, file: File) -> bool:
        """Compares it with the source's, which takes no room on the disk."""
        size, path = file.entry.size, self.source.root / file.name
        try:
            file.check(path)
            with path.open("rb") as own:
                for start in range(0, size, _PIECE_BYTES):
                    stop = min(start + _PIECE_BYTES, size)
                    if self.files.remote.read_range(file.name, start, stop, size) != own.read(stop - start):
                        return False
        except (BadFileError, FileNotFoundError):
            return False
        return True

    def copy(self, file: File, advance: Advance) -> None:
        """Raises BadFileError if the source's is damaged."""
        file.check(self.source.root / file.name)
        self.files.remote.write(file.name, self.source.root / file.name)
        advance(file.entry.size)

    def put_bytes(self, name: str, data: bytes) -> None:
        self.files.remote.write(name, data)


class Folder:
    def __init__(self, root: Path, source: Files) -> None:
        self.files, self.source, self._root = LocalFiles(root), source, root
        self._remote = source.remote if isinstance(source, RemoteFiles) else Remote(place_of(source.describe()))

    def listing(self) -> dict[str, Listed]:
        found = {}
        for folder, _, names in os.walk(self._root):
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):  # a writer's staging
                    status = path.lstat()
                    found[path.relative_to(self._root).as_posix()] = Listed(status.st_size, status.st_mtime)
        return {name: listed for name, listed in found.items() if name not in (LOCK, f"{INCOMING}{_PARTIAL}")}

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """Around a whole transfer. Writers wait meanwhile, and so do not collect the new files as garbage."""
        disk.make_directory(self._root)
        # Not `store_lock`, which would hold back Ctrl-C for all that time.
        with closing(platform.FileLock(self._root / LOCK)) as lock:
            lock.acquire()
            yield
            disk.make_directory(self._root / SEGMENTS)
            (self._root / INCOMING).unlink(missing_ok=True)

    def has_sound(self, file: File) -> bool:
        try:
            file.check(self._root / file.name)
        except (BadFileError, OSError):  # as of a bad sector
            return False
        return True

    def copy(self, file: File, advance: Advance) -> None:
        """Raises BadFileError if the source's is damaged."""
        with self._filling(file.name) as path:
            path.touch()
            refetching(lambda: self._fetch(file, path, advance), lambda: advance(-file.entry.size))

    def _fetch(self, file: File, path: Path, advance: Advance) -> None:
        size = file.entry.size

        def fetch_piece(start: int) -> bool:
            """Whether that brought the whole file, as from a server that ignores ranges."""
            data = self._remote.read_range(file.name, start, min(start + _PIECE_BYTES, size), size)
            with path.open("r+b") as written:
                written.seek(0 if len(data) == size else start)
                advance(written.write(data))
            return len(data) == size

        if not fetch_piece(0):
            with StoppablePool(_PIECES_AT_ONCE, "rolloutstore-piece") as workers:
                workers.each(fetch_piece, range(_PIECE_BYTES, size, _PIECE_BYTES))
        file.check(path)

    def put_bytes(self, name: str, data: bytes) -> None:
        with self._filling(name) as partial:
            partial.write_bytes(data)

    @contextmanager
    def _filling(self, name: str) -> Iterator[Path]:
        """Yields a path to write, which durably becomes the file on exit."""
        path, partial = self._root / name, self._root / f"{name}{_PARTIAL}"
        if not is_inside(self._root, path.parent):
            raise OSError(f"{str(path.parent)!r} is reached through a symbolic link, so it may be another store's")
        if not path.parent.is_dir():
            disk.make_directory(path.parent)
        partial.unlink(missing_ok=True)
        try:
            yield partial
            platform.sync(partial)
            platform.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        platform.sync(path.parent)
