"""Puts streams that have their own clocks on one clock. Every source's streams become steps here.

A stream is *regular* if its samples come at a rate, and otherwise holds *events*. Steps exist only while every
regular stream runs.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError, unknown_column
from rolloutstore.format.schema import Column
from rolloutstore.ingest.interpolation import interpolated, is_flag_or_id
from rolloutstore.ingest.names import AGE, ALL, CORE, FLAGS, TIME, find_roles, words_in
from rolloutstore.ingest.options import Options, layout_option, option
from rolloutstore.ingest.pictures import is_picture
from rolloutstore.ingest.protocol import DROPPED, EMPTY, Attribute, SourceEpisode, Stream, UnsettledError
from rolloutstore.ingest.report import Notes, StreamFacts, some
from rolloutstore.ingest.rows import (
    ARRAYS,
    Array,
    FrameRows,
    RaggedRows,
    blank_rows,
    blocks,
    item,
    joined,
    mapped,
    read_ahead,
    row_bytes,
    span,
    stored_kind,
    taken,
    whole,
)

Times = NDArray[np.float64]
Rows = NDArray[np.int64]
SLACK = 1e-3  # a sample this soon after a step counts as being at it
_STALL_PERIODS, _STALL_SECONDS = 10, 0.5
_SLOW_PERIOD = 0.25  # the last sample of a slower stream lasts for its period, or it would cut off the episode's end
_MOST_STEPS = 100_000_000
_LAYOUT = "/layout/"  # in the keys under which each of ROS's arrays repeats its shape
_ACTION_WORDS = {"action", "actions", "command", "commands", "cmd"}


def period_of(times: Times) -> float:
    """The usual time between samples, whatever their jitter and however many were dropped. It is 0 for one sample."""
    gaps = np.diff(np.unique(times))
    if not len(gaps):
        return 0.0
    median = np.quantile(gaps, 0.5, method="lower")
    usual = gaps[abs(gaps - median) <= median / 2]
    # Samples that come in bursts have no usual gap, so their mean counts.
    return float(usual.mean() if usual.sum() > gaps.sum() / 4 else gaps[gaps <= max(_STALL_SECONDS, median)].mean())


def do_agree(one: Times, other: Times) -> bool:
    """Whether each sample is nearer to its counterpart than to any other."""
    return len(one) == len(other) and bool((abs(one - other) <= max(SLACK, period_of(one) / 2)).all())


def check_rising(name: str, times: Times) -> None:
    """Samples may overtake each other a little, as those of two publishers do."""
    advice = f"To go without it, use {option('drop', name)}."
    if not np.isfinite(times).all():
        raise SourceError(f"sample {np.isfinite(times).argmin():,} of {name!r} has no time. {advice}")
    behind = np.maximum.accumulate(times) - times
    if behind.any() and (is_late := behind > max(0.1, 2.5 * period_of(times))).any():
        row = int(is_late.argmax())
        raise SourceError(f"the clock of {name!r} jumps back by {behind[row]:,.3f} s at sample {row:,}. {advice}")


class _Track:
    """A stream in the order of its times, with the columns that are to be stored."""

    def __init__(self, stream: Stream, episode: SourceEpisode, options: Options, longest: float) -> None:
        check_rising(stream.name, stream.times)
        self.name, self.times, self.time_keys = stream.name, stream.times, stream.time_keys
        self.has_stamps = stream.received is not None and stream.received is not stream.times
        self.columns: dict[str, Array] = {key: episode.values[key] for key in stream.keys}
        if (np.diff(self.times) < 0).any():
            order = np.argsort(self.times, kind="stable")
            self.times, self.columns = self.times[order], {k: taken(a, order) for k, a in self.columns.items()}
        self.roles = find_roles(episode.values, options.rename)
        self.data = {key: array for key, array in self.columns.items() if key not in self.time_keys}
        self.modes = {key: self._mode(key, options) for key in self.data}
        self.is_told = any(self.answers_to(name, options) for name in options.sample)
        measured = [key for key, array in self.data.items() if not _is_a_label(key, array)] or list(self.data)
        self.mode = self.modes[measured[0]] if len({self.modes[key] for key in measured}) == 1 else "latest"
        # A column that is sampled otherwise than its stream has an age of its own.
        self.age_modes = {f"{AGE}/{self.name}": self.mode}
        self.age_modes |= {f"{AGE}/{key}": self.modes[key] for key in measured if self.modes[key] != self.mode}
        self.period = period_of(self.times)
        self.is_camera = stream.is_camera or any(
            isinstance(array, FrameRows) or is_picture(array) for array in self.data.values()
        )
        self.is_regular = not stream.has_events and self.mode != "hold" and self._has_a_rate(longest)

    def _mode(self, key: str, options: Options) -> str:
        name = options.naming(options.sample, key, self.roles.get(key)) or options.naming(options.sample, self.name)
        return options.sample[name] if name else "latest"

    def _has_a_rate(self, longest: float) -> bool:
        """`longest` is how long the longest stream runs."""
        gaps = np.diff(np.unique(self.times))
        running, is_throughout = gaps[gaps < self.stall], np.ptp(self.times) > longest / 2
        if self.is_camera and len(gaps) and is_throughout:
            return True
        if len(running) < 5 or all(stored_kind(array).is_text for array in self.data.values()):
            return False
        # Gaps between random events vary by as much as they last.
        is_steady = (abs(gaps - self.period) < self.period / 3).mean() > 0.7 or running.std() < running.mean() / 2.5
        is_fast = self.period < _SLOW_PERIOD
        lasts = running.sum() >= min(_STALL_SECONDS, longest / 4) and (is_fast or is_throughout)
        return bool((is_steady or (is_fast and len(running) >= 30)) and lasts)

    @property
    def stall(self) -> float:
        return max(_STALL_PERIODS * self.period, _STALL_SECONDS)

    def runs(self) -> list[tuple[float, float]]:
        """From when to when it has samples for steps."""
        stalls = np.flatnonzero(np.diff(self.times) >= self.stall)
        looks_ahead = not {"next", "linear"}.isdisjoint(self.modes.values())
        tail = self.period if self.period > _SLOW_PERIOD and not looks_ahead else 0
        return list(
            zip(self.times[[0, *stalls + 1]].tolist(), (self.times[[*stalls, -1]] + tail).tolist(), strict=True)
        )

    def rows_at(self, steps: Times, mode: str) -> Rows:
        """The sample of each step, or -1 where there is none."""
        times = self.times
        # At a kilohertz or more, the slack would reach the sample beside the right one.
        slack = min(SLACK, self.period / 2) if self.is_regular else SLACK
        if mode == "next":
            rows = np.searchsorted(times, steps - slack)
        elif mode == "nearest":
            rows = np.searchsorted((times[1:] + times[:-1]) / 2, steps)
        else:
            rows = np.searchsorted(times, steps + slack, "right") - 1
        if self.is_regular:  # it runs at every step, but only to within the slack
            return rows.clip(0, len(times) - 1)
        return np.where(rows < len(times), rows, -1)

    def answers_to(self, name: str, options: Options) -> bool:
        return any(options.naming([name], key, self.roles.get(key)) for key in (self.name, *self.data))


def _tracks(episode: SourceEpisode, streams: Sequence[Stream], options: Options) -> list[_Track]:
    """Without what `drop` names, so that a dropped stream cuts nothing."""
    roles, kept = find_roles(episode.values, options.rename), []
    for stream in (stream for stream in streams if not options.drops(stream.name)):
        # A dropped flag or id still cuts episodes.
        if any(
            not options.drops(key, roles.get(key)) for key in set(stream.keys) - set(stream.time_keys) or stream.keys
        ):
            kept.append(stream)
    if not kept:
        raise SourceError("no stream is left to store. Check `drop`.")
    longest = max(float(np.ptp(stream.times)) for stream in kept)
    return [_Track(stream, episode, options, longest) for stream in kept]


def _usual_leader(tracks: list[_Track], options: Options) -> _Track:
    regular = [track for track in tracks if track.is_regular] or [max(tracks, key=lambda track: len(track.times))]
    if cameras := [track for track in regular if track.is_camera]:
        return max(cameras, key=lambda track: len(track.times))
    acting = [track for track in regular if track.answers_to("action", options)]
    acting = acting or [track for track in regular if _ACTION_WORDS & words_in(track.name)]
    changing = [track for track in regular if not _never_changes(track)]
    return max(acting or changing or regular, key=lambda track: (round(np.log(track.period or 1), 1), _width(track)))


def _width(track: _Track) -> int:
    return sum(map(row_bytes, track.data.values()))


def usual_clock(episode: SourceEpisode, streams: Sequence[Stream], options: Options) -> str:
    """The camera with the most frames, else the stream of actions, else the slowest regular stream."""
    return _usual_leader(_tracks(episode, streams, options), options).name


def _leader(tracks: list[_Track], guessed: str | None, options: Options) -> _Track | None:
    """None if the steps come at a given rate."""
    if options.clock is None:
        return next((track for track in tracks if track.name == guessed), None) or _usual_leader(tracks, options)
    if not isinstance(options.clock, str):
        return None
    found = [track for track in tracks if track.name == options.clock.lstrip("/")]
    found = found or [track for track in tracks if track.answers_to(options.clock, options)]
    if not found:
        raise SourceError(f"`clock` names no stream here. {unknown_column(options.clock, [t.name for t in tracks])}")
    return _usual_leader(found, options)


def _shared_runs(tracks: list[_Track], leader: _Track | None) -> list[tuple[float, float]]:
    regular = [track for track in tracks if track.is_regular]
    runs = [(min(track.times[0] for track in tracks), max(track.times[-1] for track in tracks))]
    for track in regular:
        own = [(max(a, c), min(b, d)) for c, d in track.runs() for a, b in runs]
        runs = [(start, stop) for start, stop in own if start <= stop + SLACK]
    if not runs:
        middle = np.median([track.times[0] for track in regular])
        apart = max(regular, key=lambda own: own.times[0]), min(regular, key=lambda own: own.times[-1])
        raise _no_overlap(*sorted(apart, key=lambda own: -abs(own.times[0] - middle)))
    _check_enough_is_left(regular, runs, leader)
    for track in (track for track in tracks if not track.is_regular and not _never_changes(track)):
        margin = max(3600, runs[-1][1] - runs[0][0])  # an event may well come before the first step
        if track.times[-1] < runs[0][0] - margin or track.times[0] > runs[-1][1] + margin:
            raise _no_overlap(track, leader or regular[0])
    return runs


def _check_enough_is_left(regular: list[_Track], runs: list[tuple[float, float]], leader: _Track | None) -> None:
    """A stream that runs only now and then, such as a planner's feedback, would take most of a recording with it."""

    def seconds(own: list[tuple[float, float]]) -> float:
        return sum(stop - start for start, stop in own)

    if regular:
        brief, whole_time = (
            min(regular, key=lambda track: seconds(track.runs())),
            max(seconds(t.runs()) for t in regular),
        )
        whole_time = seconds(leader.runs()) if leader else whole_time
        if seconds(runs) < whole_time / 5 and not brief.is_told and brief is not leader:
            raise UnsettledError(
                f"with {brief.name!r}, its streams all run for only {seconds(runs):,.1f} of {whole_time:,.1f} s. To "
                f"keep the rest, use {option('sample', (brief.name, 'hold'))} or {option('drop', brief.name)}. To "
                f"leave the rest out, use {option('sample', (brief.name, 'latest'))}."
            )


