"""add_columns and drop_columns, against the same functions applied to the arrays that were written."""

import multiprocessing
import os
import signal
from collections import namedtuple

import numpy as np
import pytest
import torch

import rolloutstore as rs

LENGTHS = (7, 1, 12, 5, 3, 9)
HISTORY = 2


def write(path, lengths=LENGTHS, seed=0):
    """Commits two episodes at a time. `obs` is returned with its history and final row."""
    random, episodes = np.random.default_rng(seed), []
    with rs.Writer(path) as writer:
        for number, length in enumerate(lengths):
            obs = random.integers(0, 256, (HISTORY + length + 1, 20, 18, 3), np.uint8)
            steps = {"reward": random.normal(size=length), "note": [f"{'x' * t}é" for t in range(length)]}
            writer.add({"obs": obs[HISTORY:], **steps}, history={"obs": obs[:HISTORY]}, meta={"task": number % 2})
            episodes.append({"obs": obs, **steps})
            if number % 2:
                writer.commit()
    return episodes


@pytest.fixture
def episodes(tmp_path):
    return write(tmp_path / "s")


@pytest.fixture
def store(tmp_path, episodes):
    return rs.open(tmp_path / "s")


def corner(obs):
    return {"mu": obs[:, 0, :2, 0] / 7, "logvar": obs[:, -1, :2, 1] / -9}


class Counting:
    def __init__(self, function):
        self.function, self.sizes = function, []

    def __call__(self, *inputs):
        self.sizes.append(len(inputs[0]))
        return self.function(*inputs)


def all_rows(store, name):
    return [np.concatenate([episode.history(name), episode[name]]) for episode in store]


def assert_holds(store, name, expected):
    for found, truth in zip(all_rows(store, name), expected, strict=True):
        np.testing.assert_array_equal(found, truth, strict=True)


def assert_has_corners(store, episodes, dtype="float64"):
    for name in ("mu", "logvar"):
        assert_holds(store, name, [corner(episode["obs"])[name].astype(dtype) for episode in episodes])
    assert_holds(store, "obs", [episode["obs"] for episode in episodes])
    store.verify()


def frame_files(store):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in store.path.glob("segments/*/obs.zarr/*")}


@pytest.mark.parametrize("batch_size", [1, 5, 1000])
def test_every_row_is_computed_and_no_frame_is_rewritten(store, episodes, batch_size, capsys):
    before, function = frame_files(store), Counting(corner)
    added = store.add_columns(function, inputs=["obs"], dtype="float16", batch_size=batch_size)
    assert_has_corners(added, episodes, "float16")
    assert (added.schema["mu"].history, added.schema["mu"].final) == (HISTORY, True)
    assert max(function.sizes) <= batch_size
    assert before and frame_files(store) == before and "mu" not in store.schema
    assert f"{sum(LENGTHS)}/{sum(LENGTHS)}" in capsys.readouterr().err


def test_inputs_with_different_extra_rows_meet_at_the_steps(store, episodes):
    def mix(obs, reward, note):
        return {"out": {"sum": obs[:, 0, 0, 0] + reward, "text": np.array([text * 2 for text in note], object)}}

    added = store.add_columns(mix, inputs=["obs", "reward", "note"], batch_size=4)
    assert_holds(added, "out/sum", [e["obs"][HISTORY:-1, 0, 0, 0] + e["reward"] for e in episodes])
    assert [list(e["out/text"]) for e in added] == [[text * 2 for text in e["note"]] for e in episodes]


@pytest.mark.parametrize("codec", ["auto", "lz4", "zstd", "raw"])
def test_wide_outputs(store, episodes, codec):
    added = store.add_columns(lambda obs: obs[:, ::-1], inputs=["obs"], outputs=["flipped"], codec=codec, batch_size=5)
    assert_holds(added, "flipped", [episode["obs"][:, ::-1] for episode in episodes])


