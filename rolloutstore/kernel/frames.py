"""Decoded JPEG and video frames, in the one form in which the kernel serves them and the frame cache keeps them.

A frame is a header, and then either the column's row as it is, or a video decoder's planes: luma, and U and V at half
its height and width. Planes take half the room of RGB.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from rolloutstore.indices import Flags, Indices, as_indices
from rolloutstore.kernel import backend, twin
from rolloutstore.kernel.source import Conversion

Bytes = NDArray[np.uint8]
HEADER_BYTES = 64
# The checksum covers all that follows it. It and the key are set only for the cache.
_HEADER = np.dtype([("checksum", "<u4"), ("is_yuv", "<u4"), ("key", "<i8"), ("matrix", "<i2", 6)])
_GROUP_BYTES = 1 << 22  # small enough to stay in a CPU's cache until it is served


class Matrix(NamedTuple):
    """From planes to RGB. `black` is 8 times luma's value for it, and the others are factors times 2 ** 13."""

    black: int
    luma: int
    blue_from_u: int
    green_from_u: int
    green_from_v: int
    red_from_v: int


class FrameGroup:
    """Room for some frames of one form: planes if there is a `matrix`. Clearing `rows` frees the room again."""

    def __init__(self, most: int, row_bytes: int, matrix: Matrix | None = None) -> None:
        size = HEADER_BYTES + (row_bytes if matrix is None else row_bytes // 2)
        self._room = np.empty((max(1, min(most, _GROUP_BYTES // size)), size), np.uint8)
        header = np.array([(0, matrix is not None, 0, matrix or (0,) * 6)], _HEADER).tobytes()
        self._room[:, :HEADER_BYTES] = np.frombuffer(header.ljust(HEADER_BYTES, b"\0"), np.uint8)
        self.matrix = matrix
        self.rows: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self.rows) == len(self._room)

    @property
    def frames(self) -> Bytes:
        """[frames, bytes]"""
        return self._room[: len(self.rows)]

    def add(self, row: int) -> Bytes:
        """Returns the bytes for the caller to fill."""
        self.rows.append(row)
        pixels: Bytes = self._room[len(self.rows) - 1, HEADER_BYTES:]
        return pixels


def seal(frames: Bytes, keys: Indices) -> None:
    """Gives each frame its key and checksum."""
    headers = frames[:, : _HEADER.itemsize].view(_HEADER)[:, 0]
    headers["key"] = keys
    headers["checksum"] = list(map(backend.native.frame_checksum if backend.is_native else _checksum, frames))


def serve(
    data: Bytes,
    shape: tuple[int, ...],
    offsets: Indices,
    places: Indices,
    out: NDArray[Any],
    conversion: Conversion,
    keys: Indices | None = None,
) -> Flags:
    """Converts the frame at each offset of `data`, which is a row of this shape, into `out[places[i]]`.

    With `keys`, a frame must have its key and pass its checksum. Returns which were served.
    """
    sides, served = (*shape, 1)[:3], np.zeros(len(offsets), bool)
    if backend.is_native:
        given = b"" if keys is None else as_indices(keys)
        where = as_indices(offsets), as_indices(places)
        backend.native.serve_frames(data, sides, *where, given, out, len(out), conversion, served)
        return served
    for at, row in _rows_at(data.reshape(-1), sides, offsets.tolist(), keys):
        twin.put(row.reshape(1, -1), out.view(np.uint8), places[at : at + 1], conversion)
        served[at] = True
    return served


def _rows_at(data: Bytes, sides: Any, offsets: Iterable[int], keys: Indices | None) -> Iterator[tuple[int, Bytes]]:
    height, width, channels = sides
    for at, offset in enumerate(offsets):
        if not 0 <= offset <= len(data) - HEADER_BYTES:
            continue
        (header,) = data[offset : offset + _HEADER.itemsize].view(_HEADER)
        size = HEADER_BYTES + height * width * channels // (2 if header["is_yuv"] else 1)
        frame = data[offset : offset + size]
        if len(frame) < size or (
            keys is not None and (header["key"], header["checksum"]) != (keys[at], _checksum(frame))
        ):
            continue
        pixels = frame[HEADER_BYTES:]
        yield at, _rgb_of(pixels, height, width, Matrix(*header["matrix"].tolist())) if header["is_yuv"] else pixels


def _checksum(frame: Bytes) -> int:
    data, third = frame[4:].tobytes(), (len(frame) - 4) // 24 * 8
    parts = data[:third], data[third : 2 * third], data[2 * third :]
    return int(google_crc32c.value(np.array(list(map(google_crc32c.value, parts)), "<u4").tobytes()))


def _rgb_of(planes: Bytes, height: int, width: int, matrix: Matrix) -> Bytes:
    luma, chroma = np.split(planes.astype(np.int32) * 8, [height * width])
    grey = (luma.reshape(height, width) - matrix.black) * matrix.luma >> 16
    u, v = (chroma.reshape(2, height // 2, width // 2) - 8 * 128).repeat(2, axis=1).repeat(2, axis=2)
    green = (u * matrix.green_from_u >> 16) + (v * matrix.green_from_v >> 16)
    more = np.stack([v * matrix.red_from_v >> 16, green, u * matrix.blue_from_u >> 16], axis=-1)
    rgb: Bytes = np.clip(grey[..., None] + more, 0, 255).astype(np.uint8)
    return rgb
