"""`sample="linear"`: the values between two samples, with care for those that lie on no straight line."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.indices import Floats, Indices
from rolloutstore.ingest.report import Notes, some
from rolloutstore.ingest.rows import Array, LazyRows, taken, whole

_NARROW_ELEMENTS = 256  # a wider row is a scan or an embedding, and is blended as it is read
_NORM_TOLERANCE = 2e-3  # a log may have only three decimals
_TURNS = ((-np.pi, 2 * np.pi), (0, 2 * np.pi), (-180, 360), (0, 360))  # an angle's least value, and a full turn


def interpolated(columns: Mapping[str, Array], rows: Indices, shares: Floats, notes: Notes) -> dict[str, Array]:
    """A step lies at its share of the way from its row to the next. A share of NaN gives NaN.

    `columns` are those of one stream, since a table has a column for each of a quaternion's four numbers.
    """
    following = np.minimum(rows + 1, min(map(len, columns.values())) - 1)
    narrow = {key: array for key, array in columns.items() if math.prod(array.shape[1:]) <= _NARROW_ELEMENTS}
    result = {key: _lazy_line(array, rows, following, shares) for key, array in columns.items() if key not in narrow}
    if not narrow:
        return result
    before, after = (_side_by_side(narrow, at) for at in (rows, following))
    owners = [key for key, array in narrow.items() for _ in range(math.prod(array.shape[1:]))]
    with np.errstate(all="ignore"):
        values = _line(before, after, shares)
        for least, turn in _TURNS:
            for at in np.flatnonzero(_wraps(before, after, least, turn)):
                start = before[:, at]
                angles = _line(start, start + _short_way(after[:, at] - start, turn), shares)
                values[:, at] = np.where(abs(after[:, at] - start) > turn / 2, (angles - least) % turn + least, angles)
                notes.guess(f"{owners[at]!r} holds an angle that wraps, which is interpolated the short way round")
        for four in _quaternions(before):
            values[:, four] = _turned(before[:, four], after[:, four], shares)
            names = some([repr(key) for key in dict.fromkeys(owners[four])])
            notes.guess(f"the quaternion in {names} is interpolated as a rotation")
    stops = list(accumulate(map(owners.count, narrow)))
    for (key, array), own in zip(narrow.items(), np.split(values, stops, axis=1), strict=False):
        result[key] = own.reshape(len(rows), *array.shape[1:]).astype(_float_dtype(array))
    return result


def is_flag_or_id(array: Array) -> bool:
    """Whole numbers that seldom change, or that count and start again. A value between two of them means nothing."""
    if array.ndim != 1 or len(array) < 2:
        return False
    values = whole(array).astype(np.float64)
    is_counting, is_restart = np.diff(values) == 1, values[1:] == values.min()
    is_counter = is_restart.any() and is_counting.any() and (is_counting | is_restart).all()
    return bool((values == values.round()).all() and (is_counter or 0 < (np.diff(values) != 0).mean() <= 0.5))


def _float_dtype(array: Array) -> np.dtype[Any]:
    return np.result_type(array.dtype, np.float32)


def _side_by_side(columns: Mapping[str, Array], rows: Indices) -> Floats:
    return np.hstack([whole(taken(array, rows)).reshape(len(rows), -1) for array in columns.values()], dtype=np.float64)


def _line(before: Floats, after: NDArray[Any], shares: Floats) -> Floats:
    """It gives a sample exactly where the step is at it or the value stays, also beside an infinity."""
    shares = shares.reshape(-1, *[1] * (before.ndim - 1))
    with np.errstate(invalid="ignore"):
        is_exact = (shares == 0) | ((before == after) & ~np.isnan(shares))
        return np.where(is_exact, before, before + shares * (after - before))


def _lazy_line(array: Array, rows: Indices, following: Indices, shares: Floats) -> Array:
    before, after, dtype = taken(array, rows), taken(array, following), _float_dtype(array)

    def read(start: int, stop: int) -> NDArray[Any]:
        return _line(before[start:stop].astype(np.float64), after[start:stop], shares[start:stop]).astype(dtype)

    return LazyRows(before.shape, dtype, read)


def _short_way(changes: Floats, turn: float) -> Floats:
    return np.where(abs(changes) > turn / 2, changes - np.sign(changes) * turn, changes)


def _wraps(before: Floats, after: Floats, least: float, turn: float) -> NDArray[np.bool_]:
    """The elements that stay within one turn, and whose leaps are usual moves once they go the short way round."""
    is_outside = np.maximum(abs(before - least - turn / 2), abs(after - least - turn / 2)) > 0.501 * turn
    is_leap, moves = abs(after - before) > turn / 2, np.nan_to_num(abs(_short_way(after - before, turn)))
    leap, usual = (moves.max(axis=0, initial=0, where=chosen) for chosen in (is_leap, ~is_leap))
    is_smooth = leap <= np.clip(2 * usual, turn / 1000, turn / 8)
    found: NDArray[np.bool_] = is_leap.any(axis=0) & ~is_outside.any(axis=0) & is_smooth
    return found


def _quaternions(values: Floats) -> list[slice]:
    """Four neighbouring elements whose norm is always 1. Of fours that overlap, the one that is nearest to that."""
    errors = {}
    for start in range(values.shape[1] - 3):
        four = values[:, start : start + 4]
        four = four[np.isfinite(four).all(axis=1) & four.any(axis=1)]  # a tracker that is lost gives NaN or zeros
        if not np.isin(four, (0, 1)).all():  # as a one-hot vector is
            errors[start] = abs(np.linalg.norm(four, axis=1) - 1).max()
    starts: list[int] = []
    for start in sorted(errors, key=errors.__getitem__):
        if errors[start] <= _NORM_TOLERANCE and all(abs(start - other) >= 4 for other in starts):
            starts.append(start)
    return [slice(start, start + 4) for start in starts]


def _turned(before: Floats, after: Floats, shares: Floats) -> Floats:
    """At an even speed and by the shorter arc, since `q` and `-q` are one rotation. It has the sign of `before`."""
    products = (before * after).sum(axis=1, keepdims=True)
    after, share = np.where(products < 0, -after, after), shares[:, None]
    arc = np.arccos(np.minimum(abs(products), 1)) / np.pi
    turned = ((1 - share) * np.sinc((1 - share) * arc) * before + share * np.sinc(share * arc) * after) / np.sinc(arc)
    stays = (share == 0) | ((products == 0) & ~np.isnan(share))  # nothing lies between a rotation and zeros
    return np.where(stays, before, turned)
