"""Each export, opened with the library that its users would use."""

import subprocess
import sys
import warnings

import minari
import numpy as np
import pandas as pd
import polars as pl
import pytest
import zarr
from click.testing import CliRunner
from export.export_stores import assert_holds, assert_same, rich_episodes, usual_episodes, write
from gymnasium import spaces

import rolloutstore as rs
from rolloutstore.cli.main import main

EPISODES = rich_episodes()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("formats") / "s", EPISODES)


def steps(name):
    return np.concatenate([columns[name][: len(columns["reward"])] for columns, _, _ in EPISODES])


def losses(store, path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rs.export(store, path, **options)
    return "\n".join(str(warning.message) for warning in caught if warning.category is rs.RolloutStoreWarning)


def test_npz_files_load_without_pickle(store, tmp_path):
    rs.export(store, tmp_path / "out", format="npz")
    for path, (columns, meta, history) in zip(sorted((tmp_path / "out").iterdir()), EPISODES, strict=True):
        with np.load(path) as archive:
            assert set(archive.files) == {*columns, *meta, "history_obs"}
            assert archive["note"].tolist() == columns["note"].tolist()
            for name, rows in (columns | meta | {"history_obs": history["obs"]}).items():
                if name != "note":
                    assert_same(archive[name], rows)


@pytest.mark.parametrize("lengths", [(5, 5, 5), (9, 3, 14)])
def test_a_series_is_stacked_or_ragged_and_has_no_frames(tmp_path, lengths):
    episodes = rich_episodes(lengths)
    assert "'obs' is left out" in losses(write(tmp_path / "s", episodes), tmp_path / "series.npz")
    is_ragged = len(set(lengths)) > 1
    with np.load(tmp_path / "series.npz", allow_pickle=is_ragged) as series:
        assert "obs" not in series
        assert (series["mu"].shape, series["mu"].dtype) == (((3,), object) if is_ragged else ((3, 5, 4), np.float16))
        for position, (columns, meta, _) in enumerate(episodes):
            assert_same(series["mu"][position], columns["mu"])
            assert_same(series["action"][position], columns["action"])
            assert series["task"][position] == meta["task"]


def test_parquet_has_a_row_for_each_step(store, tmp_path):
    rs.export(store, tmp_path / "out.parquet")
    frame = pl.read_parquet(tmp_path / "out.parquet")
    for name in ("obs", "action", "reward", "terminated", "robot/clock", "note"):
        assert_same(frame[name].to_numpy(), steps(name))
    assert frame["task"].to_list() == ["täsk 0"] * 9 + ["täsk 1"] * 3 + ["täsk 0"] * 14
    assert np.flatnonzero(frame["final_obs"].list.len()).tolist() == [8, 11, 25]
    assert pd.read_parquet(tmp_path / "out.parquet").groupby("_episode").size().tolist() == [9, 3, 14]


def test_zarr_is_flat_with_episode_ends(store, tmp_path):
    rs.export(store, tmp_path / "out.zarr")
    root = zarr.open_group(tmp_path / "out.zarr", mode="r")
    assert root["meta/episode_ends"][:].tolist() == [9, 12, 26]
    for name in ("obs", "action", "mu", "terminated"):
        assert_same(root["data"][name][:], steps(name))
    assert_same(root["final_obs"][1], EPISODES[1][0]["obs"][-1])
    assert_same(root["history_obs"][2], EPISODES[2][2]["obs"])
    assert root["episodes/task"][:].tolist() == ["täsk 0", "täsk 1", "täsk 0"]


def test_minari_loads_and_lists_its_export(store, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    rs.export(store, tmp_path / "car" / "random-v0", format="minari")
    dataset = minari.load_dataset("car/random-v0")
    assert list(minari.list_local_datasets()) == ["car/random-v0"]
    assert (dataset.total_episodes, dataset.total_steps, dataset.spec.version) == (3, 26, 0)
    assert dataset.observation_space == spaces.Box(0, 255, (32, 32, 3), np.uint8)
    values = dataset.storage.get_episode_metadata(range(3))
    for found, value, (columns, meta, _) in zip(dataset, values, EPISODES, strict=True):
        fields = (found.observations, found.actions, found.rewards, found.terminations, found.truncations)
        for rows, name in zip(fields, ("obs", "action", "reward", "terminated", "truncated"), strict=True):
            assert_same(rows, columns[name])
        assert_same(found.infos["robot"]["clock"], columns["robot/clock"])
        assert (value["task"], value["seed"]) == (meta["task"], meta["seed"])
        assert found.actions[0] in dataset.action_space


def minari_episode(tmp_path, columns, alignment):
    store = write(tmp_path / "s", [(columns, {}, {})], alignment=alignment)
    said = run("export", store.path, tmp_path / "out", "--format", "minari", "--stand-ins").output
    dataset = minari.MinariDataset(tmp_path / "out" / "data")
    assert dataset.total_steps == len(dataset[0]) == len(dataset[0].actions)
    return dataset, dataset[0], said


def test_minari_gets_nested_observations_and_says_what_stands_in(tmp_path):
    obs = {"mission": ["go", "stöp", "go"], "grid": {"seen": np.eye(3, dtype=bool), "turn": np.arange(3, dtype="u1")}}
    dataset, episode, said = minari_episode(tmp_path, {"obs": obs, "action": [0, 3, 1], "done": [0, 0, 1]}, None)
    assert episode.observations["mission"] == ["go", "stöp", "go", "go"]
    assert_same(episode.observations["grid"]["seen"], np.eye(3, dtype=bool)[[0, 1, 2, 2]])
    assert {"mission": "stöp", "grid": {"seen": np.ones(3, bool), "turn": 2}} in dataset.observation_space
    assert dataset.action_space == spaces.Discrete(4)
    assert (episode.terminations.tolist(), episode.truncations.tolist()) == ([False] * 3, [False, False, True])
    for words in ("alignment is unknown", "last row stands there twice", "no 'reward'", "no 'terminated'"):
        assert words in said


@pytest.mark.parametrize(
    ("lacking", "words"), [("reward", "no 'reward'"), ("terminated", "no 'terminated'"), ("final", "twice")]
)
def test_minari_gets_no_made_up_rows_unasked(tmp_path, lacking, words):
    columns = {"obs": np.arange(3.0 + (lacking != "final")), "action": [0, 1, 2], "reward": [0, 0, 1.0]}
    columns = {name: rows for name, rows in (columns | {"terminated": [0, 0, 1]}).items() if name != lacking}
    with pytest.raises(rs.SchemaError, match=f"{words}.*stand_ins=True"):
        rs.export(write(tmp_path / "s", [(columns, {}, {})]), tmp_path / "out", format="minari")


def test_minari_takes_the_final_observation_from_next_obs(tmp_path):
    columns = {"obs": np.arange(3.0), "next_obs": np.arange(3.0) + 1, "action": np.zeros(3)}
    _, episode, said = minari_episode(tmp_path, columns, "obs_first")
    assert episode.observations.tolist() == [0, 1, 2, 3]
    assert "twice" not in said


def test_minari_prints_an_episode_that_has_no_infos(tmp_path):
    _, episode, _ = minari_episode(tmp_path, {"obs": np.arange(4.0), "action": np.zeros(3)}, "obs_first")
    assert episode.infos == {} and "total_steps=3" in str(episode)


def test_minari_pairs_an_observation_with_the_action_after_it(tmp_path):
    columns = {"obs": [10.0, 11, 12], "action": [0, 1, 2], "reward": [5.0, 6, 7], "terminated": [False, False, True]}
    _, episode, said = minari_episode(tmp_path, columns, "action_first")
    assert [rows.tolist() for rows in (episode.observations, episode.actions, episode.rewards)] == [
        [10, 11, 12],
        [1, 2],
        [6, 7],
    ]
    assert (episode.terminations.tolist(), episode.truncations.tolist()) == ([False, True], [False, False])
    assert "one step less" in said


def run(*arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        return CliRunner().invoke(main, list(map(str, arguments)))


def test_the_command_says_what_is_left_out_and_how_to_keep_names(tmp_path):
    episodes = usual_episodes()
    for columns, _, _ in episodes:
        columns["acts"] = columns.pop("action")
    output = run("export", write(tmp_path / "s", episodes).path, tmp_path / "out.npz").output
    for words in ("Warning: A series holds no frames", "3 episodes, 26 steps", "allow_pickle", "--rename acts=acts"):
        assert words in output
    assert run("convert", tmp_path / "out.npz", tmp_path / "back", "--rename", "acts=acts").exit_code == 0
    for columns, _, _ in episodes:
        del columns["obs"]
    assert_holds(rs.open(tmp_path / "back"), episodes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out"], "does not tell the format. Give one of: lerobot, minari, npz, parquet, series, zarr"),
        (["out", "--format", "csv"], "'csv' is not a format"),
        (["out", "--format", "parquet"], "End its name in .parquet"),
        (["out.zarr", "--column", "rewards"], "Did you mean 'reward'"),
        (["out", "--format", "minari", "--column", "obs"], "needs an 'action' column"),
        (["kept.parquet"], "never overwritten"),
    ],
)
def test_a_refusal_leaves_nothing(store, tmp_path, arguments, message):
    (tmp_path / "kept.parquet").write_text("mine")
    result = run("export", store.path, tmp_path / arguments[0], *arguments[1:])
    assert result.exit_code == 1
    assert message in result.output
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.parquet", "mine")]


def test_what_cannot_be_written_is_refused_or_said(tmp_path, monkeypatch):
    store = write(tmp_path / "s", [({"obs": ["a\0"], "action": [1]}, {}, {})], attrs={"long": "x" * 70_000})
    for format in ("npz", "minari"):
        with pytest.raises(rs.SchemaError, match="'obs' has NUL"):
            rs.export(store, tmp_path / "out", format=format)
    with pytest.raises(rs.ArgumentError, match="nothing to export"):
        rs.export(store[:0], tmp_path / "out.zarr")
    assert "attrs are too large" in losses(store, tmp_path / "out.npz", columns="action")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(rs.MissingExtraError, match=r"pip install '\.\[hdf5\]'"):
        rs.export(store, tmp_path / "out", format="minari")


def test_nul_characters_in_history_are_refused_too(tmp_path):
    store = write(tmp_path / "s", [({"obs": ["a"], "action": [1]}, {}, {"obs": np.array(["b\0"], object)})])
    with pytest.raises(rs.SchemaError, match="'obs' has NUL"):
        rs.export(store, tmp_path / "out", format="npz")


def test_damage_met_halfway_leaves_nothing(tmp_path):
    write(tmp_path / "s", usual_episodes())
    store = write(tmp_path / "s", usual_episodes())
    max(store.path.glob("segments/*/obs.zarr/c.*")).unlink()
    with pytest.raises(rs.CorruptStoreError):
        rs.export(store, tmp_path / "out", format="npz")
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_exporting_needs_neither_torch_nor_minari(store, tmp_path):
    code = """
import sys, rolloutstore as rs
for format, name in {"npz": "a", "parquet": "b.parquet", "zarr": "c", "minari": "d"}.items():
    rs.export(sys.argv[1], name, format=format)
assert not {"torch", "minari", "gymnasium"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, store.path], cwd=tmp_path, check=True)
