"""A value as short text."""

from typing import Any

import numpy as np

_ELEMENTS, _CHARACTERS = 6, 300


def brief(value: Any) -> str:
    """Integers keep every digit, which they would not as numbers in a browser."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        flat = np.array(value, object).reshape(-1)
        return "[" + ", ".join([*map(brief, flat[:_ELEMENTS]), *["…"] * (len(flat) > _ELEMENTS)]) + "]"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    text = "" if value is None else str(value)
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…"