def test_a_function_may_change_its_input_and_reuse_its_output(store, episodes):
    buffer = np.empty(4)

    def in_place(reward):
        reward *= 2
        buffer[: len(reward)] = reward
        return {"twice": buffer[: len(reward)]}

    added = store.add_columns(in_place, inputs=["reward"], batch_size=4)
    assert_holds(added, "twice", [2 * episode["reward"] for episode in episodes])
    assert_holds(added, "reward", [episode["reward"] for episode in episodes])


@pytest.mark.parametrize(
    ("function", "outputs", "names"),
    [
        (lambda r: (r, -r), ["a", "b"], ["a", "b"]),
        (lambda r: namedtuple("Pair", "a b")(r, -r), None, ["a", "b"]),
        (lambda r: {"a": r, "b": -r}, ["b"], ["b"]),
    ],
)
def test_outputs_are_named_or_picked(store, episodes, function, outputs, names):
    added = store.add_columns(function, inputs=["reward"], outputs=outputs)
    assert [name for name in added.schema if name not in store.schema] == names
    assert_holds(added, "b", [-episode["reward"] for episode in episodes])


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Conv2d(3, 2, 9, 9), nn.BatchNorm2d(2), nn.Flatten(), nn.Dropout())

    def forward(self, frames):
        assert not torch.is_grad_enabled()
        return self.layers(frames).chunk(2, dim=1)


