"""LeRobot folders, whole and as the wild has them."""

import json
import shutil
import sys
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from robots.robot_data import (
    CAMERA,
    assert_paired,
    edit_feature,
    edit_info,
    edit_parquet,
    image_bytes,
    images,
    lerobot,
    numbers_of,
    write_depth_video,
    write_parquet,
    write_video,
)

import rolloutstore as rs
from rolloutstore.compat import LeRobotDataset

WRIST = "observation.images.wrist"
DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
V2_VIDEO = f"videos/chunk-000/{CAMERA}/episode_000001.mp4"
FROM, TO = f"videos/{CAMERA}/from_timestamp", f"videos/{CAMERA}/to_timestamp"


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("codec", ["h264-open", "av1", "PNG", "JPEG"])
def test_each_version_with_videos_or_images(src, convert, version, codec):
    expected = lerobot(src, version=version, codec=codec, per_video=(2, 1))
    store = convert()
    assert_paired(store, expected)
    assert_paired(store, expected, WRIST)
    assert store.episodes["task"].to_pylist() == ["reach", "place", "reach"]
    assert (store.attrs["fps"], store.attrs["robot_type"], store.alignment) == (30, "arm", "obs_first")


def test_jpeg_bytes_are_kept(src, convert):
    lerobot(src, codec="JPEG")
    stored = b"".join(path.read_bytes() for path in convert().path.rglob("*") if path.is_file())
    assert all(data in stored for data in images(range(31)))


def test_columns_keep_names_that_other_sources_lose(src, convert):
    lerobot(src, codec="PNG")
    table = pq.read_table(src / DATA)
    write_parquet(src / DATA, table.rename_columns({"action": "actions", "observation.state": "state"}))
    assert {"actions", "state"} <= set(convert().schema)
    assert "action" in convert("renamed", rename={"actions": "action"}).schema


def test_what_the_attrs_say_of_a_column_follows_its_name(src, convert):
    lerobot(src, per_video=(9, 9))
    features = json.loads((src / "meta/info.json").read_text())["features"]
    width = features["action"]["shape"][0]
    labels = [f"joint {number}" for number in range(width)]
    edit_info(src, features=features | {"action": features["action"] | {"names": labels}})
    store = convert(rename={"action": "command", CAMERA: "top"})
    assert store.attrs["names"]["command"] == labels
    assert LeRobotDataset(store.rename_columns({WRIST: "hand"})).meta.video_keys == ["top", "hand"]


@pytest.mark.parametrize("first", [1, 45])
@pytest.mark.parametrize("is_included", [False, True])
def test_a_late_first_timestamp(src, convert, first, is_included):
    expected, shift = lerobot(src, first=first), first * is_included
    edit_parquet(
        src / EPISODES, **{FROM: (np.array([0, 11, 18]) + shift) / 30, TO: (np.array([11, 18, 31]) + shift) / 30}
    )
    assert_paired(convert(), expected)


def test_times_that_drift_by_whole_frames_do_not_move_them(src, convert):
    expected = lerobot(src, [25] * 10, fps=30, video_fps=Fraction(297, 10))
    assert_paired(convert(), expected)


def test_episodes_are_found_by_time_where_the_video_shows_others_too(src, convert):
    expected = lerobot(src, [5, 9, 6, 12, 4], fps=Fraction(30000, 1001).__float__(), video_fps=Fraction(30000, 1001))
    for name in (DATA, EPISODES):
        write_parquet(src / name, pq.read_table(src / name).filter(pa.compute.field("episode_index").isin([1, 3])))
    assert_paired(convert(), [expected[1], expected[3]])


def test_rows_are_cut_by_their_own_columns(src, convert):
    expected = lerobot(src)
    table = pq.read_table(src / DATA)
    write_parquet(src / DATA, table[:18].take(np.random.default_rng(0).permutation(18)))
    write_parquet(src / "data/chunk-000/file-001.parquet", table[18:])
    edit_parquet(src / EPISODES, dataset_from_index=[0, 0, 0], dataset_to_index=[3, 3, 3])
    edit_info(src, total_frames=5)
    assert_paired(convert(), expected)


