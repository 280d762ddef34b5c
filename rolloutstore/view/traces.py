"""An episode's numeric columns as lines to plot, of bounded size however long it is."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.schema import Column
from rolloutstore.format.storage import slices
from rolloutstore.messages import brief, digits_apart
from rolloutstore.store.column_view import ColumnView
from rolloutstore.view.frames import is_camera

MAX_LINES = 8
_FIRST = ("action", "reward", "priority", "age")
_ROUNDING = {"float32": 2.5e-7, "float64": 4e-12}
_ROUNDING_NEAR_ZERO = 1e-14
_NOT_FINITE: dict[str, Callable[[Any], Any]] = {"nan": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}


class Trace(NamedTuple):
    steps: NDArray[np.int64]
    heights: NDArray[np.float64]  # [lines, steps], from 0 to 1, and NaN where a value is not finite
    extent: tuple[str, str] | None  # the values at heights 0 and 1, if any is finite
    marks: list[tuple[str, int, int]]  # "nan", "inf" or "-inf" in any element, drawn or not, and from when to when
    wobble: float = 0  # the rounding noise that was drawn flat


def is_age(name: str, column: Column) -> bool:
    """The seconds from a stream's sample to its step, as a conversion of streams with their own clocks stores them."""
    return name.startswith("age/") and column.dtype.kind == "f" and not column.shape


def as_plotted(column: Column) -> Column:
    """Of rows of changing length, the plot shows how many items each has."""
    return replace(column, dtype=np.dtype(np.int64), shape=()) if column.is_ragged else column


def plotted_rows(column: Column, rows: NDArray[Any]) -> NDArray[Any]:
    return np.array(list(map(len, rows)), np.int64) if column.is_ragged else rows


def plotted_columns(columns: Mapping[str, Column], is_drawn: Callable[[Column], object] = is_camera) -> list[str]:
    """Action, reward, priority and ages come first, whatever their shape, and flags last."""
    names = [
        name
        for name, column in columns.items()
        if not column.is_text and (not is_drawn(column) or name.partition("/")[0] in _FIRST)
    ]

    def rank(name: str) -> tuple[int, bool]:
        head = name.partition("/")[0]
        return _FIRST.index(head) if head in _FIRST else len(_FIRST), columns[name].dtype == bool

    return sorted(names, key=rank)


def trace(view: ColumnView, steps: range, points: int, elements: Sequence[int] = range(MAX_LINES)) -> Trace:
    """Of the view's first episode. A long one is cut into runs that each give their lowest and highest value."""
    column, count = as_plotted(view.column), len(steps)
    chosen = [element for element in elements if element < math.prod(column.shape)]
    runs = count if count <= points else points // 2
    starts = np.arange(runs + 1) * count // runs
    is_float = column.dtype.kind == "f"
    lows, highs = (np.zeros((runs, len(chosen)), np.float64 if is_float else column.dtype) for _ in range(2))
    found = {kind: np.zeros(runs, bool) for kind in (_NOT_FINITE if is_float else ())}
    for part in slices(count, column.row_bytes + 8 * len(chosen)):
        rows = plotted_rows(view.column, view.read_run(0, steps.start + part.start, steps.start + part.stop))
        rows = rows.reshape(len(rows), -1)
        owners = np.searchsorted(starts, np.arange(part.start, part.stop), "right") - 1
        for kind, flags in found.items():
            flags[owners[_NOT_FINITE[kind](rows).any(axis=1)]] = True
        values = np.where(np.isfinite(rows[:, chosen]), rows[:, chosen], np.nan) if is_float else rows[:, chosen]
        cuts = np.flatnonzero(np.diff(owners, prepend=-1))
        for extremes, extreme in ((lows, np.fmin), (highs, np.fmax)):
            reduced = extreme.reduceat(values, cuts)
            if starts[owners[0]] < part.start:  # the run began in the piece before
                reduced[0] = extreme(reduced[0], extremes[owners[0]])
            extremes[owners[cuts]] = reduced
    starts += steps.start
    marks = [
        (kind, int(starts[first]), int(starts[stop]) - 1)
        for kind, flags in found.items()
        for first, stop in np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    ]
    if runs == count:
        return _scaled(starts[:-1], lows.T, column, marks)
    return _scaled(np.repeat(starts[:-1], 2), np.stack([lows, highs], axis=1).reshape(2 * runs, -1).T, column, marks)


def rounding_noise(dtype: np.dtype[Any], low: float, high: float) -> float:
    """By how much floats of this size may differ through rounding alone."""
    return max(_ROUNDING.get(dtype.name, 0) * max(abs(low), abs(high)), _ROUNDING_NEAR_ZERO)


def _scaled(steps: NDArray[np.int64], values: NDArray[Any], column: Column, marks: list[tuple[str, int, int]]) -> Trace:
    if column.dtype == bool:
        return Trace(steps, values.astype(np.float64), ("0", "1"), marks)
    if np.isnan(values).all():
        return Trace(steps, values, None, marks)
    low, high = np.nanmin(values).item() + 0, np.nanmax(values).item() + 0  # which turns -0.0 into 0.0
    if column.dtype.kind == "f":
        noise = rounding_noise(column.dtype, low, high)
        above = values / 2 - low / 2  # halved, so that the widest range of float64 does not overflow
    else:
        noise = 0
        above = values.astype(np.uint64) - np.uint64(low % 2**64)  # exact, where float64 would round
    if high - low <= noise:
        return Trace(steps, above * 0 + 0.5, (brief(low), brief(high)), marks, high - low)
    digits = digits_apart(low, high)
    return Trace(steps, above / np.nanmax(above), (brief(low, digits), brief(high, digits)), marks)
