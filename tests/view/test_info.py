import json

import numpy as np
import pytest
from click.testing import CliRunner

import rolloutstore as rs
from rolloutstore.cli.main import main


def info(*arguments):
    result = CliRunner().invoke(main, ["info", *map(str, arguments)])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def path(tmp_path):
    with rs.Writer(tmp_path / "s", alignment="obs_first", attrs={"env": "\x1b[2Jcar"}) as writer:
        for index, length in enumerate((4, 6)):
            state = np.stack([np.arange(length) - index, np.full(length, 7)], axis=1).astype(np.float32)
            reward = np.array([np.nan, np.inf, -2.5, 3, np.nan, 1][:length])
            columns = {
                "obs": np.full((length + 1, 32, 32, 3), 10 + index, np.uint8),
                "state": state,
                "reward": reward,
                "clock": 2**62 + np.arange(length),
                "unset": np.full(length, np.nan, np.float16),
                "done": np.zeros(length, bool),
                "\x1b[31mnote": ["same"] * length,
            }
            history = {"obs": np.full((2, 32, 32, 3), 10, np.uint8)}
            writer.add(columns, history=history, meta={"task": "reach", "seed": index or None})
    return tmp_path / "s"


def test_json_gives_counts_sizes_and_columns(path):
    found = json.loads(info(path, "--json"))
    assert (found["episodes"], found["steps"], found["alignment"]) == (2, 10, "obs_first")
    assert found["bytes"] == sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    obs = found["columns"]["obs"]
    assert (obs["dtype"], obs["shape"], obs["history"], obs["final"]) == ("uint8", [32, 32, 3], 2, True)
    assert obs["raw_bytes"] == (10 + 2 * 3) * 32 * 32 * 3
    assert obs["bytes"] == sum(file.stat().st_size for file in path.glob("segments/*/obs.zarr/*"))
    assert (found["columns"]["state"]["bytes"], found["columns"]["done"]["bytes"]) == (80, 2)
    assert "stats" not in obs


def test_stats_give_ranges_nans_and_constants(path):
    found = json.loads(info(path, "--json", "--stats"))
    stats = {name: column["stats"] for name, column in (found["columns"] | found["per_episode"]).items()}
    assert [stats["reward"][key] for key in ("min", "max", "nans", "infinities")] == [-2.5, 3, 3, 2]
    assert [stats["state"][key] for key in ("min", "max", "constant_elements")] == [-1, 7, 1]
    assert (stats["clock"]["min"], stats["clock"]["max"]) == (2**62, 2**62 + 5)
    assert (stats["unset"]["min"], stats["unset"]["nans"], stats["obs"]["rows"]) == (None, 10, 12)
    assert {name for name in stats if stats[name]["constant"]} == {"unset", "done", "\x1b[31mnote", "task", "seed"}


def test_the_table_shows_findings_and_no_control_characters(path):
    text = info(path, "--stats")
    lines = {line.split()[0]: line for line in text.splitlines() if line}
    assert "2 episodes, 10 steps" in text
    assert "2 history rows, final row" in lines["obs"]
    assert lines["reward"].split()[-5:] == ["-2.5", "3", "3", "2", "infinite"]
    assert lines["done"].endswith("constant")
    assert "\\x1b[31mnote" in lines


def test_a_column_that_newer_episodes_lack(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": np.arange(3.0)})
    rs.open(tmp_path / "s").add_columns(lambda x: {"y": x + 1}, inputs=["x"], progress=False)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": np.arange(9.0)})
    column = json.loads(info(tmp_path / "s", "--json", "--stats"))["columns"]["y"]
    assert (column["episodes"], column["stats"]["min"], column["stats"]["max"]) == (1, 1, 3)
    assert "missing from 1 episode" in info(tmp_path / "s")


def test_an_empty_store_and_a_missing_one(tmp_path):
    rs.Writer(tmp_path / "s").close()
    assert "0 episodes, 0 steps" in info(tmp_path / "s", "--stats")
    result = CliRunner().invoke(main, ["info", str(tmp_path / "absent")])
    assert result.exit_code == 1
    assert "There is no store at" in result.output
