"""Deleting episodes and updating their rows. The cost follows what changes: other columns' files stay."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import CastError, SchemaError, UnknownColumnError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.schema import Column, Schema
from rolloutstore.store.casting import exact_cast
from rolloutstore.store.maintain.rewrite import ColumnPatch
from rolloutstore.store.maintain.values import mark_missing, outdate, ranks_of
from rolloutstore.store.write import garbage
from rolloutstore.store.write.builder import Rows, append_episode, writing
from rolloutstore.store.write.episode_input import as_rows
from rolloutstore.store.write.staging import Staging
from rolloutstore.store.write.transaction import Change, transaction


@contextmanager
def editing(root: Path, uuid: str) -> Iterator[tuple[Change, Staging]]:
    """An edit writes its files while it holds the lock, so that busy writers cannot make it start again."""
    with transaction(root, uuid):
        pass  # so that no folder is made in another store
    with writing(root):
        garbage.collect_if_due(root)
    with Staging(root) as staging, transaction(root, uuid) as change:
        yield change, staging


def delete(change: Change, ids: Collection[int]) -> None:
    """The rows stay in their files until `compact`, unless a whole segment goes."""
    changed = {}
    for entry, ranks in ranks_of(change.manifest, ids):
        is_emptied = len(ranks) == entry.is_live().sum()
        changed[entry.name] = (
            None if is_emptied else entry.without(np.diff(change.open_segment(entry).bounds), deleted=ranks.values())
        )
    if changed:
        segments = (changed.get(entry.name, entry) for entry in change.manifest.segments)
        change.update(segments=tuple(entry for entry in segments if entry is not None), edited_at=time.time())


def update(change: Change, staging: Staging, id: int, given: Mapping[str, Any], choice: CodecChoice) -> None:
    """Writes these columns of the episode's segment anew. History rows stay as they are."""
    schema = change.manifest.schema
    ((entry, ranks),) = ranks_of(change.manifest, [id])
    rank, segment = ranks[id], change.open_segment(entry)
    columns = {name: _updatable(schema, name, entry.columns, id) for name in given}
    length = int(np.diff(segment.bounds)[rank])
    rows = {name: _checked_rows(name, given[name], column, length) for name, column in columns.items()}
    choice.check_names(columns)
    choice.list_lossy(columns)
    patch = ColumnPatch(segment, entry, columns, choice, staging.new_directory(), drops_hidden_frames=True)
    for name, column in columns.items():
        patch.keep(name, 0, rank)
        patch.keep_history(name, rank)
        append_episode(patch.new_rows(name), name, column, [rows[name]], patch.directory)
        patch.keep(name, rank + 1, entry.episodes)
    locations, written = patch.finish()
    change.swap(entry, [change.with_files(entry, patch.directory, written, columns=entry.columns | locations)])
    change.update(schema=schema.with_edits(columns), evicted=(), edited_at=time.time())
    for name in columns:
        mark_missing(change, name, [id], False)
    outdate(change, columns, [id])


def _updatable(schema: Schema, name: str, stored: Collection[str], id: int) -> Column:
    if name in schema.values:
        raise SchemaError(f"{name!r} is a per-episode value. Use set_values({name!r}, {{{id}: ...}}).")
    column = schema.column(name)
    if name not in stored:
        raise UnknownColumnError(f"Episode {id} lacks the added column {name!r}. Run add_columns again to fill it in.")
    return column


def _checked_rows(name: str, value: Any, column: Column, length: int) -> Rows:
    rows, shape = as_rows(name, value, None, None), (length + column.final, *column.shape)
    if rows.shape != shape or (rows.dtype.kind in "OUT") != column.is_text:
        raise SchemaError(
            f"{name!r} is {column}, so this episode needs {list(shape)}, not {rows.dtype}{list(rows.shape)}."
        )
    if column.is_text or rows.dtype == column.dtype:
        return rows
    if (cast := exact_cast(np.asarray(rows), column.dtype)) is None:
        raise CastError(
            f"{name!r} is {column}, which would round or overflow these {rows.dtype} values. Cast them yourself."
        )
    return cast
