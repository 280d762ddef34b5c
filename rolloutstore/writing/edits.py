"""Edits of a store: deleting episodes, and updating, renaming or dropping columns and values."""

import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.arguments import groups_of
from rolloutstore.errors import (
    ArgumentError,
    CastError,
    SchemaError,
    UnknownColumnError,
    UnknownEpisodeError,
    unknown_column,
)
from rolloutstore.format import arrow
from rolloutstore.format.casting import exact_cast
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest import Manifest, position_of
from rolloutstore.format.schema import RESERVED_VALUES, TEXT, Column, Schema, check_text, following_renames, renamed
from rolloutstore.format.segment import SegmentEntry, fresh_stem
from rolloutstore.writing import garbage
from rolloutstore.writing.episode_input import as_rows, flatten
from rolloutstore.writing.new_segment import Rows, append_episode, as_values, with_values, writing
from rolloutstore.writing.rewrite import ColumnPatch
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import Change, check_widening, transaction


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
            None if is_emptied else entry.without(change.open_segment(entry).lengths(), deleted=ranks.values())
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
    length = int(segment.lengths()[rank])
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
    rows = as_rows(name, value, column if column.is_ragged else None, None)
    shape = (length + column.final, *column.shape)
    if rows.shape != shape or (rows.dtype.kind in "OUT") != column.is_text:
        raise SchemaError(
            f"{name!r} is {column}, so this episode needs {list(shape)}, not {rows.dtype}{list(rows.shape)}."
        )
    if column.is_text or rows.dtype == column.dtype:
        return rows
    arrays = rows[:] if column.is_ragged else [np.asarray(rows)]
    casts = [exact_cast(array, column.dtype) for array in arrays]
    if any(cast is None for cast in casts):
        raise CastError(
            f"{name!r} is {column}, which would round or overflow these {rows.dtype} values. Cast them yourself."
        )
    return as_rows(name, casts if column.is_ragged else casts[0], column, None)


Arrays = dict[str, pa.Array]
Values = Mapping[int, NDArray[Any] | None]  # by id; None removes an episode's value


def as_value(name: str, value: Any) -> NDArray[Any] | None:
    if isinstance(value, Mapping):
        raise ArgumentError(f"A value is a number, string or array. Set each key of a dict as '{name}/key'.")
    return as_values(flatten({check_text(name, "A name"): value})).get(name)


def ranks_of(manifest: Manifest, ids: Iterable[int]) -> list[tuple[SegmentEntry, dict[int, int]]]:
    """The segments that hold these episodes, each with the ranks of its ones by id."""
    wanted: dict[int, list[int]] = {}
    for id in ids:
        wanted.setdefault(position_of(manifest.segments, id + 1) - 1, []).append(id)
    found = []
    for at, own in sorted(wanted.items()):
        ranks = {}
        if at >= 0:
            entry = manifest.segments[at]
            live = entry.is_live()
            ranks = dict(zip(entry.ids()[live].tolist(), np.flatnonzero(live).tolist(), strict=True))
        for id in set(own) - ranks.keys():
            raise UnknownEpisodeError(f"Episode {id} has since been deleted or evicted. Call refresh().")
        found.append((entry, {id: ranks[id] for id in own}))
    return found


def set_values(change: Change, staging: Staging, given: Mapping[str, Values], *, afresh: bool = False) -> None:
    """Numbers take the stored dtype, or else one that all fit, if they fit exactly. Otherwise a Writer's rules hold.

    `afresh` forgets these values of all other episodes, and so also their dtype.
    """
    before = change.manifest.schema
    forgotten = before.values.keys() & given.keys() if afresh else set()
    schema = before = replace(before, values=renamed(before.values, dict.fromkeys(forgotten)))
    for name, values in given.items():
        if name in before.columns:
            raise SchemaError(f"{name!r} is the name of a column. Change its rows with update, or choose another name.")
        arrays = [value for value in values.values() if value is not None]
        dtype = before.values[name].dtype if name in before.values else _common_dtype(arrays)
        for value in arrays:
            cast = exact_cast(value, dtype)
            schema = schema.accepting(with_values(schema.columns, {name: value if cast is None else cast}))
    check_widening(change.root, replace(change.manifest, schema=before), schema)
    given = {name: values for name, values in given.items() if values and name in schema.values}
    places = ranks_of(change.manifest, {id for values in given.values() for id in values})
    ranks = {entry.name: ranks for entry, ranks in places}

    def with_given(entry: SegmentEntry, arrays: Arrays) -> Arrays:
        arrays = renamed(arrays, dict.fromkeys(forgotten))
        for name, values in given.items():
            if by_rank := {rank: values[id] for id, rank in ranks.get(entry.name, {}).items() if id in values}:
                arrays[name] = _patched(arrays.get(name), entry.episodes, schema.values[name], by_rank)
        return arrays

    if given or forgotten:
        entries = change.manifest.segments if forgotten else [entry for entry, _ in places]
        change_tables(change, staging, entries, with_given)
        change.update(schema=schema.with_edits(given), evicted=())
    for name in forgotten | given.keys():
        mark_missing(change, name, None if afresh else given[name], False)


