"""The pixels of ROS's `Image` and `CompressedImage`, and the points of its `PointCloud2`."""

import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import Column
from rolloutstore.ingest.rows import FrameRows, RaggedRows, blaming

from ..containers.pictures import decoded_rows, image_rows

Read = Callable[[int], Any]  # gives a topic's message by its number
_POINT_DTYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), 1))
_YUV_ORDERS = {"yuv422": "uyvy", "uyvy": "uyvy", "yuv422_yuy2": "yuyv", "yuyv": "yuyv", "yuy2": "yuyv"}
_DEPTH_HEADER = 12


def _samples(message: Any, dtype: str, channels: int, height: int = 0) -> NDArray[Any]:
    """A row has `step` bytes, which may be more than its pixels take."""
    kind = np.dtype(dtype).newbyteorder(">" if message.is_bigendian else "<")
    height, size = height or message.height, message.width * channels * kind.itemsize
    step = max(message.step, size)
    if len(message.data) < step * (height - 1) + size:
        raise SourceError(f"its {len(message.data):,} bytes are too few for {message.height}×{message.width} pixels.")
    strides = (step, channels * kind.itemsize, kind.itemsize)
    return np.ndarray((height, message.width, channels), kind, message.data, strides=strides).astype(dtype)


def pixels_of(message: Any) -> NDArray[Any]:
    """RGB, or (H, W) for grey and depth."""
    encoding = message.encoding.lower()
    if found := re.fullmatch(r"(rgba?|bgra?|mono)(8|16)", encoding):
        pixels = _samples(message, f"u{int(found[2]) // 8}", 1 if found[1] == "mono" else len(found[1]))
        return pixels[..., 0] if found[1] == "mono" else pixels[..., :3] if "rgb" in found[1] else pixels[..., 2::-1]
    if found := re.fullmatch(r"(8|16|32|64)([usf])c(\d*)", encoding):
        pixels = _samples(message, f"{found[2].replace('s', 'i')}{int(found[1]) // 8}", int(found[3] or 1))
        return pixels[..., 0] if pixels.shape[2] == 1 else pixels
    if found := re.fullmatch(r"bayer_(rggb|bggr|gbrg|grbg)(8|16)", encoding):
        return _demosaiced(_samples(message, f"u{int(found[2]) // 8}", 1)[..., 0], found[1])
    if order := _YUV_ORDERS.get(encoding):
        pairs = _samples(message, "u1", 2)
        colours = pairs[..., order.index("u")]
        return _from_yuv(pairs[..., order.index("y")], colours[:, ::2].repeat(2, 1), colours[:, 1::2].repeat(2, 1))
    if encoding in ("nv12", "nv21"):
        planes = _samples(message, "u1", 1, message.height * 3 // 2)[..., 0]
        chroma = [planes[message.height :, at::2].repeat(2, 0).repeat(2, 1) for at in (0, 1)]
        return _from_yuv(planes[: message.height], *chroma[:: 1 if encoding == "nv12" else -1])
    raise SourceError(f"its images have the encoding {message.encoding!r}, which is not read.")


def _from_yuv(luma: NDArray[Any], u: NDArray[Any], v: NDArray[Any]) -> NDArray[np.uint8]:
    """BT.601 with limited range, as OpenCV and so `cv_bridge` have it."""
    y, u, v = 1.164 * (luma.clip(16) - np.float32(16)), u - np.float32(128), v - np.float32(128)
    channels = np.stack([y + 1.596 * v, y - 0.391 * u - 0.813 * v, y + 2.018 * u], axis=-1)
    return np.asarray(np.rint(channels).clip(0, 255), np.uint8)


def _demosaiced(mosaic: NDArray[Any], pattern: str) -> NDArray[Any]:
    """Each pixel keeps the colour that it measured, and gets the others as the mean of its neighbours."""
    height, width = mosaic.shape
    colours = np.tile(np.array(list(pattern)).reshape(2, 2), (height // 2 + 1, width // 2 + 1))[:height, :width]

    def around(plane: NDArray[Any]) -> Any:
        padded = np.pad(plane.astype(np.int32), 1)
        rows = padded[:-2] + padded[1:-1] + padded[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    masks = [colours == colour for colour in "rgb"]
    planes = [np.where(own, mosaic, np.rint(around(mosaic * own) / around(own).clip(1))) for own in masks]
    return np.stack(planes, axis=-1).astype(mosaic.dtype)


def images(count: int, read: Read, place: str) -> FrameRows:
    first = pixels_of(read(0))
    return decoded_rows(count, lambda row: pixels_of(read(row)), lambda row: f"{place}, message {row}", first)


def compressed_images(count: int, read: Read, place: str) -> FrameRows:
    """`compressedDepth` is a header and a PNG. Of depth in floats, that holds the inverse."""
    first = read(0)
    if re.search(r"(?i)rvl|h\.?26[45]|hevc|av1|vp[89]", first.format):
        raise SourceError(f"its images have the format {first.format!r}, which is not read.")
    skipped = _DEPTH_HEADER if first.data[_DEPTH_HEADER : _DEPTH_HEADER + 4].tobytes() == b"\x89PNG" else 0
    frames = image_rows(count, lambda row: read(row).data[skipped:].tobytes(), lambda row: f"{place}, message {row}")
    if not (skipped and first.format.startswith("32F")):
        return frames

    def depths(start: int, stop: int) -> NDArray[Any]:
        scales = np.array([struct.unpack_from("<4xff", read(row).data) for row in range(start, stop)], np.float32)
        inverse = frames[start:stop]
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(inverse, scales[:, 0, None, None] / (inverse - scales[:, 1, None, None]), np.float32("nan"))

    return FrameRows(frames.shape, np.float32, depths)


def _points_of(message: Any) -> dict[str, NDArray[Any]]:
    """Each field has a row for each point. `x`, `y` and `z` are one field, and a packed colour is three bytes."""
    shape, columns = (message.height, message.width), {}
    strides = (max(message.row_step, message.width * message.point_step), message.point_step)
    if message.height and len(message.data) < strides[0] * (message.height - 1) + message.width * message.point_step:
        raise SourceError(f"its {len(message.data):,} bytes are too few for {message.height * message.width:,} points.")
    for field in (field for field in message.fields if field.name != "_"):  # PCL calls its padding so
        is_colour, count = field.name in ("rgb", "rgba") and field.datatype in (5, 6, 7), max(1, field.count)
        dtype = np.dtype("u4" if is_colour else _POINT_DTYPES[field.datatype])
        stored = dtype.newbyteorder(">" if message.is_bigendian else "<")
        values = np.zeros((0, count), dtype)
        if 0 not in shape:
            view = np.ndarray((*shape, count), stored, message.data, field.offset, (*strides, dtype.itemsize))
            values = view.reshape(-1, count).astype(dtype)
        if is_colour:
            values = (values >> np.array([16, 8, 0, 24][: len(field.name)], np.uint32)).astype(np.uint8)
        columns[field.name] = values[:, 0] if values.shape[1] == 1 else values
    if {"x", "y", "z"} <= columns.keys():
        columns = {"xyz": np.stack([columns.pop(axis) for axis in "xyz"], axis=1), **columns}
    return columns


def clouds(count: int, read: Read, place: str) -> dict[str, RaggedRows]:
    """An empty cloud may have no fields."""
    items = _items_of(next(filter(None, (_points_of(read(row)) for row in range(count))), {}))
    points = max(own.width * own.height for own in map(read, (0, count // 2, count - 1)))

    def field(name: str, item: Column) -> RaggedRows:
        def row(at: int) -> NDArray[Any]:
            with blaming(f"{place}, message {at}"):
                message = read(at)
                found = _points_of(message)
                if not message.width * message.height:
                    return np.zeros((0, *item.shape), item.dtype)
                if _items_of(found) != items:
                    raise SourceError("its points have other fields than those of the first cloud.")
            return found[name]

        return RaggedRows(count, item, row, points * item.row_bytes)

    return {name: field(name, item) for name, item in items.items()}


def _items_of(points: dict[str, NDArray[Any]]) -> dict[str, Column]:
    return {name: Column(values.dtype, values.shape[1:]) for name, values in points.items()}
