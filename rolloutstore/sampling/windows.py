"""Windows of consecutive steps: a map-style dataset, and what a Loader reads."""

import secrets
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, RolloutStoreWarning, UnknownColumnError
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.binding import Fields, bind, named_fields
from rolloutstore.sampling.collate import Collate, Items, unstack
from rolloutstore.sampling.fields.reader import AnyField, Arrays, Cursor, Noise, Outputs
from rolloutstore.sampling.placement import Geometry
from rolloutstore.sampling.survey import Marks, Survey
from rolloutstore.store.episode import as_positions
from rolloutstore.store.read.lazy_reader import Fetch
from rolloutstore.store.store import Store, contents_of


class Windows:
    """Each window spans `burn_in + length + lookahead` steps of one episode, from step `_start`.

    Windows are ordered by episode, then start. Without `fields`, every numeric step column is served.
    docs/windows.md defines `stride`, `pad`, `start_at`, `starts`, `join` and `length=None`.
    """

    collate = Collate()
    _group_scale = 1  # of the Loader's usual group of batches
    _has_warned = False  # of episodes that a refresh passed over

    def __init__(
        self,
        store: Store,
        length: int | None = 1,
        *,
        burn_in: int = 0,
        lookahead: int = 0,
        stride: int = 1,
        pad: bool | tuple[int, int] = False,
        start_at: str | None = None,
        starts: Literal["first", "last", "ends"] | None = None,
        join: bool = False,
        fields: Fields | None = None,
    ) -> None:
        if not isinstance(store, Store):
            raise ArgumentError(f"Windows takes a store, not {store!r:.80}. Open one with rs.open(path).")
        geometry = Geometry(length, burn_in, lookahead, stride, pad, start_at, starts, bool(join))
        numeric = [name for name, column in store.schema.items() if not column.is_text]
        self._set_up(store, geometry, named_fields(numeric if fields is None else fields))
        if missing := self._survey.missing_column():
            raise UnknownColumnError(missing)
        for reader in self._readers:
            reader.check()
        if notes := self._survey.notes():
            warnings.warn(" ".join(notes), RolloutStoreWarning, stacklevel=2)

    def _set_up(
        self, store: Store, geometry: Geometry, fields: dict[str, AnyField], known: Marks | None = None
    ) -> None:
        if not len(store):
            raise ArgumentError(
                "There are no windows, since the store or view has no episodes. Check its filter or split, "
                "or wait for writers with rs.wait_for(path)."
            )
        self._store, self._contents, self._geometry, self._fields = store, contents_of(store), geometry, fields
        self._readers = bind(store, fields, geometry)
        self._survey = Survey(self._contents, geometry, self._readers, known)
        self._placement = self._survey.placement
        names = {name for reader in self._readers for name in reader.columns}
        self._lazy_readers = [lazy for name in names if (lazy := self._contents.column(name).lazy)]
        self._needs_whole_batch = any(reader.needs_whole_batch for reader in self._readers)

    @property
    def store(self) -> Store:
        """The snapshot or view that the windows are on."""
        return self._store

    def refresh(self) -> "Windows":
        """The same windows over the latest state of the store."""
        store = self._store.refresh()
        if store is self._store:
            return self
        windows = _rebuild(store, self._geometry, self._fields, self._survey.marks)
        missing = windows._survey.missing_column()
        if missing and not self._has_warned:
            warnings.warn(missing, RolloutStoreWarning, stacklevel=2)
        windows._has_warned = self._has_warned or bool(missing)
        return windows

    def __len__(self) -> int:
        return self._placement.total

    def __getitem__(self, key: int | slice | Sequence[int] | NDArray[Any]) -> dict[str, Any]:
        """A window as NumPy arrays, or a batch for a list, array or slice."""
        if isinstance(key, slice):
            return self._read(np.arange(*key.indices(len(self))))
        indices = as_positions(key, len(self), "window")
        batch = self._read(indices.reshape(-1))
        if not indices.ndim:
            return unstack(batch)[0]
        return {name: array.reshape(*indices.shape, *array.shape[1:]) for name, array in batch.items()}

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """What a torch DataLoader calls, so that its batch is read at once."""
        return Items(self._read(as_positions(indices, len(self), "window")))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._store, self._geometry, self._fields)

    def __repr__(self) -> str:
        span = "whole episodes" if self._geometry.length is None else f"windows of {self._geometry.span} steps"
        return f"<Windows: {len(self):,} {span} from {len(self._store):,} episodes; fields {list(self._fields)}>"

    def _read(self, indices: Indices) -> dict[str, NDArray[Any]]:
        span = self._span(indices)
        batch = {name: np.empty((len(indices), *shape), dtype) for name, (shape, dtype) in self._outputs(span).items()}
        if len(indices):
            noise = _system_noise()
            self._start_fetching(indices, noise)
            self._fill(indices, span, batch, noise)
        return batch

    def _span(self, indices: Indices) -> int:
        if self._geometry.length is None and len(indices):
            return int(self._contents.lengths[self._placement.locate(indices)[0]].max())
        return self._geometry.span

    def _outputs(self, span: int) -> Outputs:
        return {name: output for reader in self._readers for name, output in reader.outputs(span).items()}

    def _cursor(self, indices: Indices, span: int, noise: Noise | None = None) -> Cursor:
        noise, survey = noise or _system_noise(), self._survey
        lengths, is_simple = self._contents.lengths, survey.joined is None and not self._geometry.padded
        return Cursor(
            *self._placement.locate(indices), span, lengths, survey.step_bounds, survey.joined, is_simple, noise
        )

    def _start_fetching(self, indices: Indices, noise: Noise) -> list[Fetch]:
        """For a store that lies elsewhere, so that the round trips of all columns overlap."""
        if all(reader.is_fetched for reader in self._lazy_readers):
            return []
        cursor = self._cursor(indices, self._span(indices), noise)
        needs = (need for reader in self._readers for need in reader.needs(cursor))
        return [fetch for view, *steps in needs for fetch in view.start_fetching(*steps)]

    def _fill(self, indices: Indices, span: int, out: Arrays, noise: Noise | None = None) -> None:
        cursor = self._cursor(indices, span, noise)
        for reader in self._readers:
            reader.fill(cursor, out)


def _system_noise() -> Noise:
    """For reads outside a Loader. The system seeds it, so that forked workers do not share it."""
    return Noise(lambda *_: secrets.randbits(64))


def _rebuild(store: Store, geometry: Geometry, fields: dict[str, AnyField], known: Marks | None = None) -> Windows:
    """Without warnings, and passing over episodes that still lack an added column."""
    windows = Windows.__new__(Windows)
    windows._set_up(store, geometry, fields, known)
    return windows
