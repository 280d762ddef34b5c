"""Streams with their own clocks, in the files that labs' recorders write. Each converts with no options."""

import json
import pickle
from datetime import datetime, timezone

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from recording_data import (
    COMMANDS,
    EPOCH,
    FORCE,
    JOINTS,
    assert_on_one_clock,
    converted,
    encoded,
    frame,
    frames,
    numbered,
    ticks,
    usual_times,
    write_log,
    write_video,
)


def whole(times, per_second):
    return np.rint((times - int(times[0])) * per_second).astype(np.int64) + int(times[0]) * per_second


def write_logs(folder, times, spelled=lambda times: times, name="timestamp"):
    for stem, first in (("joints", JOINTS), ("commands", COMMANDS)):
        values = numbered(first, times[first], 2)
        write_log(folder / f"{stem}.csv", {name: spelled(times[first]), "q0": values[:, 0], "q1": values[:, 1]})


def write_frames(folder, names):
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        (folder / name).write_bytes(encoded(frame(number), "PNG" if name.endswith("png") else "JPEG"))


def a_csv_of_times_beside_a_video(folder, times):
    write_video(folder / "wrist.mp4", range(len(times["camera"])))
    write_log(folder / "wrist_timestamps.csv", {"frame": range(len(times["camera"])), "timestamp": times["camera"]})
    write_logs(folder, times)


def bare_times_in_three_units(folder, times):
    write_video(folder / "video.mp4", range(len(times["camera"])))
    write_log(folder / "timestamps.txt", {"": whole(times["camera"], 10**9)})
    write_log(folder / "arm.csv", {"t": whole(times[JOINTS], 10**6), "q": numbered(JOINTS, times[JOINTS])})
    write_log(folder / "teleop.tsv", {"Time": times[COMMANDS] * 1e3, "vx": numbered(COMMANDS, times[COMMANDS])}, "\t")


def two_cameras_with_equally_many_frames(folder, times):
    times["top"] = times["camera"] + 0.02
    for name, key in (("cam_0", "camera"), ("cam_1", "top")):
        write_video(folder / f"{name}.mp4", range(len(times[key])))
        np.save(folder / f"{name}_timestamps.npy", times[key])
    write_logs(folder, times)


def a_folder_for_each_sensor(folder, times):
    times["top"] = ticks(12, 2.1, times["camera"][0] - 0.05)
    for name, key in (("wrist", "camera"), ("top", "top")):
        write_video(folder / name / "video.mp4", range(len(times[key])))
        (folder / name / "timestamps.json").write_text(json.dumps(times[key].tolist()))
    for name, first in (("arm", JOINTS), ("teleop", COMMANDS)):
        (folder / name).mkdir()
        np.save(folder / name / "timestamps.npy", times[first])
        np.save(folder / name / "values.npy", numbered(first, times[first], 3))
    (folder / "meta.json").write_text('{"task": "pour", "goal": [1, 2, 3]}')


def only_cameras(folder, times):
    del times[JOINTS], times[COMMANDS]
    times["top"] = ticks(12, 2.1, times["camera"][0] - 0.05)
    for name, key in (("wrist", "camera"), ("top", "top")):
        write_video(folder / f"{name}.mp4", range(len(times[key])))
        write_log(folder / f"{name}.txt", {"": times[key]})


def seconds_in_the_names_of_frames(folder, times):
    write_frames(folder / "rgb", [f"{time:.6f}.png" for time in times["camera"]])
    write_logs(folder, times)


def a_count_and_milliseconds_in_the_names_of_frames(folder, times):
    times["camera"] = whole(times["camera"], 1000) / 1000
    write_frames(folder / "color", [f"frame_{at:05}_{round(t * 1000)}.jpg" for at, t in enumerate(times["camera"])])
    write_logs(folder, times)


def dates_in_logs_and_names(folder, times):
    def dates(own):
        return [datetime.fromtimestamp(time, timezone.utc) for time in own]

    write_frames(folder / "images", [f"{date:%Y-%m-%d_%H-%M-%S-%f}.jpg" for date in dates(times["camera"])])
    write_logs(folder, times, lambda own: [date.isoformat(timespec="microseconds") for date in dates(own)], "when")


def euroc(folder, times):
    stamps = whole(times["camera"], 10**9)
    write_frames(folder / "cam0/data", [f"{stamp}.png" for stamp in stamps])
    write_log(folder / "cam0/data.csv", {"#timestamp [ns]": stamps, "filename": [f"{stamp}.png" for stamp in stamps]})
    for name, first in (("imu0", JOINTS), ("vicon0", COMMANDS)):
        columns = {"#timestamp [ns]": whole(times[first], 10**9), f"{name}_x [m]": numbered(first, times[first])}
        write_log(folder / name / "data.csv", columns)


def tables_without_headers(folder, times):
    write_frames(folder / "rgb", [f"{time:.6f}.png" for time in times["camera"]])
    np.savetxt(folder / "groundtruth.txt", np.column_stack([times[JOINTS], numbered(JOINTS, times[JOINTS], 7)]), "%.6f")
    np.save(folder / "gripper.npy", np.column_stack([times[COMMANDS], numbered(COMMANDS, times[COMMANDS])]))


