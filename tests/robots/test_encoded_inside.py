"""JPEG, PNG and whole videos inside other files, and what the report says of cameras."""

import io
import json
import pickle
import zipfile

import h5py
import imagecodecs
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from robots.robot_data import actions, assert_paired, images, numbered, runs, video_bytes, write_parquet, write_video

import rolloutstore as rs

EXPECTED = runs([9, 6])


def stored_bytes(store):
    return b"".join(path.read_bytes() for path in store.path.rglob("*") if path.is_file())


def hdf5(put):
    def write(path, numbers, frames):
        with h5py.File(path.with_suffix(".hdf5"), "w") as file:
            file["action"] = actions(numbers)
            put(file, frames)

    return write


def padded(file, frames):
    file["cam"] = np.array([np.frombuffer(data.ljust(4000, b"\0"), np.uint8) for data in frames])


def variable(file, frames):
    rows = file.create_dataset("cam", (len(frames),), h5py.vlen_dtype(np.uint8))
    for index, data in enumerate(frames):
        rows[index] = np.frombuffer(data, np.uint8)


def parquet(cell):
    def write(path, numbers, frames):
        columns = {"action": actions(numbers).tolist(), "cam": list(map(cell, frames))}
        write_parquet(path.with_suffix(".parquet"), columns, row_group_size=4)

    return write


def pickled_steps(path, numbers, frames):
    steps = [{"action": action, "cam": data} for action, data in zip(actions(numbers), frames, strict=True)]
    path.with_suffix(".pkl").write_bytes(pickle.dumps(steps))


WRITERS = {
    "padded": hdf5(padded),
    "strings": hdf5(lambda file, frames: file.create_dataset("cam", data=np.array(frames))),
    "variable": hdf5(variable),
    "parquet": parquet(bytes),
    "struct": parquet(lambda data: {"bytes": data, "path": None}),
    "pickle": pickled_steps,
}


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("kind", WRITERS)
def test_an_image_a_row(src, convert, kind, format):
    for index, numbers in enumerate(EXPECTED):
        WRITERS[kind](src / f"episode_{index}", numbers, images(numbers, format))
    store, files = convert(), images(range(15), format)
    assert_paired(store, EXPECTED, "cam")
    np.testing.assert_array_equal(store[1]["cam"][0], np.asarray(Image.open(io.BytesIO(files[9]))))
    assert all(data in stored_bytes(store) for data in files) == (format == "JPEG")


def test_jpeg_is_kept_where_one_table_holds_all_episodes(src, convert):
    columns = {"episode": [0] * 9 + [1] * 6, "action": actions(range(15)).tolist(), "cam": images(range(15))}
    write_parquet(src / "all.parquet", columns)
    store = convert()
    assert_paired(store, EXPECTED, "cam")
    assert all(data in stored_bytes(store) for data in columns["cam"])


def test_bgr_swaps_what_is_read_and_keeps_the_bytes(src, convert):
    WRITERS["padded"](src / "episode", EXPECTED[0], images(EXPECTED[0]))
    assert "`bgr`" in str(convert(dry_run=True))
    plain, swapped = convert(), convert("swapped", bgr="cam")
    np.testing.assert_array_equal(swapped[0]["cam"][:], plain[0]["cam"][:][..., ::-1])
    assert images([3])[0] in stored_bytes(swapped)


def test_the_lengths_of_padded_frames_are_no_column(src, convert):
    for index, numbers in enumerate(runs([2, 3, 2])):
        with h5py.File(src / f"episode_{index}.hdf5", "w") as file:
            padded(file, images(numbers))
            file["action"], file["compress_len"] = actions(numbers), np.ones((2, len(numbers)), np.float32)
    assert list(convert().schema) == ["action", "cam"]


def test_a_bad_frame_names_its_file(src, convert):
    frames = images(EXPECTED[0])
    frames[4] = frames[4][:-20]
    WRITERS["variable"](src / "episode", EXPECTED[0], frames)
    with pytest.raises(rs.SourceError, match=r"episode\.hdf5.*cut off"):
        convert()


@pytest.mark.parametrize("kind", ["vector", "opaque", "pickle", "parquet", "parquet of equal lengths"])
def test_a_whole_video_in_a_value(src, convert, kind):
    expected = runs([9, 9]) if "equal" in kind else EXPECTED
    videos = [video_bytes(numbers) for numbers in expected]
    for index, (numbers, data) in enumerate(zip(expected, videos, strict=True)):
        if kind == "pickle":
            (src / f"{index}.pkl").write_bytes(pickle.dumps({"action": actions(numbers), "cam": data}))
        elif kind in ("vector", "opaque"):
            with h5py.File(src / f"{index}.hdf5", "w") as file:
                file["action"] = actions(numbers)
                file["cam"] = np.frombuffer(data, np.uint8) if kind == "vector" else np.void(data)
    if "parquet" in kind:
        write_parquet(
            src / "all.parquet", {"action": [actions(own).tolist() for own in expected], "cam": pa.array(videos)}
        )
    store = convert()
    assert_paired(store, expected, "cam")
    assert store.attrs["fps"] == 30
    assert list(store.path.rglob("*.mp4"))


