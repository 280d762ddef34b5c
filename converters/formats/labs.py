"""The files of some well-known projects, which only their own loaders explain."""

from dataclasses import replace
from typing import Any

from rolloutstore.ingest.protocol import FileFormat, SourceEpisode
from rolloutstore.ingest.rows import FrameRows, span

from ..read.reading import Reading
from ..read.stated import episodes_by_marks, whole_episode
from ..read.values import as_rgb, flatten, shape_of


def _is_world_models(content: Any) -> bool:
    if not isinstance(content, dict) or content.keys() != {"observations", "actions", "rewards", "terminals"}:
        return False
    frames, actions, rewards = (shape_of(content[key]) for key in ("observations", "actions", "rewards"))
    return actions in ((1000, 3), (1001, 3)) and len(frames) == 4 and frames[:1] == rewards


def _world_models(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    """It saves 1,000 actions even if the episode ends early, and each frame after the action of its row."""
    values = flatten(content, reading)
    if len(values["actions"]) > len(values["rewards"]):
        reading.notes.leave_out("the rows of 'actions' past the last step", "they were planned and never ran")
    values["actions"] = span(values["actions"], 0, len(values["rewards"]))
    return [whole_episode(values, reading, alignment="action_first")]


def _is_mil(content: Any) -> bool:
    return isinstance(content, dict) and all(len(shape_of(content.get(key))) == 3 for key in ("demoX", "demoU"))


def _mil(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    """A file has the demos of one task, however few their steps."""
    demos = episodes_by_marks(flatten(content, reading), {}, reading, axes="stacked")
    return [replace(demo, alignment="obs_first") for demo in demos]


def _is_aloha(content: Any) -> bool:
    """Only its compressed files need a format."""
    if not isinstance(content, dict):
        return False
    has_cameras = isinstance(content.get("observations"), dict) and "images" in content["observations"]
    return "compress_len" in content or (has_cameras and bool(getattr(content.get("compress"), "value", False)))


def _is_robotwin(content: Any) -> bool:
    cameras = content.get("observation") if isinstance(content, dict) and "joint_action" in content else None
    return isinstance(cameras, dict) and any(isinstance(own, dict) and "rgb" in own for own in cameras.values())


def _encoded_by_opencv(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    """The recorder hands RGB to OpenCV, which takes it for BGR, and the project's loader undoes that."""
    values = flatten({key: child for key, child in content.items() if key != "compress_len"}, reading)
    if "compress_len" in content:
        reading.notes.leave_out("'compress_len'", "each encoded frame marks its own end")
    for key, value in values.items():
        if isinstance(value, FrameRows) and key.startswith(("observations/images/", "observation/")):
            values[key] = as_rgb(value, reading)
    return [whole_episode(values, reading)]


FORMATS = (
    FileFormat(name="world_models", recognises=_is_world_models, episodes=_world_models),
    FileFormat(name="mil", recognises=_is_mil, episodes=_mil),
    FileFormat(name="aloha", recognises=_is_aloha, episodes=_encoded_by_opencv),
    FileFormat(name="robotwin", recognises=_is_robotwin, episodes=_encoded_by_opencv),
)
