"""From a video decoder's frames to RGB: by FFmpeg, or as planes for the kernel, which gives the very same pixels."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.kernel import frames
from rolloutstore.kernel.frames import FrameGroup, Matrix
from rolloutstore.kernel.source import COPY
from rolloutstore.media.encoded import Pixels, library

# FFmpeg's numbers.
BT601, UNSPECIFIED, LIMITED_RANGE, FULL_RANGE = 6, 2, 1, 2
# For each of its colour spaces: red from V, blue from U, and green from U and from V, times 2 ** 16.
_BT601_FACTORS = 104597, 132201, -25675, -53279
_FACTORS = {
    1: (117489, 138438, -13975, -34925),
    4: (104448, 132798, -24759, -53109),
    7: (117579, 136230, -16907, -35559),
    9: (110013, 140363, -12277, -42626),
}
_IN_PLANES = {"rgb48le": "gbrp16le", "rgba64le": "gbrap16le"}  # PyAV gives the same array for both


@cache
def _pyav_version() -> tuple[int, ...]:
    return tuple(map(int, library("av").__version__.split(".")[:2]))


class Reformatter:
    """FFmpeg's conversions, alike under every PyAV. It has no threads, so a forked child can use it."""

    def __init__(self) -> None:
        self._reformat = library("av.video.reformatter").VideoReformatter().reformat

    def pixels(self, frame: Any, name: str) -> NDArray[Any]:
        """`name` is that of an RGB or grey format."""
        # FFmpeg 8 overflows on its way to 16-bit RGB: at odd widths, and as PyAV 16.0 to 17.0 has it, at all widths.
        if name in _IN_PLANES and (frame.width % 2 or (16, 0) <= _pyav_version() <= (17, 0)):
            name = _IN_PLANES[name]
        pixels: NDArray[Any] = self.converted(frame, name, FULL_RANGE).to_ndarray()
        return pixels

    def converted(self, frame: Any, name: str, colour_range: int) -> Any:
        """A result in YUV is BT.601."""
        if frame.format.name == name:
            return frame
        if _pyav_version() >= (17, 0):
            tags = {"dst_colorspace": "ITU601", "dst_color_range": colour_range} if name.startswith("yuv") else {}
            return self._reformat(frame, format=name, threads=1, **tags)
        is_full = frame.color_range == FULL_RANGE or frame.format.name.startswith(("yuvj", "gray"))
        # Older ones take every frame for BT.601 of limited range, unless they are given two spaces that differ.
        space = frame.colorspace if frame.colorspace in _FACTORS else UNSPECIFIED
        ranges = {"src_color_range": FULL_RANGE if is_full else LIMITED_RANGE, "dst_color_range": colour_range}
        return self._reformat(frame, format=name, src_colorspace=space, dst_colorspace=BT601, **ranges)


def matrix_of(frame: Any, is_swapped: bool) -> Matrix | None:
    """None unless the kernel turns this frame's planes into FFmpeg's pixels."""
    if frame.height % 2 or frame.width % 2 or frame.interlaced_frame:
        return None
    return _checked_matrix(frame.format.name, frame.colorspace, frame.color_range, is_swapped)


@cache
def _checked_matrix(name: str, space: int, colour_range: int, is_swapped: bool) -> Matrix | None:
    """The kernel rounds as FFmpeg does on x86. Whether this FFmpeg does so too is tried on a frame of noise."""
    if name not in ("yuv420p", "yuvj420p"):
        return None
    is_full = name == "yuvj420p" or colour_range == FULL_RANGE
    factors: tuple[int, ...] = _FACTORS.get(space, _BT601_FACTORS)
    factors = (1 << 16, *(int(n * 224 / 255) for n in factors)) if is_full else ((255 << 16) // 219, *factors)
    luma, red, blue, green_from_u, green_from_v = ((factor + 4) >> 3 for factor in factors)
    chroma = blue, green_from_u, green_from_v, red
    matrix = Matrix(0 if is_full else 8 * 16, luma, *(chroma[::-1] if is_swapped else chroma))
    frame = library("av").VideoFrame.from_ndarray(np.random.default_rng(0).integers(0, 256, (96, 64), np.uint8), name)
    frame.colorspace, frame.color_range = space, colour_range
    truth = Reformatter().pixels(frame, "bgr24" if is_swapped else "rgb24")
    group, ours, zero = FrameGroup(1, truth.size, matrix), np.empty((1, truth.size), np.uint8), np.zeros(1, np.int64)
    copy_planes(frame, is_swapped, group.add(0))
    frames.serve(group.frames, truth.shape, zero, zero, ours, COPY)
    return matrix if np.array_equal(ours.reshape(truth.shape), truth) else None


def copy_planes(frame: Any, is_swapped: bool, out: Pixels) -> None:
    """Without the padding of their lines. Exchanging U and V, and their factors, exchanges red and blue."""
    (luma, u, v), start = frame.planes, 0
    for plane in (luma, v, u) if is_swapped else (luma, u, v):
        shape = plane.height, plane.width
        lines = np.ndarray(shape, np.uint8, plane, 0, (plane.line_size, 1))
        np.ndarray(shape, np.uint8, out, start)[...] = lines
        start += lines.size
