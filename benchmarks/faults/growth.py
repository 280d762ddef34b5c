"""Times what must not slow down as a store grows, at 1,000 and 10,000 segments.

python benchmarks/faults/growth.py [SEGMENTS ...]

A full segment holds 128 MiB or more, so 10,000 are over a terabyte. Here the size limits are shrunk until one tiny
episode fills a segment, which leaves the work for each segment as it is. Times are CPU time, without fsync.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rolloutstore as rs
from rolloutstore.format import manifest
from rolloutstore.writing import compaction, writer

REPEATS = 40


def seconds(action: Callable[[], object]) -> float:
    began = time.process_time()
    action()
    return time.process_time() - began


def episode(number: int) -> dict[str, np.ndarray]:
    return {"obs": np.full((4, 256), number, np.int32), "reward": np.full(4, number)}


def measure(path: Path, segments: int) -> dict[str, str]:
    with rs.Writer(path) as actor:
        for number in range(segments):
            actor.add(episode(number))
        actor.commit()
        numbers = iter(range(segments, segments + REPEATS))
        commits = [seconds(lambda: (actor.add(episode(next(numbers))), actor.commit())) for _ in range(REPEATS)]
    manifest._remembered.clear()
    opening, store = seconds(lambda: rs.open(path)), rs.open(path)
    loader = rs.Loader(rs.Windows(store, 2), 256, output="numpy")

    def epoch() -> None:
        for batch in loader:
            assert (batch["obs"][:, 0, 0] == batch["_episode"]).all()

    first, warm = seconds(epoch), statistics.median(seconds(epoch) for _ in range(5))
    adding = seconds(lambda: store.add_columns(lambda reward: {"p": reward}, inputs=["reward"], progress=False))
    assert (store.refresh().to_arrow()["p"].to_numpy() == np.arange(segments + REPEATS).repeat(4)).all()
    return {
        "add and commit, median": f"{1e3 * statistics.median(commits):.1f} ms",
        "open": f"{opening:.2f} s",
        "first epoch": f"{first:.2f} s",
        "later epoch": f"{warm:.3f} s",
        "`add_columns`": f"{adding:.1f} s",
        "`delete` and refresh": f"{seconds(lambda: store.delete(7)):.2f} s",
    }


def main() -> None:
    writer.SEGMENT_BYTES = compaction._AUTOMATIC_BYTES = 1
    os.fsync = lambda descriptor: None
    for row, segments in enumerate(map(int, sys.argv[1:] or (1_000, 10_000))):
        with tempfile.TemporaryDirectory() as folder:
            cells = measure(Path(folder, "store"), segments)
        if not row:
            print(f"| segments | {' | '.join(cells)} |\n|{'---:|' * (len(cells) + 1)}")
        print(f"| {segments:,} | {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
