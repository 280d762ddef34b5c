"""Casts that refuse to overflow."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.errors import ArgumentError, CastError
from rolloutstore.format.schema import DTYPES


def numeric_dtype(dtype: Any) -> np.dtype[Any]:
    """Takes NumPy's and torch's dtypes, and their names."""
    try:
        name = np.dtype(str(dtype)[6:] if str(dtype).startswith("torch.") else dtype).name
    except TypeError:
        name = ""
    if name not in DTYPES:
        raise ArgumentError(f"dtype must be bool, an integer type or float16/32/64, not {dtype!r}.")
    return DTYPES[name]


def checked_cast(array: NDArray[Any], dtype: DTypeLike, what: str) -> NDArray[Any]:
    """Floats may round. A value that would overflow, wrap or lose its fraction is a CastError."""
    target = np.dtype(dtype)
    if array.dtype == target:
        return array
    if array.dtype.kind not in "biuf" or target.kind not in "biuf":
        raise CastError(f"{what} is {array.dtype} and cannot be cast to {target}: only numbers can.")
    with np.errstate(all="ignore"):
        result = array.astype(target)
        if target.kind == "f":
            lost = np.isinf(result) & np.isfinite(array)
        else:
            lost = result != array
            if array.dtype.kind == "f" and target.kind != "b":
                # Where a cast saturates, the largest integer compares equal to the float past it.
                lost |= array >= np.float64(np.iinfo(target.name).max + 1)
    if lost.any():
        raise CastError(
            f"{what} holds {array[lost].flat[0]}, which overflows or does not fit {target}. "
            "Choose a wider dtype, or scale the values."
        )
    return result
