"""Cuts a table of steps into episodes: the used part of a buffer, its lanes, and the marks in each lane.

A *mark* is a column that tells where episodes begin or end. A *lane* is the rows of one environment or agent.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import check_episode_count
from rolloutstore.ingest.names import FLAGS, under
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import SourceEpisode, UnsettledError
from rolloutstore.ingest.recipe import NONE, Layout
from rolloutstore.ingest.rows import Array, blocks, joined, read_ahead, reordered, row_bytes, span

from .axes import are_whole_numbers, is_flag, is_used
from .motion import Motion, all_jumps
from .reading import Reading
from .table import Table, share_out
from .values import Values, unused

Cuts = NDArray[np.int64]  # the rows that begin an episode
LISTS = ("offsets", "last_rows", "lengths")  # the kinds of mark that have an item for each episode
JUMPS = "jumps"  # the name of the mark that is no column
ENOUGH_BLANK_ROWS = 8  # fewer may be blank by chance
_MARK_BYTES = 16  # what a row of a mark costs while it is turned into cuts


def used_rows(episode: SourceEpisode, layout: Layout, reading: Reading) -> SourceEpisode:
    """Without the empty part of a buffer and the actions that never ran, and from a ring's oldest row on."""
    table = Table(episode.values, reading.options)
    for key in layout.planned or ():
        if len(table.arrays.get(key, ())) > table.steps:
            reading.notes.leave_out(f"the rows of {key!r} past the last step", "they were planned and never ran")
            table = Table(table.values | {key: span(table.arrays[key], 0, table.steps)}, reading.options)
        episode = replace(episode, alignment=episode.alignment or "action_first")
    filled = rows_before_blanks(table) if layout.filled == "zeros" else table.number(layout.filled or NONE)
    if filled is not None and 0 < filled < table.steps and not table.number("full"):
        what = "the blank rows at the end" if layout.filled == "zeros" else f"the rows past {layout.filled!r}"
        reading.notes.leave_out(what, "they are the empty part of a buffer")
        table = Table(table.rows(0, filled), reading.options)
    values = table.values
    if (cursor := table.number(layout.oldest or NONE)) and cursor < table.steps:
        turned = {
            key: joined([span(array, cursor, len(array)), span(array, 0, cursor)])
            for key, array in table.arrays.items()
            if len(array) == table.steps
        }
        values = {key: turned.get(key, value) for key, value in values.items() if key != layout.oldest}
    return episode if values is episode.values else replace(episode, length=table.steps, values=values)


def rows_before_blanks(table: Table, filler: float | None = None) -> int | None:
    """Where a long tail begins in which every usual column is blank, if no observation is all zero before it."""
    usual = sorted(table.numeric("obs", "action", "reward", *FLAGS).values(), key=row_bytes)
    observations = [array for array in table.numeric("obs").values() if array.ndim > 1]
    rows = min(map(len, usual), default=0)
    if not observations or len(usual) == len(observations) or rows <= ENOUGH_BLANK_ROWS:
        return None
    if any(is_used(span(array, rows - ENOUGH_BLANK_ROWS, rows), filler).any() for array in usual):
        return None
    filled = max(int(np.flatnonzero(is_used(span(array, 0, rows), filler)).max(initial=-1)) + 1 for array in usual)
    seen = np.logical_or.reduce([is_used(span(array, 0, filled)) for array in observations])
    return filled if filled and seen.all() else None


def lane_numbers(ids: NDArray[Any]) -> NDArray[np.int64]:
    """Lanes are numbered as they first appear."""
    _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(first))[inverse], np.int64)


def _column_for(question: str, key: str | None, table: Table) -> NDArray[Any]:
    column = np.zeros(table.steps) if key is None or key == NONE else table.column(key)
    if column is None:
        raise UnsettledError(f"the recipe has {question} = {key!r}, which is no column with a value for each step.")
    return column


