"""ROS 1 bags, ROS 2 bags and MCAP files, written by `rosbags`."""

import json
import re
import shutil
import sqlite3
import struct
import sys
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from recording_data import (
    COMMANDS,
    EPOCH,
    JOINTS,
    assert_on_one_clock,
    converted,
    encoded,
    frame,
    latest,
    ticks,
    usual_times,
)
from rosbags import rosbag1, rosbag2, typesys

import rolloutstore as rs
from rolloutstore import compat
from rolloutstore.cli.main import main

OWN_TYPES = {
    "lab/msg/Contact": "string body\ngeometry_msgs/Vector3 force",
    "lab/msg/Touch": "std_msgs/Header header\nuint8 LEFT=1\nfloat32[2] pads\n"
    "int16[] taxels\nContact[] contacts\nstring note",
}


class Ros:
    """Gathers messages, and writes them in the order in which they were received."""

    def __init__(self, is_ros1=False):
        self.is_ros1, self.messages = is_ros1, []
        self.store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if is_ros1 else typesys.Stores.ROS2_HUMBLE)
        for name, text in OWN_TYPES.items():
            self.store.register(typesys.get_types_from_msg(text, name))

    def new(self, kind, /, *fields):
        return self.store.types[kind.replace("/", "/msg/")](*fields)

    def header(self, time, frame_id="base"):
        stamp = self.new("builtin_interfaces/Time", int(time), round(time % 1 * 1e9))
        return self.new("std_msgs/Header", *[0] * self.is_ros1, stamp, frame_id)

    def add(self, topic, received, kind, *fields):
        self.messages.append((received, topic, self.new(kind, *fields)))

    def add_joints(self, topic, received, stamp, names, position, velocity=()):
        arrays = (np.array(own, np.float64) for own in (position, velocity, ()))
        self.add(topic, received, "sensor_msgs/JointState", self.header(stamp), names, *arrays)

    def add_usual(self, times, stamped=lambda time: time, delay=0.04):
        for number, time in enumerate(times["camera"]):
            data = np.frombuffer(encoded(frame(number)), np.uint8)
            self.add(
                "/wrist/image", time + delay, "sensor_msgs/CompressedImage", self.header(stamped(time)), "jpeg", data
            )
        for number, time in enumerate(times[JOINTS]):
            order = slice(None, None, -1 if number % 7 == 3 else 1)
            self.add_joints(
                "/joint_states",
                time + delay / 20,
                stamped(time),
                ["wrist", "elbow"][order],
                [0.5, JOINTS + number][order],
            )
        for number, time in enumerate(times.get(COMMANDS, ())):
            self.add("/cmd", time, "std_msgs/Float64", float(COMMANDS + number))
        return self

    def write(self, path, storage="MCAP", compression=None, part=slice(None), is_sorted=True):
        if self.is_ros1:
            writer, serialize = rosbag1.Writer(path := path.with_suffix(".bag")), self.store.serialize_ros1
            if compression:
                writer.set_compression(writer.CompressionFormat[compression])
        else:
            writer = rosbag2.Writer(path, version=8, storage_plugin=rosbag2.StoragePlugin[storage])
            serialize = self.store.serialize_cdr
            if compression:
                writer.set_compression(rosbag2.CompressionMode[compression], rosbag2.CompressionFormat.ZSTD)
        with writer:
            topics = {topic: message.__msgtype__ for _, topic, message in self.messages}
            connections = {
                topic: writer.add_connection(topic, kind, typestore=self.store) for topic, kind in topics.items()
            }
            for time, topic, message in sorted(self.messages, key=lambda own: own[0] * is_sorted)[part]:
                writer.write(
                    connections[topic], int(time) * 10**9 + round(time % 1 * 1e9), serialize(message, topics[topic])
                )
        return path


