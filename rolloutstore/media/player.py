"""Videos whose packets a store cannot keep. FFmpeg plays them from the start, so any codec and its state work."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.media.blocks import check_whole
from rolloutstore.media.colours import Reformatter
from rolloutstore.media.demux import demuxing, opened, rate_of
from rolloutstore.media.encoded import MediaError
from rolloutstore.media.track import MP4_FORMATS

_COVER_PICTURE = 0x400  # among a stream's dispositions
_UPRIGHT = False, 1, 1


def tracks_of(source: Path | bytes) -> tuple[dict[int, str], bool]:
    """The title or number of each video track, and whether there is sound too."""
    with opened(source) as file, demuxing(file) as (first, _):
        streams = first.container.streams
        shown = {at: each for at, each in enumerate(streams.video) if not int(each.disposition.value) & _COVER_PICTURE}
        titles = {at: each.metadata.get("title", "").lower() for at, each in shown.items()}
        if len(set(titles.values()) - {""}) < len(titles):
            titles = {at: str(at) for at in titles}
        return titles, bool(streams.audio)


def first_picture(source: Path | bytes, track: int = 0) -> tuple[int, bool]:
    """Its number of pixels, and whether a store, which decodes packets to upright 8-bit RGB, would show the same."""
    with opened(source) as file:
        check_whole(file)
    for video, frame in _frames(source, track):
        is_plain = _pixel_format(frame) == "rgb24" and _turn(frame) == _UPRIGHT
        return frame.height * frame.width, is_plain and video.codec_context.codec.canonical_name in MP4_FORMATS
    raise MediaError("the video has no frames")


class PlayedVideo:
    """Reads like an array. Slices are quick in ascending order; one that goes back plays the video again."""

    def __init__(self, source: Path | bytes, track: int = 0) -> None:
        self._source, self._track = source, track
        times: list[Any] = []
        sizes = set()
        for video, frame in _frames(source, track):
            if not times:
                first, self.fps = _pixels(frame), rate_of(video)
            times.append(frame.time)
            sizes.add((frame.height, frame.width))
        if len(sizes) != 1:
            raise MediaError("the video's frames differ in size" if sizes else "the video has no frames")
        self.shape, self.dtype = (len(times), *first.shape), first.dtype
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


def _frames(source: Path | bytes, track: int) -> Iterator[tuple[Any, Any]]:
    """Each of PyAV's frames, with its stream."""
    with opened(source) as file, demuxing(file, track) as (video, packets):
        video.codec_context.thread_count = 1
        has_begun = False
        for number, packet in enumerate(packets):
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


def _turn(frame: Any) -> tuple[bool, int, int]:
    """What a player does to it: whether it transposes, and then the direction of the rows and of the columns."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return _UPRIGHT
    # The pixel at (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if a and b:
        raise MediaError("the video is to be shown at a slant. Encode it again with ffmpeg")
    return bool(b), -1 if (b or d) < 0 else 1, -1 if (c if b else a) < 0 else 1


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
    transpose, rows, columns = _turn(frame)
    return (pixels.swapaxes(0, 1) if transpose else pixels)[::rows, ::columns]
