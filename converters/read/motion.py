"""What a table's own numbers say of time: whether they run on smoothly, and where they jump."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.ingest.rows import Array, FrameRows, row_bytes

from .table import Table

NARROW_BYTES = 4096  # rows up to this size are cheap to read once more
SAMPLE_ROWS = 50_000
TIME_NAME = re.compile(r"(.*/)?(t|ts|(sim|ep|episode|elapsed)?times?(stamps?)?(s|sec|ms|ns)?|elapsed)")
_MOST_NUMBERS = 64  # of a row


def is_smooth(values: NDArray[Any], axis: int) -> bool:
    """Whether neighbours along an axis are much closer than entries far apart. It takes eight entries to tell."""
    rows = np.moveaxis(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0), axis, 0)
    if len(rows) < 8 or rows.size < 24:
        return False
    rows = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        near = np.median(np.abs(np.diff(rows, axis=0)), axis=0)
        far = np.median(np.abs(rows - np.median(rows, axis=0)), axis=0) * 1.4  # as far as two random entries
        ratios = near[far > 0] / far[far > 0]
    return len(ratios) > 0 and bool(np.median(ratios) < (0.65 if rows.size >= 200 else 0.5))


def _state_arrays(table: Table) -> list[Array]:
    """The narrow observations, or else the narrow floats that are no actions, rewards or times."""
    narrow = {
        key: array
        for key, array in table.arrays.items()
        if len(array) - table.steps in (0, 1) and not isinstance(array, FrameRows)
        if array.dtype.kind in "iuf" and 0 < row_bytes(array) <= NARROW_BYTES
        if array.dtype != np.uint8 or array.ndim < 3  # in frames, a change of scene would pass for a reset
    }
    observations = [array for key, array in narrow.items() if table.roles.get(key) == "obs"]
    others = [
        array
        for key, array in narrow.items()
        if array.dtype.kind == "f" and key not in table.roles and not TIME_NAME.fullmatch(table.word(key))
    ]
    return observations or others


class Motion:
    """How far the state moves from each row to the next, for up to `SAMPLE_ROWS` rows from `first` on."""

    def __init__(self, table: Table, first: int = 0, arrays: list[Array] | None = None) -> None:
        stop = min(table.steps, first + SAMPLE_ROWS)
        columns, width = [np.zeros((stop - first, 0))], 0
        for array in arrays or _state_arrays(table):
            if width < _MOST_NUMBERS and stop > first:
                columns.append(array[first:stop].reshape(stop - first, -1)[:, :_MOST_NUMBERS].astype(np.float64))
                width += columns[-1].shape[1]
        self.states = np.nan_to_num(np.concatenate(columns, axis=1), posinf=0, neginf=0).clip(-1e100, 1e100)

    @cached_property
    def is_smooth(self) -> bool:
        return is_smooth(self.states, 0)

    @cached_property
    def _moves(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Into each row but the first, for each number that keeps moving: in its usual moves, and in its spread."""
        moves = np.abs(np.diff(self.states, axis=0))
        usual = np.quantile(moves, 0.75, axis=0) if len(moves) else np.zeros(moves.shape[1])
        moving = usual > 0
        return moves[:, moving] / usual[moving], moves[:, moving] / self.states[:, moving].std(axis=0)

    @cached_property
    def sizes(self) -> NDArray[np.float64]:
        """The size of the move into each row, where about 1 is usual. It is NaN if nothing moves."""
        moves = self._moves[0]
        return np.append(np.nan, np.minimum(moves, 100).mean(axis=1) if moves.shape[1] else np.full(len(moves), np.nan))

    @cached_property
    def _distances_from_start(self) -> NDArray[np.float64]:
        spread = self.states.std(axis=0)
        return np.asarray((np.abs(self.states - self.states[0])[:, spread > 0] / spread[spread > 0]).mean(axis=1))

    def leaps(self, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each of these rows in the sample: whether the move into it is large, or leads back to the start."""
        rows = rows[(rows > 0) & (rows < len(self.states))]
        if not self._moves[0].shape[1]:
            return np.zeros(len(rows), bool)
        padded = np.nan_to_num(np.pad(self.sizes, 1))
        around = np.maximum(np.maximum(padded[rows], padded[rows + 2]), 1)
        stands_out = (self.sizes[rows] > 2.5 * around) & (self._moves[1][rows - 1].mean(axis=1) > 0.3)
        away = np.append(self._distances_from_start, np.inf)
        is_back = 4 * away[rows] < np.minimum(away[rows - 1], np.median(away))
        is_sudden = away[rows - 1] > 3 * away[rows + 1]  # a path that circles comes back as slowly as it leaves
        return np.asarray(stands_out | (is_back & is_sudden))

    def verdict(self, cuts: NDArray[np.int64]) -> bool | None:
        """True if the state jumps at most of these cuts, False if it runs on, and None if it cannot tell."""
        leaps = self.leaps(cuts)
        if not len(leaps) or not self.is_smooth:
            return None
        if leaps.mean() >= 0.6:
            return True
        return False if leaps.mean() <= 0.2 and self._moves[0].shape[1] > 1 else None  # one number may hide a reset

    @cached_property
    def jumps(self) -> NDArray[np.int64]:
        """The rows at which most of the state leaps at once, as at a reset. A wrapping angle is only one number."""
        moves = self._moves[0]
        if moves.shape[1] < 2 or not self.is_smooth:
            return np.zeros(0, np.int64)
        rows = np.flatnonzero((moves > 6).sum(axis=1) >= max(2, moves.shape[1] / 2)) + 1
        rows = rows[(rows > 2) & (rows < len(self.states) - 2)]
        return rows[self.leaps(rows)]

    def period(self, steps: int) -> int | None:
        """The number of rows after which the state leaps, again and again."""
        if not self.is_smooth:
            return None
        for period in (period for period in range(8, min(steps, len(self.states)) // 3 + 1) if steps % period == 0):
            leaps = self.leaps(np.arange(period, steps, period))
            if leaps.mean() >= (0.7 if len(leaps) > 3 else 1) and np.isin(self.jumps % period, 0).all():
                return period
        return None


def all_jumps(table: Table, motion: Motion) -> NDArray[np.int64]:
    """In the whole table, whose first rows `motion` has."""
    integers = [] if motion.states.size else _integer_columns(table)
    start, found = Motion(table, 0, integers) if integers else motion, []
    for first in range(0, table.steps, SAMPLE_ROWS - 8):  # the samples overlap, since none shows a jump at its edge
        sample = Motion(table, first, integers) if first else start
        on_grid = _jumps_on_grid(sample.states, start.states[0])
        found.append(first + (on_grid if len(on_grid) or integers else sample.jumps))
    jumps = np.unique(np.concatenate(found))
    return jumps if len(jumps) else _restarts_after_rewards(table)


def _restarts_after_rewards(table: Table) -> NDArray[np.int64]:
    """The rows after the rare rewards, if each leads back to the first observation. That shows in frames too."""
    rewards = next((table.column(key) for key in table.numeric("reward")), None)
    observations = [array for array in table.numeric("obs").values() if len(array) >= table.steps]
    rows = np.zeros(0, np.int64) if rewards is None else np.flatnonzero(rewards[:-1] != np.median(rewards)) + 1

    def is_first(row: int | np.int64) -> bool:
        return all(np.array_equal(array[row : row + 1], array[:1]) for array in observations)

    are_restarts = 3 < 3 * len(rows) < table.steps and all(is_first(row) and not is_first(row - 1) for row in rows)
    return rows if are_restarts else rows[:0]


def _integer_columns(table: Table) -> list[Array]:
    """Those that may be a position, such as a log's `x` and `y`. A running index is none."""
    columns = [table.column(key) for key in table.arrays if key not in table.roles]
    return [own for own in columns if own is not None and own.dtype.kind in "iu" and np.diff(own, 2).any()]


def _jumps_on_grid(states: NDArray[np.float64], start: NDArray[np.float64]) -> NDArray[np.int64]:
    """A grid world has a few kinds of move, and its other moves are resets.

    To be believed, those must all lead back to `start`, or mostly change more numbers at once than a usual move does.
    """
    if len(states) < 16 or not states.size or (states != np.floor(states)).any():
        return np.zeros(0, np.int64)
    if np.isin(states, (0, 1)).all() and (states.sum(axis=1) == 1).all():  # one-hot
        states, start = states.argmax(axis=1)[:, None], np.array([start.argmax()])
    moves, reached = np.abs(np.diff(states, axis=0)), states[1:]
    kinds = np.unique(moves, axis=0, return_inverse=True)[1].ravel()
    is_usual = moves.sum(axis=1) <= 1
    for kind in np.flatnonzero(20 * np.bincount(kinds) >= len(moves)):
        is_usual[kinds == kind] |= np.ptp(reached[kinds == kind], axis=0).any()  # a reset always leads to one place
    changes, rows = np.count_nonzero(moves, axis=1), np.flatnonzero(~is_usual)
    are_wide = 2 * np.count_nonzero(changes[rows] > changes[is_usual].max(initial=0)) >= len(rows)
    has_few_kinds = len(np.unique(kinds[is_usual])) <= states.shape[1] + 2
    keeps_moving = 2 * np.count_nonzero(changes[is_usual]) > len(moves)
    return rows + 1 if has_few_kinds and keeps_moving and (are_wide or (reached[rows] == start).all()) else rows[:0]
