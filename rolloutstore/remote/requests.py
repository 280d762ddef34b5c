"""Requests for the files of a store that lies elsewhere: retried within bounds, and explained when they fail."""

import io
import os
import random
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from rolloutstore.errors import ArgumentError, RolloutStoreError, StorageError
from rolloutstore.format.files import MISSING, BadFileError
from rolloutstore.remote.clients import Client, Listed, connect
from rolloutstore.remote.threads import interruptibly, pause, threads
from rolloutstore.urls import BUCKETS, WEB, Url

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
        self.settings: object = None  # all that a client depends on. An S3 client is for its bucket's region
        if isinstance(place, Url):
            self.settings = place.scheme, place.host if place.scheme in (*WEB, "s3") else "", options, dict(os.environ)
        weakref.finalize(self, _close, id(self))

    def renew(self, moment: float) -> None:
        """Drops a client that was opened before this moment. The next one looks for credentials again."""
        opened = _opened.get((os.getpid(), id(self)))
        if opened and opened.since < moment:
            _close(id(self))

    def call(self, action: Callable[[Client], _T]) -> _T:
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
    new = Connection(place, options)
    for reference in _connections.valuerefs():
        if (known := reference()) and known.settings == new.settings:
            return known
    return _connections.setdefault(id(new), new)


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


ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.2  # it doubles, so that a request is tried for 13 to 25 seconds
_LONGEST_PAUSE_SECONDS = 60
_SHORT_REPLIES = 3
# pyarrow gives a server's refusal only as text. The reply to HEAD has no body, so an expired token is a bare 400.
_STATUS_OF_TEXT = {
    404: re.compile(r"NO_SUCH_BUCKET|ContainerNotFound"),
    403: re.compile(
        r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|INVALID_CLIENT_TOKEN_ID|SIGNATURE_DOES_NOT_MATCH|REQUEST_EXPIRED"
        r"|REQUEST_TIME_TOO_SKEWED|ExpiredToken|InvalidToken|TokenRefreshRequired|AuthorizationHeaderMalformed"
        r"|HTTP status 40[13]|HTTP status 400\) during HeadObject"
        r"|Azure Error: \[\w*Auth(entication|orization)\w*\]|Failed to get token"
    ),
    301: re.compile(r"HTTP status 301"),
    407: re.compile(r"HTTP status 407"),
}
_DENIED = 401, 403
_jitter = random.SystemRandom()  # not the global one, whose sequence is the user's


