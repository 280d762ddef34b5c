"""LeRobot itself writes the sources, gives the items to match, and reads and edits the exports."""

import pickle
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch

from lerobot_data import (  # isort: skip  it turns lookups off before LeRobot is imported
    DEPTH,
    EXPECTED,
    METRES,
    STILL,
    TIFF,
    TIFF_METRES,
    assert_same_items,
    in_own_thread,
    record,
    run,
    stock,
    through_the_reader,
)
from lerobot.configs.default import DatasetConfig
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets import dataset_tools
from lerobot.datasets.compute_stats import compute_relative_action_stats
from lerobot.datasets.factory import make_dataset
from lerobot.policies.pi0.configuration_pi0 import PI0Config
from remote_data import serving
from robots.robot_data import CAMERA, assert_paired, lerobot, numbered, numbers_of, write_video
from torchvision.transforms import v2

import rolloutstore as rs
from rolloutstore import compat

WINDOWS = {key: [-0.1, 0] for key in (CAMERA, DEPTH, TIFF)} | {STILL: [0, 0.2], "observation.grid": [0, 1 / 30]}
OPTIONS = [
    {},
    {"delta_timestamps": {key: [0] for key in (CAMERA, STILL, DEPTH, TIFF, "next.done")}},
    {"delta_timestamps": WINDOWS | {"action": [t / 30 for t in range(-1, 15)]}},
    {"episodes": [2, 0], "delta_timestamps": {"action": [0.1, -0.1]}, "image_transforms": lambda x: x.flip(-1)},
]
KEYS = ("fps", "robot_type", "features", "camera_keys", "video_keys", "image_keys", "depth_keys", "shapes", "names")
TOTALS = ("total_episodes", "total_frames", "total_tasks", "has_language_columns")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    return record(tmp_path_factory.mktemp("recorded") / "data", depth=True, rare_kinds=True)


@pytest.fixture(scope="module")
def editable(tmp_path_factory):
    return record(tmp_path_factory.mktemp("editable") / "data", depth=True)


@pytest.fixture(scope="module")
def store(recorded):
    return rs.convert(recorded, recorded.with_name("store"), progress=False)


def assert_same_meta(ours, theirs):
    for name in (*KEYS, *TOTALS):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert list(ours.features) == list(theirs.features)
    np.testing.assert_equal(ours.stats, theirs.stats)
    for name in ("episode_index", "tasks", "length", "dataset_from_index", "dataset_to_index"):
        assert list(ours.episodes[name]) == list(theirs.episodes[name])
    assert ours.tasks["task_index"].to_dict() == theirs.tasks["task_index"].to_dict()


@pytest.mark.parametrize("options", OPTIONS)
def test_the_class_gives_lerobots_items(recorded, options):
    ours, theirs = compat.LeRobotDataset(recorded, **options), stock(recorded, **options)
    assert_same_items(ours, theirs)
    assert (ours.num_episodes, ours.num_frames, ours.fps) == (theirs.num_episodes, theirs.num_frames, theirs.fps)
    assert_same_meta(ours.meta, theirs.meta)


@pytest.mark.parametrize("options", [*OPTIONS, OPTIONS[2] | {"return_uint8": True, "depth_output_unit": "m"}])
def test_the_reader_gives_lerobots_items(recorded, store, options):
    theirs = stock(recorded, **options)
    for ours in (through_the_reader(recorded, **options), through_the_reader(store.path, **options)):
        assert type(ours.reader).__module__ == "rolloutstore.lerobot.reader"
        assert_same_items(ours, theirs)
        assert_same_meta(ours.meta, theirs.meta)
        assert (ours.episodes, ours.num_episodes) == (theirs.episodes, theirs.num_episodes)
        assert ours.meta.tools == theirs.meta.tools
        assert dict(ours.absolute_to_relative_idx or {}) == (theirs.absolute_to_relative_idx or {})


def test_a_store_on_the_web_gives_lerobots_items(recorded, store):
    with serving(store.path.parent) as server:
        assert_same_items(stock(f"{server.url}/{store.path.name}", **OPTIONS[2]), stock(recorded, **OPTIONS[2]))


def test_random_transforms_make_the_same_draws(recorded):
    batches = []
    for dataset in (make(recorded, image_transforms=v2.ColorJitter(0.5, 0.5)) for make in (stock, through_the_reader)):
        torch.manual_seed(0)
        batches.append(
            [item[key] for item in pickle.loads(pickle.dumps(dataset)).__getitems__([5, 1]) for key in (CAMERA, STILL)]
        )
    torch.testing.assert_close(*batches, rtol=0, atol=0)


def test_depth_finer_than_a_millimetre(tmp_path):
    root = record(tmp_path / "data", depth=True, depth_min=0.1, depth_max=1.0)
    for unit, slack in (("m", 1e-6), ("mm", 1)):  # float32 may round half a millimetre either way
        ours, theirs = (make(root, depth_output_unit=unit)[7] for make in (through_the_reader, stock))
        torch.testing.assert_close(ours[DEPTH], theirs[DEPTH], rtol=0, atol=slack)
        assert len(ours[DEPTH].unique()) == len(theirs[DEPTH].unique()) > 200


