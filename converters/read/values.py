"""Turns nested dicts and lists into named arrays: `{"obs": {"pixels": ...}}` gives `obs/pixels`."""

import json
from collections import Counter, deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.schema import Column
from rolloutstore.ingest.limits import check_depth
from rolloutstore.ingest.names import head_of, usual_role
from rolloutstore.ingest.pictures import with_red_and_blue_swapped
from rolloutstore.ingest.protocol import DROPPED, EMPTY, Attribute, Unstorable
from rolloutstore.ingest.rows import (
    ARRAYS,
    BLOCK_BYTES,
    Array,
    LazyRows,
    RaggedRows,
    mapped,
    read_ahead,
    row_bytes,
    whole,
)
from rolloutstore.pictures import is_picture

from ..containers.cells import is_missing, spelled_number
from ..containers.pictures import images_in
from ..containers.video import is_video, video_bytes, video_columns
from .reading import Reading

Values = dict[str, Any]  # each is an array, `Ragged`, `Attribute` or `Unstorable`
MAX_TUPLE = 10
A_VIDEO_A_ROW = "it has a video in each row"
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
_PLAIN = frozenset({int, float, bool, str, list, type(None)})
_LEAST_IMAGE_BYTES = 64


@dataclass(frozen=True)
class Ragged:
    """A list whose items do not stack. They are episodes of unequal length, or rows of changing shape."""

    items: list[Any]
    reason: str


class WithGaps(LazyRows):
    """Rows of which some were missing, and are NaN. The others had `given_dtype`."""

    def __init__(self, rows: Array, is_missing: NDArray[np.bool_], given_dtype: np.dtype[Any]) -> None:
        super().__init__(rows.shape, rows.dtype, lambda start, stop: rows[start:stop])
        self.is_missing, self.given_dtype = is_missing, given_dtype

    def span(self, start: int, stop: int) -> "WithGaps":
        return WithGaps(super().span(start, stop), self.is_missing[start:stop], self.given_dtype)


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def plain(node: Any) -> Any:
    """One level of `node` as a dict or list, if it is something like one."""
    if type(node) in _PLAIN:
        return node
    if isinstance(node, np.ma.MaskedArray):
        return (
            np.ma.filled(node.astype(np.result_type(node.dtype, np.float32)), np.nan) if node.mask.any() else node.data
        )
    if isinstance(node, ARRAYS):
        if node.dtype.names:
            return _fields(node)
        return plain(node.tolist()) if isinstance(node, np.ndarray) and node.dtype.hasobject else node
    if isinstance(node, np.void) and node.dtype.names:
        return _fields(np.asarray(node))
    if isinstance(node, Mapping):
        named = {str(key): value for key, value in node.items()}
        if len(named) < len(node):  # it has keys such as 1 and "1"
            named = {}
            for key, value in node.items():
                named[unused(str(key), named)] = value
        return named
    return list(node) if isinstance(node, tuple | deque | range) else _simple(node)


def _simple(node: Any) -> Any:
    """Python's own kinds of value as NumPy's, or as text."""
    if isinstance(node, datetime) and node.tzinfo:
        node = node.astimezone(timezone.utc).replace(tzinfo=None)
    if isinstance(node, date):
        return np.datetime64(node, "us")
    if isinstance(node, timedelta):
        return np.timedelta64(node)
    if isinstance(node, Decimal | Fraction):
        return float(node)
    if isinstance(node, set | frozenset):
        return sorted(node, key=repr)  # a set has no order, and Python's changes from run to run
    if isinstance(node, bytearray):
        return bytes(node)
    if isinstance(node, Enum):
        return plain(node.value)
    return str(node) if isinstance(node, time | PurePath | UUID) else node


def _fields(array: Any) -> dict[str, Any]:
    names = array.dtype.names
    if isinstance(array, LazyRows) and len(array) * row_bytes(array) > 8 * BLOCK_BYTES:
        shared = read_ahead(array)
        return {name: mapped(shared, partial(lambda name, rows: rows[name].copy(), name)) for name in names}
    loaded = whole(array)
    return {name: loaded[name] for name in names}


def shape_of(node: Any, depth: int = 0) -> tuple[Any, ...]:
    """As far as its first items tell. A dict counts as an axis called "dict"."""
    check_depth(depth)
    node = plain(node)
    if isinstance(node, list):
        return (len(node), *shape_of(node[0], depth + 1)) if node else (0,)
    if isinstance(node, dict):
        return ("dict",)
    return tuple(node.shape) if isinstance(node, ARRAYS) else ()


