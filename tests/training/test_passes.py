"""Each pass is whole, and a state resumes on any number of ranks."""

from itertools import islice

import numpy as np
import pytest
import torch

import rolloutstore as rs

COUNT = 61


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with rs.Writer(path := tmp_path_factory.mktemp("passes") / "s") as writer:
        writer.add({"obs": np.arange(COUNT, dtype="f4"), "logvar": np.zeros(COUNT, "f4")})
    return rs.open(path)


def loader_of(store, size=4, fields=None, **options):
    return rs.Loader(rs.Windows(store, fields=fields), size, output="numpy", **options)


def starts(batches):
    return [start for batch in batches for start in batch["_start"].tolist()]


def test_a_peek_before_or_inside_a_pass_does_not_shorten_it(store):
    loader, seen = loader_of(store), []
    peeked = starts(islice(loader, 2))
    for number, batch in enumerate(loader):
        seen += starts([batch])
        if number % 5 == 0:
            next(iter(loader))
    assert sorted(seen) == list(range(COUNT)) and seen[:8] != peeked


def test_two_passes_run_side_by_side(store):
    loader = loader_of(store)
    for side in zip(*zip(loader, loader, strict=True), strict=True):
        assert sorted(starts(side)) == list(range(COUNT))


def test_without_restart_a_pass_goes_on(store):
    for loader in (loader_of(store, sampler=rs.Sequential(), restart=False), loader_of(store, sampler=iter(range(61)))):
        assert starts(islice(loader, 2)) + starts(loader) == list(range(COUNT))


def test_sequential_draws_the_same_in_every_pass(store):
    fields = {"z": rs.Latent("obs", "logvar"), "goal": rs.Goal("obs")}
    loader = loader_of(store, fields=fields, sampler=rs.Sequential())
    np.testing.assert_equal(list(loader), list(loader))


@pytest.mark.parametrize("ranks", [3, 4, 7])
def test_the_repeats_that_even_out_the_ranks_come_last(store, ranks):
    each = [list(loader_of(store, rank=rank, world_size=ranks)) for rank in range(ranks)]
    joined = starts(batch for step in zip(*each, strict=True) for batch in step)
    assert sorted(joined[:COUNT]) == list(range(COUNT)) and len(joined) == -(-COUNT // ranks) * ranks


@pytest.mark.parametrize("sampler", [rs.Shuffle(), rs.Sequential(), rs.Shuffle(buffer_bytes=100)], ids=repr)
def test_an_epoch_goes_on_over_other_numbers_of_ranks(store, sampler):
    state, seen = None, []
    for ranks, size, batches in ((2, 4, 2), (3, 4, 1), (5, 1, 1), (1, 4, None)):
        loaders = [loader_of(store, size, sampler=sampler, rank=rank, world_size=ranks) for rank in range(ranks)]
        for loader in loaders:
            if state:
                with pytest.raises(rs.ArgumentError, match="strict=False"):
                    loader.load_state_dict(state)
                loader.load_state_dict(state, strict=False)
            seen += starts(islice(loader, batches))
        state = loaders[0].state_dict()
    assert sorted(seen) == sorted(starts(loaders[0])) == list(range(COUNT))


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("sampler", [rs.Uniform, lambda: rs.Prioritized(1, 1)])
def test_more_ranks_do_not_draw_the_old_batches_again(store, sampler, is_mixed):
    def make(rank, ranks):
        windows = rs.Mix({"a": rs.Windows(store)}) if is_mixed else rs.Windows(store)
        return rs.Loader(windows, 8, sampler=sampler(), rank=rank, world_size=ranks, output="numpy")

    old = [make(rank, 2) for rank in range(2)]
    before = [starts([batch]) for loader in old for batch in islice(loader, 8)]
    for loader in (make(rank, 4) for rank in range(4)):
        loader.load_state_dict(old[0].state_dict(), strict=False)
        assert loader.state_dict()["position"] == 4
        assert not any(starts([batch]) in before for batch in islice(loader, 8))


def test_a_changed_normaliser_is_another_argument(store):
    def make(normalize):
        return loader_of(store, fields=[rs.Field("obs", normalize=normalize)])

    stats = store.stats("obs")
    state = make(stats).state_dict()
    make(rs.Normalizer(stats.mean * (1 + 1e-12), stats.std)).load_state_dict(state)
    for other in (stats.to_range(), rs.Normalizer(stats.mean + 0.01, stats.std)):
        with pytest.raises(rs.ArgumentError, match="normalises 'obs' otherwise"):
            make(other).load_state_dict(state, strict=False)


@pytest.mark.parametrize("name", ["SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_several_tasks_need_a_rank(store, monkeypatch, name):
    monkeypatch.setenv(name, "4")
    with pytest.raises(rs.ArgumentError, match="world_size=1"):
        next(iter(loader_of(store)))
    assert len(starts(loader_of(store, world_size=1))) == COUNT


def test_the_workers_of_a_dataloader_never_serve_the_same_batches(store):
    windows = rs.Windows(store)

    class Batches(torch.utils.data.IterableDataset):
        is_divided = False

        def __iter__(self):
            place = (
                {"rank": torch.utils.data.get_worker_info().id, "world_size": 2, "even": False}
                if self.is_divided
                else {}
            )
            return iter(rs.Loader(windows, 2, **place))

    loader = torch.utils.data.DataLoader(Batches(), None, num_workers=2, multiprocessing_context="fork")
    with pytest.raises(rs.ArgumentError, match="every worker would get the same batches"):
        list(loader)
    loader.dataset.is_divided = True
    served = [key for batch in loader for key in zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True)]
    assert len(served) == len(set(served)) == store.num_steps
