"""`Store`, and the calls that give one: `open`, `wait_for`, `merge` and `compact`."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from numpy.typing import DTypeLike
from tqdm import tqdm
from typing_extensions import Self

from rolloutstore.arguments import integers, listed, number_between, plain_json
from rolloutstore.computing.job import ColumnJob
from rolloutstore.computing.user_function import user_function
from rolloutstore.errors import (
    ArgumentError,
    PathNotFoundError,
    UnknownColumnError,
    UnsupportedFormatError,
    WaitTimeoutError,
)
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice
from rolloutstore.format.files import Files
from rolloutstore.format.manifest import LOCK, MANIFEST
from rolloutstore.messages import warn
from rolloutstore.remote.files import CACHE_BYTES, files_of
from rolloutstore.store.snapshot import latest_snapshot
from rolloutstore.store.store import ReadOnlyStore, snapshot_of
from rolloutstore.urls import read_only, store_root
from rolloutstore.workers import chosen_workers
from rolloutstore.writing import compaction, edits
from rolloutstore.writing.copy import copy_episodes
from rolloutstore.writing.episode_input import flatten
from rolloutstore.writing.repair import Repair, repair_store
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import Change

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.05, 0.5


class Store(ReadOnlyStore):
    """The episodes of a store, or of a view of it, as they were when it was opened.

    Get one from `rs.open` or `rs.convert`. The object never changes: `refresh()` and each edit return a new one.
    A position gives an episode, and a slice or a list of positions gives a view.

    >>> len(store), store.num_steps, store.alignment, store.attrs
    (12, 240, 'obs_first', {'fps': 10})
    >>> store.path.name, store.schema["action"].shape, store.episodes.column_names
    ('car.rollouts', (3,), ['id', 'length', 'source', 'task'])
    >>> episode, view = store[3], store[:8]
    """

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
        ragged: str | Sequence[str] = (),
        executor: Executor | None = None,
        scheduler: str | None = None,
    ) -> Self:
        """Stores `function(*inputs)` for every row of the whole store, and returns this view refreshed.

        `inputs` are column names or `Field`s. The function gets batches of rows and returns a dict of them,
        or a tuple that `outputs` names. A torch module, or any function if `device` is given, gets tensors.

        With `per="episode"` it gets one whole episode at a time, and inputs may be per-episode values. Scalars,
        strings and the outputs named in `per_episode` become per-episode values. Others have T or T + 1 rows.

        New columns appear once they are complete. The same call resumes after a kill, and fills episodes
        added since. It raises if the stored rows came from another function, unless `replace` is True
        (compute all again) or False (keep them).

        `executor` or a Dask `scheduler` spreads the segments over many cores or machines, as in `convert`.

        >>> store = store.add_columns(lambda reward: {"priority": np.abs(reward)}, inputs=["reward"])
        """
        caller = user_function(per, batch_size, per_episode, function, inputs, outputs, dtype, device, ragged)
        if replace:
            self._refuse_view("add_columns(replace=True)")
        with caller.running(), chosen_workers(None if executor or scheduler else 1, executor, scheduler) as workers:
            ColumnJob(self._root(), self._snapshot.uuid, caller, CodecChoice(codec), replace).run(workers, progress)
        return self._edited()

    def drop_columns(self, names: str | Sequence[str]) -> Self:
        """Removes step columns, groups or per-episode values, and returns the store refreshed.

        >>> store = store.drop_columns(["state", "task"])
        """
        self._refuse_view("drop_columns")
        with self._editing() as (change, staging):
            edits.drop_columns(change, staging, listed(names))
        return self._edited()

    def rename_columns(self, names: Mapping[str, str]) -> Self:
        """Renames step columns, groups or per-episode values, and returns the store refreshed.

        >>> store = store.rename_columns({"obs": "image"})
        """
        if not isinstance(names, Mapping):
            raise ArgumentError(f"rename_columns takes a dict such as {{'image': 'obs'}}, not {names!r:.80}.")
        self._refuse_view("rename_columns")
        with self._editing() as (change, staging):
            edits.rename_columns(change, staging, names)
        return self._edited()

    def delete(self, ids: int | Iterable[int]) -> Self:
        """Removes episodes by id, and returns this view refreshed. The others keep their ids.

        `rs.compact` frees their space.

        >>> len(store.delete([3, 7]))
        10
        """
        known = self._snapshot.ids[self._positions_of(integers("ids", ids).reshape(-1))]
        with self._editing() as (change, _):
            edits.delete(change, set(known.tolist()))
        return self.refresh()

    def update(
        self, id: int, columns: Mapping[str, Any] | None = None, /, *, codec: CodecArgument | None = None, **named: Any
    ) -> Self:
        """Replaces whole columns of one episode, as `episode[name]` shows them, and returns this view refreshed.

        >>> store = store.update(5, reward=store.by_id(5)["reward"][:].clip(-1, 1))
        """
        id, given = self.by_id(id).id, flatten({} if columns is None else columns) | flatten(named)
        if not given:
            raise ArgumentError("There is nothing to update. Give a column, as in update(5, reward=array).")
        with self._editing() as (change, staging):
            edits.update(change, staging, id, given, CodecChoice(codec))
        return self.refresh()

    def set_values(self, name: str, by_id: Mapping[int, Any]) -> Self:
        """Sets a per-episode value, new or old, of some episodes, and returns this view refreshed. None removes it.

        >>> store = store.set_values("success", {5: True, 6: False})
        """
        if not isinstance(by_id, Mapping):
            raise ArgumentError(f"set_values takes a dict from ids to values, such as {{5: True}}, not {by_id!r:.80}.")
        ids = self._snapshot.ids[self._positions_of(integers("ids", list(by_id)))].tolist()
        given = {id: edits.as_value(name, value) for id, value in zip(ids, by_id.values(), strict=True)}
        with self._editing() as (change, staging):
            edits.set_values(change, staging, {name: given})
            edits.outdate(change, [name], ids)
        return self._edited()

    def set_attrs(self, attrs: Mapping[str, Any] | None = None, /, **named: Any) -> Self:
        """Sets attributes of the store, keeps the others, and returns this view refreshed.

        >>> store = store.set_attrs(robot="ur5")
        """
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

        >>> small = store[:4].save("small.rollouts", columns=["obs", "action"], resize=(8, 8))
        """
        names = None if columns is None else listed(columns)
        copy_episodes([self], Path(path), codec=codec, columns=names, resize=resize, keep_ids=keep_ids)
        return open_store(path)

    def _repr_html_(self) -> str:
        from rolloutstore.view.notebook import store_html

        return store_html(self._snapshot)

    def _root(self) -> Path:
        files = self._snapshot.files
        if files.root is None:
            raise read_only(files.describe())
        return files.root

    def _editing(self) -> AbstractContextManager[tuple[Change, Staging]]:
        return edits.editing(self._root(), self._snapshot.uuid)

    def _edited(self) -> Self:
        """The view refreshed, or its same episodes if the edit took away what its filter or split reads."""
        try:
            return self.refresh()
        except (UnknownColumnError, ArgumentError):
            return self[:].refresh()

    def _refuse_view(self, what: str) -> None:
        if self._steps and not snapshot_of(self.refresh()).is_whole:
            raise ArgumentError(
                f"{what} would change the whole store, not just the {len(self):,} episodes of this view. Call it on "
                "rs.open(view.path), or save() the view as a store of its own first."
            )


