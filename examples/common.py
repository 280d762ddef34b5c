"""What the examples share: their command line, an optimiser that reports, and a toy world."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

SIDE = 20  # of a frame, in pixels


def run(main: Callable[[Path, bool], None], description: str | None) -> None:
    """Calls `main(folder, quick)` with a scratch folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a shortened run")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the data into this new folder, and keep it")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already. Name a new folder.")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # these models are too small to gain from more
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        main(folder, options.quick)


class Trainer:
    def __init__(self, name: str, model: torch.nn.Module, lr: float = 3e-3) -> None:
        self.name, self.optimizer = name, torch.optim.Adam(model.parameters(), lr)
        self.losses: list[float] = []

    def step(self, loss: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.losses.append(loss.item())

    def report(self) -> None:
        """Prints the mean loss of the first and the last ten steps."""
        first, last = np.mean(self.losses[:10]), np.mean(self.losses[-10:])
        print(f"{self.name}: loss {first:.4g} -> {last:.4g} in {len(self.losses)} steps")


def mlp(inputs: int, outputs: int, width: int = 64) -> torch.nn.Module:
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ELU(), nn.Linear(width, width), nn.ELU(), nn.Linear(width, outputs)
    )


def draw(positions: NDArray[Any]) -> NDArray[np.uint8]:
    """RGB frames of a ball at each of `positions`, which lie in [-1, 1]."""
    axis = np.linspace(-1.3, 1.3, SIDE)
    squared = (axis[:, None] - positions[:, 1, None, None]) ** 2 + (axis - positions[:, 0, None, None]) ** 2
    return (np.exp(-squared / 0.2)[..., None] * [255, 160, 60]).astype(np.uint8)


def wander(random: np.random.Generator, steps: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """A ball's `steps + 1` positions, and the random pushes between them."""
    actions, positions = random.uniform(-1, 1, (steps, 2)), [random.uniform(-1, 1, 2)]
    for action in actions:
        positions.append(np.clip(positions[-1] + 0.3 * action, -1, 1))
    return np.array(positions), actions


def reach(random: np.random.Generator, goal: NDArray[Any], steps: int, noise: float = 0.0) -> dict[str, NDArray[Any]]:
    """An expert moves the ball to `goal`."""
    position, states, actions = random.uniform(-1, 1, 2), [], []
    for _ in range(steps):
        states.append(position)
        actions.append(0.15 * (goal - position) + random.normal(0, noise, 2))
        position = position + actions[-1]
    return {"state": np.array(states, np.float32), "action": np.array(actions, np.float32)}
