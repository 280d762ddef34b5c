"""The LeRobot export and dataset class. `make check-lerobot` also holds both against LeRobot itself."""

import io
import json
import pickle
from contextlib import nullcontext
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from camera_data import ONE_THREAD, video_bytes
from click.testing import CliRunner
from PIL import Image
from robots.robot_data import (
    CAMERA,
    actions,
    assert_paired,
    edit_feature,
    edit_parquet,
    images,
    lerobot,
    numbered,
    numbers_of,
    write_depth_video,
    write_parquet,
)

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.compat import LeRobotDataset


def read_export(root, camera=CAMERA):
    """Each episode's rows and frames, found as LeRobot finds them: by time, to a tenth of a millisecond."""
    info = json.loads((root / "meta/info.json").read_text())
    data, found = pd.read_parquet(root / "data"), []
    for episode in pd.read_parquet(root / "meta/episodes").to_dict("records"):
        rows = data[episode["dataset_from_index"] : episode["dataset_to_index"]]
        if info["features"][camera]["dtype"] == "image":
            found.append((rows, np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in rows[camera]])))
            continue
        place = {key.rpartition("/")[2]: value for key, value in episode.items() if key.startswith(f"videos/{camera}/")}
        with av.open(str(root / info["video_path"].format(video_key=camera, **place))) as file:
            shown = {
                round(frame.time, 4): frame.to_ndarray(format="rgb24", **ONE_THREAD) for frame in file.decode(video=0)
            }
        times, pixels = np.array(list(shown)), np.stack(list(shown.values()))
        gaps = np.abs(times - place["from_timestamp"] - rows["timestamp"].to_numpy()[:, None])
        assert gaps.min(axis=1).max() < 1e-4
        found.append((rows, pixels[gaps.argmin(axis=1)]))
    return info, found


@pytest.mark.parametrize("codec", ["h264", "h264-open", "hevc", "av1", "vp9", "mpeg4", "JPEG", "PNG"])
def test_frames_keep_their_actions_through_save_compaction_and_export(src, convert, tmp_path, codec):
    fps = Fraction(30000, 1001)
    expected = lerobot(src, [11, 7, 13, 5, 10, 9], codec=codec, fps=float(fps), video_fps=fps, per_video=(4,))
    store = convert()
    subset = store[[4, 2, 3, 1, 5]].save(tmp_path / "subset").delete([2])
    assert CliRunner().invoke(main, ["compact", str(subset.path)]).exit_code == 0
    chosen = [4, 2, 1, 5]
    wanted = [expected[number] for number in chosen]
    assert_paired(subset.refresh(), wanted)
    rs.export(subset.refresh(), tmp_path / "export", format="lerobot")
    info, found = read_export(tmp_path / "export")
    assert [[row[0] for row in rows["action"]] for rows, _ in found] == wanted
    assert [numbers_of(frames) for _, frames in found] == wanted
    assert info["features"][CAMERA]["dtype"] == ("image" if codec in ("JPEG", "PNG") else "video")
    back = rs.convert(tmp_path / "export", tmp_path / "back", progress=False, workers=1)
    for episode, number in zip(back, chosen, strict=True):
        np.testing.assert_array_equal(episode[CAMERA][:], store[number][CAMERA][:])  # nothing was encoded again
        assert episode.meta == store[number].meta
    if codec == "JPEG":
        assert [cell["bytes"] for cell in found[0][0][CAMERA]] == images(wanted[0])


@pytest.mark.parametrize("clock", [10, 45])
def test_steps_that_skip_or_repeat_frames_keep_them_in_an_export(src, convert, tmp_path, clock):
    (src / "cam.mp4").write_bytes(video_bytes("h264.mp4", start=0))
    pd.DataFrame({"time": np.arange(230) / 100, "action": np.arange(230.0)}).to_csv(src / "log.csv", index=False)
    store = convert(clock=clock, drop="all")
    rs.export(store, tmp_path / "export", format="lerobot")
    _, [(_, frames)] = read_export(tmp_path / "export", "observation.image")
    np.testing.assert_array_equal(frames, store[0]["obs"][:])


