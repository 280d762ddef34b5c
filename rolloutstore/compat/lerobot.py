"""LeRobot's dataset class, over a store."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from rolloutstore.api import Store, open_store
from rolloutstore.arguments import integers, whole_number
from rolloutstore.compat.cached import converted
from rolloutstore.errors import ArgumentError, PathNotFoundError, UnknownEpisodeError, unknown_column
from rolloutstore.format.schema import VIDEO_KEYS
from rolloutstore.indices import Indices
from rolloutstore.ingest.protocol import is_store
from rolloutstore.lerobot_view import COUNTERS, INFO, TASK, LeRobotView
from rolloutstore.store.episode import as_positions
from rolloutstore.urls import is_url, store_root

_TOLERANCE_SECONDS = 1e-4


class LeRobotDataset(Dataset[dict[str, Any]]):
    """Gives the items of LeRobot's class: tensors, cameras as float32 CHW from 0 to 1, and the `task` text.

    root: a store, also at a URL, or a LeRobot folder, which is converted once.
    delta_timestamps: for a feature, seconds from the item's step. Rows outside the episode repeat its edge,
        and `<feature>_is_pad` marks them.
    episodes: the values of `episode_index` to serve.
    image_transforms: called on each camera's tensor.

    >>> from rolloutstore.compat import LeRobotDataset
    >>> dataset = LeRobotDataset("car.rollouts", delta_timestamps={"action": [0.0, 0.1]})
    >>> tuple(dataset[0]["action"].shape)
    (2, 3)
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | Store,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        episodes: Iterable[int] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
    ) -> None:
        if image_transforms is not None and not callable(image_transforms):
            raise ArgumentError(f"image_transforms must be a function or None, not {image_transforms!r:.80}.")
        if not isinstance(delta_timestamps, Mapping | None):
            raise ArgumentError(f"delta_timestamps must be a dict of lists of seconds, not {delta_timestamps!r:.80}.")
        self.meta = Metadata(root)
        self.fps, self.features = self.meta.fps, self.meta.features
        self.delta_timestamps, self.image_transforms = delta_timestamps, image_transforms
        self.episodes = None if episodes is None else integers("episodes", episodes).reshape(-1).tolist()
        self._deltas = {key: self._steps(key, times) for key, times in (delta_timestamps or {}).items()}
        self._positions = self.meta.positions_of(self.episodes)
        self._bounds = np.concatenate([[0], np.cumsum(self.meta.view.lengths[self._positions])])
        self.num_episodes, self.num_frames = len(self._positions), int(self._bounds[-1])

    def _steps(self, key: str, times: Sequence[float]) -> Indices:
        if key not in self.features:
            raise unknown_column(key, self.features, "feature")
        try:
            steps = np.asarray(times, np.float64) * self.fps
        except (TypeError, ValueError):
            steps = np.zeros(0)
        is_whole = np.abs(steps - np.rint(steps)) <= _TOLERANCE_SECONDS * self.fps
        if steps.ndim != 1 or not steps.size or not is_whole.all():
            raise ArgumentError(f"delta_timestamps[{key!r}] must list multiples of 1/{self.fps} s, not {times!r:.200}.")
        return np.rint(steps).astype(np.int64)

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._items([whole_number("index", index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """What a torch DataLoader calls, so that its batch is read at once."""
        if type(self).__getitem__ is not LeRobotDataset.__getitem__:  # a subclass has its own items
            return [self[index] for index in indices]
        return self._items(indices)

    def _items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        frames, view = as_positions(indices, len(self), "frame"), self.meta.view
        chosen = np.searchsorted(self._bounds, frames, "right") - 1
        episodes, steps = self._positions[chosen], frames - self._bounds[chosen]
        batch: dict[str, Any] = {}
        for key, feature in self.features.items():
            if key not in self._deltas:
                batch[key] = _tensors(self.meta.rows(key, episodes, steps), feature)
                continue
            wanted = steps[:, None] + self._deltas[key]
            inside = wanted.clip(0, view.lengths[episodes, None] - 1)
            rows = self.meta.rows(key, episodes[:, None], inside)
            # LeRobot drops the time axis of a single frame, but only for videos.
            batch[key] = _tensors(rows[:, 0] if feature["dtype"] == "video" and rows.shape[1] == 1 else rows, feature)
            batch[f"{key}_is_pad"] = torch.from_numpy(wanted != inside)
        batch[TASK] = [view.tasks[index] for index in view.rows("task_index", episodes, steps)]
        if self.image_transforms is not None:
            batch |= {key: [self.image_transforms(frame) for frame in batch[key]] for key in self.meta.camera_keys}
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def __repr__(self) -> str:
        return f"<LeRobotDataset: {self.num_episodes:,} episodes, {len(self):,} frames; {', '.join(self.features)}>"


def _tensors(rows: NDArray[Any], feature: Mapping[str, Any]) -> Any:
    """LeRobot's numbers pass through Python, so all floats end as float32 and all integers as int64."""
    if feature["dtype"] == "string":
        return rows.tolist()
    if feature["dtype"] in ("video", "image"):
        return torch.from_numpy(np.divide(np.moveaxis(rows, -1, -3), np.float32(255), order="C"))
    return torch.from_numpy(rows.astype({"f": np.float32, "b": bool}.get(rows.dtype.kind, np.int64)))


class Metadata:
    """The parts of `LeRobotDatasetMetadata` that policies and training scripts read."""

    def __init__(self, root: str | os.PathLike[str] | Store) -> None:
        store, self._folder = (root, None) if isinstance(root, Store) else _open(root)
        self.view = view = LeRobotView(store, store.schema)
        self.fps, self.robot_type = view.fps, store.attrs.get("robot_type")
        self.total_episodes, self.total_frames, self.total_tasks = len(store), int(view.bounds[-1]), len(view.tasks)
        self.features = view.features(store.attrs.get(VIDEO_KEYS, ()))
        self.names = {key: feature["names"] for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.video_keys, self.image_keys, self.camera_keys = (
            [key for key, feature in self.features.items() if feature["dtype"] in kinds]
            for kinds in (("video",), ("image",), ("video", "image"))
        )
        # A converted dataset keeps its own counters, unless a merge has left them ambiguous.
        self._numbers, self._stored = np.arange(len(store)), list[str]()
        if "episode_index" in store.schema:
            numbers = view.snapshot.column("episode_index").read(self._numbers, np.zeros_like(self._numbers))
            if len(np.unique(numbers)) == len(store):
                self._numbers, self._stored = numbers, [key for key in COUNTERS if key in store.schema]

    def rows(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        if key in self._stored:
            return self.view.snapshot.column(key).read(episodes, steps)
        rows = self.view.rows(key, episodes, steps)
        return rows.reshape(steps.shape) if self.shapes[key] == (1,) else rows

    def positions_of(self, episodes: list[int] | None) -> Indices:
        """In the order of their numbers, as LeRobot serves them."""
        order = np.argsort(self._numbers)
        if episodes is None:
            return order
        for number in sorted(set(episodes) - set(self._numbers.tolist()))[:1]:
            raise UnknownEpisodeError(f"There is no episode {number} among the {len(order):,} of this dataset.")
        return order[np.isin(self._numbers[order], episodes)]

    @cached_property
    def stats(self) -> dict[str, dict[str, NDArray[Any]]]:
        """A folder's own `stats.json`, or else those of the store."""
        path = self._folder and self._folder / "meta/stats.json"
        given = json.loads(path.read_bytes()) if path and path.is_file() else {}
        stats = {key: {name: np.array(value) for name, value in found.items()} for key, found in given.items()}
        needed = {key for key in self.view.columns if self.features[key]["dtype"] != "string"}
        return stats if stats.keys() >= needed else self.view.stats() | stats

    @cached_property
    def episodes(self) -> "_Episodes":
        """Indexed by a column's name, or by a row."""
        order = self.positions_of(None)
        lengths = self.view.lengths[order]
        columns = {
            "episode_index": self._numbers[order].tolist(),
            "tasks": [self.view.tasks_of(position) for position in order],
            "length": lengths.tolist(),
            "dataset_from_index": (np.cumsum(lengths) - lengths).tolist(),
            "dataset_to_index": np.cumsum(lengths).tolist(),
        }
        return _Episodes(columns)

    @cached_property
    def tasks(self) -> Any:
        """A pandas DataFrame of `task_index`, indexed by the text. It needs pandas."""
        view, indices = self.view, dict[int, int]()
        for position, length in enumerate(view.lengths):
            where = np.array([position]), np.arange(length)
            indices |= zip(
                self.rows("task_index", *where).tolist(), view.rows("task_index", *where).tolist(), strict=True
            )
        table = pa.table({"task_index": sorted(indices), TASK: [view.tasks[indices[key]] for key in sorted(indices)]})
        return table.to_pandas().set_index(TASK)


class _Episodes:
    def __init__(self, columns: dict[str, list[Any]]) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns["length"])

    def __getitem__(self, key: str | int) -> Any:
        return self._columns[key] if isinstance(key, str) else {name: rows[key] for name, rows in self._columns.items()}


def _open(root: str | os.PathLike[str]) -> tuple[Store, Path | None]:
    if is_url(root) or is_store(path := store_root(root)):
        return open_store(root), None
    if not (path / INFO).is_file():
        raise PathNotFoundError(
            f"root must be a store or a LeRobot folder, and {str(path)!r} has no {INFO}. Nothing is downloaded: "
            "fetch the dataset first, and pass its folder."
        )
    return converted(path), path
