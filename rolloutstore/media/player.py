"""Videos whose packets a store cannot keep. FFmpeg plays them from the start, so any codec and its state work."""

import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.media.colours import Reformatter
from rolloutstore.media.demux import demuxing
from rolloutstore.media.encoded import MediaError
from rolloutstore.media.track import MP4_FORMATS

_MATROSKA, _MATROSKA_SEGMENT = b"\x1aE\xdf\xa3", b"\x18S\x80g"
_COVER_PICTURE = 0x400  # among a stream's dispositions


class FirstPicture(NamedTuple):
    shape: tuple[int, ...]
    can_keep: bool  # whether a store, which decodes packets to upright 8-bit RGB, would show the same


def tracks_of(source: Path | bytes) -> tuple[dict[int, str], bool]:
    """The title or number of each video track, and whether there is sound too."""
    with _opened(source) as file, demuxing(file) as (first, _):
        streams = first.container.streams
        shown = {at: each for at, each in enumerate(streams.video) if not int(each.disposition.value) & _COVER_PICTURE}
        titles = {at: each.metadata.get("title", "").lower() for at, each in shown.items()}
        if len(set(titles.values()) - {""}) < len(titles):
            titles = {at: str(at) for at in titles}
        return titles, bool(streams.audio)


def first_picture(source: Path | bytes, track: int = 0) -> FirstPicture:
    _check_whole(source)
    for video, frame in _frames(source, track):
        is_plain = _pixel_format(frame) == "rgb24" and _turn(frame) == _UPRIGHT
        can_keep = is_plain and video.codec_context.codec.canonical_name in MP4_FORMATS
        return FirstPicture((frame.height, frame.width), can_keep)
    raise MediaError("the video has no frames")


class PlayedVideo:
    """Reads like an array. Slices are quick in ascending order; one that goes back plays the video again."""

    def __init__(self, source: Path | bytes, track: int = 0) -> None:
        self._source, self._track = source, track
        times: list[Any] = []
        sizes = set()
        for video, frame in _frames(source, track):
            if not times:
                first = _pixels(frame)
                rate = video.average_rate or video.guessed_rate
            times.append(frame.time)
            sizes.add((frame.height, frame.width))
        if len(sizes) != 1:
            raise MediaError("the video's frames differ in size" if sizes else "the video has no frames")
        self.shape, self.dtype = (len(times), *first.shape), first.dtype
        self.fps = Fraction(rate.numerator, rate.denominator) if rate else None
        self.times = np.arange(len(times)) / float(self.fps or 1) if None in times else np.sort(times)
        self._playing: Iterator[tuple[Any, Any]] = iter(())
        self._next_row = len(times)

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(self.shape[0])
        if start < self._next_row:
            self._playing, self._next_row = _frames(self._source, self._track), 0
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for row in range(self._next_row, stop):
            _, frame = next(self._playing, (None, None))
            self._next_row = row + 1
            if frame is None:
                raise MediaError("the video was cut short while it was being read")
            if row >= start:
                out[row - start] = _pixels(frame)
        if stop == self.shape[0]:
            self._playing = iter(())  # closes the file
        return out


def _opened(source: Path | bytes) -> BinaryIO:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _check_whole(source: Path | bytes) -> None:
    """FFmpeg plays a file that is cut off between two frames as a shorter one. Its outer blocks state their sizes."""
    with _opened(source) as file:
        size, end = file.seek(0, io.SEEK_END), 0
        file.seek(0)
        start = file.read(4)
        block_bytes = {b"RIFF": _avi_block, _MATROSKA: _matroska_block}.get(start, _mp4_block)
        while end + 8 <= size and file.seek(end) == end and (block := block_bytes(file.read(16))):
            end += block
    if end > size + 1:  # an AVI block may lack its byte of padding
        raise MediaError(f"the video is cut off: it has {size:,} of {end:,} bytes")


def _mp4_block(header: bytes) -> int:
    """The bytes of the block that begins so, or 0 if it does not say. So for the next two."""
    size = int.from_bytes(header[:4], "big")
    return 0 if not header[4:8].isalnum() else int.from_bytes(header[8:16], "big") if size == 1 else size


def _avi_block(header: bytes) -> int:
    size = int.from_bytes(header[4:8], "little")
    return 8 + size + size % 2 if header.startswith(b"RIFF") and 0 < size < 0xFFFFFFFF else 0


def _matroska_block(header: bytes) -> int:
    if not header.startswith((_MATROSKA, _MATROSKA_SEGMENT)):
        return 0
    width = 9 - header[4].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(header[4 : 4 + width], "big") & unknown
    return 0 if size == unknown else 4 + width + size


def _frames(source: Path | bytes, track: int) -> Iterator[tuple[Any, Any]]:
    """Each of PyAV's frames, with its stream."""
    with _opened(source) as file, demuxing(file, track) as (video, packets):
        video.codec_context.thread_count = 1
        has_begun = False
        for number, packet in enumerate(packets):
            if packet.is_corrupt:
                raise MediaError(f"the video is cut off or damaged after {number} frames")
            has_begun |= packet.is_keyframe
            for frame in video.codec_context.decode(packet) if has_begun else ():
                if frame.is_corrupt:
                    raise MediaError(f"the video is damaged near frame {number}")
                yield video, frame
        for frame in video.codec_context.decode(None):
            frame.time_base = video.time_base
            yield video, frame


def _pixel_format(frame: Any) -> str:
    """The plain format that loses none of the frame's bits and channels."""
    components = frame.format.components
    is_deep = max(component.bits for component in components) > 8
    if is_deep and len(components) == 1 and not frame.format.is_bayer:
        return str(frame.format.name)  # depth keeps its numbers, which another format would scale
    if any(component.is_alpha for component in components):
        return "rgba64le" if is_deep else "rgba"
    return "rgb48le" if is_deep else "rgb24"


class _Turn(NamedTuple):
    """What a player does to a frame, in this order."""

    transpose: bool
    flip_rows: bool
    flip_columns: bool


_UPRIGHT = _Turn(False, False, False)


def _turn(frame: Any) -> _Turn:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _UPRIGHT
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a and b:
        raise MediaError("the video is to be shown at a slant. Encode it again with ffmpeg")
    return _Turn(True, b < 0, c < 0) if b else _Turn(False, d < 0, a < 0)


def _pixels(frame: Any) -> NDArray[Any]:
    name = _pixel_format(frame)
    if name.startswith("gray") and not name.startswith("grayf"):
        plane = frame.planes[0]
        lines = np.frombuffer(
            plane, ">u2" if frame.format.is_big_endian else "<u2", frame.height * plane.line_size // 2
        )
        pixels = lines.reshape(frame.height, -1)[:, : frame.width].astype(np.uint16)
    else:
        pixels = Reformatter().pixels(frame, name)
    turn = _turn(frame)
    pixels = pixels.swapaxes(0, 1) if turn.transpose else pixels
    return pixels[:: -1 if turn.flip_rows else 1, :: -1 if turn.flip_columns else 1]
