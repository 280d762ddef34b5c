"""`jpeg` and `video`: camera frames that stay encoded. Each file or packet has a checksum of its own."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.errors import ArgumentError
from rolloutstore.format import arrow, disk
from rolloutstore.format.disk import FileEntry, RowSpool, crc32c, entry_of_file
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.format.segment import Location, top_name
from rolloutstore.format.storage import Codec, ColumnWriter, Storage, Written
from rolloutstore.indices import Indices
from rolloutstore.kernel import frames
from rolloutstore.kernel.source import Conversion
from rolloutstore.media.decoder import chains
from rolloutstore.media.demux import demuxing
from rolloutstore.media.encode import DEFAULT_CRF, VideoEncoder
from rolloutstore.media.encoded import EncodedRows, MediaError, Settings, library
from rolloutstore.media.jpeg import DEFAULT_QUALITY, JpegRows, encode_jpeg
from rolloutstore.media.mp4 import Mp4Writer
from rolloutstore.media.track import MP4_FORMATS, StreamFormat, Track
from rolloutstore.media.video import VideoRows

PACKETS, ROWS, STREAM = "packets.arrow", "rows.arrow", "stream.json"
_LEAST_SIDE = 8  # smaller ones are grids of symbols
_MAX_SIDE = 16384
_CHEAP_ROWS = 3
_INDEX_TYPES = {"offset": "int64", "crc32c": "uint32"}  # the others are int32
OpenFile = Callable[[str], FileBytes]


def holds_frames(column: Column) -> bool:
    """Whether its rows are uint8 RGB or grey pictures, with their channels last."""
    shape = column.in_array.shape
    return column.dtype == np.uint8 and len(shape) >= 2 and shape[2:] in ((), (1,), (3,)) and max(shape) <= _MAX_SIDE


def is_camera(name: str, column: Column) -> bool:
    """Whether a lossy codec applies without being named for it."""
    is_rgb = holds_frames(column) and column.shape[2:] == (3,) and min(column.shape[:2]) >= _LEAST_SIDE
    return is_rgb and not re.search("depth|mask|seg", name, re.IGNORECASE)


class _Frames(Codec):
    is_lossy = True
    file: str
    option: tuple[str, int, int]  # the setting that follows the colon, and its least and greatest value

    def suits(self, name: str, column: Column) -> bool:
        return is_camera(name, column)

    def check_column(self, name: str, column: Column) -> None:
        if not holds_frames(column):
            raise ArgumentError(
                f"{self.name} is for uint8 frames of [height, width, 3] or [height, width], and {name!r} is {column}. "
                "Leave it out of codec, and it stays lossless."
            )

    def settings(self, option: str | None) -> Settings:
        library("av" if self.name == "video" else "simplejpeg")  # raises before any work is done
        key, least, most = self.option
        if option is not None and not (re.fullmatch("[0-9]{1,3}", option) and least <= int(option) <= most):
            raise ArgumentError(f"In '{self.name}:N', N is the {key}, from {least} to {most}, not {option!r:.40}.")
        return {} if option is None else {key: int(option)}

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not location.file.endswith(f".{self.name}/{self.file}") or not holds_frames(column):
            raise ValueError("a column lies in the wrong kind of file")


class _Jpeg(_Frames):
    """Without a quality among its settings, it takes JPEG of any quality as it is."""

    name, file, option = "jpeg", "frames.arrow", ("quality", 1, 100)

    def writer(self, folder: Path, stem: str, column: Column, settings: Settings) -> ColumnWriter:
        return _JpegWriter(folder / f"{stem}.jpeg", settings)

    def open(self, open_file: OpenFile, location: Location, column: Column, rows: int) -> Storage:
        return _JpegStorage(_PacketIndex(open_file, location), location, column, rows)


class _Video(_Frames):
    name, file, option = "video", "frames.mp4", ("crf", 1, 51)

    def settings(self, option: str | None) -> Settings:
        return super().settings(option) or {"crf": DEFAULT_CRF}

    def writer(self, folder: Path, stem: str, column: Column, settings: Settings) -> ColumnWriter:
        return _VideoWriter(folder / f"{stem}.video", column, settings)

    def open(self, open_file: OpenFile, location: Location, column: Column, rows: int) -> Storage:
        return _VideoStorage(_PacketIndex(open_file, location), location, column, rows)


class _Description(msgspec.Struct):
    """A video column's stream.json."""

    stream: StreamFormat
    fps: tuple[int, int]


