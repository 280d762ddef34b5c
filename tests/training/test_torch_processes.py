"""Windows in a stock DataLoader, and the Loader under torch.distributed."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from core_data import keys_of, make_episodes, same_bits, write
from torch.utils.data import DataLoader, Subset

import rolloutstore as rs

EPISODES = make_episodes([9, 5, 14, 6, 8], obs_shape=(30, 30))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("processes") / "s", EPISODES)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_serve_every_window_with_noise_of_their_own(store, method):
    fields = {"obs": "obs", "task": "task", "z": rs.Latent("reward", "reward"), "reward": "reward"}
    windows = rs.Windows(store[::-1], 3, fields=fields)
    next(iter(rs.Loader(windows, 2)))
    batches = list(DataLoader(windows, batch_size=4, shuffle=True, num_workers=2, multiprocessing_context=method))
    assert sorted(key for batch in batches for key in keys_of(batch)) == sorted(keys_of(windows[:]))
    for batch in batches:
        assert same_bits(
            batch["obs"].numpy(), np.stack([EPISODES[e]["columns"]["obs"][s : s + 3] for e, s in keys_of(batch)])
        )
        assert list(batch["task"]) == [f"task {e % 3}" for e, _ in keys_of(batch)]
    noises = [(batch["z"] - batch["reward"]) / (batch["reward"] / 2).exp() for batch in batches[:2]]
    assert not torch.allclose(*noises, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("length", [3, None])
def test_collate_gives_what_the_default_gives(store, length):
    windows = rs.Windows(store, length, fields=["obs", "terminated", "goal"])
    want = next(iter(DataLoader(Subset(windows, [4, 0, 2]), batch_size=3, pin_memory=True)))
    direct = next(iter(DataLoader(windows, batch_sampler=[[4, 0, 2]], collate_fn=windows.collate, pin_memory=True)))
    for got in (direct, windows.collate([windows[4], windows[0], windows[2]])):
        assert got.keys() == want.keys() and all(torch.equal(got[name], want[name]) for name in want)


def test_collate_sees_what_a_wrapper_changed(store):
    items = rs.Windows(store, 3).__getitems__([0, 1])
    items[1]["action"] = np.array([-1, -2, -3])
    assert rs.Windows.collate(items)["action"][1].tolist() == [-1, -2, -3]


RANK = """
import json, sys, torch, torch.distributed as dist, rolloutstore as rs
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=int(sys.argv[3]), world_size=2)
keys = []
for batch in rs.Loader(rs.Windows(rs.open(sys.argv[1]), 2), 4):
    dist.all_reduce(torch.ones(1))  # hangs unless both ranks have as many batches
    keys += zip(batch["_episode"].tolist(), batch["_start"].tolist())
print(json.dumps(keys))
dist.destroy_process_group()
"""


def test_two_real_ranks_split_an_epoch(store, tmp_path):
    environment = {**os.environ, "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, "-c", RANK, store.path, tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, env=environment) for rank in range(2)]
    try:
        first, second = ([tuple(key) for key in json.loads(rank.communicate(timeout=180)[0])] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert len(first) == len(second) == 19 and set(first + second) == set(keys_of(rs.Windows(store, 2)[:]))
