"""Sorts files into parts by the recipe's templates. It looks only at names.

In a template, `{episode}` is a number and `{name}` any text. Files that agree in these are one part. `{step}` and
`{step_name}` order files of one step each, `{chunk}` orders chunks of one table, `{item}` tells which of a file's
episodes something belongs to, and `{any}` is passed over.
"""

import operator
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import natural_key, numbers_in, writable
from rolloutstore.ingest.protocol import Part
from rolloutstore.ingest.recipe import Group

from ..containers import pictures, video

EPISODE, NAME, STEP, STEP_NAME = "{episode}", "{name}", "{step}", "{step_name}"
CHUNK, ITEM, ANY = "{chunk}", "{item}", "{any}"
PLACEHOLDER = re.compile(r"(\{(?:episode|name|step|step_name|chunk|item|any)\})")
SUFFIX = re.compile(r"(\.[A-Za-z]\w{0,8})?(\.(gz|gzip|bz2|xz|lzma|z|lz4|zst|zstd|zip|active))?$")
_NUMBER = r"((?<![0-9])[0-9]+(?:\.[0-9]+)?(?![0-9]))"
Key = tuple[str, ...]


class Member(NamedTuple):
    """The files that one template gives to one part."""

    template: str
    name: str
    files: Mapping[str, tuple[str, ...]]  # by `{item}`, or under "" if the template has none
    is_description: bool = False
    is_shared: bool = False  # other parts have the same files

    @property
    def first(self) -> str:
        return next(iter(self.files.values()))[0]

    @property
    def media(self) -> str | None:
        return media_kind(self.first)

    @property
    def has_steps(self) -> bool:
        return STEP in self.template or STEP_NAME in self.template

    @property
    def label(self) -> str:
        """A name for its values where their own would clash with others."""
        names = (words_of(text) for text in reversed(without_suffix(self.template).split("/")))
        return self.name or next(filter(None, names), "data")


@dataclass(frozen=True, slots=True)
class PartFiles:
    """The `detail` of a part that templates made."""

    members: tuple[Member, ...]
    key: Key
    tables_of_episodes: Mapping[str, str]
    number: int | None = None  # the last in its name, if that tells it from the other parts


def media_kind(name: str) -> str | None:
    """One of "still", "gif" and "video", or None."""
    name = name.lower()
    kinds = {"still": pictures.SUFFIXES, "gif": (".gif",), "video": video.SUFFIXES}
    return next((kind for kind, suffixes in kinds.items() if name.endswith(suffixes)), None)


def without_suffix(name: str) -> str:
    return SUFFIX.sub("", name, count=1)


def words_of(template: str) -> str:
    """What a name says besides which episode and step it is: `ep{episode}_wrist_{step}` gives `wrist`."""
    episode_word = r"(?i)(?<![a-z])(episode|eps?|traj|trajectory|rollout|demo|run|trial|step)[_\- ]?(\{\w+\}|\d+)"
    text = PLACEHOLDER.sub("_", re.sub(episode_word, "_", template))
    return re.sub(r"[_\-. ]{2,}", "_", text).strip("_-. ")


def normalised(value: str) -> str:
    """`007` and `7` are the same episode."""
    return str(int(value)) if value.isascii() and value.isdigit() and len(value) < 99 else value


def unmatched(ours: Sequence[str], theirs: Sequence[str]) -> list[str]:
    """The names that only one list has, if the two otherwise agree. Lists that count from other starts give none."""
    is_mostly_equal = any(map(operator.eq, ours, theirs)) and 2 * len(set(ours) & set(theirs)) >= len(ours)
    return sorted(set(ours) ^ set(theirs), key=natural_key) if is_mostly_equal else []


def with_padded_fractions(times: Sequence[str]) -> Sequence[str]:
    """`12.80` gives `12.080` if the digits after the point count milliseconds or the like, and lack their zeros.

    A float has no zero at its end, so such a zero shows it. So do gaps that are far more even when they are read so.
    """
    halves = [text.partition(".")[::2] for text in times]
    widths = {len(fraction) for _, fraction in halves}
    if len(widths) < 2 or 0 in widths or any(re.match(r"0\d", fraction) for _, fraction in halves):
        return times
    padded = [f"{seconds}.{fraction.zfill(max(widths))}" for seconds, fraction in halves]
    ours, theirs = (np.diff(np.sort(np.array(own, float))).std() for own in (padded, times))
    has_last_zero = any(re.fullmatch(r"\d+0", fraction) for _, fraction in halves)
    return padded if has_last_zero or (len(times) >= 8 and 3 * ours < theirs) else times


@lru_cache(maxsize=4096)
def _pattern(template: str) -> re.Pattern[str]:
    texts = PLACEHOLDER.split(template)
    slots = {text: _NUMBER if text in (EPISODE, STEP, CHUNK) else "([^/]*?)" for text in texts[1::2]}
    return re.compile("".join(slots.get(text) or re.escape(text) for text in texts))


