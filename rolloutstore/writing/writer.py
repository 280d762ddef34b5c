"""Appends episodes to a store. Any number of writers may do so at once."""

import atexit
import copy
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import Self

from rolloutstore.arguments import check_keys, listed, option_for, plain_json, whole_number
from rolloutstore.errors import ArgumentError, RolloutStoreError, SchemaError, StorageError, add_note
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice
from rolloutstore.format.manifest import MANIFEST, Manifest, check_same_store, read_manifest
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.format.schema import ELEMENT_NAMES, Schema, by_column
from rolloutstore.messages import warn
from rolloutstore.urls import store_root
from rolloutstore.writing import compaction, garbage
from rolloutstore.writing.episode_input import as_rows, count_steps, flatten, has_dtype
from rolloutstore.writing.new_segment import SEGMENT_BYTES, EpisodeData, Rows, SegmentBuilder, StagedSegment, schema_of
from rolloutstore.writing.open_episode import OpenEpisode
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import (
    Change,
    check_widening,
    create_store,
    handlers_deferred,
    is_changing_a_store,
    transaction,
)


class Uncommitted:
    """Finished segments, and the one being built."""

    def __init__(self, staging: Staging, codec: CodecArgument) -> None:
        self._staging, self._codec = staging, codec
        self.finished: list[StagedSegment] = []
        self.builder = SegmentBuilder(staging.new_directory(), codec)

    def __len__(self) -> int:
        return self.builder.episodes + sum(segment.entry.episodes for segment in self.finished)

    def joined_to(self, schema: Schema) -> Schema:
        """A store's schema once these episodes are in it."""
        for own in (*(segment.schema for segment in self.finished), self.builder.schema):
            schema = schema.accepting(own) if own.columns else schema
        return schema

    def finish_segment(self) -> None:
        builder = self.builder
        if builder.episodes:
            self.builder = SegmentBuilder(self._staging.new_directory(), self._codec)
            try:
                self.finished.append(builder.finish())
            except BaseException as error:
                if not isinstance(error, RolloutStoreError):
                    add_note(error, outcome(builder.episodes, visible=False))
                builder.abort()  # half finished, so it can be neither continued nor finished again
                raise

    def discard(self) -> None:
        self.builder.abort()
        for segment in self.finished:
            shutil.rmtree(segment.directory, ignore_errors=True)
        self.finished = []


def outcome(count: int, visible: bool | None) -> str:
    """What became of them. `visible` is None if that could not be learned."""
    episodes = "The last episode added was" if count == 1 else f"The last {count} episodes added were"
    if visible is None:
        return f"{episodes} perhaps stored: open the store to see."
    return f"{episodes} stored, but may not survive a power loss." if visible else f"{episodes} not stored."


