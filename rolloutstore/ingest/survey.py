"""The first pass over a source. It settles the recipe and learns every episode's shapes, before anything is written."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.errors import ArgumentError, SourceError
from rolloutstore.format.schema import ELEMENT_NAMES, MAX_AXES, MAX_ROW_BYTES
from rolloutstore.ingest.names import TIME
from rolloutstore.ingest.pictures import with_pictures_changed
from rolloutstore.ingest.protocol import EMPTY, Attribute, Part, SourceEpisode, UnsettledError, Unstorable
from rolloutstore.ingest.recipe import Layout
from rolloutstore.ingest.report import Notes, Problem, progress_bar, some
from rolloutstore.ingest.rows import FrameRows, RaggedRows, row_bytes
from rolloutstore.ingest.source import Listing, Source, reader
from rolloutstore.media.encoded import encoded_of
from rolloutstore.workers import Workers

TEXT, LOOSE_JPEG = "text", "jpeg files"
_SAMPLES, _SAMPLE_BYTES = 8, 256 << 20


class ValueFacts(NamedTuple):
    """What one episode has under one key."""

    dtype: str = ""
    shape: tuple[Any, ...] = ()  # (rows, None, ...) where the rows have changing length
    history: int = 0
    is_value: bool = False  # it is a per-episode value, whatever its shape
    is_frames: bool = False  # it is a step column, however many rows it has
    encoding: str = ""  # "video", "jpeg" or LOOSE_JPEG, if a store could keep its bytes
    fault: Unstorable | None = None
    ragged_bytes: int = 0  # about those of one row of changing length
    simpler: Any = None  # the `Field` that may stand for this column, if no episode needs it in full
    is_optional: bool = False


class Shapes(NamedTuple):
    """All that planning needs to know of an episode. Most episodes share theirs with others."""

    length: int
    items: tuple[tuple[str, ValueFacts], ...]
    alignment: str | None
    keeps_names: bool
    is_exact: bool

    @property
    def fields(self) -> dict[str, ValueFacts]:
        return dict(self.items)


@dataclass(slots=True)
class SurveyedPart:
    part: Part
    layout: Layout
    fingerprint: str = ""
    episodes: Sequence[Shapes] = ()
    labels: Sequence[str] = ()
    digests: Sequence[bytes] = ()
    notes: Notes | None = None
    problem: Problem | None = None


@dataclass
class Survey:
    source: Source  # its recipe now has a layout for every part
    notes: Notes
    layouts: dict[str, Layout]  # by the structure of their files, for the files that a later run finds
    parts: list[SurveyedPart] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    step_rates: set[float] = field(default_factory=set)  # of the parts whose streams were put on one clock


class Earlier(NamedTuple):
    """What earlier runs over this source have settled."""

    parts: Sequence[str] = ()
    layouts: Mapping[str, Layout] = {}
    is_recipe_given: bool = False


def survey(listing: Listing, parts: list[Part], earlier: Earlier, workers: Workers, progress: bool) -> Survey:
    source, known = listing.source, set(earlier.parts)
    recipe = source.recipe
    # A recipe that was guessed says nothing of a new kind of file, so new parts go by their structure instead.
    given = {p.name: recipe.layout_of(p.name) for p in parts if earlier.is_recipe_given or p.name in known}
    jobs = [(part, given.get(part.name) or Layout()) for part in parts]
    found = Survey(source, listing.notes, reader().guess_layouts(source, _samples(source, jobs), earlier.layouts))
    layouts = {name: recipe.layout_of(name) for name in earlier.parts}
    shared: dict[Any, Any] = {}  # equal findings are kept once, however many files there are
    with (
        workers.results(partial(_survey_part, source, found.layouts), jobs, batched=True) as results,
        progress_bar("Looking", len(jobs), "file", progress) as bar,
    ):
        for surveyed in results:
            surveyed.episodes = tuple(shared.setdefault(shapes, shapes) for shapes in surveyed.episodes)
            layouts[surveyed.part.name] = surveyed.layout = shared.setdefault(repr(surveyed.layout), surveyed.layout)
            surveyed.problem = surveyed.problem or _other_names(surveyed, found)
            notes, surveyed.notes = surveyed.notes or Notes(), None
            found.notes.add(notes, surveyed.part.name)
            if surveyed.problem:
                found.problems.append(surveyed.problem)
            else:
                found.parts.append(surveyed)
                if (steps := notes.streams.get(TIME)) and steps.seconds:
                    found.step_rates.add(steps.rate)
            bar.update()
    found.source = replace(source, recipe=recipe.with_layouts(layouts))
    if found.parts and all(problem.is_damage for problem in found.problems):
        _check_whole_source(listing, found, earlier)
    return found


def _other_names(surveyed: SurveyedPart, found: Survey) -> Problem | None:
    """Two robots may have equally many joints."""
    if surveyed.notes and surveyed.notes.streams:
        known = found.notes.attrs.get(ELEMENT_NAMES, {})
        for key, names in surveyed.notes.attrs.get(ELEMENT_NAMES, {}).items():
            if known.get(key, names) != names and not found.source.options.drops(key):
                place = found.source.place(surveyed.part.name)
                return Problem(f"{place}: {key!r} holds {some(names)}, and in earlier episodes {some(known[key])}.")
    return None


def _samples(source: Source, jobs: list[tuple[Part, Layout]]) -> list[tuple[Part, Layout]]:
    """Spread evenly over the source, and few enough to hold in memory."""
    samples, size = list[tuple[Part, Layout]](), 0
    for at in np.unique(np.linspace(0, len(jobs) - 1, min(len(jobs), _SAMPLES)).astype(int)):
        with suppress(OSError):  # examining the part reports it
            size += sum(os.path.getsize(source.path_of(name)) for name in jobs[at][0].files)
        if samples and size > _SAMPLE_BYTES:
            break
        samples.append(jobs[at])
    return samples


def _check_whole_source(listing: Listing, found: Survey, earlier: Earlier) -> None:
    lengths = [shapes.length for surveyed in found.parts for shapes in surveyed.episodes]
    digests = [(surveyed.part.name, digest) for surveyed in found.parts for digest in surveyed.digests]
    is_all = len(found.parts) == len(listing.parts)
    lengths = lengths if is_all or not earlier.parts else []
    texts = reader().check_nothing_is_lost(listing, lengths, digests, found.notes)
    found.problems += [Problem(text, is_damage=False) for text in texts]
    if earlier.is_recipe_given and not earlier.parts and is_all:
        # A mark that a file lacks is passed over, so a misspelt one would cut nothing.
        marks = {key for surveyed in found.parts for key in surveyed.layout.marks or ()}
        if missing := marks - found.notes.names:
            raise ArgumentError(f"The recipe cuts episodes by {min(missing)!r}, which no file has to cut by.")


def _survey_part(source: Source, known: Mapping[str, Layout], part: Part, given: Layout) -> SurveyedPart:
    try:
        fingerprint = source.fingerprint(part)
        episodes, layout, notes, digests = reader().examine(source, part, given, known)
    except SourceError as error:
        is_sound = any(isinstance(each, UnsettledError) for each in (error, error.__cause__))
        return SurveyedPart(part, given, problem=Problem(str(error), is_damage=not is_sound))
    shared: dict[Shapes, Shapes] = {}
    shapes = (shapes_of(with_pictures_changed(episode, source.options, notes)) for episode in episodes)
    found = tuple(shared.setdefault(each, each) for each in shapes)
    return SurveyedPart(part, layout, fingerprint, found, [episode.label for episode in episodes], digests, notes)


def read_part(source: Source, part: Part) -> list[SourceEpisode]:
    """As the recipe says, with no guess."""
    return [with_pictures_changed(episode, source.options, Notes()) for episode in reader().read(source, part)]


def shapes_of(episode: SourceEpisode) -> Shapes:
    fields = {key: _field(value, len(episode.history.get(key, ()))) for key, value in episode.values.items()}
    for key in episode.simpler.keys() & fields.keys():
        fields[key] = fields[key]._replace(simpler=_field(episode.simpler[key], 0))
    for key in episode.optional & fields.keys():
        fields[key] = fields[key]._replace(is_optional=True)
    return Shapes(episode.length, tuple(fields.items()), episode.alignment, episode.keeps_names, episode.is_exact)


def _field(value: Any, history: int) -> ValueFacts:
    is_value = isinstance(value, Attribute)
    array = value.value if is_value else value
    if isinstance(array, Unstorable):
        return ValueFacts(fault=array)
    if 0 in array.shape:
        return ValueFacts(fault=EMPTY)
    if isinstance(array, RaggedRows):
        size = 1 << array.usual_bytes.bit_length()  # rounded, so that episodes can share their `Shapes`
        return ValueFacts(
            _dtype_name(array.item.dtype), (len(array), None, *array.item.shape), history, ragged_bytes=size
        )
    if row_bytes(array) > MAX_ROW_BYTES or array.ndim > MAX_AXES:
        return ValueFacts(
            fault=Unstorable(f"a row of {array.shape[1:]} is past the limit of 1 GiB and {MAX_AXES} axes")
        )
    encoded, encoding = encoded_of(array), ""
    if encoded is not None:
        encoding = LOOSE_JPEG if encoded.is_loose else encoded.codec
    return ValueFacts(_dtype_name(array.dtype), array.shape, history, is_value, isinstance(array, FrameRows), encoding)


@lru_cache(maxsize=64)  # NumPy works the name out each time, and this runs for every column of every episode
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return TEXT if dtype.hasobject else dtype.name
