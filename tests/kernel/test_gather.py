"""Each kernel against NumPy indexing of the source rows."""

import struct
from dataclasses import replace

import google_crc32c
import lz4.block
import numpy as np
import pytest
from core_data import DTYPES, random_bits, same_bits
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutstore.format.codecs.chunks import Compression
from rolloutstore.format.disk import entry_of_bytes
from rolloutstore.format.schema import Column
from rolloutstore.kernel.gather import SourceTable, convert
from rolloutstore.kernel.source import SKIP, ByteLayout, Conversion, GatherError, MappedColumn, Operation, Status

LAYOUTS = {"raw": ByteLayout.RAW_CHUNKS, "lz4": ByteLayout.LZ4_CHUNKS, "zstd": ByteLayout.BLOSC_CHUNKS}


def source_of_chunks(chunks, layout, rows, row_bytes, chunk_rows):
    sizes = np.array([len(chunk) for chunk in chunks], np.uint64)
    table = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
    data = np.frombuffer(b"".join(chunks), np.uint8).copy()
    return MappedColumn(layout, data, table, np.zeros(len(chunks), np.uint8), rows, row_bytes, 0, chunk_rows)


def source_of(rows, codec, chunk_rows):
    column = Column(rows.dtype, rows.shape[1:])
    if codec == "arrow":
        bits = rows.dtype == bool
        data = bytes(24) + (np.packbits(rows, bitorder="little") if bits else rows).tobytes()
        table = entry_of_bytes(data).block_checksums()
        layout, data = ByteLayout.BITS if bits else ByteLayout.FLAT, np.frombuffer(data, np.uint8).copy()
        return MappedColumn(layout, data, table, np.zeros(len(table), np.uint8), len(rows), column.row_bytes, 24, 18)
    chunks = [
        Compression(codec).encode(rows[at : at + chunk_rows].tobytes(), column, chunk_rows)
        for at in range(0, len(rows), chunk_rows)
    ]
    return source_of_chunks(chunks, LAYOUTS[codec], len(rows), column.row_bytes, chunk_rows)


def table_of(*sources):
    return SourceTable(len(sources), sources[0].row_bytes, sources.__getitem__)


