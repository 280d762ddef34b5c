"""Keeps the decoded frames of one column in a file, which all of a user's processes share through the page cache.

The file has its number of buckets, then a hash table from keys to offsets, and then frames as kernel/frames.py
describes them. It only grows. Nothing in it is trusted: a frame is served only if it carries the key that was asked
for and passes its checksum, so a frame that is half written or damaged is just decoded again. Files are written by
calls and never through a map, where a full disk would kill the process.
"""

import hashlib
import mmap
import os
import time
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.format.codec_choice import has_encoded_frames
from rolloutstore.format.codecs.cameras import holds_frames
from rolloutstore.format.disk import write_all
from rolloutstore.indices import Indices
from rolloutstore.kernel import frames
from rolloutstore.kernel.frames import Bytes
from rolloutstore.kernel.source import SKIP, Conversion
from rolloutstore.messages import inform
from rolloutstore.store.cache_folder import CacheFolder, cache_folder, check_private

if TYPE_CHECKING:
    from rolloutstore.store.snapshot import Snapshot

_LAYOUT = 1  # of the file and its frames. It is part of the file's name, so releases that differ share none
_WAYS, _ENTRY_BYTES = 8, 16  # the entries in a bucket, each of a key and an offset. The key 0 marks a free one
_TABLE_AT = _BUCKET_BYTES = _WAYS * _ENTRY_BYTES
_LEAST_FRAMES = 1 << 12  # that a table is made for, so that a small store may grow
_FULL_SECONDS, _BROKEN_SECONDS = 2, 20  # for which nothing is added, once it was found so
_UNKNOWN, _NOT_ENCODED = 0, -1
_reported: set[str] = set()  # the folders whose trouble the user was told of


def hold_cache_folder(snapshot: "Snapshot") -> CacheFolder | None:
    """A snapshot holds it even if it reads nothing, since a DataLoader's workers come and go with each epoch."""
    if snapshot.files.frame_cache_bytes == 0 or not any(
        _is_encoded(snapshot, name) for name in snapshot.schema.columns
    ):
        return None
    return cache_folder(snapshot.uuid)


def frame_cache_of(snapshot: "Snapshot", name: str) -> "FrameCache | None":
    folder = snapshot.cache_folder
    return FrameCache(folder, snapshot, name) if folder and _is_encoded(snapshot, name) else None


def _is_encoded(snapshot: "Snapshot", name: str) -> bool:
    locations = (entry.columns[name] for entry in snapshot.entries if name in entry.columns)
    return holds_frames(snapshot.schema.column(name)) and any(map(has_encoded_frames, locations))


class _Map(NamedTuple):
    data: Bytes
    table: Indices  # [buckets, ways, 2]
    status: os.stat_result

    def offsets_of(self, keys: Indices) -> tuple[Indices, Indices]:
        """The positions of the keys that it has, and their frames' offsets."""
        buckets = self.table.take(keys % len(self.table), axis=0)
        found, ways = np.nonzero(buckets[..., 0] == keys[:, None])
        return found, buckets[found, ways, 1]


