"""Frames that are part of a video."""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rolloutstore.indices import Indices
from rolloutstore.kernel import backend
from rolloutstore.kernel.frames import FrameGroup
from rolloutstore.media import decoder
from rolloutstore.media.colours import copy_planes, matrix_of
from rolloutstore.media.encoded import Blame, EncodedRows, Pixels, Settings
from rolloutstore.media.track import Track

# Packets that begin in an open GOP need a file of their own. Fewer frames than this are not worth one.
_WORTH_A_FILE = 32


class VideoRows(EncodedRows):
    """`packets` has the packet of each row, and `times` the seconds at which its file shows it."""

    codec = "video"

    def __init__(
        self,
        track: Track,
        packets: Indices,
        *,
        times: NDArray[np.float64] | None = None,
        row_shape: tuple[int, ...] | None = None,
        settings: Settings | None = None,
    ) -> None:
        stream = track.stream
        row_shape = row_shape or (stream.height, stream.width, 3)
        super().__init__(len(packets), row_shape, {**(settings or {}), "stream": stream.fingerprint})
        self.track, self.stream, self._packets, self._times = track, stream, packets, times
        self._row_of_packet: NDArray[np.int32] | None = None

    @property
    def packets(self) -> Indices:
        return self._packets[self._first : self._first + len(self)]

    @property
    def fps(self) -> Fraction | None:
        return self.track.fps

    @property
    def times(self) -> NDArray[np.float64]:
        assert self._times is not None, "only the rows of a source's file have times"
        return self._times[self._first : self._first + len(self)]

    def taken(self, rows: Indices) -> "VideoRows":
        return VideoRows(self.track, self.packets[rows], row_shape=self.shape[1:], settings=self.settings)

    @property
    def frames_per_read(self) -> float:
        """How many frames it takes, on average, to get one at random."""
        return float((self.packets - self.track.keyframes[self.packets]).mean()) + 1

    @property
    def frame_bytes(self) -> int:
        return int(self.track.sizes[self.packets].sum()) // max(1, len(self))

    @property
    def needs_earlier_frames(self) -> bool:
        """Whether a copy of the packets would bring frames from before the first row."""
        start, stop = self.track.span_for_copy(self.packets)
        positions = self.track.positions
        # What precedes a file's first keyframe in an open GOP cannot be decoded, so it shows nothing.
        earliest = positions[start:stop].min() if start else positions[0]
        return bool(earliest < positions[self.packets].min())

    @property
    def needs_later_frames(self) -> bool:
        start, stop = self.track.span_for_copy(self.packets)
        return bool(self.track.positions[start:stop].max() > self.track.positions[self.packets].max())

    def independent_part(self) -> tuple[int, int]:
        """The start and stop of the rows whose packets bring no frame from before the first row or after the last."""
        track, packets = self.track, self.packets
        positions, start, stop = track.positions[packets], 0, len(self)
        if self.needs_later_frames:  # everything from the first packet of a later frame on may depend on it
            first, last = track.span_for_copy(packets)
            later = first + int(np.argmax(track.positions[first:last] > positions.max()))
            stop = int(np.argmax(packets >= later))
        if self.needs_earlier_frames:
            keys = (row for row in np.flatnonzero(track.keyframes[packets] == packets).tolist() if row < stop)
            start = next((row for row in keys if self._is_clean_start(row, stop)), stop)
        is_cut = (start, stop) != (0, len(self))
        if is_cut and start < stop < start + _WORTH_A_FILE and not track.stands_alone(int(packets[start])):
            return 0, 0
        return start, stop

    def _is_clean_start(self, row: int, stop: int) -> bool:
        first, last = self.track.span_for_copy(self.packets[row:stop])
        return bool(self.track.positions[first:last].min() >= self.track.positions[self.packets].min())

    @property
    def _pixel_format(self) -> str:
        return "gray" if self.is_grey else "bgr24" if self.is_swapped else "rgb24"

    def decode(self, rows: Indices) -> Iterator[tuple[int, Pixels]]:
        for reformatter, frame, places in decoder.decode(self.track, self.packets[rows]):
            if places:
                picture = reformatter.pixels(frame, self._pixel_format)
                yield from ((place, picture) for place in places)

    def checked(self, threads: int, blame: Blame) -> "VideoRows":
        with blame():
            for number, (reformatter, frame, _) in enumerate(decoder.decode(self.track, self.packets)):
                if not number:
                    reformatter.pixels(frame, self._pixel_format)
        return self

    def groups(self, rows: Indices, with_passing: bool) -> Iterator[FrameGroup]:
        """These rows for the kernel, and perhaps the others that pass through the decoder on the way to them.

        A group is valid until the next.
        """
        packets, wanted, group = self.packets[rows], rows.tolist(), None
        most = len(rows) + (int((packets - self.track.keyframes[packets]).sum()) if with_passing else 0)
        for reformatter, frame, places in decoder.decode(self.track, packets):
            own = [wanted[place] for place in places] or (self._rows_of(frame.pts) if with_passing else [])
            matrix = None if self.is_grey or not own or not backend.is_native else matrix_of(frame, self.is_swapped)
            for row in own:
                if group and (group.is_full or group.matrix != matrix):
                    yield group
                    group.rows.clear()
                if group is None or group.matrix != matrix:
                    group = FrameGroup(most, math.prod(self.shape[1:]), matrix)
                if matrix:
                    copy_planes(frame, self.is_swapped, group.add(row))
                else:
                    pixels = reformatter.pixels(frame, self._pixel_format)
                    group.add(row).reshape(pixels.shape)[...] = pixels
        yield from [group] if group else []

    def _rows_of(self, packet: int) -> list[int]:
        """A row that shows this packet's frame, if any does."""
        if self._row_of_packet is None:
            rows = np.full(len(self.track.sizes), -1, np.int32)
            rows[self._packets] = np.arange(len(self._packets))
            self._row_of_packet = rows
        row = self._row_of_packet.item(packet) - self._first
        return [row] if 0 <= row < len(self) else []
