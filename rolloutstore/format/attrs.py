"""What the names of a store's columns say, and the attrs that mention them."""

import re
from collections.abc import Mapping
from typing import Any

ELEMENT_NAMES = "names"  # for each column, as the viewer and a LeRobot export show them
VIDEO_KEYS = "lerobot_videos"  # the cameras that were videos rather than images
_OF_THE_ACTION = re.compile(r"(actions?|rewards?|terminated|truncated|terminals?|dones?|discount|next)([./_].*)?")


def belongs_to_the_action(name: str) -> bool:
    """Whether a column's row comes with the action, and so before the observation in an `action_first` store."""
    return _OF_THE_ACTION.fullmatch(name) is not None


def following_renames(attrs: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    followed = dict(attrs)
    reused = set(names.values()) - names.keys()  # what the attrs say of these was about a column that is gone
    if isinstance(labels := attrs.get(ELEMENT_NAMES), Mapping):
        followed[ELEMENT_NAMES] = {names.get(name, name): own for name, own in labels.items() if name not in reused}
    if isinstance(videos := attrs.get(VIDEO_KEYS), list) and all(isinstance(name, str) for name in videos):
        followed[VIDEO_KEYS] = [names.get(name, name) for name in videos if name not in reused]
    return followed
