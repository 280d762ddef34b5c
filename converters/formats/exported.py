"""Files that `rolloutstore export` wrote. Each says which of its arrays are what, so nothing is guessed."""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.ingest.protocol import EXPORT_KEY, Attribute, FileFormat, SourceEpisode
from rolloutstore.ingest.rows import (
    Array,
    FileError,
    LazyRows,
    RaggedRows,
    item,
    joined,
    read_ahead,
    row_bytes,
    span,
    whole,
)

from ..read.reading import Reading

VERSION = 1
STEPS_GROUP, ENDS, STEP = "data", "meta/episode_ends", "_step"
_Arrays = dict[str, Any]


class Placed(msgspec.Struct):
    """Where a column or per-episode value lies in an export."""

    keys: list[str]  # the arrays that hold an episode's rows, in order
    dtype: str
    shape: list[int | None]
    final: bool = False
    history: str | None = None
    present: str | None = None  # the flags that say which episodes have this value
    filler: bool = False  # whether the format needed a last row that the store lacked
    items: dict[str, str] = {}  # for each array that only counts rows' items, where those are


class Described(msgspec.Struct):
    """What an export says of itself, as JSON."""

    version: int
    layout: str
    alignment: str | None
    attrs: dict[str, Any]
    columns: dict[str, Placed]
    values: dict[str, Placed]
    others: list[str]  # keys of the format's own, which hold nothing of the store


class _Items:
    """The items of all rows of changing length, which are handed out in order."""

    def __init__(self, array: Array) -> None:
        self.array, self.used = read_ahead(array), 0

    def next_rows(self, counts: Any) -> RaggedRows:
        array, bounds = self.array, self.used + np.cumsum([0, *np.ravel(whole(counts))], dtype=np.int64)
        _require((np.diff(bounds) >= 0).all())
        self.used, count = int(bounds[-1]), len(bounds) - 1
        size = int(bounds[-1] - bounds[0]) * row_bytes(array) // count
        return RaggedRows(
            count, Column(array.dtype, array.shape[1:]), lambda at: array[bounds[at] : bounds[at + 1]], size
        )


def recognises(content: Any) -> bool:
    """A file that has changed since it was exported is read like any other."""
    if not (isinstance(content, dict) and isinstance(content.get(EXPORT_KEY), Attribute)):
        return False
    try:
        _described_episodes(content)
    except FileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
        return False
    return True


