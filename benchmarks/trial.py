"""Runs one measurement in a process of its own, and watches its memory from outside."""

import importlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.data import CORES, Data, files_under
from benchmarks.work import Job, check

Result = dict[str, Any]
_TIMEOUT_SECONDS = 900
_RING = 6
_parent: Connection


class TrialError(Exception):
    pass


def preload(modules: list[str]) -> None:
    """Imports once what the trials need. Any module that is missing or broken fails later, in its own trial."""
    working = []
    for module in modules:
        with suppress(Exception):
            working.append(importlib.import_module(module).__name__)
    multiprocessing.set_forkserver_preload([__name__, *working])


def run(function: Callable[..., Result], *arguments: Any, fresh: bool = False) -> Result:
    """`fresh` starts a new interpreter, which has imported only NumPy and torch."""
    context = multiprocessing.get_context("spawn" if fresh else "forkserver")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        result = _watch(ours, process.pid)
        process.join(10)
        return result
    except EOFError:
        process.join()
        raise TrialError(f"its process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()


def _watch(child: Connection, pid: int) -> Result:
    deadline, pause = time.monotonic() + _TIMEOUT_SECONDS, 0.01
    watching, base, peak = False, 0, 0
    while time.monotonic() < deadline:
        has_message = child.poll(pause)
        if watching:
            began = time.process_time()
            peak = max(peak, _private_bytes(pid))
            pause = max(0.01, 100 * (time.process_time() - began))  # so that watching takes 1% of a core
        if has_message:
            kind, value = child.recv()
            if kind == "error":
                raise TrialError(value)
            if kind == "result":
                return {**value, "private_bytes": max(0, peak - base)}
            watching = kind == "start"
            if watching:
                base = peak = _private_bytes(pid)
            child.send(None)
    raise TrialError(f"it did not finish in {_TIMEOUT_SECONDS} s")


def _private_bytes(pid: int) -> int:
    """What the page cache cannot take back: anonymous and shared memory, and what workers do not share."""
    total = _field(f"/proc/{pid}/status", "RssAnon|RssShmem")
    return 1024 * (total + sum(_field(f"/proc/{child}/smaps_rollup", "Private_Dirty") for child in _descendants(pid)))


def _descendants(pid: int) -> list[int]:
    found = []
    with suppress(OSError):  # a thread or process may end at any moment
        for file in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, file.read_text().split()):
                found += [child, *_descendants(child)]
    return found


def _field(file: str, names: str) -> int:
    try:
        return sum(map(int, re.findall(rf"^(?:{names}):\s+(\d+)", Path(file).read_text(), re.MULTILINE)))
    except OSError:
        return 0


def _serve(parent: Connection, function: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
    global _parent
    _parent = parent
    multiprocessing.set_start_method(None, force=True)  # as in a user's own program
    try:
        parent.send(("result", function(*arguments)))
    except ModuleNotFoundError as error:
        parent.send(("error", f"not installed: {error.name}"))
    except Exception as error:
        parent.send(("error", f"{type(error).__name__}: {error}"))


@contextmanager
def _watched() -> Iterator[None]:
    _parent.send(("start", None))
    _parent.recv()
    yield
    _parent.send(("stop", None))
    _parent.recv()


def build(module: str, data: Data, folder: Path, layout: dict[str, Any]) -> Result:
    contender = importlib.import_module(module)
    folder.mkdir(parents=True)
    with _watched():
        began = time.perf_counter()
        contender.build(data, folder, **layout)
        seconds = time.perf_counter() - began
    os.sync()  # or writing back would slow the next trial, and dirty pages could not be dropped
    return {"seconds": seconds, "bytes": sum(map(os.path.getsize, files_under(folder)))}


def read_warm(module: str, job: Job, mode: dict[str, Any], warm_up: float, seconds: float, fresh: bool) -> Result:
    """The sustained rate. In a fresh process, memory includes what importing the contender takes."""
    if not fresh:
        importlib.import_module(module)
    with _watched():
        contender = importlib.import_module(module)
        began = time.perf_counter()
        batches = contender.batches(job, **mode)
        next(batches)
        first = time.perf_counter() - began
        count, elapsed = _take(batches, 1, warm_up)
        # A ring of large buffers is slow until each has been used once.
        while count < _RING and elapsed < 3 * warm_up:
            count, elapsed = count + 1, elapsed + _take(batches, 1, 0)[1]
        count, elapsed = _take(batches, max(2, CORES), seconds)  # workers deliver in bursts, a batch each
    with closing(batches):
        check(job, next(batches))
    return {"batches_per_second": count / elapsed, "first_batch_seconds": first}


def read_cold(module: str, job: Job, mode: dict[str, Any], limit: float) -> Result:
    """The rate from opening until half as many rows are read as the data has, after which it is no longer cold."""
    contender = importlib.import_module(module)
    wanted = max(2, job.data.steps // (2 * job.work.batch * job.work.length))
    with _watched():
        began = time.perf_counter()
        batches = contender.batches(job, **mode)
        next(batches)
        first = elapsed = time.perf_counter() - began
        count = 1
        while count < wanted and elapsed < first + limit:
            next(batches)
            count, elapsed = count + 1, time.perf_counter() - began
    with closing(batches):
        check(job, next(batches))
    return {"batches_per_second": count / elapsed, "first_batch_seconds": first}


def _take(batches: Iterator[Any], least: int, seconds: float) -> tuple[int, float]:
    clock = time.perf_counter
    began = clock()
    for count, _ in enumerate(batches, 1):
        if clock() - began >= seconds and count >= least:
            return count, clock() - began
    raise TrialError("it ran out of batches")


def call(module: str, function: str, *arguments: Any) -> Result:
    return getattr(importlib.import_module(module), function)(*arguments) or {}
