"""`resize` and `gray`, for the columns whose rows are pictures."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rolloutstore.ingest.protocol import Reading, SourceEpisode
from rolloutstore.ingest.rows import Array, LazyRows, is_near, mapped

_LUMA = (0.299, 0.587, 0.114)


def with_pictures_changed(episode: SourceEpisode, reading: Reading) -> SourceEpisode:
    options = reading.options
    if not (options.resize or options.gray):
        return episode
    values, history, roles = dict(episode.values), dict(episode.history), reading.roles(episode.values)
    for key, value in episode.values.items():
        if not isinstance(value, np.ndarray | LazyRows) or roles.get(key) == "action" or not is_picture(value):
            continue
        if is_near(len(value), episode.length) or (key in roles and "/" not in key):
            change = partial(_changed, size=options.resize, gray=options.gray)
            values[key] = mapped(value, change)
            history |= {key: mapped(history[key], change)} if key in history else {}
            reading.pictures = True
            reading.guess(f"{key!r} holds pictures, so its rows become {values[key].shape[1:]}")  # type: ignore[union-attr]
    return replace(episode, values=values, history=history)


def is_picture(array: Array) -> bool:
    """Bytes in two or three axes are pictures; other numbers only if they are too large for a small matrix."""
    sides = sorted(array.shape[1:])[-2:]
    least = 4 if array.dtype in (np.uint8, np.uint16) else 8 if array.ndim == 4 else 32
    return array.ndim in (3, 4) and array.dtype.kind in "uif" and sides[0] >= least


def _changed(rows: NDArray[Any], size: list[int] | None, gray: bool) -> NDArray[Any]:
    channels_first = rows.ndim == 4 and rows.shape[3] > 4 and rows.shape[1] < min(rows.shape[2:])
    planes = rows[:, None] if rows.ndim == 3 else rows if channels_first else rows.transpose(0, 3, 1, 2)
    has_channels = rows.ndim == 4
    if gray and planes.shape[1] <= 4:
        planes, has_channels = _gray(planes)[:, None], False
    if size and list(planes.shape[2:]) != size:
        resized = np.empty((*planes.shape[:2], *size), planes.dtype)
        for index in np.ndindex(planes.shape[:2]):
            resized[index] = _resized(planes[index], size)
        planes = resized
    return planes[:, 0] if not has_channels else planes if channels_first else planes.transpose(0, 2, 3, 1)


def _gray(planes: NDArray[Any]) -> NDArray[Any]:
    if planes.shape[1] < 3:
        return planes[:, 0]
    if planes.dtype == np.uint8:  # in the fixed point of Pillow's convert("L")
        red, green, blue = (planes[:, channel].astype(np.uint32) for channel in range(3))
        return np.asarray((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16, np.uint8)
    luma: NDArray[Any] = np.tensordot(planes[:, :3].astype(np.float64), _LUMA, (1, 0))
    return np.asarray(luma if planes.dtype.kind == "f" else np.rint(luma), planes.dtype)


def _resized(plane: NDArray[Any], size: list[int]) -> NDArray[Any]:
    image = Image.fromarray(np.ascontiguousarray(plane, None if plane.dtype == np.uint8 else np.float32))
    result = np.asarray(image.resize((size[1], size[0]), Image.Resampling.BILINEAR))
    return result if plane.dtype.kind == "f" or plane.dtype == np.uint8 else np.rint(result)
