"""zarr-python, in processes, since most of its time goes to Python code."""

from collections.abc import Iterator
from pathlib import Path

import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import BloscCodec

from benchmarks.data import Array, Data
from benchmarks.feeding import Reader, frame_batches, write_frames
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path, *, chunk_rows: int) -> None:
    array = zarr.create_array(
        folder / "obs.zarr",
        shape=(data.steps, *data.frame_shape),
        chunks=(chunk_rows, *data.frame_shape),
        dtype="uint8",
        compressors=BloscCodec(cname="lz4hc", clevel=5, shuffle="noshuffle"),
        chunk_key_encoding={"name": "default", "separator": "."},
    )

    def write(row: int, frames: Array) -> None:
        array[row : row + len(frames)] = frames

    write_frames(data, write, in_order=True)


def batches(job: Job) -> Iterator[Batch]:
    def open_reader() -> Reader:
        array = zarr.open_array(job.folder / "obs.zarr", mode="r")
        wrap = default_buffer_prototype().nd_buffer.from_numpy_array

        def read(rows: list[int], out: Array) -> None:
            for window, row in zip(out, rows, strict=True):
                array.get_basic_selection(slice(row, row + len(window)), out=wrap(window))

        return read

    return frame_batches(job, open_reader, "processes")
