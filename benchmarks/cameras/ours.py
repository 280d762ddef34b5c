"""rolloutstore's trials. Each runs in a fresh process, which begins with an empty frame cache."""

import os
import re
import tempfile
import time
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import rolloutstore as rs
from benchmarks.cameras.trial import ACTIONS, CAMERA, CROP, JITTER, SIDE, Job, check
from rolloutstore.format.disk import folder_bytes

DRQ_BATCH, DRQ_STACK, DRQ_SHIFT = 256, 3, 4


def private_megabytes() -> float:
    """Pages of mapped files are left out: they are the page cache's, which the system takes back at need."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _timed(passes: Iterable[Iterable[dict[str, Any]]], seconds: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Whole passes, so that batches fetched ahead count for nothing. Also returns the last batch."""
    windows, start, cpu = 0, time.perf_counter(), time.process_time()
    for batches in passes:
        for batch in batches:
            windows += len(batch["action"])
        if (passed := time.perf_counter() - start) >= seconds:
            break
    cpu_ms = 1000 * (time.process_time() - cpu) / windows
    result = {"rate": round(windows / passed, 1), "seconds": round(passed, 2), "cpu_ms": round(cpu_ms, 4)}
    return result, batch


def _windows(job: Job, store: str, cache_bytes: float | None) -> rs.Windows:
    options = {"resize": SIDE, "fit": "pad", "augment": rs.Augment(crop=CROP, **JITTER), "scale": 1 / 255}
    camera = rs.Field(CAMERA, rows=job.frames, channels_first=True, **(options if job.is_augmented else {}))
    opened = rs.open(Path(job.folder, store), frame_cache_bytes=cache_bytes)
    return rs.Windows(opened, ACTIONS, fields={CAMERA: camera, "action": "action"})


def _checked(job: Job, store: str, windows: rs.Windows, result: dict[str, Any], batch: dict[str, Any]) -> Any:
    """An augmented batch is saved with its stored frames, for the peers to compare with torchvision's."""
    result["private_mb"] = round(private_megabytes())
    check(job, store, batch, batch["_episode"], batch["_start"])
    if job.is_augmented:
        places = zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True)
        stored = [windows.store[episode][CAMERA][start : start + 1][0] for episode, start in places]
        descriptor, result["saved"] = tempfile.mkstemp(".npz", dir=job.folder)
        with open(descriptor, "wb") as file:
            drawn = {name: batch[f"_{name}/{CAMERA}"] for name in ("crop", "jitter")}
            np.savez(file, stored=stored, served=batch[CAMERA], **drawn)
    return result


def epochs(job: Job, store: str, cache_bytes: float | None) -> list[dict[str, Any]]:
    """The first epoch as a whole, and then those after it."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = scratch
        windows = _windows(job, store, cache_bytes)
        loader, idle, results = rs.Loader(windows, job.batch), round(private_megabytes()), []
        for seconds in (0, job.seconds):
            result, batch = _timed(iter(lambda: loader, None), seconds)
            result |= {"cache_bytes": folder_bytes(Path(scratch)), "idle_private_mb": idle}
            results.append(_checked(job, store, windows, result, batch))
        return results


def uncached(job: Job, store: str) -> list[dict[str, Any]]:
    """Random samples of the windows, as the peers get. A short one first starts the decoders."""
    windows, random, indices = _windows(job, store, 0), np.random.default_rng(0), []
    loader = rs.Loader(windows, job.batch, sampler=indices)

    def sample(count: int) -> rs.Loader:
        indices[:] = random.permutation(len(windows))[: max(8, count // job.batch) * job.batch].tolist()
        return loader

    count = round(1.1 * job.seconds * _timed([sample(0)], 0)[0]["rate"])
    return [_checked(job, store, windows, *_timed(iter(lambda: sample(count), None), job.seconds))]


def memory_growth(path: Path) -> float:
    """From the first tenth of an epoch to the rest."""
    windows = rs.Windows(rs.open(path), 2, stride=10, fields=[rs.Field(CAMERA, scale=1 / 255, channels_first=True)])
    used = [private_megabytes() for _ in rs.Loader(windows, 16)]
    return max(used) - max(used[: len(used) // 10])


def drq(path: Path, seconds: float, shift: int) -> dict[str, Any]:
    """Batches of 256 stacks of 3 frames, as uint8 with channels first."""
    store, augment = rs.open(path), rs.Augment(shift=shift) if shift else None
    fields = {"obs": rs.Field("obs", stack=DRQ_STACK, channels_first=True, augment=augment), "action": "action"}
    loader = rs.Loader(rs.Windows(store, 1, fields=fields), DRQ_BATCH)
    _timed([loader], 0)
    result, batch = _timed(iter(lambda: loader, None), seconds)
    corners = batch["_crop/obs"][:, :2].int() + shift if shift else np.zeros((DRQ_BATCH, 2), int)
    each = zip(batch["obs"][:, 0], batch["_episode"].tolist(), batch["_start"].tolist(), corners.tolist(), strict=False)
    for stack, episode, start, (top, left) in islice(each, 32):
        frames = store[episode]["obs"][np.maximum(start - np.arange(DRQ_STACK)[::-1], 0)].transpose(0, 3, 1, 2)
        padded = np.pad(frames, [(0, 0), (0, 0), (shift, shift), (shift, shift)], "edge")
        assert np.array_equal(stack, padded[..., top : top + frames.shape[2], left : left + frames.shape[3]])
    return result
