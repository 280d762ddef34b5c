"""The files of ROS 1 bags, ROS 2 bags and MCAP, as the bytes of their messages in the order in which they were written.

`rosbags` decodes the messages. Its readers are not used, since they hold an index of every message in memory, cannot
go back to one message, and sort by time, which hides a clock that jumps back.
"""

import bz2
import io
import re
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import STREAMED_RATIO, check_decoded_size

from .streams import read_at, read_exactly

PACKED = (".db3.zstd", ".mcap.zstd")
SUFFIXES = (".bag", ".bag.active", ".db3", ".mcap", *PACKED)
METADATA = "metadata.yaml"
_ROS1, _MCAP, _SQLITE, _ZSTD = b"#ROSBAG V2.0\n", b"\x89MCAP0\r\n", b"SQLite format 3\0", b"\x28\xb5\x2f\xfd"
# A compressed chunk's offset or 0, where the message starts in that or in the file, and its size.
Place = tuple[int, int, int]


@dataclass(frozen=True)
class Bag:
    """A recording, in one file or split into several. Its messages are read when its episode is."""

    paths: tuple[Path, ...]


class Topic(NamedTuple):
    name: str
    type: str
    encoding: str  # "ros1", "cdr", or whatever else an MCAP file says
    definition: str = ""
    is_idl: bool = False


class Message(NamedTuple):
    topic: Topic
    received: int  # in nanoseconds
    data: bytes
    place: Place


