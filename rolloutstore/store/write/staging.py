"""A writer's own folder under tmp/, locked for as long as its process lives."""

import itertools
import re
import shutil
import uuid
from contextlib import closing
from pathlib import Path

from typing_extensions import Self

from rolloutstore.format import disk
from rolloutstore.platform import FileLock
from rolloutstore.store.write.transaction import store_lock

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
    try:
        with closing(FileLock(folder / _ALIVE, create=False)) as lock:
            return not lock.acquire(wait=False)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # another user's, for example
        return True
