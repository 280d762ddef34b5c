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
    Attribute,
    NotRolloutsError,
    Reading,
    Source,
    SourceEpisode,
    Unit,
    Unstorable,
)
from rolloutstore.ingest.rows import blaming, row_bytes, whole

TEXT = "text"
_MAX_ATTRIBUTE_ITEMS = 1024


class Field(NamedTuple):
    """What one episode has under one key."""

    key: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    history: int = 0
    described: bool = False  # it is per-episode, whatever its shape
    fault: str = ""  # why it cannot be stored


class Signature(NamedTuple):
    """All that the plan needs to know of an episode. Most episodes share theirs with others."""

    length: int
    fields: tuple[Field, ...]
    alignment: str | None


class Remarks(NamedTuple):
    """What the report should say of a unit. Most units share theirs with others."""

    guesses: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    attrs: str = "{}"  # as JSON
    pictures: bool = False


@dataclass(slots=True)
class Surveyed:
    stamp: str = ""
    signatures: Sequence[Signature] = ()
    labels: Sequence[str] = ()
    remarks: Remarks = field(default_factory=Remarks)
    used: Sequence[str] = ()
    problem: str = ""
    is_foreign: bool = False  # the problem is only that it holds something else


def read_unit(unit: Unit, reading: Reading) -> list[SourceEpisode]:
    episodes = unit.episodes(reading)
    with blaming(reading.source.root / unit.name):
        if not any(episode.length for episode in episodes):
            raise SourceError("it is empty: it holds no steps.")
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


def signature_of(episode: SourceEpisode) -> Signature:
    fields = []
    for key, value in episode.values.items():
        array = value.value if isinstance(value, Attribute) else value
        if isinstance(array, Unstorable):
            fields.append(Field(key, fault=array.reason))
            continue
        dtype = _dtype_name(array.dtype)
        history = len(episode.history[key]) if key in episode.history else 0
        fault = ""
        if 0 in array.shape[1:] or (array.shape == (0,) and array is not value):
            fault = "it is empty"
        elif row_bytes(array) > MAX_ROW_BYTES or array.ndim > MAX_AXES:
            fault = f"one row of shape {array.shape[1:]} is past the limit of 1 GiB and {MAX_AXES} axes"
        fields.append(Field(key, dtype, tuple(array.shape), history, array is not value, fault))
    return Signature(episode.length, tuple(fields), episode.alignment)


def survey(source: Source, units: Sequence[Unit]) -> list[Surveyed]:
    return [_survey(source, unit) for unit in units]


def _survey(source: Source, unit: Unit) -> Surveyed:
    reading = Reading(source)
    try:
        stamp = stamp_of(unit, source)
        episodes = read_unit(unit, reading)
        attrs = json.dumps(_attrs(reading))
    except SourceError as error:
        return Surveyed(problem=str(error), is_foreign=isinstance(error.__cause__, NotRolloutsError))
    shared: dict[Signature, Signature] = {}
    signatures = tuple(shared.setdefault(found, found) for found in map(signature_of, episodes))
    remarks = Remarks(tuple(reading.guesses), tuple(reading.left_out), attrs, reading.pictures)
    return Surveyed(stamp, signatures, tuple(episode.label for episode in episodes), remarks, tuple(reading.used))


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
