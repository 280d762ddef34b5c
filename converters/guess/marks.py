"""What cuts a table of steps into episodes: its marks, its lanes, and the part of it that is used.

A mark with a usual name is believed. Under any other name, it counts if the state jumps there or another mark agrees.
"""

import json
from collections.abc import Collection
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError, unknown_column
from rolloutstore.ingest.names import CORE, FLAGS, head_of, under
from rolloutstore.ingest.options import layout_option, option
from rolloutstore.ingest.protocol import UnsettledError
from rolloutstore.ingest.recipe import Mark
from rolloutstore.ingest.rows import row_bytes, span
from rolloutstore.messages import counted

from ..read.axes import are_whole_numbers, is_flag, is_used
from ..read.cuts import JUMPS, Cuts, all_cuts, cuts_by, inner, lane_numbers, rows_before_blanks, union
from ..read.motion import NARROW_BYTES, SAMPLE_ROWS, TIME_NAME, Motion
from ..read.table import Table
from . import words

Marks = dict[str, Mark]
_ENOUGH_ROWS = 16  # fewer may look smooth by chance


class Candidate(NamedTuple):
    """A column whose values look like a mark."""

    kind: Mark
    cuts: Cuts
    is_anchored: bool = True  # False for a flag that is set neither on the first row nor on the last


def named(table: Table, names: Collection[str]) -> list[str]:
    """The keys with one of these names, the most trusted first."""
    order = list(names)
    return sorted((key for key in table.values if table.word(key) in names), key=lambda k: order.index(table.word(k)))


def named_columns(table: Table, names: Collection[str]) -> list[str]:
    return [key for key in named(table, names) if table.column(key) is not None]


def counts_of(cuts: Cuts, steps: int) -> str:
    """A reading as advice shows it: `3 episodes of 9 to 14 steps`."""
    lengths = np.diff(np.unique([0, *inner(cuts, steps), steps]))
    span_text = f"{lengths.min():,}" + (f" to {lengths.max():,}" if lengths.max() > lengths.min() else "")
    return f"{counted(len(lengths), 'episode')} of {span_text} steps"


def _plain_columns(table: Table) -> dict[str, NDArray[Any]]:
    """Those with one value a step that are no observations, actions or rewards."""
    keys = [key for key in table.arrays if table.roles.get(key) not in (*CORE, "next_obs")]
    return {key: values for key in keys if (values := table.column(key)) is not None}


def _may_be_ids(values: NDArray[Any]) -> bool:
    return values.dtype.hasobject or are_whole_numbers(values)


def candidates(table: Table) -> dict[str, Candidate]:
    """Whatever their names, in the first rows of the table."""
    table, found = table if table.steps <= SAMPLE_ROWS else Table(table.rows(0, SAMPLE_ROWS), table.options), {}
    for key, values in _plain_columns(table).items():
        own = _as_flag(values) or _as_counter(values, bool(TIME_NAME.fullmatch(table.word(key)))) or _as_ids(values)
        if own and key in table.end_flags and own.kind == "starts":
            own = Candidate("ends", np.flatnonzero(values == 1) + 1)
        if own and len(cuts := inner(own.cuts, table.steps)) and 3 * len(cuts) <= table.steps:
            found[key] = own._replace(cuts=cuts)
    return found


def _as_flag(values: NDArray[Any]) -> Candidate | None:
    if not is_flag(values):
        return None
    is_inverted = 2 * np.count_nonzero(values) > len(values)
    rows = np.flatnonzero(values == (0 if is_inverted else 1))
    if not len(rows) or (np.diff(rows) == 1).any():
        return None
    if rows[0] == 0 and rows[-1] != len(values) - 1:
        return Candidate("step_type" if is_inverted else "starts", rows)  # a step type is 0 on first rows
    return Candidate("goes_on" if is_inverted else "ends", rows + 1, rows[-1] == len(values) - 1)


