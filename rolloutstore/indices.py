"""Arrays of positions and of episode ids."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def as_indices(values: NDArray[Any]) -> Indices:
    """C reads int64, and NumPy 1 on Windows makes int32 unless it is told otherwise."""
    return np.ascontiguousarray(values, np.int64)


@dataclass(frozen=True, eq=False)
class IdRuns:
    """A sequence of ids, kept as runs of consecutive ones."""

    firsts: Indices
    counts: Indices

    @classmethod
    def of(cls, ids: Indices) -> "IdRuns":
        starts = np.flatnonzero(np.diff(ids, prepend=-2) != 1)
        return cls(ids[starts], np.diff(starts, append=len(ids)))

    def ranges(self) -> list[range]:
        return [range(int(first), int(first + count)) for first, count in zip(self.firsts, self.counts, strict=True)]

    def expand(self) -> Indices:
        return expand_runs(self.firsts, self.counts)


def expand_runs(firsts: Indices, counts: Indices) -> Indices:
    """first, first + 1, ... for each run, joined."""
    joined: Indices = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return joined


def find_ids(known: Indices, wanted: Indices) -> Indices:
    """The position of each wanted id among the known ones, or -1."""
    if not len(known):
        return np.full(len(wanted), -1)
    order = np.argsort(known, kind="stable")  # quick for ids that are in order already
    positions = order[np.minimum(np.searchsorted(known[order], wanted), len(known) - 1)]
    return np.where(known[positions] == wanted, positions, -1)


def grouped(keys: NDArray[Any]) -> Iterator[tuple[Any, Indices]]:
    """Each distinct key, ascending, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)
