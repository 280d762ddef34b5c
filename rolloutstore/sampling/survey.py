"""Places windows on a store's episodes, and accounts for the episodes and windows that are left out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rolloutstore.errors import ArgumentError, UnknownColumnError
from rolloutstore.kernel.draw import locate
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.fields.reader import Flags, Reader
from rolloutstore.sampling.placement import UNBOUNDED, Geometry, Placement, place
from rolloutstore.store.read.contents import Contents
from rolloutstore.store.read.ids import expand_runs, find_ids


class Marks(NamedTuple):
    """The rows where a column is true or finite, at which `start_at` lets windows begin."""

    revision: str | None  # of the column
    ids: Indices  # -1 for an episode that was not read
    counts: Indices
    steps: Indices  # of all episodes, joined
    are_flags: bool  # if not, the column holds states, with NaN between them


def _find_marks(contents: Contents, name: str, usable: Flags, known: Marks | None) -> Marks:
    """Reads only the usable episodes that `known` does not cover."""
    view, nothing = contents.column(name), np.zeros(0, np.int64)
    if view.column.is_text:
        raise ArgumentError(f"start_at needs a column of flags or of states with NaN between, but {name!r} is text.")
    if known is None or known.revision != view.revision:
        is_states = view.column.dtype.kind == "f" and np.prod(view.column.shape) > 1
        known = Marks(view.revision, nothing, nothing, nothing, not is_states)
    before = find_ids(known.ids, contents.ids)
    unread = contents.lengths * (usable & (before < 0))
    found, done = [nothing], 0
    for piece in view.scan(unread):
        if known.are_flags and piece.dtype.kind == "f" and not ((piece == 0) | (piece == 1)).all():
            return _find_marks(contents, name, usable, Marks(view.revision, nothing, nothing, nothing, False))
        marked = piece != 0 if known.are_flags else np.isfinite(piece)
        found.append(done + np.flatnonzero(marked.reshape(len(piece), -1).all(axis=1)))
        done += len(piece)
    rows, origins = np.concatenate(found), np.cumsum(unread) - unread
    owners = locate(origins, rows)
    # The new episodes' marks go after the known ones', and each episode then picks its own.
    every = np.concatenate([known.steps, rows - origins[owners]])
    counts = np.concatenate([known.counts, np.bincount(owners, minlength=len(contents))])
    own = np.where(before >= 0, before, len(known.ids) + np.arange(len(contents)))
    steps = every[expand_runs((np.cumsum(counts) - counts)[own], counts[own])]
    return Marks(view.revision, np.where(usable, contents.ids, -1), counts[own], steps, known.are_flags)


class Survey:
    def __init__(self, contents: Contents, geometry: Geometry, readers: Sequence[Reader], known: Marks | None) -> None:
        self._contents, self._geometry, self._readers = contents, geometry, readers
        self._reaches, start_at = [reader.reach for reader in readers if reader.reach], geometry.start_at
        needed = [name for reader in readers for name in (*reader.columns, *reader.awaits)]
        self._present = {name: contents.has(name) for name in needed + ([] if start_at is None else [start_at])}
        self.usable = np.logical_and.reduce([np.ones(len(contents), bool), *self._present.values()])
        self.marks = None if start_at is None else _find_marks(contents, start_at, self.usable, known)
        self.step_bounds = np.append(0, np.cumsum(contents.lengths * self.usable))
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
        lengths = self._contents.lengths
        episodes = steps = np.zeros(0, np.int64)
        if self.marks:
            episodes, steps = np.repeat(np.arange(len(lengths)), self.marks.counts), self.marks.steps
        if self.joined is not None:  # one long episode
            lengths, latest = self.step_bounds[-1:], latest.max(keepdims=True)
            episodes, steps = 0 * episodes, steps + self.joined[episodes]
        return place(self._geometry, lengths, self._reaches, latest, (episodes, steps))

    def missing_column(self) -> str | None:
        for name, present in self._present.items():
            if not present.all():
                is_value = name in self._contents.schema.values
                other = f"filter by pc.field({name!r}).is_valid()" if is_value else "give fields without it"
                return (
                    f"The added column {name!r} is missing from {(~present).sum()} of {len(present)} episodes, which "
                    f"came later or were edited, and give no window. Run add_columns again to fill it in, or {other}."
                )
        return None

    def notes(self) -> list[str]:
        notes = []
        if empty := int((self.placement.counts == 0).sum()):
            notes.append(f"{empty} of {len(self._contents)} episodes give no window. {self._advice()}")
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
        return f"The longest episode has {self._contents.lengths.max()} steps. {self._advice()}"

    def _advice(self) -> str:
        geometry = self._geometry
        if geometry.padded:
            need = f"A window spans {geometry.span} steps"
        else:
            before = max([0, *(-reach.offset for reach in self._reaches)])
            after = max([geometry.span, *(reach.last(geometry.span) + 1 - reach.extra for reach in self._reaches)])
            need = f"A window and its fields need {before + after} steps"
        where = f" from a row that {geometry.start_at!r} marks" if self.marks else ""
        way_out = "" if geometry.pad is True else " Use a shorter window, pad=True or join=True."
        return f"{need}{where}.{way_out}"

    def _lost_to_next(self) -> str:
        return (
            f"{self._regardless_of_next.total - self.placement.total} windows are left out, since Next needs a final "
            "observation that was not stored and their episodes did not terminate."
        )
