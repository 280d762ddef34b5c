"""Several stores as one LeRobot dataset, in which each has its share of the frames."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.indices import Flags, Floats, Indices
from rolloutstore.robots.features import ACTION, OBSERVATION, counter, depth_info
from rolloutstore.robots.recorded import COUNTERS, LANGUAGE, Feature, element_names, in_unit, is_camera, is_depth
from rolloutstore.robots.view import StoreView, View

SOURCE = "dataset_index"  # LeRobot's name for it
_MOST_FRAMES = 10**9  # LeRobot's sampler holds eight bytes for each


class MixedView(View):
    """A source gets its share by repeating frames within their episodes.

    Copies of whole episodes would be simpler, but LeRobot would then hold out one copy and train on another.
    """

    def __init__(self, sources: Mapping[str, StoreView], shares: Floats | None) -> None:
        """The sources are named as errors should name them. Without `shares`, every frame comes once."""
        self._names = list(sources)
        self._sources = views = list(sources.values())
        if len({view.rate for view in views}) > 1:
            rates = ", ".join(f"{name} has {view.rate or 'none'}" for name, view in sources.items())
            raise ArgumentError(
                f"The sources differ in their frame rates: {rates}. A chunk of actions would last longer in one than "
                "in another. To mix them step for step all the same, put a line such as `fps = 30` at the top."
            )
        self.rate, robots = views[0].rate, {view.robot_type for view in views}
        self.robot_type = robots.pop() if len(robots) == 1 else None
        self.tools = list({repr(tool): tool for view in views for tool in view.tools or ()}.values())
        counts = [len(view.lengths) for view in views]
        self._owners, self._firsts = np.repeat(np.arange(len(views)), counts), np.cumsum([0, *counts])
        self.numbers, self.lengths = np.arange(sum(counts)), np.concatenate([view.lengths for view in views])
        self.bounds = _stretched_bounds(views, shares)
        self.values = pa.table({SOURCE: self._owners})
        self.features = {}
        for key in dict.fromkeys(key for view in views for key in view.features if key not in (*COUNTERS, SOURCE)):
            owners = {name: view for name, view in sources.items() if key in view.features}
            if len(owners) == len(views) or _may_be_absent(key, next(iter(owners.values())).features[key]):
                self.features[key] = _common(key, owners)
        self.features |= {key: counter(key) for key in (*COUNTERS, SOURCE)}
        cameras = (key for key, feature in self.features.items() if is_camera(feature))
        self.masked = [key for key in cameras if not all(key in view.features for view in views)]

    def check_relative(self, elements: Indices) -> None:
        for view in self._sources:
            view.check_relative(elements)

    def has(self, key: str, episodes: Indices) -> Flags:
        return np.array([key in view.features for view in self._sources])[self._owners[episodes]]

    def _by_source(self, key: str, episodes: Indices) -> Iterator[tuple[int, Flags, Indices]]:
        """Each source that has the feature, which of the episodes are its own, and their positions in it."""
        owners = self._owners[episodes]
        for source in np.unique(owners).tolist():
            if key in self._sources[source].features:
                yield source, owners == source, episodes[owners == source] - self._firsts[source]

    def rows(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        if key == "index":  # the first of the frames that show the step
            first, stop = self.bounds[episodes], self.bounds[episodes + 1]
            return first - steps * (first - stop) // self.lengths[episodes]
        if key in ("episode_index", SOURCE):
            return self._owners[episodes] if key == SOURCE else episodes
        dtype, shape = self.features[key]["dtype"], self.features[key]["shape"]
        blank = {"string": "", "language": "[]"}.get(dtype, 0)
        out = np.full((len(steps), *shape), blank, dtype if blank == 0 else object)
        for source, own, positions in self._by_source(key, episodes):
            rows = self._sources[source].rows(key, positions, steps[own])
            rows = self._tasks[1][source][rows] if key == "task_index" else rows
            rows = rows.reshape(len(rows), *self._sources[source].features[key]["shape"])
            out[own, ..., : rows.shape[-1]] = rows
        return out[:, 0] if shape == (1,) else out

    def frames(self, key: str, episodes: Indices, steps: Indices, *, cached: bool = True) -> NDArray[Any]:
        (channels, height, width), has_depth = self.frame_shape(key), is_depth(self.features[key])
        out = np.zeros((len(steps), channels, height, width), np.float32 if has_depth else np.uint8)
        for source, own, positions in self._by_source(key, episodes):
            view = self._sources[source]
            frames = view.frames(key, positions, steps[own], cached=cached, size=(height, width))
            out[own] = in_unit(frames, view.unit_of(key), self.unit_of(key)) if has_depth else frames
        return out

    def frame_shape(self, key: str) -> tuple[int, int, int]:
        height, width, channels = self.features[key]["shape"]
        return channels, height, width

    def unit_of(self, key: str) -> str | None:
        return "mm"

    @cached_property
    def _tasks(self) -> tuple[dict[int, str], list[Indices]]:
        """The texts, and for each source a table from its own indices to theirs."""
        texts = dict(enumerate(dict.fromkeys(text for view in self._sources for text in view.tasks.values())))
        numbers, tables = {text: number for number, text in texts.items()}, []
        for view in self._sources:
            tables.append(np.zeros(max(view.tasks) + 1, np.int64))
            tables[-1][list(view.tasks)] = [numbers[text] for text in view.tasks.values()]
        return texts, tables

    @property
    def tasks(self) -> dict[int, str]:
        return self._tasks[0]

    def tasks_of(self, episode: int) -> list[str]:
        source = int(self._owners[episode])
        return self._sources[source].tasks_of(episode - self._firsts[source])

    def recorded_stats(self) -> dict[str, Any]:
        return {}

    def state(self) -> object:
        return [view.state() for view in self._sources], self.bounds.tolist()

    def lacking_actions(self) -> list[str]:
        lacking = [name for name, view in zip(self._names, self._sources, strict=True) if ACTION not in view.features]
        return [name for view in self._sources for name in view.lacking_actions()] or lacking

    def notes(self) -> list[str]:
        notes, frames = [], np.diff(self.bounds[self._firsts])
        for name, view, first, count in zip(self._names, self._sources, self._firsts, frames, strict=False):
            notes.append(f"{name}: {count / frames.sum():.1%} of the frames, in the episodes from {first} on.")
            others = [f"{key!r} is left out: another source lacks it." for key in view.features.keys() - self.features]
            notes += [f"  {note}" for note in (*view.renames(), *view.omissions(), *sorted(others))]
        return notes + self.lacks()

    def episode_order(self) -> Indices:
        """The sources take turns, or a task that they share would be held out from the last source alone."""
        first, stop = self._firsts[self._owners], self._firsts[self._owners + 1]
        return np.argsort((self.numbers - first + 0.5) / (stop - first), kind="stable")


def _stretched_bounds(views: list[StoreView], shares: Floats | None) -> Indices:
    """The source with the most frames for its share has each of them once."""
    sizes = np.array([view.bounds[-1] for view in views])
    totals = sizes if shares is None else shares * (sizes / shares).max()
    if totals.sum() > max(_MOST_FRAMES, sizes.sum()):
        raise ArgumentError(
            f"With these weights the mixture would have {totals.sum():.2g} frames, since no source loses any, and the "
            f"limit is {_MOST_FRAMES:.0e}. Give the largest source more weight, or use fewer of its episodes."
        )
    own = [view.bounds * round(total) // view.bounds[-1] for view, total in zip(views, totals.tolist(), strict=True)]
    return np.cumsum(np.concatenate([[0], *map(np.diff, own)]))


def _may_be_absent(key: str, feature: Feature) -> bool:
    """What a policy may see is filled in. Other features that some source lacks are left out."""
    return is_camera(feature) or key.startswith(OBSERVATION) or key in LANGUAGE


def _common(key: str, sources: Mapping[str, StoreView]) -> Feature:
    """A feature that holds the rows of all these sources."""
    features = [view.features[key] for view in sources.values()]
    if len(set(map(_kind, features))) > 1:
        kinds = ", ".join(f"{_kind(view.features[key])} in {name}" for name, view in sources.items())
        raise SchemaError(f"{key!r} is {kinds}. Give it another name in one with `rename`, or `drop` it.")
    if is_camera(features[0]):
        return _common_camera(key, sources)
    if features[0]["dtype"] in ("string", "language"):
        return features[0]
    dtype, widest = np.result_type(*(own["dtype"] for own in features)), max(features, key=lambda own: own["shape"])
    orders = {tuple(names) for own in features if (names := element_names(own))}
    if key.startswith((ACTION, OBSERVATION)) and len(set(map(frozenset, orders))) < len(orders):
        raise SchemaError(
            f"The sources have the elements of {key!r} in different orders: {sorted(orders)!r:.400}. Put them in one "
            "with add_columns, and make attrs['names'] agree with set_attrs."
        )
    names = element_names(widest)
    is_agreed = names is not None and all(list(order) == names[: len(order)] for order in orders)
    return {"dtype": dtype.name, "shape": widest["shape"], "names": names if is_agreed else None}


def _kind(feature: Feature) -> str:
    if is_camera(feature):
        return "depth" if is_depth(feature) else "a camera"
    if feature["dtype"] in ("string", "language"):
        return "text"
    return f"numbers of shape {(*feature['shape'][:-1], 'any')}" if len(feature["shape"]) > 1 else "a vector"


def _common_camera(key: str, sources: Mapping[str, StoreView]) -> Feature:
    _, height, width = np.max([view.frame_shape(key) for view in sources.values()], axis=0)
    names = ["height", "width", "channels"]
    if not is_depth(next(iter(sources.values())).features[key]):
        return {"dtype": "video", "shape": (int(height), int(width), 3), "names": names}
    for name in (name for name, view in sources.items() if view.unit_of(key) is None):
        raise SchemaError(f"The depth {key!r} has no unit in {name}. Put `depth_unit` in its info.json, or `drop` it.")
    return {"dtype": "video", "shape": (int(height), int(width), 1), "names": names, "info": depth_info("mm")}
