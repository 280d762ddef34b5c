"""Many files as one table: a file for each step, or chunks that follow each other."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import DROPPED, EMPTY, Unstorable
from rolloutstore.ingest.recipe import Spelling
from rolloutstore.ingest.rows import ARRAYS, Array, FileError, LazyRows, RaggedRows, joined, mapped, row_bytes, whole

from .. import containers
from .nesting import unwrapped
from .reading import Reading
from .table import Table
from .values import Values, flatten, plain

_HELD_BYTES = 1024  # larger arrays are read from their file again when they are written


def _released(path: Path, load: Callable[[Path], Values]) -> Values:
    """A file's values, which hold neither the file open nor much memory. There may be very many files."""

    def light(key: str, value: Any) -> Any:
        if type(value) not in ARRAYS or value.dtype.hasobject:
            return value
        if not value.ndim or len(value) * row_bytes(value) <= _HELD_BYTES:
            return whole(value)
        return LazyRows(value.shape, value.dtype, lambda start, stop: load(path)[key][start:stop])

    return {key: light(key, value) for key, value in load(path).items()}


def one_step(content: Any, spelling: Spelling | None) -> Any:
    """A text table of one line is that line."""
    content = unwrapped(content)
    if spelling is None or spelling.header is None:
        return content
    if isinstance(content, dict):
        is_one_line = all(cells is EMPTY or len(cells) == 1 for cells in content.values())
        return {key: None if cells is EMPTY else cells[0] for key, cells in content.items()} if is_one_line else content
    return content[0] if len(content) == 1 else content


def steps_in(paths: Sequence[Path], spelling: Spelling | None, reading: Reading) -> list[Any]:
    """The content of each file."""

    @lru_cache(maxsize=1)
    def load(path: Path) -> Values:
        content = unwrapped(reading.load(path))
        return flatten(content, reading) if isinstance(content, dict) else {"": content}

    if containers.container_of(paths[0]) is containers.TEXT:
        return [one_step(reading.load(path, spelling), spelling) for path in paths]
    steps = [_released(path, load) for path in paths]
    return [plain(step[""]) if "" in step else step for step in steps]


def end_to_end(paths: Sequence[Path], read: Callable[[Path], Values], reading: Reading) -> Values:
    """The rows of each file after those of the one before. The first file's attributes stand for all."""
    load = lru_cache(maxsize=2)(read)
    tables = {path: Table(_released(path, load), reading.options) for path in paths}
    values, columns = Values(), dict[str, Array]()
    for table in tables.values():
        values |= {key: value for key, value in table.values.items() if key not in values}
        columns = {key: array for key, array in table.arrays.items() if len(array) == table.steps} | columns
    for key, value in values.items():
        if key in columns:
            values[key] = _joined_column(key, columns[key], tables)
        elif isinstance(value, ARRAYS) and len({_as_text(table.values.get(key)) for table in tables.values()}) > 1:
            values[key] = Unstorable("it differs among the files of one table, and has no row for each step")
    return values


def _as_text(value: Any) -> str:
    return repr(whole(value).tolist()) if isinstance(value, ARRAYS) else ""


def _joined_column(key: str, first: Array, tables: dict[Path, Table]) -> Any:
    is_ragged = any(isinstance(table.values.get(key), RaggedRows) for table in tables.values())
    for path, table in tables.items():
        if key not in table.arrays or not (is_ragged or table.arrays[key].shape == (table.steps, *first.shape[1:])):
            if table.is_dropped(key) and not any(key in own.end_flags for own in tables.values()):
                return DROPPED
            raise FileError(
                f"{path}: its {key!r} lacks the {table.steps:,} rows of {first.shape[1:]} that it needs. To go "
                f"without that column, use {option('drop', key)}."
            )
    chunks = [table.arrays[key] for table in tables.values()]
    if is_ragged:
        return joined(chunks)
    dtype = np.result_type(*{chunk.dtype for chunk in chunks})
    cast = partial(np.asarray, dtype=dtype)
    return joined([chunk if chunk.dtype == dtype else mapped(chunk, cast) for chunk in chunks])
