"""Files that `rolloutstore export` wrote. Each says which of its arrays are what, so nothing is guessed."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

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


@dataclass(frozen=True)
class Placed:
    """Where a column or per-episode value lies in an export."""

    keys: list[str]  # the arrays that hold an episode's rows, in order
    dtype: str
    shape: list[int | None]
    final: bool = False
    history: str | None = None
    present: str | None = None  # the flags that say which episodes have this value
    filler: bool = False  # whether the format needed a last row that the store lacked
    items: dict[str, str] = field(default_factory=dict)  # for each array that only counts rows' items, where those are


@dataclass(frozen=True)
class _Contents:
    columns: dict[str, Placed]
    values: dict[str, Placed]
    others: list[str]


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


class _ChangedError(ValueError):
    """The file is not as it describes itself: other tools keep the description when they edit it."""


def recognises(content: Any) -> bool:
    """A file that has changed since it was exported is read like any other."""
    if not (isinstance(content, dict) and isinstance(content.get(EXPORT_KEY), Attribute)):
        return False
    try:
        _described_episodes(content)
    except FileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
    return True


def episodes(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    reading.attrs.update(json.loads(content[EXPORT_KEY].value)["attrs"])
    return _described_episodes(content)


def _described_episodes(content: dict[str, Any]) -> list[SourceEpisode]:
    tree = dict(content)
    described = json.loads(tree.pop(EXPORT_KEY).value)
    _require(described["version"] == VERSION and described["alignment"] in (None, *ALIGNMENTS))
    _require(isinstance(described["attrs"], dict))
    columns, values = ({n: Placed(**p) for n, p in described[kind].items()} for kind in ("columns", "values"))
    contents = _Contents(columns, values, described["others"])
    arrays = tree if described["layout"] == "groups" else _arrays(tree)
    items = {key: _Items(arrays.pop(own)) for placed in columns.values() for key, own in placed.items.items()}
    found = [_episode(part, contents, items) for part in _LAYOUTS[described["layout"]](arrays, contents)]
    _require(all(own.used == len(own.array) for own in items.values()))
    for position, episode in enumerate(found):
        episode.alignment = described["alignment"]
        episode.label = "" if described["layout"] == "episode" else str(position)
    return found


def _require(condition: Any) -> None:
    if not condition:
        raise _ChangedError


def _arrays(tree: dict[str, Any], prefix: str = "") -> _Arrays:
    found = {}
    for key, node in tree.items():
        if isinstance(node, dict):
            found.update(_arrays(node, f"{prefix}{key}/"))
        else:
            found[prefix + key] = node.value if isinstance(node, Attribute) else node
    return found


def _ahead(tree: dict[str, Any]) -> _Arrays:
    return {key: read_ahead(array) for key, array in _arrays(tree).items()}


def _at(array: Any, position: int) -> Any:
    return item(array, position) if isinstance(array, LazyRows) else array[position]


def _between(array: Any, start: int, stop: int) -> Any:
    return span(array, start, stop) if isinstance(array, LazyRows) else array[start:stop]


def _one_episode(tree: dict[str, Any], contents: _Contents) -> Iterator[_Arrays]:
    yield _arrays(tree)


def _groups(tree: dict[str, Any], contents: _Contents) -> Iterator[_Arrays]:
    return (_arrays(tree[f"episode_{position}"]) for position in range(len(tree)))


def _stacked(tree: dict[str, Any], contents: _Contents) -> Iterator[_Arrays]:
    arrays = _ahead(tree)
    (count,) = set(map(len, arrays.values()))
    return ({key: _at(array, position) for key, array in arrays.items()} for position in range(count))


def _flat(tree: dict[str, Any], contents: _Contents) -> Iterator[_Arrays]:
    arrays = _ahead(tree)
    ends = whole(arrays.pop(ENDS)).tolist()
    timed = {key for key in arrays if key in [placed.keys[0] for placed in contents.columns.values()]}
    _require(all(len(array) == (ends[-1] if key in timed else len(ends)) for key, array in arrays.items()))
    for position, (start, stop) in enumerate(pairwise([0, *ends])):
        _require(start < stop)
        yield {k: _between(a, start, stop) if k in timed else _at(a, position) for k, a in arrays.items()}


def _table(tree: dict[str, Any], contents: _Contents) -> Iterator[_Arrays]:
    arrays = _ahead(tree)
    steps = arrays.pop(STEP)
    bounds = [*np.flatnonzero(steps == 0).tolist(), len(steps)]
    _require(bounds[0] == 0 and (steps == np.arange(len(steps)) - np.repeat(bounds[:-1], np.diff(bounds))).all())
    timed = {placed.keys[0] for placed in contents.columns.values()}
    finals = {placed.keys[-1] for placed in contents.columns.values()} - timed
    for start, stop in pairwise(bounds):
        part = {
            key: _between(array, start, stop) if key in timed else _at(array, stop - 1 if key in finals else start)
            for key, array in arrays.items()
        }
        for placed in contents.values.values():
            if placed.shape:  # a list of one, or of none
                part[placed.keys[0]] = next(iter(part[placed.keys[0]]), None)
        yield part


_LAYOUTS: dict[str, Callable[[dict[str, Any], _Contents], Iterator[_Arrays]]] = {
    "episode": _one_episode,
    "groups": _groups,
    "stacked": _stacked,
    "flat": _flat,
    "table": _table,
}


def _episode(part: _Arrays, contents: _Contents, items: dict[str, _Items]) -> SourceEpisode:
    def rows_of(key: str, placed: Placed) -> Array:
        return items[key].next_rows(part.pop(key)) if key in items else _rows(part.pop(key), placed)

    episode, lengths = SourceEpisode(0, {}, is_exact=True), set()
    for name, placed in contents.columns.items():
        rows = joined([rows_of(key, placed) for key in placed.keys])
        episode.values[name] = rows = span(rows, 0, len(rows) - placed.filler)
        lengths.add(len(rows) - placed.final)
        if placed.history:
            episode.history[name] = rows_of(placed.history, placed)
    for name, placed in contents.values.items():
        value = part.pop(placed.keys[0], None)
        if (placed.present is None or part.pop(placed.present)) and value is not None:
            episode.values[name] = Attribute(whole(_typed(value, placed)))
    (episode.length,) = lengths
    _require(part.keys() <= set(contents.others))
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
