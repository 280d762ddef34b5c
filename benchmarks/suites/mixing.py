"""A Mix of ten stores beside one store, and Goal beside NumPy in RAM."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rolloutstore as rs
from benchmarks.data import load_npz
from benchmarks.suites import Figure, Setup, rates
from rolloutstore.platform import usable_cores

Episode = dict[str, Any]
Batches = Iterator[dict[str, Any]]
SOURCES, DISCOUNT, GOAL_BATCH = 10, 0.99, 1024
GOALS = {"value_goal": (0.2, 0.5, 0.3, DISCOUNT), "actor_goal": (0.0, 1.0, 0.0, None)}  # OGBench's usual ones


def vector_episodes(count: int) -> list[Episode]:
    """Shaped like OGBench's antmaze."""
    random = np.random.default_rng(0)
    shapes = {"obs": (1001, 29), "action": (1000, 8), "reward": (1000,)}
    return [{name: random.random(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)]


def frame_episodes(folder: Path) -> list[Episode]:
    """Each source gets every file, so that ten of them outgrow the CPU's caches."""
    frames = [load_npz(file)["obs"] for file in sorted(folder.glob("*.npz"))[:6]]
    episodes = [{"obs": obs, "action": np.zeros((len(obs), 3), np.float32)} for obs in frames]
    return [episode for episode in episodes for _ in range(SOURCES)]


def stored(path: Path, episodes: list[Episode], codec: str) -> rs.Store:
    with rs.Writer(path, codec=codec) as writer:
        for episode in episodes:
            writer.add(episode)
    return rs.open(path)


def checked(loader: rs.Loader, episodes: list[Episode], length: int) -> Batches:
    while True:
        for number, batch in enumerate(loader):
            if number == 20:
                numbers = batch["_episode"] * SOURCES + batch["_source"] if "_source" in batch else batch["_episode"]
                for rows, episode, start in zip(batch["obs"], numbers.tolist(), batch["_start"].tolist(), strict=True):
                    assert np.array_equal(rows, episodes[episode]["obs"][start : start + length])
            yield batch


def numpy_goals(episodes: list[Episode], threads: int) -> Batches:
    """Flat arrays in RAM, with each row's last row worked out beforehand."""
    obs = np.concatenate([episode["obs"] for episode in episodes])
    action = np.concatenate([episode["action"] for episode in episodes])
    lengths = np.array([len(episode["action"]) for episode in episodes])
    rows = np.arange(len(action)) + np.repeat(np.arange(len(lengths)), lengths)
    lasts = np.repeat(np.cumsum(lengths + 1) - 1, lengths)

    def batch(random: np.random.Generator) -> dict[str, Any]:
        steps = random.integers(len(rows), size=GOAL_BATCH)
        now, last = rows.take(steps), lasts.take(steps)
        arrays = {"obs": obs.take(now, 0), "next": obs.take(now + 1, 0), "action": action.take(steps, 0)}
        for name, (current, _, anywhere, discount) in GOALS.items():
            ahead = (
                random.geometric(1 - discount, GOAL_BATCH) if discount else 1 + random.random(GOAL_BATCH) * (last - now)
            )
            goals = np.minimum(now + ahead.astype(np.int64, copy=False), last)
            if current or anywhere:
                kinds = random.random(GOAL_BATCH)
                goals = np.where(kinds < anywhere, rows.take(random.integers(len(rows), size=GOAL_BATCH)), goals)
                goals = np.where(kinds >= 1 - current, now, goals)
            arrays |= {name: obs.take(goals, 0), f"{name}/reached": goals == now}
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    randoms = np.random.default_rng(0).spawn(threads)
    with ThreadPoolExecutor(threads) as pool:
        while True:
            if threads == 1:
                yield batch(randoms[0])
            else:
                for some in pool.map(lambda random: [batch(random) for _ in range(16)], randoms):
                    yield from some


def measure(setup: Setup) -> Iterator[Figure]:
    vectors, frames = vector_episodes(setup.scale.episodes // 2), frame_episodes(setup.recorded("carracing"))
    sets = {
        "vectors": (vectors, "auto", [(256, 1), (64, 32)]),
        "`lz4` frames": (frames, "lz4", [(16, 33)]),
        "`keyframe` frames": (frames, "keyframe", [(16, 33), (256, 1)]),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, (episodes, codec, shapes) in sets.items():
            whole = stored(Path(scratch, codec), episodes, codec)
            parts = [stored(Path(scratch, f"{codec}{part}"), episodes[part::SOURCES], codec) for part in range(SOURCES)]
            for size, length in shapes:
                mix = rs.Mix({str(number): rs.Windows(part, length) for number, part in enumerate(parts)})
                loaders = (rs.Loader(each, size, drop_last=True) for each in (mix, rs.Windows(whole, length)))
                ours, one = rates(setup, *(checked(loader, episodes, length) for loader in loaders))
                yield Figure(
                    f"a Mix of ten stores of {name}, {size}×{length}", ours, "batches/s", "one store", one, 0.8
                )
        fields: dict[str, Any] = {"obs": "obs", "next": rs.Next("obs"), "action": "action"}
        for name, (current, future, anywhere, discount) in GOALS.items():
            fields[name] = rs.Goal("obs", current=current, future=future, random=anywhere, discount=discount)
        loader = rs.Loader(rs.Windows(rs.open(Path(scratch, "auto")), fields=fields), GOAL_BATCH, sampler=rs.Uniform())
        peers = (numpy_goals(vectors, threads) for threads in {1, usable_cores()})
        ours, *theirs = rates(setup, checked(loader, vectors, 1), *peers)
        yield Figure(f"transitions with two goals, {GOAL_BATCH}×1", ours, "batches/s", "NumPy in RAM", max(theirs), 1)
