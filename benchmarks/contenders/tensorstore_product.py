"""TensorStore, on the very chunks that rolloutstore wrote."""

import bisect
import itertools
from collections.abc import Iterator

import tensorstore as ts

from benchmarks.contenders.tensorstore_array import open_arrays, read_windows
from benchmarks.work import Batch, Job


def batches(job: Job, *, mapped: bool = False, cache_bytes: int = 0) -> Iterator[Batch]:
    # Segments are named after their first episode, with leading zeros.
    arrays = open_arrays(sorted(job.folder.glob("*/segments/*/obs.zarr")), mapped=mapped, cache_bytes=cache_bytes)
    bounds = [0, *itertools.accumulate(array.shape[0] for array in arrays)]

    def window(row: int, length: int) -> ts.TensorStore:
        segment = bisect.bisect_right(bounds, row) - 1
        start = row - bounds[segment]
        return arrays[segment][start : start + length]

    return read_windows(job, window)
