"""The note in an export that says which of its arrays are what, so that converting it back needs no guess."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.exporting import Export
from rolloutstore.format.schema import Column, dtype_name
from rolloutstore.format.storage import joined_items
from rolloutstore.ingest.names import find_roles
from rolloutstore.ingest.protocol import EXPORT_KEY

from ..formats.exported import STEPS_GROUP, VERSION, Placed

# What a zip member, a Zarr folder or an HDF5 link should not be called.
_UNSAFE = re.compile(r'^\.|^__|^$|[\x00-\x1f\x7f\\:*?"<>|]|^zarr\.json$|\.npy$')
_PART_BYTES, _PARTS = 120, 8


@dataclass
class Description:
    """Also gives out the keys of the file's arrays, which are the store's names wherever those are safe."""

    export: Export
    layout: str
    columns: dict[str, Placed] = field(default_factory=dict)
    values: dict[str, Placed] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # keys of the format's own, which hold nothing of the store

    def __post_init__(self) -> None:
        self._keys, self._groups = {EXPORT_KEY}, set[str]()
        renamed = [name for name, role in find_roles(self.export.columns, {}).items() if name.split("/")[0] != role]
        if heads := dict.fromkeys(name.split("/")[0] for name in renamed):
            self.export.hint(
                f"convert gives {', '.join(map(repr, heads))} the usual names. To keep them, "
                f"pass --rename {','.join(f'{head}={head}' for head in heads)}"
            )

    def reserve(self, keys: Iterable[str]) -> None:
        self.others += [self.key(key) for key in keys]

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
        self.columns[name] = Placed(keys, *_form(column), column.final, history, filler=filler)

    def place_items_apart(self) -> None:
        """For formats without lists. Where the rows would be, there are their counts, and the items lie end to end."""
        for name, placed in self.columns.items():
            if self.export.columns[name].is_ragged:
                keys = [*placed.keys, *filter(None, [placed.history])]
                items = {key: self.key(f"items_{key.removeprefix(f'{STEPS_GROUP}/')}") for key in keys}
                self.columns[name] = replace(placed, items=items)

    def place_values(self, *, group: str = "", masks: bool = False) -> None:
        """`masks` is for formats that cannot leave out a value that only some episodes have."""
        for name, column in self.export.values.items():
            key, is_partial = self.key(name, group), self.export.store.episodes[name].null_count
            present = self.key(f"present_{name}") if masks and is_partial else None
            self.values[name] = Placed([key], *_form(column), present=present)

    def text(self, *, attrs: bool = True) -> str:
        document = {
            "version": VERSION,
            "layout": self.layout,
            "alignment": self.export.store.alignment,
            "attrs": dict(self.export.store.attrs) if attrs else {},
            "columns": {name: asdict(placed) for name, placed in self.columns.items()},
            "values": {name: asdict(placed) for name, placed in self.values.items()},
            "others": self.others,
        }
        return json.dumps(document, separators=(",", ":"))


def counts_and_items(blocks: Iterable[NDArray[Any]], column: Column) -> tuple[NDArray[Any], Iterator[NDArray[Any]]]:
    """Of blocks of rows of changing length. The rows are views of the store's files, so holding them costs little."""
    rows = np.concatenate(list(blocks))
    counts = np.array([len(row) for row in rows.flat], np.int64).reshape(rows.shape)
    items = (items for _, items in joined_items(rows.reshape(-1)))
    return counts, items if counts.any() else iter([np.zeros((0, *column.item.shape), column.dtype)])


def _form(column: Column) -> tuple[str, list[int | None]]:
    return dtype_name(column.dtype), list(column.shape)


def _safe(part: str) -> str:
    return _UNSAFE.sub("-", part.encode()[:_PART_BYTES].decode(errors="ignore"))
