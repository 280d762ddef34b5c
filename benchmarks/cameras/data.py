"""Repeats one real video into a LeRobot dataset, and makes the stores and the Lance table of the same frames."""

import json
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import rolloutstore as rs
from benchmarks.cameras.trial import CAMERAS
from rolloutstore.format.disk import folder_bytes
from rolloutstore.media.demux import open_video
from rolloutstore.media.encode import encode_video
from rolloutstore.media.encoded import EncodedRows
from rolloutstore.media.jpeg import JpegRows, encode_jpeg
from rolloutstore.media.video import VideoRows

EPISODES = 32
STORES = ("kept", "jpeg", "video")


def actions(episode: int, length: int) -> Any:
    return np.random.default_rng(episode).random((length, 7), np.float32)


def write_store(path: Path, frames: EncodedRows, fps: float) -> rs.Store:
    """Each episode has its own copy of the bytes."""
    with rs.Writer(path, attrs={"fps": fps}) as writer:
        for episode in range(EPISODES):
            if isinstance(frames, VideoRows):  # episodes of one track would share their packets
                frames = VideoRows(replace(frames.track), frames.packets, settings=frames.settings)
            columns = {**dict.fromkeys(CAMERAS, frames), "action": actions(episode, len(frames))}
            writer.add(columns, meta={"task": "repeat"})
    return rs.open(path)


def write_lance(path: Path, files: list[bytes]) -> None:
    import lance
    import pyarrow as pa

    def batch(episode: int) -> pa.RecordBatch:
        columns = {name.rpartition(".")[2]: pa.array(files, pa.large_binary()) for name in CAMERAS}
        action = pa.FixedSizeListArray.from_arrays(actions(episode, len(files)).ravel(), 7)
        return pa.record_batch({**columns, "action": action})

    lance.write_dataset(map(batch, range(EPISODES)), path, schema=batch(0).schema)


def psnr(frames: Any, rows: EncodedRows) -> float:
    errors = [
        np.square(frames[at].astype(np.float32) - frame).mean() for at, frame in rows.decode(np.arange(len(rows)))
    ]
    return round(float(10 * np.log10(255**2 / np.mean(errors))), 1)


def prepared(footage: Path, folder: Path) -> dict[str, Any]:
    """Builds what is missing, and returns what was measured on the way."""
    if (folder / "facts.json").exists():
        return json.loads((folder / "facts.json").read_text())
    source = open_video(footage)
    if source.stream.format != "av1" or source.frames_per_read > 1.5:
        raise SystemExit(f"{footage} is not as LeRobot writes video: AV1, with a keyframe every two frames.")
    frames, fps = source[:], float(source.fps)
    files = [encode_jpeg(frame) for frame in frames]
    jpeg, video = JpegRows(len(files), lambda start, stop: files[start:stop]), encode_video([frames])
    write_store(folder / "jpeg", jpeg, fps)
    write_store(folder / "video", video, fps)
    write_lance(folder / "jpeg.lance", files)
    repeated = write_store(folder / "repeated", source, fps)
    rs.export(repeated, folder / "lerobot-3", format="lerobot")
    rs.export(repeated.save(folder / "one", columns=[CAMERAS[0], "action"]), folder / "lerobot-1", format="lerobot")
    start = time.process_time()
    kept = rs.convert(folder / "lerobot-3", folder / "kept", workers=1, progress=False)
    seconds, count = time.process_time() - start, EPISODES * len(frames) * len(CAMERAS)
    assert [len(episode) for episode in kept] == [len(frames)] * EPISODES
    facts = {
        "length": len(frames),
        "frame_bytes": {name: folder_bytes(folder / name) // count for name in ("lerobot-3", "jpeg.lance", *STORES)},
        "psnr": {"jpeg": psnr(frames, jpeg), "video": psnr(frames, video)},
        "times_real_time": round(count / fps / seconds),
    }
    (folder / "facts.json").write_text(json.dumps(facts))
    return facts
