"""Encodes frames as video that is quick to read at random."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from msgspec import structs

from rolloutstore.media.colours import BT601, FULL_RANGE, LIMITED_RANGE, UNSPECIFIED, Reformatter
from rolloutstore.media.decoder import decode
from rolloutstore.media.encoded import Pixels, library
from rolloutstore.media.jpeg import encode_jpeg
from rolloutstore.media.mp4 import DEFAULT_FPS
from rolloutstore.media.track import StreamFormat, Track, keyframes_of
from rolloutstore.media.video import VideoRows

DEFAULT_CRF = 20
KEYFRAME_EVERY = 4
_COMPARED_AT_ONCE = 32


class _Clip:
    """One clip of H.264, which begins with a keyframe. Its packets are held in memory."""

    def __init__(self, stream: StreamFormat, options: dict[str, str]) -> None:
        av = library("av")
        self._packets: list[bytes] = []
        self._keys: list[int] = []
        self.count = 0
        context = self._context = av.CodecContext.create("libx264", "w")
        stream.describe_to(context)
        context.time_base = Fraction(1, DEFAULT_FPS)
        context.flags |= av.codec.context.Flags.global_header
        context.thread_count, context.gop_size, context.max_b_frames = 1, KEYFRAME_EVERY, 0
        # "stitchable" gives every clip the same header.
        context.options = {**options, "preset": "veryfast", "x264-params": "stitchable=1"}
        context.open()

    def add_frame(self, frame: Any) -> None:
        frame.pts, frame.time_base = self.count, self._context.time_base
        self.count += 1
        self._encode(frame)

    def track(self) -> Track:
        self._encode(None)
        numbers, sizes = np.arange(self.count), np.array([len(data) for data in self._packets])
        keyframes = keyframes_of(np.array(self._keys), numbers)
        return Track(StreamFormat.of(self._context), self._packets.__getitem__, sizes, numbers, keyframes)

    def _encode(self, frame: object) -> None:
        for packet in self._context.encode(frame):
            if packet.is_keyframe:
                self._keys.append(len(self._packets))
            self._packets.append(bytes(packet))


class VideoEncoder(_Clip):
    """Of RGB or grey pixels, with loss."""

    def __init__(self, row_shape: tuple[int, ...], crf: int = DEFAULT_CRF) -> None:
        (height, width), is_grey = row_shape[:2], row_shape[2:] != (3,)
        self._row_shape, self._crf, self._given = row_shape, crf, "gray" if is_grey else "rgb24"
        self._reformatter = Reformatter()
        # Colour at half the size needs even sides.
        pixels = "gray" if is_grey else "yuv444p" if height % 2 or width % 2 else "yuv420p"
        colours = BT601, FULL_RANGE if is_grey else LIMITED_RANGE, UNSPECIFIED, UNSPECIFIED
        # "psnr" stops trading true pixels for pleasing ones.
        super().__init__(
            StreamFormat("h264", b"", height, width, pixels, colours), {"crf": str(crf), "tune": "fastdecode,psnr"}
        )

    def add(self, frames: Pixels) -> None:
        context = self._context
        for pixels in frames.reshape(*frames.shape[:3], -1):
            given = np.ascontiguousarray(pixels[..., 0] if self._given == "gray" else pixels)
            frame = library("av").VideoFrame.from_ndarray(given, self._given)
            self.add_frame(self._reformatter.converted(frame, context.pix_fmt, context.color_range))

    def finish(self) -> VideoRows:
        return VideoRows(self.track(), np.arange(self.count), row_shape=self._row_shape, settings={"crf": self._crf})


def encode_exactly(pieces: Sequence[VideoRows]) -> VideoRows | None:
    """One lossless clip of these frames alone. None if it would not give the very same pixels."""
    av, first, packets = library("av"), pieces[0], []
    try:
        clip = _Clip(structs.replace(first.stream, header=b""), {"qp": "0"})
        for rows in pieces:
            packets.append(np.empty(len(rows), np.int64))
            for _, frame, places in decode(rows.track, rows.packets):
                if places:
                    packets[-1][places] = clip.count
                    frame.pict_type = av.video.frame.PictureType.NONE  # or the encoder would copy the old type
                    clip.add_frame(frame)
        settings = {"bgr": first.settings["bgr"]} if first.is_swapped else {}
        exact = VideoRows(clip.track(), np.concatenate(packets), row_shape=first.shape[1:], settings=settings)
    except av.FFmpegError:  # a pixel format that x264 lacks
        return None
    done = 0
    for rows in pieces:
        copy, done = exact.span(done, done + len(rows)), done + len(rows)
        parts = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, len(rows), _COMPARED_AT_ONCE))
        if not all(np.array_equal(copy[part], rows[part]) for part in parts):
            return None
    return exact


def encode_video(pieces: Iterable[Pixels], crf: int = DEFAULT_CRF) -> VideoRows:
    """One clip, from arrays of its frames."""
    encoder = None
    for frames in pieces:
        encoder = encoder or VideoEncoder(frames.shape[1:], crf)
        encoder.add(frames)
    if encoder is None or not encoder.count:
        raise ValueError("A video needs at least one frame.")
    return encoder.finish()


def estimated_bytes(frames: Pixels) -> dict[str, int]:
    """What a frame takes under each lossy codec, judged by these consecutive ones."""
    jpeg = sum(len(encode_jpeg(frame)) for frame in frames) // len(frames)
    return {"jpeg": jpeg, "video": encode_video([frames]).frame_bytes}
