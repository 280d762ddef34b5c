"""Lance, with one row a frame."""

from collections.abc import Iterator
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

from benchmarks.data import Array, Data
from benchmarks.feeding import frame_batches
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path, *, compression: str) -> None:
    size = data.truth["obs"][0].nbytes
    # Lance compresses single values only in variable-width columns.
    kind = pa.binary(size) if compression == "none" else pa.binary()
    # No dictionary: it would find the episodes that the benchmark repeats, which real data does not.
    encoding = {"lance-encoding:compression": compression, "lance-encoding:dict-divisor": "1000000"}
    schema = pa.schema([pa.field("obs", kind, nullable=False, metadata=encoding)])

    def episode(number: int) -> pa.RecordBatch:
        frames = data.episode(number)["obs"]
        column = pa.Array.from_buffers(pa.binary(size), len(frames), [None, pa.py_buffer(frames)])
        return pa.record_batch([column.cast(kind)], schema=schema)

    episodes = pa.RecordBatchReader.from_batches(schema, map(episode, range(data.count)))
    lance.write_dataset(episodes, folder / "obs.lance")


def batches(job: Job) -> Iterator[Batch]:
    table = lance.dataset(job.folder / "obs.lance")

    def read(rows: list[int], out: Array) -> None:
        wanted = (np.array(rows)[:, None] + np.arange(out.shape[1])).reshape(-1)
        flat, done = out.reshape(len(wanted), -1), 0
        for chunk in table.take(pa.array(wanted), ["obs"])["obs"].chunks:
            values = np.frombuffer(
                chunk.buffers()[-1], np.uint8, len(chunk) * flat.shape[1], chunk.offset * flat.shape[1]
            )
            flat[done : done + len(chunk)] = values.reshape(len(chunk), -1)
            done += len(chunk)

    return frame_batches(job, lambda: read, "threads ahead")
