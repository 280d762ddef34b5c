"""Sorts an episode's arrays into streams by the recipe's `times`, and has them put on one clock where they disagree."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rolloutstore.errors import SourceError
from rolloutstore.ingest.align import first_row, is_near, trimmed_rows_note
from rolloutstore.ingest.clocks import Times, do_agree, on_one_clock, period_of, with_spare_times
from rolloutstore.ingest.columns import may_be_a_stream
from rolloutstore.ingest.names import TIME, follows_action, numbers_in, words_in
from rolloutstore.ingest.options import Options, is_named, option
from rolloutstore.ingest.protocol import DROPPED, Origin, SourceEpisode, Stream, UnsettledError
from rolloutstore.ingest.recipe import NONE, Layout
from rolloutstore.ingest.rows import ARRAYS, Array, FrameRows, mapped, span, whole

from .groups import with_padded_fractions
from .reading import Reading
from .table import Table
from .values import Ragged, as_rows, unused

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TIME_WORDS = {"t", "ts", "time", "times", "timestamp", "timestamps", "stamp", "stamps"}
TIME_WORDS |= {"datetime", "elapsed", "monotonic", "uptime", "walltime", "simtime", "rostime"}
UNIT_WORDS = {
    word: unit
    for unit, words in {
        "s": "s sec secs seconds",
        "ms": "ms msec millis milliseconds",
        "us": "us usec micros microseconds",
        "ns": "ns nsec nanos nanoseconds",
    }.items()
    for word in words.split()
}
_WORDS_OF_TIMES = {*TIME_WORDS, *UNIT_WORDS, "header", "field", "nsecs", "nanosec"}
IN_NAMES = "@names"  # ends the key, in `times`, of files that have their times in their names
_DATE = re.compile(r"(20\d\d)\D?(\d\d)\D?(\d\d)\D{0,2}(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d{0,9})")
_FRACTION = re.compile(r"(?P<start>.*(\d{10}|20\d\d(\D{0,2}\d\d){5}))[_\-](?P<part>\d+)(?P<end>\D*)")
_FEW_ROWS = 16
_LONGEST_DELAY = 1.0  # in seconds, from a stamp to the recorder, if both are on one clock


def numbers_of_names(files: Sequence[str]) -> Times | None:
    """What may be the times in the names of files: a date, or the number that rises most from the first to the last."""
    names = [name.rpartition("/")[2].rpartition(".")[0] for name in files]
    names = _with_plain_fractions(names)
    dates = [found for name in names if (found := _DATE.search(name))]
    if len(dates) == len(names) and dates[0][0] != dates[-1][0]:
        texts = ["{}-{}-{}T{}:{}:{}.{:0<9}".format(*found.groups()) for found in dates]
        if (seconds := _parsed_dates(texts)) is not None:
            return seconds
    # Ten digits and then nine are seconds and nanoseconds.
    names = [re.sub(r"(?<!\d)(\d{10})[_\-](\d{9})(?!\d)", r"\1.\2", name) for name in names]
    rows = [re.findall(r"\d+(?:\.\d+)?", name) for name in names]
    if len(set(map(len, rows))) > 1 or not rows[0]:
        return None
    numbers = np.array(rows, np.float64)
    rising = numbers[:, numbers[-1] > numbers[0]]
    is_count = (np.diff(rising, axis=0) == 1).mean(axis=0) > 0.5 if len(rising) > 1 else np.zeros(0, bool)
    return next(iter(sorted(rising.T[~is_count], key=lambda column: -column[-1])), None)


def _with_plain_fractions(names: list[str]) -> list[str]:
    """`1790000000.80` and `1790000000_80` give `1790000000.080`, if the last number counts the parts of a second."""
    pieces = [re.split(r"(\d+\.\d+)", name) for name in names]
    if {len(own) for own in pieces} == {3}:
        padded = with_padded_fractions([own[1] for own in pieces])
        return [start + time + end for (start, _, end), time in zip(pieces, padded, strict=True)]
    found = [match for name in names if (match := _FRACTION.fullmatch(name))]
    parts = [int(match["part"]) for match in found]
    width = max((len(match["part"]) for match in found), default=0)
    if len(found) < len(names) or width not in (3, 6, 9) or parts == sorted(parts) or 2 * max(parts) < 10**width:
        return names
    return [f"{match['start']}.{match['part'].zfill(width)}{match['end']}" for match in found]


def _parsed_dates(texts: Any) -> Times | None:
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            return _divided(pa.array(texts, pa.string()).cast(kind).cast(pa.int64()).to_numpy(), PER_SECOND["ns"])
        except pa.ArrowException:
            continue
    return None


def _divided(numbers: Any, divisor: int) -> Times:
    if numbers.dtype.kind == "f":
        return np.asarray(numbers.astype(np.float64) / divisor)
    seconds, rest = np.divmod(numbers.astype(np.int64), divisor)
    return np.asarray(seconds + rest / divisor)


def nanoseconds_key(key: str, values: Mapping[str, Any]) -> str | None:
    """Of `stamp/sec`, the `stamp/nanosec` that completes it."""
    others = (re.sub(r"(?<![a-z])secs?$", word, key) for word in ("nanosec", "nsec", "nsecs"))
    return next((other for other in others if other != key and other in values), None)


def times_under(key: str, episode: SourceEpisode, unit: str = "s") -> Times | None:
    """In seconds, if `unit` is right. A table without a header has them in its first column."""
    array = episode.values.get(key.removesuffix(IN_NAMES))
    if not isinstance(array, ARRAYS) or not array.ndim or 0 in array.shape:
        return None
    if key.endswith(IN_NAMES):
        files = episode.origins.get(key.removesuffix(IN_NAMES), Origin()).files
        numbers = numbers_of_names(files) if len(files) == len(array) else None
        return None if numbers is None else numbers / PER_SECOND[unit]
    if array.dtype.hasobject:
        return _parsed_dates(array) if isinstance(array, np.ndarray) and array.ndim == 1 else None
    if array.ndim > 2 or array.dtype.kind not in "iuf":
        return None
    column = array if array.ndim == 1 else mapped(array, lambda rows: rows[:, 0].copy())
    times = _divided(whole(column), PER_SECOND[unit])
    rest = episode.values.get(nanoseconds_key(key, episode.values) or "")
    return times + whole(rest).ravel() / 1e9 if isinstance(rest, ARRAYS) and rest.shape == array.shape else times


def _time_keys(key: str, episode: SourceEpisode) -> list[str]:
    return [key, *filter(None, [nanoseconds_key(key, episode.values)])]


class _Clock(NamedTuple):
    """Times, and the keys that have been found to go with them."""

    key: str
    times: Times
    keys: list[str]
    is_videos_own: bool = False


def _words(key: str, episode: SourceEpisode) -> set[str]:
    path = f"{episode.origins.get(key, Origin()).label}/{key}"
    return words_in(path).union(map(str, numbers_in(path))) - _WORDS_OF_TIMES


def _closeness(key: str, clock: _Clock, episode: SourceEpisode) -> tuple[bool, int, bool, int]:
    """A column goes with times in its own file, then with those whose name is most like its own."""
    ours, theirs = _words(key, episode), _words(clock.key, episode)
    is_equal = len(episode.values[key]) == len(clock.times)
    is_same_file = episode.origins.get(key) == episode.origins.get(clock.key)
    return is_same_file and is_equal, len(ours & theirs), is_equal, -len(theirs - ours)


def _holds_only_times(clock: _Clock, episode: SourceEpisode) -> bool:
    """A frame's number or name may stand beside them."""
    arrays = [episode.values[key] for key in clock.keys if key != clock.key]
    return len(arrays) < 3 and all(map(_counts_up, arrays))