def test_the_tables_and_statistics(src, convert, tmp_path):
    lerobot(src)
    rs.export(convert()[[1, 2]], tmp_path / "export", format="lerobot")
    info, found = read_export(tmp_path / "export")
    rows, frames = pd.concat([rows for rows, _ in found]), np.concatenate([frames for _, frames in found]) / 255
    assert [info[key] for key in ("total_episodes", "total_frames", "fps", "robot_type")] == [2, 20, 30, "arm"]
    assert set(info["features"]) == {CAMERA, *rows.columns}
    assert info["features"]["action"] == {"dtype": "float32", "shape": [2], "names": ["dx", "dy"]}
    assert (rows["index"].tolist(), rows["episode_index"].tolist()) == (list(range(20)), [0] * 7 + [1] * 13)
    tasks = pd.read_parquet(tmp_path / "export/meta/tasks.parquet")
    assert [tasks.iloc[index].name for index in rows["task_index"]] == ["place"] * 7 + ["reach"] * 13
    stats = json.loads((tmp_path / "export/meta/stats.json").read_text())
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats["action"][name], getattr(np, name)(actions(range(11, 31)), 0), 1e-6)
        np.testing.assert_allclose(stats[CAMERA][name], getattr(np, name)(frames, (0, 1, 2))[:, None, None], 1e-6)
    np.testing.assert_allclose(stats["action"]["q90"], np.quantile(actions(range(11, 31)), 0.9, 0), atol=1)
    np.testing.assert_allclose(np.ravel(stats[CAMERA]["q50"]), np.median(frames, (0, 1, 2)), atol=0.01)
    assert stats["action"]["count"] == stats[CAMERA]["count"] == [20]
    for episode, (own, shown) in zip(
        pd.read_parquet(tmp_path / "export/meta/episodes").to_dict("records"), found, strict=True
    ):
        np.testing.assert_allclose(episode["stats/action/std"], np.stack(own["action"]).std(axis=0), 1e-6)
        mean = [channel[0][0] for channel in episode[f"stats/{CAMERA}/mean"]]
        np.testing.assert_allclose(mean, shown.mean(axis=(0, 1, 2)) / 255, atol=0.03)
        assert episode[f"stats/{CAMERA}/count"].tolist() == [len(own)]


@pytest.mark.parametrize("alignment", ["obs_first", "action_first"])
def test_a_recorded_store(tmp_path, alignment):
    shift = alignment == "action_first"
    with rs.Writer(tmp_path / "store", alignment=alignment) as writer:
        columns = {"obs/cam": numbered(range(6)), "action": actions(np.arange(6) - shift), "grid": np.ones((6, 2, 3))}
        writer.add(columns, meta={"seed": 7})
    with pytest.raises(rs.ArgumentError, match="fps="):
        rs.export(tmp_path / "store", tmp_path / "export", format="lerobot")
    with pytest.warns(rs.RolloutStoreWarning, match="a step is lost") if shift else nullcontext():
        rs.export(tmp_path / "store", tmp_path / "export", format="lerobot", fps=10)
    back = rs.convert(tmp_path / "export", tmp_path / "back", progress=False, workers=1)
    assert_paired(back, [list(range(6 - shift))], "observation.images.cam")
    assert (back[0].meta, back.schema["grid"].shape) == ({"task": "", "seed": 7}, (2, 3))


@pytest.mark.parametrize(("columns", "meta"), [({"timestamp": [5.0]}, {}), ({"task": [3]}, {}), ({}, {"tasks": "a"})])
def test_a_name_that_lerobot_uses_is_refused(tmp_path, columns, meta):
    with rs.Writer(tmp_path / "store") as writer:
        writer.add({"action": [1.0]} | columns, meta=meta)
    with pytest.raises(rs.SchemaError, match="rename_columns"):
        rs.export(tmp_path / "store", tmp_path / "export", format="lerobot", fps=10)


def test_the_dataset_keeps_the_packets_of_a_folder(src):
    lerobot(src)
    LeRobotDataset(src)
    assert list(src.with_name("src.rollouts").rglob("*.mp4"))


def test_the_command(src, convert, tmp_path):
    lerobot(src)
    arguments = ["export", str(convert().path), str(tmp_path / "export"), "--format", "lerobot", "--fps", "12.5"]
    assert "3 episodes" in CliRunner().invoke(main, arguments).output
    info, found = read_export(tmp_path / "export")
    assert (info["fps"], numbers_of(found[1][1])) == (12.5, list(range(11, 18)))


