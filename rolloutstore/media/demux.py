"""Lists the packets of a video file, and finds out which frame each one is."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from msgspec import structs

from rolloutstore.indices import Indices
from rolloutstore.media.blocks import has_several_headers
from rolloutstore.media.colours import Reformatter
from rolloutstore.media.decoder import MAX_DELAY, expect_delay, is_intra, new_context
from rolloutstore.media.encoded import MediaError, library
from rolloutstore.media.track import StreamFormat, Track, av_packet, keyframes_of, ranks
from rolloutstore.media.video import VideoRows

# Other formats, such as playlists, would make FFmpeg open further files and addresses.
_CONTAINERS = "mov,matroska,avi"
_FRAMING_BYTES = 64  # a container's own, between the place that it reports and the packet


@dataclass
class _Packets:
    """A file's packets from the first keyframe on. Their bytes stay in the file, where it has them in one piece."""

    source: Path | bytes
    offsets: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    held: dict[int, bytes] = field(default_factory=dict)

    def add(self, packet: Any, file: BinaryIO) -> None:
        data, start = bytes(packet), packet.pos or 0
        file.seek(start)
        found = file.read(len(data) + _FRAMING_BYTES).find(data)
        if found < 0:
            self.held[len(self.sizes)] = data
        self.offsets.append(start + found)
        self.sizes.append(len(data))

    def read(self, packet: int) -> bytes:
        if packet in self.held:
            return self.held[packet]
        with opened(self.source) as file:
            file.seek(self.offsets[packet])
            data = file.read(self.sizes[packet])
        if len(data) != self.sizes[packet]:
            raise MediaError("the video was cut short while it was being read")
        return data


def open_video(source: Path | bytes, track: int = 0) -> VideoRows:
    """Every frame that a player shows, in that order, of a codec in MP4_FORMATS. The last few files are remembered."""
    if isinstance(source, bytes):
        return _open(source, track)
    status = source.stat()
    return _open_file(source.absolute(), track, (status.st_size, status.st_mtime_ns, status.st_ino))


@lru_cache(16)
def _open_file(path: Path, track: int, version: object) -> VideoRows:
    return _open(path, track)