def is_tuple(node: Any) -> bool:
    """Whether a list holds unlike things, as a transition does, rather than a run of like ones."""
    node = plain(node)
    if not isinstance(node, list) or not 2 <= len(node) <= MAX_TUPLE:
        return False
    present = [item for item in node if item is not None]
    shapes = {shape_of(item) for item in present}
    if shapes == {()}:
        return len(node) > 2 and len({isinstance(item, bool | np.bool_) for item in present}) == 2
    are_vectors = len(shapes) > 1 and all(len(shape) == 1 for shape in shapes)
    return are_vectors or len({(len(shape), shape[1:]) for shape in shapes}) > 1


def flatten(node: Any, reading: Reading, name: str = "", depth: int = 0) -> Values:
    """A list of dicts becomes a column for each key. None holds nothing."""
    check_depth(depth)
    if isinstance(node, Attribute):
        return {key: described(value) for key, value in flatten(node.value, reading, name, depth + 1).items()}
    node = plain(node)
    is_bgr = getattr(node[0] if isinstance(node, list) and node else node, "is_bgr", False)
    if isinstance(node, list):
        node = _stacked(node, reading, name, depth)
    if not isinstance(node, dict):
        values = _leaves(node, reading, name)
        return {key: as_rgb(value, reading) for key, value in values.items()} if is_bgr else values
    values = {}
    for key, child in node.items():
        for full, value in flatten(child, reading, f"{name}/{key}" if name else key, depth + 1).items():
            values[unused(full, values)] = value
    return values


def as_rgb(value: Any, reading: Reading) -> Any:
    """For a value that its source says is BGR. If the user has set `bgr`, that alone counts."""
    is_colour = isinstance(value, ARRAYS) and value.ndim == 4 and value.shape[3] in (3, 4) and value.dtype == np.uint8
    if not is_colour or reading.options.bgr is not None:
        return value
    reading.notes.guess("the source's frames are BGR, so red and blue are swapped back")
    return with_red_and_blue_swapped(value)


def described(value: Any) -> Any:
    """`value` as a per-episode value."""
    if isinstance(value, Ragged | RaggedRows):
        value = _json_texts([value.items if isinstance(value, Ragged) else value], ())
    return Attribute(value) if isinstance(value, ARRAYS) else value