def mark_missing(change: Change, name: str, ids: Iterable[int] | None, is_missing: bool) -> bool:
    """Sets whether a computed column or value counts as missing for these episodes, or all. True if that is news."""
    manifest, changed = change.manifest, []
    places = [(e, None) for e in manifest.segments] if ids is None else ranks_of(manifest, ids)
    for entry, ranks in places:
        if name in entry.missing or (is_missing and (name in entry.columns or name in manifest.schema.values)):
            marked = entry.is_marked_missing(name)
            marked[slice(None) if ranks is None else list(ranks.values())] = is_missing
            if (marked != entry.is_marked_missing(name)).any():
                changed.append(entry.with_missing(name, marked))
    change.replace_entries(changed)
    return bool(changed)


def outdate(change: Change, names: Collection[str], ids: Collection[int] | None) -> None:
    """These columns and values have changed, so what was computed from them counts as missing."""
    schema = change.manifest.schema
    for name in schema.computed_from(names):
        if name in schema.replaced and name in schema.inputs_of(name):
            raise SchemaError(
                f"{name!r} was computed from {list(schema.inputs_of(name))} in place of its recorded rows, so it could "
                f"not be computed again after this change. Give {name!r} new rows in the same update, or store the "
                "change under another name."
            )
        if mark_missing(change, name, ids, True):
            change.update(schema=change.manifest.schema.with_edits([name]), evicted=())


def change_tables(
    change: Change,
    staging: Staging,
    entries: Iterable[SegmentEntry],
    function: Callable[[SegmentEntry, Arrays], Arrays],
) -> None:
    """Gives each segment the table that the function makes of its own, if that differs."""
    changed = []
    for entry in entries:
        table = change.open_segment(entry).stored_table()
        before = {name: table[name].combine_chunks() for name in table.schema.names}
        after = function(entry, dict(before))
        if after.keys() != before.keys() or any(after[name] is not before[name] for name in after):
            folder, file = staging.new_directory(), f"{fresh_stem('episodes')}.arrow"
            folder.mkdir()
            written, _ = arrow.write_table(folder / file, after)
            changed.append(change.with_files(entry, folder, {file: written}, table=file))
    change.replace_entries(changed)


def _common_dtype(values: Sequence[NDArray[Any]]) -> np.dtype[Any]:
    dtypes = {value.dtype for value in values}
    return np.result_type(*dtypes) if dtypes and all(dtype.kind in "biuf" for dtype in dtypes) else TEXT


def _patched(old: pa.Array | None, count: int, column: Column, by_rank: Mapping[int, NDArray[Any] | None]) -> pa.Array:
    kind = arrow.arrow_type(column)
    given = {rank: value for rank, value in by_rank.items() if value is not None}
    rows = np.array([value[()] for value in given.values()], column.dtype).reshape(len(given), *column.shape)
    pool = [pa.nulls(count, kind) if old is None else old.cast(kind, safe=False), pa.nulls(1, kind)]
    picks = np.arange(count)
    picks[list(by_rank)] = count
    picks[list(given)] = count + 1 + np.arange(len(given))
    return pa.concat_arrays([*pool, arrow.to_arrow(rows)] if given else pool).take(arrow.to_arrow(picks))


AFTER_ANOTHER = " after another"  # ends such a column's fingerprint, so that neither function fills it in unasked


def start_column(change: Change, name: str, column: Column) -> str:
    """Adds a hidden column that will become `name`, in place of any earlier attempt. Returns its token."""
    _rename(change, {token: None for token, target in change.manifest.schema.pending.items() if target == name})
    schema, token = change.manifest.schema, uuid.uuid4().hex
    change.update_schema(
        columns={**schema.columns, token: column},
        added={**schema.added, token: token},
        pending={**schema.pending, token: name},
    )
    return token


def record_function(change: Change, names: Collection[str], inputs: Collection[str], fingerprint: str | None) -> None:
    """Notes what computed these columns and values."""
    schema = change.manifest.schema
    functions = renamed(schema.functions, dict.fromkeys(names))
    functions |= {name: fingerprint for name in names if fingerprint}
    change.update_schema(inputs={**schema.inputs, **dict.fromkeys(names, tuple(inputs))}, functions=functions)


