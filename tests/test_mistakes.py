"""Mistakes that newcomers make get an error whose advice works."""

import numpy as np
import pytest

import rolloutstore as rs


@pytest.fixture
def store(tmp_path):
    steps = np.arange(10, dtype=np.float32)
    joints = {f"joint_{i}": steps + i for i in range(3)}
    with rs.Writer(tmp_path / "s", alignment="obs_first") as writer:
        for _ in range(4):
            writer.add({"obs": steps, "next_obs": steps + 1, "reward": steps, "done": steps == 9, **joints})
    return rs.open(tmp_path / "s")


@pytest.mark.parametrize("wrong", ["next_obs", rs.Field("next_obs", offset=1), rs.Next("next_obs", 3)])
def test_a_stored_next_observation_must_lie_as_far_ahead_as_the_return(store, wrong):
    total = rs.NStep("reward", 3, 0.5, terminated="done")
    with pytest.raises(rs.ArgumentError, match=r"use Next\(..., n=3\)"):
        rs.Windows(store, fields={"next": wrong, "return": total})
    for right in (rs.Next("obs", n=3), rs.Field("next_obs", offset=2)):
        assert rs.Windows(store, fields={"next": right, "return": total})[0]["next"].tolist() == [3]


def test_a_world_model_that_follows_the_advice_gets_no_filled_target(store):
    with pytest.raises(rs.ArgumentError, match="as a world model does, pass terminated=False"):
        rs.Windows(store, 4, fields={"next": rs.Next("joint_1")})
    with pytest.warns(rs.RolloutStoreWarning, match="4 windows are left out"):
        windows = rs.Windows(store, 4, fields={"next": rs.Next("joint_1", terminated=False)})
    assert windows[:]["next"].min() == 2


def test_a_view_from_before_add_columns_is_told_to_refresh(store):
    train = store[:3]
    store.add_columns(lambda obs: {"mu": obs * 2}, inputs=["obs"], progress=False)
    for use in (lambda view: rs.Windows(view, fields=["mu"]), lambda view: view.stats("mu")):
        with pytest.raises(rs.UnknownColumnError, match=r"refresh\(\)"):
            use(train)
        use(train.refresh())


def test_numbered_columns_are_stacked_by_add_columns(store):
    for use in (store.stats, lambda name: rs.Windows(store, fields={"state": rs.Field(name)})):
        for name in ("joint", "joint_*", ["joint_0", "joint_1"]):
            with pytest.raises(rs.RolloutStoreError, match="with add_columns"):
                use(name)


def test_a_normaliser_says_how_to_undo_padding():
    normalizer, padded = rs.Normalizer(np.ones(6), np.full(6, 2.0)), np.ones((4, 8))
    with pytest.raises(rs.ArgumentError, match=r"values\[\.\.\., :6\]"):
        normalizer.inverse(padded)
    assert (normalizer.inverse(padded[..., :6]) == 3).all()


def test_habits_from_other_prioritised_buffers(store):
    windows, sampler = rs.Windows(store), rs.Prioritized(0.9, 0.6)
    with pytest.raises(rs.ArgumentError, match="Call it"):
        rs.Loader(windows, 4, sampler=rs.Prioritized)
    batch = next(iter(rs.Loader(windows, 4, sampler=sampler)))
    with pytest.raises(rs.ArgumentError, match="not indices"):
        sampler.update(batch["_start"], np.ones(4))
    with pytest.raises(rs.ArgumentError, match=r"abs\(\)"):
        sampler.update(batch, -np.ones(4))


def test_a_writer_is_told_the_dtypes_that_fit(store):
    episode = {name: store[0][name][:] for name in store.schema} | {"reward": np.zeros(10)}
    with pytest.raises(rs.SchemaError, match=r"dtypes={'reward': 'float32'}"), rs.Writer(store.path) as writer:
        writer.add(episode)
    with rs.Writer(store.path, dtypes={"reward": "float32"}) as writer:
        writer.add(episode)
    assert len(store.refresh()) == 5


def test_a_mistyped_column_is_named_before_its_options(store):
    with pytest.raises(rs.UnknownColumnError, match="Did you mean 'reward'"):
        rs.Windows(store, fields={"points": rs.Field("rewad", items=512)})


@pytest.mark.parametrize("field", [rs.Goal("goal"), rs.Next("goal"), rs.Relative("goals", to="goal")])
def test_a_per_episode_value_is_not_called_unknown(tmp_path, field):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"goals": np.arange(3.0)}, meta={"goal": 1.0})
    with pytest.raises(rs.UnknownColumnError, match="'goal' is a per-episode value"):
        rs.Windows(rs.open(tmp_path / "s"), fields={"x": field})