def test_shuffled_rows_take_their_images_along(src, convert):
    expected = lerobot(src, codec="JPEG")
    write_parquet(src / DATA, pq.read_table(src / DATA).take(np.random.default_rng(0).permutation(31)))
    assert_paired(convert(), expected)


def test_renamed_template_fields_and_no_video_columns(src, convert):
    expected = lerobot(src)
    columns = pq.read_schema(src / EPISODES).names
    edit_parquet(src / EPISODES, **{name: None for name in columns if "/" in name})
    name = "chunk-{episode_chunk:03d}/file-{episode_file:03d}"
    edit_info(src, data_path=f"data/{name}.parquet", video_path=f"videos/{{video_key}}/{name}.mp4")
    assert_paired(convert(), expected)


@pytest.mark.parametrize("count", [30, 32])
def test_a_shared_video_with_another_count_is_refused(src, convert, count):
    expected = lerobot(src)
    write_video(src / VIDEO, range(count))
    with pytest.raises(rs.SourceError, match=f"{count} frames for 31 rows.*--trim"):
        convert()
    with pytest.raises(rs.SourceError, match="--trim"):
        convert(on_error="skip")
    assert_paired(convert(trim=True), [*expected[:2], expected[2][: count - 18]])


@pytest.mark.parametrize(
    ("shown", "trim", "kept"),
    [
        ((11, 19), True, (11, 18)),
        ((10, 18), "start", (11, 18)),
        ((11, 17), True, (11, 17)),
        ((12, 18), "start", (12, 18)),
    ],
)
def test_one_episodes_video_with_another_count(src, convert, shown, trim, kept):
    expected = lerobot(src, version="v2.1")
    write_video(src / V2_VIDEO, range(*shown))
    with pytest.raises(rs.SourceError, match=f"{shown[1] - shown[0]} frames for 7 rows"):
        convert()
    with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
        assert_paired(convert("skipped", on_error="skip"), [expected[0], expected[2]])
    assert_paired(convert(trim=trim), [expected[0], list(range(*kept)), expected[2]])


@pytest.mark.parametrize("starts", [[0, 9, 18], [31, 42, 49], [0, 11, 20]])
def test_wrong_offsets_are_refused(src, convert, starts):
    lerobot(src)
    edit_parquet(src / EPISODES, **{FROM: np.array(starts) / 30, TO: (np.array(starts) + np.array([11, 7, 13])) / 30})
    with pytest.raises(rs.SourceError, match=r"overlap|goes on after"):
        convert()


@pytest.mark.parametrize("length", [7, 6])
def test_rows_with_a_hole_are_placed_by_their_timestamps_or_refused(src, convert, length):
    expected, kept, listing = lerobot(src, version="v2.1"), [0, 1, 2, 4, 5, 6], src / "meta/episodes.jsonl"
    path = src / "data/chunk-000/episode_000001.parquet"
    write_parquet(path, pq.read_table(path).take(kept))
    listing.write_text(listing.read_text().replace('"length": 7', f'"length": {length}'))
    assert_paired(convert(), [expected[0], [11 + row for row in kept], expected[2]])
    edit_parquet(path, timestamp=np.arange(6) / 30)
    with pytest.raises(rs.SourceError, match="holes"):
        convert("other", trim=True)


