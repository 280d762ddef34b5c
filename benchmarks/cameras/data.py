"""Repeats one real video into a LeRobot dataset, and makes its Lance copy and the stores of the same frames."""

import io
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

import rolloutstore as rs
from benchmarks.cameras.trial import CAMERA, actions, digest
from benchmarks.data import load_npz
from rolloutstore import pictures
from rolloutstore.format.disk import folder_bytes
from rolloutstore.media.demux import open_video
from rolloutstore.media.encode import encode_video
from rolloutstore.media.encoded import EncodedRows
from rolloutstore.media.jpeg import JpegRows, encode_jpeg
from rolloutstore.media.video import VideoRows

SMALL_WIDTH = 256
_SHORT_EPISODE = 20


def write_store(path: Path, frames: EncodedRows, episodes: int, fps: float) -> rs.Store:
    """Each episode has its own copy of the bytes."""
    with rs.Writer(path, attrs={"fps": fps}) as writer:
        for episode in range(episodes):
            if isinstance(frames, VideoRows):  # episodes of one track would share their packets
                frames = VideoRows(replace(frames.track), frames.packets, settings=frames.settings)
            writer.add({CAMERA: frames, "action": actions(episode, len(frames))}, meta={"task": "repeat"})
    return rs.open(path)


def as_jpeg(frames: Any) -> JpegRows:
    files = [encode_jpeg(frame) for frame in frames]
    return JpegRows(len(files), files.__getitem__)


def played(video: Path, count: int) -> Any:
    with av.open(video) as file:
        frames = zip(range(count), file.decode(video=0), strict=False)
        return np.stack([frame.to_ndarray(format="rgb24") for _, frame in frames])


def psnr(frames: Any, others: Any) -> float:
    errors = [np.square(a.astype(np.float32) - b).mean() for a, b in zip(frames, others, strict=True)]
    return round(float(10 * np.log10(255**2 / np.mean(errors))), 1)


def prepared(footage: Path, folder: Path, episodes: int, run_peer: Callable[..., Any]) -> dict[str, Any]:
    """Builds the data unless it is there, and returns what was measured on the way."""
    if (folder / "facts.json").exists():
        return json.loads((folder / "facts.json").read_text())
    source = open_video(footage)
    if source.stream.format != "av1" or source.frames_per_read > 1.5:
        raise SystemExit(f"{footage} is not as LeRobot writes video: AV1, with a keyframe every two frames.")
    shutil.rmtree(folder, ignore_errors=True)
    length, fps, (height, width) = len(source), float(source.fps), source.shape[1:3]
    frames = played(footage, length)
    jpeg, shrink = as_jpeg(frames), min(1, SMALL_WIDTH / width)
    write_store(folder / "jpeg", jpeg, episodes, fps)
    small = pictures.resized(frames, (round(height * shrink), round(width * shrink)))
    write_store(folder / "small", as_jpeg(small), episodes, fps)
    write_store(folder / "video", encode_video([frames]), episodes, fps)
    rs.export(write_store(folder / "repeated", source, episodes, fps), folder / "lerobot", format="lerobot")
    run_peer("lerobot-lance-convert", "--root", folder / "lerobot", "--out", folder / "lance")
    start = time.process_time()
    kept = rs.convert(folder / "lerobot", folder / "kept", workers=1, progress=False)
    seconds, count = time.process_time() - start, episodes * length
    assert [len(episode) for episode in kept] == [length] * episodes
    truths = {
        "kept": frames,
        "jpeg": [np.asarray(Image.open(io.BytesIO(file))) for file in jpeg.files(0, length)],
        "video": played(min((folder / "video").rglob("frames.mp4")), length),
    }
    (folder / "digests.json").write_text(json.dumps({name: list(map(digest, truths[name])) for name in truths}))
    facts = {
        "length": length,
        "frame_bytes": {name: folder_bytes(folder / name) // count for name in ("lerobot", *truths)},
        "psnr": {name: psnr(frames, truths[name]) for name in ("jpeg", "video")},
        "times_real_time": round(count / fps / seconds),
    }
    (folder / "facts.json").write_text(json.dumps(facts))
    return facts


def for_drq(rollouts: Path, path: Path, size: int) -> Path:
    """Simulator episodes, repeated to a size well past the CPU's caches."""
    if not path.exists():
        episodes, partial, written = list(map(load_npz, sorted(rollouts.glob("*.npz")))), path.with_suffix(".new"), 0
        shutil.rmtree(partial, ignore_errors=True)
        with rs.Writer(partial, codec={"obs": "keyframe"}) as writer:
            while written < size:
                for episode in episodes:
                    writer.add({name: episode[name] for name in ("obs", "action")})
                    written += episode["obs"].nbytes
        partial.rename(path)
    return path


def many_episodes(footage: Path, folder: Path, count: int) -> Path:
    """Short ones, cut from the footage lap after lap."""
    path, source = folder / f"many-{footage.stat().st_size}", open_video(footage)
    if not path.exists():
        shutil.rmtree(partial := path.with_suffix(".new"), ignore_errors=True)
        with rs.Writer(partial) as writer:
            for episode in range(count):
                first = episode % (len(source) // _SHORT_EPISODE) * _SHORT_EPISODE
                # A new object for each lap, or the episodes would share their packets.
                source = source if first else open_video(footage.read_bytes())
                writer.add({CAMERA: source.span(first, first + _SHORT_EPISODE)})
        partial.rename(path)
    return path
