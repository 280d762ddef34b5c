import copy
import io
import shlex
import subprocess
import sys
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from click.testing import CliRunner
from core_data import keys_of, make_episodes, same_bits, write

import rolloutstore as rs
from rolloutstore import devices
from rolloutstore.cli.main import main
from rolloutstore.loading import prefetch

EPISODES = make_episodes([30, 12, 25, 40, 8, 19, 22, 31, 9], final=True, obs_shape=(64, 64))
SAMPLERS = {
    "shuffle": rs.Shuffle,
    "sequential": rs.Sequential,
    "uniform": rs.Uniform,
    "prioritized": lambda: rs.Prioritized(0.9, 0.6, column="reward"),
    "tasks": lambda: rs.Tasks("task", 1, 2),
    "lanes": rs.Lanes,
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write(tmp_path_factory.mktemp("loader") / "s", EPISODES)


@pytest.fixture(scope="module")
def windows(store):
    return rs.Windows(store, 4, stride=2, fields=["obs", "action"])


def endlessly(loader):
    while True:
        yield from loader


def train(loader, sampler, count):
    """Batches across epochs, with priority updates that depend on what was drawn."""
    batches = []
    for batch in islice(endlessly(loader), count):
        if isinstance(sampler, rs.Prioritized):
            sampler.update(batch, batch["action"].float())
        batches.append({name: tensor.numpy().tobytes() for name, tensor in batch.items()})
    return batches


def jitter(batch, generator):
    return {**batch, "jitter": torch.rand(2, generator=generator)}


def test_shuffle_serves_each_window_once_with_its_rows(windows, kernel):
    loader = rs.Loader(windows, 7)
    epochs = [list(loader) for _ in range(2)]
    orders = [[key for batch in batches for key in keys_of(batch)] for batches in epochs]
    assert sorted(orders[0]) == sorted(orders[1]) == keys_of(windows[:]) and orders[0] != orders[1]
    assert (loader.epoch, len(epochs[0])) == (2, len(loader))
    for batch in epochs[0]:
        want = np.stack([EPISODES[e]["columns"]["obs"][s : s + 4] for e, s in keys_of(batch)])
        assert isinstance(batch["obs"], torch.Tensor) and same_bits(batch["obs"].numpy(), want)


def test_without_restart_iteration_goes_on_after_a_break(windows):
    loader = rs.Loader(windows, 5, sampler=rs.Sequential(), restart=False)
    keys = [key for _ in range(len(loader) + 1) for key in keys_of(next(iter(loader)))]
    assert keys == keys_of(windows[:]) + keys_of(windows[:5])


def test_uniform_draws_evenly_and_has_no_length(store):
    loader = rs.Loader(rs.Windows(store, 1, fields=["action"]), 980, sampler=rs.Uniform())
    counts = np.unique([key for batch in islice(loader, 20) for key in keys_of(batch)], axis=0, return_counts=True)[1]
    assert len(counts) == 196 and 130 < ((counts - 100) ** 2 / 100).sum() < 270
    with pytest.raises(TypeError, match="endless"):
        len(loader)


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_threads_prefetch_and_resume_do_not_change_the_batches(store, monkeypatch, name, latent):
    monkeypatch.setattr(prefetch, "_PART_BYTES", 100_000)
    monkeypatch.setattr(prefetch, "_THREAD_BYTES", 0)
    fields = {"obs": "obs", "action": "action", **({"z": rs.Latent("reward", "reward")} if latent else {})}

    def make(seed=3, **options):
        sampler = SAMPLERS[name]()
        windows = rs.Windows(store, 4, stride=4, fields=fields)
        return rs.Loader(windows, 3, sampler=sampler, seed=seed, transform=jitter, **options), sampler

    want = train(*make(threads=0, prefetch=0), 40)
    assert len({batch["jitter"] for batch in want}) == 40 and want != train(*make(seed=4), 40)
    for threads, ahead, stop in [(1, 1, 0), (2, 2, 7), (5, 6, 16), (3, 0, 23)]:
        loader, sampler = make(threads=threads, prefetch=ahead)
        before, file = train(loader, sampler, stop), io.BytesIO()
        torch.save(loader.state_dict(), file)
        loader, sampler = make()
        loader.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert before + train(loader, sampler, 40 - stop) == want
    if name != "prioritized":
        loader, sampler = make()
        loader.seek(33)
        assert train(loader, sampler, 7) == want[33:]


def test_a_state_from_other_data_or_arguments_is_refused(tmp_path, store, windows):
    state = rs.Loader(windows, 4).state_dict()
    twin = write(tmp_path / "s", EPISODES)
    for loader, words in [
        (rs.Loader(windows, 5), "batch_size=4"),
        (rs.Loader(windows, 4, seed=1), "seed=0"),
        (rs.Loader(windows, 4, sampler=rs.Uniform()), "Shuffle"),
        (rs.Loader(rs.Windows(store, 4, fields=["obs", "action"]), 4), "stride=2"),
        (rs.Loader(rs.Windows(store[1:], 4, stride=2, fields=["obs", "action"]), 4), "episodes"),
        (rs.Loader(rs.Windows(twin, 4, stride=2, fields=["obs", "action"]), 4), "another store"),
    ]:
        with pytest.raises(rs.ArgumentError, match=words):
            loader.load_state_dict(state)


@pytest.mark.parametrize("keep", [lambda t: t, lambda t: t[1:, 0], lambda t: t.numpy()[::2], lambda t: t.detach()])
def test_memory_is_not_reused_while_anything_refers_to_it(windows, keep):
    held = [(kept := keep(batch["obs"]), np.array(kept.tolist(), "f4")) for batch in islice(rs.Loader(windows, 3), 12)]
    list(rs.Loader(windows, 3))
    assert all(same_bits(np.asarray(kept), copy) for kept, copy in held)


def test_memory_is_reused_once_free_and_may_be_written(store):
    addresses = set()
    for batch in islice(rs.Loader(rs.Windows(store, 8), 64, sampler=rs.Uniform()), 60):
        assert batch["obs"].min() >= 1000 and batch["_mask"].all()
        addresses.add(batch["obs"].zero_().data_ptr())
        batch["_mask"].zero_()
    assert len(addresses) <= 5 * 4  # batches of 8 MB are filled four at a time


def test_changing_one_batch_leaves_anothers_gradient_alone(store):
    batches = list(islice(rs.Loader(rs.Windows(store, 2, fields=["reward"]), 2), 4))
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    loss = (weight * batches[2]["reward"]).sum()
    batches[3]["reward"].zero_()
    loss.backward()
    assert weight.grad.item() == pytest.approx(batches[2]["reward"].sum().item())


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("even", [False, True])
def test_ranks_share_the_windows(windows, drop_last, even):
    loaders = [rs.Loader(windows, 4, rank=rank, world_size=7, drop_last=drop_last, even=even) for rank in range(7)]
    shares = [[keys_of(batch) for batch in loader] for loader in loaders]
    keys = [key for share in shares for batch in share for key in batch]
    assert [len(share) for share in shares] == [len(loader) for loader in loaders]
    assert not even or len({tuple(map(len, share)) for share in shares}) == 1
    assert len(keys) - len(set(keys)) == (-len(windows) % 7 if even and not drop_last else 0)
    assert len(keys) > len(windows) - 28 if drop_last else set(keys) == set(keys_of(windows[:]))


def test_refresh_keeps_the_filter_and_follows_the_store(tmp_path):
    episodes = make_episodes([10] * 12)
    view = write(tmp_path / "s", episodes[:6]).filter(pc.field("task") != "task 0")
    loader = rs.Loader(rs.Windows(view, 3), 50, sampler=rs.Uniform())
    batches = iter(loader)
    assert set(next(batches)["_episode"].tolist()) == {1, 2, 4, 5}
    write(tmp_path / "s", episodes[6:], capacity=80)
    loader.refresh()
    assert {e for batch in islice(batches, 5) for e in batch["_episode"].tolist()} == {4, 5, 7, 8, 10, 11}


def test_a_batch_makes_a_tensordict(store):
    batch = next(iter(rs.Loader(rs.Windows(store, 4, fields=["obs", "goal", "terminated"]), 5)))
    assert torch.equal(pytest.importorskip("tensordict").TensorDict(batch, batch_size=[5])[2]["goal"], batch["goal"][2])


def test_batches_arrive_on_the_device(windows):
    batch = next(iter(rs.Loader(windows, 3, device="meta", sampler=rs.Prioritized(1, 1))))
    assert {tensor.device.type for tensor in batch.values()} == {"meta"} and batch["obs"].shape == (3, 4, 64, 64)


def test_the_cuda_path_reads_into_pinned_tensors_and_copies_without_blocking(windows, monkeypatch):
    """With ordinary memory standing in for pinned, since this also runs without a GPU."""
    empty, pinned, copies = torch.empty, [], []

    def fake_empty(*size, pin_memory=False, **options):
        tensor = empty(*size, **options)
        assert tensor.device.type == "cpu"
        pinned.extend([tensor] * pin_memory)
        return tensor

    def fake_to(tensor, device, non_blocking=False):
        copies.append(non_blocking and tensor.untyped_storage().data_ptr() in [p.data_ptr() for p in pinned])
        return tensor.clone()

    want = train(rs.Loader(windows, 3), None, 9)
    loader = rs.Loader(windows, 3)
    loader._output._pins = True
    monkeypatch.setattr(torch, "empty", fake_empty)
    monkeypatch.setattr(torch.Tensor, "to", fake_to)
    with torch.device("meta"):  # another default device
        assert train(loader, None, 9) == want and len(copies) == 63 and all(copies)


def test_mps_gets_float32_by_a_copy_that_blocks(monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *where, **how: copies.append((tensor.dtype, how)))
    devices.to_device(torch.ones(2, dtype=torch.float64), torch.device("mps"))
    with pytest.raises(rs.ArgumentError, match="no float64"):
        devices.to_device(torch.tensor([1.7e9], dtype=torch.float64), torch.device("mps"))
    assert copies == [(torch.float32, {"non_blocking": False})]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_batches_equal_cpu_batches(windows):
    for on_gpu, on_cpu in zip(list(rs.Loader(windows, 3, device="cuda")), rs.Loader(windows, 3), strict=True):
        assert all(tensor.is_cuda and torch.equal(tensor.cpu(), on_cpu[name]) for name, tensor in on_gpu.items())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 500, "drop_last": True}, "do not fill one batch"),
        ({"sampler": rs.Shuffle}, r"rs.Shuffle\(\)"),
        ({"output": "jax"}, "'numpy'"),
        ({"output": "numpy", "device": "meta"}, "no device"),
        ({"transform": 3}, "function of a batch"),
        ({"device": "cuda:99"}, "not available"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"world_size": 2}, "Pass rank"),
    ],
)
def test_impossible_arguments_raise_at_once(windows, options, words):
    with pytest.raises(rs.ArgumentError, match=words):
        rs.Loader(windows, **{"batch_size": 2, **options})


