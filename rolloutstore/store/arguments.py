"""Checks of users' arguments."""

import operator
from typing import Any

from rolloutstore.errors import ArgumentError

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


def number_between(name: str, value: Any, low: float, high: float) -> float:
    try:
        if low <= value <= high:
            return float(value)
    except (TypeError, ValueError, RuntimeError):  # the last two from arrays and tensors
        pass
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r}.")
