"""NumPy archives: one for each episode, or one `series.npz` of all."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.exporting import Export
from rolloutstore.format.schema import Column
from rolloutstore.pictures import is_picture
from rolloutstore.store.episode import LazyRows
from rolloutstore.store.store import snapshot_of

from ..formats.exported import Placed
from .description import Description, counts_and_items

_COMMENT_BYTES = 0xFFFF


def write_episodes(export: Export, path: Path) -> None:
    export.refuse_nul("NumPy's strings")
    description = Description(export, "episode")
    description.place_columns()
    description.place_items_apart()
    description.place_values()
    comment = _comment(description)
    path.mkdir()
    for position, episode in enumerate(export.store):
        with _Archive(path / f"episode_{position:06d}.npz", comment) as archive:
            for name, placed in description.columns.items():
                view = snapshot_of(episode).column(name)
                spans = {placed.keys[0]: (0, len(episode) + placed.final)}
                spans |= {placed.history: (-view.column.history, 0)} if placed.history else {}
                for key, (start, stop) in spans.items():
                    if placed.items:
                        archive.add_ragged(key, [view.read_run(0, start, stop)], placed, view.column)
                    else:
                        rows = LazyRows(view, stop - start, start)
                        archive.stream(key, rows.shape, rows.dtype, export.blocks(rows))
            for name, value in snapshot_of(episode).values(0).items():
                archive.add(description.values[name].keys[0], _with_plain_text(value))


def write_series(export: Export, path: Path) -> None:
    if not export.chosen:
        _leave_out_pictures(export)
    export.refuse_nul("NumPy's strings")
    description, store = Description(export, "stacked"), export.store
    description.place_columns()
    description.place_items_apart()
    description.place_values(masks=True)
    lengths = export.snapshot.lengths
    is_even = bool((lengths == lengths[0]).all())
    if not is_even:
        export.hint("The episodes differ in length, so the arrays are pickled: np.load(path, allow_pickle=True).")
    with _Archive(path, _comment(description)) as archive:
        for name, column in export.columns.items():
            placed = description.columns[name]
            if column.is_ragged:
                counts, items = counts_and_items(export.joined(name, final=True), column)
                parts = np.split(counts, np.cumsum(lengths + column.final)[:-1])
                archive.add(placed.keys[0], np.stack(parts) if is_even else np.fromiter(parts, object))
                archive.stream(
                    placed.items[placed.keys[0]], (int(counts.sum()), *column.item.shape), column.dtype, items
                )
            elif is_even:
                shape = (len(store), int(lengths[0]) + column.final, *column.shape)
                archive.stream(placed.keys[0], shape, column.dtype, export.joined(name, final=True))
            else:
                rows = (np.concatenate(list(export.blocks(episode[name]))) for episode in store)
                archive.add(placed.keys[0], np.fromiter(map(_with_plain_text, rows), object))
            if placed.history and column.is_ragged:
                archive.add_ragged(placed.history, export.histories(name), placed, column)
            elif placed.history:
                shape = (len(store), column.history, *column.shape)
                archive.stream(placed.history, shape, column.dtype, export.histories(name))
        for name, placed in description.values.items():
            values, present = export.filled_values(name)
            archive.add(placed.keys[0], _with_plain_text(values))
            if placed.present:
                archive.add(placed.present, present)


def _leave_out_pictures(export: Export) -> None:
    pictures = [name for name, c in export.columns.items() if is_picture(c.dtype, c.shape)]
    if len(pictures) == len(export.columns):
        raise ArgumentError("A series leaves out frames, and there is nothing else. Name them with --column.")
    for name in pictures:
        del export.columns[name]
        export.warn(f"A series holds no frames, so {name!r} is left out. To have it, name the columns with --column.")


def _comment(description: Description) -> bytes:
    """In the zip's comment, `np.load` does not list the description among the arrays."""
    if len(comment := description.text().encode()) <= _COMMENT_BYTES:
        return comment
    if len(comment := description.text(attrs=False).encode()) > _COMMENT_BYTES:
        raise SchemaError("An npz file has no room to describe so many columns. Name fewer, or use Parquet or Zarr.")
    description.export.warn("The store's attrs are too large for an npz file, and left out.")
    return comment


def _with_plain_text(array: NDArray[Any]) -> NDArray[Any]:
    """Text as NumPy's own strings, which load without pickle."""
    return array.astype(str) if array.dtype == object else array


class _Archive(zipfile.ZipFile):
    """As `np.savez_compressed` writes, but without holding a whole array."""

    def __init__(self, path: Path, comment: bytes) -> None:
        super().__init__(path, "x", zipfile.ZIP_DEFLATED)
        self.comment = comment

    def add(self, key: str, array: NDArray[Any]) -> None:
        with self.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.save(member, array)

    def add_ragged(self, key: str, blocks: Iterable[NDArray[Any]], placed: Placed, column: Column) -> None:
        counts, items = counts_and_items(blocks, column)
        self.add(key, counts)
        self.stream(placed.items[key], (int(counts.sum()), *column.item.shape), column.dtype, items)

    def stream(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[NDArray[Any]]) -> None:
        if dtype.hasobject:  # the longest string decides the dtype
            self.add(key, _with_plain_text(np.concatenate(list(blocks))).reshape(shape))
            return
        with self.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": shape})
            for block in blocks:
                member.write(block.tobytes())
