"""How the package tells the user what is no error: warnings, notes, and text that is safe to print."""

import inspect
import logging
import warnings
from pathlib import Path
from typing import Any

import humanize
import numpy as np

from rolloutstore.errors import RolloutStoreWarning

_PACKAGE = str(Path(__file__).parent)
_ELEMENTS, _CHARACTERS = 6, 300  # the most that `brief` shows


def warn(message: str) -> None:
    """Of a cost, or of something left out. A result that may be wrong is an error instead."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):  # so that it shows the user's line
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RolloutStoreWarning, stacklevel=level)


def inform(message: str) -> None:
    """Of what the user's own option did. Python prints a logged warning by default, but never makes it an error."""
    logging.getLogger("rolloutstore").warning("%s", message)


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a store or a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def size_text(count: float) -> str:
    return humanize.naturalsize(count).replace("Bytes", "B").replace("Byte", "B")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def brief(value: Any, digits: int = 4) -> str:
    """Integers keep every digit, which they would not as numbers in a browser."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        flat = np.array(value, object).reshape(-1)
        more = ["…"] if len(flat) > _ELEMENTS else []
        return "[" + ", ".join([*(brief(element, digits) for element in flat[:_ELEMENTS]), *more]) + "]"
    if isinstance(value, float):
        if 1e9 <= abs(value) < 1e16:  # as a rule a clock, whose leading digits say nothing
            return f"{value:.3f}".rstrip("0").rstrip(".")
        return f"{value:.0f}" if 10**digits - 0.5 <= abs(value) < 1e9 else f"{value:.{digits}g}"
    text = "" if value is None else str(value)
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"


def digits_apart(low: float, high: float) -> int:
    """Enough digits for `brief` to tell two numbers apart."""
    return next((digits for digits in range(4, 18) if brief(low, digits) != brief(high, digits)), 4)
