"""The files of a store that lies elsewhere, read through the cache."""

import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError, StorageError
from rolloutstore.format.disk import FileEntry, folder_bytes
from rolloutstore.format.files import FETCHES, FileBytes, Files, LocalFiles, Provenance, refetching
from rolloutstore.format.manifest import MANIFEST, MANIFEST_COPY
from rolloutstore.format.manifest_document import passes_its_checksum
from rolloutstore.indices import Indices, expand_runs
from rolloutstore.remote.cache import BLOCK, Cache, cache_at
from rolloutstore.remote.requests import Remote
from rolloutstore.remote.threads import at_once, result_of, threads
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.urls import is_url, place_of

_T = TypeVar("_T")
_R = TypeVar("_R")
_JOINED_GAP = 8  # blocks that are cheaper to fetch than a second request is
_LONGEST_REQUEST = 1 << 18, 1 << 22  # bytes, with the smallest cache and with a large one
_READ_AHEAD_BYTES = 1 << 24
_SCRATCH_BYTES = 1 << 31


class RemoteFiles(Files):
    is_lazy = True

    def __init__(self, remote: Remote, cache: Cache) -> None:
        self.remote, self.cache = remote, cache
        self.root = remote.place if isinstance(remote.place, Path) else None

    @property
    def room(self) -> int:
        return self.cache.limit

    def describe(self, name: str = "") -> str:
        return self.remote.describe(name)

    def names(self, folder: str = "") -> list[str] | None:
        """Nothing is listed: a reader may lack the right to, and a store whose manifest has yet to come is none."""
        return None

    def read(self, name: str, limit: int) -> bytes:
        for _ in range(FETCHES):  # if a manifest stays wrong, whoever parses it says so
            data = self.remote.read(name)
            if name not in (MANIFEST, MANIFEST_COPY) or passes_its_checksum(data):
                break
        return data[:limit]

    def open(self, name: str, entry: FileEntry, provenance: Provenance | None = None) -> FileBytes:
        return _CachedFile(self.remote, self.cache, name, entry, provenance)

    def read_checked(self, name: str, entry: FileEntry) -> bytes:
        return refetching(
            lambda: self.open(name, entry).checked_part(0, entry.size).tobytes(),
            lambda: self.open(name, entry).discard(),
        )

    def each(self, function: Callable[[_T], _R], items: Iterable[_T]) -> Iterable[_R]:
        return at_once(function, items)

    def in_background(self, fetch: Callable[[], None]) -> Future[None]:
        return threads().ahead.submit(fetch)

    def period(self) -> int:
        return self.cache.period()

    @contextmanager
    def uncached(self) -> Iterator[Files]:
        with tempfile.TemporaryDirectory(prefix="rolloutstore-", ignore_cleanup_errors=True) as folder:
            yield RemoteFiles(self.remote, Cache(Path(folder), min(self.cache.asked_limit, _SCRATCH_BYTES)))


