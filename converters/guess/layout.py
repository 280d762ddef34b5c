"""Answers all the questions of a layout for some parts that are alike. Each stage reads them by the answers so far."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from rolloutstore.errors import SourceError
from rolloutstore.ingest.align import is_near
from rolloutstore.ingest.names import head_of, name_pattern
from rolloutstore.ingest.options import Options, option
from rolloutstore.ingest.pictures import is_picture
from rolloutstore.ingest.protocol import READ_HINT, Attribute, Part, SourceEpisode, UnsettledError
from rolloutstore.ingest.recipe import NONE, Cells, Layout, Spelling
from rolloutstore.ingest.report import some
from rolloutstore.ingest.rows import ARRAYS, blaming

from .. import containers
from ..read.axes import Stack, split_by_axes, uneven_lists
from ..read.cameras import is_path, step_numbers
from ..read.cuts import all_cuts, split_into_lanes, used_rows
from ..read.groups import ITEM, Member, PartFiles, unmatched
from ..read.motion import Motion
from ..read.nesting import with_field_names
from ..read.part import (
    BY_LABEL,
    BY_ORDER,
    Loaded,
    add_frames,
    cut_tables,
    is_dropped,
    is_log_without_rows,
    item_keys,
    joined_tables,
    spelling_key,
    spelling_of,
    with_all_files,
)
from ..read.reading import Reading
from ..read.streams import with_one_clock
from ..read.table import Table, counted_steps
from ..read.values import is_tuple, plain
from . import axes, marks, words
from .nesting import agreed, answers_of, guess_fields, guess_nesting
from .times import guess_times, with_times

_SAMPLE_TABLES, _LONGEST_ACTION = 16, 32
_NO_SPELLING: dict[str, Any] = asdict(Spelling()) | {"parts": {}}


def with_spelling(part: Part, given: Layout, usual: Mapping[str, Cells], reading: Reading) -> Layout:
    """Each text file's own spelling. Only columns whose cells tell nothing go by `usual`, the other files' kinds."""
    layout = given
    for member in part.detail.members if isinstance(part.detail, PartFiles) else ():
        if member.media or is_dropped(member, reading) or is_log_without_rows(part, member, reading):
            continue
        path, key = reading.source.path_of(member.first), spelling_key(part, member)
        with blaming(path):
            if containers.container_of(path) is not containers.TEXT:
                continue
            spelling = _spelling(path, spelling_of(given, key), usual, reading)
        layout = replace(layout, parts=layout.parts | {key: spelling}) if key else replace(layout, **asdict(spelling))
    return layout


def _spelling(path: Path, given: Spelling, usual: Mapping[str, Cells], reading: Reading) -> Spelling:
    given = replace(given, encoding=reading.options.encoding or given.encoding)
    spelling, undecided = reading.spelling_of(path, given)
    cells = dict(spelling.cells)
    for column, ambiguous in undecided.items():
        kinds = ambiguous.kinds if ambiguous else ()
        if column in usual and (not kinds or usual[column] in kinds):
            cells[column] = usual[column]
        elif ambiguous and kinds:
            raise ambiguous.error(column)
        elif ambiguous and spelling.header:
            cells[column] = "number"
    return replace(spelling, cells=cells)


def without_spelling(layout: Layout) -> Layout:
    return replace(layout, **_NO_SPELLING)


def with_spelling_of(layout: Layout, spelled: Layout) -> Layout:
    return replace(layout, **{name: getattr(spelled, name) for name in _NO_SPELLING})


def structure_of(loaded: Loaded) -> str:
    """Parts that agree in this get the same layout. It covers names and numbers of axes, and the answers given."""
    trees = [_structure(tree, 5) for tree in loaded.trees.values()]
    members = [(member.name, member.media, ITEM in member.template) for member in loaded.members]
    text = ascii((trees, members, loaded.stated is None, without_spelling(loaded.layout)))
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def _structure(node: Any, depth: int) -> str:
    if isinstance(node, ARRAYS) and not node.dtype.hasobject:
        return f"{node.dtype.names or ''}{'[' * node.ndim}"
    node = plain(node)
    if depth and isinstance(node, dict):
        children = {name_pattern(key): child for key, child in reversed(node.items())}
        return "{" + ",".join(key + _structure(children[key], depth - 1) for key in sorted(children)[:64]) + "}"
    if depth and isinstance(node, list):
        return "[" + ",".join(_structure(child, depth - 1) for child in (node if is_tuple(node) else node[:1]))
    return ""


def _sample(episodes: list[SourceEpisode]) -> list[SourceEpisode]:
    played = [episode for episode in episodes if episode.length]
    return played[:: max(1, len(played) // _SAMPLE_TABLES)]


def guess_layout(samples: list[Loaded], reading: Reading) -> Layout:
    """Fills in what the first sample's layout leaves open."""
    layout, options, first = samples[0].layout, reading.options, samples[0]
    for at, member in enumerate(first.members):
        if member.template in first.trees and not (member.has_steps or member.is_description):
            trees = [loaded.trees[loaded.members[at].template] for loaded in samples]
            layout = guess_nesting(trees, first.place_of(member), layout, options)
    tables = [joined_tables(loaded, layout, reading) for loaded in samples]
    if layout.fields is None and first.stated is None:
        every = [episode for own in tables for episode in own]
        layout = replace(layout, fields=agreed(lambda own: guess_fields(own.values, options), _sample(every)))
        for episode in every if layout.fields else ():
            episode.values = with_field_names(episode.values, layout, reading)
            episode.length = episode.length and counted_steps(episode.values, options)
    layout = _with_frame_answers(layout, first, tables[0], options)
    for loaded, own in zip(samples, tables, strict=True):
        add_frames(own, loaded, layout, reading)
    if first.stated is None or reading.source.read or any(own.streams for own in first.stated):
        layout = with_times(layout, [table for own in tables for table in own[:_SAMPLE_TABLES]], reading)
    runs = [(loaded.part.name, run) for loaded, own in zip(samples, tables, strict=True) for run in _sample(own)]
    runs = [(name, own) for name, run in runs for own in _on_one_clock(run, layout, reading, len(runs) == 1)]
    if any(run.is_on_one_clock for _, run in runs):
        layout = _with_cuts_of_streams(layout, [run for _, run in runs], options)
    elif runs and (first.stated is None or options.boundaries is not None or reading.source.read):
        layout = _with_axes(layout, runs, first, options)
        lanes = [lane for _, run in runs for lane in _sample(split_by_axes(run, layout, reading))]
        layout = _with_cuts(layout, _sample(lanes), reading)
    with_items = [member for member in first.members if ITEM in member.template]
    if with_items and layout.episode_numbers is None:
        episodes = [episode for episode in cut_tables(tables[0], first, layout, reading) if episode.length]
        key = guess_episode_numbers(episodes, list(with_items[0].files), reading)
        layout = replace(layout, episode_numbers=key or BY_ORDER)
    if with_items and (layout.times or options.clock):
        layout = with_times(layout, _sample(with_all_files(first, layout, reading.fresh())), reading)
    return layout