def _no_overlap(one: _Track, other: _Track) -> SourceError:
    """`one` is the likelier to be wrong."""
    spans = " and ".join(f"{own.name!r} from {own.times[0]:,.3f} to {own.times[-1]:,.3f} s" for own in (one, other))
    text = f"its clocks do not overlap, so no step has a sample of every stream: it has {spans}."
    if one.has_stamps:
        answer = f'times = {{{json.dumps(one.name)} = "received"}}'
        text += f" To go by when the recorder got its messages, use {layout_option(answer)}."
    return SourceError(f"{text} To go without it, use {option('drop', one.name)}.")


def on_one_clock(
    episode: SourceEpisode, streams: Sequence[Stream], guessed_clock: str | None, options: Options, notes: Notes
) -> list[SourceEpisode]:
    """An episode for each stretch in which no regular stream stalls. Arrays of no stream become per-episode values."""
    tracks, timed = _tracks(episode, streams, options), {key for stream in streams for key in stream.keys}
    leader = _leader(tracks, guessed_clock, options)
    period = leader.period if leader else 1 / float(options.clock or 1)
    rest = {key: DROPPED if key in timed else _per_episode(value) for key, value in episode.values.items()}
    episodes, runs = [], _shared_runs(tracks, leader)
    for start, stop in [(runs[0][0], runs[-1][1])] if "file" in options.boundary_words else runs:
        if leader:
            own_rows = np.flatnonzero((leader.times >= start - SLACK) & (leader.times <= stop + SLACK))
            steps = leader.times[own_rows]
        elif (stop - start) / period > _MOST_STEPS:
            raise UnsettledError(f"`clock` gives it more than {_MOST_STEPS:,} steps, which is the limit.")
        else:
            steps = start + np.arange(int((stop - start + SLACK) / period) + 1) * period
        if not len(steps):
            continue
        own = replace(
            episode, length=len(steps), values=dict(rest), streams=(), simpler={}, optional=set(episode.optional)
        )
        for track in tracks:
            _add_track(own, track, steps, own_rows if track is leader else None, period, options, notes)
        own.values[TIME], own.is_on_one_clock = steps, True
        episodes.append(own)
    if not episodes:
        raise _no_overlap(leader or tracks[0], min(tracks, key=lambda own: (not own.is_regular, np.ptp(own.times))))
    for index, own in enumerate(episodes if len(episodes) > 1 else ()):
        own.label = f"{episode.label}/{index}".lstrip("/")
    for track in tracks:
        samples, stalls = len(track.times), len(track.runs()) - 1 if track.is_regular else 0
        notes.add_stream(track.name, StreamFacts(samples=samples, stalls=stalls, leads=track is leader))
        if track.is_regular or track is leader:
            notes.add_stream(track.name, StreamFacts(periods=samples, seconds=samples * track.period))
    count = sum(own.length for own in episodes)
    notes.add_stream(TIME, StreamFacts(periods=count, seconds=count * period))
    notes.names.update(stream.name for stream in streams)
    return episodes


