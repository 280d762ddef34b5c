import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rolloutstore.kernel import draw, twin


@settings(max_examples=40)
@given(size=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_permute_is_the_twins_permutation(kernel, size, key):
    shuffled, by_twin = draw.permute(np.arange(size), size, key), np.arange(size)
    twin.permute(by_twin, size, key)
    assert sorted(shuffled) == list(range(size)) and (shuffled == by_twin).all()


@pytest.mark.parametrize("size", [5, 40])
def test_every_pair_is_as_likely_to_come_first(size):
    keys = np.random.default_rng(0).integers(2**63, size=30 * size * size).tolist()
    pairs = np.array([draw.permute(np.arange(2), size, key) for key in keys])
    counts = np.bincount(pairs[:, 0] * size + pairs[:, 1], minlength=size * size)[~np.eye(size, dtype=bool).ravel()]
    chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert chi_square < len(counts) + 5 * np.sqrt(2 * len(counts))


def test_neighbours_scatter_in_a_large_shuffle():
    size = 10**8 + 7
    shuffled = draw.permute(np.arange(100_000), size, 1) / size
    assert abs(shuffled.mean() - 0.5) < 0.005
    assert all(abs(np.corrcoef(shuffled[:-lag], shuffled[lag:])[0, 1]) < 0.015 for lag in (1, 2, 8192))


@given(
    bounds=st.lists(st.integers(0, 50), min_size=1, max_size=40).map(sorted),
    indices=st.lists(st.integers(-3, 60), max_size=40),
)
def test_locate_finds_the_last_bound_not_above(kernel, bounds, indices):
    want = [max([0, *(i for i, bound in enumerate(bounds) if bound <= index)]) for index in indices]
    assert draw.locate(np.array(bounds), np.array(indices, np.int64)).tolist() == want


@settings(max_examples=40)
@given(size=st.integers(1, 700), seed=st.integers(0, 1000))
def test_the_tree_draws_as_a_running_sum_does(kernel, size, seed):
    rng = np.random.default_rng(seed)
    weights = rng.integers(0, 4, size).astype(float)  # whole numbers, so that no sum rounds
    tree = draw.SumTree(weights)
    leaves, values = rng.integers(size, size=50), rng.integers(1, 4, 50).astype(float)
    tree.set(leaves, values)
    for leaf, value in zip(leaves, values, strict=True):
        weights[leaf] = value
    fractions = np.append(rng.random(200), 0)
    assert tree.total == weights.sum()
    assert (tree.draw(fractions.copy()) == np.searchsorted(weights.cumsum(), fractions * weights.sum(), "right")).all()


def test_rounding_never_draws_a_leaf_without_weight(kernel):
    rng = np.random.default_rng(0)
    for _ in range(200):
        weights = 10.0 ** rng.uniform(-20, 20, 300) * (rng.random(300) < 0.1)
        assert weights[draw.SumTree(weights).draw(np.array([0, 0.5, np.nextafter(1, 0)]))].all()
