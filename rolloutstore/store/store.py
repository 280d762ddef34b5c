"""A store, or a view of one, as it was at one moment."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from typing_extensions import Self

from rolloutstore.arguments import integers, listed, whole_number
from rolloutstore.errors import ArgumentError, CorruptStoreError, OutOfRangeError, UnknownEpisodeError, unknown_column
from rolloutstore.format import arrow
from rolloutstore.format.schema import Column, is_wide
from rolloutstore.indices import IdRuns, Indices, expand_runs, find_ids
from rolloutstore.store.episode import Episode, as_positions, own_copies
from rolloutstore.store.episode import read_only as read_only_copy
from rolloutstore.store.selection import Chosen, Step, filter_of, split_keys, split_of
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.stats import Stats, column_stats
from rolloutstore.store.verify import find_damage
from rolloutstore.urls import Url

if TYPE_CHECKING:
    from pyarrow.compute import Expression


class ReadOnlyStore:
    """All of `Store` but its edits, so that code which only reads depends on no code that writes."""

    def __init__(self, snapshot: Snapshot, steps: tuple[Step, ...] = ()) -> None:
        self._snapshot, self._steps = snapshot, steps

    @property
    def path(self) -> Path | Url:
        """The store's folder, or else its URL as a string without credentials."""
        return self._snapshot.files.root or Url(self._snapshot.files.describe())

    @property
    def num_steps(self) -> int:
        """The steps of all episodes together."""
        return int(self._snapshot.lengths.sum())

    @property
    def schema(self) -> Mapping[str, Column]:
        """The step columns. Per-episode values are in `episodes`."""
        return _Columns(self._snapshot.schema.visible)

    @property
    def attrs(self) -> dict[str, Any]:
        """They are read-only. `set_attrs` changes what is stored."""
        attrs: dict[str, Any] = read_only_copy(self._snapshot.manifest.attrs, "Use store.set_attrs(name=value).")
        return attrs

    @property
    def alignment(self) -> str | None:
        """Is "obs_first" if row t's action follows its observation, "action_first" if it led to it, else None."""
        return self._snapshot.manifest.alignment

    @cached_property
    def episodes(self) -> pa.Table:
        """A row for each episode: id, length, source and the per-episode values."""
        return self._snapshot.table()

    def __len__(self) -> int:
        return len(self._snapshot)

    def __iter__(self) -> Iterator[Episode]:
        return (self[position] for position in range(len(self)))

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Episode: ...

    @overload
    def __getitem__(self, key: slice | Sequence[int] | NDArray[Any]) -> Self: ...

    def __getitem__(self, key: Any) -> Episode | Self:
        """An episode by position, or a view for a slice, a list of positions or a mask."""
        if isinstance(key, str):
            raise ArgumentError(f"A store is indexed by episode first, as in store[0][{key!r}].")
        positions = np.arange(len(self))[key] if isinstance(key, slice) else as_positions(key, len(self), "episode")
        chosen = self._snapshot.take(positions.reshape(-1))
        if not positions.ndim:
            return Episode(chosen)
        return type(self)(chosen, (Chosen(IdRuns.of(chosen.ids), split_keys(self._steps)),))

    def by_id(self, id: int) -> Episode:
        """The episode with this id.

        >>> store[5:].by_id(7).id
        7
        """
        return self[int(self._positions_of(np.array([whole_number("id", id)], object))[0])]

    def rows(self, name: str, *, episodes: ArrayLike, steps: ArrayLike) -> Any:
        """One batched read: the row of each step of each episode, by id. The two broadcast against each other.

        Step T is the final row where the column has one, and negative steps are its history.

        >>> store.rows("action", episodes=[3, 3, 7], steps=[0, 9, 4]).shape
        (3, 3)
        """
        view, ids, t = self._snapshot.column(name), integers("episodes", episodes), integers("steps", steps)
        try:
            ids, t = np.broadcast_arrays(ids, t)
        except ValueError:
            raise ArgumentError(
                f"episodes and steps have the shapes {ids.shape} and {t.shape}: make them fit."
            ) from None
        positions, flat = self._positions_of(ids.reshape(-1)), t.reshape(-1)
        first, ends = -view.column.history, self._snapshot.lengths[positions] + view.column.final
        for at in np.flatnonzero((flat < first) | (flat >= ends))[:1]:
            raise OutOfRangeError(
                f"{name!r} of episode {ids.flat[at]} has the steps {first} to {ends[at] - 1}, and no step {flat[at]}."
            )
        rows = view.read(positions, flat).reshape((*ids.shape, *view.column.in_array.shape))
        return own_copies(rows[()]) if view.column.is_ragged else rows

    def filter(self, expression: "Expression", *, missing: Literal["keep", "drop"] | None = None) -> Self:
        """The episodes whose row in `episodes` matches, as in `pc.field("length") >= 300`.

        If the condition is null for an episode that lacks a value, `missing` must say whether to keep or drop it.

        >>> len(store.filter(pc.field("task") == "track 1"))
        3
        """
        return self._narrowed(filter_of(expression, missing, self.episodes))

    def split(self, fraction: float, *, seed: int = 0, by: str | None = None, exact: bool = False) -> tuple[Self, Self]:
        """Returns two views: the rest, and those held out. Each id, or each value of `by`, is held out with the
        probability `fraction`.

        A hash decides, so appending or deleting moves no episode across. With `exact`, that share of the ids or
        values is held out, to the nearest one, and an integer holds out that many. Those two can choose other
        episodes once the store has changed, but a view that is refreshed keeps its side.

        >>> train, validation = store.split(0.2, seed=0)
        """
        seed = whole_number("seed", seed)
        rest, held_out = split_of(self.episodes, fraction, seed, by or "id", bool(exact), splits_of(self))
        return self._narrowed(rest), self._narrowed(held_out)

    def stats(self, name: str, *, quantiles: Sequence[float] = ()) -> Stats:
        """Statistics of a per-episode value, or of all rows of `episode[name]`. Final rows count, and history does not.

        >>> store.stats("action").mean.shape
        (3,)
        """
        return column_stats(self._snapshot, name, quantiles)

    def to_arrow(self, columns: str | Sequence[str] | None = None) -> pa.Table:
        """A row for each step: `_episode`, `_step`, and `columns`, by default the narrow ones.

        History and final rows belong to no step and are left out.

        >>> store.to_arrow(["reward"]).column_names
        ['_episode', '_step', 'reward']
        """
        return _step_table(self._snapshot, None if columns is None else listed(columns))

    def refresh(self) -> Self:
        """The latest state. Filters and splits apply again; episodes picked by position stay the same ones.

        >>> store = store.refresh()
        """
        latest = self._snapshot.latest()
        if latest is None:
            return self
        store = type(self)(latest)
        for step in self._steps:
            store = store._narrowed(step)  # noqa: SLF001
        return store

    def verify(self) -> None:
        """Reads every file of the whole store. CorruptStoreError names each damaged one and its episodes.

        >>> store.verify()
        """
        if found := find_damage(self._snapshot.files):
            raise CorruptStoreError("\n".join(map(str, found)))

    def __repr__(self) -> str:
        lines = [f"<Store {str(self.path)!r}: {len(self):,} episodes, {self.num_steps:,} steps"]
        lines += [f"  {name!r}: {column}" for name, column in self.schema.items()]
        return "\n".join(lines) + ">"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._snapshot, self._steps)

    def _narrowed(self, step: Step) -> Self:
        return type(self)(self._snapshot.take(step.positions(self.episodes)), (*self._steps, step))

    def _positions_of(self, ids: NDArray[Any]) -> Indices:
        known = self._snapshot.ids
        positions = find_ids(known, np.clip(ids, -1, 1 << 62).astype(np.int64))
        for id in ids[positions < 0][:1]:
            span = f"the least is {known.min()} and the greatest {known.max()}" if len(self) else "it is empty"
            raise UnknownEpisodeError(
                f"No episode here has the id {id} ({span}). It was evicted or deleted, or lies outside this view."
                + " If it is new, use refresh()." * bool(id >= self._snapshot.manifest.next_id)
            )
        return positions


