"""Which files are read together.

The series that looks most like episodes leads a group. The others join it where their numbers or names match its own,
or where their rows agree.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rolloutstore.errors import MissingExtraError, SourceError
from rolloutstore.ingest.align import is_near
from rolloutstore.ingest.clocks import Times
from rolloutstore.ingest.names import numbers_in
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import Part, SourceEpisode, UnsettledError
from rolloutstore.ingest.recipe import Group
from rolloutstore.ingest.report import some

from ..read.groups import ANY, CHUNK, EPISODE, ITEM, NAME, Key, parts_of, unmatched
from ..read.nesting import EPISODE_WORD
from ..read.part import listed_name, row_of, table_of_episodes
from ..read.reading import Reading
from .columns import MOST_COLUMNS, are_columns, column_names
from .layout import guess_episode_numbers
from .marks import are_chunks, key_option, may_go_on
from .series import FEW_ROWS, MOST_CAMERAS, Looker, Series, find_series, spread
from .steps import find_steps
from .times import run_together
from .words import CAMERA

ReadPart = Callable[[Part], list[SourceEpisode]]


class Leftover(NamedTuple):
    """A series that is in no group. The audit makes sure that it holds no episode data."""

    files: list[str]
    pattern: str
    kind: str
    runs: int  # how many tables, videos or runs of frames it has
    lengths: list[int]  # of some of those
    has_roles: bool  # its names say that it holds observations or actions


class Grouping(NamedTuple):
    groups: list[Group]
    leftovers: list[Leftover]
    has_observations: bool
    is_complete: bool  # the data has two of observations, actions and rewards


def guess_groups(names: Iterable[str], look: Looker, read: ReadPart, has_other_episodes: bool) -> Grouping:
    """`read` gives a part's episodes. `has_other_episodes` says that a named format has found some in the source."""
    waiting = find_series(names, look)
    find_steps(waiting)
    teams: list[_Team] = []
    while leader := _later_leader(waiting, teams) if teams or has_other_episodes else _first_leader(waiting):
        waiting.remove(leader)
        teams.append(team := _Team(leader, waiting, read))
        team.recruit()
    members = [series for team in teams for series in team.members]
    roles = {role for series in members for role in series.roles}
    has_frames = any(series.media for series in members)
    return Grouping(
        groups=[team.group() for team in teams],
        leftovers=[_leftover(series) for series in waiting],
        has_observations=has_frames or "obs" in roles,
        is_complete=has_other_episodes or len(roles) + has_frames > 1,
    )


def _leftover(series: Series) -> Leftover:
    kind = series.facts.kind if not series.is_timed else "frames" if series.media else "table"
    lengths = series.some_lengths() if series.is_timed else []
    pattern = re.sub(r"(\{\w+\})+", "*", series.template)
    return Leftover(list(series.files.values()), pattern, kind, len(series.runs()), lengths, bool(series.main_roles))


def _first_leader(waiting: list[Series]) -> Series | None:
    if len(waiting) == 1 and waiting[0].look.source.is_one_file:
        return waiting[0]
    if len(waiting) == 1 and waiting[0].facts.kind not in ("still", "words", "unknown"):
        return waiting[0]
    tables = [series for series in waiting if series.is_timed and not series.media]
    cameras = [series for series in waiting if series.is_timed and series.media]
    tables = [series for series in tables if not series.has_only_times] or ([] if cameras else tables)
    table = max(tables, key=lambda s: (len(s.main_roles), len(s.runs()), not s.has_steps, s.total_rows), default=None)
    camera = max(cameras, key=lambda series: series.total_rows, default=None)
    if table and camera and not _is_log_of(table, camera):
        return camera
    # What cannot be read is made a part, which then says what is wrong with it.
    return table or camera or next((series for series in waiting if series.facts.kind == "broken"), None)


def _is_log_of(table: Series, camera: Series) -> bool:
    """Whether a table beside frames holds their steps, and not something small such as their calibration."""
    if table.main_roles or table.names_in_rows or table.has_steps or (table.roles and not table.facts.is_text):
        return True
    lengths = [camera.rows_of(files) for files in list(camera.runs().values())[:64]]
    if any(is_near(facts.rows, length) for facts in table.samples for length in lengths):
        return True
    is_long = table.facts.rows > FEW_ROWS and 8 * table.total_rows >= camera.total_rows
    return is_long or is_near(table.total_rows, camera.total_rows)