def as_rows(value: Ragged, role: str | None = None) -> Any:
    """A row for each item: of changing length if they are numbers that differ in their first axis, else JSON text."""
    if value.reason == A_VIDEO_A_ROW:
        return Unstorable(value.reason)
    rows = [_numbers_in(item) for item in value.items]
    if any(row is None for row in rows):
        return _json_texts(value.items, (len(rows),))
    filled = [row for row in rows if 0 not in row.shape] or rows
    shapes = Counter(row.shape for row in filled)
    (usual, votes), deepest = shapes.most_common(1)[0], max(shapes, key=len)
    is_frames = filled[0].dtype.kind == "u" and is_picture(filled[0].dtype, usual) and min(usual[:2]) > 8
    has_a_slip = role is not None and len(usual) < 2 and len(rows) - votes <= max(1, len(rows) // 10) < votes
    if is_frames or has_a_slip:  # a row that was cut off, say, and nothing that changes by nature
        return Unstorable(value.reason)
    # A text file of one line, or a list that NumPy has squeezed, holds one item without its axis.
    if any(shape[1:] != deepest[1:] != shape for shape in shapes):
        return _json_texts(value.items, (len(rows),))
    return RaggedRows.of(rows, Column(np.result_type(*{row.dtype for row in filled}), deepest[1:]))


def _numbers_in(item: Any) -> Any:
    """As an array, or None if it holds anything else."""
    if item is None:
        return np.zeros(0)
    try:
        array = _leaf(np.array(item) if isinstance(item, list) else item)
    except (ValueError, TypeError):
        return None
    return array if isinstance(array, ARRAYS) and not array.dtype.hasobject else None


def _json_texts(items: list[Any], shape: tuple[int, ...]) -> Any:
    def listed(node: Any) -> Any:
        if isinstance(node, Unstorable) and not node.is_data:
            return None
        if isinstance(node, np.datetime64 | np.timedelta64):
            return str(node)
        if isinstance(node, complex):
            return [node.real, node.imag]
        if (simple := plain(node)) is not node:
            return simple
        if isinstance(node, bytes):
            return _leaf(node).tolist()
        if isinstance(node, (*ARRAYS, np.generic)):
            return (node[:] if isinstance(node, LazyRows) else node).tolist()
        raise TypeError

    try:
        texts = [
            item if isinstance(item, str) else json.dumps(item, default=listed, ensure_ascii=False) for item in items
        ]
    except (TypeError, ValueError):
        return Unstorable("it holds objects that are neither numbers nor text")
    return _texts(texts, shape)


def _is_dropped(name: str, reading: Reading) -> bool:
    return reading.options.drops(name, usual_role(head_of(name)))


def _leaves(node: Any, reading: Reading, name: str) -> Values:
    if node is None:
        return {}
    if is_video(node):
        if _is_dropped(name, reading):
            return {name: DROPPED}
        return video_columns(video_bytes(node), name, reading.options, reading.notes)
    is_bytes = isinstance(node, ARRAYS) and (node.ndim, node.dtype.char) in ((2, "B"), (1, "S"), (1, "V"))
    if is_bytes and len(node) and row_bytes(node) >= _LEAST_IMAGE_BYTES and not _is_dropped(name, reading):
        node = images_in(node, name) or node
    return {name: _leaf(node)}


def _leaf(node: Any) -> Any:
    if isinstance(node, Ragged | Unstorable):
        return node
    if isinstance(node, str | bytes):
        texts = _texts([node], ())
        return np.frombuffer(node, np.uint8) if isinstance(texts, Ragged) and isinstance(node, bytes) else texts
    if isinstance(node, (*_NUMBERS, complex, np.generic)):
        node = np.asarray(node)
    if not isinstance(node, ARRAYS):
        return Unstorable(f"it is a {type(node).__name__}")
    kind = node.dtype.kind
    if kind in "SUT":
        return _texts(whole(node).ravel().tolist(), node.shape)
    if kind in "Mm":
        given = whole(node)
        nanoseconds = given.astype(f"{kind}8[ns]")
        fits = nanoseconds.astype(given.dtype).tobytes() == given.tobytes()
        return nanoseconds.astype(np.int64) if fits else Unstorable("its times do not fit 64 bits of nanoseconds")
    if kind == "c":
        return np.stack([whole(node).real, whole(node).imag], axis=-1)
    if kind == "O":
        return node if node.ndim == 1 else _texts([str(whole(node).item())], ())  # text from a list, or a huge number
    if kind == "V":
        return np.frombuffer(whole(node).tobytes(), np.uint8).reshape(*node.shape, node.dtype.itemsize)
    return node if kind in "biuf" and node.dtype.itemsize <= 8 else Unstorable(f"its dtype is {node.dtype}")


def _texts(items: list[Any], shape: tuple[int, ...]) -> NDArray[Any] | Ragged | Unstorable:
    try:
        texts = [item.decode() if isinstance(item, bytes) else item.encode().decode() for item in items]
    except UnicodeEncodeError:
        return Unstorable("it is text that is not valid Unicode")
    except UnicodeDecodeError:
        return Ragged([np.frombuffer(item.encode() if isinstance(item, str) else item, np.uint8) for item in items], "")
    return np.array(texts, object).reshape(shape)


def _stacked(items: list[Any], reading: Reading, name: str, depth: int) -> Any:
    """The items along a new first axis. For dicts and tuples, a list for each key."""
    check_depth(depth)
    if not items:
        return np.empty(0)
    if all(issubclass(kind, _NUMBERS) for kind in set(map(type, items))):
        return _numbers(items)
    items = [plain(item.value if isinstance(item, Attribute) else item) for item in items]
    present = [item for item in items if item is not None]
    if not present:
        return EMPTY
    if all(isinstance(item, dict) for item in present):
        keys = dict.fromkeys(key for item in present for key in item)
        return {key: [item.get(key) if item else None for item in items] for key in keys}
    may_be_files = isinstance(items[0], bytes) or (isinstance(items[0], ARRAYS) and items[0].ndim == 1)
    if may_be_files and len(present) == len(items) and not _is_dropped(name, reading):
        if frames := images_in(items, name):
            return frames
        if is_video(items[0]):
            return Ragged(items, A_VIDEO_A_ROW)
    has_text = any(isinstance(item, str | bytes) for item in present)
    if has_text and all(isinstance(item, (str, bytes, *_NUMBERS)) for item in present):
        return _words_and_numbers(items, reading, name, depth)
    rows = [_stacked(item, reading, name, depth + 1) if isinstance(item, list) else item for item in present]
    rows = [row if isinstance(row, dict) else _leaf(row) for row in rows]
    if all(isinstance(row, ARRAYS) for row in rows):
        return _stacked_arrays(items, rows)
    if all(isinstance(row, Ragged) for row in rows) and is_tuple(present[0]) and len(set(map(len, present))) == 1:
        return {str(at): [item and item[at] for item in items] for at in range(len(present[0]))}
    faults = [row for row in rows if isinstance(row, Unstorable) and row != EMPTY]
    is_faulty = faults and (len(faults) == len(rows) or any(fault.is_data for fault in faults))
    return faults[0] if is_faulty else Ragged(items, "its rows differ in kind or shape")


def _words_and_numbers(items: list[Any], reading: Reading, name: str, depth: int) -> Any:
    """Loggers write "n/a" for a missing number, and quote what JSON could not hold, as in "0.5" or "True"."""
    texts = {item for item in items if isinstance(item, str | bytes)}
    count = sum(isinstance(item, _NUMBERS) for item in items)
    if count or reading.options.stands_for(head_of(name)):
        words = {text for text in texts if isinstance(text, bytes) or not is_missing(text.strip())}
        numbers = {word: spelled_number(word) for word in words if isinstance(word, str)}
        others = [row for row, item in enumerate(items) if item in words and numbers.get(item) is None]
        if (count or words) and not others:
            return _stacked([numbers.get(item) if item in texts else item for item in items], reading, name, depth + 1)
        if len(others) <= max(2, len(items) // 10) and count + len(numbers) > 2 * len(others) > 0 and count:
            return Unstorable(f"its row {others[0]} is {items[others[0]]!r:.60}, and the others are numbers")
    return _texts(["" if item is None else item if item in texts else str(item) for item in items], (len(items),))


def _numbers(items: list[Any]) -> NDArray[Any]:
    """They become text if no dtype holds all of them exactly, as with seeds of 128 bits."""
    array = np.array(items)
    integers = (item for item in items if isinstance(item, int | np.integer))
    if array.dtype.kind == "f" and np.abs(array).max() >= 2.0**53 and any(float(i) != int(i) for i in integers):
        if all(isinstance(item, int | np.integer) and item >= 0 for item in items):
            return np.array([int(item) for item in items], np.uint64)
        array = np.array(items, object)
    return np.array(list(map(str, items)), object) if array.dtype.hasobject else array


def _stacked_arrays(items: list[Any], rows: list[Any]) -> Any:
    """`rows` are those of `items` that are not None."""
    shapes, dtypes = {row.shape for row in rows}, {row.dtype for row in rows}
    if shapes == {(), (1,)}:
        rows, shapes = [whole(row).reshape(()) for row in rows], {()}
    if len(shapes) > 1:
        usual = Counter(row.shape for row in rows).most_common(1)[0][0]
        odd = next(at for at, row in enumerate(rows) if row.shape != usual)
        return Ragged(items, f"its shape changes from {usual} to {rows[odd].shape} at row {odd}")
    if any(dtype.hasobject for dtype in dtypes):
        return Ragged(items, "it has several texts a row")
    shape, given_dtype = shapes.pop(), np.result_type(*dtypes)
    if len(rows) == len(items):
        return _lazy_stack(rows, shape, given_dtype)
    if shape and given_dtype in (np.int64, np.uint64) and any((abs(whole(row)) > 2**53).any() for row in rows):
        return Ragged(items, "some rows are missing, and floats would round the others")
    dtype = given_dtype if given_dtype.kind == "f" else np.result_type(given_dtype, np.float32)
    given, filler = iter(rows), np.full(shape, np.nan, dtype)
    filled = _lazy_stack([filler if item is None else next(given) for item in items], shape, dtype)
    return WithGaps(filled, np.array([item is None for item in items]), given_dtype)


def _lazy_stack(rows: list[Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """The rows may be in memory already, and stacking frames at once would double that."""
    if not shape:
        return _numbers([row[()] for row in rows])
    return LazyRows((len(rows), *shape), dtype, lambda a, b: np.array([whole(row) for row in rows[a:b]], dtype))
