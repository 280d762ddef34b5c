"""An episode of a store, with its columns as lazy arrays and its values as a read-only dict."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.errors import ArgumentError, OutOfRangeError, UnknownColumnError
from rolloutstore.format.storage import slices
from rolloutstore.store.column_view import ColumnView
from rolloutstore.store.snapshot import Snapshot


class EpisodeColumn(np.lib.mixins.NDArrayOperatorsMixin):
    """A column of one episode. Indexing decodes only the rows asked for, into a new NumPy array.

    Several rows of changing length come as a list of arrays.

    >>> frames = store[3]["obs"]
    >>> frames.shape, frames.ndim, frames[-1].shape, len(np.asarray(frames))
    ((21, 16, 16, 3), 4, (16, 16, 3), 21)
    """

    def __init__(self, view: ColumnView, count: int, first: int = 0) -> None:
        self._view, self._first = view, first
        self.shape = (count, *view.column.shape)
        self.dtype = view.column.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, with that of the steps."""
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        if self._view.column.is_ragged:
            return self._ragged(*(key if isinstance(key, tuple) else (key,)))
        if not isinstance(key, tuple):
            return self._rows(key) if key is not Ellipsis and key is not None else self[:][key]
        if key and isinstance(key[0], slice):
            return self._rows(key[0])[(slice(None), *key[1:])]
        if not key or key[0] is Ellipsis or key[0] is None or np.asarray(key[0]).dtype == bool:
            return self[:][key]
        # The rest of the key may broadcast against the rows, so they are indexed in their own shape.
        wanted = np.asarray(key[0])
        return self._rows(wanted.reshape(-1))[(np.arange(wanted.size).reshape(wanted.shape), *key[1:])]

    def _ragged(self, rows: Any = slice(None), *within: Any) -> Any:
        return own_copies(self._rows(slice(None) if rows is Ellipsis else rows), within)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TypeError("Stored rows cannot be assigned to. Use store.update(id, name=rows).")

    def _rows(self, key: Any) -> Any:
        if isinstance(key, slice):
            run = range(len(self))[key]
            if run and run.step == 1:
                return self._view.read_run(0, self._first + run.start, self._first + run.stop)
            key = np.array(run, np.int64)
        rows = as_positions(key, len(self), "row")
        found = self._view.read(np.array([0]), rows.reshape(-1) + self._first)
        return found.reshape((*rows.shape, *found.shape[1:]))[()]

    def __iter__(self) -> Iterator[Any]:
        for part in slices(len(self), self._view.column.row_bytes):
            yield from self[part]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("Stored rows cannot be viewed without a copy. Use np.asarray(rows).")
        if self._view.column.is_ragged:
            return np.fromiter(self, object, len(self))
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(target, EpisodeColumn) for target in options.get("out", ())):
            raise ArgumentError("Stored rows cannot be changed in place. Take a copy first: rows[:].")
        return getattr(ufunc, method)(*(x[:] if isinstance(x, EpisodeColumn) else x for x in inputs), **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (np.asarray(self),)

    def __repr__(self) -> str:
        return f"<lazy {self._view.name!r} {self.dtype}{list(self.shape)}; index it or use np.asarray>"


def own_copies(rows: NDArray[Any], within: tuple[Any, ...] = ()) -> Any:
    """Rows of changing length as nested lists of arrays, which no longer depend on their file."""
    return [own_copies(row, within) for row in rows] if rows.dtype.hasobject else np.array(rows[within])


def history_of(view: ColumnView) -> EpisodeColumn:
    return EpisodeColumn(view, view.column.history, -view.column.history)


def as_positions(key: Any, size: int, what: str) -> NDArray[np.int64]:
    """Integers, which may count from the end, or a mask, as positions below `size`."""
    positions = np.asarray(key)
    if positions.dtype == bool and positions.shape == (size,):
        return np.flatnonzero(positions)
    if positions.size and positions.dtype.kind not in "iu":
        raise ArgumentError(f"Choose {what}s by integers, a slice or a mask of {size} flags, not {key!r:.80}.")
    if positions.size and not -size <= int(positions.min()) <= int(positions.max()) < size:
        worst = positions.max() if positions.max() >= size else positions.min()
        raise OutOfRangeError(f"There is no {what} at position {worst}: there are {size}.")
    positions = positions.astype(np.int64)
    return np.where(positions < 0, positions + size, positions)


class Episode:
    """One episode of T steps. `episode[name]` has T rows, or T + 1 where the final observation is stored.

    >>> episode = store[3]
    >>> len(episode), episode.id, episode.source, episode.meta
    (20, 3, 'run 3', {'task': 'track 3'})
    >>> episode["obs"][10:15].shape
    (5, 16, 16, 3)
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    @property
    def id(self) -> int:
        """It stays the same for life, and is never given to another episode of the store."""
        return int(self._snapshot.ids[0])

    @property
    def source(self) -> str:
        """Where it came from, such as the name of the file that was converted."""
        return str(self._snapshot.table()["source"][0].as_py())

    @cached_property
    def meta(self) -> dict[str, Any]:
        """The per-episode values that this episode has: Python scalars, strings and NumPy arrays.

        It is read-only. `store.set_values` changes what is stored.
        """
        values = {name: value if value.shape else value.item() for name, value in self._snapshot.values(0).items()}
        meta: dict[str, Any] = read_only(values, f"Use store.set_values(name, {{{self.id}: value}}).")
        return meta

    def keys(self) -> list[str]:
        """The names of its step columns.

        >>> list(store[3].keys())
        ['obs', 'state', 'action', 'reward', 'terminated']
        """
        snapshot, stored = self._snapshot, self._snapshot.entry(0).columns
        return [name for name in snapshot.schema.visible if name in stored and snapshot.marked_missing(name) is None]

    def history(self, name: str) -> Any:
        """The rows before step 0, oldest first. There may be none.

        >>> len(store[3].history("obs"))
        0
        """
        return history_of(self._snapshot.column(name))[:]

    def __getitem__(self, name: str) -> EpisodeColumn:
        if not isinstance(name, str):
            raise ArgumentError(f"An episode is indexed by column name first, as in episode['obs'][{name!r}].")
        if name in self._snapshot.schema.values:
            raise UnknownColumnError(f"{name!r} is a per-episode value. Read it as episode.meta[{name!r}].")
        view = self._snapshot.column(name)
        return EpisodeColumn(view, len(self) + view.column.final)

    def __len__(self) -> int:
        return int(self._snapshot.lengths[0])

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __reduce__(self) -> tuple[Any, ...]:
        return Episode, (self._snapshot,)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name!r} {list(self[name].shape)}" for name in self)
        return f"<Episode {self.id}: {len(self)} steps; {columns}>"

    def _repr_html_(self) -> str:
        from rolloutstore.view.notebook import episode_html

        return episode_html(self._snapshot)


def read_only(value: Any, advice: str) -> Any:
    """At every depth. The result equals the value, and copies and pickles of it are plain and writable."""
    frozen: _Dict | _List
    if isinstance(value, Mapping):
        frozen = _Dict({key: read_only(item, advice) for key, item in value.items()})
    elif isinstance(value, list):
        frozen = _List(read_only(item, advice) for item in value)
    else:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        return value
    frozen.advice = advice
    return frozen


def _refuse(container: Any, *_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"Assigning here would not change the store. {container.advice}")


class _Dict(dict[Any, Any]):
    advice: str
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _List(list[Any]):
    advice: str
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
