"""What a LeRobot folder says of itself, and how a store's attrs keep that."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.schema import ELEMENT_NAMES, LEROBOT_FEATURES, LEROBOT_STATS

INFO, STATS, EXPORT_NOTE = "meta/info.json", "meta/stats.json", "meta/rolloutstore.json"
TASK = "task"
COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")
LANGUAGE = ("language_persistent", "language_events")  # lists of messages, which a store holds as JSON text
# What LeRobot itself puts into the table of episodes.
EPISODE_COLUMNS = re.compile(r"(data|videos|meta|stats)/.*|episode_index|length|tasks|dataset_(from|to)_index")
# A per-episode value, where episodes have several tasks: their list as JSON. LeRobot splits episodes by the first.
LISTED_TASKS = "listed_tasks"
TOOLS = "lerobot_tools"  # an attr: the functions that those messages may call
STATS_FRAMES = "lerobot_frames"  # an attr: how many frames the dataset had, whose statistics were kept
DEPTH_CODES = 1 << 12
Feature = dict[str, Any]


def attrs_of(folder: Path, info: Mapping[str, Any]) -> dict[str, Any]:
    """All that LeRobot's metadata tells and the columns do not."""
    features = _storable(info["features"])
    stats = json.loads((folder / STATS).read_bytes()) if (folder / STATS).is_file() else {}
    attrs = {
        "fps": info["fps"],
        ELEMENT_NAMES: {key: names for key, feature in features.items() if (names := element_names(feature))},
        LEROBOT_FEATURES: features,
        LEROBOT_STATS: _storable(stats),
    }
    optional = {"robot_type": info.get("robot_type"), TOOLS: info.get("tools")}
    return attrs | {name: value for name, value in optional.items() if value}


def _storable(by_feature: Mapping[str, Any]) -> dict[str, Any]:
    """Without the entries that hold NaN, which attrs cannot."""
    kept = {}
    for key, entry in by_feature.items():
        with suppress(ValueError):
            kept[key] = json.loads(json.dumps(entry, allow_nan=False))
    return kept


def element_names(feature: Mapping[str, Any]) -> list[str] | None:
    """They may lie in groups, as in {"motors": [...]}. Those of a camera name its axes instead."""
    names = feature.get("names")
    if isinstance(names, dict) and all(isinstance(group, list) for group in names.values()):
        names = [name for group in names.values() for name in group]
    return names if isinstance(names, list) and [len(names)] == list(feature.get("shape") or ()) else None


def is_camera(feature: Mapping[str, Any]) -> bool:
    return feature.get("dtype") in ("video", "image")


def is_depth(feature: Mapping[str, Any]) -> bool:
    info = _info_of(feature)
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def depth_unit(feature: Mapping[str, Any]) -> str | None:
    """That of the feature's statistics, and of its frames if they are images: "m", "mm", or None if unknown."""
    return _info_of(feature).get("depth_unit")


def _info_of(feature: Mapping[str, Any]) -> dict[str, Any]:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def in_unit(depth: Any, unit: str | None, wanted: str | None) -> Any:
    """Floats, as an array or a tensor. They stay as they are if either unit is unknown."""
    if None in (unit, wanted) or unit == wanted:
        return depth
    return depth * 1000.0 if unit == "m" else depth / 1000.0


class DepthScale(NamedTuple):
    """A depth video's 12-bit codes are evenly spaced in metres, or in the logarithm of shifted metres."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True

    @classmethod
    def of(cls, feature: Mapping[str, Any]) -> "DepthScale":
        given = {name: _info_of(feature).get(f"video.{name}") for name in cls._fields}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @property
    def ends(self) -> tuple[float, float]:
        """What the first and the last code stand for, before any logarithm is undone."""
        low, high = self.depth_min, self.depth_max
        return (math.log(low + self.shift), math.log(high + self.shift)) if self.use_log else (low, high)

    def stored_levels(self) -> NDArray[Any]:
        """Each code in uint16 millimetres. Where those would not tell the codes apart, in float32 metres."""
        levels = np.linspace(*self.ends, DEPTH_CODES)
        metres = np.exp(levels) - self.shift if self.use_log else levels
        millimetres = np.rint(metres * 1000).clip(0, 65535).astype(np.uint16)
        return millimetres if np.diff(millimetres).all() else metres.astype(np.float32)
