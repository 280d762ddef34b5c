"""The data side of a pi0-style policy: two robots mixed by weight, with cameras, language and relative actions."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import Trainer, draw, mlp, reach, run

import rolloutstore as rs

CHUNK, WIDTH, SIDE, RANGE = 8, 4, 16, (0.01, 0.99)
GOALS = {"go left": (-1, 0), "go right": (1, 0)}


def windows(store: rs.Store, augment: rs.Augment, normalize: rs.Normalizer | None) -> rs.Windows:
    """The first two elements of an action are positions. Any other, such as a gripper, stays absolute."""
    camera = rs.Field("camera", rows=1, resize=SIDE, fit="pad", augment=augment, scale=1 / 255, channels_first=True)
    action = rs.Relative("action", to="state", elements=(0, 1), normalize=normalize, fill="edge", pad_to=WIDTH)
    return rs.Windows(store, CHUNK, pad=True, fields={"camera": camera, "action": action, "prompt": "task"})


def loaders(stores: dict[str, rs.Store], weights: dict[str, float]) -> tuple[rs.Loader, rs.Loader]:
    augment = rs.Augment(crop=0.95, brightness=0.3, contrast=0.4, saturation=0.5)
    training, validation = {}, {}
    for name, store in stores.items():
        train, held_out = store.split(0.1)
        stats = windows(train, augment, None).stats("action", quantiles=RANGE)
        normalize = stats.to_range(-1, 1, quantiles=RANGE)
        training[name] = windows(train, augment, normalize)
        validation[name] = windows(held_out, augment.centred(), normalize)
    loader = rs.Loader(rs.Mix(training, weights=weights), 32, seed=0)
    return loader, rs.Loader(rs.Mix(validation).once(), 32, sampler=rs.Sequential())


def record(path: Path, episodes: int, *, is_arm: bool) -> rs.Store:
    """Actions are the next position. The arm counts in millimetres, and has a gripper and a wider camera."""
    random, unit = np.random.default_rng(episodes), 1000 if is_arm else 1
    with rs.Writer(path, codec={"camera": "video"}) as writer:
        for task in random.choice(list(GOALS), episodes).tolist():
            steps = reach(random, np.array(GOALS[task]), 16)
            state, action, frames = steps["state"], steps["state"] + steps["action"], draw(steps["state"])
            if is_arm:
                state, action = (np.pad(rows, [(0, 0), (0, 1)]) for rows in (state, action))
            columns = {"camera": frames.repeat(2, 1).repeat(2 + is_arm, 2), "state": unit * state}
            writer.add(columns | {"action": unit * action}, meta={"task": task})
    return rs.open(path)


def loss_of(policy: torch.nn.Module, batch: dict[str, Any]) -> torch.Tensor:
    words = torch.tensor([[prompt == task for task in GOALS] for prompt in batch["prompt"]])
    chunks = policy(torch.cat([batch["camera"].flatten(1), words], 1)).view(-1, CHUNK, WIDTH)
    is_real = batch["_mask"][..., None] & (torch.arange(WIDTH) < batch["_width/action"][:, None, None])
    return (chunks - batch["action"])[is_real].square().mean()


def main(folder: Path, quick: bool) -> None:
    stores = {
        "rover": record(folder / "rover.rollouts", 30 if quick else 300, is_arm=False),
        "arm": record(folder / "arm.rollouts", 10 if quick else 100, is_arm=True),
    }
    policy, checkpoint = mlp(3 * SIDE * SIDE + len(GOALS), CHUNK * WIDTH), folder / "loader.pt"
    trainer = Trainer("prompted policy", policy)
    for _ in range(2):  # the second time, as after a restart
        loader, validation = loaders(stores, weights={"rover": 2, "arm": 1})
        if checkpoint.exists():
            loader.load_state_dict(torch.load(checkpoint))
        for batch in islice(loader, 40 if quick else 500):
            trainer.step(loss_of(policy, batch))
        torch.save(loader.state_dict(), checkpoint)
        with torch.no_grad():
            print(f"validation loss {np.mean([loss_of(policy, batch) for batch in validation]):.4g}")
    trainer.report()


if __name__ == "__main__":
    run(main, __doc__)