def _later_leader(waiting: list[Series], teams: list["_Team"]) -> Series | None:
    """After the first, a series leads only if it is as much like episodes as that one."""
    leaders = [team.leader for team in teams]
    enough = min((len(leader.main_roles) for leader in leaders), default=2)
    for series in (series for series in waiting if series.is_timed):
        if any(map(series.is_like, leaders[:1] if series.media else leaders)):
            return series
        if series.media:
            continue
        has_enough_roles = 0 < enough <= len(series.facts.roles - {"reward"}) and not series.facts.is_text
        if series.facts.is_complete or has_enough_roles:
            return series
    suffixes = {leader.suffix for leader in leaders}
    broken = (series for series in waiting if not series.media and series.facts.kind == "broken")
    return next((series for series in broken if not series.facts.is_text or series.suffix in suffixes), None)


def _matching_slots(leader: Series, key_slots: list[int], series: Series) -> dict[int, int]:
    """For some of the leader's slots, the slot of `series` that has mostly the same values. They keep their order."""
    found: dict[int, int] = {}
    for slot in key_slots:
        ours, scores = leader.values[slot], {}
        for own in series.open_slots:
            shared, is_later = ours & series.values[own], own > max(found.values(), default=-1)
            if is_later and 2 * len(shared) >= len(ours) and not series.follows_camera_word(own):
                scores[own] = len(shared) / len(ours | series.values[own]), series.texts[own] == leader.texts[slot]
        is_repeat = any(all(key[slot] == key[earlier] for key in leader.files) for earlier in found)
        if scores and not is_repeat:
            found[slot] = max(scores, key=scores.__getitem__)
    return found


def _check_no_file_is_lost(leader: Series, ours: Iterable[Key], series: Series, theirs: Iterable[Key]) -> None:
    if odd := unmatched(["/".join(key) for key in ours], ["/".join(key) for key in theirs]):
        ways = [key_option("frames_by", way) for way in ("order", "number")]
        raise UnsettledError(
            f"{leader.look.source.root}: files such as {leader.first} and {series.first} are equally many and equally "
            f"long, but only one kind has {some(odd)}. To pair them by their order, use {ways[0]}. If some are "
            f"lost, use {ways[1]} with {option('on_error', 'skip')}."
        )


