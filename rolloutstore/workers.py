"""Runs tasks on this machine's cores, a user's executor or a Dask cluster."""

import multiprocessing
import os
import pickle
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
from rolloutstore.platform import usable_cores

_T = TypeVar("_T")
_REMOTE_WINDOW = 1024
_CONNECT_SECONDS = 30
_functions: dict[int, Callable[..., Any]] = {}


class _Inherited:
    """A function that forked workers find in their own memory, since a lambda or a closure does not pickle."""

    def __init__(self, key: int) -> None:
        self._key = key

    def __call__(self, *arguments: Any) -> Any:
        return _functions[self._key](*arguments)


@dataclass(frozen=True)
class Workers:
    """`count` local workers, or those of `executor`.

    with chosen_workers(None, None, None) as workers, workers.results(pow, [(2, 3), (3, 2)]) as results:
        assert list(results) == [8, 9]
    """

    count: int
    executor: Executor | None = None

    @contextmanager
    def carrying(self, function: Callable[..., _T]) -> Iterator[Callable[..., _T]]:
        """The user's function in a form that reaches the workers."""
        if self.executor is not None:
            yield function
            return
        key = id(token := object())
        _functions[key] = function
        try:
            yield _Inherited(key)
        finally:
            del _functions[key], token

    def batches(self, items: list[_T]) -> list[list[_T]]:
        """Enough to share out evenly, and large enough that small items do not cost a task each."""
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
        except pickle.PicklingError as error:
            raise ArgumentError(
                f"The executor cannot send your function to its workers ({error}). Define it in a module."
            ) from error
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
    # PyAV 18 keeps a converter with threads of its own for each thread that has used it. A forked child would wait
    # for those forever, so they are dropped here, and PyAV makes new ones as it needs them.
    if hasattr(pyav_frames := sys.modules.get("av.video.frame"), "_thread_local"):
        vars(pyav_frames)["_thread_local"] = threading.local()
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
        yield Workers(count or usable_cores(), executor)
        return
    try:
        import distributed
    except ImportError as error:
        raise missing_extra("Running on a Dask cluster", "dask") from error
    try:
        client: Any = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ArgumentError(f"No Dask scheduler answers at {scheduler!r} ({error}). Check the address.") from error
    with client:
        yield Workers(count or max(1, sum(client.nthreads().values())), client.get_executor(pure=False))
