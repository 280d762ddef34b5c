"""The first pass: learns the shape of every episode, mostly from headers, before anything is written."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import MAX_AXES, MAX_ROW_BYTES
from rolloutstore.ingest.pictures import with_pictures_changed
from rolloutstore.ingest.protocol import (
    READ_HINT,
    Attribute,
    NotRolloutsError,
    SourceEpisode,
    UnsettledError,
    Unstorable,
)
from rolloutstore.ingest.recipe import Answers
from rolloutstore.ingest.report import Problem
from rolloutstore.ingest.rows import blaming, row_bytes, whole
from rolloutstore.ingest.source import Reading, Source, Unit, Vote
from rolloutstore.media.encoded import encoded_of

TEXT, LOOSE_JPEG = "text", "jpeg files"
_MAX_ATTRIBUTE_ITEMS = 1024


class Field(NamedTuple):
    """What one episode has under one key."""

    key: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    history: int = 0
    described: bool = False  # it is per-episode, whatever its shape
    fault: str = ""  # why it cannot be stored
    is_unreadable: bool = False
    may_be_final: bool = False  # whatever its role
    encoding: str = ""  # "video", "jpeg" or LOOSE_JPEG, if a store could keep its bytes


class Signature(NamedTuple):
    """All that the plan needs to know of an episode. Most episodes share theirs with others."""

    length: int
    fields: tuple[Field, ...]
    alignment: str | None
    keeps_names: bool


class Remarks(NamedTuple):
    """What the report should say of a unit. Most units share theirs with others."""

    guesses: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    left_out: tuple[tuple[str, bool], ...] = ()
    attrs: str = "{}"  # as JSON
    pictures: bool = False
    formats: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    cut_by: tuple[str, ...] = ()
    is_stated: bool = False  # a named format gave the episodes


@dataclass(slots=True)
class Surveyed:
    stamp: str = ""
    signatures: Sequence[Signature] = ()
    labels: Sequence[str] = ()
    remarks: Remarks = field(default_factory=Remarks)
    used: Sequence[str] = ()
    digests: Sequence[bytes] = ()
    outline: str = ""
    votes: tuple[tuple[Vote, int], ...] = ()
    problem: Problem | None = None
    is_foreign: bool = False  # the problem is only that it holds something else


def read_unit(unit: Unit, source: Source) -> list[SourceEpisode]:
    """As the recipe says."""
    return _read(unit, Reading(source, source.recipe.answers(unit.name), unit.name))


def _read(unit: Unit, reading: Reading, digests: list[bytes] | None = None) -> list[SourceEpisode]:
    """Given `digests`, it audits the episodes too."""
    episodes = unit.episodes(reading)
    with blaming(reading.source.root / unit.name):
        if not any(episode.length for episode in episodes):
            raise SourceError("it is empty: it holds no steps.")
        if digests is not None:
            digests += reading.source.converters().layout.audit(episodes, reading)
        return [with_pictures_changed(episode, reading) for episode in episodes]


def stamp_of(unit: Unit, source: Source) -> str:
    """Changes when any of the unit's files does. It is cheap, so it also changes when they are copied."""
    digest = hashlib.blake2b(digest_size=8)
    for path in unit.files(source):
        with blaming(path):
            status = path.stat()
        digest.update(f"{path.name!r} {status.st_size} {status.st_mtime_ns}\n".encode(errors="replace"))
    return digest.hexdigest()


@lru_cache(maxsize=64)  # NumPy works the name out each time, and this runs for every column of every episode
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return TEXT if dtype.hasobject else dtype.name


def _encoding(array: object) -> str:
    encoded = encoded_of(array)
    return "" if encoded is None or not encoded.can_keep else LOOSE_JPEG if encoded.is_loose else encoded.codec


def signature_of(episode: SourceEpisode) -> Signature:
    fields = []
    for key, value in episode.values.items():
        array = value.value if isinstance(value, Attribute) else value
        if isinstance(array, Unstorable):
            fields.append(Field(key, fault=array.reason, is_unreadable=array.is_unreadable))
            continue
        dtype = _dtype_name(array.dtype)
        history = len(episode.history[key]) if key in episode.history else 0
        fault = ""
        if 0 in array.shape[1:] or (array.shape == (0,) and array is not value):
            fault = "it is empty"
        elif row_bytes(array) > MAX_ROW_BYTES or array.ndim > MAX_AXES:
            fault = f"one row of shape {array.shape[1:]} is past the limit of 1 GiB and {MAX_AXES} axes"
        fields.append(
            Field(
                key,
                dtype,
                tuple(array.shape),
                history,
                array is not value,
                fault,
                False,
                episode.any_final_row,
                _encoding(array),
            )
        )
    return Signature(episode.length, tuple(fields), episode.alignment, episode.keeps_names)


def survey(source: Source, jobs: Sequence[tuple[Unit, Answers]]) -> list[Surveyed]:
    return [_survey(unit, Reading(source, answers, unit.name)) for unit, answers in jobs]


def _survey(unit: Unit, reading: Reading) -> Surveyed:
    found, digests = Surveyed(), list[bytes]()
    try:
        found.stamp = stamp_of(unit, reading.source)
        episodes = _read(unit, reading, digests)
        attrs = json.dumps(_attrs(reading))
    except SourceError as error:
        found.is_foreign = isinstance(error.__cause__, NotRolloutsError)
        text = f"{error}\n{READ_HINT}" if found.is_foreign and not reading.source.read else str(error)
        found.problem, attrs = Problem(text, not isinstance(error.__cause__, UnsettledError)), "{}"
    else:
        shared: dict[Signature, Signature] = {}
        found.signatures = tuple(shared.setdefault(each, each) for each in map(signature_of, episodes))
        found.labels, found.digests = tuple(episode.label for episode in episodes), digests
        found.used = tuple(reading.used)
    found.votes = tuple(reading.votes.items())
    if reading.outlines:
        found.outline = hashlib.blake2b(ascii(sorted(reading.outlines)).encode(), digest_size=6).hexdigest()
    found.remarks = Remarks(
        guesses=tuple(reading.guesses),
        doubts=tuple(reading.doubts),
        left_out=tuple(reading.left_out.items()),
        attrs=attrs,
        pictures=reading.pictures,
        formats=tuple(sorted(reading.formats)),
        dropped=tuple(sorted(reading.dropped)),
        cut_by=tuple(sorted(reading.cut_by)),
        is_stated=reading.is_stated,
    )
    return found


def _attrs(reading: Reading) -> dict[str, Any]:
    attrs = dict(reading.attrs)
    for key, value in reading.described.items():
        if math.prod(value.shape) > _MAX_ATTRIBUTE_ITEMS:
            reading.leave_out(repr(key), "it is too large for an attribute of the store")
        elif value.dtype.kind == "f" and not np.isfinite(whole(value)).all():
            attrs[key] = str(whole(value).tolist())  # JSON has no NaN or infinity
        else:
            attrs[key] = whole(value).tolist()
    return attrs
