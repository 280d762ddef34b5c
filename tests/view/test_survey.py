"""Measures of trouble and lines of plots, against brute force."""

from itertools import groupby

import numpy as np
import pytest
from view.viewer_stores import damage, robot_episode, robot_store, surveyed, write_store

import rolloutstore as rs
from rolloutstore.format import storage
from rolloutstore.store.store import snapshot_of
from rolloutstore.view import survey as surveys
from rolloutstore.view.survey import Inspection
from rolloutstore.view.traces import trace


def longest_repeat(rows):
    return max(len(list(run)) for _, run in groupby(row.tobytes() for row in rows)) - 1


@pytest.mark.parametrize("piece_bytes", [700, 1 << 22])
def test_measures_equal_brute_force_however_rows_are_cut(tmp_path, monkeypatch, piece_bytes):
    rng, expected = np.random.default_rng(0), []
    with rs.Writer(tmp_path / "s") as writer:
        for length in [1, *rng.integers(20, 60, 20).tolist(), 1]:
            action = (rng.random(length) < 0.2).cumsum() % 3
            frames = ((rng.random(length) < 0.2).cumsum() % 2).astype(np.uint8)[:, None, None] + np.zeros((8, 8), "u1")
            rows, reward = rng.normal(size=(length + 3, 5)), rng.normal(size=length)
            spikes, holes = rng.random((2, *rows.shape)) < 0.005
            rows[spikes], rows[holes] = -1e4, rng.choice([np.nan, np.inf])
            columns = {"action": action, "camera": frames, "obs": rows[2:], "reward": reward}
            writer.add(columns, history={"obs": rows[:2]})
            counts = holes.sum(), (spikes & ~holes).sum(), longest_repeat(frames), longest_repeat(action)
            expected.append((reward.sum(), *counts))
    monkeypatch.setattr(storage, "SLICE_BYTES", piece_bytes)
    table = surveyed(rs.open(tmp_path / "s")).table
    found = [table[name].to_numpy() for name in ("return", "nonfinite", "outliers", "frozen", "idle")]
    np.testing.assert_allclose(np.transpose(found), expected)
    assert np.any(expected, axis=0).all()


def test_outliers_are_spikes_and_wrong_units_but_not_flags_counters_or_sparse_rewards(tmp_path):
    rng, steps = np.random.default_rng(0), np.arange(50)
    episodes = [
        {
            "angle": rng.uniform(-3, 3, 50),
            "index": 50 * id + steps,
            "clock": 1.7e9 + 60 * id + steps / 30,
            "reward": 100.0 * (steps == 49) * (id % 2),
            "unused": np.zeros(50, np.float32),
        }
        for id in range(6)
    ]
    episodes[2]["angle"], episodes[4]["unused"][7] = np.full(50, 120.0), 1e6
    assert surveyed(write_store(tmp_path / "s", episodes)).table["outliers"].to_pylist() == [0, 0, 50, 0, 1, 0]


def healthy_episode(id):
    """What is rare here happens in episode 1 alone, or at one step."""
    rng, length = np.random.default_rng(id), 2000 if id == 1 else 30
    steps = np.arange(length)
    rare = (steps > 20) * (id == 1)
    moving = rng.normal(size=(length, 2))
    return {
        "reward": -0.1 + rng.integers(0, 3, length) * 1e-14 + 3.1 * (steps == 7) - 100 * (steps == 1999),
        "reward_parts": moving + 5000 * rare[:, None],
        "state": np.c_[moving, 255 * rare, rng.normal(0, 1e-3, length) + 40 * rare, 1.7e9 + 3e6 * rare + steps],
        "contact": np.c_[rare, rare] * 900.0,
        "time": steps / 2,
        "embedding": np.tile(rng.normal(size=64), (length, 1)),
        "matrix": rng.normal(size=(length, 32, 64)).astype(np.float32),
        "counts": rng.integers(0, 9, (length, 32, 32), np.int32),
        "depth": np.where(rare[:, None, None], 65535, np.full((8, 8), 300)).astype(np.uint16),
    }


def test_rare_but_healthy_values_are_no_outliers(tmp_path):
    table = surveyed(write_store(tmp_path / "s", map(healthy_episode, range(6)))).table
    assert table["outliers"].to_pylist() == [0] * 6


