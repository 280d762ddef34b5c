"""Which columns can be drawn as pictures, and how their rows become RGB."""

import base64
import io
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rolloutstore.format.schema import Column
from rolloutstore.pictures import has_channels_first, is_picture
from rolloutstore.store.snapshot import Snapshot

Pixels = NDArray[np.uint8]

NAN_COLOUR = (255, 0, 255)
MAX_TILES = 64
_GAP_GREY = 96
_MIN_SIDE = 5  # MiniGrid sees 5 × 5 or 7 × 7 cells
_SAMPLE_FRAMES, _SAMPLE_BYTES = 64, 1 << 25
_USUAL_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_MAX_LABELS = 32  # integers below it are stretched, or class labels would all look black
_CLOUD_PIXELS, _SAMPLE_POINTS = 256, 2000
_LOW_COLOUR, _HIGH_COLOUR = np.array([60, 110, 255]), np.array([255, 235, 60])
_OVERSHOOT = 0.15  # of a reconstruction, past the range that it imitates


@dataclass(frozen=True)
class FrameLayout:
    """A row as `tiles` pictures of `channels` (1 or 3) each."""

    tiles: int
    height: int
    width: int
    channels: int
    channels_last: bool

    def split(self, row: NDArray[Any]) -> NDArray[Any]:
        """[tiles, height, width, channels]"""
        planes = np.moveaxis(row, -1, -3) if self.channels_last else row
        return np.moveaxis(planes.reshape(self.tiles, self.channels, self.height, self.width), 1, -1)