def patchwork(rng, size):
    """Bytes with literals and matches of every length and short offset."""
    data = bytearray(rng.bytes(40))
    while len(data) < size:
        length = int(rng.choice([1, 4, 7, 14, 15, 16, 19, 33, 64, 65, 129, 274, 275, 600])) + int(rng.integers(3))
        offset = int(rng.integers(1, 41) if rng.random() < 0.6 else rng.integers(1, len(data)))
        pattern = data[len(data) - offset : len(data) - offset + length]
        data += rng.bytes(length) if rng.random() < 0.2 else (pattern * (length // offset + 1))[:length]
    return np.frombuffer(bytes(data[:size]), np.uint8)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(DTYPES),
    shape=st.lists(st.integers(1, 19), max_size=3),
    codecs=st.lists(st.sampled_from(["arrow", "raw", "lz4", "lz4", "lz4", "zstd"]), min_size=1, max_size=3),
    chunk_rows=st.integers(1, 9),
    count=st.integers(1, 20),
    revisit=st.sampled_from([0, 0, 3, 200]),
)
def test_runs_equal_numpy_indexing(kernel, seed, dtype, shape, codecs, chunk_rows, count, revisit):
    rng = np.random.default_rng(seed)
    arrays = random_bits(rng, dtype, (len(codecs), 23, *shape))
    if dtype != "?" and seed % 4:
        arrays = patchwork(rng, arrays.nbytes).view(dtype).reshape(arrays.shape)
    table = table_of(*(source_of(rows, codec, chunk_rows) for rows, codec in zip(arrays, codecs, strict=True)))
    slots, rows = np.sort(rng.integers(len(codecs), size=30)), rng.integers(-3, 24 - count, size=30)
    want = arrays[slots[:, None], rows[:, None] + np.arange(count)]
    want[rows < 0] = 0
    want.reshape(30, -1).view(np.uint8)[rows == SKIP] = 0xAB
    fenced = np.full(want.nbytes + 512, 0xAB, np.uint8)
    out = fenced[256:-256].view(dtype).reshape(want.shape)
    table.gather(slots, rows, count, out, revisit=revisit)
    assert same_bits(out, want)
    assert (fenced[:256] == 0xAB).all() and (fenced[-256:] == 0xAB).all()


@settings(max_examples=120)
@given(
    seed=st.integers(0, 2**32),
    operation=st.sampled_from(list(Operation)[1:]),
    pixels=st.integers(1, 200),
    channels=st.sampled_from([1, 1, 2, 3, 3, 3, 4, 12]),
    scale=st.sampled_from([1.0, 1 / 255, -3.5]),
    codec=st.sampled_from(["arrow", "raw", "lz4"]),
    skew=st.integers(0, 8),
)
def test_conversions_equal_numpy(kernel, seed, operation, pixels, channels, scale, codec, skew):
    rng = np.random.default_rng(seed)
    stored = random_bits(rng, "f2" if operation == Operation.FLOAT16_TO_FLOAT32 else "u1", (11, pixels, channels))
    rows = rng.integers(0, 7, size=4)
    want = stored[rows[:, None] + np.arange(5)].swapaxes(2, 3)
    if operation != Operation.UINT8_TO_UINT8:
        with np.errstate(all="ignore"):
            want = want.astype(np.float32) * np.float32(scale)
    out = np.empty(want.size + skew, want.dtype)[skew:].reshape(want.shape)
    table_of(source_of(stored, codec, 3)).gather(0 * rows, rows, 5, out, Conversion(operation, channels, scale))
    assert same_bits(out, np.ascontiguousarray(want))
    out[...] = 0
    convert(stored[rows[:, None] + np.arange(5)], stored[0].nbytes, out, Conversion(operation, channels, scale))
    assert same_bits(out, np.ascontiguousarray(want))


@pytest.mark.parametrize("shape", [(224 * 224, 3), (224 * 224 + 7, 3), (256 * 256, 1), (256 * 256 + 3, 1)])
@pytest.mark.parametrize("skew", [0, 1, 8])
def test_a_large_frame_is_streamed_whole_at_any_alignment(kernel, shape, skew):
    frame = random_bits(np.random.default_rng(skew), "u1", shape)
    room = np.full(frame.size + 64, np.nan, "f4")
    start = -room.ctypes.data % 64 // 4 + skew
    out = room[start : start + frame.size]
    convert(frame, frame.nbytes, out, Conversion(Operation.UINT8_TO_FLOAT32, shape[1], 1 / 255))
    assert same_bits(out, frame.T.ravel() * np.float32(1 / 255)) and np.isnan(room).sum() == 64


def test_convert_refuses_an_output_of_another_size(kernel):
    with pytest.raises(ValueError):
        convert(np.zeros((2, 6), np.uint8), 6, np.empty(11, np.float32), Conversion(Operation.UINT8_TO_FLOAT32))


def test_few_runs_from_many_slots(kernel):
    stored = np.arange(600, dtype=np.int64).reshape(300, 2)
    table = table_of(*(source_of(rows, "arrow", 1) for rows in stored))
    slots, rows, out = np.array([0, 8, 0, 256, 299, 8, 16]), np.array([0, 1, 1, 0, 1, 0, 1]), np.empty(7, np.int64)
    table.gather(slots, rows, 1, out)
    assert same_bits(out, stored[slots, rows])


def test_every_float16_widens_exactly(kernel):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(1, -1)
    out, zero = np.empty(halves.shape, np.float32), np.zeros(1, np.int64)
    table_of(source_of(halves, "raw", 1)).gather(zero, zero, 1, out, Conversion(Operation.FLOAT16_TO_FLOAT32))
    known = ~np.isnan(halves)
    assert same_bits(out[known], halves[known].astype(np.float32)) and np.isnan(out[~known]).all()


@pytest.mark.parametrize("row_bytes", [70_001, 300_000])
def test_chunks_of_several_blocks_some_incompressible(kernel, row_bytes):
    rng = np.random.default_rng(0)
    data = np.concatenate([patchwork(rng, 200_000), random_bits(rng, "u1", (600_000,)), patchwork(rng, 8 * row_bytes)])
    stored = data[: 8 * row_bytes].reshape(8, -1)
    table = table_of(source_of(stored, "lz4", 4))
    for first in range(8):
        for count in range(1, 9 - first):
            out = np.empty((count, row_bytes), np.uint8)
            table.gather(np.array([0]), np.array([first]), count, out)
            assert same_bits(out, stored[first : first + count])


@pytest.mark.parametrize("mode", ["fast", "high_compression"])
def test_blocks_of_the_reference_lz4_encoder(kernel, mode):
    for seed in range(20):
        stored = patchwork(np.random.default_rng(seed), 60_000).reshape(6, -1)
        block = lz4.block.compress(stored.tobytes(), mode=mode, store_size=False)
        frame = struct.pack("<4B5I", 2, 1, 0x30, 1, 60_000, 60_000, 24 + len(block), 20, len(block)) + block
        chunk = frame + struct.pack("<I", google_crc32c.value(frame))
        out, first = np.empty((3, 10_000), np.uint8), seed % 4
        table = table_of(source_of_chunks([chunk], ByteLayout.LZ4_CHUNKS, 6, 10_000, 6))
        table.gather(np.array([0]), np.array([first]), 3, out)
        assert same_bits(out, stored[first : first + 3])


@pytest.mark.parametrize("codec", ["arrow", "raw", "lz4", "zstd"])
def test_a_flipped_bit_fails_its_checksum(kernel, codec):
    source = source_of(patchwork(np.random.default_rng(0), 4000).reshape(4, -1), codec, 4)
    source.data[len(source.data) // 2] ^= 4
    with pytest.raises(GatherError) as caught:
        table_of(source).gather(np.array([0]), np.array([0]), 1, np.empty(1000, np.uint8))
    assert caught.value.status == Status.BAD_CHECKSUM


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd"])
def test_a_chunk_passes_only_with_the_expected_checksum(kernel, codec):
    stored, out = patchwork(np.random.default_rng(0), 4000).reshape(4, -1), np.empty(1000, np.uint8)
    source = source_of(stored, codec, 2)
    expected = np.array([source.data[at + size - 4 : at + size].view("<u4")[0] for at, size in source.table.tolist()])
    expected[1] ^= 1
    table = table_of(replace(source, expected=expected))
    table.gather(np.array([0]), np.array([1]), 1, out)
    assert same_bits(out, stored[1])
    with pytest.raises(GatherError) as caught:
        table.gather(np.array([0]), np.array([2]), 1, out)
    assert caught.value.status == Status.BAD_CHECKSUM


@pytest.mark.parametrize("codec", ["arrow", "lz4"])
def test_rows_past_the_end_are_refused(kernel, codec):
    table = table_of(source_of(np.zeros((5, 8), np.uint8), codec, 4))
    with pytest.raises(GatherError) as caught:
        table.gather(np.array([0]), np.array([4]), 2, np.empty(16, np.uint8))
    assert caught.value.status == Status.BAD_ROW


@pytest.mark.parametrize("chunk_rows", [1, 2, 16])
@pytest.mark.parametrize("order", [[3, 2, 1, 0], [0, 1, 2, 3]])
def test_stacked_frames_are_decoded_once(kernel, chunk_rows, order):
    stored = patchwork(np.random.default_rng(0), 48 * 2000).reshape(48, -1)
    rows = np.arange(3, 48)[:, None] - order
    out = np.empty((*rows.shape, 2000), np.uint8)
    decoded = table_of(source_of(stored, "lz4", chunk_rows)).gather(0 * rows, rows, 1, out, revisit=3)
    assert same_bits(out, stored[rows]) and decoded == stored.nbytes
