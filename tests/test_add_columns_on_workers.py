"""add_columns on a pool of processes, and on a real Dask cluster on loopback."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rolloutstore as rs

EPISODES = [np.arange(steps, dtype="f4")[:, None] + 100 * steps for steps in range(3, 11)]


@pytest.fixture
def store(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        for obs in EPISODES:
            writer.add({"obs": obs})
            writer.commit()
    return rs.open(tmp_path / "s")


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_a_module_runs_in_eval_mode_on_an_executor(store, kind):
    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 2))
    with (
        ThreadPoolExecutor(3)
        if kind == "threads"
        else ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool
    ):
        added = store.add_columns(module, inputs=["obs"], outputs=["z"], executor=pool, batch_size=2, progress=False)
    assert module.training
    wanted = module.eval()(torch.from_numpy(np.concatenate(EPISODES))).detach()
    np.testing.assert_allclose(np.concatenate([episode["z"][:] for episode in added]), wanted, rtol=1e-5)


def test_a_dask_worker_killed_mid_run_changes_nothing(store, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker, client_process = str(tmp_path / "killed"), os.getpid()

    def encode(obs):
        if len(obs) == 7 and not os.path.exists(marker):
            os.mkdir(marker)
            os.kill(os.getpid(), signal.SIGKILL)
        return {"z": -obs, "total": obs.sum(), "is_remote": os.getpid() != client_process}

    settings = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0, "silence_logs": 50}
    settings["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **settings) as cluster:
        added = store.add_columns(encode, inputs=["obs"], per="episode", scheduler=cluster.scheduler_address)
    added.verify()
    assert os.path.exists(marker) and not list((store.path / "tmp").iterdir())
    for episode, obs in zip(added, EPISODES, strict=True):
        assert (episode["z"][:] == -obs).all() and episode.meta == {"total": obs.sum(), "is_remote": True}