class _PacketIndex:
    """The file of frames, with the table that says where each JPEG file or packet lies in it."""

    def __init__(self, open_file: OpenFile, location: Location) -> None:
        self._open_file, self._folder, self._file = open_file, top_name(location.file), open_file(location.file)
        self.table = arrow.read_table(self.side_file(PACKETS))
        self._offsets, self.sizes = (
            _numbers(self.table, name, self._file.entry.size + 1) for name in ("offset", "size")
        )
        self._checksums = _numbers(self.table, "crc32c", 1 << 32)
        if (self._offsets + self.sizes > self._file.entry.size).any():
            raise BadFileError("its index reaches past its end")

    def side_file(self, name: str) -> NDArray[np.uint8]:
        try:
            file = self._open_file(f"{self._folder}/{name}")
            return file.checked_part(0, file.entry.size)
        except (KeyError, BadFileError) as error:
            raise BadFileError(f"its {name} cannot be used ({error})") from None

    def fetch(self, packets: Indices) -> None:
        self._file.ensure(self._offsets[packets], self._offsets[packets] + self.sizes[packets])

    def read(self, packet: int) -> bytes:
        """A copy, checked each time: that takes a hundredth of the time that decoding it does."""
        start = self._offsets.item(packet)
        data = self._file.data[start : start + self.sizes.item(packet)].tobytes()
        if crc32c(data) != self._checksums.item(packet):
            raise BadFileError("it fails its checksum")
        return data


def _index_type(name: str) -> np.dtype[Any]:
    return DTYPES[_INDEX_TYPES.get(name, "int32")]


def _numbers(table: pa.Table, name: str, below: int, least: int = 0) -> NDArray[Any]:
    position, column = table.schema.get_field_index(name), Column(_index_type(name), ())
    found = table[position] if position >= 0 else None
    if found is None or found.type != arrow.arrow_type(column) or found.null_count or found.num_chunks != 1:
        raise BadFileError(f"its index lacks {name!r}")
    numbers = arrow.to_numpy(found.chunk(0), column)
    if not len(numbers) or numbers.min() < least or int(numbers.max()) >= below:
        raise BadFileError(f"its index has an impossible {name!r}")
    return numbers


class _FrameStorage(Storage):
    _frames: JpegRows | VideoRows
    _packets: _PacketIndex

    def encoded(self, start: int, stop: int) -> EncodedRows:
        needed = self._needed(np.arange(start, stop), is_copied=True)
        self._packets.fetch(needed)
        for packet in needed.tolist():  # now, while damage can still be laid at its file
            self._packets.read(packet)
        return self._frames.span(start, stop)

    def fetch(self, rows: Indices, count: int) -> None:
        self._packets.fetch(self._needed(np.unique(rows[:, None] + np.arange(count))))

    def _needed(self, rows: Indices, is_copied: bool = False) -> Indices:
        """The packets that decoding these rows reads, and perhaps copying them."""
        return rows

    def _worth_decoding(self, rows: Indices) -> Indices:
        """These rows, and any that are cheap beside them, if frames are kept."""
        return rows

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        """Each frame is decoded once, however many runs hold it."""
        targets, places = out.reshape(len(out) * count, -1), defaultdict(list)
        for row, run in zip(rows.tolist(), runs.tolist(), strict=True):
            for step in range(count):
                places[row + step].append(run * count + step)
        wanted, keep = np.array(sorted(places), np.int64), conversion.keep
        with as_damage():
            for group in self._frames.groups(self._worth_decoding(wanted) if keep else wanted, keep is not None):
                size = group.frames.shape[1]
                pairs = [(at * size, place) for at, row in enumerate(group.rows) for place in places.get(row, ())]
                offsets, own = np.array(pairs, np.int64).reshape(-1, 2).T.copy()
                frames.serve(group.frames, self.column.shape, offsets, own, targets, conversion)
                if keep:
                    keep(np.array(group.rows, np.int64), group.frames)
        return len(places) * self.column.row_bytes


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise BadFileError(str(error)) from None


