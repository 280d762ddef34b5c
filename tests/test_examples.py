"""Each example runs in its short form, and its models learn."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = {
    "action_chunks": ["chunk policy"],
    "co_training": ["shared policy"],
    "demo": ["autoencoder"],
    "goal_conditioned": ["goal values", "goal policy"],
    "latent_series": ["VAE", "RNN"],
    "lerobot_policy": ["camera policy"],
    "meta_imitation": ["imitation"],
    "offline_transitions": ["action values"],
    "pi0_pipeline": ["prompted policy"],
    "recurrent_replay": ["Q-learning"],
    "ros_bag": ["bag policy"],
    "state_pool": ["editor", "critic"],
    "world_model": ["next frame"],
}


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_falls(name, monkeypatch, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--quick"])
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    reports = re.findall(r"^(.+): loss (\S+) -> (\S+) in", capsys.readouterr().out, re.MULTILINE)
    assert [model for model, _, _ in reports] == MODELS[name]
    for model, first, last in reports:
        assert float(last) < 0.7 * float(first), model
