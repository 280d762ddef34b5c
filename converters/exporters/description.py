"""The note in an export that says which of its arrays are what, so that converting it back needs no guess."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutstore.exporting import Export
from rolloutstore.format.schema import Column, dtype_name
from rolloutstore.format.storage import joined_items
from rolloutstore.ingest.names import find_roles
from rolloutstore.ingest.protocol import EXPORT_KEY

from ..formats.exported import STEPS_GROUP, VERSION, Described, Placed

# What a zip member, a Zarr folder or an HDF5 link should not be called.
_UNSAFE = re.compile(r'^\.|^__|^$|[\x00-\x1f\x7f\\:*?"<>|]|^zarr\.json$|\.npy$')
_PART_BYTES, _PARTS = 120, 8
_Blocks = Iterable[NDArray[Any]]
Put = Callable[[str, tuple[int, ...], np.dtype[Any], _Blocks], None]  # writes an array, given its key, shape and dtype


class Description:
    """Also gives out the keys of the file's arrays, which are the store's names wherever those are safe."""

    def __init__(self, export: Export, layout: str, others: Iterable[str] = ()) -> None:
        """`others` are keys of the format's own."""
        self.export, self._layout = export, layout
        self.columns: dict[str, Placed] = {}
        self.values: dict[str, Placed] = {}
        self._keys, self._groups = {EXPORT_KEY}, set[str]()
        self._others = list(map(self.key, others))
        renamed = [name for name, role in find_roles(self.export.columns, {}).items() if name.split("/")[0] != role]
        if heads := dict.fromkeys(name.split("/")[0] for name in renamed):
            self.export.hint(
                f"convert gives {', '.join(map(repr, heads))} the usual names. To keep them, "
                f"pass --rename {','.join(f'{head}={head}' for head in heads)}"
            )

    def key(self, name: str, group: str = "") -> str:
        """A new key that no other equals or contains, also where letter case is ignored."""
        parts = [_safe(part.replace("/", "_")) for part in name.split("/", _PARTS)]
        key = group
        self._groups.add(group)
        for depth, part in enumerate(parts, 1):
            key = f"{key}/{part}" if key else part
            while key.casefold() in self._keys or (depth == len(parts) and key.casefold() in self._groups):
                key += "_"
            (self._keys if depth == len(parts) else self._groups).add(key.casefold())
        if key != (f"{group}/{name}" if group else name):
            self.export.hint(f"{name!r} is called {key!r} in the export.")
        return key

    def place_columns(self, *, group: str = "", final_apart: bool = False) -> None:
        """`final_apart` is for formats in which every column has exactly a row for each step."""
        keys = {name: self.key(name, group) for name in self.export.columns}
        for name, key in keys.items():
            apart = final_apart and self.export.columns[name].final
            self.place(name, [key, *([self.key(f"final_{name}")] if apart else [])])

    def place(self, name: str, keys: list[str], *, filler: bool = False) -> None:
        column = self.export.columns[name]
        history = self.key(f"history_{name}") if column.history else None
        placed = self.columns[name] = Placed(keys, *_form(column), column.final, history, filler=filler)
        if column.is_ragged and self._layout != "table":  # only a table has lists
            counts = filter(None, [*keys, history])
            placed.items = {key: self.key(f"items_{key.removeprefix(f'{STEPS_GROUP}/')}") for key in counts}

    def place_values(self, *, group: str = "", masks: bool = False) -> None:
        """`masks` is for formats that cannot leave out a value that only some episodes have."""
        for name, column in self.export.values.items():
            key, is_partial = self.key(name, group), self.export.store.episodes[name].null_count
            present = self.key(f"present_{name}") if masks and is_partial else None
            self.values[name] = Placed([key], *_form(column), present=present)

    def text(self, *, attrs: bool = True) -> str:
        store = self.export.store
        described = Described(VERSION, self._layout, store.alignment, {}, self.columns, self.values, self._others)
        document = msgspec.to_builtins(described) | {"attrs": store.attrs if attrs else {}}
        return json.dumps(document, separators=(",", ":"))

    def put_rows(self, put: Put, name: str, key: str, axes: tuple[int, ...], blocks: _Blocks) -> None:
        """`axes` precede those of a row. Rows of changing length give their counts, and their items end to end."""
        column = self.export.columns[name]
        if not column.is_ragged:
            put(key, (*axes, *column.shape), column.dtype, blocks)
            return
        rows = np.concatenate(list(blocks)).ravel()  # views of the store's files, so holding them costs little
        counts, items = np.array(list(map(len, rows)), np.int64), (items for _, items in joined_items(rows))
        put(key, axes, counts.dtype, [counts.reshape(axes)])
        put(self.columns[name].items[key], (int(counts.sum()), *column.item.shape), column.dtype, items)

    def put_histories_and_values(self, put: Put) -> None:
        """As arrays with a row for each episode."""
        export = self.export
        for name, column in export.columns.items():
            if key := self.columns[name].history:
                self.put_rows(put, name, key, (len(export.store), column.history), export.histories(name))
        for name, placed in self.values.items():
            for key, array in zip((placed.keys[0], placed.present), export.filled_values(name), strict=True):
                if key:
                    put(key, array.shape, array.dtype, [array])


def _form(column: Column) -> tuple[str, list[int | None]]:
    return dtype_name(column.dtype), list(column.shape)


def _safe(part: str) -> str:
    return _UNSAFE.sub("-", part.encode()[:_PART_BYTES].decode(errors="ignore"))
