"""A segment in use: its episode table, and its columns opened on demand within a bound on maps."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.format.codecs import registry
from rolloutstore.format.files import BadFileError, DamageError, FileBytes, Files, Provenance, damage_error, refetching
from rolloutstore.format.manifest import MANIFEST, MANIFEST_COPY
from rolloutstore.format.schema import Column
from rolloutstore.format.segment import Location, SegmentEntry, is_shard, top_name
from rolloutstore.format.storage import Storage
from rolloutstore.indices import Indices
from rolloutstore.store import episode_table

_T = TypeVar("_T")
MAX_MAPS = platform.map_limit() * 3 // 4  # the rest are for the program's memory and libraries
_UUID_WITHIN_BYTES = 200
# An item for each map, oldest first, by its segment's identity and its name.
_mapped: OrderedDict[tuple[int, str], "weakref.ref[OpenSegment]"] = OrderedDict()


class User(Protocol):
    """Holds what a segment has opened, in some slot."""

    def drop(self, slot: int) -> None: ...


class OpenSegment:
    """Shared by successive snapshots, since a file never changes. They pass their own entry."""

    def __init__(self, files: Files, entry: SegmentEntry, uuid: str, folder: str | None = None) -> None:
        """`folder` is where a segment lies that is not committed yet."""
        self._files, self._entry, self._uuid = files, entry, uuid
        self._folder = folder or entry.folder
        self._opened: dict[str, FileBytes] = {}
        self._checked: dict[str, NDArray[np.uint8]] = {}  # outlives the maps
        self._storages: dict[tuple[str, str | None], tuple[Location, Storage]] = {}
        self._users: dict[weakref.ref[User], int] = {}
        # Not cached properties: in Python 3.11 those take a lock, which a fork could leave held.
        self._table_file = b""
        self._lengths: Indices | None = None
        self._table: pa.Table | None = None

    def serves(self, entry: SegmentEntry) -> bool:
        """False once the table was edited, or the name stands for other files, as after a backup was restored."""
        known = self._entry
        return entry is known or (
            (entry.table, entry.gaps) == (known.table, known.gaps)
            and all(known.files.get(name, file) == file for name, file in entry.files.items())
        )

    def damaged(self, file: str, cause: object) -> DamageError:
        return damage_error(self._files, f"{self._folder}/{file}", cause, self._entry)

    @contextmanager
    def reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except BadFileError as error:
            raise self.damaged(file, error) from None

    def lengths(self) -> Indices:
        """Of every episode in its files. The first call reads the episode table, but does not parse all of it."""
        if self._lengths is None:
            file = self._entry.table
            try:
                self._table_file = self._files.read_checked(f"{self._folder}/{file}", self._entry.files[file])
                self._lengths = episode_table.lengths_in(self._table_file, self._entry)
            except BadFileError as error:
                raise self.damaged(file, error) from None
        return self._lengths

    def stored_table(self) -> pa.Table:
        if self._table is None:
            lengths = self.lengths()
            with self.reading(self._entry.table):
                self._table = episode_table.parse(self._table_file, lengths)
        return self._table

    def table(self, values: Mapping[str, Column]) -> pa.Table:
        """The episode table with ids and every per-episode value of the store."""
        with self.reading(self._entry.table):
            return episode_table.conform(self.stored_table(), self._entry.ids(), values)

    def storage(self, entry: SegmentEntry, name: str, column: Column) -> Storage:
        location, rows = entry.columns[name], entry.rows(column)
        known, storage = self._storages.get((location.file, location.field), (None, None))
        if storage is None or (known, storage.column, storage.rows) != (location, column, rows):
            with self.reading(location.file):
                storage = registry()[location.codec].open(lambda file: self.open(entry, file), location, column, rows)
            self._storages[location.file, location.field] = location, storage
        return storage

    def open(self, entry: SegmentEntry, name: str) -> FileBytes:
        file = self._opened.get(name)
        if file is None:
            _make_room()
            with self.reading(name):
                file = self._files.open(f"{self._folder}/{name}", entry.files[name], self._provenance(entry, name))
            file.when_evicted(partial(_close, weakref.ref(self)))
            file.checked = self._checked.get(name, file.checked)
            self._opened[name] = file
            _mapped[id(self), name] = weakref.ref(self)
        return file

    def drop_when_closed(self, user: User, slot: int) -> None:
        users = self._users
        users[weakref.ref(user, lambda gone: users.pop(gone, None))] = slot

    def refetching(self, entry: SegmentEntry, file: str, action: Callable[[], _T]) -> _T:
        """Does something that opens and reads a file. Wrong bytes may be the network's, so they are fetched anew."""
        with self.reading(file):
            return refetching(action, partial(self.discard, entry, file)) if self._files.is_lazy else action()

    def discard(self, entry: SegmentEntry, file: str) -> None:
        """Forgets what was fetched of a file, and of those that belong with it."""
        for name in entry.files:
            if top_name(name) == top_name(file):
                self.open(entry, name).discard()
        self.close()

    def close(self) -> None:
        """Safe while other threads read: they hold their own references."""
        opened, self._opened, self._storages = self._opened, {}, {}
        for name in list(opened):
            _mapped.pop((id(self), name), None)
        if not self._files.is_lazy:  # whose bytes may be fetched again
            self._checked |= {name: file.checked for name, file in list(opened.items())}
        for reference in list(self._users):
            if (user := reference()) is not None and (slot := self._users.pop(reference, None)) is not None:
                user.drop(slot)

    def _provenance(self, entry: SegmentEntry, name: str) -> Provenance | None:
        if not is_shard(name) or any(place.file == name and place.chunk_checksums for place in entry.columns.values()):
            return None
        return Provenance(repr((self._uuid, entry.files)), partial(_check_same_store, self._files, self._uuid))


def _check_same_store(files: Files, uuid: str) -> None:
    """Nothing in a shard of format 1 ties it to its manifest, so the folder must at least be the same store's."""
    for name in (MANIFEST, MANIFEST_COPY):
        try:
            data = files.read(name, _UUID_WITHIN_BYTES)
        except BadFileError:
            continue
        found = data.partition(b'"uuid":"')[2][: len(uuid)]
        # Two ids differ in most of their digits, and a damaged one in few.
        if sum(a != b for a, b in zip(found, uuid.encode(), strict=False)) > len(uuid) // 2:
            raise BadFileError(f"{name} is now another store's, so this file may be too")


def _close(segment: "weakref.ref[OpenSegment]") -> None:
    if (opened := segment()) is not None:
        opened.close()


def _make_room() -> None:
    # No lock: each step is atomic, and a lock could be held at a fork.
    while len(_mapped) >= MAX_MAPS:
        with suppress(KeyError):
            _close(_mapped.popitem(last=False)[1])
