"""cpprb's buffers, which live in RAM and so are filled from files at each start."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cpprb
import numpy as np
import torch

from benchmarks.contenders import flat_arrays
from benchmarks.data import CORES, load_npz
from benchmarks.feeding import Draws
from benchmarks.work import ALPHA, BETA, Batch, Job


def _filled(job: Job, kind: type, **options: Any) -> Any:
    data = job.data
    columns = {name: {"shape": column.shape[1:] or 1, "dtype": column.dtype} for name, column in data.truth.items()}
    buffer = kind(data.steps, columns, **options)
    if data.has_frames:
        with ThreadPoolExecutor(CORES) as pool:
            for episode in pool.map(load_npz, (job.folder / f"{number}.npz" for number in range(data.count))):
                buffer.add(**episode)
    else:
        buffer.add(**flat_arrays.load(job.folder))
    return buffer


def batches(job: Job) -> Iterator[Batch]:
    work = job.work
    shapes = {name: (work.batch, work.length, *column.shape[1:]) for name, column in job.data.truth.items()}
    if work.prioritized:
        buffer = _filled(job, cpprb.PrioritizedReplayBuffer, alpha=ALPHA)
        for priorities in itertools.cycle(job.new_priorities()):
            sample = buffer.sample(work.batch, BETA)
            batch = {name: torch.from_numpy(sample[name].reshape(shape)) for name, shape in shapes.items()}
            batch["_row"], batch["_weight"] = torch.from_numpy(sample["indexes"]), torch.from_numpy(sample["weights"])
            yield batch
            buffer.update_priorities(sample["indexes"], priorities)
    # It has no sampler for windows, so their rows go to the gather that its own `sample` calls.
    buffer, draws, steps = _filled(job, cpprb.ReplayBuffer), Draws(job), np.arange(work.length)
    while True:
        first = draws.next()["_row"]
        sample = buffer._encode_sample((first[:, None] + steps).reshape(-1))
        batch = {name: torch.from_numpy(sample[name].reshape(shape)) for name, shape in shapes.items()}
        batch["_row"] = torch.from_numpy(first)
        yield batch