KINDS = [("ROS1", None), ("SQLITE3", None), ("MCAP", None)]
PACKED = [
    ("ROS1", "BZ2"),
    ("ROS1", "LZ4"),
    ("MCAP", "STORAGE"),
    ("MCAP", "FILE"),
    ("SQLITE3", "FILE"),
    ("SQLITE3", "MESSAGE"),
    ("MCAP", "MESSAGE"),
]


def usual_bag(path, times, storage="MCAP", compression=None):
    return Ros(storage == "ROS1").add_usual(times).write(path, storage, compression)


def data_file(bag):
    return bag if bag.is_file() else next(path for path in bag.iterdir() if path.name != "metadata.yaml")


def refusal(src, *words, **options):
    with pytest.raises(rs.SourceError) as error:
        converted(src, **options)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.parametrize(("storage", "compression"), KINDS + PACKED)
def test_each_bag_is_an_episode(src, storage, compression):
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(2)]
    for number, times in enumerate(runs):
        usual_bag(src / f"demo_{number}", times, storage, compression)
    store = converted(src)
    assert_on_one_clock(store, runs)
    names = {"names": ["elbow", "wrist"], "published_names": ["wrist", "elbow"]}
    assert store.attrs == {"fps": 30} | {key: {"joint_states/position": own} for key, own in names.items()}
    assert (store[0]["joint_states/position"][:, 1] == 0.5).all() and store[0].meta["wrist/image/frame_id"] == "base"
    stored = b"".join(path.read_bytes() for path in src.parent.glob("out.rollouts/**/*") if path.is_file())
    assert encoded(frame(20)) in stored
    assert CliRunner().invoke(main, ["verify", str(src.parent / "out.rollouts"), "--source", str(src)]).exit_code == 0


def test_bags_on_workers_and_in_later_runs(src, convert):
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(4)]
    for number, times in enumerate(runs):
        usual_bag(src / f"2026-09-21-14-1{number}-{7 * number:02}", times, "ROS1")
        if number >= 2:
            assert_on_one_clock(convert(workers=2), runs[: number + 1])


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
def test_a_bare_file_or_one_bags_folder(tmp_path, storage):
    bag = (
        usual_bag(tmp_path / "what #1?", times := usual_times(), storage)
        if storage == "MCAP"
        else usual_bag(tmp_path / "a b", times := usual_times(), storage)
    )
    file = shutil.copy(data_file(bag), tmp_path / f"is it #1?{data_file(bag).suffix}")
    for number, path in enumerate((bag, file)):
        assert_on_one_clock(rs.convert(path, tmp_path / str(number), progress=False), [times])


def test_on_to_lerobot_and_other_formats(src, tmp_path):
    usual_bag(src / "demo", times := usual_times())
    store = converted(src, rename={"cmd/data": "action"})
    with pytest.warns(rs.RolloutStoreWarning, match="changing length"):
        rs.export(store, tmp_path / "lerobot", format="lerobot")
    back = rs.convert(tmp_path / "lerobot", tmp_path / "back", progress=False)
    assert back.attrs["fps"] == 30 and np.array_equal(back[0]["action"][:].ravel(), store[0]["action"][:])
    rs.export(store, tmp_path / "all.parquet", format="parquet")
    assert_on_one_clock(rs.convert(tmp_path / "all.parquet", tmp_path / "whole", progress=False), [times])


def test_a_description_beside_each_bag(src):
    for number in range(2):
        bag = usual_bag(src / f"demo_{number}", usual_times(2, EPOCH + 60 * number))
        (bag / "task.json").write_text(f'{{"task": "stack {number}"}}')
    assert converted(src).episodes["task"].to_pylist() == ["stack 0", "stack 1"]


