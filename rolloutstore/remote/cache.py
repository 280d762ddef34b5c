"""Blocks of remote files on the local disk, shared by the processes of a machine.

A cached file is a sparse copy of the remote one, followed by a number for each block: 0 while the block is absent,
and then the period of its last use. A period ends each time that a 32nd of the cache has been written.
Three rules make it safe to map:

- A block is written once, under the file's lock, and its last use after it.
- A copy never shrinks. To evict or to be rid of wrong bytes, its name is given to a new copy. Whoever has the old
  one mapped reads on, and lets go of it when the period changes.
- Nothing is synced, because nothing here is trusted: readers check each byte against the manifest's checksums.

If the disk is full, or the folder is deleted in the middle of a write, the read fails as if its bytes were wrong, and
so is made again. For some seconds after that, new copies are made in the process's memory.
"""

import errno
import mmap
import os
import re
import shutil
import struct
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import RolloutStoreError, StorageError
from rolloutstore.format.disk import write_all
from rolloutstore.format.files import BadFileError
from rolloutstore.indices import Indices
from rolloutstore.messages import warn
from rolloutstore.platform import FileLock
from rolloutstore.remote.threads import threads

BLOCK = 1 << 14
_LAST_USE = np.dtype("<u4")
_LEDGER = struct.Struct("<qqq")  # the bytes in use, the period, and the bytes added in it
_PERIODS = 32  # pass while the cache is filled once
_PERIOD_POLL_SECONDS = 0.1
_PAGE = 1 << 12
_KEY, _LEFTOVER = re.compile(r"[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}\.old")
_COPIED_BLOCKS = 256
_DISK_SHARE = 3 / 4  # of the space that it could take: evicting needs some, and so do the user's checkpoints
_SECONDS_IN_MEMORY, _BYTES_IN_MEMORY = 5, 1 << 28
_WRONG_PLACE = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR  # which trying again would not mend
LastUses = NDArray[np.uint32]