def test_groups_with_the_states_and_the_actions_are_one_episode(src, convert):
    for index, numbers in enumerate(EXPECTED):
        with h5py.File(src / f"traj{index}.hdf5", "w") as file:
            file["env/cam0_video/frames"] = np.frombuffer(video_bytes(numbers), np.uint8)
            file["env/state"], file["env/qpos"] = actions(numbers), actions(numbers)
            file["policy/actions"] = actions(numbers[:-1])
    store = convert()
    assert_paired(store, EXPECTED, "env/cam0_video/frames", "env/state")
    assert [episode["policy/actions"][:, 0].tolist() for episode in store] == [own[:-1] for own in EXPECTED]


@pytest.mark.parametrize("count", [6, 10, 40])
def test_a_video_in_a_value_with_another_count_is_refused(src, convert, count):
    data = {"obs": actions(range(9)), "action": actions(range(9)), "cam": video_bytes(range(count))}
    (src / "run.pkl").write_bytes(pickle.dumps(data))
    with pytest.raises(rs.SourceError, match=f"{count} rows for 9 steps.*--trim"):
        convert()


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k"])
def test_a_zarr_of_image_chunks(src, convert, codec):
    def array(name, shape, chunks, dtype, compressor=None):
        about = {"shape": shape, "chunks": chunks, "dtype": dtype, "compressor": compressor, "filters": None}
        file.writestr(f"{name}/.zarray", json.dumps(about | {"zarr_format": 2, "fill_value": 0, "order": "C"}))

    with zipfile.ZipFile(src / "dataset.zarr.zip", "w") as file:
        for folder in ("", "data/", "meta/"):
            file.writestr(f"{folder}.zgroup", '{"zarr_format": 2}')
        array("data/camera0_rgb", [15, 64, 64, 3], [1, 64, 64, 3], "|u1", {"id": f"imagecodecs_{codec}", "new": 1})
        for index, frame in enumerate(numbered(range(15))):
            file.writestr(f"data/camera0_rgb/{index}.0.0.0", getattr(imagecodecs, f"{codec}_encode")(frame))
        array("data/robot0_eef_pos", [15, 2], [15, 2], "<f4")
        file.writestr("data/robot0_eef_pos/0.0", actions(range(15)).tobytes())
        array("meta/episode_ends", [2], [2], "<i8")
        file.writestr("meta/episode_ends/0", np.array([9, 15], "<i8").tobytes())
    assert_paired(convert(), EXPECTED, "data/camera0_rgb", "data/robot0_eef_pos")


def test_a_folder_of_jpeg_keeps_its_bytes_only_when_asked(src, convert):
    files = images(EXPECTED[0])
    np.save(src / "actions.npy", actions(EXPECTED[0]))
    for index, data in enumerate(files):
        (src / f"frame_{index}.jpg").write_bytes(data)
    assert "--codec keep" in str(convert(dry_run=True))
    assert "--codec keep" not in str(convert(dry_run=True, codec="keep"))
    decoded, kept = convert(), convert("kept", codec="keep")
    np.testing.assert_array_equal(kept[0]["obs"][:], decoded[0]["obs"][:])
    assert [files[3] in stored_bytes(store) for store in (decoded, kept)] == [False, True]


def test_the_report_names_lossy_codecs_for_frames_that_barely_shrink(src, convert):
    noise = np.random.default_rng(0).integers(0, 12, (20, 64, 64, 3), np.uint8)
    frames = numbered(range(20))
    np.savez(src / "run.npz", action=actions(range(20)), cam=frames + noise, depth=frames + noise, flat=frames)
    (line,) = convert(dry_run=True).cameras
    assert all(word in line for word in ("'cam'", "--codec jpeg", "--codec video", "kB"))
    (line,) = convert(dry_run=True, codec="jpeg").cameras
    assert "'cam', 'flat'" in line and "depth" not in line


def test_the_report_prices_distant_keyframes_and_estimates_kept_sizes(src, convert):
    np.savez(src / "run.npz", action=actions(range(200)))
    write_video(src / "run.mp4", range(200), "h264-long")
    report = convert(dry_run=True)
    assert all(word in str(report) for word in ("keyframes", "about 100 frames", " ms", "--codec video"))
    assert report.estimated_bytes == pytest.approx(len(stored_bytes(convert())), rel=0.5)
    assert "keyframes" not in str(convert("other", dry_run=True, codec="video"))
    assert_paired(convert("other", codec="video"), [list(range(200))], "obs")
