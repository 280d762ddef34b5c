"""The libraries that talk to servers, behind one small interface: pyarrow.fs, and fsspec for the web and the Hub."""

import math
import os
import shutil
import string
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec
import pyarrow as pa

from rolloutstore.errors import ArgumentError, missing_extra
from rolloutstore.remote.threads import REQUESTS_AT_ONCE
from rolloutstore.urls import BUCKETS, Url

_CONNECT_SECONDS, _SILENT_SECONDS = 10, 30
_PIECE_BYTES = 1 << 23
# fsspec's names, which people know from pandas and Dask, and pyarrow's.
_S3_NAMES = {
    "key": "access_key",
    "secret": "secret_key",
    "token": "session_token",
    "endpoint_url": "endpoint_override",
    "region_name": "region",
}
# A query gives every option as text. These are the libraries' options that are not text.
_SECONDS, _COUNT = Annotated[float, msgspec.Meta(gt=0, le=1e6)], Annotated[int, msgspec.Meta(ge=0)]
_OPTION_TYPES: dict[str, Any] = {
    "allow_bucket_creation": bool,
    "allow_bucket_deletion": bool,
    "allow_delayed_open": bool,
    "anon": bool,
    "anonymous": bool,
    "background_writes": bool,
    "block_size": _COUNT,
    "check_directory_existence_before_creation": bool,
    "connect_timeout": _SECONDS,
    "credential_token_expiration": datetime,
    "expand_info": bool,
    "force_virtual_addressing": bool,
    "live_follow": bool,
    "load_frequency": _COUNT,
    "max_workers": _COUNT,
    "request_timeout": _SECONDS,
    "retry_time_limit": timedelta,
    "timeout": _SECONDS,
}


class Listed(NamedTuple):
    size: int
    written_at: float  # by the server's clock, or infinity if it does not say


class Client(ABC):
    """It belongs to one process. A missing file raises FileNotFoundError, and all else what the library raises."""

    @abstractmethod
    def read(self, path: str) -> bytes:
        """All of a file as it is now."""

    @abstractmethod
    def read_range(self, path: str, start: int, stop: int) -> bytes:
        """Of a file that never changes. It may give fewer bytes, or the whole file."""

    def listing(self, folder: str) -> dict[str, Listed]:
        """Every file below a folder, by its path from there."""
        raise NotImplementedError

    def write(self, path: str, source: BinaryIO) -> None:
        """A file that is cut short is smaller than its source, or absent."""
        raise NotImplementedError

    def replace(self, path: str, source: BinaryIO) -> None:
        """Of a small file. Readers see the old one or the new one."""
        self.write(path, source)


class _MountClient(Client):
    """A mount. Unlike a map, a read that fails there raises."""

    def read(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)


class _PyArrowClient(Client):
    _most_handles = 1 << 14

    def __init__(self, system: Any) -> None:
        self._system = system
        self._handles: dict[str, Any] = {}  # opening one is a round trip of its own

    def read(self, path: str) -> bytes:
        with self._system.open_input_file(path) as file:
            return bytes(file.read())

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        file = self._handles.get(path)
        if file is None:
            if len(self._handles) >= self._most_handles:
                self._handles.clear()
            file = self._system.open_input_file(path)
            file.size()  # before other threads see it: Google's sets itself up on first use, without a lock
            self._handles[path] = file
        data = b""
        try:
            if stop <= file.size():
                data = file.read_at(stop - start, start)
            return data
        finally:
            if len(data) != stop - start:  # opening it anew tells whether it has gone or changed
                self._handles.pop(path, None)

    def listing(self, folder: str) -> dict[str, Listed]:
        from pyarrow.fs import FileSelector

        found = self._system.get_file_info(FileSelector(folder.rstrip("/"), allow_not_found=True, recursive=True))
        return {
            info.path.removeprefix(folder): Listed(info.size, info.mtime_ns / 1e9 if info.mtime_ns else math.inf)
            for info in found
            if info.is_file
        }

    def write(self, path: str, source: BinaryIO) -> None:
        with self._system.open_output_stream(path, compression=None) as file:
            shutil.copyfileobj(source, file, _PIECE_BYTES)


