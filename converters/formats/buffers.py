"""What the formats of replay buffers share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rolloutstore.ingest.protocol import Attribute, Unstorable
from rolloutstore.ingest.rows import ARRAYS, joined, span

from ..read.reading import Reading
from ..read.values import Ragged, Values


def number(node: Any) -> Any:
    """A number as a pickle, JSON or an HDF5 attribute has it."""
    return np.asarray(node.value if isinstance(node, Attribute) else node).tolist()


def note_settings(content: Mapping[str, Any], reading: Reading) -> None:
    """A buffer's plain numbers become attributes of the store."""
    for key, node in content.items():
        value = node.value if isinstance(node, Attribute) else node
        if isinstance(value, int | float | np.integer | np.bool_) and np.isfinite(value):
            reading.attrs[key] = number(value)


def oldest_first(table: Values, capacity: int, start: int, size: int, cursor: int = 0, skip: int = 0) -> Values:
    """The `size` rows from `start` on, which are a ring that is written next at `cursor`, less the `skip` oldest."""
    rows: Values = {}
    for key, value in table.items():
        if isinstance(value, ARRAYS) and value.shape[:1] == (capacity,):
            older, newer = span(value, start + cursor + skip, start + size), span(value, start, start + cursor)
            rows[key] = joined([older, newer]) if cursor else older
        elif isinstance(value, Ragged) and len(value.items) == capacity:
            order = [*range(start + cursor + skip, start + size), *range(start, start + cursor)]
            rows[key] = Ragged([value.items[row] for row in order], value.reason)
        elif isinstance(value, Unstorable):
            rows[key] = value
        elif not isinstance(value, Attribute):
            rows[key] = Unstorable("it has no row for each step", is_data=False)
    return rows
