"""LeRobot's dataset class over each of its readers, in its own environment. Each line of input is a request."""

import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from benchmarks.cameras.trial import ACTIONS, CAMERA, CROP, JITTER, SIDE, Job, check, letterbox

CORES = len(os.sched_getaffinity(0))
_LEAST_BATCHES = 8
warnings.filterwarnings("ignore", "This DataLoader will create")


def augmentation(height: int, width: int) -> Any:
    """On uint8 and after shrinking, where torchvision is quickest."""
    top, left, *size = letterbox(height, width)
    crop = v2.RandomCrop((round(CROP * height), round(CROP * width)))
    bars = [v2.Pad([left, top, SIDE - size[1] - left, SIDE - size[0] - top])] if size != [SIDE, SIDE] else []
    return v2.Compose([crop, v2.Resize(size), v2.ColorJitter(**JITTER), *bars])


def dataset_of(job: Job, layout: str) -> LeRobotDataset:
    """As LeRobot's trainer makes it, with frames as uint8. The layout "kept" is a store, and goes to our reader."""
    root, info = Path(job.folder, layout), json.loads(Path(job.folder, "lerobot/meta/info.json").read_text())
    counts = {"action": ACTIONS, **({CAMERA: job.frames} if job.frames > 1 else {})}
    return LeRobotDataset(
        "local/cameras",
        root=f"file://{root}" if layout == "kept" else root,
        delta_timestamps={name: [step / info["fps"] for step in range(count)] for name, count in counts.items()},
        image_transforms=augmentation(*info["features"][CAMERA]["shape"][:2]) if job.is_augmented else None,
        video_backend="torchcodec",
        return_uint8=True,
    )


def as_floats(batches: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Frames leave a worker as bytes. Their floats reuse memory, as fresh pages would cost more than the arithmetic."""
    floats = None
    for batch in batches:
        floats = torch.empty(batch[CAMERA].shape) if floats is None else floats
        yield batch | {CAMERA: floats.copy_(batch[CAMERA]).mul_(1 / 255)}


def timed(job: Job, dataset: LeRobotDataset, workers: int) -> dict[str, Any]:
    """A whole pass, so that batches fetched ahead count for nothing. Each worker gets equally many batches."""
    rows: list[int] = []
    options = {"persistent_workers": True, "multiprocessing_context": "forkserver"} if workers else {}
    loader, lanes = DataLoader(dataset, job.batch, sampler=rows, num_workers=workers, **options), max(1, workers)

    def seconds_for(batches: int) -> float:
        windows = random.Random(batches).sample(range(job.windows), batches * job.batch)
        episodes, starts = np.divmod(windows, job.length - ACTIONS + 1)
        rows[:], start = (episodes * job.length + starts).tolist(), time.perf_counter()
        for batch in as_floats(loader) if job.is_augmented else loader:  # noqa: B007  the last is checked
            pass
        seconds = time.perf_counter() - start
        check(job, "kept", batch, episodes[-job.batch :], starts[-job.batch :])
        return seconds

    seconds_for(lanes)  # starts the workers and their decoders
    batches, most = -(-_LEAST_BATCHES // lanes) * lanes, job.windows // job.batch // lanes * lanes
    while (seconds := seconds_for(batches)) < job.seconds and batches < most:
        batches = min(round(1.2 * job.seconds / seconds * batches / lanes + 0.5) * lanes, most)
    return {"rate": round(batches * job.batch / seconds, 1), "seconds": round(seconds, 2), "workers": workers}


def best(job: dict[str, Any], layout: str) -> dict[str, Any]:
    """The fastest count of workers."""
    results = [timed(Job(**job), dataset_of(Job(**job), layout), workers) for workers in (CORES, 2 * CORES, 0)]
    return {**max(results, key=lambda result: result["rate"]), "tried": {r["workers"]: r["rate"] for r in results}}


def _epochs(job: Job, workers: int, scratch: str) -> list[dict[str, Any]]:
    """The first includes the start of the workers. They are forked, since this process has no fork server."""
    os.environ |= {"TMPDIR": scratch, "XDG_CACHE_HOME": str(Path(job.folder, "described"))}
    importlib.import_module("rolloutstore.lerobot")
    rows: list[int] = []
    options = {"persistent_workers": True, "multiprocessing_context": "fork"} if workers else {}
    loader, results = DataLoader(dataset_of(job, "kept"), job.batch, sampler=rows, num_workers=workers, **options), []
    for least_seconds in (0, job.seconds):
        passes, seconds = 0, 0.0
        while seconds <= least_seconds:
            windows = random.sample(range(job.windows), job.windows // job.batch * job.batch)
            episodes, starts = np.divmod(windows, job.length - ACTIONS + 1)
            rows[:], start = (episodes * job.length + starts).tolist(), time.perf_counter()
            for batch in loader:  # noqa: B007  the last is checked
                pass
            passes, seconds = passes + 1, seconds + time.perf_counter() - start
        check(job, "kept", batch, episodes[-job.batch :], starts[-job.batch :])
        results.append({"rate": round(passes * len(rows) / seconds, 1), "workers": workers})
    return results


def our_epochs(job: dict[str, Any], workers: int) -> list[dict[str, Any]]:
    """The first epoch and later ones through rolloutstore's reader, in a process with an empty frame cache."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool,
    ):
        return pool.submit(_epochs, Job(**job), workers, scratch).result()


def stock_epoch(job: dict[str, Any], workers: int) -> dict[str, Any]:
    return timed(Job(**job), dataset_of(Job(**job), "lerobot"), workers)


def levels_off(saved: str) -> float:
    """The mean distance of a batch of ours from Pillow and torchvision with the same draws, between the bars."""
    arrays, errors = dict(np.load(saved)), []
    for stored, served, crop, jitter in zip(*(arrays[n] for n in ("stored", "served", "crop", "jitter")), strict=True):
        (y, x, height, width), (top, left, tall, wide) = letterbox(*stored.shape[:2]), crop.tolist()
        small = Image.fromarray(stored).resize((width, height), Image.BILINEAR, (left, top, left + wide, top + tall))
        frame = v2.functional.pil_to_tensor(small)
        for name, factor in zip(JITTER, jitter.tolist(), strict=False):
            frame = getattr(v2.functional, f"adjust_{name}")(frame, factor)
        errors.append(np.abs(255 * served[0, :, y : y + height, x : x + width] - frame.numpy()).mean())
    return round(float(np.mean(errors)), 2)


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("lerobot", "lancedb", "torchcodec", "torchvision", "torch")}


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["lerobot.datasets.lerobot_dataset"])
    requests = {function.__name__: function for function in (best, our_epochs, stock_epoch, levels_off, versions)}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(requests[name](*arguments)), flush=True)
