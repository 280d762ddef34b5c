"""A video as rows. They keep its packets where a store can, and are decoded without loss otherwise."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import MAX_PIXELS
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import DROPPED, Unstorable
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.rows import FrameRows, LazyRows, blaming
from rolloutstore.media.demux import open_video
from rolloutstore.media.player import PlayedVideo, first_picture, tracks_of
from rolloutstore.media.video import VideoRows

from .streams import check_file_present

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_START = re.compile(rb"\0\0.{2}ftyp(?!avif|hei|mif1|M4A)|\x1aE\xdf\xa3|RIFF.{4}AVI ", re.DOTALL)
_START_BYTES, _LEAST_BYTES = 12, 256


class Video(NamedTuple):
    frames: FrameRows
    times: NDArray[np.float64]
    fps: int | float | None


def read_video(source: Path | bytes, place: str = "", track: int = 0) -> Video:
    """`place` names a video that is no file of its own."""
    place = place or str(source)
    with blaming(place):
        if isinstance(source, Path):
            check_file_present(source)
        pixels, can_keep = first_picture(source, track)
        if pixels > MAX_PIXELS:
            raise SourceError(f"its frames have more than {MAX_PIXELS:,} pixels, which is the limit.")
        rows = open_video(source, track) if can_keep else PlayedVideo(source, track)

    def read(start: int, stop: int) -> NDArray[Any]:
        with blaming(place):
            return rows[start:stop]

    frames = FrameRows(rows.shape, rows.dtype, read, rows if isinstance(rows, VideoRows) else None)
    frames.times = rows.times
    fps = None if rows.fps is None else int(rows.fps) if rows.fps.denominator == 1 else float(rows.fps)
    return Video(frames, rows.times, fps)


def video_columns(source: Path | bytes, name: str, options: Options, notes: Notes) -> dict[str, FrameRows | Unstorable]:
    """The column `name`. A file with several tracks gives a column under that name for each."""
    place = str(source) if isinstance(source, Path) else f"the video {name!r}"
    with blaming(place):
        if isinstance(source, Path):
            check_file_present(source)
        tracks, has_sound = tracks_of(source)
    if has_sound:
        notes.leave_out("the videos' sound", "a store holds only their frames")
    columns: dict[str, FrameRows | Unstorable] = {}
    for track, title in tracks.items():
        key = f"{name}/{title}" if len(tracks) > 1 else name
        if options.drops(key):
            columns[key] = DROPPED
        else:
            columns[key], _, fps = read_video(source, place, track)
            if fps:
                notes.attrs.setdefault("fps", fps)
    return columns


def is_video(value: Any) -> bool:
    """Whether a value of another file is a whole video: bytes, or a vector of them."""
    return bool(_START.match(bytes(_as_bytes(value)[:_START_BYTES])))


def video_bytes(value: Any) -> bytes:
    return bytes(_as_bytes(value)[:])


def _as_bytes(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.void | LazyRows):
        return value if isinstance(value, bytes) else b""
    if value.dtype.kind in "SV" and value.shape in ((), (1,)):
        return (value[:] if isinstance(value, LazyRows) else value).tobytes()
    return value if value.dtype == np.uint8 and value.ndim == 1 and value.shape[0] > _LEAST_BYTES else b""
