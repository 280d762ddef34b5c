"""Casts that refuse to overflow."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.errors import ArgumentError, CastError, SchemaError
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


def exact_array(name: str, value: Any, if_ragged: str) -> NDArray[Any]:
    """As np.array, which makes floats of integers on both sides of 2**63, such as seeds, and so rounds them."""
    try:
        array = np.array(value)
    except ValueError:
        raise SchemaError(if_ragged) from None
    if array.dtype == np.int32 and all(isinstance(item, int | range) for item in leaf_items(value)):
        return array.astype(np.int64)  # NumPy 1 on Windows
    if array.dtype != np.float64 or not isinstance(value, list | tuple) or not (np.abs(array) >= 2**53).any():
        return array
    numbers = [number for item in leaf_items(value) for number in np.ravel(item).tolist()]
    if all(isinstance(number, int) and number >= 0 for number in numbers):
        return np.array(numbers, np.uint64).reshape(array.shape)
    if any(isinstance(number, int) and number != float(number) for number in numbers):
        raise SchemaError(f"No dtype holds all the numbers of {name!r} exactly. Cast them yourself.")
    return array


def leaf_items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaf_items(item)
    else:
        yield value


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


def exact_cast(array: NDArray[Any], dtype: DTypeLike) -> NDArray[Any] | None:
    """None unless the values are numbers that stay exactly as they are."""
    try:
        cast = checked_cast(array, dtype, "")
        back = checked_cast(cast, array.dtype, "")  # since NumPy compares an integer with a float as floats
    except CastError:
        return None
    return cast if cast is array or np.array_equal(back, array, equal_nan=True) else None
