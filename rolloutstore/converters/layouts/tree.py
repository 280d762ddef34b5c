"""Turns nested dicts and lists into a flat table of named arrays."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.ingest.limits import check_depth
from rolloutstore.ingest.names import name_pattern, usual_role
from rolloutstore.ingest.protocol import Attribute, Unstorable, Value
from rolloutstore.ingest.rows import BLOCK_BYTES, Array, EncodedRows, LazyRows, mapped, read_ahead, row_bytes, whole
from rolloutstore.ingest.source import Reading

from ..containers.images import images_in
from ..containers.video import is_video, video_in

MAX_TUPLE = 10
A_VIDEO_A_ROW = "it has a video in each row"
_SKETCH_KEYS = 32
_LEAST_IMAGE_BYTES = 64
_PADDED_LENGTHS = "compress_len"  # of ALOHA, whose rows are cameras and not steps
NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)
ARRAYS = (np.ndarray, LazyRows)


@dataclass(frozen=True)
class Ragged:
    """A list whose items do not stack: either episodes of unequal length, or rows of changing shape."""

    items: list[Any]
    reason: str


class Filled(LazyRows):
    """Rows of which only the last was missing, and is NaN. `given` has the others, in their own dtype."""

    def __init__(self, rows: Array, given: Array) -> None:
        super().__init__(rows.shape, rows.dtype, lambda start, stop: rows[start:stop])
        self.given = given


Table = dict[str, Value | Ragged]


def plain(node: Any) -> Any:
    """One level of `node` as a dict or list, where it is something like one."""
    if isinstance(node, ARRAYS):
        if node.dtype.names:
            return _fields(node)
        if isinstance(node, np.ndarray) and node.dtype.hasobject:
            return plain(node.tolist())
        return node
    if isinstance(node, np.void) and node.dtype.names:
        return _fields(np.asarray(node))
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    return list(node) if isinstance(node, tuple | deque) else node


def _fields(array: Any) -> dict[str, Any]:
    if array.ndim and len(array) * row_bytes(array) > 8 * BLOCK_BYTES and isinstance(array, LazyRows):
        shared = read_ahead(array)

        def field(name: str) -> Callable[[NDArray[Any]], NDArray[Any]]:
            return lambda rows: rows[name].copy()

        return {name: mapped(shared, field(name)) for name in array.dtype.names or ()}
    loaded = whole(array)
    return {name: loaded[name] for name in array.dtype.names}


def flatten(node: Any, reading: Reading, name: str = "", depth: int = 0) -> Table:
    """Nested keys join as `obs/pixels`; a list of dicts becomes a column per key. None holds nothing."""
    check_depth(depth)
    if isinstance(node, Attribute):
        described = flatten(node.value, reading, name, depth + 1)
        return {key: Attribute(v) if isinstance(v, ARRAYS) else as_value(v) for key, v in described.items()}
    node = plain(node)
    if isinstance(node, list):
        node = _gather(node, reading, name, depth)
    if not isinstance(node, dict):
        if is_video(node):
            return {name: _video(node, name, reading)}
        is_bytes = isinstance(node, ARRAYS) and (node.ndim, node.dtype.char) in ((2, "B"), (1, "S"), (1, "V"))
        if is_bytes and len(node) and row_bytes(node) >= _LEAST_IMAGE_BYTES:
            node = _frames_or(node, name, reading)
        if isinstance(node, EncodedRows):
            swap = ", as RGB. If red and blue look swapped, use `bgr`" if node.shape[3:] == (3,) else ""
            reading.guess(f"{name!r} holds encoded images, which are its frames{swap}")
        return {} if node is None else {name: _leaf(node)}
    table: Table = {}
    for key, child in node.items():
        for full, value in flatten(child, reading, f"{name}/{key}" if name else key, depth + 1).items():
            table[unused(full, table)] = value
    if _PADDED_LENGTHS in node and any(isinstance(value, EncodedRows) for value in table.values()):
        reading.leave_out(repr(_PADDED_LENGTHS), "each encoded frame marks its own end", is_data=False)
        table.pop(f"{name}/{_PADDED_LENGTHS}".removeprefix("/"), None)
    return table


def _video(value: Any, name: str, reading: Reading) -> Value:
    if reading.options.drops(name, usual_role(name.partition("/")[0])):
        return Unstorable("`drop` names it")
    video = video_in(value, name)
    video.record_rate(reading)
    reading.guess(f"{name!r} holds a whole video, whose frames are its rows")
    return video.frames


def _frames_or(column: Any, name: str, reading: Reading) -> Any:
    """The frames of a column of JPEG or PNG files, or else the column."""
    if reading.options.drops(name, usual_role(name.partition("/")[0])) or (frames := images_in(column, name)) is None:
        return column
    return frames


def unused(name: str, taken: Mapping[str, Any]) -> str:
    while name in taken:
        name += "_"
    return name


def as_value(value: Value | Ragged) -> Value:
    """A ragged list that did not turn out to be episodes cannot be stored."""
    return Unstorable(value.reason) if isinstance(value, Ragged) else value


def _leaf(node: Any) -> Value | Ragged:
    if isinstance(node, Ragged | Unstorable):
        return node
    if isinstance(node, str | bytes):
        return _texts([node], ())
    if isinstance(node, (*NUMBERS, np.generic)):
        node = np.asarray(node)
    if not isinstance(node, ARRAYS):
        return Unstorable(f"it is a {type(node).__name__}")
    if node.dtype.kind in "SUT":
        return _texts(whole(node).ravel().tolist(), node.shape)
    if node.dtype.kind == "O" and node.ndim == 1:  # text that was gathered from a list
        return node
    if node.dtype.kind not in "biuf" or node.dtype.itemsize > 8:
        return Unstorable("it is too large a number" if node.dtype.hasobject else f"its dtype is {node.dtype}")
    return node


def _texts(items: list[Any], shape: tuple[int, ...]) -> NDArray[Any] | Unstorable:
    try:
        texts = [item.decode() if isinstance(item, bytes) else item.encode().decode() for item in items]
    except UnicodeError:
        return Unstorable("it is bytes that are not text")
    return np.array(texts, object).reshape(shape)


def _gather(items: list[Any], reading: Reading, name: str, depth: int) -> Any:
    """The items stacked along a new first axis; for dicts and tuples, a list per key."""
    if not items:
        return np.empty(0)
    if all(issubclass(kind, NUMBERS) for kind in set(map(type, items))):
        return _numbers(items)
    items = [plain(item.value if isinstance(item, Attribute) else item) for item in items]
    present = [item for item in items if item is not None]
    if not present:
        return None
    if all(isinstance(item, dict) for item in present):
        keys = dict.fromkeys(key for item in present for key in item)
        return {key: [item.get(key) if item else None for item in items] for key in keys}
    is_bytes = isinstance(items[0], bytes) or (isinstance(items[0], np.ndarray) and items[0].ndim == 1)
    if is_bytes and len(present) == len(items) and (frames := _frames_or(items, name, reading)) is not items:
        return frames
    if is_bytes and is_video(items[0]):
        return Ragged(items, A_VIDEO_A_ROW)
    if reading.options.stands_for(name.partition("/")[0]) and (parsed := _spelled_numbers(items)):
        reading.guess(f"{name!r} has numbers written as text, which are stored as numbers")
        return _gather(parsed, reading, name, depth)
    if all(isinstance(item, str | bytes) for item in present):
        if len(present) < len(items):
            reading.guess(f"missing text in {name!r} is stored as ''")
        return _texts(["" if item is None else item for item in items], (len(items),))
    parts = [_part(item, reading, name, depth + 1) for item in present]
    if all(isinstance(part, ARRAYS) for part in parts):
        stacked = _stack(items, parts, reading, name)
        if len(parts) == len(items) - 1 and items[-1] is None and isinstance(stacked, ARRAYS):
            return Filled(stacked, _stack(present, parts, reading, name))
        return stacked
    if all(isinstance(part, Ragged) for part in parts) and len({len(item) for item in present}) == 1:
        if len(present[0]) <= MAX_TUPLE and is_tuple(present[0]):
            return {str(i): [item and item[i] for item in items] for i in range(len(present[0]))}
    elif unstorable := next((part for part in parts if isinstance(part, Unstorable)), None):
        return unstorable
    return Ragged(items, "its rows differ in kind or shape")


def _spelled_numbers(items: list[Any]) -> list[Any] | None:
    """Loggers often quote what JSON could not serialise, as in "0.5" or "True"."""
    if not any(isinstance(item, str) for item in items):
        return None
    try:
        parsed = [json.loads(item.lower().replace("nan", "NaN")) if isinstance(item, str) else item for item in items]
    except ValueError:
        return None
    present = [item for item in parsed if item is not None]
    return parsed if present and all(isinstance(item, NUMBERS) for item in present) else None


def _part(item: Any, reading: Reading, name: str, depth: int) -> Any:
    check_depth(depth)
    if isinstance(item, list):
        item = _gather(item, reading, name, depth)
    return item if isinstance(item, dict) else _leaf(item)


def _numbers(items: list[Any]) -> NDArray[Any] | Unstorable:
    array = np.array(items)
    integers = (item for item in items if isinstance(item, int | np.integer))
    if array.dtype.kind == "f" and np.abs(array).max() >= 2.0**53 and any(float(i) != int(i) for i in integers):
        if all(isinstance(item, int | np.integer) and item >= 0 for item in items):
            return np.array([int(item) for item in items], np.uint64)
        return Unstorable("no dtype holds all of its numbers exactly")
    return Unstorable("it has too large a number") if array.dtype.hasobject else array


def _stack(items: list[Any], parts: list[Any], reading: Reading, name: str) -> Any:
    shapes = {part.shape for part in parts}
    if shapes == {(), (1,)}:
        parts, shapes = [whole(part).reshape(()) for part in parts], {()}
    if len(shapes) > 1:
        row = next(index for index, part in enumerate(parts) if part.shape != parts[0].shape)
        return Ragged(items, f"its shape changes from {parts[0].shape} to {parts[row].shape} at row {row}")
    dtypes = {part.dtype for part in parts}
    if any(dtype.hasobject for dtype in dtypes):
        return Ragged(items, "it mixes text and numbers" if len(dtypes) > 1 else "it has several texts a row")
    shape, dtype = shapes.pop(), np.result_type(*dtypes)
    if len(parts) < len(items):
        if shape and len(parts) * 2 < len(items):
            return Unstorable("most rows lack it")
        dtype = dtype if dtype.kind == "f" else np.result_type(dtype, np.float32)
        reading.guess(f"{name!r} lacks some values; where a step lacks one, it is stored as NaN")
        given, filler = iter(parts), np.full(shape, np.nan, dtype)
        parts = [filler if item is None else next(given) for item in items]
    if not shape:
        return _numbers([part[()] for part in parts])
    # Stacked on demand: the rows are in memory already, and frames would double it.
    return LazyRows((len(parts), *shape), dtype, lambda a, b: np.array([whole(p) for p in parts[a:b]], dtype))


def outline(node: Any, depth: int = 0) -> tuple[Any, ...]:
    """The shape of `node` as far as its first items tell."""
    check_depth(depth)
    node = plain(node)
    if isinstance(node, list):
        return (len(node), *outline(node[0], depth + 1)) if node else (0,)
    if isinstance(node, dict):
        return ("dict",)
    return tuple(node.shape) if isinstance(node, ARRAYS) else ()


def sketch(node: Any, depth: int = 5) -> str:
    """The names and numbers of axes near the top of `node`, in which alike files agree."""
    if isinstance(node, ARRAYS) and not node.dtype.hasobject:
        return f"{node.dtype.names or ''}{'[' * node.ndim}"
    node = plain(node)
    if depth and isinstance(node, dict):
        children = {name_pattern(key): child for key, child in reversed(node.items())}
        return f"{{{','.join(key + sketch(children[key], depth - 1) for key in sorted(children)[:_SKETCH_KEYS])}}}"
    if depth and isinstance(node, list):
        return "[" + ",".join(sketch(child, depth - 1) for child in (node if is_tuple(node) else node[:1]))
    return ""


def is_tuple(node: Any) -> bool:
    """Whether a list holds unlike things, as a transition does, rather than a run of like ones."""
    node = plain(node)
    if not isinstance(node, list) or not 2 <= len(node) <= MAX_TUPLE:
        return False
    present = [item for item in node if item is not None]
    outlines = {outline(item) for item in present}
    if outlines == {()}:
        return len(node) > 2 and len({isinstance(item, bool | np.bool_) for item in present}) == 2
    return len({(len(shape), shape[1:]) for shape in outlines}) > 1 or (
        len(outlines) > 1 and all(len(shape) == 1 for shape in outlines)
    )
