"""A web server with faults, and stores whose every row is known, for the tests of stores that lie elsewhere."""

import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
from click.testing import CliRunner

import rolloutstore as rs
from rolloutstore.cli.main import main


class Request(NamedTuple):
    method: str
    path: str
    range: tuple[int, int] | None
    query: str
    headers: dict


class Redirect(NamedTuple):
    location: str


class Server(ThreadingHTTPServer):
    """Serves a folder. To a reader it is an S3 server too, whose buckets are the folder's folders.

    `fault(request)` may name what goes wrong: a status, "cut", "short", "flip", "shift", "whole" or "silent".
    It may also give a Redirect. The server is a proxy too, which answers for every address from its own folder.
    """

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.delay = lambda request: None, 0
        self.requests, self.sent, self.at_once, self.most_at_once = [], 0, 0, 0
        self.sockets = set()
        self.lock, self.ended = threading.Lock(), threading.Event()

    def process_request_thread(self, request, client_address):
        self.sockets.add(request)
        try:
            super().process_request_thread(request, client_address)
        finally:
            self.sockets.remove(request)

    def forget(self):
        self.requests, self.sent, self.most_at_once = [], 0, 0

    def handle_error(self, request, client_address):
        """Clients hang up."""


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        asked = match and (int(match[1]), int(match[2]) + 1)
        request = Request(self.command, unquote(url.path[1:]), asked, url.query, dict(self.headers))
        with server.lock:
            server.requests.append(request)
            server.at_once += 1
            server.most_at_once = max(server.most_at_once, server.at_once)
            fault = server.fault(request)
        time.sleep(server.delay)
        with server.lock:
            server.at_once -= 1
        path = server.folder / request.path
        if fault == "silent":
            self.close_connection = True
            server.ended.wait(100)
        elif isinstance(fault, Redirect):
            self.reply(302, b"", {"Location": fault.location})
        elif isinstance(fault, int) or not path.is_file():
            self.reply(fault if isinstance(fault, int) else 404, b"", {"Retry-After": "1"} if fault == 429 else {})
        else:
            self.send_file(path, None if fault == "whole" else asked, fault)

    do_HEAD = do_CONNECT = do_GET

    def send_file(self, path, asked, fault):
        size = path.stat().st_size
        start, stop = asked or (0, size)
        with path.open("rb") as file:
            file.seek(start - (fault == "shift" and start > 0))
            body = bytearray(file.read(stop - start))
        if start >= size:
            return self.reply(416, b"", {})
        if fault == "flip":
            body[::997] = bytes(byte ^ 1 for byte in body[::997])
        headers = {"Content-Range": f"bytes {start}-{start + len(body) - 1}/{size}"} if asked else {}
        return self.reply(206 if asked else 200, body[: len(body) // 2] if fault == "short" else body, headers, fault)

    def reply(self, status, body, headers, fault=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.close_connection = fault == "cut"
            with self.server.lock:
                self.server.sent += len(body)
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *arguments):
        pass


def rows_of(number, steps, seed=0):
    """Frames of 3 kB that compress by half, and narrow columns."""
    rng = np.random.default_rng([seed, number])
    obs = rng.integers(0, 256, (steps + 1, 32, 32, 3), np.uint8)
    obs[:, 16:] = 7
    return {"obs": obs, "action": rng.random((steps, 2), np.float32), "reward": rng.normal(size=steps)}


def write_store(path, episodes=8, steps=60, per_segment=2, seed=0, first=0, **options):
    with rs.Writer(path, **options) as writer:
        for number in range(first, first + episodes):
            writer.add(rows_of(number, steps, seed), meta={"task": f"task {number % 3}"})
            if number % per_segment == per_segment - 1:
                writer.commit()
    return rs.open(path)


def same_rows(store, truth):
    assert store.episodes.equals(truth.episodes) and dict(store.schema) == dict(truth.schema)
    for got, want in zip(store, truth, strict=True):
        for name in (name for name in truth.schema if name in want):
            assert np.array_equal(got[name][:], want[name][:], equal_nan=truth.schema[name].dtype.kind == "f"), name
    return True


def same_batches(got, want):
    for one, other in zip(got, want, strict=True):
        assert one.keys() == other.keys()
        for name in one:
            assert np.array_equal(one[name], other[name]), name
    return True


def loader(store, length=1, batch_size=16, fields=None, **options):
    return rs.Loader(rs.Windows(store, length, fields=fields), batch_size, output="numpy", **options)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
