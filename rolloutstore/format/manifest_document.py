"""The manifest as JSON. Reading checks every name and size, and raises ValueError on the first bad one."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict

from rolloutstore.errors import UnsupportedFormatError
from rolloutstore.format.codecs import registry
from rolloutstore.format.disk import Count, FileEntry, hex_crc32c
from rolloutstore.format.schema import DTYPES, RESERVED_VALUES, Column, Schema, describe, dtype_name
from rolloutstore.format.segment import SegmentEntry, is_shard, pack
from rolloutstore.indices import Indices

FORMAT_VERSION = 3
ALIGNMENTS = ("obs_first", "action_first")
# Of an attachment or a page: the generation that wrote it, a number, and a hint.
SIDE_FILE_NAME = r"\A[0-9]{1,19}-[0-9]{1,9}-[a-z0-9_-]{1,60}(\.copy)?(\.json)?\Z"
CHECKSUM_HEADER = b'{"crc32c":"%s",'
_HEADER_BYTES = len(CHECKSUM_HEADER % b"00000000")
_PLAIN_LISTS: dict[str, type[Any]] = {"gaps": list[tuple[Count, Count]], "deleted": list[Count]}
_T = TypeVar("_T")


class SideFile(Struct, frozen=True):
    file: Annotated[str, Meta(pattern=SIDE_FILE_NAME)]
    size: Count
    crc32c: str

    @property
    def entry(self) -> FileEntry:
        return FileEntry(self.size, self.crc32c)


class _ColumnDocument(Struct):
    dtype: str
    shape: tuple[Annotated[int, Meta(ge=1)] | None, ...]
    history: Count
    final: bool


class SchemaDocument(Struct, omit_defaults=True):
    columns: dict[str, _ColumnDocument]
    values: dict[str, _ColumnDocument]
    added: dict[str, str]
    pending: dict[str, str]
    edited: dict[str, str] = {}
    inputs: dict[str, tuple[str, ...]] = {}
    replaced: tuple[str, ...] = ()
    functions: dict[str, str] = {}
    renames: tuple[dict[str, str], ...] = ()


class _Header(Struct):
    format: Literal["rolloutstore"]
    version: Count
    features: list[Any]


class Document(Struct):
    """What follows the header."""

    uuid: str
    generation: Count
    next_id: Count
    alignment: Literal["obs_first", "action_first"] | None
    attrs: dict[str, Any]
    conversion: dict[str, Any] | None
    schema: SchemaDocument
    segments: tuple[SegmentEntry, ...]
    evicted: tuple[SegmentEntry, ...]
    attachments: dict[str, SideFile]
    pages: tuple[SideFile, ...] = ()
    edited_at: float = 0.0
    splits: tuple[str, ...] = ()
    reordered: bool = False


def to_json(value: object) -> bytes:
    # Not msgspec's encoder: attrs may hold lone surrogates, which only the standard library writes and reads.
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"), allow_nan=False).encode()


def with_checksum_header(document: bytes) -> bytes:
    """Puts the checksum of a JSON object in front, as its first member."""
    return CHECKSUM_HEADER % hex_crc32c(document[1:]).encode() + document[1:]


def passes_its_checksum(data: bytes) -> bool:
    return data == with_checksum_header(b"{" + data[_HEADER_BYTES:])


def encode_document(document: Document) -> bytes:
    return with_checksum_header(to_json(asdict(_Header("rolloutstore", FORMAT_VERSION, [])) | asdict(document)))


def parse_document(data: bytes) -> Document:
    _require(passes_its_checksum(data), "it fails its checksum")
    plain = json.loads(data, parse_float=_finite, parse_constant=_finite)
    header = _typed(plain, _Header)
    if not 1 <= header.version <= FORMAT_VERSION:
        raise UnsupportedFormatError(f"the unknown format version {header.version}")
    if header.features:
        raise UnsupportedFormatError(f"the unknown features {header.features!r:.200}")
    _pack_lists(plain.get("segments"))
    _pack_lists(plain.get("evicted"))
    document = _typed(plain, Document)
    conversion = {"finished": True} if document.conversion is None else document.conversion
    _require(isinstance(conversion.get("finished"), bool), "its conversion has no state")
    return document


def parse_page(data: bytes) -> tuple[SegmentEntry, ...]:
    try:
        entries = msgspec.json.decode(data, type=tuple[SegmentEntry, ...])
    except msgspec.MsgspecError:  # a page of version 2, or a bad one
        _pack_lists(plain := json.loads(data))
        entries = _typed(plain, tuple[SegmentEntry, ...])
    _require(bool(entries), "a page is empty")
    check_order(entries)
    return entries


def _pack_lists(entries: Any) -> None:
    """Version 2 spelled out a segment's gaps, as pairs, and its deleted ranks."""
    for entry in entries if isinstance(entries, list) else ():
        for name in _PLAIN_LISTS.keys() & entry.keys() if isinstance(entry, dict) else ():
            if isinstance(entry[name], list):
                entry[name] = pack(np.array(_typed(entry[name], _PLAIN_LISTS[name])).ravel(order="F"))


