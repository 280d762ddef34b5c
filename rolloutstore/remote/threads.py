"""The threads that wait for servers. A forked child gets its own.

A call into a server's library cannot be interrupted, and may take minutes. So it runs on a daemon thread, and every
other thread waits in short steps, between which it notices that Ctrl-C has made its work pointless.
"""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TypeVar

from rolloutstore.errors import StorageError

_T = TypeVar("_T")
_R = TypeVar("_R")
REQUESTS_AT_ONCE = 64
_NAME = "rolloutstore-remote"
_REQUEST = f"{_NAME}-request"
_STEP_SECONDS = 0.25
_EXIT_SECONDS = 2
_own = threading.local()
_is_ending = threading.Event()


class StoppablePool(ThreadPoolExecutor):
    """A pool whose threads stop waiting for servers once it is shut down."""

    def __init__(self, count: int, name: str) -> None:
        self._is_closed = is_closed = threading.Event()
        super().__init__(count, name, lambda: setattr(_own, "is_closed", is_closed))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self._is_closed.set()
        super().shutdown(wait, cancel_futures=cancel_futures)

    def each(self, function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        futures = [self.submit(function, item) for item in items]
        try:
            return [result_of(future) for future in futures]
        finally:
            for future in futures:
                future.cancel()


def raise_if_unwanted() -> None:
    """On a thread of a pool that was shut down, or whose program is ending."""
    is_closed = getattr(_own, "is_closed", None)
    if is_closed and (is_closed.is_set() or _is_ending.is_set()):
        raise StorageError("A request was given up, since the work that needed it has ended.")


def result_of(future: Future[_R]) -> _R:
    while not future.done():
        raise_if_unwanted()
        with suppress(FutureTimeoutError):
            future.exception(_STEP_SECONDS)
    return future.result()


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_unwanted()
        time.sleep(min(left, _STEP_SECONDS))


def interruptibly(call: Callable[[], _R]) -> _R:
    """If the wait is given up, the call runs on by itself until it ends or the program does."""
    raise_if_unwanted()
    if threading.current_thread().name == _REQUEST:
        return call()
    future: Future[_R] = Future()
    threading.Thread(target=_run, args=(future, call), name=f"{_NAME}-call", daemon=True).start()
    return result_of(future)


def _run(future: Future[_R], call: Callable[[], _R]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)


class _Requests:
    """A pool of daemon threads, which ThreadPoolExecutor's are not. Its tasks make their calls themselves."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        self._count = 0

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((future, task))
        if self._count < REQUESTS_AT_ONCE:
            threading.Thread(target=self._serve, name=_REQUEST, daemon=True).start()
            self._count += 1
        return future

    def _serve(self) -> None:
        _own.is_closed = _is_ending
        while True:
            _run(*self._tasks.get())


class Threads:
    """Those of `requests` never wait for another task, so the others may wait for them."""

    def __init__(self) -> None:
        self.requests = _Requests()
        self.readers = StoppablePool(REQUESTS_AT_ONCE, f"{_NAME}-reader")
        # Apart from the readers, so that what is needed now does not queue behind what is needed later.
        self.ahead = StoppablePool(REQUESTS_AT_ONCE // 2, f"{_NAME}-ahead")
        self.lock = threading.Lock()
        self.pending: dict[tuple[str, int], Future[None]] = {}  # the request for a block of a cached file
        self.connecting = threading.Lock()
        self._calls, self._lone_calls, self._forks, self._changed = 0, 0, 0, threading.Condition()

    @contextmanager
    def native_call(self, *, alone: bool = False) -> Iterator[None]:
        """Around a call into a cloud's C++ library. Forks wait for it, or a child would inherit its locks as held.

        Making a client must be done `alone`: pyarrow holds the GIL while it waits for all other calls to end.
        """
        with self._changed:
            self._lone_calls += alone
            self._changed.wait_for(lambda: not self._forks and not (self._calls if alone else self._lone_calls))
            self._calls += 1
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                self._lone_calls -= alone
                self._changed.notify_all()

    def count_fork(self, change: int) -> None:
        """Returns once no such call is under way, if a fork is due."""
        with self._changed:
            self._forks += change
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._forks and self._calls))

    def finish(self, seconds: float) -> bool:
        """Waits this long at most for what is under way. Returns whether all native calls have ended."""
        end = time.monotonic() + seconds
        while (self._calls or self.pending) and time.monotonic() < end:
            time.sleep(0.01)
        return not self._calls


_by_process: dict[int, Threads] = {}


def threads() -> Threads:
    return _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), Threads())


def _end_program() -> None:
    """pyarrow's cleanup waits for every call to time out, and C++ destructors crash without that cleanup."""
    _is_ending.set()
    if not threads().finish(_EXIT_SECONDS) and sys.platform == "linux":
        from pyarrow import fs

        library = ctypes.CDLL(None)
        if hasattr(library, "on_exit"):  # glibc
            library.on_exit(library._exit, None)  # noqa: SLF001  # leaves with the same status, after Python's own cleanup
            atexit.unregister(fs.ensure_s3_finalized)


# Unlike `atexit`, this runs before Python waits for the threads of pools. concurrent.futures uses it too.
threading._register_atexit(_end_program)  # type: ignore[attr-defined]  # noqa: SLF001
if sys.platform != "win32":
    os.register_at_fork(before=lambda: threads().count_fork(1), after_in_parent=lambda: threads().count_fork(-1))


def at_once(function: Callable[[_T], _R], items: Iterable[_T]) -> Iterable[_R]:
    """As `map`, on many threads."""
    listed = list(items)
    if len(listed) < 2 or threading.current_thread().name.startswith(_NAME):
        return map(function, listed)
    return threads().readers.each(function, listed)
