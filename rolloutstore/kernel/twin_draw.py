"""c/draw.c in NumPy, with the same arguments and the same results to the bit."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rolloutstore.kernel.source import Indices

Floats = NDArray[np.float64]
FAN = 8
_ROUNDS = 4
_MIN_BITS = 8


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """32 well-mixed bits for each value."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)


def permute(indices: Indices, size: int, key: int, /) -> None:
    bits = max(_MIN_BITS, (size - 1).bit_length())
    low_size, high_size = np.uint64(1 << bits // 2), np.uint64(1 << bits - bits // 2)
    keys = [np.uint64((key + (round_ << 40)) % 2**64) for round_ in range(_ROUNDS)]
    waiting = np.arange(len(indices))
    while len(waiting):
        high, low = np.divmod(indices[waiting].astype(np.uint64), low_size)
        for round_ in range(0, _ROUNDS, 2):
            high = (high + scramble(low + keys[round_])) % high_size
            low = (low + scramble(high + keys[round_ + 1])) % low_size
        indices[waiting] = high * low_size + low
        waiting = waiting[indices[waiting] >= size]


def locate(bounds: Indices, indices: Indices, out: Indices, /) -> None:
    out[...] = np.maximum(np.searchsorted(bounds, indices, "right") - 1, 0)


def level_starts(leaves: int) -> list[int]:
    """Where each level of a sum tree begins, from the leaves up, and last the tree's size."""
    starts = [0]
    while True:
        leaves = -(-leaves // FAN)
        starts.append(starts[-1] + leaves * FAN)
        if leaves <= 1:
            return starts


def _levels(tree: Floats, leaves: int) -> list[Floats]:
    return [level.reshape(-1, FAN) for level in np.split(tree, level_starts(leaves)[1:-1])]


def tree_set(tree: Floats, leaves: int, indices: Indices, values: Floats, /) -> None:
    tree[indices] = values
    levels = _levels(tree, leaves)
    for below, above in pairwise(levels):
        indices = np.unique(indices // FAN)
        above.flat[indices] = below[indices].cumsum(axis=1)[:, -1]


def tree_draw(tree: Floats, leaves: int, fractions: Floats, out: Indices, /) -> None:
    levels = _levels(tree, leaves)
    fractions *= levels[-1].cumsum()[-1]
    out[:] = 0
    for level in reversed(levels):
        groups = level[out]
        before = np.concatenate([np.zeros((len(out), 1)), groups[:, :-1].cumsum(axis=1)], axis=1)
        child = (np.arange(FAN) * ((before <= fractions[:, None]) & (groups > 0))).max(axis=1)
        fractions -= before[np.arange(len(out)), child]
        out[:] = out * FAN + child
