"""A store, or a view of one, as it was at one moment."""

import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, reduce
from operator import or_
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray
from tqdm import tqdm

from rolloutstore.errors import (
    ArgumentError,
    OutOfRangeError,
    PathNotFoundError,
    RolloutStoreWarning,
    UnknownColumnError,
    UnknownEpisodeError,
    UnsupportedFormatError,
    WaitTimeoutError,
    unknown_column,
)
from rolloutstore.format import arrow
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice
from rolloutstore.format.files import Files
from rolloutstore.format.manifest import LOCK, MANIFEST
from rolloutstore.format.schema import Column
from rolloutstore.kernel.source import Indices
from rolloutstore.remote.url import Url, read_only, refuse_url
from rolloutstore.store import compaction
from rolloutstore.store.arguments import integers, number_between, plain_json, whole_number
from rolloutstore.store.episode import Episode, as_positions
from rolloutstore.store.maintain import column_changes, edits, values, verify
from rolloutstore.store.maintain.column_job import ColumnJob
from rolloutstore.store.maintain.copy import copy_episodes
from rolloutstore.store.maintain.repair import Repair, repair_store
from rolloutstore.store.maintain.user_function import EpisodeFunction, RowFunction, UserFunction
from rolloutstore.store.places import CACHE_BYTES, files_of
from rolloutstore.store.read.contents import Contents
from rolloutstore.store.read.ids import IdRuns, find_ids
from rolloutstore.store.read.snapshot import latest_snapshot
from rolloutstore.store.read.step_table import step_table
from rolloutstore.store.read_only import read_only as read_only_copy
from rolloutstore.store.selection import Chosen, Step, filter_of, split_keys, split_of
from rolloutstore.store.stats import Stats, stats_of
from rolloutstore.store.write.episode_input import flatten
from rolloutstore.store.write.staging import Staging
from rolloutstore.store.write.transaction import Change

if TYPE_CHECKING:
    from pyarrow.compute import Expression

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.05, 0.5


