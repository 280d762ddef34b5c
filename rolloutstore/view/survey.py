"""Measures a store's episodes a little at a time, and keeps the results while the store changes."""

import functools
import threading
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import CorruptStoreError
from rolloutstore.indices import Indices, find_ids
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.findings import Finding, Tally
from rolloutstore.view.measures import MEANINGS, Check, Measurement, blank, checks_of, nonfinite_values
from rolloutstore.view.usual import Usual, can_have_outliers, usual_of

_BATCH_BYTES, _BATCH_STEPS = 1 << 24, 1 << 18


class _Batch(NamedTuple):
    check: str
    ids: Indices
    revisions: Indices
    measured: Measurement


@dataclass
class _Background:
    """Shared by the surveys of successive snapshots, so that a busy writer cannot make a slow episode start again."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    running: Iterator[_Batch | None] | None = None
    usual: dict[tuple[object, ...], Usual] = field(default_factory=dict)


class CheckResults:
    """Of one check. An episode's revision changes with the files that hold its columns."""

    def __init__(self, check: Check, store: Snapshot, previous: "CheckResults | None") -> None:
        self.check, self.ids = check, store.ids
        self.row_bytes = sum(column.row_bytes for column in check.columns.values())
        self.revisions, self.done = np.zeros(len(store), np.int64), np.zeros(len(store), bool)
        bases = [_basis(store, name) for name in check.columns if _needs_usual(check, name)]
        for entry, positions in store.by_segment():
            places = [(name, entry.columns[name]) for name in check.columns if name in entry.columns]
            files = [(name, at.file, at.field, entry.files[at.file].crc32c) for name, at in places]
            self.revisions[positions] = hash((*bases, entry.name, *files))
        self.has = {name: store.column(name).present for name in check.columns}
        for name, present in self.has.items():
            self.revisions[~present] ^= hash(name)
        self.values = {measure: blank(measure, len(store)) for measure in check.measures}
        self.findings: dict[int, list[Finding]] = previous.findings if previous else {}
        if previous and previous.check.measures == check.measures:
            done = previous.done.copy()
            self.keep(previous.ids[done], previous.revisions[done], {m: v[done] for m, v in previous.values.items()})

    def measured(self, measure: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """A value for each episode, and whether it is final."""
        known = self.done.copy() if measure == "damaged" else self.done & ~self.values["damaged"]
        if measure == "return":
            known &= self.has[next(iter(self.check.columns))]
        return self.values[measure], known

    def keep(self, ids: Indices, revisions: Indices, values: dict[str, Any]) -> None:
        positions = find_ids(self.ids, ids)
        valid = positions >= 0
        valid[valid] = self.revisions[positions[valid]] == revisions[valid]
        if values.keys() == self.values.keys():
            for measure, known in self.values.items():
                known[positions[valid]] = values[measure][valid]
            self.done[positions[valid]] = True


class Inspection:
    """Of one snapshot. Nothing is read until `advance` is called, which any thread may do."""

    def __init__(self, store: Snapshot, previous: "Inspection | None" = None) -> None:
        self._store = store
        self.work: _Background = previous.work if previous else _Background()
        earlier: dict[str, CheckResults] = previous.results if previous else {}
        self.results: dict[str, CheckResults] = {
            check.name: CheckResults(check, store, earlier.get(check.name)) for check in checks_of(store)
        }

    def advance(self, checks: Collection[str], seconds: float, first: Sequence[int] = ()) -> bool:
        """Works for about that long, on the `first` ids before others. Returns whether these checks are complete."""
        work, deadline = self.work, time.monotonic() + seconds
        chosen = [results for name, results in self.results.items() if name in checks]
        if all(results.done.all() for results in chosen):
            return True
        with work.lock:
            while running := work.running or self._next_batch(chosen, first):
                work.running = None  # and stays so after an error
                for batch in running:
                    if batch and (results := self.results.get(batch.check)):
                        ids = batch.ids.tolist()
                        for position, id in enumerate(ids if batch.check == "frames" else ()):
                            results.findings[id] = batch.measured.findings.get(position, [])
                        results.keep(batch.ids, batch.revisions, batch.measured.values)
                    if time.monotonic() >= deadline:
                        work.running = running
                        return all(results.done.all() for results in chosen)
        return True

    def columns(self) -> dict[str, pa.Array]:
        """A value for each episode. It is null until it is known, and where the episode has nothing to measure."""
        columns = {}
        for measure in MEANINGS:
            parts = [results.measured(measure) for results in self.results.values() if measure in results.values]
            if measure == "nonfinite" and self._nonfinite_values is not None:
                parts.append((self._nonfinite_values, np.ones(len(self._store), bool)))
            if not parts:
                continue
            values = functools.reduce(np.maximum if measure == "spike" else np.add, [values for values, _ in parts])
            known = np.all([known for _, known in parts], axis=0)
            if measure not in ("return", "task"):  # trouble shows as soon as some is found, but its absence cannot
                known |= values > 0
            columns[measure] = pa.array(values.copy(), pa.large_string() if measure == "task" else None, mask=~known)
        return columns

    @functools.cached_property
    def _nonfinite_values(self) -> Indices | None:
        counts = [flags.sum(axis=1) for flags in nonfinite_values(self._store).values()]
        return np.sum(counts, axis=0) if counts else None

    def progress(self) -> list[dict[str, Any]]:
        """For each check, the episodes that are done and the decoded bytes of the others."""
        return [
            {
                "name": name,
                "done": int(results.done.sum()),
                "bytes": int(self._store.lengths[~results.done].sum()) * results.row_bytes,
            }
            for name, results in self.results.items()
        ]

    def findings(self, position: int) -> tuple[list[Finding], bool]:
        """An episode's trouble, the worst first, and whether that is all. Frames count once they are surveyed."""
        found: list[Finding] = []
        for name, flags in nonfinite_values(self._store.take(np.array([position]))).items():
            tally = Tally("nonfinite", name, flags.shape[1])
            tally.add(np.zeros(1, np.int64), flags, flags)
            found += [replace(finding, step=None) for finding in tally.findings()]
        if numbers := self.results.get("numbers"):
            *_, batch = self._measure(numbers, np.array([position]), locate=True)
            assert batch is not None
            found += batch.measured.findings.get(0, [])
        frames = self.results.get("frames")
        if frames and frames.done[position]:
            found += frames.findings.get(int(self._store.ids[position]), [])
        return sorted(found, key=Finding.rank), not frames or bool(frames.done[position])

    def _next_batch(self, chosen: Sequence[CheckResults], first: Sequence[int]) -> Iterator[_Batch | None] | None:
        wanted = find_ids(self._store.ids, np.array(first, np.int64))
        for results in chosen:
            urgent = wanted[wanted >= 0]
            urgent = urgent[~results.done[urgent]]
            if len(positions := urgent if len(urgent) else np.flatnonzero(~results.done)):
                most = min(_BATCH_STEPS, _BATCH_BYTES // results.row_bytes)
                count = np.searchsorted(np.cumsum(self._store.lengths[positions]), most, "right")
                return self._measure(results, positions[: max(1, count)], locate=results.check.name == "frames")
        return None

    def _measure(self, results: CheckResults, positions: Indices, *, locate: bool) -> Iterator[_Batch | None]:
        usual = yield from self._usual(results.check)
        episodes = self._store.take(positions)
        measured = Measurement(results.check, episodes, usual, locate=locate)
        try:
            yield from measured.run()
        except CorruptStoreError:
            for half in np.array_split(positions, 2):
                yield from self._measure(results, half, locate=locate)
        else:
            yield _Batch(results.check.name, episodes.ids, results.revisions[positions], measured)

    def _usual(self, check: Check) -> Generator[None, None, dict[str, Usual]]:
        usual, known = {}, self.work.usual
        for name in check.columns:
            if _needs_usual(check, name):
                key = *_basis(self._store, name), self._store.schema.revision(name)
                if key not in known:
                    known[key] = yield from usual_of(self._store, name)
                usual[name] = known[key]
        return usual


def _needs_usual(check: Check, name: str) -> bool:
    return "outliers" in check.measures and can_have_outliers(check.columns[name])


def _basis(store: Snapshot, name: str) -> tuple[str, int, int]:
    """What is usual is worked out again when the episodes with the column, or all that were written, have doubled."""
    return name, int(store.column(name).present.sum()).bit_length(), store.manifest.next_id.bit_length()
