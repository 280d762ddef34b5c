"""Tells the series whose files are single steps from those whose files have many steps each."""

import re
from itertools import chain, islice

import numpy as np

from rolloutstore.ingest.clocks import Times, period_of

from ..read.groups import ANY, STEP, STEP_NAME, Key
from ..read.streams import numbers_of_names
from .series import FEW_ROWS, MOST_CAMERAS, Series, is_one_picture
from .times import YEAR_2000, times_in

_POINTS = re.compile(r"(?i).*(lidar|velodyne|cloud|points|pcd|scan|depth).*")
_FRAME = re.compile(r"(?i)(frame|step|t|im|img|image|rgb)?")
_LONGEST_ACTION = 64


def find_steps(everything: list[Series]) -> None:
    """Gives the slots that count steps that meaning."""
    slots = {series: _step_slots(series) for series in everything if series.media in (None, "still")}
    slots = {series: own for series, own in slots.items() if own}
    # Stills come first, since they may count the steps of data. Numbers of folders are seldom steps, and come last.
    for series in sorted(slots, key=lambda own: (not own.is_in_file_name(slots[own][-1]), not own.media)):
        if _has_a_file_for_each_step(series, slots, [other for other in everything if other is not series]):
            series.uses |= {slot: STEP if series.is_number(slot) else STEP_NAME for slot in slots[series]}
            series.uses |= dict.fromkeys(_label_slots(series, slots[series]), ANY)


def _step_slots(series: Series) -> list[int]:
    """The slots that would order a series' files as steps. There are several if its names are times."""
    varying = series.open_slots
    if not varying:  # one frame is an episode too, if it is numbered like one
        numbers = [slot for slot in series.slots if series.is_number(slot) and series.is_in_file_name(slot)]
        return numbers[-1:] if series.media == "still" and _FRAME.fullmatch(series.label) else []
    last = varying[-1]
    numbers = [slot for slot in varying if series.is_number(slot) and not series.follows_camera_word(slot)]
    is_name = not series.is_number(last) and series.is_in_file_name(last)
    if series.media and is_name and len(series.values[last]) > MOST_CAMERAS / 2:
        return numbers[-1:] if any(map(series.is_in_file_name, numbers)) else [last]

    def may_be_part_of_step(slot: int) -> bool:
        return series.is_in_file_name(slot) and not series.follows_episode_word(slot)

    if len(numbers) > 1 and may_be_part_of_step(numbers[-2]):
        steps, cameras = (len(series.values[slot]) for slot in numbers[-2:])
        if cameras <= 4 and steps > 2 * cameras and len(series.files) % cameras == 0:
            numbers.pop()  # as in 0012_1.png, it numbers the cameras
    slots = numbers[-1:]
    for slot in reversed(numbers[:-1]):
        if not may_be_part_of_step(slot):
            break
        if _starts_again(series, slots[0]) and not (len(slots) == 1 and _has_times_that_run_on(series)):
            break
        slots.insert(0, slot)
    return slots


def _label_slots(series: Series, steps: list[int]) -> list[int]:
    """Those after the step's number that only label a step, as `left` does in `0007_left.png` if no other has the 7."""
    before = [slot for slot in series.slots if slot <= steps[0]]
    later = [slot for slot in series.slots if slot > steps[0] and len(series.values[slot]) > 1]
    is_unique = len(series.grouped(before)) == len(series.files)
    return later if series.media and is_unique and series.is_in_file_name(steps[0]) else []


def _starts_again(series: Series, slot: int) -> bool:
    """Whether a number has the same start under each value of the slots before it. Milliseconds seldom do."""
    firsts: dict[Key, float] = {}
    for own in series.files:
        firsts[own[:slot]] = min(firsts.get(own[:slot], float("inf")), float(own[slot]))
    starts = set(firsts.values())
    return (starts <= {0, 1} or len(starts) == 1) and len(series.files) > 1.5 * len(firsts)


def _has_times_that_run_on(series: Series) -> bool:
    """Whether its first names are times since 1970 that mostly pass from one second to the next without a pause."""
    times = numbers_of_names(list(islice(series.files.values(), 4096)))
    if times is None or times.min() < YEAR_2000:
        return False
    return bool(2 * np.count_nonzero(np.diff(np.sort(times)) >= 1) < len(np.unique(np.floor(times))) - 1)


