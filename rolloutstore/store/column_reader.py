"""Reads one column across the segments of a snapshot, and follows rows that compaction has moved."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import CorruptStoreError, StaleStoreError, UnknownColumnError
from rolloutstore.format.files import BadFileError, DamageError
from rolloutstore.format.manifest import Manifest, check_same_store, position_of, read_manifest
from rolloutstore.format.segment import describe_ids
from rolloutstore.format.storage import Storage, bad_file, empty_rows
from rolloutstore.indices import Indices
from rolloutstore.kernel.gather import SourceTable
from rolloutstore.kernel.source import COPY, SKIP, Conversion, GatherError, MappedColumn
from rolloutstore.store.frame_cache import frame_cache_of

if TYPE_CHECKING:
    from rolloutstore.store.snapshot import Snapshot

_T = TypeVar("_T")
# Above this, a read first checks that the files are as large as the manifest says, and then asks for memory.
_TRUSTED_BYTES = 1 << 26


class SlotStorage(NamedTuple):
    """A Storage, with what its failures and its cached frames are named after."""

    storage: Storage
    slot: int
    damaged: Callable[[BadFileError], DamageError]

    @property
    def source(self) -> "MappedColumn | SlotStorage":
        """Itself, unless the kernel reads the column."""
        return self.storage.source or self

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        if conversion.keep:
            conversion = conversion._replace(keep=partial(conversion.keep, slot=self.slot))
        try:
            return self.storage.gather(rows, count, out, runs, conversion)
        except BadFileError as error:
            raise self.damaged(error) from None


class ColumnReader:
    """A slot is a segment's position in the snapshot, which has all the episodes of its store."""

    def __init__(self, snapshot: "Snapshot", name: str) -> None:
        self.name, self.column, self.snapshot = name, snapshot.schema.column(name), snapshot
        self._cache = frame_cache_of(snapshot, name)
        # Once files have gone: which slots' files, and a reader of a later snapshot that has their episodes.
        self._moved = np.zeros(len(snapshot.entries), bool)
        self._successor: ColumnReader | None = None
        # Weak, so that dropping a snapshot unmaps its files at once and frees those that were deleted.
        reader = weakref.proxy(self)
        self._table = SourceTable(len(snapshot.entries), self.column.row_bytes, lambda slot: reader.load(slot))

    def read(self, slots: Indices, rows: Indices, count: int = 1, *, cached: bool = False) -> NDArray[Any]:
        """A run of `count` rows from each of `rows`, as [*rows.shape, count, *row]. Negative rows give zeros."""
        if rows.size * count * self.column.row_bytes > _TRUSTED_BYTES:
            used = np.unique(np.broadcast_to(slots, rows.shape)[rows >= 0]).tolist()
            open_only = partial(self.visit, bounds=np.array([0]), action=lambda *_: None)
            list(self.snapshot.files.each(open_only, used))
        out = empty_rows(self.column, *rows.shape, count)
        self.gather(slots, rows, count, out, cached=cached)
        return out

    def gather(
        self,
        slots: Indices,
        rows: Indices,
        count: int,
        out: NDArray[Any],
        conversion: Conversion = COPY,
        revisit: int = 0,
        *,
        cached: bool = False,
    ) -> int:
        """As SourceTable.gather. `slots` is broadcast against `rows`, and no run leaves its episode.

        If `cached`, JPEG and video frames come from the frame cache, or go into it.
        """
        if slots.shape != rows.shape:
            slots = np.broadcast_to(slots, rows.shape)
        slots, rows = np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(rows, np.int64)
        keeping = conversion
        if cached and self._cache and out.size:
            firsts = rows.reshape(-1, 1)
            slots, rows, count = slots.repeat(count), (firsts + np.arange(count) * (firsts >= 0)).reshape(-1), 1
            rows = self._cache.serve(slots, rows, out.reshape(len(rows), -1), conversion)
            if (rows == SKIP).all():
                return 0
            keeping = conversion._replace(keep=self._cache.keep if self._cache.takes_frames else None)
        while True:
            successor = self._successor
            moved = None if successor is None else self._moved[slots] & (rows >= 0)
            own = rows if moved is None else np.where(moved, SKIP, rows)
            try:
                decoded = self._gather_own(slots, own, count, out, keeping, revisit)
                break
            except DamageError as damage:
                self._follow(damage)
        if moved is not None and moved.any():
            successor, new_slots, new_rows = self._successor, np.zeros_like(slots), np.full_like(rows, SKIP)
            assert successor is not None
            new_slots[moved], new_rows[moved] = self._relocate(successor, slots[moved], rows[moved])
            decoded += successor.gather(new_slots, new_rows, count, out, conversion, revisit, cached=cached)
        return decoded

    def visit(self, slot: int, bounds: Indices, action: Callable[[Storage, Indices], _T]) -> list[_T]:
        """Calls `action` with the storage and the bounds of consecutive episodes' rows, wherever those now lie.

        It may be called again after a BadFileError, which must therefore leave nothing half done.
        """
        if not self._moved[slot]:
            try:
                return [self._refetching(slot, lambda: action(self._open(slot).storage, bounds))]
            except DamageError as damage:
                self._follow(damage)
        successor, results = self._successor, []
        assert successor is not None
        slots, rows = self._relocate(successor, np.full(len(bounds) - 1, slot), bounds[:-1])
        for new_slot, row, count in zip(slots.tolist(), rows, np.diff(bounds), strict=True):
            results += successor.visit(new_slot, np.array([row, row + count]), action)
        return results

    def _gather_own(
        self, slots: Indices, rows: Indices, count: int, out: NDArray[Any], conversion: Conversion, revisit: int
    ) -> int:
        try:
            return self._table.gather(slots, rows, count, out, conversion, revisit)
        except GatherError as error:
            raise self._damaged(error) from None

    def _damaged(self, error: GatherError) -> DamageError:
        return self.snapshot.segments[error.slot].damaged(self._file(error.slot), bad_file(error))

    def _refetching(self, slot: int, action: Callable[[], _T]) -> _T:
        return self.snapshot.segments[slot].refetching(self.snapshot.entries[slot], self._file(slot), action)

    def _file(self, slot: int) -> str:
        entry = self.snapshot.entries[slot]
        if self.name not in entry.columns:
            raise UnknownColumnError(
                f"The added column {self.name!r} is missing from {describe_ids(entry.id_span)}. "
                "Run add_columns again to fill it in, then refresh()."
            )
        return entry.columns[self.name].file

    def _open(self, slot: int) -> SlotStorage:
        segment, file = self.snapshot.segments[slot], self._file(slot)
        storage = segment.storage(self.snapshot.entries[slot], self.name, self.column)
        return SlotStorage(storage, slot, partial(segment.damaged, file))

    def load(self, slot: int) -> MappedColumn | SlotStorage:
        opened = self._open(slot)
        self.snapshot.segments[slot].drop_when_closed(self._table, slot)
        return opened.source

    def _slot_of(self, damage: DamageError) -> int:
        assert damage.segment is not None
        return position_of(self.snapshot.entries, damage.segment.first_id)

    def _follow(self, damage: DamageError) -> None:
        """Has a segment's rows read from the latest snapshot from now on, or raises why they cannot be."""
        slot = self._slot_of(damage)
        entry = self.snapshot.entries[slot]
        try:
            latest = read_manifest(self.snapshot.files)
        except CorruptStoreError:
            raise damage from None
        file, now = self._file(slot), latest.segment_like(entry)
        if latest.uuid == self.snapshot.manifest.uuid and now and now.files.get(file) == entry.files[file]:
            raise damage from None
        self._check_unchanged(latest)
        if now or latest.generation <= self.snapshot.manifest.generation:
            raise StaleStoreError(
                f"{self.snapshot.files.describe()!r} was put back to an earlier state after this snapshot was taken. "
                "Open it again."
            ) from None
        if any(evicted.name == entry.name for evicted in latest.evicted):
            raise self._gone(slot)
        if self._successor is None or self._successor.snapshot.manifest.generation < latest.generation:
            later = self.snapshot.later(latest, evicted=True)
            self._check_unchanged(later.manifest)
            self._successor = later.reader(self.name)
        self._moved[slot] = True

    def _check_unchanged(self, latest: Manifest) -> None:
        snapshot, name = self.snapshot, self.name
        check_same_store(latest, snapshot.uuid, snapshot.files.describe())
        if name not in latest.schema.columns or latest.schema.revision(name) != snapshot.schema.revision(name):
            raise StaleStoreError(
                f"The column {name!r} was edited, replaced or dropped after this snapshot was taken. Call refresh()."
            ) from None

    def _relocate(self, successor: "ColumnReader", slots: Indices, rows: Indices) -> tuple[Indices, Indices]:
        """The same rows of the same episodes in a later snapshot."""
        old, new, history = self.snapshot, successor.snapshot, self.column.history
        starts = old.first_rows(self.column)
        stride = int(rows.max(initial=0)) + int(starts.max()) + 1
        here = np.searchsorted(old.slots * stride + starts - history, slots * stride + rows, "right") - 1
        there = np.searchsorted(new.ids, old.ids[here])
        is_gone = np.append(new.ids, -1)[there] != old.ids[here]
        is_gone |= np.append(new.lengths, -1)[there] != old.lengths[here]
        if is_gone.any():
            raise self._gone(int(slots[is_gone][0]))
        return new.slots[there], rows - starts[here] + new.first_rows(self.column)[there]

    def _gone(self, slot: int) -> StaleStoreError:
        ids = describe_ids(self.snapshot.entries[slot].id_span)
        return StaleStoreError(
            f"The rows asked for, among {ids}, were evicted, deleted or set "
            "aside after this snapshot was taken, and their files are gone. Call refresh() more often."
        )
