"""Gymnasium spaces, as Minari writes them down, that hold a store's rows. A store does not know the real ones."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rolloutstore.api import Store
from rolloutstore.store.store import snapshot_of


def space(store: Store, key: str, columns: Mapping[str, str]) -> dict[str, Any]:
    """Of the array or group `key`. `columns` names the column behind each key."""
    if key not in columns:
        below = [other.removeprefix(key + "/") for other in columns if other.startswith(key + "/")]
        children = dict.fromkeys(other.partition("/")[0] for other in below)
        return {"type": "Dict", "subspaces": {child: space(store, f"{key}/{child}", columns) for child in children}}
    name = columns[key]
    column = store.schema[name]
    blocks = snapshot_of(store).column(name).scan(snapshot_of(store).lengths + column.final)
    if column.is_text:
        texts = {text for block in blocks for text in block}
        characters = "".join(sorted({character for text in texts for character in text}))
        return {"type": "Text", "min_length": 0, "max_length": max(map(len, texts)), "charset": characters}
    if column.dtype.kind in "iu" and not column.shape:
        ends = [int(end) for block in blocks for end in (block.min(), block.max())]
        start = min(0, *ends)
        if max(ends) - start < 1 << 31:
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": max(ends) - start + 1}
    low, high = (np.full(column.shape, bound, column.dtype).tolist() for bound in _bounds(column.dtype))
    return {"type": "Box", "dtype": column.dtype.name, "shape": list(column.shape), "low": low, "high": high}


def _bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