def _has_a_file_for_each_step(series: Series, all_slots: dict[Series, list[int]], others: list[Series]) -> bool:
    slots = all_slots[series]
    if not series.media and (series.facts.kind == "broken" or _are_surely_episodes(series, slots)):
        return False
    if _are_samples(series, slots, others):
        return True
    is_in_folder = not series.is_in_file_name(slots[-1])
    if is_in_folder and series.follows_episode_word(slots[-1]):
        return False
    # If what has the same numbers is a whole episode, or a run of steps, there is one of these for each episode too.
    twins = [other for other in others if _have_same_numbers(series, other)]
    has_frames = any(own.media for own in (series, *twins))
    for twin in twins:
        is_log = twin.facts.rows > FEW_ROWS and (is_in_folder or (twin.is_text_table and not has_frames))
        if twin.has_steps or _are_surely_episodes(twin, all_slots.get(twin, [])) or (is_log and twin.is_smooth):
            return False
    return bool(series.media) or _is_counted_by(series, slots, others) or _looks_like_steps(series, slots, twins)


def _are_samples(series: Series, slots: list[int], others: list[Series]) -> bool:
    """Whether its names are times since 1970 that come quickly, and something else has times that run beside them."""

    def times_of(own: Series, steps: list[int]) -> Times | None:
        run = next(iter(own.grouped([slot for slot in own.open_slots if slot not in steps]).values()))
        return times_in({"": np.zeros(len(run))}, run)

    times = times_of(series, slots)
    if times is None or times[0] < YEAR_2000 or len(times) <= FEW_ROWS // 2 or period_of(times) > 1:
        return False
    theirs = (times_of(own, _step_slots(own)) if len(own.files) > len(times) / 8 > 1 else None for own in others)
    tables = (own.times_of([own.first]) for own in others if not own.media and not own.has_steps)
    return any(own is not None and own[0] < times[-1] and times[0] < own[-1] for own in chain(theirs, tables))


def _have_same_numbers(one: Series, other: Series) -> bool:
    ours, theirs = (set(own.grouped(list(filter(own.is_number, own.open_slots)))) for own in (one, other))
    return len(ours) > 1 and len(ours & theirs) > 0.6 * len(ours | theirs)


def _are_surely_episodes(series: Series, slots: list[int]) -> bool:
    if series.media:
        return series.media != "still" or series.has_steps
    facts = series.facts
    if facts.kind == "episodes":
        return bool(facts.roles) or not facts.is_bare
    if facts.kind != "table" or facts.table is None or is_one_picture(facts):
        return False
    if any(map(series.follows_episode_word, slots)):
        return True
    has_vectors = any(array.ndim > 1 for array in facts.table.arrays.values())
    is_long_text = facts.is_text and facts.rows > FEW_ROWS
    return bool(facts.roles) and (has_vectors or series.is_uneven or is_long_text or "reward" in facts.roles)


def _is_counted_by(series: Series, slots: list[int], others: list[Series]) -> bool:
    """Whether it has as many files as something beside it has steps."""
    outer = [slot for slot in series.open_slots if slot not in slots]
    counts = {len(files) for files in series.grouped(outer).values()}
    episodes = len(series.grouped(list(filter(series.is_number, outer))))
    for other in others:
        if not other.is_timed or len(other.runs()) < episodes or _have_same_numbers(series, other):
            continue
        if series.facts.kind == "table" and series.is_uneven and not other.has_steps and series.is_smooth:
            continue  # a table with a row for each of these files lists episodes
        # A final observation and a few lost frames are allowed for.
        fits = [any(abs(rows - n) <= max(rows > 4, rows // 20) for n in counts) for rows in other.some_lengths()]
        if all(fits) and min(other.some_lengths()) > 1:
            return True
    return False


def _looks_like_steps(series: Series, slots: list[int], twins: list[Series]) -> bool:
    facts = series.facts
    if "file" in series.look.source.options.boundary_words:
        return False
    if facts.kind == "description":
        is_alone = not any(twin.is_timed for twin in twins) and not any(map(series.follows_episode_word, slots))
        return bool(facts.roles) or (facts.is_text and is_alone) or any(twin.facts.kind == "step" for twin in twins)
    if facts.kind != "table":
        return facts.kind == "step"
    is_matrix = facts.is_bare and facts.table is not None and all(a.ndim < 3 for a in facts.table.arrays.values())
    if is_one_picture(facts) or (is_matrix and _POINTS.fullmatch(series.label)):
        return True
    if series.is_uneven or (series.is_text_table and facts.rows > FEW_ROWS):
        return False
    if any(is_one_picture(twin.facts) for twin in twins):
        return True
    # Vectors are a step's if their lengths disagree, or if one is an action of floats.
    arrays = [array for own in (series, *twins) if own.facts.table for array in own.facts.table.arrays.values()]
    shortest, longest = min(map(len, arrays), default=0), max(map(len, arrays), default=0)
    if longest - shortest > 1 and shortest <= _LONGEST_ACTION and all(a.ndim == 1 or len(a) <= 4 for a in arrays):
        return True
    are_floats = all(array.ndim == 1 and array.dtype.kind == "f" for array in arrays)
    return longest <= _LONGEST_ACTION and "action" in facts.roles and are_floats
