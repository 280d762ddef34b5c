"""What a contender is asked to deliver, and the check of what it delivered."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import Array, Columns, Data

# The data's columns, and where each window starts: `_row`, or `_episode` and `_start`.
Batch = dict[str, torch.Tensor]
ALPHA, BETA = 0.9, 0.6


class WrongBatchError(Exception):
    pass


@dataclass(frozen=True)
class Work:
    batch: int
    length: int
    stride: int = 1
    as_float: bool = False  # frames as float32, channels first, over 255
    stack: int | None = None
    prioritized: bool = False


@dataclass(frozen=True)
class Job:
    data: Data
    work: Work
    folder: Path
    seed: int

    def new_priorities(self) -> Array:
        """Rows to cycle through, made in advance so that no contender is timed making them."""
        return np.random.default_rng(self.seed).uniform(0.1, 2, (64, self.work.batch))


def check(job: Job, batch: Batch) -> None:
    """Raises unless every column holds exactly the source's rows of whole, shuffled windows."""
    data, work = job.data, job.work
    if "_row" in batch:
        starts = batch["_row"].numpy().astype(np.int64)
    else:
        starts = data.bounds[batch["_episode"].numpy()] + batch["_start"].numpy()
    episodes = data.episodes_of(starts)
    if starts.shape != (work.batch,) or (data.episodes_of(starts + work.length - 1) != episodes).any():
        raise WrongBatchError(f"expected {work.batch} windows, each within one episode")
    if (np.diff(starts) == work.stride).all():
        raise WrongBatchError("the windows are not shuffled")
    if work.prioritized and batch["_weight"].shape != (work.batch,):
        raise WrongBatchError("expected a weight for each window")
    for name in data.truth:
        found = batch[name].numpy()
        for window, start, first in zip(found, starts, data.bounds[episodes], strict=True):
            if not _matches(job, name, window, start + np.arange(work.length), first):
                raise WrongBatchError(f"{name!r} differs from the source in the window at row {start}")


def check_episode(data: Data, number: int, found: Columns) -> None:
    rows = np.arange(*data.bounds[number : number + 2])
    for name in data.truth:
        if not np.array_equal(found[name], data.rows(name, rows)):
            raise WrongBatchError(f"{name!r} differs from the source in episode {number}")


def _matches(job: Job, name: str, found: Array, rows: Array, first: int) -> bool:
    if name == "obs" and job.work.stack:
        rows = np.maximum(rows[:, None] + np.arange(1 - job.work.stack, 1), first)
    expected = job.data.rows(name, rows)
    if name == "obs" and job.work.as_float:
        # Multiplying by 1/255 and dividing by 255 may differ in the last bit.
        expected = np.moveaxis(expected, -1, 1) / np.float32(255)
        return found.dtype == np.float32 and found.shape == expected.shape and np.abs(found - expected).max() < 2e-7
    return found.dtype == expected.dtype and np.array_equal(found, expected)