@dataclass
class _Team:
    """A leader, and the series that have joined it."""

    leader: Series
    waiting: list[Series]
    read: ReadPart
    members: list[Series] = field(default_factory=list)
    key_slots: list[int] = field(default_factory=list)  # the leader's slots that tell its parts apart
    descriptions: list[Series] = field(default_factory=list)
    by_order: list[Series] = field(default_factory=list)
    named_in_rows: list[Series] = field(default_factory=list)
    tables_of_episodes: dict[str, str] = field(default_factory=dict)
    _sample: list[SourceEpisode] | None = None

    def recruit(self) -> None:
        self.members = [self.leader]
        for slot in reversed(self.leader.open_slots) if self.leader.is_timed else ():
            first = self.members[0]
            may_split = len(first.values[slot]) <= MOST_COLUMNS and slot in first.open_slots
            if may_split and are_columns(first.split(slot), slot, self.waiting):
                self.members = [own for member in self.members for own in member.split(slot)]
        self.leader, self.key_slots = self.members[0], self.members[0].open_slots
        # Tables come first, since they decide the episodes that frames must fit.
        for series in sorted(self.waiting, key=lambda own: (bool(own.media), not own.is_timed)):
            if self._is_named_in_rows(series):
                self.named_in_rows.append(series)
            elif not self._join(series):
                continue
            self.waiting.remove(series)
        self._find_chunks()
        self._find_tables_of_episodes()

    def _is_named_in_rows(self, series: Series) -> bool:
        names = {name for member in self.members if not member.media for name in member.names_in_rows}
        return bool(names) and any(name.rpartition("/")[2] in names for name in series.files.values())

    def _join(self, series: Series) -> bool:
        leader = self.leader
        if not series.media and not leader.media:
            if series.facts.is_complete and series.facts.roles & leader.facts.roles:
                return False
            if series.is_like(leader) and not are_columns([leader, series], None, []):
                return False
        if not self.key_slots:
            return self._join_only_part(series)
        if self._join_by_ids(series):
            return True
        slots = _matching_slots(leader, self.key_slots, series)
        ours, theirs = leader.grouped(list(slots)).keys(), series.grouped(list(slots.values())).keys()
        matched = len(ours & theirs) / len(ours) if slots else 0
        tells_parts_apart = len(ours) == len(leader.grouped(self.key_slots))
        told = leader.look.source.recipe.layout_of(leader.first).frames_by
        may_go_by_order = told == "order" or (told is None and not (matched == 1 and tells_parts_apart))
        if may_go_by_order and self._join_by_order(series, is_told=told == "order"):
            return True
        is_still = series.media == "still" and not series.has_steps  # a few numbered plots may match by chance
        return matched >= (0.9 if is_still else 0.5) and self._join_by_keys(series, slots, tells_parts_apart)

    def _join_by_keys(self, series: Series, slots: dict[int, int], tells_parts_apart: bool) -> bool:
        """`slots` gives its slot for each of the leader's that it has."""
        are_keys_settled = any(use in (EPISODE, NAME) for member in self.members[1:] for use in member.uses.values())
        # What has only the first keys, such as a task's number, describes all the parts under them.
        is_above = list(slots) == self.key_slots[: len(slots)] and (not series.is_timed or series.is_list_of_texts)
        is_beside = tells_parts_apart and (list(slots) == self.key_slots or not are_keys_settled)
        if not (is_above or is_beside) or (expanded := self._expanded(series, list(slots.values()))) is None:
            return False
        if tells_parts_apart and not are_keys_settled:
            self.key_slots = list(slots)
        for own in expanded:
            own.use_as_keys(slots.values())
        self._add(expanded, is_description=not is_beside)
        return True

    def _join_only_part(self, series: Series) -> bool:
        """The group has one part, so names cannot match. Its rows must show that `series` belongs to it."""
        facts, leader = series.facts, self.leader
        is_one_nearby = len(series.files) == 1 and leader.first.startswith(series.folder)
        if not series.is_timed:
            is_text = (
                series.suffix == ".txt" if facts.kind == "words" else facts.kind == "description" and facts.is_text
            )
            is_setting = facts.kind == "description" and leader.facts.is_bare and series.suffix == ".npy"
            if is_one_nearby and (is_text or is_setting):
                self._add([series])
                return True
            if len(self._lengths()) < 2 or len(series.runs()) != len(self._lengths()):
                return False
        if (expanded := self._expanded(series, [])) is None:
            return False
        first, lengths = expanded[0], self._lengths()
        items = [slot for slot, use in first.uses.items() if use == ITEM]
        rows = first.rows_of(next(iter(first.grouped(items).values())))
        leader_rows = leader.rows_of(list(leader.files.values()))
        has_its_rows = rows - sum(lengths) in (0, len(lengths)) or is_near(rows, leader_rows)
        if series.media:
            has_file_of_times = any(own.has_only_times and is_near(rows, own.facts.rows) for own in self.members)
            has_observations = any("obs" in member.roles or member.media for member in self.members)
            is_stream = has_file_of_times or (first.times is not None and self._has_times_for(first))
            is_stream = is_stream or self._lasts_as_long_as(first.facts.times, has_observations)
            may_be_plots = series.media == "still" and rows <= FEW_ROWS and has_observations
            is_its_own = is_stream or is_near(rows, sum(lengths)) or (len(lengths) < 2 and not may_be_plots)
        else:
            has_new_role = bool(series.main_roles.difference(*(member.roles for member in self.members)))
            is_array = facts.is_bare and series.folder == leader.folder and (leader.facts.is_bare or rows <= FEW_ROWS)
            is_settings = is_one_nearby and ".json" in series.suffix and rows <= FEW_ROWS and not facts.roles
            is_stream = series.times is not None and len(series.runs()) == len(expanded) and self._has_times_for(series)
            is_its_own = has_new_role or is_array or is_settings or is_stream
        if items or has_its_rows or is_its_own:
            self._add(expanded)
            return True
        return False

    def _has_times_for(self, series: Series) -> bool:
        """Whether a table with times is one more stream of the group's only part."""
        times = [member.times for member in self.members if member.times is not None]
        return len(self._lengths()) < 2 or any(run_together([own, series.times]) for own in times)

    def _lasts_as_long_as(self, video: Times | None, has_observations: bool) -> bool:
        """Whether a video with these times of its own shows all the episodes of the group's only part."""
        if video is None or (log := self.leader.times) is None:
            return False
        slack, options = np.ptp(video) / 10, self.leader.look.source.options
        is_wanted = options.trim or (options.clock and not has_observations)  # even if the two count from other starts
        return bool((is_wanted or abs(log[0] - video[0]) < slack) and abs(np.ptp(log) - np.ptp(video)) < slack)

    def _join_by_ids(self, series: Series) -> bool:
        """Files that are numbered as the episodes inside the leader's files are, and not as those files."""
        slots = [slot for slot in series.open_slots if not series.follows_camera_word(slot)]
        slots = list(filter(series.is_number, slots)) or slots
        if len(slots) != 1 or not series.is_timed:
            return False
        theirs, ours = series.values[slots[0]], self.leader.values[self.key_slots[-1]]
        if theirs == ours or not self._are_ids(sorted(theirs)) or (len(self._episodes()) == 1 and ours <= theirs):
            return False
        series.uses[slots[0]] = ITEM
        self._add(self._expanded(series, []) or [series])
        return True

    def _are_ids(self, items: list[str]) -> bool:
        episodes, reading = self._episodes(), Reading(self.leader.look.source)
        return bool(episodes) and guess_episode_numbers(episodes, items, reading) is not None

    def _join_by_order(self, series: Series, is_told: bool) -> bool:
        """The i-th with the i-th, if there are as many and most of them are as long."""
        if not series.is_timed:
            return False
        ours = self.leader.grouped(self.key_slots)
        varying = [slot for slot in series.open_slots if not series.follows_camera_word(slot)]
        choices = (varying[:size] for size in range(1, len(varying) + 1))
        slots = next((own for own in choices if len(series.grouped(own)) == len(ours)), None)
        if slots is None or (expanded := self._expanded(series, slots)) is None:
            return False
        first = expanded[0]
        if ITEM not in first.uses.values() and not is_told:
            pairs = spread(list(zip(ours.values(), first.grouped(slots).values(), strict=False)), 6)
            lengths = [(self.leader.rows_of(one), first.rows_of(other)) for one, other in pairs]
            # A GIF merges frames that are equal.
            fitting = [is_near(b, a) if series.media == "gif" else abs(a - b) <= 1 for a, b in lengths]
            if 2 * sum(fitting) <= len(fitting):
                return False
            if len({rows for rows, _ in lengths}) == 1:
                _check_no_file_is_lost(self.leader, ours, first, first.grouped(slots))
        for own in expanded:
            own.use_as_keys(slots)
        self._add(expanded)
        self.by_order += expanded
        return True

    def _expanded(self, series: Series, key_slots: list[int]) -> list[Series] | None:
        """A series for each camera or column, with a meaning for every slot. None if a slot can have none."""
        found = [Series(series.texts, series.files, series.look, dict(series.uses))]
        settled = [*key_slots, *(slot for slot, use in series.uses.items() if use == ITEM)]
        for slot in (slot for slot in series.open_slots if slot not in key_slots):
            counts = list(Counter(key[:-1] for key in series.grouped([*settled, slot])).values())
            most = MOST_CAMERAS if series.media or series.is_number(slot) else MOST_COLUMNS
            if max(counts) == 1:
                use = ANY
            elif ITEM not in found[0].uses.values() and self._tells_episodes_apart(series, slot, counts[0]):
                use = ITEM
            elif len(series.values[slot]) <= most and (series.is_timed or key_slots):
                found, use = [own for each in found for own in each.split(slot)], ""
            else:
                return None
            settled.append(slot)
            for own in found if use else ():
                own.uses[slot] = use
        return found

    def _tells_episodes_apart(self, series: Series, slot: int, count: int) -> bool:
        """Whether the `count` values of a slot stand for the episodes in the leader's first file."""
        lengths, items = self._lengths(), sorted(series.values[slot])
        if series.follows_camera_word(slot) or len(lengths) < 2:
            return False
        if self._are_ids(items):
            return True
        rows = series.rows_of(next(iter(series.runs().values())))
        are_cameras = not series.is_number(slot) and all(map(CAMERA.fullmatch, items))
        if are_cameras or rows - sum(lengths) in (0, len(lengths)):
            return False
        return count == len(lengths) or (2 * count >= len(lengths) and is_near(rows, lengths[0]))

    def _add(self, expanded: list[Series], is_description: bool = False) -> None:
        self.members += expanded
        self.descriptions += [own for own in expanded if not own.media and (is_description or self._describes(own))]
        if not expanded[0].media:
            self._sample = None

    def _describes(self, series: Series) -> bool:
        """Text with a few short lists, such as a goal, describes its episode, unless they have its length."""
        if not series.is_timed:
            return True
        if series.has_steps or series.roles or series.is_uneven or series.facts.rows > FEW_ROWS:
            return False
        if series.times is not None and self.leader.times is not None:
            return False
        steps = self.leader.rows_of(next(iter(self.leader.grouped(self.key_slots).values())))
        return ".json" in series.suffix and (abs(series.facts.rows - steps) > 1 or self.leader.is_uneven)

    def _parts(self) -> list[Part]:
        return parts_of(self.group(), {self._keyed(own).template: list(own.files.values()) for own in self.members})

    def _episodes(self) -> list[SourceEpisode]:
        """Of the first part, as the tables that have joined so far make them. Empty if they cannot be read."""
        if self._sample is None:
            self._sample = []
            with suppress(SourceError, MissingExtraError):
                self._sample = [episode for episode in self.read(self._parts()[0]) if episode.length]
        return self._sample

    def _lengths(self) -> list[int]:
        return [episode.length for episode in self._episodes()]

    def _find_chunks(self) -> None:
        """Files that were cut wherever they were full, or shuffled, are one table."""
        leader, numbers = self.leader, list(filter(self.leader.is_number, self.key_slots))
        is_told = "file" in leader.look.source.options.boundary_words
        if is_told or not numbers or not leader.is_in_file_name(numbers[-1]) or self.descriptions or self.by_order:
            return
        sizes = {(len(own.files), own.facts.rows, ITEM in own.uses.values()) for own in self.members}
        if len(sizes) > 1 or any(own.has_steps or own.facts.kind != "table" for own in self.members):
            return
        folders = [slot for slot in self.key_slots if not leader.is_in_file_name(slot)]
        if not self._are_chunks(sorted(next(iter(leader.grouped(folders).values())), key=numbers_in)):
            return
        for member in self.members:
            keys = sorted(slot for slot, use in member.uses.items() if use in (EPISODE, NAME)) or self.key_slots
            member.uses |= {slot: CHUNK if member.is_number(slot) else ANY for slot in keys[len(folders) :]}
        self.key_slots = folders

    def _are_chunks(self, files: list[str]) -> bool:
        """The first few files tell, unless they may all be inside one episode."""
        few, most = (4, 32) if len(self.leader.samples) > 1 else (2, 2)  # of large files, it has one sample
        tables = (self.leader.look(name).table for name in files[:most])
        for looks, (one, other) in enumerate(pairwise(tables), 2):
            if one and other and are_chunks(one, other):
                return True
            if looks >= few and not (one and other and may_go_on(one, other)):
                break
        return False

    def _find_tables_of_episodes(self) -> None:
        files = [series for series in self.waiting if len(series.files) == 1 and not series.media]
        for series in files if self.key_slots else ():
            if series.facts.kind in ("table", "description", "episodes"):
                with suppress(SourceError):
                    if (column := self._column_of_names(series.first)) is not None:
                        self.tables_of_episodes[series.template] = column
                        self.waiting.remove(series)

    def _column_of_names(self, name: str) -> str | None:
        """The column that names each part once, if the file has one. It is "" where a dict's keys do that."""
        reading, parts = Reading(self.leader.look.source), self._parts()
        for column in ["", *table_of_episodes(name, "", reading)[0]]:
            values, rows = table_of_episodes(name, column, reading)
            has_no_repeat = len(set(rows.values())) == max(map(len, values.values()), default=0) <= 2 * len(parts)
            is_plain_count = all(map(str.isdigit, rows)) and not re.search(f"(?i)^$|{EPISODE_WORD}|id|index", column)
            # A row for `train/ep0.npz` says nothing of `val/ep0.npz`.
            by_path = {rows.get(listed_name(part.name, 2)) for part in parts}
            others = {row_of(part, rows) for part in parts if listed_name(part.name, 2) not in rows}
            if has_no_repeat and not is_plain_count and others.isdisjoint({None, *by_path}):
                return column
        return None

    def group(self) -> Group:
        keyed = {member: self._keyed(member) for member in self.members}
        names = column_names(list(keyed.values()), [keyed[own] for own in self.descriptions])
        return Group(
            files={series.template: name for series, name in names.items()},
            descriptions=[keyed[own].template for own in self.descriptions],
            by_order=[keyed[own].template for own in self.by_order],
            named_in_rows=[own.template for own in self.named_in_rows],
            tables_of_episodes=self.tables_of_episodes,
        )

    def _keyed(self, series: Series) -> Series:
        """The leader's series get their keys last, since a series that joins may leave some of them out."""
        if series.texts is not self.leader.texts:
            return series
        keyed = Series(series.texts, series.files, series.look, dict(series.uses))
        if len(self.members) == 1:  # then a number that has only one value so far may have others tomorrow
            keyed.use_as_keys([slot for slot in series.slots if slot not in series.uses and series.is_number(slot)])
        keyed.use_as_keys(self.key_slots)
        return keyed
