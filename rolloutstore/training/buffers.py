"""Reuses batch memory, since faulting in a fresh buffer costs about as much as filling it."""

import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WORTH_POOLING = 1 << 16
_ALIGNMENT = 64
_MAX_BUFFERS = 64


@dataclass(eq=False)
class _Buffer:
    memory: memoryview
    lease: "weakref.ref[NDArray[Any]]"


class BufferPool:
    """A buffer is free once its last array, view or tensor is gone. For use by one thread."""

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # the most recently used first, as it may still be in cache

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()  # a copied Loader needs none of this memory

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _WORTH_POOLING or dtype.hasobject:
            return np.empty(shape, dtype)
        free = [buffer for buffer in self._buffers if buffer.lease() is None]
        found = next((buffer for buffer in free if size <= len(buffer.memory) <= size + size // 2), None)
        memory = found.memory if found else _allocate(size)
        # Over a memoryview, this array is the base of every view of it, so it lives as long as any of them.
        lease = np.frombuffer(memory, dtype, count)
        # Sizes that keep missing, as with whole episodes, would otherwise pile up.
        dropped = found or (free[-1] if len(free) > 8 else None)
        others = [buffer for buffer in self._buffers if buffer is not dropped]
        self._buffers = [_Buffer(memory, weakref.ref(lease)), *others[: _MAX_BUFFERS - 1]]
        return lease.reshape(shape)


def _allocate(size: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory.data[skip : skip + size]
