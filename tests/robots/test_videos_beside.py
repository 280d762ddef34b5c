"""Videos beside logs and arrays."""

import json
from fractions import Fraction

import h5py
import numpy as np
import pytest
from robots.robot_data import actions, assert_paired, numbered, numbers_of, runs, write_video

import rolloutstore as rs

EXPECTED = runs([11, 7, 13])


def write_log(path, numbers):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npz":
        np.savez(path, action=actions(numbers))
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["action"] = actions(numbers)
    elif path.suffix == ".json":
        path.write_text(json.dumps({"action": actions(numbers).tolist(), "success": 1}))
    elif path.suffix == ".csv":
        path.write_text("action,reward\n" + "".join(f'"[{n}, {-n}]",0\n' for n in numbers))
    else:
        path.write_text("".join(json.dumps({"action": row}) + "\n" for row in actions(numbers).tolist()))


@pytest.mark.parametrize(
    ("codec", "suffix"),
    [
        ("h264", "mkv"),
        ("h264-open", "mp4"),
        ("h264", "avi"),
        ("hevc", "mp4"),
        ("av1", "webm"),
        ("vp9", "webm"),
        ("mpeg4", "avi"),
        ("mpeg4", "MOV"),
    ],
)
def test_each_container_and_codec(src, convert, codec, suffix):
    for index, numbers in enumerate(EXPECTED):
        write_log(src / f"run_{index}.npz", numbers)
        write_video(src / f"run_{index}.{suffix}", numbers, codec, Fraction(30000, 1001), first=3 * (suffix != "avi"))
    store = convert()
    assert_paired(store, EXPECTED, "obs")
    assert store.attrs["fps"] == pytest.approx(29.97, abs=0.001)


@pytest.mark.parametrize(
    ("log", "videos"),
    [
        ("{w}.jsonl", {"obs": "{w}.mp4"}),
        ("ep{n}/log.csv", {"obs": "ep{n}/video.mp4"}),
        ("logs/ep_{n}.csv", {"obs": "videos/rl-video-episode-{n}.mp4"}),
        ("episode_{n}.npz", {"obs/cam_high": "episode_{n}_cam_high.mp4", "obs/wrist": "episode_{n}_wrist.mp4"}),
        ("data/{n:03}.npz", {"obs/zed": "videos/zed/{n}.mp4", "obs/wrist": "videos/wrist/{n}.mp4"}),
        ("annotation/val/{n}.json", {"obs/0": "videos/val/{n}/0.mp4", "obs/1": "videos/val/{n}/1.mp4"}),
        ("{w}/trajectory.h5", {"obs/1234": "{w}/recordings/MP4/1234.mp4", "obs/987": "{w}/recordings/MP4/987.mp4"}),
    ],
)
def test_the_ways_to_file_them(src, convert, log, videos):
    for n, w, numbers in zip((1, 2, 10), ("ann", "bob", "cy"), EXPECTED, strict=True):
        write_log(src / log.format(n=n, w=w), numbers)
        for shift, path in enumerate(videos.values()):
            write_video(src / path.format(n=n, w=w), np.add(numbers, 100 * shift))
    store = convert()
    assert [episode["action"][:, 0].tolist() for episode in store] == EXPECTED
    for shift, name in enumerate(videos):
        assert [[n - 100 * shift for n in numbers_of(episode[name][:])] for episode in store] == EXPECTED


@pytest.mark.parametrize("is_one_video", [False, True])
def test_one_file_of_several_episodes(src, convert, is_one_video):
    with h5py.File(src / "demos.h5", "w") as file:
        for index, numbers in enumerate(EXPECTED):
            file[f"demo_{index}/action"] = actions(numbers)
    shown = {"all": range(31)} if is_one_video else {f"videos/demo_{i}": own for i, own in enumerate(EXPECTED)}
    for name, numbers in shown.items():
        write_video(src / f"{name}.mp4", numbers)
    assert_paired(convert(), EXPECTED, "obs")


@pytest.mark.parametrize(
    ("shown", "trim", "kept"),
    [
        ((10, 24), True, (10, 20)),
        ((10, 19), True, (10, 19)),
        ((9, 20), "start", (10, 20)),
        ((11, 20), "start", (11, 20)),
    ],
)
def test_another_count_is_refused_until_it_is_aligned(src, convert, shown, trim, kept):
    np.savez(src / "run.npz", action=actions(range(10, 20)), joints=actions(range(10, 20)))
    write_video(src / "run.mp4", range(*shown))
    with pytest.raises(rs.SourceError, match=f"{shown[1] - shown[0]} rows for 10 steps.*--trim"):
        convert()
    store = convert(trim=trim)
    assert_paired(store, [list(range(*kept))], "obs")
    assert store[0]["joints"][0, 0] == kept[0]
    assert list(convert("without", drop="obs").schema) == ["action", "joints"]


def test_a_recording_that_began_early_aligns_with_the_final_observation(src, convert):
    arrays = {"reward": np.zeros(10), "action$camera": actions(range(20, 30)), "observation$angle": np.arange(20.0, 31)}
    np.savez(src / "rendered.npz", **arrays)
    (src / "metadata.json").write_text('{"true_video_frame_count": 31}')
    write_video(src / "recording.mp4", range(31))
    episode = convert(trim="start")[0]
    assert numbers_of(episode["obs"][:]) == episode["observation$angle"][:].tolist() == list(range(20, 31))
    assert episode["action$camera"][:, 0].tolist() == list(range(20, 30))


def test_an_episode_without_its_video_is_refused(src, convert):
    for index, numbers in enumerate(EXPECTED):
        write_log(src / f"{index}.npz", numbers)
        if index:
            write_video(src / f"{index}.mp4", numbers)
    with pytest.raises(rs.SourceError, match=r"0\.npz: it lacks 'obs'"):
        convert()


@pytest.mark.parametrize("has_frames", [False, True])
def test_one_preview_is_listed_and_one_for_each_episode_must_be_dropped(src, convert, has_frames):
    for index, numbers in enumerate(EXPECTED):
        np.savez(
            src / f"{index}.npz", action=actions(numbers), obs=numbered(numbers) if has_frames else actions(numbers)
        )
        if has_frames or not index:
            write_video(src / f"{index}.mp4", range(5))
    if has_frames:
        with pytest.raises(rs.SourceError, match="--drop image"):
            convert()
    report = convert(dry_run=True, drop=["image"] if has_frames else [])
    assert (report.episodes, list(report.columns)) == (3, ["action", "obs"])
    assert ("'image'" if has_frames else "0.mp4") in " ".join(report.left_out)


def test_videos_alone_are_episodes(src, convert, tmp_path):
    for index, numbers in enumerate(EXPECTED):
        write_video(src / f"clip_{index}.mp4", numbers)
    assert [numbers_of(episode["obs"][:]) for episode in convert()] == EXPECTED
    assert numbers_of(rs.convert(src / "clip_1.mp4", tmp_path / "one", progress=False)[0]["obs"][:]) == EXPECTED[1]
