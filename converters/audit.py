"""Holds the episodes against the evidence that did not make them, and makes sure that no episode data is left over."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.ingest.names import head_of, under
from rolloutstore.ingest.options import Options, layout_option, option
from rolloutstore.ingest.protocol import READ_HINT, SourceEpisode, UnsettledError
from rolloutstore.ingest.recipe import NONE, Layout
from rolloutstore.ingest.report import Notes, some
from rolloutstore.ingest.rows import ARRAYS, Array, FrameRows, blocks, joined, row_bytes, span
from rolloutstore.ingest.source import Listing
from rolloutstore.messages import counted

from .guess import words
from .guess.groups import Grouping, Leftover
from .guess.marks import (
    Candidate,
    candidates,
    counts_each_lane,
    counts_of,
    following_key,
    guess_lanes,
    key_option,
    knows_time_limits,
    named_columns,
)
from .guess.times import YEAR_2000
from .read.axes import is_new, is_used
from .read.cameras import step_numbers, stride_of
from .read.cuts import ENOUGH_BLANK_ROWS, JUMPS, LISTS, Cuts, cuts_by, inner, rows_before_blanks
from .read.groups import CHUNK
from .read.motion import NARROW_BYTES, SAMPLE_ROWS, TIME_NAME, Motion, all_jumps
from .read.part import Loaded
from .read.reading import Reading
from .read.table import Table

_DIGEST_ROW_BYTES = 256
_LATER = re.compile(r"(?i)next|after|prev|target|goal|pred|flow")  # such frames are of another step on purpose


class Rest(NamedTuple):
    """What a listing knows of the files that are in no part."""

    grouping: Grouping
    sizes: dict[str, int]
    named_by_rows: dict[str, int]  # how many files of each template a row must lead to, by a path or a number


def _has_rows_like(first: Array, array: object, steps: int) -> bool:
    if not isinstance(array, ARRAYS) or not array.ndim:
        return False
    return (array.shape[1:], array.dtype) == (first.shape[1:], first.dtype) and len(array) - steps in (0, 1)


class _Joined:
    """The episodes of one part, end to end again. It has only the columns that are cheap to read."""

    def __init__(self, episodes: list[SourceEpisode], layout: Layout, options: Options) -> None:
        self.episodes, self.layout, self.options = episodes, layout, options
        self.bounds = np.cumsum([0, *(episode.length for episode in episodes)])
        self.steps, values = int(self.bounds[-1]), {}
        for key, first in Table(episodes[0].values, options).arrays.items():
            is_cheap = not isinstance(first, FrameRows) and row_bytes(first) <= NARROW_BYTES
            if is_cheap and all(_has_rows_like(first, own.values.get(key), own.length) for own in episodes):
                values[key] = joined([span(e.values[key], 0, e.length) for e in episodes])
        self.table = Table(values, options)
        self.motion = Motion(self.table)

    def not_made(self, cuts: Cuts | None) -> Cuts:
        return np.setdiff1d(inner(cuts, self.steps), self.bounds)

    def place(self, row: int) -> str:
        index = int(np.searchsorted(self.bounds, row, "right")) - 1
        label = self.episodes[index].label
        return f"step {row - self.bounds[index]:,}" + (f" of episode {label}" if label else "")

    def boundaries(self, *keys: str) -> str:
        """The option that cuts as now, and by `keys` too."""
        axes = [self.layout.axes] if self.layout.axes not in (None, "flat") else []
        marks = [key for key, kind in (self.layout.marks or {}).items() if kind != "seam"]
        cuts = [*marks, *keys] or ["file"]
        return option("boundaries", ",".join(dict.fromkeys([*axes, *cuts])))

    def ask(self, finding: str, key: str, cuts: Cuts) -> UnsettledError:
        return UnsettledError(
            f"{finding} at {self.place(cuts[0])}, where no episode ends. To cut there, for "
            f"{counts_of(np.union1d(self.bounds, cuts), self.steps)}, use {self.boundaries(key)}. For "
            f"{counts_of(self.bounds, self.steps)}, use {self.boundaries()}."
        )


def audit(episodes: list[SourceEpisode], loaded: Loaded, layout: Layout, given: Layout, reading: Reading) -> None:
    """Raises if the data contradicts its cuts, unless the user has said where to cut.

    Weak signs count for nothing if the `given` layout has marks, or if a name or a camera speaks for one episode.
    """
    episodes, marks = [episode for episode in episodes if episode.length], layout.marks or {}
    options = reading.options
    if episodes[0].is_on_one_clock:
        return
    if given.frame_numbers is None and layout.frame_numbers in (None, NONE) and len(layout.times or ()) < 2:
        _check_cameras_start_alike(loaded, options)
    if options.says_where_to_cut:
        return
    part = _Joined(episodes, layout, options)
    for label, keys in reading.step_keys:
        _check_no_key_is_missing(part, label, keys)
    if part.table.steps != part.steps:
        return
    _check_next_observations(part)
    found = {key: own._replace(cuts=part.not_made(own.cuts)) for key, own in candidates(part.table).items()}
    found = {key: own for key, own in found.items() if len(own.cuts) and key not in marks}
    _check_marks_that_agree(part, found)
    _check_flags_are_ends(part)
    if layout.padding == NONE and given.padding is None:
        _check_repeated_tails(part)
    if given.marks is not None:
        return
    if layout.every and not given.every and part.motion.verdict(part.bounds) is False:  # as it does in others
        raise UnsettledError(
            f"the state does not jump every {layout.every:,} rows. To cut there all the same, use "
            f"{option('boundaries', layout.every)}."
        )
    if any(kind in LISTS for kind in marks.values()):
        _check_cuts_are_at_jumps(part)
    _check_files_have_one_order(part)
    if layout.order is None:
        _check_steps_are_in_order(part)
        _check_no_chunk_is_missing(part, loaded)
    has_camera = any(member.media for member in loaded.members)
    is_one_episode = has_camera or words.ONE_EPISODE.fullmatch(loaded.part.name)
    has_fixed_id = "ids" in marks.values() and len(episodes) == 1
    is_settled = is_one_episode or episodes[0].is_whole or layout.every or layout.order
    if not is_settled and (has_fixed_id or not knows_time_limits(part.table, marks)):
        _check_single_marks(part, found, has_fixed_id)
    _check_agents(part)
    _check_lanes_are_not_cut(part)
    _check_unnamed_lanes(part)
    _check_blank_tails(part)


def _check_cameras_start_alike(loaded: Loaded, options: Options) -> None:
    """Frames are paired by their order. Cameras that name their files alike count alike, unless one lost frames."""
    firsts: dict[tuple[object, ...], tuple[str, list[int]]] = {}
    for member in loaded.members:
        is_camera = member.media and words.CAMERA.fullmatch(member.name) and not _LATER.search(member.name)
        for item, files in member.files.items() if is_camera and not options.drops(member.name) else ():
            if len(files) < 3 or (numbers := step_numbers(files)) is None or stride_of(numbers) != 1:
                continue
            spelling = re.sub(r"\d", "#", posixpath.basename(files[0]).replace(posixpath.basename(member.name), ""))
            name, theirs = firsts.setdefault((item, spelling), (files[0], numbers))
            starts = sorted((numbers[0], theirs[0]))
            # A camera's own counter starts anywhere, and `trim` says which ends meet if the counts differ.
            is_shifted = starts[0] <= 1 and 0 < starts[1] - starts[0] <= len(numbers) / 2
            if is_shifted and not (options.trim and len(numbers) != len(theirs)):
                raise UnsettledError(
                    f"one camera begins with {name} and another with {files[0]}, so their frames may be of different "
                    f"steps. If frames are lost, remove those that only one camera has, or use "
                    f"{option('drop', member.name)}. To pair them in order, use {key_option('frame_numbers', NONE)}."
                )


def _check_no_key_is_missing(part: _Joined, label: str, keys: list[str]) -> None:
    """Among keys such as `step_7`, a number may be left out only between episodes."""
    numbers = step_numbers(keys) or []
    stride = stride_of(numbers) or 0
    holes = np.flatnonzero(np.diff(numbers) != stride) + 1
    if not len(holes) or stride < 1 or (stride > 1 and part.layout.times):  # keys may be times, which show their gaps
        return
    ends = np.cumsum([0, *(own.length for own in part.episodes if not label or under(own.label, label))])
    if len(keys) - ends[-1] in (0, 1) and len(holes := np.setdiff1d(holes, ends)):
        raise UnsettledError(
            f"a step seems to be missing between the keys {keys[holes[0] - 1]!r} and {keys[holes[0]]!r}"
            f"{f' of episode {label}' if label else ''}. If none is, use {part.boundaries()}."
        )


def _check_repeated_tails(part: _Joined) -> None:
    """Stacked episodes may be padded with copies of their last row."""
    states, arrays = part.motion.states, part.table.arrays
    for start, stop in pairwise(part.bounds[part.bounds <= len(states)].tolist()):
        last = start + int(is_new(states[start:stop]).sum()) - 1
        if stop - last <= ENOUGH_BLANK_ROWS or not _stops_dead(states[start : last + 1]):
            continue
        acts = all(array[last : last + 1].any() for array in part.table.numeric("action").values())
        if acts and not any(is_new(span(array, last, stop))[1:].any() for array in arrays.values()):
            raise UnsettledError(
                f"{part.place(last)} is repeated {stop - last - 1:,} times, like padding. To leave such copies out, "
                f"use {key_option('padding', 'repeats')}. If they are steps, use {key_option('padding', NONE)}."
            )


def _stops_dead(states: NDArray[np.float64]) -> bool:
    """Whether several numbers are in full motion up to the last row.

    What really comes to rest slows down first, or ends with a speed of zero, or follows a script of straight lines.
    """
    moves = np.abs(np.diff(states, axis=0))
    if len(moves) < ENOUGH_BLANK_ROWS or (moving := moves.all(axis=0)).sum() < 3 or not states[-1, moving].all():
        return False
    moves = moves[:, moving] / np.median(moves[:, moving], axis=0)
    return bool(np.median(moves[-1]) > 0.5 and np.median(np.abs(np.diff(moves, axis=0))) > 0.01)


def _check_cuts_are_at_jumps(part: _Joined) -> None:
    """Offsets may count from 1, and lengths may leave out the final rows."""
    cuts, missed = inner(part.bounds, min(part.steps, SAMPLE_ROWS)), part.not_made(part.motion.jumps)
    if 2 * len(missed) >= len(cuts) > 0 and not part.motion.verdict(cuts):
        raise UnsettledError(
            f"the state jumps at {part.place(missed[0])}, and not where its episodes are said to end. To cut at the "
            f"jumps, for {counts_of(all_jumps(part.table, part.motion), part.steps)}, use "
            f"{option('boundaries', JUMPS)}. For {counts_of(part.bounds, part.steps)}, use {part.boundaries()}."
        )


def _check_files_have_one_order(part: _Joined) -> None:
    """The rows of files are paired by their order, so a `step` that two files have must agree."""
    table, origins = part.table, part.episodes[0].origins
    names = {key: table.word(key).rpartition("/")[2] for key in origins if table.column(key) is not None}
    keys = [key for key, name in names.items() if name in (*words.STEP_COUNTERS, *words.EPISODE_IDS, "timestamp")]
    for one, other in combinations(keys, 2):
        ours, theirs = np.asarray(table.column(one)), np.asarray(table.column(other))
        if names[one] != names[other] or origins[one] == origins[other] or ours.dtype != theirs.dtype:
            continue
        are_counts = "step" in names[one] and ours.dtype.kind == "i" and not part.layout.times
        begin_alike = are_counts and np.array_equal(ours[:2], theirs[:2])
        if (ours != theirs).any() and (begin_alike or np.array_equal(np.sort(ours), np.sort(theirs))):
            raise UnsettledError(
                f"{one!r} and {other!r} differ at {part.place(int((ours != theirs).argmax()))}, so their files have "
                f"different orders or have lost rows. Give both the same rows in one order. To pair the rows as they "
                f"are, use {part.boundaries()}."
            )


def _check_steps_are_in_order(part: _Joined) -> None:
    """A log may have its newest row first, and a listed episode may have its steps in any order."""
    episodes = np.repeat(np.arange(len(part.episodes)), np.diff(part.bounds))
    for key in part.table.arrays:
        word = part.table.word(key)
        values = part.table.column(key) if word in words.STEP_COUNTERS or TIME_NAME.fullmatch(word) else None
        if values is None or values.dtype.kind not in "iuf":
            continue
        falls = part.not_made(np.flatnonzero(values[1:] < values[:-1]) + 1)
        are_dates = values.min() > YEAR_2000 and 3 * len(falls) > part.steps  # a few late samples are usual
        if len(falls) and part.steps > 3 and (are_dates or counts_each_lane(episodes, values)):
            raise UnsettledError(
                f"{key!r} falls at {part.place(falls[0])}. To sort the rows by it, use "
                f"{key_option('order', key)}. To keep their order, use {part.boundaries()}."
            )


def _check_no_chunk_is_missing(part: _Joined, loaded: Loaded) -> None:
    for files in (member.files[""] for member in loaded.members if CHUNK in member.template):
        gaps = np.diff(step_numbers(files) or [0])
        if (gaps == 1).any() and gaps[at := gaps.argmax()] > 1:
            raise UnsettledError(
                f"a file of its table seems to be missing between {files[at]} and {files[at + 1]}, so steps that are "
                f"far apart would follow each other. If none is, use {part.boundaries()}."
            )


def _check_next_observations(part: _Joined) -> None:
    key = following_key(part.table, must_be_narrow=True)
    breaks, within = part.not_made(cuts_by(part.table, key or "", "breaks")), part.steps - len(part.episodes)
    if key is None or not len(breaks):
        return
    if 2 * len(breaks) < within:
        raise part.ask(f"{key!r} shows that the observations break off", head_of(key), breaks)
    # They may be of another kind, such as normalised ones. But if they come back in other rows, the rows are mixed.
    obs, after = (array[:SAMPLE_ROWS] for array in part.table.observation_pairs[key])
    seen = {row.tobytes() for row in obs}
    if 2 * len(seen) > len(obs) and 4 * sum(row.tobytes() in seen for row in after) > len(after):
        raise part.ask(
            f"its rows are shuffled or interleaved: {key!r} is another row's observation", head_of(key), breaks
        )


def _check_marks_that_agree(part: _Joined, found: dict[str, Candidate]) -> None:
    verdicts = {key: part.motion.verdict(own.cuts) for key, own in found.items()}
    for key in filter(verdicts.get, found):
        if key in part.table.end_flags:
            raise part.ask(f"{key!r} is set and the state jumps", key, found[key].cuts)
        if found[key].kind == "counter" and part.table.word(key) in words.STEP_COUNTERS:
            raise part.ask(f"{key!r} starts again and the state jumps", key, found[key].cuts)
    for one, other in combinations(found, 2):
        shared = np.intersect1d(found[one].cuts, found[other].cuts)
        do_agree = 2 * len(shared) > max(len(found[one].cuts), len(found[other].cuts))
        kinds = {found[one].kind, found[other].kind}
        is_strong = "counter" in kinds or one in part.table.end_flags or other in part.table.end_flags
        if len(kinds) > 1 and do_agree and is_strong and (verdicts[one] is not False or kinds == {"ids", "counter"}):
            raise part.ask(f"{one!r} and {other!r} both show a new episode", one, found[one].cuts)


def _check_single_marks(part: _Joined, found: dict[str, Candidate], only_end_flags: bool) -> None:
    """Where nothing says that a file is one episode, one sign of more is enough to ask."""
    for key, own in found.items():
        is_likely = bool(words.LIKE_AN_ID.fullmatch(part.table.word(key))) if own.kind == "ids" else own.is_anchored
        is_likely = key in part.table.end_flags or (is_likely and not only_end_flags)
        if is_likely and part.motion.verdict(own.cuts) is not False:
            raise part.ask(f"{key!r} may mark a new episode", key, own.cuts)
    if not only_end_flags:
        # Where nothing has cut the table, it is worth reading all of it.
        jumps = all_jumps(part.table, part.motion) if len(part.episodes) == 1 else part.motion.jumps
        if len(jumps := part.not_made(jumps)):
            raise part.ask("the state jumps as at a reset", JUMPS, jumps)


def _check_agents(part: _Joined) -> None:
    """Players who take turns share an episode, and agents who act at once do not. The rows do not say which."""
    for key in named_columns(part.table, words.AGENT_IDS) if part.layout.lanes is None else ():
        if 3 * len(part.not_made(cuts_by(part.table, key, "ids"))) > part.steps and not part.episodes[0].is_whole:
            count = len(set(np.asarray(part.table.column(key)).tolist()))
            raise UnsettledError(
                f"{key!r} changes from row to row. For separate episodes of each of the {count} agents, use "
                f"{key_option('lanes', key)}. If they take turns in "
                f"{counts_of(part.bounds, part.steps)}, use {part.boundaries()}."
            )


def _check_lanes_are_not_cut(part: _Joined) -> None:
    """An id that marks the episodes of other files would cut interleaved rows into single steps."""
    are_tiny = 3 * len(part.episodes) > part.steps and part.layout.lanes is None and not part.episodes[0].is_whole
    if are_tiny and (key := (guess_lanes(part.table) or [None])[0]):
        raise UnsettledError(
            f"{key!r} changes from row to row. To gather its rows, use {key_option('lanes', key)}. For "
            f"{counts_of(part.bounds, part.steps)}, use {part.boundaries()}."
        )


def _check_unnamed_lanes(part: _Joined) -> None:
    """A table of numbers without a header is one array, in which a column of ids would go unseen."""
    arrays = list(part.table.arrays.values())
    if part.layout.header != 0 or len(arrays) != 1 or arrays[0].ndim != 2 or part.episodes[0].is_whole:
        return
    columns = {f"column_{at}": column for at, column in enumerate(arrays[0][:SAMPLE_ROWS].T)}
    key, _ = guess_lanes(Table(columns, part.options)) or (None, None)
    if key is not None:
        answer = f'lanes = "{key}", cells = {{{key} = "number"}}'
        raise UnsettledError(
            f"its rows seem to be interleaved. For an episode for each of the {len(set(columns[key].tolist())):,} "
            f"values of {key!r}, use {layout_option(answer)}. For {counts_of(part.bounds, part.steps)}, use "
            f"{part.boundaries()}."
        )


def _check_flags_are_ends(part: _Joined) -> None:
    """Many loops store the flag of the step before. Then the state jumps a row ahead of each cut."""
    flags = [key for key, kind in (part.layout.marks or {}).items() if kind == "ends" and key in part.table.end_flags]
    for key in flags if not part.table.observation_pairs and not part.layout.reset_rows else ():
        cuts = inner(cuts_by(part.table, key, "ends"), part.steps)
        if len(cuts) > 1 and part.motion.verdict(cuts - 1) and not part.motion.verdict(cuts):
            raise UnsettledError(
                f"the state jumps onto the rows where {key!r} is set, so that flag seems to mark first rows. "
                f"If it does, use {option('rename', (key, 'is_first'))}. "
                f"If it marks last rows, use {part.boundaries(key)}."
            )


def _check_blank_tails(part: _Joined) -> None:
    narrow = part.table.numeric("action", "reward")
    if not narrow or part.layout.filled == NONE or part.options.trim:
        return
    is_blank = ~is_used(min(narrow.values(), key=row_bytes), None)[part.bounds[1:] - 1]
    # A buffer's tail may be an episode of its own, and then only the whole table shows where it begins.
    tables = [part.table] if is_blank[-1] else []
    long_ones = np.flatnonzero(is_blank & (np.diff(part.bounds) > ENOUGH_BLANK_ROWS))
    for table in (*tables, *(Table(part.episodes[index].values, part.options) for index in long_ones)):
        if (filled := rows_before_blanks(table)) is not None:
            raise UnsettledError(
                f"an episode ends in {table.steps - filled:,} rows of zeros or NaN, like the empty part of a buffer. "
                f"To leave them out, use {option('trim')}. If they are steps, use {part.boundaries()}."
            )


def digests_of(episodes: list[SourceEpisode], options: Options) -> list[bytes]:
    """Of the episodes whose narrow observations or actions vary, so that no other has the same by chance."""
    arrays = Table(episodes[0].values, options).numeric("obs", "action")
    vectors = {key: array for key, array in arrays.items() if array.dtype.kind == "f" and array.ndim > 1}
    keys = sorted(key for key, array in vectors.items() if row_bytes(array) <= _DIGEST_ROW_BYTES)
    digests = []
    for episode in episodes:
        digest, varies = hashlib.blake2b(digest_size=8), False
        for array in map(episode.values.get, keys):
            if not isinstance(array, ARRAYS) or not array.ndim:
                continue
            for rows in (array[block] for block in blocks(array)):
                with np.errstate(over="ignore", invalid="ignore"):
                    rounded = rows.astype(np.float32)  # a copy in another format may have fewer bits
                digest.update(data := rounded.tobytes())
                varies = varies or not data.endswith(rounded[:1].tobytes())
        if varies:
            digests.append(digest.digest())
    return digests


def check_nothing_is_lost(
    listing: Listing, lengths: Sequence[int], digests: Sequence[tuple[str, bytes]], notes: Notes
) -> list[str]:
    """Why the conversion must stop. `lengths` are the episodes', or empty if an earlier run has read some of them.

    Each digest comes with the name of its part.
    """
    rest: Rest = listing.rest
    root, options, problems = listing.source.root, listing.source.options, []
    for other in rest.grouping.leftovers:
        why = _why_it_is_data(other, rest, listing, lengths) if lengths else None
        if why and not (options.files and other.kind == "frames"):
            hint = f"\n{READ_HINT}" if other.kind == "unknown" else ""
            problems.append(
                f"{root / other.pattern}: {why}. To go without it, use {option('drop', other.pattern)}.{hint}"
            )
    if names := [other.pattern for other in rest.grouping.leftovers]:
        notes.leave_out(some(names), "they do not grow with the episodes or their steps")
    if lengths and (unused := sum(rest.named_by_rows.values()) - notes.files_used) > 0 and not options.drop:
        what = f"{counted(unused, 'file')} of {some(list(rest.named_by_rows))}"
        notes.leave_out(what, "no row has their path or number")
    copies = defaultdict(list)
    for name, digest in digests:
        copies[digest].append(name)
    if len(copies) > 1 and all(_are_backups(names, listing) for names in copies.values()) and not options.files:
        problems.append(
            f"{root}: every episode is there twice or more. Leave the copies out with `drop`, which takes a "
            f"group's name or a pattern of files. To keep all {len(digests):,}, use {option('files', '*')}."
        )
    elif repeats := len(digests) - len(copies):
        notes.guess(f"{counted(repeats, 'episode')} with the same numbers as an earlier one will be stored again")
    return problems


def _are_backups(names: list[str], listing: Listing) -> bool:
    """Whether one episode is twice in a file, or in files of two kinds. Files of one kind may be runs with one seed."""
    archives = listing.source.elsewhere
    kinds = {(PurePosixPath(name).suffix, any(under(name, archive) for archive in archives)) for name in names}
    return len(set(names)) < len(names) or len(kinds) > 1


def _why_it_is_data(other: Leftover, rest: Rest, listing: Listing, lengths: Sequence[int]) -> str | None:
    count, steps, data = len(lengths), sum(lengths), rest.grouping
    unjoined = "but its names or numbers match none of the data's"
    if other.kind == "unknown":
        if not data.is_complete and sum(rest.sizes[name] for name in other.files) > max(4 * listing.size, 1 << 14):
            return "no converter reads it, and it is far larger than the rest, which may only describe it"
        return "there is one for each episode, but no converter reads it" if other.runs == count > 1 else None
    if other.runs > 1 and other.runs in (count, len(listing.parts)) and other.kind != "words":
        return f"it has one for each of the {other.runs:,} episodes or files, {unjoined}"
    if not other.lengths:
        return None
    rows = max(other.lengths)
    if other.runs == 1 and (rows in (steps, steps + count) or rows == count > 2):
        return f"it has a row for each {'episode' if rows == count else 'step'}, {unjoined}"
    is_as_long = all(any(abs(own - length) <= 1 for length in set(lengths)) for own in other.lengths)
    if 2 * other.runs >= count and rows > 2 and (is_as_long or (other.kind == "frames" and not data.has_observations)):
        return f"it seems to belong to the episodes, {unjoined}"
    if other.has_roles and rows > 2:
        return f"it holds observations or actions, {unjoined}"
    if rows > 16 and (count == 1 or (not data.is_complete and rows * other.runs > steps)):
        return f"it has {rows:,} rows, and the data {steps:,} steps. It may have another rate, and has no times"
    return None