@pytest.mark.parametrize("total_episodes", [3, 9])
def test_rows_missing_from_a_videos_last_episode_move_no_frame(src, convert, total_episodes):
    """With more episodes than are listed, the video may go on after them, so its count shows nothing."""
    expected, table = lerobot(src), pq.read_table(src / DATA)
    edit_info(src, total_episodes=total_episodes)
    write_parquet(src / DATA, table.take([*range(18), *range(20, 31)]))
    assert_paired(convert("by time"), [*expected[:2], expected[2][2:]])
    edit_parquet(src / DATA, timestamp=np.concatenate([np.arange(count) / 30 for count in (11, 7, 11)]))
    with pytest.raises(rs.SourceError, match=r"13 frames for 11 rows.*begins at 2.*--trim-start"):
        convert(trim=True)
    assert_paired(convert(trim="start"), [*expected[:2], expected[2][2:]])


@pytest.mark.parametrize("total_episodes", [2, 9])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_rows_at_half_the_videos_rate_get_the_frames_that_they_name(src, convert, version, total_episodes):
    lerobot(src, [6, 5], version, fps=15)
    edit_info(src, total_episodes=total_episodes)
    videos = sorted(src.rglob("*.mp4"))
    for path, numbers in zip(videos, [range(22)] if version == "v3.0" else [range(12), range(12, 22)], strict=True):
        write_video(path, numbers, fps=30)
    shown = [numbers_of(episode[CAMERA][:]) for episode in convert(trim=True)]
    assert shown == [[0, 2, 4, 6, 8, 10], [12, 14, 16, 18, 20]]


def test_rows_at_another_rate_that_name_no_frames_are_never_trimmed(src, convert):
    lerobot(src, [8], fps=20)
    write_video(src / VIDEO, range(12), fps=30)
    with pytest.raises(rs.SourceError, match="12 frames for 8 rows, and their times differ"):
        convert(trim=True)


@pytest.mark.parametrize("episode", [0, 1, 2])
def test_a_dropped_frame_costs_one_episode(src, convert, episode):
    """LeRobot's streaming encoder drops a frame when it falls behind, and records the shorter duration."""
    expected = lerobot(src)
    write_video(src / VIDEO, [number for number in range(31) if number != expected[episode][3]])
    bounds = (np.array([0, 11, 18, 31]) - (np.arange(4) > episode)) / 30
    edit_parquet(src / EPISODES, **{FROM: bounds[:-1], TO: bounds[1:]})
    with pytest.raises(rs.SourceError, match=f"(?s)episode {episode}.*frames for.*--on-error skip"):
        convert()
    with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
        assert_paired(convert(on_error="skip"), expected[:episode] + expected[episode + 1 :])


def test_frames_are_counted_against_the_rows_and_not_the_metadata(src, convert):
    expected, listing = lerobot(src, version="v2.1"), src / "meta/episodes.jsonl"
    listing.write_text(listing.read_text().replace('"length": 7', '"length": 9'))
    assert_paired(convert(), expected)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_partial_download_converts_and_later_grows(src, convert, tmp_path, version):
    expected = lerobot(src, version=version, per_video=(99, 1))
    late = sorted(src.glob(f"videos/**/{WRIST}/**/*.mp4"))[1]
    late.rename(tmp_path / "late")
    with pytest.warns(rs.RolloutStoreWarning, match=f"1 episode: their videos of '{WRIST}'"):
        assert_paired(convert(), [expected[0], expected[2]], WRIST)
    assert_paired(convert("without", drop=WRIST), expected)
    (tmp_path / "late").rename(late)
    assert_paired(convert(), [expected[0], expected[2], expected[1]], WRIST)