def is_bag(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def listed_files(metadata: Path) -> list[str] | None:
    """The files of a ROS 2 bag, or None if this is some other `metadata.yaml`."""
    if not metadata.is_file() or "rosbag2_bagfile_information" not in (text := metadata.read_text(errors="replace")):
        return None
    listing = re.search(r"relative_file_paths:\s*(\[.*?\]|(?:\s*- .*\n)+)", text.replace("\r", ""))
    names = re.findall(r"[^\n/\\,\['\"]+?\.(?:db3|mcap)(?:\.zstd)?(?![\w/])", listing[1] if listing else "")
    return [name.strip().removeprefix("- ") for name in names]


def _cut_off(tool: str) -> SourceError:
    return SourceError(f"the bag is cut off, or its recorder did not close it. `{tool}` may save what it holds.")


def _unpacked(data: bytes, compression: str, size: int) -> bytes:
    check_decoded_size(size, len(data), STREAMED_RATIO)
    if compression == "bz2":
        return bz2.BZ2Decompressor().decompress(data, size)
    if compression not in ("lz4", "zstd"):
        raise SourceError(f"its chunks are compressed with {compression!r}, which is not read.")
    return bytes(pa.decompress(data, size, compression, asbytes=True))


def _plain(data: bytes) -> bytes:
    """ROS 2 may compress each message. No CDR begins as zstd does."""
    return bytes(pa.input_stream(pa.py_buffer(data), compression="zstd").read()) if data[:4] == _ZSTD else data


class _ChunkedFile:
    """Keeps the compressed chunk that was read last."""

    def __init__(self, path: Path) -> None:
        self.path, self._held = path, (0, b"")

    def _chunk(self, file: IO[bytes]) -> tuple[bytes, int]:
        """Of the record at the file's position: its content, and where that lies in the file, or 0 if it is packed."""
        raise NotImplementedError

    def read(self, place: Place) -> bytes:
        chunk, start, size = place
        if not chunk:
            return _plain(read_at(self.path, start, size))
        held = self._held
        if held[0] != chunk:
            with self.path.open("rb") as file:
                file.seek(chunk)
                held = self._held = chunk, self._chunk(file)[0]
        return _plain(held[1][start : start + size])


def _ros1_fields(data: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        name, _, value = data[at + 4 : end].partition(b"=")
        fields[name], at = value, end
    return fields


def _sized(file: IO[bytes]) -> bytes:
    return read_exactly(file, int.from_bytes(read_exactly(file, 4), "little"))


def _nanoseconds(time: bytes) -> int:
    return int.from_bytes(time[:4], "little") * 10**9 + int.from_bytes(time[4:], "little")


class Ros1File(_ChunkedFile):
    """Its index, at the end, has the topics and each chunk's place."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._topics: dict[bytes, Topic] = {}
        self._chunks: list[dict[bytes, bytes]] = []
        with path.open("rb") as file:
            file.seek(len(_ROS1))
            header = _ros1_fields(_sized(file))
            if header.get(b"encryptor"):
                raise SourceError("the bag is encrypted. Run `rosbag decrypt` on it first.")
            start, topics, chunks = (
                int.from_bytes(header[k], "little") for k in (b"index_pos", b"conn_count", b"chunk_count")
            )
            try:
                file.seek(start or path.stat().st_size)
                for _ in range(topics + chunks if start else 1):
                    self._add(_ros1_fields(_sized(file)), _sized(file))
            except EOFError:
                raise _cut_off("rosbag reindex") from None

    def _add(self, header: dict[bytes, bytes], data: bytes) -> None:
        if header[b"op"] != b"\x07":
            self._chunks.append(header)
            return
        told = {key.decode(): value.decode(errors="replace") for key, value in _ros1_fields(data).items()}
        self._topics[header[b"conn"]] = Topic(
            header[b"topic"].decode(), told["type"], "ros1", told["message_definition"]
        )

    def _chunk(self, file: IO[bytes]) -> tuple[bytes, int]:
        header, start, data = _ros1_fields(_sized(file)), file.tell() + 4, _sized(file)
        if header[b"compression"] == b"none":
            return data, start
        return _unpacked(data, header[b"compression"].decode(), int.from_bytes(header[b"size"], "little")), 0

    def messages(self) -> Iterator[Message]:
        with self.path.open("rb") as file:
            for offset in sorted(int.from_bytes(chunk[b"chunk_pos"], "little") for chunk in self._chunks):
                file.seek(offset)
                content, start = self._chunk(file)
                records = io.BytesIO(content)
                while records.tell() < len(content):
                    header, data = _ros1_fields(_sized(records)), _sized(records)
                    if header[b"op"] == b"\x02":
                        place = (0 if start else offset, start + records.tell() - len(data), len(data))
                        yield Message(self._topics[header[b"conn"]], _nanoseconds(header[b"time"]), data, place)

    def received_times(self) -> list[int]:
        """Some, among them the first and the last."""
        return [_nanoseconds(chunk[key]) for chunk in self._chunks for key in (b"start_time", b"end_time")]


class McapFile(_ChunkedFile):
    _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK = 3, 4, 5, 6

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._end = path.stat().st_size - len(_MCAP)
        if not self._end or read_at(path, self._end, len(_MCAP)) != _MCAP:
            raise _cut_off("mcap recover")

    @staticmethod
    def _records(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, int, int]]:
        """Each one's kind, offset and size. The file is then at its content."""
        while start < end:
            file.seek(start)
            kind, size = struct.unpack("<BQ", read_exactly(file, 9))
            if not kind or start + 9 + size > end:
                raise SourceError("the bag is corrupt: one of its records has no kind, or no end.")
            yield kind, start + 9, size
            start += 9 + size

    def _chunk(self, file: IO[bytes]) -> tuple[bytes, int]:
        size, checksum = struct.unpack("<16xQI", read_exactly(file, 28))
        compression, stored = _sized(file).decode(), int.from_bytes(read_exactly(file, 8), "little")
        start, data = file.tell(), read_exactly(file, min(stored, self._end))
        data = _unpacked(data, compression, size) if compression else data
        if checksum and zlib.crc32(data) != checksum:
            raise SourceError("the bag is corrupt: one of its chunks fails its checksum.")
        return data, 0 if compression else start

    def _contents(self) -> Iterator[tuple[int, bytes, int, int]]:
        """Each record's kind and content, also inside chunks, with the first two numbers of its `Place`."""
        with self.path.open("rb") as file:
            for kind, offset, size in self._records(file, len(_MCAP), self._end):
                if kind == self._CHUNK:
                    data, start = self._chunk(file)
                    for inner, at, length in self._records(io.BytesIO(data), 0, len(data)):
                        yield inner, data[at : at + length], 0 if start else offset, start + at
                elif kind in (self._SCHEMA, self._CHANNEL, self._MESSAGE):
                    yield kind, read_exactly(file, size), 0, offset

    def messages(self) -> Iterator[Message]:
        schemas: dict[bytes, list[str]] = {}
        topics: dict[bytes, Topic] = {}
        for kind, data, chunk, start in self._contents():
            if kind == self._MESSAGE:
                received = int.from_bytes(data[6:14], "little")
                yield Message(topics[data[:2]], received, _plain(data[22:]), (chunk, start + 22, len(data) - 22))
            elif kind in (self._SCHEMA, self._CHANNEL):
                rest = io.BytesIO(data[2 if kind == self._SCHEMA else 4 :])
                name, encoding, text = (_sized(rest).decode(errors="replace") for _ in range(3))
                if kind == self._SCHEMA:
                    schemas[data[:2]] = [name, encoding, text]
                else:
                    type_name, language, definition = schemas.get(data[2:4], ["", "", ""])
                    topics[data[:2]] = Topic(name, type_name, encoding, definition, "idl" in language)

    def received_times(self) -> list[int]:
        times: list[int] = []
        with self.path.open("rb") as file:
            for kind, _, _ in self._records(file, len(_MCAP), self._end):
                if kind in (self._CHUNK, self._MESSAGE):
                    found = struct.unpack("<QQ" if kind == self._CHUNK else "<6xQ2x", read_exactly(file, 16))
                    times = [min([*times, *found]), max([*times, *found])] if any(found) else times
        return times


class SqliteFile:
    def __init__(self, path: Path) -> None:
        self.path, journal = path, path.with_name(f"{path.name}-wal")
        size, pages = struct.unpack(">H10xI", read_at(path, 16, 16))
        if (journal.is_file() and journal.stat().st_size) or path.stat().st_size < size * pages:
            raise _cut_off("sqlite3 FILE .recover")

    def _rows(self, query: str, *values: int) -> Iterator[Any]:
        with closing(sqlite3.connect(f"{self.path.absolute().as_uri()}?immutable=1", uri=True)) as database:
            database.row_factory = sqlite3.Row
            yield from database.execute(query, values)

    def messages(self) -> Iterator[Message]:
        has_definitions = list(self._rows("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'"))
        rows = self._rows("SELECT * FROM message_definitions") if has_definitions else ()
        known = {row["topic_type"]: (row["encoded_message_definition"], "idl" in row["encoding"]) for row in rows}
        topics = {}
        for row in self._rows("SELECT * FROM topics"):
            definition, is_idl = known.get(row["type"], ("", False))
            topics[row["id"]] = Topic(row["name"], row["type"], row["serialization_format"], definition, is_idl)
        for number, topic, received, data in self._rows(
            "SELECT id, topic_id, timestamp, data FROM messages ORDER BY id"
        ):
            yield Message(topics[topic], received, _plain(data), (0, number, 0))

    def read(self, place: Place) -> bytes:
        ((data,),) = self._rows("SELECT data FROM messages WHERE id = ?", place[1])
        return _plain(data)

    def received_times(self) -> list[int]:
        found = (next(self._rows(f"SELECT {edge}(timestamp) FROM messages"))[0] for edge in ("min", "max"))
        return [time for time in found if time is not None]


BagFile = Ros1File | McapFile | SqliteFile


def open_bag(path: Path) -> BagFile:
    with path.open("rb") as file:
        start = file.read(len(_SQLITE))
    kinds: dict[bytes, Any] = {_ROS1: Ros1File, _MCAP: McapFile, _SQLITE: SqliteFile}
    for magic, kind in kinds.items():
        if start.startswith(magic):
            found: BagFile = kind(path)
            return found
    raise SourceError("it is no ROS 1 bag of version 2.0, no ROS 2 bag and no MCAP file, or its start is damaged.")
