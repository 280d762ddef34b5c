"""A video's packets. Frames are counted, never timed, so there is no tolerance to miss."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np

from rolloutstore.indices import Indices
from rolloutstore.media.encoded import library

# What an mp4 file holds, and so what a store keeps.
MP4_FORMATS = ("av1", "h264", "hevc", "mjpeg", "mpeg4", "vp9")
MAX_REORDER = 64  # how many packets after a frame's may be shown before it
_COLOURS = ("colorspace", "color_range", "color_primaries", "color_trc")


class StreamFormat(msgspec.Struct, frozen=True):
    """All that a decoder is told before the first packet."""

    format: str
    header: bytes
    height: int
    width: int
    pixels: str
    colours: tuple[int, int, int, int]

    @classmethod
    def of(cls, context: Any) -> "StreamFormat":
        """From PyAV's context of a decoder or an encoder."""
        colours: Any = tuple(int(getattr(context, name)) for name in _COLOURS)
        size = context.height, context.width
        return cls(context.codec.canonical_name, context.extradata or b"", *size, context.pix_fmt or "", colours)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:16]

    def describe_to(self, context: Any) -> None:
        context.extradata, context.height, context.width = self.header or None, self.height, self.width
        if self.pixels:
            context.pix_fmt = self.pixels
        for name, value in zip(_COLOURS, self.colours, strict=True):
            setattr(context, name, value)


@dataclass(frozen=True, eq=False)
class Track:
    """Packets are numbered in the order of decoding, which B-frames make differ from that of showing."""

    stream: StreamFormat
    read: Callable[[int], bytes]
    sizes: Indices
    positions: Indices  # of each packet's frame, in the order of showing
    keyframes: Indices  # for each packet, the one at which decoding must begin
    fps: Fraction | None = None
    delay: int = field(init=False)  # the most packets that a frame comes after its place

    def __post_init__(self) -> None:
        object.__setattr__(self, "delay", int((np.arange(len(self.positions)) - self.positions).max()))

    def is_key(self, packet: int) -> bool:
        return bool(self.keyframes[packet] == packet)

    def stands_alone(self, keyframe: int) -> bool:
        """False for the start of an open GOP, which a decoder takes to continue whatever came before it."""
        stream = self.stream
        if stream.format not in ("h264", "hevc"):
            return not (self.positions[keyframe : keyframe + MAX_REORDER] < self.positions[keyframe]).any()
        data, at, firsts = self.read(keyframe), 0, []
        if stream.header[:1] == b"\1":  # each unit of the packet follows its length, and otherwise a start code
            while at + 4 < len(data):
                firsts.append(data[at + 4])
                at += 4 + int.from_bytes(data[at : at + 4], "big")
        else:
            firsts = [unit[0] for unit in data.split(b"\0\0\1")[1:] if unit]
        # The units' types for an IDR picture.
        return any(first & 31 == 5 if stream.format == "h264" else first >> 1 in (19, 20) for first in firsts)

    def span_for_copy(self, packets: Indices) -> tuple[int, int]:
        """From their keyframe to the last of these packets, and on to the B-frames that would leave a gap in time."""
        positions, start, stop = self.positions, int(self.keyframes[packets].min()), int(packets.max()) + 1
        while len(gaps := np.flatnonzero(positions[stop : stop + MAX_REORDER] < positions[start:stop].max())):
            stop += int(gaps[-1]) + 1
        return start, stop


def keyframes_of(keys: Indices, positions: Indices) -> Indices:
    """`Track.keyframes`, from the packets that are keyframes, of which the first must be 0."""
    latest = np.searchsorted(keys, np.arange(len(positions)), "right") - 1
    # In an open GOP, frames that follow a keyframe but are shown before it need the GOP before.
    starts: Indices = keys[np.maximum(0, latest - (positions < positions[keys[latest]]))]
    return starts


def ranks(values: Any) -> Indices:
    return np.argsort(np.argsort(values, kind="stable")).astype(np.int64)


def av_packet(data: bytes, number: int) -> Any:
    """Its frame will have `number` as its pts. It is a copy, since decoders read a little past the end."""
    packet = library("av").Packet(len(data))
    packet.update(data)
    packet.pts = number
    return packet