class _JpegStorage(_FrameStorage):
    def __init__(self, packets: _PacketIndex, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        if len(packets.sizes) != rows:
            raise BadFileError("it has too few or too many frames")
        self._packets, self._frames = packets, JpegRows(rows, packets.read, column.shape, location.settings)


class _VideoStorage(_FrameStorage):
    _frames: VideoRows

    def __init__(self, packets: _PacketIndex, location: Location, column: Column, rows: int) -> None:
        super().__init__(column, rows)
        count, self._packets = len(packets.sizes), packets
        try:
            described = msgspec.json.decode(packets.side_file(STREAM).data, type=_Description)
            stream, fps = described.stream, Fraction(*described.fps)
        except (msgspec.DecodeError, ZeroDivisionError) as error:
            raise BadFileError(f"its {STREAM} cannot be used ({error})") from None
        positions = _numbers(packets.table, "position", count, -count)
        keyframes = _numbers(packets.table, "keyframe", count)
        positions = positions - positions.min()  # the file numbers the frames that it cannot show from -1 down
        of_rows = _numbers(arrow.read_table(packets.side_file(ROWS)), "packet", count)
        if stream.format not in MP4_FORMATS or (stream.height, stream.width, len(of_rows)) != (*column.shape[:2], rows):
            raise BadFileError("it holds other frames than the column's")
        track = Track(stream, packets.read, packets.sizes, positions, keyframes, fps)
        self._frames = VideoRows(track, of_rows, row_shape=column.shape, settings=location.settings)

    def _needed(self, rows: Indices, is_copied: bool = False) -> Indices:
        track, packets = self._frames.track, self._frames.packets[rows]
        decoded = packets if is_copied else self._frames.packets[np.union1d(rows, self._after(rows))]
        spans = [(chain.keyframe, chain.limit + 1) for chain in chains(track, decoded)]
        spans += [track.span_for_copy(packets)] if is_copied and len(rows) else []
        return np.unique(np.concatenate([rows[:0], *(np.arange(*span) for span in spans)]))

    def _after(self, rows: Indices) -> Indices:
        """The next few rows, where each is the next packet and has the same keyframe."""
        packets, keyframes, steps = self._frames.packets, self._frames.track.keyframes, np.arange(1, _CHEAP_ROWS + 1)
        later, own = np.minimum(rows[:, None] + steps, self.rows - 1), packets[rows, None]
        found: Indices = later[(packets[later] == own + steps) & (keyframes[packets[later]] == keyframes[own])]
        return found

    def _worth_decoding(self, rows: Indices) -> Indices:
        """A keyframe costs several times what a frame after it does, and would be decoded again for each."""
        more = np.setdiff1d(self._after(rows), rows)
        try:
            for packet in self._frames.packets[more].tolist():
                self._packets.read(packet)
        except BadFileError:  # which is no reason to refuse the rows that were asked for
            return rows
        return np.union1d(rows, more)


class _JpegWriter(ColumnWriter):
    def __init__(self, folder: Path, settings: Settings) -> None:
        folder.mkdir()
        self._folder, self._settings = folder, dict(settings)
        self._data = RowSpool(folder / "frames.rows", Column(DTYPES["uint8"], ()))
        self._sizes: list[int] = []
        self._checksums: list[int] = []

    @property
    def working_bytes(self) -> int:
        return self._data.mark()

    def append(self, rows: NDArray[Any]) -> None:
        quality = int(self._settings.setdefault("quality", DEFAULT_QUALITY))
        self._extend([encode_jpeg(frame, quality) for frame in rows])

    def takes(self, rows: EncodedRows) -> bool:
        return isinstance(rows, JpegRows) and rows.settings == self._settings

    def append_encoded(self, rows: EncodedRows) -> None:
        assert isinstance(rows, JpegRows)
        for files in rows.batches():
            self._extend(files)

    def _extend(self, files: list[bytes]) -> None:
        for file in files:
            self._data.append(np.frombuffer(file, np.uint8))
        self._sizes += map(len, files)
        self._checksums += map(crc32c, files)

    def mark(self) -> Any:
        return self._data.mark(), len(self._sizes)

    def roll_back(self, mark: Any) -> None:
        size, count = mark
        self._data.roll_back(size)
        del self._sizes[count:], self._checksums[count:]

    def finish(self) -> Written:
        bounds = np.cumsum([0, *self._sizes], dtype=np.int64)
        entry, start = self._write_frames(bounds)
        self._data.discard()
        tables = {PACKETS: {"offset": start + bounds[:-1], "size": self._sizes, "crc32c": self._checksums}}
        return _finished(JPEG, self._folder, self._settings, {JPEG.file: entry}, tables)

    def _write_frames(self, bounds: Indices) -> tuple[FileEntry, int]:
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self._data.rows())]
        files = pa.Array.from_buffers(pa.large_binary(), len(self._sizes), buffers)
        entry, offsets = arrow.write_table(self._folder / JPEG.file, {"jpeg": files}, [self._data])
        return entry, offsets["jpeg"][-1]


