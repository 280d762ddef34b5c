"""Windows of consecutive steps: a map-style dataset, and what a Loader reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from rolloutstore.errors import ArgumentError, UnknownColumnError
from rolloutstore.indices import Indices
from rolloutstore.messages import warn
from rolloutstore.sampling.binding import Fields, named_fields
from rolloutstore.sampling.mixture import Mixture, shares_of
from rolloutstore.sampling.placement import Geometry
from rolloutstore.sampling.served_stats import served_stats
from rolloutstore.sampling.source import WindowSource, system_noise
from rolloutstore.store.episode import as_positions
from rolloutstore.store.stats import Stats
from rolloutstore.store.store import ReadOnlyStore


def unstack(batch: dict[str, NDArray[Any]]) -> list[dict[str, Any]]:
    """Text becomes str and lists of it, which the default collate function takes."""
    columns = [array.tolist() if array.dtype.hasobject else array for array in batch.values()]
    return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]


class BatchItems(list[dict[str, Any]]):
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


class Collate:
    """A DataLoader's `collate_fn`: gives tensors, without the copy that the default one makes.

    `windows.collate` pads whole episodes to the longest with each field's fill, and `Windows.collate` with zeros.

    >>> loader = torch.utils.data.DataLoader(windows, batch_size=16, shuffle=True, collate_fn=windows.collate)
    """

    def __get__(self, windows: Any, kind: type) -> Callable[[Sequence[dict[str, Any]]], dict[str, Any]]:
        sources = () if windows is None else mixture_of(windows).sources
        fields = {name: field for source in sources for name, field in source.fields.items()}
        return partial(_collate, {name: getattr(field, "fill", 0) for name, field in fields.items()})


def _collate(fills: Mapping[str, Any], items: Sequence[dict[str, Any]]) -> dict[str, Any]:
    from rolloutstore.devices import as_tensor  # only here, so that windows can be read without torch

    if isinstance(items, BatchItems) and items.is_unchanged():
        batch = items.batch
    else:
        batch = {name: _stack([np.asarray(item[name]) for item in items], fills.get(name, 0)) for name in items[0]}
    return {name: as_tensor(array) for name, array in batch.items()}


def _stack(arrays: list[NDArray[Any]], fill: Any) -> NDArray[Any]:
    is_text = arrays[0].dtype.kind == "U"
    if arrays[0].ndim:
        if arrays[0].ndim > 1 and len({a.shape[1:] for a in arrays}) > 1:  # rows of changing length
            widest = np.max([a.shape for a in arrays], axis=0)
            margins = ([(0, 0), *((0, more) for more in (widest - a.shape)[1:])] for a in arrays)
            arrays = [
                np.pad(a, m, constant_values=0 if fill == "edge" else fill)
                for a, m in zip(arrays, margins, strict=True)
            ]
        longest = max(map(len, arrays))
        tails = (a[-1] if fill == "edge" else "" if is_text else fill for a in arrays)
        arrays = [
            np.concatenate([a, np.full((longest - len(a), *a.shape[1:]), tail, a.dtype)])
            for a, tail in zip(arrays, tails, strict=True)
        ]
    return np.stack(arrays).astype(object) if is_text else np.stack(arrays)


class _Dataset:
    """What Windows and a Mix share."""

    _mixture: Mixture

    def refresh(self) -> Self:
        """The same over the latest state of each store: `windows = windows.refresh()`.

        >>> windows = windows.refresh()
        """
        mixture = self._mixture.refreshed()
        return self if mixture is self._mixture else _dataset_of(type(self), mixture)


_D = TypeVar("_D", bound=_Dataset)


def _dataset_of(kind: type[_D], mixture: Mixture) -> _D:
    dataset = kind.__new__(kind)
    dataset._mixture = mixture  # noqa: SLF001
    return dataset


def mixture_of(dataset: _Dataset) -> Mixture:
    """How the rest of the package gets at windows. It is no method, so that it stays private."""
    return dataset._mixture  # noqa: SLF001


class FiniteWindows(_Dataset):
    """A map-style dataset: `Windows`, or what `mix.once()` gives."""

    collate = Collate()

    def __len__(self) -> int:
        return len(self._mixture)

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
        return BatchItems(self._read(as_positions(indices, len(self), "window")))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def _read(self, positions: Indices) -> dict[str, NDArray[Any]]:
        return self._mixture.read(self._mixture.at(positions), system_noise())


class Windows(FiniteWindows):
    """A map-style dataset. Each window spans `burn_in + length + lookahead` steps of one episode, from step `_start`.

    Windows are ordered by episode, then start. Without `fields`, every numeric step column is served.
    docs/windows.md defines `stride`, `pad`, `start_at`, `starts`, `join` and `length=None`.

    >>> windows = rs.Windows(store, length=8, stride=4, fields=["obs", "action"])
    >>> len(windows), len(windows.store), windows[7]["action"].shape, windows[[7, 9]]["action"].shape
    (48, 12, (8, 3), (2, 8, 3))
    """

    def __init__(
        self,
        store: ReadOnlyStore,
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
        if not isinstance(store, ReadOnlyStore):
            raise ArgumentError(f"Windows takes a store, not {store!r:.80}. Open one with rs.open(path).")
        geometry = Geometry(length, burn_in, lookahead, stride, pad, start_at, starts, bool(join))
        numeric = [name for name, column in store.schema.items() if not column.is_text]
        source = WindowSource(store, geometry, named_fields(numeric if fields is None else fields))
        if missing := source.coverage.missing_column():
            raise UnknownColumnError(missing)
        for reader in source.readers:
            reader.check()
        if notes := source.coverage.notes():
            warn(" ".join(notes))
        self._mixture = Mixture([source])

    @property
    def store(self) -> Any:
        """The store or view that the windows are on: `len(windows.store)` counts its episodes."""
        return self._mixture.sources[0].store

    def stats(self, name: str, *, quantiles: Sequence[float] = (), per_row: bool = False) -> Stats:
        """Statistics of what a field serves over all windows, without padding. `per_row` keeps the time axis.

        >>> to_unit = windows.stats("action", quantiles=(0.01, 0.99)).to_range(-1, 1, quantiles=(0.01, 0.99))
        """
        return served_stats(self._mixture.sources[0], name, quantiles, per_row)

    def __repr__(self) -> str:
        (source,) = self._mixture.sources
        span = "whole episodes" if source.geometry.length is None else f"windows of {source.geometry.span} steps"
        return f"<Windows: {len(self):,} {span} from {len(source.store):,} episodes; fields {list(source.fields)}>"


class Mix(_Dataset):
    """Several Windows for one Loader, which draws each row's source by the weights, endlessly.

    The weights default to each source's number of windows. `_source` is a row's position in `sources`. A field that
    a source lacks is `fill` there, and adds `_present/<name>`. Within a source the Loader's sampler applies, and
    starts again when it runs out.

    >>> mix = rs.Mix({"sim": rs.Windows(store[:8]), "real": rs.Windows(store[8:])}, weights={"sim": 3, "real": 1})
    >>> list(mix.sources), mix.weights
    (['sim', 'real'], {'sim': 0.75, 'real': 0.25})
    """

    def __init__(self, sources: Mapping[str, Windows], *, weights: Mapping[str, float] | None = None) -> None:
        if not (isinstance(sources, Mapping) and sources and all(isinstance(w, Windows) for w in sources.values())):
            raise ArgumentError("Mix takes a dict from names to Windows, as in rs.Mix({'sim': a, 'real': b}).")
        names, shares = list(sources), None if weights is None else shares_of(weights, list(sources))
        self._mixture = Mixture([mixture_of(windows).sources[0] for windows in sources.values()], names, shares)

    @property
    def sources(self) -> dict[str, Windows]:
        """The Windows by name, in the order that `_source` counts: `list(mix.sources)[batch["_source"][0]]`."""
        pairs = zip(self._mixture.names, self._mixture.sources, strict=True)
        return {name: _dataset_of(Windows, Mixture([source])) for name, source in pairs}

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the rows, such as `{"sim": 0.75, "real": 0.25}`."""
        return dict(zip(self._mixture.names, self._mixture.shares.tolist(), strict=True))

    def once(self) -> FiniteWindows:
        """Every window of every source once, as a map-style dataset: for validation, or for a stock DataLoader.

        >>> validation = rs.Loader(mix.once(), 16, sampler=rs.Sequential())
        """
        return _dataset_of(FiniteWindows, Mixture(self._mixture.sources, self._mixture.names, is_once=True))

    def __repr__(self) -> str:
        each = zip(self._mixture.names, self._mixture.shares, self._mixture.sizes, strict=True)
        return f"<Mix: {', '.join(f'{name!r} {share:.1%} from {size:,} windows' for name, share, size in each)}>"
