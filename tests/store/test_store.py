import pickle
import subprocess
import sys

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from core_data import make_episodes, same_bits, write

import rolloutstore as rs
from rolloutstore.format import storage
from rolloutstore.store import open_segment

LENGTHS = [5, 1, 12, 7, 30, 2, 9]
EPISODES = make_episodes(LENGTHS, final=True, history=2, obs_shape=(20, 20))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("store") / "s", EPISODES, attrs={"env": "x"}, alignment="obs_first")


def ids(view):
    return view.episodes["id"].to_pylist()


def test_a_store_describes_itself(store):
    assert (len(store), store.num_steps, store.attrs, store.alignment) == (7, 66, {"env": "x"}, "obs_first")
    assert (store.schema["obs"].dtype, store.schema["obs"].shape) == (np.float32, (20, 20))
    assert store.episodes.column_names == ["id", "length", "source", "task", "goal"]
    assert store.episodes["length"].to_pylist() == LENGTHS


def test_episodes_give_back_what_was_written(store):
    for episode, source in zip(store, EPISODES, strict=True):
        assert len(episode) == source["length"] and episode.meta["task"] == source["meta"]["task"]
        assert same_bits(episode.meta["goal"], source["meta"]["goal"])
        assert same_bits(episode.history("obs"), source["history"]["obs"]) and len(episode.history("action")) == 0
        assert all(same_bits(episode[name], rows) for name, rows in source["columns"].items())


@pytest.mark.parametrize(
    "key",
    [
        3,
        -1,
        np.s_[2:9],
        np.s_[::-3],
        np.s_[9:2],
        np.s_[-400:400],
        [4, 4, 0],
        [],
        np.s_[2:5, 1],
        np.s_[3, 1:4],
        ...,
        np.s_[..., 0],
        np.s_[[1, 2], [3, 4]],
        np.s_[[1, 2], :, 0],
        np.arange(31) % 2 == 0,
        np.array([[1, 2], [3, 4]]),
    ],
)
def test_lazy_rows_index_like_an_array(store, key):
    assert same_bits(store[4]["obs"][key], EPISODES[4]["columns"]["obs"][key])


def test_lazy_rows_take_part_in_arithmetic(store):
    reward = EPISODES[2]["columns"]["reward"]
    assert same_bits(store[2]["reward"] * 2, reward * 2) and np.sum(store[2]["reward"]) == reward.sum()
    assert store[2]["reward"][3] == reward[3] and list(store[2]["reward"]) == list(reward)


def test_views_read_like_stores(store):
    assert ids(store[:-2]) == [0, 1, 2, 3, 4] and ids(store[::-2][1:]) == [4, 2, 0] and ids(store[[5, 1]]) == [5, 1]
    view = store.filter(pc.field("length") >= 7).filter(pc.field("task") != "task 1")
    assert ids(view) == [2, 3, 6] and view.num_steps == 28
    assert same_bits(view[-1]["obs"], EPISODES[6]["columns"]["obs"]) and view.by_id(3).id == 3
    assert len(store.filter(pc.field("length") > 99)) == 0


