"""Computes columns segment by segment. Finished segments are committed as it goes, so a killed job resumes."""

import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from rolloutstore.computing.plan import ColumnPlan, without_marks
from rolloutstore.computing.user_function import Output, UserFunction
from rolloutstore.errors import (
    ArgumentError,
    CorruptStoreError,
    SchemaError,
    StaleStoreError,
    with_advice,
)
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.manifest import Manifest, check_same_store, read_manifest
from rolloutstore.format.schema import RESERVED_VALUES, Column, extra_rows
from rolloutstore.format.segment import Location, SegmentEntry
from rolloutstore.indices import Flags
from rolloutstore.store.snapshot import Snapshot, latest_snapshot, snapshot_of_segments
from rolloutstore.workers import Workers
from rolloutstore.writing import garbage
from rolloutstore.writing.edits import note_replaced, publish_column, record_function, set_values, start_column
from rolloutstore.writing.new_segment import append_rows
from rolloutstore.writing.rewrite import ColumnPatch
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import Change, transaction

# A commit costs a little for each page of the manifest, so in a large store quick segments share one.
_COMMITS, _UNCOMMITTED_SECONDS = 256, 2.0


@dataclass
class _Work:
    """One segment's share of a job, and then its results. Flags are for all the episodes in its files."""

    entry: SegmentEntry
    wanted: dict[str, Flags]  # the episodes that await each output
    folder: Path
    locations: dict[str, Location] = field(default_factory=dict)
    files: dict[str, FileEntry] = field(default_factory=dict)
    values: dict[str, dict[int, NDArray[Any] | None]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Computation:
    """What it takes to do any segment's work."""

    root: Path
    function: UserFunction
    choice: CodecChoice
    columns: Mapping[str, Column]
    values: frozenset[str]
    keys: Mapping[str, str]  # each column's name in the manifest: its own, or a hidden token
    recorded_inputs: list[str]  # replaced columns and values whose recorded rows the function has yet to get

    def __call__(self, manifest: Manifest, advance: Callable[[int], object] | None, work: _Work) -> _Work | Exception:
        """The segment's results, or why its files could not be read."""
        # A folder for each attempt, since a cluster repeats the task of a worker that seems to have died.
        attempt = replace(work, folder=work.folder / uuid.uuid4().hex, values={})
        try:
            self._fill(attempt, manifest, advance)
        except (StaleStoreError, CorruptStoreError) as error:
            return error
        return attempt

    def _fill(self, work: _Work, manifest: Manifest, advance: Callable[[int], object] | None) -> None:
        entry = work.entry
        live = snapshot_of_segments(self.root, manifest, without_marks(entry, self.recorded_inputs))
        segment, ids = live.segments[0], entry.ids()
        columns = {name: column for name, column in self.columns.items() if work.wanted[name].any()}
        patch = ColumnPatch(segment, entry, columns, self.choice, work.folder, stored_as=self.keys)
        flags = np.stack(list(work.wanted.values()))
        changes = np.flatnonzero((flags[:, 1:] != flags[:, :-1]).any(axis=0)) + 1
        for first, stop in pairwise([0, *changes.tolist(), entry.episodes]):  # runs that await the same outputs
            writers = {name: patch.new_rows(name) for name in columns if work.wanted[name][first]}
            for name, column in columns.items():
                if name in writers:
                    writers[name].announce(segment.lengths()[first:stop] + extra_rows(column))
                else:
                    patch.keep(name, first, stop)
            if flags[:, first].any():
                for output in self._outputs(live.take(np.searchsorted(live.ids, ids[first:stop]))):
                    for name, writer in writers.items():
                        append_rows(writer, name, columns[name], output.rows[name], work.folder)
                    for name in (name for name in output.values if work.wanted[name][first]):
                        work.values.setdefault(name, {})[output.id] = output.values[name]
                    if advance:
                        advance(int(output.steps))
        work.locations, work.files = patch.finish()

    def _outputs(self, episodes: Snapshot) -> Iterator[Output]:
        for output in self.function.over(episodes):
            if output.columns != self.columns or output.values.keys() != self.values:
                raise with_advice(
                    SchemaError,
                    f"The function first returned {_described(self.columns, self.values)}, and now "
                    f"{_described(output.columns, frozenset(output.values))}.",
                    "Keep them the same, pass dtype=, or name outputs of changing length in ragged= and per-episode "
                    "arrays in per_episode=.",
                    "Keep them the same, or pass --dtype.",
                )
            yield output


class ColumnJob:
    """New columns stay hidden until they are complete. Per-episode values wait in memory, and appear with them."""

    def __init__(
        self, root: Path, store_uuid: str, function: UserFunction, choice: CodecChoice, replace: bool | None
    ) -> None:
        self._root, self._function = root, function
        self._store = latest_snapshot(root)
        check_same_store(self._store.manifest, store_uuid, root)
        if not len(self._store):
            raise ArgumentError(f"{str(root)!r} has no episodes to compute columns for. Add some first.")
        schema, self._end = self._store.schema, self._store.manifest.next_id
        function.check_inputs(schema)
        plan = self._plan = ColumnPlan(root, self._store, function, replace)
        choice.check_names(plan.outputs)
        choice.list_lossy(plan.sample.columns)
        for name, column in plan.sample.columns.items():
            choice.encoding_for(name, column)  # raises before anything is started
        self._keys = dict(plan.keys)
        self._values: dict[str, dict[int, NDArray[Any] | None]] = {name: {} for name in plan.sample.values}
        # The revision of each column read or written. If one changes, the rows would be a mixture.
        self._revisions = {
            name: schema.revision(name) for name in (*function.inputs, *self._values, *plan.keys.values())
        }
        columns = {
            name: schema.columns[plan.keys[name]] if name in plan.keys else c for name, c in plan.sample.columns.items()
        }
        recorded_inputs = [name for name in plan.overwritten if name in schema.replaced and not plan.replace]
        self._computation = _Computation(
            root, function, choice, columns, frozenset(self._values), self._keys, recorded_inputs
        )

    def run(self, workers: Workers, progress: bool) -> None:
        self._start_columns()
        with (
            Staging(self._root) as staging,
            tqdm(total=0, desc="add_columns", unit="step", disable=not progress) as bar,
        ):
            while True:
                with transaction(self._root, self._store.uuid) as change:
                    self._check_unchanged(change.manifest)
                    self._store = self._store.latest() or self._store
                    if not (unfinished := list(self._unfinished(staging))):
                        self._publish(change, staging)
                        break
                bar.total = bar.n + sum(work.entry.steps for work in unfinished)
                self._compute(unfinished, workers, bar)
        garbage.collect(self._root)

    def _start_columns(self) -> None:
        with transaction(self._root, self._store.uuid) as change:
            self._check_unchanged(change.manifest)
            for name, column in self._plan.sample.columns.items():
                if name not in self._keys:
                    token = self._keys[name] = start_column(change, name, column)
                    self._revisions[token] = token
            record_function(change, self._keys.values(), self._function.inputs, self._function.fingerprint)

    def _unfinished(self, staging: Staging) -> Iterator[_Work]:
        """Episodes that came after the job began wait for the next run, unless they have what is being replaced."""
        store, awaits = self._store, {}
        is_early = store.ids < self._end
        for name in self._plan.outputs:
            is_replaced = self._plan.replace and (name in self._values or name in store.schema.columns)
            awaits[name] = is_early | store.has(name) if is_replaced else is_early.copy()
            if not (is_replaced and name in self._values):
                awaits[name] &= ~store.has(self._keys.get(name, name))
            awaits[name] &= ~np.isin(store.ids, list(self._values.get(name, ())))
        is_unfinished = np.logical_or.reduce(list(awaits.values()))
        for name in self._computation.recorded_inputs:
            marked = store.marked_missing(name)
            for id in store.ids[is_unfinished & (True if marked is None else ~marked)][:1]:
                raise SchemaError(
                    f"The function needs the recorded {name!r} of episode {id}, which it has replaced, or which was "
                    "never written. Give that episode its outputs with update or set_values, or delete it."
                )
        for entry, positions in store.by_segment():
            if is_unfinished[positions].any():
                wanted = {name: np.zeros(entry.episodes, bool) for name in awaits}
                for name, flags in wanted.items():
                    flags[entry.is_live()] = awaits[name][positions]
                yield _Work(entry, wanted, staging.new_directory())

    def _compute(self, unfinished: list[_Work], workers: Workers, bar: Any) -> None:
        manifest = replace(self._store.manifest, segments=(), evicted=(), pages=())  # it travels with every task
        compute = partial(self._computation, manifest, None if workers.executor else bar.update)
        waiting: list[_Work] = []
        due, steps = time.monotonic() + _UNCOMMITTED_SECONDS, bar.n
        with workers.results(compute, [(work,) for work in unfinished], batched=True) as results:
            for work, result in zip(unfinished, results, strict=True):
                if isinstance(result, _Work):
                    waiting.append(result)
                else:
                    self._raise_unless_changed(work.entry, result)
                steps += work.entry.steps
                bar.update(steps - bar.n)
                if len(waiting) > len(unfinished) // _COMMITS or time.monotonic() > due:
                    self._commit(waiting)
                    waiting, due = [], time.monotonic() + _UNCOMMITTED_SECONDS
        self._commit(waiting)

    def _raise_unless_changed(self, entry: SegmentEntry, error: Exception) -> None:
        """A segment that was evicted, merged or edited meanwhile needs nothing, or turns up in the next round."""
        latest = read_manifest(self._root)
        self._check_unchanged(latest)
        if latest.segment_like(entry) == entry:
            raise error

    def _commit(self, waiting: list[_Work]) -> None:
        for work in waiting:
            for name, values in work.values.items():
                self._values[name] |= values
        if any(work.locations for work in waiting):
            with transaction(self._root, self._store.uuid) as change:
                self._check_unchanged(change.manifest)
                for work in waiting:
                    self._join(change, work)
        for work in waiting:
            shutil.rmtree(work.folder.parent, ignore_errors=True)

    def _join(self, change: Change, work: _Work) -> None:
        """Puts a segment's new files into it, unless another process has changed those columns there."""
        then, now = work.entry, change.manifest.segment_like(work.entry)
        if now is None or any(now.columns.get(key) != then.columns.get(key) for key in work.locations):
            return
        entry = change.with_files(now, work.folder, work.files, columns=now.columns | work.locations)
        for name, key in self._keys.items():
            if key in work.locations:
                # A new file has blank rows for evicted episodes, which a pickled snapshot could still ask for.
                lacked = then.is_marked_missing(key) if key in then.columns else then.is_live(evicted=True)
                entry = entry.with_missing(key, lacked & ~work.wanted[name])
        change.swap(now, [entry])

    def _publish(self, change: Change, staging: Staging) -> None:
        before, function = change.manifest.schema, self._function
        for token in self._keys.values():
            if token in before.pending:
                publish_column(change, token)
        store, values = self._store, {}
        for name, computed in self._values.items():
            wanted = store.ids if self._plan.replace else store.ids[~store.has(name)]
            values[name] = {id: computed[id] for id in wanted.tolist() if id in computed}
        set_values(change, staging, values, afresh=bool(self._plan.replace))
        stored_values = [name for name in values if name in change.manifest.schema.values]
        record_function(change, stored_values, function.inputs, function.fingerprint)
        if self._plan.replace:
            note_replaced(change, before, self._plan.outputs)

    def _check_unchanged(self, manifest: Manifest) -> None:
        check_same_store(manifest, self._store.uuid, self._root)
        schema, outputs = manifest.schema, {key: name for name, key in self._keys.items()}
        known = (*schema.columns, *schema.values, *RESERVED_VALUES, *self._values)
        changed = [
            outputs.get(key, key)
            for key, revision in self._revisions.items()
            if key not in known or schema.revision(key) != revision
        ]
        if changed:
            raise StaleStoreError(
                f"Another process finished, edited, replaced or dropped {changed} meanwhile. Run add_columns again."
            )


def _described(columns: Mapping[str, Column], values: frozenset[str]) -> dict[str, str]:
    return {name: str(column) for name, column in columns.items()} | dict.fromkeys(sorted(values), "one value")
