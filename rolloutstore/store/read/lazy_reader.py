"""Reads a column whose bytes have to be fetched first.

Rows are fetched in stretches of some tens of stored kilobytes. A flag for each stretch then tells, whatever the
codec, that a gather may go straight to the kernel.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.damage import BadFileError, DamageError
from rolloutstore.format.files import MISSING
from rolloutstore.format.storage import ColumnWriter, Storage, bad_file
from rolloutstore.kernel.gather import SourceTable, runs_by_slot
from rolloutstore.kernel.source import SKIP, Conversion, GatherError, Indices, Source
from rolloutstore.remote.threads import threads
from rolloutstore.store.read.column_reader import ColumnReader, Decoder, Segments, SlotError
from rolloutstore.store.read.ids import expand_runs

_T = TypeVar("_T")
_STRETCH_BYTES = 1 << 15


class Fetch(NamedTuple):
    """Of rows that will be read later. Nobody need look at its error: that read will meet it too."""

    future: Future[None]
    bytes: float


class _Fetched:
    """What has been fetched in one era, into which Storages. A gather keeps to one of these, so that it never reads
    a file that was opened anew, and is empty, after the flags were set."""

    def __init__(self, reader: "LazyReader", era: int) -> None:
        self.era, self._reader = era, weakref.ref(reader)
        self.is_ready, self.is_asked = np.zeros((2, reader.stretches), bool)
        self.is_complete = False
        storages = self.storages = dict[int, Storage]()
        proxy = weakref.proxy(reader)

        def load(slot: int) -> Source | Decoder:
            return storages[slot].source or Decoder(storages[slot], slot, lambda *failed: proxy._failure(*failed))

        self.table = SourceTable(len(reader._moved), reader.column.row_bytes, load)

    def drop(self, slot: int) -> None:
        if (reader := self._reader()) is not None and reader._fetched is self:
            reader._fetched = None


class LazyReader(ColumnReader):
    def __init__(self, segments: Segments, name: str, *others: Any) -> None:
        super().__init__(segments, name, *others)
        self._rows = np.array([entry.rows(self.column) for entry in segments.entries], np.int64)
        sizes = [sum(e.files[f].size for f in e.files_of(name)) if name in e.columns else 1 for e in segments.entries]
        stored = np.minimum(sizes, self._rows * self._stored.row_bytes)  # narrow columns share a file
        self.stored_bytes, self.row_cost = int(stored.sum()), float(stored.sum() / max(1, self._rows.sum()))
        self._shifts = np.log2(np.maximum(_STRETCH_BYTES * self._rows / stored, 1)).astype(np.int64)
        self._costs = stored / self._rows * 2.0**self._shifts
        self._firsts = np.cumsum([0, *((self._rows - 1 >> self._shifts) + 1)])
        self.stretches = int(self._firsts[-1])
        self._fetched: _Fetched | None = None

    @property
    def is_fetched(self) -> bool:
        return self._current().is_complete

    def start_fetching(self, slots: Indices, firsts: Indices, lasts: Indices) -> list[Fetch]:
        """The rows from each first to each last, except those that were asked for before."""
        fetched = self._current()
        stretches = self._unready(fetched, slots, firsts, lasts)
        stretches = stretches[~fetched.is_asked[stretches]]
        fetched.is_asked[stretches] = True
        return [
            Fetch(threads().ahead.submit(self._fetch_now, group), len(group[1]) * self._costs[group[0]])
            for group in self._by_slot(stretches)
            if not self._moved[group[0]]
        ]

    def _current(self) -> _Fetched:
        era, fetched = self._own.files.era(), self._fetched
        if fetched is None or fetched.era != era:
            fetched = self._fetched = _Fetched(self, era)
        return fetched

    def _unready(self, fetched: _Fetched, slots: Indices, firsts: Indices, lasts: Indices) -> Indices:
        shifts, origins = self._shifts.take(slots), self._firsts.take(slots)
        stretches, more = origins + (firsts >> shifts), (lasts >> shifts) - (firsts >> shifts)
        if more.any():
            stretches = expand_runs(stretches, more + 1)
        return np.unique(stretches[~fetched.is_ready.take(stretches)])

    def _by_slot(self, stretches: Indices) -> list[tuple[int, Indices]]:
        slots = np.searchsorted(self._firsts, stretches, "right") - 1
        return [(slot, stretches[runs]) for slot, runs in runs_by_slot(slots, stretches)] if len(stretches) else []

    def _fetch_now(self, group: tuple[int, Indices]) -> None:
        self._fetch(self._current(), group)

    def _fetch(self, fetched: _Fetched, group: tuple[int, Indices]) -> None:
        slot, stretches = group
        if slot not in fetched.storages:
            self._own.segments[slot].drop_when_closed(fetched, slot)
            fetched.storages.setdefault(slot, self._storage(slot))
        shift, rows = self._shifts[slot], int(self._rows[slot])
        count = min(1 << int(shift), rows)
        try:
            fetched.storages[slot].fetch(np.minimum((stretches - self._firsts[slot]) << shift, rows - count), count)
        except BadFileError as error:
            raise self._failure(slot, error) from None
        fetched.is_ready[stretches] = True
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
        except SlotError as error:
            if error.damage.cause == MISSING:
                raise
            self._own.segments[error.slot].discard(self._own.entries[error.slot], self._location(error.slot).file)
        is_early = (np.arange(rows.size) < runs[len(runs) // 2]).reshape(rows.shape)
        halves = np.where(is_early, rows, SKIP), np.where(is_early, SKIP, rows)
        return sum(self._gather_own(slots, half, count, out, conversion, revisit) for half in halves)

    def _gather_once(
        self, slots: Indices, rows: Indices, count: int, out: NDArray[Any], conversion: Conversion, revisit: int
    ) -> int:
        fetched = self._current()
        if not fetched.is_complete and count:
            firsts = rows[wanted := rows >= 0]
            stretches = self._unready(fetched, slots[wanted], firsts, firsts + (count - 1))
            list(self._own.files.each(partial(self._fetch, fetched), self._by_slot(stretches)))
        try:
            return fetched.table.gather(slots, rows, count, out, conversion, revisit)
        except GatherError as error:
            raise self._failure(error.slot, bad_file(error)) from None

    def _copy_own(self, writer: ColumnWriter, slot: int, bounds: Indices) -> None:
        mark = writer.mark()

        def copy(storage: Storage) -> None:
            try:
                storage.copy_to(writer, bounds)
            except BadFileError:
                writer.roll_back(mark)
                raise

        self._with_storage(slot, copy)

    def _with_storage(self, slot: int, action: Callable[[Storage], _T]) -> _T:
        return self._refetching(slot, lambda: action(self._storage(slot)))

    def _refetching(self, slot: int, action: Callable[[], _T]) -> _T:
        def read() -> _T:
            try:
                return action()
            except SlotError as error:
                raise error.damage from None

        try:
            return self._own.segments[slot].refetching(self._own.entries[slot], self._location(slot).file, read)
        except DamageError as damage:
            raise SlotError(slot, damage) from None
