"""Files whose paths differ only in numbers or names form a series. A few samples tell what each series holds."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import structs

from rolloutstore.errors import MissingExtraError, SourceError
from rolloutstore.ingest.clocks import Times
from rolloutstore.ingest.names import CORE, find_roles, name_pattern, natural_key, usual_role, words_in, writable
from rolloutstore.ingest.protocol import NotRolloutsError
from rolloutstore.ingest.recipe import Layout, Spelling
from rolloutstore.ingest.rows import blaming
from rolloutstore.ingest.source import Source
from rolloutstore.pictures import is_picture

from .. import containers
from ..containers import pictures
from ..containers.video import read_video
from ..read.groups import ANY, EPISODE, NAME, STEP, STEP_NAME, Key, media_kind, normalised, without_suffix, words_of
from ..read.motion import Motion
from ..read.nesting import EPISODE_WORD, FIELD, episodes_in, unwrapped
from ..read.reading import Reading
from ..read.series import one_step
from ..read.streams import TIME_WORDS
from ..read.table import Table
from ..read.values import flatten, is_tuple, shape_of
from .layout import is_one_step, path_columns
from .nesting import guess_nesting
from .times import times_in

# A hash, or a number. A decimal point belongs to the number, except in a version such as 1.2.3.
_UUID, _HEX = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", r"(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}"
_HASH = rf"(?<![0-9A-Za-z])(?:{_UUID}|{_HEX})(?![0-9A-Za-z])"
_VARIABLE = re.compile(rf"({_HASH}|(?<![0-9])[0-9]+(?:\.[0-9]+(?![.0-9]))?)")
_EPISODE_BEFORE = re.compile(rf"(?i)(.*[^a-z])?{EPISODE_WORD}[_\- ]?")
_CAMERA_BEFORE = re.compile(r"(?i).*(cam|camera|view|sensor|kinect|realsense|zed)s?[_\- ]?")
_SEPARATORS = "_-. "
_MOST_LOOKS = 48  # files that are opened to compare the series of one suffix and depth
_WEIGHTS = re.compile(r"weight|bias|kernel|state_dict|optimizer|params")
MOST_CAMERAS = 16
FEW_ROWS = 16  # an array this short may be a setting or a goal, and not steps
_T = TypeVar("_T")


def spread(items: list[_T], count: int) -> list[_T]:
    """About `count` of them, from all over the list."""
    return items[:: max(1, len(items) // count)]


def role_in_name(label: str) -> tuple[str | None, tuple[str, ...]]:
    """A usual name at either end of a file's name, and the other words: `expert_obs` gives `obs` and `expert`."""
    words = [word for word in re.split(r"[_\-. ]+|(?<=[a-zA-Z])(?=\d+$)", label) if word]
    for size in range(min(len(words), 3), 0, -1):
        for own, rest in ((words[-size:], words[:-size]), (words[:size], words[size:])):
            if usual_role("_".join(own)) and not own[-1].isdigit() and (len(own[0]) > 1 or not rest):
                return "_".join(own), tuple(word for word in rest if not word.isdigit())
    return None, ()


class Facts(NamedTuple):
    """What one file holds."""

    kind: str  # "still", "clip", "table", "episodes", "step", "description", "words", "unknown" or "broken"
    form: Any = None  # files with the same form hold the same columns
    rows: int = 0
    roles: frozenset[str] = frozenset()  # of obs, action and reward
    table: Table | None = None
    is_bare: bool = False  # it is one array without a name
    is_text: bool = False
    times: Times | None = None  # a video's own

    @property
    def is_complete(self) -> bool:
        """Whether it needs no other file to be episodes."""
        return len(self.roles) > 1 and self.kind in ("table", "episodes")


