"""Changes per-episode values, by giving segments new episode tables."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, SchemaError, UnknownEpisodeError
from rolloutstore.format import arrow
from rolloutstore.format.manifest import Manifest
from rolloutstore.format.pages import position_of
from rolloutstore.format.schema import TEXT, Column, check_text, renamed
from rolloutstore.format.segment import SegmentEntry, fresh_stem
from rolloutstore.store.casting import exact_cast
from rolloutstore.store.write.builder import as_values, with_values
from rolloutstore.store.write.episode_input import flatten
from rolloutstore.store.write.staging import Staging
from rolloutstore.store.write.transaction import Change, check_widening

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
