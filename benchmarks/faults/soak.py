"""Eight actors commit single episodes while a prioritized learner reads, with at most 1,024 open files.

It prints a Markdown table, and whether each figure stayed level. It reads /proc, so it needs Linux.

    python benchmarks/faults/soak.py                # ten minutes
    python benchmarks/faults/soak.py --seconds 60   # the capacity, the grace period and a "minute" shrink alike
"""

import argparse
import importlib
import multiprocessing
import os
import re
import resource
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import rolloutstore as rs
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.manifest import read_manifest
from rolloutstore.writing import garbage

ACTORS = 8
STEPS_PER_SECOND = 250  # of each actor
REFRESH_SECONDS = 0.5
STAMPS = 1024  # more than an episode's steps
Log = dict[str, list[tuple[float, float]]]  # each figure's times and values


class Figure(NamedTuple):
    title: str
    series: str
    percentile: float | None = None  # the mean by default
    most: float | None = None  # the last minute's ratio to the baseline
    least: float | None = None
    settles: bool = True  # only after the first evicted files have been deleted


FIGURES = [
    Figure("Windows read per second", "rate", least=0.8, settles=False),
    Figure("Learner's CPU time, % of a core", "cpu", settles=False),  # falls if other programs take the machine
    Figure("Segments", "segments", most=1.25),
    Figure("Disk use with retired files, MB", "disk", most=1.25),
    Figure("Learner's heap, MB", "heap", most=1.1),
    Figure("Files that the learner has mapped", "maps", most=1.25),
    Figure("Learner's open files", "files", most=1.25),
    Figure("An actor's heap, MB", "actor heaps", most=1.25),  # steps up at each actor's first merges
    Figure("Commit, median, ms", "commit", 50, most=1.5),
    Figure("Commit, mean with merges, ms", "commit", most=1.5),
    Figure("Commit, 99th percentile, ms", "commit", 99),
    Figure("`loader.refresh()`, median, ms", "refresh", 50, most=1.5),
]


def act(path: Path, number: int, capacity: int, go: Any, stop: Any, results: Any) -> None:
    rng, commits = np.random.default_rng(number), []
    scenery = rng.integers(0, 256, (60, 12), np.uint8).repeat(7, axis=0).repeat(7, axis=1)
    with rs.Writer(path, capacity=capacity) as writer:
        go.wait()
        due = time.monotonic()
        while not stop.wait(max(0, due - time.monotonic())):
            steps = int(rng.integers(50, 250))
            obs = np.stack([scenery[t : t + 84] for t in range(steps + 1)])
            stamps = rng.integers(1 << 40) * STAMPS + np.arange(steps + 1)
            obs[:, 0, :8] = stamps.view(np.uint8).reshape(-1, 8)
            writer.add({"obs": obs, "stamp": stamps[:-1], "reward": rng.random(steps, np.float32)})
            began = time.monotonic()
            writer.commit()
            commits.append((began, 1e3 * (time.monotonic() - began)))
            due += steps / STEPS_PER_SECOND
    results.put(commits)


def heap(pid: int | None) -> float:
    """Anonymous memory: mapped pages of the store belong to the page cache."""
    return int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1e3


def check(batch: dict[str, Any]) -> None:
    stamps, steps = batch["stamp"].numpy(), batch["_start"].numpy()[:, None] + np.arange(batch["stamp"].shape[1])
    in_frames = batch["obs"].numpy()[:, :, 0, :8].copy().view(np.int64)[..., 0]
    if not (np.array_equal(stamps, in_frames) and np.array_equal(stamps % STAMPS, steps)):
        raise SystemExit("FAIL: a batch has wrong rows")


