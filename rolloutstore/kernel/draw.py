"""Index arithmetic for samplers, with whichever kernel runs."""

from itertools import pairwise

import numpy as np

from rolloutstore.indices import Floats, Indices, as_indices
from rolloutstore.kernel import backend, twin
from rolloutstore.kernel.twin import FAN, level_starts


def permute(indices: Indices, size: int, key: int) -> Indices:
    """Where a shuffle of range(size), chosen by the 64-bit key, sends each index."""
    result = np.array(indices, np.int64)
    (backend.native.permute if backend.is_native else twin.permute)(result, size, key)
    return result


def locate(bounds: Indices, indices: Indices) -> Indices:
    """The position of the last of the sorted bounds that is at most each index, or 0."""
    out = np.empty(indices.shape, np.int64)
    search = backend.native.locate if backend.is_native else twin.locate
    search(as_indices(bounds), as_indices(indices), out)
    return out


class SumTree:
    """Draws leaves in proportion to their weights. A draw and a change each cost O(log n)."""

    def __init__(self, weights: Floats) -> None:
        self.size = len(weights)
        starts = level_starts(self.size)
        memory = np.zeros(starts[-1] + FAN)
        skip = -memory.ctypes.data % 64 // 8  # a group of siblings fills one cache line
        self._nodes = memory[skip : skip + starts[-1]]
        self.weights = self._nodes[: self.size]
        self.weights[:] = weights
        for below, above in pairwise(starts[:-1]):
            groups = self._nodes[below:above].reshape(-1, FAN)
            for child in range(FAN):  # in the order in which `set` adds them
                self._nodes[above : above + len(groups)] += groups[:, child]

    @property
    def total(self) -> float:
        return float(sum(self._nodes[-FAN:].tolist()))

    def set(self, leaves: Indices, weights: Floats) -> None:
        """Of repeated leaves the last one counts."""
        change = backend.native.tree_set if backend.is_native else twin.tree_set
        change(self._nodes, self.size, as_indices(leaves), weights)

    def draw(self, fractions: Floats) -> Indices:
        """A leaf for each number in [0, 1). Overwrites `fractions`. The total must be positive."""
        out = np.empty(len(fractions), np.int64)
        draw = backend.native.tree_draw if backend.is_native else twin.tree_draw
        draw(self._nodes, self.size, fractions, out)
        return out
