"""Fills batches ahead of their use, on threads. Small batches are filled many at a time, large ones in parts."""

import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.codec_choice import has_encoded_frames
from rolloutstore.remote.threads import StoppablePool
from rolloutstore.sampling.fields.reader import Noise, Outputs, Reader
from rolloutstore.sampling.schedule import Draw, Schedule
from rolloutstore.sampling.source import WindowSource

_WORTH_POOLING = 1 << 16
_ALIGNMENT = 64
_MAX_BUFFERS = 64


class NumpyOutput:
    """Hands batches over as they are read. devices.TorchOutput has the same methods."""

    generator = staticmethod(np.random.default_rng)  # what a transform gets, from a seed

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        """Memory of a special kind, if it needs that."""
        return None

    def batches(self, array: NDArray[Any], shape: tuple[int, ...]) -> Iterable[Any]:
        """Cuts an array into batches whose leading axes are `shape`."""
        return array.reshape(len(array) // math.prod(shape), *shape, *array.shape[1:])

    def saved(self, state: Any) -> Any:
        return state


class _Buffer(NamedTuple):
    memory: memoryview
    user: "weakref.ref[NDArray[Any]]"


class BufferPool:
    """Faulting in fresh memory costs about as much as filling it. For use by one thread.

    A buffer is free once its last array, view or tensor is gone.
    """

    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []  # the most recently used first, as it may still be in cache

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferPool, ()  # a copied Loader needs none of this memory

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        count = math.prod(shape)
        size = count * dtype.itemsize
        if size < _WORTH_POOLING or dtype.hasobject:
            return np.empty(shape, dtype)
        free = [buffer for buffer in self._buffers if buffer.user() is None]
        found = next((buffer for buffer in free if size <= len(buffer.memory) <= size + size // 2), None)
        memory = found.memory if found else _allocate(size)
        # Over a memoryview, this array is the base of every view of it, so it lives as long as any of them.
        array = np.frombuffer(memory, dtype, count)
        # Whole episodes need ever new sizes, so free buffers must not pile up.
        dropped = found or (free[-1] if len(free) > 8 else None)
        others = [buffer for buffer in self._buffers if buffer is not dropped]
        self._buffers = [_Buffer(memory, weakref.ref(array)), *others[: _MAX_BUFFERS - 1]]
        return array.reshape(shape)


def _allocate(size: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages
    skip = -memory.ctypes.data % _ALIGNMENT
    return memory.data[skip : skip + size]


# Measured with benchmarks/: handing work to a thread has to be small beside the work.
_GROUP_BYTES = 1 << 25
_GROUP_WINDOWS = 1 << 15
_PART_BYTES = 1 << 22
_THREAD_BYTES = 1 << 18
_DECODING_COST = 16  # a byte of JPEG or video frames takes as long as serving this many others
_THREAD_NAME = "rolloutstore-loader"


class _Group(NamedTuple):
    arrays: dict[str, NDArray[Any]]
    draw: Draw
    waits: list[Callable[[], None]]  # each finishes a part, or raises what its thread raised


class Prefetcher:
    """Gives the batches of one epoch from one position on."""

    def __init__(
        self, schedule: Schedule, output: Any, buffers: BufferPool, threads: int, ahead: int, epoch: int, start: int
    ) -> None:
        self._schedule, self._output, self._buffers, self._threads = schedule, output, buffers, threads
        self._epoch, self._next = epoch, start
        self._ahead = ahead if schedule.max_ahead is None else min(ahead, schedule.max_ahead)
        self._queue: deque[_Group] = deque()
        self._pool: StoppablePool | None = None
        self._pid = os.getpid()
        self._outputs: dict[int, Outputs] = {}  # by span
        self._decoding = _Decoding([], 0)
        self._key = schedule.noise_key(epoch)
        self._most = 1  # batches in the next group; it grows, so that the first batch comes quickly

    @property
    def is_ours(self) -> bool:
        """False in a forked child, where the threads are gone."""
        return self._pid == os.getpid()

    def take(self) -> Iterator[dict[str, Any]] | None:
        """The next one or more batches, if there are any."""
        while len(self._queue) <= self._ahead and not self._schedule.is_over(self._epoch, self._next):
            self._queue.append(self._start())
        if not self._queue:
            return None
        arrays, draw, waits = self._queue.popleft()
        for wait in waits:
            wait()
        if draw.on_delivery:
            arrays = {**arrays, **draw.on_delivery()}
        columns = [self._batches_of(draw, name, array) for name, array in arrays.items()]
        return map(dict, map(partial(zip, tuple(arrays)), zip(*columns, strict=True)))

    def _batches_of(self, draw: Draw, name: str, array: NDArray[Any]) -> Iterable[Any]:
        if (reader := draw.mixture.padded_late.get(name)) is None:
            batches: Iterable[Any] = self._output.batches(array, draw.shape)
            return batches
        padded = map(reader.pad_batch, np.split(array, draw.batches))
        return (batch for rows in padded for batch in self._output.batches(rows, draw.shape))

    def close(self) -> None:
        if self._pool and self.is_ours:
            # The garbage collector may close an abandoned iterator on any thread, and none can join itself.
            self._pool.shutdown(wait=not threading.current_thread().name.startswith(_THREAD_NAME), cancel_futures=True)

    def _start(self) -> _Group:
        settings, position = self._schedule.settings, self._next
        draw = self._schedule.draw(self._epoch, position, self._most)
        self._next += draw.batches
        served, total = draw.mixture, draw.batches * math.prod(draw.shape)
        span = served.span(draw.indices)
        if span not in self._outputs:
            self._outputs = {span: served.outputs(span)}
            self._decoding = _Decoding(self._schedule.sources(), span)
        decoding = self._decoding.bytes_a_window()
        arrays = {name: self._allocate((total, *shape), dtype) for name, (shape, dtype) in self._outputs[span].items()}
        size = sum(array.nbytes for array in arrays.values()) + total * decoding * _DECODING_COST
        if not served.needs_whole_batch and served.geometry.length:  # or the padding would depend on other batches
            windows = served.group_scale * min(_GROUP_BYTES * total // size, _GROUP_WINDOWS)
            self._most = max(1, min(4 * self._most, windows // settings.batch_size))
        # Unless decoding is slow, splitting pays only for threads that the batches ahead would leave idle.
        idle = self._threads if decoding else -(-self._threads // max(1, self._ahead))
        parts = 1 if served.needs_whole_batch else max(1, min(idle, size // _PART_BYTES))
        step, waits = -(-total // parts), []
        before = position * settings.batch_size * math.prod(draw.shape[1:])
        for start in range(0, total, step):
            part = slice(start, start + step)
            out = arrays if parts == 1 else {name: array[part] for name, array in arrays.items()}
            fill = partial(
                served.fill, draw.indices[part], span, out, Noise(self._key, before + start, (position, start))
            )
            waits.append(self._submit(fill) if self._threads and size >= _THREAD_BYTES else fill)
        return _Group(arrays, draw, waits)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        array = self._output.allocate(shape, dtype)
        return self._buffers.array(shape, dtype) if array is None else array

    def _submit(self, fill: Callable[[], None]) -> Callable[[], None]:
        if self._pool is None:
            self._pool = StoppablePool(self._threads, _THREAD_NAME)
        return self._pool.submit(fill).result


class _Decoding:
    """How much JPEG or video a window decodes, which `resize` can make far more than it serves."""

    def __init__(self, sources: list[WindowSource], span: int) -> None:
        each = [list(_encoded_bytes(windows, span)) for windows in sources]
        self._readers = [reader for found in each for reader, _ in found]
        self._bytes = max((sum(size for _, size in found) for found in each), default=0)
        self._counts, self._is_cached = self._counts_now(), False

    def _counts_now(self) -> tuple[int, int]:
        return sum(r.served_bytes for r in self._readers), sum(r.decoded_bytes for r in self._readers)

    def bytes_a_window(self) -> int:
        """0 if the frame cache had all of the latest frames."""
        if self._bytes and (counts := self._counts_now())[0] != self._counts[0]:
            self._counts, self._is_cached = counts, counts[1] == self._counts[1]
        return 0 if self._is_cached else self._bytes


def _encoded_bytes(windows: WindowSource, span: int) -> Iterator[tuple[Reader, int]]:
    snapshot = windows.snapshot
    entries = snapshot.entry(0), snapshot.entry(len(snapshot) - 1)
    for reader in windows.readers:
        for name in reader.columns:
            if any(name in entry.columns and has_encoded_frames(entry.columns[name]) for entry in entries):
                rows = (reader.row_range.rows or span) if reader.row_range else 1
                yield reader, rows * snapshot.schema.columns[name].row_bytes
