"""Records random-policy episodes, one npz each: `python -m benchmarks.record NAME FOLDER full|quick`."""

import ctypes.util
import itertools
import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import CORES

Steps = Iterator[tuple[Any, Any, float, bool]]  # observation, action, reward, terminal


def carracing(number: int, random: np.random.Generator) -> Steps:
    import gymnasium

    env = gymnasium.make("CarRacing-v3")
    env.reset(seed=number)
    low, high = env.action_space.low, env.action_space.high
    action, is_over = random.uniform(low, high), False
    while not is_over:
        # Brown noise, as in the World Models paper: with white noise the car barely moves.
        action = np.clip(action + random.normal(0, (1 / 50) ** 0.5, 3), low, high).astype(np.float32)
        frame, reward, terminated, truncated, _ = env.step(action)
        is_over = terminated or truncated
        yield frame, action, reward, terminated


def atari(number: int, random: np.random.Generator) -> Steps:
    import ale_py
    import gymnasium

    gymnasium.register_envs(ale_py)
    game = ("MsPacman", "Breakout", "Seaquest", "Qbert")[number % 4]
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1), screen_size=84)
    env.reset(seed=number)
    is_over = False
    while not is_over:
        action = random.integers(env.action_space.n)
        frame, reward, terminated, truncated, _ = env.step(action)
        is_over = terminated or truncated
        yield frame, action, reward, terminated


def dmcontrol(number: int, random: np.random.Generator) -> Steps:
    if os.environ.setdefault("MUJOCO_GL", "osmesa") == "osmesa" and not ctypes.util.find_library("OSMesa"):
        raise OSError("OSMesa is missing. Install it (apt-get install libosmesa6), or set MUJOCO_GL=egl.")
    from dm_control import suite

    env = suite.load(*(("walker", "walk"), ("cheetah", "run"))[number % 2], task_kwargs={"random": number})
    step, limits = env.reset(), env.action_spec()
    try:
        while not step.last():
            action = random.uniform(limits.minimum, limits.maximum).astype(np.float32)
            reward = env.step(action).reward  # each action is held for two steps, as in Dreamer
            step = env.step(action)
            yield env.physics.render(64, 64, camera_id=0).copy(), action, reward + step.reward, False
    finally:
        env.physics.free()


def crafter(number: int, random: np.random.Generator) -> Steps:
    from crafter import Env

    env, is_over = Env(seed=number), False
    env.reset()
    while not is_over:
        action = random.integers(env.action_space.n)
        frame, reward, is_over, _ = env.step(action)
        yield frame, action, reward, is_over


def photo(number: int, random: np.random.Generator) -> Steps:
    """Not a simulator: a camera pans over a scene with a photograph's 1/f spectrum, and adds sensor noise."""
    frequency = np.hypot(np.fft.fftfreq(720)[:, None], np.fft.rfftfreq(960)).clip(1 / 960)
    layers = np.fft.irfft2(np.fft.rfft2(random.standard_normal((4, 720, 960))) / frequency)
    scene = np.moveaxis(layers[0] + 0.4 * layers[1:], 0, -1).astype(np.float32)
    scene = 128 + 50 * (scene - scene.mean()) / scene.std()
    for step in range(60):
        view = scene[3 * step : 3 * step + 480, 4 * step : 4 * step + 640]
        frame = (view + 2 * random.standard_normal(view.shape, np.float32)).clip(0, 255).astype(np.uint8)
        yield frame, random.uniform(-1, 1, 7).astype(np.float32), 0.0, False


# Each with its episodes at full scale, and the steps of the one episode at quick scale.
SIMULATORS: dict[str, tuple[Callable[[int, np.random.Generator], Steps], int, int]] = {
    "carracing": (carracing, 10, 80),
    "atari": (atari, 32, 400),
    "dmcontrol": (dmcontrol, 4, 90),
    "crafter": (crafter, 12, 100),
    "photo": (photo, 4, 16),
}


def _record(name: str, number: int, limit: int | None, folder: Path) -> None:
    steps = itertools.islice(SIMULATORS[name][0](number, np.random.default_rng(number)), limit)
    frames, actions, rewards, terminals = map(np.array, zip(*steps, strict=True))
    save = np.savez if name == "photo" else np.savez_compressed
    file = folder / f"rollout_{number}.npz"
    save(file, observations=frames, actions=actions, rewards=rewards.astype(np.float64), terminals=terminals)


def record(name: str, folder: Path, scale: str) -> None:
    """The folder appears only once it is complete."""
    _, episodes, quick_steps = SIMULATORS[name]
    episodes, limit = (1, quick_steps) if scale == "quick" else (episodes, None)
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        for recording in [pool.submit(_record, name, number, limit, partial) for number in range(episodes)]:
            recording.result()
    partial.rename(folder)


if __name__ == "__main__":
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    record(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
