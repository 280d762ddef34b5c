"""Datasets that LeRobot itself writes, and ways to compare with it. Importing this turns its lookups off."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}

import datasets
import numpy as np
import pyarrow.parquet as pq
import torch
from lerobot.configs import DepthEncoderConfig, RGBEncoderConfig
from lerobot.datasets import language
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from robots.robot_data import CAMERA, actions, edit_info, numbered, runs

import rolloutstore.lerobot  # noqa: F401  registers the reader

STILL, WRIST = "observation.images.still", "observation.images.wrist"
DEPTH, METRES = "observation.images.depth", "observation.images.metres"
TIFF, TIFF_METRES = "observation.images.tiff", "observation.images.tiff_metres"
EXPECTED = runs([11, 7, 13, 9])
_AXES = ["height", "width", "channels"]
_SMALL_POLICY = """--policy.type=act --policy.device=cpu --policy.push_to_hub=false
    --policy.pretrained_backbone_weights=null --policy.dim_model=32 --policy.n_heads=2 --policy.dim_feedforward=64
    --policy.n_encoder_layers=1 --policy.n_decoder_layers=1 --policy.n_vae_encoder_layers=1 --policy.chunk_size=8
    --policy.n_action_steps=8 --dataset.repo_id=local/check --steps=3 --batch_size=2 --num_workers=0 --log_freq=1
    --trackio.enable=false"""
PLUGIN = "--dataset.discover_packages_path=rolloutstore.lerobot"


def stock(root, **options):
    return LeRobotDataset("local/check", root=root, **options)


def through_the_reader(root, **options):
    return LeRobotDataset("local/check", root=f"file://{root}", **options)


def assert_same_items(ours, theirs, ignored=()):
    assert len(ours) == len(theirs) > 0
    order = np.random.default_rng(0).permutation(len(theirs)).tolist()
    for item, wanted in zip([ours[0], *ours.__getitems__(order)], theirs.__getitems__([0, *order]), strict=True):
        assert item.keys() == wanted.keys()
        for key in wanted.keys() - set(ignored):
            if isinstance(wanted[key], torch.Tensor):
                torch.testing.assert_close(item[key], wanted[key], rtol=0, atol=0, msg=lambda text: f"{key}: {text}")  # noqa: B023
            else:
                assert item[key] == wanted[key]


def in_own_thread(function, *arguments, **options):
    """Run as root, the AV1 encoder makes its caller a real-time thread, and every program that it starts too."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments, **options).result()


def _camera(dtype, channels=3):
    info = {"info": {"is_depth_map": True}} if channels == 1 else {}
    return {"dtype": dtype, "shape": (64, 64, channels), "names": _AXES, **info}


def record(root, depth=False, rare_kinds=False, **options):
    """ACT does not train on depth. The rare kinds are matrices, text and messages, on which LeRobot's edits fail."""
    features = {
        WRIST: _camera("video"),
        "observation.state": {"dtype": "float64", "shape": (2,), "names": {"motors": ["x", "y"]}},
        CAMERA: _camera("video"),
        STILL: _camera("image"),
        "action": {"dtype": "float32", "shape": (2,), "names": ["dx", "dy"]},
        "next.done": {"dtype": "bool", "shape": (1,), "names": None},
    }
    if depth:
        features |= {key: _camera("video", 1) for key in (DEPTH, METRES)}
        features |= {key: _camera("image", 1) for key in (TIFF, TIFF_METRES)}
    if rare_kinds:
        features |= {
            "observation.grid": {"dtype": "int16", "shape": (2, 3), "names": None},
            "observation.tactile": {"dtype": "uint8", "shape": (4, 4, 3), "names": None},
            "note": {"dtype": "string", "shape": (1,), "names": None},
        }
    encoders = {"rgb_encoder": RGBEncoderConfig(preset=6), "depth_encoder": DepthEncoderConfig(**options)}
    dataset = LeRobotDataset.create("local/check", 30, features, root=root, robot_type="arm", **encoders)
    random = np.random.default_rng(0)
    for own in EXPECTED:
        for number, frame, action in zip(own, numbered(own), actions(own), strict=True):
            far = random.integers(0, 11_000, (64, 64, 1), np.uint16)
            step = {CAMERA: frame, WRIST: 255 - frame, STILL: frame, "action": action}
            step |= {"observation.state": action.astype("f8") / 3, "next.done": np.array([number == own[-1]])}
            step |= {DEPTH: far, TIFF: far, METRES: far / np.float32(999), TIFF_METRES: far / np.float32(999)}
            step |= {"observation.grid": np.full((2, 3), number, "i2"), "note": f"step {number}"}
            step |= {"observation.tactile": np.full((4, 4, 3), number, "u1")}
            dataset.add_frame({key: step[key] for key in features} | {"task": "reach" if number < 15 else "place"})
        in_own_thread(dataset.save_episode, parallel_encoding=False)
    dataset.finalize()
    if rare_kinds:
        _annotate(root)
    return root


def _annotate(root):
    """LeRobot's own annotator needs a language model, so this writes its columns with its types."""
    call = {"type": "function", "function": {"name": "say", "arguments": {"text": "déjà vu"}}}
    blank = {"content": None, "style": None, "camera": None, "tool_calls": None}
    plan = [blank | {"role": "assistant", "content": text, "style": "subtask", "timestamp": 0.1} for text in "ab"]
    kinds = {
        "language_persistent": language.language_persistent_column_feature(),
        "language_events": language.language_events_column_feature(),
    }
    for path in root.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        events = [[blank | {"role": "assistant", "tool_calls": [call]}] * (row % 3) for row in range(len(table))]
        columns = {"language_persistent": [plan] * len(table), "language_events": events}
        added = datasets.Dataset.from_dict(columns, datasets.Features(kinds)).data.table
        for name in kinds:
            table = table.append_column(name, added[name])
        pq.write_table(table.replace_schema_metadata(), path)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | language.language_feature_info(), tools=[{"type": "function"}])


def run(program, *arguments):
    done = subprocess.run(
        [Path(sys.executable).with_name(program), *map(str, arguments)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def losses_in(printed):
    found = re.findall(r"\b(?:eval_)?loss[:=] ?([0-9.]+|nan)", printed)
    assert found and "nan" not in found, printed[-3000:]
    return list(map(float, found))


def train(root, output, *options):
    """The losses of `lerobot-train`. A root that is a string goes through the reader."""
    place = [PLUGIN, f"--dataset.root=file://{root}"] if isinstance(root, str) else [f"--dataset.root={root}"]
    return losses_in(run("lerobot-train", *_SMALL_POLICY.split(), *place, f"--output_dir={output}", *options))
