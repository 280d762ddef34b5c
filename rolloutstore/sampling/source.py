"""The windows of one store: where they lie, and how their rows are read."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.errors import ArgumentError, UnknownColumnError
from rolloutstore.indices import Flags, Indices, expand_runs, find_ids
from rolloutstore.kernel.draw import locate
from rolloutstore.sampling.binding import bind
from rolloutstore.sampling.fields.reader import AnyField, Arrays, Cursor, Noise, Outputs, Reader
from rolloutstore.sampling.placement import UNBOUNDED, Geometry, Placement, place, steps_needed
from rolloutstore.store.lazy_reader import Fetch
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.store import ReadOnlyStore, snapshot_of


class Marks(NamedTuple):
    """The rows where a column is true or finite, at which `start_at` lets windows begin."""

    revision: str | None  # of the column
    ids: Indices  # -1 for an episode that was not read
    counts: Indices
    steps: Indices  # of all episodes, joined
    are_flags: bool  # if not, the column holds states, with NaN between them


def _find_marks(snapshot: Snapshot, name: str, usable: Flags, known: Marks | None) -> Marks:
    """Reads only the usable episodes that `known` does not cover."""
    view, nothing = snapshot.column(name), np.zeros(0, np.int64)
    if view.column.in_array.is_text:
        raise ArgumentError(
            f"start_at needs a column of flags or of states with NaN between, but {name!r} is {view.column}."
        )
    if known is None or known.revision != view.revision:
        is_states = view.column.dtype.kind == "f" and np.prod(view.column.shape) > 1
        known = Marks(view.revision, nothing, nothing, nothing, not is_states)
    before = find_ids(known.ids, snapshot.ids)
    unread = snapshot.lengths * (usable & (before < 0))
    found, done = [nothing], 0
    for piece in view.scan(unread):
        if known.are_flags and piece.dtype.kind == "f" and not ((piece == 0) | (piece == 1)).all():
            return _find_marks(snapshot, name, usable, Marks(view.revision, nothing, nothing, nothing, False))
        marked = piece != 0 if known.are_flags else np.isfinite(piece)
        found.append(done + np.flatnonzero(marked.reshape(len(piece), -1).all(axis=1)))
        done += len(piece)
    rows, origins = np.concatenate(found), np.cumsum(unread) - unread
    owners = locate(origins, rows)
    # The new episodes' marks go after the known ones', and each episode then picks its own.
    every = np.concatenate([known.steps, rows - origins[owners]])
    counts = np.concatenate([known.counts, np.bincount(owners, minlength=len(snapshot))])
    own = np.where(before >= 0, before, len(known.ids) + np.arange(len(snapshot)))
    steps = every[expand_runs((np.cumsum(counts) - counts)[own], counts[own])]
    return Marks(view.revision, np.where(usable, snapshot.ids, -1), counts[own], steps, known.are_flags)


class Coverage:
    def __init__(self, snapshot: Snapshot, geometry: Geometry, readers: Sequence[Reader], known: Marks | None) -> None:
        self._snapshot, self._geometry, self._readers = snapshot, geometry, readers
        self._row_ranges, start_at = [reader.row_range for reader in readers if reader.row_range], geometry.start_at
        needed = [name for reader in readers for name in (*reader.columns, *reader.awaits)]
        self._present = {name: snapshot.has(name) for name in needed + ([] if start_at is None else [start_at])}
        self.usable = np.logical_and.reduce([np.ones(len(snapshot), bool), *self._present.values()])
        self.marks = None if start_at is None else _find_marks(snapshot, start_at, self.usable, known)
        self.step_bounds = np.append(0, np.cumsum(snapshot.lengths * self.usable))
        # Each episode's first step in the joined stream.
        self.joined = self.step_bounds[: np.flatnonzero(self.usable).max(initial=0) + 1] if geometry.join else None
        self._latest = np.where(self.usable, UNBOUNDED, -UNBOUNDED)
        self.placement = self._regardless_of_next = self._place(self._latest)
        if limits := [starts for reader in readers if (starts := reader.latest_starts(self.usable)) is not None]:
            self._latest = np.minimum.reduce([self._latest, *limits])
            self.placement = self._place(self._latest)
        if not self.placement.total:
            if missing := self.missing_column():
                raise UnknownColumnError(missing)
            raise ArgumentError(f"There are no windows. {self._why_none()}")

    def _place(self, latest: Indices) -> Placement:
        lengths = self._snapshot.lengths
        episodes = steps = np.zeros(0, np.int64)
        if self.marks:
            episodes, steps = np.repeat(np.arange(len(lengths)), self.marks.counts), self.marks.steps
        if self.joined is not None:  # one long episode
            lengths, latest = self.step_bounds[-1:], latest.max(keepdims=True)
            episodes, steps = 0 * episodes, steps + self.joined[episodes]
        return place(self._geometry, lengths, self._row_ranges, latest, (episodes, steps))

    def missing_column(self) -> str | None:
        for name, present in self._present.items():
            if not present.all():
                is_value = name in self._snapshot.schema.values
                other = f"filter by pc.field({name!r}).is_valid()" if is_value else "give fields without it"
                return (
                    f"The added column {name!r} is missing from {(~present).sum()} of {len(present)} episodes, which "
                    f"came later or were edited, and give no window. Run add_columns again to fill it in, or {other}."
                )
        return None

    def notes(self) -> list[str]:
        notes = []
        if empty := int((self.placement.counts == 0).sum()):
            notes.append(f"{empty} of {len(self._snapshot)} episodes give no window. {self._advice()}")
        if self.placement.total < self._regardless_of_next.total:
            notes.append(self._lost_to_next())
        return notes

    def _why_none(self) -> str:
        if self._regardless_of_next.total:
            return self._lost_to_next()
        if self.marks and not len(self.marks.steps):
            return f"No row of {self._geometry.start_at!r} is true or finite. Choose another start_at."
        if self._geometry.join:
            return f"The joined episodes have {self.step_bounds[-1]} steps. {self._advice()}"
        return f"The longest episode has {self._snapshot.lengths.max()} steps. {self._advice()}"

    def _advice(self) -> str:
        geometry = self._geometry
        if geometry.padded:
            need = f"A window spans {geometry.span} steps"
        else:
            need = f"A window and its fields need {sum(steps_needed(geometry, self._row_ranges))} steps"
        where = f" from a row that {geometry.start_at!r} marks" if self.marks else ""
        way_out = "" if geometry.pad is True else " Use a shorter window, pad=True or join=True."
        return f"{need}{where}.{way_out}"

    def _lost_to_next(self) -> str:
        return (
            f"{self._regardless_of_next.total - self.placement.total} windows are left out, since Next needs a final "
            "observation that was not stored and their episodes did not terminate."
        )


class WindowSource:
    """Windows are numbered by episode, then start. Episodes that still lack an added column are passed over."""

    def __init__(
        self, store: ReadOnlyStore, geometry: Geometry, fields: dict[str, AnyField], known: Marks | None = None
    ) -> None:
        if not len(store):
            raise ArgumentError(
                "There are no windows, since the store or view has no episodes. Check its filter or split, "
                "or wait for writers with rs.wait_for(path)."
            )
        self.store, self.snapshot, self.geometry, self.fields = store, snapshot_of(store), geometry, fields
        self.readers = bind(store, fields, geometry)
        self.coverage = Coverage(self.snapshot, geometry, self.readers, known)
        self.placement = self.coverage.placement
        names = {name for reader in self.readers for name in reader.columns}
        self.lazy_readers = [lazy for name in names if (lazy := self.snapshot.column(name).lazy)]
        self.needs_whole_batch = any(reader.needs_whole_batch for reader in self.readers)

    def __len__(self) -> int:
        return self.placement.total

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowSource, (self.store, self.geometry, self.fields)

    def refreshed(self) -> "WindowSource":
        """Itself, if the store has not changed."""
        store = self.store.refresh()
        return self if store is self.store else WindowSource(store, self.geometry, self.fields, self.coverage.marks)

    def span(self, indices: Indices) -> int:
        if self.geometry.length is None and len(indices):
            return int(self.snapshot.lengths[self.placement.locate(indices)[0]].max())
        return self.geometry.span

    def outputs(self, span: int) -> Outputs:
        return {name: output for reader in self.readers for name, output in reader.outputs(span).items()}

    def cursor(self, indices: Indices, span: int, noise: Noise | None = None) -> Cursor:
        noise, coverage = noise or system_noise(), self.coverage
        lengths, is_simple = self.snapshot.lengths, coverage.joined is None and not self.geometry.padded
        return Cursor(
            *self.placement.locate(indices), span, lengths, coverage.step_bounds, coverage.joined, is_simple, noise
        )

    def start_fetching(self, indices: Indices, noise: Noise) -> list[Fetch]:
        """For a store that lies elsewhere, so that the round trips of all columns overlap."""
        if all(reader.is_fetched for reader in self.lazy_readers):
            return []
        cursor = self.cursor(indices, self.span(indices), noise)
        needs = (need for reader in self.readers for need in reader.needs(cursor))
        return [fetch for view, *steps in needs for fetch in view.start_fetching(*steps)]

    def fill(self, indices: Indices, span: int, out: Arrays, noise: Noise) -> None:
        cursor = self.cursor(indices, span, noise)
        for reader in self.readers:
            reader.fill(cursor, out)


def system_noise() -> Noise:
    """For reads outside a Loader. The system seeds it, so that forked workers do not share it."""
    return Noise(lambda *_: secrets.randbits(64))
