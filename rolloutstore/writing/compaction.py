"""Keeps a store tidy and bounded: merges small neighbouring segments, and evicts the oldest episodes."""

import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rolloutstore.errors import CorruptStoreError, StaleStoreError, UnknownColumnError
from rolloutstore.format import disk
from rolloutstore.format.arrow import count_fields
from rolloutstore.format.files import BadFileError, LocalFiles
from rolloutstore.format.manifest import Manifest, position_of, read_manifest
from rolloutstore.format.segment import STEPS_FILE, SegmentEntry
from rolloutstore.media.video import VideoRows
from rolloutstore.store.snapshot import Snapshot, latest_snapshot, snapshot_of_segments
from rolloutstore.writing import garbage
from rolloutstore.writing.new_segment import SEGMENT_BYTES, StagedSegment
from rolloutstore.writing.rewrite import (
    consecutive_runs,
    has_lost_frames,
    may_hold_video,
    rewrite,
    stored_alike,
    working_bytes,
)
from rolloutstore.writing.staging import Staging, count_writers, is_alive, staging_folders
from rolloutstore.writing.transaction import Change, transaction

Group = Sequence[SegmentEntry]
# Chooses the next group to merge, if any, and passes over the segments whose names it is given.
Policy = Callable[[Manifest, set[str]], Group]

FAN_IN = 16
# A writer's merge delays its commit, so it makes smaller segments than `compact` does.
_AUTOMATIC_BYTES = SEGMENT_BYTES // 2
# Evicted episodes keep their disk space until their whole segment has gone.
_SEGMENTS_PER_CAPACITY = 8
# More would keep one actor merging for all the others.
_MERGES_PER_COMMIT = 2
# A writer looks at the newest segments alone, so that its commits do not slow as the store grows.
_NEWEST_SEGMENTS = 128
# `compact` collects garbage whenever it has rewritten this much, so that the disk needs little room.
_COLLECT_EVERY_BYTES = SEGMENT_BYTES // 2
_CLAIMS = "merging"


