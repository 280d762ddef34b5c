"""The manifest as JSON. Reading checks every name and size, and raises ValueError on the first bad one."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from rolloutstore.errors import UnsupportedFormatError
from rolloutstore.format.checksums import BLOCK_BYTES, FileEntry
from rolloutstore.format.schema import DTYPES, RESERVED_VALUES, Column, Schema, check_text, describe, dtype_name
from rolloutstore.format.segment import (
    EPISODES_FILE,
    FILE_NAME,
    SEGMENT_NAME,
    ArrowLocation,
    Location,
    SegmentEntry,
    ShardLocation,
)
from rolloutstore.format.shard import MAX_CHUNK_BYTES, STORED_CODECS, index_bytes

FORMAT_VERSION = 1
ALIGNMENTS = ("obs_first", "action_first", None)
ATTACHMENT_NAME = re.compile(r"[0-9]{1,19}-[0-9]{1,9}-[a-z0-9_-]{1,60}")
_HEX = re.compile(r"[0-9a-f]*")
_MAX_COUNT = 1 << 48
# No data shrinks further than this, so a file's size bounds the memory that its rows take.
_BEST_RATIOS = {"raw": 1, "lz4": 1 << 8, "zstd": 1 << 15}
_T = TypeVar("_T")


def to_document(
    *,
    schema: Schema,
    segments: Sequence[SegmentEntry],
    evicted: Sequence[SegmentEntry],
    attachments: Mapping[str, tuple[str, FileEntry]],
    **plain: Any,
) -> dict[str, Any]:
    return {
        "format": "rolloutstore",
        "version": FORMAT_VERSION,
        "features": [],
        **plain,
        "schema": {
            "columns": {name: _column_document(column) for name, column in schema.columns.items()},
            "values": {name: _column_document(column) for name, column in schema.values.items()},
            "added": schema.added,
            "pending": schema.pending,
        },
        "segments": list(map(_segment_document, segments)),
        "evicted": list(map(_segment_document, evicted)),
        "attachments": {name: {"file": file, **vars(entry)} for name, (file, entry) in attachments.items()},
    }


def _column_document(column: Column) -> dict[str, Any]:
    return {**vars(column), "dtype": dtype_name(column.dtype)}


def _segment_document(segment: SegmentEntry) -> dict[str, Any]:
    return {
        **vars(segment),
        "files": {name: vars(entry) for name, entry in segment.files.items()},
        "columns": {name: {"codec": "arrow", **vars(location)} for name, location in segment.columns.items()},
    }


def from_document(document: Any, earlier: Any = None, entries: Sequence[SegmentEntry] = ()) -> dict[str, Any]:
    """The arguments of a Manifest. An `earlier` document's evicted and live `entries` are reused if unchanged."""
    _require(_get(document, "format", str) == "rolloutstore", "it is of another format")
    if _count(document, "version") != FORMAT_VERSION:
        raise UnsupportedFormatError(f"the unknown format version {document['version']}")
    if _get(document, "features", list):
        raise UnsupportedFormatError(f"the unknown features {document['features']!r:.200}")
    schema = _schema(_get(document, "schema", dict))
    known = {}
    if earlier is not None and earlier["schema"] == document["schema"]:
        sources = earlier["evicted"] + earlier["segments"]
        known = {entry.name: (source, entry) for source, entry in zip(sources, entries, strict=True)}

    def segment(source: Any) -> SegmentEntry:
        seen = known.get(_get(source, "name", str))
        return seen[1] if seen and seen[0] == source else _segment(source, schema)

    segments, evicted = (tuple(map(segment, _get(document, key, list))) for key in ("segments", "evicted"))
    next_id = _count(document, "next_id")
    bounds = [bound for entry in evicted + segments for bound in (entry.first_id, entry.ids.stop)]
    _require(all(a <= b for a, b in pairwise([*bounds, next_id])), "its episode ids are out of order")
    _require(len({s.name for s in evicted + segments}) == len(bounds) // 2, "it names a segment twice")
    _require(document.get("alignment") in ALIGNMENTS, "its alignment is unknown")
    conversion = document.get("conversion")
    if conversion is not None:
        _get(conversion, "finished", bool)
    return {
        "uuid": _get(document, "uuid", str),
        "generation": _count(document, "generation"),
        "next_id": next_id,
        "alignment": document.get("alignment"),
        "attrs": _get(document, "attrs", dict),
        "conversion": conversion,
        "schema": schema,
        "segments": segments,
        "evicted": evicted,
        "attachments": {
            name: (_name(_get(entry, "file", str), ATTACHMENT_NAME), _file(entry, in_blocks=True))
            for name, entry in _get(document, "attachments", dict).items()
        },
    }


def _schema(document: Any) -> Schema:
    columns, values = (
        {name: _column(name, entry) for name, entry in _get(document, key, dict).items()}
        for key in ("columns", "values")
    )
    added, pending = (
        {name: _get(document[key], name, str) for name in _get(document, key, dict)} for key in ("added", "pending")
    )
    _require(pending.keys() <= added.keys() <= columns.keys(), "it adds a column that it does not describe")
    _require(values.keys().isdisjoint([*RESERVED_VALUES, *columns]), "a per-episode value's name is taken")
    return Schema(columns, values, added, pending)


def _column(name: str, document: Any) -> Column:
    dtype, shape = _get(document, "dtype", str), _get(document, "shape", list)
    if dtype not in DTYPES:
        raise UnsupportedFormatError(f"the unknown dtype {dtype!r:.60}")
    _require(all(type(size) is int and size > 0 for size in shape), "a shape is not of positive integers")
    return describe(name, DTYPES[dtype], tuple(shape), _count(document, "history"), _get(document, "final", bool))


def _segment(document: Any, schema: Schema) -> SegmentEntry:
    segment = SegmentEntry(
        name=_name(_get(document, "name", str), SEGMENT_NAME),
        first_id=_count(document, "first_id"),
        episodes=_count(document, "episodes"),
        steps=_count(document, "steps"),
        files={
            _name(name, FILE_NAME): _file(entry, in_blocks="/c." not in name)
            for name, entry in _get(document, "files", dict).items()
        },
        columns={name: _location(entry) for name, entry in _get(document, "columns", dict).items()},
        evicted_episodes=_count(document, "evicted_episodes"),
        evicted_steps=_count(document, "evicted_steps"),
    )
    _require(
        0 < len(segment.live_ids) <= segment.live_steps and segment.evicted_episodes <= segment.evicted_steps,
        "a segment's counts disagree",
    )
    _require(
        EPISODES_FILE in segment.files and segment.files[EPISODES_FILE].size >= 8 * segment.episodes,
        "a segment lacks its episode table",
    )
    _require(all(entry.size for entry in segment.files.values()), "a segment lists an empty file")
    _require(
        schema.columns.keys() - schema.added.keys() <= segment.columns.keys() <= schema.columns.keys(),
        "a segment's columns are not the schema's",
    )
    for name, location in segment.columns.items():
        _check_fit(segment, schema.columns[name], location)
    return segment


def _location(document: Any) -> Location:
    codec, file = _get(document, "codec", str), _get(document, "file", str)
    if codec == "arrow":
        return ArrowLocation(file, check_text(_get(document, "field", str), "A field"), _count(document, "offset"))
    if codec not in STORED_CODECS:
        raise UnsupportedFormatError(f"the unknown codec {codec!r:.60}")
    return ShardLocation(file, codec, _count(document, "chunk_rows"))


def _check_fit(segment: SegmentEntry, column: Column, location: Location) -> None:
    _require(location.file in segment.files, "a column lies in a file that it does not list")
    rows = segment.rows(column)
    if isinstance(location, ShardLocation):
        _require("/c." in location.file and not column.is_text, "a column lies in the wrong kind of file")
        most = max(1, MAX_CHUNK_BYTES // column.row_bytes)
        _require(1 <= location.chunk_rows <= most, "a chunk is empty or too large")
        decoded = max(rows, location.chunk_rows) * column.row_bytes
        needed = index_bytes(rows, location.chunk_rows) + decoded // _BEST_RATIOS[location.codec]
    else:
        _require(location.file.endswith(".arrow"), "a column lies in the wrong kind of file")
        bits = column.dtype.kind == "b"
        needed = location.offset + math.ceil(rows * column.row_bytes / (8 if bits else 1))
    _require(needed <= segment.files[location.file].size, "a column is larger than its file")


def _file(document: Any, *, in_blocks: bool) -> FileEntry:
    entry = FileEntry(_count(document, "size"), _name(_get(document, "crc32c", str), _HEX))
    blocks = -(-entry.size // BLOCK_BYTES) if in_blocks else 1
    _require(len(entry.crc32c) == 8 * blocks, "a file has the wrong number of checksums")
    return entry


def _get(document: Any, key: str, kind: type[_T]) -> _T:
    value = document.get(key) if type(document) is dict else None
    if type(value) is not kind:
        raise ValueError(f"{key!r} is missing or not of type {kind.__name__}")
    return value


def _count(document: Any, key: str) -> int:
    value = _get(document, key, int)
    if not 0 <= value <= _MAX_COUNT:
        raise ValueError(f"{key!r} is out of range")
    return value


def _name(name: str, pattern: re.Pattern[str]) -> str:
    if not pattern.fullmatch(name):
        raise ValueError(f"{name!r:.100} is not allowed as a name or checksum")
    return name


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
