"""`np.take` on one flat array a column, in RAM, into reused buffers."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks.data import CORES, Array, Columns, Data
from benchmarks.feeding import Draws, in_turn
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path) -> None:
    episodes = [data.episode(number) for number in range(data.count)]
    for name in episodes[0]:
        np.save(folder / f"{name}.npy", np.concatenate([episode[name] for episode in episodes]))


def load(folder: Path) -> Columns:
    return {file.stem: np.load(file) for file in folder.glob("*.npy")}


def batches(job: Job, *, cores: str) -> Iterator[Batch]:
    columns, size, steps = load(job.folder), job.work.batch, np.arange(job.work.length)
    draws = Draws(job)

    def buffers() -> Columns:
        return {name: np.empty((size, len(steps), *c.shape[1:]), c.dtype) for name, c in columns.items()}

    def take(first: Array, out: Columns) -> Batch:
        rows = first[:, None] + steps
        # With the default mode, NumPy fills a temporary array and then copies it to `out`.
        batch = {name: torch.from_numpy(c.take(rows, 0, out[name], "clip")) for name, c in columns.items()}
        batch["_row"] = torch.from_numpy(first)
        return batch

    ring = itertools.cycle([buffers() for _ in range(1 if cores == "one thread" else CORES + 1)])
    return in_turn(take, ((draws.next()["_row"], out) for out in ring), cores)
