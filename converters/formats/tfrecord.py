"""TFRecord files of `tf.train.Example`, without TensorFlow or protobuf."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError

from ..containers.streams import check_present, read_at

BYTES, FLOATS, INTEGERS = 1, 2, 3  # the fields of a `Feature`
_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5  # protobuf's wire types


@dataclass(frozen=True, eq=False, slots=True)
class Values:
    """Where one list of an example lies in its file. It is read when it is needed."""

    path: Path
    kind: int
    count: int
    spans: NDArray[np.int64]  # [start, stop] of each string, or of each run of numbers
    start_alike: bool  # whether all strings have the same first byte, as files of one format do

    def string(self, index: int) -> bytes:
        start, stop = self.spans[index].tolist()
        return read_at(self.path, start, stop - start)

    def strings(self) -> list[bytes]:
        if not len(self.spans):
            return []
        first, last = self.spans[0, 0], self.spans[-1, 1]
        data = read_at(self.path, first, last - first)
        return [data[start:stop] for start, stop in (self.spans - first).tolist()]

    def numbers(self) -> NDArray[Any]:
        data = b"".join(self.strings())
        return np.frombuffer(data, "<f4") if self.kind == FLOATS else _varints(np.frombuffer(data, np.uint8))


def examples(path: Path) -> Iterator[dict[str, Values]]:
    """Checks each record, and holds one in memory at a time."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size:  # a split with fewer episodes than shards has empty ones
            check_present(file.read(64))
            file.seek(0)
        while header := file.read(_HEADER.size):
            start = file.tell()
            if len(header) < _HEADER.size:
                raise SourceError(f"it is cut off at byte {size:,}.")
            length, checksum = _HEADER.unpack(header)
            if _masked_crc(header[:8]) != checksum:
                raise SourceError(f"the record at byte {start - _HEADER.size:,} is corrupt, or it is no TFRecord file.")
            if start + length + _CHECKSUM_BYTES > size:
                raise SourceError(f"it is cut off at byte {size:,}, inside a record of {length:,} bytes.")
            payload = file.read(length)
            if _masked_crc(payload) != int.from_bytes(file.read(_CHECKSUM_BYTES), "little"):
                raise SourceError(f"the record at byte {start - _HEADER.size:,} fails its checksum.")
            yield _example(payload, path, start)


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _example(data: bytes, path: Path, offset: int) -> dict[str, Values]:
    found = {}
    for _, *features in _fields(data, 0, len(data)):
        for _, *entry in _fields(data, *features):
            parts = {number: span for number, *span in _fields(data, *entry)}
            kind, start, stop = next(_fields(data, *parts.get(2, (0, 0))), (BYTES, 0, 0))
            spans = [span for _, *span in _fields(data, start, stop)]
            if kind == INTEGERS:
                count = sum(int(np.count_nonzero(np.frombuffer(data, np.uint8, b - a, a) < 0x80)) for a, b in spans)
            else:
                count = sum(b - a for a, b in spans) // 4 if kind == FLOATS else len(spans)
            name, start_alike = data[slice(*parts[1])].decode(), len({data[a : a + 1] for a, _ in spans}) < 2
            found[name] = Values(path, kind, count, np.array(spans, np.int64).reshape(-1, 2) + offset, start_alike)
    return found


def _fields(data: bytes, at: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number of each field of a message, and where its content starts and stops."""
    while at < end:
        tag, start = _varint(data, at)
        if tag & 7 == _DELIMITED:
            length, start = _varint(data, start)
            at = start + length
        elif tag & 7 in (_VARINT, _FIXED32):
            at = _varint(data, start)[1] if tag & 7 == _VARINT else start + 4
        else:
            at = end + 1
        if at > end:
            raise SourceError("a record is not a tf.train.Example.")
        yield tag >> 3, start, at


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise SourceError("a record is not a tf.train.Example.")


def _varints(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Seven bits a byte, lowest first. They are folded in from each number's last byte, which is below 128."""
    at = np.flatnonzero(data < 0x80)
    values, lengths = data[at].astype(np.uint64), np.diff(at, prepend=-1)
    for back in range(1, min(10, int(lengths.max(initial=0)))):
        longer = np.flatnonzero(lengths > back)
        values[longer] = values[longer] << np.uint64(7) | data[at[longer] - back] & 0x7F
    return values.view(np.int64)
