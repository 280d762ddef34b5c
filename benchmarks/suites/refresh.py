"""A commit and the refresh after it, in stores of growing size."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rolloutstore as rs
from benchmarks.suites import Figure, Setup, seconds

EPISODE = {"obs": np.zeros((101, 4), np.float32), "reward": np.zeros(100, np.float32)}
REPEATS = 40


def act(path: Path, pipe: Any) -> None:
    """In another process, as an actor is: it commits as many episodes as it is asked to."""
    with rs.Writer(path) as writer:
        while count := pipe.recv():
            for _ in range(count):
                writer.add(EPISODE)
            writer.commit()
            pipe.send(None)


def measure(setup: Setup) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path, (pipe, other_end) = Path(folder, "replay.rollouts"), multiprocessing.Pipe()
        actor = multiprocessing.Process(target=act, args=(path, other_end), daemon=True)
        actor.start()

        def commit(count: int) -> None:
            pipe.send(count)
            pipe.recv()

        for episodes in (100,) if setup.is_quick else (1_000, 100_000):
            commit(episodes - len(rs.wait_for(path, episodes=0, steps=0)))
            store, idle, busy, loading = rs.open(path), [], [], []
            for _ in range(REPEATS):
                idle.append(seconds(store.refresh))
                commit(1)
                busy.append(seconds(store.refresh))
                store = store.refresh()
            loader = rs.Loader(rs.Windows(store, 20, stride=10), 32, sampler=rs.Prioritized(0.9, 0.6))
            for _ in range(REPEATS):
                commit(1)
                loading.append(seconds(loader.refresh))
            cases = {
                "`store.refresh()`, nothing new": idle,
                "`store.refresh()`, one new episode": busy,
                "`loader.refresh()`, one new episode": loading,
            }
            for work, times in cases.items():
                yield Figure(f"{episodes:,} episodes: {work}", 1e3 * statistics.median(times), "ms")
        pipe.send(0)
        actor.join()
