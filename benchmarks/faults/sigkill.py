"""Kills concurrent writers with SIGKILL, and checks that no acknowledged commit is lost and none is partial.

One more victim compacts and adds a column all the while, and this process reads.

    python benchmarks/faults/sigkill.py --kills 500
"""

import argparse
import itertools
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rolloutstore as rs
from rolloutstore.format.manifest import read_manifest
from rolloutstore.writing import compaction, garbage

CONTEXT = multiprocessing.get_context("fork")


def episodes_in(commit: int) -> int:
    return 1 + commit % 3


def rows_of(life: int, commit: int, part: int) -> dict[str, NDArray[Any]]:
    rng = np.random.default_rng([life, commit, part])
    steps = int(rng.integers(1, 40))
    return {"obs": rng.integers(0, 256, (steps + 1, 64), np.uint8).repeat(32, axis=1), "reward": rng.random(steps)}


def write(path: Path, life: int, acknowledged: Any, committing: Any) -> None:
    with rs.Writer(path) as writer:
        for commit in itertools.count():
            for part in range(episodes_in(commit)):
                writer.add(rows_of(life, commit, part), meta={"life": life, "commit": commit, "part": part})
            committing[life] = True
            writer.commit()
            acknowledged[life], committing[life] = commit + 1, False


def maintain(path: Path, *_: Any) -> None:
    while True:
        rs.wait_for(path).add_columns(lambda obs: {"sum": obs.sum(axis=1)}, inputs=["obs"], progress=False)
        compaction.compact(path)


def check(episode: rs.Episode) -> tuple[int, int, int]:
    key = episode.meta["life"], episode.meta["commit"], episode.meta["part"]
    expected = rows_of(*key)
    expected["sum"] = expected["obs"].sum(axis=1)
    if not all(np.array_equal(episode[name], expected[name]) for name in {"obs", "reward", *episode.keys()}):
        raise SystemExit(f"FAIL: episode {episode.id} has wrong rows")
    return key


def wait_for_commits(acknowledged: Any, count: int) -> None:
    """Or on a busy machine most writers would die before they had anything to lose."""
    wanted, deadline = sum(acknowledged) + count, time.monotonic() + 120
    while sum(acknowledged) < wanted:
        if time.monotonic() > deadline:
            raise SystemExit("FAIL: the writers hang")
        time.sleep(0.005)


def kill(path: Path, kills: int, writers: int, rng: random.Random) -> tuple[list[int], int, int]:
    """Returns the commits acknowledged by each life, the kills inside commit(), and those of the maintainer."""
    acknowledged, committing = (CONTEXT.RawArray("q", 2 * (kills + writers) + 100) for _ in range(2))
    lives = itertools.count()

    def start(place: int) -> Any:
        process = CONTEXT.Process(
            target=write if place else maintain, args=(path, next(lives), acknowledged, committing)
        )
        process.start()
        return process

    def stop(process: Any) -> None:
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise SystemExit("FAIL: a process died of an error of its own")

    running, maintainer_kills = [start(place) for place in range(1 + writers)], 0
    try:
        store = rs.wait_for(path, timeout=60)
        for _ in range(kills - writers):
            wait_for_commits(acknowledged, 4)
            time.sleep(rng.uniform(0, 0.03))
            for place in [rng.randint(1, writers)] + [0] * (rng.random() < 0.1):
                stop(running[place])
                running[place] = start(place)
                maintainer_kills += not place
            check(store[rng.randrange(len(store))])  # through a snapshot whose files may be gone
            store = store.refresh() if rng.random() < 0.1 else store
        for process in running:
            stop(process)
    finally:
        for process in running:
            process.kill()
    return list(acknowledged), sum(committing), maintainer_kills + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=500, help="of writers")
    parser.add_argument("--writers", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # So that deleting, too, races with everything else.
    garbage.GRACE_SECONDS = garbage.COLLECT_EVERY_SECONDS = 0.2
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "replay.rollouts")
        acknowledged, inside, others = kill(path, options.kills, options.writers, random.Random(options.seed))
        store = rs.open(path)
        store.verify()
        keys = [check(episode) for episode in store]
        found = Counter(key[:2] for key in keys)
        promised = {(life, commit) for life, count in enumerate(acknowledged) for commit in range(count)}
        garbage.collect(path, 0)
        faults = {
            "acknowledged commits lost": len(promised - found.keys()),
            "partial commits": sum(count != episodes_in(commit) for (_, commit), count in found.items()),
            "episodes stored twice": len(keys) - len(set(keys)),
            "files left after collection": len([*garbage.unnamed(path, read_manifest(path)), *path.glob("tmp/*")]),
        }
    print(f"{options.kills} kills of writers, {inside} of them inside commit(), and {others} of the compactor")
    print(f"{len(promised)} commits acknowledged, {len(found.keys() - promised)} more stored, {len(keys)} episodes")
    print(", ".join(f"{count} {fault}" for fault, count in faults.items()))
    if any(faults.values()) or not promised:
        raise SystemExit("FAIL")
    print("PASS")


if __name__ == "__main__":
    main()
