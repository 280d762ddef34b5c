"""Runs tasks on this machine's cores, a user's executor or a Dask cluster."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any, TypeVar

from rolloutstore.errors import ArgumentError, StorageError, missing_extra
from rolloutstore.platform import usable_cores

_T = TypeVar("_T")
_REMOTE_WINDOW = 1024
_CONNECT_SECONDS = 30
_inherited: Callable[..., Any]  # in a forked worker, the function of its tasks


def _run_batch(function: Callable[..., _T], tasks: list[tuple[Any, ...]]) -> list[_T]:
    return list(starmap(function, tasks))


def _run_inherited(tasks: list[tuple[Any, ...]]) -> list[Any]:
    return _run_batch(_inherited, tasks)


@dataclass(frozen=True)
class Workers:
    """`count` local workers, or those of `executor`.

    with chosen_workers(None, None, None) as workers, workers.results(pow, [(2, 3), (3, 2)]) as results:
        assert list(results) == [8, 9]
    """

    count: int
    executor: Executor | None = None

    @contextmanager
    def results(
        self, function: Callable[..., _T], tasks: list[tuple[Any, ...]], *, batched: bool = False
    ) -> Iterator[Iterator[_T]]:
        """The results in order. On leaving, no task is running any more. Small tasks should travel `batched`."""
        count = min(self.count, len(tasks))
        if self.executor is None and count <= 1:
            yield starmap(function, tasks)
            return
        size = max(1, min(64, len(tasks) // (8 * self.count))) if batched else 1  # enough batches to share out evenly
        run: Callable[..., list[_T]] = partial(_run_batch, function)
        window = _REMOTE_WINDOW if self.executor else 4 * count
        # Where forking is unsafe or forbidden, threads stand in: decoding and compressing release the GIL.
        if self.executor is None and sys.platform == "linux" and not multiprocessing.current_process().daemon:
            executor, run = _forked_pool(count, function), _run_inherited
        else:
            executor = self.executor or ThreadPoolExecutor(count)
        pending: deque[Future[list[_T]]] = deque()

        def in_order() -> Iterator[_T]:
            for start in range(0, len(tasks), size):
                pending.append(executor.submit(run, tasks[start : start + size]))
                while len(pending) >= (window if start + size < len(tasks) else 1):
                    yield from pending[0].result()
                    pending.popleft()

        try:
            yield in_order()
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


def _forked_pool(count: int, function: Callable[..., Any]) -> Executor:
    """Forked workers start at once, and unlike spawned ones do not run the user's script again.

    They find `function` in their own memory, so it may hold a lambda or a closure, which would not pickle.
    """
    # PyAV 18 keeps a converter with threads of its own for each thread that has used it. A forked child would wait
    # for those forever, so they are dropped here, and PyAV makes new ones as it needs them.
    if hasattr(pyav_frames := sys.modules.get("av.video.frame"), "_thread_local"):
        vars(pyav_frames)["_thread_local"] = threading.local()
    return ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (os.getpid(), function))


def _start_worker(parent: int, function: Callable[..., Any]) -> None:
    """A worker ends with a killed parent, and at once on Ctrl-C."""
    global _inherited
    _inherited = function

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