def opened(source: Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb", buffering=0)


@contextmanager
def demuxing(file: BinaryIO, track: int = 0, **options: str) -> Iterator[tuple[Any, Iterator[Any]]]:
    """One of PyAV's video streams of a file, and its packets."""
    av = library("av")
    try:
        options = {"format_whitelist": _CONTAINERS, **options}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            if not container.streams.video or container.streams.video[track].codec_context is None:
                raise MediaError("it holds no video that FFmpeg can decode")
            video = container.streams.video[track]
            yield video, _intact_packets(container.demux(video))
    except av.FFmpegError as error:
        raise MediaError(f"it is no whole mp4, mkv, webm or avi video ({error.strerror})") from None


def _intact_packets(packets: Iterator[Any]) -> Iterator[Any]:
    for number, packet in enumerate(packet for packet in packets if packet.size):
        if packet.is_corrupt:
            raise MediaError(f"the video is cut off or damaged after {number} frames")
        yield packet


def rate_of(video: Any) -> Fraction | None:
    rate = video.average_rate or video.guessed_rate
    return Fraction(rate.numerator, rate.denominator) if rate else None


def _open(source: Path | bytes, number: int) -> VideoRows:
    stamps: list[float] = []
    packets, keys, is_shown, is_delayed = _Packets(source), [], [], False
    with opened(source) as file, opened(source) as second, demuxing(file, number) as (video, found):
        for packet in found:
            if not hasattr(packet, "has_sidedata"):  # before PyAV 16
                if not stamps and has_several_headers(second):
                    raise MediaError("the video's encoder settings change midway. Encode it again with ffmpeg")
            elif packet.has_sidedata("new_extradata"):
                _check_new_header(StreamFormat.of(video.codec_context), packet, len(stamps))
            if packet.is_keyframe:
                keys.append(len(stamps))
            if keys:
                packets.add(packet, second)
                stamps.append(np.nan if packet.pts is None else packet.pts)
                is_shown.append(not packet.is_discard)
                is_delayed |= packet.pts != packet.dts
        if not any(is_shown):
            raise MediaError("the video has no frames")
        stream, fps = StreamFormat.of(video.codec_context), rate_of(video)
        times, shown = np.array(stamps) * float(video.time_base), np.array(is_shown)
        container = video.container.format.name
        may_reorder = video.codec_context.has_b_frames or (container, stream.format) == ("avi", "h264")
        # AVI has no times for showing, and a careless copy of a raw stream has none either: FFmpeg makes them up.
        is_stated = container != "avi" and ((np.diff(times) < 0).any() or ("mp4" in container and is_delayed))
        is_certain = is_stated or not may_reorder
        is_certain = is_certain and len(np.unique(times)) == len(times) and (times[1:] > times[0]).all()
        pictures = [_picture_alone(stream, packets.read(key)) for key in keys[:2]]
        if is_certain and all(picture is not None and is_intra(picture) for picture in pictures):
            positions, size = ranks(times), (pictures[0].height, pictures[0].width)
        else:
            positions, is_decoded, keys, size = _order_by_decoding(stream, packets, keys)
            shown &= is_decoded
            times = _times_in_order(times, positions, shown, fps)
    stream = structs.replace(stream, height=size[0], width=size[1])
    track = Track(
        stream, packets.read, np.array(packets.sizes), positions, keyframes_of(np.array(keys), positions), fps
    )
    order = np.argsort(positions)
    order = order[shown[order]]
    return VideoRows(track, order, times=times[order])


def _check_new_header(stream: StreamFormat, packet: Any, number: int) -> None:
    """Only the first header is kept, which is enough where each keyframe repeats its own."""
    changed = structs.replace(stream, header=bytes(packet.get_sidedata("new_extradata")))
    old, new = (_picture_alone(one, bytes(packet)) for one in (stream, changed))
    rgb = partial(Reformatter().pixels, name="rgb24")
    if old is None or new is None or not np.array_equal(rgb(old), rgb(new)):
        raise MediaError(f"the video's encoder settings change at frame {number}. Encode it again with ffmpeg")


def _picture_alone(stream: StreamFormat, data: bytes) -> Any:
    context = new_context(stream)
    try:
        return next(iter(context.decode(av_packet(data, 0)) + context.decode(None)), None)
    except library("av").FFmpegError:
        return None


def _order_by_decoding(stream: StreamFormat, packets: _Packets, keys: list[int]) -> tuple[Indices, Any, list[int], Any]:
    """Where the file does not settle it: the packets' positions, which give a frame, the true keys, and the size."""
    context, count, order, intra, sizes = new_context(stream), len(packets.sizes), [], {0}, set()
    expect_delay(context, MAX_DELAY)
    for number in range(count + 1):
        for frame in context.decode(av_packet(packets.read(number), number) if number < count else None):
            order.append(frame.pts)
            intra |= {frame.pts} if is_intra(frame) else set()
            sizes.add((frame.height, frame.width))
    if len(sizes) != 1:
        raise MediaError("the video's frames differ in size" if sizes else "no frame of the video can be decoded")
    if None in order or len(set(order)) < len(order):
        raise MediaError("the video's packets do not hold one frame each")
    places = np.full(count, -1)
    places[order] = np.arange(len(order))
    # A packet without a frame goes beside the one before it.
    before = np.maximum.accumulate(np.where(places >= 0, np.arange(count), 0))
    return ranks(places[before]), places >= 0, [key for key in keys if key in intra], sizes.pop()


def _times_in_order(times: Any, positions: Indices, shown: Any, fps: Fraction | None) -> Any:
    """The file's times handed out again in the true order, or evenly spaced ones where it lacks any."""
    places, fixed = ranks(positions[shown]), np.zeros(len(times))
    fixed[shown] = places / float(fps or 1) if np.isnan(times).any() else np.sort(times[shown])[places]
    return fixed
