"""Gives episodes the frames of the videos beside their rows. Frames are counted, and the counts must agree."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rolloutstore.errors import MissingExtraError, SourceError
from rolloutstore.ingest.contract import trim_advice
from rolloutstore.ingest.pictures import is_picture
from rolloutstore.ingest.protocol import Attribute, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import Array, is_near, span
from rolloutstore.ingest.source import Reading
from rolloutstore.media.encoded import encoded_of
from rolloutstore.media.video import VideoRows

from ..containers.video import read_video
from ..filesets import words
from ..filesets.frames import episode_id, frame_names
from ..layouts.tree import ARRAYS

_Shown = Mapping[str, tuple[Path | str, Array]]  # by column


class VideoFile(NamedTuple):
    path: Path
    camera: tuple[str, ...]


def frame_count(videos: Sequence[VideoFile], reading: Reading) -> int | None:
    """For data files that only describe their episode. A fault shows later, if the video is wanted."""
    try:
        return len(read_video(videos[0].path).frames) if not reading.options.drops("image") else None
    except (SourceError, MissingExtraError):
        return None


def alone(videos: Sequence[VideoFile], reading: Reading) -> SourceEpisode:
    episode = SourceEpisode(0, {})
    shown = _opened(episode, videos, reading)
    episode.length = min((len(frames) for _, frames in shown.values()), default=0)
    _align(episode, shown, reading)
    return episode


def attach(episodes: list[SourceEpisode], videos: Sequence[VideoFile], reading: Reading) -> None:
    if any(map(_is_colour, episodes[0].values.values())) and not reading.options.frames:
        why = "the data has its own frames, so these are taken for previews. Give their folder as `frames` to add them"
        reading.leave_out("the videos", why)
    elif len(episodes) == 1:
        _align(episodes[0], _opened(episodes[0], videos, reading), reading)
    elif (each := _for_each(episodes, videos, reading)) is not None:
        for episode, own in zip(episodes, each, strict=True):
            _align(episode, _opened(episode, own, reading), reading)
    else:
        _split(episodes, videos, reading)


def align_own(episodes: list[SourceEpisode], reading: Reading) -> None:
    """The same rule holds for the videos that a data file has inside it."""
    for episode in episodes:
        arrays = {key: value.value if isinstance(value, Attribute) else value for key, value in episode.values.items()}
        shown = {
            key: (f"the video {key!r}", rows)
            for key, rows in arrays.items()
            if isinstance(rows, ARRAYS) and isinstance(encoded_of(rows), VideoRows)
        }
        if shown:
            _align(episode, shown, reading)


def _is_colour(value: object) -> bool:
    return isinstance(value, ARRAYS) and value.dtype == np.uint8 and value.ndim == 4 and is_picture(value)


def _opened(episode: SourceEpisode, videos: Sequence[VideoFile], reading: Reading) -> _Shown:
    shown = {}
    for name, file in zip(frame_names(episode, [file.camera for file in videos], reading), videos, strict=True):
        if reading.options.drops(name):
            episode.values[name] = Unstorable("`drop` names it")
        else:
            video = read_video(file.path)
            video.record_rate(reading)
            shown[name] = (file.path, video.frames)
    return shown


def _align(episode: SourceEpisode, shown: _Shown, reading: Reading) -> None:
    """One frame more than steps is the final observation only where the rows have one too."""
    steps, trim = episode.length, reading.options.trim
    arrays = {k: v for k, v in episode.values.items() if isinstance(v, ARRAYS) and v.ndim and k not in shown}
    timed = {key: rows for key, rows in arrays.items() if len(rows) - steps in (0, 1)}
    final = int(any(len(rows) > steps for rows in timed.values()))
    for name, (path, frames) in shown.items():
        if len(frames) not in (steps, steps + final) and not trim:
            last = " With `trim`, the last frame is kept as the final observation." if len(frames) == steps + 1 else ""
            raise SourceError(
                f"the counts differ: {path} has {len(frames):,} frames for {steps:,} rows. "
                f"{trim_advice(len(frames), steps)}{last} If the video is only a preview, `drop` {name!r}."
            )
    columns = {name: frames for name, (_, frames) in shown.items()}
    if trim == "start" and columns:
        episode.length = min(steps, *(len(frames) - final for frames in columns.values()))
        episode.values |= {key: span(rows, steps - episode.length, len(rows)) for key, rows in timed.items()}
        if any(len(frames) != steps + final for frames in columns.values()):
            reading.leave_out(
                "the first frames or rows, where a video's count differs", "`trim` cuts them", is_data=False
            )
        columns = {name: span(rows, len(rows) - episode.length - final, len(rows)) for name, rows in columns.items()}
    elif columns:
        episode.length = min(steps, *map(len, columns.values()))
    episode.values |= columns


def _for_each(
    episodes: list[SourceEpisode], videos: Sequence[VideoFile], reading: Reading
) -> list[list[VideoFile]] | None:
    """Where each camera has a numbered video for each episode of a file: those with its number, or in its place."""
    cameras = defaultdict(list)
    for video in videos:
        cameras[tuple(map(words.series, video.camera))].append(video)
    ids = [words.numbers(episode_id(episode, reading) or episode.label)[-1:] for episode in episodes]
    columns = []
    for camera, own in cameras.items():
        by_number = {words.numbers(*video.camera)[-1:]: video for video in own}
        if all(ids) and len(set(ids)) == len(ids) and len(by_number) == len(own) and by_number.keys() >= set(ids):
            own = [by_number[number] for number in ids]
        elif len(own) == len(episodes):
            reading.guess("the episodes of a file get its videos in their order")
        elif len(own) > 1 and len(own) * 2 >= len(episodes) and "#" in "".join(camera):
            raise SourceError(
                f"the counts differ: it has {len(episodes):,} episodes, and there are {len(own):,} videos such as "
                f"{own[0].path}. If they are only previews, leave them out with `files`."
            )
        else:
            return None
        columns.append([VideoFile(video.path, tuple(map(words.label, camera))) for video in own])
    return [list(own) for own in zip(*columns, strict=True)]


def _split(episodes: list[SourceEpisode], videos: Sequence[VideoFile], reading: Reading) -> None:
    """Each video shows all the episodes, end to end."""
    bounds = [0, *accumulate(episode.length for episode in episodes)]
    if not is_near(frame_count(videos, reading) or 0, bounds[-1]):
        reading.leave_out("the videos", "they show neither one episode each nor all of them")
        return
    whole = SourceEpisode(bounds[-1], dict(episodes[0].values))
    for name, (path, frames) in _opened(whole, videos, reading).items():
        spare = len(frames) - bounds[-1]
        if spare and not (reading.options.trim and spare > 0):
            raise SourceError(
                f"the counts differ: {path} has {len(frames):,} frames for the {bounds[-1]:,} rows of all episodes. "
                f"`trim` or --trim-start cuts spare frames. If the video is only a preview, `drop` {name!r}."
            )
        if spare:
            reading.leave_out("the frames that have no row", "`trim` cuts them", is_data=False)
        first = spare if reading.options.trim == "start" else 0
        for episode, (start, stop) in zip(episodes, pairwise(bounds), strict=True):
            episode.values[name] = span(frames, first + start, first + stop)
    reading.dropped.update(whole.values.keys() - episodes[0].values.keys())
