"""Episodes that follow from a key, so that any row that is read back can be checked."""

import os

import numpy as np

import rolloutstore as rs
from rolloutstore.format.manifest import read_manifest
from rolloutstore.writing import garbage

# The long forms run the same tests on this many times as many cases.
SCALE = int(os.environ.get("FAULT_SCALE", "1"))


def length_of(key):
    return 2 + key % 4


def episode_of(key, *, row_bytes=1024):
    """A column of each kind: wide with history and a final row, narrow, bits and text."""
    rng, steps = np.random.default_rng(key), length_of(key)
    frames = rng.integers(0, 256, (steps + 2, row_bytes // 64), np.uint8).repeat(64, axis=1)
    columns = {
        "obs": frames[1:],
        "reward": rng.random(steps, np.float32),
        "done": rng.random(steps) < 0.5,
        "note": np.array([f"{key}:{t}" for t in range(steps)], object),
    }
    meta = {"key": key} | ({"pair": np.array([key, -key], np.int16)} if key % 3 == 0 else {})
    return columns, {"history": {"obs": frames[:1]}, "meta": meta, "source": f"actor-{key}"}


def add(writer, key, **options):
    columns, extras = episode_of(key, **options)
    writer.add(columns, **extras)


def write(path, commits, *, row_bytes=1024, **options):
    """One commit for each list of keys."""
    with rs.Writer(path, **options) as writer:
        for keys in commits:
            for key in keys:
                add(writer, key, row_bytes=row_bytes)
            writer.commit()
    return path


def encoder(version):
    """Gives a narrow and a wide column, whose values tell the version."""
    return lambda obs: {"code": obs[:, :2].astype(np.int32) + 1000 * version, "flipped": obs[:, ::-1] ^ version}


def add_columns(path, version=1, **options):
    return rs.open(path).add_columns(encoder(version), inputs=["obs"], progress=False, **options)


def give_bonus(path, id, bonus):
    store = rs.open(path)
    return store.update(id, reward=episode_of(store.by_id(id).meta["key"])[0]["reward"] + np.float32(bonus))


def check_episode(episode, version=None):
    """Asserts that every row is right. Returns the key, the version of the added columns or None, and any edits."""
    key = episode.meta["key"]
    columns, extras = episode_of(key, row_bytes=episode["obs"].shape[1])
    history = extras["history"]
    edits = []
    if bonus := round(float(episode["reward"][0] - columns["reward"][0])):
        columns["reward"] = columns["reward"] + np.float32(bonus)
        edits.append(("bonus", bonus))
    for name in sorted({"label", "mark"} & episode.meta.keys()):
        extras["meta"][name] = episode.meta[name]
        edits.append((name, episode.meta[name]))
    if "remark" in episode:
        columns["remark"] = columns.pop("note")
        edits.append("remark")
    added = {"code", "flipped"} & set(episode.keys())
    if added:
        if version is None:
            name = min(added)
            version = int(
                episode[name][0, 0] // 1000 if name == "code" else episode[name][0, -1] ^ columns["obs"][0, 0]
            )
        for rows in (columns, history):
            rows |= {name: values for name, values in encoder(version)(rows["obs"]).items() if name in added}
    assert (len(episode), episode.source, set(episode.keys())) == (length_of(key), extras["source"], set(columns))
    assert {name: np.asarray(value).tolist() for name, value in episode.meta.items()} == {
        name: np.asarray(value).tolist() for name, value in extras["meta"].items()
    }
    for name, rows in columns.items():
        found = episode[name][:]
        assert found.dtype == rows.dtype and np.array_equal(found, rows), (key, name)
    for name, rows in history.items():
        assert np.array_equal(episode.history(name)[:], rows), (key, name)
    return key, version if added else None, *edits


def contents(store):
    """Checks every row, and returns {id: (key, version)}."""
    return {episode.id: check_episode(episode) for episode in store}


def keys_of(store):
    return [key for key, *_ in contents(store).values()]


def leftovers(path):
    return [*garbage.unnamed(path, read_manifest(path)), *(path / "tmp").glob("*")]


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def flip(path, position, bit=0):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1 << bit]))
