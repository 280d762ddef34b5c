"""Quantiles of relative action chunks, beside `np.quantile` of the same rows in RAM."""

import statistics
import tempfile
import tracemalloc
from collections.abc import Iterator

import numpy as np

import rolloutstore as rs
from benchmarks.suites import Figure, Setup, seconds

STEPS, CHUNK, WIDTH, JOINTS = 400, 50, 14, 12
SHARES = (0.01, 0.99)


def measure(setup: Setup) -> Iterator[Figure]:
    random = np.random.default_rng(0)
    states = random.standard_normal((setup.scale.episodes // 2, STEPS, WIDTH), np.float32).cumsum(axis=1)
    actions = states + random.standard_normal(states.shape, np.float32)
    is_joint = np.arange(WIDTH) < JOINTS
    rows = np.concatenate(
        [(actions[:, k:] - states[:, : STEPS - k] * is_joint).reshape(-1, WIDTH) for k in range(CHUNK)]
    )
    with tempfile.TemporaryDirectory() as folder:
        with rs.Writer(folder) as writer:
            for state, action in zip(states, actions, strict=True):
                writer.add({"state": state, "action": action})
        field = rs.Relative("action", to="state", elements=range(JOINTS), fill="edge")
        windows = rs.Windows(rs.open(folder), CHUNK, pad=True, fields={"action": field})

        def ours() -> rs.Stats:
            return windows.stats("action", quantiles=SHARES)

        sides = (ours, lambda: np.quantile(rows, SHARES, axis=0))
        turns = [list(map(seconds, sides)) for _ in range(setup.scale.rounds)]
        tracemalloc.start()
        stats, peak = ours(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    for share in SHARES:
        found, error = stats.quantiles[share], stats.rank_error + 2 / len(rows)
        assert (rows < found).mean(axis=0).max() - error <= share <= (rows <= found).mean(axis=0).min() + error
    time, numpy_time = map(statistics.median, zip(*turns, strict=True))
    work = f"two quantiles over {len(windows):,} chunks of {CHUNK}×{WIDTH}"
    yield Figure(work, time, "s", "`np.quantile` in RAM", numpy_time, target=1.4, at_most=True)
    yield Figure("its peak memory", peak / 1e6, "MB", "the rows alone", rows.nbytes / 1e6)
