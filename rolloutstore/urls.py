"""Where a store lies: a folder, or a URL whose credentials stay out of every message."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from rolloutstore.errors import ArgumentError

BUCKETS, WEB = ("s3", "gs", "az"), ("http", "https")
_SCHEMES = (*BUCKETS, "hf", *WEB)
# Path() leaves one slash of the two.
_URL = re.compile(rf"({'|'.join(_SCHEMES)}):[/\\]/?|([a-z][a-z0-9+]+)://", re.IGNORECASE)
_SECRET_NAME = re.compile("key|secret|token|pass|auth|sig|credential|cookie|header|proxy", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "HF_TOKEN")
_SHORTEST_SECRET = 6  # hiding shorter ones would garble ordinary words


class Url(str):
    """As a string, it has no user, password or query. `rs.open` takes it with all that it was made from."""

    def __new__(cls, given: str) -> "Url":
        return super().__new__(cls, _split(given)[0])

    def __init__(self, given: str) -> None:
        _, self._user, self._query = _split(given)
        self.scheme, _, self.location = self.partition("://")
        self.host = self.location.partition("/")[0]  # or bucket

    @property
    def name(self) -> str:
        """The last part, as of a Path."""
        return self.rpartition("/")[2]

    def of_file(self, name: str) -> str:
        """What the scheme's library calls a file of the store, credentials included."""
        if self.scheme in WEB:
            user, query = self._user and f"{self._user}@", self._query and f"?{self._query}"
            return f"{self.scheme}://{user}{self.location}/{name}{query}"
        return f"{self.location}/{name}"

    def options(self) -> dict[str, Any]:
        """An object store's query stands for storage options, which is how a command line gives them."""
        return {} if self.scheme in WEB else dict(parse_qsl(self._query.replace("+", "%2B"), keep_blank_values=True))

    def hide_secrets(self, text: str, options: Mapping[str, Any]) -> str:
        """For what a library or a server says, which may quote the request."""
        found = [
            self._user,
            self._query if self.scheme in WEB else "",
            *self._user.split(":"),
            *_secrets({**dict(parse_qsl(self._query)), **options}),
        ]
        found += [os.environ.get(name, "") for name in _SECRET_VARIABLES]
        text = without_credentials(text)
        for secret in sorted({*found, *map(unquote, found)}, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                text = text.replace(secret, "***")
        return text


def without_credentials(text: str) -> str:
    """Takes the user, the password and the query out of every URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@|(?<=\w)\?\S*[^\s'\"]", "", text)


def _split(given: str) -> tuple[str, str, str]:
    """What may be shown, the user with the password, and the query. An error does not quote the URL."""
    match = _URL.match(given)
    scheme = (match[1] or match[2]).lower() if match else ""
    if not match or scheme not in _SCHEMES:
        raise ArgumentError(
            f"A store's URL begins with one of {', '.join(f'{name}://' for name in _SCHEMES)}, not {scheme}://. "
            "For any other place, mount it and give its path."
        )
    place, _, query = given[match.end() :].partition("?")
    host, slash, path = place.partition("/")
    user, _, host = host.rpartition("@") if scheme in WEB else ("", "", host)
    try:
        is_sound = bool(host) and (urlsplit(f"//{host}").port != 0 if scheme in WEB else not {":", "@"} & set(host))
    except ValueError:
        is_sound = False
    if not is_sound:
        form = "HOST[:PORT]/PATH" if scheme in WEB else "datasets/OWNER/NAME/PATH" if scheme == "hf" else "BUCKET/PATH"
        raise ArgumentError(
            f"This URL is not of the form {scheme}://{form}. Give endpoints and credentials in storage_options or "
            "the environment."
        )
    return f"{scheme}://{host}{slash}{path}".rstrip("/"), user, query


def _secrets(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _secrets(item, is_secret)
    elif is_secret and isinstance(value, str):
        yield from (value, *value.split()[-1:])  # as of "Bearer TOKEN"


def is_url(path: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(path)))


def place_of(path: str | os.PathLike[str]) -> Path | Url:
    """A folder is made absolute, so that it survives a change of directory."""
    if isinstance(path, Url):
        return path
    return Url(os.fspath(path)) if is_url(path) else Path(path).expanduser().resolve()


def refuse_url(path: str | os.PathLike[str]) -> None:
    if is_url(path):
        raise read_only(str(place_of(path)))


def read_only(url: str) -> ArgumentError:
    return ArgumentError(
        f"{url!r} is read-only, as is everything at a URL. Work in a local folder: `rolloutstore pull URL STORE` "
        "copies a store from a URL, and `rolloutstore push STORE URL` sends one."
    )


def store_root(path: str | os.PathLike[str]) -> Path:
    """A folder to write to. Absolute, so that it survives a change of directory."""
    refuse_url(path)
    return Path(path).expanduser().resolve()