def splits_of(store: ReadOnlyStore) -> tuple[str, ...]:
    """The keys of the splits that chose its episodes, also before they were saved here."""
    return snapshot_of(store).manifest.splits + split_keys(store._steps)  # noqa: SLF001


def snapshot_of(store: ReadOnlyStore | Episode) -> Snapshot:
    """How the rest of the package gets at rows. It is no method, so that it stays private."""
    return store._snapshot  # noqa: SLF001


class _Columns(dict[str, Column]):
    def __missing__(self, name: str) -> Column:
        raise unknown_column(name, self)


def _step_table(episodes: Snapshot, names: Sequence[str] | None) -> pa.Table:
    if names is None:
        names = [name for name, column in episodes.schema.visible.items() if not (is_wide(column) or column.is_ragged)]
    lengths = episodes.lengths
    arrays = {"_episode": np.repeat(episodes.ids, lengths), "_step": expand_runs(np.zeros_like(lengths), lengths)}
    for name in arrays.keys() & set(names):
        raise ArgumentError(f"The column {name!r} has the name of one that to_arrow adds. Leave it out, or rename it.")
    for name in names:
        view = episodes.column(name)
        chunks = (arrow.column_to_arrow(rows, view.column) for rows in view.scan(lengths * view.present))
        array = pa.chunked_array(list(chunks), arrow.arrow_type(view.column))
        arrays[name] = arrow.with_nulls(array, np.repeat(view.present, lengths))
    return pa.table(arrays)