def test_frames_are_those_that_the_timestamps_name(tmp_path):
    root = tmp_path / "data"
    lerobot(root, [6, 5], fps=15)
    write_video(root / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(22), fps=30)
    assert_same_items(through_the_reader(root), stock(root))


def test_the_lance_layout_converts(recorded, store, tmp_path):
    run("lerobot-lance-convert", "--root", recorded, "--out", tmp_path / "lance")
    before = sorted((tmp_path / "lance").rglob("*"))
    found = rs.convert(tmp_path / "lance", tmp_path / "store", progress=False)
    assert sorted((tmp_path / "lance").rglob("*")) == before
    assert (found.schema, found.attrs) == (store.schema, store.attrs)
    assert list(found.path.rglob("*.mp4"))
    assert_same_items(through_the_reader(tmp_path / "lance"), stock(recorded))


def test_lance_with_several_videos_and_a_missing_one(tmp_path):
    expected = lerobot(tmp_path / "data", [9, 5, 7, 6, 8], per_video=(2, 3))
    (tmp_path / f"data/videos/{CAMERA}/chunk-000/file-001.mp4").unlink()
    run("lerobot-lance-convert", "--root", tmp_path / "data", "--out", tmp_path / "lance")
    with pytest.warns(rs.RolloutStoreWarning, match="2 episodes: their videos"):
        found = rs.convert(tmp_path / "lance", tmp_path / "store", progress=False, workers=2)
    assert_paired(found, [expected[number] for number in (0, 1, 4)], "observation.images.wrist")


def test_a_folder_is_followed_through_lerobots_edits(editable, tmp_path):
    root = shutil.copytree(editable, tmp_path / "data")
    through_the_reader(root)
    dataset_tools.modify_tasks(stock(root), task_replacements={"reach": "grasp"})
    assert_same_items(through_the_reader(root), stock(root))
    dataset_tools.recompute_stats(stock(root), relative_action=True, chunk_size=4)
    assert_same_meta(through_the_reader(root).meta, stock(root).meta)
    dataset_tools.delete_episodes(stock(root), [1], tmp_path / "fewer")
    shutil.rmtree(root)
    shutil.copytree(tmp_path / "fewer", root)
    assert_same_items(through_the_reader(root), stock(tmp_path / "fewer"))  # LeRobot still has the old videos open
    assert_same_meta(through_the_reader(root).meta, stock(root).meta)


def test_a_wrong_root_is_named_and_not_created(tmp_path):
    with pytest.raises(rs.ArgumentError, match=r"There is no store.*typo"):
        through_the_reader(tmp_path / "typo")
    assert not list(tmp_path.iterdir())


def test_lerobot_reads_its_own_items_from_an_export(recorded, store, tmp_path):
    assert_paired(store, EXPECTED)
    rs.export(store, tmp_path / "export", format="lerobot")
    exported, original = stock(tmp_path / "export"), stock(recorded)
    assert_same_items(exported, original, ignored=(DEPTH, METRES))
    assert exported.meta.depth_keys == original.meta.depth_keys
    for key in (DEPTH, METRES):  # LeRobot rounds a few codes the other way, in float32
        torch.testing.assert_close(exported[3][key], original[3][key], rtol=0, atol=1)
    np.testing.assert_equal(exported.meta.stats["action"], original.meta.stats["action"])
    for key in (DEPTH, METRES, TIFF, TIFF_METRES):
        np.testing.assert_allclose(exported.meta.stats[key]["mean"], original.meta.stats[key]["mean"])


def test_computed_statistics_are_like_lerobots(recorded, store, tmp_path):
    ours, theirs = through_the_reader(store.save(tmp_path / "copy").path).meta.stats, stock(recorded).meta.stats
    assert ours.keys() == theirs.keys()
    for key in theirs:
        assert {name: row.shape for name, row in ours[key].items()} == {n: row.shape for n, row in theirs[key].items()}
        # LeRobot's are from before the encoding, which also cuts depth off at ten metres.
        np.testing.assert_allclose(ours[key]["mean"], theirs[key]["mean"], rtol=0.02, atol=0.02, err_msg=key)


def foreign_store(path):
    with rs.Writer(path, alignment="obs_first", attrs={"fps": 10}, codec={"obs/cam": "video"}) as writer:
        for own in EXPECTED:
            columns = {"obs/cam": numbered(own), "obs/state": np.c_[own, own] / 2, "actions": np.c_[own, own] * 1.0}
            writer.add(columns | {"age/image": np.zeros(len(own)), "reward": np.ones(len(own))}, meta={"task": "go"})
    return rs.open(path)


