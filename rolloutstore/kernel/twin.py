"""The kernel again, in NumPy. It runs where there is no compiler, and tests hold the C to it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from rolloutstore.indices import Floats, Indices, grouped
from rolloutstore.kernel.rendering import rendered
from rolloutstore.kernel.source import (
    KEY_BLOCK,
    SKIP,
    ByteLayout,
    Conversion,
    GatherError,
    MappedColumn,
    Operation,
    Status,
    first_key_flag,
)

Bytes = NDArray[np.uint8]
_MAX_KEYS, _MAX_KEY_BYTES, _PADDING, _NEAR_BITS = 64, 1 << 28, 128, 10
_SAME_PLACE, _IN_KEYS = 0, 1
# Each class's base, and how many bits are added to it.
_LITERAL_CLASSES = np.array([(0, 0), (1, 0), (2, 0), (3, 0), (4, 2), (8, 3), (16, 5), (0, 12)], np.int64)
_LENGTH_CLASSES = np.array([(4, 2), (8, 3), (16, 4), (32, 5), (64, 6), (128, 7), (256, 10), (0, 15)], np.int64)


class BadChunkError(ValueError):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise BadChunkError("not a chunk of the key-frame codec")


class KeyChunk:
    """A chunk without its final checksum. Nothing in it is trusted."""

    def __init__(self, data: Bytes, rows: int, row_bytes: int) -> None:
        keys_start, blocks = 8 + 4 * rows, -(-len(data) // (KEY_BLOCK + 4))
        self.data, self.body_size, self._row_bytes = data, len(data) - 4 * blocks, row_bytes
        _require(keys_start + _PADDING <= self.body_size and blocks == -(-self.body_size // KEY_BLOCK))
        keys = int(data[:4].view("<u4")[0])
        self.head_size = keys_start + keys * row_bytes
        _require(keys <= _MAX_KEYS and keys * row_bytes <= _MAX_KEY_BYTES)
        _require(self.head_size + _PADDING <= self.body_size)
        self._starts, self._keys = data[4:keys_start].view("<u4"), data[keys_start : self.head_size].data
        self.checksums = data[self.body_size :].view("<u4")
        widths = [max(choices - 1, 0).bit_length() for choices in (keys, keys * row_bytes, 1 << _NEAR_BITS, row_bytes)]
        self._source_bits = np.array(widths, np.int64)

    def records(self, rows: Indices) -> tuple[Indices, Indices]:
        """Where the records of these rows start and end. An empty one stands for the last that is not."""
        bounds = self._starts.astype(np.int64)
        owners = np.maximum.accumulate(np.arange(len(bounds) - 1) * (bounds[:-1] != bounds[1:]))
        starts, ends = bounds[owners[rows]], bounds[rows + 1]
        _require(((self.head_size <= starts) & (starts + 4 <= ends) & (ends + _PADDING <= self.body_size)).all())
        return starts, ends

    def decode(self, start: int, end: int) -> bytearray:
        count = int(self.data[start : start + 4].view("<u4")[0])
        _require(0 < count <= end - start - 4)
        tokens, rest = np.split(self.data[start + 4 : end], [count])
        origins = tokens >> 6
        literal_classes, length_classes = _LITERAL_CLASSES[tokens & 7], _LENGTH_CLASSES[tokens >> 3 & 7]
        widths = np.stack([literal_classes[:, 1], length_classes[:, 1], self._source_bits[origins]], axis=1)
        field_bytes = -(-int(widths.sum()) // 8)
        _require(field_bytes <= len(rest))
        literals, lengths, sources = _fields(rest[:field_bytes], widths).T
        literals, lengths = literals + literal_classes[:, 0], lengths + length_classes[:, 0]
        ends = np.cumsum(literals + lengths)
        starts, in_keys = ends - lengths, origins <= _IN_KEYS
        offsets = np.where(origins == _SAME_PLACE, sources * self._row_bytes + starts, sources)
        offsets = np.where(in_keys, offsets, starts - sources)
        _require(ends[-1] == self._row_bytes and field_bytes + literals.sum() == len(rest))
        _require(((offsets >= 0) & (offsets + lengths <= np.where(in_keys, len(self._keys), starts))).all())
        row, stored, place = bytearray(), rest.data, len(rest)
        operations = zip(literals.tolist(), in_keys.tolist(), offsets.tolist(), lengths.tolist(), strict=True)
        for literal_count, is_key, offset, length in operations:
            row += stored[place - literal_count : place]
            row += (self._keys if is_key else row)[offset : offset + length]
            place -= literal_count
        return row


def _fields(data: Bytes, widths: Indices) -> Indices:
    """Numbers of these many bits each, which follow each other from the lowest bit on."""
    places = np.cumsum(widths).reshape(widths.shape) - widths
    padded = np.concatenate([data, np.zeros(8, np.uint8)])
    word_at: Indices = np.ndarray(len(data) + 1, "<i8", padded, strides=(1,))
    values: Indices = word_at[places // 8] >> places % 8 & (1 << widths) - 1
    return values


def gather(
    sources: Mapping[int, MappedColumn],
    slots: Indices,
    rows: Indices,
    count: int,
    out: NDArray[Any],
    conversion: Conversion,
) -> int:
    target = out.reshape(-1).view(np.uint8).reshape(len(rows) * count, -1)
    target[np.repeat((rows < 0) & (rows != SKIP), count)] = 0
    runs = np.flatnonzero(rows >= 0)
    decoded_bytes = 0
    for slot, members in grouped(slots[runs]):
        source = sources[slot]
        wanted = (rows[runs[members], None] + np.arange(count)).reshape(-1)
        places = (runs[members, None] * count + np.arange(count)).reshape(-1)
        if wanted.min() < 0 or wanted.max() >= source.rows:
            raise GatherError(Status.BAD_ROW, slot)
        if source.layout <= ByteLayout.BITS:
            put(_flat_rows(source, slot, wanted), target, places, conversion)
            continue
        for chunk, inside in grouped(wanted // source.unit):
            if source.layout == ByteLayout.KEYFRAME_CHUNKS:
                distinct, order = np.unique(wanted[inside] % source.unit, return_inverse=True)
                decoded = _key_rows(source, slot, chunk, distinct)
            else:
                decoded, order = _chunk_rows(source, slot, chunk), wanted[inside] % source.unit
            decoded_bytes += decoded.size * (source.layout != ByteLayout.RAW_CHUNKS)
            put(decoded[order], target, places[inside], conversion)
    return decoded_bytes


def convert(rows: NDArray[Any], row_bytes: int, out: NDArray[Any], conversion: Conversion, /) -> None:
    if not out.flags.c_contiguous:
        raise ValueError("the kernel requires a contiguous output")
    stored = rows.reshape(-1).view(np.uint8).reshape(-1, row_bytes)
    put(stored, out.reshape(len(stored), -1).view(np.uint8), np.arange(len(stored)), conversion)


def put(rows: Bytes, target: Bytes, places: Indices, conversion: Conversion) -> None:
    """Converts each row into its place in `target`, which has all the rows of a gather."""
    if rendering := conversion.rendering:
        views = rendering.views[places // (len(target) // len(rendering.views))]
        each = zip(rows.view(f"u{rendering.item}"), views, strict=True)
        rows = np.stack([rendered(picture, rendering, view).reshape(-1) for picture, view in each]).view(np.uint8)
    target[places] = _convert(rows, conversion)


def _check(source: MappedColumn, slot: int, unit: int, data: Bytes, expected: int, so_far: int = 0) -> None:
    if not source.checked[unit]:
        if google_crc32c.extend(so_far, data.tobytes()) != expected:
            raise GatherError(Status.BAD_CHECKSUM, slot)
        source.checked[unit] = 1


def _flat_rows(source: MappedColumn, slot: int, rows: Indices) -> Bytes:
    per_byte = 8 if source.layout == ByteLayout.BITS else 1
    first, last = (
        (source.offset + (rows * source.row_bytes + end) // per_byte) >> source.unit
        for end in (0, source.row_bytes - 1)
    )
    unchecked = np.concatenate([[0], np.cumsum(source.checked == 0)])
    affected = unchecked[last + 1] > unchecked[first]
    for low, high in set(zip(first[affected].tolist(), last[affected].tolist(), strict=True)):
        for block in range(low, high + 1):
            data = source.data[block << source.unit : (block + 1) << source.unit]
            _check(source, slot, block, data, int(source.table[block]))
    values = source.data[source.offset :]
    if source.layout == ByteLayout.BITS:
        bits = rows[:, None] * source.row_bytes + np.arange(source.row_bytes)
        unpacked: Bytes = (values[bits // 8] >> bits % 8 & 1).astype(np.uint8)
        return unpacked
    return values[: source.rows * source.row_bytes].reshape(source.rows, -1).take(rows, axis=0)


def _stored_chunk(source: MappedColumn, slot: int, chunk: int) -> tuple[Bytes, int]:
    """Its bytes, and the checksum that follows them."""
    offset, size = source.table[chunk].tolist()
    if size < 4 or offset + size > len(source.data):
        raise GatherError(Status.BAD_ENCODING, slot)
    checksum = int.from_bytes(source.data[offset + size - 4 : offset + size].tobytes(), "little")
    if source.expected is not None and checksum != source.expected[chunk]:
        raise GatherError(Status.BAD_CHECKSUM, slot)
    return source.data[offset : offset + size - 4], checksum


def _key_rows(source: MappedColumn, slot: int, number: int, rows: Indices) -> Bytes:
    data, checksum = _stored_chunk(source, slot, number)
    flag = first_key_flag(number, int(source.table[number, 0]))

    def check(start: int, end: int) -> None:
        for block in range(start // KEY_BLOCK, -(-end // KEY_BLOCK)):
            part = data[block * KEY_BLOCK : min((block + 1) * KEY_BLOCK, chunk.body_size)]
            so_far = int(chunk.checksums[block - 1]) if block else 0
            _check(source, slot, flag + 1 + block, part, int(chunk.checksums[block]), so_far)

    try:
        chunk = KeyChunk(data, source.unit, source.row_bytes)
        if not source.checked[flag]:
            # A block's flag counts only once the list of checksums has passed, which the head's flag says.
            if google_crc32c.extend(int(chunk.checksums[-1]), chunk.checksums.tobytes()) != checksum:
                raise GatherError(Status.BAD_CHECKSUM, slot)
            check(0, chunk.head_size)
            source.checked[flag] = 1
        decoded = np.empty((len(rows), source.row_bytes), np.uint8)
        for row, start, end in zip(decoded, *(places.tolist() for places in chunk.records(rows)), strict=True):
            check(start, end)
            row[:] = np.frombuffer(chunk.decode(start, end), np.uint8)
    except BadChunkError:
        raise GatherError(Status.BAD_ENCODING, slot) from None
    return decoded


def _chunk_rows(source: MappedColumn, slot: int, chunk: int) -> Bytes:
    data, checksum = _stored_chunk(source, slot, chunk)
    _check(source, slot, chunk, data, checksum)
    expected = source.unit * source.row_bytes
    if source.layout != ByteLayout.RAW_CHUNKS:
        # Blosc believes its header, so the sizes there are checked first.
        if len(data) < 16 or data[:16].view("<u4")[1::2].tolist() != [expected, len(data)]:
            raise GatherError(Status.BAD_ENCODING, slot)
        try:
            data = np.frombuffer(blosc.decompress(data), np.uint8)
        except RuntimeError:
            raise GatherError(Status.BAD_ENCODING, slot) from None
    if len(data) != expected:
        raise GatherError(Status.BAD_ENCODING, slot)
    return data.reshape(source.unit, -1)


def _convert(rows: Bytes, conversion: Conversion) -> Bytes:
    operation, channels, scale = conversion[:3]
    if operation == Operation.COPY:
        return rows
    values: NDArray[Any] = rows.view(np.float16) if operation == Operation.FLOAT16_TO_FLOAT32 else rows
    values = values.reshape(len(rows), -1, channels).swapaxes(1, 2)
    if operation != Operation.UINT8_TO_UINT8:
        with np.errstate(all="ignore"):
            values = values.astype(np.float32) * np.float32(scale)
    return np.ascontiguousarray(values).reshape(len(rows), -1).view(np.uint8)


FAN = 8
_ROUNDS = 4
_MIN_BITS = 8


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """32 well-mixed bits for each value."""
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ values >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)


def permute(indices: Indices, size: int, key: int, /) -> None:
    bits = max(_MIN_BITS, (size - 1).bit_length())
    low_size, high_size = np.uint64(1 << bits // 2), np.uint64(1 << bits - bits // 2)
    keys = [np.uint64((key + (round_ << 40)) % 2**64) for round_ in range(_ROUNDS)]
    waiting = np.arange(len(indices))
    while len(waiting):
        high, low = np.divmod(indices[waiting].astype(np.uint64), low_size)
        for round_ in range(0, _ROUNDS, 2):
            high = (high + scramble(low + keys[round_])) % high_size
            low = (low + scramble(high + keys[round_ + 1])) % low_size
        indices[waiting] = high * low_size + low
        waiting = waiting[indices[waiting] >= size]


def locate(bounds: Indices, indices: Indices, out: Indices, /) -> None:
    out[...] = np.maximum(np.searchsorted(bounds, indices, "right") - 1, 0)


def level_starts(leaves: int) -> list[int]:
    """Where each level of a sum tree begins, from the leaves up, and last the tree's size."""
    starts = [0]
    while True:
        leaves = -(-leaves // FAN)
        starts.append(starts[-1] + leaves * FAN)
        if leaves <= 1:
            return starts


def _levels(tree: Floats, leaves: int) -> list[Floats]:
    return [level.reshape(-1, FAN) for level in np.split(tree, level_starts(leaves)[1:-1])]


def tree_set(tree: Floats, leaves: int, indices: Indices, values: Floats, /) -> None:
    tree[indices] = values
    levels = _levels(tree, leaves)
    for below, above in pairwise(levels):
        indices = np.unique(indices // FAN)
        above.flat[indices] = below[indices].cumsum(axis=1)[:, -1]


def tree_draw(tree: Floats, leaves: int, fractions: Floats, out: Indices, /) -> None:
    levels = _levels(tree, leaves)
    fractions *= levels[-1].cumsum()[-1]
    out[:] = 0
    for level in reversed(levels):
        groups = level[out]
        before = np.concatenate([np.zeros((len(out), 1)), groups[:, :-1].cumsum(axis=1)], axis=1)
        child = (np.arange(FAN) * ((before <= fractions[:, None]) & (groups > 0))).max(axis=1)
        fractions -= before[np.arange(len(out)), child]
        out[:] = out * FAN + child


def pick_items(rows: list[Any], item_bytes: int, keys: NDArray[Any], wanted: int, out: NDArray[Any], /) -> None:
    targets = out.reshape(-1).view(np.uint8).reshape(len(rows), wanted, item_bytes)
    for row, key, target in zip(rows, keys, targets, strict=True):
        items = np.frombuffer(row, np.uint8).reshape(-1, item_bytes)
        picks, draws = np.arange(len(items)), wanted
        while len(items) > wanted != len(picks):  # the first distinct ones of uniform draws
            draws *= 2
            drawn = scramble(key + np.arange(draws, dtype=np.uint64)) * np.uint64(len(items)) >> np.uint64(32)
            picks = drawn[np.sort(np.unique(drawn, return_index=True)[1])[:wanted]].astype(np.int64)
        target[: len(picks)], target[len(picks) :] = items[picks], 0