def _as_counter(values: NDArray[Any], is_time: bool) -> Candidate | None:
    """It rises evenly, or is a time, and always starts again at about the same value."""
    if values.dtype.kind not in "iuf" or len(values) < 4:
        return None
    moves = np.diff(values.astype(np.float64))
    starts, rises = np.flatnonzero(moves < 0) + 1, moves[moves > 0]
    if not len(starts) or 3 * len(starts) > len(values) or len(starts) + len(rises) < len(moves):
        return None
    stride = np.median(rises)
    is_even = is_time or np.allclose(rises, stride, rtol=1e-3, atol=0)
    starts_near_zero = np.ptp(values[starts]) <= stride and values[starts].min() <= 2 * stride
    return Candidate("counter", starts) if is_even and starts_near_zero else None


def _as_ids(values: NDArray[Any]) -> Candidate | None:
    """It keeps its value for a while, and no value comes back."""
    if not _may_be_ids(values):
        return None
    starts = np.flatnonzero(values[1:] != values[:-1]) + 1
    if 3 * len(starts) > len(values) or len({values[0], *values[starts].tolist()}) <= len(starts):
        return None
    return Candidate("ids", starts)


def following_key(table: Table, must_be_narrow: bool = False) -> str | None:
    """The key or group of the next observations."""
    sizes = {key: row_bytes(after) for key, (_, after) in table.observation_pairs.items()}
    narrow = [key for key in sizes if sizes[key] <= NARROW_BYTES]
    if must_be_narrow:
        return max(narrow, key=sizes.__getitem__, default=None)
    return next(map(head_of, sizes), None)


def guess_marks(table: Table) -> Marks:
    """Offsets, or else ids, or else flags with whatever shows the ends that they miss."""
    if offsets := _offsets(table):
        return offsets
    motion = Motion(table)
    if ids := named_columns(table, words.EPISODE_IDS):
        marks: Marks = {ids[0]: "ids"}
        found = candidates(table)
        runs = {key: own for key, own in found.items() if own.kind == "ids" and table.word(key) in words.RUN_IDS}
        marks |= {key: "ids" for key, own in runs.items() if motion.verdict(own.cuts) is not False}
        if len(cuts := inner(cuts_by(table, ids[0], "ids"), table.steps)):
            _check_ids_stay_together(table, ids[0], cuts, bool(runs))
            return marks
        # An id that never changes may number the file, which then has several episodes if the state jumps at its flags.
        return marks | {key: "ends" for key in table.end_flags if key in found and motion.verdict(found[key].cuts)}
    starts, sure = named_columns(table, words.STARTS), named_columns(table, words.ENDS)
    flags = [key for key in table.end_flags if table.column(key) is not None]
    # Where starts are marked, an end flag may be a lost life, or stand on the row after the end.
    marks = dict.fromkeys(starts, "starts") if starts else dict.fromkeys([*sure, *flags], "ends")
    if not knows_time_limits(table, marks):
        marks |= _rare_flags(table, only_time_limits=bool(flags))
    _check_flags_are_rare(table, marks)
    marks |= _breaks(table, marks)
    if not knows_time_limits(table, marks):
        marks |= _borne_out(table, motion, marks)
    return marks | _seam(table)


def knows_time_limits(table: Table, marks: Collection[str]) -> bool:
    """Whether these marks show every end. A termination flag alone misses the episodes that ran out of time."""
    return any(
        table.end_flags.get(key, "truncated") == "truncated" and table.word(key) not in _ONLY_TERMINATION
        for key in marks
    )


_ONLY_TERMINATION = (*words.GOING_ON, *(word for word in words.RARE_ENDS if not word.startswith(("trunc", "timeout"))))


def _check_ids_stay_together(table: Table, key: str, cuts: Cuts, has_runs: bool) -> None:
    ids = np.asarray(table.column(key))
    different = len({ids[0], *ids[cuts].tolist()})
    if different <= len(cuts) and not has_runs:
        raise UnsettledError(
            f"the same {key!r} comes back after another, so the rows of its episodes may be mixed. To gather them into "
            f"{different:,} episodes, use {key_option('lanes', key)}. To cut at every change, for "
            f"{counts_of(cuts, table.steps)}, use {option('boundaries', key)}."
        )


