"""One generation of a store: its manifest, its segments and the index of its episodes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import CorruptStoreError
from rolloutstore.format.files import Files, files_at
from rolloutstore.format.manifest import Manifest, check_same_store, read_manifest
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.store.read import episode_table
from rolloutstore.store.read.column_reader import ColumnReader, Segments
from rolloutstore.store.read.episode_index import EpisodeIndex
from rolloutstore.store.read.lazy_reader import LazyReader
from rolloutstore.store.read.open_segment import OpenSegment


class Snapshot:
    """With `evicted`, also indexes episodes that have left the store while their files remain."""

    def __init__(
        self, files: Files, manifest: Manifest, opened: dict[str, OpenSegment] | None = None, *, evicted: bool = False
    ) -> None:
        """Segments that are `opened` already are not read again. New ones are added to it."""
        self.files, self.manifest, self.has_evicted = files, manifest, evicted
        self._readers: dict[str, ColumnReader] = {}
        self._table: pa.Table | None = None
        self._marks: dict[str, NDArray[np.bool_] | None] = {}
        known = {} if opened is None else opened

        def open_segment(entry: SegmentEntry) -> None:
            segment = OpenSegment(files, entry, manifest.uuid)
            known.pop(entry.name, None)
            try:
                segment.stored_table()  # now, while the file is sure to be there
                known[entry.name] = segment
            except CorruptStoreError:
                if entry not in manifest.evicted:
                    raise

        listed = (manifest.evicted if evicted else ()) + manifest.segments
        list(files.each(open_segment, [e for e in listed if e.name not in known or not known[e.name].serves(e)]))
        self.entries = [entry for entry in listed if entry.name in known]
        self.segments = [known[entry.name] for entry in self.entries]
        self.index = EpisodeIndex.of(self.entries, [segment.bounds for segment in self.segments], evicted=evicted)

    @property
    def table(self) -> pa.Table:
        """A row for every episode in the files, also for those that the index leaves out, with values as stored."""
        if self._table is None:
            values = self.manifest.schema.values
            empty = episode_table.conform(pa.table(episode_table.to_arrays([], {})), self.index.ids[:0], values)
            self._table = pa.concat_tables([empty, *(s.table(values) for s in self.segments)]).combine_chunks()
        return self._table

    def marked_missing(self, name: str, episodes: EpisodeIndex) -> NDArray[np.bool_] | None:
        """Which episodes have stored rows, or a value, that do not count until add_columns runs. None if none does."""
        if name not in self._marks:
            is_marked = self.manifest.schema.is_computed(name) and any(name in e.missing for e in self.entries)
            self._marks[name] = np.concatenate([e.is_marked_missing(name) for e in self.entries]) if is_marked else None
        marks = self._marks[name]
        return own if marks is not None and (own := marks[episodes.table_rows]).any() else None

    def reader(self, name: str) -> ColumnReader:
        if name not in self._readers:
            segments = Segments(self.files, self.manifest, self.entries, self.segments, self.index)
            self._readers[name] = (LazyReader if self.files.is_lazy else ColumnReader)(segments, name, _latest_reader)
        return self._readers[name]

    def has_column(self, name: str, episodes: EpisodeIndex) -> NDArray[np.bool_]:
        if len(episodes) < len(self.entries):
            return np.array([name in self.entries[slot].columns for slot in episodes.slots.tolist()], bool)
        return np.array([name in entry.columns for entry in self.entries], bool)[episodes.slots]


def snapshot_of(root: Path, manifest: Manifest, *entries: SegmentEntry, evicted: bool = False) -> Snapshot:
    """Of some segments alone, so that the cost does not grow with the store."""
    return Snapshot(files_at(root), replace(manifest, segments=entries, evicted=(), pages=()), evicted=evicted)


def latest_snapshot(store: Path | Files, previous: Snapshot | None = None, *, evicted: bool = False) -> Snapshot:
    files = files_at(store)
    manifest = read_manifest(files)
    if previous:
        check_same_store(manifest, previous.manifest.uuid, files.describe())
    if previous and previous.manifest == manifest and previous.has_evicted == evicted:
        return previous
    opened = {e.name: s for e, s in zip(previous.entries, previous.segments, strict=True)} if previous else {}
    return _snapshot_from(files, manifest, opened, evicted)


def _snapshot_from(files: Files, manifest: Manifest, opened: dict[str, OpenSegment], evicted: bool) -> Snapshot:
    while True:
        try:
            return Snapshot(files, manifest, opened, evicted=evicted)
        except CorruptStoreError:
            # A file may have been retired and collected since the manifest was read.
            tried, manifest = manifest, read_manifest(files)
            if manifest.generation == tried.generation or manifest.uuid != tried.uuid:
                raise


def _latest_reader(old: Segments, manifest: Manifest, name: str) -> ColumnReader:
    """A reader of what now holds the old snapshot's episodes."""
    opened = {entry.name: segment for entry, segment in zip(old.entries, old.segments, strict=True)}
    snapshot = _snapshot_from(old.files, manifest, opened, evicted=True)
    old.check_unchanged(snapshot.manifest, name)
    return snapshot.reader(name)
