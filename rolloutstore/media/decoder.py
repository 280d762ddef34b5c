"""Long-lived video decoders that are fed packets. No container is opened, and nothing seeks."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.indices import Indices
from rolloutstore.media.colours import Reformatter
from rolloutstore.media.encoded import MediaError, library
from rolloutstore.media.track import StreamFormat, Track, av_packet

MAX_IDLE = 32
MAX_DELAY = 15
# A decoder this far past a keyframe is parked there, since the next read often goes on from the last.
_FAR = 16
_MAX_PARKED = 8
_LOOKAHEAD = 4  # packets that may push a frame out of a decoder, which draining would do by losing its place
_INTRA = 1  # FFmpeg's picture type
# Oldest first. There is no lock and no decoder has threads, so a forked child can use those that it finds here.
_idle: list["_VideoDecoder"] = []


class Chain(NamedTuple):
    """Frames that one run of a decoder gives."""

    keyframe: int
    last: int  # the last packet that they need
    limit: int  # the last that may be read
    places: dict[int, list[int]]  # each frame's packet, and where it was asked for


def chains(track: Track, packets: Indices) -> Iterator[Chain]:
    order = np.argsort(track.positions[packets], kind="stable")
    numbers, keyframes = packets[order], track.keyframes[packets[order]]
    reached = np.maximum.accumulate(numbers)
    breaks = (np.flatnonzero(keyframes[1:] > reached[:-1]) + 1).tolist()
    order, numbers, keyframes, reached = (array.tolist() for array in (order, numbers, keyframes, reached))
    for start, stop in pairwise([0, *breaks, len(numbers)] if len(numbers) else []):
        keyframe, last = keyframes[start], reached[stop - 1]
        limit, most = last, min(last + _LOOKAHEAD, len(track.keyframes) - 1)
        while last - keyframe >= _FAR and limit < most and not track.is_key(limit + 1):
            limit += 1
        places: dict[int, list[int]] = {}
        for at in range(start, stop):
            places.setdefault(numbers[at], []).append(order[at])
        yield Chain(keyframe, last, limit, places)


def decode(track: Track, packets: Indices) -> Iterator[tuple[Reformatter, Any, list[int]]]:
    """PyAV's frames, each with its places in `packets`. Those that are only passed on the way have none."""
    av, decoder = library("av"), None
    try:
        for chain in chains(track, packets):
            decoder = decoder or _take(track, chain)
            for frame in decoder.frames(track, chain):
                yield decoder.reformatter, frame, chain.places.get(frame.pts, [])
    except av.FFmpegError as error:
        raise MediaError(f"its {track.stream.format} video cannot be decoded ({error.strerror})") from None
    if decoder:  # one that failed, or was left halfway, is never used again
        _idle.append(decoder)
        del _idle[:-MAX_IDLE]


def new_context(stream: StreamFormat) -> Any:
    is_av1 = stream.format == "av1"
    context = library("av").CodecContext.create("libdav1d" if is_av1 else stream.format, "r")
    stream.describe_to(context)
    context.thread_count = 1
    context.options = {"max_frame_delay": "1"} if is_av1 else {}
    return context


def expect_delay(context: Any, packets: int) -> None:
    """An H.264 header need not announce B-frames, and FFmpeg drops the first few that surprise it.

    It must come before the first packet.
    """
    if packets and context.name == "h264":
        context.options["has_b_frames"] = str(min(packets, MAX_DELAY))


def is_intra(frame: Any) -> bool:
    return bool(frame.pict_type == _INTRA)


def _take(track: Track, chain: Chain) -> "_VideoDecoder":
    idle = [decoder for decoder in _idle[:] if (decoder.stream, decoder.delay) == (track.stream, track.delay)]
    parked = [decoder for decoder in idle if decoder.is_parked]
    choices = [decoder for decoder in parked if decoder.can_go_on(track, chain)]
    choices += [decoder for decoder in reversed(idle) if not decoder.is_parked]
    for decoder in choices + (parked if len(parked) >= _MAX_PARKED else []):
        with suppress(ValueError):  # another thread was first
            _idle.remove(decoder)
            return decoder
    return _VideoDecoder(track.stream, track.delay)


class _VideoDecoder:
    def __init__(self, stream: StreamFormat, delay: int) -> None:
        self.stream, self.delay, self._context = stream, delay, new_context(stream)
        expect_delay(self._context, delay)
        self.reformatter = Reformatter()
        # Since the last reset it was fed this track's packets from `_keyframe` up to `_next`. None once drained.
        self._track: weakref.ref[Track] | None = None
        self._keyframe = self._next = 0
        self._shown = -1  # the position of the last frame that came out
        self._spare: dict[int, Any] = {}  # frames that came out after the last one wanted

    @property
    def is_parked(self) -> bool:
        return self._track is not None and self._next - self._keyframe > _FAR

    def can_go_on(self, track: Track, chain: Chain) -> bool:
        reference = self._track
        return (
            reference is not None
            and reference() is track
            and self._keyframe <= chain.keyframe < self._next
            and all(packet in self._spare or track.positions[packet] > self._shown for packet in chain.places)
        )

    def frames(self, track: Track, chain: Chain) -> Iterator[Any]:
        if not self.can_go_on(track, chain):
            self._context.flush_buffers()
            self._track, self._keyframe, self._next = weakref.ref(track), chain.keyframe, chain.keyframe
            self._shown, self._spare = -1, {}
        missing, frames = set(chain.places), list(self._spare.values())
        while True:
            self._spare = {}
            for frame in frames:
                if not missing:
                    self._spare[frame.pts] = frame
                elif frame.pts in missing or track.keyframes[frame.pts] >= self._keyframe:
                    missing.discard(frame.pts)
                    yield frame
            if not missing:
                return
            if self._track is None:
                raise MediaError(f"the decoder gave no picture for frame {track.positions[min(missing)]} of its video")
            frames = self._feed(track, chain)

    def _feed(self, track: Track, chain: Chain) -> list[Any]:
        """The frames that the next packet brings, or else the last ones."""
        if self._next > chain.limit:
            self._track, packet = None, None
        else:
            packet = av_packet(track.read(self._next), self._next)
            self._next += 1
        frames = []
        for frame in self._context.decode(packet):
            if frame.pts is None or not self._keyframe <= frame.pts < self._next:
                raise MediaError("the decoder gave a picture that belongs to none of its packets")
            position = track.positions.item(frame.pts)
            # What an open GOP shows before its keyframe may be broken, but nothing later depends on it.
            if position < track.positions.item(self._keyframe) and frame.pts not in chain.places:
                self._shown = max(self._shown, position)
                continue
            if frame.is_corrupt or (frame.pts == self._keyframe and not is_intra(frame)):
                raise MediaError(f"frame {position} of its video is damaged")
            if position <= self._shown:
                raise MediaError(f"frame {position} of its video is not where its timestamp puts it")
            if (frame.height, frame.width) != (self.stream.height, self.stream.width):
                sizes = f"{self.stream.height}×{self.stream.width} to {frame.height}×{frame.width}"
                raise MediaError(f"its video changes from {sizes}")
            self._shown = position
            frames.append(frame)
        return frames
