"""The key-frame codec's chunks, against their source rows and against a reader written from the specification."""

import struct
from itertools import pairwise

import google_crc32c
import numpy as np
import pytest
from core_data import same_bits
from hypothesis import given, settings
from hypothesis import strategies as st
from numcodecs import blosc

from rolloutstore.kernel import backend
from rolloutstore.kernel.gather import SourceTable, decode_chunk, encode_chunk
from rolloutstore.kernel.source import (
    SKIP,
    ByteLayout,
    Conversion,
    GatherError,
    MappedColumn,
    Operation,
    Status,
    first_key_flag,
)


def scene(seed, steps, shape=(48, 48, 3)):
    """Sprites that move over a background of texture and flat colour, with a pause."""
    rng = np.random.default_rng(seed)
    background = rng.integers(0, 256, shape, np.uint8)
    background[shape[0] // 2 :] = background[0, 0]
    frames = np.tile(background, (steps, *[1] * len(shape)))
    for sprite in rng.integers(0, 256, (3, 5, 5, *shape[2:]), np.uint8):
        for frame, (y, x) in zip(frames, np.cumsum(rng.integers(-2, 3, (steps, 2)), axis=0) % 40, strict=True):
            frame[y : y + 5, x : x + 5] = sprite
    frames[steps // 2 : steps // 2 + 3] = frames[steps // 2]
    return frames


def source_of(chunks, rows, chunk_rows):
    checksums = np.array([google_crc32c.value(chunk) for chunk in chunks], "<u4")
    sizes = np.array([len(chunk) + 4 for chunk in chunks], np.uint64)
    data = np.frombuffer(b"".join(c + s.tobytes() for c, s in zip(chunks, checksums, strict=True)), np.uint8).copy()
    index = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)
    flags = np.zeros(first_key_flag(len(chunks), len(data)), np.uint8)
    return MappedColumn(
        ByteLayout.KEYFRAME_CHUNKS, data, index, flags, len(rows), rows[0].nbytes, 0, chunk_rows, checksums
    )


def encoded(rows, chunk_rows):
    chunks = [encode_chunk(rows[at : at + chunk_rows], chunk_rows) for at in range(0, len(rows), chunk_rows)]
    return source_of(chunks, rows, chunk_rows)


def gather(source, rows, count, out, **options):
    return SourceTable(1, source.row_bytes, lambda slot: source).gather(0 * rows, rows, count, out, **options)


def rows_by_the_specification(chunk, rows, size):
    keys, *starts = struct.unpack_from(f"<{rows + 2}I", chunk)
    key_bytes, row = chunk[4 * (rows + 2) :][: keys * size], None
    for start, end in pairwise(starts):
        if start != end:
            (count,) = struct.unpack_from("<I", chunk, start)
            bits, row = int.from_bytes(chunk[start + 4 + count : end], "little"), b""
            for token in chunk[start + 4 : start + 4 + count]:
                origin, values = token >> 6, []
                for base, width in (
                    [(0, 0), (1, 0), (2, 0), (3, 0), (4, 2), (8, 3), (16, 5), (0, 12)][token & 7],
                    [(4, 2), (8, 3), (16, 4), (32, 5), (64, 6), (128, 7), (256, 10), (0, 15)][token >> 3 & 7],
                    (0, max([keys, keys * size, 1024, size][origin] - 1, 0).bit_length()),
                ):
                    values.append(base + bits % 2**width)
                    bits >>= width
                literals, length, source = values
                row, end = row + chunk[end - literals : end], end - literals
                first = [source * size + len(row), source, len(row) - source, len(row) - source][origin]
                row += (key_bytes if origin < 2 else row)[first : first + length]
        yield row


def test_the_bytes_are_as_specified():
    frames = np.concatenate(
        [scene(0, 30), scene(1, 30), np.random.default_rng(0).integers(0, 256, (2, 48, 48, 3), "u1")]
    )
    chunk = encode_chunk(frames, 64)
    assert b"".join(rows_by_the_specification(chunk, 64, frames[0].nbytes)) == frames[[*range(62), 61, 61]].tobytes()
    body = struct.unpack_from("<I", chunk, 4 + 4 * 64)[0] + 128
    running = [google_crc32c.value(chunk[: min(end, body)]) for end in range(16384, body + 16384, 16384)]
    assert len(running) > 1 and chunk[body - 128 :] == bytes(128) + np.array(running, "<u4").tobytes()


@settings(max_examples=60)
@given(
    seed=st.integers(0, 2**32),
    row_bytes=st.sampled_from([1, 3, 8, 9, 31, 100, 257, 1030, 5000, 40_000]),
    longest=st.sampled_from([8, 40, 300, 50_000]),
    chunk_rows=st.integers(1, 30),
    count=st.integers(1, 9),
    revisit=st.sampled_from([0, 0, 3, 200]),
)
def test_runs_equal_numpy_indexing(kernel, seed, row_bytes, longest, chunk_rows, count, revisit):
    rng = np.random.default_rng(seed)
    stored = np.tile(rng.integers(0, 256, row_bytes, np.uint8), (23, 1))
    for row in (row for row in stored if rng.random() < 0.8):
        for at, source in rng.integers(row_bytes, size=(min(30, 1 + row_bytes // longest), 2)):
            length = min(int(rng.integers(longest)), row_bytes - max(at, source))
            pieces = [row[source : source + length].copy(), rng.integers(0, 256, length), row[source]]
            row[at : at + length] = pieces[rng.integers(3)]
    rows = rng.integers(-1, 24 - count, size=12)
    want = stored[rows[:, None] + np.arange(count)]
    want[rows < 0] = 0
    fenced = np.full(want.nbytes + 512, 0xAB, np.uint8)
    gather(encoded(stored, chunk_rows), rows, count, fenced[256:-256], revisit=revisit)
    assert same_bits(fenced[256:-256].reshape(want.shape), want)
    assert (fenced[:256] == 0xAB).all() and (fenced[-256:] == 0xAB).all()


@pytest.mark.parametrize("conversion", [Conversion(), Conversion(Operation.UINT8_TO_FLOAT32, 3, 0.5)])
@pytest.mark.parametrize("order", [[3, 2, 1, 0], [0, 1, 2, 3]])
def test_stacked_frames_are_decoded_once(kernel, conversion, order):
    stored, rows = scene(0, 40), np.arange(3, 40)[:, None] - order
    want = np.moveaxis(stored[rows], -1, 2) * np.float32(0.5) if conversion.operation else stored[rows]
    out = np.empty(want.shape, want.dtype)
    assert gather(encoded(stored, 16), rows, 1, out, conversion=conversion, revisit=3) == stored.nbytes
    assert same_bits(out, np.ascontiguousarray(want))


@pytest.mark.parametrize("shape", [(84, 84), (84, 84, 3), (224, 224, 3)])
def test_scenes_get_key_frames_of_their_own_and_beat_lz4(kernel, shape):
    frames = np.concatenate([scene(seed, 30, shape) for seed in range(3)])
    chunk, out, step = encode_chunk(frames, 90), np.empty_like(frames), max(1, 200_000 // frames[0].nbytes)
    decode_chunk(chunk, out)
    assert same_bits(out, frames) and chunk[0] == 3
    assert len(chunk) < 1.25 * sum(
        len(blosc.compress(frames[at : at + step], b"lz4hc", 5, 0)) for at in range(0, 90, step)
    )


def test_many_single_rows_keep_their_places(kernel):
    stored, rng = np.stack([scene(0, 30), scene(1, 30)]), np.random.default_rng(0)
    slots, rows = rng.integers(2, size=300), np.append(0, rng.integers(-2, 30, size=299))
    want = np.where((rows >= 0)[:, None, None, None], stored[slots, rows], 0)
    want[rows == SKIP] = 7
    out = np.full_like(want, 7)
    SourceTable(2, stored[0, 0].nbytes, lambda slot: encoded(stored[slot], 8)).gather(slots, rows, 1, out)
    assert same_bits(out, want)


def test_a_large_output_of_small_rows_is_streamed_whole(kernel):
    stored, rows = scene(0, 40, (47, 47, 3)), np.arange(100) % 33
    out = np.empty((100, 8, 47, 47, 3), np.uint8)
    gather(encoded(stored, 16), rows, 8, out)
    assert same_bits(out, stored[rows[:, None] + np.arange(8)])


def test_noise_stays_raw_and_repeats_are_free():
    noise = np.random.default_rng(0).integers(0, 256, (100, 64, 64, 3), np.uint8)
    assert noise.nbytes < len(encode_chunk(noise, 100)) < 1.003 * noise.nbytes
    assert len(encode_chunk(noise[[0] * 100], 100)) < noise[0].nbytes + 600


def test_every_kernel_encodes_the_same_bytes(kernel):
    chunk = encode_chunk(scene(0, 40), 40)
    backend.select("portable")
    assert encode_chunk(scene(0, 40), 40) == chunk


def test_no_flipped_bit_gives_a_wrong_row(kernel):
    stored = np.concatenate([scene(0, 20), np.random.default_rng(0).integers(0, 256, (6, 48, 48, 3), np.uint8)])
    source, out = encoded(stored, 26), np.empty_like(stored)
    for at in [*range(0, 120, 3), *range(120, len(source.data), 1500), *range(-24, 0)]:
        source.data[at] ^= 16
        source.checked[:] = 0
        with pytest.raises(GatherError):
            gather(source, np.array([0]), 26, out)
        source.data[at] ^= 16


def test_a_chunk_of_another_store_is_refused(kernel):
    source = encoded(scene(0, 9), 9)
    source.expected[0] ^= 1
    with pytest.raises(GatherError) as caught:
        gather(source, np.array([0]), 1, np.empty(source.row_bytes, np.uint8))
    assert caught.value.status == Status.BAD_CHECKSUM


def test_c_and_the_twin_agree_on_damage_that_has_passed_its_checksums(kernel):
    stored, rng, refused = scene(0, 8), np.random.default_rng(0), 0
    chunk = encode_chunk(stored, 8)

    def outcome(damaged, name):
        source, out = source_of([damaged], stored, 8), np.empty_like(stored)
        source.checked[:] = 1
        backend.select(name)
        try:
            gather(source, np.array([0]), 8, out)
        except GatherError as error:
            return error.status
        return out.tobytes()

    for _ in range(150):
        damaged = bytearray(chunk)
        damaged[rng.integers(40) if rng.random() < 0.2 else rng.integers(40 + stored[0].nbytes, len(chunk))] ^= (
            1 << rng.integers(8)
        )
        found = outcome(bytes(damaged), kernel)
        assert found == outcome(bytes(damaged), "portable")
        refused += found == Status.BAD_ENCODING
    assert 10 < refused < 140