class _CachedFile(FileBytes):
    def __init__(self, remote: Remote, cache: Cache, name: str, entry: FileEntry, provenance: Provenance | None):
        self._remote, self._cache, self._name, self._provenance = remote, cache, name, provenance
        # The name is part of it, since 32 bits alone would not tell millions of files apart.
        content = repr((name, entry.size, entry.crc32c, provenance and provenance.origin))
        self._key = hashlib.blake2b(content.encode(), digest_size=16).hexdigest()
        self._copy = cache.open(self._key, entry.size)
        self._path = str(id(self._copy) if self._copy.is_in_memory else self._copy.path)  # what a request fills
        self._longest = int(np.clip(cache.limit // 64, *_LONGEST_REQUEST)) // BLOCK
        self._next_block, self._extra_blocks = -1, 0
        super().__init__(self._copy.data, entry)

    def when_evicted(self, let_go: Callable[[], None]) -> None:
        self._copy.on_retired = let_go

    def discard(self) -> None:
        self._cache.discard(self._key)

    def ensure(self, starts: Indices, stops: Indices) -> None:
        blocks, last_uses = self._blocks_of(starts, stops), self._copy.last_uses
        if (last_uses[blocks] >= self._cache.period()).all():
            return
        while True:
            self._cache.use(self._copy, blocks)
            if len(missing := blocks[last_uses[blocks] == 0]):
                for request in self._request(self._with_read_ahead(missing)):
                    result_of(request)
            # A request that another copy of the file made has filled that one.
            if last_uses[blocks].all():
                return

    def _blocks_of(self, starts: Indices, stops: Indices) -> Indices:
        starts, stops = np.maximum(starts, 0), np.minimum(stops, self.entry.size)
        firsts = starts // BLOCK
        counts = np.where(starts < stops, -(-stops // BLOCK) - firsts, 0)
        return np.unique(expand_runs(firsts, counts))

    def _with_read_ahead(self, missing: Indices) -> Indices:
        """A reader that goes straight through the file gets more and more at a time."""
        first, stop = int(missing[0]), int(missing[-1]) + 1
        goes_on = first == self._next_block and stop - first == len(missing)
        most = min(_READ_AHEAD_BYTES, self._cache.limit // 32) // BLOCK
        self._extra_blocks = min(2 * self._extra_blocks + len(missing), most) if goes_on else 0
        self._next_block = min(stop + self._extra_blocks, self._copy.blocks)
        return np.append(missing, np.arange(stop, self._next_block))

    def _request(self, blocks: Indices) -> set[Future[None]]:
        """The requests that will bring these blocks. Those that no thread has asked for yet are asked for now."""
        own, last_uses, path = threads(), self._copy.last_uses, self._path
        requests, runs = set(), list[range]()
        with own.lock:
            for block in blocks.tolist():
                if request := own.pending.get((path, block)):
                    requests.add(request)
                elif not last_uses[block]:
                    is_near = runs and block - runs[-1].stop <= _JOINED_GAP and block - runs[-1].start < self._longest
                    if is_near and not any(
                        last_uses[b] or (path, b) in own.pending for b in range(runs[-1].stop, block)
                    ):
                        runs[-1] = range(runs[-1].start, block + 1)
                    else:
                        runs.append(range(block, block + 1))
            for run in runs:
                requests.add(request := own.requests.submit(partial(self._fetch, run, time.monotonic())))
                own.pending.update(((path, block), request) for block in run)
        return requests

    def _fetch(self, run: range, asked: float) -> None:
        try:
            if not self._copy.last_uses[run.start : run.stop].all():  # or another process was quicker
                self._remote.raise_if_failed_since(asked)
                self._download(run.start * BLOCK, min(run.stop * BLOCK, self.entry.size))
        finally:
            own = threads()
            with own.lock:
                for block in run:
                    own.pending.pop((self._path, block), None)  # Ctrl-C may have come before it was listed

    def _download(self, start: int, stop: int) -> None:
        data = self._remote.read_range(self._name, start, stop, self.entry.size)
        if len(data) > stop - start:
            start = 0
            if len(data) > self._cache.asked_limit // 4:
                raise StorageError(
                    f"The server of {self._remote.describe(self._name)!r} ignores ranges and sends whole files, which "
                    "are too large for the cache. Raise cache_bytes, or copy the store with `rolloutstore pull`."
                )
        if self._provenance:
            self._provenance.check()
        self._cache.add(self._copy, start // BLOCK, data)


CACHE_BYTES = 50e9
_SMALLEST_CACHE = 1e5


def files_of(
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float = CACHE_BYTES,
    frame_cache_bytes: float | None = 0,
) -> Files:
    place, limit = place_of(path), int(number_between("cache_bytes", cache_bytes, _SMALLEST_CACHE, 1e18))
    if isinstance(place, Path) and cache_dir is None:
        files: Files = LocalFiles(place)
    else:
        files = RemoteFiles(Remote(place, storage_options), _cache(cache_dir, limit))
    given = frame_cache_bytes
    files.frame_cache_bytes = None if given is None else int(number_between("frame_cache_bytes", given, 0, 1e18))
    return files


def _cache(folder: str | os.PathLike[str] | None, limit: int) -> Cache:
    if folder is None:
        import platformdirs

        folder = platformdirs.user_cache_path("rolloutstore", appauthor=False) / "remote"
    if is_url(folder):
        raise ArgumentError("cache_dir must be a folder on a local disk, not a URL.")
    return cache_at(Path(folder).expanduser().resolve(), limit)


def store_bytes(snapshot: Snapshot, *, allocated: bool = False) -> int:
    """What its folder takes. At a URL nothing is listed, so there it is the size of its segments."""
    if snapshot.files.root is None:
        return sum(file.size for entry in snapshot.manifest.segments for file in entry.files.values())
    return folder_bytes(snapshot.files.root, allocated=allocated)
