"""Copies the episodes of stores or views into a new store."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rolloutstore.arguments import EVERY_COLUMN, check_keys, groups_of, picture_sizes, size_for
from rolloutstore.errors import ArgumentError, SchemaError, unknown_column
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.format.schema import ELEMENT_NAMES, PUBLISHED_NAMES, Schema, belongs_to_the_action, by_column
from rolloutstore.indices import Indices
from rolloutstore.pictures import Size
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.store import ReadOnlyStore, snapshot_of, splits_of
from rolloutstore.writing.new_segment import SEGMENT_BYTES, StagedSegment
from rolloutstore.writing.rewrite import has_lost_frames, resized_column, rewrite, stored_alike, working_bytes
from rolloutstore.writing.staging import new_path
from rolloutstore.writing.transaction import create_store, transaction

_DIFFERING = "merged_attrs"


def copy_episodes(
    stores: Sequence[ReadOnlyStore],
    path: Path,
    *,
    codec: CodecArgument | None,
    columns: Sequence[str] | None = None,
    resize: object = None,
    keep_ids: bool | None = None,
    alignment: str | None = None,
) -> None:
    """The new store appears whole or not at all. By default, one source that is in the order of its ids keeps them."""
    sources = list(map(snapshot_of, stores))
    splits = tuple(reduce(or_, (Counter(splits_of(store)) for store in stores)).elements())
    choice, schema = CodecChoice(codec), _narrowed(_common_schema(sources), columns)
    sizes = _new_sizes(schema, picture_sizes(resize))
    schema = replace(schema, columns={name: resized_column(c, sizes.get(name)) for name, c in schema.columns.items()})
    choice.check_names(schema.columns)
    choice.list_lossy(schema.columns)
    fields = {"schema": schema, "alignment": _alignment(sources, alignment), "attrs": _attrs(sources), "splits": splits}
    _check_joint_order(sources)
    if keep_ids is None:
        keep_ids = len(sources) == 1 and bool((np.diff(sources[0].ids) > 0).all())
    if keep_ids:
        sources = [_in_order_of_ids(source) for source in sources]
    # New ids no longer show which episodes were neighbours, nor that any were left out.
    is_rearranged = not keep_ids and any(not source.is_whole or (np.diff(source.ids) != 1).any() for source in sources)
    reordered = is_rearranged or any(source.manifest.reordered for source in sources)
    total = sum(int(source.lengths.sum()) for source in sources)
    with new_path(path) as partial, tqdm(total=total, unit="step", disable=None, delay=1, leave=False) as bar:
        # The segments wait outside the new store, so that a kill leaves no store with only some of them.
        scratch, copied = partial.with_name(uuid.uuid4().hex), 0
        staged: list[tuple[StagedSegment, int]] = []
        for source in sources:
            options: dict[str, Any] = {"choice": choice, "sizes": sizes, "keep_ids": keep_ids}
            options["drops_hidden_frames"] = has_lost_frames(source.manifest)
            for episodes in map(source.take, _segments_of(source, choice)):
                names = [name for name in schema.columns if name in episodes.entry(0).columns]
                segment = rewrite(episodes, names, scratch / str(len(staged)), **options)
                segment = _with_recorded_rows_missing(segment, source.schema, schema)
                staged.append((segment, int(episodes.ids[0]) if keep_ids else copied))
                copied += len(episodes)
                bar.update(segment.entry.steps)
        create_store(partial, **fields, reordered=reordered)
        with transaction(partial) as change:
            for segment, _ in staged:
                schema = schema.accepting(segment.schema)  # raises if widening a value would round it
            # With the old ids, no later episode may take that of one which was left behind.
            next_id = sources[0].manifest.next_id if keep_ids else copied
            change.update(segments=tuple(change.place(*placed) for placed in staged), next_id=next_id)


def _with_recorded_rows_missing(segment: StagedSegment, own: Schema, common: Schema) -> StagedSegment:
    """Where another store has replaced a column, this one's rows are on the old scale."""
    entry = segment.entry
    for name in common.replaced:
        if not own.is_computed(name) and (name in entry.columns or name in own.values):
            entry = entry.with_missing(name, np.ones(entry.episodes, bool))
    return replace(segment, entry=entry)


def _segments_of(source: Snapshot, choice: CodecChoice) -> Iterator[Indices]:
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


def _in_order_of_ids(source: Snapshot) -> Snapshot:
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