class Copy:
    """One copy of a file, mapped. It stays whole for as long as it is held, whatever becomes of its name."""

    def __init__(self, path: Path, size: int, status: os.stat_result | None) -> None:
        """`status` is that of the file at the path. Without it, the copy is in memory."""
        self.path, self.blocks, self._status = path, -(-size // BLOCK), status
        self.is_in_memory = status is None
        self.on_retired: Callable[[], None] = lambda: None
        if status is None:
            # Unlike a large NumPy array, this takes memory only for the pages that are written.
            memory = mmap.mmap(-1, self.blocks * (BLOCK + _LAST_USE.itemsize), access=mmap.ACCESS_COPY)
            self.mapped = np.frombuffer(memory, np.uint8)
        else:
            # Only a writable map is shared, and so sure to show later writes.
            with pa.memory_map(str(path), "r+") as file:
                self.mapped = np.asarray(_Writable(file.read_buffer()))
            if not self.is_at(path.stat()):
                raise FileNotFoundError(errno.ENOENT, "It was deleted while it was being mapped", str(path))
        self.data, self.last_uses = self.mapped[:size], self.mapped[self.blocks * BLOCK :].view(_LAST_USE)
        self.data.flags.writeable = False

    def is_at(self, status: os.stat_result) -> bool:
        return self._status is not None and os.path.samestat(status, self._status)


class _Writable:
    """pyarrow calls every buffer that it reads read-only."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.__array_interface__ = {
            "data": (buffer.address, False),
            "shape": (buffer.size,),
            "typestr": "|u1",
            "version": 3,
        }


class Cache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.asked_limit = folder, limit
        self._blocks = folder / "blocks-1"
        self._copies: weakref.WeakValueDictionary[int, Copy] = weakref.WeakValueDictionary()
        self._period, self._period_read = 1, -_PERIOD_POLL_SECONDS
        self._allowance = 0  # bytes that the ledger has counted already
        self._disk_limit = 0  # the most that the disk had room for since it last failed, or 0 if that is unknown
        self._in_memory_until, self._bytes_in_memory, self._has_warned = 0.0, 0, False

    def __reduce__(self) -> tuple[Any, ...]:
        return cache_at, (self.folder, self.asked_limit)

    @property
    def limit(self) -> int:
        return min(self.asked_limit, self._disk_limit or self.asked_limit)

    def period(self) -> int:
        """It advances as the cache fills, and whenever something is evicted."""
        if time.monotonic() - self._period_read >= _PERIOD_POLL_SECONDS:
            self._period_read = time.monotonic()
            if ledger := self._read_ledger():
                self._enter(ledger[1])
        return self._period

    def open(self, key: str, size: int) -> Copy:
        blocks, path, copy = -(-size // BLOCK), self._blocks / key, None
        if time.monotonic() >= self._in_memory_until:
            with suppress(BadFileError), self._errors():
                if not path.exists():
                    self._reserve(_overhead(blocks))
                with self._locked(key), self._current(key, blocks) as file:
                    copy = Copy(path, size, os.fstat(file.fileno()))
        copy = copy or Copy(path, size, None)
        self._copies[id(copy)] = copy
        return copy

    def add(self, copy: Copy, first: int, data: bytes) -> None:
        """Keeps the blocks that begin with `first`, unless they are there already."""
        blocks = np.arange(first, first + -(-len(data) // BLOCK))
        if copy.is_in_memory:
            self._add_in_memory(copy, blocks, data)
        else:
            with self._errors():
                self._reserve(len(data))
            self.use(copy, blocks, data)

    def _add_in_memory(self, copy: Copy, blocks: Indices, data: bytes) -> None:
        with threads().lock:
            for start, end in runs_of(blocks[copy.last_uses[blocks] == 0]):
                part = np.frombuffer(data, np.uint8)[(start - blocks[0]) * BLOCK : (end - blocks[0]) * BLOCK]
                copy.mapped[start * BLOCK :][: len(part)] = part
                copy.last_uses[start:end] = np.iinfo(_LAST_USE).max
            self._bytes_in_memory += len(data)
        if self._bytes_in_memory > min(_BYTES_IN_MEMORY, self.asked_limit):
            self._let_go()

    def use(self, copy: Copy, blocks: Indices, data: bytes | None = None) -> None:
        """Notes the use of those of these sorted blocks that the cache has, and makes sure that `copy` has them too."""
        if copy.is_in_memory:
            return
        first, stop = int(blocks[0]), int(blocks[-1]) + 1
        with self._errors(), self._locked(copy.path.name), self._current(copy.path.name, copy.blocks) as file:
            is_current, at = copy.is_at(os.fstat(file.fileno())), copy.blocks * BLOCK + first * _LAST_USE.itemsize
            last_uses = (copy.last_uses if is_current else _read_last_uses(file))[first:stop].copy()
            if data is None:
                blocks = blocks[last_uses[blocks - first] != 0]
            else:
                for start, end in runs_of(np.flatnonzero(last_uses == 0)):
                    write_all(file, (first + start) * BLOCK, memoryview(data)[start * BLOCK : end * BLOCK])
            last_uses[blocks - first] = np.maximum(last_uses[blocks - first], self._period)
            write_all(file, at, last_uses.data.cast("B"))
            if not is_current:
                # The old copy has no name to write to. A read into its map fails cleanly on a full disk.
                for start, end in runs_of(blocks[copy.last_uses[blocks] == 0]):
                    _read_into(file, copy.mapped, start * BLOCK, min(end * BLOCK, len(copy.data)))
                    _read_into(file, copy.mapped, *(copy.blocks * BLOCK + _LAST_USE.itemsize * n for n in (start, end)))
        if not is_current:
            copy.on_retired()

    def discard(self, key: str) -> None:
        """Forgets a file, since some of its bytes are wrong."""
        with suppress(BadFileError), self._errors(), self._locked(key):
            self._retire(key)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, RolloutStoreError):
                raise
            problem = f"The cache in {str(self.folder)!r} cannot be used: {error}."
            if error.errno in _WRONG_PLACE:
                raise StorageError(f"{problem} Give a cache_dir on a local disk that you can write to.") from error
            self._in_memory_until = time.monotonic() + _SECONDS_IN_MEMORY
            self._disk_limit = self._allowance = 0
            was_deleted = isinstance(error, FileNotFoundError | FileExistsError)
            if not (was_deleted or self._has_warned):
                self._has_warned = True
                advice = "While that lasts, rows are fetched more often. Free some space, or give another cache_dir."
                warn(f"{problem} {advice}")
            raise BadFileError(f"it could not be cached ({error})") from error

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        """Files share a few locks, which are never deleted. The ledger's is taken first, and one other at most."""
        path = self._blocks / f"{key[0] if key else 'ledger'}.lock"
        try:
            lock = FileLock(path)
        except FileNotFoundError:
            self._blocks.mkdir(0o700, parents=True, exist_ok=True)  # the store may be private
            lock = FileLock(path)
        with closing(lock):
            lock.acquire()
            yield

    def _current(self, key: str, blocks: int) -> FileIO:
        """The copy that has the name now, or else a new one. The caller holds the lock."""
        with suppress(FileNotFoundError):
            file = FileIO(self._blocks / key, "r+")
            if file.seek(0, os.SEEK_END) == blocks * (BLOCK + _LAST_USE.itemsize):
                return file
            file.close()  # a kill or a power loss cut it short
            self._retire(key)
        file = FileIO(self._blocks / key, "x+")
        try:
            write_all(file, blocks * BLOCK, bytes(blocks * _LAST_USE.itemsize))
        except OSError:
            file.close()
            raise
        return file

    def _retire(self, key: str) -> None:
        with suppress(FileNotFoundError):
            _delete(self._moved_aside(key))

    def _moved_aside(self, key: str) -> Path:
        """Windows renames a file that is mapped, but deletes it only later."""
        return (self._blocks / key).rename(self._blocks / f"{uuid.uuid4().hex}.old")

    def _enter(self, period: int) -> None:
        if period != self._period:
            self._period = period
            self._let_go()

    def _let_go(self) -> None:
        """Has readers let go of the copies that are no longer the cache's, and of those in memory."""
        self._bytes_in_memory = 0
        for copy in filter(None, (reference() for reference in self._copies.valuerefs())):
            try:
                is_current = copy.is_at(copy.path.stat())
            except OSError:
                is_current = False
            if not is_current:
                copy.on_retired()

    def _read_ledger(self) -> tuple[int, ...] | None:
        with suppress(OSError, struct.error):
            used, period, added = _LEDGER.unpack((self._blocks / "ledger").read_bytes())
            if used >= 0 and added >= 0 and 0 < period < 1 << 32:
                return used, period, added
        return None

    def _reserve(self, count: int) -> None:
        """Counts bytes before they are written, and evicts if they do not fit."""
        if self._allowance >= count:
            self._allowance -= count
            return
        with self._locked(""):
            # The clock keeps periods in order even if the ledger is lost.
            used, period, added = self._read_ledger() or (_total(self._list_files()), int(time.time()), 0)
            # It only grows: evicted blocks that readers still hold would otherwise cause one eviction after another.
            fitting = int((used + shutil.disk_usage(self._blocks).free) * _DISK_SHARE)
            self._disk_limit = max(self._disk_limit, fitting, 1)
            limit = self.limit
            spare = min(limit // 512, 1 << 24)  # so that most writes need not wait for the ledger
            if used + count + spare > limit:
                used, added = self._evict(used, limit * 7 // 8 - count - spare), limit
            used, added = used + count + spare, added + count + spare
            if added >= limit // _PERIODS:
                period, added = period + 1, 0
            with FileIO(os.open(self._blocks / "ledger", os.O_WRONLY | os.O_CREAT | _BINARY, 0o666), "w") as file:
                file.write(_LEDGER.pack(used, period, added))
        self._allowance = spare
        self._enter(period)

    def _list_files(self) -> dict[str, LastUses]:
        found = {}
        for name in os.listdir(self._blocks):
            if _LEFTOVER.fullmatch(name):
                _delete(self._blocks / name)
            elif _KEY.fullmatch(name):
                with suppress(FileNotFoundError), FileIO(self._blocks / name) as file:
                    found[name] = _read_last_uses(file)
        return found

    def _evict(self, counted: int, goal: int) -> int:
        """Drops old blocks until `goal` bytes are left, and returns how many are. The caller holds the ledger."""
        files = self._list_files()
        # The ledger also has what is about to be written, and what was counted by processes that have ended.
        used = min(max(counted, _total(files)), _total(files) + self.limit // 16)
        ages = {key: _ages(key, last_uses) for key, last_uses in files.items()}
        every = np.concatenate(
            [np.zeros(0, np.int64), *(ages[key][last_uses != 0] for key, last_uses in files.items())]
        )
        # A file's newer blocks have to be copied. With the oldest third to choose from, the files that cost least
        # hold enough.
        count = min(len(every), max(len(every) // 3, -(-(used - goal) // BLOCK)))
        newest = np.partition(every, count - 1)[count - 1] if count > 0 else 0
        kept = {key: np.where(ages[key] > newest, last_uses, 0).astype(_LAST_USE) for key, last_uses in files.items()}
        for key in sorted(files, key=lambda key: _bytes(kept[key]) / _bytes(files[key])):
            if used <= goal or (kept[key].any() and (kept[key] == files[key]).all()):
                break
            self._rewrite(key, (files[key] != 0) & (kept[key] == 0))
            used -= _bytes(files[key]) - (_bytes(kept[key]) if kept[key].any() else 0)
        return used

    def _rewrite(self, key: str, dropped: NDArray[np.bool_]) -> None:
        with self._locked(key), suppress(FileNotFoundError):
            path = self._moved_aside(key)
            with FileIO(path) as old:
                _delete(path)
                last_uses = _read_last_uses(old)
                if (
                    len(last_uses) == len(dropped)
                    and (last_uses := np.where(dropped, 0, last_uses).astype(_LAST_USE)).any()
                ):
                    try:
                        self._copy_blocks(old, key, last_uses)
                    except OSError:  # on a full disk, the blocks that should stay go too
                        self._retire(key)

    def _copy_blocks(self, old: FileIO, key: str, last_uses: LastUses) -> None:
        with self._current(key, len(last_uses)) as new:
            for start, end in runs_of(np.flatnonzero(last_uses), _COPIED_BLOCKS):
                old.seek(start * BLOCK)
                write_all(new, start * BLOCK, old.read((end - start) * BLOCK))
            write_all(new, len(last_uses) * BLOCK, last_uses.data.cast("B"))


_BINARY = getattr(os, "O_BINARY", 0)
_caches: "weakref.WeakValueDictionary[tuple[Path, int], Cache]" = weakref.WeakValueDictionary()


def cache_at(folder: Path, limit: int) -> Cache:
    """Stores share one object, so that reading any of them lets go of what was evicted of all."""
    return _caches.setdefault((folder, limit), Cache(folder, limit))


def runs_of(numbers: Indices, longest: int = 1 << 62) -> Iterator[tuple[int, int]]:
    """The start and the end of each run of consecutive numbers."""
    if len(numbers):
        breaks = np.flatnonzero(numbers[1:] - numbers[:-1] != 1)
        firsts, lasts = [numbers[0], *numbers[breaks + 1]], [*numbers[breaks], numbers[-1]]
        for first, last in zip(map(int, firsts), map(int, lasts), strict=True):
            yield from ((start, min(start + longest, last + 1)) for start in range(first, last + 1, longest))


def _ages(key: str, last_uses: LastUses) -> Indices:
    """Orders all blocks by their last use, and those of one period by file."""
    return last_uses.astype(np.int64) << 24 | int(key[:6], 16)


def _overhead(blocks: int) -> int:
    return -(-blocks * _LAST_USE.itemsize // _PAGE) * _PAGE + _PAGE


def _bytes(last_uses: LastUses) -> int:
    return int(np.count_nonzero(last_uses)) * BLOCK + _overhead(len(last_uses))


def _total(files: dict[str, LastUses]) -> int:
    return sum(map(_bytes, files.values()))


def _read_last_uses(file: FileIO) -> LastUses:
    blocks, rest = divmod(file.seek(0, os.SEEK_END), BLOCK + _LAST_USE.itemsize)
    file.seek(blocks * BLOCK)
    return np.frombuffer(b"" if rest else file.read(blocks * _LAST_USE.itemsize), _LAST_USE)


def _read_into(file: FileIO, mapped: NDArray[np.uint8], start: int, stop: int) -> None:
    file.seek(start)
    while start < stop:
        if not (count := file.readinto(mapped[start:stop].data)):
            raise OSError("another program has cut one of its files short")
        start += count


def _delete(path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):
        path.unlink()
