"""What the dataset class and the trainer's reader open: folders that change, edited stores, repo ids and mixtures."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from robots.robot_data import CAMERA, actions, edit_info, lerobot, numbered, numbers_of, write_parquet

import rolloutstore as rs
from rolloutstore import compat
from rolloutstore.compat import LeRobotDataset

WRIST = "observation.images.wrist"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def served(dataset, key="action"):
    return [item[key][0].item() for item in dataset.__getitems__(range(len(dataset)))]


def record_stats(root, mean):
    (root / "meta/stats.json").write_text(json.dumps({"action": {"mean": [mean, 0.0]}, "index": {"std": [np.nan]}}))


def mean_of(root):
    return LeRobotDataset(root).meta.stats["action"]["mean"][0]


def test_what_openpis_loader_does(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("HF_LEROBOT_HOME", raising=False)
    lerobot(tmp_path / "hub/lerobot/me/arm", version="v2.1", codec="PNG")
    meta = compat.LeRobotDatasetMetadata("me/arm")
    dataset = compat.LeRobotDataset("me/arm", delta_timestamps={"action": [t / meta.fps for t in range(3)]})
    item = dataset[np.int64(11)]
    assert (meta.tasks, meta.tasks.get(int(item["task_index"]))) == ({0: "reach", 1: "place"}, "place")
    assert item["action"][:, 0].tolist() == [11, 12, 13]
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "hub/lerobot/me"))
    assert compat.LeRobotDatasetMetadata("arm.rollouts").total_frames == 31
    with pytest.raises(rs.PathNotFoundError, match="hub/lerobot/me/other"):
        compat.LeRobotDatasetMetadata("other")


def test_a_folder_that_changes_is_converted_anew(src, capsys):
    lerobot(src, codec="PNG")
    assert len(LeRobotDataset(src)) == 31
    capsys.readouterr()
    record_stats(src, 99.0)
    edit_info(src, robot_type="other")
    assert (mean_of(src), LeRobotDataset(src).meta.robot_type, capsys.readouterr().out) == (99, "other", "")
    write_parquet(src / "meta/tasks.parquet", {"task_index": [0, 1], "task": ["grasp", "place"]})
    assert LeRobotDataset(src)[0]["task"] == "grasp"
    shutil.rmtree(src)
    lerobot(src, [4, 5], codec="PNG")
    assert served(LeRobotDataset(src)) == list(range(9))
    assert [path.name for path in src.parent.iterdir() if path.is_dir() and path != src] == ["src.rollouts"]


def test_a_folder_that_breaks_keeps_its_store(src):
    lerobot(src, codec="PNG")
    LeRobotDataset(src)
    (src / "data/chunk-000/file-000.parquet").write_bytes(b"PAR1 unfinished")
    with pytest.raises(rs.SourceError, match="no Parquet footer"):
        LeRobotDataset(src)
    assert len(rs.open(f"{src}.rollouts")) == 3


@pytest.mark.parametrize("owner", ["converted by hand", "edited"])
def test_a_users_own_store_is_never_replaced(src, owner):
    lerobot(src, codec="PNG")
    if owner == "edited":
        LeRobotDataset(src)
        rs.open(f"{src}.rollouts").set_attrs(checked=True)
    else:
        rs.convert(src, f"{src}.rollouts", progress=False)
    shutil.rmtree(src)
    lerobot(src, [4, 5], codec="PNG")
    assert (len(LeRobotDataset(src)), rs.open(f"{src}.rollouts").num_steps) == (9, 31)


def test_recorded_statistics_serve_only_while_they_hold(src, convert, tmp_path):
    lerobot(src, codec="PNG")
    record_stats(src, 99.0)
    assert mean_of(convert()) == 99
    assert LeRobotDataset(convert()).meta.stats["action"]["q50"][0] == 15  # which the folder lacks
    assert mean_of(convert()[:1]) == 5
    assert mean_of(convert("fewer").delete([0, 1])) == 24
    edited = convert().update(0, {"action": actions(np.arange(11) + 31)})
    assert mean_of(edited) == mean_of(edited.save(tmp_path / "copy")) == pytest.approx(15 + 11)


def test_episodes_and_tasks_keep_their_numbers_until_they_are_ambiguous(src, convert, tmp_path):
    lerobot(src, codec="PNG")
    store = convert().delete([0])
    item = LeRobotDataset(store, episodes=[1])[0]
    assert [item[key] for key in ("episode_index", "index", "task_index", "task")] == [1, 11, 1, "place"]
    twice = LeRobotDataset(rs.merge([store, store], tmp_path / "twice"))
    assert [twice[-1][key] for key in ("episode_index", "index")] == [3, 39]
    edited = LeRobotDataset(convert("edited").set_values("task", {0: "grasp"}))
    texts = edited.meta.tasks.index
    assert [texts[int(edited[row]["task_index"])] for row in (0, 11, 18)] == ["grasp", "place", "reach"]


def test_a_store_that_only_lists_its_videos_serves_them_as_videos(tmp_path):
    with rs.Writer(tmp_path / "store", attrs={"fps": 10, "lerobot_videos": [CAMERA]}) as writer:
        writer.add({CAMERA: numbered([0, 1]), WRIST: numbered([0, 1])})
    item = LeRobotDataset(tmp_path / "store", {CAMERA: [0], WRIST: [0]})[1]
    assert (item[CAMERA].shape, item[WRIST].shape) == ((3, 64, 64), (1, 3, 64, 64))


@pytest.mark.parametrize("change", ["none", "reversed", "repeated", "fewer", "replaced", "in place", "turned"])
def test_a_collated_batch_has_the_items_as_they_are_then(src, change):
    lerobot(src, codec="PNG")
    items = LeRobotDataset(src).__getitems__([3, 20, 7])
    items = {"reversed": items[::-1], "repeated": [items[0]] * 3, "fewer": items[:2]}.get(change, items)
    edits = {"replaced": torch.neg, "in place": torch.neg_, "turned": lambda frame: frame.mT}
    items[1][CAMERA] = edits.get(change, lambda frame: frame)(items[1][CAMERA])
    batch = torch.utils.data.default_collate(items)
    assert torch.equal(batch[CAMERA], torch.stack([item[CAMERA] for item in items]))
    assert (batch[CAMERA].data_ptr() == items[0][CAMERA].data_ptr()) == (change in ("none", "in place"))


@pytest.fixture
def mix(tmp_path):
    """Writes a mixture of a LeRobot folder of 31 frames, and a store of 12 with another camera and a wider action."""
    lerobot(tmp_path / "folder", codec="PNG", per_video=(9, 9))
    with rs.Writer(tmp_path / "store", attrs={"fps": 30}) as writer:
        for own, task in ((range(100, 105), "place"), (range(105, 112), "push")):
            columns = {"obs/front": numbered(own, 32)[:, 8:24], "action": np.c_[actions(own), np.ones(len(own))]}
            writer.add(columns | {"reward": np.ones(len(own))}, meta={"task": task})

    def write(first="weight = 1", second=f"weight = 3\nrename = {{ 'obs/front' = '{CAMERA}' }}", top=""):
        text = f"{top}\n[[source]]\nroot = 'folder'\n{first}\n[[source]]\nroot = 'file://{tmp_path}/store'\n{second}"
        (tmp_path / "mix.toml").write_text(text)
        return tmp_path / "mix.toml"

    return write


def test_a_mixture_is_one_dataset(mix):
    dataset = LeRobotDataset(mix(), {"action": [0, 1 / 30], WRIST: [-1 / 30, 0]})
    batch = next(iter(torch.utils.data.DataLoader(dataset, len(dataset))))
    numbers, is_store = batch["action"][:, 0, 0].int().tolist(), batch["dataset_index"] == 1
    assert (len(dataset), is_store.sum()) == (124, 93)
    assert Counter(Counter(numbers).values()) == {1: 31, 8: 9, 7: 3}
    lasts = (10, 17, 30, 104, 111)
    assert batch["action"][:, 1, 0].tolist() == [number + (number not in lasts) for number in numbers]
    assert batch["action_is_pad"][:, 1].tolist() == [number in lasts for number in numbers]
    assert torch.equal(batch["action"][:, 0, 2], is_store.float())
    episodes = np.searchsorted(lasts, numbers)
    assert batch["episode_index"].tolist() == episodes.tolist()
    assert dataset.meta.episodes["length"] == np.bincount(episodes).tolist()
    assert batch["index"].tolist() == [numbers.index(number) for number in numbers]
    assert batch["task"] == [["reach", "place", "reach", "place", "push"][episode] for episode in episodes]
    assert dataset.meta.tasks.index[batch["task_index"].numpy()].tolist() == batch["task"]

    frames = batch[CAMERA].permute(0, 2, 3, 1) * 255
    assert numbers_of(frames[~is_store]) == numbers[:31]
    assert numbers_of(frames[is_store, 32:48].repeat(1, 4, 1, 1)) == numbers[31:]
    assert not frames[is_store, :16].any() and not frames[is_store, 48:].any()
    assert not batch[WRIST][is_store].any() and not batch["observation.state"][is_store].any()
    assert torch.equal(batch[f"{WRIST}_padding_mask"], ~is_store)
    assert batch[f"{WRIST}_is_pad"][is_store].all() and "next.reward" not in batch

    rows, stats = batch["action"][:, 0].numpy(), dataset.meta.stats["action"]
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats[name], getattr(np, name)(rows, axis=0), 1e-5)
    np.testing.assert_allclose([stats["q10"], stats["q50"]], np.quantile(rows, [0.1, 0.5], axis=0))


@pytest.mark.parametrize(("exclude", "mask"), [("", [1, 1, 0]), (", relative_exclude_joints = ['LEFT']", [0, 1, 1])])
def test_relative_actions_get_the_statistics_of_the_chunks_served(tmp_path, exclude, mask):
    random, names = np.random.default_rng(0), {"action": ["left_x", "right_x", "Gripper.pos"]}
    for name, lengths in (("a", (9, 3, 12)), ("b", (6, 4))):
        with rs.Writer(tmp_path / name, attrs={"fps": 10, "names": names}) as writer:
            for length in lengths:
                writer.add({"state": random.normal(5, 1, (length, 4)), "action": random.normal(5, 1, (length, 3))})
    sources = "[[source]]\nroot = 'a'\nweight = 1\n[[source]]\nroot = 'b'\nweight = 2"
    (tmp_path / "mix.toml").write_text(f"relative_actions = {{ chunk_size = 4{exclude} }}\n{sources}")
    dataset = LeRobotDataset(tmp_path / "mix.toml", {"action": [0, 0.1, 0.2, 0.3]})
    whole = [item for item in dataset.__getitems__(range(len(dataset))) if not item["action_is_pad"].any()]
    rows = np.concatenate([item["action"].numpy() - item["observation.state"].numpy()[:3] * mask for item in whole])
    stats = dataset.meta.stats["action"]
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats[name], getattr(np, name)(rows, axis=0), atol=1e-5)
    np.testing.assert_allclose([stats["q01"], stats["q99"]], np.quantile(rows, [0.01, 0.99], axis=0), atol=1e-5)
    assert stats["count"].tolist() == [len(rows)]


def test_relative_actions_need_a_state_and_a_whole_chunk(mix, tmp_path):
    with pytest.raises(rs.ArgumentError, match=r"shapes are \(3,\) and \(2,\)"):
        mean_of(mix(top="relative_actions = { chunk_size = 4 }"))
    (tmp_path / "one.toml").write_text("relative_actions = { chunk_size = 14 }\n[[source]]\nroot = 'folder'")
    with pytest.raises(rs.ArgumentError, match="longest episode has 13 steps"):
        mean_of(tmp_path / "one.toml")
    options = "{ chunk_size = 2, relative_exclude_joints = ['dz'] }"
    (tmp_path / "one.toml").write_text(f"relative_actions = {options}\n[[source]]\nroot = 'folder'")
    with pytest.raises(rs.ArgumentError, match=r"'dz', which is in none of the action's names: \['dx', 'dy'\]"):
        mean_of(tmp_path / "one.toml")


def test_names_in_several_groups_reach_a_mixture(src, tmp_path):
    lerobot(src, codec="PNG")
    features = json.loads((src / "meta/info.json").read_text())["features"]
    features["action"]["names"] = {"arm": ["dx"], "hand": ["gripper"]}
    edit_info(src, features=features)
    (tmp_path / "one.toml").write_text(f"[[source]]\nroot = '{src}'")
    assert LeRobotDataset(tmp_path / "one.toml").features["action"]["names"] == ["dx", "gripper"]


def test_a_mixture_without_weights_has_each_frame_once(mix):
    dataset = LeRobotDataset(mix(f"drop = ['{WRIST}']", "drop = ['observation.images.front']"))
    assert served(dataset) == [*range(31), *range(100, 112)]
    assert dataset.meta.camera_keys == [CAMERA]


def test_a_mixture_joins_columns_that_get_one_name(mix):
    second = "rename = { reward = 'observation.state', action = 'observation.state' }"
    assert LeRobotDataset(mix("", second))[-1]["observation.state"].tolist() == [1, 111, -111, 1]


def test_frame_rates_must_agree_unless_one_is_given(mix, tmp_path):
    rs.open(tmp_path / "store").set_attrs(fps=10)
    with pytest.raises(rs.ArgumentError, match=r"folder\) has 30.*store\) has 10.*fps = 30"):
        LeRobotDataset(mix())
    assert LeRobotDataset(mix(top="fps = 20"), {"action": [0.05]})[-20]["action"][0, 0] == 110


def test_elements_in_another_order_are_refused(mix, tmp_path):
    rs.open(tmp_path / "store").add_columns(
        lambda action: action[:, :2], inputs=["action"], outputs=["state"], progress=False
    ).set_attrs(names={"state": ["y", "x"]})
    with pytest.raises(rs.SchemaError, match=r"'observation\.state' in different orders"):
        LeRobotDataset(mix())


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("", "every source a weight"),
        ("weight = 0", r"> 0.0 - at `\$.source\[1\].weight"),
        ("weight = 1\nrename = { action = 'index' }", "LeRobot fills itself"),
        ("wieght = 1", "unknown field `wieght`"),
        ("weight = ", "mix.toml"),
        ("weight = 1e12", "limit is"),
        ("weight = 1\nrename = { a.b = 'c' }", "in quotes"),
        ("weight = 1\nrename = { 'obs/frnt' = 'c' }", "Did you mean 'obs/front'"),
        ("weight = 1\nrename = { reward = 'action' }", "would both be 'action'"),
        (f"weight = 1\nrename = {{ reward = '{CAMERA}' }}", "a camera in source 1 .* a vector in source 2"),
        ("weight = 1\n[[source]]\nroot = './store'\nweight = 1", "listed twice"),
        ("weight = 1\n[[source]]\nroot = 'none'\nweight = 1", "There is no store"),
    ],
)
def test_a_wrong_mixture_says_why(mix, second, message):
    with pytest.raises(rs.RolloutStoreError, match=message):
        LeRobotDataset(mix(second=second))