def split_into_lanes(episode: SourceEpisode, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    if not episode.length or {layout.lanes, layout.order} <= {None, NONE}:
        return [episode]
    table = Table(episode.values, reading.options)
    numbers = lane_numbers(_column_for("lanes", layout.lanes, table))
    order, lengths = np.lexsort((_column_for("order", layout.order, table), numbers)), np.bincount(numbers).tolist()
    check_episode_count(len(lengths))
    gathered = {k: read_ahead(reordered(a, order)) for k, a in table.arrays.items() if len(a) == table.steps}
    for key, array in table.arrays.items():
        if key not in gathered and len(array) > max(len(lengths), table.steps // 2) and not table.is_dropped(key):
            raise UnsettledError(
                f"its rows are out of order, and {key!r} has {len(array):,} rows for {table.steps:,} steps, so it "
                f"cannot be sorted with them. Use {option('drop', key)}."
            )
    lanes = [replace(episode, length=length, values={}, history={}) for length in lengths]
    share_out(episode.values | gathered, lanes, reading, is_whole_file=not episode.label)
    return lanes


def continues(obs: Array, next_obs: Array) -> NDArray[np.bool_]:
    """For each step but the last, whether the following step starts where it ended."""
    rows = min(len(obs), len(next_obs))
    later, earlier = span(obs, 1, rows), span(next_obs, 0, max(0, rows - 1))
    same = np.zeros(max(0, rows - 1), bool)
    for block in blocks(later):
        a, b = later[block], earlier[block]
        same[block] = ((a == b) | ((a != a) & (b != b))).reshape(len(a), -1).all(axis=1)
    return same


def cuts_by(table: Table, key: str, kind: str) -> Cuts | None:
    """None if the table has no such mark. They may include 0 and the number of steps."""
    if kind == "breaks":
        pairs = [pair for name, pair in table.observation_pairs.items() if under(name, key)]
        same = [continues(*pair) for pair in pairs if len(pair[0]) == table.steps]
        return np.flatnonzero(~np.logical_and.reduce(same)) + 1 if same else None
    if kind == JUMPS:
        return all_jumps(table, Motion(table))
    if kind == "seam":
        return None if (row := table.number(key)) is None else np.array([row])
    values = table.vector(key) if kind in LISTS else table.column(key)
    if values is None:
        return None
    if kind in LISTS:
        return _offsets(key, values, kind, table.steps) + (kind == "last_rows")
    if kind == "ids":
        _check_none_is_missing(key, values)
        return np.flatnonzero(values[1:] != values[:-1]) + 1
    if kind == "counter":
        return np.flatnonzero(values[1:] <= values[:-1]) + 1
    if kind in ("goes_on", "step_type"):
        return np.flatnonzero(values == 0) + (kind == "goes_on")
    if not is_flag(values):
        raise UnsettledError(
            f"{key!r} holds more than true and false, so it may be no flag. Set `boundaries` to the column that ends "
            f"episodes. If this is one episode, use {option('boundaries', 'file')}."
        )
    return np.flatnonzero(values == 1) + (kind == "ends")


def inner(cuts: Cuts | None, steps: int) -> Cuts:
    return np.zeros(0, np.int64) if cuts is None else cuts[(cuts > 0) & (cuts < steps)]


def _check_none_is_missing(key: str, ids: NDArray[Any]) -> None:
    is_missing = ids == "" if ids.dtype.hasobject else ids != ids
    if is_missing.any():
        raise SourceError(f"{key!r} is missing in row {is_missing.argmax()}, so its episode is unknown. Fill it in.")


def _offsets(key: str, values: NDArray[Any], kind: str, steps: int) -> Cuts:
    check_episode_count(len(values))
    if not are_whole_numbers(values):
        raise SourceError(f"{key!r} holds neither a value for each step nor offsets of episodes.")
    offsets = np.cumsum(values, dtype=np.int64) if kind == "lengths" else values.astype(np.int64)
    if (np.diff(offsets, prepend=0) < 0).any() or offsets.max(initial=0) > steps:
        raise SourceError(
            f"{key!r} must rise within the {steps:,} rows of the data, but it runs from {offsets[0]:,} to "
            f"{offsets[-1]:,}{' or falls' if (np.diff(offsets) < 0).any() else ''}. Is the file cut off?"
        )
    return offsets


def all_cuts(table: Table, marks: Mapping[str, str], every: int | None = None) -> dict[str, Cuts]:
    """Those of each mark that the table has. A flag that stays set to the last row ends only one episode."""
    found = {"": np.arange(every, table.steps, every)} if every else {}
    for key, kind in marks.items():
        if (cuts := cuts_by(table, key, kind)) is not None:
            stays_set = kind == "ends" and 2 < len(cuts) < table.steps and cuts[0] == table.steps - len(cuts) + 1
            found[key] = inner(cuts[:0] if stays_set and not table.options.mark_names else cuts, table.steps)
    return found


def union(found: Mapping[str, Cuts]) -> Cuts:
    return np.unique(np.concatenate([np.zeros(0, np.int64), *found.values()]))


def cut(episode: SourceEpisode, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    """The episodes in one lane. An only episode keeps its label, and several get numbers under it."""
    options, marks = reading.options, layout.marks or {}
    reading.notes.names |= marks.keys() & episode.values.keys()
    if not episode.length or (episode.is_whole and not options.says_where_to_cut):
        return [episode]
    table = Table(episode.values, options)
    reading.budget.spend(_MARK_BYTES * table.steps * len(marks) if table.steps > 1 << 16 else 0)
    check_episode_count(table.steps // (layout.every or table.steps or 1))
    found = all_cuts(table, marks, layout.every)
    reading.notes.names |= found.keys() - {""}
    check_episode_count(max(map(len, found.values()), default=0) + 1)
    cuts, values = union(found), _without_marks(table, marks, reading)
    if not len(cuts):
        return [replace(episode, values=values)]
    bounds = [0, *cuts.tolist(), table.steps]
    episodes = [
        replace(episode, length=stop - start, values={}, history={}, label=f"{episode.label}/{index}".lstrip("/"))
        for index, (start, stop) in enumerate(pairwise(bounds))
    ]
    share_out(values, episodes, reading, is_whole_file=not episode.label)
    if layout.reset_rows:
        flagged = {row for key, own in found.items() if marks.get(key) == "ends" for row in own.tolist()}
        for own in (own for own, start in zip(episodes, bounds, strict=False) if start in flagged):
            own.values, own.length = Table(own.values, options).rows(1, own.length), own.length - 1
        is_lost = not table.observation_pairs
        why = "it is Gymnasium's reset step" + (", and has the final observation" if is_lost else "")
        reading.notes.leave_out("the row after each end flag", why, is_data=is_lost)
    return [own for own in episodes if own.length]


def _without_marks(table: Table, marks: Mapping[str, str], reading: Reading) -> Values:
    """The episodes' lengths replace a list of offsets. An end flag on first rows would mislead, so it is renamed."""
    values = {}
    for key, value in table.values.items():
        if marks.get(key) == "starts" and key in table.end_flags and not reading.options.mentions(key):
            values[name := unused(f"previous_{key}", table.values)] = value
            reading.notes.guess(f"{key!r} marks first rows, not last ones, so it is stored as {name!r}")
        elif marks.get(key) not in LISTS:
            values[key] = value
    return values


def cut_into_episodes(episode: SourceEpisode, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    lanes = split_into_lanes(used_rows(episode, layout, reading), layout, reading)
    episodes = [own for lane in lanes for own in cut(lane, layout, reading)]
    check_episode_count(len(episodes))
    for index, own in enumerate(episodes if len(lanes) > 1 else ()):
        own.label = f"{episode.label}/{index}".lstrip("/")
    return episodes
