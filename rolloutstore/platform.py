"""What differs between Linux, macOS and Windows: locks, durability, maps, users, and usable cores and memory."""

import errno
import os
import stat
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import StorageError

if sys.platform == "win32":
    import ctypes
    import msvcrt
else:
    import fcntl

_T = TypeVar("_T")
_WINDOWS_POLL_SECONDS, _WINDOWS_RETRIES = 0.005, 400
# Windows refuses to read a locked byte, so the lock lies far past the end, where a copy never reads.
_WINDOWS_LOCKED_BYTE = 1 << 30
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)


class FileLock:
    """An exclusive lock on a file, against other processes and against other FileLocks of this one.

    It belongs to the open file, unlike a `lockf` lock, which a process loses when it closes any descriptor of the
    file, as `shutil.copytree` does. It still excludes the `lockf` locks that writers of format 1 take.
    """

    def __init__(self, path: Path, *, create: bool = True) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
        self._process: int | None = os.getpid()
        _descriptors.add(self._descriptor)

    @property
    def is_open(self) -> bool:
        """False once closed, and in a forked child."""
        return getattr(self, "_process", None) == os.getpid()

    @property
    def is_at_its_path(self) -> bool:
        """False once the file was removed or replaced, so that the lock keeps nobody out."""
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
        except FileNotFoundError:
            return False

    def acquire(self, *, wait: bool = True) -> bool:
        try:
            return _lock(self._descriptor, wait)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise StorageError(
                f"The file system of {str(self._path.parent)!r} has no locks ({error.strerror}), and writing needs "
                "them. Write to a local disk and copy the result, or mount with locks: `flock` on Lustre, and no "
                "`nolock` on NFS."
            ) from error

    def close(self) -> None:
        if self.is_open:
            try:
                # Closing is not enough while a child that was just forked has a copy. This runs even if `acquire`
                # did not return, since Ctrl-C may have come just after the lock was granted.
                with suppress(OSError):
                    _unlock(self._descriptor)
            finally:
                _descriptors.discard(self._descriptor)
                self._process = None
                os.close(self._descriptor)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()  # for a Ctrl-C that comes before its owner can arrange to close it


_descriptors: set[int] = set()  # of the open locks


def _close_inherited_locks() -> None:
    """Or a child, such as a DataLoader's worker, would keep its killed parent's locks."""
    while _descriptors:
        os.close(_descriptors.pop())


if sys.platform == "win32":

    def _lock(descriptor: int, wait: bool) -> bool:
        os.lseek(descriptor, _WINDOWS_LOCKED_BYTE, os.SEEK_SET)
        while True:
            try:
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)  # its blocking mode gives up after ten seconds
                return True
            except PermissionError:
                if not wait:
                    return False
                time.sleep(_WINDOWS_POLL_SECONDS)

    def _unlock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    os.register_at_fork(after_in_child=_close_inherited_locks)

    def _lock(descriptor: int, wait: bool) -> bool:
        try:
            if sys.platform == "linux":
                fcntl.fcntl(descriptor, _SET_AND_WAIT if wait else _SET, _whole_file(fcntl.F_WRLCK))
            else:
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except (BlockingIOError, PermissionError):
            if wait:
                raise
            return False
        return True

    def _unlock(descriptor: int) -> None:
        if sys.platform == "linux":
            fcntl.fcntl(descriptor, _SET, _whole_file(fcntl.F_UNLCK))
        else:
            fcntl.flock(descriptor, fcntl.LOCK_UN)

    # F_OFD_SETLK and F_OFD_SETLKW. A Python that was built against an old C library lacks the names.
    _SET, _SET_AND_WAIT = 37, 38

    def _whole_file(kind: int) -> bytes:
        return struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0)


def sync(path: Path) -> None:
    """Makes a file's bytes or a folder's names durable. A failure must not be retried: the pages are gone."""
    if sys.platform == "win32" and path.is_dir():
        return  # a folder cannot be opened there
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        if sys.platform == "darwin":
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)  # fsync there stops at the drive's cache
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # network file systems
                    raise
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # some file systems cannot sync a folder at all
            raise
    finally:
        os.close(descriptor)


def when_not_in_use(action: Callable[[], _T]) -> _T:
    """Windows refuses to replace a file while it is being read, and to read it while it is being replaced."""
    for _ in range(_WINDOWS_RETRIES if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return action()
        time.sleep(_WINDOWS_POLL_SECONDS)
    return action()


def replace(source: Path, target: Path) -> None:
    when_not_in_use(lambda: os.replace(source, target))


def map_file(path: Path | str) -> NDArray[np.uint8]:
    """A read-only map that holds no descriptor."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


@cache
def map_limit() -> int:
    """How many maps a process may have."""
    try:
        return int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 65530  # Linux's default; the others have no fixed limit


def allocated_bytes(status: os.stat_result) -> int:
    if sys.platform == "win32":
        return status.st_size
    return 512 * status.st_blocks


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's CPU quota."""
    import loky  # takes as long to import as a store takes to open

    return int(loky.cpu_count())


@cache
def usable_memory() -> int:
    """The bytes that this process may use, within the limits of its container or its job."""
    if sys.platform == "win32":
        kilobytes = ctypes.c_uint64()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return 1024 * kilobytes.value
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        limits += cgroup_memory_limits(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
    return min(limits)


def cgroup_memory_limits(memberships: str, mount: Path) -> list[int]:
    """Of a process's groups and of all that hold them, in versions 1 and 2 of cgroups."""
    files = []
    for line in memberships.splitlines():
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group[1:]), *Path(group[1:]).parents):
            files += [mount / "memory" / folder / "memory.limit_in_bytes"] if "memory" in controllers.split(",") else []
            files += [] if controllers else [mount / folder / "memory.max", mount / folder / "memory.high"]
    return [int(text) for file in files if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit()]


def user_id() -> int:
    """0 on Windows, where each user has a temporary folder of their own."""
    return 0 if sys.platform == "win32" else os.geteuid()


def is_private_folder(path: Path) -> bool:
    """Whether it is a folder, and no link to one, that only this user can enter."""
    status = path.lstat()
    is_private = sys.platform == "win32" or (status.st_uid == user_id() and not status.st_mode & 0o077)
    return stat.S_ISDIR(status.st_mode) and is_private
