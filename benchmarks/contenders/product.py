"""rolloutstore, through its public Loader with default settings."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.data import Data
from benchmarks.work import ALPHA, BETA, Batch, Job, check_episode
from rolloutstore import Field, Loader, Prioritized, Windows, Writer, convert
from rolloutstore import open as open_store
from rolloutstore.kernel.gather import SourceTable
from rolloutstore.writing import compaction

STORE = "data.rollouts"


def build(data: Data, folder: Path, codec: str = "auto") -> None:
    if data.has_frames:
        convert(data.source, folder / STORE, codec=codec, progress=False)
        return
    # Writers merge small segments, which would spare the product the case that is to be measured.
    with mock.patch.object(compaction, "merge_small"), Writer(folder / STORE) as writer:
        for number in range(data.count):
            writer.add(data.episode(number))
            if data.segments and (number + 1) % (data.count // data.segments) == 0:
                writer.commit()
    if data.segments and len(list((folder / STORE / "segments").iterdir())) != data.segments:
        raise RuntimeError(f"the store does not have {data.segments} segments")


def check_conversion(data: Data, folder: Path) -> None:
    store = open_store(folder / STORE)
    for number in range(data.count):
        check_episode(data, number, {name: store[number][name][:] for name in store.schema})


def _windows(job: Job) -> Windows:
    store, work = open_store(job.folder / STORE), job.work
    fields: dict[str, Any] = {name: name for name in store.schema}
    if work.as_float:
        fields["obs"] = Field("obs", dtype="float32", scale=1 / 255, channels_first=True)
    elif work.ends_only:
        fields["obs"] = Field("obs", stack=work.stack, rows=1)
        fields["next_obs"] = Field("obs", stack=work.stack, rows=1, offset=work.length - 1)
    elif work.stack:
        fields["obs"] = Field("obs", stack=work.stack)
    return Windows(store, work.length, stride=work.stride, fields=fields)


def batches(job: Job) -> Iterator[Batch]:
    sampler = Prioritized(ALPHA, BETA) if job.work.prioritized else None
    warnings.filterwarnings("ignore", "This Loader decodes")  # the advice to use key frames, which is timed too
    # Without drop_last, an epoch's short last batch would count as a whole one.
    loader = Loader(_windows(job), job.work.batch, sampler=sampler, seed=job.seed, drop_last=True)
    if sampler:
        for batch, priorities in zip(loader, itertools.cycle(job.new_priorities())):
            yield batch
            sampler.update(batch, priorities)
    while True:
        yield from loader


def decodes_per_frame(job: Job) -> dict[str, float]:
    """Bytes that the kernel decompresses for a stacked batch, over those for one plain read of the same frames."""
    decoded: list[int] = []
    gather = SourceTable.gather

    def counting(*arguments: Any, **options: Any) -> int:
        decoded.append(gather(*arguments, **options))
        return decoded[-1]

    windows, work = _windows(job), job.work
    chosen = np.random.default_rng(job.seed).integers(len(windows), size=work.batch)
    with mock.patch.object(SourceTable, "gather", counting):
        batch = windows[chosen]
        stacked = sum(decoded)
        for episode, start in zip(batch["_episode"], batch["_start"], strict=True):
            windows.store.by_id(episode)["obs"][max(0, start + 1 - work.stack) : start + work.length]
    return {"decodes_per_frame": stacked / (sum(decoded) - stacked)}