def _on_one_clock(run: SourceEpisode, layout: Layout, reading: Reading, is_alone: bool) -> list[SourceEpisode]:
    """A sample whose streams cannot be put on one clock says nothing of the others."""
    try:
        return with_one_clock([run], layout, reading.fresh(), is_complete=False)
    except SourceError:
        if is_alone:
            raise
        return []


def _with_cuts_of_streams(layout: Layout, runs: list[SourceEpisode], options: Options) -> Layout:
    """Values that are held from step to step look like marks of all kinds, so only those with usual names count."""
    tables = [Table(run.values, options) for run in runs]
    if options.says_where_to_cut:
        return _with_told_cuts(layout, tables, options)
    ids = [key for table in tables for key in table.arrays if table.word(key).rpartition("/")[2] in words.EPISODE_IDS]
    found: marks.Marks = dict.fromkeys(ids[:1], "ids") or {key: "ends" for own in tables for key in own.end_flags}
    return replace(layout, marks=found or None) if layout.marks is None else layout


def _with_frame_answers(layout: Layout, loaded: Loaded, episodes: list[SourceEpisode], options: Options) -> Layout:
    tables = [Table(episode.values, options) for episode in _sample(episodes) if not episode.is_exact]
    stills = [member for member in loaded.members if member.has_steps and member.media]
    if tables and stills and layout.frame_numbers is None:
        # Cameras with a log of times each have their own numbers, and one column cannot lead to the frames of all.
        have_own_logs = len(stills) > 1 and len({episodes[0].origins.get(key) for key in guess_times(episodes[0])}) > 1
        layout = replace(layout, frame_numbers=NONE if have_own_logs else _frame_numbers(tables[0], stills[0]) or NONE)
    if tables and loaded.members and layout.paths is None:
        # Paths beside an array of pictures only say where those came from.
        has_pictures = any(map(is_picture, tables[0].numeric("obs").values()))
        layout = replace(layout, paths=None if has_pictures else path_columns(tables[0]) or None)
    return layout