@pytest.mark.parametrize("count", [1, 2, 7])
def test_one_spike_is_found_in_any_column_however_few_the_episodes(tmp_path, count):
    episodes = [healthy_episode(id) for id in range(2, 2 + count)]
    names = [name for name in episodes[0] if name != "depth"]
    for name in names:
        episodes[-1][name][29:].flat[0] = -1e6
    store = snapshot_of(write_store(tmp_path / "s", episodes))
    survey = Inspection(store)
    survey.advance(survey.results, np.inf)
    assert survey.columns()["outliers"].to_pylist() == [0] * (count - 1) + [len(names)]
    found = [each for each in survey.findings(count - 1)[0] if each.measure == "outliers"]
    assert {(each.column, each.step, each.element, each.largest) for each in found} == {
        (name, 29, 0, "-1000000") for name in names
    }


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "BipedalWalker-v3"])
def test_real_episodes_have_no_outliers(tmp_path, name):
    gymnasium = pytest.importorskip("gymnasium")
    pytest.importorskip("Box2D")
    from rolloutstore.gym import Recorder

    with Recorder(gymnasium.make(name, max_episode_steps=150), tmp_path / "s", commit_every=12) as env:
        env.action_space.seed(0)
        for seed in range(12):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
    assert surveyed(rs.open(tmp_path / "s")).table["outliers"].to_pylist() == [0] * 12


@pytest.mark.parametrize("piece_bytes", [700, 1 << 22])
def test_findings_name_the_worst_elements_however_rows_are_cut(tmp_path, monkeypatch, piece_bytes):
    rows = np.random.default_rng(0).normal(size=(400, 20))
    for element in range(12):
        rows[300 + element, element] = 1e6 * (element + 1)
        rows[20 * element : 20 * element + element + 1, element + 8] = np.nan
    rows[3, 11] = 1e6
    monkeypatch.setattr(storage, "SLICE_BYTES", piece_bytes)
    found, _ = Inspection(snapshot_of(write_store(tmp_path / "s", [{"x": rows}]))).findings(0)
    assert [(each.measure, each.element, each.step, each.count, each.more) for each in found] == [
        *(("nonfinite", e + 8, 20 * e, e + 1, 7 * (e == 7)) for e in range(11, 6, -1)),
        *(("outliers", e, 300 + e, 1 + (e == 11), 7 * (e == 7)) for e in range(11, 6, -1)),
    ]


def test_what_is_unchecked_or_missing_is_not_called_zero(tmp_path):
    depth = np.ones((3, 32, 32), np.float32)
    store = write_store(tmp_path / "s", [{"depth": depth * np.nan, "x": np.ones(3)}])
    store.add_columns(lambda x: {"reward": x}, inputs=["x"], progress=False)
    survey = Inspection(snapshot_of(write_store(tmp_path / "s", [{"depth": depth, "x": np.ones(3)}])))
    survey.advance(["returns", "numbers"], np.inf)
    assert [survey.columns()[name].to_pylist() for name in ("nonfinite", "damaged")] == [[None, None]] * 2
    survey.advance(["frames"], np.inf)
    assert [survey.columns()[name].to_pylist() for name in ("nonfinite", "return")] == [[depth.size, 0], [3, None]]


