"""The trainer's reader, behind a stand-in for LeRobot's hook. `make check-lerobot` runs it behind the real one."""

import importlib
import json
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from remote_data import serving
from robots.robot_data import CAMERA, actions, lerobot, numbered, numbers_of

import rolloutstore as rs

MODULES = ("rolloutstore.lerobot", "rolloutstore.lerobot.reader")


class BaseDatasetReader:
    def set_image_transforms(self, image_transforms):
        self._image_transforms = image_transforms


class TrainPipelineConfig(SimpleNamespace):
    pass


def parse_arg(name, arguments):
    return next((text.partition("=")[2] for text in arguments if text.startswith(f"--{name}=")), None)


@pytest.fixture
def readers(tmp_path, monkeypatch):
    """LeRobot's register of readers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    readers = {"lance": "its module"}
    storage = SimpleNamespace(_DATASET_READER_MODULES=readers, register_dataset_reader=readers.__setitem__)
    stand_ins = {
        "lerobot.configs.parser": SimpleNamespace(parse_arg=parse_arg),
        "lerobot.configs.train": SimpleNamespace(TrainPipelineConfig=TrainPipelineConfig),
        "lerobot.datasets": SimpleNamespace(storage=storage),
        "lerobot.datasets.storage": storage,
        "lerobot.datasets.dataset_reader": SimpleNamespace(BaseDatasetReader=BaseDatasetReader),
    }
    for name, module in stand_ins.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield readers
    for name in MODULES:
        sys.modules.pop(name, None)


@pytest.fixture
def hook(readers):
    importlib.import_module("rolloutstore.lerobot")
    return importlib.import_module(next(iter(readers.values())))


def opened(hook, root, **options):
    """As LeRobotDataset does it."""
    folder = hook.localize_root("me/arm", f"file://{root}", None, token=None, force_cache_sync=False)
    return folder, hook.DATASET_READER(meta=SimpleNamespace(root=folder), root=f"file://{root}", token=None, **options)


def read_meta(folder, name):
    return json.loads((folder / f"meta/{name}.json").read_text())


def write_store(path, lengths=(3, 4), **attrs):
    with rs.Writer(path, attrs=attrs) as writer:
        for length in lengths:
            writer.add({"obs": numbered(range(length)), "action": actions(range(length))})
    return rs.open(path)


def test_a_folder_of_an_old_version_appears_as_a_new_one(hook, src):
    expected = lerobot(src, version="v2.0")
    folder, reader = opened(hook, src, return_uint8=True, delta_timestamps={CAMERA: [-1 / 30, 0]})
    info = read_meta(folder, "info")
    assert [info[key] for key in ("codebase_version", "storage_format", "total_frames")] == ["v3.0", "rolloutstore", 31]
    assert pd.read_parquet(folder / "meta/episodes")["dataset_to_index"].tolist() == [11, 18, 31]
    assert pd.read_parquet(folder / "meta/tasks.parquet").index.tolist() == ["reach", "place"]
    assert (reader.episodes, reader.absolute_to_relative_idx, reader.num_frames) == (None, None, 31)
    items = pickle.loads(pickle.dumps(reader)).get_items(list(range(31)))
    assert items[0][CAMERA].dtype == torch.uint8
    wanted = [[own[max(0, step - 1)], own[step]] for own in expected for step in range(len(own))]
    assert [numbers_of(item[CAMERA].permute(0, 2, 3, 1)) for item in items] == wanted


def test_deleted_episodes_keep_their_numbers_and_an_empty_row(hook, src, convert):
    lerobot(src, [3, 4, 5, 6], codec="PNG")
    store = convert().delete([1])
    folder, reader = opened(hook, store.path)
    table = pd.read_parquet(folder / "meta/episodes")
    assert (table["length"].tolist(), table["dataset_from_index"].tolist()) == ([3, 0, 5, 6], [0, 3, 3, 8])
    assert (reader.episodes, reader.num_episodes, read_meta(folder, "info")["total_episodes"]) == ([0, 2, 3], 3, 4)
    _, reader = opened(hook, store.path, episodes=[3, 1, 0])
    relative = reader.absolute_to_relative_idx
    assert (reader.episodes, dict(relative)) == ([3, 0], dict(zip([0, 1, 2, *range(8, 14)], range(9), strict=True)))
    assert 3 not in relative and -1 not in relative and 14 not in relative
    assert reader.get_item(relative[8])["action"][0] == 12
    with pytest.raises(rs.UnknownEpisodeError):
        opened(hook, store.path, episodes=[1])


def test_the_description_follows_every_change_and_is_otherwise_reused(hook, tmp_path):
    store = write_store(tmp_path / "store", fps=10)
    first, early = opened(hook, store.path)
    assert opened(hook, store.path)[0] == first
    edited, _ = opened(hook, store.update(0, {"action": actions([0, 0, 9])}).path)
    longer, _ = opened(hook, write_store(store.path, [5]).path)
    faster, _ = opened(hook, store.refresh().set_attrs(fps=20).path)
    assert [read_meta(folder, "stats")["action"]["max"][0] for folder in (first, edited)] == [3, 9]
    assert [read_meta(folder, "info")["total_frames"] for folder in (first, longer)] == [7, 12]
    assert (read_meta(faster, "info")["fps"], early.num_frames) == (20, 7)


def test_a_reader_serves_what_its_folder_describes(hook, tmp_path):
    folder = hook.localize_root("me/arm", f"file://{write_store(tmp_path / 'store').path}")
    write_store(tmp_path / "store", [5])
    assert hook.DATASET_READER(meta=SimpleNamespace(root=folder)).num_frames == 7
    assert read_meta(folder, "info")["fps"] == 1  # the store has none


def test_many_ranks_may_start_at_once(hook, src, capsys):
    lerobot(src, codec="PNG")
    with ThreadPoolExecutor(4) as pool:
        (folder,) = {folder for folder, _ in pool.map(lambda _: opened(hook, src), range(4))}
    assert read_meta(folder, "info")["total_frames"] == 31
    assert capsys.readouterr().out.count("Later runs reuse it") == 1


def test_the_last_episodes_of_a_mixture_are_of_every_source(hook, tmp_path):
    write_store(tmp_path / "a", [3] * 8), write_store(tmp_path / "b", [3] * 4)
    (tmp_path / "mix.toml").write_text("[[source]]\nroot = 'a'\n[[source]]\nroot = 'b'")
    _, reader = opened(hook, tmp_path / "mix.toml")
    assert (sorted(reader.episodes), sorted(reader.episodes[-3:])) == (list(range(12)), [6, 7, 11])


def test_a_store_without_an_action_says_how_to_name_one(hook, tmp_path):
    with rs.Writer(tmp_path / "bag") as writer:
        scans = [np.ones((count, 3)) for count in (1, 2)]
        writer.add({"camera/image_raw": numbered([0, 1]), "cmd/x": [1.0, 2], "cmd/y": [3.0, 4], "scan/points": scans})
    (tmp_path / "mix.toml").write_text("[[source]]\nroot = 'bag'")
    for root in ("bag", "mix.toml"):
        with pytest.raises(rs.SchemaError, match=r"'bag', with .*'cmd/x'.*rename_columns"):
            opened(hook, tmp_path / root)
    (tmp_path / "mix.toml").write_text("[[source]]\nroot = 'bag'\nrename = { 'cmd/y' = 'action', 'cmd/x' = 'action' }")
    assert opened(hook, tmp_path / "mix.toml")[1].get_item(1)["action"].tolist() == [4, 2]


def test_a_wrong_root_is_not_passed_on_to_other_readers(hook, tmp_path):
    for root in (tmp_path, tmp_path / "typo"):
        with pytest.raises(rs.ArgumentError, match="Nothing is downloaded"):
            opened(hook, root)


def test_a_store_on_the_web_is_read_and_followed(hook, tmp_path):
    write_store(tmp_path / "store", fps=10)
    with serving(tmp_path) as server:
        for frames in (7, 12):
            folder = hook.localize_root("me/arm", f"{server.url}/store")
            reader = pickle.loads(pickle.dumps(hook.DATASET_READER(meta=SimpleNamespace(root=folder))))
            assert (reader.num_frames, reader.get_item(5)["action"][0]) == (frames, 2)
            write_store(tmp_path / "store", [5])
        with pytest.raises(rs.ArgumentError, match="typo"):
            hook.localize_root("me/arm", f"{server.url}/typo")


def test_a_path_may_be_escaped_or_not(hook, tmp_path):
    path = write_store(tmp_path / "my störe").path
    roots = (f"file://{path}", path.as_uri(), f"file://localhost{path}")
    assert len({hook.localize_root("me/arm", root) for root in roots}) == 1


def test_every_run_says_what_a_policy_will_not_get(hook, src, tmp_path, caplog):
    lerobot(src, per_video=(9, 9))
    shutil.rmtree(src / f"videos/{CAMERA}")
    with pytest.warns(rs.RolloutStoreWarning, match="none of its video files"):
        rs.convert(src, f"{src}.rollouts", progress=False)
    opened(hook, src), opened(hook, write_store(tmp_path / "store").path)
    assert f"{CAMERA!r} is left out" in caplog.text and "their task is ''" in caplog.text


def test_a_plain_path_is_refused_before_lerobot_downloads_into_it(readers, monkeypatch):
    monkeypatch.setattr(
        sys, "argv", ["train", "--dataset.discover_packages_path=rolloutstore.lerobot", "--dataset.root=/a"]
    )
    with pytest.raises(rs.ArgumentError, match=r"--dataset\.root=file:///a"):
        importlib.import_module("rolloutstore.lerobot")


def mean_action(hook, root, **policy):
    config = TrainPipelineConfig(trainable_config=SimpleNamespace(**policy)) if policy else None  # noqa: F841
    return read_meta(opened(hook, root)[0], "stats")["action"]["mean"]


RELATIVE = {"use_relative_actions": True, "action_delta_indices": [0, 1], "relative_exclude_joints": ["gripper"]}


@pytest.mark.parametrize("root", ["store", "plain.toml", "relative.toml"])
def test_the_statistics_of_actions_are_those_that_the_policy_normalises(hook, tmp_path, root):
    with rs.Writer(tmp_path / "store", attrs={"names": {"action": ["x", "y"]}}) as writer:
        writer.add({"state": actions(range(5)), "action": actions(range(5)) + 1})
    (tmp_path / "plain.toml").write_text("[[source]]\nroot = 'store'")
    (tmp_path / "relative.toml").write_text("relative_actions = { chunk_size = 3 }\n[[source]]\nroot = 'store'")
    assert mean_action(hook, tmp_path / root) == ([2, 0] if root == "relative.toml" else [3, -1])
    assert mean_action(hook, tmp_path / root, use_relative_actions=False) == [3, -1]
    assert mean_action(hook, tmp_path / root, **RELATIVE) == [1.5, 0.5]
    assert mean_action(hook, tmp_path / root, **RELATIVE | {"relative_exclude_joints": ["Y"]}) == [1.5, -1]


def test_a_lerobot_without_the_hook_is_named(readers, monkeypatch):
    monkeypatch.setitem(sys.modules, "lerobot.datasets.storage", None)
    with pytest.raises(rs.MissingExtraError, match=r"LeRobot 0\.7\.1 or later"):
        importlib.import_module("rolloutstore.lerobot")
