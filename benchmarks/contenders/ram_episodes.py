"""The usual loader of world-model code: npz files loaded into RAM, behind a Dataset and a stock DataLoader."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from benchmarks.data import CORES, load_npz
from benchmarks.work import Batch, Job


class _Sequences(Dataset):
    def __init__(self, job: Job) -> None:
        with ThreadPoolExecutor(CORES) as pool:
            self._buffer = list(pool.map(load_npz, (job.folder / f"{n}.npz" for n in range(job.data.count))))
        self._work, self._rows = job.work, job.data.window_starts(job.work.length)
        self._episodes = job.data.episodes_of(self._rows)
        self._starts = self._rows - job.data.bounds[self._episodes]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        episode, start = self._buffer[self._episodes[index]], self._starts[index]
        item = {name: column[start : start + self._work.length] for name, column in episode.items()}
        if self._work.as_float:
            item["obs"] = np.transpose(item["obs"].astype(np.float32), (0, 3, 1, 2)) / 255
        return {**item, "_row": self._rows[index]}


def batches(job: Job, *, workers: int) -> Iterator[Batch]:
    dataset = _Sequences(job)
    order = RandomSampler(dataset, replacement=True, num_samples=1 << 40, generator=torch.manual_seed(job.seed))
    context = "fork" if workers else None
    yield from DataLoader(dataset, job.work.batch, sampler=order, num_workers=workers, multiprocessing_context=context)