def _per_episode(value: Any) -> Any:
    return Attribute(value) if isinstance(value, ARRAYS) else value


def with_spare_times(episode: SourceEpisode, streams: Sequence[Stream], options: Options) -> SourceEpisode:
    """For streams that agree row by row. It offers the columns that an episode whose streams do not would have."""
    tracks = _tracks(episode, streams, options)
    leader, spare = max(tracks, key=lambda track: track.is_camera), dict[str, Array]()
    for track in tracks:
        spare |= dict.fromkeys(track.age_modes, (leader.times - track.times).astype(np.float32))
        spare |= _all_samples(track, np.arange(len(track.times) + 1), options)
    spare = {key: rows for key, rows in {TIME: leader.times, **spare}.items() if key not in episode.values}
    return replace(episode, values=episode.values | spare, simpler=dict.fromkeys(spare, EMPTY))


def _add_track(
    episode: SourceEpisode,
    track: _Track,
    steps: Times,
    own_rows: Rows | None,
    period: float,
    options: Options,
    notes: Notes,
) -> None:
    """`own_rows` are given if its samples are the steps."""

    def rows_by(mode: str) -> Rows:
        return track.rows_at(steps, mode) if own_rows is None else own_rows

    def ages_by(mode: str) -> NDArray[np.float32]:
        found = rows_by(mode)
        return np.where(found < 0, np.nan, steps - track.times[found]).astype(np.float32)

    rows, columns = rows_by(track.mode), dict[str, Array]()
    blended = _interpolated(track, steps, options, notes) if own_rows is None else {}
    for key, array in track.columns.items():
        mode = track.modes.get(key, track.mode)
        own = rows if mode == track.mode else rows_by(mode)
        if key in blended:
            columns[key] = blended[key]
        elif track.roles.get(key) in FLAGS and array.dtype.kind in "biuf" and array.ndim == 1:
            columns[key] = _end_flags(whole(array), rows, track, steps[-1])
        elif key in track.time_keys and not track.is_regular and array.dtype.kind in "iu":
            columns[key] = _sampled(whole(array).astype(np.float64), own)  # as where NaN comes before the first event
        else:
            columns[key] = _sampled(array, own)
    latest = rows_by("latest")
    first = min(max(0, latest[0]), int(np.searchsorted(track.times, steps[0] - period + SLACK, "right")))
    bounds = np.append(first if own_rows is None else latest[0], latest + 1)
    every, added = _all_samples(track, bounds, options), {key: ages_by(mode) for key, mode in track.age_modes.items()}
    episode.values |= columns | added | every
    is_fast = not track.is_regular or track.period < 1.1 * period
    is_all_needed = is_fast and bool((np.diff(bounds[1:]) > 1).any())
    episode.simpler |= {} if is_all_needed else dict.fromkeys(every, EMPTY)
    if not track.is_regular:
        episode.optional.update(columns, added, every)

    has_role = any(track.roles.get(key) in CORE for key in track.data)
    if own_rows is None and not has_role and _never_changes(track):
        episode.simpler |= {key: Attribute(item(array, 0)) for key, array in track.data.items()}
        episode.simpler |= dict.fromkeys([*added, *every, *track.time_keys], EMPTY)
        notes.add_stream(track.name, StreamFacts(stored=len(track.times)))
        return
    only_at_steps = []
    for key, array in track.data.items():
        if _is_a_label(key, array) and track.roles.get(key) != key and _is_constant(array):
            episode.simpler[key] = Attribute(item(array, 0))
        elif not options.drops(key, track.roles.get(key)):
            is_all_stored = is_all_needed and f"{ALL}/{key}" in every and not options.drops(f"{ALL}/{key}")
            only_at_steps += [] if is_all_stored else [repr(key)]
    shown = np.unique(rows[rows >= 0])
    if only_at_steps and (np.diff(shown) > 1).any():
        notes.leave_out(f"the samples of {some(only_at_steps)} between two steps", "a step gets only one")
    stored = len(shown) if only_at_steps else int(bounds[-1] - bounds[0])
    worst_age = float(np.abs(np.nan_to_num(list(added.values()))).max())
    notes.add_stream(track.name, StreamFacts(worst_age, stored=stored))


