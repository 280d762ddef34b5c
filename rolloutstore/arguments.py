"""Checks of users' arguments."""

import json
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore import pictures
from rolloutstore.errors import ArgumentError, unknown_column

EVERY_COLUMN = "*"
_T = TypeVar("_T")
_LARGEST_COUNT = 1 << 48  # so that arithmetic on counts stays inside int64


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ArgumentError(f"{name} must be an integer{bound}, not {value!r}.")
    return number


def keep_whole_numbers(options: Any, *, optional: tuple[str, ...] = (), **minimums: int | None) -> None:
    """Checks a frozen dataclass's attributes and makes them Python integers, since NumPy's wrap around."""
    for name, minimum in minimums.items():
        if name not in optional or getattr(options, name) is not None:
            number = whole_number(name, getattr(options, name), minimum)
            if abs(number) > _LARGEST_COUNT:
                raise ArgumentError(f"{name} must be at most {_LARGEST_COUNT} in size, not {number}.")
            object.__setattr__(options, name, number)


def integers(name: str, values: Any) -> NDArray[np.int64]:
    """One integer or many, in any kind of collection."""
    is_array = hasattr(values, "__array__") or not isinstance(values, Iterable) or isinstance(values, str | Mapping)
    array = np.asarray(values if is_array else list(values))
    if array.dtype.hasobject and all(hasattr(item, "as_py") for item in array.flat):  # cells of store.episodes
        array = np.array([item.as_py() for item in array.flat]).reshape(array.shape)
    if array.size and array.dtype.kind not in "iu":
        hint = " For a mask, take store.episodes['id'] where it is true." if array.dtype == bool else ""
        raise ArgumentError(f"{name} must be integers, not {values!r:.80}.{hint}")
    return array.astype(np.int64)


def as_array(values: Any, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """Also of a tensor on any device. NumPy has no bfloat16, so that becomes float32, which holds it exactly."""
    if hasattr(values, "detach"):
        values = (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
    return np.asarray(values, dtype)


def picture_size(value: Any) -> tuple[int, int]:
    """(height, width), or one number for both."""
    sides = list(value) if isinstance(value, list | tuple) else [value, value]
    if len(sides) != 2:
        raise ArgumentError(f"resize must be (height, width) or one number, not {value!r}.")
    return whole_number("resize", sides[0], 1), whole_number("resize", sides[1], 1)


def picture_sizes(value: Any) -> dict[str, tuple[int, int]]:
    """`resize=` as a dict from columns or groups to sizes. The key "*" stands for all other pictures."""
    given = {} if value is None else value if isinstance(value, Mapping) else {EVERY_COLUMN: value}
    return {name: picture_size(size) for name, size in given.items()}


def size_for(
    sizes: Mapping[str, tuple[int, int]], name: str, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> tuple[int, int] | None:
    """What `picture_sizes` says of one column. None leaves it as it is."""
    if name in sizes:
        if not pictures.can_be_resized(dtype, shape):
            raise ArgumentError(f"resize names {name!r}, but its rows of {dtype}{list(shape)} are no pictures.")
        return sizes[name]
    if not pictures.is_resized_unasked(name, dtype, shape):
        return None
    return option_for(name, sizes) or sizes.get(EVERY_COLUMN)


def plain_json(attrs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        plain: dict[str, Any] = json.loads(json.dumps(dict(attrs), allow_nan=False, default=_as_python))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"attrs must be plain JSON (strings, finite numbers, lists, dicts): {error}.") from None
    return plain


def _as_python(value: object) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biufU":
        raise TypeError(f"{value!r:.60} is none of those")
    return value.tolist()


def number_between(name: str, value: Any, low: float, high: float) -> float:
    try:
        if hasattr(value, "__float__") and not isinstance(value, str) and low <= float(value) <= high:
            return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # from arrays, tensors and huge integers
        pass
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r}.")


def groups_of(name: str) -> list[str]:
    """The name, then each group that holds it: "obs/cam/left", "obs/cam", "obs"."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), 0, -1)]


def option_for(name: str, options: Mapping[str, _T]) -> _T | None:
    """The option of the column, or else of its nearest group."""
    return next((options[key] for key in groups_of(name) if key in options), None)


def check_keys(option: str, keys: Iterable[str], names: Iterable[str]) -> None:
    known = dict.fromkeys(group for name in names for group in groups_of(name))
    for key in keys:
        if key not in known:
            raise ArgumentError(f"{option} names a column that is not there. {unknown_column(key, known)}")


def listed(names: str | Iterable[str]) -> list[str]:
    """One name or several."""
    return [names] if isinstance(names, str) else list(names)


def column_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(
            f"This takes the name of one column, not {name!r:.60}. To use several columns or a computed one as one, "
            "store it with add_columns."
        )
    return name
