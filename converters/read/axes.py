"""Arrays whose first axis is not time: stacked episodes, environments side by side, and time as the last axis."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.align import is_near
from rolloutstore.ingest.limits import check_episode_count
from rolloutstore.ingest.names import CORE, FLAGS, folded
from rolloutstore.ingest.protocol import SourceEpisode, UnsettledError
from rolloutstore.ingest.recipe import NONE, Layout
from rolloutstore.ingest.rows import Array, blocks, item, read_ahead, row_bytes, span, whole, with_axes_swapped

from .reading import Reading
from .table import Table, counted_steps, share_out, with_rows
from .values import A_VIDEO_A_ROW, Ragged, Values, flatten, shape_of

Spans = NDArray[np.int64]  # the first step of each episode, and the step after its last
PADDING_MASKS = ("ispad", "ispadding", "padded", "padding", "paddingmask", "padmask")  # these are set on the padding


def is_flag(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1) | (values != values)).all())


def are_whole_numbers(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iu" or (values.dtype.kind == "f" and bool((values == np.floor(values)).all()))


def is_used(array: Array, filler: float | None = 0) -> NDArray[np.bool_]:
    """For each row, whether it holds anything but `filler`. None stands for both zero and NaN."""

    def test(rows: Any) -> Any:
        if filler is None:
            return (rows == rows) & (rows != 0)
        return rows == rows if np.isnan(filler) else rows != filler

    found = [test(array[block]).reshape(block.stop - block.start, -1).any(axis=1) for block in blocks(array)]
    return np.concatenate([np.zeros(0, bool), *found])


def is_new(array: Array) -> NDArray[np.bool_]:
    """For each row, whether it differs from the row before. The first does."""
    found, later = [np.ones(min(1, len(array)), bool)], span(array, 1, len(array))
    for block in blocks(later):
        a, b = later[block], array[block]
        found.append(((a != b) & ((a == a) | (b == b))).reshape(len(a), -1).any(axis=1))
    return np.concatenate(found)


def split_by_axes(episode: SourceEpisode, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    """Tables whose first axis is time."""
    tables = _turned(episode, layout, reading)
    return [replace(own, values=with_rows(own.values, reading.options, own.length)) for own in tables]


def _turned(episode: SourceEpisode, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    table = Table(episode.values, reading.options)
    if layout.axes in (None, "flat") or not episode.values:
        return [episode]
    if layout.axes == "time_last":
        values = _with_time_first(table, reading)
        return [replace(episode, length=counted_steps(values, reading.options), values=values)]
    if layout.axes == "stacked" and (lists := uneven_lists(table)):
        rows, rest = _items_of_lists(table, len(lists[0].items), reading)
    else:
        stack = Stack(table) if layout.axes == "stacked" else Stack(table).swapped()
        rows, rest = _rows_of_stack(stack, layout.padding or NONE, reading)
    is_padded = layout.padding not in (None, NONE) or bool(uneven_lists(table))
    episodes = [
        replace(
            episode,
            length=counted_steps(own, reading.options),
            values=own,
            label=f"{episode.label}/{index}".lstrip("/"),
            is_whole=is_padded,
        )
        for index, own in enumerate(rows)
    ]
    share_out(rest, episodes, reading, is_whole_file=not episode.label)
    return episodes


def last_axis_steps(table: Table) -> int:
    """The most usual size of the arrays' last axes."""
    counts = Counter(array.shape[-1] for array in table.arrays.values())
    return max(counts, key=lambda size: (counts[size] + counts[size + 1], size), default=0)


def _with_time_first(table: Table, reading: Reading) -> Values:
    values, steps = dict(table.values), last_axis_steps(table)
    for key, array in table.arrays.items():
        if array.ndim > 1 and array.shape[-1] - steps in (0, 1):
            reading.budget.spend(len(array) * row_bytes(array))
            values[key] = np.moveaxis(whole(array), -1, 0)
    return values


