"""Turns what a user hands to a Writer into arrays: nested dicts, tensors, and Python numbers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SchemaError
from rolloutstore.format.casting import checked_cast, exact_array, exact_cast, leaf_items
from rolloutstore.format.schema import TEXT, Column, check_text
from rolloutstore.writing.new_segment import Rows

# These belong to an action, so they cannot have a row after the last one.
_PER_ACTION = ("action", "reward", "terminated", "truncated", "done")


def flatten(tree: Mapping[str, Any]) -> dict[str, Any]:
    """{"obs": {"pixels": x}} becomes {"obs/pixels": x}."""
    if not hasattr(tree, "keys"):
        raise SchemaError(f"Expected a dict from names to values, but got {type(tree).__name__}.")
    flat: dict[str, Any] = {}
    try:
        leaves = list(_leaves(tree, ""))
    except RecursionError:
        raise SchemaError("A dict or list holds itself, or is nested too deeply. Give plain nested dicts.") from None
    for name, value in leaves:
        if name in flat:
            raise SchemaError(f"Two values have the name {name!r}, one of them nested. Rename one.")
        flat[name] = value
    return flat


def _leaves(tree: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key in tree.keys():  # noqa: SIM118  an Episode or an npz file is no dict
        name, value = prefix + check_text(key, "A name"), tree[key]
        if isinstance(value, Mapping):
            yield from _leaves(value, name + "/")
        else:
            yield name, _without_tensors(name, value)


def _without_tensors(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(name, item) for item in value]
    if not hasattr(value, "detach"):
        return value
    try:
        return value.detach().cpu().numpy()
    except TypeError:
        raise SchemaError(f"{name!r} is a {value.dtype} tensor, which cannot be stored. Cast it: .float().") from None


def has_dtype(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def as_rows(name: str, value: Any, stored: Column | None, wanted: np.dtype[Any] | None) -> Rows:
    """Arrays keep their dtype unless one is `wanted`. Python numbers take the store's, if they fit exactly."""
    stored = stored if wanted is None else None  # a cast that was asked for may round
    rows: Any = value if has_dtype(value) and isinstance(value.dtype, np.dtype) else _from_python(name, value, stored)
    if not rows.shape:
        raise SchemaError(f"{name!r} is one value, not a row for each step. Pass it in meta= instead.")
    if wanted is not None and rows.dtype != wanted:
        return checked_cast(np.asarray(rows), wanted, repr(name))
    result: Rows = rows
    return result


def _from_python(name: str, value: Any, stored: Column | None) -> NDArray[Any]:
    items = list(leaf_items(value))
    if any(isinstance(item, str) for item in items):
        return np.array(value, TEXT)
    try:
        array = exact_array(name, value)
    except SchemaError:
        raise
    except ValueError:
        raise SchemaError(f"The rows of {name!r} differ in shape. Pad them to one shape.") from None
    typed = {np.asarray(item).dtype for item in items if has_dtype(item)}
    if array.dtype.kind not in "biuf" or (len(typed) == 1 and all(map(has_dtype, items))):
        return array
    # A reward that happens to be whole in the first episode must not make the column an integer one.
    default = np.dtype(np.float64) if name == "reward" and not typed and array.dtype.kind == "i" else array.dtype
    target = stored.dtype if stored and not stored.is_text else typed.pop() if len(typed) == 1 else default
    if (cast := exact_cast(array, target)) is not None:
        return cast
    if stored is not None:
        raise SchemaError(
            f"{name!r} has Python numbers that the store's {stored} cannot hold exactly. Cast them yourself, "
            f"or name the dtype from the first episode on: Writer(..., dtypes={{{name!r}: 'float32'}})."
        )
    return array


def count_steps(columns: Mapping[str, Rows], stored: Mapping[str, Column]) -> int:
    """The episode's length: what the store's columns imply, else the fewest rows of any column."""
    counts = {name: rows.shape[0] for name, rows in columns.items()}
    known = [count - stored[name].final for name, count in counts.items() if name in stored]
    length = min(counts.values(), default=0)
    if known and len(set(known)) == 1:
        length = known[0]
    overlong = any(counts.get(name, 0) > length for name in _PER_ACTION if name not in stored)
    if overlong or any(count - length not in (0, 1) for count in counts.values()):
        found = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise SchemaError(
            f"The columns' rows disagree: {found}. Give each a row for every step; observations may have one more."
        )
    return length