class Looker:
    """Looks into a file once."""

    def __init__(self, source: Source, recognises: Any) -> None:
        self.source, self._recognises, self._facts = source, recognises, dict[str, Facts]()

    def __call__(self, name: str) -> Facts:
        if name not in self._facts:
            try:
                with blaming(self.source.path_of(name)):
                    self._facts[name] = self._look(name)
            except (SourceError, MissingExtraError):
                self._facts[name] = Facts("broken", is_text=containers.by_suffix(name) is containers.TEXT)
        return self._facts[name]

    def _look(self, name: str) -> Facts:
        path, reading, kind = self.source.path_of(name), Reading(self.source), media_kind(name)
        if kind == "still":
            frames = pictures.frame_rows([path])
            return Facts("still", (frames.shape[1:], frames.dtype))
        if kind:
            frames = pictures.gif_rows(path, None) if kind == "gif" else read_video(path).frames
            return Facts("clip", kind, len(frames), times=frames.times)
        container = containers.container_of(path)
        if container is None:
            return Facts("unknown")
        spelling = None
        if container is containers.TEXT:
            given = Spelling(encoding=self.source.options.encoding)
            spelling, undecided = reading.spelling_of(path, given)
            likeliest = {column: own.kinds[0] for column, own in undecided.items() if own and own.kinds}
            spelling = structs.replace(spelling, cells=spelling.cells | likeliest)
        content = reading.load(path, spelling)
        if self._recognises(content):
            return Facts("episodes", "stated", roles=frozenset(CORE))
        return _facts(one_step(content, spelling), reading)._replace(is_text=spelling is not None)


def _facts(content: Any, reading: Reading) -> Facts:
    options = reading.options
    if isinstance(content, str):
        return Facts("words", "words")
    if _is_transition(content):
        return Facts("step", "tuple", roles=frozenset(CORE))
    try:
        episodes = episodes_in(content, guess_nesting([content], "", Layout(), options), reading)
    except NotRolloutsError:
        values = flatten(content, reading)
        roles = frozenset(find_roles(values, options.rename).values()) & frozenset(CORE)
        return Facts("description", frozenset(values), roles=roles)
    first = next((episode for episode in episodes if episode.length), episodes[0])
    is_bare = list(first.values) == ["obs"] and "dict" not in shape_of(unwrapped(content))
    values = {"array": first.values["obs"]} if is_bare else first.values
    table = Table(values, options)
    roles = frozenset(CORE if any(key.startswith(FIELD) for key in values) else table.roles.values()) & frozenset(CORE)
    array = next(iter(table.arrays.values()), None)
    form: Any = frozenset(map(name_pattern, values))
    if is_bare and array is not None:
        form = array.shape[1:], array.dtype.kind
    if len(episodes) > 1 or first.is_whole:
        return Facts("episodes", form, sum(episode.length for episode in episodes), roles, table, is_bare)
    if not roles and sum(bool(_WEIGHTS.search(key)) for key in values) * 2 > len(values):
        return Facts("description", form)
    return Facts("step" if is_one_step(table) else "table", form, first.length, roles, table, is_bare)


def _is_transition(content: Any) -> bool:
    """A tuple with a reward, a flag, and two observations of one shape."""
    shapes = [shape_of(field) for field in content] if is_tuple(content) else []
    arrays = [shape for shape in shapes if shape]
    return len(shapes) - len(arrays) >= 2 and len(arrays) <= 3 and len(set(arrays)) < len(arrays)