class _S3(_PyArrowClient):
    def __init__(self, bucket: str, given: dict[str, Any]) -> None:
        from pyarrow import fs

        given = {**given.pop("client_kwargs", {}), **given}
        options = {
            "endpoint_override": os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"),
            "connect_timeout": _CONNECT_SECONDS,
            "request_timeout": _SILENT_SECONDS,
            "retry_strategy": fs.AwsStandardS3RetryStrategy(1),  # Remote retries, in one way for all servers
            **{_S3_NAMES.get(name, name): value for name, value in given.items()},
        }
        region = options.get("region") or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        region, endpoint = region or "us-east-1", options["endpoint_override"]
        server = endpoint or f"{bucket}.s3.{region}.amazonaws.com"
        options.setdefault("proxy_options", proxy_for(_with_scheme(server, options.get("scheme") or "https")))
        # Amazon refuses a request that is signed for another region than the bucket's. pyarrow asks without a proxy.
        must_ask = not (options.get("region") or endpoint or options["proxy_options"])
        options["region"] = fs.resolve_s3_region(bucket) if must_ask else region
        # A file system gets as many connections as Arrow has I/O threads when it is made.
        threads = pa.io_thread_count()
        pa.set_io_thread_count(max(threads, REQUESTS_AT_ONCE))
        try:
            super().__init__(fs.S3FileSystem(**options))
        finally:
            pa.set_io_thread_count(threads)


class _Google(_PyArrowClient):
    _most_handles = 128  # each holds a connection

    def __init__(self, bucket: str, given: dict[str, Any]) -> None:
        from pyarrow import fs

        limit = timedelta(seconds=_CONNECT_SECONDS)  # by default it retries for 15 minutes
        super().__init__(fs.GcsFileSystem(**{"retry_time_limit": limit, **given}))


class _Azure(_PyArrowClient):
    def __init__(self, container: str, given: dict[str, Any]) -> None:
        from pyarrow import fs

        account = given.pop("account_name", None) or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")
        if not account:
            raise ValueError("it needs account_name, or AZURE_STORAGE_ACCOUNT_NAME in the environment")
        super().__init__(fs.AzureFileSystem(account, **given))

    def replace(self, path: str, source: BinaryIO) -> None:
        """Opening a blob for writing empties it at once."""
        self.write(f"{path}.new", source)
        self._system.copy_file(f"{path}.new", path)