class Remote:
    """A missing or short file raises BadFileError, and any other failure StorageError."""

    def __init__(self, place: Path | Url, options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise ArgumentError(f"storage_options must be a dict, not a {type(options).__name__}.")
        self.place = place
        self._options = {**(place.options() if isinstance(place, Url) else {}), **(options or {})}
        self._connection = connection_to(place, self._options)
        self._last_failure = (0.0, "")

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self.place, self._options)

    @property
    def is_writable(self) -> bool:
        return isinstance(self.place, Url) and self.place.scheme not in WEB

    def describe(self, name: str = "") -> str:
        if isinstance(self.place, Url):
            return f"{self.place}/{name}" if name else str(self.place)
        return str(self.place / name)

    def read(self, name: str) -> bytes:
        return self._retried("read", name, lambda client, path: client.read(path))

    def read_range(self, name: str, start: int, stop: int, size: int) -> bytes:
        """These bytes of a file of this size, or all of it from a server that ignores ranges."""
        for _ in range(_SHORT_REPLIES):
            data = self._retried("read", name, lambda client, path: client.read_range(path, start, stop))
            if len(data) in (stop - start, size):
                return data
        raise BadFileError(f"{len(data)} bytes came instead of {stop - start}, from byte {start} of {size}")

    def listing(self) -> dict[str, Listed]:
        """Every file there, by its name from the store's root."""
        try:
            return self._retried("list", "", lambda client, folder: client.listing(folder))
        except BadFileError:
            return {}

    def write(self, name: str, source: Path | bytes) -> None:
        """A local file, or the bytes of a small one that readers may be reading."""

        def write(client: Client, path: str) -> None:
            if isinstance(source, bytes):
                client.replace(path, io.BytesIO(source))
            else:
                with source.open("rb") as file:  # its own, since an interrupted call outlives its caller
                    client.write(path, file)

        try:
            self._retried("write", name, write)
        except BadFileError:
            if isinstance(source, Path) and not source.exists():
                raise
            raise StorageError(
                f"Could not write {self.describe(name)!r}: there is no such bucket or repository. Create it first."
            ) from None

    def raise_if_failed_since(self, moment: float) -> None:
        """For a request that has waited its turn, so that a dead server is not tried for each one in the queue."""
        if self._last_failure[0] > moment:
            raise StorageError(self._last_failure[1])

    def _retried(self, verb: str, name: str, action: Callable[[Client, str], _T]) -> _T:
        path = self.place.of_file(name) if isinstance(self.place, Url) else str(self.place / name)
        began, is_renewed = time.monotonic(), False
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return interruptibly(lambda: self._connection.call(lambda client: action(client, path)))
            except RolloutStoreError:
                raise
            except Exception as error:  # each library has its own kinds
                status, cause, asked_pause = _facts_of(error)
            if status in _DENIED and not is_renewed:  # another program may have saved new credentials since
                self._connection.renew(began)
                is_renewed = True
            elif (300 <= status < 500 and status not in (408, 429)) or attempt == ATTEMPTS:
                break
            else:
                self.raise_if_failed_since(began)
                seconds = FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.5, 1)
                pause(min(max(seconds, asked_pause), _LONGEST_PAUSE_SECONDS))
        # Raised out here, so that it does not carry the library's error, which may quote credentials.
        if status == 404:
            raise BadFileError(MISSING)
        cause = (self.place.hide_secrets(cause, self._options) if isinstance(self.place, Url) else cause)[:400]
        if status in _DENIED:
            problem = f": access is denied ({cause})"
        else:
            problem = f" in {attempt} attempts: {cause}" if attempt > 1 else f": {cause}"
        message = f"Could not {verb} {self.describe(name)!r}{problem}. {self._advice(status)}"
        self._last_failure = time.monotonic(), message
        raise StorageError(message)

    def _advice(self, status: int) -> str:
        if not isinstance(self.place, Url):
            return "Check its permissions." if status in _DENIED else "Check its disk or mount."
        if status == 301 and self.place.scheme == "s3":
            return "The bucket is in another region. Name that one, as in s3://BUCKET/PATH?region=eu-west-1."
        if status not in _DENIED:
            has_proxy = any(
                value and name.lower() in ("http_proxy", "https_proxy") for name, value in os.environ.items()
            )
            proxy = " Requests go through http_proxy or https_proxy, unless no_proxy names the host."
            return f"Check the address and the network.{proxy if has_proxy else ''}"
        advice = "The credentials are missing, wrong or expired, or do not allow this. Give them in storage_options"
        if self.place.scheme == "s3":
            return (
                f"{advice}, or in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. A public bucket needs anonymous=true. "
                "S3 also says this of a wrong region, and of a missing file if you lack the right to list."
            )
        return f"{advice}."


def _facts_of(error: Exception) -> tuple[int, str, float]:
    """The HTTP status that it amounts to, or 0; its cause in words; and the seconds that the server asks to wait."""
    reply: Any = getattr(error, "response", None) or error
    status, text = getattr(reply, "status", None) or getattr(reply, "status_code", None), str(error).strip(". \n")
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
        status = 404
    elif isinstance(error, PermissionError):
        status = 403
    elif not isinstance(status, int):
        status = next((status for status, pattern in _STATUS_OF_TEXT.items() if pattern.search(text)), 0)
    asked_pause = str((getattr(reply, "headers", None) or {}).get("Retry-After", ""))
    cause = "the server did not answer in time" if isinstance(error, TimeoutError) or not text else text
    return status, cause, float(asked_pause) if asked_pause.isdecimal() else 0.0