def open_store(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: float = CACHE_BYTES,
    frame_cache_bytes: float | None = None,
) -> Store:
    """Opens a snapshot of the store in a folder or at a URL. Columns are mapped when they are first read.

    What is read from a URL is kept in `cache_dir`, by default the user's cache folder, up to `cache_bytes`. A folder
    is cached only if `cache_dir` is given, as for a slow mount. docs/remote.md lists the `storage_options`.

    Shuffled reading keeps the JPEG and video frames that it decodes in TMPDIR, up to `frame_cache_bytes`. That is a
    quarter of the memory by default, and 0 keeps none.

    >>> store = rs.open("car.rollouts")
    """
    snapshot = latest_snapshot(files_of(path, storage_options, cache_dir, cache_bytes, frame_cache_bytes))
    conversion = snapshot.manifest.conversion
    if conversion is not None and not conversion["finished"]:
        warn(
            f"The conversion into {snapshot.files.describe()!r} is unfinished: it has {len(snapshot)} episodes so "
            "far. Run the same convert command again to finish it."
        )
    return Store(snapshot)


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

    >>> both = rs.merge([store[:2], store[5:]], "both.rollouts")
    """
    if isinstance(stores, Store | str | os.PathLike):
        raise ArgumentError("merge takes a list of stores, then the new path: merge([first, second], path).")
    opened = [store if isinstance(store, Store) else open_store(store) for store in stores]
    if not opened:
        raise ArgumentError("There is nothing to merge. Give at least one store.")
    copy_episodes(opened, Path(path), codec=codec, alignment=alignment)
    return open_store(path)


def compact(store: Store | str | os.PathLike[str], *, grace: float | None = None) -> Store:
    """Merges small segments and frees the space of evicted and deleted episodes. Returns the store, refreshed.

    Replaced files are kept for `grace` seconds, for readers of older snapshots. By default that is 60 while writers
    run or just after an edit, and otherwise 0.

    >>> store = rs.compact(store.delete([3, 7]), grace=0)
    """
    root = store_root(store.path if isinstance(store, Store) else store)
    grace = compaction.usual_grace(root) if grace is None else number_between("grace", grace, 0, math.inf)
    with tqdm(desc="compact", unit="step", unit_scale=True, leave=False, disable=None, delay=1) as bar:
        compaction.compact(root, grace, bar.update)
    return (
        store.refresh() if isinstance(store, Store) else Store(latest_snapshot(files_of(root, frame_cache_bytes=None)))
    )


def repair(store: Store | str | os.PathLike[str]) -> Repair:
    """Makes a damaged store sound again. What cannot be read moves to its `damaged/` folder, and nothing is deleted.

    >>> report = rs.repair("car.rollouts")
    >>> losses = report.damaged_files, report.lost_episodes, report.lost_columns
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
    frame_cache_bytes: float | None = None,
) -> Store:
    """Opens the store once it exists and has this many steps and episodes. The other options are those of `open`.

    >>> store = rs.wait_for("car.rollouts", steps=100, timeout=60)
    """
    files, began = files_of(path, storage_options, cache_dir, cache_bytes, frame_cache_bytes), time.monotonic()
    store = None
    while True:
        try:
            store = Store(latest_snapshot(files)) if store is None else store.refresh()
        except PathNotFoundError:
            pass
        except UnsupportedFormatError:
            if not _is_being_created(files):
                store = Store(latest_snapshot(files))
        if store is not None and len(store) >= episodes and store.num_steps >= steps:
            return store
        if timeout is not None and time.monotonic() - began >= timeout:
            found = "does not exist" if store is None else f"has {len(store)} episodes and {store.num_steps} steps"
            raise WaitTimeoutError(
                f"After {timeout} s, {files.describe()!r} {found}, but steps={steps} and episodes={episodes} were "
                "awaited. Check that the writers run and commit, and that their capacity is larger than that."
            )
        time.sleep(_REMOTE_POLL_SECONDS if files.is_lazy else _POLL_SECONDS)


def _is_being_created(files: Files) -> bool:
    if files.root is None or not files.root.is_dir():
        return False
    names = files.names() or []
    return MANIFEST not in names and (not names or LOCK in names)
