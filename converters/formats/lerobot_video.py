"""Which frames of a LeRobot video belong to an episode. Frames are counted; times only say where to begin."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.ingest.rows import Array, mapped

from .lerobot_meta import Shown, Video

_DEPTH_CODES = 1 << 12
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Located(NamedTuple):
    frames: dict[int, range]  # of each episode. There may be more or fewer than it has rows
    mismatch: str  # why no episode of the file can be trusted, unless the user says how they line up


def locate(video: Video, times: NDArray[np.float64], fps: float, is_excerpt: bool, align_ends: bool) -> Located:
    """`times` are the video's presentation times, ascending."""
    shown = sorted(video.episodes, key=lambda each: (each.start or 0, each.episode))
    rows, count = sum(each.length for each in shown), len(times)
    counts = f"{video.name} has {count:,} frames for {rows:,} rows"
    period = float(np.median(np.diff(times))) if count > 1 else 1 / fps
    is_timed = all(each.start is not None for each in shown)
    # Where frames are spare or lacking, the last episode's end tells whether its own rows are the cause.
    if is_timed and not _lie_end_to_end(shown, None if rows == count else shown[-1].stop, times[0], fps, period):
        return _by_times(shown, times, period, video.name, counts if count < rows else "")
    bounds = np.cumsum([0, *(each.length for each in shown)]) + (count - rows if align_ends else 0)
    found = {each.episode: range(a, b) for each, (a, b) in zip(shown, pairwise(bounds.clip(0, count)), strict=True)}
    return Located(found, "" if rows == count or (is_timed and is_excerpt and rows < count) else counts)


def _lie_end_to_end(shown: list[Shown], end: float | None, first_time: float, fps: float, period: float) -> bool:
    """If each episode starts where the one before ends, counting places them, and drifting times cannot matter."""
    gaps = np.diff([each.start or 0 for each in shown] + ([] if end is None else [end]))
    fit = (each.length in (round(gap * fps), round(gap / period)) for each, gap in zip(shown, gaps, strict=False))
    return (shown[0].start or 0) < first_time + period / 2 and all(fit)


def _by_times(shown: list[Shown], times: NDArray[np.float64], period: float, name: str, mismatch: str) -> Located:
    # A start before the first frame shows that times count from that frame, and not from the file's zero.
    origin = times[0] if (shown[0].start or 0) < times[0] - period / 2 else 0.0
    found = {}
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


def depth_settings(feature: Mapping[str, Any]) -> dict[str, Any] | None:
    """How a depth camera was quantised, or None for any other."""
    info = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    if not (info.get("is_depth_map") or info.get("video.is_depth_map")):
        return None
    given = {key: info.get(f"video.{key}") for key in _DEPTH_DEFAULTS}
    return _DEPTH_DEFAULTS | {key: value for key, value in given.items() if value is not None}


def millimetres(codes: Array, settings: Mapping[str, Any]) -> Array:
    """Twelve-bit codes are evenly spaced in metres, or in the logarithm of shifted metres."""
    low, high, shift = settings["depth_min"], settings["depth_max"], settings["shift"]
    metres = np.linspace(low, high, _DEPTH_CODES)
    if settings["use_log"]:
        metres = np.exp(np.linspace(math.log(low + shift), math.log(high + shift), _DEPTH_CODES)) - shift
    table = np.rint(metres * 1000).clip(0, 65535).astype(np.uint16)
    return mapped(codes, lambda rows: table[rows][..., None])