def _counts_up(array: Array) -> bool:
    if array.ndim > 1 or array.dtype.kind not in "iuO":
        return False
    return bool(array.dtype.hasobject or (np.diff(whole(array).astype(np.int64)) > 0).all())


def _clock_of(key: str, clocks: list[_Clock], episode: SourceEpisode) -> _Clock | None:
    array = episode.values[key]
    near = [clock for clock in clocks if is_near(len(array), len(clock.times))]
    is_frames = isinstance(array, FrameRows)
    ranks = [(_closeness(key, own, episode), is_frames and _holds_only_times(own, episode)) for own in near]
    if not near:
        return None
    best, *rivals = (clock for clock, rank in zip(near, ranks, strict=True) if rank == max(ranks))
    for rival in rivals if len(array) == len(best.times) > _FEW_ROWS else ():
        if episode.origins.get(rival.key) != episode.origins.get(best.key) and not do_agree(best.times, rival.times):
            raise UnsettledError(
                f"{key!r} has as many rows as {best.key!r} and {rival.key!r}, whose times disagree. Give its file a "
                f"name like that of its times, or use {option('drop', key)}."
            )
    is_beside, shared, is_equal, _ = _closeness(key, best, episode)
    if (own := getattr(array, "times", None)) is not None and not _holds_only_times(best, episode):
        # A video's rate may be only the one to play it at. Its own times count if they show dropped frames.
        best = min(near, key=lambda clock: abs(len(clock.times) - len(own)))
        count, is_even = min(len(own), len(best.times)), do_agree(own, np.linspace(own[0], own[-1], len(own)))
        fits = do_agree(own[:count] - own[0], best.times[:count] - best.times[0])
        has_other_rate = not 0.7 < period_of(own) / (period_of(best.times) or 1) < 1.4
        is_as_long = abs(len(own) - len(best.times)) <= max(2, count // (10 if has_other_rate else 100))
        return best if (len(own) == len(best.times) and fits) or (is_as_long and is_even and not fits) else None
    is_in_group = is_beside and key.rpartition("/")[0] == best.key.rpartition("/")[0]
    if len(array) <= _FEW_ROWS and not (is_in_group or is_frames or (shared and is_equal)):
        return None  # such as a goal, which is as long as a list of events by chance
    return best if is_equal or shared or len(near) == 1 else None


def _clocks(episode: SourceEpisode, times: Mapping[str, str], options: Options) -> tuple[list[_Clock], list[str]]:
    """Also the keys of the arrays that have no times."""
    stated = {key for stream in episode.streams for key in stream.keys}
    waiting = [key for key in Table(episode.values, options).arrays if key not in stated and len(episode.values[key])]
    clocks = []
    for key, unit in times.items():
        own = key.removesuffix(IN_NAMES)
        if unit in PER_SECOND and own in waiting and (found := times_under(key, episode, unit)) is not None:
            origin = episode.origins.get(own)
            beside = [other for other in waiting if episode.origins.get(other) == origin]
            keys = beside if own != key else _time_keys(key, episode)
            clocks.append(_Clock(own, found, keys))
            waiting = [other for other in waiting if other not in keys]
    in_columns, untimed = list(clocks), []
    for key in sorted(waiting, key=lambda key: isinstance(episode.values[key], FrameRows)):
        if clock := _clock_of(key, in_columns, episode):
            clock.keys.append(key)
        elif (own_times := getattr(episode.values[key], "times", None)) is not None:
            clocks.append(_Clock(key, own_times, [key], is_videos_own=True))
        else:
            untimed.append(key)
    for key in list(untimed):  # a log without times may have a row for each frame of a video
        videos = [clock for clock in clocks if clock.is_videos_own and len(clock.times) == len(episode.values[key])]
        if videos and len(episode.values[key]) > _FEW_ROWS:
            videos[0].keys.append(key)
            untimed.remove(key)
    # Further times in the same table, such as when a sample arrived, are columns like any other.
    for clock in [clock for clock in in_columns if clock.keys == _time_keys(clock.key, episode) and clock.key in times]:
        others = [other for other in clocks if other is not clock and _closeness(clock.key, other, episode)[0]]
        if others and episode.values[clock.key].shape[1:] in ((), (1,)):
            max(others, key=lambda other: _closeness(clock.key, other, episode)).keys.extend(clock.keys)
            clocks = [other for other in clocks if other is not clock]
    return clocks, untimed


def _name_of(clock: _Clock, clocks: list[_Clock], episode: SourceEpisode) -> str:
    """Its group, or what the name of its times or their file says besides "time"."""

    def without_time_words(path: str) -> str:
        levels = [re.split(r"[^\w]+|_", level) for level in path.split("/")]
        kept = [[w for w in words if w and w.lower() not in _WORDS_OF_TIMES] for words in levels]
        return "/".join("_".join(words) for words in kept if words)

    labels = [episode.origins.get(key, Origin()).label for key in clock.keys]
    group = clock.key.rpartition("/")[0]
    if clock.key.endswith("/0"):  # the first of pairs of a time and a value
        return group
    if isinstance(episode.values[clock.key], FrameRows):
        choices = [labels[0], clock.key]
    elif sum(episode.origins.get(own.key) == episode.origins.get(clock.key) for own in clocks) > 1:
        choices = [clock.key, *labels]
    else:
        choices = [group, labels[0], clock.key, *labels[1:]]
    return next(filter(None, map(without_time_words, choices)), clock.keys[1] if len(clock.keys) == 2 else "log")


def _with_videos_placed(clocks: list[_Clock], others: list[Times], options: Options) -> list[_Clock]:
    """A video's own times count from its start. `trim` says that this is the others' start, or that their ends meet."""
    if not options.trim or not (others := others or [clocks[0].times]):
        return clocks
    at, edge = (-1, max(own[-1] for own in others)) if options.trim == "start" else (0, min(own[0] for own in others))
    return [own._replace(times=own.times - own.times[at] + edge) if own.is_videos_own else own for own in clocks]


def _on_the_stamps_clock(streams: Sequence[Stream], times: Mapping[str, str]) -> list[Stream]:
    """Stamps may all be on another clock than the recorder's, as in a simulation. Unstamped streams then join them."""
    told = [name for name, unit in times.items() if unit == "received"]
    streams = [
        own._replace(times=own.received) if own.received is not None and is_named(told, own.name) else own
        for own in streams
    ]
    stamped = [own for own in streams if own.times is not own.received and len(own.times) > _FEW_ROWS]
    delays = [(own, own.received - own.times) for own in stamped if own.received is not None]
    if not delays or any(abs(np.median(delay)) < _LONGEST_DELAY for _, delay in delays):
        return streams
    guide, delay = max(delays, key=lambda pair: len(pair[1]))
    arrivals = np.maximum.accumulate(guide.times + delay)
    return [
        own._replace(times=own.times - np.interp(own.times, arrivals, delay)) if own.times is own.received else own
        for own in streams
    ]


class Sorted(NamedTuple):
    episode: SourceEpisode  # with lists of rows as arrays
    clocks: list[_Clock]
    untimed: list[str]
    layout: Layout
    spare_rows: dict[str, int] | None  # if the streams agree row by row, the rows that each has more than the shortest

    @property
    def is_placed(self) -> bool:
        """Whether it is known when each stream began."""
        known = [clock.times for clock in self.clocks if not clock.is_videos_own]
        videos = [clock for clock in self.clocks if clock.is_videos_own]
        return bool(known) and all(any(_starts_with(video, own) for own in known) for video in videos)

    @property
    def has_one_spare_frame(self) -> bool:
        return any(clock.is_videos_own and (self.spare_rows or {}).get(clock.key) for clock in self.clocks)


def sorted_into_streams(episode: SourceEpisode, layout: Layout, options: Options) -> Sorted:
    times = layout.times or {}
    counts = {len(array) for key in times if isinstance(array := episode.values.get(key), ARRAYS) and array.ndim}
    lists = {k: as_rows(v) for k, v in episode.values.items() if isinstance(v, Ragged) and len(v.items) in counts}
    episode = replace(episode, values=episode.values | lists, streams=_on_the_stamps_clock(episode.streams, times))
    clocks, untimed = _clocks(episode, times, options)
    known = [stream.times for stream in episode.streams] + [own.times for own in clocks if not own.is_videos_own]
    clocks = _with_videos_placed(clocks, known, options) if clocks else clocks
    spare_rows = None if episode.streams else _spare_rows(episode, clocks, options)
    return Sorted(episode, clocks, untimed, layout, spare_rows)


def _spare_rows(episode: SourceEpisode, clocks: list[_Clock], options: Options) -> dict[str, int] | None:
    """None unless pairing the rows by their order also pairs their times."""
    count = min((len(clock.times) for clock in clocks), default=0)
    spare = {clock.key: len(clock.times) - count for clock in clocks}
    is_one_table = len({(episode.origins.get(key), key.rpartition("/")[0]) for key in spare}) == 1
    has_strays = any(not _words(key, episode) & _words(own.key, episode) for own in clocks for key in own.keys[1:])
    is_one_file = len({episode.origins.get(key) for key in spare}) == 1
    is_by_order = (is_one_file and (has_strays or is_one_table)) or all(clock.is_videos_own for clock in clocks)
    if len(clocks) < 2 or (is_by_order and not any(spare.values())):
        return spare
    first = next((clock for clock in clocks if not clock.is_videos_own), clocks[0])
    rows = slice(-count, None) if options.trim == "start" else slice(count)
    is_placed = True
    for clock in clocks:
        shift = 0.0
        if clock.is_videos_own and (first.is_videos_own or not _starts_with(clock, first.times)):
            shift, is_placed = first.times[rows][0] - clock.times[rows][0], False
        if not do_agree(first.times[rows], clock.times[rows] + shift):
            return None
    # Where nothing tells when a video began, its spare frames may lie at either end, and `trim` must say which.
    return spare if not is_placed or options.trim or _are_final_rows(spare, clocks, episode, options) else None


def _are_final_rows(spare: dict[str, int], clocks: list[_Clock], episode: SourceEpisode, options: Options) -> bool:
    """Whether no stream has more rows than the actions, or only one more."""
    roles = Table(episode.values, options).roles
    acted = [spare[own.key] for own in clocks if any(follows_action(roles.get(key)) for key in own.keys)]
    return not any(spare.values()) or (max(spare.values()) == 1 and set(acted) == {0})


def _starts_with(video: _Clock, times: Times) -> bool:
    """Whether other times count from the start of the recording too."""
    return bool(abs(times[0] - video.times[0]) <= max(1, np.ptp(video.times) / 4))


def streams_of(found: Sorted, reading: Reading) -> tuple[SourceEpisode, list[Stream]]:
    """Raises if an array has a row for each sample of something, and no times."""
    episode, options = replace(found.episode, values=dict(found.episode.values)), reading.options
    table, streams = Table(found.episode.values, options), list(episode.streams)
    for key in found.untimed:
        array = episode.values[key]
        if table.is_dropped(key):
            episode.values[key] = DROPPED
        elif isinstance(array, FrameRows) or table.roles.get(key) == key or may_be_a_stream(array.dtype, array.shape):
            raise UnsettledError(
                f"its streams have their own clocks, and no times go with the {len(array):,} rows of {key!r}. Give it "
                f"a column or file of times. If it is one value for the episode, use {option('per_episode', key)}. "
                f"Or use {option('drop', key)}."
            )
    known = [stream.times for stream in streams] + [own.times for own in found.clocks if not own.is_videos_own]
    for clock in found.clocks:
        name = unused(_name_of(clock, found.clocks, episode), [TIME, *(stream.name for stream in streams)])
        if clock.is_videos_own and known and not (options.drops(name) or table.is_dropped(clock.key)):
            _check_video_is_placed(clock, known, options)
        arrays = {key: episode.values[key] for key in clock.keys if not table.is_dropped(key)}
        count = min([len(clock.times), *map(len, arrays.values())]) if options.trim else len(clock.times)
        for key in clock.keys:
            episode.values[key] = _cut(key, episode.values[key], count, key in arrays, reading)
        keys = tuple(key for key in clock.keys if episode.values[key] is not DROPPED)
        spelled = [own for key in keys if key in (found.layout.times or ()) for own in _time_keys(key, episode)]
        time_keys = tuple(key for key in keys if key in spelled and episode.values[key].shape[1:] in ((), (1,)))
        times = clock.times[-count:] if options.trim == "start" else clock.times[:count]
        is_camera = not {*(found.layout.paths or ()), found.layout.frame_numbers}.isdisjoint(keys)
        streams.append(Stream(name, times, keys, time_keys if len(time_keys) < len(keys) else (), is_camera=is_camera))
    return episode, streams


def _cut(key: str, array: Array, count: int, is_stored: bool, reading: Reading) -> Any:
    if len(array) == count:
        return array
    if not is_stored:
        return DROPPED
    first = first_row(key, len(array), count, reading.options)
    reading.notes.leave_out(f"some rows of {key!r}", trimmed_rows_note(reading.options))
    return span(array, first, first + count)


def _check_video_is_placed(video: _Clock, others: list[Times], options: Options) -> None:
    start, stop = min(own[0] for own in others), max(own[-1] for own in others)
    seconds = np.ptp(video.times) + period_of(video.times)
    what = f"{video.key!r} has {len(video.times):,} frames in {seconds:,.2f} s"
    advice = f"Put a file with each frame's time beside it, or use {option('drop', video.key)}."
    if not options.trim and not any(_starts_with(video, own) for own in others):
        raise UnsettledError(
            f"its clocks do not overlap: {what} from its own start, and the other rows run from {start:,.3f} to "
            f"{stop:,.3f} s. {advice} If they start together, use {option('trim')}. If they end together, use "
            f"{option('trim', 'start')}."
        )
    if not 0.55 < seconds / max(stop - start, 1e-9) < 1.8:
        raise UnsettledError(
            f"{what}, and the other rows last {stop - start:,.2f} s, so the rate that it plays at may not be the rate "
            f"that it was recorded at. {advice}"
        )


def with_one_clock(
    episodes: list[SourceEpisode], layout: Layout, reading: Reading, *, is_complete: bool
) -> list[SourceEpisode]:
    """`is_complete` says that the episodes will get no more columns."""
    options, result = reading.options, []
    is_asked = options.clock is not None or bool(options.sample)
    for episode in episodes:
        videos = sum(getattr(value, "times", None) is not None for value in episode.values.values())
        may_have_streams = len(layout.times or ()) + videos > 1 or episode.streams or is_asked or layout.clock
        if episode.is_on_one_clock or layout.clock == NONE or not may_have_streams or not episode.values:
            result.append(episode)
            continue
        found = sorted_into_streams(episode, layout, options)
        is_told = (is_asked or layout.clock is not None) and (is_complete or len(found.clocks) > 1)
        if found.spare_rows is None or (is_told and found.clocks):
            try:
                result += on_one_clock(*streams_of(found, reading), layout.clock, options, reading.notes)
            except SourceError as error:
                if episode.label and len(episodes) > 1:
                    error.args = (f"in episode {episode.label}, {error}",)
                raise
            reading.attrs.pop("fps", None)  # a video's, and the steps now have their own
        elif is_asked and is_complete:
            raise UnsettledError(
                "`clock` and `sample` need times, and it has none. The recipe's `times` can name them."
            )
        else:
            result.append(_with_spare_times(episode, found, reading) if is_complete else episode)
    return result


def _with_spare_times(episode: SourceEpisode, found: Sorted, reading: Reading) -> SourceEpisode:
    """Its streams agree, and those of another episode may not."""
    counts = {len(found.episode.values[key]) for clock in found.clocks for key in clock.keys}
    if counts != {episode.length} or len(found.clocks) < 2 or (found.layout.times or {}).get(TIME, "s") != "s":
        return episode
    try:
        return with_spare_times(episode, streams_of(found, reading.fresh())[1], reading.options)
    except SourceError:
        return episode
