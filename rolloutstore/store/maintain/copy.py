"""Copies the episodes of stores or views into a new store."""

import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rolloutstore.errors import ArgumentError, RolloutStoreWarning, SchemaError, unknown_column
from rolloutstore.format.codec_choice import EVERY_COLUMN, CodecArgument, CodecChoice, check_keys, groups_of
from rolloutstore.format.schema import Schema
from rolloutstore.kernel.source import Indices
from rolloutstore.pictures import Size
from rolloutstore.store.arguments import picture_sizes, size_for
from rolloutstore.store.maintain.rewrite import resized_column, rewrite, stored_alike, working_bytes
from rolloutstore.store.read.contents import Contents
from rolloutstore.store.write.builder import SEGMENT_BYTES, StagedSegment
from rolloutstore.store.write.new_path import new_path
from rolloutstore.store.write.transaction import create_store, transaction


def copy_episodes(
    sources: Sequence[Contents],
    path: Path,
    *,
    codec: CodecArgument | None,
    columns: Sequence[str] | None = None,
    resize: object = None,
    keep_ids: bool = False,
) -> None:
    """The new store appears whole or not at all."""
    choice, schema = CodecChoice(codec), _narrowed(_common_schema(sources), columns)
    sizes = _new_sizes(schema, picture_sizes(resize))
    schema = replace(schema, columns={name: resized_column(c, sizes.get(name)) for name, c in schema.columns.items()})
    choice.check_names(schema.columns)
    choice.list_lossy(schema.columns)
    fields = {"schema": schema, "alignment": _alignment(sources), "attrs": _attrs(sources)}
    if keep_ids:
        sources = [_in_order_of_ids(source) for source in sources]
    total = sum(int(source.lengths.sum()) for source in sources)
    with new_path(path) as partial, tqdm(total=total, unit="step", disable=None, delay=1, leave=False) as bar:
        # The segments wait outside the new store, so that a kill leaves no store with only some of them.
        scratch = partial.with_name(uuid.uuid4().hex)
        staged: list[tuple[StagedSegment, int | None]] = []
        for episodes in (source.take(part) for source in sources for part in _segments_of(source, choice)):
            names = [name for name in schema.columns if name in episodes.entry(0).columns]
            folder = scratch / str(len(staged))
            segment = rewrite(episodes, names, folder, choice=choice, sizes=sizes, keep_ids=keep_ids)
            staged.append((segment, int(episodes.ids[0]) if keep_ids else None))
            bar.update(segment.entry.steps)
        create_store(partial, **fields)
        with transaction(partial) as change:
            for segment, first_id in staged:
                change.append(segment, first_id)
            if keep_ids:  # so that no later episode takes the id of one that was left behind
                change.update(next_id=sources[0].manifest.next_id)


def _segments_of(source: Contents, choice: CodecChoice) -> Iterator[Indices]:
    """The positions of each new segment's episodes."""
    parts: list[Indices] = []
    total = 0
    for entry, positions in source.by_segment():
        size = working_bytes(entry, source.schema, choice) * int(source.lengths[positions].sum()) // entry.live_steps
        if parts and (total + size > SEGMENT_BYTES or not stored_alike(source.entry(parts[0][0]), entry, exactly=True)):
            yield np.concatenate(parts)
            parts, total = [], 0
        parts.append(positions)
        total += size
    if parts:
        yield np.concatenate(parts)


def _in_order_of_ids(source: Contents) -> Contents:
    ids, positions = np.unique(source.ids, return_index=True)
    if len(ids) < len(source):
        raise ArgumentError("This view has an episode twice, and two cannot share an id. Leave keep_ids out.")
    return source.take(positions)


def _narrowed(schema: Schema, names: Sequence[str] | None) -> Schema:
    if names is not None:
        known = dict.fromkeys(group for name in (*schema.columns, *schema.values) for group in groups_of(name))
        for name in set(names) - known.keys():
            raise unknown_column(name, known)
        schema = schema.renamed({name: None for name in schema.columns if set(names).isdisjoint(groups_of(name))})
        if not schema.columns:
            raise ArgumentError("columns names no step column, and a store needs one. Per-episode values always stay.")
    return schema


def _new_sizes(schema: Schema, asked: Mapping[str, Size]) -> dict[str, Size]:
    check_keys("resize", asked.keys() - {EVERY_COLUMN}, schema.columns)
    sizes = {name: size for name, c in schema.columns.items() if (size := size_for(asked, name, c.dtype, c.shape))}
    if asked and not sizes:
        raise ArgumentError(
            f"resize is for pictures, and none of {list(schema.columns)} holds uint8 pictures, depth or labels. "
            "To resize another column, name it, as in resize={'obs': (64, 64)}."
        )
    return sizes


def _common_schema(sources: Sequence[Contents]) -> Schema:
    """An added column may be missing from some stores, as it may from some episodes of one."""
    schemas = [(source.files.describe(), source.schema) for source in sources if source.schema.visible]
    columns = {name: column for _, schema in reversed(schemas) for name, column in schema.visible.items()}
    names = dict.fromkeys(name for _, schema in schemas for name in schema.visible)
    common = Schema(
        {name: columns[name] for name in names},
        added={name: uuid.uuid4().hex for _, schema in schemas for name in schema.added if name in columns},
        inputs={n: inputs for _, schema in schemas for n, inputs in schema.inputs.items() if n not in schema.pending},
        replaced=tuple(dict.fromkeys(name for _, schema in schemas for name in schema.replaced)),
    )
    for where, schema in schemas:
        for name, column in common.columns.items():
            found = schema.visible.get(name)
            if found != column and (found is not None or name not in common.added):
                owner = next(other for other, theirs in schemas if name in theirs.visible)
                raise SchemaError(
                    f"The stores do not fit together: {name!r} is {column} in {owner!r}, and "
                    f"{found or 'missing'} in {where!r}. Drop that column, or convert them alike."
                )
        try:
            common = common.accepting(Schema(schema.visible, schema.values))
        except SchemaError as error:
            raise SchemaError(f"{where!r} does not fit the other stores. {error}") from None
    return common


def _alignment(sources: Sequence[Contents]) -> str | None:
    filled = [source for source in sources if len(source)] or sources[:1]
    owners: Mapping[str | None, str] = {source.manifest.alignment: source.files.describe() for source in filled}
    if len(owners) == 1:
        return next(iter(owners))
    if "obs_first" in owners and "action_first" in owners:
        raise SchemaError(
            f"{owners['obs_first']!r} is obs_first and {owners['action_first']!r} is action_first, so their rows "
            "mean different things. Keep them apart."
        )
    _warn(f"The alignment of {owners[None]!r} is unknown, so that of the merged store is too.")
    return None


def _attrs(sources: Sequence[Contents]) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for source in sources:
        if differing := [n for n, value in source.manifest.attrs.items() if attrs.setdefault(n, value) != value]:
            _warn(
                f"The attrs {differing} of {source.files.describe()!r} differ from an earlier store's, which are kept."
            )
    return attrs


def _warn(message: str) -> None:
    warnings.warn(message, RolloutStoreWarning, stacklevel=5)