class Store:
    """Get one from `rs.open` or `rs.convert`. It never changes: `refresh()` and each edit return the latest."""

    def __init__(self, contents: Contents, steps: tuple[Step, ...] = ()) -> None:
        self._contents, self._steps = contents, steps

    @property
    def path(self) -> Path | Url:
        """The store's folder, or else its URL as a string without credentials."""
        return self._contents.files.root or Url(self._contents.files.describe())

    @property
    def num_steps(self) -> int:
        """The steps of all episodes together."""
        return int(self._contents.lengths.sum())

    @property
    def schema(self) -> Mapping[str, Column]:
        """The step columns. Per-episode values are in `episodes`."""
        return _Columns(self._contents.schema.visible)

    @property
    def attrs(self) -> dict[str, Any]:
        """They are read-only. `set_attrs` changes what is stored."""
        attrs: dict[str, Any] = read_only_copy(self._contents.manifest.attrs, "Use store.set_attrs(name=value).")
        return attrs

    @property
    def alignment(self) -> str | None:
        """Is "obs_first" if row t's action follows its observation, "action_first" if it led to it, else None."""
        return self._contents.manifest.alignment

    @cached_property
    def episodes(self) -> pa.Table:
        """A row for each episode: id, length, source and the per-episode values."""
        return self._contents.table()

    def __len__(self) -> int:
        return len(self._contents)

    def __iter__(self) -> Iterator[Episode]:
        return (self[position] for position in range(len(self)))

    @overload
    def __getitem__(self, key: int | np.integer[Any]) -> Episode: ...

    @overload
    def __getitem__(self, key: slice | Sequence[int] | NDArray[Any]) -> "Store": ...

    def __getitem__(self, key: Any) -> "Episode | Store":
        """An episode by position, or a view for a slice, a list of positions or a mask."""
        positions = np.arange(len(self))[key] if isinstance(key, slice) else as_positions(key, len(self), "episode")
        chosen = self._contents.take(positions.reshape(-1))
        if not positions.ndim:
            return Episode(chosen)
        return Store(chosen, (Chosen(IdRuns.of(chosen.ids), split_keys(self._steps)),))

    def by_id(self, id: int) -> Episode:
        """The episode with this id."""
        return self[int(self._positions_of(np.array([whole_number("id", id)], object))[0])]

    def rows(self, name: str, *, episodes: ArrayLike, steps: ArrayLike) -> NDArray[Any]:
        """One batched read: the row of each step of each episode, by id. The two broadcast against each other.

        Step T is the final row where the column has one, and negative steps are its history.
        """
        view, ids, t = self._contents.column(name), integers("episodes", episodes), integers("steps", steps)
        try:
            ids, t = np.broadcast_arrays(ids, t)
        except ValueError:
            raise ArgumentError(
                f"episodes and steps have the shapes {ids.shape} and {t.shape}: make them fit."
            ) from None
        positions, flat = self._positions_of(ids.reshape(-1)), t.reshape(-1)
        first, ends = -view.column.history, self._contents.lengths[positions] + view.column.final
        for at in np.flatnonzero((flat < first) | (flat >= ends))[:1]:
            raise OutOfRangeError(
                f"{name!r} of episode {ids.flat[at]} has the steps {first} to {ends[at] - 1}, and no step {flat[at]}."
            )
        return view.read(positions, flat).reshape((*ids.shape, *view.column.shape))

    def filter(self, expression: "Expression", *, missing: Literal["keep", "drop"] | None = None) -> "Store":
        """The episodes whose row in `episodes` matches, as in `pc.field("length") >= 300`.

        If the condition is null for an episode that lacks a value, `missing` must say whether to keep or drop it.
        """
        return self._narrowed(filter_of(expression, missing, self.episodes))

    def split(
        self, fraction: float, *, seed: int = 0, by: str | None = None, exact: bool = False
    ) -> tuple["Store", "Store"]:
        """(rest, held out). Each id, or each value of `by`, is held out with probability `fraction`.

        A hash decides, so appending or deleting moves no episode across. With `exact`, that share of the ids or
        values is held out, to the nearest one, and an integer holds out that many. Those two can choose other
        episodes once the store has changed, but a view that is refreshed keeps its side.
        """
        seed = whole_number("seed", seed)
        rest, held_out = split_of(self.episodes, fraction, seed, by or "id", bool(exact), self._splits())
        return self._narrowed(rest), self._narrowed(held_out)

    def stats(self, name: str, *, quantiles: Sequence[float] = ()) -> Stats:
        """Of a per-episode value, or of all rows of `episode[name]`: final ones too, but not history."""
        schema = self._contents.schema
        column = schema.values.get(name) or schema.column(name)
        if column.is_text or not len(self):
            raise ArgumentError(f"{name!r} has no numbers to take statistics of: it is text, or the view is empty.")
        if name in schema.values:
            values = arrow.to_numpy(self.episodes[name].combine_chunks().drop_null(), column)
            return stats_of([values] if len(values) else [], column.shape, quantiles)
        counts = self._contents.lengths + column.final
        return stats_of(self._contents.column(name).scan(counts), column.shape, quantiles)

    def to_arrow(self, columns: str | Sequence[str] | None = None) -> pa.Table:
        """A row for each step: `_episode`, `_step`, and `columns`, by default the narrow ones.

        History and final rows belong to no step and are left out.
        """
        return step_table(self._contents, None if columns is None else _listed(columns))

    def refresh(self) -> "Store":
        """The latest state. Filters and splits apply again; episodes picked by position stay the same ones."""
        latest = self._contents.latest()
        if latest is None:
            return self
        store = Store(latest)
        for step in self._steps:
            store = store._narrowed(step)
        return store

    def add_columns(
        self,
        function: Callable[..., Any],
        *,
        inputs: Sequence[Any],
        outputs: Sequence[str] | None = None,
        dtype: DTypeLike | None = None,
        batch_size: int = 256,
        device: Any = None,
        replace: bool | None = None,
        codec: CodecArgument = "auto",
        progress: bool = True,
        per: str = "step",
        per_episode: Sequence[str] = (),
    ) -> "Store":
        """Stores `function(*inputs)` for every row of the whole store, and returns this view refreshed.

        `inputs` are column names or `Field`s. The function gets batches of rows and returns a dict of them,
        or a tuple that `outputs` names. A torch module, or any function if `device` is given, gets tensors.

        With `per="episode"` it gets one whole episode at a time, and inputs may be per-episode values. Scalars,
        strings and the outputs named in `per_episode` become per-episode values. Others have T or T + 1 rows.

        New columns appear once they are complete. The same call resumes after a kill, and fills episodes
        added since. It raises if the stored rows came from another function, unless `replace` is True
        (compute all again) or False (keep them).
        """
        arguments = (function, inputs, outputs, dtype, device)
        caller: UserFunction
        if per == "episode":
            caller = EpisodeFunction(*arguments, per_episode=per_episode)
        elif per == "step" and not per_episode:
            caller = RowFunction(*arguments, batch_size=whole_number("batch_size", batch_size, 1))
        else:
            raise ArgumentError(f"per must be 'step' or 'episode', and per_episode needs the latter, not {per!r}.")
        if replace:
            self._refuse_view("add_columns(replace=True)")
        ColumnJob(self._root(), self._contents.uuid, caller, CodecChoice(codec), replace).run(progress)
        return self._edited()

    def drop_columns(self, names: str | Sequence[str]) -> "Store":
        """Removes step columns, groups or per-episode values, and returns the store refreshed."""
        self._refuse_view("drop_columns")
        with self._editing() as (change, staging):
            column_changes.drop_columns(change, staging, _listed(names))
        return self._edited()

    def rename_columns(self, names: Mapping[str, str]) -> "Store":
        """Renames step columns, groups or per-episode values, and returns the store refreshed."""
        if not isinstance(names, Mapping):
            raise ArgumentError(f"rename_columns takes a dict such as {{'image': 'obs'}}, not {names!r:.80}.")
        self._refuse_view("rename_columns")
        with self._editing() as (change, staging):
            column_changes.rename_columns(change, staging, names)
        return self._edited()

    def delete(self, ids: int | Iterable[int]) -> "Store":
        """Removes episodes by id, and returns this view refreshed. The others keep their ids.

        `rolloutstore compact` frees their space.
        """
        known = self._contents.ids[self._positions_of(integers("ids", ids).reshape(-1))]
        with self._editing() as (change, _):
            edits.delete(change, set(known.tolist()))
        return self.refresh()

    def update(
        self, id: int, columns: Mapping[str, Any] | None = None, /, *, codec: CodecArgument | None = None, **named: Any
    ) -> "Store":
        """Replaces whole columns of one episode, as `episode[name]` shows them, and returns this view refreshed."""
        id, given = self.by_id(id).id, flatten({} if columns is None else columns) | flatten(named)
        if not given:
            raise ArgumentError("There is nothing to update. Give a column, as in update(5, reward=array).")
        with self._editing() as (change, staging):
            edits.update(change, staging, id, given, CodecChoice(codec))
        return self.refresh()

    def set_values(self, name: str, by_id: Mapping[int, Any]) -> "Store":
        """Sets a per-episode value, new or old, of some episodes, and returns this view refreshed. None removes it."""
        if not isinstance(by_id, Mapping):
            raise ArgumentError(f"set_values takes a dict from ids to values, such as {{5: True}}, not {by_id!r:.80}.")
        ids = self._contents.ids[self._positions_of(integers("ids", list(by_id)))].tolist()
        given = {id: values.as_value(name, value) for id, value in zip(ids, by_id.values(), strict=True)}
        with self._editing() as (change, staging):
            values.set_values(change, staging, {name: given})
            values.outdate(change, [name], ids)
        return self._edited()

    def set_attrs(self, attrs: Mapping[str, Any] | None = None, /, **named: Any) -> "Store":
        """Sets attributes of the store, keeps the others, and returns this view refreshed."""
        given = plain_json(attrs or {}) | plain_json(named)
        with self._editing() as (change, _):
            change.update(attrs={**change.manifest.attrs, **given})
        return self.refresh()

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        codec: CodecArgument | None = None,
        columns: str | Sequence[str] | None = None,
        resize: int | tuple[int, int] | Mapping[str, int | tuple[int, int]] | None = None,
        keep_ids: bool | None = None,
    ) -> "Store":
        """Copies these episodes into a new store. Each column keeps its codec, unless `codec` names another.

        `columns` picks step columns or groups, and `resize` gives pictures this (height, width). Episodes keep
        their ids if the view is in that order. `keep_ids=True` sorts them by id, and False numbers them anew.
        """
        names = None if columns is None else _listed(columns)
        options: dict[str, Any] = {"codec": codec, "columns": names, "resize": resize, "keep_ids": keep_ids}
        copy_episodes([self._contents], Path(path), self._splits(), **options)
        return open_store(path)

    def verify(self) -> None:
        """Reads every file of the whole store. CorruptStoreError names each damaged one and its episodes."""
        verify.verify(self._contents.files)

    def __repr__(self) -> str:
        lines = [f"<Store {str(self.path)!r}: {len(self):,} episodes, {self.num_steps:,} steps"]
        lines += [f"  {name!r}: {column}" for name, column in self.schema.items()]
        return "\n".join(lines) + ">"

    def _repr_html_(self) -> str:
        from rolloutstore.store.draw.notebook import store_html  # Pillow is slow to import

        return store_html(self._contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._contents, self._steps)

    def _narrowed(self, step: Step) -> "Store":
        return Store(self._contents.take(step.positions(self.episodes)), (*self._steps, step))

    def _positions_of(self, ids: NDArray[Any]) -> Indices:
        known = self._contents.ids
        positions = find_ids(known, np.clip(ids, -1, 1 << 62).astype(np.int64))
        for id in ids[positions < 0][:1]:
            span = f"ids run from {known.min()} to {known.max()}" if len(self) else "it is empty"
            raise UnknownEpisodeError(
                f"No episode here has the id {id} ({span}). It was evicted or deleted, lies outside this view, "
                "or is newer than this snapshot: try refresh()."
            )
        return positions

    def _root(self) -> Path:
        files = self._contents.files
        if files.root is None:
            raise read_only(files.describe())
        return files.root

    def _editing(self) -> AbstractContextManager[tuple[Change, Staging]]:
        return edits.editing(self._root(), self._contents.uuid)

    def _edited(self) -> "Store":
        """The view refreshed, or its same episodes if the edit took away what its filter or split reads."""
        try:
            return self.refresh()
        except (UnknownColumnError, ArgumentError):
            return self[:].refresh()

    def _splits(self) -> tuple[str, ...]:
        """The keys of the splits that chose these episodes, also before they were saved here."""
        return self._contents.manifest.splits + split_keys(self._steps)

    def _refuse_view(self, what: str) -> None:
        if self._steps and not self.refresh()._contents.is_whole:
            raise ArgumentError(
                f"{what} would change the whole store, not just the {len(self):,} episodes of this view. Call it on "
                "rs.open(view.path), or save() the view as a store of its own first."
            )


