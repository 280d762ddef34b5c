"""Runs a conversion's tasks on this machine's cores, a user's executor or a Dask cluster."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from rolloutstore.errors import ArgumentError, StorageError, missing_extra

_T = TypeVar("_T")
_REMOTE_WINDOW = 1024
_CONNECT_SECONDS = 30


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    count: int
    executor: Executor | None = None

    def batches(self, items: list[_T]) -> list[list[_T]]:
        """Enough to share out evenly, and large enough that small files do not cost a task each."""
        size = max(1, min(64, len(items) // (8 * self.count)))
        return [items[start : start + size] for start in range(0, len(items), size)]

    @contextmanager
    def results(self, function: Callable[..., _T], tasks: list[tuple[Any, ...]]) -> Iterator[Iterator[_T]]:
        """The results in order. On leaving, no task is running any more."""
        count = min(self.count, len(tasks))
        if self.executor is None and count <= 1:
            yield (function(*task) for task in tasks)
            return
        pending: deque[Future[_T]] = deque()
        executor = self.executor or _local_pool(count)
        try:
            yield _in_order(executor, function, tasks, pending, _REMOTE_WINDOW if self.executor else 4 * count)
        except BrokenExecutor as error:
            raise StorageError(
                "A worker process died, most likely for lack of memory. Run the same command again to resume, "
                "with fewer `workers` if it happens again."
            ) from error
        finally:
            if self.executor is None:
                executor.shutdown(cancel_futures=True)
            else:
                wait([future for future in pending if not future.cancel()])


def _in_order(
    executor: Executor,
    function: Callable[..., _T],
    tasks: Iterable[tuple[Any, ...]],
    pending: deque[Future[_T]],
    window: int,
) -> Iterator[_T]:
    for task in tasks:
        pending.append(executor.submit(function, *task))
        if len(pending) >= window:
            yield pending[0].result()
            pending.popleft()
    while pending:
        yield pending[0].result()
        pending.popleft()


def _local_pool(count: int) -> Executor:
    """Forked workers start at once, and unlike spawned ones do not run the user's script again.

    Where forking is unsafe or forbidden, threads stand in: decoding and compressing release the GIL.
    """
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(count)
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _follow_parent, (os.getpid(),))


def _follow_parent(parent: int) -> None:
    """A worker ends with a killed parent, and at once on Ctrl-C."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def chosen_workers(count: int | None, executor: Executor | None, scheduler: str | None) -> Iterator[Workers]:
    if executor is not None and not isinstance(executor, Executor):
        raise ArgumentError(
            f"executor must be a concurrent.futures.Executor, such as a Dask client's get_executor(), "
            f"not a {type(executor).__name__}."
        )
    if executor is not None and scheduler is not None:
        raise ArgumentError("Give executor or scheduler, not both.")
    if scheduler is None:
        yield Workers(count or core_count(), executor)
        return
    try:
        import distributed
    except ImportError as error:
        raise missing_extra("Converting on a Dask cluster", "dask") from error
    try:
        client: Any = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ArgumentError(f"No Dask scheduler answers at {scheduler!r} ({error}). Check the address.") from error
    with client:
        yield Workers(count or max(1, sum(client.nthreads().values())), client.get_executor(pure=False))
