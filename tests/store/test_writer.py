import tracemalloc

import numpy as np
import pytest
import torch
from core_data import random_bits, same_bits

import rolloutstore as rs

GOOD = {"obs": np.ones((4, 40, 40), np.uint8), "action": np.zeros(3, np.float32)}


def test_nested_names_text_tensors_and_values(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        columns = {"obs": {"arm": torch.ones(3, 2, requires_grad=True), "say": ["a", "", "ü\0"]}, "action": [1, 2]}
        writer.add(columns, meta={"task": {"name": "reach"}, "score": 1}, source="run 1")
        writer.commit()
        writer.add(columns, meta={"score": 0.5, "won": True})
    first, second = store = rs.open(tmp_path / "s")
    assert list(store.schema) == ["obs/arm", "obs/say", "action"] and store.schema["obs/say"].final
    assert list(first["obs/say"]) == ["a", "", "ü\0"] and same_bits(second["obs/arm"], np.ones((3, 2), "f4"))
    assert (first.meta, first.source) == ({"task/name": "reach", "score": 1}, "run 1")
    assert second.meta == {"score": 0.5, "won": True}


def test_other_byte_orders_and_strides_keep_their_values(tmp_path):
    values = np.arange(3000.0).reshape(3, 1000)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"wide": np.asfortranarray(values.astype(">f4")), "narrow": values.astype(">i2")[:, ::-500]})
    episode = rs.open(tmp_path / "s")[0]
    assert same_bits(episode["wide"], values.astype("f4")) and same_bits(
        episode["narrow"], values[:, ::-500].astype("i2")
    )


def test_steps_are_copied_and_episodes_interleave(tmp_path):
    frame, action = np.zeros((40, 40), np.uint8), np.zeros(2, np.float32)
    with rs.Writer(tmp_path / "s") as writer:
        episodes = [writer.episode(meta={"n": 0}), writer.episode(meta={"n": 1})]
        for t in range(6):
            frame[:], action[:] = t, -t
            episodes[t % 2].step(obs=frame, action=action, reward=0 if t < 2 else 0.5, terminated=False)
        for episode in reversed(episodes):
            episode.end(obs=frame + 10)
    odd, even = rs.open(tmp_path / "s")
    assert odd["obs"][:, 0, 0].tolist() == [1, 3, 5, 15] and even["action"][:, 0].tolist() == [0, -2, -4]
    assert same_bits(even["reward"], np.array([0, 0.5, 0.5])) and odd.meta == {"n": 1}


def test_python_numbers_take_the_stores_dtype_only_if_exact(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": np.ones(1, np.float32), "reward": [0]})
        writer.add({"x": [2], "reward": [0.1]})
        with pytest.raises(rs.SchemaError, match="cannot hold exactly"):
            writer.add({"x": [0.1], "reward": [0]})
    episode = rs.open(tmp_path / "s")[-1]
    assert same_bits(episode["x"], np.float32([2])) and episode["reward"][0] == 0.1


def test_dtypes_cast_and_refuse_to_overflow(tmp_path):
    with rs.Writer(tmp_path / "s", dtypes={"mu": "float16"}) as writer:
        writer.add({"mu": np.array([0.1, np.inf])})
        with pytest.raises(rs.CastError, match="70000"):
            writer.add({"mu": np.array([7e4])})
    assert same_bits(rs.open(tmp_path / "s")[0]["mu"], np.float16([0.1, np.inf]))


def test_an_exception_discards_the_open_episode_and_no_other(tmp_path):
    with pytest.raises(ZeroDivisionError), rs.Writer(tmp_path / "s") as writer:
        writer.add({"x": [1]})
        with writer.episode() as episode:
            episode.step(x=2)
            episode.step(x=1 / 0)
    assert [list(episode["x"]) for episode in rs.open(tmp_path / "s")] == [[1]]


def test_nothing_is_visible_before_a_commit(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add(GOOD)
        before = rs.open(tmp_path / "s")
        writer.commit()
        assert (len(before), len(before.refresh())) == (0, 1)


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({**GOOD, "action": np.zeros(3)}, {}, "'action' is float64.*float32"),
        ({**GOOD, "obs": np.ones((4, 40, 41), np.uint8)}, {}, r"uint8\[40, 41\].*uint8\[40, 40\]"),
        ({**GOOD, "obs": GOOD["obs"][:3]}, {}, "final row"),
        ({**GOOD, "action": np.zeros(1, np.float32)}, {}, "'obs' has 4, 'action' has 1"),
        ({"obs": GOOD["obs"]}, {}, "lacks 'action'"),
        ({"obs": GOOD["obs"], "actions": GOOD["action"]}, {}, "Did you mean 'action'"),
        ({**GOOD, "action": np.zeros(3, complex)}, {}, "complex128"),
        ({**GOOD, "action": [[1], [2, 3], [4]]}, {}, "change in length"),
        ({**GOOD, "action": 3}, {}, "meta="),
        ({}, {}, "empty"),
        (GOOD, {"history": {"obs": GOOD["obs"]}}, "4 history rows"),
        (GOOD, {"meta": {"length": 3}}, "Rename"),
        (GOOD, {"meta": {"task": object()}}, "'task'"),
        (GOOD, {"meta": {"task": "\ud800"}}, "Unicode"),
    ],
)
def test_a_refused_episode_leaves_the_store_as_it_was(tmp_path, columns, options, words):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add(GOOD)
        with pytest.raises(rs.SchemaError, match=words):
            writer.add(columns, **options)
        writer.add(GOOD)
    store = rs.open(tmp_path / "s")
    assert len(store) == 2 and all(same_bits(e[name], rows) for e in store for name, rows in GOOD.items())


