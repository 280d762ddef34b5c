"""Batches and loader states that version 0.1.0 wrote."""

import numpy as np
import pytest
import torch
from training.released import DATA, SAMPLERS, make, second_release_loader, take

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