def test_a_slow_movement_in_a_video_is_not_frozen(tmp_path):
    pytest.importorskip("av")
    fading = (60 + np.arange(60, dtype=np.uint8))[:, None, None, None] + np.zeros((32, 32, 3), np.uint8)
    with rs.Writer(tmp_path / "s", codec="video") as writer:
        writer.add({"camera": fading})
    assert surveyed(rs.open(tmp_path / "s")).table["frozen"][0].as_py() < 10


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_a_frozen_camera_is_found_in_lossy_frames(tmp_path, codec):
    pytest.importorskip("av" if codec == "video" else "simplejpeg")
    texture = np.random.default_rng(0).integers(0, 256, (6, 40, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    moving = np.stack([texture[:, 3 * step : 3 * step + 64] for step in range(60)])
    with rs.Writer(tmp_path / "s", codec={"camera": codec}) as writer:
        writer.add({"camera": moving})
        writer.add({"camera": moving[np.r_[:20, [19] * 30, 50:60]]})
    fine, frozen = surveyed(rs.open(tmp_path / "s")).table["frozen"].to_pylist()
    assert fine == 0
    assert frozen == 30 if codec == "jpeg" else 20 <= frozen <= 30


@pytest.mark.parametrize("is_one_segment", [False, True])
def test_each_episode_is_judged_by_its_own_codec(tmp_path, is_one_segment):
    pytest.importorskip("av")
    texture = np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)
    still = np.stack([texture] * 30)
    flickering = still + (np.arange(30, dtype=np.uint8) % 2)[:, None, None, None]
    for codec, frames in (("video", still), ("video" if is_one_segment else "lz4", flickering)):
        with rs.Writer(tmp_path / "s", codec=codec) as writer:
            writer.add({"camera": frames})
    store = rs.open(tmp_path / "s")
    if is_one_segment:
        store = store.save(tmp_path / "copy").update(1, camera=flickering)
        assert [entry.columns["camera"].codec for entry in snapshot_of(store).manifest.segments] == ["parts"]
    frozen, fine = surveyed(store).table["frozen"].to_pylist()
    assert frozen >= 20 and fine == 0


def test_work_comes_in_small_parts_and_urgent_episodes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(surveys, "_BATCH_STEPS", 1)
    survey, stages = Inspection(snapshot_of(robot_store(tmp_path / "s"))), []
    while not survey.advance(["frames"], 0, [2]):
        stages.append(tuple(survey.columns()["frozen"].to_pylist()))
    assert list(dict.fromkeys(stages)) == [(None,) * 4, (None, None, 40, None), (0, None, 40, None), (0, 0, 40, None)]
    assert [check["done"] for check in survey.progress()] == [0, 0, 4]


def test_only_what_an_edit_touched_is_measured_again(tmp_path):
    robot_store(tmp_path / "s", 4)
    store = robot_store(tmp_path / "s", 2)
    survey = Inspection(snapshot_of(store))
    survey.advance(survey.results, np.inf)
    store = store.delete(0).update(5, action=robot_episode(0)["action"])
    survey = Inspection(snapshot_of(store), survey)
    assert survey.columns()["frozen"].to_pylist() == [0, 40, 0, 0, 0]
    assert survey.results["numbers"].done.tolist() == [True, True, True, False, False]
    survey.advance(survey.results, np.inf)
    assert survey.columns()["nonfinite"].to_pylist() == [50, 0, 0, 0, 0]


def test_a_damaged_file_marks_its_own_episodes(tmp_path):
    damage(robot_store(tmp_path / "s", 2)[0], "reward")
    table = surveyed(robot_store(tmp_path / "s", 2)).table
    assert table["damaged"].to_pylist() == [True, True, False, False]
    assert table["outliers"].to_pylist() == [None, 1, 0, 1]
    assert table["return"].to_pylist() == [None, None, pytest.approx(16), pytest.approx(16)]


def test_a_long_trace_keeps_each_runs_extremes_and_marks(tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=(1000, 3))
    values[15, 2], values[990:, 0] = np.inf, np.nan
    view = snapshot_of(write_store(tmp_path / "s", [{"x": values}])).column("x")
    monkeypatch.setattr(storage, "SLICE_BYTES", 230)
    found, runs = trace(view, range(1000), 200, [1]), values[:, 1].reshape(100, 10)
    extremes = np.stack([runs.min(axis=1), runs.max(axis=1)], axis=1).ravel()
    np.testing.assert_allclose(found.heights, [(extremes - runs.min()) / np.ptp(runs)])
    assert found.marks == [("nan", 990, 999), ("inf", 10, 19)]


@pytest.mark.parametrize(
    ("values", "heights", "extent"),
    [
        (2**62 + np.arange(3), [0, 0.5, 1], (str(2**62), str(2**62 + 2))),
        (np.array([-128, 127], np.int8), [0, 1], ("-128", "127")),
        (np.array([-1.7e308, 1.7e308]), [0, 1], ("-1.7e+308", "1.7e+308")),
        (np.array([1, 1.00001]), [0, 1], ("1", "1.00001")),
        (np.array([0, 4e-16]), [0.5, 0.5], ("0", "4e-16")),
        (np.array([0.1, np.nextafter(np.float32(0.1), np.float32(1))], np.float32), [0.5, 0.5], ("0.1", "0.1")),
    ],
)
def test_a_trace_tells_small_changes_from_rounding(tmp_path, values, heights, extent):
    found = trace(snapshot_of(write_store(tmp_path / "s", [{"x": values}])).column("x"), range(len(values)), 10)
    assert (found.heights.tolist(), found.extent) == ([heights], extent)