def _sampled(array: Array, rows: Rows) -> Array:
    """Steps without a sample, which lie at the start or the end, get NaN, "", no items, or a black frame."""
    present = np.flatnonzero(rows >= 0)
    if len(present) == len(rows):
        return span(array, rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else taken(array, rows)
    kind, found = stored_kind(array), taken(array, rows[present])
    if not (kind.is_ragged or kind.is_text or is_picture(array)):
        dtype = np.result_type(array.dtype, np.float32)
        kind, found = Column(dtype, kind.shape), mapped(found, lambda block: block.astype(dtype))
    before = int(present[0]) if len(present) else len(rows)
    return joined([blank_rows(before, kind), found, blank_rows(len(rows) - before - len(present), kind)])


def _end_flags(flags: NDArray[Any], rows: Rows, track: _Track, last_step: float) -> NDArray[Any]:
    """A flag is set once, on the last step that shows its sample or an earlier one."""
    flagged, rows = np.flatnonzero(np.nan_to_num(flags)), np.maximum.accumulate(rows)  # -1 may follow the last event
    flagged = flagged[(flagged >= rows[0]) & (track.times[flagged] < last_step + track.stall)]
    result = np.zeros(len(rows), flags.dtype)
    result[np.searchsorted(rows, flagged, "right") - 1] = flags[flagged]
    return result


def _interpolated(track: _Track, steps: Times, options: Options, notes: Notes) -> dict[str, Array]:
    """The columns that `sample` wants interpolated. Text, flags and ids get the latest sample instead."""
    columns = {}
    for key, array in track.data.items():
        if track.modes[key] != "linear" or _is_a_label(key, array) or track.roles.get(key) in FLAGS:
            continue
        if not _is_numbers(array):
            raise UnsettledError(f"`sample` cannot interpolate {key!r}, whose rows are pictures or change in length.")
        if options.sample.keys() & options.spellings(key, track.roles.get(key)) or not is_flag_or_id(array):
            columns[key] = array
        else:
            notes.guess(f"{key!r} holds flags or ids, and is interpolated only if `sample` names it")
    if not columns:
        return {}
    times = track.times
    rows = np.maximum(np.searchsorted(times, steps, "right") - 1, 0)
    gaps = times[np.minimum(rows + 1, len(times) - 1)] - times[rows]
    shares = ((steps - times[rows]) / np.maximum(gaps, 1e-12)).clip(0, 1)
    return interpolated(columns, rows, np.where(track.rows_at(steps, "latest") < 0, np.nan, shares), notes)


def _is_a_label(key: str, array: Array) -> bool:
    return stored_kind(array).is_text or _LAYOUT in key


def _is_numbers(array: Array) -> bool:
    return not (array.dtype.hasobject or isinstance(array, FrameRows) or is_picture(array))


def _all_samples(track: _Track, bounds: Rows, options: Options) -> dict[str, Array]:
    """Step `k` gets the samples from `bounds[k]` up to `bounds[k + 1]`."""

    def between_steps(array: Array) -> RaggedRows:
        ahead, count = read_ahead(array), len(bounds) - 1
        size = int(bounds[-1] - bounds[0]) * row_bytes(array) // count
        return RaggedRows(count, stored_kind(array), lambda at: ahead[bounds[at] : bounds[at + 1]], size)

    columns = {
        f"{ALL}/{key}": array
        for key, array in track.data.items()
        if _is_numbers(array) and _LAYOUT not in key and not options.drops(key, track.roles.get(key))
    }
    columns |= {f"{ALL}/{TIME}/{track.name}": track.times} if columns else {}
    return {key: between_steps(array) for key, array in columns.items()}


def _never_changes(track: _Track) -> bool:
    if len(track.times) == 1 or track.is_camera or not track.data:
        return len(track.times) == 1
    return all(map(_is_constant, track.data.values()))


def _is_constant(array: Array) -> bool:
    def content(row: Any) -> Any:
        return row if isinstance(row, str) else row.tobytes()

    first = content(array[:1][0])
    if content(array[len(array) - 1 :][0]) != first:
        return False
    return all(content(row) == first for block in blocks(array) for row in array[block])