class _VideoWriter(ColumnWriter):
    """Each episode that it encodes begins with a keyframe, so that it can be copied by itself."""

    def __init__(self, folder: Path, column: Column, settings: Settings) -> None:
        folder.mkdir()
        self._folder, self._column, self._settings = folder, column, settings
        self._mp4 = Mp4Writer(folder / VIDEO.file)
        self._rows: list[Indices] = []
        self._counts: deque[int] = deque()  # of the announced episodes that are not finished
        self._encoder: VideoEncoder | None = None

    @property
    def working_bytes(self) -> int:
        return self._mp4.size

    def announce(self, counts: Indices) -> None:
        self._counts.extend(counts.tolist())

    def append(self, rows: NDArray[Any]) -> None:
        while len(rows):
            encoder = self._encoder or VideoEncoder(self._column.shape, int(self._settings.get("crf", DEFAULT_CRF)))
            room = self._counts[0] - encoder.count if self._counts else len(rows) + 1
            encoder.add(rows[:room])
            self._encoder = encoder
            if len(rows) >= room:
                self._counts.popleft()
                self._end_clip()
            rows = rows[room:]

    def _end_clip(self) -> None:
        encoder, self._encoder = self._encoder, None
        if encoder:
            self.append_encoded(encoder.finish())

    def takes(self, rows: EncodedRows) -> bool:
        return isinstance(rows, VideoRows) and rows.settings == self._settings

    def can_follow(self, rows: EncodedRows) -> bool:
        return isinstance(rows, VideoRows) and self._mp4.fits(rows)

    def append_encoded(self, rows: EncodedRows) -> None:
        assert isinstance(rows, VideoRows)
        self._rows.append(self._mp4.copy(rows))

    def mark(self) -> Any:
        self._end_clip()
        return self._mp4.mark(), len(self._rows), list(self._counts)

    def roll_back(self, mark: Any) -> None:
        self._mp4.roll_back(mark[0])
        del self._rows[mark[1] :]
        self._counts, self._encoder = deque(mark[2]), None

    def finish(self) -> Written:
        self._end_clip()
        mp4, path = self._mp4, self._folder / VIDEO.file
        mp4.finish()
        platform.sync(path)
        # The index is of what the file really holds: muxing may reframe the packets and their header.
        with path.open("rb") as file, demuxing(file, ignore_editlist="1") as (video, found):
            offsets, sizes, checksums = zip(*((p.pos, p.size, crc32c(bytes(p))) for p in found), strict=True)
            assert mp4.stream is not None and len(sizes) == len(mp4.positions)
            stream = msgspec.structs.replace(mp4.stream, header=StreamFormat.of(video.codec_context).header)
        positions = np.array(mp4.positions) - mp4.leading
        packets = {
            "offset": offsets,
            "size": sizes,
            "crc32c": checksums,
            "position": positions,
            "keyframe": mp4.keyframes,
        }
        described = msgspec.json.encode(_Description(stream, mp4.fps.as_integer_ratio()))
        files = {VIDEO.file: entry_of_file(path), STREAM: disk.write_durably(self._folder / STREAM, described)}
        tables = {PACKETS: packets, ROWS: {"packet": np.concatenate(self._rows)}}
        return _finished(VIDEO, self._folder, {**self._settings, "stream": stream.fingerprint}, files, tables)


def _finished(
    codec: _Frames, folder: Path, settings: Settings, files: dict[str, FileEntry], tables: Mapping[str, Any]
) -> Written:
    for name, table in tables.items():
        arrays = {key: np.asarray(table[key], _index_type(key)) for key in table}
        files[name], _ = arrow.write_table(folder / name, {key: arrow.to_arrow(array) for key, array in arrays.items()})
    platform.sync(folder)
    location = Location(codec.name, f"{folder.name}/{codec.file}", settings=settings)
    return location, {f"{folder.name}/{name}": entry for name, entry in files.items()}


JPEG, VIDEO = _Jpeg(), _Video()
CODECS = [JPEG, VIDEO]
