"""Small stores whose every row is known, for the tests of the core."""

import numpy as np

import rolloutstore as rs

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


def random_bits(rng, dtype, shape):
    """Any bit pattern of the dtype, so floats include NaNs with payloads."""
    if np.dtype(dtype) == bool:
        return rng.random(shape) < 0.5
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype).reshape(shape)


def same_bits(got, want):
    got = np.asarray(got)
    return (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())


def make_episodes(lengths, *, final=False, history=0, next_obs=False, obs_shape=(2,), seed=0):
    """Odd episodes end in termination, even ones at a time limit. No two rows of `obs` are alike."""
    rng = np.random.default_rng(seed)
    episodes = []
    for number, length in enumerate(lengths):
        rows = 1000 * (number + 1) + np.arange(history + length + final, dtype=np.float32)
        obs = rows.reshape(-1, *[1] * len(obs_shape)) + np.zeros(obs_shape, np.float32)
        columns = {
            "obs": obs[history:],
            "action": rng.integers(1, 100, length),
            "reward": rng.normal(size=length),
            "terminated": (np.arange(length) == length - 1) & (number % 2 == 1),
            "state": np.where(rng.random((length, 1)) < 0.4, rng.normal(size=(length, 3)), np.nan),
        }
        if next_obs:
            columns["next_obs"] = obs[history : history + length] + np.float32(0.5)
        meta = {"task": f"task {number % 3}", "goal": np.array([number, -number], np.float32)}
        episodes.append({"columns": columns, "history": {"obs": obs[:history]}, "meta": meta, "length": length})
    return episodes


def write(path, episodes, per_segment=2, **options):
    with rs.Writer(path, **options) as writer:
        for number, episode in enumerate(episodes, 1):
            writer.add(episode["columns"], history=episode["history"], meta=episode["meta"])
            if number % per_segment == 0:
                writer.commit()
    return rs.open(path)


def keys_of(batch):
    """Each window's episode id and start."""
    return list(zip(batch["_episode"].reshape(-1).tolist(), batch["_start"].reshape(-1).tolist(), strict=True))
