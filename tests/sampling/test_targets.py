"""Values that reach a training step: terminations, last transitions, padding and ranges."""

import pickle

import numpy as np
import pytest

import rolloutstore as rs
from rolloutstore.sampling.fields import transitions


@pytest.fixture
def store_of(tmp_path):
    def make(*episodes, **options):
        with rs.Writer(tmp_path / "s", **options) as writer:
            for episode in episodes:
                writer.add(episode)
        return rs.open(tmp_path / "s")

    return make


def flat(batch, *names):
    return [batch[name].ravel().tolist() for name in names]


@pytest.mark.parametrize(("name", "dtype"), [("terminated", bool), ("is_terminal", bool), ("terminated", "f4")])
def test_a_sum_stops_at_a_termination_inside_an_episode(store_of, name, dtype):
    store = store_of({"reward": [1.0, 2, 100, 200, 400], name: np.array([0, 1, 0, 0, 0], dtype)})
    batch = rs.Windows(store, fields={"r": rs.NStep("reward", 3, 0.5)})[:]
    assert flat(batch, "r", "r/steps", "r/discount") == [
        [2, 2, 300, 400, 400],
        [2, 1, 3, 2, 1],
        [0, 0, 1 / 8, 1 / 4, 0.5],
    ]


def test_is_terminal_with_a_final_row_describes_observations(store_of):
    with rs.Writer(path := store_of(alignment="obs_first").path) as writer, writer.episode() as episode:
        for reward in (1.0, 2.0):
            episode.step({"reward": reward, "is_terminal": False})
        episode.end({"is_terminal": True})
    assert flat(rs.Windows(rs.open(path), fields={"r": rs.NStep("reward", 1, 0.5)})[:], "r/discount") == [[0.5, 0]]


@pytest.mark.parametrize("name", ["reward", "obs"])
def test_a_column_that_is_no_flag_cannot_say_where_episodes_terminate(store_of, name):
    store = store_of({"obs": np.zeros((4, 2)), "reward": [0, 1, 0.5]})
    for field in (rs.NStep("reward", 1, 1, terminated=name), rs.Next(terminated=name)):
        with pytest.raises(rs.ArgumentError, match="flag"):
            rs.Windows(store, fields={"x": field})


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("n", [1, 3])
def test_an_action_first_store_keeps_its_last_transitions(store_of, n, terminates):
    steps = np.arange(6)
    columns = {"obs": 10.0 + steps, "action": steps, "reward": np.ones(6), "is_terminal": (steps == 5) & terminates}
    store = store_of(columns, alignment="action_first")
    fields = {"next": rs.Next(n=n, offset=0), "r": rs.NStep("reward", n, 1, offset=1)}
    reached = np.minimum(steps[:5] + n, 5)
    want = [10 + reached, reached - steps[:5], (reached < 5) | (not terminates)]
    np.testing.assert_array_equal(flat(rs.Windows(store, fields=fields)[:], "next", "r", "r/discount"), want)
    for options in ({"length": None}, {"length": 6, "join": True}):
        whole = rs.Windows(store, fields={"next": fields["next"]}, **options)[0]
        assert flat(whole, "next", "_mask/next") == [[*want[0], 0], [True] * 5 + [False]]


def test_collate_pads_as_a_batch_is_padded(store_of):
    store = store_of({"x": [1, 2], "say": ["a", "bb"]}, {"x": [3, 4, 5], "say": ["c", "d", "e"]})
    fields = {"label": rs.Field("x", fill=-100), "held": rs.Field("x", fill="edge"), "x": "x", "say": "say"}
    windows = rs.Windows(store, None, fields=fields)
    got = pickle.loads(pickle.dumps(windows.collate))([dict(windows[0]), windows[1]])
    assert got["label"].tolist() == [[1, 2, -100], [3, 4, 5]]
    assert {name: np.asarray(v).tolist() for name, v in got.items()} == {n: v.tolist() for n, v in windows[:].items()}


def test_to_range_does_not_magnify_rounding_noise(store_of):
    rows = np.float32([[3, 3000, -1e-7, 0, 0], [3.000001, 3000.001, 1e-7, 1e-4, 5]])
    store = store_of({"joints": rows, "time": [1.7e9 + 0.5, 1.7e9 + 9]})
    scaled = store.stats("joints").to_range(-1, 1)(rows)
    np.testing.assert_allclose(scaled, [[0, 0, 0, -1, -1], [0, 0, 0, 1, 1]], atol=1e-3)
    np.testing.assert_allclose(store.stats("time").to_range(0, 1)(store[0]["time"][:]), [0, 1], atol=1e-6)


@pytest.mark.parametrize("shape", [{"length": 1}, {"length": 4, "pad": (2, 2)}, {"length": 7, "join": True}], ids=str)
@pytest.mark.parametrize("discount", [None, "discount"])
@pytest.mark.parametrize("n", [3, None])
def test_stored_discounts_and_sums_to_the_end_equal_brute_force(store_of, monkeypatch, n, discount, shape):
    monkeypatch.setattr(transitions, "_SCANNED_STEPS", 20)
    rng = np.random.default_rng(0)
    episodes = [
        {"reward": rng.normal(size=(T, 2)), "discount": rng.random(T).round(1), "terminated": rng.random(T) < 0.05}
        | {"t": np.arange(T)}
        for T in (33, 1, 8, 17, 2)
    ]
    episodes[3]["reward"][0] = np.nan  # must not reach the episode before it
    fields = {"r": rs.NStep("reward", n, 0.9, discount=discount), "t": "t"}
    windows = rs.Windows(store_of(*episodes), fields=fields, **shape)
    batch = windows[rng.permutation(len(windows))[:30]]
    ids = np.broadcast_to(batch["_episode"].reshape(30, -1), batch["_mask"].shape)
    for at in np.ndindex(ids.shape):
        episode, total, factor, steps = episodes[ids[at]], np.zeros(2), float(batch["_mask"][at]), 0
        for t in range(batch["t"][at], len(episode["t"]) if factor else 0)[:n]:
            total += factor * episode["reward"][t]
            factor, steps = factor * 0.9 * (episode["discount"][t] if discount else 1), steps + 1
            if episode["terminated"][t]:
                factor = 0
                break
        np.testing.assert_allclose(
            [*batch["r"][at], batch["r/discount"][at], batch["r/steps"][at]], [*total, factor, steps]
        )