def test_missing_data_files_and_cameras_are_named(src, convert):
    expected = lerobot(src, version="v2.0", per_video=(1, 1))
    (src / "data/chunk-000/episode_000000.parquet").unlink()
    for folder in src.glob(f"videos/*/{WRIST}"):
        shutil.rmtree(folder)
    with pytest.warns(rs.RolloutStoreWarning, match=f"(?s)1 episode of the metadata.*camera '{WRIST}'"):
        assert_paired(convert(), expected[1:])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (VIDEO, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (DATA, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (DATA, b"PAR1 unfinished", "no Parquet footer"),
        (EPISODES, b"PAR1 unfinished", "no Parquet footer"),
        (VIDEO, b"\0\0\0\x20ftypisom", "cut off"),
    ],
)
def test_files_that_are_not_whole(src, convert, name, content, message):
    lerobot(src)
    (src / name).write_bytes(content)
    with pytest.raises(rs.SourceError, match=f"{name}.*{message}"):
        convert()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"storage_format": "vortex"}, "vortex"),
        ({"storage_format": "lance"}, "none of its data files, frames.lance"),
        ({"codebase_version": "v1.6"}, "v1.6"),
        ({"fps": "30"}, "info.json: its fps must be a positive number"),
        ({"features": ["action"]}, "info.json: its `features` must give each name a dtype"),
        ({"fps": -1}, "info.json: its fps must be a positive number"),
        ({"video_path": "../{video_key}.mp4"}, "outside"),
    ],
)
def test_what_is_not_read_says_so(src, convert, change, message):
    lerobot(src)
    edit_info(src, **change)
    with pytest.raises(rs.SourceError, match=message):
        convert()


def test_a_task_that_changes_within_an_episode_is_a_column(src, convert):
    lerobot(src, codec="PNG")
    edit_parquet(src / DATA, task_index=[0] * 5 + [1] * 26)
    edit_parquet(src / EPISODES, tasks=[["place", "reach"], ["place"], ["stale"]])
    assert convert()[0]["task"][:].tolist() == ["reach"] * 5 + ["place"] * 6
    assert LeRobotDataset(convert()).meta.episodes["tasks"] == [["place", "reach"], ["place"], ["place"]]


@pytest.mark.parametrize(("most", "dtype", "unit"), [(5.095, np.uint16, 1), (1.4095, np.float32, 1000)])
def test_depth_video_becomes_millimetres_unless_it_is_finer(src, convert, most, dtype, unit):
    lerobot(src)
    codes = np.random.default_rng(0).integers(0, 4096, (31, 64, 64), np.uint16)
    write_depth_video(src, codes, depth_min=1.0, depth_max=most, use_log=False)
    stored = np.concatenate([episode[CAMERA][:] for episode in convert()])
    assert stored.dtype == dtype
    np.testing.assert_allclose(stored[..., 0] * unit, 1000 + codes * (most - 1) / 4.095, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_depth_as_tiff(src, convert, dtype):
    lerobot(src, codec="PNG")
    depth = np.random.default_rng(0).uniform(0, 9000, (31, 8, 8)).astype(dtype)
    edit_parquet(src / DATA, depth=[{"bytes": image_bytes(frame, "TIFF"), "path": "x"} for frame in depth])
    edit_feature(src, "depth", dtype="image", shape=[8, 8, 1], info={"is_depth_map": True})
    np.testing.assert_array_equal(np.concatenate([episode["depth"][:] for episode in convert()]), depth, strict=True)


def test_changed_metadata_is_noticed_when_converting_again(src, convert):
    lerobot(src, codec="PNG")
    convert()
    edit_info(src, robot_type="other")
    assert len(convert()) == 3
    write_parquet(src / "meta/tasks.parquet", {"task_index": [0, 1], "task": ["grasp", "place"]})
    with pytest.raises(rs.SourceError, match=r"(?s)have changed.*'task' differs"):
        convert()


def test_lance_names_its_extra(src, convert, monkeypatch):
    lerobot(src)
    edit_info(src, storage_format="lance")
    (src / "frames.lance").mkdir()
    monkeypatch.setitem(sys.modules, "lancedb", None)
    with pytest.raises(rs.MissingExtraError, match=r"\[lance\]"):
        convert()


def test_workers_give_the_same_store(src, convert):
    expected = lerobot(src, [9] * 6, per_video=(2, 3))
    assert_paired(convert(workers=2), expected, WRIST)
