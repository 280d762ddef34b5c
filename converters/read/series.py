"""Many files as one table: a file for each step, or chunks that follow each other."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.protocol import EMPTY
from rolloutstore.ingest.recipe import Spelling
from rolloutstore.ingest.rows import ARRAYS, LazyRows, RaggedRows, blaming, joined, mapped, row_bytes, whole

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
    """The rows of each file after those of the one before. What has no row for each step is the first file's."""
    load = lru_cache(maxsize=2)(read)
    tables = [Table(_released(path, load), reading.options) for path in paths]
    values = dict(tables[0].values)
    for key, first in tables[0].arrays.items():
        if len(first) != tables[0].steps:
            continue
        if any(isinstance(table.values.get(key), RaggedRows) for table in tables):
            values[key] = joined([table.arrays[key] for table in tables])
            continue
        for path, table in zip(paths, tables, strict=True):
            if getattr(table.arrays.get(key), "shape", None) != (table.steps, *first.shape[1:]):
                with blaming(path):
                    raise SourceError(f"its {key!r} lacks the {table.steps:,} rows of {first.shape[1:]} that it needs.")
        chunks = [table.arrays[key] for table in tables]
        dtype = np.result_type(*{chunk.dtype for chunk in chunks})
        cast = partial(np.asarray, dtype=dtype)
        values[key] = joined([chunk if chunk.dtype == dtype else mapped(chunk, cast) for chunk in chunks])
    return values
