"""Episodes with everything that a store can hold, and a comparison with them."""

import numpy as np

import rolloutstore as rs

ATTRS = {"env": "Car-v3", "limits": {"speed": [1, 2.5]}}


def usual_episodes(lengths=(9, 3, 14), seed=0):
    """As (columns, per-episode values, history)."""
    rng, episodes = np.random.default_rng(seed), []
    for index, length in enumerate(lengths):
        columns = {
            "obs": rng.integers(0, 256, (length + 1, 32, 32, 3), np.uint8),
            "action": rng.normal(size=(length, 3)).astype(np.float32),
            "reward": rng.normal(size=length),
            "terminated": (np.arange(length) == length - 1) & (index != 1),
            "truncated": np.zeros(length, bool),
        }
        episodes.append((columns, {"task": f"täsk {index % 2}"}, {}))
    return episodes


def rich_episodes(lengths=(9, 3, 14), seed=0):
    rng, episodes = np.random.default_rng(seed), usual_episodes(lengths, seed)
    for index, (columns, meta, history) in enumerate(episodes):
        length = lengths[index]
        columns["terminated"][1] = True  # a lost life, which ends no episode
        columns["mu"] = rng.normal(size=(length, 4)).astype(np.float16)
        columns["mu"][0] = [np.nan, np.inf, -0.0, 6e-8]
        columns["robot/clock"] = np.arange(length, dtype=np.uint64) + np.uint64(2**63 + 1)
        columns["note"] = np.array([f"ü{step}" * (step % 3) for step in range(length)], object)
        meta |= {"goal": rng.normal(size=3).astype(np.float32), "seed": 2**62 + index, "won": index == 0}
        history["obs"] = rng.integers(0, 256, (2, 32, 32, 3), np.uint8)
    return episodes


def write(path, episodes, **options):
    with rs.Writer(path, **{"alignment": "obs_first", "attrs": ATTRS, **options}) as writer:
        for index, (columns, meta, history) in enumerate(episodes):
            writer.add(columns, meta=meta, history=history, source=f"run/{index}.npz")
    return rs.open(path)


def assert_same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tolist() == expected.tolist() if found.dtype == object else found.tobytes() == expected.tobytes()


def assert_holds(store, episodes):
    assert len(store) == len(episodes)
    for episode, (columns, meta, history) in zip(store, episodes, strict=True):
        assert (set(episode), set(episode.meta)) == (set(columns), set(meta))
        for name, rows in columns.items():
            assert_same(episode[name], rows)
            assert_same(episode.history(name), history.get(name, rows[:0]))
        for name, value in meta.items():
            assert_same(episode.meta[name], value)
