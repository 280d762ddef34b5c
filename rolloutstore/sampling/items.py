"""Between a batch and the list of single windows that a stock DataLoader passes around."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def unstack(batch: dict[str, NDArray[Any]]) -> list[dict[str, Any]]:
    """Text becomes str and lists of it, which the default collate function takes."""
    columns = [array.tolist() if array.dtype.hasobject else array for array in batch.values()]
    return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]


class Items(list[dict[str, Any]]):
    """Windows that are views of one batch, so that collating them need not copy."""

    def __init__(self, batch: dict[str, NDArray[Any]]) -> None:
        super().__init__(unstack(batch))
        self.batch = batch
        self._originals = [dict(item) for item in self]

    def is_unchanged(self) -> bool:
        """False once a wrapper has reordered the windows or replaced a value."""
        return len(self) == len(self._originals) and all(
            item.keys() == original.keys() and all(item[name] is value for name, value in original.items())
            for item, original in zip(self, self._originals, strict=True)
        )


def stack_items(items: Sequence[dict[str, Any]]) -> dict[str, NDArray[Any]]:
    """Whole episodes of different lengths are padded with zeros to the longest."""
    if isinstance(items, Items) and items.is_unchanged():
        return items.batch
    return {name: _stack([np.asarray(item[name]) for item in items]) for name in items[0]}


def _stack(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    if arrays[0].ndim:
        longest = max(map(len, arrays))
        arrays = [np.concatenate([a, np.zeros((longest - len(a), *a.shape[1:]), a.dtype)]) for a in arrays]
    stacked = np.stack(arrays)
    return stacked.astype(object) if stacked.dtype.kind == "U" else stacked
