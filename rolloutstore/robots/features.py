"""The name and the description that LeRobot gets for each column of a store."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rolloutstore import pictures
from rolloutstore.errors import SchemaError
from rolloutstore.format.schema import Column
from rolloutstore.ingest.names import find_roles
from rolloutstore.robots.recorded import COUNTERS, LANGUAGE, TASK, Feature, element_names, is_camera, is_depth

ACTION, STATE, OBSERVATION = "action", "observation.state", "observation."
# The first of these that a store has is the robot's state. "" is an observation without parts.
_STATES = ("state", "", "proprio", "qpos", "agent_pos", "joint_states.position")
_OUTCOMES = {"reward": "next.reward", "done": "next.done", "terminated": "next.done", "truncated": "next.truncated"}
_AXES = ["height", "width", "channels"]


def _is_colour_or_grey(name: str, column: Column) -> bool:
    if column.dtype != np.uint8 or len(column.shape) not in (2, 3):
        return False
    height, width, channels = pictures.sides_of(column.shape)
    is_grey = channels == 1 and min(height, width) >= 32 and pictures.is_blended(name, column.dtype, column.shape)
    return channels == 3 or is_grey


def _is_vector(column: Column) -> bool:
    return not column.is_text and len(column.shape) <= 1


def _why_left_out(name: str, column: Column, role: str | None) -> str | None:
    if column.is_ragged:
        return "LeRobot has no rows of changing length"
    if role == "next_obs" and _is_colour_or_grey(name, column):
        return "LeRobot shows every camera to the policy, and this one shows the next step"
    return None


def columns_by_key(
    columns: Mapping[str, Column], rename: Mapping[str, str], keeps_names: bool
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The columns of each feature, which are joined if there are several. Then why the others are left out."""
    roles = {} if keeps_names else find_roles(columns, {})
    reasons = {name: _why_left_out(name, column, roles.get(name)) for name, column in columns.items()}
    kept = {name: column for name, column in columns.items() if not reasons[name] and name not in (*COUNTERS, TASK)}
    keys = {name: name.replace("/", ".") for name in kept}
    keys = keys if keeps_names else keys | _usual_keys(kept, roles, taken={*keys.values(), *rename.values()})
    asked = {name: new for name, new in rename.items() if name in kept}
    grouped = defaultdict(list)
    for name in (*asked, *(name for name in kept if name not in asked)):
        grouped[asked.get(name, keys[name])].append(name)
    for key, names in grouped.items():
        if key in (*COUNTERS, TASK):
            raise SchemaError(
                f"{names[0]!r} cannot be called {key!r}, which LeRobot fills itself. Choose another name."
            )
        is_meant = set(names) <= asked.keys() or (key == ACTION and all(roles.get(name) == ACTION for name in names))
        if len(names) > 1 and not (is_meant and all(_is_vector(columns[name]) for name in names)):
            raise SchemaError(f"{names[0]!r} and {names[1]!r} would both be {key!r} in LeRobot. Rename one.")
    order = dict.fromkeys(asked.get(name, keys[name]) for name in kept)
    return {key: grouped[key] for key in order}, {name: why for name, why in reasons.items() if why}


def _usual_keys(columns: Mapping[str, Column], roles: Mapping[str, str], taken: set[str]) -> dict[str, str]:
    """For the columns that LeRobot's policies would not find under their own names."""
    keys, vectors = {}, {}
    for name, column in columns.items():
        role, path = roles.get(name), (name.partition("/")[2] if name in roles else name).replace("/", ".")
        if name.startswith(OBSERVATION):
            continue
        if _is_colour_or_grey(name, column):
            keys[name] = f"observation.images.{path.removeprefix('images.')}" if path else "observation.image"
        elif not _is_vector(column):
            continue
        elif role == ACTION and ACTION not in taken:
            keys[name] = ACTION
        elif role in _OUTCOMES and not path and _OUTCOMES[role] not in (*taken, *keys.values()):
            keys[name] = _OUTCOMES[role]
        elif role in ("obs", None):
            vectors[path] = name
            keys |= {name: OBSERVATION + path} if role and path and column.dtype.kind == "f" else {}
    state = next((vectors[path] for path in _STATES if path in vectors), None)
    return keys | ({state: STATE} if state and STATE not in taken else {})


def described(key: str, columns: Mapping[str, Column], names: Mapping[str, Any], recorded: Feature) -> Feature:
    """`names` are those of each column's elements. `recorded` is how LeRobot described the column, if it did."""
    if len(columns) > 1:
        return _joined(columns, names)
    ((name, column),) = columns.items()
    if key in LANGUAGE and column.is_text:
        return {"dtype": "language", "shape": (1,), "names": None}
    if camera := _camera(key, name, column, recorded):
        return camera
    own = {"dtype": "string" if column.is_text else column.dtype.name, "shape": column.shape or (1,)}
    recorded = {} if is_camera(recorded) or list(recorded.get("shape", ())) != list(own["shape"]) else recorded
    is_as_recorded = names.get(name) == element_names(recorded)
    return recorded | own | {"names": recorded.get("names") if is_as_recorded else names.get(name)}


def _joined(columns: Mapping[str, Column], names: Mapping[str, Any]) -> Feature:
    elements = []
    for name, column in columns.items():
        own = names.get(name) or range(column.shape[0] if column.shape else 0)
        elements += [f"{name}/{element}" for element in own] or [name]
    dtype = np.result_type(*(column.dtype for column in columns.values()))
    return {"dtype": dtype.name, "shape": (len(elements),), "names": elements}


def _camera(key: str, name: str, column: Column, recorded: Feature) -> Feature | None:
    """Depth is a camera only if LeRobot or its name says so, since most policies fail on a single channel."""
    if column.is_text or len(column.shape) not in (2, 3) or (recorded and not is_camera(recorded)):
        return None
    height, width, channels = pictures.sides_of(column.shape)
    is_named = key.startswith("observation.image") and pictures.holds_depth_or_labels(name, column.dtype, column.shape)
    has_depth = channels == 1 and column.dtype != np.uint8 and (is_depth(recorded) or is_named)
    if not (has_depth or (column.dtype == np.uint8 and (recorded or _is_colour_or_grey(name, column)))):
        return None
    shape = (height, width, channels if recorded or has_depth else 3)
    if recorded and is_depth(recorded) == has_depth:
        is_right = sorted(recorded.get("shape", ())) == sorted(shape) and _has_three(recorded.get("names"))
        return recorded | ({"shape": tuple(recorded["shape"])} if is_right else {"shape": shape, "names": _AXES})
    feature = {"dtype": recorded.get("dtype", "image"), "shape": shape, "names": _AXES}
    return feature | ({"info": depth_info(unit_by_dtype(column.dtype))} if has_depth else {})


def _has_three(names: Any) -> bool:
    return isinstance(names, Sequence) and len(names) == 3


def unit_by_dtype(dtype: np.dtype[Any]) -> str:
    """LeRobot's rule for depth, which a store follows too."""
    return "m" if dtype.kind == "f" else "mm"


def depth_info(unit: str | None) -> dict[str, Any]:
    return {"is_depth_map": True} | ({"depth_unit": unit} if unit else {})


def counter(key: str) -> Feature:
    return {"dtype": "float32" if key == "timestamp" else "int64", "shape": (1,), "names": None}