@pytest.mark.parametrize("source", ["lerobot", "foreign"])
def test_an_export_survives_lerobots_edits(editable, tmp_path, source):
    path = tmp_path / "store"
    store = rs.convert(editable, path, progress=False) if source == "lerobot" else foreign_store(path)
    rs.export(store, tmp_path / "export", format="lerobot")
    export = stock(tmp_path / "export")
    camera = CAMERA if source == "lerobot" else "observation.images.cam"

    def assert_has(dataset, episodes):
        dataset, wanted = stock(dataset.root), [number for episode in episodes for number in EXPECTED[episode]]
        items = dataset.__getitems__(range(len(dataset)))
        assert [item["action"][0] for item in items] == wanted
        assert numbers_of([item[camera].permute(1, 2, 0) * 255 for item in items]) == wanted
        assert dataset.meta.stats.keys() == export.meta.stats.keys()
        stats = dataset.meta.stats["action"]
        np.testing.assert_allclose([stats["mean"][0], stats["std"][0]], [np.mean(wanted), np.std(wanted)], 1e-5)
        return dataset

    fewer = assert_has(dataset_tools.delete_episodes(export, [1], tmp_path / "fewer"), [0, 2, 3])
    parts = dataset_tools.split_dataset(export, {"a": [0, 1], "b": [2, 3]}, tmp_path / "split")
    assert_has(parts["b"], [2, 3])
    assert_has(dataset_tools.merge_datasets([fewer, parts["a"]], "local/m", tmp_path / "merged"), [0, 2, 3, 0, 1])
    assert len(dataset_tools.remove_feature(export, "observation.state", tmp_path / "less")[0]) == len(export[0]) - 1
    assert_has(dataset_tools.recompute_stats(dataset_tools.modify_tasks(export, "new")), range(4))


def test_an_export_merges_with_what_lerobot_recorded(tmp_path):
    own = stock(record(tmp_path / "data"))
    rs.export(rs.convert(own.root, tmp_path / "store", progress=False)[[2, 0]], tmp_path / "export", format="lerobot")
    merged = stock(dataset_tools.merge_datasets([own, stock(tmp_path / "export")], "local/m", tmp_path / "both").root)
    frames = [item[CAMERA].permute(1, 2, 0) * 255 for item in merged.__getitems__(range(len(merged)))]
    assert numbers_of(frames) == [number for episode in (0, 1, 2, 3, 2, 0) for number in EXPECTED[episode]]


def test_the_reader_gives_the_items_of_an_export(tmp_path):
    rs.export(foreign_store(tmp_path / "store"), tmp_path / "export", format="lerobot")
    options = {"delta_timestamps": {"action": [0, 0.1], "observation.images.cam": [0]}, "return_uint8": True}
    assert_same_items(through_the_reader(tmp_path / "store", **options), stock(tmp_path / "export", **options))


@pytest.mark.parametrize("codec", ["h264", "h264-open", "hevc", "av1", "vp9", "mpeg4", "JPEG", "PNG"])
@pytest.mark.parametrize("stored", ["auto", "video"])
def test_lerobot_pairs_the_frames_of_an_exported_subset(tmp_path, codec, stored):
    fps = Fraction(30000, 1001)
    options = {"codec": codec, "fps": float(fps), "video_fps": fps}
    expected = in_own_thread(lerobot, tmp_path / "src", [11, 7, 13, 5, 10, 9], **options)
    store = rs.convert(tmp_path / "src", tmp_path / "store", codec=stored, progress=False)
    rs.export(store[[4, 2, 1, 5]], tmp_path / "export", format="lerobot")
    dataset, wanted = stock(tmp_path / "export"), [n for episode in (4, 2, 1, 5) for n in expected[episode]]
    for order in (range(len(wanted)), np.random.default_rng(0).permutation(len(wanted)).tolist()):
        items = [dataset[index] for index in order]
        assert [item["action"][0] for item in items] == [wanted[index] for index in order]
        assert numbers_of([item[CAMERA].permute(1, 2, 0) * 255 for item in items]) == [wanted[index] for index in order]
    assert_same_items(compat.LeRobotDataset(tmp_path / "export"), dataset)


def test_relative_statistics_are_lerobots(tmp_path):
    theirs = stock(record(tmp_path / "data"))
    wanted = compute_relative_action_stats(theirs.hf_dataset, theirs.features, 8, ["dy"])
    options = "{ chunk_size = 8, relative_exclude_joints = ['dy'] }"
    (tmp_path / "one.toml").write_text(f"relative_actions = {options}\n[[source]]\nroot = 'data'")
    stats = through_the_reader(tmp_path / "one.toml").meta.stats["action"]
    for name in ("min", "max", "mean", "std", "count"):
        np.testing.assert_allclose(stats[name], wanted[name], rtol=1e-4)


def test_the_trainer_gets_the_relative_statistics_of_its_policy(tmp_path):
    theirs = stock(record(tmp_path / "data"))
    wanted = compute_relative_action_stats(theirs.hf_dataset, theirs.features, 8, ["dy"])
    policy = PI0Config(use_relative_actions=True, chunk_size=8, n_action_steps=8, relative_exclude_joints=["dy"])
    config = TrainPipelineConfig(DatasetConfig("me/arm", root=f"file://{tmp_path / 'data'}"), policy=policy)
    stats = make_dataset(config).meta.stats["action"]
    for name in ("min", "max", "mean", "std", "count"):
        np.testing.assert_allclose(stats[name], wanted[name], rtol=1e-4)