def uneven_lists(table: Table) -> list[Ragged]:
    """The usual columns, or else any, that list arrays of unequal length. A list of videos counts as one."""
    keys = [key for key, role in table.roles.items() if role in CORE and not table.is_dropped(key)] or table.values
    lists = [value for key in keys if isinstance(value := table.values[key], Ragged)]
    videos = [value for value in table.values.values() if isinstance(value, Ragged) and value.reason == A_VIDEO_A_ROW]
    return [value for value in lists if all(shape_of(each) for each in value.items)] or videos


def _items_of_lists(table: Table, count: int, reading: Reading) -> tuple[list[Values], Values]:
    check_episode_count(count)
    rows, rest = [Values() for _ in range(count)], {}
    for key, value in table.values.items():
        found = len(value.items) if isinstance(value, Ragged) else len(value) if key in table.arrays else None
        if isinstance(value, Ragged) and found == count:
            for own, each in zip(rows, value.items, strict=True):
                own |= flatten(each, reading, key)
        elif found == count and value.ndim > 1:
            for index, own in enumerate(rows):
                own[key] = item(value, index)
        elif table.roles.get(key) not in (None, *FLAGS) and found != count and not table.is_dropped(key):
            raise SourceError(f"the lengths disagree: {key!r} has {found} items, and there are {count} episodes.")
        else:
            rest[key] = value
    return rows, rest


def _rows_of_stack(stack: "Stack", padding: str, reading: Reading) -> tuple[list[Values], Values]:
    if not stack.arrays:
        raise UnsettledError("its first two axes are to count episodes and steps, but no array has two.")
    check_episode_count(stack.count)
    spans = stack.spans(padding)
    if (np.diff(spans) < stack.steps).any():
        what = {"after_flags": "after each end flag", "nan": "of NaN", "zeros": "of zeros", "repeats": "that repeat"}
        reading.notes.leave_out(f"the rows {what.get(padding, f'outside {padding!r}')}", "they are padding")
    arrays = {key: read_ahead(array) for key, array in stack.arrays.items() if key != padding}
    rows = [
        {key: span(item(a, index), start, max(0, stop + a.shape[1] - stack.steps)) for key, a in arrays.items()}
        for index, (start, stop) in enumerate(spans.tolist())
    ]
    return rows, {key: value for key, value in stack.table.values.items() if key not in (*arrays, padding)}


