import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import rolloutstore as rs
from rolloutstore.store.stats import stats_of

SHARES = (0, 0.01, 0.37, 0.5, 0.99, 1)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("dtype", ["f4", "f8", "u1", "?"])
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_quantiles_of_few_rows_are_numpys(dtype, shape):
    rows = (np.random.default_rng(0).random((500, *shape)) * 9 // (5 if dtype == "?" else 0.1)).astype(dtype)
    if shape and dtype[0] == "f":
        rows[::3, 0, 0] = rows[:, 1, 1] = np.nan
    stats = stats_of(np.array_split(rows, 7), shape, SHARES)
    want = np.nanquantile(rows.astype(float), SHARES, axis=0)
    np.testing.assert_allclose([stats.quantiles[share] for share in SHARES], want)
    assert stats.rank_error == 0


@pytest.mark.parametrize("piece_rows", [77, 50_000])
def test_streamed_quantiles_keep_their_stated_error(monkeypatch, piece_rows):
    monkeypatch.setattr("rolloutstore.store.stats._MOST_ROWS", 1024)
    rng, count = np.random.default_rng(0), 50_000
    rows = np.stack([rng.standard_cauchy(count), np.arange(count), np.sin(np.arange(count) / 9)], axis=1)
    stats = stats_of(np.array_split(rows, count // piece_rows), (3,), SHARES)
    assert 0 < stats.rank_error <= np.log2(2 * count / 1024) / 1024
    for share in SHARES:
        assert (abs((rows < stats.quantiles[share]).mean(0) - share) <= stats.rank_error + 1 / count).all()


def test_a_range_between_quantiles_ignores_outliers_and_clips_them(tmp_path):
    rows = np.float32([*np.linspace(2, 4, 99), -1e6, 1e6])[:, None]
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"action": rows})
    store = rs.open(tmp_path / "s")
    stats = store.stats("action", quantiles=(0.01, 0.99))
    normalizer, want = stats.to_range(-1, 1, quantiles=(0.01, 0.99), clip=True), np.clip(rows - 3, -1, 1)
    for dtype in ("float32", "float16"):
        served = rs.Windows(store, fields=[rs.Field("action", normalize=normalizer, dtype=dtype)])[:]["action"][:, 0]
        np.testing.assert_allclose(served, want, atol=1e-3)
    np.testing.assert_allclose(normalizer(torch.from_numpy(rows)), want, atol=1e-5)
    assert stats.to_range(quantiles=(0.01, 0.99))(rows).max() > 1e5
    for wrong, words in [
        ((0.1, 0.9), r"quantiles=\(0.1, 0.9\)"),
        ((0.99, 0.01), "lower and a higher"),
        ((1, 99), "0 to 1"),
    ]:
        with pytest.raises(rs.ArgumentError, match=words):
            stats.to_range(quantiles=wrong)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_checkpoint_restores_statistics_exactly(tmp_path, shape):
    stats = stats_of([np.random.default_rng(0).random((9, *shape))], shape, (0.1, 0.9))
    saved = [stats, stats.to_range(quantiles=(0.1, 0.9), clip=True)]
    torch.save(saved, tmp_path / "c.pt")
    for restored in (torch.load(tmp_path / "c.pt"), pickle.loads(pickle.dumps(saved))):
        np.testing.assert_equal(list(map(vars, restored)), list(map(vars, saved)))
        assert list(map(type, restored)) == [rs.Stats, rs.Normalizer]


def test_a_fresh_process_restores_a_normalizer_whichever_is_imported_first(tmp_path):
    torch.save({"action": rs.Normalizer(np.array([1.0]), np.array([2.0]))}, tmp_path / "c.pt")
    for modules in ("rolloutstore, torch", "torch, rolloutstore"):
        code = f"import sys, {modules}; assert torch.load(sys.argv[1])['action']([5.0]) == [2]"
        subprocess.run([sys.executable, "-c", code, tmp_path / "c.pt"], check=True)


@pytest.mark.parametrize("first", [1.7e9, np.int64(1_700_000_000_000), np.int32(2_000_000_000)])
@pytest.mark.parametrize("options", [{}, {"pad": True}])
def test_values_far_from_zero_keep_their_differences(tmp_path, first, options):
    column = first + np.arange(8, dtype=np.asarray(first).dtype)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": column})
    store = rs.open(tmp_path / "s")
    to_unit = store.stats("x").to_range(0, 1)
    served = rs.Windows(store, 8, fields=[rs.Field("x", normalize=to_unit)], **options)[0]["x"]
    for normalised in (served, to_unit(column), to_unit(torch.from_numpy(column))):
        np.testing.assert_allclose(normalised, np.arange(8) / 7, atol=1e-6)
    assert served.dtype == np.float32


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_normalizer_takes_numbers_in_any_form(kind):
    assert rs.Normalizer(kind([1, 2]), 2)([3, 8]).tolist() == [1, 3]
    with pytest.raises(rs.ArgumentError, match="spread"):
        rs.Normalizer(0, kind([1, 0]))


def test_statistics_of_served_pictures_normalise_them(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (9, 8, 6, 3), np.uint8)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": frames})
    store, planes = rs.open(tmp_path / "s"), frames.transpose(0, 3, 1, 2)
    stats = rs.Windows(store, fields=[rs.Field("x", channels_first=True)]).stats("x")
    served = rs.Windows(store, 9, fields=[rs.Field("x", channels_first=True, normalize=stats)])[0]["x"]
    np.testing.assert_allclose(served, (planes - planes.mean(0)) / planes.std(0), atol=1e-5)
