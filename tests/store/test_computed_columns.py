"""A computed column holds one function's results for the inputs as they are now, or else counts as missing."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import rolloutstore as rs


def write(path, *rewards, **meta):
    with rs.Writer(path) as writer:
        for reward in rewards:
            writer.add({"reward": np.full(4, float(reward)), "action": np.ones(4)}, meta=meta)
    return rs.open(path)


def add(store, function, *inputs, **options):
    return store.add_columns(function, inputs=list(inputs) or ["reward"], progress=False, **options)


def firsts(store, name):
    return [float(episode[name][0]) if name in episode else episode.meta.get(name) for episode in store]


def doubled(reward):
    return {"doubled": 2 * reward}


def total(doubled):
    return {"total": doubled.sum()}


def tenth(reward):
    return {"reward": reward / 10}


@pytest.fixture
def store(tmp_path):
    return write(tmp_path / "s", 1, 2, 3)


@pytest.fixture
def chain(store):
    return add(add(store, doubled), total, "doubled", per="episode")


def test_an_update_makes_a_chain_missing_for_that_episode_until_it_is_filled_in(chain, tmp_path):
    edited = chain.update(1, reward=np.full(4, 5.0))
    for store in (edited, edited.save(tmp_path / "copy"), pickle.loads(pickle.dumps(edited))):
        assert (firsts(store, "doubled"), firsts(store, "total")) == ([2, None, 6], [8, None, 24])
        assert store.to_arrow()["doubled"].null_count == 4
        for read in (lambda s: s[1]["doubled"][0], lambda s: s.stats("doubled"), rs.Windows):
            with pytest.raises(rs.UnknownColumnError, match="add_columns"):
                read(store)
    with pytest.raises(rs.UnknownColumnError, match="'doubled' is missing from episode 1"):
        add(edited, total, "doubled", per="episode")
    filled = add(add(edited, doubled), total, "doubled", per="episode")
    assert (firsts(filled, "doubled"), firsts(filled, "total")) == ([2, 10, 6], [8, 40, 24])


def test_a_loader_passes_over_an_outdated_episode(chain):
    loader = rs.Loader(rs.Windows(chain, 4), 8, sampler=rs.Sequential(), output="numpy")
    edited = chain.update(1, reward=np.zeros(4))
    with pytest.warns(rs.RolloutStoreWarning, match="give no window"):
        loader.refresh()
    assert next(iter(loader))["_episode"].tolist() == [0, 2]
    add(edited, doubled)
    loader.refresh()
    assert next(iter(loader))["doubled"][:, 0].tolist() == [2, 0, 6]


def test_rows_that_the_user_gives_count(chain):
    edited = chain.update(0, reward=np.zeros(4), doubled=np.full(4, 7.0)).update(1, reward=np.zeros(4))
    edited = edited.update(1, doubled=np.full(4, 9.0)).set_values("total", {1: 1.0})
    assert (firsts(edited, "doubled"), firsts(edited, "total")) == ([7, 9, 6], [None, 1, 24])


def test_a_value_or_a_replaced_input_outdates_too(chain):
    store = add(chain.set_values("k", {0: 1, 1: 2, 2: 3}), lambda k: {"square": k * k}, "k", per="episode")
    assert firsts(store.set_values("k", {2: 4}), "square") == [1, 4, None]
    assert firsts(add(store, tenth, replace=True), "total") == [None] * 3


def test_an_interrupted_run_does_not_publish_results_of_old_input(store):
    write(store.path, 4)

    def fragile(reward):
        if reward[0] == 4:
            raise KeyboardInterrupt
        return doubled(reward)

    with pytest.raises(KeyboardInterrupt):
        add(store, fragile)
    assert firsts(add(store.update(1, reward=np.zeros(4)), doubled), "doubled") == [2, 0, 6, 8]


@pytest.mark.parametrize("replace", [None, True])
@pytest.mark.parametrize("name", ["reward", "score"])
def test_recorded_rows_that_follow_a_replacement_wait_for_the_same_function(tmp_path, name, replace):
    def run(**options):
        return add(rs.open(tmp_path / "s"), lambda x: {name: x / 10}, name, per="episode", **options)

    write(tmp_path / "s", 10, score=10.0)
    run(replace=True)
    assert firsts(rs.compact(write(tmp_path / "s", 20, score=20.0)), name) == [1, None]
    assert firsts(run(replace=replace), name) == firsts(run(), name) == [1, 2]
    with pytest.raises(rs.SchemaError, match="applied twice"):
        run(replace=True)


def test_after_two_replacements_neither_function_fills_in(store):
    def negated(reward):
        return {"reward": -reward}

    store = add(add(store, tenth, replace=True), negated, replace=True)
    store = write(store.path, 40)
    for function, replace in ((tenth, None), (negated, None), (negated, True)):
        with pytest.raises(rs.SchemaError, match="another function"):
            add(store, function, replace=replace)
    both = add(store, lambda reward: negated(reward / 10), replace=False)
    assert firsts(both, "reward") == [-0.1, -0.2, -0.3, -4]


def test_an_input_of_a_column_that_cannot_be_computed_again_is_not_changed_alone(store):
    store = add(store, lambda r, a: {"reward": r - a}, "reward", "action", replace=True)
    with pytest.raises(rs.SchemaError, match="same update"):
        store.update(0, action=np.zeros(4))
    assert firsts(store.update(0, action=np.zeros(4), reward=np.ones(4)), "reward") == [1, 1, 2]


def test_a_copy_that_a_replacement_was_made_from_stays(store):
    store = add(add(store, lambda r: {"raw": r}), lambda raw: {"reward": raw / 10}, "raw", replace=True)
    assert (firsts(store, "raw"), firsts(store, "reward")) == ([1, 2, 3], [0.1, 0.2, 0.3])


def test_merging_keeps_functions_apart(store, tmp_path):
    other = write(tmp_path / "other", 40)
    merged = rs.merge([add(store, tenth, replace=True), other], tmp_path / "merged")
    assert firsts(merged, "reward") == [0.1, 0.2, 0.3, None] and firsts(add(merged, tenth), "reward")[3] == 4
    stores = [add(store, doubled), add(other, lambda reward: {"doubled": 3 * reward})]
    with pytest.raises(rs.SchemaError, match="by another"):
        rs.merge(stores, tmp_path / "mixed")


class Scaled:
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, reward):
        return {"x": np.minimum(reward, self.limit)}


class Network(torch.nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = torch.nn.Parameter(torch.tensor(float(limit)))

    def forward(self, reward):
        return {"x": reward.minimum(self.limit)}


def closure(limit):
    return lambda reward: {"x": np.minimum(reward, limit)}


def with_global(limit):
    return eval("lambda reward: {'x': np.minimum(reward, limit)}", {"np": np, "limit": np.array([limit])})


def with_lock(limit):
    lock = threading.Lock()  # which cannot be fingerprinted
    return lambda reward: {"x": np.minimum(reward, limit + lock.locked())}


@pytest.mark.parametrize("make", [Scaled, Network, closure, with_global, with_lock])
def test_a_function_that_differs_only_in_late_rows_is_another(store, make):
    add(store, make(9), batch_size=2)
    newer = write(store.path, 20)
    with pytest.raises(rs.SchemaError, match="another function"):
        add(newer, make(2.999), batch_size=2)
    assert firsts(add(newer, make(9), batch_size=2), "x") == [1, 2, 3, 9]


def test_the_same_function_in_another_process_computes_only_what_is_new(store):
    script = f"""
import rolloutstore as rs
WORDS = {{"a", "b", "c"}}
def measure(reward):
    print(len(reward))
    return {{"x": reward * len(WORDS)}}
rs.open({str(store.path)!r}).add_columns(measure, inputs=["reward"], batch_size=1, progress=False)
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
    write(store.path, 4)
    calls = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert len(calls) == 4 + 2 and firsts(store.refresh(), "x") == [3, 6, 9, 12]  # two calls try the function


def test_a_writer_that_uses_a_values_old_name_is_refused(tmp_path):
    store = write(tmp_path / "s", 1, task="a", robot="b")
    early, columns = rs.Writer(store.path), {"reward": np.ones(4), "action": np.ones(4)}
    early.add(columns, meta={"task": "a", "robot": "b"})
    store.rename_columns({"task": "robot", "robot": "task"})
    with pytest.raises(rs.SchemaError, match="'task' was renamed to 'robot'"):
        early.close()
    store = store.rename_columns({"task": "arm"})
    with pytest.raises(rs.SchemaError, match="'task' was renamed"):
        write(store.path, 1, task="a")
    assert len(write(store.path, 1, arm="b").filter(pc.field("arm") == "b")) == 2
