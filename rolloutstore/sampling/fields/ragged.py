"""Serves rows of changing length: padded to the batch's longest, or padded and sampled to `items`."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.schema import Column
from rolloutstore.indices import Indices
from rolloutstore.kernel.gather import pick_items
from rolloutstore.sampling.fields.reader import INT64, Arrays, Cursor, Outputs, WrappingReader
from rolloutstore.sampling.fields.row_format import FormattedField, RowFormat
from rolloutstore.sampling.placement import Geometry
from rolloutstore.store.store import ReadOnlyStore


class RaggedReader(WrappingReader):
    """Another reader finds the rows, as it would find text, and this one brings them to one length.

    Without `items`, that length is not known until the batch is. The rows then stay objects until `pad_batch`.
    """

    def __init__(
        self, store: ReadOnlyStore, name: str, field: FormattedField, geometry: Geometry, column: Column
    ) -> None:
        for option in ("resize", "augment", "channels_first", "pad_to"):
            if getattr(field, option):
                raise ArgumentError(f"{name!r} has rows of changing length, which take no {option}. Remove it.")
        fill = field.fill if field.fill == "edge" else 0
        super().__init__(replace(field, dtype=None, scale=None, normalize=None, fill=fill).bind(store, name, geometry))
        self.name = name
        self._items, self.fill_value = field.items, 0 if field.fill == "edge" else field.fill
        self._item, self._format = column.item, RowFormat(field, name, column.item)
        self._is_as_stored = self._format.dtype == column.dtype and not field.rescales

    def outputs(self, span: int) -> Outputs:
        outputs = self._inner.outputs(span)
        shape = outputs[self.name][0]
        if self._items is not None:
            outputs[self.name] = (*shape, self._items, *self._item.shape), self._format.dtype
        return {**outputs, f"_count/{self.name}": (shape, INT64)}

    @property
    def served_item(self) -> Column | None:
        """The dtype and shape of an item, if `outputs` cannot show them."""
        return None if self._items is not None else Column(self._format.dtype, self._item.shape)

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        target, counts = out[self.name], out[f"_count/{self.name}"]
        found = target if self._items is None else np.empty(counts.shape, object)
        self._inner.fill(cursor, {**out, self.name: found})
        if self._items is None:
            counts[...] = np.reshape([len(row) for row in found.flat], counts.shape)
            for at in () if self._is_as_stored else np.flatnonzero(counts).tolist():
                found.flat[at : at + 1] = np.fromiter([self._format.apply(found.flat[at])], object)
            return
        # One key for a window and all its fields, so that points and their colours keep the same items.
        keys = (cursor.noise.uniform("items", len(counts), 1) * 2**53).astype(np.uint64).repeat(counts[0].size)
        stored = target if self._is_as_stored else np.empty(target.shape, self._item.dtype)
        counts[...] = _brought_to_length(found, keys, stored)
        if self.fill_value or not self._is_as_stored:
            is_item = np.arange(self._items) < counts[..., None]
            if not self._is_as_stored:
                target[is_item] = self._format.apply(stored[is_item])
            target[~is_item] = self.fill_value

    def pad_batch(self, found: NDArray[Any]) -> NDArray[Any]:
        longest = max(map(len, found.flat), default=0)
        target = np.empty((*found.shape, longest, *self._item.shape), self._format.dtype)
        counts = _brought_to_length(found, np.zeros(found.size, np.uint64), target)
        if self.fill_value:
            target[np.arange(longest) >= counts[..., None]] = self.fill_value
        return target


def _brought_to_length(found: NDArray[Any], keys: NDArray[np.uint64], target: NDArray[Any]) -> Indices:
    """Fills the target with the rows' items and zeros, and returns how many items each row got."""
    length, item_bytes = target.shape[found.ndim], target.itemsize * math.prod(target.shape[found.ndim + 1 :])
    rows = [row if len(row) else b"" for row in found.flat]  # a row that does not exist is ""
    pick_items(rows, item_bytes, keys, length, target)
    counts: Indices = np.minimum(np.array([len(row) for row in rows], np.int64), length).reshape(found.shape)
    return counts