def key_option(question: str, key: str) -> str:
    """The option that answers a question of the layout with a key."""
    return layout_option(f"{question} = {json.dumps(key, ensure_ascii=False)}")


def _rare_flags(table: Table, only_time_limits: bool) -> Marks:
    """Flags with less usual names count only if they look like marks."""
    kinds: Marks = dict.fromkeys(words.RARE_ENDS, "ends")
    kinds |= dict.fromkeys(words.RARE_STARTS, "starts")
    kinds |= dict.fromkeys(words.GOING_ON, "goes_on")
    kinds["steptype"] = "step_type"
    marks = {}
    names = [name for name in kinds if name.startswith(("trunc", "timeout")) or not only_time_limits]
    for key in named_columns(table, names):
        values, kind = np.asarray(table.column(key)), kinds[table.word(key)]
        if values.dtype.kind in "biuf" and np.isin(values, (0, 1, 2) if kind == "step_type" else (0, 1)).all():
            cuts = np.asarray(cuts_by(table, key, kind))
            if (np.diff(cuts) == 1).sum() * 2 < max(1, len(cuts)):
                marks[key] = kind
    return marks


def _check_flags_are_rare(table: Table, marks: Marks) -> None:
    found = all_cuts(table, marks)
    cuts = union(found)
    if len(cuts) < 2 or (np.diff(cuts) == 1).sum() * 2 <= len(cuts):
        return
    breaks = cuts_by(table, following_key(table) or "", "breaks")
    if breaks is None or not np.array_equal(breaks, cuts):  # next observations may bear out episodes of one step
        key = max(found, key=lambda key: len(found[key]))
        raise UnsettledError(
            f"{key!r} is set on many rows in a row. For {counts_of(cuts, table.steps)}, most of one step, use "
            f"{option('boundaries', key)}. For one episode, use {option('boundaries', 'file')}."
        )


def _breaks(table: Table, marks: Marks) -> Marks:
    """Next observations that break off end an episode too, and show if an end flag stands on first rows."""
    is_complete = knows_time_limits(table, marks)
    key = following_key(table, must_be_narrow=is_complete)
    if key is None or (breaks := cuts_by(table, key, "breaks")) is None:
        return {}
    found: Marks = {}
    for flag in (flag for flag, kind in marks.items() if kind == "ends" and 2 * len(breaks) < table.steps):
        as_starts, as_ends = (inner(cuts_by(table, flag, kind), table.steps) for kind in ("starts", "ends"))
        if len(as_starts) and np.isin(as_starts, breaks).all() and not np.isin(as_ends, breaks).all():
            found[flag] = "starts"
    flagged = union(all_cuts(table, marks | found))
    if len(np.setdiff1d(breaks, flagged)) * (4 if is_complete else 1) < table.steps - 1 - len(breaks):
        found[key] = "breaks"
    return found


def _borne_out(table: Table, motion: Motion, marks: Marks) -> Marks:
    found = {key: own for key, own in candidates(table).items() if key not in marks}
    verdicts = {key: motion.verdict(own.cuts) for key, own in found.items()}
    chosen = [key for key, own in found.items() if verdicts[key] and own.is_anchored]
    for key, own in found.items():
        word = table.word(key)
        is_step_counter = own.kind == "counter" and (word in words.STEP_COUNTERS or TIME_NAME.fullmatch(word))
        if is_step_counter or (own.kind == "ids" and word in words.RUN_IDS and verdicts[key] is not False):
            chosen.append(key)
    for one, other in combinations(found, 2):
        do_agree = found[one].kind != found[other].kind and np.array_equal(found[one].cuts, found[other].cuts)
        is_named = table.word(one) in words.RUN_IDS or table.word(other) in words.RUN_IDS
        if do_agree and (is_named or verdicts[one] is not False) and not marks:
            chosen.append(one)
    return {key: found[key].kind for key in chosen} or ({} if marks else _ids_of_short_runs(table))


