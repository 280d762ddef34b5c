"""Which rows are pictures, and how they are resized. Converting, saving and reading all resize alike."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # height and width

_DEPTH_OR_LABELS = re.compile("depth|disparity|seg|mask|label|semantic|instance", re.IGNORECASE)
_NOT_PIXELS = re.compile("embed|feature|token|latent|attention|(?<![a-z])action", re.IGNORECASE)


def is_picture(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Of one row. Bytes in two or three axes are pictures; other numbers only if too many for a small matrix."""
    least = 4 if dtype in (np.uint8, np.uint16) else 8 if len(shape) == 3 else 32
    return len(shape) in (2, 3) and None not in shape and dtype.kind in "uif" and sorted(shape)[-2] >= least


def can_be_resized(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    return is_picture(np.dtype(np.uint8) if dtype.kind == "b" else dtype, shape)


def holds_depth_or_labels(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether a blend of two pixels would be a value that was never recorded, such as a class between 1 and 9."""
    if dtype == np.uint16 and _channels(shape) == 1:
        return True
    return bool(_DEPTH_OR_LABELS.search(name)) and not _NOT_PIXELS.search(name)


def is_resized_unasked(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether `resize=(h, w)` applies. Other matrices may be embeddings, so they have to be named."""
    if not can_be_resized(dtype, shape) or _channels(shape) > 4 or _NOT_PIXELS.search(name):
        return False
    return dtype == np.uint8 or holds_depth_or_labels(name, dtype, shape)


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Height, width and channels."""
    return (*shape[1:], shape[0]) if has_channels_first(shape) else (*shape, 1)[:3]


def _channels(shape: tuple[int, ...]) -> int:
    return sides_of(shape)[-1]


def has_channels_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] > 4 and shape[0] < min(shape[1:])


def as_planes(rows: NDArray[Any], channels_first: bool) -> NDArray[Any]:
    """A view of pictures as [rows, channels, height, width]."""
    return rows[:, None] if rows.ndim == 3 else rows if channels_first else rows.transpose(0, 3, 1, 2)


def resized_shape(shape: tuple[int, ...], size: Size) -> tuple[int, ...]:
    return (shape[0], *size) if has_channels_first(shape) else (*size, *shape[2:])


def is_blended(name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether resizing blends pixels. If not, it takes the nearest one."""
    return (dtype.kind == "f" or dtype in (np.uint8, np.uint16)) and not holds_depth_or_labels(name, dtype, shape)


def resized_column(name: str, rows: NDArray[Any], size: Size) -> NDArray[Any]:
    """By the filter that suits the column."""
    return (resized if is_blended(name, rows.dtype, rows.shape[1:]) else resized_to_nearest)(rows, size)


def resized_to_nearest(rows: NDArray[Any], size: Size) -> NDArray[Any]:
    first = 2 if has_channels_first(rows.shape[1:]) else 1
    for axis, side in enumerate(size, first):
        centres = (2 * np.arange(side) + 1) * rows.shape[axis] // (2 * side)
        rows = rows.take(centres, axis)
    return rows


def resized(rows: NDArray[Any], size: Size) -> NDArray[Any]:
    """Pictures at (height, width), by Pillow's antialiased bilinear filter. The axes keep their order."""
    from PIL import Image  # slow to import, and few programs resize

    shape = resized_shape(rows.shape[1:], size)
    if shape == rows.shape[1:]:
        return rows
    out = np.empty((len(rows), *shape), rows.dtype)
    if rows.dtype == np.uint8 and rows.shape[3:] == (3,):
        for frame, result in zip(rows, out, strict=True):  # Pillow is quicker with all three colours at once
            result[...] = np.asarray(Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR))
        return out
    planes, target = (as_planes(array, has_channels_first(rows.shape[1:])) for array in (rows, out))
    for index in np.ndindex(planes.shape[:2]):
        target[index] = resized_plane(planes[index], size)
    return out


def resized_plane(
    plane: NDArray[Any], size: Size, box: tuple[float, float, float, float] | None = None
) -> NDArray[Any]:
    """As `resized`, for one channel, or for the part of it that `box` gives as left, top, right and bottom."""
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane, None if plane.dtype == np.uint8 else np.float32))
    result = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR, box))
    return (np.rint(result) if plane.dtype == np.uint16 else result).astype(plane.dtype, copy=False)


def block_means(frames: NDArray[np.uint8]) -> NDArray[np.float32]:
    """For each frame, the mean of every block of 16×16 pixels, which a lossy codec changes little."""
    from PIL import Image

    return np.array([np.asarray(Image.fromarray(np.squeeze(frame)).reduce(16)).ravel() for frame in frames], np.float32)
