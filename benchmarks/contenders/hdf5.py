"""HDF5 through h5py, whose global lock calls for processes in place of threads."""

from collections.abc import Iterator
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

from benchmarks.data import Array, Data
from benchmarks.feeding import Reader, frame_batches, write_frames
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path, *, chunk_rows: int | None = None) -> None:
    """Contiguous and raw, or with `chunk_rows` compressed."""
    blosc = hdf5plugin.Blosc("lz4hc", 5, hdf5plugin.Blosc.NOSHUFFLE)
    options = {"chunks": (chunk_rows, *data.frame_shape), **blosc} if chunk_rows else {}
    with h5py.File(folder / "obs.h5", "w") as file:
        array = file.create_dataset("obs", (data.steps, *data.frame_shape), np.uint8, **options)

        def write(row: int, frames: Array) -> None:
            array[row : row + len(frames)] = frames

        write_frames(data, write, in_order=True)


def batches(job: Job) -> Iterator[Batch]:
    def open_reader() -> Reader:
        array = h5py.File(job.folder / "obs.h5", "r")["obs"]

        def read(rows: list[int], out: Array) -> None:
            for window, row in zip(out, rows, strict=True):
                array.read_direct(window, np.s_[row : row + len(window)])

        return read

    return frame_batches(job, open_reader, "processes")