def path_columns(table: Table) -> list[str]:
    texts = {key: array for key, array in table.arrays.items() if array.dtype.hasobject and array.ndim == 1}
    counts = {table.steps, table.steps + 1, *(len(array) for key, array in table.arrays.items() if key not in texts)}
    return [key for key, array in texts.items() if len(array) in counts and any(map(is_path, array[:8]))]


def _frame_numbers(table: Table, member: Member) -> str | None:
    """The column whose values are the numbers in the frames' names."""
    numbers = [number for files in member.files.values() for number in step_numbers(files) or ()]
    for key in sorted(table.arrays, key=lambda key: table.word(key) not in words.FRAME_NUMBERS):
        values = table.column(key)
        if not numbers or values is None or values.dtype.kind not in "iu" or key in table.roles:
            continue
        is_named, is_plain_count = table.word(key) in words.FRAME_NUMBERS, values[0] in (0, 1)
        if table.word(key) in words.STEP_COUNTERS and values[0] == numbers[0] and (np.diff(values) > 1).any():
            is_plain_count = False  # the log has lost rows, so their order does not pair them
        if len(np.unique(values)) < len(values) and not (is_named and ITEM in member.template and not is_plain_count):
            continue
        if is_plain_count and (not is_named or ({values[0], numbers[0]} == {0, 1} and len(values) == len(numbers))):
            continue  # the rows only number themselves, so their order pairs them
        if np.isin(values, numbers).mean() >= (0.5 if is_named else 1):
            return key
    return None


def guess_episode_numbers(episodes: list[SourceEpisode], items: list[str], reading: Reading) -> str | None:
    """The column or label whose values are the names of the episodes' files, if there is one."""
    table = Table(episodes[0].values if episodes else {}, reading.options)
    keys = [key for key, value in table.values.items() if isinstance(value, Attribute) and not value.value.ndim]
    keys += [
        key
        for key in table.arrays
        if (own := table.column(key)) is not None and (own == own[:1]).all() and key not in table.roles
    ]
    usual = marks.named(table, words.EPISODE_IDS)
    has_labels = bool(episodes) and not episodes[0].label.rpartition("/")[2].isdigit()
    for key in [*(key for key in usual if key in keys), *[BY_LABEL] * has_labels, *(keys if len(episodes) > 2 else ())]:
        matches = item_keys(episodes, key, items, reading)
        found = [own for own in matches if own is not None]
        # With as many files as episodes, numbers that fit only in part are counted from another start. Or else each
        # side has lost some, which only equal lengths would hide.
        may_be_lost = key in (*usual, BY_LABEL) and unmatched([own or "" for own in matches], items)
        is_by_order = len(episodes) == len(items) and not (may_be_lost and len({own.length for own in episodes}) == 1)
        is_enough = len(found) == len(episodes) or (2 * len(found) > len(episodes) and not is_by_order)
        if found and is_enough and len(set(found)) == len(found):
            return key
    return None


