"""Shuffled windows of camera frames, beside LeRobot and its Lance back end, and DrQ's shift."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from benchmarks.cameras import data, ours
from benchmarks.cameras.trial import Job
from benchmarks.sets import ROOT
from benchmarks.suites import Figure, Setup
from rolloutstore.media.demux import open_video

# The frames of a window, and whether they are augmented.
WORKS = {"2 frames": (2, False), "augmented": (1, True), "16 frames": (16, False)}
PEERS = {"LeRobot": "lerobot", "LeRobot on Lance": "lance"}
# Times the better peer's speed, for small frames and for large ones. No other line may be slower than that peer.
TARGETS = {
    ("2 frames", "later epochs"): (10, 10),
    ("2 frames", "first epoch"): (2.5, 2.5),
    ("2 frames", "no cache"): (1.8, 1.8),  # as before there was a cache
    ("augmented", "later epochs"): (12, 12),
    ("augmented", "small `jpeg`, no cache"): (7, 12),
}
Lines = dict[str, dict[str, Any]]


class Peers:
    def __init__(self, prefix: Path) -> None:
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        decoder = {"LD_LIBRARY_PATH": str(prefix / "ffmpeg/lib")}  # where LeRobot's fastest one finds FFmpeg
        self._programs, self._options = (
            prefix / "bin",
            {"env": os.environ | offline | decoder, "cwd": ROOT, "text": True},
        )
        command = [self._programs / "python", "-m", "benchmarks.cameras.peers"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **self._options)

    def run(self, program: str, *arguments: object) -> None:
        subprocess.run([self._programs / program, *arguments], check=True, stdout=sys.stderr, **self._options)

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit("The peers failed."))


def in_a_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def busy_percent(seconds: float) -> float:
    """Of the CPUs' time, while this program waits."""

    def ticks() -> list[int]:
        return list(map(int, Path("/proc/stat").read_text().split()[1:9]))

    before = ticks()
    time.sleep(seconds)
    spent = [now - then for now, then in zip(ticks(), before, strict=True)]
    return 100 - 100 * (spent[3] + spent[4]) / sum(spent)


def medians(play: Callable[[], Lines], setup: Setup, busy: list[float]) -> Lines:
    """Each line's middle round. All rounds go to the log."""
    played = []
    for _ in range(setup.scale.rounds):
        busy.append(busy_percent(setup.scale.seconds / 2))
        played.append(play())
        print(f"  {busy[-1]:.0f}% busy before: {played[-1]}", file=sys.stderr)
    return {
        name: sorted((lines[name] for lines in played), key=itemgetter("rate"))[len(played) // 2] for name in played[0]
    }


def camera_round(job: Job, peers: Peers) -> Lines:
    """Every contender, one after the other."""
    lines = {name: peers.ask("best", asdict(job), layout) for name, layout in PEERS.items()}

    def add(names: list[str], trial: Callable[..., Any], *arguments: object) -> None:
        lines.update(zip(names, in_a_fresh_process(trial, job, *arguments), strict=True))

    add(["no cache"], ours.uncached, "kept")
    if job.is_augmented:
        add(["small `jpeg`, no cache"], ours.uncached, "small")
    for store in ("jpeg", "video") if job.frames == 2 else ():
        add([f"`{store}`, no cache"], ours.uncached, store)
    add(["first epoch", "later epochs"], ours.epochs, "kept", None)
    if job.frames == 2:
        quarter = lines["later epochs"]["cache_bytes"] // 4
        add(["a quarter cached, first epoch", "a quarter cached, later epochs"], ours.epochs, "kept", quarter)
    for line in lines.values():
        if saved := line.pop("saved", None):
            line["levels_off"] = peers.ask("levels_off", saved)
            os.unlink(saved)
    return lines


def prepared(footage: Path, setup: Setup, peers: Peers) -> tuple[Path, int, dict[str, Any]]:
    """The folder of the datasets, how many episodes each has, and what was measured while building them."""
    (height, width), episodes = open_video(footage).shape[1:3], 2 if setup.is_quick else 16
    folder = setup.folder("cameras") / f"{height}x{width}-{footage.stat().st_size}"
    return folder, episodes, data.prepared(footage, folder, episodes, peers.run)


def of_footage(footage: Path, setup: Setup, peers: Peers, busy: list[float]) -> Iterator[Figure]:
    (height, width), (folder, episodes, facts) = open_video(footage).shape[1:3], prepared(footage, setup, peers)
    size = f"{height}×{width}"
    for work, options in WORKS.items():
        print(f"{size}, {work}", file=sys.stderr)
        job = Job(str(folder), episodes, facts["length"], *options, 2 * setup.scale.seconds)
        lines = medians(partial(camera_round, job, peers), setup, busy)
        theirs, peer = max((lines.pop(name)["rate"], name) for name in PEERS)
        for name, line in lines.items():
            target = TARGETS.get((work, name), (1, 1))[width > data.SMALL_WIDTH]
            yield Figure(f"{size}, {work}: {name}", line["rate"], "windows/s", peer, theirs, target)
        if job.is_augmented:
            off = max(line["levels_off"] for line in lines.values())
            yield Figure(f"{size}, {work}: mean distance from torchvision", off, "levels", target=2, at_most=True)
        elif job.frames == 2:
            line = lines["later epochs"]
            yield Figure(f"{size}, {work}: the cache", line["cache_bytes"] / 1e6, "MB")
            yield Figure(f"{size}, {work}: private memory gained", line["private_mb"] - line["idle_private_mb"], "MB")
    sizes = facts["frame_bytes"]
    yield Figure(f"{size}: a frame, kept", sizes["kept"], "bytes", "LeRobot", sizes["lerobot"], 1.15, at_most=True)
    for codec, psnr in facts["psnr"].items():
        yield Figure(
            f"{size}: a frame as `{codec}`, PSNR {psnr} dB", sizes[codec], "bytes", "LeRobot", sizes["lerobot"]
        )
    yield Figure(f"{size}: converting, in CPU time", facts["times_real_time"], "times real time", target=10)


def measure(setup: Setup) -> Iterator[Figure]:
    multiprocessing.set_forkserver_preload(["torch", "benchmarks.cameras.ours"])
    busy: list[float] = []
    if setup.videos and setup.lerobot:
        peers = Peers(setup.lerobot)
        with peers.process:
            print(peers.ask("versions"), file=sys.stderr)
            for footage in setup.videos:
                yield from of_footage(footage, setup, peers, busy)
    if setup.videos:
        episodes = 100 if setup.is_quick else 10_000
        growth = in_a_fresh_process(
            ours.memory_growth, data.many_episodes(setup.videos[0], setup.folder("cameras"), episodes)
        )
        yield Figure(f"private memory gained after the first tenth of {episodes:,} episodes", growth, "MB")
    store = data.for_drq(setup.recorded("dmcontrol"), setup.folder("cameras") / "drq", setup.scale.frame_bytes)
    trial = partial(in_a_fresh_process, ours.drq, store, 2 * setup.scale.seconds)
    drq = medians(lambda: {"plain": trial(0), "shifted": trial(ours.DRQ_SHIFT)}, setup, busy)
    yield Figure("DrQ, `shift=4`", drq["shifted"]["rate"], "stacks/s", "no shift", drq["plain"]["rate"], 0.7)
    yield Figure("other programs before a round, at most", max(busy), "% of the CPUs")
