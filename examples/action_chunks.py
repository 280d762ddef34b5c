"""Action chunks as in Diffusion Policy: from two observations, predict eight actions scaled to [-1, 1]."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch
from common import Trainer, mlp, reach, run

import rolloutstore as rs

SEEN, CHUNK = 2, 8


def main(folder: Path, quick: bool) -> None:
    random = np.random.default_rng(0)
    with rs.Writer(folder / "reach.rollouts") as writer:
        for goal in random.uniform(-1, 1, (40 if quick else 400, 2)):
            writer.add(reach(random, goal, int(random.integers(10, 20))), meta={"goal": goal.astype(np.float32)})
    store = rs.open(folder / "reach.rollouts")

    action_range = store.stats("action").to_range(-1, 1)
    fields = {
        "state": rs.Field("state", rows=SEEN, normalize=store.stats("state").to_range(-1, 1), fill="edge"),
        "action": rs.Field("action", offset=SEEN - 1, rows=CHUNK, normalize=action_range, fill="edge"),
        "goal": "goal",  # a per-episode value, so it has no time axis
    }
    # The padding gives every step a chunk, the first and the last too.
    windows = rs.Windows(store, SEEN - 1 + CHUNK, pad=(SEEN - 1, CHUNK - 1), fields=fields)

    policy = mlp(SEEN * 2 + 2, CHUNK * 2)
    trainer = Trainer("chunk policy", policy)
    for batch in islice(rs.Loader(windows, 64, sampler=rs.Uniform()), 100 if quick else 1500):
        chunk = policy(torch.cat([batch["state"].flatten(1), batch["goal"]], 1)).view(-1, CHUNK, 2)
        trainer.step((chunk - batch["action"])[batch["_mask/action"]].square().mean())
    trainer.report()
    predicted, expert = action_range.inverse(chunk[0, 0].detach()), action_range.inverse(batch["action"][0, 0])
    print(f"in the robot's units: predicted {predicted.numpy()}, expert {expert.numpy()}")


if __name__ == "__main__":
    run(main, __doc__)
