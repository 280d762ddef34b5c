"""Meta-imitation: a policy infers its task from noisy support demos, and imitates clean query demos."""

from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from common import Trainer, mlp, reach, run

import rolloutstore as rs

SUPPORT, QUERY = 2, 1


def record(path: Path, tasks: int) -> rs.Store:
    """A task is a goal, which the policy never sees."""
    random = np.random.default_rng(0)
    with rs.Writer(path) as writer:
        for task, goal in enumerate(random.uniform(-1, 1, (tasks, 2))):
            for demo in range(6):
                noisy = demo >= 3
                writer.add(reach(random, goal, 12, 0.02 * noisy), meta={"task": task, "demo": demo, "noisy": noisy})
    return rs.open(path)


def jitter(batch: dict[str, Any], generator: torch.Generator) -> dict[str, Any]:
    """The generator is seeded for each batch, so a resumed run augments alike."""
    batch["state"] += 0.02 * torch.randn(batch["state"].shape, generator=generator)
    return batch


class Imitator(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.policy = mlp(4, 8), mlp(2 + 8, 2)

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        state, action = batch["state"], batch["action"]  # [tasks, support + query, time, 2]
        task = self.embed(torch.cat([state, action], -1)[:, :SUPPORT]).mean((1, 2), keepdim=True)
        query = torch.cat([state[:, SUPPORT:], task.expand(-1, QUERY, state.shape[2], -1)], -1)
        return torch.nn.functional.mse_loss(self.policy(query), action[:, SUPPORT:])


def main(folder: Path, quick: bool) -> None:
    train, val = record(folder / "reach.rollouts", 60 if quick else 300).split(0.2, by="task")
    fields = {name: rs.Field(name, normalize=train.stats(name)) for name in ("state", "action")}

    def loader(view: rs.Store, **options: Any) -> rs.Loader:
        sampler = rs.Tasks("task", SUPPORT, QUERY, support_from=view.filter(pc.field("noisy")))
        return rs.Loader(
            rs.Windows(view.filter(~pc.field("noisy")), None, fields=fields), 8, sampler=sampler, **options
        )

    model, steps = Imitator(), 50 if quick else 750
    trainer = Trainer("imitation", model)
    for iteration in (0, steps):  # the second half is a resumed run
        batches = loader(train, transform=jitter)
        batches.seek(iteration)
        for batch in islice(batches, steps):
            trainer.step(model.loss(batch))
    trainer.report()
    print(f"loss on unseen tasks: {np.mean([model.loss(batch).item() for batch in islice(loader(val), 10)]):.4f}")


if __name__ == "__main__":
    run(main, __doc__)
