"""Merges runs of small neighbouring segments. The rewriting happens outside the store's lock."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rolloutstore.errors import StaleStoreError
from rolloutstore.format.manifest import Manifest, read_manifest
from rolloutstore.format.segment import SegmentEntry, ShardLocation
from rolloutstore.store import garbage
from rolloutstore.store.builder import SEGMENT_BYTES, SegmentBuilder, StagedSegment
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.staging import Staging, is_alive, staging_folders
from rolloutstore.store.store import Store
from rolloutstore.store.transaction import Change, transaction

Run = Sequence[SegmentEntry]
Policy = Callable[[Manifest, Run], Run]

FAN_IN = 16
# A writer's merge delays its commit, so it makes smaller segments than `compact` does.
_AUTOMATIC_BYTES = SEGMENT_BYTES // 2
# Evicted episodes keep their disk space until their whole segment has gone.
_SEGMENTS_PER_CAPACITY = 8
_CLAIMS = "merging"


def merge_small(root: Path, staging: Staging, manifest: Manifest, capacity: int | None) -> None:
    """What a writer does after a commit: merges FAN_IN neighbours of like size, so a row is rewritten rarely."""

    def policy(manifest: Manifest, run: Run) -> Run:
        limit = _step_limit(manifest, _AUTOMATIC_BYTES)
        if capacity is not None:
            limit = min(limit, capacity // _SEGMENTS_PER_CAPACITY)
        return _similar_neighbours(run, limit)

    if _choose(manifest, policy, set()):
        while _merge_one(root, staging, policy):
            pass


def compact(root: Path, grace: float | None = None) -> None:
    """Merges all that fits together, frees the space of evicted episodes, and collects garbage."""
    end = read_manifest(root).next_id

    def policy(manifest: Manifest, run: Run) -> Run:
        run = [entry for entry in run if entry.first_id < end]
        for first in range(len(run)):
            group = _fitting(run[first:], _step_limit(manifest, SEGMENT_BYTES)) or run[first : first + 1]
            if len(group) > 1 or group[0].evicted_steps > group[0].live_steps // 16:
                return group
        return ()

    with Staging(root) as staging:
        while _merge_one(root, staging, policy):
            pass
    garbage.collect(root, grace)


def _step_limit(manifest: Manifest, raw_bytes: int) -> int:
    return raw_bytes // max(1, sum(column.row_bytes for column in manifest.schema.columns.values()))


def _fitting(run: Run, limit: int) -> Run:
    totals = itertools.accumulate(entry.live_steps for entry in run)
    return run[: sum(1 for _ in itertools.takewhile(lambda total: total <= limit, totals))]


def _similar_neighbours(run: Run, limit: int) -> Run:
    """The oldest group that is FAN_IN long or can grow no more, and at least doubles its largest member."""
    for first in range(len(run)):
        group = _fitting(run[first : first + FAN_IN], limit)
        full = len(group) < min(FAN_IN, len(run) - first)
        if len(group) > 1 and (full or len(group) == FAN_IN):
            steps = [entry.live_steps for entry in group]
            # An old, large segment waits until its younger neighbours have caught up.
            if sum(steps) >= (2 * max(steps) if full else FAN_IN // 2 * steps[0]):
                return group
    return ()


def _codecs(entry: SegmentEntry) -> set[str]:
    return {place.codec for place in entry.columns.values() if isinstance(place, ShardLocation)}


def _runs(manifest: Manifest, claimed: set[str]) -> Iterator[Run]:
    """Unclaimed neighbours with consecutive ids and the same columns."""
    run: list[SegmentEntry] = []
    for entry in manifest.segments:
        if entry.name in claimed:
            continue
        if run and (run[-1].ids.stop != entry.live_ids.start or run[-1].columns.keys() != entry.columns.keys()):
            yield run
            run = []
        run.append(entry)
    yield run


def _choose(manifest: Manifest, policy: Policy, claimed: set[str]) -> Run:
    return next(filter(None, (policy(manifest, run) for run in _runs(manifest, claimed))), ())


def _claimed(root: Path) -> set[str]:
    names: set[str] = set()
    for folder in staging_folders(root):
        try:
            claims = (folder / _CLAIMS).read_text().split()
        except FileNotFoundError:
            continue
        if is_alive(folder):
            names.update(claims)
    return names


def _merge_one(root: Path, staging: Staging, policy: Policy) -> bool:
    claims = staging.path / _CLAIMS
    try:
        with transaction(root) as change:
            manifest = change.manifest
            group = _choose(manifest, policy, _claimed(root))
            if not group:
                return False
            claims.write_text(" ".join(entry.name for entry in group))
        codecs = set().union(*map(_codecs, group))
        builder = SegmentBuilder(staging.new_directory(), codecs.pop() if len(codecs) == 1 else _mixed(codecs))
        try:
            for episode in Store(Snapshot(root, replace(manifest, segments=tuple(group)))):
                builder.add(episode._data(pending=True))
            staged = builder.finish()
            with transaction(root) as change:
                return _swap(change, group, staged)
        except StaleStoreError:
            return False
        finally:
            builder.abort()
    finally:
        claims.unlink(missing_ok=True)


def _mixed(codecs: set[str]) -> str:
    return "zstd" if "zstd" in codecs else "auto"


def _swap(change: Change, group: Run, staged: StagedSegment) -> bool:
    """Puts the merged segment in the group's place, unless that has changed in more than evictions."""
    segments, merged = change.manifest.segments, {entry.name: entry for entry in group}
    places = [i for i, entry in enumerate(segments) if entry.name in merged]
    current = [segments[i] for i in places]
    # Episodes may have left the front only: a gap there would mean a repair.
    whole = len(current) == len(group) or (places[:1] == [0] and _were_evicted(change, group[: -len(current)]))
    if not current or not whole or any(entry.columns != merged[entry.name].columns for entry in current):
        return False
    entry = change.place(staged, group[0].live_ids.start)
    entry = replace(
        entry,
        evicted_episodes=current[0].live_ids.start - entry.first_id,
        evicted_steps=entry.steps - sum(old.live_steps for old in current),
    )
    change.update(
        segments=(*segments[: places[0]], entry, *segments[places[-1] + 1 :]),
        evicted=tuple(old for old in change.manifest.evicted if old.ids.stop <= entry.first_id),
    )
    return True


def _were_evicted(change: Change, entries: Run) -> bool:
    return {entry.name for entry in entries} <= {entry.name for entry in change.manifest.evicted}