def topics_echoed_into_csv(folder, times):
    del times["camera"]
    for name, first in (("joint_states", JOINTS), ("cmd_vel", COMMANDS)):
        seconds, rest = np.divmod(whole(times[first], 10**9), 10**9)
        stamps = {"%time": whole(times[first] + 0.03, 10**9), "header.stamp.secs": seconds, "header.stamp.nsecs": rest}
        write_log(folder / f"{name}.csv", stamps | {name[0]: numbered(first, times[first])})


def json_lines_and_parquet(folder, times):
    write_video(folder / "front.mp4", range(len(times["camera"])))
    (folder / "front.jsonl").write_text("".join(f'{{"ts": {time}}}\n' for time in times["camera"]))
    states = list(numbered(JOINTS, times[JOINTS], 7))
    pd.DataFrame({"stamp": pd.to_datetime(whole(times[JOINTS], 10**6), unit="us"), "state": states}).to_parquet(
        folder / "robot.parquet"
    )
    records = zip(times[COMMANDS].tolist(), numbered(COMMANDS, times[COMMANDS], 2).tolist(), strict=True)
    (folder / "teleop.jsonl").write_text("".join(json.dumps({"ts": t, "action": a}) + "\n" for t, a in records))


def a_file_for_each_sample(folder, times):
    write_frames(folder / "rgb", [f"{stamp}.jpg" for stamp in whole(times["camera"], 10**6)])
    (folder / "pose").mkdir()
    for stamp, values in zip(whole(times[COMMANDS], 10**6), numbered(COMMANDS, times[COMMANDS], 7), strict=True):
        np.save(folder / f"pose/{stamp}.npy", values)
    del times[JOINTS]


def numbered_frames_with_holes_that_a_log_lists(folder, times):
    times["top"] = ticks(12, 2.1, times["camera"][0] - 0.05)
    for name, key in (("wrist", "camera"), ("top", "top")):
        numbers = 100 + np.delete(np.arange(len(times[key]) + 2), [11, 12])
        write_frames(folder / name, [f"{number:06}.jpg" for number in numbers])
        write_log(folder / f"{name}.csv", {"frame_id": numbers, "timestamp": times[key]})
    write_log(folder / "ur.csv", {"Elapsed (ms)": times[JOINTS] * 1e3, "q": numbered(JOINTS, times[JOINTS])}, ";")
    del times[COMMANDS]


def tum_rgbd(folder, times):
    times["depth"] = ticks(29, 1.8, times["camera"][0] + 0.011)
    for name, key in (("rgb", "camera"), ("depth", "depth")):
        write_frames(folder / name, [f"{time:.6f}.png" for time in times[key]])
        lines = [f"{time:.6f} {name}/{time:.6f}.png\n" for time in times[key]]
        (folder / f"{name}.txt").write_text("".join(["# images\n# timestamp filename\n", *lines]))
    poses = np.column_stack([times[JOINTS], numbered(JOINTS, times[JOINTS], 3)])
    np.savetxt(folder / "groundtruth.txt", poses, "%.6f", header="ground truth\ntimestamp tx ty tz")
    del times[COMMANDS]


def two_arms_at_one_rate(folder, times):
    times[FORCE] = ticks(200, len(times[JOINTS]) / 200 - 0.1, times[JOINTS][0] + 0.0313)
    write_frames(folder / "rgb", [f"{time:.6f}.png" for time in times["camera"]])
    for name, first in (("leader", JOINTS), ("follower", FORCE)):
        write_log(folder / f"{name}.csv", {"time": times[first], "q": numbered(first, times[first])})
    del times[COMMANDS]


def hdf5_with_numbered_cameras_and_records(folder, times):
    times["top"] = ticks(29, len(times["camera"]) / 31, times["camera"][0] + 0.011)
    cameras = {
        f"cam{at}": {"stamp": times[key][:, None], "rgb": frames(len(times[key]))}
        for at, key in enumerate(("camera", "top"))
    }
    logs = {
        name: np.rec.fromarrays([times[n], numbered(n, times[n])], names="time,q")
        for name, n in (("arm", JOINTS), ("cmd", COMMANDS))
    }
    write_hdf5(folder.with_suffix(".h5"), {"cameras": cameras, **logs})


def groups_of(times, key="timestamp"):
    groups = {
        name: {key: times[n], "data": numbered(n, times[n], 3)} for name, n in (("arm", JOINTS), ("cmd", COMMANDS))
    }
    return {"wrist": {key: times["camera"], "data": frames(len(times["camera"]))}, **groups}


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {key: value for name, child in tree.items() for key, value in flat(child, f"{prefix}{name}/").items()}


def write_hdf5(path, tree):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(flat(tree))


def hdf5_groups_that_look_alike(folder, times):
    write_hdf5(folder.with_suffix(".h5"), groups_of(times) | {"intrinsics": np.eye(3)})


