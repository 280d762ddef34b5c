"""Where a user's frame caches lie, who still uses them, and how much room they have.

In TMPDIR, a folder that only this user can enter has a folder for each store. Every process that has the store open
keeps a file of its own locked in there. The system frees that lock however the process ends, so a store's folder
without a locked file is left over, and whoever comes by removes it.
"""

import hashlib
import os
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing import util
from pathlib import Path
from typing import Any

from rolloutstore import platform
from rolloutstore.format.disk import is_locked
from rolloutstore.platform import FileLock

_LOCK, _USER = "lock", ".user"
_POLL_SECONDS = 0.001
# The lock is held for a moment, so a longer wait means that its holder was suspended, as by Ctrl-Z.
_WAIT_SECONDS = 1
_folders: "weakref.WeakValueDictionary[Path, CacheFolder]" = weakref.WeakValueDictionary()


def cache_folder(uuid: str) -> "CacheFolder":
    """It stays at least as long as the result lives, so that it outlasts a DataLoader's workers."""
    # tempfile would pass over a TMPDIR that is full or read-only, to a disk that the user did not choose.
    scratch = os.environ.get("TMPDIR") or (tempfile.gettempdir() if os.name == "nt" else "/tmp")
    root = Path(os.path.abspath(scratch), f"rolloutstore-frames-{platform.user_id()}")
    path = root / hashlib.blake2b(uuid.encode(), digest_size=16).hexdigest()
    folder = _folders.setdefault(path, CacheFolder(path))
    with suppress(OSError):  # reading tries again
        folder.hold()
    return folder


class CacheFolder:
    """Of one store. Trouble of any kind is an OSError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.maps: dict[Path, Any] = {}  # of its files. Windows removes none that is still mapped
        self._own: tuple[FileLock, util.Finalize] | None = None

    @property
    def is_held(self) -> bool:
        """False at first in a child process."""
        return self._own is not None and self._own[0].is_open and self._own[1].still_active()

    def hold(self) -> None:
        if not self.is_held:
            with self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps all of the user's other threads and processes out, and makes this process a user of the folder."""
        if util.is_exiting():
            raise InterruptedError("the process is ending")
        with _locked(self.path.parent):
            if not (self._own and self.is_held and self._own[0].is_at_its_path):
                self._join()
            yield

    def _join(self) -> None:
        _sweep(self.path.parent)  # first, since after a power loss the files may hold anything
        self.path.mkdir(0o700, exist_ok=True)
        path = self.path / f"{secrets.token_hex(8)}{_USER}"
        lock = _new_lock(path)
        lock.acquire()
        # Unlike weakref's, this also runs as a worker process ends, and in a parent only after its workers have.
        self._own = lock, util.Finalize(self, _leave, (lock, path, self.maps), exitpriority=-1)

    def room(self, limit: int, wanted: int) -> int:
        """How many more bytes may be written, while locked. If that is less than `wanted`, leftovers go first."""
        root = self.path.parent
        if (room := _room(root, limit)) >= wanted:
            return room
        _sweep(root)
        return _room(root, limit)


def _room(root: Path, limit: int) -> int:
    """The caches never take more than they leave free."""
    files = (path for folder in _store_folders(root) for path in os.scandir(folder) if not path.name.endswith(_USER))
    used = sum(file.stat().st_size for file in files)
    return min(limit - used, (shutil.disk_usage(root).free - used) // 2)


def _store_folders(root: Path) -> list[Path]:
    return [Path(entry) for entry in os.scandir(root) if entry.is_dir()]


def check_private(root: Path) -> None:
    if not platform.is_private_folder(root):
        raise PermissionError(f"{str(root)!r} is another user's, or open to others")


def _new_lock(path: Path) -> FileLock:
    path.touch(0o600)
    return FileLock(path, create=False)


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        root.mkdir(0o700, exist_ok=True)
        try:
            check_private(root)
            lock = _new_lock(root / _LOCK)
        except FileNotFoundError:  # its last user has just removed it
            pass
        else:
            with closing(lock):
                if lock.acquire(wait=False) and lock.is_at_its_path:
                    check_private(root)
                    yield
                    return
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process keeps {str(root / _LOCK)!r} locked")
        time.sleep(_POLL_SECONDS)


def _sweep(root: Path) -> None:
    for folder in _store_folders(root):
        if not any(map(is_locked, folder.glob(f"*{_USER}"))):
            shutil.rmtree(folder, ignore_errors=True)


def _leave(lock: FileLock, path: Path, maps: dict[Path, Any]) -> None:
    maps.clear()
    lock.close()
    root = path.parents[1]
    with suppress(OSError), _locked(root):
        path.unlink(missing_ok=True)
        _sweep(root)
        if not _store_folders(root):
            (root / _LOCK).unlink()
            root.rmdir()
