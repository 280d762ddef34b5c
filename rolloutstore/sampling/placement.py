"""Where windows start: the arithmetic of length, stride, padding and `starts`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from rolloutstore.arguments import keep_whole_numbers, whole_number
from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Indices, expand_runs
from rolloutstore.kernel.draw import locate

UNBOUNDED = 1 << 60


@dataclass(frozen=True)
class Geometry:
    length: int | None
    burn_in: int
    lookahead: int
    stride: int
    pad: bool | tuple[int, int]
    start_at: str | None
    starts: Literal["first", "last", "ends"] | None
    join: bool

    def __post_init__(self) -> None:
        keep_whole_numbers(self, length=1, burn_in=0, lookahead=0, stride=1, optional=("length",))
        given: object = self.pad
        if isinstance(given, np.generic | np.ndarray):
            object.__setattr__(self, "pad", given.tolist())
        if not isinstance(self.pad, bool):
            if not isinstance(self.pad, tuple | list) or len(self.pad) != 2:
                raise ArgumentError(f"pad must be True, False or (before, after), not {self.pad!r}.")
            object.__setattr__(self, "pad", tuple(whole_number("Each of pad", side, 0) for side in self.pad))
        if self.starts not in (None, "first", "last", "ends"):
            raise ArgumentError(f"starts must be 'first', 'last' or 'ends', not {self.starts!r}.")
        if self.starts and self.start_at is not None:
            raise ArgumentError("starts and start_at both say where windows begin. Give one.")
        if self.length is None and (self.starts or self.start_at is not None or self.join):
            raise ArgumentError("length=None serves whole episodes, so it takes no starts, start_at or join.")

    @property
    def span(self) -> int:
        """For whole episodes, that of the shortest possible window."""
        return self.burn_in + (self.length or 1) + self.lookahead

    @property
    def padded(self) -> bool:
        return self.pad is not False or self.length is None


class RowRange(NamedTuple):
    """A field's rows, counted from `_start`. An episode of T steps has `T + extra` of them."""

    offset: int
    rows: int | None
    every: int
    extra: int

    @property
    def grid(self) -> tuple[int, int | None, int]:
        return self[:3]

    def last(self, span: int) -> int:
        return self.offset + ((self.rows or span) - 1) * self.every


class Placement:
    """Numbers the windows by episode, then start. Evenly spaced ones take no memory each."""

    def __init__(self, counts: Indices, first: int, stride: int) -> None:
        self.counts, self._first, self._stride = counts, first, stride
        self.bounds = np.concatenate([[0], np.cumsum(counts)])
        self.total = int(self.bounds[-1])
        self._origins = first - self.bounds[:-1] * stride

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Each window's episode position and start."""
        episodes = locate(self.bounds, indices)
        return episodes, self._origins.take(episodes) + (indices if self._stride == 1 else indices * self._stride)

    def find(self, episodes: Indices, starts: Indices) -> Indices:
        """The inverse of `locate`, and -1 where there is no such window."""
        ranks = starts - self._first
        if self._stride > 1:
            ranks = np.where(ranks % self._stride, -1, ranks // self._stride)
        exists = ranks.view(np.uint64) < self.counts.take(episodes).view(np.uint64)  # unsigned, so not below 0
        return np.where(exists, self.bounds.take(episodes) + ranks, -1)


class ListedPlacement(Placement):
    def __init__(self, episode_count: int, episodes: Indices, starts: Indices) -> None:
        super().__init__(np.bincount(episodes, minlength=episode_count), 0, 1)
        self._lowest = int(starts.min(initial=0))
        self._room = int(starts.max(initial=0)) - self._lowest + 1
        self._keys = episodes * self._room + starts - self._lowest

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        episodes, starts = np.divmod(self._keys.take(indices), self._room)
        return episodes, starts + self._lowest

    def find(self, episodes: Indices, starts: Indices) -> Indices:
        found = locate(self._keys, episodes * self._room + starts - self._lowest)
        there = self.locate(found)
        return np.where((there[0] == episodes) & (there[1] == starts), found, -1)


def place(
    geometry: Geometry,
    lengths: Indices,
    row_ranges: Sequence[RowRange],
    latest: Indices,
    marked: tuple[Indices, Indices],
) -> Placement:
    """No window starts after its episode's `latest`. `marked` has the episodes and steps that `start_at` marks."""
    earliest, fitting = _allowed_starts(geometry, lengths, row_ranges)
    latest = np.minimum(latest, fitting)
    if geometry.length is not None and geometry.padded:  # every window has a step to learn
        latest = np.minimum(latest, lengths - 1 - geometry.burn_in)
        too_early = max(0, -(geometry.burn_in + geometry.length - 1) - earliest)
        step = 1 if geometry.starts or geometry.start_at is not None else geometry.stride
        earliest += -(-too_early // step) * step
    episodes = np.arange(len(lengths))
    if geometry.length is None:
        return Placement((latest >= 0).astype(np.int64), 0, 1)
    if geometry.starts:
        last = lengths - geometry.span
        both = {"first": [0 * last], "last": [last], "ends": [np.minimum(last, 0), np.maximum(last, 0)]}
        starts = np.stack(both[geometry.starts], axis=1)
        distinct = np.diff(starts, prepend=-UNBOUNDED) > 0
        episodes, starts = np.broadcast_to(episodes[:, None], starts.shape)[distinct], starts[distinct]
    elif geometry.start_at is not None:
        counts = np.bincount(marked[0], minlength=len(lengths))
        chosen = expand_runs(0 * counts, counts) % geometry.stride == 0
        episodes, starts = marked[0][chosen], marked[1][chosen]
    else:
        first = earliest if geometry.padded else -(-earliest // geometry.stride) * geometry.stride
        return Placement(np.maximum((latest - first) // geometry.stride + 1, 0), first, geometry.stride)
    allowed = (starts >= earliest) & (starts <= latest[episodes])
    return ListedPlacement(len(lengths), episodes[allowed], starts[allowed])


def _allowed_starts(geometry: Geometry, lengths: Indices, row_ranges: Sequence[RowRange]) -> tuple[int, Indices]:
    span = geometry.span
    if geometry.length is None:
        return 0, lengths - span
    if isinstance(geometry.pad, tuple):
        return -geometry.pad[0], lengths + geometry.pad[1] - span
    if geometry.pad and (geometry.starts or geometry.start_at is not None):
        return -UNBOUNDED, lengths - 1
    if geometry.pad:
        return -geometry.burn_in, lengths - 1 - geometry.burn_in
    before, after = steps_needed(geometry, row_ranges)
    return before, lengths - after


def steps_needed(geometry: Geometry, row_ranges: Sequence[RowRange]) -> tuple[int, int]:
    """By an unpadded window: before its start, and from there on. Joined episodes leave no room for final rows."""
    ends = [row_range.last(geometry.span) + 1 - (0 if geometry.join else row_range.extra) for row_range in row_ranges]
    return max([0, *(-row_range.offset for row_range in row_ranges)]), max([geometry.span, *ends])