def _typed(plain: Any, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"a member is not allowed ({error!s:.300})") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("it holds a number that is not finite")
    return number


def schema_document(schema: Schema) -> SchemaDocument:
    columns, values = (
        {name: _ColumnDocument(dtype_name(c.dtype), c.shape, c.history, c.final) for name, c in described.items()}
        for described in (schema.columns, schema.values)
    )
    members = {member: getattr(schema, member) for member in SchemaDocument.__struct_fields__}
    members.update(columns=columns, values=values)
    return SchemaDocument(**members)


def parse_schema(document: SchemaDocument) -> Schema:
    columns, values = _columns(document.columns), _columns(document.values)
    _require(
        document.pending.keys() <= document.added.keys() <= columns.keys(), "it adds a column that it does not describe"
    )
    _require(values.keys().isdisjoint([*RESERVED_VALUES, *columns]), "a per-episode value's name is taken")
    _require(not any(value.is_ragged for value in values.values()), "a per-episode value has no size")
    members: dict[str, Any] = dict(asdict(document), columns=columns, values=values)
    return Schema(**members)


def _columns(documents: Mapping[str, _ColumnDocument]) -> dict[str, Column]:
    for column in documents.values():
        if column.dtype not in DTYPES:
            raise UnsupportedFormatError(f"the unknown dtype {column.dtype!r:.60}")
        _require(None not in column.shape[1:], "an axis other than a row's first has no size")
    return {name: describe(name, DTYPES[c.dtype], c.shape, c.history, c.final) for name, c in documents.items()}


def check_order(entries: Iterable[SegmentEntry], next_id: int = 1 << 49) -> None:
    """Names begin with the first id, so no name comes twice among segments that are in order."""
    bounds = [bound for entry in entries for bound in (entry.first_id, entry.end_id)]
    _require(all(a <= b for a, b in pairwise([*bounds, next_id])), "its episode ids are out of order")


def check_segment(entry: SegmentEntry, schema: Schema) -> None:
    _require(int(entry.name.partition("-")[0]) == entry.first_id, "a segment's name is not that of its first id")
    live = entry.episodes - entry.evicted_episodes
    if entry.gaps or entry.deleted or entry.missing:
        (gap_ranks, skipped), deleted = entry.numbers(entry.gaps).reshape(2, -1), entry.numbers(entry.deleted)
        lists = [gap_ranks - 1, gap_ranks, deleted, *map(entry.numbers, entry.missing.values())]
        _require(all(_are_ranks(ranks, entry) for ranks in lists), "a segment's lists of episodes are out of order")
        _require(bool((skipped >= 0).all() and skipped.sum(dtype=float) <= 1 << 48), "a segment has impossible gaps")
        live -= int((deleted >= entry.evicted_episodes).sum())
    _require(0 < live <= entry.live_steps and entry.evicted_episodes <= entry.evicted_steps, "its counts disagree")
    table = entry.files.get(entry.table)
    _require(table is not None and table.size >= 8 * entry.episodes, "a segment lacks its episode table")
    for name, file in entry.files.items():
        _require(len(file.crc32c) == 8 * (1 if is_shard(name) else file.blocks), "a file has too few or many checksums")
    _require(
        schema.columns.keys() - schema.added.keys() <= entry.columns.keys() <= schema.columns.keys(),
        "a segment's columns are not the schema's",
    )
    for name, location in entry.columns.items():
        if location.codec not in registry():
            raise UnsupportedFormatError(f"the unknown codec {location.codec!r:.60}")
        _require(location.file in entry.files, "a column lies in a file that it does not list")
        column = schema.columns[name]
        registry()[location.codec].check(location, column, entry.rows(column), entry.files[location.file].size)


def _are_ranks(numbers: Indices, entry: SegmentEntry) -> bool:
    return bool(((numbers >= 0) & (numbers < entry.episodes)).all() and (np.diff(numbers) > 0).all())


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
