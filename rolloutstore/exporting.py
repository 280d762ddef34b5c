"""`rs.export`, and what it hands to the exporter of a format."""

import os
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from rolloutstore.api import Store, open_store
from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.format import arrow
from rolloutstore.format.schema import usual_row_bytes
from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.messages import warn
from rolloutstore.store.store import snapshot_of
from rolloutstore.writing.staging import new_path

GROUP = "rolloutstore.exporters"
_SUFFIXES = {"series": ".npz", "parquet": ".parquet", "zarr": ".zarr"}


def export(
    store: Store | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    format: str | None = None,
    columns: str | Sequence[str] | None = None,
    fps: float | None = None,
    stand_ins: bool = False,
) -> None:
    """Writes a store or view at a new path, whole or not at all. A warning names whatever the format cannot hold.

    format: "npz", "series", "parquet", "zarr", "minari" or "lerobot". A suffix of .npz (a series), .parquet or
        .zarr tells it.
    fps: the frame rate of a LeRobot dataset. The default is `attrs["fps"]`.
    stand_ins: make up what Minari needs and the store lacks, such as rewards of 0. Otherwise that is an error.

    >>> _ = rs.export(store, "car.parquet")
    """
    run_export(store if isinstance(store, Store) else open_store(store), Path(path), format, columns, fps, stand_ins)


def run_export(
    store: Store,
    path: Path,
    format: str | None,
    columns: str | Sequence[str] | None,
    fps: float | None,
    stand_ins: bool,
) -> list[str]:
    """Returns hints on using the export."""
    exporters = entry_points(group=GROUP)
    format = format or next((name for name, suffix in _SUFFIXES.items() if path.suffix.lower() == suffix), None)
    if format is None or format not in exporters.names:
        found = f"{format!r} is not a format" if format else f"The name {path.name!r} does not tell the format"
        raise ArgumentError(f"{found}. Give one of: {', '.join(sorted(exporters.names))}.")
    if format in ("series", "parquet") and path.suffix.lower() != _SUFFIXES[format]:
        raise ArgumentError(f"A {format} export is one file. End its name in {_SUFFIXES[format]}.")
    if fps is not None and format != "lerobot":
        raise ArgumentError(f"A {format} export has no frame rate. Leave fps out, or use store.set_attrs(fps=...).")
    with tqdm(unit="B", unit_scale=True, disable=None, delay=1, leave=False) as bar, new_path(path) as partial:
        job = Export(store, path.expanduser(), [columns] if isinstance(columns, str) else columns, bar, fps, stand_ins)
        exporters[format].load()(job, partial)
        for loss in job.losses:  # before it appears, in case warnings are errors
            warn(loss)
    return list(job.hints)


class Export:
    """What to write, and ways to read it in bounded memory. An exporter is a function of this and a path."""

    def __init__(
        self, store: Store, destination: Path, names: Sequence[str] | None, bar: Any, fps: float | None, stand_ins: bool
    ) -> None:
        self.store, self.destination, self.chosen, self._bar = store, destination, names is not None, bar
        self.columns = {name: store.schema[name] for name in (store.schema if names is None else names)}
        self.snapshot, self.fps, self.stand_ins = snapshot_of(store), fps, stand_ins
        self.values = self.snapshot.schema.values
        self.losses: dict[str, None] = {}
        self.hints: dict[str, None] = {}
        if not len(store) or not self.columns:
            raise ArgumentError("There is nothing to export: it takes at least one episode and one column.")
        for name in self.columns:
            if lacking := int((~self.snapshot.column(name).present).sum()):
                raise SchemaError(
                    f"The added column {name!r} is missing from {lacking:,} of the episodes. Run add_columns again, "
                    "or name the columns to export."
                )

    def warn(self, loss: str) -> None:
        self.losses[loss] = None

    def hint(self, text: str) -> None:
        self.hints[text] = None

    def count(self, raw_bytes: int) -> None:
        """Shows progress for rows that were read in another way."""
        self._bar.update(raw_bytes)

    def refuse_nul(self, holder: str) -> None:
        names = [name for name, column in self.columns.items() if column.is_text]
        texts = [(name, self.joined(name, final=True)) for name in names]
        texts += [(name, self.histories(name)) for name in names if self.columns[name].history]
        texts += [(name, iter(self.filled_values(name)[:1])) for name, value in self.values.items() if value.is_text]
        for name, blocks in texts:
            if any("\0" in text for block in blocks for text in block.flat):
                raise SchemaError(f"{name!r} has NUL characters, which {holder} cannot hold. Use Parquet or Zarr.")

    def rows(self, name: str, position: int, span: range) -> Iterator[NDArray[Any]]:
        """Blocks of these steps of one episode. Its history has the steps below 0."""
        view = self.snapshot.column(name)
        for part in slices(len(span), usual_row_bytes(view.column)):
            yield self._counted(view.read_run(position, span.start + part.start, span.start + part.stop))

    def joined(self, name: str, *, final: bool) -> Iterator[NDArray[Any]]:
        """The rows of all episodes, end to end."""
        counts = self.snapshot.lengths + (final and self.columns[name].final)
        return map(self._counted, self.snapshot.column(name).scan(counts))

    def finals(self, name: str) -> Iterator[NDArray[Any]]:
        """Blocks of [episodes, *row]."""
        return (block[:, 0] for block in self._of_each(name, self.snapshot.lengths, 1))

    def histories(self, name: str) -> Iterator[NDArray[Any]]:
        """Blocks of [episodes, history, *row]."""
        count = self.columns[name].history
        return self._of_each(name, np.full(len(self.store), -count), count)

    def read(self, name: str, positions: Indices, steps: Indices, count: int = 1) -> NDArray[Any]:
        """`count` rows from a step of each of these episodes."""
        view = self.snapshot.column(name)
        return self._counted(view.read(positions[:, None], steps[:, None] + np.arange(count), cached=False))

    def filled_values(self, name: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """A per-episode value, with NaN, 0 or "" where an episode lacks it, and which episodes have it."""
        column, cells = self.values[name], self.store.episodes[name].combine_chunks()
        present = cells.is_valid().to_numpy(zero_copy_only=False)
        filler = {"f": np.nan, "O": ""}.get(column.dtype.kind, 0)
        values = np.full((len(cells), *column.shape), filler, column.dtype)
        values[present] = arrow.to_numpy(cells.drop_null(), column)
        return values, present

    def _of_each(self, name: str, steps: Indices, count: int) -> Iterator[NDArray[Any]]:
        for part in slices(len(steps), count * self.columns[name].row_bytes):
            yield self.read(name, np.arange(part.start, part.stop), steps[part], count)

    def _counted(self, rows: NDArray[Any]) -> NDArray[Any]:
        self._bar.update(rows.nbytes)
        return rows
