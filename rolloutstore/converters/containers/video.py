"""A video as rows. They keep its packets where a store can, and are decoded without loss otherwise."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import MAX_PIXELS
from rolloutstore.ingest.rows import EncodedRows, LazyRows, blaming
from rolloutstore.ingest.source import Reading, check_file_present
from rolloutstore.media.demux import open_video
from rolloutstore.media.player import PlayedVideo, first_picture
from rolloutstore.media.video import VideoRows

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
_START = re.compile(rb"\0\0.{2}ftyp(?!avif|hei|mif1|M4A)|\x1aE\xdf\xa3|RIFF.{4}AVI ", re.DOTALL)
_START_BYTES, _LEAST_BYTES = 12, 256


class Video(NamedTuple):
    frames: EncodedRows
    times: NDArray[np.float64]
    fps: float | None

    def record_rate(self, reading: Reading) -> None:
        if self.fps:
            reading.attrs.setdefault("fps", int(self.fps) if self.fps.is_integer() else self.fps)


def read_video(source: Path | bytes, place: str = "") -> Video:
    """`place` names a video that is no file of its own."""
    place = place or str(source)
    with blaming(place):
        if isinstance(source, Path):
            check_file_present(source)
        first = first_picture(source)
        if first.shape[0] * first.shape[1] > MAX_PIXELS:
            raise SourceError(f"its frames have more than {MAX_PIXELS:,} pixels, which is the limit.")
        rows = open_video(source) if first.can_keep else PlayedVideo(source)

    def read(start: int, stop: int) -> NDArray[Any]:
        with blaming(place):
            return rows[start:stop]

    frames = EncodedRows(rows.shape, rows.dtype, read, rows if isinstance(rows, VideoRows) else None)
    return Video(frames, rows.times, float(rows.fps) if rows.fps else None)


def is_video(value: Any) -> bool:
    """Whether a value of another file is a whole video: bytes, or a vector of them."""
    return bool(_START.match(bytes(_as_bytes(value)[:_START_BYTES])))


def video_in(value: Any, name: str) -> Video:
    return read_video(bytes(_as_bytes(value)[:]), f"the video {name!r}")


def _as_bytes(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.void | LazyRows):
        return value if isinstance(value, bytes) else b""
    if value.dtype.kind in "SV" and value.shape in ((), (1,)):
        return (value[:] if isinstance(value, LazyRows) else value).tobytes()
    return value if value.dtype == np.uint8 and value.ndim == 1 and value.shape[0] > _LEAST_BYTES else b""