def test_a_split_keeps_tasks_whole_and_holds_after_appending(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(400):
            writer.add({"x": [number]}, meta={"task": number % 100})
            if number == 199:
                writer.commit()
                early = rs.open(tmp_path / "s")
    train, val = early.split(0.25, seed=1, by="task")
    tasks = set(val.episodes["task"].to_pylist())
    assert 12 < len(tasks) < 38 and tasks.isdisjoint(train.episodes["task"].to_pylist())
    assert sorted(ids(train) + ids(val)) == list(range(200))
    assert ids(val.refresh()) == [number for number in range(400) if number % 100 in tasks]
    assert ids(early.split(0.25)[1]) == [i for i in ids(early.refresh().split(0.25)[1]) if i < 200]
    assert ids(early.split(0.25, seed=2)[1]) != ids(early.split(0.25)[1])
    assert ids(early[:-50].refresh()) == list(range(150))


def test_stats_equal_numpy_far_from_zero_and_skip_nan(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SLICE_BYTES", 400)
    episodes = make_episodes([40, 3, 25])
    for episode in episodes:
        episode["columns"]["reward"] += 1e9
    view = write(tmp_path / "s", episodes)[::2]
    for name in ("reward", "state", "action", "terminated"):
        rows, stats = np.concatenate([e["columns"][name] for e in episodes[::2]]).astype(float), view.stats(name)
        for got, want in zip(
            (stats.mean, stats.std, stats.min, stats.max), (np.nanmean, np.nanstd, np.nanmin, np.nanmax), strict=True
        ):
            np.testing.assert_allclose(got, want(rows, axis=0), rtol=1e-6)
        assert stats.count == 65 and (stats.nans == np.isnan(rows).sum(axis=0)).all()
    assert view.stats("goal").mean.tolist() == [1, -1]


def test_range_normalisation_has_an_inverse_for_arrays_and_tensors(store):
    actions = np.concatenate([e["columns"]["action"] for e in EPISODES])
    to_unit = store.stats("action").to_range(0, 2)
    np.testing.assert_allclose(to_unit(actions), 2 * (actions - actions.min()) / np.ptp(actions), atol=1e-6)
    np.testing.assert_allclose(to_unit.inverse(to_unit(torch.from_numpy(actions))), actions, rtol=1e-5)


def test_a_view_pickles_small_and_stays_a_snapshot(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(2000):
            writer.add({"x": [number]})
    pickled = pickle.dumps(rs.open(tmp_path / "s")[5:].filter(pc.field("id") != 9))
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": [0]})
    view = pickle.loads(pickled)
    assert len(pickled) < 3000 and len(view) == 1994 and view[4]["x"][0] == 10


def test_reads_are_right_when_files_outnumber_the_map_cache(tmp_path, monkeypatch, kernel):
    monkeypatch.setattr(open_segment, "MAX_MAPS", 3)
    windows = rs.Windows(write(tmp_path / "s", EPISODES, per_segment=1), 1, fields=["obs", "action"])
    want = np.concatenate([episode["columns"]["obs"][:-1] for episode in EPISODES])
    for _ in range(2):
        assert same_bits(windows[:]["obs"][:, 0], want)
    with open("/proc/self/maps" if sys.platform == "linux" else "/dev/null") as maps:
        assert sum(str(tmp_path) in line for line in maps) <= 3


@pytest.mark.parametrize(
    ("action", "builtin", "words"),
    [
        (lambda s: rs.open(s.path / "nothing"), FileNotFoundError, "no store at"),
        (lambda s: rs.open(s.path.parent), ValueError, "not a store.*convert"),
        (lambda s: rs.open(s.path / "manifest.json"), ValueError, "not a store"),
        (lambda s: s[0]["rewards"], KeyError, "Did you mean 'reward'"),
        (lambda s: s.schema["observation"], KeyError, "Did you mean 'obs'"),
        (lambda s: s.stats("acton"), KeyError, "Did you mean 'action'"),
        (lambda s: s.filter(pc.field("lenght") > 1), KeyError, "Did you mean 'length'"),
        (lambda s: s.filter(lambda e: True), ValueError, "pyarrow expression"),
        (lambda s: s.split(0.1, by="tusk"), KeyError, "Did you mean 'task'"),
        (lambda s: s.split(10.0), ValueError, "from 0 to 1"),
        (lambda s: s[7], IndexError, "there are 7"),
        (lambda s: s["obs"], ValueError, "by episode first"),
        (lambda s: s[0]["action"][5], IndexError, "there are 5"),
        (lambda s: s[:2].by_id(5), KeyError, "outside this view"),
    ],
)
def test_bad_input_gets_a_clear_error(store, action, builtin, words):
    with pytest.raises(rs.RolloutStoreError, match=words) as caught:
        action(store)
    assert isinstance(caught.value, builtin)


def test_writing_and_reading_arrays_do_not_import_torch(tmp_path):
    program = (
        "import sys, rolloutstore as rs\n"
        "with rs.Writer(sys.argv[1]) as writer: writer.add({'x': [1, 2]})\n"
        "print(rs.Windows(rs.open(sys.argv[1]), 2)[0]['x'], 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "s"], text=True) == "[1 2] False\n"


def test_an_episode_and_attrs_pickle_and_history_is_an_array(store):
    episode, attrs = pickle.loads(pickle.dumps((store[::-1][2], store.attrs)))
    assert (episode.id, attrs) == (4, {"env": "x"}) and same_bits(episode["obs"], EPISODES[4]["columns"]["obs"])
    assert episode.history("obs").tolist() == EPISODES[4]["history"]["obs"].tolist()


def test_an_id_or_a_fraction_of_the_wrong_type_is_refused(store):
    with pytest.raises(rs.ArgumentError, match="id must be an integer"):
        store.by_id(np.arange(len(store)))
    with pytest.raises(rs.ArgumentError, match="fraction"):
        store.split("0.1")
