"""Fills batches ahead of their use, on threads. Small batches are filled many at a time, large ones in parts."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rolloutstore.sampling.schedule import Schedule
from rolloutstore.training.tensors import Delivery

# Measured with benchmarks/: handing work to a thread has to be small beside the work.
_GROUP_BYTES = 1 << 24
_GROUP_WINDOWS = 1 << 15
_PART_BYTES = 1 << 22
_THREAD_BYTES = 1 << 18
_THREAD_NAME = "rolloutstore-loader"


class _Group(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    shape: tuple[int, ...]
    waits: list[Callable[[], None]]  # each finishes a part, or raises what its thread raised


class Prefetcher:
    """Gives the batches of one epoch from one position on."""

    def __init__(
        self, schedule: Schedule, delivery: Delivery, threads: int, prefetch: int, epoch: int, position: int
    ) -> None:
        self._schedule, self._delivery, self._threads = schedule, delivery, threads
        self._epoch, self._next = epoch, position
        self._ahead = prefetch if schedule.max_ahead is None else min(prefetch, schedule.max_ahead)
        self._queue: deque[_Group] = deque()
        self._pool: ThreadPoolExecutor | None = None
        self._pid = os.getpid()
        windows = schedule.served()
        self._is_random = any(reader.is_random for reader in windows._readers)
        self._span = windows._geometry.span
        self._outputs = windows._outputs(self._span)
        # A batch's noise and a whole episode's padding must not depend on its neighbours.
        self._groups = schedule.can_group and not self._is_random and windows._geometry.length is not None
        window_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._outputs.values())
        self._most = max(1, min(_GROUP_BYTES // window_bytes, _GROUP_WINDOWS) // schedule.run.batch_size)
        self._count = 1  # grows, so that the first batch comes quickly

    @property
    def is_ours(self) -> bool:
        """False in a forked child, where the threads are gone."""
        return self._pid == os.getpid()

    def take(self) -> Iterator[dict[str, Any]]:
        """The next one or more batches."""
        end = self._schedule.batches
        while len(self._queue) <= self._ahead and (end is None or self._next < end):
            self._queue.append(self._start())
        arrays, shape, waits = self._queue.popleft()
        for wait in waits:
            wait()
        columns = [self._delivery.batches(array, shape) for array in arrays.values()]
        return map(dict, map(partial(zip, tuple(arrays)), zip(*columns, strict=True)))

    def close(self) -> None:
        if self._pool and self.is_ours:
            # The garbage collector may close an abandoned iterator on any thread, and none can join itself.
            self._pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)

    def _start(self) -> _Group:
        schedule, position, count = self._schedule, self._next, 1
        if self._groups:
            full = schedule.full_batches
            count = self._count if full is None else max(1, min(self._count, full - position))
            self._count = min(4 * self._count, self._most)
        draw = schedule.draw(self._epoch, position, count)
        self._next += count
        span = max(windows._span(indices) for windows, indices in draw.pieces)
        outputs = self._outputs if span == self._span else schedule.served()._outputs(span)
        total = count * math.prod(draw.shape)
        arrays = {name: self._delivery.allocate((total, *shape), dtype) for name, (shape, dtype) in outputs.items()}
        size = sum(array.nbytes for array in arrays.values())
        # Splitting pays only for threads that the batches ahead would leave idle.
        idle = -(-self._threads // max(1, self._ahead))
        parts = 1 if self._is_random else max(1, min(idle, size // _PART_BYTES))
        step, done, waits = -(-total // parts), 0, []
        for windows, indices in draw.pieces:
            for start in range(0, len(indices), step):
                part = indices[start : start + step]
                out = arrays if len(part) == total else {n: a[done : done + len(part)] for n, a in arrays.items()}
                noise = schedule.run.generator("noise", self._epoch, position, done) if self._is_random else None
                fill = partial(windows._fill, part, span, out, noise)
                waits.append(self._submit(fill) if self._threads and size >= _THREAD_BYTES else fill)
                done += len(part)
        return _Group(arrays, draw.shape, waits)

    def _submit(self, fill: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(self._threads, _THREAD_NAME)
        return self._pool.submit(fill).result
