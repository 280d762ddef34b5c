"""Converting a ROS 2 bag of two JPEG cameras and joints: its speed, and its memory for a bag ten times as long."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

import rolloutstore as rs
from benchmarks.record import photo
from benchmarks.suites import Figure, Setup

START, RATES = 1_790_000_000, {"/wrist": 30, "/top": 30, "/joint_states": 200}
JOINTS = [f"joint_{number}" for number in range(7)]
# In a process that imports nothing else. A bag is one task, so no worker is forked.
CONVERT = """
import re, sys, time
from rolloutstore import convert
began = time.perf_counter()
convert(*sys.argv[1:], progress=False)
print(time.perf_counter() - began, int(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]) / 1e3)
"""


def write_bag(path: Path, length: int, files: list[bytes]) -> None:
    """Sample `k` of the joints holds `k`, and that of a camera the file `k`, round and round."""
    ros = get_typestore(Stores.ROS2_HUMBLE)
    kinds = {
        topic: f"sensor_msgs/msg/{'CompressedImage' if rate == 30 else 'JointState'}" for topic, rate in RATES.items()
    }
    ticks = [(tick * 10**9 // rate, topic, tick) for topic, rate in RATES.items() for tick in range(length * rate)]
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as bag:
        connections = {topic: bag.add_connection(topic, kind, typestore=ros) for topic, kind in kinds.items()}
        for time, topic, tick in sorted(ticks):
            stamp = ros.types["builtin_interfaces/msg/Time"](START + time // 10**9, time % 10**9)
            fields: list[Any] = ["jpeg", np.frombuffer(files[tick % len(files)], np.uint8)]
            if RATES[topic] != 30:
                fields = [JOINTS, np.full(7, float(tick)), *np.sin(tick / 99 + np.arange(14)).reshape(2, 7)]
            message = ros.types[kinds[topic]](ros.types["std_msgs/msg/Header"](stamp, "base"), *fields)
            bag.write(connections[topic], START * 10**9 + time, ros.serialize_cdr(message, kinds[topic]))


def check(path: Path, length: int, files: list[bytes]) -> None:
    (episode,) = rs.open(path)
    joints = np.concatenate(episode["all/joint_states/position"][:])[:, 0]
    assert (
        len(episode) == 30 * length
        and np.array_equal(joints, np.arange(len(joints)))
        and len(joints) > 199 * length - 7
    )
    for camera in ("wrist", "top"):
        assert np.array_equal(episode[camera][-1], simplejpeg.decode_jpeg(files[(len(episode) - 1) % len(files)]))


def trial(bag: Path, length: int, files: list[bytes]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory(dir=bag.parent) as store:
        took, megabytes = map(float, subprocess.check_output([sys.executable, "-c", CONVERT, bag, store]).split())
        check(Path(store), length, files)
    return took, megabytes


def measure(setup: Setup) -> Iterator[Figure]:
    files = [
        simplejpeg.encode_jpeg(frame, 80, colorsubsampling="420") for frame, *_ in photo(0, np.random.default_rng(0))
    ]
    lengths, results = (1, 10) if setup.is_quick else (6, 60), []
    with tempfile.TemporaryDirectory(dir=setup.folder("bags")) as folder:
        for length in lengths:
            write_bag(bag := Path(folder, f"bag_{length}"), length, files)
            trials = [trial(bag, length, files) for _ in range(setup.scale.rounds)]
            results.append([statistics.median(each) for each in zip(*trials, strict=True)])
    (_, short_memory), (took, memory) = results
    work = f"a bag of {lengths[1]} s, with frames of {np.mean(list(map(len, files))) / 1e3:.0f} kB"
    yield Figure(work, lengths[1] / took, "times real time", target=10)
    yield Figure("its peak memory", memory, "MB", f"a bag of {lengths[0]} s", short_memory)
