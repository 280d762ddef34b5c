"""Which arrays hold times and in what unit, and which stream's samples are the steps."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rolloutstore.errors import SourceError
from rolloutstore.ingest.clocks import Times, period_of, usual_clock
from rolloutstore.ingest.names import words_in
from rolloutstore.ingest.protocol import Origin, SourceEpisode
from rolloutstore.ingest.recipe import Layout
from rolloutstore.ingest.rows import ARRAYS, FrameRows, RaggedRows

from ..read.axes import are_whole_numbers
from ..read.reading import Reading
from ..read.streams import (
    IN_NAMES,
    PER_SECOND,
    TIME_WORDS,
    UNIT_WORDS,
    nanoseconds_key,
    sorted_into_streams,
    streams_of,
    times_under,
)

YEAR_2000, _YEAR_2100 = 9.4e8, 4.1e9
_NO_TIMES = {"step", "steps", "delta", "dt", "diff", "exposure", "duration", "limit", "index", "idx", "latency"}
_ARRIVAL = {"recv", "received", "receive", "arrival", "log", "host", "wall", "system", "bag"}


class _Found(NamedTuple):
    numbers: Times
    unit: str | None  # if its name or its size tells
    may_count: bool  # it may only count steps


def _unit_by_size(numbers: Times) -> str | None:
    """For times since 1970. The spacing tells them from nanoseconds since a machine started."""
    middle, period = np.nanmedian(numbers), period_of(numbers[np.isfinite(numbers)])
    longest = 2 if len(numbers) > 30 else 200  # seconds from one sample to the next, or from one event
    fitting = (u for u, n in PER_SECOND.items() if YEAR_2000 < middle / n < _YEAR_2100 and period / n < longest)
    return next(fitting, None)


def _looks_like_a_date(value: Any) -> bool:
    if not isinstance(value, np.integer | np.floating):
        return isinstance(value, str) and bool(re.match(r"\d{4}-\d\d-\d\d[T ]\d\d:", value))
    return any(YEAR_2000 < float(value) / count < _YEAR_2100 for count in PER_SECOND.values())


def _begins_with_a_date(row: Any) -> bool:
    """A wide row that also ends in one is rather made of large numbers."""
    return _looks_like_a_date(row[0]) and not (len(row) > 2 and _looks_like_a_date(row[-1]))


def _candidate(key: str, episode: SourceEpisode) -> _Found | None:
    array, is_in_names = episode.values[key.removesuffix(IN_NAMES)], key.endswith(IN_NAMES)
    *groups, last = key.split("/")
    words = set() if is_in_names else words_in(last)
    is_named = is_in_names
    if not is_in_names:
        if isinstance(array, FrameRows | RaggedRows) or array.ndim > 2 or array.dtype.kind not in "iufO":
            return None
        is_in_group = bool(groups) and words_in(groups[-1]) - UNIT_WORDS.keys() <= TIME_WORDS
        is_named = bool(words & TIME_WORDS or is_in_group or words <= UNIT_WORDS.keys() - {"s"})
        is_named = is_named and array.shape[1:] in ((), (1,)) and not words & _NO_TIMES
        is_fraction = any(nanoseconds_key(other, episode.values) == key for other in episode.values if "sec" in other)
        may_be_unnamed = array.dtype.itemsize == 8 and array.shape[1:] < (256,) and len(array) > 1
        if is_fraction or not (is_named or may_be_unnamed):
            return None
        if not is_named and not _begins_with_a_date(array[:1].ravel()):
            return None
    numbers = times_under(key, episode)
    if numbers is None or not np.isfinite(numbers).any():
        return None
    moves = np.diff(numbers)
    most_falls = max(is_named, len(moves) // (4 if is_named else 20))
    if len(moves) and ((moves < 0).sum() > most_falls or not (moves > 0).any()):
        return None
    unit = _unit_by_size(numbers)
    if not (is_named or unit):
        return None
    unit = unit or next((UNIT_WORDS[word] for word in sorted(words) if word in UNIT_WORDS), None)
    is_whole = are_whole_numbers(numbers)
    rises_by_one = len(moves) > 0 and bool((moves == 1).mean() > 0.8)
    return _Found(numbers, unit, may_count=unit is None and is_whole and (is_in_names or rises_by_one))


def _unit_by_spacing(numbers: Times) -> str:
    """The largest in which samples come more than once a second, unless all of them would then last only an instant."""
    period, units = period_of(numbers[np.isfinite(numbers)]), list(PER_SECOND)
    at = next((at for at, unit in enumerate(units) if period / PER_SECOND[unit] < 0.9), 3)
    is_instant = at and period / PER_SECOND[units[at]] < 0.004 and _extent(numbers) / PER_SECOND[units[at]] < 0.25
    return units[at - bool(is_instant)]


def _extent(times: Times) -> float:
    return float(np.nanmax(times) - np.nanmin(times))


def _overlap(one: Times, other: Times) -> float:
    """The share of their whole time in which both run."""
    starts, stops = (np.nanmin(one), np.nanmin(other)), (np.nanmax(one), np.nanmax(other))
    return float(max(0, min(stops) - max(starts)) / max(max(stops) - min(starts), 1e-12))


def guess_times(episode: SourceEpisode) -> dict[str, Any]:
    """Each key that holds times, with its unit."""
    stated = {key for stream in episode.streams for key in stream.keys}
    arrays = {k: v for k, v in episode.values.items() if isinstance(v, ARRAYS) and v.ndim and 0 not in v.shape}
    keys = [key for key in arrays if key not in stated]
    found = {key: own for key in keys if (own := _candidate(key, episode))}
    # A step's file that holds its time needs none in its name.
    with_times = {episode.origins.get(key) for key in found}
    by_origin = {episode.origins.get(key, Origin()): key for key in reversed(keys)}
    for origin, key in by_origin.items():
        if len(origin.files) > 1 and origin not in with_times and (own := _candidate(key + IN_NAMES, episode)):
            found[key + IN_NAMES] = own
    known = [own.numbers / PER_SECOND[own.unit] for own in found.values() if own.unit]
    known += [stream.times for stream in episode.streams]
    known += [own.times for own in arrays.values() if isinstance(own, FrameRows) and own.times is not None]
    units = {key: own.unit for key, own in found.items() if own.unit}
    without_unit = found.keys() - units.keys()
    for key in sorted(without_unit, key=lambda key: (found[key].may_count, -len(found[key].numbers), key)):
        numbers = found[key].numbers
        fits = {u: max((_overlap(numbers / n, own) for own in known), default=0) for u, n in PER_SECOND.items()}
        unit = max(fits, key=fits.__getitem__)
        if found[key].may_count and fits[unit] < 0.7:
            continue
        units[key] = unit if fits[unit] > 0.01 or (fits[unit] and len(numbers) < 8) else _lone_unit(numbers, known)
        known.append(numbers / PER_SECOND[units[key]])
    # Of several in one table, the first that fits a column is taken: when it was sampled, rather than received.
    order = [key for key in found if key in units]
    order.sort(key=lambda key: (bool(words_in(key) & _ARRIVAL), "stamp" not in key.lower()))
    return {key: units[key] for key in order}


def _lone_unit(numbers: Times, known: list[Times]) -> str:
    """A single event has no spacing, so it gets the largest unit that does not put it after the end."""
    if len(numbers) > 1 or not known:
        return _unit_by_spacing(numbers)
    end = max(np.nanmax(own) for own in known)
    return next((unit for unit, count in PER_SECOND.items() if numbers[0] / count <= 2 * end), "s")


def times_in(values: dict[str, Any], files: Sequence[str] = ()) -> Times | None:
    """In seconds, the longest run of times among a table's arrays, or in the names of its steps' files."""
    episode = SourceEpisode(0, values, origins=dict.fromkeys(values, Origin("", tuple(files))))
    found = [times_under(key, episode, unit) for key, unit in guess_times(episode).items()]
    return max((own for own in found if own is not None), key=len, default=None)


def run_together(runs: Sequence[Times | None], look_like_streams: bool = False) -> bool:
    """Whether these are the times of one recording's streams, and not of an episode each.

    Episodes that each count from zero overlap too, but they have one rate. `look_like_streams` says that
    something else speaks for streams, such as unlike columns or one more stream beside them.
    """
    times = [own for own in runs if own is not None]
    if len(times) < max(2, len(runs)):
        return False
    longest = max(times, key=_extent)
    regular = [own for own in times if len(own) > 5]
    periods = [period_of(own[np.isfinite(own)]) for own in regular] or [1]
    starts = [float(np.nanmin(own)) for own in times]
    is_absolute = min(starts) > max(10, _extent(longest)) and (len(set(starts)) > 1 or starts[0] > YEAR_2000)
    if is_absolute:
        return all(_overlap(own, longest) > 0 for own in regular)
    are_unlike = look_like_streams or max(periods) > 1.3 * min(periods)
    return are_unlike and all(_overlap(own, longest) > 0.6 for own in regular)


def with_times(layout: Layout, episodes: list[SourceEpisode], reading: Reading) -> Layout:
    """Adds to `times`. It sets `clock` if the streams of any of these episodes disagree."""
    options = reading.options
    episodes = [episode for episode in episodes if episode.values and not (episode.is_exact or episode.is_on_one_clock)]
    votes = Counter(pair for episode in episodes for pair in guess_times(episode).items())
    times: dict[str, Any] = {key: max(PER_SECOND, key=lambda unit: votes[key, unit]) for key, _ in votes}
    layout = replace(layout, times=times | (layout.times or {}) or None)
    if layout.clock is not None or options.clock is not None:
        return layout
    found = [sorted_into_streams(episode, layout, options) for episode in episodes]
    spares = [own.spare_rows for own in found]
    # One more row in every episode is a final row. One spare frame in one video, or in some, is none.
    with_spare_rows = {tuple(key for key, rows in (spare or {}).items() if rows) for spare in spares}
    is_uneven = len(with_spare_rows) > 1 or (len(found) == 1 and found[0].has_one_spare_frame)
    if None in spares or (is_uneven and not options.trim and all(own.is_placed for own in found)):
        clocks = Counter[str]()
        for own in found:
            with suppress(SourceError):  # reading it meets the fault too
                clocks[usual_clock(*streams_of(own, reading.fresh()), options)] += 1
        layout = replace(layout, clock=max(clocks, key=clocks.__getitem__, default=None))
    return layout
