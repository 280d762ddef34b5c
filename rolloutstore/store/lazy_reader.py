"""Reads a column whose bytes have to be fetched first.

Rows are fetched in groups of some tens of stored kilobytes. A flag for each group then tells, whatever the
codec, that a gather may go straight to the kernel.
"""

import weakref
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.files import MISSING, BadFileError, DamageError
from rolloutstore.indices import Indices, expand_runs
from rolloutstore.kernel.gather import SourceTable, runs_by_slot
from rolloutstore.kernel.source import SKIP, Conversion, GatherError
from rolloutstore.store.column_reader import ColumnReader, SlotStorage

if TYPE_CHECKING:
    from rolloutstore.store.snapshot import Snapshot

_GROUP_BYTES = 1 << 15


class Fetch(NamedTuple):
    """Of rows that will be read later. Nobody need look at its error: that read will meet it too."""

    future: Future[None]
    bytes: float


class _Fetched:
    """What has been fetched in one period, into which Storages. A gather keeps to one of these, so that it never reads
    a file that was opened anew, and is empty, after the flags were set."""

    def __init__(self, reader: "LazyReader", period: int) -> None:
        self.period, self._reader = period, weakref.ref(reader)
        self.is_ready, self.is_asked = np.zeros((2, reader.groups), bool)
        self.is_complete = False
        opened = self.opened = dict[int, SlotStorage]()
        self.table = SourceTable(
            len(reader.snapshot.entries), reader.column.row_bytes, lambda slot: opened[slot].source
        )

    def drop(self, slot: int) -> None:
        if (reader := self._reader()) is not None:
            reader.forget(self)


class LazyReader(ColumnReader):
    def __init__(self, snapshot: "Snapshot", name: str) -> None:
        super().__init__(snapshot, name)
        self._rows = np.array([entry.rows(self.column) for entry in snapshot.entries], np.int64)
        sizes = [sum(e.files[f].size for f in e.files_of(name)) if name in e.columns else 1 for e in snapshot.entries]
        most = np.inf if self.column.is_ragged else self.column.row_bytes
        stored = np.minimum(sizes, self._rows * most)  # narrow columns share a file
        self.stored_bytes, self.row_cost = int(stored.sum()), float(stored.sum() / max(1, self._rows.sum()))
        self._shifts = np.log2(np.maximum(_GROUP_BYTES * self._rows / stored, 1)).astype(np.int64)
        self._costs = stored / self._rows * 2.0**self._shifts
        self._firsts = np.cumsum([0, *((self._rows - 1 >> self._shifts) + 1)])
        self.groups = int(self._firsts[-1])
        self._fetched: _Fetched | None = None

    @property
    def is_fetched(self) -> bool:
        return self._current().is_complete

    def start_fetching(self, slots: Indices, firsts: Indices, lasts: Indices) -> list[Fetch]:
        """The rows from each first to each last, except those that were asked for before."""
        fetched = self._current()
        groups = self._unready(fetched, slots, firsts, lasts)
        groups = groups[~fetched.is_asked[groups]]
        fetched.is_asked[groups] = True
        return [
            Fetch(
                self.snapshot.files.in_background(partial(self._fetch_now, request)),
                len(request[1]) * self._costs[request[0]],
            )
            for request in self._by_slot(groups)
            if not self._moved[request[0]]
        ]

    def forget(self, fetched: _Fetched) -> None:
        if self._fetched is fetched:
            self._fetched = None

    def _current(self) -> _Fetched:
        period, fetched = self.snapshot.files.period(), self._fetched
        if fetched is None or fetched.period != period:
            fetched = self._fetched = _Fetched(self, period)
        return fetched

    def _unready(self, fetched: _Fetched, slots: Indices, firsts: Indices, lasts: Indices) -> Indices:
        shifts, origins = self._shifts.take(slots), self._firsts.take(slots)
        groups, more = origins + (firsts >> shifts), (lasts >> shifts) - (firsts >> shifts)
        if more.any():
            groups = expand_runs(groups, more + 1)
        return np.unique(groups[~fetched.is_ready.take(groups)])

    def _by_slot(self, groups: Indices) -> list[tuple[int, Indices]]:
        slots = np.searchsorted(self._firsts, groups, "right") - 1
        return [(slot, groups[runs]) for slot, runs in runs_by_slot(slots, groups)] if len(groups) else []

    def _fetch_now(self, request: tuple[int, Indices]) -> None:
        self._fetch(self._current(), request)

    def _fetch(self, fetched: _Fetched, request: tuple[int, Indices]) -> None:
        slot, groups = request
        if slot not in fetched.opened:
            self.snapshot.segments[slot].drop_when_closed(fetched, slot)
            fetched.opened.setdefault(slot, self._open(slot))
        opened, shift, rows = fetched.opened[slot], self._shifts[slot], int(self._rows[slot])
        count = min(1 << int(shift), rows)
        try:
            opened.storage.fetch(np.minimum((groups - self._firsts[slot]) << shift, rows - count), count)
        except BadFileError as error:
            raise opened.damaged(error) from None
        fetched.is_ready[groups] = True
        fetched.is_complete = bool(fetched.is_ready.all())

    def _gather_own(
        self, slots: Indices, rows: Indices, count: int, out: NDArray[Any], conversion: Conversion, revisit: int
    ) -> int:
        """Bytes that fail their checksum are fetched anew, for half of the runs at a time: all of a large batch
        might never come through a poor connection at once."""
        runs = np.flatnonzero(rows >= 0)
        gather = partial(self._gather_once, slots, rows, count, out, conversion, revisit)
        if len(runs) == 1:
            return self._refetching(slots.item(runs[0]), gather)
        try:
            return gather()
        except DamageError as damage:
            if damage.cause == MISSING:
                raise
            slot = self._slot_of(damage)
            self.snapshot.segments[slot].discard(self.snapshot.entries[slot], self._file(slot))
        is_early = (np.arange(rows.size) < runs[len(runs) // 2]).reshape(rows.shape)
        halves = np.where(is_early, rows, SKIP), np.where(is_early, SKIP, rows)
        return sum(self._gather_own(slots, half, count, out, conversion, revisit) for half in halves)

    def _gather_once(
        self, slots: Indices, rows: Indices, count: int, out: NDArray[Any], conversion: Conversion, revisit: int
    ) -> int:
        fetched = self._current()
        if not fetched.is_complete and count:
            firsts = rows[wanted := rows >= 0]
            groups = self._unready(fetched, slots[wanted], firsts, firsts + (count - 1))
            list(self.snapshot.files.each(partial(self._fetch, fetched), self._by_slot(groups)))
        try:
            return fetched.table.gather(slots, rows, count, out, conversion, revisit)
        except GatherError as error:
            raise self._damaged(error) from None