def _with_axes(layout: Layout, runs: list[tuple[str, SourceEpisode]], first: Loaded, options: Options) -> Layout:
    tables = [(name, run, Table(run.values, options)) for name, run in runs]
    if options.axes:
        are_listed = options.axes == "flat" and not runs[0][1].is_whole and axes.lists_episodes(tables[0][2])
        layout = replace(layout, axes="stacked" if are_listed else options.axes)
    elif layout.axes is None and first.stated is None:
        _refuse_single_step(tables[0][2], first)
        _refuse_steps_of_environments([run for _, run in runs], options)
        try:
            found = agreed(lambda own: axes.guess_axes(own[2], own[0], own[1].is_whole), tables)
        except UnsettledError:
            if not options.says_where_to_cut:
                raise
            found = "flat"
        layout = replace(layout, axes=found or "flat")
    if layout.padding is None and layout.axes in ("stacked", "time_major") and not uneven_lists(tables[0][2]):
        stacks = [Stack(table) if layout.axes == "stacked" else Stack(table).swapped() for _, _, table in tables]
        layout = replace(layout, padding=agreed(axes.guess_padding, [own for own in stacks if own.arrays]) or NONE)
    return layout


def is_one_step(table: Table) -> bool:
    """Read as an episode, a step would pass, with the numbers of its action or observation for rows."""
    arrays = {key: own for key, own in table.values.items() if isinstance(own, ARRAYS) and not own.dtype.hasobject}
    roles = {key: table.options.stands_for(head_of(key)) for key in arrays}
    depth = {role: max(arrays[key].ndim for key in roles if roles[key] == role) for role in roles.values()}
    if depth.get("action", 2) > 1 or depth.get("reward", 0) > 0:
        return False
    deep = [array for array in arrays.values() if array.ndim > 1]
    are_stills = all(own.ndim == 3 and own.dtype == np.uint8 and own.shape[1] > 4 >= own.shape[2] for own in deep)
    if depth["action"] == 0:
        return "obs" in depth and ("reward" in depth or are_stills)
    if not deep:
        return "obs" in depth and "reward" in depth
    action = next(arrays[key] for key in roles if roles[key] == "action")
    lengths = Counter(array.shape[:1] for array in arrays.values())
    have_own_lengths = all(a.ndim == 2 and lengths[a.shape[:1]] == 1 and not is_near(len(a), len(action)) for a in deep)
    if have_own_lengths and action.dtype.kind == "f" and action.ndim and len(action) <= _LONGEST_ACTION:
        return True  # such as a point cloud beside one action
    return are_stills and (depth.get("obs") != 1 or "reward" in depth)


def _refuse_single_step(table: Table, loaded: Loaded) -> None:
    if len(loaded.part.files) == 1 and is_one_step(table):
        raise UnsettledError(
            "it seems to hold one step, and is not one of a numbered series of such files. If it is a whole episode "
            f"of {table.steps:,} steps, use {option('boundaries', 'file')}.\n{READ_HINT}"
        )


def _refuse_steps_of_environments(runs: list[SourceEpisode], options: Options) -> None:
    """A list of steps of several environments looks like many short episodes whose flags are out of place."""
    last = runs[-1].label
    count, lengths = int(last) + 1 if last.isdigit() else 0, {run.length for run in runs}
    if options.boundaries is not None or len(lengths) > 1 or count <= max(lengths):
        return
    for table in (Table(run.values, options) for run in runs):
        flags = [values == 1 for key in table.end_flags if (values := table.column(key)) is not None]
        if any((flag[:-1] & ~flag[1:]).any() for flag in flags):
            raise UnsettledError(
                f"its list is ambiguous. If each item is a step of {table.steps} environments, use "
                f"{option('boundaries', 'time_major')}. If each is an episode of {table.steps} steps, use "
                f"{option('boundaries', 'file')}."
            )