class Writer:
    """Creates the store at `path`, or appends to it. Episodes are durable and visible once committed.

    Past `capacity` steps, the oldest whole episodes leave. `dtypes` casts the named columns or groups.
    `codec` is one name, or a dict from columns or groups to names. `ragged` names the columns whose rows have
    changing length, which is needed only where the first episode does not show it.

    >>> with rs.Writer("mine.rollouts", alignment="obs_first") as writer:
    ...     writer.add({"obs": np.zeros((11, 4)), "action": np.zeros((10, 2))})
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        codec: CodecArgument = "auto",
        dtypes: Mapping[str, DTypeLike] | None = None,
        alignment: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        ragged: str | Sequence[str] = (),
    ) -> None:
        CodecChoice(codec)  # raises before a store is made
        self._root, self._codec = store_root(path), codec
        self._capacity = None if capacity is None else whole_number("capacity", capacity, 1)
        self._dtypes, self._ragged = _as_dtypes(dtypes or {}), listed(ragged)
        manifest = self._open(alignment, plain_json(attrs or {}))
        self._uuid, self._schema = manifest.uuid, manifest.schema
        self._tidy()  # first, since even a folder takes room on a full disk
        self._staging = Staging(self._root)
        self._uncommitted = Uncommitted(self._staging, codec)
        self._unmergeable: set[str] = set()
        self._renames_known = len(manifest.schema.renames)
        self._is_busy = self._closes_when_idle = self._has_added = False
        self._mutex = threading.RLock()
        _writers.add(self)

    def _open(self, alignment: str | None, attrs: dict[str, Any]) -> Manifest:
        if alignment not in (*ALIGNMENTS, None):
            raise ArgumentError(f"alignment must be one of {(*ALIGNMENTS, None)}, not {alignment!r}.")
        create_store(self._root, alignment=alignment, attrs=attrs)
        with transaction(self._root) as change:
            stored = change.manifest.alignment
            if alignment and stored and alignment != stored:
                raise ArgumentError(f"The store is {stored}, not {alignment}. Write to another store.")
            _check_element_order(change.manifest, attrs)
            # Stored episodes of unknown alignment keep the store's unknown.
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
        """Adds one episode: T rows a column, or T + 1 for observations. `history` has the rows before step 0.

        >>> writer.add({"obs": np.zeros((11, 4)), "action": np.zeros((10, 2))}, meta={"task": "reach"})
        """
        with self._exclusive():
            self._prepare()
            if not self._schema.columns:
                self._schema = read_manifest(self._root).schema  # another writer may have been first
            stored = self._schema.columns
            rows = {name: self._as_rows(name, value, False) for name, value in flatten(columns).items()}
            before = {
                name: self._as_rows(name, value, name in rows and None in rows[name].shape)
                for name, value in flatten(history or {}).items()
            }
            self._add(EpisodeData(count_steps(rows, stored), rows, before, flatten(meta or {}), source))

    def _as_rows(self, name: str, value: Any, is_ragged: bool) -> Rows:
        stored, dtype = self._schema.columns.get(name), option_for(name, self._dtypes)
        return as_rows(name, value, stored, dtype, is_ragged or name in self._ragged)

    def episode(
        self,
        *,
        meta: Mapping[str, Any] | None = None,
        history: Mapping[str, Any] | None = None,
        source: str = "",
    ) -> OpenEpisode:
        """Starts an episode to fill step by step. Several may be open at once.

        >>> episode = writer.episode(meta={"task": "reach"})
        """
        with self._exclusive():
            self._prepare()
        before = {
            name: copy.deepcopy(rows[:]) if has_dtype(rows) else copy.deepcopy(rows)
            for name, rows in flatten(history or {}).items()
        }
        return OpenEpisode(
            self._staging.new_directory(),
            meta or {},
            {*self._ragged, *(name for name, column in self._schema.columns.items() if column.is_ragged)},
            lambda columns, values: self.add(columns, meta=values, history=before, source=source),
        )

    def commit(self) -> None:
        """Makes the episodes added so far durable and visible, all of them or none.

        >>> writer.commit()
        """
        with self._exclusive():
            count = len(self._uncommitted)
            if not count:
                return
            change: Change | None = None
            try:
                self._check_place()
                self._uncommitted.finish_segment()
                with transaction(self._root, self._uuid) as change:
                    # Taken out now, so that no later commit tries them again: a failed fsync cannot be retried.
                    staged, self._uncommitted.finished = self._uncommitted.finished, []
                    for segment in staged:
                        self._check_names(change.manifest.schema, segment.schema)
                        change.append(segment)
                    if self._capacity is not None:
                        compaction.evict(change, self._capacity)
            except RolloutStoreError as error:
                for segment in staged if change else ():
                    shutil.rmtree(segment.directory, ignore_errors=True)
                raise self._give_up(error, count, visible=change.visible if change else False) from error
            except BaseException as interruption:
                if change and not self._uncommitted.finished:
                    add_note(interruption, outcome(count, change.visible))
                raise
            self._schema = change.manifest.schema
            self._tidy(change.manifest)

    def close(self) -> None:
        """Commits, and discards episodes that are still open. A signal's handler may call it.

        >>> writer.close()
        """
        if self._staging.is_ours:  # asked first, since a forked child may have inherited the mutex held
            with handlers_deferred(), self._mutex:
                self._closes_when_idle = self._is_busy
                if self._staging.is_ours and not self._is_busy:
                    with self._staging:
                        self.commit()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Commits, as a file is flushed when it is dropped."""
        if not is_finalizing() and hasattr(self, "_mutex"):
            if is_changing_a_store():  # the garbage collector has interrupted it, and a commit would wait for it
                _abandoned.append(self)
            else:
                self.close()

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("A Writer cannot be pickled or copied. Pass its path, and open one in each process.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, episode: EpisodeData) -> None:
        incoming = schema_of(episode)
        try:
            self._check_names(self._schema, incoming)
            schema = self._schema.accepting(incoming)
        except SchemaError:
            # Another process may have added or dropped a column since.
            latest = read_manifest(self._root).schema
            if not latest.columns:
                raise
            self._check_names(latest, incoming)
            schema = self._uncommitted.joined_to(latest).accepting(incoming)
        if any(schema.values[name] != value for name, value in self._schema.values.items() if name in schema.values):
            check_widening(self._root, read_manifest(self._root), schema)
        if not self._has_added:
            check_keys("ragged", self._ragged, schema.columns)
            check_keys("dtypes", self._dtypes, schema.columns)
        builder = self._uncommitted.builder
        if builder.working_bytes >= SEGMENT_BYTES or builder.schema.columns != incoming.columns:
            count = len(self._uncommitted)
            try:
                self._uncommitted.finish_segment()
            except StorageError as error:
                raise self._give_up(error, count, visible=False) from error
        self._uncommitted.builder.add(episode)
        if not self._has_added:
            self._has_added = True
            CodecChoice(self._codec).list_lossy(incoming.columns)
        self._schema = schema

    def _check_names(self, stored: Schema, incoming: Schema) -> None:
        stored.check_not_renamed([*incoming.columns, *incoming.values], self._renames_known)

    def _prepare(self) -> None:
        self._check_place()
        if not self._uncommitted.builder.episodes:
            self._tidy()  # before writing too: on a full disk, no commit succeeds until garbage has gone

    def _check_place(self) -> None:
        """Goes on if a cleaner has emptied tmp/. Any episode that lost a file with it is refused at its commit."""
        if not self._staging.is_claimed:
            if not (self._root / MANIFEST).exists():
                raise StorageError(
                    f"The store at {str(self._root)!r} was moved or deleted while this Writer was open. "
                    "Open a new Writer where it is now."
                )
            check_same_store(read_manifest(self._root), self._uuid, self._root)
            self._staging.claim_again()

    def _give_up(self, error: RolloutStoreError, count: int, *, visible: bool | None) -> RolloutStoreError:
        """Forgets what was not committed, and returns the error with what became of it."""
        self._uncommitted.discard()
        self._schema = Schema()
        cause = f"Could not finish the commit to {str(self._root)!r}: {error.__cause__}." if visible else error
        failure = type(error)(f"{cause} {outcome(count, visible)}")
        if isinstance(failure, OSError) and isinstance(error, OSError):
            failure.errno = error.errno
        return failure

    def _tidy(self, committed: Manifest | None = None) -> None:
        """A failure here must not look like that of a commit."""
        try:
            garbage.collect_if_due(self._root)
            if committed:
                compaction.merge_small(self._root, self._staging, committed, self._capacity, self._unmergeable)
        except (RolloutStoreError, OSError) as error:
            what = "The commit succeeded, but tidying the store afterwards" if committed else "Tidying the store"
            warn(f"{what} failed. {error}")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._check_open()  # before the mutex too, which a forked child may have inherited held
        with handlers_deferred(), self._mutex:
            self._check_open()
            if self._is_busy:
                raise ArgumentError("This Writer was called in the middle of its own work. Only close() may be.")
            try:
                self._is_busy = True
                yield
            finally:
                self._is_busy = False
                if self._closes_when_idle:
                    self.close()

    def _check_open(self) -> None:
        if not self._staging.is_ours:
            raise ArgumentError("This Writer is closed, or belongs to a parent process. Open a new one.")


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()
_abandoned: list[Writer] = []  # which could not commit when they were collected


@atexit.register
def _close_writers() -> None:
    with ExitStack() as stack:  # one's failure must not stop the others
        for writer in (*_writers, *_abandoned):
            stack.callback(writer.close)


def _check_element_order(manifest: Manifest, attrs: Mapping[str, Any]) -> None:
    """The same names in another order mean that the new episodes would not fit the stored ones."""
    for name, given in by_column(attrs, ELEMENT_NAMES).items() if manifest.segments else ():
        stored = by_column(manifest.attrs, ELEMENT_NAMES).get(name)
        if not (isinstance(given, list) and isinstance(stored, list)):
            continue
        if given != stored and sorted(given, key=str) == sorted(stored, key=str):
            raise SchemaError(
                f"The store has the elements of {name!r} in the order {stored!r:.200}, not {given!r:.200}. Write "
                "them in its order, or to another store. If its names are wrong, correct them with set_attrs."
            )


def _as_dtypes(dtypes: Mapping[str, DTypeLike]) -> dict[str, np.dtype[Any]]:
    try:
        return {name: np.dtype(dtype) for name, dtype in dtypes.items()}
    except (TypeError, AttributeError) as error:
        raise ArgumentError(f"dtypes maps names to NumPy dtypes, as in {{'obs': 'float16'}}: {error}.") from None
