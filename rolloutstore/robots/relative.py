"""Chunks of actions less the state, as LeRobot's relative policies form them before they normalise."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.storage import slices
from rolloutstore.indices import Flags
from rolloutstore.robots.features import ACTION, STATE
from rolloutstore.robots.recorded import Feature, element_names

if TYPE_CHECKING:
    from rolloutstore.robots.view import View

_USUAL = ("gripper",)


class RelativeActions(msgspec.Struct, forbid_unknown_fields=True):
    """The members are named after the policies' options."""

    chunk_size: Annotated[int, msgspec.Meta(ge=1)]
    relative_exclude_joints: tuple[str, ...] = _USUAL

    @classmethod
    def of_policy(cls, policy: Any) -> "RelativeActions | None":
        """From one of LeRobot's configs."""
        if not getattr(policy, "use_relative_actions", False):
            return None
        return cls(len(policy.action_delta_indices), tuple(policy.relative_exclude_joints or ()))

    def elements(self, features: Mapping[str, Feature]) -> Flags:
        """Which are relative. One stays absolute if its name contains an excluded word, in any letter case."""
        action, state = (features.get(key, {}).get("shape", ()) for key in (ACTION, STATE))
        if not (len(action) == len(state) == 1 and action[0] <= state[0]):
            raise ArgumentError(
                f"relative_actions needs the vectors {ACTION!r} and {STATE!r}, and the state at least as wide. Their "
                f"shapes are {action or 'absent'} and {state or 'absent'}. `rename` gives a column such a name, and "
                "add_columns another shape."
            )
        names = [str(name).lower() for name in element_names(features[ACTION]) or [""] * action[0]]
        words = [word.lower() for word in self.relative_exclude_joints if word]
        for word in (word for word in words if word not in _USUAL and not any(word in name for name in names)):
            raise ArgumentError(
                f"relative_exclude_joints has {word!r}, which is in none of the action's names: "
                f"{element_names(features[ACTION])!r:.300}. A store has its names in attrs['names']."
            )
        return np.array([not any(word in name for word in words) for name in names])

    def note(self, features: Mapping[str, Feature]) -> str:
        absolute = np.flatnonzero(~self.elements(features)).tolist()
        return f"Of the action's elements, these stay absolute: {absolute or 'none'}."

    def rows(self, view: "View") -> Iterator[NDArray[Any]]:
        """Those of every chunk that lies within an episode, a few megabytes at a time."""
        is_relative, size = self.elements(view.features), self.chunk_size
        if size > view.lengths.max():
            raise ArgumentError(f"chunk_size is {size}, but the longest episode has {view.lengths.max()} steps.")
        width = len(is_relative)
        for part in slices(int(view.bounds[-1]), size * (8 * width + 64)):
            episodes, steps = view.locate(np.arange(part.start, part.stop))
            if (fits := steps + size <= view.lengths[episodes]).any():
                episodes, steps = episodes[fits], steps[fits]
                rows = view.rows(ACTION, episodes.repeat(size), (steps[:, None] + np.arange(size)).reshape(-1))
                states = view.rows(STATE, episodes, steps).reshape(len(steps), -1)[:, :width]
                amounts = np.where(is_relative, states, 0).astype(np.result_type(states, np.float32))
                yield rows.reshape(-1, width) - amounts.repeat(size, axis=0)
