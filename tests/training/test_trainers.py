"""The Loader under Lightning and Accelerate themselves."""

import json
import os
import socket
import subprocess
import sys
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch

import rolloutstore as rs

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(lightning.LightningModule):
    def __init__(self, log=None):
        super().__init__()
        self.layer, self.seen, self.validations, self.log_path = torch.nn.Linear(1, 1), [], [], log

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def training_step(self, batch, _):
        self.seen.append(batch["_start"].tolist())
        return self.layer(batch["obs"]).sum() * 0

    def on_train_end(self):
        if self.log_path:
            Path(f"{self.log_path}{self.global_rank}").write_text(json.dumps(self.seen))

    def on_validation_epoch_start(self):
        self.validations.append([])

    def validation_step(self, batch, _):
        self.validations[-1] += batch["_start"].tolist()


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    with rs.Writer(path := tmp_path_factory.mktemp("trainers") / "s") as writer:
        writer.add({"obs": np.arange(24, dtype="f4")[:, None]})
    return rs.Windows(rs.open(path))


def fit(*loaders, resume=None, checkpoint=None, log=None, **options):
    callbacks = [lightning.pytorch.callbacks.ModelCheckpoint(**checkpoint, save_top_k=-1)] if checkpoint else []
    trainer = lightning.Trainer(**QUIET, enable_checkpointing=bool(checkpoint), callbacks=callbacks, **options)
    trainer.fit(model := Model(log), *loaders, ckpt_path=resume)
    return model


def starts(loader, count):
    return [batch["_start"].tolist() for batch in islice(chain.from_iterable([loader] * count), count)]


@pytest.mark.parametrize(("limit", "count"), [(1.0, 24), (3, 12)])
def test_every_validation_sees_the_same_windows(windows, limit, count):
    loaders = rs.Loader(windows, 4), rs.Loader(windows, 4, sampler=rs.Sequential())
    model = fit(*loaders, max_epochs=2, limit_val_batches=limit, limit_train_batches=4, val_check_interval=2)
    every = starts(rs.Loader(windows, 4), 12)
    assert model.validations == [list(range(8))] + [list(range(count))] * 4 and model.seen == every[:4] + every[6:10]


@pytest.mark.parametrize("when", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}], ids=["steps", "epochs"])
@pytest.mark.parametrize("sampler", [rs.Shuffle, rs.Uniform, lambda: rs.Prioritized(1, 1)])
def test_lightning_resumes_at_the_next_batch(windows, tmp_path, sampler, when):
    def make():
        return rs.Loader(windows, 4, sampler=sampler())

    want, options = starts(make(), 18), {"max_epochs": 3, "limit_train_batches": 6}
    if sampler is not rs.Shuffle and "every_n_epochs" in when:
        options |= {"max_steps": 18, "max_epochs": -1}  # or Lightning loads no loader state at an epoch's end
    assert fit(make(), checkpoint={"dirpath": tmp_path, "filename": "{step}", **when}, **options).seen == want
    for step in (2, 6, 8) if "every_n_train_steps" in when else (6,):
        assert fit(make(), resume=tmp_path / f"step={step}.ckpt", **options).seen == want[step:], step


@pytest.mark.parametrize("sampler", [rs.Uniform, lambda: rs.Prioritized(1, 1)])
def test_without_a_limit_an_endless_run_resumes_with_the_batch_that_lightning_fetched_ahead(windows, tmp_path, sampler):
    def make():
        return rs.Loader(windows, 4, sampler=sampler())

    want, checkpoint = starts(make(), 9), {"dirpath": tmp_path, "filename": "{step}", "every_n_train_steps": 4}
    assert fit(make(), checkpoint=checkpoint, max_steps=8).seen == want[:8]
    assert fit(make(), resume=tmp_path / "step=4.ckpt", max_steps=8).seen == want[4:8]


def test_an_endless_loader_whose_state_lightning_leaves_out_is_refused(windows, tmp_path):
    def make():
        return rs.Loader(windows, 4, sampler=rs.Uniform())

    options = {"limit_train_batches": 3}
    trainer = lightning.Trainer(**QUIET, enable_checkpointing=False, max_epochs=1, **options)
    trainer.fit(Model(), make())
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    with pytest.raises(rs.ArgumentError, match="max_steps"):
        fit(make(), resume=path, max_epochs=2, **options)
    assert fit(make(), resume=path, max_steps=6, **options).seen == starts(make(), 6)[3:]


