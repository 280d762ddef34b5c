"""One compressed npz an episode. A window costs its whole episode, as NumPy cannot read part of one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.data import CORES, Array, Data, load_npz
from benchmarks.feeding import frame_batches
from benchmarks.work import Batch, Job, check_episode


def build(data: Data, folder: Path, *, threads: int = CORES) -> None:
    def save(number: int) -> None:
        np.savez_compressed(folder / f"{number}.npz", **data.episode(number))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(save, range(data.count)))


def check_conversion(data: Data, folder: Path) -> None:
    for number in range(data.count):
        check_episode(data, number, load_npz(folder / f"{number}.npz"))


def batches(job: Job) -> Iterator[Batch]:
    def read(rows: list[int], out: Array) -> None:
        episodes = job.data.episodes_of(rows)
        for episode in np.unique(episodes):
            with np.load(job.folder / f"{episode}.npz") as file:
                frames = file["obs"]
            for place in np.flatnonzero(episodes == episode):
                start = rows[place] - job.data.bounds[episode]
                out[place] = frames[start : start + out.shape[1]]

    return frame_batches(job, lambda: read, "threads")
