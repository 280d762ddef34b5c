"""The data sets: a few distinct episodes, repeated to a size well past the CPU's caches."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Columns = dict[str, Array]
CORES = len(os.sched_getaffinity(0))
_RENAMED = {"observations": "obs", "actions": "action", "rewards": "reward", "terminals": "terminated"}


def load_npz(file: Path) -> Columns:
    with np.load(file) as arrays:
        return {_RENAMED.get(name, name): arrays[name] for name in arrays}


def files_under(folder: Path) -> Iterator[str]:
    return (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)


@dataclass(frozen=True)
class Data:
    """Episode i is distinct episode i modulo their number. A row counts steps from the first episode's start."""

    folder: Path
    count: int
    has_frames: bool
    segments: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the cached arrays, which each trial would otherwise get a copy of."""
        return Data, (self.folder, self.count, self.has_frames, self.segments)

    @cached_property
    def truth(self) -> Columns:
        """The distinct episodes end to end, which every batch is checked against."""
        files = sorted((self.folder / "truth").glob("*.npy"))
        return {file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}

    @cached_property
    def _distinct_bounds(self) -> Array:
        return np.cumsum([0, *np.load(self.folder / "lengths.npy")])

    @cached_property
    def bounds(self) -> Array:
        return np.concatenate([[0], np.cumsum(np.resize(np.diff(self._distinct_bounds), self.count))])

    @property
    def steps(self) -> int:
        return int(self.bounds[-1])

    @property
    def raw_bytes(self) -> int:
        return self.steps * sum(column[:1].nbytes for column in self.truth.values())

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.truth["obs"].shape[1:]

    @property
    def source(self) -> Path:
        """For frames: a folder with one npz an episode, which every contender converts."""
        return self.folder / "source"

    def episode(self, number: int) -> Columns:
        if self.has_frames:
            return load_npz(self.source / f"rollout_{number}.npz")
        distinct = number % (len(self._distinct_bounds) - 1)
        start, stop = self._distinct_bounds[distinct : distinct + 2]
        return {name: column[start:stop] for name, column in self.truth.items()}

    def rows(self, name: str, rows: Array) -> Array:
        return self.truth[name][rows % self._distinct_bounds[-1]]

    def episodes_of(self, rows: Array) -> Array:
        return np.searchsorted(self.bounds, rows, side="right") - 1

    def window_starts(self, length: int, stride: int = 1) -> Array:
        pairs = zip(self.bounds[:-1], self.bounds[1:], strict=True)
        return np.concatenate([np.arange(start, stop - length + 1, stride) for start, stop in pairs])

    def sample(self) -> "Data":
        """The first sixth, to tune on."""
        return Data(self.folder, max(1, self.count // 6), self.has_frames, self.segments)


def frame_set(root: Path, name: str, recorded: Path, size: int, times: int = 1) -> Data:
    """The recorded episodes, repeated until their frames fill `size` bytes, and all that `times` over."""
    files = sorted(recorded.glob("*.npz"), key=lambda file: (len(file.name), file.name))
    if not files:
        raise FileNotFoundError(f"{recorded} has no npz files")
    key = repr([size, times, *((file.name, file.stat().st_size) for file in files)])
    folder = root / name
    if not _is_current(folder, key):
        episodes = [load_npz(file) for file in files]
        sizes = [episode["obs"].nbytes for episode in episodes]
        enough = np.cumsum(np.resize(sizes, size // min(sizes) + 1)) >= size
        count = (int(enough.argmax()) + 1) * times
        (folder / "source").mkdir(parents=True)
        for number in range(count):
            shutil.copyfile(files[number % len(files)], folder / "source" / f"rollout_{number}.npz")
        _finish(folder, key, episodes[:count])
    return Data(folder, len(os.listdir(folder / "source")), has_frames=True)


def step_set(root: Path, name: str, columns: dict[str, str], episodes: int, segments: int | None = None) -> Data:
    """Episodes of 1,000 steps of random numbers, which no contender compresses. `columns` has NumPy type codes."""
    folder, key = root / name, repr([columns, episodes, segments])
    if not _is_current(folder, key):
        random = np.random.default_rng(0)

        def column(dtype: np.dtype[Any]) -> Array:
            if dtype == np.bool_:
                return np.arange(1000) == 999
            return random.standard_normal((1000, *dtype.shape)).astype(dtype.base)

        distinct = [{name: column(np.dtype(code)) for name, code in columns.items()} for _ in range(101)]
        _finish(folder, key, distinct)
    return Data(folder, episodes, has_frames=False, segments=segments)


def _is_current(folder: Path, key: str) -> bool:
    """Otherwise it removes the folder, with all that the contenders built from the old data."""
    if (folder / "key").exists() and (folder / "key").read_text() == _digest(key):
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _finish(folder: Path, key: str, episodes: list[Columns]) -> None:
    (folder / "truth").mkdir(parents=True)
    for name in episodes[0]:
        np.save(folder / "truth" / f"{name}.npy", np.concatenate([episode[name] for episode in episodes]))
    np.save(folder / "lengths.npy", [len(episode["reward"]) for episode in episodes])
    (folder / "key").write_text(_digest(key))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