def publish_column(change: Change, token: str) -> None:
    """Gives a hidden column its name. A column that had the name goes."""
    before = change.manifest.schema
    name = before.pending[token]
    if name in before.values:
        raise SchemaError(f"A writer has since added a per-episode value {name!r}. Give the column another name.")
    _rename(change, {name: None, token: name})
    schema = change.manifest.schema
    change.update_schema(
        columns={key: schema.columns[key] for key in (*before.columns, name) if key != token},
        pending=renamed(schema.pending, {name: None}),
        inputs=renamed(before.inputs, {name: None, token: name}),  # what was computed from the name still is
    )


def note_replaced(change: Change, before: Schema, outputs: Collection[str]) -> None:
    """A function's outputs have taken the place of whatever had their names `before`."""
    schema = change.manifest.schema
    names = [name for name in outputs if before.has(name) and schema.has(name)]
    recorded = [name for name in names if name in before.replaced or not before.is_computed(name)]
    inputs, functions = dict(schema.inputs), dict(schema.functions)
    for name in schema.computed_from(names):
        # One that the outputs were made from, such as a copy of the old rows, can never be computed again.
        if not set(outputs).isdisjoint(schema.computed_from([name])):
            inputs[name] = ()
            functions.pop(name, None)
    for name in names:
        if before.is_computed(name) and name in inputs[name]:  # it is now the work of two functions
            inputs[name] = tuple(dict.fromkeys([*inputs[name], *before.inputs_of(name)]))
            functions[name] = functions.get(name, "") + AFTER_ANOTHER
    replaced = tuple(dict.fromkeys([*schema.replaced, *recorded]))
    change.update_schema(inputs=inputs, functions=functions, replaced=replaced)
    outdate(change, outputs, None)


def drop_columns(change: Change, staging: Staging, names: Collection[str]) -> None:
    schema = change.manifest.schema
    unfinished = {token: target for token, target in schema.pending.items() if target in names}
    dropped = _expanded(schema, [name for name in names if name not in unfinished.values() or schema.has(name)])
    _rename_all(change, staging, dict.fromkeys([*dropped, *unfinished]))
    if schema.visible and not change.manifest.schema.visible:
        raise ArgumentError("That would drop every column. Keep one, or delete the store's folder.")


def rename_columns(change: Change, staging: Staging, given: Mapping[str, str]) -> None:
    """All at once, so that two names can be swapped. A group's columns keep the rest of their names."""
    schema = change.manifest.schema
    names = {
        old: check_text(given[key], "A new name") + old[len(key) :] for old, key in _expanded(schema, given).items()
    }
    names = {old: new for old, new in names.items() if old != new}
    taken = {*schema.columns, *schema.values, *schema.pending.values()} - names.keys()
    for old, new in names.items():
        if new in taken or (old in schema.values and new in RESERVED_VALUES):
            raise SchemaError(f"{old!r} cannot become {new!r}, since that name is taken. Choose another, or drop it.")
        taken.add(new)
    if not names:
        return
    _rename_all(change, staging, names)
    change.update_schema(renames=(*schema.renames, names))
    attrs = following_renames(change.manifest.attrs, names)
    change.update(schema=change.manifest.schema.with_edits(names.values()), attrs=attrs, edited_at=time.time())
    if (conversion := change.manifest.conversion) is not None:
        renames = [*conversion.get("renamed", ()), [*map(list, names.items())]]
        change.update(conversion={**conversion, "renamed": renames})


def _expanded(schema: Schema, keys: Collection[str]) -> dict[str, str]:
    """From each column or value that the keys name, itself or by its group, to that key."""
    known = [*schema.visible, *schema.values]
    groups = {key for key in keys if key not in known}
    found = {name: name for name in known if name in keys}
    found = {name: group for name in known for group in reversed(groups_of(name)) if group in groups} | found
    for key in groups - {group for name in known for group in groups_of(name)}:
        raise unknown_column(key, known)
    return found


def _rename_all(change: Change, staging: Staging, names: Mapping[str, str | None]) -> None:
    if values := {old: new for old, new in names.items() if old in change.manifest.schema.values}:
        change_tables(change, staging, change.manifest.segments, lambda _, arrays: renamed(arrays, values))
    _rename(change, names)
    # A value's old name may come into use again, and older snapshots must not take that for theirs.
    change.update(schema=change.manifest.schema.with_edits(values))


def _rename(change: Change, names: Mapping[str, str | None]) -> None:
    """A new name of None removes the column."""
    if names:
        segments = tuple(
            entry.changed(columns=renamed(entry.columns, names), missing=renamed(entry.missing, names))
            if any(name in entry.columns or name in entry.missing for name in names)
            else entry
            for entry in change.manifest.segments
        )
        change.update(schema=change.manifest.schema.renamed(names), segments=segments, evicted=())
