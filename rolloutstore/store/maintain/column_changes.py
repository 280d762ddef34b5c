"""The manifest changes that start, publish, rename and drop columns and per-episode values."""

import time
import uuid
from collections.abc import Collection, Mapping
from dataclasses import replace

from rolloutstore.errors import ArgumentError, SchemaError, unknown_column
from rolloutstore.format.attrs import following_renames
from rolloutstore.format.codec_choice import groups_of
from rolloutstore.format.schema import RESERVED_VALUES, Column, Schema, check_text, renamed
from rolloutstore.store.maintain.values import change_tables, outdate
from rolloutstore.store.write.staging import Staging
from rolloutstore.store.write.transaction import Change

AFTER_ANOTHER = " after another"  # ends such a column's fingerprint, so that neither function fills it in unasked


def start_column(change: Change, name: str, column: Column) -> str:
    """Adds a hidden column that will become `name`, in place of any earlier attempt. Returns its token."""
    _rename(change, {token: None for token, target in change.manifest.schema.pending.items() if target == name})
    schema, token = change.manifest.schema, uuid.uuid4().hex
    change.update(
        schema=replace(
            schema,
            columns={**schema.columns, token: column},
            added={**schema.added, token: token},
            pending={**schema.pending, token: name},
        )
    )
    return token


def record_function(change: Change, names: Collection[str], inputs: Collection[str], fingerprint: str | None) -> None:
    """Notes what computed these columns and values."""
    schema = change.manifest.schema
    functions = renamed(schema.functions, dict.fromkeys(names))
    functions |= {name: fingerprint for name in names if fingerprint}
    inputs_by_name = {**schema.inputs, **dict.fromkeys(names, tuple(inputs))}
    change.update(schema=replace(schema, inputs=inputs_by_name, functions=functions))


def publish_column(change: Change, token: str) -> None:
    """Gives a hidden column its name. A column that had the name goes."""
    before = change.manifest.schema
    name = before.pending[token]
    if name in before.values:
        raise SchemaError(f"A writer has since added a per-episode value {name!r}. Give the column another name.")
    _rename(change, {name: None, token: name})
    schema = change.manifest.schema
    change.update(
        schema=replace(
            schema,
            columns={key: schema.columns[key] for key in (*before.columns, name) if key != token},
            pending=renamed(schema.pending, {name: None}),
            inputs=renamed(before.inputs, {name: None, token: name}),  # what was computed from the name still is
        )
    )


def note_replaced(change: Change, before: Schema, outputs: Collection[str]) -> None:
    """A function's outputs have taken the place of whatever had their names `before`."""
    schema = change.manifest.schema
    names = [name for name in outputs if _has(before, name) and _has(schema, name)]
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
    change.update(schema=replace(schema, inputs=inputs, functions=functions, replaced=replaced))
    outdate(change, outputs, None)


def drop_columns(change: Change, staging: Staging, names: Collection[str]) -> None:
    schema = change.manifest.schema
    unfinished = {token: target for token, target in schema.pending.items() if target in names}
    dropped = _expanded(schema, [name for name in names if name not in unfinished.values() or _has(schema, name)])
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
    _rename_all(change, staging, names)
    if names:
        renamed_schema = replace(change.manifest.schema, renames=(*schema.renames, names))
        change.update(schema=renamed_schema.with_edits(names.values()), edited_at=time.time())
        change.update(attrs=following_renames(change.manifest.attrs, names))
    if (conversion := change.manifest.conversion) is not None and names:
        change.update(
            conversion={**conversion, "renamed": [*conversion.get("renamed", ()), [*map(list, names.items())]]}
        )


def _has(schema: Schema, name: str) -> bool:
    return name in schema.columns or name in schema.values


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