def frame_layout(column: Column) -> FrameLayout | None:
    """Three channels are RGB. Any other number is drawn as a grey tile each: four are rarely RGBA."""
    shape = column.in_array.shape
    if len(shape) == 2:
        return FrameLayout(1, shape[0], shape[1], 1, False) if min(shape) >= 8 else None
    if len(shape) < 3:
        return None
    first, middle, last = shape[-3:]
    is_feature_map = first > middle == last >= _MIN_SIDE  # more channels than cells on a side
    channels_last = not (has_channels_first(shape[-3:]) or is_feature_map)
    height, width, channels = (first, middle, last) if channels_last else (middle, last, first)
    if min(height, width) < _MIN_SIDE:
        return None
    per_tile = 3 if channels == 3 else 1
    return FrameLayout(math.prod(shape[:-3]) * channels // per_tile, height, width, per_tile, channels_last)


def is_camera(column: Column) -> bool:
    """A picture, a mask or a stack of them. A small matrix can be drawn too, but is better read as numbers."""
    dtype = np.dtype(np.uint8) if column.dtype == bool else column.dtype
    return frame_layout(column) is not None and is_picture(dtype, column.shape[-3:])


def columns_of(episode: Snapshot) -> dict[str, Column]:
    """Those that this one episode has. It may lack an added one."""
    return {name: column for name, column in episode.schema.visible.items() if episode.column(name).present[0]}


def image_columns(columns: Mapping[str, Column]) -> list[str]:
    """The names of a schema's pictures: the observation first, then colour before grey, and last point clouds."""
    layouts = {name: layout for name, column in columns.items() if (layout := frame_layout(column))}
    clouds = [name for name, column in columns.items() if _is_cloud(name, column)]
    return sorted(layouts, key=lambda name: (name != "obs", layouts[name].channels != 3)) + clouds


def _is_cloud(name: str, column: Column) -> bool:
    """`all/` holds the samples of a fast stream."""
    is_vectors = column.is_ragged and len(column.shape) == 2 and column.shape[1] >= 2
    return is_vectors and column.dtype.kind == "f" and not name.startswith("all/")


def spaced(count: int, most: int) -> list[int]:
    """At most `most` evenly spaced positions below `count`, with the first and the last."""
    positions: list[int] = np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
    return positions


class Film(ABC):
    """A drawable column of one episode. All of its frames are drawn to the same scale."""

    def __init__(self, episode: Snapshot, name: str) -> None:
        self._view = episode.column(name)
        self._count = int(episode.lengths[0]) + self._view.column.final

    def __len__(self) -> int:
        return self._count

    def frame(self, row: int) -> Pixels:
        return self.frames([row])[0]

    def frames(self, rows: Sequence[int]) -> list[Pixels]:
        return [self._drawn(row) for row in self._read(rows)]

    def _read(self, rows: Sequence[int]) -> NDArray[Any]:
        return self._view.read(np.array([0]), np.array(rows, np.int64))

    @abstractmethod
    def _drawn(self, row: NDArray[Any]) -> Pixels: ...

    @abstractmethod
    def legend(self) -> str:
        """What is not plain about how it is drawn."""


def film_of(episode: Snapshot, name: str) -> Film:
    return (_CloudFilm if episode.schema.columns[name].is_ragged else _PictureFilm)(episode, name)


class _CloudFilm(Film):
    """Points from above: x to the right, y up, and the highest point of each pixel from blue to yellow."""

    def __init__(self, episode: Snapshot, name: str) -> None:
        super().__init__(episode, name)
        clouds = self._read(spaced(self._count, _SAMPLE_FRAMES))
        sample = np.concatenate([_finite_points(cloud[:: 1 + len(cloud) // _SAMPLE_POINTS]) for cloud in clouds])
        # A few stray returns would shrink all the rest to a dot.
        low, high = np.quantile(sample, (0.005, 0.995), axis=0) if len(sample) else np.zeros((2, 3))
        side = 1.1 * (high - low)[:2].max() or 1.0
        self._sizes = np.array([side, side, high[2] - low[2] or 1.0])
        self._lows = (low + high - self._sizes) / 2

    def _drawn(self, row: NDArray[Any]) -> Pixels:
        shares = (_finite_points(row) - self._lows) / self._sizes
        shares = shares[((shares[:, :2] >= 0) & (shares[:, :2] < 1)).all(axis=1)]
        across, up = (shares[:, :2] * _CLOUD_PIXELS).astype(np.int64).T
        heights = np.full((_CLOUD_PIXELS, _CLOUD_PIXELS), -1.0)
        np.maximum.at(heights, (_CLOUD_PIXELS - 1 - up, across), shares[:, 2].clip(0, 1))
        colours = _LOW_COLOUR + heights[..., None] * (_HIGH_COLOUR - _LOW_COLOUR)
        return np.where(heights[..., None] < 0, 0, colours).astype(np.uint8)

    def legend(self) -> str:
        axes = zip("xyz"[: self._view.column.shape[1]], self._lows, self._sizes, strict=False)
        return "from above; " + ", ".join(f"{axis} {low:.3g} to {low + size:.3g}" for axis, low, size in axes)


def _finite_points(cloud: NDArray[Any]) -> NDArray[np.float64]:
    points = np.zeros((len(cloud), 3))
    points[:, : cloud.shape[1]] = cloud[:, :3]
    finite: NDArray[np.float64] = points[np.isfinite(points).all(axis=1)]
    return finite


class _PictureFilm(Film):
    def __init__(self, episode: Snapshot, name: str) -> None:
        super().__init__(episode, name)
        column = self._view.column
        layout = frame_layout(column)
        assert layout is not None
        self.layout = layout
        # One frame settles it for most cameras, whose video is slow to sample.
        if column.dtype == np.uint8 and self._view.read_run(0, 0, 1).max() >= _MAX_LABELS:
            self.black, self.white = 0.0, 255.0
        else:
            samples = min(_SAMPLE_FRAMES, max(2, _SAMPLE_BYTES // column.row_bytes))
            self.black, self.white = _display_range(self._read(spaced(self._count, samples)))

    def _drawn(self, row: NDArray[Any]) -> Pixels:
        tiles = self.layout.split(row)[:MAX_TILES]
        if tiles.dtype == np.uint8 and self.white == 255 and self.layout.channels == 3:
            return _mosaic(tiles)
        with np.errstate(all="ignore"):
            levels = (tiles.astype(np.float64) - self.black) * (255 / (self.white - self.black))
            pixels = np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8)
        pixels = np.repeat(pixels, 3 // self.layout.channels, axis=-1)
        pixels[np.isnan(tiles).any(axis=-1)] = NAN_COLOUR
        return _mosaic(pixels)

    def legend(self) -> str:
        notes = [] if (self.black, self.white) == (0, 255) else [f"black {self.black:.4g}, white {self.white:.4g}"]
        if self.layout.tiles > 1:
            shown = f"first {MAX_TILES} of " if self.layout.tiles > MAX_TILES else ""
            notes.append(f"{shown}{self.layout.tiles} {'frames' if self.layout.channels == 3 else 'channels'}")
        return "; ".join(notes)


def _display_range(sample: NDArray[Any]) -> tuple[float, float]:
    finite = sample[np.isfinite(sample)] if sample.dtype.kind == "f" else sample
    if not finite.size or sample.dtype == bool:
        return 0.0, 1.0
    low, high = float(finite.min()), float(finite.max())
    if sample.dtype.kind in "iu" and 0 <= low <= high <= 255:
        return 0.0, high if 0 < high < _MAX_LABELS else 255.0
    for black, white in _USUAL_RANGES:
        slack = _OVERSHOOT * (white - black)
        fills = high >= black + (white - black) / 4 and (black == 0 or low < 0)
        if fills and black - slack <= low and high <= white + slack:
            return black, white
    return (low, high) if low < high else (min(low, 0.0), max(high, 1.0))


def _mosaic(tiles: Pixels) -> Pixels:
    count, height, width, _ = tiles.shape
    across = math.ceil(math.sqrt(count))
    down = math.ceil(count / across)
    canvas = np.full((down * (height + 1) - 1, across * (width + 1) - 1, 3), _GAP_GREY, np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // across * (height + 1), index % across * (width + 1)
        canvas[top : top + height, left : left + width] = tile
    return canvas


def data_url(image: Image.Image, *, exact: bool = True) -> str:
    buffer, kind = io.BytesIO(), "png" if exact else "jpeg"
    image.save(buffer, kind, compress_level=1, quality=90)
    return f"data:image/{kind};base64," + base64.b64encode(buffer.getvalue()).decode()