def two_ranks(folder, store):
    """Run as a script. The Loaders are made before the ranks are."""
    windows, ranks = rs.Windows(rs.open(store)), {"devices": 2, "strategy": "ddp_fork"}
    fit(rs.Loader(windows, 4), log=f"{folder}/shuffle", max_epochs=1, **ranks)
    loader, options = rs.Loader(windows, 4, sampler=rs.Prioritized(1, 1)), {"max_epochs": 1, "limit_train_batches": 6}
    loader.sampler.update(windows[:], np.arange(24) % 2)
    checkpoint = {"dirpath": folder, "filename": "{step}", "every_n_train_steps": 2}
    fit(loader, log=f"{folder}/whole", checkpoint=checkpoint, **options, **ranks)
    loader = rs.Loader(windows, 4, sampler=rs.Prioritized(1, 1))
    fit(loader, log=f"{folder}/resumed", resume=f"{folder}/step=2.ckpt", **options, **ranks)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_forked_ranks_share_an_epoch_and_resume_from_one_state(windows, tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    subprocess.run(
        [sys.executable, __file__, "two_ranks", tmp_path, windows.store.path], check=True, timeout=180, env=environment
    )
    shuffle, whole, resumed = (
        np.array([json.loads((tmp_path / f"{name}{rank}").read_text()) for rank in range(2)])
        for name in ("shuffle", "whole", "resumed")
    )
    assert sorted(shuffle.flat) == list(range(24))
    assert (whole % 2).all() and (whole[0] != whole[1]).any() and resumed.tolist() == whole[:, 2:].tolist()


@pytest.mark.parametrize("sampler", [rs.Shuffle, rs.Uniform, lambda: rs.Prioritized(1, 1)])
def test_accelerate_saves_and_resumes_a_loader(windows, tmp_path, sampler):
    def make():
        accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
        loader = accelerator.prepare(rs.Loader(windows, 4, sampler=sampler(), device=accelerator.device))
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    accelerator, loader = make()
    starts(loader, 8)
    accelerator.save_state(tmp_path)
    accelerator, resumed = make()
    accelerator.load_state(tmp_path)
    resumed.set_epoch(1)
    assert starts(resumed, 7) == starts(make()[1], 15)[8:]


def run_the_accelerate_recipe(folder, store):
    """Run as a script, on each rank."""
    page = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
    recipe = page.partition("## Accelerate")[2].partition("```python")[2].partition("```")[0]
    windows, layer = rs.Windows(rs.open(store), fields={"obs": "obs"}), torch.nn.Linear(1, 1)
    names = {"rs": rs, "torch": torch, "windows": windows, "val_windows": windows, "model": layer, "epochs": 2}
    rates = []
    names["loss_of"] = lambda model, batch: (
        rates.append(names["scheduler"].get_last_lr()[0]) or model(batch["obs"])[:, 0, 0] * 0 + batch["_start"]
    )
    exec(recipe, names)
    Path(f"{folder}/{os.environ['RANK']}").write_text(json.dumps([rates, torch.cat(names["losses"]).tolist()]))


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback device")
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_accelerate_recipe_on_several_ranks(tmp_path, ranks):
    pytest.importorskip("accelerate")
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"obs": np.zeros((ranks * 32 + 1, 1), "f4")})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks}
    shared |= {"LOCAL_WORLD_SIZE": ranks, "ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": 1}
    command = [sys.executable, __file__, "run_the_accelerate_recipe", tmp_path, tmp_path / "s"]
    environments = ({**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks))
    processes = [subprocess.Popen(command, env={k: str(v) for k, v in own.items()}) for own in environments]
    try:
        assert [process.wait(180) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    for rank in range(ranks):
        rates, losses = json.loads((tmp_path / str(rank)).read_text())
        assert rates[:6] == pytest.approx([1e-3 * (1 - step / 6) for step in range(6)])
        assert sorted(losses) == list(range(ranks * 32 + 1))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