class FrameCache:
    """A frame's key is its row, plus a digest of all that the manifest says of its files. Threads may share it."""

    def __init__(self, folder: CacheFolder, snapshot: "Snapshot", name: str) -> None:
        self._folder, self._entries, self._name = folder, snapshot.entries, name
        self._column, limit = snapshot.schema.column(name), snapshot.files.frame_cache_bytes
        self._limit = platform.usable_memory() // 4 if limit is None else limit
        self._path = folder.path / f"{_digest(_LAYOUT, name):x}.frames"
        self._first_keys = np.full(len(self._entries), _UNKNOWN, np.int64)
        self._rows = [entry.rows(self._column) for entry in self._entries]
        self._paused_until, self._may_start_again = 0.0, True

    @property
    def takes_frames(self) -> bool:
        return time.monotonic() >= self._paused_until

    def serve(self, slots: Indices, rows: Indices, out: NDArray[Any], conversion: Conversion) -> Indices:
        """Fills `out[i]` where it has row `rows[i]` of slot `slots[i]`. Returns `rows`, with SKIP for those."""
        try:
            if self.takes_frames:
                self._folder.hold()
            if (mapped := self._mapped()) is None:
                return rows
            wanted = np.flatnonzero(rows >= 0)
            firsts = self._firsts_of(slots[wanted])
            wanted, keys = wanted[firsts > 0], (firsts + rows[wanted])[firsts > 0]
            found, offsets = mapped.offsets_of(keys)
            if offsets.max(initial=0) >= len(mapped.data):
                mapped = self._mapped(whole=True) or mapped
        except OSError as error:
            self._pause(error)
            return rows
        order = np.argsort(offsets, kind="stable")  # the kernel checks and renders a repeated frame once
        found, offsets, rows = found[order], offsets[order], rows.copy()
        places = wanted[found]
        is_served = frames.serve(mapped.data, self._column.shape, offsets, places, out, conversion, keys[found])
        rows[places[is_served]] = SKIP
        return rows

    def keep(self, rows: Indices, decoded: Bytes, slot: int) -> None:
        """Adds those of these frames that it lacks, as far as there is room."""
        keys = self._firsts_of(np.array([slot])) + rows
        try:
            if self.takes_frames and (mapped := self._mapped()) and len(known := mapped.offsets_of(keys)[0]):
                keys, decoded = np.delete(keys, known), np.delete(decoded, known, axis=0)
            if self.takes_frames and len(keys):
                self._add(keys, decoded)
        except OSError as error:
            self._pause(error)

    def _add(self, keys: Indices, decoded: Bytes) -> None:
        size = decoded.shape[1]
        with self._folder.locked():
            mapped, room = self._file_with_room(size, decoded.size)
            count = min(len(keys), room // size)
            if count < len(keys):
                self._pause()
            if mapped is None or count <= 0:
                return
            file = open(self._path, "r+b", buffering=0)  # noqa: SIM115  it outlives the lock
            try:
                start = file.seek(0, os.SEEK_END)
                file.truncate(start + count * size)  # which claims the room
            except OSError:
                file.close()
                raise
        with file:
            frames.seal(decoded[:count], keys[:count])
            write_all(file, start, decoded[:count].reshape(-1).data)
            for at, key in enumerate(keys[:count].tolist()):
                bucket = key % len(mapped.table)
                if 0 in (taken := mapped.table[bucket, :, 0].tolist()) and key not in taken:
                    entry = np.array([key, start + at * size], np.int64).tobytes()
                    write_all(file, _TABLE_AT + bucket * _BUCKET_BYTES + taken.index(0) * _ENTRY_BYTES, entry)

    def _file_with_room(self, frame_bytes: int, wanted: int) -> tuple[_Map | None, int]:
        """While the folder is locked. A file is begun anew if the store has outgrown its table, or left it behind."""
        mapped, room = self._mapped(), self._folder.room(self._limit, wanted)
        rows = max(_LEAST_FRAMES, sum(self._rows))
        if mapped and room < wanted and self._may_start_again:
            self._may_start_again = False
            mapped = None if self._is_mostly_of_other_files(mapped) else mapped
        if mapped and min(rows, (room + self._path.stat().st_size) // frame_bytes) <= _WAYS // 2 * len(mapped.table):
            return mapped, room
        mapped = self._folder.maps[self._path] = None
        self._path.unlink(missing_ok=True)
        room = self._folder.room(self._limit, wanted)
        buckets = min(rows, max(0, room) // frame_bytes) // 2 + 1
        table_bytes = _TABLE_AT + buckets * _BUCKET_BYTES
        if room < table_bytes + frame_bytes:
            return None, 0
        self._path.touch(0o600)
        with open(self._path, "r+b", buffering=0) as file:
            # Real zeros, since reading a hole through a map can need space too. The file counts once it has its number.
            write_all(file, 0, bytes(table_bytes))
            write_all(file, 0, buckets.to_bytes(8, "little"))
        return self._mapped(), room - table_bytes

    def _is_mostly_of_other_files(self, mapped: _Map) -> bool:
        """As after a replay buffer has turned over, or a compaction."""
        firsts, keys = np.sort(self._firsts_of(np.arange(len(self._entries)))), mapped.table[..., 0]
        keys = keys[keys > 0]
        rows = keys - firsts[np.searchsorted(firsts, keys, "right") - 1]
        return bool(2 * np.count_nonzero((rows >= 0) & (rows < max(self._rows))) < len(keys))

    def _mapped(self, *, whole: bool = False) -> _Map | None:
        """The file that has its name now. A map may lack the latest frames, unless it is to be `whole`."""
        mapped: _Map | None = self._folder.maps.get(self._path)
        try:
            status = os.stat(self._path)
            if whole or not (mapped and os.path.samestat(mapped.status, status) and len(mapped.data) <= status.st_size):
                check_private(self._folder.path.parent)
                mapped = _map_of(self._path)
        except FileNotFoundError:
            mapped = None
        self._folder.maps[self._path] = mapped
        return mapped

    def _firsts_of(self, slots: Indices) -> Indices:
        """The key of each slot's row 0."""
        for slot in set(slots[self._first_keys.take(slots) == _UNKNOWN].tolist()):
            entry, key = self._entries[slot], _NOT_ENCODED
            if (location := entry.columns.get(self._name)) and has_encoded_frames(location):
                files = [(file, entry.files[file]) for file in sorted(entry.files_of(self._name))]
                key = _digest(entry.name, location, files, self._column.shape, _decoders())
            self._first_keys[slot] = key
        return self._first_keys.take(slots)

    def _pause(self, error: OSError | None = None) -> None:
        self._paused_until = time.monotonic() + (_FULL_SECONDS if error is None else _BROKEN_SECONDS)
        scratch = str(self._folder.path.parents[1])
        if error is not None and not isinstance(error, TimeoutError | InterruptedError) and scratch not in _reported:
            _reported.add(scratch)
            inform(
                f"Decoded frames cannot be kept in {scratch!r} ({error.strerror or error}), so each epoch decodes them "
                "again. Set TMPDIR to another folder, or open the store with frame_cache_bytes=0."
            )


def _map_of(path: Path) -> _Map | None:
    """None until the file has its table."""
    with open(path, "rb", buffering=0) as file:
        buckets, status = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno())
        if not 0 < buckets * _BUCKET_BYTES <= status.st_size - _TABLE_AT:
            return None
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    table = data[_TABLE_AT : _TABLE_AT + buckets * _BUCKET_BYTES].view(np.int64).reshape(buckets, _WAYS, 2)
    return _Map(data, table, status)


def _digest(*facts: object) -> int:
    """From 2 ** 61 up to 2 ** 62, so that adding a row gives neither 0 nor an overflow."""
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little") >> 3 | 1 << 61


@cache
def _decoders() -> list[str]:
    """Another version's pixels may differ, and programs of several environments share the cache."""
    versions = []
    for name in ("av", "simplejpeg"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(name))
    return versions
