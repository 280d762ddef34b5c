"""Records a few ROS 2 bags, converts them, and trains a policy on their camera, joints and point clouds.

Each sensor has its own rate. The camera shows a ball, the cloud shows a goal, and the joints give the height.
"""

import io
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from common import SIDE, Trainer, draw, mlp, run
from PIL import Image
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

import rolloutstore as rs

ROS = get_typestore(Stores.ROS2_HUMBLE)
RATES = {"/camera": 30, "/joint_states": 100, "/points": 10, "/command": 15}
SECONDS = 1


def new(kind: str, *fields: object) -> object:
    return ROS.types[kind.replace("/", "/msg/")](*fields)


def record(path: Path, start: int, random: np.random.Generator) -> None:
    """An expert moves from a random place towards a goal."""
    origin, goal = random.uniform(-1, 1, 3), np.append(random.uniform(-1, 1, 2), 0)

    def message(topic: str, time: float) -> object:
        stamp = new("builtin_interfaces/Time", start + int(time), int(time % 1 * 1e9))
        header, place = new("std_msgs/Header", stamp, "base"), goal + (origin - goal) * np.exp(-time)
        if topic == "/camera":
            Image.fromarray(draw(place[None])[0]).save(file := io.BytesIO(), "JPEG")
            return new("sensor_msgs/CompressedImage", header, "jpeg", np.frombuffer(file.getvalue(), np.uint8))
        if topic == "/joint_states":
            return new("sensor_msgs/JointState", header, ["lift"], place[2:], np.zeros(0), np.zeros(0))
        if topic == "/points":
            points = random.normal(goal, 0.05, (random.integers(50, 200), 3)).astype(np.float32)
            fields = [new("sensor_msgs/PointField", axis, 4 * at, 7, 1) for at, axis in enumerate("xyz")]
            data = points.view(np.uint8).ravel()
            return new("sensor_msgs/PointCloud2", header, 1, len(points), fields, False, 12, len(data), data, True)
        return new("geometry_msgs/Vector3Stamped", header, new("geometry_msgs/Vector3", *(goal - place)))

    times = [
        (tick / rate + random.uniform(0, 0.004), topic)
        for topic, rate in RATES.items()
        for tick in range(SECONDS * rate)
    ]
    with Writer(path, version=8, storage_plugin=StoragePlugin.MCAP) as bag:
        kinds = {topic: message(topic, 0).__msgtype__ for topic in RATES}
        connections = {topic: bag.add_connection(topic, kind, typestore=ROS) for topic, kind in kinds.items()}
        for time, topic in sorted(times):
            bag.write(
                connections[topic], int((start + time) * 1e9), ROS.serialize_cdr(message(topic, time), kinds[topic])
            )


def main(folder: Path, quick: bool) -> None:
    random = np.random.default_rng(0)
    for number in range(8 if quick else 100):
        record(folder / "bags" / f"demo_{number}", 1_790_000_000 + 60 * number, random)
    # A step's action is the command that follows what the step shows, and not the one before it.
    store = rs.convert(
        folder / "bags", folder / "bags.rollouts", rename={"command/vector": "action"}, sample={"command": "next"}
    )

    fields = {
        "frame": rs.Field("camera", dtype="float32", scale=1 / 255, channels_first=True),
        "joints": rs.Field("joint_states/position", dtype="float32"),
        "points": rs.Field("points/xyz", items=32),
        "action": rs.Field("action", dtype="float32"),
    }
    nn = torch.nn
    eye = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ELU(), nn.Flatten(), nn.Linear(8 * (SIDE // 4) ** 2, 16))
    each_point, head = mlp(3, 16), mlp(16 + 16 + 1, 3)
    trainer = Trainer("bag policy", nn.ModuleList([eye, each_point, head]))
    loader = rs.Loader(rs.Windows(store, fields=fields), 32, sampler=rs.Uniform())
    for batch in islice(loader, 60 if quick else 600):
        frame, joints, points, action = (batch[name][:, 0] for name in fields)
        seen = torch.cat([eye(frame), each_point(points).mean(1), joints], 1)
        trainer.step((head(seen) - action).square().mean())
    trainer.report()


if __name__ == "__main__":
    run(main, __doc__)
