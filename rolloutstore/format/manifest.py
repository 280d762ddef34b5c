"""The manifest: the one file that says what a store is."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolloutstore.errors import CorruptStoreError, PathNotFoundError, UnsupportedFormatError
from rolloutstore.format import disk, manifest_json
from rolloutstore.format.checksums import FileEntry, hex_crc32c
from rolloutstore.format.schema import Schema
from rolloutstore.format.segment import SEGMENTS, SegmentEntry

MANIFEST = "manifest.json"
NEXT_MANIFEST = "manifest.json.new"
LOCK = "store.lock"
ATTACHMENTS = "attachments"
MAX_MANIFEST_BYTES = 1 << 28
_HEAD = b'{"crc32c":"%s",'
_HEAD_BYTES = len(_HEAD % b"00000000")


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


def encode_manifest(manifest: Manifest) -> bytes:
    document = manifest_json.to_document(**vars(manifest))
    return seal(json.dumps(document, separators=(",", ":"), allow_nan=False).encode())


def seal(document: bytes) -> bytes:
    """Puts the checksum of a JSON object in front, as its first member."""
    return _HEAD % hex_crc32c(document[1:]).encode() + document[1:]


def decode_manifest(data: bytes, path: Path) -> Manifest:
    try:
        sealed = data == seal(b"{" + data[_HEAD_BYTES:])
        if not sealed:
            raise ValueError("it fails its checksum")
        return Manifest(**manifest_json.from_document(json.loads(data)))
    except UnsupportedFormatError as error:
        raise UnsupportedFormatError(f"{str(path)!r} has {error}. Upgrade rolloutstore to read it.") from None
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None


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
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise _damaged(path, f"it is larger than {MAX_MANIFEST_BYTES} bytes")
        data = path.read_bytes()
    if not data.startswith(_HEAD[:10]) and not (root / LOCK).exists() and not _has_segments(root):
        raise _foreign(root)
    return decode_manifest(data, path)


def write_manifest(root: Path, manifest: Manifest) -> None:
    """The commit point of every change. The caller holds the store's lock."""
    disk.write_durably(root / NEXT_MANIFEST, encode_manifest(manifest))
    os.replace(root / NEXT_MANIFEST, root / MANIFEST)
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
    return CorruptStoreError(f"{str(path)!r} is damaged: {cause}. Restore it from a copy, or convert again.")
