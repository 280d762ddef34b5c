"""`rolloutstore encode`, against the user's own code run on the arrays that were written."""

import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import rolloutstore as rs
from rolloutstore.cli.main import main

FRAMES = np.random.default_rng(0).integers(0, 256, (9, 4, 5, 3), np.uint8)
MODEL = """
import torch
from encode_settings import FACTOR

class VAE(torch.nn.Module):
    def __init__(self, size, kind="plain"):
        super().__init__()
        self.encoder = torch.nn.Sequential(torch.nn.Conv2d(3, size, 4), torch.nn.Flatten(), torch.nn.Dropout())
        self.decoder = torch.nn.Linear(size, 1)

    def encode(self, frames):
        return self.encoder(frames).chunk(2, dim=1)

def weighted(obs, reward):
    return {"score": obs[:, 0, 0, 0] * reward * FACTOR}
"""


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def append():
    with rs.Writer("s") as writer:
        writer.add({"obs": FRAMES, "reward": np.arange(9.0)})


@pytest.fixture(autouse=True)
def vae(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("encode_model.py").write_text(MODEL)
    Path("encode_settings.py").write_text("FACTOR = 2")
    append()
    torch.manual_seed(0)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        vae = runpy.run_path("encode_model.py")["VAE"](2).eval()
    del sys.modules["encode_settings"]
    weights = vae.state_dict()
    torch.save(weights, "plain.pt")
    torch.save(
        {"epoch": 3, "state_dict": weights, "optimizer": torch.optim.Adam(vae.parameters()).state_dict()}, "best"
    )
    torch.save({"ema": weights, "model": {name: -value for name, value in weights.items()}}, "two.pt")
    torch.save({"state_dict": Trap()}, "trap.pt")
    yield vae
    for name in ("encode_model", "encode_settings"):
        sys.modules.pop(name, None)


def encode(arguments, exit_code=0):
    result = CliRunner().invoke(main, ["encode", "s", *shlex.split(arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.mark.parametrize("weights", ["plain.pt", "best", "two.pt --weights-key ema"])
@pytest.mark.parametrize("target", ["encode_model.py:VAE.encode -o mu -o logvar", "encode_model:VAE.encoder -o mu"])
def test_a_class_is_built_loaded_and_run(vae, target, weights):
    options = "--scale 1/255 --channels-first --dtype float16 --batch-size 4 --arg size=2 --arg kind=other"
    assert "Added 'mu', float16" in encode(f"{target} --weights {weights} {options}")
    episode = rs.open("s")[0]
    found = np.concatenate([episode[name] for name in episode if name in ("mu", "logvar")], axis=1)
    expected = vae.encoder(torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255).detach()
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_rerun_fills_keeps_or_replaces():
    command, score = "encode_model.py:weighted -i obs -i reward", FRAMES[:, 0, 0, 0] * np.arange(9.0) * 2
    assert "Added 'score'" in encode(command)
    assert "Nothing to do" in encode(command)
    append()
    assert "for 1 of 2 episodes" in encode(command)
    append()
    assert "Pass --replace" in encode(f"{command} --scale 2", 1)
    assert "Filled in 'score'" in encode(f"{command} --scale 2 --keep")
    assert np.array_equal([episode["score"] for episode in rs.open("s")], [score, score, 2 * score])
    assert "Replaced 'score'" in encode(f"{command} --scale 0.5 --replace --device cpu")
    assert np.array_equal([episode["score"] for episode in rs.open("s")], [score / 2] * 3)


def test_a_model_with_random_weights_is_refused():
    assert "random weights" in encode("encode_model:VAE.encoder --arg size=2 --scale 1 --channels-first -o mu", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("encode_model.py", "file.py:name"),
        ("absent.py:f", "no file 'absent.py'"),
        ("absent.module:f", "Cannot import"),
        ("./encode_model:VAE", "neither"),
        ("encode_model:Vae", "There are: VAE, weighted"),
        ("encode_model:FACTOR", "Name a function"),
        ("encode_model:VAE", "'size'. Give each as --arg"),
        ("encode_model:VAE --arg size", "NAME=VALUE"),
        ("encode_model:VAE --arg size=3 --weights best", "size mismatch"),
        ("encode_model:VAE --arg size=2 --weights two.pt", "['ema', 'model']"),
        ("encode_model:VAE --arg size=2 --weights best --weights-key epoch", "['state_dict']"),
        ("encode_model:VAE --arg size=2 --weights trap.pt", "never run"),
        ("encode_model:VAE --arg size=2 --weights encode_model.py", "not a checkpoint"),
        ("encode_model:VAE.encode --arg size=2 --weights best --scale 1 --channels-first", "-o mu -o logvar"),
        ("encode_model:weighted --arg size=2", "names none"),
        ("encode_model:weighted --arg size={[1]:2}", "names none"),
        ("encode_model:weighted --weights best", "names none"),
        ("encode_model:weighted --weights-key ema", "Pass --weights"),
        ("encode_model:weighted -i ob", "Did you mean 'obs'"),
        ("encode_model:weighted --scale 1/0", "--scale must be"),
        ("encode_model:weighted --dtype half-ish", "dtype must be"),
        ("encode_model:weighted -i obs -i reward --scale 1000 --dtype float16", "overflows"),
    ],
)
def test_a_refused_command_says_why_and_changes_nothing(arguments, message):
    assert message in encode(arguments, 1)
    assert list(rs.open("s").schema) == ["obs", "reward"] and not Path("sprung").exists()