def contents_of(store: Store | Episode) -> Contents:
    """How the rest of the package gets at rows. It is no method, so that it stays private."""
    return store._contents


class _Columns(dict[str, Column]):
    def __missing__(self, name: str) -> Column:
        raise unknown_column(name, self)


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def open_store(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float = CACHE_BYTES,
) -> Store:
    """Opens a snapshot of the store in a folder or at a URL. Columns are mapped when they are first read.

    What is read from a URL is kept in `cache_dir`, by default the user's cache folder, up to `cache_bytes`. A folder
    is cached only if `cache_dir` is given, as for a slow mount. docs/remote.md lists the `storage_options`.
    """
    contents = Contents(latest_snapshot(files_of(path, storage_options, cache_dir, cache_bytes)))
    conversion = contents.manifest.conversion
    if conversion is not None and not conversion["finished"]:
        warnings.warn(
            f"The conversion into {contents.files.describe()!r} is unfinished: it has {len(contents)} episodes so "
            "far. Run the same convert command again to finish it.",
            RolloutStoreWarning,
            stacklevel=2,
        )
    return Store(contents)


open = open_store  # its public name


def merge(
    stores: Iterable[Store | str | os.PathLike[str]],
    path: str | os.PathLike[str],
    *,
    codec: CodecArgument | None = None,
    alignment: str | None = None,
) -> Store:
    """Copies stores or views, in order, into a new store, which appears whole or not at all.

    They must have the same step columns. Episodes get new ids, unless there is only one store. Each column keeps
    its codec, unless one is named. `alignment` states that of the stores whose own is unknown.
    """
    if isinstance(stores, Store | str | os.PathLike):
        raise ArgumentError("merge takes a list of stores, then the new path: merge([first, second], path).")
    opened = [store if isinstance(store, Store) else open_store(store) for store in stores]
    if not opened:
        raise ArgumentError("There is nothing to merge. Give at least one store.")
    splits = tuple(reduce(or_, (Counter(store._splits()) for store in opened)).elements())
    copy_episodes(list(map(contents_of, opened)), Path(path), splits, codec=codec, alignment=alignment)
    return open_store(path)


