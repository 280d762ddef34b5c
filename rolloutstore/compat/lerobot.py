"""LeRobot's dataset classes, over a store. LeRobot itself is not needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from rolloutstore.arguments import integers, whole_number
from rolloutstore.compat.lerobot_items import Item, Items
from rolloutstore.compat.lerobot_roots import Root, open_view
from rolloutstore.errors import ArgumentError, UnknownEpisodeError
from rolloutstore.robots.meta import episode_table, task_table
from rolloutstore.robots.recorded import LANGUAGE, depth_unit, in_unit, is_camera, is_depth
from rolloutstore.robots.stats import FeatureStats, dataset_stats


class LeRobotDataset(Dataset[Item]):
    """Gives the items of LeRobot's class: tensors, cameras as float32 CHW from 0 to 1, and the `task` text.

    root: a store, also at a URL; a LeRobot folder, which is converted once; the `repo_id` of a folder under
        HF_LEROBOT_HOME; or a TOML file that mixes those.
    delta_timestamps: for a feature, seconds from the item's step. Rows outside the episode repeat its edge,
        and `<feature>_is_pad` marks them.
    episodes: the values of `episode_index` to serve.
    image_transforms: called on each camera's tensor, except for depth, which is in millimetres.

    >>> from rolloutstore.compat import LeRobotDataset
    >>> dataset = LeRobotDataset("car.rollouts", delta_timestamps={"action": [0.0, 0.1]})
    >>> tuple(dataset[0]["action"].shape)
    (2, 3)
    """

    def __init__(
        self,
        root: Root,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        episodes: Iterable[int] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
    ) -> None:
        if image_transforms is not None and not callable(image_transforms):
            raise ArgumentError(f"image_transforms must be a function or None, not {image_transforms!r:.80}.")
        self.meta = _DatasetMetadata(root)
        self.fps, self.features, numbers = self.meta.fps, self.meta.features, self.meta.view.numbers
        self.delta_timestamps, self.image_transforms = delta_timestamps, image_transforms
        self.episodes = None if episodes is None else integers("episodes", episodes).reshape(-1).tolist()
        chosen = numbers if self.episodes is None else np.array(self.episodes, np.int64)
        for number in np.setdiff1d(chosen, numbers)[:1]:
            raise UnknownEpisodeError(f"There is no episode {number} among the {len(numbers):,} of this dataset.")
        self._items = Items(self.meta.view, np.searchsorted(numbers, chosen), delta_timestamps)
        self.num_episodes, self.num_frames = len(self._items.positions), len(self._items)

    def __len__(self) -> int:
        return self.num_frames

    def __getitem__(self, index: int) -> Item:
        return self._items.get([whole_number("index", index)], self.image_transforms)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """What a torch DataLoader calls, so that its batch is read at once."""
        if type(self).__getitem__ is not LeRobotDataset.__getitem__:  # a subclass has its own items
            return [self[index] for index in indices]
        return self._items.get(indices, self.image_transforms)

    def __repr__(self) -> str:
        return f"<LeRobotDataset: {self.num_episodes:,} episodes, {len(self):,} frames; {', '.join(self.features)}>"


class LeRobotDatasetMetadata:
    """What openpi's loader reads of LeRobot's class. `root` is as for `LeRobotDataset`.

    It has all that a dataset's `meta` has, but `tasks` is a dict from each `task_index` to its text.

    >>> from rolloutstore.compat import LeRobotDatasetMetadata
    >>> meta = LeRobotDatasetMetadata("car.rollouts")
    >>> meta.fps, meta.tasks[1], meta.camera_keys
    (10, 'track 1', ['observation.image'])
    >>> meta.stats["action"]["mean"].shape, meta.episodes[1]["tasks"]
    ((3,), ['track 1'])
    """

    def __init__(self, root: Root) -> None:
        self.view = view = open_view(root)
        if view.rate is None:
            raise ArgumentError("LeRobot needs a frame rate, and there is none. Record it: store.set_attrs(fps=30).")
        self.fps, self.robot_type, self.features = view.fps, view.robot_type, view.features
        self.total_episodes, self.total_frames = len(view.numbers), int(view.bounds[-1])
        self.total_tasks, self.has_language_columns = len(view.tasks), any(key in view.features for key in LANGUAGE)
        self.names = {key: feature["names"] for key, feature in self.features.items()}
        self.shapes = {key: feature["shape"] for key, feature in self.features.items()}
        self.camera_keys = [key for key, feature in self.features.items() if is_camera(feature)]
        self.video_keys = [key for key in self.camera_keys if self.features[key]["dtype"] == "video"]
        self.image_keys = [key for key in self.camera_keys if key not in self.video_keys]
        self.depth_keys = [key for key in self.camera_keys if is_depth(self.features[key])]

    @cached_property
    def tasks(self) -> Any:
        """The text of each `task_index`."""
        return dict(self.view.tasks)

    @cached_property
    def stats(self) -> dict[str, FeatureStats]:
        """Each feature's statistics. Those of depth are in millimetres, like its items."""
        stats = dataset_stats(self.view)
        for key in self.depth_keys:
            unit = depth_unit(self.features[key])
            stats[key] |= {name: in_unit(row, unit, "mm") for name, row in stats[key].items() if name != "count"}
        return stats

    @cached_property
    def episodes(self) -> "_Episodes":
        """The table of episodes, indexed by a column's name or by a row."""
        return _Episodes(episode_table(self.view))


class _DatasetMetadata(LeRobotDatasetMetadata):
    @cached_property
    def tasks(self) -> Any:
        """As in LeRobot 3.0: a pandas DataFrame of `task_index`, indexed by the text."""
        return task_table(self.view.tasks).to_pandas()


class _Episodes:
    def __init__(self, table: pa.Table) -> None:
        self._columns = table.to_pydict()

    def __len__(self) -> int:
        return len(self._columns["length"])

    def __getitem__(self, key: str | int) -> Any:
        return self._columns[key] if isinstance(key, str) else {name: rows[key] for name, rows in self._columns.items()}