def sort_files(groups: Iterable[Group], names: Iterable[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The files of each template, and those that fit none. A file goes to the template that spells out most of it."""
    templates = {t: None for group in groups for t in (*group.files, *group.named_in_rows, *group.tables_of_episodes)}
    with_slots = sorted(filter(PLACEHOLDER.search, templates), key=lambda t: (-len(PLACEHOLDER.sub("", t)), NAME in t))
    found, rest = defaultdict[str, list[str]](list), list[str]()
    for name in names:
        plain = writable(name)
        template = plain if plain in templates else next((t for t in with_slots if _pattern(t).fullmatch(plain)), None)
        (rest if template is None else found[template]).append(name)
    return found, rest


def _by_key(template: str, names: list[str]) -> dict[Key, dict[str, tuple[str, ...]]]:
    """For each key and item, the files in their order."""
    slots, found = PLACEHOLDER.findall(template), defaultdict[tuple[Key, str], list[tuple[str, ...]]](list)
    for name in names:
        match = _pattern(template).fullmatch(writable(name))
        values = list(zip(slots, match.groups() if match else (), strict=True))
        key = tuple(normalised(value) for slot, value in values if slot in (EPISODE, NAME))
        item = "_".join(normalised(value) for slot, value in values if slot == ITEM)
        found[key, item].append((name, *(value for slot, value in values if slot in (STEP, CHUNK))))
    by_key: dict[Key, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for key, item in sorted(found, key=lambda pair: natural_key("/".join((*pair[0], pair[1])))):
        own, *numbers = zip(*found[key, item], strict=True)
        order = [[float(text) if "." in text else int(text) for text in with_padded_fractions(n)] for n in numbers]
        ranked = zip(map(natural_key, own), own, strict=True) if STEP_NAME in slots else zip(*order, own, strict=True)
        files = by_key[key][item] = tuple(row[-1] for row in sorted(ranked))
        if len(files) > 1 and not {STEP, STEP_NAME, CHUNK} & set(slots):
            raise SourceError(f"{files[0]} and {files[1]} are the same episode of {template!r}. Remove one of them.")
    return by_key


def parts_of(group: Group, files: Mapping[str, list[str]]) -> list[Part]:
    by_template = {template: _by_key(template, files.get(template, [])) for template in group.files}
    leader = next(iter(group.files))
    for template in group.by_order:
        if len(by_template[template]) != len(by_template[leader]):
            raise SourceError(
                f"{template!r} goes with {leader!r} by order, but there are {len(by_template[template]):,} of the one "
                f"and {len(by_template[leader]):,} of the other. Add or remove files, or number both alike."
            )
        by_template[template] = dict(zip(by_template[leader], by_template[template].values(), strict=True))
    width = sum(slot in (EPISODE, NAME) for slot in PLACEHOLDER.findall(leader))
    with_steps = [by_key for template, by_key in by_template.items() if template not in group.descriptions]
    parts = []
    for key in {key: None for by_key in with_steps for key in by_key if len(key) == width}:
        members = []
        for template, by_key in by_template.items():
            # A template with fewer placeholders, such as a task's description, serves all the parts under it.
            for own in [key[:size] for size in range(width + 1) if key[:size] in by_key][:1]:
                is_description = template in group.descriptions
                members.append(Member(template, group.files[template], by_key[own], is_description, len(own) < width))
        names = [name for member in members if not member.is_shared for own in member.files.values() for name in own]
        detail = PartFiles(tuple(members), key, group.tables_of_episodes)
        parts.append(Part(name=_part_name(members), files=tuple(names), detail=detail))
    return parts


def _part_name(members: list[Member]) -> str:
    """Its one data file, or else the path that its files share."""
    own = [member for member in members if not member.is_shared and not member.is_description]
    own = [member for member in own if ITEM not in member.template] or own
    leader, tables = own[0], [member for member in own if not member.has_steps and not member.media]
    folder = posixpath.commonpath([posixpath.dirname(member.first) for member in own])
    slots = PLACEHOLDER.findall(leader.template)
    match = _pattern(leader.template).fullmatch(writable(leader.first))
    key_ends = [match.end(at) for at, slot in enumerate(slots, 1) if slot in (EPISODE, NAME) and match]
    fills_folder = max(key_ends, default=0) <= len(folder)  # then no other part of its group is in that folder
    is_one_file = len(own) == 1 or (len(tables) == 1 and not (fills_folder and any(m.has_steps for m in own)))
    if is_one_file and not leader.has_steps and CHUNK not in slots:
        return leader.first
    return folder or "." if fills_folder else leader.first[: key_ends[-1]]


def with_unique_names(parts: list[Part]) -> list[Part]:
    """In natural order, and each with its number if the numbers tell all of them apart."""
    taken, numbers = set[str](), [numbers_in(without_suffix(part.name))[-1:] for part in parts]
    are_ids = len({own[0] for own in numbers if own and own[0] < 2**63}) == len(parts)
    named = []
    for part, own in zip(parts, numbers, strict=True):
        name, detail = part.files[0] if part.name in taken else part.name, part.detail
        if are_ids and isinstance(detail, PartFiles):
            detail = replace(detail, number=own[0])
        taken.add(name)
        named.append(replace(part, name=name, detail=detail))
    return sorted(named, key=lambda part: natural_key(part.name))
