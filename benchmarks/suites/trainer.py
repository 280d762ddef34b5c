"""LeRobot's own dataset class and a DataLoader, over rolloutstore's reader and over the stock one."""

import sys
from collections.abc import Iterator
from dataclasses import asdict
from operator import itemgetter

from benchmarks.cameras.trial import Job
from benchmarks.suites import Figure, Setup
from benchmarks.suites.cameras import Lines, Peers, medians, prepared
from rolloutstore.media.demux import open_video
from rolloutstore.platform import usable_cores

WORKS = {"1 frame": 1, "2 frames": 2}
TARGETS = {"first epoch": 1.5, "later epochs": 5}
_STOCK, _EPISODES = "stock", 4


def _round(job: Job, peers: Peers, ours: set[int], theirs: set[int]) -> Lines:
    """Each line at the best of these counts of workers."""
    tried = {_STOCK: [peers.ask("stock_epoch", asdict(job), workers) for workers in theirs]}
    epochs = [peers.ask("our_epochs", asdict(job), workers) for workers in ours]
    tried |= dict(zip(TARGETS, zip(*epochs, strict=True), strict=True))
    print(f"  {tried}", file=sys.stderr)
    return {name: max(lines, key=itemgetter("rate")) for name, lines in tried.items()}


def _lines(job: Job, setup: Setup, peers: Peers, busy: list[float]) -> Lines:
    """The first round tries each count of workers, and the others use the best."""
    counts = [{0, usable_cores(), 2 * usable_cores()}] * 2

    def play() -> Lines:
        lines = _round(job, peers, *counts)
        counts[:] = {lines[name]["workers"] for name in TARGETS}, {lines[_STOCK]["workers"]}
        return lines

    return medians(play, setup, busy)


def measure(setup: Setup) -> Iterator[Figure]:
    if not (setup.videos and setup.lerobot):
        return
    busy: list[float] = []
    peers = Peers(setup.lerobot)
    with peers.process:
        for footage in setup.videos:
            (height, width), (folder, episodes, facts) = open_video(footage).shape[1:3], prepared(footage, setup, peers)
            for work, frames in WORKS.items():
                job = Job(str(folder), min(episodes, _EPISODES), facts["length"], frames, False, setup.scale.seconds)
                lines = _lines(job, setup, peers, busy)
                stock = lines.pop(_STOCK)
                for name, line in lines.items():
                    title = f"{height}×{width}, {work}: {name}, {line['workers']} workers"
                    peer = f"stock reader, {stock['workers']} workers"
                    yield Figure(title, line["rate"], "items/s", peer, stock["rate"], TARGETS[name])
    yield Figure("other programs before a round, at most", max(busy), "% of the CPUs")