@pytest.mark.parametrize("storage", ["ROS1", "SQLITE3", "MCAP"])
def test_a_split_bag_is_one_episode(src, tmp_path, storage):
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(2)]
    for number, times in enumerate(runs):
        ros, names = Ros(storage == "ROS1").add_usual(times), []
        for split in range(3):
            bag = ros.write(tmp_path / f"take{number}_{split}", storage, part=slice(200 * split, 200 * split + 200))
            (folder := src if storage == "ROS1" else src / f"take{number}").mkdir(exist_ok=True)
            names.append(data_file(bag).rename(folder / data_file(bag).name).name)
        if storage == "SQLITE3":
            listed = "".join(f"  - take{number}/{name}\n" for name in names)
            (folder / "metadata.yaml").write_text(f"rosbag2_bagfile_information:\n  relative_file_paths:\n{listed}")
    assert_on_one_clock(converted(src), runs)
    if storage == "SQLITE3":
        (folder / names[1]).unlink()
        shutil.rmtree(tmp_path / "out.rollouts")
        refusal(src, names[1], "missing")


@pytest.mark.parametrize(("storage", "compression"), [*KINDS, ("MCAP", "FILE")])
def test_a_bag_that_is_cut_off(src, storage, compression):
    usual_bag(src / "demo_0", times := usual_times(), storage, compression)
    file = data_file(usual_bag(src / "demo_1", usual_times(2, EPOCH + 60), storage, compression))
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    refusal(src, file.name, "cut off", "--on-error skip")
    with pytest.warns(rs.RolloutStoreWarning, match="cut off"):
        assert_on_one_clock(converted(src, on_error="skip"), [times])


@pytest.mark.parametrize("storage", ["ROS1", "SQLITE3", "MCAP"])
def test_a_clock_that_jumps_back(src, storage):
    ros = Ros(storage == "ROS1").add_usual(usual_times(2, 100)).add_usual(usual_times(2, 100.01))
    ros.write(src / "demo", storage, is_sorted=False)
    refusal(src, "demo", "jumps back by 1.9")


def add_touch(ros, times):
    for number, time in enumerate(times):
        contacts = [
            ros.new("lab/Contact", f"b{at}", ros.new("geometry_msgs/Vector3", 1.0 * number, 0.0, 1.0 * at))
            for at in range(number % 3)
        ]
        pads, taxels = np.float32([number, 1]), np.arange(number % 4, dtype=np.int16)
        ros.add("/touch", time, "lab/Touch", ros.header(time), pads, taxels, contacts, f"n{number}")
    return ros


@pytest.mark.parametrize("storage", ["ROS1", "SQLITE3", "MCAP"])
def test_a_bags_own_types(src, storage):
    add_touch(Ros(storage == "ROS1"), ticks(10, 1, EPOCH)).write(src / "demo", storage)
    episode = (store := converted(src))[0]
    assert store.schema["touch/pads"].dtype == np.float32 and episode["touch/pads"][:, 0].tolist() == list(range(10))
    for step in range(10):
        assert (
            episode["touch/taxels"][step].tolist() == list(range(step % 4))
            and episode["touch/note"][step] == f"n{step}"
        )
        assert episode["touch/contacts/force"][step].tolist() == [[step, 0, at] for at in range(step % 3)]
    assert episode["touch/contacts/body"][2] == '["b0", "b1"]'