def learn(path: Path, seconds: float, actors: list[Any]) -> tuple[Log, float]:
    """Returns what was measured, and when the first episode was seen to have left."""
    windows = rs.Windows(rs.wait_for(path, timeout=60), length=30, burn_in=10, stride=10)
    sampler, rng = rs.Prioritized(0.9, 0.6), np.random.default_rng(0)
    loader = rs.Loader(windows, 32, sampler=sampler)
    log: Log = defaultdict(list)
    since, used = time.monotonic(), time.process_time()
    end, full, read = since + seconds, np.inf, 0
    for batch in loader:
        check(batch)
        sampler.update(batch, rng.random(32) + 0.1)
        read, now = read + 32, time.monotonic()
        if now - since >= REFRESH_SECONDS:
            loader.refresh()
            refreshed = time.monotonic()
            if not all(actor.is_alive() for actor in actors):
                raise SystemExit("FAIL: an actor died")
            full = min(full, now) if loader.windows.store[0].id else full
            sample = {
                "rate": read / (refreshed - since),
                "cpu": 100 * (time.process_time() - used) / (refreshed - since),
                "refresh": 1e3 * (refreshed - now),
                "segments": len(read_manifest(path).segments),
                "heap": heap(os.getpid()),
                "actor heaps": sum(heap(actor.pid) for actor in actors) / ACTORS,
                "maps": Path("/proc/self/maps").read_text().count(path.name),
                "files": len(os.listdir("/proc/self/fd")),
            }
            if len(log["rate"]) % max(1, round(seconds / 100)) == 0:
                sample["disk"] = folder_bytes(path, allocated=True) / 1e6
            for name, value in sample.items():
                log[name].append((now, value))
            since, used, read = time.monotonic(), time.process_time(), 0
            if now >= end:
                break
    return log, full


def report(log: Log, full: float, minute: float) -> bool:
    end = log["rate"][-1][0]
    starts = [full, full + garbage.GRACE_SECONDS + garbage.COLLECT_EVERY_SECONDS, end - minute]
    print("| | First minute at capacity | Once deletion has begun | Last minute | Ratio | Limit | |")
    print("|---|---:|---:|---:|---:|---:|---|")
    passed = starts[1] + minute <= starts[2]
    for figure in FIGURES:
        times, values = np.array(log[figure.series]).T
        spans = [values[(start <= times) & (times <= start + minute)] for start in starts]
        first, settled, last = (
            np.nan if not len(v) else v.mean() if figure.percentile is None else np.percentile(v, figure.percentile)
            for v in spans
        )
        ratio = last / (settled if figure.settles else first)
        limit = f"≤ {figure.most}" if figure.most else f"≥ {figure.least}" if figure.least else ""
        holds = not limit or bool((figure.least or 0) <= ratio <= (figure.most or np.inf))
        verdict = limit and ("PASS" if holds else "FAIL")
        print(f"| {figure.title} | {first:,.1f} | {settled:,.1f} | {last:,.1f} | {ratio:.2f} | {limit} | {verdict} |")
        passed &= holds
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    minute = seconds / 10
    capacity = round(ACTORS * STEPS_PER_SECOND * minute)
    shrunk = min(1, max(0.1, minute / 60))  # the grace period must outlast the learner's pauses
    garbage.GRACE_SECONDS *= shrunk
    garbage.COLLECT_EVERY_SECONDS *= shrunk
    context = multiprocessing.get_context("fork")
    go, stop, results = context.Event(), context.Event(), context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replay.rollouts")
        actors = [context.Process(target=act, args=(path, n, capacity, go, stop, results)) for n in range(ACTORS)]
        for actor in actors:
            actor.start()
        try:
            importlib.import_module("torch")  # after the forks, so that the actors lack it, and before they start
            go.set()
            log, full = learn(path, seconds, actors)
            stop.set()
            log["commit"] = [commit for _ in actors for commit in results.get(timeout=60)]
        finally:
            for actor in actors:
                actor.kill()
                actor.join()
        store = rs.open(path)
        store.verify()
        if store[-1].id + 1 != len(log["commit"]) or store.num_steps > capacity:
            raise SystemExit("FAIL: the store's episodes are not the last ones committed")
    passed = report(log, full, minute)
    print(f"\n{len(log['commit']):,} commits in {seconds:g} s at a capacity of {capacity:,} steps; no wrong row.")
    print("PASS" if passed else "FAIL")
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
