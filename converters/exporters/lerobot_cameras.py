"""The cameras of a LeRobot export. Video packets and JPEG bytes are copied, and other frames become PNG."""

import io
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any

import pyarrow as pa
from PIL import Image

from rolloutstore.lerobot_view import LeRobotView, is_rgb
from rolloutstore.media.jpeg import JpegRows
from rolloutstore.media.mp4 import Mp4Writer
from rolloutstore.media.video import VideoRows

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
CHUNK_FILES = 1000
VIDEO_MB = 200
# LeRobot compares float32 times to within 0.1 ms, which they no longer resolve much later than this.
_VIDEO_SECONDS = 480


def numbered(file: int) -> dict[str, int]:
    return {"chunk_index": file // CHUNK_FILES, "file_index": file % CHUNK_FILES}


def is_video(view: LeRobotView, key: str) -> bool:
    """Whether every episode has packets that a player shows rightly."""
    column = view.snapshot.column(view.columns[key])
    stored = (column.video(position, 0, length) for position, length in enumerate(view.snapshot.lengths.tolist()))
    return is_rgb(column.column) and all(isinstance(rows, VideoRows) and not rows.is_swapped for rows in stored)


def image_cells(view: LeRobotView, key: str, position: int, part: slice) -> list[dict[str, Any]]:
    column, start = view.snapshot.column(view.columns[key]), view.offset(key) + part.start
    stop = start + part.stop - part.start
    rows = column.encoded(position, start, stop)
    if isinstance(rows, JpegRows) and not rows.is_swapped:
        return [{"bytes": data} for data in rows.files(0, len(rows))]
    cells = []
    for frame in column.read_run(position, start, stop):
        Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
        cells.append({"bytes": file.getvalue()})
    return cells


class VideoFiles:
    """One camera's mp4 files, which episodes share for as long as their streams are alike."""

    def __init__(self, root: Path, key: str, view: LeRobotView) -> None:
        self._root, self._key, self._view = root, key, view
        self._rate = Fraction(view.fps).limit_denominator(1001)
        self._writer: Mp4Writer | None = None
        self._number, self._frames = -1, 0
        self.info: dict[str, Any] = {}

    def add(self, position: int) -> dict[str, Any]:
        """Returns the episode's columns for this camera."""
        rows, writer = self._rows(position), self._writer
        is_long = (self._frames + len(rows)) / self._rate > _VIDEO_SECONDS
        if writer is None or is_long or writer.size >= VIDEO_MB << 20 or not writer.fits(rows):
            writer = self._next_file()
        first = writer.append(rows) - writer.leading
        self._frames = first + len(rows)
        height, width, channels = rows.shape[1:]
        about: dict[str, Any] = {
            "height": height,
            "width": width,
            "channels": channels,
            "fps": self._view.fps,
            "is_depth_map": False,
        }
        about |= {"codec": rows.stream.format, "pix_fmt": rows.stream.pixels}
        self.info = self.info or {f"video.{name}": value for name, value in about.items()} | {"has_audio": False}
        times = {"from_timestamp": float(first / self._rate), "to_timestamp": float(self._frames / self._rate)}
        return {f"videos/{self._key}/{name}": value for name, value in (numbered(self._number) | times).items()}

    def _rows(self, position: int) -> VideoRows:
        view, start = self._view, self._view.offset(self._key)
        rows = view.snapshot.column(view.columns[self._key]).video(position, start, start + int(view.lengths[position]))
        assert isinstance(rows, VideoRows)
        return rows

    def _next_file(self) -> Mp4Writer:
        self._finish()
        self._number += 1
        path = self._root / VIDEO_PATH.format(video_key=self._key, **numbered(self._number))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = Mp4Writer(path, self._rate)
        return self._writer

    def __enter__(self) -> "VideoFiles":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        if kind is None:
            self._finish()

    def _finish(self) -> None:
        if self._writer is not None:
            self._writer.finish(self._writer.leading)
