"""Some episodes of a store, as it was at one moment. Everything that reads rows or values starts here."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import (
    CorruptStoreError,
    RolloutStoreError,
    StaleStoreError,
    UnknownColumnError,
    unknown_column,
)
from rolloutstore.format import arrow
from rolloutstore.format.files import BadFileError, Files, files_at
from rolloutstore.format.manifest import Manifest, check_same_store, read_manifest
from rolloutstore.format.schema import DTYPES, Column, extra_rows
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.indices import Flags, IdRuns, Indices, find_ids
from rolloutstore.store import episode_table
from rolloutstore.store.column_reader import ColumnReader
from rolloutstore.store.column_view import ColumnView
from rolloutstore.store.frame_cache import hold_cache_folder
from rolloutstore.store.lazy_reader import LazyReader
from rolloutstore.store.open_segment import OpenSegment


class Snapshot:
    """At first it has all of a manifest's episodes, and `take` picks some. It pickles small.

    What it knows of each episode is in arrays, since Python objects would be copied into every forked worker:

    - `ids` and `lengths`
    - `slots`: the episode's segment, as a position in `entries` and `segments`
    - `ranks` and `steps_before`: the episodes, and their steps, that come before it in that segment's files
    - `table_rows`: its row in all the segments' episode tables, joined
    """

    def __init__(
        self, files: Files, manifest: Manifest, opened: dict[str, OpenSegment] | None = None, *, evicted: bool = False
    ) -> None:
        """Segments that are `opened` already are not read again, and new ones are added to it.

        With `evicted`, it also has the episodes that have left the store while their files remain.
        """
        self.files, self.manifest, self.uuid, self.schema = files, manifest, manifest.uuid, manifest.schema
        opened = {} if opened is None else opened
        listed = (manifest.evicted if evicted else ()) + manifest.segments
        _open_segments(files, manifest, listed, opened)
        self.entries = [entry for entry in listed if entry.name in opened]
        self.segments = [opened[entry.name] for entry in self.entries]
        self._every_episode = _episode_arrays(self.entries, self.segments, evicted)
        self.cache_folder = hold_cache_folder(self)
        self._shared: dict[object, Any] = {}  # readers and tables, which every `take` of this snapshot can use
        self._choose(self._every_episode)

    def _choose(self, arrays: Indices) -> None:
        self._arrays = arrays
        self.ids, self.lengths, self.slots, self.ranks, self.steps_before, self.table_rows = arrays
        self._views: dict[str, ColumnView] = {}

    def take(self, positions: Indices) -> "Snapshot":
        """These episodes, in this order."""
        return self._with(self._arrays.take(positions, axis=1), self._shared)

    def _with(self, arrays: Indices, shared: dict[object, Any]) -> "Snapshot":
        """What a snapshot caches gets no `shared`: a reference back would keep files mapped until cycles are freed."""
        twin = object.__new__(Snapshot)
        vars(twin).update(vars(self), _shared=shared)
        twin._choose(arrays)
        return twin

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_whole(self) -> bool:
        """Whether it has every episode of its store."""
        return len(np.unique(self.ids)) >= self.manifest.episodes

    def entry(self, position: int) -> SegmentEntry:
        """The segment that holds an episode."""
        return self.entries[int(self.slots[position])]

    def by_segment(self) -> list[tuple[SegmentEntry, Indices]]:
        """The positions, cut wherever the segment changes."""
        starts = np.flatnonzero(np.diff(self.slots, prepend=-1))
        parts = np.split(np.arange(len(self)), starts[1:])
        return [(self.entry(start), part) for start, part in zip(starts.tolist(), parts, strict=False)]

    def column(self, name: str) -> ColumnView:
        if name not in self._views:
            if name not in self.schema.columns:
                raise self.unknown(name, self.schema.visible)
            self._views[name] = ColumnView(self._with(self._arrays, {}), self.reader(name), self.marked_missing(name))
        return self._views[name]

    def unknown(self, name: str, known: Iterable[str]) -> UnknownColumnError:
        """The error for a name that is no step column of this snapshot."""
        if name in self.schema.values:
            return UnknownColumnError(
                f"{name!r} is a per-episode value, and this needs a row for each step. Read it from episode.meta or "
                "store.episodes, or with a plain Field."
            )
        with suppress(RolloutStoreError):
            latest = read_manifest(self.files).schema
            if name in {*latest.visible, *latest.values}:
                return UnknownColumnError(f"{name!r} was added after this store or view was opened. Use its refresh().")
        return unknown_column(name, known)

    def reader(self, name: str) -> ColumnReader:
        """Of the column in all segments, whichever episodes were taken."""
        if (key := ("reader", name)) not in self._shared:
            kind = LazyReader if self.files.is_lazy else ColumnReader
            self._shared[key] = kind(self._with(self._every_episode, {}), name)
        reader: ColumnReader = self._shared[key]
        return reader

    def first_rows(self, column: Column) -> Indices:
        """The row of each episode's step 0 in its segment's file."""
        extra = extra_rows(column)
        rows: Indices = self.steps_before + self.ranks * extra + column.history if extra else self.steps_before
        return rows

    def has(self, name: str) -> Flags:
        """Which episodes have this column or per-episode value."""
        if name in self.schema.values:
            return arrow.to_numpy(self.table()[name].combine_chunks().is_valid(), Column(DTYPES["bool"], ()))
        return self.column(name).present if name in self.schema.columns else np.zeros(len(self), bool)

    def marked_missing(self, name: str) -> Flags | None:
        """Which episodes have stored rows, or a value, that do not count until add_columns runs. None if none does."""
        if (key := ("marks", name)) not in self._shared:
            is_marked = self.schema.is_computed(name) and any(name in entry.missing for entry in self.entries)
            marks = (entry.is_marked_missing(name) for entry in self.entries)
            self._shared[key] = np.concatenate(list(marks)) if is_marked else None
        every: Flags | None = self._shared[key]
        return own if every is not None and (own := every[self.table_rows]).any() else None

    def table(self) -> pa.Table:
        """A row for each episode: id, length, source and the per-episode values."""
        table = self.stored_table()
        for name in self.schema.values:
            if (marked := self.marked_missing(name)) is not None:
                counting = table[name].take(arrow.to_arrow(np.flatnonzero(~marked)))
                table = table.set_column(table.schema.get_field_index(name), name, arrow.with_nulls(counting, ~marked))
        return table

    def stored_table(self) -> pa.Table:
        """The same, with the values that are marked as missing."""
        if "table" not in self._shared:
            self._shared["table"] = _joined_tables(self.entries, self.segments, self.schema.values)
        table, rows = self._shared["table"], self.table_rows
        if len(rows) and (np.diff(rows) == 1).all():
            return table.slice(int(rows[0]), len(rows))
        return table.take(rows)

    def values(self, position: int) -> dict[str, NDArray[Any]]:
        """The per-episode values that one episode has, each in its stored dtype."""
        table, values = self.take(np.array([position])).table(), self.schema.values
        given = [name for name in values if not table[name].null_count]
        return {name: arrow.to_numpy(table[name].combine_chunks(), values[name])[0, ...].copy() for name in given}

    def latest(self) -> "Snapshot | None":
        """The whole store as it is now, or None if it has not changed."""
        manifest = read_manifest(self.files)
        check_same_store(manifest, self.uuid, self.files.describe())
        return None if manifest == self.manifest else self.later(manifest)

    def later(self, manifest: Manifest, *, evicted: bool = False) -> "Snapshot":
        """Of this manifest, or of a newer one if its files have gone already. Unchanged segments stay open."""
        opened = {entry.name: segment for entry, segment in zip(self.entries, self.segments, strict=True)}
        return _snapshot_from(self.files, manifest, opened, evicted)

    def __reduce__(self) -> tuple[Any, ...]:
        revisions = {name: self.schema.revision(name) for name in (*self.schema.visible, *self.schema.values)}
        return _unpickled, (self.files, self.uuid, revisions, IdRuns.of(self.ids))


def latest_snapshot(store: Path | Files, *, evicted: bool = False) -> Snapshot:
    files = files_at(store)
    return _snapshot_from(files, read_manifest(files), {}, evicted)


def snapshot_of_segments(root: Path, manifest: Manifest, *entries: SegmentEntry) -> Snapshot:
    """Of some segments alone, so that the cost does not grow with the store."""
    return Snapshot(files_at(root), replace(manifest, segments=entries, evicted=(), pages=()))


def _snapshot_from(files: Files, manifest: Manifest, opened: dict[str, OpenSegment], evicted: bool) -> Snapshot:
    while True:
        try:
            return Snapshot(files, manifest, opened, evicted=evicted)
        except CorruptStoreError:
            # A file may have been retired and collected since the manifest was read.
            tried, manifest = manifest, read_manifest(files)
            if manifest.generation == tried.generation or manifest.uuid != tried.uuid:
                raise


def _unpickled(files: Files, uuid: str, revisions: Mapping[str, str | None], ids: IdRuns) -> Snapshot:
    """The same episodes in the same order, wherever they now lie."""
    snapshot = latest_snapshot(files, evicted=True)
    check_same_store(snapshot.manifest, uuid, files.describe())
    schema = snapshot.schema
    for name, revision in revisions.items():
        if not schema.has(name) or schema.revision(name) != revision:
            raise StaleStoreError(f"{name!r} was edited, replaced or dropped after this snapshot. Call refresh().")
    positions = find_ids(snapshot.ids, ids.expand())
    if (positions < 0).any():
        raise StaleStoreError(
            f"{(positions < 0).sum()} episodes of this snapshot of {files.describe()!r} have since been deleted, or "
            "evicted and collected. Call refresh() before pickling it or starting workers."
        )
    return snapshot.take(positions)


def _open_segments(
    files: Files, manifest: Manifest, entries: Sequence[SegmentEntry], opened: dict[str, OpenSegment]
) -> None:
    def open_segment(entry: SegmentEntry) -> None:
        segment = OpenSegment(files, entry, manifest.uuid)
        opened.pop(entry.name, None)
        try:
            segment.lengths()  # reads the episode table now, while its file is sure to be there
            opened[entry.name] = segment
        except CorruptStoreError:
            if entry not in manifest.evicted:
                raise

    list(files.each(open_segment, [e for e in entries if e.name not in opened or not opened[e.name].serves(e)]))


def _episode_arrays(entries: Sequence[SegmentEntry], segments: Sequence[OpenSegment], evicted: bool) -> Indices:
    counts = np.array([entry.episodes for entry in entries], np.int64)
    slots, firsts = np.repeat(np.arange(len(counts)), counts), np.cumsum(counts) - counts
    rows = np.arange(len(slots))
    ranks = rows - firsts[slots]
    ids = ranks + np.array([entry.first_id for entry in entries], np.int64)[slots]
    is_live = np.ones(len(rows), bool)
    for slot, entry in enumerate(entries):
        if entry.gaps or entry.deleted or entry.evicted_episodes:
            own = slice(firsts[slot], firsts[slot] + entry.episodes)
            ids[own], is_live[own] = entry.ids(), entry.is_live(evicted=evicted)
    lengths = np.concatenate([ids[:0], *(segment.lengths() for segment in segments)])
    before = np.cumsum(lengths) - lengths
    arrays = np.stack([ids, lengths, slots, ranks, before - before[firsts[slots]], rows])
    return arrays if is_live.all() else arrays.compress(is_live, axis=1)


def _joined_tables(
    entries: Sequence[SegmentEntry], segments: Sequence[OpenSegment], values: Mapping[str, Column]
) -> pa.Table:
    """A row for every episode in the files, also for those that have left the store."""
    tables = [episode_table.conform(pa.table(episode_table.to_arrays([], {})), np.zeros(0, np.int64), values)]
    # Neighbours mostly have the same values, and conforming them one by one would take most of the time.
    for _, group in groupby(zip(entries, segments, strict=True), lambda pair: pair[1].stored_table().schema):
        own_entries, own_segments = zip(*group, strict=True)
        joined = pa.concat_tables(segment.stored_table() for segment in own_segments)
        try:
            tables.append(episode_table.conform(joined, np.concatenate([e.ids() for e in own_entries]), values))
        except BadFileError as error:
            raise own_segments[0].damaged(own_entries[0].table, error) from None
    return pa.concat_tables(tables).combine_chunks()