def hdf5_with_a_group_of_times(folder, times):
    times[FORCE] = ticks(1000, 2.2, times["camera"][0] - 0.0502)
    observations = {"images": {"wrist": frames(len(times["camera"]))}, "qpos": numbered(JOINTS, times[JOINTS], 7)}
    observations["force"] = numbered(FORCE, times[FORCE], 6)
    names = {"wrist": "camera", "qpos": JOINTS, "action": COMMANDS, "force": FORCE}
    stamps = {name: whole(times[key], 10**9) for name, key in names.items()}
    tree = {"observations": observations, "action": numbered(COMMANDS, times[COMMANDS], 7), "timestamps": stamps}
    write_hdf5(folder.with_suffix(".hdf5"), tree)


def hdf5_beside_a_video(folder, times):
    write_video(folder / "wrist.mp4", range(len(times["camera"])))
    tree = groups_of(times, "t")
    del tree["wrist"]["data"]
    write_hdf5(folder / "data.h5", tree)


def zarr_groups(folder, times):
    for key, value in flat(groups_of(times, "time")).items():
        zarr.save_array(str(folder.with_suffix(".zarr")), value, path=key)


def npz_with_times_in_the_keys(folder, times):
    folder.parent.mkdir(exist_ok=True)
    arrays = {"rgb": frames(len(times["camera"])), "rgb_t": times["camera"], "goal": np.ones(3)}
    arrays |= {"joint_pos": numbered(JOINTS, times[JOINTS], 7), "joint_times": times[JOINTS]}
    np.savez(folder, **arrays, actions=numbered(COMMANDS, times[COMMANDS], 7), action_times=times[COMMANDS])


def pickled_records_for_each_sensor(folder, times):
    groups = groups_of(times)
    lists = {
        name: [{"t": t, "value": row} for t, row in zip(*own.values(), strict=True)] for name, own in groups.items()
    }
    folder.with_suffix(".pkl").write_bytes(pickle.dumps(lists))


def pickled_pairs_of_time_and_value(folder, times):
    lists = {name: list(zip(*own.values(), strict=True)) for name, own in groups_of(times).items()}
    folder.with_suffix(".pkl").write_bytes(pickle.dumps(lists))


ON_ANY_CLOCK = [
    a_csv_of_times_beside_a_video,
    bare_times_in_three_units,
    two_cameras_with_equally_many_frames,
    a_folder_for_each_sensor,
    seconds_in_the_names_of_frames,
    a_count_and_milliseconds_in_the_names_of_frames,
    euroc,
    numbered_frames_with_holes_that_a_log_lists,
    tum_rgbd,
    two_arms_at_one_rate,
    hdf5_with_numbered_cameras_and_records,
    topics_echoed_into_csv,
    json_lines_and_parquet,
    hdf5_groups_that_look_alike,
    hdf5_with_a_group_of_times,
    hdf5_beside_a_video,
    zarr_groups,
    npz_with_times_in_the_keys,
    pickled_records_for_each_sensor,
]
SINCE_1970 = [
    only_cameras,
    dates_in_logs_and_names,
    tables_without_headers,
    a_file_for_each_sample,
    pickled_pairs_of_time_and_value,
]
CASES = [(write, start, count) for write in ON_ANY_CLOCK for start, count in ((EPOCH, 1), (0, 2))]
CASES += [(write, EPOCH, 2) for write in SINCE_1970]


@pytest.mark.parametrize(("write", "start", "count"), CASES, ids=lambda value: getattr(value, "__name__", value))
def test_a_recording(src, write, start, count):
    runs = [usual_times(2 + number / 3, start and start + 60 * number) for number in range(count)]
    for number, times in enumerate(runs):
        write(src / f"episode_{number}", times)
    store = converted(src)
    assert_on_one_clock(store, runs, "camera" if "camera" in runs[0] else COMMANDS)
    assert store.attrs["fps"] == (30 if "camera" in runs[0] else 15)


def test_several_episodes_in_one_file(src):
    runs = [usual_times(2 + number / 3, EPOCH + 60 * number) for number in range(3)]
    write_hdf5(src / "demos.h5", {"data": {f"demo_{number}": groups_of(times) for number, times in enumerate(runs)}})
    assert_on_one_clock(converted(src), runs)


def test_episodes_side_by_side_in_one_folder(src):
    runs = [usual_times(2 + number / 3, EPOCH + 60 * number) for number in range(3)]
    for number, times in enumerate(runs):
        a_csv_of_times_beside_a_video(src / "new", times)
        for path in (src / "new").iterdir():
            path.rename(src / f"trial{number}_{path.name}")
    assert_on_one_clock(converted(src), runs)


def test_folders_named_by_their_dates(src):
    runs = [usual_times(2 + number / 3, EPOCH + 60 * number) for number in range(3)]
    for name, times in zip(("2026-09-21_14-13-20", "2026-09-21_14-14-25", "2026-09-22_09-01-02"), runs, strict=True):
        a_csv_of_times_beside_a_video(src / name, times)
    assert_on_one_clock(converted(src), runs)


def test_your_own_reader(src):
    runs = [usual_times(2 + number / 3, 7 * number) for number in range(2)]
    (src / "both.lab").write_text("x")
    assert_on_one_clock(converted(src, read=lambda path: map(groups_of, runs)), runs)
