"""Copies the packets of frames into a plain mp4 file. Nothing is decoded."""

import io
import struct
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.indices import Indices
from rolloutstore.media.encoded import library
from rolloutstore.media.track import StreamFormat, Track, av_packet, ranks
from rolloutstore.media.video import VideoRows

DEFAULT_FPS = 30
_FOURCC = {"av1": b"AV01", "h264": b"H264", "mjpeg": b"MJPG", "mpeg4": b"FMP4", "vp9": b"VP90"}


class _Run(NamedTuple):
    """The packets of a track that the file ends with."""

    track: Track
    start: int
    stop: int


class Mp4Writer:
    """Frame k of the file is shown at k / fps. Packets wait in a scratch file until `finish`.

    With the frames come the others that decoding them takes. Neighbours from one video share those.
    """

    def __init__(self, path: Path, fps: float | Fraction | None = None) -> None:
        self._path, self._scratch, self._fps = path, path.with_name(path.name + ".packets"), fps
        self.stream: StreamFormat | None = None
        self.size = 0
        # For each packet of the file, as in a Track.
        self._sizes: list[int] = []
        self.positions: list[int] = []
        self.keyframes: list[int] = []
        self._run: _Run | None = None

    def fits(self, rows: VideoRows) -> bool:
        """Whether a player that runs on from the earlier frames would show these rightly."""
        if self.stream is None:
            return True
        start, _ = rows.track.span_for_copy(rows.packets)
        # Packets that merely come next in a store's file may be from another clip.
        overlaps = self._run is not None and self._goes_on(rows.track, start) and start < self._run.stop
        return rows.stream == self.stream and (overlaps or rows.track.stands_alone(start))

    def append(self, rows: VideoRows) -> int:
        """Returns the number at which a player shows the first of the frames."""
        first = int(self.copy(rows)[0])
        return self.positions[first] - self.leading

    def copy(self, rows: VideoRows) -> Indices:
        """Returns the file's packet for each frame."""
        if self.stream not in (None, rows.stream):
            raise ValueError("One mp4 file holds one kind of stream.")
        track, (start, stop), count = rows.track, rows.track.span_for_copy(rows.packets), len(self._sizes)
        run = self._run if self._run and self._goes_on(track, start) else _Run(track, start, start)
        shift, new = count - run.stop, slice(run.stop, max(stop, run.stop))
        with self._scratch.open("r+b" if self.size else "wb") as file:
            file.seek(self.size)
            sizes = [file.write(track.read(packet)) for packet in range(new.start, new.stop)]
        self._sizes += sizes
        self.positions += (count + ranks(track.positions[new])).tolist()
        self.keyframes += (np.maximum(track.keyframes[new], run.start) + shift).tolist()
        self.stream, self._run, self.size = rows.stream, run._replace(stop=new.stop), self.size + sum(sizes)
        self._fps = self._fps or track.fps
        return rows.packets + shift

    def mark(self) -> Any:
        return len(self._sizes), self.size, self.stream, self._run

    def roll_back(self, mark: Any) -> None:
        count, self.size, self.stream, self._run = mark
        del self._sizes[count:], self.positions[count:], self.keyframes[count:]

    @property
    def fps(self) -> Fraction:
        return Fraction(self._fps or DEFAULT_FPS).limit_denominator(1001)

    @property
    def leading(self) -> int:
        """The frames of an open GOP that come before the file's first keyframe, and so cannot be decoded."""
        return self.positions[0]

    def finish(self) -> None:
        """The leading frames are put before time zero, where no player shows them."""
        assert self.stream is not None
        av, tick, hidden = library("av"), 1 / self.fps, self.leading
        delay = max(number - position for number, position in enumerate(self.positions))
        with self._scratch.open("rb") as packets, self._path.open("wb") as file, av.open(file, "w", "mp4") as mp4:
            video = _add_stream(mp4, self.stream)
            video.time_base = tick
            for number, size in enumerate(self._sizes):
                data = packets.read(size)
                if len(data) != size:
                    raise OSError(f"Another program has cut {str(self._scratch)!r} short")
                packet = av_packet(data, self.positions[number] - hidden)
                packet.dts, packet.duration, packet.time_base, packet.stream = number - delay - hidden, 1, tick, video
                packet.is_keyframe = self.keyframes[number] == number
                mp4.mux_one(packet)
        self._scratch.unlink()

    def _goes_on(self, track: Track, start: int) -> bool:
        return self._run is not None and self._run.track is track and self._run.start <= start <= self._run.stop


def _add_stream(container: Any, stream: StreamFormat) -> Any:
    """PyAV takes a header only for a stream that copies another, so it gets an empty file of that codec to copy."""
    if fourcc := _FOURCC.get(stream.format):
        empty, kind = struct.pack("<4sHH4sHHIIQ", b"DKIF", 0, 32, fourcc, stream.width, stream.height, 1, 1, 0), "ivf"
    else:
        empty, kind = b"", stream.format
    with library("av").open(io.BytesIO(empty), "r", kind) as template:
        video = container.add_stream_from_template(template.streams.video[0], opaque=True)
    stream.describe_to(video.codec_context)
    return video
