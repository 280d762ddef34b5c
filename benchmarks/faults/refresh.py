"""Times a commit and the refresh after it, in stores of growing size.

python benchmarks/faults/refresh.py
"""

import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import rolloutstore as rs

EPISODE = {"obs": np.zeros((101, 4), np.float32), "reward": np.zeros(100, np.float32)}
REPEATS = 40


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return 1e3 * (time.perf_counter() - began)


def act(path: Path, pipe: Any) -> None:
    """In another process, as an actor is: it commits as many episodes as it is asked to."""
    with rs.Writer(path) as writer:
        while count := pipe.recv():
            for _ in range(count):
                writer.add(EPISODE)
            pipe.send(milliseconds(writer.commit))


def main() -> None:
    print("| Episodes | Commit | `store.refresh()`, nothing new | one new episode | `loader.refresh()`, one new |")
    print("|---:|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        path, (pipe, other_end) = Path(folder, "replay.rollouts"), multiprocessing.Pipe()
        actor = multiprocessing.Process(target=act, args=(path, other_end), daemon=True)
        actor.start()

        def commit(count: int) -> float:
            pipe.send(count)
            return float(pipe.recv())

        for episodes in (1_000, 10_000, 100_000):
            commit(episodes - len(rs.wait_for(path, episodes=0, steps=0)))
            store, commits, idle, busy, loading = rs.open(path), [], [], [], []
            for _ in range(REPEATS):
                idle.append(milliseconds(store.refresh))
                commits.append(commit(1))
                busy.append(milliseconds(store.refresh))
                store = store.refresh()
            loader = rs.Loader(rs.Windows(store, 20, stride=10), 32, sampler=rs.Prioritized(0.9, 0.6))
            for _ in range(REPEATS):
                commit(1)
                loading.append(milliseconds(loader.refresh))
            cells = (f"{statistics.median(times):.2f} ms" for times in (commits, idle, busy, loading))
            print(f"| {episodes:,} | {' | '.join(cells)} |")
        pipe.send(0)
        actor.join()


if __name__ == "__main__":
    main()
