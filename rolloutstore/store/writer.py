"""Appends episodes to a store. Any number of writers may do so at once."""

import json
import os
import threading
import time
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from rolloutstore.errors import (
    ArgumentError,
    RolloutStoreError,
    RolloutStoreWarning,
    SchemaError,
    StorageError,
)
from rolloutstore.format.manifest import Manifest, read_manifest
from rolloutstore.format.manifest_json import ALIGNMENTS
from rolloutstore.format.shard import check_codec
from rolloutstore.store import compaction, garbage
from rolloutstore.store.arguments import whole_number
from rolloutstore.store.builder import SEGMENT_BYTES, EpisodeData, SegmentBuilder, StagedSegment, schema_of
from rolloutstore.store.episode_input import as_rows, count_steps, flatten
from rolloutstore.store.eviction import evict
from rolloutstore.store.open_episode import OpenEpisode
from rolloutstore.store.staging import Staging
from rolloutstore.store.store import store_root
from rolloutstore.store.transaction import create_store, transaction

_COLLECT_EVERY_SECONDS = 5.0


class Writer:
    """Creates the store at `path`, or appends to it. Episodes are durable and visible once committed.

    Past `capacity` steps, the oldest whole episodes leave. `dtypes` casts the named columns.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        codec: str = "auto",
        dtypes: Mapping[str, DTypeLike] | None = None,
        alignment: str | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        self._root, self._codec = store_root(path), check_codec(codec)
        self._capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        self._dtypes = {name: np.dtype(dtype) for name, dtype in (dtypes or {}).items()}
        self._schema = self._open(alignment, _as_json(attrs or {})).schema
        self._staging = Staging(self._root)
        self._builder = SegmentBuilder(self._staging.new_directory(), codec)
        self._staged: list[StagedSegment] = []
        self._collected_at = -np.inf
        self._mutex = threading.RLock()

    def _open(self, alignment: str | None, attrs: dict[str, Any]) -> Manifest:
        if alignment not in ALIGNMENTS:
            raise ArgumentError(f"alignment must be one of {ALIGNMENTS}, not {alignment!r}.")
        create_store(self._root, alignment=alignment, attrs=attrs)
        with transaction(self._root) as change:
            stored = change.manifest.alignment
            if alignment and stored and alignment != stored:
                raise ArgumentError(f"The store is {stored}, not {alignment}. Write to another store.")
            # Episodes of unknown alignment stay so.
            known = stored if change.manifest.segments else stored or alignment
            change.update(alignment=known, attrs={**change.manifest.attrs, **attrs})
            return change.manifest

    def add(
        self,
        columns: Mapping[str, Any],
        *,
        meta: Mapping[str, Any] | None = None,
        history: Mapping[str, Any] | None = None,
        source: str = "",
    ) -> None:
        """Adds one episode: T rows a column, or T + 1 for observations. `history` has the rows before step 0."""
        with self._mutex:
            self._check_open()
            stored = self._schema.columns
            rows, before = (
                {name: as_rows(name, value, stored.get(name), self._dtypes.get(name)) for name, value in tree.items()}
                for tree in (flatten(columns), flatten(history or {}))
            )
            self._add(EpisodeData(count_steps(rows, stored), rows, before, flatten(meta or {}), source))

    def episode(
        self,
        *,
        meta: Mapping[str, Any] | None = None,
        history: Mapping[str, Any] | None = None,
        source: str = "",
    ) -> OpenEpisode:
        """Starts an episode to fill step by step. Several may be open at once."""
        self._check_open()
        before = {name: np.array(rows) for name, rows in flatten(history or {}).items()}
        return OpenEpisode(
            self._staging.new_directory(),
            meta or {},
            lambda columns, values: self.add(columns, meta=values, history=before, source=source),
        )

    def commit(self) -> None:
        """Makes the episodes added so far durable and visible, all of them or none."""
        with self._mutex:
            self._check_open()
            self._finish_segment()
            if not self._staged:
                return
            # Whatever happens, these are never offered twice: a failed fsync cannot be retried.
            staged, self._staged = self._staged, []
            names = []
            try:
                with transaction(self._root) as change:
                    names = [change.append(segment).name for segment in staged]
                    if self._capacity is not None:
                        evict(change, self._capacity)
            except StorageError as error:
                raise self._failed_commit(error, staged, names) from error
            self._schema = change.manifest.schema
            self._maintain(change.manifest)

    def close(self) -> None:
        """Commits, and discards episodes that are still open."""
        with self._mutex:
            if self._staging.is_ours:
                try:
                    self.commit()
                finally:
                    self._staging.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _add(self, episode: EpisodeData) -> None:
        incoming = schema_of(episode)
        try:
            schema = self._schema.accepting(incoming)
        except SchemaError:
            # Another process may have added or dropped a column since.
            latest = read_manifest(self._root).schema
            if not latest.columns:
                raise
            for waiting in (*(segment.schema for segment in self._staged), self._builder.schema):
                latest = latest.accepting(waiting) if waiting.columns else latest
            schema = latest.accepting(incoming)
        builder = self._builder
        if builder.raw_bytes >= SEGMENT_BYTES or builder.schema.columns.keys() != incoming.columns.keys():
            self._finish_segment()
        self._builder.add(episode)
        self._schema = schema

    def _finish_segment(self) -> None:
        builder = self._builder
        if builder.episodes:
            self._builder = SegmentBuilder(self._staging.new_directory(), self._codec)
            try:
                self._staged.append(builder.finish())
            except StorageError as error:
                lost = builder.episodes + sum(segment.entry.episodes for segment in self._staged)
                self._staged = []
                builder.abort()
                raise _with_outcome(
                    error, f"The {lost} uncommitted episodes were not stored: add them again."
                ) from error

    def _failed_commit(self, error: StorageError, staged: list[StagedSegment], names: list[str]) -> StorageError:
        count = sum(segment.entry.episodes for segment in staged)
        try:
            segments = read_manifest(self._root).segments
        except RolloutStoreError:
            return _with_outcome(error, f"Open the store to see whether its last {count} episodes arrived.")
        if any(entry.name in names[-1:] and entry.files == staged[-1].entry.files for entry in segments):
            return _with_outcome(error, f"The {count} episodes are visible, but may not survive a power loss.")
        return _with_outcome(error, f"The {count} uncommitted episodes were not stored: add them again.")

    def _maintain(self, manifest: Manifest) -> None:
        """The commit has landed, so a failure here must not look like its failure."""
        try:
            compaction.merge_small(self._root, self._staging, manifest, self._capacity)
            if time.monotonic() - self._collected_at >= _COLLECT_EVERY_SECONDS:
                self._collected_at = time.monotonic()
                garbage.collect(self._root)
        except (RolloutStoreError, OSError) as error:
            message = f"The commit succeeded, but tidying the store afterwards failed. {error}"
            warnings.warn(message, RolloutStoreWarning, stacklevel=3)

    def _check_open(self) -> None:
        if not self._staging.is_ours:
            raise ArgumentError("This Writer is closed, or belongs to a parent process. Open a new one.")


def _with_outcome(error: StorageError, outcome: str) -> StorageError:
    failure = StorageError(f"{error} {outcome}")
    failure.errno = error.errno
    return failure


def _as_json(attrs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(attrs), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"attrs must be plain JSON (strings, finite numbers, lists, dicts): {error}.") from None
    return plain
