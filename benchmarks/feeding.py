"""What the peers share: drawing windows, and filling reused buffers on every core.

A peer stores only the frames in its own format. It gets the narrow columns from arrays in RAM, its best case.
"""

import itertools
import math
import mmap
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from benchmarks.data import CORES, Array, Columns, Data
from benchmarks.work import ALPHA, BETA, Batch, Job

# Fills out[i] with the frames from rows[i] on.
Reader = Callable[[list[int], Array], None]


def write_frames(data: Data, write: Callable[[int, Array], None], *, in_order: bool = False) -> None:
    """Calls `write(first_row, frames)` for each episode, on every core unless `in_order`."""

    def load(number: int) -> tuple[int, Array]:
        return int(data.bounds[number]), data.episode(number)["obs"]

    with ThreadPoolExecutor(CORES) as pool:
        if in_order:
            for row, frames in pool.map(load, range(data.count)):
                write(row, frames)
        else:
            list(pool.map(lambda number: write(*load(number)), range(data.count)))


class Draws:
    """Shuffled windows, as their first rows. With priorities, each draw is followed by an update."""

    def __init__(self, job: Job) -> None:
        self._starts = job.data.window_starts(job.work.length, job.work.stride)
        self._random, self._size = np.random.default_rng(job.seed), job.work.batch
        self._weights = np.ones(len(self._starts)) if job.work.prioritized else None
        self._updates = itertools.cycle(job.new_priorities())

    def next(self) -> Columns:
        if self._weights is None:
            return {"_row": self._starts.take(self._random.integers(len(self._starts), size=self._size))}
        chosen = self._random.choice(len(self._starts), self._size, p=self._weights / self._weights.sum())
        weights = self._weights[chosen]
        self._weights[chosen] = next(self._updates) ** ALPHA
        return {"_row": self._starts[chosen], "_weight": (weights.min() / weights) ** BETA}


class _Filler:
    """Each thread or process opens its own reader."""

    def __init__(self, job: Job, open_reader: Callable[[], Reader], buffers: int, shared: bool) -> None:
        self._job, self._open, self._local = job, open_reader, threading.local()
        work, frame = job.work, job.data.frame_shape
        frame = (frame[-1], *frame[:-1]) if work.as_float else frame
        shape = (buffers, work.batch, work.length, *([work.stack] if work.stack else []), *frame)
        dtype = np.dtype(np.float32 if work.as_float else np.uint8)
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize) if shared else None
        self.buffers = np.ndarray(shape, dtype, memory)

    def fill(self, buffer: int, first: int, rows: list[int]) -> None:
        data, work, local = self._job.data, self._job.work, self._local
        if not hasattr(local, "read"):
            local.read = self._open()
            local.frames = np.empty((1, work.length + (work.stack or 1) - 1, *data.frame_shape), np.uint8)
        out = self.buffers[buffer, first : first + len(rows)]
        if work.as_float:
            for row, window in zip(rows, out, strict=True):
                local.read([row], local.frames)
                np.multiply(np.moveaxis(local.frames[0], -1, 1), np.float32(1 / 255), out=window)
        elif work.stack:
            back = np.arange(work.length)[:, None] + np.arange(1 - work.stack, 1)
            for row, window in zip(rows, out, strict=True):
                history = min(work.stack - 1, row - int(data.bounds[data.episodes_of(row)]))
                local.read([row - history], local.frames[:, : history + work.length])
                local.frames[0].take(back + history, axis=0, out=window, mode="clip")
        else:
            local.read(rows, out)


def frame_batches(job: Job, open_reader: Callable[[], Reader], cores: str) -> Iterator[Batch]:
    """`cores` is "one thread"; "threads" or "processes", which split a batch; or "threads ahead", a batch each."""
    filler = _Filler(job, open_reader, CORES + 1 if cores == "threads ahead" else 1, shared=cores == "processes")
    narrow = {name: job.data.rows(name, np.arange(job.data.steps)) for name in job.data.truth if name != "obs"}
    steps, size = np.arange(job.work.length), job.work.batch
    if cores == "threads ahead":
        filled = _ahead(filler, Draws(job))
    else:
        share = size if cores == "one thread" else -(-size // CORES)
        worker = multiprocessing.get_context("fork").Process if cores == "processes" else threading.Thread
        filled = _split(filler, Draws(job), range(0, size, share), worker)
    with closing(filled):
        for draw, buffer in filled:
            rows = draw["_row"][:, None] + steps
            arrays = {**draw, "obs": filler.buffers[buffer], **{n: c.take(rows, axis=0) for n, c in narrow.items()}}
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}


def _split(filler: _Filler, draws: Draws, parts: range, worker: Callable[..., Any]) -> Iterator[tuple[Columns, int]]:
    """The caller fills the first part. Plain pipes, since an executor's own thread would wait for the caller's GIL."""
    pipes = {}
    for first in parts[1:]:
        pipes[first], theirs = multiprocessing.Pipe()
        worker(target=_serve, args=(filler, first, theirs), daemon=True).start()
    try:
        while True:
            draw = draws.next()
            rows = draw["_row"].tolist()
            for first, pipe in pipes.items():
                pipe.send(rows[first : first + parts.step])
            filler.fill(0, 0, rows[: parts.step])
            for pipe in pipes.values():
                if error := pipe.recv():
                    raise RuntimeError(error)
            yield draw, 0
    finally:
        for pipe in pipes.values():
            pipe.send(None)


def _serve(filler: _Filler, first: int, pipe: Connection) -> None:
    while rows := pipe.recv():
        try:
            pipe.send(filler.fill(0, first, rows))
        except Exception as error:
            pipe.send(repr(error))


def _ahead(filler: _Filler, draws: Draws) -> Iterator[tuple[Columns, int]]:
    def fill(draw: Columns, buffer: int) -> tuple[Columns, int]:
        filler.fill(buffer, 0, draw["_row"].tolist())
        return draw, buffer

    return in_turn(fill, ((draws.next(), buffer) for buffer in itertools.cycle(range(CORES + 1))), "threads ahead")


def in_turn(function: Callable[..., Any], arguments: Iterator[tuple[Any, ...]], cores: str) -> Iterator[Any]:
    """The results in order. With "threads ahead", a call runs on each core while the caller holds the last result."""
    if cores == "one thread":
        yield from itertools.starmap(function, arguments)
    waiting = deque()
    with ThreadPoolExecutor(CORES) as pool:
        for call in arguments:
            waiting.append(pool.submit(function, *call))
            if len(waiting) > CORES:
                yield waiting.popleft().result()