def _ids_of_short_runs(table: Table) -> Marks:
    """Hands of a card game are too short for their id to look like one, but it has a usual name and only rises."""
    for key in named_columns(table, words.RUN_IDS):
        values = np.asarray(table.column(key))
        rises = np.diff(values.astype(np.float64)) if are_whole_numbers(values) else np.zeros(0)
        if len(rises) and rises.min() == 0 and 3 * np.count_nonzero(rises) > table.steps:
            return {key: "ids"}
    return {}


def _offsets(table: Table) -> Marks:
    """A list with an item for each episode."""
    for names in (words.ENDS, words.STARTS, words.LENGTHS, words.SPLITS):
        for key in named(table, names):
            values, is_lengths = table.vector(key), names is words.LENGTHS
            kind: Mark = "lengths" if is_lengths else "offsets"
            if values is None or not are_whole_numbers(values):
                continue
            if table.column(key) is not None:  # with as many episodes as steps, offsets look like a step column
                expected = 1 if is_lengths else np.arange(len(values)) + (names is words.ENDS)
                is_list = values.dtype.kind != "f" and names is not words.SPLITS and table.word(key) != "length"
                if is_list and table.steps > 1 and (values == expected).all() and (is_lengths or not is_flag(values)):
                    return {key: kind}
            elif (len(values) > 2 and is_flag(values)) or (table.word(key) == "length" and values.sum() != table.steps):
                continue  # a flag of the wrong length, or the length of something else, such as a pole
            elif names is words.ENDS and len(values) and values[-1] == table.steps - 1:
                return {key: _ends_or_last_rows(table, key, values)}
            elif names is words.ENDS and _jumps_a_row_later(table, values.astype(np.int64)):
                return {key: "last_rows"}
            elif names is not words.SPLITS or not (np.diff(values.astype(np.int64)) < 0).any():
                return {key: kind}
    return _unnamed_offsets(table)


def _jumps_a_row_later(table: Table, rows: Cuts) -> bool:
    motion = Motion(table)
    return bool(rows.max(initial=0) < table.steps and motion.verdict(rows + 1) and not motion.verdict(rows))


def _unnamed_offsets(table: Table) -> Marks:
    for key, array in table.arrays.items():
        values = table.vector(key) if 1 < len(array) <= table.steps / 3 and key not in table.roles else None
        if values is None or not are_whole_numbers(values) or values.min() < 0:
            continue
        rises, is_plausible = (np.diff(values.astype(np.int64)) > 1).all(), len(values) > 2
        verdict = Motion(table).verdict
        if rises and values[-1] == table.steps and verdict(values.astype(np.int64)) is not False:
            return {key: "offsets"}
        adds_up = values.sum() == table.steps and values.min() > 1
        if adds_up and (is_plausible or verdict(np.cumsum(values, dtype=np.int64))):
            return {key: "lengths"}
        if rises and values[-1] < table.steps:
            for kind, shift in (("offsets", 0), ("last_rows", 1)):
                if verdict(values.astype(np.int64) + shift):
                    return {key: kind}  # type: ignore[dict-item]
    return {}


def _ends_or_last_rows(table: Table, key: str, values: NDArray[Any]) -> Mark:
    flagged = [row for flag in table.end_flags for row in inner(cuts_by(table, flag, "starts"), table.steps)]
    if flagged:
        return "last_rows" if np.isin(flagged, values).all() else "offsets"
    if Motion(table).verdict(values.astype(np.int64) + 1):
        return "last_rows"
    answer = f'marks = {{{json.dumps(key, ensure_ascii=False)} = "last_rows"}}'
    raise UnsettledError(
        f"{key!r} stops one row short of the data. If it holds last rows, for {counts_of(values + 1, table.steps)}, "
        f"use {layout_option(answer)}. If it holds ends, for {counts_of(values, table.steps)}, use "
        f"{option('boundaries', key)}."
    )