def _with_cuts(layout: Layout, runs: list[SourceEpisode], reading: Reading) -> Layout:
    options = reading.options
    if not runs:
        return layout
    tables, is_whole = [Table(run.values, options) for run in runs], runs[0].is_whole
    if layout.planned is None:
        layout = replace(layout, planned=marks.guess_planned(tables) or None)
    if layout.filled is None:
        layout = replace(layout, filled=agreed(lambda table: marks.guess_filled(table, is_whole), tables))
    if layout.oldest is None and not is_whole:
        layout = replace(layout, oldest=agreed(marks.guess_oldest, tables))
    runs = [used_rows(run, layout, reading) for run in runs]
    if layout.lanes is None and layout.order is None and not is_whole and "file" not in options.boundary_words:
        lanes, order = agreed(marks.guess_lanes, [Table(run.values, options) for run in runs]) or (None, None)
        if lanes not in options.mark_names:
            layout = replace(layout, lanes=lanes, order=order)
    tables = [Table(lane.values, options) for run in runs for lane in _sample(split_into_lanes(run, layout, reading))]
    if options.says_where_to_cut:
        return _with_told_cuts(layout, [] if layout.padding in options.mark_names else tables, options)
    if is_whole:
        return layout
    if layout.marks is None:
        layout = replace(layout, marks=_all_marks(answers_of(marks.guess_marks, tables)))
        is_uncut = not any(len(cuts) for table in tables for cuts in all_cuts(table, layout.marks or {}).values())
        if is_uncut and layout.every is None and not marks.knows_time_limits(tables[0], layout.marks or {}):
            periods = {Motion(table).period(table.steps) for table in tables}
            layout = replace(layout, every=periods.pop() if len(periods) == 1 else None)
    if layout.reset_rows is None:
        layout = replace(layout, reset_rows=agreed(lambda own: marks.guess_reset_rows(own, layout.marks or {}), tables))
    return layout


def _with_told_cuts(layout: Layout, tables: list[Table], options: Options) -> Layout:
    every = options.boundaries if isinstance(options.boundaries, int) else None
    return replace(layout, marks=_all_marks([marks.told_marks(table) for table in tables]), every=every)


def _all_marks(found: list[marks.Marks]) -> marks.Marks:
    """A short file shows few of its marks. A flag means "ends" by its name, and anything else by evidence."""
    merged: marks.Marks = {}
    for own in found:
        merged |= {key: kind for key, kind in own.items() if merged.get(key, "ends") == "ends"}
    return merged


_HOW_MARKS_CUT = {
    "ends": "episodes end where {} is set",
    "starts": "episodes start where {} is set",
    "ids": "episodes are cut where {} changes",
    "counter": "episodes are cut where {} starts again",
    "breaks": "episodes end where {} is not the following row's observation",
    "seam": "an episode ends at {}, where a full buffer's newest row is",
}
_AXES = {
    "stacked": "the first axis counts episodes and the second steps",
    "time_major": "the first axis counts steps and the second environments",
    "time_last": "the last axis counts steps",
}


def describe(layout: Layout, given: Layout) -> list[str]:
    """The answers that were guessed and that change what is stored, as the report tells them."""
    new = {name: value for name, value in asdict(layout).items() if value not in (getattr(given, name), NONE)}
    lists = [place for place, holds in new.get("lists", {}).items() if holds == "episodes"]
    lines = [f"each item of {'the list' if place == '.' else repr(place)} is an episode" for place in lists]
    lines += [f"the keys {place!r} are {holds}" for place, holds in new.get("keys", {}).items()]
    if len(fields := new.get("fields", {})) > 1:
        lines.append(f"tuples are ({', '.join(fields[field] for field in sorted(fields))})")
    lines += [_AXES[new["axes"]]] if new.get("axes") in _AXES else []
    for kind in dict.fromkeys(new.get("marks", {}).values()):
        keys = " or ".join(repr(key) for key, own in new["marks"].items() if own == kind)
        lines.append(_HOW_MARKS_CUT.get(kind, "episodes are cut by {}").format(keys))
    sentences = {
        "every": "the state jumps every {} rows, so episodes have that many steps",
        "oldest": "the buffer has wrapped round, and its oldest row is at {!r}",
        "lanes": "interleaved rows are gathered by {!r}",
        "order": "rows are sorted by {!r}",
        "frame_numbers": "each row gets the frame numbered as its {!r}",
        "episode_numbers": "the episodes of a file find their other files by {!r}",
    }
    lines += [sentence.format(new[name]) for name, sentence in sentences.items() if new.get(name)]
    lines += [f"{some(list(map(repr, new['paths'])))} names the files to read"] if new.get("paths") else []
    for own in (layout, *layout.parts.values()):
        if own.encoding and not own.encoding.startswith("utf") and not given.encoding:
            lines.append(f"text is read as {own.encoding}. If its letters come out wrong, set `encoding`")
    return lines
