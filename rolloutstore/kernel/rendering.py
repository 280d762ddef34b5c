"""How a gather crops, resizes and jitters pictures, and the twin of the C that does it."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore import pictures

# The same as in c/kernel.h.
MAX_SIDE, MAX_CHANNELS, MAX_FACTOR = 1 << 20, 1 << 12, 7
NO_JITTER = (1, 1, 1, 0)
_WHITE, _GREY_SHARES = 255 * 16, (9798, 19235, 3735)


class Rendering(NamedTuple):
    """A view is a box of the stored picture (top, left, height, width) and then a jitter (brightness, contrast,
    saturation, hue). Where the box leaves the picture, the edge is repeated. Only blended RGB is jittered."""

    stored: tuple[int, int, int]  # height, width and channels
    item: int  # bytes in a number
    is_planar: bool  # whether the channels come first
    blends: bool  # by Pillow's bilinear filter. Otherwise it takes the nearest pixel
    size: pictures.Size  # of the served picture
    place: tuple[int, int, int, int]  # the box of it that the view fills. The rest is 0
    views: NDArray[np.float32]  # [windows, 8]. Each window has equally many rows

    @property
    def suits_the_kernel(self) -> bool:
        is_small = max(*self.stored[:2], *self.size) <= MAX_SIDE and self.stored[2] <= MAX_CHANNELS
        return is_small and (self.item == 1 or not self.blends)


def rendered(picture: NDArray[Any], rendering: Rendering, view: NDArray[np.float32]) -> NDArray[Any]:
    """One picture of any dtype, with its channels where they were."""
    height, width, channels = rendering.stored
    shape = (channels, height, width) if rendering.is_planar else (height, width, channels)
    planes = pictures.as_planes(picture.reshape(1, *shape), rendering.is_planar)[0]
    (top, left, *size), box, jitter = rendering.place, view[:4].tolist(), view[4:].tolist()
    planes = (_blended if rendering.blends else _nearest)(planes, box, (size[0], size[1]))
    if rendering.blends and channels == 3 and tuple(jitter) != NO_JITTER:
        planes = _jittered(planes, *jitter)
    out = np.zeros((channels, *rendering.size), picture.dtype)
    out[:, top : top + size[0], left : left + size[1]] = planes
    return np.ascontiguousarray(out if rendering.is_planar else out.transpose(1, 2, 0))


def _nearest(planes: NDArray[Any], box: list[float], size: pictures.Size) -> NDArray[Any]:
    for axis, side in enumerate(size):
        centres = box[axis] + (2 * np.arange(side) + 1) * box[axis + 2] / (2 * side)
        planes = planes.take(np.floor(centres).astype(np.int64), axis + 1, mode="clip")
    return planes


def _blended(planes: NDArray[Any], box: list[float], size: pictures.Size) -> NDArray[Any]:
    top, left, height, width = box
    ends = top + height - planes.shape[1], left + width - planes.shape[2]
    above, before, below, after = (max(0, math.ceil(outside)) for outside in (-top, -left, *ends))
    top, left = top + above, left + before
    padded = np.pad(planes, [(0, 0), (above, below), (before, after)], "edge")
    padded = padded if padded.dtype == np.uint8 else padded.astype(np.float32)
    # Always across first. Pillow 13 goes down first for some tall pictures, which rounds otherwise.
    rows = padded.shape[1]
    narrow = (pictures.resized_plane(plane, (rows, size[1]), (left, 0, left + width, rows)) for plane in padded)
    result = np.stack([pictures.resized_plane(plane, size, (0, top, size[1], top + height)) for plane in narrow])
    return np.rint(result) if planes.dtype == np.uint16 else result


def _product(values: Any, factor: Any) -> Any:
    return (values * factor >> 14) + 1 >> 1


def _jittered(planes: NDArray[Any], brightness: float, contrast: float, saturation: float, hue: float) -> NDArray[Any]:
    """In the integers of c/jitter.c, where a level is 16."""

    def away_from(grey: Any, factor: float) -> Any:
        return np.clip(grey + _product(8 * (rgb - grey), math.floor(factor * 4096 + 0.5)), 0, _WHITE)

    rgb, shares = planes.astype(np.int32) * 16, np.reshape(_GREY_SHARES, (3, 1, 1))
    rgb = away_from(0, brightness)
    rgb = away_from(int((rgb * shares).sum(dtype=np.int64)) // rgb[0].size + (1 << 14) >> 15, contrast)
    rgb = away_from(_product(rgb, shares).sum(axis=0), saturation)
    if turn := math.floor(hue * 32768 + 0.5):
        (red, green, blue), most, span = rgb, rgb.max(axis=0), np.ptp(rgb, axis=0)
        angle = np.select([most == red, most == green], [green - blue, 2 * span + blue - red], 4 * span + red - green)
        angle = (angle + _product(6 * span, turn)) % np.maximum(6 * span, 1)
        distances = np.abs(angle - np.reshape([0, 2, 4], (3, 1, 1)) * span)
        rgb = most - np.clip(np.minimum(distances, 6 * span - distances) - span, 0, span)
    levels: NDArray[Any] = (rgb >> 4).astype(np.uint8)
    return levels
