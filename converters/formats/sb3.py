"""stable-baselines3's replay and rollout buffers: rings of shape (capacity, environments, ...)."""

from typing import Any

from rolloutstore.ingest.protocol import FileFormat, SourceEpisode
from rolloutstore.ingest.recipe import Mark
from rolloutstore.ingest.rows import ARRAYS, whole

from ..read.reading import Reading
from ..read.stated import episodes_by_marks
from ..read.values import Values, flatten
from .buffers import note_settings, number, oldest_first

_SETTINGS = ("observation_space", "action_space", "obs_shape", "device", "env", "goal_selection_strategy")


def recognises(content: Any) -> bool:
    keys = {"buffer_size", "pos", "full", "n_envs", "observations", "actions", "rewards"}
    return isinstance(content, dict) and keys <= content.keys()


def episodes(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    capacity, position, count = (int(number(content[key])) for key in ("buffer_size", "pos", "n_envs"))
    note_settings(content, reading)
    table: Values = {}
    for key, value in flatten(
        {k: v for k, v in content.items() if k not in _SETTINGS and k[0] != "_"}, reading
    ).items():
        if isinstance(value, ARRAYS) and value.ndim and value.shape[:2] != (capacity, count):
            if len(value) != capacity * count:
                continue
            # Once sampled, a rollout buffer has some arrays one environment after another.
            shape = value.shape[1:] if key.startswith(("obs", "act")) else ()
            value = whole(value).reshape(count, capacity, *shape).swapaxes(0, 1)
        if getattr(value, "ndim", 1):
            table[key] = value
    is_full = bool(number(content["full"]))
    # To save memory, a step's next observation overwrites the observation of the row after it.
    skip = int(is_full and bool(number(content.get("optimize_memory_usage", False))))
    size = capacity if is_full else position
    table = oldest_first(table, capacity, 0, size, position % capacity if is_full else 0, skip)
    if skip:
        reading.leave_out("the oldest row", "the buffer has overwritten its observation", is_data=False)
    dones, timeouts = table.get("dones"), table.get("timeouts")
    knows_timeouts = number(content.get("handle_timeout_termination", False))
    if knows_timeouts and isinstance(dones, ARRAYS) and isinstance(timeouts, ARRAYS):
        table["terminated"] = (whole(dones) != 0) & (whole(timeouts) == 0)
    marks: dict[str, Mark] = {"episode_starts": "starts"} if dones is None else {"dones": "ends"}
    return episodes_by_marks(table, marks, reading, axes="time_major") if size > skip else []


FORMAT = FileFormat(name="stable_baselines3", recognises=recognises, episodes=episodes)
