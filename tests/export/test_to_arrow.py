"""`store.to_arrow()`, as Polars and pandas see it."""

import numpy as np
import polars as pl
import pytest
from export.export_stores import assert_same, rich_episodes, write

import rolloutstore as rs


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "s", rich_episodes())


def joined(name, order=(2, 0)):
    episodes = [rich_episodes()[index][0] for index in order]
    return np.concatenate([columns[name][: len(columns["reward"])] for columns in episodes])


def test_polars_gets_the_narrow_columns_of_a_view(store):
    frame = pl.from_arrow(store[[2, 0]].to_arrow())
    assert frame.columns == ["_episode", "_step", *(name for name in store.schema if name != "obs")]
    assert frame["_episode"].to_list() == [2] * 14 + [0] * 9
    assert frame["_step"].to_list() == [*range(14), *range(9)]
    for name in ("action", "reward", "terminated", "robot/clock", "note"):
        assert_same(frame[name].to_numpy(), joined(name))
    np.testing.assert_array_equal(frame["mu"].to_numpy(), joined("mu"))
    tasks = frame.join(pl.from_arrow(store.episodes), left_on="_episode", right_on="id")["task"]
    assert set(tasks) == {"täsk 0"}


def test_pandas_gets_them_too(store):
    frame = store[[2, 0]].to_arrow().to_pandas()
    for name in ("action", "mu", "reward", "terminated", "robot/clock"):
        assert_same(np.stack(frame[name].to_numpy()), joined(name))
    assert frame["note"].tolist() == joined("note").tolist()
    assert frame.groupby("_episode")["reward"].sum()[0] == pytest.approx(joined("reward", [0]).sum())


def test_a_wide_column_comes_when_named_without_history_or_final_rows(store):
    assert_same(pl.from_arrow(store[[2, 0]].to_arrow(["obs"]))["obs"].to_numpy(), joined("obs"))
    assert store.to_arrow("reward").column_names == ["_episode", "_step", "reward"]
    with pytest.raises(rs.UnknownColumnError, match="Did you mean 'reward'"):
        store.to_arrow(["rewards"])


def test_an_empty_view_keeps_the_types(store):
    assert (len(store[:0].to_arrow()), store[:0].to_arrow().schema) == (0, store.to_arrow().schema)


def test_an_added_column_is_null_where_it_is_missing(tmp_path):
    write(tmp_path / "s", [({"x": np.arange(2)}, {}, {})]).add_columns(lambda x: {"y": x + 5}, inputs=["x"])
    store = write(tmp_path / "s", [({"x": np.arange(3)}, {}, {})])
    assert store[::-1].to_arrow()["y"].to_pylist() == [None, None, None, 5, 6]
    assert store[1:].to_arrow()["y"].to_pylist() == [None] * 3