def merge_small(root: Path, staging: Staging, manifest: Manifest, capacity: int | None, damaged: set[str]) -> None:
    """What a writer does after a commit: merges FAN_IN neighbours of like size, so a row is rewritten rarely.

    `damaged` collects segments that could not be merged, which would otherwise hold up all later ones.
    """
    most_steps = np.inf if capacity is None else capacity // _SEGMENTS_PER_CAPACITY

    def policy(manifest: Manifest, claimed: set[str]) -> Group:
        sized = [(entry, working_bytes(entry, manifest.schema)) for entry in manifest.segments[-_NEWEST_SEGMENTS:]]
        for first in range(len(sized) - 1):
            group, is_full = _fitting(manifest, sized[first : first + FAN_IN], claimed, _AUTOMATIC_BYTES, most_steps)
            if len(group) > 1 and (is_full or len(group) == FAN_IN):
                steps = [entry.live_steps for entry in group]
                # An old, large segment waits until its younger neighbours have caught up.
                if sum(steps) >= (2 * max(steps) if is_full else FAN_IN // 2 * steps[0]):
                    return group
        return ()

    if policy(manifest, damaged):
        for _ in range(_MERGES_PER_COMMIT):
            if not _merge_one(root, staging, policy, damaged)[0]:
                break


def usual_grace(root: Path) -> float:
    """Readers follow merged rows, so only rows that were evicted, deleted or updated need a grace period."""
    was_edited = time.time() - read_manifest(root).edited_at < garbage.GRACE_SECONDS
    return garbage.GRACE_SECONDS if was_edited or count_writers(root) else 0


def compact(root: Path, grace: float | None = None, on_merge: Callable[[int], object] | None = None) -> None:
    """Merges all that fits together, frees the space of evicted and deleted episodes, and collects garbage.

    `on_merge` is told the steps of each merge.
    """
    start, end, rewritten = 0, read_manifest(root).next_id, 0
    with_leftovers = _segments_with_hidden_frames(root) | _segments_with_unused_fields(root)

    def has_waste(entry: SegmentEntry) -> bool:
        return bool(entry.deleted) or entry.evicted_steps > entry.live_steps // 16 or entry.name in with_leftovers

    def policy(manifest: Manifest, claimed: set[str]) -> Group:
        segments = manifest.segments
        stop = position_of(segments, end)
        # From the segment before the last merge, which may have taken that one's place.
        for first in range(max(0, position_of(segments, start) - 1), stop):
            sized = ((segments[at], working_bytes(segments[at], manifest.schema)) for at in range(first, stop))
            group = _fitting(manifest, sized, claimed, SEGMENT_BYTES, np.inf)[0]
            if len(group) > 1 or (group and has_waste(group[0])):
                return group
        return ()

    garbage.collect(root, grace)
    with Staging(root) as staging:
        while (merged := _merge_one(root, staging, policy, set()))[0]:
            group, steps = merged
            start = group[0].first_id
            rewritten += sum(file.size for entry in group for file in entry.files.values())
            if rewritten >= _COLLECT_EVERY_BYTES:
                rewritten = 0
                garbage.collect(root, grace, inside=())
            if on_merge:
                on_merge(steps)
    garbage.collect(root, grace, inside=())


def _segments_with_unused_fields(root: Path) -> set[str]:
    """Narrow columns share a file, which keeps the old rows of one that was dropped, updated or replaced."""
    files, manifest, names = LocalFiles(root), read_manifest(root), set()
    for entry in manifest.segments:
        if used := sum(location.file == STEPS_FILE for location in entry.columns.values()):
            with suppress(BadFileError):  # it has been retired since, or awaits a repair
                if count_fields(files.open(f"{entry.folder}/{STEPS_FILE}", entry.files[STEPS_FILE])) > used:
                    names.add(entry.name)
    return names


def _may_hide_frames(manifest: Manifest) -> bool:
    return manifest.reordered or has_lost_frames(manifest)


def _segments_with_hidden_frames(root: Path) -> set[str]:
    """Those whose videos may have frames of a former neighbour, which can lie in another segment."""
    if not _may_hide_frames(read_manifest(root)):
        return set()
    store, names = latest_snapshot(root), set()
    for entry, positions in store.by_segment():
        videos = [name for name, location in entry.columns.items() if may_hold_video(location)]
        for run in consecutive_runs(store.take(positions)) if videos else ():
            with suppress(StaleStoreError, UnknownColumnError):  # it has left, or its rows await add_columns
                names |= {entry.name for name in videos if _has_hidden_frames(run, name)}
    return names


def _has_hidden_frames(run: Snapshot, name: str) -> bool:
    view = run.column(name)
    first_step, last_step = -view.column.history, int(run.lengths[-1]) - (not view.column.final)
    first, last = view.encoded(0, first_step, first_step + 1), view.encoded(len(run) - 1, last_step, last_step + 1)
    has_earlier = isinstance(first, VideoRows) and first.needs_earlier_frames
    return has_earlier or (isinstance(last, VideoRows) and last.needs_later_frames)


def _fitting(
    manifest: Manifest, sized: Iterable[tuple[SegmentEntry, int]], claimed: set[str], most_bytes: int, most_steps: float
) -> tuple[Group, bool]:
    """The first entries that can share a segment, and whether one more could have but for its size.

    Unfinished columns stay where they are.
    """
    group: list[SegmentEntry] = []
    kinds: dict[object, SegmentEntry] = {}  # one entry for each set of codecs
    total = steps = 0
    for entry, size in sized:
        if entry.name in claimed or not manifest.schema.pending.keys().isdisjoint(entry.columns):
            break
        if not all(stored_alike(kind, entry, exactly=False) for kind in kinds.values()):
            break
        total, steps = total + size, steps + entry.live_steps
        if group and (total > most_bytes or steps > most_steps):
            return group, True
        kinds.setdefault(tuple((name, at.codec, at.automatic) for name, at in entry.columns.items()), entry)
        group.append(entry)
    return group, False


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


def _merge_one(root: Path, staging: Staging, policy: Policy, damaged: set[str]) -> tuple[Group, int]:
    """The group chosen, if any, and the steps merged, which are 0 if another process changed it first."""
    claims, directory = staging.path / _CLAIMS, staging.new_directory()
    group: Group = ()
    try:
        with transaction(root) as change:
            manifest = change.manifest
            group = policy(manifest, _claimed(root) | damaged)
            if not group:
                return (), 0
            claims.write_text(" ".join(entry.name for entry in group))
        episodes, staged = _merged(root, manifest, group, directory)
        with transaction(root, manifest.uuid) as change:
            if _swap(change, episodes, staged):
                return group, staged.entry.steps
            # The group was edited meanwhile. Edits might come too often for any attempt, so this one holds the lock.
            shutil.rmtree(directory, ignore_errors=True)
            claims.unlink()
            manifest = change.manifest
            if not (again := policy(manifest, _claimed(root) | damaged)):
                return group, 0
            group = again
            episodes, staged = _merged(root, manifest, group, directory)
            return group, staged.entry.steps if _swap(change, episodes, staged) else 0
    except StaleStoreError:
        return group, 0
    except CorruptStoreError:
        latest = read_manifest(root)
        if any(latest.segment_like(entry) != entry for entry in group):
            return group, 0  # evicted or edited, and collected, meanwhile
        damaged |= {entry.name for entry in group}
        raise
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        with disk.storage_errors(f"delete {str(claims)!r}"):
            claims.unlink(missing_ok=True)


def _merged(root: Path, manifest: Manifest, group: Group, directory: Path) -> tuple[Snapshot, StagedSegment]:
    episodes = snapshot_of_segments(root, manifest, *group)
    has_video = any(may_hold_video(location) for entry in group for location in entry.columns.values())
    drops_hidden_frames = has_video and _may_hide_frames(manifest)
    return episodes, rewrite(episodes, group[0].columns, directory, drops_hidden_frames=drops_hidden_frames)


def _swap(change: Change, episodes: Snapshot, staged: StagedSegment) -> bool:
    """Puts the merged segment in its group's place, unless that has changed in more than evictions."""
    group, segments = episodes.manifest.segments, change.manifest.segments
    first, stop = position_of(segments, group[0].first_id), position_of(segments, group[-1].end_id)
    current, evicted = segments[first:stop], group[: len(group) - (stop - first)]
    if (
        not current
        or [_files_of(entry) for entry in current] != [_files_of(entry) for entry in group[len(evicted) :]]
        or not {entry.name for entry in evicted} <= {entry.name for entry in change.manifest.evicted}
    ):
        return False
    entry = change.place(staged, int(episodes.ids[0]))
    entry = entry.without(episodes.lengths, evicted=int(np.searchsorted(episodes.ids, current[0].id_span.start)))
    change.update(
        segments=(*segments[:first], entry, *segments[stop:]),
        evicted=tuple(old for old in change.manifest.evicted if old.end_id <= entry.first_id),
    )
    return True


def _files_of(entry: SegmentEntry) -> tuple[object, ...]:
    return entry.name, entry.table, entry.columns, entry.deleted, entry.missing


_REMEMBERED_SEGMENTS = 16


def evict(change: Change, capacity: int) -> None:
    """The newest episode always stays, even if it alone is over the capacity."""
    segments, excess, gone = list(change.manifest.segments), change.manifest.steps - capacity, 0
    while excess > 0:
        oldest, is_last = segments[gone], gone == len(segments) - 1
        if is_last or oldest.live_steps > excess:
            try:
                lengths = change.open_segment(oldest).lengths()
            except CorruptStoreError:
                break  # it leaves whole, later: old damage must not cost the new episodes
            ranks = np.flatnonzero(oldest.is_live())
            leaving = min(int(np.searchsorted(np.cumsum(lengths[ranks]), excess)) + 1, len(ranks) - is_last)
            if leaving < len(ranks):
                segments[gone] = oldest.without(lengths, evicted=int(ranks[leaving]))
                break
        gone += 1
        excess -= oldest.live_steps
    evicted = (*change.manifest.evicted, *segments[:gone])
    change.update(segments=tuple(segments[gone:]), evicted=evicted[-_REMEMBERED_SEGMENTS:])
