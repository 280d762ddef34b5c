"""Loaders over data/version-1.rollouts. Run by a release's Python, this records what they give in that release."""

import sys
import warnings
from itertools import chain, islice, repeat
from pathlib import Path

import rolloutstore as rs

DATA = Path(__file__).parents[1] / "data"
SAMPLERS = {
    "shuffle": rs.Shuffle,
    "sequential": rs.Sequential,
    "uniform": rs.Uniform,
    "prioritized": lambda: rs.Prioritized(0.9, 0.6, column="length"),
    "tasks": lambda: rs.Tasks("task", 1, 1),
    "lanes": rs.Lanes,
}


def windows_of(latent):
    store = rs.open(DATA / "version-1.rollouts")[:2]
    stats = store.stats("state/joints")
    fields = {
        "joints": rs.Field("state/joints", rows=1, offset=1, stack=2, normalize=stats.to_range(), fill="edge"),
        "next": rs.Next("state/joints", 2, rows=1, terminated="terminated", dtype="float64", normalize=stats),
        "sum": rs.NStep("action", 2, 0.9),
        "mu": "mu",
    }
    noisy = {"z": rs.Latent("mu", "mu"), "y": rs.Latent("mu", "mu", log_std=True)}
    return rs.Windows(store, 2, fields=fields | noisy if latent else fields)


def make(name, latent):
    sampler, ranks = SAMPLERS[name](), {} if name == "lanes" else {"rank": 1, "world_size": 2}
    return rs.Loader(
        windows_of(latent), 1 if name == "tasks" else 2, sampler=sampler, seed=5, restart=False, **ranks
    ), sampler


def take(loader, sampler, count):
    batches = []
    for batch in islice(chain.from_iterable(repeat(loader)), count):
        if isinstance(sampler, rs.Prioritized):
            sampler.update(batch, batch["_start"] + 0.5)
        batches.append({name: tensor.tolist() for name, tensor in batch.items()})
    return batches


def second_release_loader(name, **nstep):
    """data/loaders-version-2.pt has a state of each after three batches, and the next three."""
    if name == "mix":
        store = rs.open(DATA / "version-2.rollouts")
        fields = {"joints": rs.Field("state/joints", normalize=store.stats("state/joints")), "goal": rs.Goal("action")}
        return rs.Loader(
            rs.Mix({"a": rs.Windows(store[:3], fields=fields), "b": rs.Windows(store[3:], fields=fields)}), 2
        )
    fields = {"sum": rs.NStep("action", 2, 0.9, **nstep)}
    return rs.Loader(rs.Windows(rs.open(DATA / "no-flags.rollouts"), fields=fields), 2)


if __name__ == "__main__":
    import torch

    warnings.simplefilter("error")
    record = {}
    for name in SAMPLERS:
        for latent in (False, True):
            loader, sampler = make(name, latent)
            record[name, latent] = take(loader, sampler, 3), loader.state_dict(), take(loader, sampler, 3)
    torch.save(record, sys.argv[1])
