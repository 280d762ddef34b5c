"""Small sources and their truth, for the conversion tests."""

import csv
import gzip
import json
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rolloutstore as rs

LENGTHS = (9, 14, 11)


def pictures(rng, steps, shape=(12, 16, 3)):
    """Few colours, which a GIF keeps exactly; no two neighbours are equal."""
    frames = rng.integers(0, 4, (steps, *shape), np.uint8) * 60
    frames[np.arange(steps), np.arange(steps) % shape[0]] = 255
    return frames


def make_episodes(lengths=LENGTHS, seed=0, final=False):
    rng = np.random.default_rng(seed)
    return [
        {
            "obs": rng.normal(size=(steps + final, 4)).astype("f4"),
            "action": rng.normal(size=(steps, 2)).astype("f4"),
            "reward": rng.normal(size=steps),
        }
        for steps in lengths
    ]


def with_flag(episodes, name="done"):
    return [{**e, name: np.arange(len(e["reward"])) == len(e["reward"]) - 1} for e in episodes]


def transitions(lengths=LENGTHS):
    """Episodes whose `next_obs` continues into `obs`."""
    episodes = make_episodes(lengths, final=True)
    return with_flag([{**e, "obs": e["obs"][:-1], "next_obs": e["obs"][1:]} for e in episodes])


def joined(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def steps_of(episodes):
    flat = joined(episodes)
    return [{name: rows[t] for name, rows in flat.items()} for t in range(len(flat["reward"]))]


def objects(items):
    array = np.empty(len(items), object)
    for index, item in enumerate(items):
        array[index] = item
    return array


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save_pickle(path, value, protocol=4):
    made(path).write_bytes(pickle.dumps(value, protocol))
    return path


def save_npzs(folder, episodes, first=0):
    for index, episode in enumerate(episodes, first):
        np.savez(made(folder / f"episode_{index}.npz"), **episode)
    return folder


def zarr_group(path, version=2):
    import zarr

    if not zarr.__version__.startswith("2."):
        return zarr.open_group(str(path), mode="w", zarr_format=version)
    return zarr.open_group(str(path), mode="w") if version == 2 else pytest.skip("zarr 2 cannot write version 3")


def save_frames(folder, frames, name="{}.png", first=0):
    for index, frame in enumerate(frames, first):
        Image.fromarray(frame).save(made(folder / name.format(index)))
    return folder


def save_gif(path, frames, duration=100):
    first, *rest = map(Image.fromarray, frames)
    first.save(made(path), save_all=True, append_images=rest, duration=duration)


def save_csv(path, columns, **dialect):
    with made(path).open("w", newline="") as file:
        csv.writer(file, **dialect).writerows([columns, *zip(*map(list, columns.values()), strict=True)])


def convert(source, dst=None, **options):
    """Into a new folder beside the test's own, unless `dst` is given."""
    top = next(folder for folder in Path(source).parents if folder.name.startswith("test_"))
    dst = dst or Path(tempfile.mkdtemp(prefix="store", dir=top))
    return rs.convert(source, dst, **{"progress": False, "workers": 1, **options})


def convert_losing(source, *words, **options):
    """Expects a warning of data that is left out."""
    with pytest.warns(rs.RolloutStoreWarning, match="left out") as caught:
        store = convert(source, **options)
    assert all(word in str(caught[-1].message) for word in words)
    return store


def convert_listing(source, *words, **options):
    """Expects the report to list files or keys that are no episode data."""
    listed = " ".join(convert(source, **options, dry_run=True).left_out)
    assert all(word in listed for word in words), listed
    return convert(source, **options)


def refusal(source, *words, error=rs.SourceError, **options):
    with pytest.raises(error) as caught:
        convert(source, **options)
    message = str(caught.value).replace(str(Path(source).parent), "")
    for word in words:
        assert word in message, message
    return message


def assert_holds(store, episodes):
    assert len(store) == len(episodes)
    for stored, episode in zip(store, episodes, strict=True):
        for name, rows in episode.items():
            found = np.asarray(stored[name])
            assert (name, found.dtype, found.shape) == (name, rows.dtype, rows.shape)
            assert found.tolist() == rows.tolist() if rows.dtype == object else found.tobytes() == rows.tobytes()


def content(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def segment_bytes(store):
    """Every data file in order, without the folders' names, which count commits."""
    return [(Path(name).parts[1:], data) for name, data in sorted(content(store.path / "segments").items())]


def walk(steps, width, seed):
    """Numbers that move a little at each step, from a start of their own."""
    rng = np.random.default_rng(seed)
    return rng.normal(size=width) * 3 + np.cumsum(rng.normal(size=(steps, width)) * 0.05, 0)


def save_json(path, value):
    data = json.dumps(value, default=np.ndarray.tolist).encode()
    made(path).write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