def _cursors(table: Table) -> list[str]:
    """The positions at which a ring buffer would write next."""
    has_capacity = any(table.number(key) is not None for key in named(table, words.CAPACITIES))
    return [key for key in named(table, words.CURSORS) if has_capacity and 0 < (table.number(key) or 0) < table.steps]


def _seam(table: Table) -> Marks:
    """In a ring that has wrapped round, the oldest row follows the newest."""
    return dict.fromkeys(_cursors(table)[:1], "seam")


def told_marks(table: Table) -> Marks:
    """What the names in `boundaries` stand for."""
    options, marks = table.options, Marks()
    other_names = {role: key for key, role in table.roles.items()} | {new: old for old, new in options.rename.items()}
    for name in options.mark_names:
        key = next((key for key in (name, other_names.get(name), f"meta/{name}") if key in table.values), name)
        if any(under(other, key) and role == "next_obs" for other, role in table.roles.items()):
            marks[key] = "breaks"
        elif key in table.values:
            marks[key] = _kind_of_mark(table, key)
        elif name == JUMPS:
            marks[JUMPS] = "jumps"
        else:
            raise SourceError(f"`boundaries` fits nothing here. {unknown_column(name, table.values)}")
    return marks


def _kind_of_mark(table: Table, key: str) -> Mark:
    values, word = table.column(key), table.word(key).rpartition("/")[2]
    if values is None:
        if (
            (listed := table.vector(key)) is None
            or not are_whole_numbers(listed)
            or (len(listed) > 2 and is_flag(listed))
        ):
            raise SourceError(f"{key!r} holds neither a value for each step nor offsets of episodes.")
        return "lengths" if "len" in word or (listed.sum() == table.steps != listed[-1]) else "offsets"
    if word == "steptype":
        return "step_type"
    if word in words.GOING_ON:
        return "goes_on"
    if word in (*words.EPISODE_IDS, *words.RUN_IDS) or not is_flag(values):
        is_counter = word in words.STEP_COUNTERS or _as_counter(values, bool(TIME_NAME.fullmatch(word)))
        return "counter" if is_counter else "ids"
    if word in words.RARE_STARTS or any(part in word for part in ("start", "first", "begin", "reset")):
        return "starts"
    own = _as_flag(values) if key not in table.end_flags else None
    return own.kind if own else "ends"


def guess_filled(table: Table, is_whole: bool) -> str | None:
    """A replay buffer is allocated whole. It says how far it is filled, or its zeros do."""
    usual = list(table.numeric(*CORE, "next_obs", *FLAGS).values())
    for key in named(table, words.FILL_LEVELS) if usual and not is_whole else ():
        if 0 < (level := table.number(key) or 0) < table.steps:
            is_part_full = table.number("full") == 0
            if is_part_full or not any(is_used(span(array, level, table.steps), None).any() for array in usual):
                return key
    if table.options.trim:  # a tail of NaN may also be a simulation that blew up, so it takes the user's word
        return "zeros" if rows_before_blanks(table) else None
    return "zeros" if not is_whole and table.options.axes != "flat" and rows_before_blanks(table, 0) else None


def guess_oldest(table: Table) -> str | None:
    """A full ring is turned to its oldest row if its last row runs on in its first."""
    pairs = table.observation_pairs.values()
    wraps = bool(pairs) and bool(_cursors(table)) and all(np.array_equal(obs[:1], after[-1:]) for obs, after in pairs)
    return _cursors(table)[0] if wraps else None


def guess_planned(tables: list[Table]) -> list[str]:
    """Actions that were drawn in advance are equally many in every file, however soon the episode ended."""
    actions = [key for key, role in tables[0].roles.items() if role == "action"]
    counts = [(len(table.arrays.get(key, ())), table.steps) for table in tables for key in actions]
    for table in tables:
        agreeing = {role for key, role in table.roles.items() if len(table.arrays.get(key, ())) == table.steps}
        if not {"obs", "reward"} <= agreeing or agreeing.isdisjoint(FLAGS):
            return []
    sizes, most_spare = [rows for rows, _ in counts], max((rows - steps for rows, steps in counts), default=0)
    return actions if most_spare > 1 and max(sizes) - min(sizes) <= 1 else []


