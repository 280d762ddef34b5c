"""Shuffle(buffer_bytes=)"""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rolloutstore as rs
from rolloutstore.sampling.samplers import Blocks

EPISODES, STEPS, ROW_BYTES = 100, 1000, 64
STORED = EPISODES * STEPS * ROW_BYTES


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with rs.Writer(path := tmp_path_factory.mktemp("blocks") / "s") as writer:
        for _ in range(EPISODES):
            writer.add({"x": np.zeros((STEPS, ROW_BYTES), "u1")})
    return rs.Windows(rs.open(path), 4)


def make(windows, share=0.1, **options):
    return rs.Loader(windows, 100, sampler=rs.Shuffle(buffer_bytes=STORED * share), output="numpy", **options)


def rows(batches):
    return np.concatenate([batch["_episode"] * STEPS + batch["_start"] for batch in batches])


@settings(max_examples=200)
@given(count=st.integers(1, 300), ranks=st.integers(1, 5), block=st.integers(1, 20), blocks=st.integers(1, 9))
def test_any_sizes_give_a_permutation(count, ranks, block, blocks):
    order = Blocks(block, block * blocks).order
    shares = [
        order(np.arange(rank, count, ranks), count, ranks, lambda *key: hash(key[1:]) % 99) for rank in range(ranks)
    ]
    assert sorted(np.concatenate(shares)) == list(range(count))


@pytest.mark.parametrize("world_size", [1, 3])
def test_an_epoch_has_each_window_once_and_reads_little_twice(windows, world_size):
    shares = [rows(make(windows, rank=rank, world_size=world_size, even=False)) for rank in range(world_size)]
    assert np.array_equal(np.sort(np.concatenate(shares)), rows([windows[:]]))
    fetched = 0
    for share in shares:  # through a cache of chunks of 16 rows, a little larger than the buffer
        cache = {}
        for first, last in zip((share // 16).tolist(), ((share + 3) // 16).tolist(), strict=True):
            for chunk in {first, last}:
                fetched += cache.pop(chunk, True)
                cache[chunk] = False
            while len(cache) > 0.11 * EPISODES * STEPS / 16:
                del cache[next(iter(cache))]
    assert fetched < 1.15 * EPISODES * STEPS / 16


def test_batches_mix_the_blocks_and_epochs_differ(windows):
    loader = make(windows)
    first, second = (rows(loader).reshape(-1, 100) // STEPS for _ in range(2))
    assert np.mean([len(set(batch)) for batch in first]) > 12 and set(first[0]) != set(second[0])
    assert abs(np.corrcoef(np.arange(first.size), first.ravel())[0, 1]) < 0.3


def test_a_buffer_that_holds_everything_is_a_plain_shuffle(windows):
    assert np.array_equal(rows(islice(make(windows, 2), 3)), rows(islice(rs.Loader(windows, 100, output="numpy"), 3)))


@pytest.mark.parametrize("mixed", [False, True])
def test_it_resumes_exactly_even_if_stored_sizes_have_changed(windows, monkeypatch, mixed):
    data = rs.Mix({"a": windows, "b": windows}) if mixed else windows
    loader = make(data, restart=False)
    list(islice(loader, 90))
    monkeypatch.setattr("rolloutstore.sampling.samplers.blocks_within", lambda *_: Blocks(5, 50))
    resumed = make(data, prefetch=0)
    resumed.load_state_dict(loader.state_dict())
    assert np.array_equal(rows(islice(resumed, 50)), rows(islice(loader, 50)))


def test_a_buffer_must_have_a_size():
    with pytest.raises(rs.ArgumentError, match="buffer_bytes"):
        rs.Shuffle(buffer_bytes=0)
