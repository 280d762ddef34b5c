"""Windows and fields give what the user meant, or raise."""

import numpy as np
import pytest

import rolloutstore as rs


@pytest.fixture
def make(tmp_path):
    def make(name="s", alignment=None, **columns):
        with rs.Writer(tmp_path / name, alignment=alignment) as writer:
            writer.add(columns)
        return rs.open(tmp_path / name)

    return make


@pytest.mark.parametrize("flag", ["done", "terminal", "next.done", "ended"])
def test_nstep_needs_to_know_of_terminations(make, flag):
    store = make(reward=np.ones(3), **{flag: np.array([0, 0, 1], bool)})
    with pytest.raises(rs.ArgumentError, match="terminated=False"):
        rs.Windows(store, fields={"r": rs.NStep("reward", 1, 0.5)})
    for terminated, last in ((flag, 0), (False, 0.5)):
        batch = rs.Windows(store, fields={"r": rs.NStep("reward", 1, 0.5, terminated=terminated)})[:]
        assert batch["r/discount"].ravel().tolist() == [0.5, 0.5, last]


def test_next_does_not_drop_terminal_steps_that_a_flag_may_mark(make):
    store = make(obs=np.arange(3), done=np.array([0, 0, 1], bool))
    with pytest.raises(rs.ArgumentError, match="terminated='done'"):
        rs.Windows(store, fields={"next": rs.Next()})
    assert len(rs.Windows(store, fields={"next": rs.Next(terminated="done")})) == 3


def test_next_invents_no_observation_that_the_batch_does_not_mark(make):
    store = make(obs=np.arange(1, 4), reward=np.ones(3), terminated=np.array([0, 0, 1], bool))
    with pytest.raises(rs.ArgumentError, match=r"zeros.*'terminated'.*terminated=False"):
        rs.Windows(store, fields={"obs": "obs", "next": rs.Next()})
    for told in ("terminated", rs.NStep("reward", 1, 0.9)):
        assert rs.Windows(store, fields={"next": rs.Next(), "end": told})[:]["next"].ravel().tolist() == [2, 3, 0]
    with pytest.warns(rs.RolloutStoreWarning, match="left out"):
        assert rs.Windows(store, fields={"next": rs.Next(terminated=False)})[:]["next"].ravel().tolist() == [2, 3]
    whole = make("whole", obs=np.arange(1, 5), terminated=np.array([0, 0, 1], bool))
    assert rs.Windows(whole, fields={"next": rs.Next()})[:]["next"].ravel().tolist() == [2, 3, 4]


@pytest.mark.parametrize("n", [2, None])
def test_one_reward_a_step_has_the_shape_of_the_discount(make, n):
    store = make(reward=np.ones((2, 1)), terminated=np.zeros(2, bool))
    batch = rs.Windows(store, fields={"r": rs.NStep("reward", n, 0.5)})[:]
    assert (batch["r"] + batch["r/discount"]).tolist() == [[1.75], [1.5]]


def test_next_and_nstep_look_equally_far(make):
    store = make(obs=np.arange(6), reward=np.ones(5), terminated=np.zeros(5, bool))
    fields = {"next": rs.Next(), "return": rs.NStep("reward", None, 1), "r": rs.NStep("reward", 3, 0.9)}
    with pytest.raises(rs.ArgumentError, match=r"Next\(..., n=3\)"):
        rs.Windows(store, fields=fields)
    assert rs.Windows(store, fields=fields | {"later": rs.Next(n=3)})[0]["later"] == 3


def test_scale_and_normalize_exclude_each_other(make):
    stats = make(obs=np.arange(4, dtype=np.uint8)).stats("obs")
    for normalize in (stats, stats.to_range()):
        with pytest.raises(rs.ArgumentError, match="Leave scale out"):
            rs.Field("obs", scale=1 / 255, normalize=normalize)


@pytest.mark.parametrize(
    ("shape", "is_moved"),
    [((16, 20, 3), True), ((16, 16, 12), True), ((7, 7, 64), True), ((3, 16, 20), False), ((9, 16, 16), False)],
)
def test_channels_come_first_once(make, shape, is_moved):
    frames = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    served = rs.Windows(make(obs=frames), 2, fields={"x": rs.Field("obs", channels_first=True)})[0]["x"]
    np.testing.assert_array_equal(served, np.moveaxis(frames, -1, 1) if is_moved else frames)


def test_channels_that_could_be_either_axis_raise(make):
    with pytest.raises(rs.ArgumentError, match="first axis or its last"):
        rs.Windows(make(obs=np.zeros((2, 7, 11, 26))), fields=[rs.Field("obs", channels_first=True)])


@pytest.mark.parametrize("marks", [[1, 0, 0, 1], [0, np.nan, np.nan, 0.5]], ids=["flags", "states"])
def test_floats_mark_starts(make, marks):
    assert rs.Windows(make(go=np.float32(marks)), start_at="go")[:]["_start"].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"start_at": "h", "pad": True}, [0, 4]),
        ({"pad": (9, 9), "stride": 3}, [-3, 0, 3, 6]),
        ({"pad": (9, 9), "stride": 3, "join": True}, [-3, 0, 3, 6]),
    ],
)
def test_every_window_has_a_step_to_learn(make, options, starts):
    batch = rs.Windows(make(h=np.arange(10) % 4 == 0), 2, burn_in=3, **options)[:]
    assert batch["_start"].tolist() == starts and batch["_learn"].any(axis=1).all()


def test_a_mix_of_two_alignments_needs_an_offset(make):
    steps = np.arange(9)
    early, late = (
        make("a", "obs_first", obs=steps, action=steps),
        make("b", "action_first", obs=steps, action=steps - 1),
    )
    with pytest.raises(rs.ArgumentError, match=r"Field\('action', offset=1\)"):
        rs.Mix({"a": rs.Windows(early), "b": rs.Windows(late)})
    assert rs.Mix({"a": rs.Windows(early, fields=["obs"]), "b": rs.Windows(late, fields=["obs"])}).sources
    mix = rs.Mix({"a": rs.Windows(early), "b": rs.Windows(late, fields=["obs", rs.Field("action", offset=1)])})
    batch = next(iter(rs.Loader(mix, 32, output="numpy")))
    assert (batch["obs"] == batch["action"]).all() and set(batch["_source"]) == {0, 1}
