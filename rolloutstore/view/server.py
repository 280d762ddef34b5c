"""The viewer's web server. It answers on loopback only, gives data only for its token, and no request names a file."""

import json
import re
import secrets
import socketserver
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from rolloutstore.errors import ArgumentError, RolloutStoreError, StaleStoreError
from rolloutstore.format.files import Files, files_at
from rolloutstore.view.answers import Answers, Query
from rolloutstore.view.latest import Latest

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_QUESTIONS = {
    "/api/store": Answers.about_the_store,
    "/api/status": Answers.status,
    "/api/survey": Answers.advance,
    "/api/episodes": Answers.episodes,
    "/api/overview": Answers.overview,
    "/api/findings": Answers.findings,
    "/api/plot": Answers.plot,
    "/api/array": Answers.array,
    "/api/steps": Answers.steps,
    # The page does without these two, which other programs may ask.
    "/api/episode": Answers.episode,
    "/api/step": Answers.step,
}
# Any other name may be a web page's own, pointed here to read the store. Any port, for the sake of SSH tunnels.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_NO_TOKEN = "Open the whole address that `rolloutstore view` printed, with its ?token=. Each start makes a new token."
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class _ChangedError(RolloutStoreError):
    """The page asks about columns or values that are no longer the store's."""


class Viewer(socketserver.ThreadingTCPServer):
    """Port 0 takes a free one. `url` carries the token."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # where it would let a second viewer take a port that is in use
    request_queue_size = 64

    def __init__(self, store: Path | Files, port: int = 0) -> None:
        self._answers, self._refreshing = Answers(Latest.of(files_at(store))), threading.Lock()
        self.files = {
            "/" + file.name.replace("index.html", ""): (_TYPES[suffix], file.read_bytes())
            for file in (resources.files("rolloutstore.view") / "static").iterdir()
            if (suffix := file.name.rpartition(".")[2]) in _TYPES
        }
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise ArgumentError(f"Cannot listen on port {port}: {error.strerror}. Choose another --port.") from None
        self.token = secrets.token_hex(24)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/?token={self.token}"

    def answer(self, route: str, query: Query) -> dict[str, Any]:
        if route in ("/api/store", "/api/status"):
            self._refresh()
        for _ in range(2):
            answers = self._answers
            if query.get("version", answers.version) != answers.version:
                raise _ChangedError("The store has changed. Ask /api/store for its version.")
            try:
                return _QUESTIONS[route](answers, query)
            except StaleStoreError:
                self._refresh()
        raise _ChangedError("The store changed while it was read. Ask again.")

    def _refresh(self) -> None:
        with self._refreshing:
            if (latest := self._answers.latest.again()) is not self._answers.latest:
                self._answers = Answers(latest, self._answers)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # a closed tab
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        route, _, query_text = self.path.partition("?")
        query = dict(parse_qsl(query_text, keep_blank_values=True))
        if not _LOOPBACK.fullmatch(",".join(self.headers.get_all("Host", []))):
            self._send_json(HTTPStatus.FORBIDDEN, {"error": "Open the viewer as 127.0.0.1 or localhost."})
        elif (route == "/" or route in _QUESTIONS) and not self._has_token(query):
            self._send_json(HTTPStatus.FORBIDDEN, {"error": _NO_TOKEN})
        elif route in self.server.files:
            self._send(HTTPStatus.OK, *self.server.files[route])
        elif route not in _QUESTIONS:
            self._send_json(HTTPStatus.NOT_FOUND, {"error": "There is no such page."})
        else:
            try:
                answer = self.server.answer(route, query)
            except _ChangedError as error:
                self._send_json(HTTPStatus.CONFLICT, {"error": str(error)})
            except RolloutStoreError as error:
                status = HTTPStatus.INTERNAL_SERVER_ERROR if isinstance(error, OSError) else HTTPStatus.BAD_REQUEST
                self._send_json(status, {"error": str(error)})
            except Exception as error:  # without an answer, the page would ask again and again
                self._send_json(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": f"The viewer failed: {error!r}"})
                raise
            else:
                self._send_json(HTTPStatus.OK, answer)

    def _has_token(self, query: Query) -> bool:
        """Never in a cookie, which a browser would send to every port of this machine, whoever listens there."""
        given = query.get("token") or self.headers.get("Authorization", "").removeprefix("token ")
        return secrets.compare_digest(given.encode(), self.server.token.encode())

    def log_message(self, format: str, *args: Any) -> None:
        """Nothing is logged: an address may hold the token, and playing makes many requests a second."""

    def _send_json(self, status: HTTPStatus, document: dict[str, Any]) -> None:
        self._send(status, "application/json", json.dumps(document, allow_nan=False).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        headers = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body)), **_HEADERS}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