def test_an_episode_that_fails_half_written_is_rolled_back(tmp_path):
    rng = np.random.default_rng(0)
    episodes = [
        {"obs": random_bits(rng, "u1", (steps, 1500)) // 200, "state": random_bits(rng, "f8", (steps, 120))}
        for steps in (7, 9000, 800)
    ]
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({**episodes[0], "text": ["a"] * 7})
        with pytest.raises(rs.SchemaError, match="must be a string"):
            writer.add({**episodes[1], "text": ["a"] * 8999 + [None]})
        writer.add({**episodes[2], "text": ["b"] * 800})
    for episode, source in zip(rs.open(tmp_path / "s"), episodes[::2], strict=True):
        assert all(same_bits(episode[name], rows) for name, rows in source.items())


def test_a_long_episode_streams_to_disk(tmp_path):
    tracemalloc.start()
    with rs.Writer(tmp_path / "s") as writer, writer.episode() as episode:
        for t in range(150):
            episode.step(obs=np.full((1000, 1000), t, np.uint8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and rs.open(tmp_path / "s")[0]["obs"][::37, 5, 5].tolist() == [0, 37, 74, 111, 148]


def test_a_destination_that_holds_something_else_is_untouched(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    for path in (tmp_path, tmp_path / "manifest.json"):
        with pytest.raises(rs.PathExistsError, match="not a store"):
            rs.Writer(path)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]


def test_large_python_integers_are_kept_exactly_or_refused(tmp_path):
    seeds = [2**64 - 1, 5]
    with rs.Writer(tmp_path / "s") as writer:
        with pytest.raises(rs.SchemaError, match="exactly"):
            writer.add({"seed": [2**63 + 1, -1]})
        with writer.episode() as episode:
            for seed in seeds:
                episode.step(seed=seed, x=0.5)
        with pytest.raises(rs.SchemaError, match="exactly"):
            writer.add({"seed": [1], "x": [2**53 + 1]})
    assert [episode["seed"][:].tolist() for episode in rs.open(tmp_path / "s")] == [seeds]


def test_lists_of_tensors_are_taken_and_bfloat16_is_refused(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"a": [torch.ones(2, requires_grad=True) * k for k in range(3)]})
        with pytest.raises(rs.SchemaError, match=r"'a' is a torch\.bfloat16"):
            writer.add({"a": torch.ones(3, 2, dtype=torch.bfloat16)})
    assert same_bits(rs.open(tmp_path / "s")[0]["a"], np.array([[0, 0], [1, 1], [2, 2]], np.float32))


@pytest.mark.parametrize("values", [(2**62 + 1, 0.5), (0.5, 2**62 + 1), ([1, 2**62 + 1], [0.5, 1])])
@pytest.mark.parametrize("between", ["nothing", "commit", "another writer", "merge"])
def test_a_float_never_rounds_a_per_episode_integer(tmp_path, values, between):
    first, second = (
        rs.Writer(tmp_path / "s"),
        rs.Writer(tmp_path / ("t" if between == "merge" else "s")),
    )
    later = first if between in ("nothing", "commit") else second
    with first, second, pytest.raises(rs.SchemaError, match=r"beyond 2\*\*53"):
        first.add({"x": [1]}, meta={"seed": values[0]})
        if between == "commit":
            first.commit()
        later.add({"x": [1]}, meta={"seed": values[1]})
        first.commit(), second.commit()
        rs.merge([tmp_path / "s", tmp_path / "t"], tmp_path / "u")
    assert rs.open(tmp_path / "s").episodes["seed"].to_pylist() == [values[0]]


def test_small_surprises(tmp_path):
    cyclic = {"x": [1]}
    cyclic["self"] = cyclic
    with rs.Writer(tmp_path / "s", dtypes={"obs": "float16", "obs/b": "int8"}) as writer:
        with pytest.raises(rs.SchemaError, match="holds itself"):
            writer.add(cyclic)
        writer.add({"obs": {"a": np.ones(1), "b": np.ones(1)}, "_step": [7]}, meta={"seeds": [2**64 - 1, 1]})
    store = rs.open(tmp_path / "s")
    assert [column.dtype.name for column in store.schema.values()] == ["float16", "int8", "int64"]
    assert store[0].meta["seeds"].tolist() == [2**64 - 1, 1]
    with pytest.raises(rs.ArgumentError, match="'_step'"):
        store.to_arrow()
    with pytest.raises(rs.ArgumentError, match="Did you mean 'obs'"), rs.Writer(store.path, dtypes={"ob": "f2"}) as w:
        w.add(store[0])


def test_appending_with_the_elements_in_another_order_is_refused(tmp_path):
    for names in (["x", "y"], ["x", "y"], ["left", "up"]):
        with rs.Writer(tmp_path / "s", attrs={"names": {"action": names}}) as writer:
            writer.add({"action": np.zeros((3, 2))})
    with pytest.raises(rs.SchemaError, match="order"):
        rs.Writer(tmp_path / "s", attrs={"names": {"action": ["up", "left"]}})
    assert rs.open(tmp_path / "s").attrs["names"] == {"action": ["left", "up"]}
