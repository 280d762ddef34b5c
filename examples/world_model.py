"""A world model on pixels: the training loop of ctallec/world-models, with one import changed."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import SIDE, Trainer, draw, mlp, run, wander
from numpy.typing import NDArray
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader

from rolloutstore.compat import RolloutSequenceDataset


def record(root: Path, rollouts: int) -> None:
    """As world-models does: the whole plan of actions, and each observation after its action."""
    random = np.random.default_rng(0)
    for number in range(rollouts):
        (positions, plan), steps = wander(random, 100), int(random.integers(30, 60))
        visited, thread = positions[1 : steps + 1], root / f"thread_{number % 2}"
        thread.mkdir(parents=True, exist_ok=True)
        np.savez(
            thread / f"rollout_{number // 2}.npz",
            observations=draw(visited),
            actions=plan,
            rewards=-np.linalg.norm(visited, axis=1),
            terminals=np.arange(steps) == steps - 1,
        )


def transform(frames: NDArray[Any]) -> NDArray[Any]:
    return np.transpose(frames, (0, 3, 1, 2)) / 255


class NextFrame(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = mlp(3 * SIDE**2, 8), mlp(8 + 2, 3 * SIDE**2)

    def loss(self, obs: torch.Tensor, action: torch.Tensor, next_obs: torch.Tensor) -> torch.Tensor:
        logits = self.decoder(torch.cat([self.encoder(obs.flatten(2)), action], -1))
        return binary_cross_entropy_with_logits(logits, next_obs.flatten(2))


def main(folder: Path, quick: bool) -> None:
    record(folder / "ball", 24 if quick else 100)
    train = RolloutSequenceDataset(folder / "ball", 8, transform, num_val_rollouts=4)
    test = RolloutSequenceDataset(folder / "ball", 8, transform, train=False, num_val_rollouts=4)

    model = NextFrame()
    trainer = Trainer("next frame", model)
    for epoch in range(1 if quick else 4):
        train.load_next_buffer()
        for obs, action, _reward, _terminal, next_obs in DataLoader(train, batch_size=16, shuffle=True):
            trainer.step(model.loss(obs, action, next_obs))
        obs, action, _reward, _terminal, next_obs = next(iter(DataLoader(test, batch_size=len(test))))
        print(f"epoch {epoch}: test loss {model.loss(obs, action, next_obs).item():.4f}")
    trainer.report()


if __name__ == "__main__":
    run(main, __doc__)
