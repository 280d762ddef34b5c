"""What a release promises: its programs keep working, and its stores keep opening."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from core_data import same_bits

import rolloutstore as rs
from rolloutstore.cli.main import COMMANDS, main

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_every_help_has_an_example(command):
    result = CliRunner().invoke(main, [*command, "--help"])
    assert result.exit_code == 0 and " ".join(["rolloutstore", *command]) in result.output.partition("Example")[2]


def test_the_version_names_the_kernel(monkeypatch):
    monkeypatch.setenv("ROLLOUTSTORE_KERNEL", "portable")
    printed = subprocess.check_output([sys.executable, "-m", "rolloutstore", "--version"], text=True)
    assert printed == f"rolloutstore {rs.__version__} (C kernel, portable)\n"


def test_a_split_holds_out_the_same_episodes_in_every_release(tmp_path):
    """The hash shares its mixer with the shuffle, so tuning that would move validation data into training."""
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(40):
            writer.add({"x": [number]}, meta={"task": f"task {number % 4}"})
    store = rs.open(tmp_path / "s")
    assert store.split(0.25, seed=0)[1].episodes["id"].to_pylist() == [1, 3, 6, 9, 12, 13, 15, 20, 25, 26, 35]
    assert set(store.split(0.5, seed=0, by="task")[1].episodes["task"].to_pylist()) == {"task 1"}


def version_1_episode(number):
    """What data/version-1.rollouts holds. `obs` begins with two rows of history."""
    steps = 2 + number
    return {
        "obs": ((np.arange(steps + 3)[:, None] + np.arange(1024) // 100 + number) % 256)
        .astype("u1")
        .reshape(-1, 32, 32),
        "state/joints": np.arange(2.0 * steps + 2, dtype="f4").reshape(-1, 2) / 7,
        "action": np.arange(steps) - number,
        "reward": np.where(np.arange(steps) == 1, np.nan, 0.1 * number),
        "terminated": np.arange(steps) == steps - 1,
        "note": np.array([f"é {t}" for t in range(steps)], object),
    }


def test_a_store_of_format_version_1_opens_whole_and_takes_more(tmp_path, kernel):
    """Its segments are lz4, zstd and raw. Episode 0 was evicted, and episode 3 came after `mu` was added."""
    store = rs.open(shutil.copytree(DATA / "version-1.rollouts", tmp_path / "s"))
    store.verify()
    assert (store.episodes["id"].to_pylist(), store.alignment, store.attrs) == ([1, 2, 3], "obs_first", {"env": "tiny"})
    for episode in store:
        want = version_1_episode(episode.id)
        assert same_bits(episode.history("obs"), want["obs"][:2]) and same_bits(episode["obs"], want.pop("obs")[2:])
        assert list(episode["note"]) == list(want.pop("note"))
        assert all(same_bits(episode[name], rows) for name, rows in want.items())
        assert (episode.source, episode.meta["task"], episode.meta["goal"].tolist()) == (
            f"run {episode.id}",
            "reach",
            [episode.id, 1],
        )
        assert "mu" not in episode if episode.id == 3 else same_bits(episode["mu"], (want["action"] / 2).astype("f2"))
    more = version_1_episode(4)
    with rs.Writer(store.path) as writer:
        writer.add({**more, "obs": more["obs"][2:]}, history={"obs": more["obs"][:2]})
    assert same_bits(store.refresh().by_id(4)["reward"], more["reward"])


def test_a_store_of_format_version_2_opens_whole_and_takes_more(tmp_path, kernel):
    """It has pages, and segments in lz4, zstd, raw and keyframe. Episode 1 was deleted and compacted away, and 5
    deleted only. The action of 2 was updated, and `note` was renamed."""
    store = rs.open(shutil.copytree(DATA / "version-2.rollouts", tmp_path / "s"))
    store.verify()
    assert store.episodes.select(["id", "won"]).to_pydict() == {
        "id": [0, 2, 3, 4, 6, 7],
        "won": [None, None, True, None, None, False],
    }
    for episode in store:
        want = version_1_episode(episode.id)
        want["action"] *= -1 if episode.id == 2 else 1
        assert same_bits(episode.history("obs"), want["obs"][:2]) and same_bits(episode["obs"], want.pop("obs")[2:])
        assert list(episode["remark"]) == list(want.pop("note"))
        assert all(same_bits(episode[name], rows) for name, rows in want.items())
    with rs.Writer(store.path) as writer:
        writer.add(store[0], history={"obs": store[0].history("obs")})
    assert same_bits(store.refresh().by_id(8)["obs"], version_1_episode(0)["obs"][2:])


def test_rows_of_changing_length_in_format_version_3():
    store = rs.open(DATA / "ragged.rollouts")
    store.verify()
    rows = [[np.arange(3 * count, dtype="f4").reshape(-1, 3).tolist() for count in counts] for counts in ((2, 0), (1,))]
    assert [[row.tolist() for row in episode["points"][:]] for episode in store] == rows


def test_a_store_of_format_version_3_opens_whole_and_takes_more(tmp_path):
    """Episode 1 was deleted and compacted away, and 4 deleted only. `reward` was replaced before 5 came, the action
    of 2 was updated after `twice` was computed from it, and `task` was renamed."""
    store = rs.open(shutil.copytree(DATA / "version-3.rollouts", tmp_path / "s"))
    store.verify()
    assert store.episodes.select(["id", "job"]).to_pydict() == {"id": [0, 2, 3, 5], "job": ["reach"] * 4}
    for episode in store:
        want = version_1_episode(episode.id)
        want |= {"twice": 2 * want["action"], "reward": -want["reward"], "obs": want["obs"][2:]}
        want["action"] *= -1 if episode.id == 2 else 1
        lacking = {2: {"twice"}, 5: {"twice", "reward"}}.get(episode.id, set())
        assert set(episode) == want.keys() - lacking and list(episode["note"]) == list(want.pop("note"))
        assert all(same_bits(episode[name], want[name]) for name in want.keys() - lacking)
    store = store.add_columns(lambda r: {"reward": -r}, inputs=["reward"], replace=False, progress=False)
    assert store.by_id(5)["reward"][0] == -0.5
