"""Batches and loader states that version 0.1.0 wrote."""

import numpy as np
import pytest
import torch
from training.released import DATA, SAMPLERS, make, second_release_loader, take

import rolloutstore as rs

RECORD = torch.load(DATA / "loaders-0.1.0.pt", weights_only=False)


def assert_alike(got, want):
    assert [list(batch) for batch in got] == [list(batch) for batch in want]
    for batch, wanted in zip(got, want, strict=True):
        for name in wanted:
            np.testing.assert_allclose(batch[name], wanted[name], rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_seed_gives_the_same_batches_and_a_state_resumes(name, latent):
    before, state, after = RECORD[name, latent]
    if name == "sequential" and latent:  # its noise is now that of the first pass in every pass
        assert len(make(name, latent)[0]) == 2
        after = [before[1], before[0], before[1]]
        before = [*before[:2], before[0]]
    assert_alike(take(*make(name, latent), 6), before + after)
    loader, sampler = make(name, latent)
    loader.load_state_dict(state)
    assert_alike(take(loader, sampler, 3), after)


@pytest.mark.parametrize("name", ["mix", "no terminations"])
def test_a_state_of_the_second_release_resumes(name):
    state, after = torch.load(DATA / "loaders-version-2.pt")[name]
    loader = second_release_loader(name, terminated=False)
    loader.load_state_dict(state)
    assert_alike(take(loader, None, 3), after)


@pytest.mark.parametrize(
    ("options", "saved", "after"),
    [
        ({}, "Next()", [[2, 7], [3, 8], [4, 0]]),
        ({"stack": 2}, "Next(stack=2)", [[1, 2, 6, 7], [2, 3, 7, 8], [3, 4, 0, 0]]),
        ({"n": 2}, "Next(n=2)", [[3, 8], [4, 0], [5, 0]]),
    ],
)
def test_an_old_state_resumes_once_the_termination_column_is_named(tmp_path, options, saved, after):
    """`saved` and `after` are what the second release gave."""
    with rs.Writer(tmp_path / "store") as writer:
        writer.add({"obs": np.arange(1, 9), "terminated": np.arange(8) == 7})
    fields = {"n": rs.Next("obs", terminated="terminated", **options)}
    windows = rs.Windows(rs.open(tmp_path / "store"), fields=fields)
    before, resumed = (rs.Loader(windows, 2, output="numpy") for _ in range(2))
    next(iter(before))
    state = before.state_dict()
    state["version"], state["arguments"]["fields"] = 1, str({"n": saved})
    resumed.load_state_dict(state)
    assert [batch["n"].ravel().tolist() for batch in resumed] == after
