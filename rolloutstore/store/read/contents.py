"""What a Store or an Episode holds, as the rest of the package sees it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import StaleStoreError
from rolloutstore.format import arrow
from rolloutstore.format.files import Files
from rolloutstore.format.manifest import check_same_store
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.kernel.source import Indices
from rolloutstore.store.read import episode_table
from rolloutstore.store.read.column_view import ColumnView
from rolloutstore.store.read.episode_index import EpisodeIndex
from rolloutstore.store.read.ids import IdRuns, find_ids
from rolloutstore.store.read.snapshot import Snapshot, latest_snapshot


class Contents:
    """Some episodes of one snapshot, in some order. It pickles small."""

    def __init__(self, snapshot: Snapshot, index: EpisodeIndex | None = None) -> None:
        self._snapshot, self._index = snapshot, snapshot.index if index is None else index
        self.ids, self.lengths = self._index.ids, self._index.lengths
        self.files, self.manifest = snapshot.files, snapshot.manifest
        self.uuid, self.schema = snapshot.manifest.uuid, snapshot.manifest.schema
        self._views: dict[str, ColumnView] = {}

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_whole(self) -> bool:
        """Whether it has every episode of its store."""
        return len(np.unique(self.ids)) >= self.manifest.episodes

    def column(self, name: str) -> ColumnView:
        if name not in self._views:
            self._views[name] = ColumnView(self._snapshot, self._index, name)
        return self._views[name]

    def take(self, positions: Indices) -> "Contents":
        return Contents(self._snapshot, self._index.take(positions))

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
        table, rows = self._snapshot.table, self._index.table_rows
        if len(rows) and (np.diff(rows) == 1).all():
            return table.slice(int(rows[0]), len(rows))
        return table.take(rows)

    def values(self, position: int) -> dict[str, NDArray[Any]]:
        """The per-episode values that one episode has, each in its stored dtype."""
        return episode_table.values_of(self.take(np.array([position])).table(), 0, self.schema.values)

    def marked_missing(self, name: str) -> NDArray[np.bool_] | None:
        return self._snapshot.marked_missing(name, self._index)

    def has(self, name: str) -> NDArray[np.bool_]:
        """Which episodes have this column or per-episode value."""
        if name in self.schema.values:
            return arrow.to_numpy(self.table()[name].combine_chunks().is_valid(), Column(DTYPES["bool"], ()))
        return self.column(name).present if name in self.schema.columns else np.zeros(len(self), bool)

    def entry(self, position: int) -> SegmentEntry:
        """The segment that holds an episode."""
        return self._snapshot.entries[int(self._index.slots[position])]

    def by_segment(self) -> list[tuple[SegmentEntry, Indices]]:
        """The positions, cut wherever the segment changes."""
        starts = np.flatnonzero(np.diff(self._index.slots, prepend=-1))
        parts = np.split(np.arange(len(self)), starts[1:])
        return [(self.entry(start), part) for start, part in zip(starts.tolist(), parts, strict=False)]

    def latest(self) -> "Contents | None":
        """The whole store as it is now, or None if it has not changed."""
        snapshot = latest_snapshot(self.files, self._snapshot)
        return None if snapshot is self._snapshot else Contents(snapshot)

    def __reduce__(self) -> tuple[Any, ...]:
        revisions = {name: self.schema.revision(name) for name in (*self.schema.visible, *self.schema.values)}
        return restore, (self.files, self.uuid, revisions, IdRuns.of(self.ids))


def restore(files: Files, uuid: str, revisions: Mapping[str, str | None], ids: IdRuns) -> Contents:
    """The same episodes in the same order, wherever they now lie."""
    snapshot = latest_snapshot(files, evicted=True)
    check_same_store(snapshot.manifest, uuid, files.describe())
    schema = snapshot.manifest.schema
    for name, revision in revisions.items():
        if (name not in schema.columns and name not in schema.values) or schema.revision(name) != revision:
            raise StaleStoreError(f"{name!r} was edited, replaced or dropped after this snapshot. Call refresh().")
    positions = find_ids(snapshot.index.ids, ids.expand())
    if (positions < 0).any():
        raise StaleStoreError(
            f"{(positions < 0).sum()} episodes of this snapshot of {files.describe()!r} have since been deleted, or "
            "evicted and collected. Call refresh() before pickling it or starting workers."
        )
    return Contents(snapshot).take(positions)
