"""The cameras of a LeRobot export. Video packets and JPEG bytes are copied, depth becomes TIFF and the rest PNG."""

import io
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image

from rolloutstore.indices import Indices
from rolloutstore.media.jpeg import JpegRows
from rolloutstore.media.mp4 import Mp4Writer
from rolloutstore.media.video import VideoRows
from rolloutstore.robots.features import depth_info
from rolloutstore.robots.recorded import Feature, depth_unit, in_unit, is_depth
from rolloutstore.robots.stats import FeatureStats
from rolloutstore.robots.view import StoreView

VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
CHUNK_FILES = 1000
VIDEO_MB = 200
# LeRobot compares float32 times to within 0.1 ms, which they no longer resolve much later than this.
_VIDEO_SECONDS = 480


def numbered(file: int) -> dict[str, int]:
    return {"chunk_index": file // CHUNK_FILES, "file_index": file % CHUNK_FILES}


def as_exported(view: StoreView, key: str, stats: FeatureStats) -> None:
    """Changes a camera's description, and the unit of its statistics, to what its files will hold."""
    feature, (name,) = view.features[key], view.columns[key]
    if is_depth(feature):
        unit = view.unit_of(key)
        stats |= {own: in_unit(row, depth_unit(feature) or unit, unit) for own, row in stats.items() if own != "count"}
        view.features[key] = _plain(feature, "image") | {"info": depth_info(unit)}
        return
    column = view.snapshot.column(name)
    stored = (column.video(position, 0, length) for position, length in enumerate(view.snapshot.lengths.tolist()))
    is_video = column.column.shape[2:] == (3,) and all(map(_plays_as_its_rows, stored))
    if is_video or feature["dtype"] == "video":
        view.features[key] = _plain(feature, "video" if is_video else "image")


def _plays_as_its_rows(rows: VideoRows | None) -> bool:
    """LeRobot shows step k the k-th frame, so rows that skip or repeat frames cannot keep their packets."""
    return rows is not None and not rows.is_swapped and bool((np.diff(rows.track.positions[rows.packets]) == 1).all())


def _plain(feature: Feature, dtype: str) -> Feature:
    return {"dtype": dtype, "shape": feature["shape"], "names": feature["names"]}


def image_cells(view: StoreView, key: str, position: int, steps: Indices) -> list[dict[str, Any]]:
    (name,), has_depth = view.columns[key], is_depth(view.features[key])
    first = view.offset(name) + int(steps[0])
    rows = view.snapshot.column(name).encoded(position, first, first + len(steps))
    if isinstance(rows, JpegRows) and not rows.is_swapped and rows.shape[3:] == (3,):
        return [{"bytes": data} for data in rows.files(0, len(rows))]
    cells = []
    for planes in view.frames(key, np.full(len(steps), position), steps, cached=False):
        file, pixels = io.BytesIO(), planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
        if has_depth:
            pixels = pixels if pixels.dtype == np.uint16 else pixels.astype(np.float32)
            Image.fromarray(pixels).save(file, "TIFF", compression="tiff_adobe_deflate")
        else:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1)
        cells.append({"bytes": file.getvalue()})
    return cells


class VideoFiles:
    """One camera's mp4 files, which episodes share for as long as their streams are alike."""

    def __init__(self, root: Path, key: str, view: StoreView) -> None:
        self._root, self._key, self._view = root, key, view
        self._rate = Fraction(view.fps).limit_denominator(1001)
        self._writer: Mp4Writer | None = None
        self._number, self._frames = -1, 0
        (self._name,), self.info = view.columns[key], dict[str, Any]()

    def add(self, position: int) -> dict[str, Any]:
        """Returns the episode's columns for this camera."""
        rows, writer = self._rows(position), self._writer
        is_long = (self._frames + len(rows)) / self._rate > _VIDEO_SECONDS
        if writer is None or is_long or writer.size >= VIDEO_MB << 20 or not writer.fits(rows):
            writer = self._next_file()
        first = writer.append(rows)
        self._frames = first + len(rows)
        height, width, channels = rows.shape[1:]
        about: dict[str, Any] = {"height": height, "width": width, "channels": channels, "fps": self._view.fps}
        about |= {"codec": rows.stream.format, "pix_fmt": rows.stream.pixels}
        plain = {"has_audio": False, "is_depth_map": False}
        self.info = self.info or {f"video.{name}": value for name, value in about.items()} | plain
        times = {"from_timestamp": float(first / self._rate), "to_timestamp": float(self._frames / self._rate)}
        return {f"videos/{self._key}/{name}": value for name, value in (numbered(self._number) | times).items()}

    def _rows(self, position: int) -> VideoRows:
        view, start = self._view, self._view.offset(self._name)
        rows = view.snapshot.column(self._name).video(position, start, start + int(view.lengths[position]))
        assert isinstance(rows, VideoRows)
        return rows

    def _next_file(self) -> Mp4Writer:
        self.finish()
        self._number += 1
        path = self._root / VIDEO_PATH.format(video_key=self._key, **numbered(self._number))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = Mp4Writer(path, self._rate)
        return self._writer

    def finish(self) -> None:
        if self._writer is not None:
            self._writer.finish()
