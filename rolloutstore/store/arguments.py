"""Checks of users' arguments."""

import operator
from typing import Any

from rolloutstore.errors import ArgumentError


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or (minimum is not None and number < minimum):
        bound = "" if minimum is None else f" of at least {minimum}"
        raise ArgumentError(f"{name} must be an integer{bound}, not {value!r}.")
    return number


def number_between(name: str, value: Any, low: float, high: float) -> float:
    try:
        if low <= value <= high:
            return float(value)
    except TypeError:
        pass
    raise ArgumentError(f"{name} must be a number from {low} to {high}, not {value!r}.")
