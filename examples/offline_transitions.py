"""Offline transitions: records Gymnasium's CartPole, and fits the random policy's action values to them."""

import copy
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium
import torch
from common import Trainer, mlp, run

import rolloutstore as rs
from rolloutstore.gym import Recorder


def record(path: Path, episodes: int) -> rs.Store:
    with Recorder(gymnasium.make("CartPole-v1", max_episode_steps=40), path, commit_every=100) as env:
        env.action_space.seed(0)
        for seed in range(episodes):
            env.reset(seed=seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
    return rs.open(path)


def main(folder: Path, quick: bool) -> None:
    train, val = record(folder / "cartpole.rollouts", 50 if quick else 400).split(0.1)
    stats = train.stats("obs")
    fields = {
        "obs": rs.Field("obs", normalize=stats),
        "action": "action",
        "return": rs.NStep("reward", n=3, gamma=0.9),  # its discount is 0 after a fall, but not after a timeout
        "next_obs": rs.Next("obs", n=3, normalize=stats),
    }
    online = mlp(4, 2)
    trainer, target = Trainer("action values", online), copy.deepcopy(online)

    def loss(batch: dict[str, Any]) -> torch.Tensor:
        """A window of one step is a transition: every array is [batch, 1, ...]."""
        with torch.no_grad():
            goal = batch["return"] + batch["return/discount"] * target(batch["next_obs"]).mean(-1)
        values = online(batch["obs"]).gather(-1, batch["action"][..., None])[..., 0]
        return torch.nn.functional.mse_loss(values, goal)

    loader = rs.Loader(rs.Windows(train, fields=fields), 256, sampler=rs.Uniform())
    for step, batch in enumerate(islice(loader, 200 if quick else 1500)):
        trainer.step(loss(batch))
        if step % 40 == 39:
            target.load_state_dict(online.state_dict())
    trainer.report()
    held_out = rs.Loader(rs.Windows(val, fields=fields), val.num_steps, sampler=rs.Sequential())
    print(f"loss on held-out episodes: {loss(next(iter(held_out))).item():.4f}")


if __name__ == "__main__":
    run(main, __doc__)
