"""A pool of live states: an editor corrects dark images in small steps, and a critic judges the finished ones."""

from pathlib import Path

import numpy as np
import torch
from common import Trainer, draw, mlp, run

import rolloutstore as rs

STOPPED, STEPS = 0, 1  # places in a record's state
EDITS = 3


def colours(images: torch.Tensor) -> torch.Tensor:
    return images.amax((1, 2)).log()


def main(folder: Path, quick: bool) -> None:
    random = np.random.default_rng(0)
    truth = draw(random.uniform(-1, 1, (500, 2))) / np.float32(255)
    np.save(folder / "dark.npy", truth * random.uniform(0.1, 1, (500, 1, 1, 3)).astype(np.float32))

    images = {"image": np.load(folder / "dark.npy", mmap_mode="r"), "truth": truth}
    pool = rs.Pool(128, images, initial={"state": torch.zeros(2)})
    editor, critic = mlp(3, 3), mlp(3, 1)
    editing, judging = Trainer("editor", editor), Trainer("critic", critic)

    for _ in range(80 if quick else 800):
        records = pool.take(64, lambda r: r["state"][:, STOPPED] == 0, drop_others=True)
        image = records["image"] * editor(colours(records["image"])).tanh().exp()[:, None, None]
        editing.step((colours(image) - colours(records["truth"])).square().mean())
        steps = records["state"][:, STEPS] + 1
        pool.put(records | {"image": image, "state": torch.stack([steps >= EDITS, steps], 1)})

        if pool.count(lambda r: r["state"][:, STOPPED] == 1):
            finished = pool.sample(64, lambda r: r["state"][:, STOPPED] == 1)
            error = (colours(finished["image"]) - colours(finished["truth"])).abs().mean(1, keepdim=True)
            judging.step((critic(colours(finished["image"])) - error).square().mean())

    editing.report()
    judging.report()
    torch.save(pool.state_dict(), folder / "pool.pt")


if __name__ == "__main__":
    run(main, __doc__)
