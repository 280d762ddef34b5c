"""Episodes as a LeRobot dataset: features, numbered frames and tasks."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.format.codec_choice import encoding_of
from rolloutstore.format.schema import ELEMENT_NAMES, LEROBOT_FEATURES, LEROBOT_STATS, belongs_to_the_action, by_column
from rolloutstore.format.storage import slices
from rolloutstore.indices import Flags, Indices
from rolloutstore.kernel.source import Conversion, Operation
from rolloutstore.robots.features import ACTION, OBSERVATION, STATE, columns_by_key, counter, described, unit_by_dtype
from rolloutstore.robots.recorded import (
    COUNTERS,
    LISTED_TASKS,
    STATS_FRAMES,
    TASK,
    TOOLS,
    Feature,
    depth_unit,
    is_camera,
    is_depth,
)
from rolloutstore.robots.relative import RelativeActions
from rolloutstore.sampling.fields.framing import Framing
from rolloutstore.sampling.fields.relative import check_same_joints
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

_INSTRUCTION = re.compile(r"(.*/)?(natural_)?language_instruction")
_MOST_NUMBER = 1 << 24  # of an episode or a task. LeRobot's tables need a row for each number below it


class View(ABC):
    """Episodes are given by their positions here. `numbers` has the `episode_index` of each, ascending."""

    features: dict[str, Feature]
    rate: float | None  # frames a second
    robot_type: str | None
    tools: list[Any] | None
    numbers: Indices
    lengths: Indices  # in steps
    bounds: Indices  # in frames. An episode of a mixture may have several for each step
    values: pa.Table  # of each episode
    masked: Iterable[str] = ()  # the cameras that some episodes lack
    relative_actions: RelativeActions | None = None

    @property
    def fps(self) -> float:
        """Without a rate, time is counted in steps."""
        rate = self.rate or 1
        return int(rate) if float(rate).is_integer() else rate

    def locate(self, frames: Indices) -> tuple[Indices, Indices]:
        """The episode and the step of each frame."""
        episodes = np.searchsorted(self.bounds, frames, "right") - 1
        first, stop = self.bounds[episodes], self.bounds[episodes + 1]
        return episodes, (frames - first) * self.lengths[episodes] // (stop - first)

    @property
    @abstractmethod
    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`, ascending."""

    @abstractmethod
    def tasks_of(self, episode: int) -> list[str]: ...

    @abstractmethod
    def rows(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        """A row of a feature that is no camera, for each pair of the two vectors."""

    @abstractmethod
    def frames(self, key: str, episodes: Indices, steps: Indices, *, cached: bool = True) -> NDArray[Any]:
        """As `rows`, but [frames, channels, height, width] of a camera: uint8, or depth in its `unit_of`."""

    @abstractmethod
    def frame_shape(self, key: str) -> tuple[int, int, int]:
        """The channels, height and width of a camera's `frames`."""

    @abstractmethod
    def unit_of(self, key: str) -> str | None: ...

    @abstractmethod
    def recorded_stats(self) -> dict[str, Any]:
        """Those that LeRobot took, where they still hold."""

    @abstractmethod
    def state(self) -> object:
        """Its repr changes whenever anything that is served does."""

    @abstractmethod
    def lacking_actions(self) -> list[str]:
        """The stores in which no column was found for `action`, each with the columns that it has."""

    @abstractmethod
    def notes(self) -> list[str]:
        """What a user should know of how the columns became features."""

    @abstractmethod
    def check_relative(self, elements: Indices) -> None:
        """That these elements are the same joints in the action and the state."""

    def set_relative_actions(self, relative: RelativeActions | None) -> None:
        """The action's statistics are then those of its chunks less the state."""
        if relative:
            self.check_relative(np.flatnonzero(relative.elements(self.features)))
        self.relative_actions = relative

    def lacks(self) -> list[str]:
        """What LeRobot expects of a dataset, and does not find."""
        notes = []
        if not self.rate:
            notes.append("No frame rate is known, so a step counts as a second. Use store.set_attrs(fps=...).")
        if "" in self.tasks.values():
            notes.append(f"There is no text named {TASK!r} for some or all episodes, so their task is ''.")
        if ACTION not in self.features or not any(key.startswith(OBSERVATION) for key in self.features):
            notes.append("LeRobot's policies look for 'action' and 'observation.*'. rename_columns gives such names.")
        return notes

    def has(self, key: str, episodes: Indices) -> Flags:
        """Whether each episode has the feature."""
        return np.ones(len(episodes), bool)

    def episode_order(self) -> Indices:
        """All positions, such that the last ones are a fair sample to hold out."""
        return np.arange(len(self.numbers))


class StoreView(View):
    """Rows pair an observation with the action then taken, so an `action_first` episode is a step shorter.

    A store that came from LeRobot keeps its names, and its numbers of episodes and tasks unless told to `renumber`.
    `folder_attrs` are what the store's LeRobot folder says now.
    """

    def __init__(
        self,
        store: ReadOnlyStore,
        names: Iterable[str],
        *,
        fps: float | None = None,
        rename: Mapping[str, str] | None = None,
        renumber: bool = False,
        folder_attrs: Mapping[str, Any] | None = None,
    ) -> None:
        if not len(store):
            raise ArgumentError(f"{str(store.path)!r} has no episodes.")
        numbers = None if renumber else _stored_numbers(store)
        if numbers is not None:
            store = store[np.argsort(numbers)]
        self.numbers = np.arange(len(store)) if numbers is None else np.sort(numbers)
        self._stored = [key for key in COUNTERS if key in store.schema and numbers is not None]
        self.store, self.snapshot, self._has_folder = store, snapshot_of(store), folder_attrs is not None
        self._attrs = attrs = {**self.snapshot.manifest.attrs, **(folder_attrs or {})}
        self.robot_type, self.tools = attrs.get("robot_type"), attrs.get(TOOLS)
        fps = attrs.get("fps") if fps is None else fps
        self.rate = None if fps is None else number_between("fps", fps, 0.001, 100_000)

        self.shift = int(store.alignment == "action_first")
        self.lengths = self.snapshot.lengths - self.shift
        if not self.lengths.all():
            raise SchemaError("An `action_first` episode of one step has no action to follow a frame. Filter it out.")
        self.bounds = np.concatenate([[0], np.cumsum(self.lengths)])
        values = self.snapshot.schema.values
        texts = [name for name, kind in {**store.schema, **values}.items() if kind.is_text]
        self.task_source = TASK if TASK in texts else next(filter(_INSTRUCTION.fullmatch, texts), None)
        as_tasks = {LISTED_TASKS, TASK} if self.task_source == TASK else set()
        self.values = store.episodes.select([name for name in values if name not in as_tasks])
        self._listed = store.episodes[LISTED_TASKS].to_pylist() if LISTED_TASKS in as_tasks & set(values) else None

        self.is_from_lerobot = LEROBOT_FEATURES in attrs or {"episode_index", "task_index"} <= store.schema.keys()
        chosen, rename = {name: store.schema[name] for name in names}, rename or {}
        self.columns, self.left_out = columns_by_key(chosen, rename, self.is_from_lerobot)
        self.features = self._features()
        # LeRobot's edit tools take every feature with "image" in its name for a camera, and fail on any other.
        own = (key for key in self.columns if key not in (*by_column(self._attrs, LEROBOT_FEATURES), *rename.values()))
        if misleading := [key for key in own if "image" in key and not is_camera(self.features[key])]:
            plainer = {name: key.replace("image", "img") for key in misleading for name in self.columns[key]}
            self.columns, _ = columns_by_key(chosen, {**rename, **plainer}, self.is_from_lerobot)
            self.features = self._features()

    def _features(self) -> dict[str, Feature]:
        """In the order that LeRobot recorded, which is the order in which a policy sees its cameras."""
        recorded, features = by_column(self._attrs, LEROBOT_FEATURES), {}
        for key, names in self.columns.items():
            columns, own = {name: self.store.schema[name] for name in names}, recorded.get(names[0], {})
            features[key] = described(key, columns, by_column(self._attrs, ELEMENT_NAMES), own)
            if not own and is_camera(features[key]) and self._is_video(names[0]):
                features[key]["dtype"] = "video"
        features |= {key: recorded.get(key, {}) | counter(key) for key in COUNTERS}
        ranks = {name: rank for rank, name in enumerate(recorded)}
        order = sorted(features, key=lambda key: ranks.get(self.columns.get(key, [key])[0], len(ranks)))
        return {key: features[key] for key in order}

    def _is_video(self, name: str) -> bool:
        if name in self._attrs.get("lerobot_videos", ()):  # all that stores of version 0.1 keep of the features
            return True
        locations = (entry.columns[name] for entry in self.snapshot.entries if name in entry.columns)
        return any(encoding_of(location).codec.name == "video" for location in locations)

    def offset(self, name: str) -> int:
        """The stored step of a column's first row."""
        return self.shift if belongs_to_the_action(name) else 0

    def _read(self, name: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        return self.snapshot.column(name).read(episodes, steps + self.offset(name), cached=False)

    def rows(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        if key == "task_index":
            _, changes, indices = self._tasks
            return indices[np.searchsorted(changes, self.bounds[episodes] + steps, "right") - 1]
        if key in self.columns or key in self._stored:
            parts = [self._read(name, episodes, steps) for name in self.columns.get(key, [key])]
            rows = parts[0] if len(parts) == 1 else np.column_stack(parts)
            return rows.reshape(len(steps)) if self.features[key]["shape"] == (1,) else rows
        if key == "timestamp":
            return (steps / self.fps).astype(np.float32)
        return {"frame_index": steps, "episode_index": episodes, "index": self.bounds[episodes] + steps}[key]

    def frames(
        self, key: str, episodes: Indices, steps: Indices, *, cached: bool = True, size: pictures.Size | None = None
    ) -> NDArray[Any]:
        """With `size`, they keep their aspect and are centred on zeros."""
        name, feature = self.columns[key][0], self.features[key]
        view, steps = self.snapshot.column(name), steps + self.offset(name)
        height, width, channels = pictures.sides_of(view.column.shape)
        is_planar = pictures.has_channels_first(view.column.shape)
        if not cached and size in (None, (height, width)):
            rows = pictures.as_planes(view.read(episodes, steps, cached=False), is_planar)
        else:
            is_interleaved = channels > 1 and not is_planar
            conversion = Conversion(Operation.UINT8_TO_UINT8, channels) if is_interleaved else Conversion()
            if size is not None and size != (height, width):
                framing = Framing("depth" if is_depth(feature) else "colour", view.column, size, "pad", None)
                conversion, (height, width) = conversion._replace(rendering=framing.rendering(None)), size
            rows = np.empty((len(steps), channels, height, width), view.column.dtype)
            view.gather(view.locate(episodes, steps), 1, rows, conversion)
        return rows if channels == self.frame_shape(key)[0] else rows.repeat(3, axis=1)

    def frame_shape(self, key: str) -> tuple[int, int, int]:
        """Grey frames get three channels, unless LeRobot recorded them with one."""
        height, width, channels = pictures.sides_of(self.store.schema[self.columns[key][0]].shape)
        return channels if channels in self.features[key]["shape"] else 3, height, width

    def unit_of(self, key: str) -> str | None:
        feature = self.features[key]
        if feature["dtype"] == "video":
            return unit_by_dtype(self.store.schema[self.columns[key][0]].dtype)
        return depth_unit(feature)

    @property
    def tasks(self) -> dict[int, str]:
        return self._tasks[0]

    def tasks_of(self, episode: int) -> list[str]:
        texts, changes, indices = self._tasks
        first, stop = np.searchsorted(changes, self.bounds[episode : episode + 2])
        found = list(dict.fromkeys(texts[index] for index in indices[first:stop].tolist()))
        listed = json.loads(self._listed[episode] or "[]") if self._listed else []
        return listed if set(listed) == set(found) else found  # an edit may have changed them

    @cached_property
    def _tasks(self) -> tuple[dict[int, str], Indices, Indices]:
        """The texts, the frames where an episode or another task begins, and the task from each of those on."""
        changes, texts = self._task_changes()
        if "task_index" in self._stored:
            stored = self._read("task_index", *self.locate(changes)).reshape(-1).astype(np.int64)
            known = dict(zip(stored.tolist(), texts, strict=True))
            if _can_number(stored) and [known[index] for index in stored.tolist()] == texts:  # an edit may end that
                return dict(sorted(known.items())), changes, stored
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        return dict(enumerate(numbers)), changes, np.array([numbers[text] for text in texts], np.int64)

    def _task_changes(self) -> tuple[Indices, list[str]]:
        if self.task_source is None:
            return self.bounds[:-1], [""] * len(self.lengths)
        if self.task_source not in self.store.schema:
            return self.bounds[:-1], [text or "" for text in self.store.episodes[self.task_source].to_pylist()]
        changes, texts = [], []
        for part in slices(int(self.bounds[-1]), 1024):
            episodes, steps = self.locate(np.arange(part.start, part.stop))
            rows = self._read(self.task_source, episodes, steps)
            is_new = (steps == 0) | np.append(True, rows[1:] != rows[:-1])
            changes.append(part.start + np.flatnonzero(is_new))
            texts += rows[is_new].tolist()
        return np.concatenate(changes), texts

    def recorded_stats(self) -> dict[str, Any]:
        """A copy of a store does not say which columns were edited, so only what a conversion made can vouch."""
        manifest, recorded = self.snapshot.manifest, by_column(self._attrs, LEROBOT_STATS)
        is_whole = self._attrs.get(STATS_FRAMES) == self.bounds[-1] and self.snapshot.is_whole
        if not (self._has_folder or (manifest.conversion and is_whole)):
            return {}
        sources = {key: names[0] for key, names in self.columns.items() if len(names) == 1}
        sources |= {key: key for key in self._stored}
        is_unchanged = {name for name in sources.values() if self.snapshot.schema.revision(name) is None}
        return {key: recorded[name] for key, name in sources.items() if name in recorded and name in is_unchanged}

    def state(self) -> object:
        return self.snapshot.manifest, self.snapshot.ids.tolist(), self._attrs, self.columns, self.rate

    def lacking_actions(self) -> list[str]:
        """A LeRobot dataset may have none on purpose, as for a reward model."""
        is_fine = ACTION in self.features or self.is_from_lerobot
        return [] if is_fine else [f"{self.store.path.name!r}, with {', '.join(map(repr, self.store.schema))},"]

    def notes(self) -> list[str]:
        return [*self.renames(), *self.omissions(), *self.lacks()]

    def check_relative(self, elements: Indices) -> None:
        columns = [*self.columns.get(ACTION, ()), *self.columns.get(STATE, ())]
        if len(columns) == 2:  # joined columns have no names of joints
            check_same_joints(self._attrs, columns[0], columns[1], elements.tolist())

    def renames(self) -> list[str]:
        changed = {key: " + ".join(map(repr, names)) for key, names in self.columns.items() if names != [key]}
        return [f"{names} is called {key!r} in LeRobot." for key, names in changed.items()]

    def omissions(self) -> list[str]:
        left_out = dict(self.left_out)
        if self._has_folder:  # its conversion said so only once
            absent = (
                key for key in by_column(self._attrs, LEROBOT_FEATURES) if key not in (*self.store.schema, *COUNTERS)
            )
            left_out |= dict.fromkeys(absent, "the folder lists it, and has no data for it")
        return [f"{name!r} is left out: {why}." for name, why in left_out.items()]


def _can_number(numbers: Indices) -> bool:
    return bool(numbers.min() >= 0 and numbers.max() < _MOST_NUMBER)


def _stored_numbers(store: ReadOnlyStore) -> Indices | None:
    """Each episode's `episode_index`, unless a merge has left them ambiguous."""
    if "episode_index" not in store.schema or store.schema["episode_index"].dtype.kind not in "iu":
        return None
    positions = np.arange(len(store))
    numbers = snapshot_of(store).column("episode_index").read(positions, 0 * positions).reshape(-1).astype(np.int64)
    return numbers if len(np.unique(numbers)) == len(numbers) == len(store) and _can_number(numbers) else None
