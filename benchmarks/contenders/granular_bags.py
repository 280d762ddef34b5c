"""granular, with one record a frame and one range read a window."""

from collections.abc import Iterator
from pathlib import Path

import granular
import numpy as np
from numcodecs import lz4

from benchmarks.data import Array, Data
from benchmarks.feeding import Reader, frame_batches, write_frames
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path, *, codec: str) -> None:
    encoders = {"raw": np.ndarray.tobytes, "lz4": lz4.compress}
    with granular.DatasetWriter(folder, {"obs": codec}, encoders) as writer:

        def write(_: int, frames: Array) -> None:
            for frame in frames:
                writer.append({"obs": frame}, flush=False)
            writer.flush()

        write_frames(data, write, in_order=True)


def batches(job: Job) -> Iterator[Batch]:
    def open_reader() -> Reader:
        reader = granular.DatasetReader(job.folder, None, cache_index=False)
        is_raw = reader.spec["obs"] == "raw"

        def read(rows: list[int], out: Array) -> None:
            for window, row in zip(out.reshape(*out.shape[:2], -1), rows, strict=True):
                for frame, record in zip(window, reader[range(row, row + len(window))]["obs"], strict=True):
                    if is_raw:
                        frame.data[:] = record
                    else:
                        lz4.decompress(record, frame)

        return read

    return frame_batches(job, open_reader, "processes")
