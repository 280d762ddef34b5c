"""Shuffled batches of points from clouds of changing size, beside a NumPy loop over arrays in RAM."""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import rolloutstore as rs
from benchmarks.data import Array
from benchmarks.suites import Figure, Setup, rates

BATCH, POINTS, STEPS = 64, 1024, 100


def numpy_loop(clouds: list[Array]) -> Iterator[Any]:
    random = np.random.default_rng(0)
    while True:
        batch = np.empty((BATCH, POINTS, 3), np.float32)
        for number, target in zip(random.integers(len(clouds), size=BATCH).tolist(), batch, strict=True):
            chosen = random.choice(len(clouds[number]), POINTS, replace=False, shuffle=False)
            clouds[number].take(chosen, axis=0, out=target, mode="clip")
        yield torch.from_numpy(batch)


def check(batch: dict[str, Any], clouds: list[Array]) -> None:
    for points, episode, start in zip(batch["points"].numpy(), batch["_episode"], batch["_start"], strict=True):
        served = set(map(bytes, points[0]))
        assert len(served) == POINTS and served <= set(map(bytes, clouds[episode * STEPS + start]))


def measure(setup: Setup) -> Iterator[Figure]:
    random = np.random.default_rng(0)
    sizes = random.integers(5_000, 20_001, size=STEPS * max(1, setup.scale.frame_bytes // 15_000_000))
    clouds = [random.random((size, 3), np.float32) for size in sizes]
    with tempfile.TemporaryDirectory() as folder:
        with rs.Writer(folder) as writer:
            for first in range(0, len(clouds), STEPS):
                writer.add({"points": clouds[first : first + STEPS]})
        windows = rs.Windows(rs.open(folder), fields=[rs.Field("points", items=POINTS)])
        batches = iter(rs.Loader(windows, BATCH, sampler=rs.Uniform()))
        ours, theirs = rates(setup, batches, numpy_loop(clouds))
        check(next(batches), clouds)
    yield Figure(
        f"{BATCH}×{POINTS:,} points from clouds of 5,000 to 20,000", ours, "batches/s", "NumPy", theirs, target=3
    )