def test_a_launcher_without_a_process_group_is_an_error(windows, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = rs.Loader(windows, 2)  # a trainer may yet set the group up
    with pytest.raises(rs.ArgumentError, match="init_process_group"):
        next(iter(loader))
    assert len(list(rs.Loader(windows, 1, rank=0, world_size=1))) == len(windows)


def test_a_used_loader_can_be_copied(store):
    loader = rs.Loader(rs.Windows(store, 4), 8)
    next(iter(loader))
    assert list(map(keys_of, copy.deepcopy(loader))) == list(map(keys_of, loader))


def test_a_running_loader_can_be_copied(store):
    loader = rs.Loader(rs.Windows(store, 8), 16)
    batches = iter(loader)
    next(batches)
    assert keys_of(next(iter(copy.deepcopy(loader)))) == keys_of(next(batches))


def test_one_task_of_a_slurm_job_trains_alone(windows, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    assert list(rs.Loader(windows, 50))


def passes(loader, count):
    return [list(map(keys_of, loader)) for _ in range(count)]


def test_set_epoch_begins_that_pass_on_that_loader_alone(windows):
    sampler = rs.Shuffle()
    want, loader, other = passes(rs.Loader(windows, 9), 4), *(rs.Loader(windows, 9, sampler=sampler) for _ in "ab")
    for epoch in (0, 0, 3, 1):
        loader.sampler.set_epoch(epoch)
        assert (loader.epoch, loader.state_dict()["position"], loader.batch_sampler) == (epoch, 0, None)
        assert list(map(keys_of, islice(loader, 2))) == want[epoch][:2]
    assert passes(other, 1) == want[:1]
    running = iter(other)
    first = next(running)
    other.set_epoch(1)  # as Lightning does after it has fetched ahead
    assert list(map(keys_of, [first, *running])) == want[1] and other.epoch == 2


def test_restart_begins_a_new_pass_after_a_break(windows):
    want, loader = passes(rs.Loader(windows, 9), 4), rs.Loader(windows, 9, restart=True)
    assert [keys_of(next(iter(loader))) for _ in range(2)] == [want[0][0], want[1][0]]
    assert passes(loader, 2) == want[2:]


@pytest.mark.parametrize("set_first", [False, True])
@pytest.mark.parametrize("by_state", [False, True])
def test_the_first_set_epoch_and_iter_after_resuming_keep_the_position(windows, by_state, set_first):
    want, loader = passes(rs.Loader(windows, 9), 3), rs.Loader(windows, 9, restart=True)
    loader.seek(len(loader) + 2)
    if by_state:
        state, loader = loader.state_dict(), rs.Loader(windows, 9, restart=True)
        loader.load_state_dict(state)
    batches = None if set_first else iter(loader)
    loader.set_epoch(7)
    assert list(map(keys_of, islice(batches or loader, 2))) == want[1][2:4]
    loader.set_epoch(0)
    assert passes(loader, 1) == want[:1]


def test_an_endless_sampler_ignores_set_epoch_and_restart(windows):
    want = list(map(keys_of, islice(rs.Loader(windows, 4, sampler=rs.Uniform()), 3)))
    loader = rs.Loader(windows, 4, sampler=rs.Uniform(), restart=True)
    assert [loader.set_epoch(epoch) or keys_of(next(iter(loader))) for epoch in (0, 0, 5)] == want


def test_refresh_says_once_that_new_episodes_lack_an_added_column(tmp_path):
    episodes = make_episodes([5] * 4)

    def add(store):
        return store.add_columns(lambda reward: {"twice": 2 * reward}, inputs=["reward"], progress=False)

    loader = rs.Loader(rs.Windows(add(write(tmp_path / "s", episodes[:2])), 5), 9)
    write(tmp_path / "s", episodes[2:3])
    with pytest.warns(rs.RolloutStoreWarning, match="'twice' is missing from 1 of 3 episodes"):
        loader.refresh()
    store = write(tmp_path / "s", episodes[3:])
    loader.refresh()
    assert len(loader.windows) == 2
    add(store)
    loader.refresh()
    assert sorted(next(iter(loader))["_episode"].tolist()) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", SAMPLERS)
def test_numpy_output_gives_the_same_batches_and_takes_the_same_states(windows, name):
    with_torch, plain = (
        rs.Loader(windows, 3, sampler=SAMPLERS[name](), output=kind, restart=False) for kind in ("torch", "numpy")
    )
    for giver, taker in ((with_torch, plain), (plain, with_torch)):
        list(islice(giver, 2))
        taker.load_state_dict(giver.state_dict())
        for want, got in islice(zip(with_torch, plain, strict=True), 3):
            assert list(got) == list(want) and all(same_bits(want[key], got[key]) for key in want)


WITHOUT_TORCH = """
import pickle, sys, rolloutstore as rs
sys.modules["torch"] = None
windows, jitter = rs.Windows(rs.open(sys.argv[1]), 2), lambda batch, random: {**batch, "jitter": random.normal()}
first, second = (rs.Loader(windows, 3, sampler=rs.Prioritized(1, 1), output="numpy", transform=jitter) for _ in "ab")
before = next(iter(first))
second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
assert next(iter(first))["jitter"] == next(iter(second))["jitter"] != before["jitter"]
"""


def test_numpy_output_needs_no_torch(store):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, store.path], check=True)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_listed_indices_are_served_each_epoch_on_every_rank(windows, kind):
    indices = [5, 0, 5, 30, 2]
    loader, want = rs.Loader(windows, 2, sampler=kind(indices), rank=1, world_size=2), keys_of(windows[indices])
    assert len(loader) == 3 and passes(loader, 2) == [[want[:2], want[2:4], want[4:]]] * 2 and loader.epoch == 2
    assert passes(rs.Loader(windows, 2, sampler=kind(indices), drop_last=True), 1) == [[want[:2], want[2:4]]]