@dataclass(eq=False)
class Series:
    """Paths that are `texts` with a value in each slot between them."""

    texts: list[str]
    files: dict[Key, str]  # by the values of their slots
    look: Looker
    uses: dict[int, str] = field(default_factory=dict)  # the placeholder of each slot that has been given a meaning
    _groups: dict[tuple[int, ...], dict[Key, list[str]]] = field(default_factory=dict)

    @property
    def slots(self) -> range:
        return range(len(self.texts) - 1)

    @cached_property
    def values(self) -> list[set[str]]:
        return [{normalised(own[slot]) for own in self.files} for slot in self.slots]

    @cached_property
    def _numbers(self) -> list[bool]:
        return [all(text.replace(".", "", 1).isdigit() and text.isascii() for text in own) for own in self.values]

    def is_number(self, slot: int) -> bool:
        return self._numbers[slot]

    def follows_episode_word(self, slot: int) -> bool:
        return bool(_EPISODE_BEFORE.fullmatch(self.texts[slot]))

    def follows_camera_word(self, slot: int) -> bool:
        return bool(_CAMERA_BEFORE.fullmatch(self.texts[slot]))

    def use_as_keys(self, slots: Iterable[int]) -> None:
        self.uses |= {slot: EPISODE if self.is_number(slot) else NAME for slot in slots}

    @property
    def open_slots(self) -> list[int]:
        """Those that vary, and have no meaning yet."""
        return [slot for slot in self.slots if slot not in self.uses and len(self.values[slot]) > 1]

    def is_in_file_name(self, slot: int) -> bool:
        return not any("/" in text for text in self.texts[slot + 1 :])

    def grouped(self, slots: Sequence[int]) -> dict[Key, list[str]]:
        """The files by their values in these slots, in natural order."""
        if tuple(slots) not in self._groups:
            found = defaultdict(list)
            for own, name in self.files.items():
                found[tuple(normalised(own[slot]) for slot in slots)].append(name)
            self._groups[tuple(slots)] = dict(sorted(found.items(), key=lambda pair: natural_key("/".join(pair[0]))))
        return self._groups[tuple(slots)]

    def runs(self) -> dict[Key, list[str]]:
        """The files of each of its tables, videos or runs of steps."""
        return self.grouped(self.open_slots)

    def rows_of(self, run: Sequence[str]) -> int:
        return len(run) if self.has_steps else self.look(run[0]).rows

    def times_of(self, run: Sequence[str]) -> Times | None:
        """Those in a table, or in the names of a run of steps."""
        if self.media in ("gif", "video"):
            return None
        if self.has_steps:
            return times_in({"": np.zeros(len(run))}, run)
        table = self.look(run[0]).table
        if table is None or self.look(run[0]).kind != "table":
            return None
        return times_in({self.label: table.values["array"]} if self.look(run[0]).is_bare else table.values)

    @cached_property
    def times(self) -> Times | None:
        """Of the first of a few runs that has any."""
        runs = list(self.runs().values())
        found = map(self.times_of, [runs[0], runs[len(runs) // 2], runs[-1]] if self.facts.is_text else runs[:1])
        return next((own for own in found if own is not None), None)

    @cached_property
    def has_only_times(self) -> bool:
        """Whether it is a file of times for something else. A frame number may stand beside them."""
        arrays = list(self.facts.table.arrays.values()) if self.facts.table else []
        floats = [array for array in arrays if array.dtype.kind == "f"]
        is_narrow = 0 < len(arrays) < 3 and len(floats) < 2 and all(array.shape[1:] in ((), (1,)) for array in arrays)
        is_named = len(arrays) == 1 or not TIME_WORDS.isdisjoint(words_in(self.label))
        return is_narrow and is_named and not self.has_steps and self.times is not None

    def some_lengths(self) -> list[int]:
        return [self.rows_of(run) for run in spread(list(self.runs().values()), 3)]

    @property
    def total_rows(self) -> int:
        """An estimate."""
        return len(self.files) * (1 if self.has_steps else max(self.facts.rows, self.media is not None))

    @property
    def has_steps(self) -> bool:
        """Whether each file is one step."""
        return not {STEP, STEP_NAME}.isdisjoint(self.uses.values())

    @property
    def is_timed(self) -> bool:
        """Whether it may have a row for each step."""
        return self.has_steps or self.media in ("gif", "video") or self.facts.kind in ("table", "episodes", "step")

    @property
    def label(self) -> str:
        """The last words in its paths that are the same in all."""
        template = self.template if self.uses or not self.open_slots else ANY.join(self.texts)
        return next(filter(None, map(words_of, reversed(without_suffix(template).split("/")))), "")

    @property
    def roles(self) -> frozenset[str]:
        """Of observations, actions and rewards: those that its keys have, or else its name."""
        if self.media:
            return frozenset()
        named = usual_role(role_in_name(self.label)[0] or "") if self.is_timed else None
        return self.facts.roles or frozenset(role for role in CORE if role == named)

    @property
    def main_roles(self) -> frozenset[str]:
        """Rewards are left out, since training curves have them too."""
        return self.roles - {"reward"}

    def is_like(self, other: "Series") -> bool:
        """Whether its files could be more of the other's."""
        ours, theirs = self.facts.form, other.facts.form
        if self.media or other.media:
            return (self.media, ours, self.has_steps) == (other.media, theirs, other.has_steps)
        if isinstance(ours, frozenset) and isinstance(theirs, frozenset) and self.suffix == other.suffix:
            return 2 * len(ours & theirs) > max(len(ours), len(theirs))  # two robots share most of their columns
        return bool(ours == theirs)

    def split(self, slot: int) -> list["Series"]:
        """A series for each value of a slot."""
        found = defaultdict[str, dict[Key, str]](dict)
        for own, name in self.files.items():
            found[normalised(own[slot])][own] = name
        return [
            Series(self.texts, found[value], self.look, dict(self.uses)) for value in sorted(found, key=natural_key)
        ]

    @property
    def template(self) -> str:
        """A slot without a meaning is spelled out if it has one value."""
        first, text = next(iter(self.files)), self.texts[0]
        for slot in self.slots:
            is_fixed = len({own[slot] for own in self.files}) == 1
            text += self.uses.get(slot, first[slot] if is_fixed else ANY) + self.texts[slot + 1]
        return writable(text)

    @property
    def first(self) -> str:
        return next(iter(self.files.values()))

    @cached_property
    def samples(self) -> list[Facts]:
        """Of its first, middle and last file, without those that cannot be read."""
        names = list(self.files.values())
        names = list(dict.fromkeys([names[0], names[len(names) // 2], names[-1]]))
        if os.path.isfile(path := self.look.source.path_of(names[0])) and os.path.getsize(path) > 64 << 20:
            names = names[:1]
        return [facts for facts in map(self.look, names) if facts.kind != "broken"]

    @cached_property
    def facts(self) -> Facts:
        """Of its first file, unless that cannot be read, or is a log that has one row by chance."""
        facts = self.look(self.first)
        if facts.kind == "description" and facts.is_text:
            tables = (own for own in self.samples if own.kind == "table" and own.form == facts.form and own.table)
            return next((own for own in tables if own.table and times_in(own.table.values) is not None), facts)
        return facts if facts.kind != "broken" else next(iter(self.samples), facts)

    @property
    def is_uneven(self) -> bool:
        return len({facts.rows for facts in self.samples}) > 1

    @property
    def is_text_table(self) -> bool:
        return self.facts.kind == "table" and self.facts.is_text and not self.facts.is_bare

    @property
    def is_list_of_texts(self) -> bool:
        arrays = self.facts.table.arrays.values() if self.facts.table else ()
        return self.facts.is_bare and all(array.dtype.hasobject for array in arrays)

    @property
    def folder(self) -> str:
        return self.first.rpartition("/")[0]

    @property
    def suffix(self) -> str:
        return self.first[len(without_suffix(self.first)) :]

    @property
    def media(self) -> str | None:
        return media_kind(self.first)

    @cached_property
    def names_in_rows(self) -> set[str]:
        """The names of some files that its rows lead to."""
        table = self.facts.table
        texts = [text for key in path_columns(table) for text in table.arrays[key][:8]] if table else []
        return {text.strip().replace("\\", "/").rpartition("/")[2] for text in texts}

    @cached_property
    def is_smooth(self) -> bool:
        return any(Motion(facts.table).is_smooth for facts in self.samples if facts.table)


def find_series(names: Iterable[str], look: Looker) -> list[Series]:
    by_texts = defaultdict[tuple[str, ...], dict[Key, str]](dict)
    for name in names:
        stem = without_suffix(name)
        texts = _VARIABLE.split(stem)
        texts[-1] += name[len(stem) :]
        by_texts[tuple(texts[::2])][tuple(texts[1::2])] = name
    buckets = defaultdict(list)
    for fixed, files in by_texts.items():
        series = Series(list(fixed), files, look)
        buckets[series.first.count("/"), series.suffix, _varying_levels(series)].append(series)
    return [_merged(alike) for bucket in buckets.values() for alike in _by_form(bucket)]


def _level_of(series: Series, slot: int) -> int:
    """How many folders deep a slot is."""
    return sum(text.count("/") for text in series.texts[: slot + 1])


def _varying_levels(series: Series) -> frozenset[int]:
    return frozenset(_level_of(series, slot) for slot in series.open_slots)


def _by_form(bucket: list[Series]) -> list[list[Series]]:
    """The series that hold the same columns, so that their names may tell episodes or cameras apart."""
    if len(bucket) == 1 or bucket[0].media in ("gif", "video"):
        return [bucket]
    by_name = defaultdict(list)
    for series in bucket:
        by_name[name_pattern(series.first.rpartition("/")[2])].append(series)
    # A name that comes back in many folders holds the same in each. And among very many names, a common ending does.
    families = list(by_name.values()) if len(bucket) > _MOST_LOOKS else [[series] for series in bucket]
    if len(families) > _MOST_LOOKS:
        endings = [re.split(r"[_\-]", without_suffix(own[0].first.rpartition("/")[2]))[-1] for own in families]
        counts, by_ending = Counter(endings), defaultdict[str, list[Series]](list)
        for ending, own in zip(endings, families, strict=True):
            by_ending[ending if 8 * counts[ending] > len(families) else ""] += own
        families = list(by_ending.values())
    by_form = defaultdict[Any, list[Series]](list)
    for own in families:
        facts = own[0].facts
        by_form[facts.form if facts.form is not None else facts.kind] += own
    return list(by_form.values())


def _merged(alike: list[Series]) -> Series:
    """One series, with slots for the names in which these differ."""
    if len(alike) == 1:
        return alike[0]
    names = [name for series in alike for name in series.files.values()]
    suffix = names[0][len(without_suffix(names[0])) :]
    levels = zip(*(name.removesuffix(suffix).split("/") for name in names), strict=True)
    texts, columns = [""], list[Sequence[str]]()
    for level, parts in enumerate(levels):
        texts[-1] += "/" * bool(level)
        split = [_VARIABLE.split(part) for part in parts]
        segments = list(zip(*split, strict=True)) if len(set(map(len, split))) == 1 else [parts]
        for at, segment in enumerate(segments):
            own_texts, own_columns = (["", ""], [segment]) if at % 2 else _with_slots(segment)
            texts[-1] += own_texts[0]
            texts, columns = texts + own_texts[1:], columns + own_columns
    texts[-1] += suffix
    files = dict(zip(zip(*columns, strict=True), names, strict=True))
    return Series(texts, dict(sorted(files.items(), key=lambda pair: natural_key(pair[1]))), alike[0].look)


def _shared_words(names: set[str]) -> str:
    """The start that all have, up to its last separator."""
    start = os.path.commonprefix(list(names))  # noqa: RUF071
    return start[: max(map(start.rfind, _SEPARATORS)) + 1]


def _with_slots(names: Sequence[str]) -> tuple[list[str], list[Sequence[str]]]:
    """The text that these names share at both ends, in whole words, and their values between."""
    different = set(names)
    if len(different) == 1:
        return [names[0]], []
    start = _shared_words(different)
    end = _shared_words({name[len(start) :][::-1] for name in different})[::-1]
    values = [name[len(start) : len(name) - len(end)] for name in names]
    for separator in "_-":
        # Names such as `ann_wrist`, `ann_top` and `bob_wrist` are two things: nearly each head has each tail.
        halves = [value.partition(separator) for value in values]
        heads, tails = {own[0] for own in halves}, {own[2] for own in halves}
        is_grid = min(len(heads), len(tails)) > 1 and len(different) > 0.75 * len(heads) * len(tails)
        if is_grid and all(own[1] for own in halves):
            return [start, separator, end], [[own[0] for own in halves], [own[2] for own in halves]]
    return [start, end], [values]


def is_one_picture(facts: Facts) -> bool:
    """Whether the large arrays of a file are single pictures, such as (H, W, 3) or a depth map."""
    arrays = list(facts.table.arrays.values()) if facts.table else []
    large = [array for array in arrays if array.ndim > 1 and min(array.shape[:2]) > 4]
    small = [array for array in arrays if array.ndim == 1 or min(array.shape[:2]) <= 4]
    if not large or any(array.ndim > 3 or (array.ndim == 3 and array.shape[2] > 4) for array in large):
        return False
    if any(len(picture) - len(array) in (0, 1) for array in small for picture in large):
        return False  # their first axis is shared, so it counts steps
    is_colour = any(array.ndim == 3 and array.dtype == np.uint8 for array in large)
    is_depth = all(is_picture(a.dtype, a.shape) and (a.dtype.kind == "u" or min(a.shape[:2]) >= 120) for a in large)
    return is_colour or is_depth
