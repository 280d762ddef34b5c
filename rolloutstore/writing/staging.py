"""Work in progress, which no reader sees: a writer's folder under tmp/, or a new path that is being filled."""

import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from typing_extensions import Self

from rolloutstore import platform
from rolloutstore.errors import PathExistsError
from rolloutstore.format import disk
from rolloutstore.platform import FileLock
from rolloutstore.urls import refuse_url
from rolloutstore.writing.transaction import store_lock

TMP = "tmp"
_NAME = re.compile(r"[0-9a-f]{32}")
_ALIVE = "alive"


class Staging:
    def __init__(self, root: Path) -> None:
        self._root, self.path = root, root / TMP / uuid.uuid4().hex
        self._numbers = itertools.count()
        self._lock = self._claim()
        _in_use.add(self)

    @property
    def is_ours(self) -> bool:
        """False once closed, and in a forked child."""
        return self._lock.is_open

    @property
    def is_claimed(self) -> bool:
        """False if another program has deleted the lock's file, or moved the store."""
        return (self.path / _ALIVE).exists()

    def claim_again(self) -> None:
        lost, self._lock = self._lock, self._claim()
        lost.close()

    def new_directory(self) -> Path:
        """A fresh path, not yet created."""
        return self.path / str(next(self._numbers))

    def close(self) -> None:
        _in_use.discard(self)
        if self.is_ours:
            self._lock.close()  # first, since Windows deletes no file that is open
            shutil.rmtree(self.path, ignore_errors=True)

    def _claim(self) -> FileLock:
        with disk.storage_errors(f"write to {str(self._root)!r}"), store_lock(self._root):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / _ALIVE)
            try:
                lock.acquire()
            except BaseException:
                lock.close()
                raise
            return lock

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


# Or the garbage collector could release the lock of an abandoned Writer before that has committed.
_in_use: set[Staging] = set()


def staging_folders(root: Path) -> list[Path]:
    return [path for path in (root / TMP).glob("*") if _NAME.fullmatch(path.name)]


def count_writers(root: Path) -> int:
    """How many writers, conversions and other jobs have the store open."""
    with disk.storage_errors(f"write to {str(root)!r}"), store_lock(root):
        return sum(map(is_alive, staging_folders(root)))


def is_alive(folder: Path) -> bool:
    """Whether the folder's writer still runs. The caller holds the store's lock."""
    return disk.is_locked(folder / _ALIVE)


_LOCK = "lock"
_WORK = "work"


@contextmanager
def new_path(target: Path) -> Iterator[Path]:
    """Yields a path to fill, of the same name, which becomes `target` on exit.

    It lies in a hidden folder beside the target. What a killed run leaves there, the next one clears.
    """
    refuse_url(target)
    target = Path(os.path.abspath(target.expanduser()))
    _check_free(target)
    hidden = target.with_name(f".{target.name[:60]}.partial")
    with disk.storage_errors(f"write {str(target)!r}"):
        disk.make_directory(hidden)
        with closing(platform.FileLock(hidden / _LOCK)) as lock:
            if not lock.acquire(wait=False):
                raise PathExistsError(f"Another run is writing {str(target)!r}. Choose another path.")
            partial = hidden / _WORK / target.name
            try:
                shutil.rmtree(partial.parent, ignore_errors=True)
                partial.parent.mkdir()
                yield partial
                for path in (*partial.rglob("*"), partial):
                    platform.sync(path)
                _publish(partial, target)
            finally:
                shutil.rmtree(partial.parent, ignore_errors=True)
                lock.close()  # before its file goes, since Windows deletes no file that is open
                with suppress(OSError):
                    (hidden / _LOCK).unlink()
                    hidden.rmdir()
        platform.sync(target.parent)


def _check_free(target: Path) -> None:
    # An empty folder may be replaced, unless more than its name would go with it.
    empty = target.is_dir() and not any(target.iterdir())
    if os.path.lexists(target) and (not empty or target.is_symlink() or target.is_mount() or target == Path.cwd()):
        raise PathExistsError(f"{str(target)!r} already exists, and is never overwritten. Choose a new path.")


def _publish(partial: Path, target: Path) -> None:
    try:
        os.link(partial, target)  # unlike a rename, it cannot replace a file that has just appeared
    except OSError:  # also for a folder, and where the file system has no links
        _check_free(target)
        if target.is_dir():
            target.rmdir()  # Windows renames onto nothing, not even an empty folder
        os.rename(partial, target)
