"""Turns what a user hands to a Writer into arrays: nested dicts, tensors, and Python numbers."""

from collections.abc import Iterator, Mapping, Sequence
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


def as_rows(
    name: str, value: Any, stored: Column | None, wanted: np.dtype[Any] | None, is_ragged: bool = False
) -> Rows:
    """Arrays keep their dtype unless one is `wanted`. Python numbers take the store's, if they fit exactly."""
    if (ragged := as_ragged_rows(name, value, stored, wanted, is_ragged)) is not None:
        return ragged
    stored = stored if wanted is None else None  # a cast that was asked for may round
    rows: Any = value if has_dtype(value) and isinstance(value.dtype, np.dtype) else _from_python(name, value, stored)
    if not rows.shape:
        raise SchemaError(f"{name!r} is one value, not a row for each step. Pass it in meta= instead.")
    if wanted is not None and rows.dtype != wanted:
        return checked_cast(np.asarray(rows), wanted, repr(name))
    result: Rows = rows
    return result


class RaggedItems:
    """Rows of changing length, as all their items and each row's count of them."""

    def __init__(self, items: Any, counts: Sequence[int]) -> None:
        self._items, self._bounds = items, np.cumsum([0, *counts]).tolist()
        self.shape, self.dtype = (len(counts), None, *items.shape[1:]), items.dtype

    def __getitem__(self, rows: slice) -> list[NDArray[Any]]:
        return [self._items[self._bounds[row] : self._bounds[row + 1]] for row in range(len(self._bounds) - 1)[rows]]


def as_ragged_rows(
    name: str, value: Any, stored: Column | None, wanted: np.dtype[Any] | None, is_ragged: bool
) -> Rows | None:
    """None unless the rows differ in length, or the column is known to be one whose rows may."""
    is_ragged = is_ragged or (stored is not None and stored.is_ragged)
    if has_dtype(value) and value.shape[1:2] == (None,):
        if wanted in (None, value.dtype):
            lazy: Rows = value
            return lazy
        value, is_ragged = value[:], True
    is_listed = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim
    )
    if not (is_listed or (is_ragged and np.ndim(value) > 1)):
        return None
    rows = list(value)
    if not rows or not all(isinstance(row, list | tuple) or (has_dtype(row) and row.shape) for row in rows):
        return None
    counts = [len(row) for row in rows]
    if not is_ragged and len(set(counts)) == 1:
        return None
    return RaggedItems(_items_of(name, rows, stored, wanted), counts)


def _items_of(name: str, rows: list[Any], stored: Column | None, wanted: np.dtype[Any] | None) -> Rows:
    """All rows' items, joined. An empty row may have any dtype and shape, as `[]` has."""
    item = stored.item if stored is not None and stored.is_ragged else None
    filled = [row for row in rows if len(row)]
    if not filled:
        empty = np.asarray(max(rows, key=np.ndim)) if item is None else np.zeros((0, *item.shape), item.dtype)
        return empty.astype(wanted or empty.dtype)
    if not all(map(has_dtype, filled)):
        items = _from_python(name, [each for row in filled for each in row], item if wanted is None else None)
    elif len({(row.dtype, row.shape[1:]) for row in filled}) == 1:
        items = np.concatenate(filled)
    else:
        raise SchemaError(f"The rows of {name!r} differ in dtype or past their first axis. Only that axis may vary.")
    return items if wanted is None else checked_cast(items, wanted, repr(name))


def _from_python(name: str, value: Any, stored: Column | None) -> NDArray[Any]:
    items = list(leaf_items(value))
    if any(isinstance(item, str) for item in items):
        return np.array(value, TEXT)
    array = exact_array(name, value, f"The rows of {name!r} differ in shape past their first axis. Pad them.")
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
