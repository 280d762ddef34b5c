"""The first pass: learns the shape of every episode, mostly from headers, before anything is written."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
from rolloutstore.ingest.rows import blaming, row_bytes

TEXT = "text"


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


@dataclass(slots=True)
class Surveyed:
    stamp: str
    signatures: list[Signature]
    labels: list[str]
    reading: Reading | None
    problem: str = ""
    is_foreign: bool = False  # the problem is only that it holds something else


def read_unit(unit: Unit, reading: Reading) -> list[SourceEpisode]:
    episodes = unit.episodes(reading)
    with blaming(reading.source.root / unit.name):
        if not any(episode.length for episode in episodes):
            raise NotRolloutsError("it is empty: it holds no steps.")
        return [with_pictures_changed(episode, reading) for episode in episodes]


def stamp_of(unit: Unit, source: Source) -> str:
    """Changes when any of the unit's files does. It is cheap, so it also changes when they are copied."""
    digest = hashlib.blake2b(digest_size=8)
    for path in unit.files(source):
        with blaming(path):
            status = path.stat()
        digest.update(f"{path.name!r} {status.st_size} {status.st_mtime_ns}\n".encode(errors="replace"))
    return digest.hexdigest()


def signature_of(episode: SourceEpisode) -> Signature:
    fields = []
    for key, value in episode.values.items():
        array = value.value if isinstance(value, Attribute) else value
        if isinstance(array, Unstorable):
            fields.append(Field(key, fault=array.reason))
            continue
        dtype = TEXT if array.dtype.hasobject else array.dtype.name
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
    except SourceError as error:
        return Surveyed("", [], [], None, str(error), isinstance(error.__cause__, NotRolloutsError))
    shared: dict[Signature, Signature] = {}
    signatures = [shared.setdefault(found, found) for found in map(signature_of, episodes)]
    return Surveyed(stamp, signatures, [episode.label for episode in episodes], reading)
