"""Stores on one server share a client, and all clients together keep a bounded number of sockets open."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rolloutstore.remote.clients import Client, connect
from rolloutstore.remote.threads import interruptibly, threads
from rolloutstore.remote.url import BUCKETS, WEB, Url

_T = TypeVar("_T")
_MOST_SOCKETS = 256  # a quarter of the usual limit on open files


@dataclass
class _Opened:
    client: Client
    since: float = field(default_factory=time.monotonic)
    callers: set[int] = field(default_factory=set)
    sockets: int = 0  # the most callers at once, since a library keeps a socket for each


# By process and Connection, oldest first. A child never drops its parent's, which would close sockets that they share.
_opened: dict[tuple[int, int], _Opened] = {}


class Connection:
    """It opens a client on demand, in each process."""

    def __init__(self, place: Path | Url, options: Mapping[str, Any]) -> None:
        self._place, self._options = place, options
        self._is_native = isinstance(place, Url) and place.scheme in BUCKETS
        self.settings = _settings(place, options)
        weakref.finalize(self, _close, id(self))

    def call(self, action: Callable[[Client], _T]) -> _T:
        return interruptibly(lambda: self._call(action))

    def renew(self, moment: float) -> None:
        """Drops a client that was opened before this moment. The next one looks for credentials again."""
        opened = _opened.get((os.getpid(), id(self)))
        if opened and opened.since < moment:
            _close(id(self))

    def _call(self, action: Callable[[Client], _T]) -> _T:
        opened = _opened.get((os.getpid(), id(self))) or self._open()
        with threads().native_call() if self._is_native else nullcontext():
            opened.callers.add(threading.get_ident())
            try:
                if len(opened.callers) > opened.sockets:
                    opened.sockets = len(opened.callers)
                    _close_oldest(opened)
                return action(opened.client)
            finally:
                opened.callers.remove(threading.get_ident())

    def _open(self) -> _Opened:
        key = os.getpid(), id(self)
        with threads().connecting:
            if (opened := _opened.get(key)) is None:
                with threads().native_call(alone=True) if self._is_native else nullcontext():
                    opened = _opened[key] = _Opened(connect(self._place, self._options))
        return opened


_connections: "weakref.WeakValueDictionary[int, Connection]" = weakref.WeakValueDictionary()


def connection_to(place: Path | Url, options: Mapping[str, Any]) -> Connection:
    settings = _settings(place, options)
    for reference in _connections.valuerefs():
        if (known := reference()) and known.settings == settings:
            return known
    connection = Connection(place, options)
    _connections[id(connection)] = connection
    return connection


def _settings(place: Path | Url, options: Mapping[str, Any]) -> object:
    """All that a client depends on. An S3 client is for its bucket's region."""
    if not isinstance(place, Url):
        return None
    return place.scheme, place.host if place.scheme in (*WEB, "s3") else "", options, dict(os.environ)


def _close(connection: int) -> None:
    """Its sockets close when its last call has ended."""
    _opened.pop((os.getpid(), connection), None)


def _close_oldest(spared: _Opened) -> None:
    own = {connection: opened for (process, connection), opened in _opened.copy().items() if process == os.getpid()}
    excess = sum(opened.sockets for opened in own.values()) - _MOST_SOCKETS
    for connection, opened in own.items():
        if excess > 0 and opened is not spared:
            excess -= opened.sockets
            _close(connection)
