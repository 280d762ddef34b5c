"""What a store holds, as plain JSON values: its columns, their sizes and, on request, their ranges."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.api import Store
from rolloutstore.format import arrow
from rolloutstore.format.codecs.table import ARROW, value_bytes
from rolloutstore.format.schema import Column, Schema, dtype_name, extra_rows
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.remote.files import store_bytes
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.store import snapshot_of


def summarize(store: Store, *, stats: bool = False) -> dict[str, Any]:
    """Of a whole store. Without `stats`, no step is read."""
    snapshot = snapshot_of(store)
    manifest, lengths = snapshot.manifest, snapshot.lengths
    columns = {name: _row_format(column) | _storage(snapshot, name) for name, column in store.schema.items()}
    values = {name: _row_format(column) for name, column in manifest.schema.values.items()}
    if stats:
        for name, column in store.schema.items():
            view = snapshot.column(name)
            columns[name]["stats"] = _ranges(view.scan_items((lengths + column.final) * view.present))
        for name, column in manifest.schema.values.items():
            given = arrow.to_numpy(store.episodes[name].combine_chunks().drop_null(), column)
            values[name]["stats"] = _ranges([given] if len(given) else [])
    return {
        "episodes": len(store),
        "steps": store.num_steps,
        "bytes": store_bytes(snapshot),
        "raw_bytes": sum(column["raw_bytes"] for column in columns.values()),
        "lengths": {"min": int(lengths.min()), "mean": float(lengths.mean()), "max": int(lengths.max())}
        if len(store)
        else None,
        "alignment": store.alignment,
        "columns": columns,
        "per_episode": values,
        "attrs": dict(store.attrs),
    }


def _row_format(column: Column) -> dict[str, Any]:
    return {"dtype": dtype_name(column.dtype), "shape": list(column.shape)}


def _storage(snapshot: Snapshot, name: str) -> dict[str, Any]:
    view = snapshot.column(name)
    entries = [entry for entry in snapshot.manifest.segments if name in entry.columns]
    stored = sum(_stored_bytes(snapshot.schema, entry, name) for entry in entries)
    rows = int((snapshot.lengths[view.present] + extra_rows(view.column)).sum())
    return {
        "history": view.column.history,
        "final": view.column.final,
        "episodes": int(view.present.sum()),
        "bytes": stored,
        "raw_bytes": stored if view.column.in_array.is_text else rows * view.column.row_bytes,
        "codecs": sorted({entry.columns[name].codec for entry in entries}),
    }


def _stored_bytes(schema: Schema, entry: SegmentEntry, name: str) -> int:
    location, size = entry.columns[name], sum(entry.files[file].size for file in entry.files_of(name))
    if location.codec != ARROW.name:
        return size
    if not (column := schema.columns[name]).in_array.is_text:
        return value_bytes(column, entry.rows(column))
    # Each column without a fixed width gets an equal part of what the others leave of their common file.
    sharing = [schema.columns[other].in_array for other, place in entry.columns.items() if place.file == location.file]
    numbers = sum(value_bytes(column, entry.rows(column)) for column in sharing if not column.is_text)
    return (size - numbers) // sum(column.is_text for column in sharing)


def _ranges(pieces: Iterable[NDArray[Any]]) -> dict[str, Any]:
    """In the rows' own dtype: float64 would take large, unequal integers for one constant."""
    rows = nans = infinities = 0
    lows, highs = [], []
    first: Any = None
    varies: Any = False
    for piece in pieces:
        piece = piece.reshape(len(piece), -1)
        first = piece[0] if first is None else first
        differs, rows = piece != first, rows + len(piece)
        if piece.dtype.kind == "f":
            missing, finite = np.isnan(piece), np.isfinite(piece)
            differs &= ~(missing & np.isnan(first))
            nans += int(missing.sum())
            infinities += int((~finite & ~missing).sum())
            piece = piece[finite]
        varies = varies | differs.any(axis=0)
        if piece.size and piece.dtype.kind != "O":
            lows.append(piece.min().item())
            highs.append(piece.max().item())
    return {
        "rows": rows,
        "min": min(lows, default=None),
        "max": max(highs, default=None),
        "nans": nans,
        "infinities": infinities,
        "constant": bool(rows and not varies.any()),
        "constant_elements": int((~varies).sum()) if rows else 0,
    }
