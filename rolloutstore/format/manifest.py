"""The manifest: the one file that says what a store is."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rolloutstore.errors import CorruptStoreError, PathNotFoundError, SchemaError, UnsupportedFormatError
from rolloutstore.format import disk, manifest_json
from rolloutstore.format.checksums import FileEntry, hex_crc32c
from rolloutstore.format.schema import Schema
from rolloutstore.format.segment import SEGMENTS, SegmentEntry

MANIFEST = "manifest.json"
# The same bytes again. Only a repair reads it: without it, one flipped bit would cost the whole store.
MANIFEST_COPY = "manifest.copy.json"
LOCK = "store.lock"
ATTACHMENTS = "attachments"
MAX_MANIFEST_BYTES = 1 << 28
_HEAD = b'{"crc32c":"%s",'
_HEAD_BYTES = len(_HEAD % b"00000000")
_REMEMBERED_STORES = 8


@dataclass(frozen=True)
class Manifest:
    uuid: str
    generation: int = 0
    next_id: int = 0
    alignment: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    conversion: Mapping[str, Any] | None = None
    schema: Schema = field(default_factory=Schema)
    segments: tuple[SegmentEntry, ...] = ()
    # The segments last evicted, so that a snapshot pickled just before still finds its episodes.
    evicted: tuple[SegmentEntry, ...] = ()
    attachments: Mapping[str, tuple[str, FileEntry]] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        return sum(segment.live_steps for segment in self.segments)


class _Decoded(NamedTuple):
    data: bytes
    document: Any
    manifest: Manifest


# The last decoding of each file, so that a commit or refresh checks only the segments that changed.
_decoded: dict[Path, _Decoded] = {}


def encode_manifest(manifest: Manifest) -> bytes:
    document = manifest_json.to_document(**vars(manifest))
    return seal(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def seal(document: bytes) -> bytes:
    """Puts the checksum of a JSON object in front, as its first member."""
    return _HEAD % hex_crc32c(document[1:]).encode() + document[1:]


def decode_manifest(data: bytes, path: Path) -> Manifest:
    last = _decoded.get(path)
    if last and last.data == data:
        return last.manifest
    try:
        if data != seal(b"{" + data[_HEAD_BYTES:]):
            raise ValueError("it fails its checksum")
        document = json.loads(data, parse_float=_finite, parse_constant=_finite)
        earlier = (last.document, last.manifest.evicted + last.manifest.segments) if last else (None, ())
        manifest = Manifest(**manifest_json.from_document(document, *earlier))
    except UnsupportedFormatError as error:
        raise UnsupportedFormatError(f"{str(path)!r} has {error}. Upgrade rolloutstore to read it.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    if not last and len(_decoded) >= _REMEMBERED_STORES:
        _decoded.clear()
    _decoded[path] = _Decoded(data, document, manifest)
    return manifest


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("it holds a number that is not finite")
    return number


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    with disk.storage_errors(f"read {str(path)!r}"):
        if not root.exists():
            raise PathNotFoundError(
                f"There is no store at {str(root)!r}. Check the path, or make one with `rolloutstore convert`."
            )
        # Listed first: a store that is being created gets its manifest before any segment.
        has_segments = _has_segments(root) if not path.is_file() else False
        if not path.is_file():
            raise _damaged(path, "it is missing") if has_segments else _foreign(root)
        data = _read_bounded(path)
    if not data.startswith(_HEAD[:10]) and not (root / LOCK).exists() and not _has_segments(root):
        raise _foreign(root)
    return decode_manifest(data, path)


def read_manifest_copy(root: Path) -> Manifest:
    path = root / MANIFEST_COPY
    with disk.storage_errors(f"read {str(path)!r}"):
        if not path.is_file():
            raise _damaged(path, "it is missing")
        return decode_manifest(_read_bounded(path), path)


def _read_bounded(path: Path) -> bytes:
    if path.stat().st_size > MAX_MANIFEST_BYTES:
        raise _damaged(path, f"it is larger than {MAX_MANIFEST_BYTES} bytes")
    return path.read_bytes()


def write_manifest(root: Path, manifest: Manifest) -> None:
    """The commit point of every change. The caller holds the store's lock."""
    data = encode_manifest(manifest)
    try:
        decode_manifest(data, root / MANIFEST)
    except CorruptStoreError as error:
        raise SchemaError(f"This change would make {str(root)!r} unreadable, so it was not made.") from error
    # The copy goes first: it may be ahead by a commit that was never acknowledged, but never behind.
    for name in (MANIFEST_COPY, MANIFEST):
        disk.write_durably(root / f"{name}.new", data)
    for name in (MANIFEST_COPY, MANIFEST):
        os.replace(root / f"{name}.new", root / name)
    disk.sync(root)


def read_attachment(root: Path, manifest: Manifest, name: str) -> bytes:
    file, entry = manifest.attachments[name]
    path = root / ATTACHMENTS / file
    try:
        return disk.read_checked(path, entry)
    except FileNotFoundError:
        raise _damaged(path, "it is missing") from None
    except disk.DamagedFileError as damage:
        raise _damaged(path, str(damage)) from None


def _has_segments(root: Path) -> bool:
    return any((root / SEGMENTS).glob("*/episodes.arrow"))


def _foreign(root: Path) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{str(root)!r} is not a store: it has no rolloutstore {MANIFEST}. "
        "If it holds rollouts, run `rolloutstore convert SRC DST` on it first."
    )


def _damaged(path: Path, cause: str) -> CorruptStoreError:
    return CorruptStoreError(
        f"{str(path)!r} is damaged: {cause}. Restore it from a copy, or run `rolloutstore verify --repair`."
    )