def test_a_random_torch_sampler_goes_on_after_a_break_and_can_be_copied(windows):
    loader = rs.Loader(windows, 5, sampler=torch.utils.data.RandomSampler(windows), restart=False)
    first = keys_of(next(iter(loader)))
    assert len(list(copy.deepcopy(loader))) == len(loader) - 1
    assert sorted(first + [key for batch in loader for key in keys_of(batch)]) == keys_of(windows[:])


class Unsized:
    def __init__(self, sampler):
        self.sampler, self.set_epoch = sampler, sampler.set_epoch

    def __iter__(self):
        return iter(self.sampler)


@pytest.mark.parametrize("wrap", [lambda sampler: sampler, Unsized])
@pytest.mark.parametrize("stop", [1, 3])
def test_a_torch_sampler_gets_the_epoch_and_resumes(windows, wrap, stop):
    def sampler():
        return torch.utils.data.DistributedSampler(range(12), 2, 0)

    truth, loader, resumed = sampler(), *(rs.Loader(windows, 2, sampler=wrap(sampler())) for _ in "ab")
    want = [key for epoch in (4, 5) for key in truth.set_epoch(epoch) or keys_of(windows[list(truth)])]
    loader.set_epoch(4)
    batches = list(islice(loader, stop))
    resumed.load_state_dict(loader.state_dict())
    assert [key for batch in [*batches, *islice(endlessly(resumed), 6 - stop)] for key in keys_of(batch)] == want


