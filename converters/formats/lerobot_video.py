"""Which frames of a LeRobot video belong to an episode, and which of those to each row."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from rolloutstore.indices import Floats, Indices

from .lerobot_meta import ListedVideo, Shown

_TOLERANCE_SECONDS = 1e-3
_DRIFT = 0.1  # two rates that differ by a smaller share are one rate, measured twice


class Located(NamedTuple):
    frames: dict[int, range]  # of each episode. There may be more or fewer than it has rows
    mismatch: str  # why no episode of the file can be trusted, unless the user says how they line up


def locate(video: ListedVideo, times: Floats, fps: float, is_excerpt: bool, align_ends: bool) -> Located:
    """`times` are those of the video's frames, ascending. Where counting places the episodes, drift cannot matter."""
    shown = sorted(video.episodes, key=lambda each: (each.start or 0, each.episode))
    rows, count, period = sum(each.length for each in shown), len(times), _period(times, 1 / fps)
    is_timed = all(each.start is not None for each in shown)
    if is_timed and not _can_be_counted(shown, times, fps, period):
        return _by_times(shown, times, period, video.name)
    if len(shown) == 1 and not (is_timed and is_excerpt):
        return Located({shown[0].episode: range(count)}, "")
    bounds = np.cumsum([0, *(each.length for each in shown)]) + (count - rows if align_ends else 0)
    found = {each.episode: range(a, b) for each, (a, b) in zip(shown, pairwise(bounds.clip(0, count)), strict=True)}
    is_explained = rows == count or (is_timed and is_excerpt and rows < count)
    return Located(found, "" if is_explained else f"{video.name} has {count:,} frames for {rows:,} rows")


def _period(times: Floats, otherwise: float) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else otherwise


def _can_be_counted(shown: list[Shown], times: Floats, fps: float, period: float) -> bool:
    """Whether each episode starts where the rows of the one before end, and the times tell nothing more."""
    starts, end = [each.start or 0 for each in shown], shown[-1].stop
    if sum(each.length for each in shown) != len(times):
        if abs(fps * period - 1) > _DRIFT or np.diff(times).max(initial=0) > 1.5 * period:
            return False  # the video has another rate, or shows where it lacks a frame
        starts += [] if end is None else [end]  # this tells whether the last episode's own rows are the cause
    gaps = np.diff(starts)
    fit = (each.length in (round(gap * fps), round(gap / period)) for each, gap in zip(shown, gaps, strict=False))
    return starts[0] < times[0] + period / 2 and all(fit)


def _by_times(shown: list[Shown], times: Floats, period: float, name: str) -> Located:
    # A start before the first frame shows that times count from that frame, and not from the file's zero.
    origin = times[0] if (shown[0].start or 0) < times[0] - period / 2 else 0.0
    found, mismatch = {}, ""
    for each in shown:
        start = origin + (each.start or 0)
        stop = start + each.length * period if each.stop is None else origin + each.stop
        first, end = np.searchsorted(times, [start - period / 2, stop - period / 2]).tolist()
        found[each.episode] = range(first, end if first < len(times) and times[first] <= start + period / 2 else first)
        if stop > times[-1] + 1.5 * period:  # the frames that are missing may be any episode's
            mismatch = mismatch or f"{name} has {len(times):,} frames, and episode {each.episode} goes on after them"
    for before, after in pairwise(shown):
        if found[after.episode].start < found[before.episode].stop:
            mismatch = mismatch or f"episodes {before.episode} and {after.episode} overlap in {name}"
    return Located(found, mismatch)


def named_frames(rows: Floats, frames: Floats) -> Indices | None:
    """The frame at each row's time, as LeRobot finds it. `frames` are the times of one episode's.

    None if a row names no frame, or if row k names frame k. A recorder writes such times whatever its camera did.
    """
    if not len(frames):
        return None
    frames = frames - frames[0]
    found = np.searchsorted(frames, rows - _TOLERANCE_SECONDS).clip(0, len(frames) - 1)
    is_named = (np.abs(frames[found] - rows) <= _TOLERANCE_SECONDS).all()
    return found if is_named and (found != np.arange(len(rows))).any() else None


def keep_pace(rows: Floats, frames: Floats, fps: float) -> bool:
    """Whether rows and frames that are paired at one end stay paired."""
    period = _period(frames, 1 / fps)
    return abs(_period(rows, period) / period - 1) <= _DRIFT and np.diff(frames).max(initial=0) <= 1.5 * period
