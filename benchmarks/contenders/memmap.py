"""Uncompressed frames in one memory-mapped file: the limit for anything that must decode."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.data import Array, Data
from benchmarks.feeding import Reader, frame_batches, write_frames
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path) -> None:
    with (folder / "obs.bin").open("wb") as file:
        write_frames(data, lambda _, frames: frames.tofile(file), in_order=True)


def batches(job: Job, *, cores: str, advise: bool = False) -> Iterator[Batch]:
    mapped = np.memmap(job.folder / "obs.bin", np.uint8, "r", shape=(job.data.steps, *job.data.frame_shape))
    frames = np.asarray(mapped)  # slicing the subclass is slower
    size = frames[0].nbytes

    def read(rows: list[int], out: Array) -> None:
        length = out.shape[1]
        for row in rows if advise else ():
            skip = row * size % mmap.PAGESIZE
            mapped.base.madvise(mmap.MADV_WILLNEED, row * size - skip, length * size + skip)
        for window, row in zip(out, rows, strict=True):
            window[...] = frames[row : row + length]

    def open_reader() -> Reader:
        return read

    return frame_batches(job, open_reader, cores)