def guess_reset_rows(table: Table, marks: Marks) -> bool | None:
    """Since 1.0, Gymnasium's vector environments spend the step after an end on the reset. It is no transition."""
    rewards = [values for key in table.numeric("reward") if (values := table.column(key)) is not None]
    after = union(all_cuts(table, {key: kind for key, kind in marks.items() if kind == "ends"}))
    if not (rewards and len(after)) or rewards[0][after].any():
        return None
    if {len(array) for array in table.numeric("obs").values()} != {table.steps}:
        return None
    breaks = cuts_by(table, following_key(table) or "", "breaks")
    if (breaks is not None and np.isin(after, breaks).any()) or len(after) < (2 if breaks is None else 1):
        return False
    is_only_zero = np.count_nonzero(rewards[0]) == table.steps - len(after) and (breaks is not None or len(after) > 2)
    return bool(is_only_zero or Motion(table).verdict(after + 1))


def guess_lanes(table: Table) -> tuple[str | None, str | None] | None:
    """The column that tells interleaved rows apart, and the column to sort each lane by. Either may be None."""
    if table.steps < 4:
        return None
    columns = {
        key: own for key, own in _plain_columns(table).items() if key not in table.end_flags and _may_be_ids(own)
    }
    numeric = [key for key, own in columns.items() if not own.dtype.hasobject]
    counters = [key for key in numeric if words.LIKE_A_COUNTER.fullmatch(table.word(key))]
    ids = [key for key, own in columns.items() if 1 < len(set(own[:SAMPLE_ROWS].tolist())) <= table.steps / 2]
    ids.sort(key=lambda key: table.word(key) not in words.EPISODE_IDS)
    for key in named_columns(table, words.ENVIRONMENT_IDS):
        if _changes_within_episodes(table, key):
            return key, None
    for key, counter in product([*ids, ""], counters):
        numbers = lane_numbers(columns[key]) if key else np.zeros(table.steps, np.int64)
        word = table.word(key)
        is_named = word in (*words.EPISODE_IDS, *words.AGENT_IDS) or words.LIKE_AN_ID.fullmatch(word)
        if key == counter or table.word(key) in words.STEP_COUNTERS or not counts_each_lane(numbers, columns[counter]):
            continue
        order = np.lexsort((columns[counter], numbers))
        if (np.diff(order) == 1).all():
            return None  # the rows are in order already
        if (is_named if key else table.word(counter) in words.STEP_COUNTERS) or _is_smoother(table, order):
            return key or None, counter
    for key in ids:
        numbers = lane_numbers(columns[key])
        changes_often = 3 * np.count_nonzero(np.diff(numbers)) > table.steps
        if changes_often and _is_smoother(table, np.argsort(numbers, kind="stable")):
            return key, None
    return None


def counts_each_lane(lanes: NDArray[np.int64], counter: NDArray[Any]) -> bool:
    """Whether each lane has each of its step numbers once, with none missing."""
    order = np.lexsort((counter, lanes))
    within = np.diff(lanes[order]) == 0
    return bool(within.any() and (np.diff(counter[order].astype(np.int64))[within] == 1).all())


def _is_smoother(table: Table, order: NDArray[np.int64]) -> bool:
    """Whether the state moves far less from row to row in this order."""
    states = Motion(table).states
    order = order[order < len(states)]
    before, after = (np.median(np.abs(np.diff(rows, axis=0)), axis=0) for rows in (states, states[order]))
    ratios = after[before > 0] / before[before > 0]
    return bool(len(states) >= _ENOUGH_ROWS and len(ratios) and np.median(ratios) < 1 / 3)


def _changes_within_episodes(table: Table, key: str) -> bool:
    """Whether an environment's number changes where no episode ends."""
    ends = all_cuts(table, dict.fromkeys(table.end_flags, "ends"))
    for ids in named_columns(table, words.EPISODE_IDS)[:1]:
        if (own := _as_ids(np.asarray(table.column(ids)))) is not None:
            ends[ids] = own.cuts
    return len(np.setdiff1d(inner(cuts_by(table, key, "ids"), table.steps), union(ends))) > 0