def test_a_one_shot_iterator_says_that_it_cannot_resume_or_start_again(windows):
    loader = rs.Loader(windows, 2, sampler=iter(range(6)))
    assert [keys_of(next(iter(loader))) for _ in range(2)] == [keys_of(windows[:2]), keys_of(windows[2:4])]
    with pytest.raises(rs.ArgumentError, match="one-shot"):
        rs.Loader(windows, 2, sampler=iter(range(6))).load_state_dict(loader.state_dict())
    assert len(list(loader)) == 1
    with pytest.raises(rs.ArgumentError, match="one-shot"):
        list(loader)


@pytest.mark.parametrize(("indices", "words"), [([[0, 1]], "single window"), ([0.5], "floats"), ([999], "there are")])
def test_bad_indices_say_why(windows, indices, words):
    with pytest.raises(rs.RolloutStoreError, match=words):
        list(rs.Loader(windows, 2, sampler=indices))


def test_a_loader_that_decodes_far_more_than_it_serves_names_the_command_once(tmp_path, monkeypatch):
    monkeypatch.setattr("rolloutstore.loading.loader._ENOUGH_BYTES", 1 << 20)
    monkeypatch.chdir(tmp_path)
    with rs.Writer("my frames") as writer:
        writer.add({"obs": np.arange(600).astype("u1").repeat(4096).reshape(-1, 64, 64)})
    store = rs.open("my frames")
    assert list(rs.Loader(rs.Windows(store, 64), 8)) and list(
        rs.Loader(rs.Windows(store), 200, sampler=rs.Sequential())
    )
    with pytest.warns(rs.RolloutStoreWarning, match="times the rows of 'obs'") as caught:
        passes(rs.Loader(rs.Windows(store), 8), 3)
    assert len(caught) == 1
    command = shlex.split(str(caught[0].message).partition("served: rolloutstore")[2])
    assert CliRunner().invoke(main, command).exit_code == 0
    passes(rs.Loader(rs.Windows(rs.open("NEW.rollouts")), 8), 3)  # a warning would be an error here