def episodes(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    reading.attrs.update(json.loads(content[EXPORT_KEY].value)["attrs"])
    return _described_episodes(content)


def _described_episodes(content: dict[str, Any]) -> list[SourceEpisode]:
    tree = dict(content)
    described = msgspec.convert(json.loads(tree.pop(EXPORT_KEY).value), Described)
    _require(described.version == VERSION and described.alignment in (None, *ALIGNMENTS))
    arrays = tree if described.layout == "groups" else _arrays(tree)
    placed = described.columns.values()
    items = {key: _Items(arrays.pop(own)) for each in placed for key, own in each.items.items()}
    found = [_episode(part, described, items) for part in _by_episode(arrays, described)]
    _require(all(own.used == len(own.array) for own in items.values()))
    for position, episode in enumerate(found):
        episode.label = "" if described.layout == "episode" else str(position)
    return found


def _require(condition: Any) -> None:
    """The file may not be as it describes itself: other tools keep the description when they edit it."""
    if not condition:
        raise ValueError("The export has changed.")


def _arrays(tree: dict[str, Any], prefix: str = "") -> _Arrays:
    found = {}
    for key, node in tree.items():
        if isinstance(node, dict):
            found.update(_arrays(node, f"{prefix}{key}/"))
        else:
            found[prefix + key] = node.value if isinstance(node, Attribute) else node
    return found


def _at(array: Any, position: int) -> Any:
    return item(array, position) if isinstance(array, LazyRows) else array[position]


def _by_episode(arrays: _Arrays, described: Described) -> Iterable[_Arrays]:
    if described.layout == "episode":
        return [arrays]
    if described.layout == "groups":
        return (_arrays(arrays[f"episode_{position}"]) for position in range(len(arrays)))
    split = {"stacked": _stacked, "flat": _flat, "table": _table}[described.layout]
    return split({key: read_ahead(array) for key, array in arrays.items()}, described)


def _stacked(arrays: _Arrays, described: Described) -> Iterator[_Arrays]:
    (count,) = set(map(len, arrays.values()))
    return ({key: _at(array, position) for key, array in arrays.items()} for position in range(count))


def _flat(arrays: _Arrays, described: Described) -> Iterator[_Arrays]:
    ends = whole(arrays.pop(ENDS)).tolist()
    timed = {placed.keys[0] for placed in described.columns.values()}
    _require(all(len(array) == (ends[-1] if key in timed else len(ends)) for key, array in arrays.items()))
    for position, (start, stop) in enumerate(pairwise([0, *ends])):
        _require(start < stop)
        yield {k: span(a, start, stop) if k in timed else _at(a, position) for k, a in arrays.items()}


def _table(arrays: _Arrays, described: Described) -> Iterator[_Arrays]:
    steps = arrays.pop(STEP)
    bounds = [*np.flatnonzero(steps == 0).tolist(), len(steps)]
    _require(bounds[0] == 0 and (steps == np.arange(len(steps)) - np.repeat(bounds[:-1], np.diff(bounds))).all())
    timed = {placed.keys[0] for placed in described.columns.values()}
    finals = {placed.keys[-1] for placed in described.columns.values()} - timed
    for start, stop in pairwise(bounds):
        part: _Arrays = {
            key: span(array, start, stop) if key in timed else _at(array, stop - 1 if key in finals else start)
            for key, array in arrays.items()
        }
        for placed in described.values.values():
            if placed.shape:  # a list of one, or of none
                part[placed.keys[0]] = next(iter(part[placed.keys[0]]), None)
        yield part


def _episode(part: _Arrays, described: Described, items: dict[str, _Items]) -> SourceEpisode:
    def rows_of(key: str, placed: Placed) -> Array:
        return items[key].next_rows(part.pop(key)) if key in items else _rows(part.pop(key), placed)

    episode, lengths = SourceEpisode(0, {}, alignment=described.alignment, is_exact=True), set()
    for name, placed in described.columns.items():
        rows = joined([rows_of(key, placed) for key in placed.keys])
        episode.values[name] = rows = span(rows, 0, len(rows) - placed.filler)
        lengths.add(len(rows) - placed.final)
        if placed.history:
            episode.history[name] = rows_of(placed.history, placed)
    for name, placed in described.values.items():
        value = part.pop(placed.keys[0], None)
        if (placed.present is None or part.pop(placed.present)) and value is not None:
            episode.values[name] = Attribute(whole(_typed(value, placed)))
    (episode.length,) = lengths
    _require(part.keys() <= set(described.others))
    return episode


def _typed(value: Any, placed: Placed) -> Array:
    """Containers give text in several forms, and Python numbers for a column with gaps."""
    if placed.dtype == "text":
        cells = np.array(whole(value), object)
        texts = [cell.decode() if isinstance(cell, bytes) else cell for cell in cells.ravel()]
        _require(all(isinstance(text, str) for text in texts))
        return np.array(texts, object).reshape(cells.shape)
    if isinstance(value, LazyRows | np.ndarray):
        return value
    array = np.array(value, None if isinstance(value, np.generic) else DTYPES[placed.dtype])
    _require(np.array_equal(array, value, equal_nan=True))
    return array


def _rows(value: Any, placed: Placed) -> Array:
    """One row may come without its axis."""
    if None in placed.shape:
        item = Column(DTYPES[placed.dtype], tuple(placed.shape[1:]))
        rows = [np.asarray(row, item.dtype) for row in value]
        _require(all(row.shape[1:] == item.shape or not row.size for row in rows))
        return RaggedRows.of(rows, item)
    array, shape = _typed(value, placed), tuple(placed.shape)
    if array.shape == shape:
        return LazyRows((1, *shape), array.dtype, lambda start, stop: whole(array)[None])
    _require(array.ndim and array.shape[1:] == shape)
    return array


FORMAT = FileFormat(name="export", recognises=recognises, episodes=episodes)