def are_chunks(first: Table, second: Table) -> bool:
    """Whether two files hold rows of the same episodes: shuffled, or cut wherever the first file was full."""
    if min(first.steps, second.steps) < 2 or first.values.keys() != second.values.keys():
        return False
    before, after = _plain_columns(first), _plain_columns(second)
    whole = [key for key in before if key in after and _may_be_ids(before[key])]
    both = {key: np.concatenate([before[key], after[key]]) for key in whole if before[key].dtype == after[key].dtype}
    if _share_shuffled_episodes(first, both):
        return True
    if any(before[key][-1] == 1 for key in (*first.end_flags, *named(first, words.ENDS)) if key in before):
        return False
    if starts := [key for key in named(second, words.STARTS) if key in after and is_flag(after[key])]:
        return bool(after[starts[0]][0] == 0 and before[starts[0]][0] == 1)
    for key, (_, following) in first.observation_pairs.items():
        if key in second.observation_pairs and len(inner(cuts_by(first, key, "breaks"), first.steps)) * 4 < first.steps:
            obs = second.observation_pairs[key][0]
            return np.array_equal(following[-1:], obs[:1]) and not np.array_equal(following[-1:], following[-2:-1])
    for key, values in both.items():
        own = _as_counter(values, False) if first.word(key) in words.STEP_COUNTERS else None
        if own is not None:
            return first.steps not in own.cuts
        if first.word(key) in words.EPISODE_IDS and (own := _as_ids(values)) is not None and len(own.cuts):
            return first.steps not in own.cuts
    has_ends = any(before[key][:-1].any() for key in first.end_flags if key in before)
    return has_ends and first.steps >= second.steps and _runs_on(first, second)


def may_go_on(first: Table, second: Table) -> bool:
    """Whether two files may be full chunks of one long episode, so that only later files can tell."""
    if not first.steps == second.steps > 1:
        return False
    ids = [(first.column(key), second.column(key)) for key in named(first, words.EPISODE_IDS)]
    has_one_id = any(ours is not None and theirs is not None and ours[-1] == theirs[0] for ours, theirs in ids)
    return has_one_id or _runs_on(first, second)


def _share_shuffled_episodes(table: Table, columns: dict[str, NDArray[Any]]) -> bool:
    """Whether an id and a counter never repeat together, while the ids of one file come back in the other."""
    for key, counter in product(columns, columns):
        is_id = table.word(key) in words.EPISODE_IDS or words.LIKE_AN_ID.fullmatch(table.word(key))
        if key == counter or not is_id or not words.LIKE_A_COUNTER.fullmatch(table.word(counter)):
            continue
        ids, steps = columns[key].tolist(), columns[counter]
        first, second = set(ids[: table.steps]), set(ids[table.steps :])
        is_mixed = 4 * np.count_nonzero(columns[key][1:] != columns[key][:-1]) > len(ids) and len(first & second) > 1
        is_unordered = not steps.dtype.hasobject and 4 * (steps[1:] < steps[:-1]).sum() > len(ids)
        if is_mixed and is_unordered and len(set(zip(ids, steps.tolist(), strict=True))) == len(ids):
            return table.word(key) not in (*words.AGENT_IDS, *words.ENVIRONMENT_IDS, *words.STEP_COUNTERS)
    return False


def _runs_on(first: Table, second: Table) -> bool:
    """Whether the state moves as little from one file to the next as from one step to the next."""
    end, start = Motion(first, max(0, first.steps - 256)), Motion(second)
    if not end.is_smooth or end.states.shape[1:] != start.states.shape[1:]:
        return False
    usual = np.quantile(np.abs(np.diff(end.states, axis=0)), 0.75, axis=0)
    return bool((np.abs(start.states[0] - end.states[-1]) <= 3 * usual).all())
