"""NumPy archives: one for each episode, or one `series.npz` of all."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.exporting import Export
from rolloutstore.pictures import is_picture

from .description import Description

_COMMENT_BYTES = 0xFFFF


def write_episodes(export: Export, path: Path) -> None:
    export.refuse_nul("NumPy's strings")
    description = Description(export, "episode")
    description.place_columns()
    description.place_values()
    comment = _comment(description)
    path.mkdir()
    for position, length in enumerate(export.snapshot.lengths.tolist()):
        with _Archive(path / f"episode_{position:06d}.npz", comment) as archive:
            for name, column in export.columns.items():
                placed = description.columns[name]
                spans = {placed.keys[0]: range(length + column.final), placed.history: range(-column.history, 0)}
                for key, span in spans.items():
                    if key:
                        description.put_rows(archive.put, name, key, (len(span),), export.rows(name, position, span))
            for name, value in export.snapshot.values(position).items():
                archive.add(description.values[name].keys[0], _with_plain_text(value))


def write_series(export: Export, path: Path) -> None:
    if not export.chosen:
        _leave_out_pictures(export)
    export.refuse_nul("NumPy's strings")
    description = Description(export, "stacked")
    description.place_columns()
    description.place_values(masks=True)
    lengths = export.snapshot.lengths
    is_even = bool((lengths == lengths[0]).all())
    if not is_even:
        export.hint("The episodes differ in length, so the arrays are pickled: np.load(path, allow_pickle=True).")
    with _Archive(path, _comment(description)) as archive:
        for name, placed in description.columns.items():
            key, counts = placed.keys[0], lengths + placed.final
            if not is_even:
                archive.cuts[key] = np.cumsum(counts)[:-1]
            axes = (len(counts), int(counts[0])) if is_even else (int(counts.sum()),)
            description.put_rows(archive.put, name, key, axes, export.joined(name, final=True))
        description.put_histories_and_values(archive.put)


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
        self.cuts: dict[str, NDArray[Any]] = {}  # for the arrays that are pickled in pieces, where those meet

    def add(self, key: str, array: NDArray[Any]) -> None:
        with self.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.save(member, array)

    def put(self, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[NDArray[Any]]) -> None:
        if key in self.cuts:
            pieces = np.split(np.concatenate(list(blocks)), self.cuts[key])
            self.add(key, np.fromiter(map(_with_plain_text, pieces), object))
        elif dtype.hasobject:  # the longest string decides the dtype
            self.add(key, _with_plain_text(np.concatenate(list(blocks))).reshape(shape))
        else:
            with self.open(f"{key}.npy", "w", force_zip64=True) as member:
                header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(member, header)
                for block in blocks:
                    member.write(block.tobytes())
