"""Frames that are a JPEG file each."""

import copy
import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from rolloutstore.indices import Indices
from rolloutstore.kernel.frames import FrameGroup
from rolloutstore.media.encoded import Blame, EncodedRows, MediaError, Pixels, Settings, library

DEFAULT_QUALITY = 90
_END = b"\xff\xd9"
_FILES_AT_ONCE = 64
# Warnings of libjpeg that cameras often cause, and that lose no pixel.
_HARMLESS = ("extraneous bytes", "Invalid SOS parameters", "unknown JFIF revision")


def is_jpeg(data: Any) -> bool:
    return bytes(data[:3]) == b"\xff\xd8\xff"


def encode_jpeg(frame: Pixels, quality: int = DEFAULT_QUALITY) -> bytes:
    pixels = np.ascontiguousarray(frame.reshape(*frame.shape[:2], -1))
    spaces = ("RGB", "420") if pixels.shape[2] == 3 else ("GRAY", "Gray")
    data: bytes = library("simplejpeg").encode_jpeg(pixels, quality, *spaces, fastdct=False)
    return data


class JpegRows(EncodedRows):
    """`read(row)` gives a file's bytes, which may be padded with zeros."""

    codec = "jpeg"
    _checking: tuple[int, Blame] | None = None

    def __init__(
        self,
        count: int,
        read: Callable[[int], bytes],
        row_shape: tuple[int, ...] | None = None,
        settings: Settings | None = None,
        is_loose: bool = False,
    ) -> None:
        super().__init__(count, row_shape or _shape_of(read(0), 0), settings or {})
        self._read, self.is_loose = read, is_loose

    @property
    def frame_bytes(self) -> int:
        return sum(map(len, self.files(len(self) // 2, len(self) // 2 + 1)))

    def taken(self, rows: Indices) -> "JpegRows":
        own = rows + self._first
        return JpegRows(len(own), lambda row: self._read(own.item(row)), self.shape[1:], self.settings, self.is_loose)

    def files(self, start: int, stop: int) -> list[bytes]:
        """Without padding. Each is whole, and has the rows' shape."""
        return [self._whole_file(self._first + row) for row in range(len(self))[start:stop]]

    def batches(self) -> Iterator[list[bytes]]:
        """All the files, a few at a time."""
        if self._checking:
            return self._checked_batches(*self._checking)
        return (self.files(start, start + _FILES_AT_ONCE) for start in range(0, len(self), _FILES_AT_ONCE))

    def decode(self, rows: Indices) -> Iterator[tuple[int, Pixels]]:
        buffer = np.empty(self.shape[1:], np.uint8)
        for place, row in enumerate((rows + self._first).tolist()):
            yield place, self._decode_into(buffer, self._whole_file(row), row)

    def groups(self, rows: Indices, with_passing: bool) -> Iterator[FrameGroup]:
        """As VideoRows.groups. These files were checked as they were stored, so no header is parsed twice."""
        group = FrameGroup(len(rows), math.prod(self.shape[1:]))
        for row in (rows + self._first).tolist():
            if group.is_full:
                yield group
                group.rows.clear()
            self._decode_into(group.add(row - self._first), self._read(row), row)
        yield group

    def checked(self, threads: int, blame: Blame) -> "JpegRows":
        """Other threads decode the files while they are copied, so each is read once."""
        other = copy.copy(self)
        other._checking = threads, blame  # noqa: SLF001
        return other

    def _checked_batches(self, threads: int, blame: Blame) -> Iterator[list[bytes]]:
        smallest = partial(library("simplejpeg").decode_jpeg, colorspace="GRAY", min_height=1, min_width=1)
        with blame(), ThreadPoolExecutor(threads) as pool:
            pending = deque[Future[Pixels]]()
            for start in range(0, len(self), _FILES_AT_ONCE):
                files = self.files(start, start + _FILES_AT_ONCE)
                rows = enumerate(files, self._first + start)
                pending += [pool.submit(_decoded, smallest, data, row) for row, data in rows]
                yield files
                while len(pending) > (_FILES_AT_ONCE if start + _FILES_AT_ONCE < len(self) else 0):
                    pending.popleft().result()

    def _decode_into(self, buffer: Pixels, data: bytes, row: int) -> Pixels:
        space = "GRAY" if self.is_grey else "BGR" if self.is_swapped else "RGB"
        frame = _decoded(partial(library("simplejpeg").decode_jpeg, colorspace=space, buffer=buffer), data, row)
        if frame.shape[:2] != self.shape[1:3]:
            raise MediaError(f"frame {row} has another shape than the others, {self.shape[1:]}")
        return frame

    def _whole_file(self, row: int) -> bytes:
        shape = _shape_of(data := self._read(row), row)
        if shape[:2] != self.shape[1:3] or (self.is_grey and len(shape) == 3):
            raise MediaError(f"frame {row} has the shape {shape}, and the others {self.shape[1:]}")
        if data.endswith(_END):
            return data
        # The marker that starts a scan comes after any thumbnail, which has an end of its own.
        end = data.rfind(_END)
        if end < data.rfind(b"\xff\xda"):
            raise MediaError(f"the JPEG of frame {row} is cut off")
        return data if data[end + 2 :].strip(b"\0") else data[: end + 2]


def _shape_of(data: bytes, row: int) -> tuple[int, ...]:
    try:
        height, width, space, _ = library("simplejpeg").decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError, IndexError) as error:
        raise MediaError(f"frame {row} is no readable JPEG ({error})") from None
    if space in ("CMYK", "YCCK"):
        raise MediaError(f"frame {row} is a {space} JPEG, not an RGB or grey one")
    return (height, width) if space == "Gray" else (height, width, 3)


def _decoded(decode: Callable[..., Pixels], data: bytes, row: int, strict: bool = True) -> Pixels:
    try:
        return decode(data, strict=strict)
    except ValueError as error:
        if strict and any(warning in str(error) for warning in _HARMLESS):
            return _decoded(decode, data, row, False)
        raise MediaError(f"the JPEG of frame {row} cannot be decoded ({error})") from None