def test_the_dataset_pads_at_the_edges_of_episodes(src):
    expected = lerobot(src)
    deltas = {CAMERA: [-2 / 30, 0], "action": [0, 1 / 30, 3 / 30]}
    dataset = pickle.loads(pickle.dumps(LeRobotDataset(src, deltas, episodes=[2, 0])))
    steps = [(own, step) for own in (expected[0], expected[2]) for step in range(len(own))]
    batch = next(iter(torch.utils.data.DataLoader(dataset, len(dataset))))
    assert len(dataset) == len(steps)
    for index, (own, step) in enumerate(steps):
        item, last = dataset[index], len(own) - 1
        assert numbers_of(item[CAMERA].permute(0, 2, 3, 1) * 255) == [own[max(0, step - 2)], own[step]]
        assert item["action"][:, 0].tolist() == [own[min(last, step + ahead)] for ahead in (0, 1, 3)]
        assert item[f"{CAMERA}_is_pad"].tolist() == [step < 2, False]
        assert item["action_is_pad"].tolist() == [False, step + 1 > last, step + 3 > last]
        assert (item["index"].item(), item["frame_index"].item(), item["task"]) == (own[step], step, "reach")
        assert all(torch.equal(batch[key][index], item[key]) for key in item if key != "task")
    assert dataset.meta.video_keys == [CAMERA]
    assert dataset.meta.episodes["dataset_from_index"] == [0, 11, 18]
    assert dataset.meta.stats["action"]["max"].tolist() == [30, 0]
    assert dataset.meta.tasks.index.tolist() == ["reach", "place"]


def test_the_dataset_refuses_what_it_cannot_serve(src, convert, tmp_path):
    lerobot(src, codec="PNG")
    store = convert()
    assert LeRobotDataset(store, image_transforms=lambda frame: frame[:, :8])[0][CAMERA].shape == (3, 8, 64)
    with pytest.raises(rs.ArgumentError, match="multiples of 1/30"):
        LeRobotDataset(store, {"action": [0.05]})
    for deltas in ([0.1], {"action": ["soon"]}, {"action": [[0], [0, 1]]}):
        with pytest.raises(rs.ArgumentError, match="delta_timestamps"):
            LeRobotDataset(store, deltas)
    assert len(LeRobotDataset(store, episodes=1)) == 7
    with pytest.raises(rs.UnknownColumnError, match="Did you mean 'action'"):
        LeRobotDataset(store, {"actions": [0]})
    with pytest.raises(rs.UnknownEpisodeError, match="no episode 3"):
        LeRobotDataset(store, episodes=[3])
    with pytest.raises(IndexError):
        LeRobotDataset(store)[31]
    with pytest.raises(rs.PathNotFoundError, match="Nothing is downloaded"):
        LeRobotDataset(tmp_path / "lerobot/pusht")


def through_an_export(src, tmp_path):
    """The folder's dataset, and that of an export of its store."""
    dataset = LeRobotDataset(src)
    rs.export(src.with_name("src.rollouts"), tmp_path / "export", format="lerobot")
    return dataset, LeRobotDataset(tmp_path / "export")


def test_depth_is_served_in_millimetres_and_stays_depth(src, tmp_path):
    lerobot(src)
    codes = np.random.default_rng(0).integers(0, 4096, (31, 64, 64), np.uint16)
    write_depth_video(src, codes, "m", depth_min=1.0, depth_max=5.095, use_log=False)
    (src / "meta/stats.json").write_text(json.dumps({CAMERA: {"mean": [[[3.0]]], "count": [31]}}))
    for dataset in through_an_export(src, tmp_path):
        dataset.image_transforms = torch.zeros_like
        np.testing.assert_array_equal(dataset[12][CAMERA], codes[12:13] + np.float32(1000), strict=True)
        assert dataset.meta.depth_keys == dataset.meta.camera_keys == [CAMERA]
        stats = dataset.meta.stats[CAMERA]
        assert (stats["mean"].tolist(), stats["count"].tolist()) == ([[[3000]]], [31])
        assert 5000 < stats["max"].item() <= 5095