def _common_schema(sources: Sequence[Snapshot]) -> Schema:
    """An added column may be missing from some stores, as it may from some episodes of one."""
    schemas = [(source.files.describe(), source.schema) for source in sources if source.schema.visible]
    columns = {name: column for _, schema in reversed(schemas) for name, column in schema.visible.items()}
    names = dict.fromkeys(name for _, schema in schemas for name in schema.visible)
    common = Schema(
        {name: columns[name] for name in names},
        added={name: uuid.uuid4().hex for _, schema in schemas for name in schema.added if name in columns},
        inputs={n: inputs for _, schema in schemas for n, inputs in schema.inputs.items() if n not in schema.pending},
        replaced=tuple(dict.fromkeys(name for _, schema in schemas for name in schema.replaced)),
        functions=_common_functions(schemas),
        renames=sources[0].schema.renames if len(sources) == 1 else (),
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


def _common_functions(schemas: Sequence[tuple[str, Schema]]) -> dict[str, str]:
    first: dict[str, tuple[str, str | None]] = {}
    for where, schema in schemas:
        for name in filter(schema.is_computed, (*schema.visible, *schema.values)):
            other, function = first.setdefault(name, (where, schema.functions.get(name)))
            if function != schema.functions.get(name):
                raise SchemaError(
                    f"{name!r} was computed by one function in {other!r} and by another in {where!r}. Drop it from one "
                    "store, and run add_columns on the merged one. If the functions do the same, say so by running "
                    "add_columns(..., replace=False) on both stores with one of them."
                )
    return {name: function for name, (_, function) in first.items() if function}


def _alignment(sources: Sequence[Snapshot], stated: str | None) -> str | None:
    if stated not in (*ALIGNMENTS, None):
        raise ArgumentError(f"alignment must be one of {ALIGNMENTS}, not {stated!r}.")
    filled = [source for source in sources if len(source)] or sources[:1]
    owners = {source.manifest.alignment or stated: source.files.describe() for source in filled}
    if "obs_first" in owners and "action_first" in owners:
        raise SchemaError(
            f"{owners['obs_first']!r} is obs_first and {owners['action_first']!r} is action_first, so their rows "
            "mean different things. Keep them apart."
        )
    if len(owners) > 1:
        (known,) = owners.keys() - {None}
        raise SchemaError(
            f"{owners[known]!r} is {known}, and the alignment of {owners[None]!r} is unknown. If it is {known} too, "
            f"pass alignment={known!r} (--alignment {known}). If not, keep them apart."
        )
    ((alignment, where),) = owners.items()
    if stated and alignment != stated:
        raise ArgumentError(f"{where!r} is {alignment}, not {stated}. Leave alignment out.")
    return alignment


def _attrs(sources: Sequence[Snapshot]) -> dict[str, Any]:
    """Attrs in which the stores disagree would be false of some episodes, so they move to a list, a dict for each."""
    each = [dict(source.manifest.attrs) for source in sources]
    attrs = {name: value for own in each for name, value in own.items()}
    for attr in (ELEMENT_NAMES, PUBLISHED_NAMES):
        if len(sources) > 1 and attr in attrs and all(isinstance(own.get(attr, {}), dict) for own in each):
            attrs[attr] = _element_names(sources, attr, [own.pop(attr, {}) for own in each])
    if differing := {name for own in each for name, value in own.items() if attrs[name] != value}:
        differing |= attrs.keys() & {_DIFFERING}
        attrs = {name: value for name, value in attrs.items() if name not in differing}
        attrs[_DIFFERING] = [{name: value for name, value in own.items() if name in differing} for own in each]
    return attrs


def _element_names(sources: Sequence[Snapshot], attr: str, each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For each column, the first list that any store has."""
    names: dict[str, Any] = {}
    for source, own in zip(sources, each, strict=True):
        for column, elements in own.items():
            if elements and names.setdefault(column, elements) != elements and attr == ELEMENT_NAMES:
                raise SchemaError(
                    f"The elements of {column!r} are {elements!r:.200} in {source.files.describe()!r}, and "
                    f"{names[column]!r:.200} in an earlier store. Put them in one order with add_columns if need be, "
                    f"and make attrs[{ELEMENT_NAMES!r}] agree with set_attrs."
                )
    return names


def _check_joint_order(sources: Sequence[Snapshot]) -> None:
    """Joints are sorted by name, but a command without names has the order in which they were published."""
    first: dict[str, tuple[str, Any]] = {}
    for source in filter(len, sources):
        where, attrs, columns = source.files.describe(), source.manifest.attrs, source.schema.visible
        named = by_column(attrs, ELEMENT_NAMES)
        for joints, order in {**named, **by_column(attrs, PUBLISHED_NAMES)}.items():
            other, known = first.setdefault(joints, (where, order))
            if joints not in columns or not (order and known) or order == known:
                continue
            for name, column in columns.items():
                is_action = belongs_to_the_action(name) and len(column.shape) == 1 and column.shape != (1,)
                if not named.get(name) and (is_action or column.shape == columns[joints].shape):
                    raise SchemaError(
                        f"The joints of {joints!r} were published in another order in {where!r} ({order!r:.200}) than "
                        f"in {other!r} ({known!r:.200}), and {name!r} has no names, so its elements may differ in "
                        "order too. If so, put them in one order with add_columns. Then give them the same names in "
                        f"each store's attrs[{ELEMENT_NAMES!r}] with set_attrs."
                    )