def compact(store: Store | str | os.PathLike[str], *, grace: float | None = None) -> Store:
    """Merges small segments and frees the space of evicted and deleted episodes. Returns the store, refreshed.

    Replaced files are kept for `grace` seconds, for readers of older snapshots. By default that is 60 while writers
    run or just after an edit, and otherwise 0.

        store = rs.compact(store.delete([3, 7]), grace=0)
    """
    root = store_root(store.path if isinstance(store, Store) else store)
    grace = compaction.usual_grace(root) if grace is None else number_between("grace", grace, 0, math.inf)
    with tqdm(desc="compact", unit="step", unit_scale=True, leave=False, disable=None, delay=1) as bar:
        compaction.compact(root, grace, bar.update)
    return store.refresh() if isinstance(store, Store) else Store(Contents(latest_snapshot(root)))


def repair(store: Store | str | os.PathLike[str]) -> Repair:
    """Makes a damaged store sound again. What cannot be read moves to its `damaged/` folder, and nothing is deleted.

    report = rs.repair("car.rollouts")
    print(report.damaged_files, report.lost_episodes, report.lost_columns)
    """
    return repair_store(store_root(store.path if isinstance(store, Store) else store))


def wait_for(
    path: str | os.PathLike[str],
    *,
    steps: int = 1,
    episodes: int = 1,
    timeout: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float = CACHE_BYTES,
) -> Store:
    """Opens the store once it exists and has this many steps and episodes. The other options are those of `open`."""
    files, began = files_of(path, storage_options, cache_dir, cache_bytes), time.monotonic()
    store = None
    while True:
        try:
            store = Store(Contents(latest_snapshot(files))) if store is None else store.refresh()
        except PathNotFoundError:
            pass
        except UnsupportedFormatError:
            if not _is_being_created(files):
                store = Store(Contents(latest_snapshot(files)))
        if store is not None and len(store) >= episodes and store.num_steps >= steps:
            return store
        if timeout is not None and time.monotonic() - began >= timeout:
            found = "does not exist" if store is None else f"has {len(store)} episodes and {store.num_steps} steps"
            raise WaitTimeoutError(
                f"After {timeout} s, {files.describe()!r} {found}, short of {episodes} episodes and {steps} steps. "
                "Check that the writers run and commit."
            )
        time.sleep(_REMOTE_POLL_SECONDS if files.is_lazy else _POLL_SECONDS)


def _is_being_created(files: Files) -> bool:
    if files.root is None or not files.root.is_dir():
        return False
    names = files.names() or []
    return MANIFEST not in names and (not names or LOCK in names)


def store_root(path: str | os.PathLike[str]) -> Path:
    """A folder to write to. Absolute, so that it survives a change of directory."""
    refuse_url(path)
    return Path(path).expanduser().resolve()
