"""A store as LeRobot sees a dataset: features, numbered frames, tasks and statistics."""

import math
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.api import Store
from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.format.schema import ELEMENT_NAMES, Column, belongs_to_the_action
from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.store.stats import stats_of
from rolloutstore.store.store import snapshot_of

INFO = "meta/info.json"
EXPORT_NOTE = "meta/rolloutstore.json"
TASK = "task"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_INSTRUCTION = re.compile(r"(.*/)?(natural_)?language_instruction")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_SAMPLED_FRAMES = 500
_MOST_ELEMENTS = 4096  # of a row that gets statistics for each


def is_rgb(column: Column) -> bool:
    return column.dtype == np.uint8 and len(column.shape) == 3 and column.shape[2] == 3


class LeRobotView:
    """Rows pair an observation with the action then taken, so an `action_first` episode is a step shorter."""

    def __init__(self, store: Store, names: Iterable[str], fps: float | None = None) -> None:
        self.store, self.snapshot = store, snapshot_of(store)
        if fps is None and (fps := store.attrs.get("fps")) is None:
            raise ArgumentError(
                "LeRobot needs a frame rate, and the store has none. Pass fps= to an export (--fps), "
                "or record it with store.set_attrs(fps=30)."
            )
        rate = number_between("fps", fps, 0.001, 100_000)
        self.fps = int(rate) if float(rate).is_integer() else rate
        self.shift = int(store.alignment == "action_first")
        self.lengths = self.snapshot.lengths - self.shift
        if not self.lengths.all():
            raise SchemaError("An `action_first` episode of one step has no action to follow a frame. Filter it out.")
        self.bounds = np.concatenate([[0], np.cumsum(self.lengths)])
        texts = [name for name, kind in {**store.schema, **self.snapshot.schema.values}.items() if kind.is_text]
        self.task_source = TASK if TASK in texts else next(filter(_INSTRUCTION.fullmatch, texts), None)
        self.columns: dict[str, str] = {}  # each feature's column. LeRobot reserves "/"
        for name in names:
            if name not in (*COUNTERS, TASK) and self.columns.setdefault(key := name.replace("/", "."), name) != name:
                raise SchemaError(f"{name!r} and {self.columns[key]!r} would both be {key!r}. Rename one.")

    def features(self, videos: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Cameras that are not among `videos` are images."""
        names, features = self.store.attrs.get(ELEMENT_NAMES), dict[str, dict[str, Any]]()
        for key, name in self.columns.items():
            column = self.store.schema[name]
            dtype = "string" if column.is_text else column.dtype.name
            features[key] = {"dtype": dtype, "shape": column.shape or (1,), "names": None}
            features[key] |= {"names": names.get(name)} if isinstance(names, dict) else {}
            if is_rgb(column):
                features[key] |= {"dtype": "video" if key in videos else "image"}
                features[key] |= {"names": ["height", "width", "channels"]}
        for key in COUNTERS:
            features[key] = {"dtype": "float32" if key == "timestamp" else "int64", "shape": (1,), "names": None}
        return features

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """The episode's position and the step of each frame."""
        episodes = np.searchsorted(self.bounds, indices, "right") - 1
        return episodes, indices - self.bounds[episodes]

    def offset(self, key: str) -> int:
        """The stored step of a feature's first row."""
        return self.shift if belongs_to_the_action(self.columns[key]) else 0

    def rows(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        if key in self.columns:
            return self.snapshot.column(self.columns[key]).read(episodes, steps + self.offset(key))
        episodes, steps = np.broadcast_arrays(episodes, steps)
        if key == "task_index":
            _, changes, indices = self._tasks
            return np.asarray(indices[np.searchsorted(changes, self.bounds[episodes] + steps, "right") - 1])
        if key == "timestamp":
            return np.asarray(steps / self.fps, np.float32)
        return np.array({"frame_index": steps, "episode_index": episodes, "index": self.bounds[episodes] + steps}[key])

    @property
    def tasks(self) -> list[str]:
        """In the order of `task_index`."""
        return self._tasks[0]

    def tasks_of(self, episode: int) -> list[str]:
        texts, changes, indices = self._tasks
        first, stop = np.searchsorted(changes, self.bounds[episode : episode + 2])
        return [texts[index] for index in dict.fromkeys(indices[first:stop].tolist())]

    @cached_property
    def _tasks(self) -> tuple[list[str], Indices, Indices]:
        """The texts, the frames where an episode or another task begins, and the task from each of those on."""
        changes, texts = self.bounds[:-1].tolist(), [""] * len(self.lengths)
        if self.task_source is not None and self.task_source in self.store.schema:
            changes, texts = [], []
            for episodes, steps in self._pieces(1024):
                rows = self.snapshot.column(self.task_source).read(episodes, steps)
                is_new = (steps == 0) | np.append(True, rows[1:] != rows[:-1])
                changes += (self.bounds[episodes] + steps)[is_new].tolist()
                texts += rows[is_new].tolist()
        elif self.task_source is not None:
            texts = [text or "" for text in self.store.episodes[self.task_source].to_pylist()]
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        return list(numbers), np.array(changes, np.int64), np.array([numbers[text] for text in texts], np.int64)

    def stats(self) -> dict[str, dict[str, NDArray[Any]]]:
        """Of every row, but for cameras and other wide columns, of which evenly spaced frames stand for all."""
        found = {}
        for key in (*self.columns, *COUNTERS):
            column = self.store.schema[self.columns[key]] if key in self.columns else Column(np.dtype("int64"), ())
            if is_rgb(column):
                found[key] = self._camera_stats(key, column)
            elif not column.is_text:
                found[key] = self._number_stats(key, column)
        return found

    def _pieces(self, row_bytes: int, most: int | None = None) -> Iterator[tuple[Indices, Indices]]:
        total = int(self.bounds[-1])
        count = min(total, most or total)
        for part in slices(count, row_bytes + 64):
            yield self.locate(np.arange(part.start, part.stop) * total // count)

    def _number_stats(self, key: str, column: Column) -> dict[str, NDArray[Any]]:
        is_wide = math.prod(column.shape) > _MOST_ELEMENTS
        shape, most = ((1,), _SAMPLED_FRAMES) if is_wide else (column.shape or (1,), None)
        pieces = (self.rows(key, *piece).reshape(-1, *shape) for piece in self._pieces(column.row_bytes, most))
        stats = stats_of(pieces, shape, list(_QUANTILES.values()))
        count = np.array([min(self.bounds[-1], most or self.bounds[-1])])
        quantiles = {name: stats.quantiles[share] for name, share in _QUANTILES.items()}
        return {"min": stats.min, "max": stats.max, "mean": stats.mean, "std": stats.std, "count": count, **quantiles}

    def _camera_stats(self, key: str, column: Column) -> dict[str, NDArray[Any]]:
        """For each channel, on a scale of 0 to 1."""
        from PIL import Image  # its histogram is several times as fast as NumPy's

        counts, frames = np.zeros((3, 256), np.int64), 0
        for episodes, steps in self._pieces(column.row_bytes, _SAMPLED_FRAMES):
            rows = self.snapshot.column(self.columns[key]).read(episodes, steps + self.offset(key), cached=False)
            counts += np.reshape(Image.fromarray(rows.reshape(-1, *column.shape[1:])).histogram(), (3, 256))
            frames += len(rows)
        shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
        mean, below = shares @ levels, shares.cumsum(axis=1)
        found = {
            "min": levels[(counts > 0).argmax(axis=1)],
            "max": levels[::-1][(counts[:, ::-1] > 0).argmax(axis=1)],
            "mean": mean,
            "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1)),
            **{name: levels[(below >= share).argmax(axis=1)] for name, share in _QUANTILES.items()},
        }
        return {name: values.reshape(3, 1, 1) for name, values in found.items()} | {"count": np.array([frames])}
