"""Benchmarks that have a method of their own. Each is a module with `measure(setup)`, which yields figures."""

import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.sets import QUICK, ROOT, DataSets, Scale

SUITES = ("cameras", "trainer", "mixing", "chunks", "points", "depth", "bags", "remote", "growth", "refresh")


@dataclass(frozen=True)
class Setup:
    scale: Scale
    cache: Path
    frames: Path | None
    videos: Sequence[Path]
    lerobot: Path | None = None  # its environment

    @property
    def is_quick(self) -> bool:
        return self.scale == QUICK

    def folder(self, name: str) -> Path:
        """For data that later runs use again."""
        folder = self.cache / self.scale.name / name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def recorded(self, name: str) -> Path:
        return DataSets(self.scale, self.frames, self.cache).recorded(name)


@dataclass(frozen=True)
class Figure:
    """One line of a table. The target is for the ratio to the peer, or without a peer for the figure itself."""

    work: str
    ours: float
    unit: str
    peer: str = ""
    theirs: float | None = None
    target: float | None = None
    at_most: bool = False

    @property
    def value(self) -> float:
        return self.ours if self.theirs is None else self.ours / self.theirs


def run(name: str, setup: Setup) -> list[Figure] | None:
    """In a process of its own, which starts with no threads and no caches. None if it failed."""
    file = setup.folder("suites") / f"{name}.pickle"
    file.write_bytes(pickle.dumps(setup))
    done = subprocess.run([sys.executable, "-m", "benchmarks.suites", name, file], cwd=ROOT)
    return None if done.returncode else pickle.loads(file.read_bytes())


def seconds(action: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    action()
    return clock() - began


def rates(setup: Setup, *contenders: Iterator[Any]) -> list[float]:
    """Batches a second. The contenders take turns: one to warm up, and then the median of five."""

    def rate(batches: Iterator[Any]) -> float:
        began, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < 0.6 * setup.scale.seconds:
            for _ in range(16):
                next(batches)
            count += 16
        return count / elapsed

    turns = [list(map(rate, contenders)) for _ in range(6)][1:]
    return [statistics.median(each) for each in zip(*turns, strict=True)]
