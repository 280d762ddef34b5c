"""TensorStore, on a Zarr v3 array of its own."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from benchmarks.data import CORES, Array, Data
from benchmarks.feeding import frame_batches, write_frames
from benchmarks.work import Batch, Job


def build(data: Data, folder: Path, *, chunk_rows: int) -> None:
    blosc = {"cname": "lz4hc", "clevel": 5, "shuffle": "noshuffle"}
    metadata = {
        "shape": [data.steps, *data.frame_shape],
        "data_type": "uint8",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *data.frame_shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "codecs": [{"name": "bytes"}, {"name": "blosc", "configuration": blosc}],
    }
    spec = {**_spec(folder / "obs.zarr"), "metadata": metadata, "context": {"file_io_sync": False}}
    array = ts.open(spec, create=True).result()
    write_frames(data, lambda row, frames: array[row : row + len(frames)].write(frames).result())


def _spec(path: Path) -> dict[str, Any]:
    return {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}


def open_arrays(paths: list[Path], *, mapped: bool, cache_bytes: int) -> list[ts.TensorStore]:
    resources = {
        "data_copy_concurrency": {"limit": CORES},
        "cache_pool": {"total_bytes_limit": cache_bytes},
        "file_io_mode": {"mode": "memmap" if mapped else "default"},
    }
    context = ts.Context(resources)
    opening = [ts.open(_spec(path), read=True, context=context, recheck_cached=False) for path in paths]
    return [future.result() for future in opening]


def read_windows(job: Job, window: Callable[[int, int], ts.TensorStore]) -> Iterator[Batch]:
    def read(rows: list[int], out: Array) -> None:
        # Straight into the batch, with every window in flight at once.
        targets = (ts.array(target, copy=False, write=True) for target in out)
        sources = (window(row, out.shape[1]).translate_to[0] for row in rows)
        copies = [target.write(source) for target, source in zip(targets, sources, strict=True)]
        for copy in copies:
            copy.result()

    return frame_batches(job, lambda: read, "threads ahead")


def batches(job: Job, *, mapped: bool = False) -> Iterator[Batch]:
    (array,) = open_arrays([job.folder / "obs.zarr"], mapped=mapped, cache_bytes=0)
    return read_windows(job, lambda row, length: array[row : row + length])
