"""Deleting, updating, renaming and saving, against the arrays that were written."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner
from core_data import make_episodes, same_bits, write
from PIL import Image

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.writing import garbage

EPISODES = make_episodes([5, 9, 1, 12, 7, 3, 4], final=True, history=2, obs_shape=(16, 20))


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "s", EPISODES, per_segment=3)


def ids_of(store):
    return store.episodes["id"].to_pylist()


def assert_as_written(store, but=()):
    for episode in store:
        want = EPISODES[episode.id]
        assert all(same_bits(episode[name], rows) for name, rows in want["columns"].items() if name not in but)
        assert (
            same_bits(episode.history("obs"), want["history"]["obs"]) and episode.meta["task"] == want["meta"]["task"]
        )


def files(store, pattern="*"):
    return {file: file.read_bytes() for file in store.path.glob(f"segments/**/{pattern}") if file.is_file()}


def test_delete_keeps_ids_splits_and_files_until_compact(store):
    before, held_out = files(store), ids_of(store.split(0.5, seed=1)[1])
    edited = store.delete([1, 3, 6])
    assert (ids_of(edited), edited.num_steps, files(store)) == ([0, 2, 4, 5], 16, before)
    rs.compact(store.path, grace=0)
    for now in (edited, edited.refresh()):
        assert_as_written(now)
        assert ids_of(now.split(0.5, seed=1)[1]) == [id for id in held_out if id not in (1, 3, 6)]
    assert sum(map(len, files(store).values())) < sum(map(len, before.values()))
    assert ids_of(write(store.path, EPISODES[:1])) == [0, 2, 4, 5, 7]
    assert ids_of(store.refresh().delete(iter([0, 2, 4, 5, 7]))) == []


def test_an_old_snapshot_gives_old_rows_for_the_grace_period_and_then_raises(store):
    early, late, pickled = rs.open(store.path), rs.open(store.path), pickle.dumps(store)
    store.delete(1).update(3, reward=np.zeros(12))
    assert "kept 60 s" in CliRunner().invoke(main, ["compact", str(store.path)]).output
    assert_as_written(early)
    del early  # Windows deletes no file that is mapped
    garbage.collect(store.path, 0)
    assert same_bits(late[4]["obs"], EPISODES[4]["columns"]["obs"])
    for read in (lambda: late[1]["obs"][0], lambda: late[3]["reward"][0], lambda: pickle.loads(pickled)):
        with pytest.raises(rs.StaleStoreError, match=r"refresh\(\)"):
            read()


def test_eviction_counts_no_deleted_step(store):
    store.delete([1, 4])
    assert ids_of(write(store.path, EPISODES[2:3], capacity=21)) == [2, 3, 5, 6, 7]
    assert ids_of(write(store.path, EPISODES[2:3], capacity=9)) == [5, 6, 7, 8]


def test_update_rewrites_only_its_columns_of_one_segment(store):
    before = files(store)
    edited = store.update(4, reward=[1] * 7, terminated=np.ones(7, bool)).update(4, {"obs": np.ones((8, 16, 20), "f4")})
    assert len(files(store).keys() - before.keys()) == 4 and before.items() <= files(store).items()
    episode = edited.by_id(4)
    assert (
        same_bits(episode["reward"], np.ones(7)) and (episode["obs"][:] == 1).all() and episode["terminated"][:].all()
    )
    assert_as_written(edited[4:5], but=("reward", "obs", "terminated"))
    assert_as_written(edited.filter(pc.field("id") != 4))
    assert_as_written(store)


def test_set_values_adds_changes_and_removes(store):
    before = files(store, "c.*")
    edited = store.set_values("success", {5: True, 0: np.False_}).set_values("task", {1: "é", 2: None})
    edited = edited.set_values("goal", {3: [0.5, 7]}).set_values("score", {0: 1}).set_values("score", {6: 0.5})
    rs.compact(edited.set_attrs(robot="ur5").set_attrs({"a b": [1]}).path, grace=0)
    for table in (edited.episodes.to_pydict(), edited.refresh().episodes.to_pydict()):
        assert table["success"] == [False, None, None, None, None, True, None]
        assert table["task"][:4] == ["task 0", "é", None, "task 0"] and table["goal"][2:4] == [[2, -2], [0.5, 7]]
        assert table["score"] == [1, None, None, None, None, None, 0.5]
    assert edited.refresh().attrs == {"robot": "ur5", "a b": [1]} and before and "success" not in store[5].meta


def test_an_attribute_can_change_its_type_alone(store):
    assert store.set_attrs(a=1).set_attrs(a=True).attrs["a"] is True


def test_rename_and_drop_take_columns_groups_and_values(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"cam": {"a": [1], "b": [2]}, "x": [3], "y": [4]}, meta={"m": 5, "n": "six"})
    store = old = rs.open(tmp_path / "s")
    store = store.rename_columns({"cam": "obs", "x": "y", "y": "x", "m": "n", "n": "m"})
    assert {name: store[0][name][0] for name in store.schema} == {"obs/a": 1, "obs/b": 2, "y": 3, "x": 4}
    assert store[0].meta == {"n": 5, "m": "six"} and old[0]["x"][0] == 3
    with pytest.raises(rs.StaleStoreError):
        pickle.loads(pickle.dumps(old))
    store = store.drop_columns(["obs", "n"]).set_values("n", {0: "new"})
    assert (list(store.schema), store[0].meta) == (["y", "x"], {"m": "six", "n": "new"})


@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (lambda s: s[:3].delete([2, 3]), rs.UnknownEpisodeError, "id 3.*outside this view"),
        (lambda s: s[:3].update(3, reward=np.zeros(12)), rs.UnknownEpisodeError, "outside this view"),
        (lambda s: s[:3].set_values("a", {3: 1}), rs.UnknownEpisodeError, "outside this view"),
        (lambda s: s.delete([True, False]), rs.ArgumentError, "mask"),
        (lambda s: s.delete(-1), rs.UnknownEpisodeError, "id -1"),
        (lambda s: s.update(0, np.zeros(5)), rs.SchemaError, "Expected a dict"),
        (lambda s: s.update(0, reward=np.full(5, 2**53 + 1)), rs.CastError, "round"),
        (lambda s: s.set_values("a", {0: {"b": 1}}), rs.ArgumentError, "'a/key'"),
        (lambda s: s.set_attrs("robot"), rs.ArgumentError, "plain JSON"),
        (lambda s: s.update(0), rs.ArgumentError, "nothing to update"),
        (lambda s: s.update(0, reward=np.zeros(6)), rs.SchemaError, r"needs \[5\]"),
        (lambda s: s.update(0, obs=np.full((6, 16, 20), 0.1)), rs.CastError, "round"),
        (lambda s: s.update(0, action=np.zeros(5), rewards=np.zeros(5)), rs.UnknownColumnError, "'reward'"),
        (lambda s: s.update(0, task="a"), rs.SchemaError, "set_values"),
        (lambda s: s.set_values("task", {0: 1}), rs.SchemaError, "one type"),
        (lambda s: s.set_values("reward", {0: 1}), rs.SchemaError, "name of a column"),
        (lambda s: s.set_values("reward", {0: None}), rs.SchemaError, "with update"),
        (lambda s: s.set_values("length", {0: 1}), rs.SchemaError, "name of a column"),
        (lambda s: s.set_values("seed", {0: 2**62 + 1, 1: 0.5}), rs.SchemaError, "2\\*\\*53"),
        (lambda s: s.set_values("a", [1, 2]), rs.ArgumentError, "dict from ids"),
        (lambda s: s.set_attrs(a=float("nan")), rs.ArgumentError, "plain JSON"),
        (lambda s: s.rename_columns({"reward": "action"}), rs.SchemaError, "taken"),
        (lambda s: s.rename_columns({"reward": "a", "action": "a"}), rs.SchemaError, "taken"),
        (lambda s: s.rename_columns({"task": "id"}), rs.SchemaError, "taken"),
        (lambda s: s.rename_columns({"tsk": "a"}), rs.UnknownColumnError, "'task'"),
        (lambda s: s.rows("action", episodes=[0], steps=[5]), rs.OutOfRangeError, "0 to 4, and no step 5"),
        (lambda s: s.rows("obs", episodes=[0], steps=[-3]), rs.OutOfRangeError, "-2 to 5"),
        (lambda s: s.rows("obs", episodes=[0, 1], steps=[0, 1, 2]), rs.ArgumentError, "shapes"),
        (lambda s: s[[1, 1]].save(s.path.parent / "b", keep_ids=True), rs.ArgumentError, "twice"),
        (lambda s: s.save(s.path.parent / "b", columns=["reward"], resize=8), rs.ArgumentError, "pictures"),
        (lambda s: s.save(s.path.parent / "b", columns=["rewrd"]), rs.UnknownColumnError, "'reward'"),
    ],
)
def test_a_bad_edit_names_its_cause_and_changes_nothing(store, edit, error, words):
    with pytest.raises(error, match=words):
        edit(store)
    assert store.refresh() is store


def test_an_edit_returns_the_same_view(store):
    view = store.filter(pc.field("length") > 4)
    assert ids_of(view.delete(1)) == [0, 3, 4] and ids_of(store.refresh()) == [0, 2, 3, 4, 5, 6]


def test_rows_reads_steps_by_id(store):
    ids, steps = np.array([[4], [0]]), np.array([-2, 0, 5])
    whole = [np.concatenate([EPISODES[id]["history"]["obs"], EPISODES[id]["columns"]["obs"]]) for id in (4, 0)]
    assert same_bits(store[::-1].rows("obs", episodes=ids, steps=steps), np.stack([w[steps + 2] for w in whole]))
    assert store.rows("action", episodes=3, steps=1) == EPISODES[3]["columns"]["action"][1]
    assert store.rows("obs", episodes=[], steps=[]).shape == (0, 16, 20)


def test_save_picks_columns_resizes_and_keeps_ids(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (6, 4, 30, 40, 3), np.uint8)
    with rs.Writer(tmp_path / "s") as writer:
        for number, rows in enumerate(frames):
            writer.add({"obs": {"top": rows, "state": np.ones((4, 3))}, "x": range(4)}, meta={"n": number})
    saved = rs.open(tmp_path / "s")[[4, 0, 3]].save(tmp_path / "b", columns="obs", resize=(15, 24), keep_ids=True)
    assert (ids_of(saved), saved.episodes["n"].to_pylist(), list(saved.schema)) == (
        [0, 3, 4],
        [0, 3, 4],
        ["obs/top", "obs/state"],
    )
    for episode in saved:
        want = [np.asarray(Image.fromarray(row).resize((24, 15), Image.BILINEAR)) for row in frames[episode.id]]
        assert same_bits(episode["obs/top"], np.stack(want)) and same_bits(episode["obs/state"], np.ones((4, 3)))
    with rs.Writer(saved.path) as writer:
        writer.add(saved[0])
    assert ids_of(saved.refresh()) == [0, 3, 4, 6]


def test_an_exact_split_holds_out_that_share(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(50):
            writer.add({"x": [number]}, meta={"task": f"task {number % 10}"})
    store = rs.open(tmp_path / "s")
    for seed in range(5):
        train, val = store.split(0.1, seed=seed, exact=True)
        assert len(val) == 5 and sorted(ids_of(train) + ids_of(val)) == list(range(50))
        train, val = store.split(0.3, seed=seed, by="task", exact=True)
        tasks = [set(side.episodes["task"].to_pylist()) for side in (train, val)]
        assert (len(tasks[0]), len(tasks[1]), len(val)) == (7, 3, 15)
    assert ids_of(pickle.loads(pickle.dumps(val)).refresh()) == ids_of(val)


def returns_to_go(reward, task, obs):
    assert not np.isnan(reward).any()
    return {"rtg": np.cumsum(reward[::-1])[::-1], "top": obs.max((1, 2)), "return": reward.sum(), "name": task.upper()}


def test_add_columns_per_episode(store):
    def run(store, function=returns_to_go, **options):
        return store.add_columns(function, inputs=["reward", "task", "obs"], per="episode", progress=False, **options)

    store = run(store.update(4, reward=np.full(7, np.nan)).delete(4))
    assert (store.schema["rtg"].final, store.schema["top"].final) == (False, True)
    store = run(write(store.path, EPISODES[:2]))
    for episode in store:
        written = EPISODES[episode.id % 7]
        want = returns_to_go(written["columns"]["reward"], written["meta"]["task"], written["columns"]["obs"])
        assert same_bits(episode["rtg"], want["rtg"]) and same_bits(episode["top"], want["top"])
        assert (episode.meta["return"], episode.meta["name"]) == (want["return"], want["name"])
    with pytest.raises(rs.SchemaError, match="another function"):
        run(store, lambda reward, *_: {"return": 9.0})
    store = run(store, lambda reward, *_: {"return": np.full(3, len(reward))}, replace=True, per_episode=["return"])
    assert store.episodes["return"].to_pylist() == [[length] * 3 for length in store.episodes["length"].to_pylist()]
    for function, words in [
        (lambda *_: {"embedding": np.ones(5)}, "per_episode"),  # the first episode has five steps too
        (lambda *_: {"task": "a"}, "replace=True"),
        (lambda *_: {"reward": 1}, "column's name"),
    ]:
        with pytest.raises(rs.SchemaError, match=words):
            run(store, function)


def test_a_store_of_format_1_can_be_edited(tmp_path):
    store = rs.open(shutil.copytree(Path(__file__).parents[1] / "data/version-1.rollouts", tmp_path / "s"))
    obs = store.by_id(3)["obs"][:]
    store = store.delete(2).update(1, action=[7, 8, 9]).rename_columns({"obs": "image", "task": "goal name"})
    rs.compact(store.path, grace=0)
    store = rs.open(store.path)
    store.verify()
    assert same_bits(store.by_id(3)["image"], obs) and list(store.by_id(1)["action"]) == [7, 8, 9]
    assert "mu" not in store.by_id(1)  # format 1 did not say what it was computed from


def per_episode(store, function, *inputs, **options):
    return store.add_columns(function, inputs=inputs, per="episode", progress=False, **options)


def test_a_function_of_episodes_gets_no_evicted_one(tmp_path):
    pickled = pickle.dumps(write(tmp_path / "s", EPISODES[:6], per_segment=6))
    store = write(tmp_path / "s", EPISODES[6:], capacity=26)
    store = per_episode(store, lambda reward: {"total": reward.sum()}, "reward")
    store = per_episode(store, lambda reward, total: {"share": reward / total}, "reward", "total")
    assert ids_of(store) == [3, 4, 5, 6] and store.num_steps == 26
    for episode in store:
        reward = EPISODES[episode.id]["columns"]["reward"]
        assert same_bits(episode["share"], reward / reward.sum())
    with pytest.raises(rs.UnknownColumnError):  # rather than serve blank rows for 0 to 2
        pickle.loads(pickled)[0]["share"][:]


def test_a_field_formats_the_built_in_values_too(store):
    store = per_episode(store, lambda *given: {"x": repr(given)}, rs.Field("length", scale=0.5), "id", "source")
    assert store[1].meta["x"] == "(4.5, 1, '')"


def test_a_new_value_takes_a_dtype_that_fits_all_its_numbers(store):
    store = per_episode(store, lambda length: {"x": np.float32(length / 2) if length > 1 else 0}, "length")
    assert store.episodes["x"].to_pylist() == [2.5, 4.5, 0, 6, 3.5, 1.5, 2]
    assert store.set_values("y", {0: True, 1: 2}).episodes["y"].to_pylist()[:3] == [1, 2, None]


def test_edits_take_the_cells_and_scalars_that_a_store_gives(store):
    ids = store.episodes["id"]
    store = store.set_values("n", dict(zip(ids, range(10, 17), strict=True))).delete(ids[0]).delete({"a": 1}.values())
    assert store.episodes["n"].to_pylist() == [12, 13, 14, 15, 16]
    assert store.set_attrs(fps=np.int64(30), mean=np.array([0.5, 2])).attrs == {"fps": 30, "mean": [0.5, 2]}


@pytest.mark.parametrize(
    "edit", [lambda view: view.rename_columns({"task": "job"}), lambda view: view.drop_columns("task")]
)
def test_an_edit_of_what_chose_a_view_returns_its_same_episodes(store, edit):
    edited = edit(store.filter(pc.field("task") != ""))
    assert ids_of(edited) == ids_of(store) and "task" not in edited[0].meta


@pytest.mark.parametrize("edit", [lambda s: s.rename_columns({"task": "job"}), lambda s: s.drop_columns("task")])
def test_a_pickled_snapshot_does_not_take_a_new_value_for_one_that_went(store, edit):
    pickled = pickle.dumps(store)
    edit(store).set_values("task", {0: "new"})
    with pytest.raises(rs.StaleStoreError, match="'task'"):
        pickle.loads(pickled)


def test_the_names_of_elements_follow_a_renamed_column(tmp_path):
    with rs.Writer(tmp_path / "s", attrs={"names": {"x": ["a"], "y": ["b"], "gone": ["c"]}, "fps": 5}) as writer:
        writer.add({"x": [[1]], "y": [[2]], "z": [[3]]})
    store = rs.open(tmp_path / "s").rename_columns({"x": "y", "y": "x", "z": "gone"})
    assert store.attrs == {"names": {"y": ["a"], "x": ["b"]}, "fps": 5}


def test_an_old_snapshot_keeps_its_rows_through_a_rename_and_compact(store):
    store.rename_columns({"obs": "image"})
    assert CliRunner().invoke(main, ["compact", str(store.path)]).exit_code == 0
    assert_as_written(store)


def test_deleted_episodes_take_little_room_in_the_manifest(tmp_path):
    with rs.Writer(tmp_path / "seed") as writer:
        for number in range(200):
            writer.add({"x": [number]})
    store = rs.merge([tmp_path / "seed"] * 100, tmp_path / "s")
    gone = np.flatnonzero(np.random.default_rng(0).random(len(store)) < 0.5)
    kept = np.setdiff1d(np.arange(len(store)), gone)
    for edit in (lambda: store.delete(gone), lambda: rs.compact(store, grace=0)):
        steps = edit().to_arrow()
        assert np.array_equal(steps["_episode"], kept) and np.array_equal(steps["x"], kept % 200)
        assert (store.path / "manifest.json").stat().st_size < 2 * len(gone)


def test_attrs_that_would_make_the_store_unreadable_are_refused(store, monkeypatch):
    monkeypatch.setattr("rolloutstore.format.manifest.MAX_MANIFEST_BYTES", 50_000)
    with pytest.raises(rs.SchemaError, match="Keep attrs small"):
        store.set_attrs(notes="x" * 50_000)
    assert "notes" not in rs.open(store.path).attrs


@pytest.mark.parametrize("edit", [lambda s: s.drop_columns("note"), lambda s: s.update(0, note=["", ""])])
def test_compact_leaves_nothing_of_a_narrow_column_that_shared_its_file(tmp_path, edit):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"reward": [1.0, 2.0], "note": ["a private remark"] * 2})
    store = rs.compact(edit(rs.open(tmp_path / "s")), grace=0)
    assert not any(b"private" in data for data in files(store).values())
    assert store[0]["reward"][:].tolist() == [1.0, 2.0]
    assert files(store).keys() == files(rs.compact(store, grace=0)).keys()