def test_messages_subtasks_and_arrays_of_bytes(src, tmp_path):
    lerobot(src, [4], codec="PNG")
    message = {"role": "user", "content": "où", "style": None, "camera": None, "tool_calls": ['{"name": "say"}']}
    touch = np.arange(4 * 48, dtype=np.uint8).reshape(4, 4, 4, 3)
    cells = pa.array(touch.tolist(), pa.list_(pa.list_(pa.list_(pa.uint8()))))
    columns = {"language_events": [[], [message], [], []], "subtask_index": [0, 0, 1, -1], "touch": cells}
    edit_parquet(src / "data/chunk-000/file-000.parquet", **columns)
    edit_feature(src, "touch", dtype="uint8", shape=[4, 4, 3])
    write_parquet(src / "meta/subtasks.parquet", {"subtask_index": [0, 1], "subtask": ["reach", "lift"]})
    for dataset in through_an_export(src, tmp_path):
        items = dataset.__getitems__(range(4))
        said = [message | {"tool_calls": [{"name": "say"}]}]
        assert [item["language_events"] for item in items] == [[], said, [], []]
        assert [item["subtask"] for item in items] == ["reach", "reach", "lift", ""]
        assert items[2]["touch"].tolist() == touch[2].tolist()
        assert dataset.meta.has_language_columns and dataset.meta.camera_keys == [CAMERA]


FRAMES, GREY, VECTOR = numbered(range(3)), numbered(range(3))[..., 0], np.ones((3, 2))


@pytest.mark.parametrize(
    "names",
    [
        {"obs": (FRAMES, "observation.image"), "state": (VECTOR, "observation.state"), "actions": (VECTOR, "action")},
        {
            "obs": (VECTOR, "observation.state"),
            "reward": ([0.0] * 3, "next.reward"),
            "done": ([False] * 3, "next.done"),
        },
        {
            "obs/images/top": (FRAMES.transpose(0, 3, 1, 2), "observation.images.top"),
            "obs/qpos": (VECTOR, "observation.state"),
            "obs/qvel": (VECTOR, "observation.qvel"),
            "obs/depth": (GREY.astype(np.uint16), "obs.depth"),
            "obs/note": (["a"] * 3, "obs.note"),
        },
        {
            "camera/image_raw": (GREY, "observation.images.camera.image_raw"),
            "joint_states/position": (VECTOR, "observation.state"),
            "leader/joint_states/position": (VECTOR, "leader.joint_states.position"),
            "age/joint_states": ([0.0] * 3, "age.joint_states"),
            "time": ([0.0] * 3, "time"),
        },
        {
            "observation.top": (FRAMES, "observation.top"),
            "observation.state": (VECTOR, "observation.state"),
            "qpos": (VECTOR, "qpos"),
        },
    ],
)
def test_other_names_become_lerobots(tmp_path, names):
    with rs.Writer(tmp_path / "store", attrs={"fps": 10}) as writer:
        writer.add({name: rows for name, (rows, _) in names.items()})
    rs.export(tmp_path / "store", tmp_path / "export", format="lerobot")
    for dataset in map(LeRobotDataset, (tmp_path / "store", tmp_path / "export")):
        assert list(dataset.features)[:-5] == [key for _, key in names.values()]
        for key in dataset.meta.camera_keys:
            assert numbers_of([dataset[2][key].permute(1, 2, 0) * 255]) == [2] and len(dataset[2][key]) == 3


def test_only_cameras_are_exported_with_image_in_their_names(tmp_path):
    with rs.Writer(tmp_path / "store", attrs={"fps": 10}) as writer:
        writer.add({"image": FRAMES, "age/image": [0.0, 0.1, 0.2]})
    rs.export(tmp_path / "store", tmp_path / "export", format="lerobot")
    stats = json.loads((tmp_path / "export/meta/stats.json").read_text())
    assert (list(stats)[:2], stats["age.img"]["max"]) == (["observation.images.image", "age.img"], [0.2])
    assert list(LeRobotDataset(tmp_path / "store").features) == list(stats)


def test_the_parts_of_an_action_are_joined_and_the_future_is_left_out(tmp_path):
    with rs.Writer(tmp_path / "store", attrs={"fps": 10, "names": {"action/move": ["x", "y"]}}) as writer:
        points = [np.ones((count, 3)) for count in (1, 2, 3)]
        columns = {"obs": FRAMES, "next_obs": FRAMES, "points": points}
        writer.add(columns | {"action/move": actions(range(3)), "action/grip": [True, False, True]})
    with pytest.warns(rs.RolloutStoreWarning) as caught:
        rs.export(tmp_path / "store", tmp_path / "export", format="lerobot")
    assert [str(each.message).split(":")[0] for each in caught] == ["'next_obs' is left out", "'points' is left out"]
    for dataset in map(LeRobotDataset, (tmp_path / "store", tmp_path / "export")):
        assert list(dataset.features)[:-5] == ["observation.image", "action"]
        assert dataset[2]["action"].tolist() == [2, -2, 1]
        assert dataset.meta.names["action"] == ["action/move/x", "action/move/y", "action/grip"]