def test_a_type_that_the_bag_does_not_define(src, convert):
    """ROS 2 Humble saves no definitions, so only its own types are known."""
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(2)]
    Ros().add_usual(runs[0]).write(src / "demo_0", "SQLITE3")
    add_touch(Ros().add_usual(runs[1]), runs[1]["camera"]).write(src / "demo_1", "SQLITE3")
    for path in src.glob("*/*.db3"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("DROP TABLE message_definitions")
    refusal(src, "demo_1", "lab/msg/Touch", "--drop touch")
    assert_on_one_clock(convert("dropped", drop="/touch"), runs)
    with pytest.warns(rs.RolloutStoreWarning, match="Touch"):
        assert_on_one_clock(convert("skipped", on_error="skip"), runs[:1])


@pytest.mark.parametrize(
    "stamped", [lambda time: 0, lambda time: EPOCH - 5, lambda time: time * (int(time * 1e3) % 3 > 0)]
)
def test_without_a_stamp_the_time_of_arrival_counts(src, stamped):
    Ros().add_usual(times := usual_times(), stamped, delay=0).write(src / "demo")
    assert_on_one_clock(converted(src), [times])


def test_a_simulation_stamps_with_its_own_clock(src):
    times = usual_times()
    Ros().add_usual(times, lambda time: (time - EPOCH) / 2 + 7, delay=0).write(src / "demo")
    assert_on_one_clock(converted(src), [{key: (own - EPOCH) / 2 + 7 for key, own in times.items()}])


def test_a_sensor_that_stamps_with_its_own_clock(src):
    ros, times = Ros().add_usual(times := usual_times()), times | {70_000: ticks(100, 3, EPOCH)}
    for number, time in enumerate(times[70_000]):
        ros.add_joints("/hand", time, time - EPOCH + 500, ["thumb"], [70_000 + number])
    ros.write(src / "demo")
    refusal(src, "do not overlap", 'layout = [{times = {"hand" = "received"}}]')
    assert_on_one_clock(converted(src, recipe='layout = [{times = {"hand" = "received"}}]'), [times])


def test_joints_from_two_publishers(src):
    ros, arm, hand = Ros(), ticks(100, 2, EPOCH), ticks(20, 2, EPOCH + 0.0333)
    for number, time in enumerate(arm):
        ros.add_joints("/joint_states", time + 0.001, time, ["b", "a"], [-number, number], [1, 2])
    for number, time in enumerate(hand):
        ros.add_joints("/joint_states", time + 0.03, time, ["finger"], [number])
    ros.write(src / "demo")
    episode = (store := converted(src, clock=7))[0]
    assert store.attrs["names"]["joint_states/position"] == ["a", "b", "finger"]
    wanted = [[latest(arm, step), -latest(arm, step), latest(hand, step)] for step in episode["time"][:]]
    assert episode["joint_states/position"][:].tolist() == wanted
    assert np.array_equal(episode["joint_states/velocity"][3], [2, 1, np.nan], equal_nan=True)


@pytest.mark.parametrize("in_a_later_run", [False, True])
def test_other_joints_in_another_bag(src, in_a_later_run):
    for number, names in enumerate((["a", "b"], ["a", "c"])):
        ros = Ros()
        for time in ticks(10, 1, EPOCH + 60 * number):
            ros.add_joints("/joint_states", time, time, names, [time, 1])
        ros.write(src / f"demo_{number}")
        if in_a_later_run and not number:
            converted(src)
    refusal(src, *(["holds ['a', 'c']"] if in_a_later_run else ["demo_1", "holds a, c"]))


def test_transforms_and_latched_topics(src):
    ros = Ros().add_usual(times := usual_times())

    def transform(time, child, x):
        parts = ros.new("geometry_msgs/Vector3", x, 0.0, 0.0), ros.new("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
        return ros.new(
            "geometry_msgs/TransformStamped", ros.header(time), child, ros.new("geometry_msgs/Transform", *parts)
        )

    for first, child, rate in ((70_000, "tool", 50), (80_000, "cup", 10)):
        times[first] = ticks(rate, 3, EPOCH - 0.01)
        for number, time in enumerate(times[first]):
            ros.add("/tf", time + 0.02, "tf2_msgs/TFMessage", [transform(time, child, 1.0 * first + number)])
    ros.add("/tf_static", EPOCH + 0.5, "tf2_msgs/TFMessage", [transform(EPOCH - 9000, "camera", 0.25)])
    ros.add("/task", EPOCH + 0.7, "std_msgs/String", "pour")
    for time in (0.6, 1.5):
        ros.add("/beep", EPOCH + time, "std_msgs/Empty")
    ros.write(src / "demo")
    assert_on_one_clock(store := converted(src), [times])
    assert store.schema["tf/tool/translation"].shape == (3,) and store[0].meta["tf/cup/frame_id"] == "base"
    assert (
        store[0].meta["tf_static/camera/translation"].tolist() == [0.25, 0, 0] and store[0].meta["task/data"] == "pour"
    )
    assert store[0]["beep/count"][-1] == 2


def filled(ros, kind, size, number):
    """A message whose lists have `size` items, and whose numbers are `number`."""

    def value(node, detail):
        if node.name == "NAME":
            return filled(ros, detail, size, number)
        if node.name == "BASE":
            return f"s{number}" if detail[0] == "string" else float(number) if "float" in detail[0] else number
        (inner, own), count = detail[0], detail[1] if node.name == "ARRAY" else size
        items = [value(inner, own) for _ in range(count)]
        is_list = inner.name == "NAME" or own[0] == "string"
        return items if is_list else np.array(items, {"byte": "u1", "char": "u1"}.get(own[0], own[0]))

    if kind == "std_msgs/msg/Header":
        return ros.header(0)
    return ros.store.types[kind](*(value(*field) for _, field in ros.store.fielddefs[kind][1]))


def test_what_else_is_recorded_with_all_topics(src):
    events = {"rosout": "rcl_interfaces/Log", "parameter_events": "rcl_interfaces/ParameterEvent"}
    events |= {"diagnostics": "diagnostic_msgs/DiagnosticArray", "markers": "visualization_msgs/MarkerArray"}
    events |= {"plan": "nav_msgs/Path", "goal": "geometry_msgs/PoseStamped", "flag": "std_msgs/Bool"}
    regular = {"odom": "nav_msgs/Odometry", "joy": "sensor_msgs/Joy", "target": "std_msgs/Float64MultiArray"}
    runs = [usual_times(2, EPOCH + 60 * number) for number in range(5)]
    for number, (times, sizes) in enumerate(zip(runs, ([2, 2], [3, 3, 3], [0, 1, 4], [], [1]), strict=True)):
        ros, start = Ros().add_usual(times), times["camera"][0]
        for topic, kind in events.items():
            for at, size in enumerate(sizes):
                ros.messages.append(
                    (start + at / 2 + number / 9, topic, filled(ros, kind.replace("/", "/msg/"), size, at))
                )
        for topic, kind in regular.items():
            for at, time in enumerate(ticks(20, 2.5, start)):
                ros.messages.append((time, topic, filled(ros, kind.replace("/", "/msg/"), 2, at)))
        ros.write(src / f"demo_{number}")
    assert_on_one_clock(store := converted(src), runs)
    assert store.schema["target/data"].shape == store.schema["joy/axes"].shape == (2,)
    assert [episode["rosout/msg"][-1] for episode in store] == ["s1", "s2", "s2", "", "s0"]
    assert [len(episode["plan/poses/pose/position"][-1]) for episode in store] == [2, 3, 4, 0, 1]
    assert json.loads(store[1]["diagnostics/status"][-1])[2]["values"][0] == {"key": "s2", "value": "s2"}
    assert CliRunner().invoke(main, ["verify", str(src.parent / "out.rollouts"), "--source", str(src)]).exit_code == 0


RANDOM = np.random.default_rng(0)
RGB, DEEP = RANDOM.integers(0, 256, (6, 8, 3), np.uint8), RANDOM.integers(0, 2**16, (6, 8, 3), np.uint16)
FLAT = np.broadcast_to(np.uint8([200, 40, 90]), (6, 8, 3))
LUMA, U, V = 96, 126, 195  # of that colour, by BT.601
OPAQUE = np.full((6, 8, 1), 255, np.uint8)
IMAGES = {
    "rgb8": (RGB, RGB),
    "bgr8": (RGB[..., ::-1], RGB),
    "rgba8": (np.dstack([RGB, OPAQUE]), RGB),
    "bgra8": (np.dstack([RGB[..., ::-1], OPAQUE]), RGB),
    "bgr16": (DEEP[..., ::-1], DEEP),
    "mono8": (RGB[..., 0],) * 2,
    "mono16": (DEEP[..., 0],) * 2,
    "16UC1": (DEEP[..., 0],) * 2,
    "32FC1": (np.float32(DEEP[..., 0] / 1000),) * 2,
    "yuv422": (np.tile(np.uint8([U, LUMA, V, LUMA]), (6, 4)), FLAT),
    "yuv422_yuy2": (np.tile(np.uint8([LUMA, U, LUMA, V]), (6, 4)), FLAT),
    "nv21": (np.vstack([np.full((6, 8), LUMA, np.uint8), np.tile(np.uint8([V, U]), (3, 4))]), FLAT),
    "bayer_rggb8": (np.tile(np.uint8([[200, 40], [40, 90]]), (3, 4)), FLAT),
    "bayer_gbrg8": (np.tile(np.uint8([[40, 90], [200, 40]]), (3, 4)), FLAT),
}


@pytest.mark.parametrize(("padding", "order"), [(0, "<"), (5, ">")])
def test_image_encodings(src, padding, order):
    ros = Ros()
    for encoding, (sent, _) in IMAGES.items():
        rows = np.ascontiguousarray(sent, sent.dtype.newbyteorder(order)).reshape(len(sent), -1).view(np.uint8)
        rows = np.pad(rows, ((0, 0), (0, padding)))
        for time in ticks(10, 0.3, EPOCH):
            ros.add(
                f"/{encoding}",
                time,
                "sensor_msgs/Image",
                ros.header(time),
                6,
                8,
                encoding,
                order == ">",
                rows.shape[1],
                rows.ravel(),
            )
    ros.write(src / "demo")
    episode = converted(src)[0]
    for encoding, (_, wanted) in IMAGES.items():
        assert episode[encoding][:].dtype == wanted.dtype and len(episode) == 3
        assert np.allclose(episode[encoding][2], wanted, 0, 4 * encoding.startswith(("yuv", "nv"))), encoding


def test_compressed_images_and_depth(src):
    ros, inverse = Ros(), np.where(DEEP[..., 0] < 9000, 0, DEEP[..., 0])
    files = {
        "png": ("rgb8; png compressed bgr8", encoded(RGB, "PNG")),
        "millimetres": ("16UC1; compressedDepth png", bytes(12) + encoded(inverse, "PNG")),
        "metres": ("32FC1; compressedDepth", struct.pack("<iff", 0, 10100, -1009) + encoded(inverse, "PNG")),
    }
    for time in ticks(10, 0.3, EPOCH):
        for name, (form, data) in files.items():
            ros.add(
                f"/{name}", time, "sensor_msgs/CompressedImage", ros.header(time), form, np.frombuffer(data, np.uint8)
            )
    ros.write(src / "demo")
    episode = converted(src)[0]
    assert np.array_equal(episode["png"][1], RGB) and np.array_equal(episode["millimetres"][1], inverse)
    assert np.allclose(episode["metres"][1], np.where(inverse, 10100 / (inverse + 1009.0), np.nan), equal_nan=True)


@pytest.mark.parametrize("number", [10, 70, 130])
def test_a_corrupt_frame(src, number):
    ros = Ros().add_usual(usual_times(4.6))
    message = ros.messages[number][2]
    message.data = np.delete(message.data, slice(-150, -2))
    ros.write(src / "demo")
    refusal(src, "wrist/image", f"frame {number} cannot be decoded")


def test_an_encoding_that_is_not_read(src):
    ros = Ros().add_usual(times := usual_times())
    ros.add("/thermal", EPOCH, "sensor_msgs/Image", ros.header(EPOCH), 2, 2, "odd", 0, 2, np.zeros(4, np.uint8))
    ros.write(src / "demo")
    refusal(src, "'odd'", "--drop thermal")
    assert_on_one_clock(converted(src, drop="thermal"), [times])


@pytest.mark.parametrize("order", "<>")
def test_point_clouds(src, order):
    ros, layout = Ros(), {"x": (0, "f4"), "y": (4, "f4"), "z": (8, "f4"), "rgb": (16, "u4"), "ring": (20, "u2")}
    dtype = np.dtype(
        {
            "names": list(layout),
            "offsets": [o for o, _ in layout.values()],
            "formats": [order + k for _, k in layout.values()],
            "itemsize": 32,
        }
    )
    fields = [
        ros.new("sensor_msgs/PointField", name, at, 4 if kind == "u2" else 7, 1) for name, (at, kind) in layout.items()
    ]
    clouds = [RANDOM.random((2 * width, 3), np.float32) for width in (0, 5, 1, 0, 9, 4)]
    for time, cloud in zip(ticks(10, 0.6, EPOCH), clouds, strict=True):
        points = np.zeros((2, len(cloud) // 2), dtype)
        points["x"], points["y"], points["z"] = cloud.T.reshape(3, 2, -1)
        points["rgb"], points["ring"] = 0x0A141E, 300
        rows = np.pad(points.view(np.uint8), ((0, 0), (0, 3)))
        ros.add(
            "/lidar",
            time,
            "sensor_msgs/PointCloud2",
            ros.header(time),
            *points.shape,
            fields[: len(cloud) and None],
            order == ">",
            32,
            rows.shape[1],
            rows.ravel(),
            True,
        )
    ros.write(src / "demo")
    episode = converted(src)[0]
    assert all(np.array_equal(found, cloud) for found, cloud in zip(episode["lidar/xyz"][:], clouds, strict=True))
    assert episode["lidar/rgb"][2].tolist() == [[10, 20, 30]] * 2 and episode["lidar/ring"][2].tolist() == [300] * 2


def test_without_the_extra(src, monkeypatch):
    ros = Ros()
    ros.add("/count", EPOCH, "std_msgs/UInt64", 1)  # a type that no other test has had decoded
    ros.write(src / "demo")
    monkeypatch.setitem(sys.modules, "rosbags", None)
    with pytest.raises(rs.MissingExtraError, match="'ros' extra"):
        converted(src)


@pytest.mark.parametrize(("profile", "is_read"), [(b"none", True), (b"ros2", False)])
def test_mcap_of_any_profile_but_only_with_messages_of_ros(src, profile, is_read):
    file = data_file(add_touch(Ros(), ticks(10, 1, EPOCH)).write(src / "demo"))
    data = file.read_bytes().replace(b"\4\0\0\0ros2", b"\4\0\0\0" + profile, 1)
    file.write_bytes(data if is_read else data.replace(b"\3\0\0\0cdr", b"\3\0\0\0xyz"))
    if is_read:
        assert converted(src).num_steps == 10
    else:
        refusal(src, "'touch'", "encoded as 'xyz'")


def test_a_long_topic_passes_through_a_file(src):
    ros, times = Ros(), ticks(40, 3, EPOCH)
    for number, time in enumerate(times):
        ranges = np.arange(1000, dtype=np.float32) + number
        ros.add("/scan", time, "sensor_msgs/LaserScan", ros.header(time), *[0.0] * 7, ranges, ranges[: 8 * number])
    ros.write(src / "demo")
    episode = converted(src)[0]
    assert np.array_equal(episode["scan/ranges"][:], np.add.outer(np.arange(120), np.arange(1000)))
    assert all(
        np.array_equal(row, np.arange(8 * step) + step) for step, row in enumerate(episode["scan/intensities"][:])
    )


ARM = ["shoulder", "elbow", "gripper"]


def add_trajectory(ros, time, positions):
    rest = (*[np.zeros(0)] * 3, ros.new("builtin_interfaces/Duration", 1, 0))
    points = [ros.new("trajectory_msgs/JointTrajectoryPoint", np.float64(own), *rest) for own in positions]
    ros.add("/cmd", time, "trajectory_msgs/JointTrajectory", ros.header(time), ARM, points)


def write_arm(path, command_type):
    """Joint `i` is at ten times `i` plus the time, and so is its command."""
    ros = Ros()
    for time in ticks(100, 2, EPOCH):
        ros.add_joints("/joint_states", time, time, ARM, time - EPOCH + np.arange(3) * 10)
    for time in ticks(15, 2, EPOCH + 0.013):
        targets = time - EPOCH + np.arange(3) * 10.0
        if command_type == "JointState":
            ros.add_joints("/cmd", time, time, ARM, targets)
        elif command_type == "JointTrajectory":
            add_trajectory(ros, time, [targets])
        else:
            ros.add("/cmd", time, "std_msgs/Float64MultiArray", ros.new("std_msgs/MultiArrayLayout", [], 0), targets)
    path.mkdir()
    ros.write(path / "run")


@pytest.mark.parametrize("name", ["action", "cmd/position", "cmd"])
def test_the_age_is_that_of_the_sample_served(src, name):
    write_arm(src / "bags", "JointState")
    episode = converted(src, rename={"cmd/position": "action"}, sample={name: "next"}, clock=30)[0]
    ages = episode["time"][:] - EPOCH - episode["action"][:][:, 2]
    assert ages.min() < -0.02 and np.allclose(episode["age/cmd"][:], ages, 0, 1e-5)


def test_a_command_without_names_is_not_made_relative_to_sorted_joints(src):
    write_arm(src / "bags", "Float64MultiArray")
    options = {"rename": {"cmd/data": "action", "joint_states/position": "state"}}
    assert "sorted by name" in str(converted(src, dry_run=True, **options))
    store = converted(src, **options)
    (src.parent / "one.toml").write_text(f"relative_actions = {{ chunk_size = 2 }}\n[[source]]\nroot = '{store.path}'")
    with pytest.raises(rs.ArgumentError, match="would subtract 'elbow' from 'shoulder'"):
        compat.LeRobotDatasetMetadata(src.parent / "one.toml")
    with pytest.raises(rs.ArgumentError, match="would subtract 'elbow' from 'shoulder'") as refusal:
        rs.Windows(store, fields={"action": rs.Relative("action", to="state")})
    store = eval(re.search(r"store\.add_columns.*\]\)", str(refusal.value))[0])
    served = rs.Windows(store, fields={"action": rs.Relative("action", to="ordered_state")})[:]["action"]
    assert np.abs(served).max() < 0.011


@pytest.mark.parametrize("command_type", ["JointState", "JointTrajectory"])
def test_named_commands_are_relative_to_their_own_joints(src, command_type):
    write_arm(src / "bags", command_type)
    store = converted(src)
    field = rs.Relative("cmd/position", to="joint_states/position")
    assert np.abs(rs.Windows(store, fields={"action": field})[:]["action"]).max() < 0.011
    store = store.set_attrs(names={**store.attrs["names"], "cmd/position": ARM})
    with pytest.raises(rs.ArgumentError, match="would subtract"):
        rs.Windows(store, fields={"action": field})


def test_a_trajectory_gives_its_goal_whatever_its_number_of_points(src):
    for number, counts in enumerate(([1] * 8, [1, 3, 1, 0, 2, 1, 1, 1])):
        ros = Ros()
        for step, count in enumerate(counts):
            add_trajectory(ros, EPOCH + 60 * number + step / 10, [[step, at, 9] for at in range(count)])
        ros.write(src / f"demo_{number}")
    store = converted(src)
    assert store.attrs["names"] == {"cmd/position": ["elbow", "gripper", "shoulder"]}
    assert store[0]["cmd/position"][:].tolist() == [[0, 9, step] for step in range(8)]
    assert store[1]["cmd/position"][:5].tolist() == [[0, 9, 0], [2, 9, 1], [0, 9, 2], [0, 9, 2], [1, 9, 4]]
    assert list(map(len, store[1]["cmd/points/positions"][:5])) == [1, 3, 1, 0, 2]


def test_joints_without_names_among_named_ones(src):
    ros = Ros()
    for step, time in enumerate(ticks(10, 1, EPOCH)):
        ros.add_joints("/joint_states", time, time, [] if step == 4 else ["a"], [step])
    ros.write(src / "demo")
    refusal(src, "joint_states", "name their joints")
