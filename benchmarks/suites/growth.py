"""What must not slow down as a store grows.

A full segment holds 128 MiB or more, so 10,000 are over a terabyte. Here the size limits are shrunk until one tiny
episode fills a segment, which leaves the work for each segment as it is. Times are CPU time, without fsync.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import rolloutstore as rs
from benchmarks.suites import Figure, Setup, seconds
from rolloutstore.format import manifest
from rolloutstore.writing import compaction, writer

REPEATS = 40


def cpu_seconds(action: Callable[[], object]) -> float:
    return seconds(action, time.process_time)


def episode(number: int) -> dict[str, np.ndarray]:
    return {"obs": np.full((4, 256), number, np.int32), "reward": np.full(4, number)}


def times(path: Path, segments: int) -> dict[str, float]:
    with rs.Writer(path) as actor:
        for number in range(segments):
            actor.add(episode(number))
        actor.commit()
        numbers = iter(range(segments, segments + REPEATS))
        commits = [cpu_seconds(lambda: (actor.add(episode(next(numbers))), actor.commit())) for _ in range(REPEATS)]
    manifest._remembered.clear()
    opening, store = cpu_seconds(lambda: rs.open(path)), rs.open(path)
    loader = rs.Loader(rs.Windows(store, 2), 256, output="numpy")

    def epoch() -> None:
        for batch in loader:
            assert (batch["obs"][:, 0, 0] == batch["_episode"]).all()

    first, warm = cpu_seconds(epoch), statistics.median(cpu_seconds(epoch) for _ in range(5))
    adding = cpu_seconds(lambda: store.add_columns(lambda reward: {"p": reward}, inputs=["reward"], progress=False))
    assert (store.refresh().to_arrow()["p"].to_numpy() == np.arange(segments + REPEATS).repeat(4)).all()
    return {
        "`add` and `commit`": statistics.median(commits),
        "opening": opening,
        "the first epoch": first,
        "a later epoch": warm,
        "`add_columns`": adding,
        "`delete` and refresh": cpu_seconds(lambda: store.delete(7)),
    }


def measure(setup: Setup) -> Iterator[Figure]:
    writer.SEGMENT_BYTES = compaction._AUTOMATIC_BYTES = 1
    os.fsync = lambda descriptor: None
    few, many = (10, 100) if setup.is_quick else (1_000, 10_000)
    with tempfile.TemporaryDirectory() as folder:
        small, large = (times(Path(folder, str(segments)), segments) for segments in (few, many))
    for work, taken in large.items():
        if work == "opening":
            yield Figure(f"opening {many:,} segments", 1e3 * taken, "ms", target=500, at_most=True)
        else:
            yield Figure(f"{work}, {many:,} segments", 1e3 * taken, "ms", f"{few:,} segments", 1e3 * small[work])