class Stack:
    """A table seen as arrays that begin with the axes (count, steps). Both are 0 if no array has two axes."""

    def __init__(self, table: Table, axes: tuple[int, int] | None = None) -> None:
        self.table = table
        deep = {key: array for key, array in table.arrays.items() if array.ndim > 1}
        # The shapes of the usual columns decide. Observations may have a final row, so they come last.
        self.deciding = {key: array for key, array in deep.items() if key in table.roles} or deep
        acted = [array for key, array in self.deciding.items() if table.roles.get(key) in ("reward", "action")]
        counts = Counter(array.shape[:2] for array in acted or self.deciding.values())
        usual: Any = max(sorted(counts), key=lambda n: counts[n] + counts[n[0], n[1] + 1], default=(0, 0))
        self.count: int = (axes or usual)[0]
        self.steps: int = (axes or usual)[1]
        self.arrays = {
            key: array
            for key, array in deep.items()
            if len(array) == self.count and (is_near(array.shape[1], self.steps) or table.roles.get(key) == key)
        }

    def swapped(self) -> "Stack":
        """(steps, environments, ...) as (environments, steps, ...)."""
        values: Values = {
            key: with_axes_swapped(array)
            for key, array in self.table.arrays.items()
            if array.shape[1:2] == (self.steps,) and is_near(len(array), self.count)
        }
        for key, value in self.table.values.items():
            if isinstance(value, Ragged) and {shape_of(each)[:1] for each in value.items} == {(self.steps,)}:
                values[key] = Ragged([list(own) for own in zip(*value.items, strict=True)], value.reason)
        return Stack(Table(self.table.values | values, self.table.options), (self.steps, self.count))

    @cached_property
    def data(self) -> list[Array]:
        """The arrays in which padding shows."""
        fitting = {k: a for k, a in self.arrays.items() if a.shape[1] >= self.steps and not a.dtype.hasobject}
        usual = [array for key, array in fitting.items() if self.table.roles.get(key) in CORE]
        others = [
            array for key, array in fitting.items() if array.dtype.kind == "f" and key not in self.table.end_flags
        ]
        return sorted(usual if len(usual) > 1 else others, key=row_bytes)

    def matrix(self, key: str) -> NDArray[Any] | None:
        """The array under `key`, if it has one number for each step of each episode."""
        array, shape = self.arrays.get(key), (self.count, self.steps)
        fits = array is not None and array.shape in (shape, (*shape, 1)) and not array.dtype.hasobject
        return whole(array).reshape(shape) if array is not None and fits else None

    @cached_property
    def ends(self) -> NDArray[np.bool_] | None:
        """Where any end flag is set."""
        flags = [np.nan_to_num(flag) != 0 for key in self.table.end_flags if (flag := self.matrix(key)) is not None]
        return np.asarray(np.logical_or.reduce(flags)) if flags else None

    def spans(self, padding: str) -> Spans:
        if padding == "after_flags" and self.ends is not None:
            return self._extent(np.cumsum(self.ends, axis=1) - self.ends == 0)
        if padding in ("nan", "zeros"):
            return self._extent(self._used_steps(np.nan if padding == "nan" else 0))
        if padding == "repeats":
            used = np.zeros((self.count, self.steps), bool)
            for array in map(read_ahead, self.data):
                used |= [is_new(item(array, index))[-self.steps :] for index in range(self.count)]
            return self._extent(used | (np.arange(self.steps) == 0))
        if padding in (NONE, "after_flags"):
            return self._extent(np.ones((self.count, 1), bool))
        if (stated := self.stated_spans(padding)) is None:
            raise UnsettledError(f"{padding!r} is neither a mask nor lengths here. Change `padding` in the recipe.")
        return stated

    def _used_steps(self, filler: float) -> NDArray[np.bool_]:
        used = np.zeros((self.count, self.steps), bool)
        # The narrowest come first. If they show every episode to be full, the frames are never read.
        for array in map(read_ahead, self.data):
            for index in np.flatnonzero(~(used[:, 0] & used[:, -1])).tolist():
                used[index] |= is_used(item(array, index), filler)[-self.steps :]
        # In a grid world, state 0, action 0 and no reward make an ordinary first step.
        pads_left = used.argmax(axis=1).sum() > used[:, ::-1].argmax(axis=1).sum()
        if filler == 0 and not (pads_left and any(array.ndim > 2 for array in self.data)):
            used[:, 0] |= used.any(axis=1)
        return used

    def _extent(self, used: NDArray[np.bool_]) -> Spans:
        spans = np.stack([used.argmax(axis=1), self.steps - used[:, ::-1].argmax(axis=1)], axis=1)
        return np.asarray(spans * np.any(used, axis=1, keepdims=True), np.int64)

    def stated_spans(self, key: str) -> Spans | None:
        """None unless `key` is a mask of consecutive steps, or has each episode's length."""
        if (mask := self.matrix(key)) is not None:
            used = (mask == 0) == (folded(key) in PADDING_MASKS)
            spans = self._extent(used)
            return spans if is_flag(mask) and (np.diff(spans)[:, 0] == used.sum(axis=1)).all() else None
        values = self.table.vector(key) if len(self.table.arrays.get(key, ())) == self.count else None
        if values is None or not are_whole_numbers(values) or values.min() < 0 or values.max() > self.steps:
            return None
        lengths = values.astype(np.int64)
        at_end = np.stack([self.steps - lengths, np.full(self.count, self.steps)], axis=1)
        at_start = np.stack([0 * lengths, lengths], axis=1)
        return at_end if self.is_blank_outside(at_end) and not self.is_blank_outside(at_start) else at_start

    def is_blank_outside(self, spans: Spans) -> bool:
        for array in map(read_ahead, self.data):
            for index in np.flatnonzero(np.diff(spans)[:, 0] < self.steps).tolist():
                rows, (start, stop) = item(array, index), spans[index].tolist()
                outside = span(rows, 0, start), span(rows, stop + array.shape[1] - self.steps, array.shape[1])
                if any(is_used(part, None).any() for part in outside):
                    return False
        return True