class _Web(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        import aiohttp
        from fsspec.asyn import sync
        from fsspec.implementations.http import HTTPFileSystem
        from yarl import URL

        class Request(aiohttp.ClientRequest):
            """Made for each redirect too. aiohttp's `trust_env` would also send the passwords of ~/.netrc."""

            def __init__(self, method: str, url: URL, *, proxy: URL | None = None, **others: Any) -> None:
                # A signature is of the exact text, so only what no address may hold is escaped, such as a space.
                url = URL(quote(str(url), string.punctuation, errors="surrogateescape"), encoded=True)
                if proxy is None and (named := proxy_of_server(str(url.origin()))):
                    proxy = URL(named)
                super().__init__(method, url, proxy=proxy, **others)

        proxy_of_server = cache(proxy_for)
        timeout = options.pop("timeout", _SILENT_SECONDS)
        if not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(None, sock_connect=min(timeout, _CONNECT_SECONDS), sock_read=timeout)
        # A range of a compressed reply is not a range of the file.
        options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        session = {"request_class": Request, "requote_redirect_url": False, **(options.get("client_kwargs") or {})}
        options |= {"client_kwargs": session, "encoded": True}
        system = self._system = HTTPFileSystem(timeout=timeout, skip_instance_cache=True, **options)
        # fsspec would close the sockets only once Python has looked for cycles.
        weakref.finalize(self, system.close_session, system.loop, sync(system.loop, system.set_session))

    def read(self, path: str) -> bytes:
        return self._get(path)

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        try:
            return self._get(path, start, stop)
        except Exception as error:
            if getattr(error, "status", None) != 416:  # the range begins past the end
                raise
            return b""

    def _get(self, path: str, *bounds: int) -> bytes:
        from yarl import URL

        address, mark, query = path.partition("?")
        return bytes(self._system.cat_file(f"{URL(address)}{mark}{query}", *bounds))


class _Hub(Client):
    def __init__(self, options: dict[str, Any]) -> None:
        from huggingface_hub import HfFileSystem

        if isinstance(token := options.get("token"), str):
            options["token"] = {"true": True, "false": False}.get(token.lower(), token)
        self._system = HfFileSystem(skip_instance_cache=True, **options)
        self._writing = threading.Lock()  # each file is a commit, and a branch takes one at a time

    def read(self, path: str) -> bytes:
        self._system.invalidate_cache()  # it remembers sizes, and which files are missing
        return bytes(self._system.cat_file(path))

    def read_range(self, path: str, start: int, stop: int) -> bytes:
        return bytes(self._system.cat_file(path, start, stop, cache_type="none"))  # or it reads 5 MB ahead

    def listing(self, folder: str) -> dict[str, Listed]:
        def listed(info: dict[str, Any]) -> Listed:
            commit = info.get("last_commit")
            return Listed(info["size"], commit.date.timestamp() if commit else math.inf)

        self._system.invalidate_cache()
        found: Any = self._system.find(folder.rstrip("/"), detail=True, expand_info=True)
        prefix = self._system.resolve_path(folder.rstrip("/")).unresolve()  # as it spells it
        return {path.removeprefix(f"{prefix}/"): listed(info) for path, info in found.items()}

    def write(self, path: str, source: BinaryIO) -> None:
        with self._writing, self._system.open(path, "wb") as file:
            shutil.copyfileobj(source, file, _PIECE_BYTES)


def connect(place: Path | Url, options: Mapping[str, Any]) -> Client:
    if not isinstance(place, Url):
        return _MountClient()
    try:
        given = {name: _typed(name, value) for name, value in options.items()}
        if place.scheme not in BUCKETS:
            return _Hub(given) if place.scheme == "hf" else _Web(given)
        if "anon" in given:
            given["anonymous"] = given.pop("anon")
        return {"s3": _S3, "gs": _Google, "az": _Azure}[place.scheme](place.host, given)
    except ImportError:
        if place.scheme not in BUCKETS:
            raise missing_extra(f"A store at {place.scheme}://", "remote") from None
        problem = f"this build of pyarrow lacks {place.scheme}://"
    except (TypeError, ValueError) as error:
        problem = place.hide_secrets(str(error), options)
    raise ArgumentError(f"{place!r} cannot be opened with the storage options {sorted(options)}: {problem}")


def _typed(name: str, value: Any) -> Any:
    if name not in _OPTION_TYPES or not isinstance(value, str):
        return value
    try:
        return msgspec.convert(value, _OPTION_TYPES[name], strict=False)
    except msgspec.ValidationError:
        kinds = {bool: "true or false", datetime: "a time such as 2030-01-31T12:00:00Z", _COUNT: "a whole number"}
        raise ValueError(f"{name} must be {kinds.get(_OPTION_TYPES[name], 'a number of seconds above 0')}.") from None


def proxy_for(address: str) -> str | None:
    """As http_proxy, https_proxy and no_proxy say."""
    from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

    parts = urlsplit(address)
    proxy = getproxies_environment().get(parts.scheme)
    return _with_scheme(proxy, "http") if proxy and not proxy_bypass_environment(parts.netloc) else None


def _with_scheme(address: str, scheme: str) -> str:
    return address if "://" in address else f"{scheme}://{address}"