@pytest.mark.parametrize("device", [None, "cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("as_method", [False, True])
def test_a_module_runs_in_eval_mode_on_prepared_frames(store, episodes, as_method, device):
    torch.manual_seed(0)
    module, frames = Encoder(), rs.Field("obs", scale=1 / 255, channels_first=True)
    function = module.forward if as_method else module
    added = store.add_columns(function, inputs=[frames], outputs=["mu", "logvar"], dtype=torch.half, device=device)
    assert module.training and module.layers[1].num_batches_tracked == 0
    with torch.no_grad():
        truth = [module.cpu().eval()(torch.from_numpy(e["obs"]).permute(0, 3, 1, 2) / 255) for e in episodes]
    for name, parts in zip(("mu", "logvar"), zip(*truth, strict=True), strict=True):
        np.testing.assert_allclose(np.concatenate(all_rows(added, name)), torch.cat(parts), atol=2e-3)


def test_a_failing_module_is_told_what_it_was_given(store):
    with pytest.raises(RuntimeError, match=r"'obs': 'uint8\[3, 20, 18, 3\]'"):
        store.add_columns(Encoder(), inputs=["obs"], batch_size=3)


def test_a_function_gets_tensors_when_a_device_is_named(store, episodes):
    normalized = rs.Field("reward", normalize=store.stats("reward"))
    added = store.add_columns(lambda r: {"a": r.abs(), "b": r.bfloat16()}, inputs=[normalized], device="cpu")
    rewards = np.concatenate([episode["reward"] for episode in episodes])
    standard = (rewards - rewards.mean()) / rewards.std()
    np.testing.assert_allclose(np.concatenate(all_rows(added, "a")), abs(standard), atol=1e-6)
    np.testing.assert_allclose(np.concatenate(all_rows(added, "b")), standard, rtol=1e-2)


@pytest.mark.parametrize("replacing", [False, True])
def test_an_overflow_loses_nothing(store, episodes, replacing):
    last = episodes[-1]["reward"][-1]
    if replacing:
        store = store.add_columns(lambda r: {"big": -r}, inputs=["reward"])

    def spike(reward):
        return {"big": np.where(reward == last, 1e6, reward)}

    with pytest.raises(rs.CastError, match=r"'big' holds 1000000\.0.*float16"):
        store.add_columns(spike, inputs=["reward"], dtype="float16", replace=replacing or None, batch_size=4)
    assert list(store.refresh().schema) == list(store.schema)
    if replacing:
        assert_holds(store.refresh(), "big", [-episode["reward"] for episode in episodes])
    added = store.add_columns(spike, inputs=["reward"], dtype="float32", replace=replacing or None)
    assert_holds(added, "big", [spike(episode["reward"])["big"].astype("float32") for episode in episodes])
    added.verify()


def add_until_killed(store, fatal_frame, function):
    def dying(obs):
        if (obs == fatal_frame).all(axis=(1, 2, 3)).any():
            os.kill(os.getpid(), signal.SIGKILL)
        return function(obs)

    options = {"inputs": ["obs"], "batch_size": 2, "progress": False}
    child = multiprocessing.get_context("fork").Process(target=store.add_columns, args=(dying,), kwargs=options)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert "mu" not in store.refresh().schema


def test_a_killed_run_resumes(store, episodes, monkeypatch):
    monkeypatch.setenv("FATAL", episodes[-1]["obs"][-1].tobytes().hex())
    options = {"inputs": ["obs"], "batch_size": 2, "progress": False}
    child = multiprocessing.get_context("fork").Process(
        target=store.add_columns, args=(Counting(mortal),), kwargs=options
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and "mu" not in store.refresh().schema
    monkeypatch.delenv("FATAL")
    function = Counting(mortal)
    assert_has_corners(store.add_columns(function, **options), episodes)
    assert sum(function.sizes) <= sum(len(episode["obs"]) for episode in episodes[-2:]) + 6


def mortal(obs):
    if obs[-1].tobytes().hex() == os.getenv("FATAL"):
        os.kill(os.getpid(), signal.SIGKILL)
    return corner(obs)


def test_a_killed_run_is_continued_by_a_function_that_gives_the_same_rows(store, episodes):
    add_until_killed(store, episodes[-1]["obs"][-1], corner)
    finished = set(store.path.glob("segments/*/mu-*"))
    assert_has_corners(store.add_columns(corner, inputs=["obs"]), episodes)
    assert len(finished) == 2 and len(set(store.path.glob("segments/*/mu-*")) - finished) == 1


def test_a_killed_run_of_another_function_is_not_continued(store, episodes):
    add_until_killed(store, episodes[-1]["obs"][-1], lambda obs: corner(255 - obs))
    assert_has_corners(store.add_columns(corner, inputs=["obs"]), episodes)


def test_episodes_added_since_are_filled_in(store, episodes):
    store.add_columns(Counting(corner), inputs=["obs"])
    newer, function = write(store.path, (4, 6), seed=1), Counting(corner)
    with pytest.raises(rs.UnknownColumnError, match="add_columns"):
        rs.Windows(store.refresh(), fields=["mu"])
    assert_has_corners(store.add_columns(function, inputs=["obs"], batch_size=2), episodes + newer)
    assert sum(function.sizes) <= sum(len(episode["obs"]) for episode in newer) + 6


def test_another_function_needs_a_decision(store, episodes):
    def scaled(factor, **options):
        return store.add_columns(lambda r: {"x": factor * r}, inputs=["reward"], **options)

    scaled(2)
    newer = write(store.path, (4,), seed=1)
    with pytest.raises(rs.SchemaError, match="another function"):
        scaled(3)
    assert_holds(scaled(3, replace=False), "x", [2 * e["reward"] for e in episodes] + [3 * newer[0]["reward"]])
    assert_holds(scaled(4, replace=True), "x", [4 * e["reward"] for e in episodes + newer])


def test_a_column_is_replaced_by_a_function_of_itself(store, episodes):
    with pytest.raises(rs.SchemaError, match="replace=True"):
        store.add_columns(lambda r: {"reward": r + 1}, inputs=["reward"])
    added = store.add_columns(lambda r: {"reward": r + 1}, inputs=["reward"], replace=True, dtype="float32")
    assert_holds(added, "reward", [(episode["reward"] + 1).astype("float32") for episode in episodes])
    assert list(added.schema) == list(store.schema)


def test_dropped_columns_go_and_their_names_are_free(store, episodes):
    added = store.add_columns(lambda obs: corner(255 - obs), inputs=["obs"])
    with pytest.raises(rs.UnknownColumnError, match="Did you mean 'logvar'"):
        added.drop_columns(["mu", "log_var"])
    with pytest.raises(rs.ArgumentError, match="every column"):
        added.drop_columns(list(added.schema))
    assert list(added.refresh().schema) == list(added.schema)
    dropped = added.drop_columns(["mu", "note"]).drop_columns("logvar")
    assert list(dropped.schema) == dropped[0].keys() == ["obs", "reward"]
    assert_holds(dropped, "reward", [episode["reward"] for episode in episodes])
    assert_has_corners(dropped.add_columns(corner, inputs=["obs"]), episodes)


def test_a_view_stays_a_view_and_the_whole_store_gets_the_column(store, episodes):
    assert_has_corners(store[[4, 1]].add_columns(corner, inputs=["obs"]), [episodes[4], episodes[1]])
    assert_has_corners(store.refresh(), episodes)


def test_evicted_episodes_shift_no_row(store, episodes):
    with rs.Writer(store.path, capacity=sum(LENGTHS[3:]) + 1) as writer:
        last = episodes[1]
        writer.add(last | {"obs": last["obs"][HISTORY:]}, history={"obs": last["obs"][:HISTORY]})
    assert_has_corners(store.add_columns(corner, inputs=["obs"], batch_size=3), [*episodes[3:], last])


def test_written_priorities_start_a_sampler(store, episodes):
    added = store.add_columns(lambda r: {"priority": abs(r)}, inputs=["reward"])
    sampler = rs.Prioritized(1, 1, column="priority")
    rs.Loader(rs.Windows(added, fields=["reward"]), 4, sampler=sampler)
    np.testing.assert_allclose(sampler.priorities, abs(np.concatenate([episode["reward"] for episode in episodes])))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": ["rewards"]}, "Did you mean 'reward'"),
        ({"inputs": []}, "one or more"),
        ({"inputs": [rs.Field("reward", stack=2)]}, "single rows"),
        ({"function": "encode"}, "function must be"),
        ({"function": lambda r: r}, "unnamed"),
        ({"function": lambda r: None}, "returned"),
        ({"function": lambda r: {}}, "no columns"),
        ({"function": lambda r: {"x": r[1:]}}, "one row for each"),
        ({"function": lambda r: {"x": r.sum()}}, "one row for each"),
        ({"function": lambda r: {"x": np.zeros((len(r), len(r)))}, "batch_size": 3}, "first returned"),
        ({"function": lambda r: {"x": [[[0], [0] * n] for n in range(len(r))]}}, "rows of 'x' differ|'x' is ragged"),
        (
            {"function": lambda r: {"x": [[[0], [0] * n] for n in range(len(r))]}, "per": "episode"},
            "rows of 'x' differ|'x' is ragged",
        ),
        ({"function": lambda r: {"task": r}}, "per-episode value"),
        ({"function": lambda r: (r, -r), "outputs": ["x", "x"]}, "distinct"),
        ({"outputs": ["y"]}, "returned"),
        ({"dtype": "int8"}, "does not fit int8"),
        ({"dtype": "float17"}, "dtype must be"),
        ({"batch_size": 0}, "batch_size"),
        ({"codec": "zip"}, "codec"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_a_refused_call_says_why_and_changes_nothing(store, options, message):
    with pytest.raises(rs.RolloutStoreError, match=message):
        store.add_columns(**{"function": lambda r: {"x": r}, "inputs": ["reward"]} | options)
    assert store.refresh().schema == store.schema
    store.verify()


def test_a_function_that_agrees_on_the_first_batch_is_still_another(store, episodes):
    """Also in a script that lies beside the package, as in a clone."""
    first = episodes[0]["reward"][0]

    def add(is_changed):
        same, other = (lambda r: {"x": r + 0 * first}), (lambda r: {"x": r * (r == first)})
        store.add_columns(other if is_changed else same, inputs=["reward"], batch_size=1)

    add(is_changed=False)
    write(store.path, (4,), seed=1)
    with pytest.raises(rs.SchemaError, match="another function"):
        add(is_changed=True)
