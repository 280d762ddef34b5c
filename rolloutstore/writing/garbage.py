"""Deletes what no manifest names: retired files after a grace period, and dead writers' leftovers."""

import math
import os
import random
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rolloutstore import platform
from rolloutstore.format import disk
from rolloutstore.format.manifest import ATTACHMENTS, LOCK, PAGES, Manifest, position_of, read_manifest
from rolloutstore.format.manifest_document import SIDE_FILE_NAME
from rolloutstore.format.segment import SEGMENT_NAME, SEGMENTS, SegmentEntry, top_name
from rolloutstore.writing.staging import is_alive, staging_folders
from rolloutstore.writing.transaction import is_inside, transaction

GRACE_SECONDS = 60.0
COLLECT_EVERY_SECONDS = 2.0
# A writer looks inside so many segments each time, so that its commits do not slow as the store grows.
_ROUTINE_SEGMENTS = 64
_COLUMN_FILE = r"\A[a-z0-9_-]+\.(arrow|zarr|jpeg|video|parts)\Z"
_sampler = random.SystemRandom()  # not the global one, whose sequence is the user's


def collect_if_due(root: Path) -> None:
    """Writers share the work: the time of the last collection is the lock file's modification time."""
    # A time in the future comes from a clock that was set back.
    if abs(time.time() - (root / LOCK).stat().st_mtime) >= COLLECT_EVERY_SECONDS:
        os.utime(root / LOCK)
        segments = read_manifest(root).segments
        collect(root, inside=_sampler.sample(segments, min(len(segments), _ROUTINE_SEGMENTS)))


def collect(root: Path, grace: float | None = None, inside: Iterable[SegmentEntry] | None = None) -> None:
    """Files that the store did not write are left alone. Of the segments' folders, only those `inside` are searched."""
    grace = GRACE_SECONDS if grace is None else grace
    deadline = time.time() - grace if grace else math.inf
    with disk.storage_errors(f"list {str(root)!r}"):
        # Listing is slow, so it is done outside the lock, and what it finds is checked again inside.
        found = [path for path in unnamed(root, read_manifest(root), inside) if _changed_by(path, deadline)]
    with transaction(root) as change:
        used = {folder: _used_in(folder, change.manifest) for folder in {path.parent for path in found}}
        doomed = [path for path in found if path.name not in used[path.parent] and _changed_by(path, deadline)]
        if doomed:
            platform.sync(root)  # a writer may have died before the manifest that retires them was durable
        # A name of a later generation is from a commit that died, and the next commit may take it again.
        reusable = {path for path in doomed if _generation(path) > change.manifest.generation}
        for path in reusable:
            delete(root, path)
        leftovers = [folder for folder in staging_folders(root) if not is_alive(folder)]
    for path in (*(path for path in doomed if path not in reusable), *leftovers):
        delete(root, path)


def unnamed(root: Path, manifest: Manifest, inside: Iterable[SegmentEntry] | None = None) -> Iterator[Path]:
    """The segments, column files, pages and attachments on disk that the manifest does not use."""
    entries = manifest.segments if inside is None else filter(manifest.segment_like, inside)
    patterns = {SEGMENTS: SEGMENT_NAME, ATTACHMENTS: SIDE_FILE_NAME, PAGES: SIDE_FILE_NAME}
    for name, pattern in (patterns | {entry.folder: _COLUMN_FILE for entry in entries}).items():
        folder = root / name
        with suppress(FileNotFoundError, NotADirectoryError):
            others = sorted(set(os.listdir(folder)) - _used_in(folder, manifest))
            yield from (folder / other for other in others if re.match(pattern, other) and is_inside(root, folder))


def delete(root: Path, path: Path) -> None:
    """A symbolic link may lead into another store, so it is itself deleted, and never followed."""
    if path.parent == root or is_inside(root, path.parent):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def _used_in(folder: Path, manifest: Manifest) -> set[str]:
    if folder.name == SEGMENTS:
        return {entry.name for entry in manifest.segments}
    if folder.name in (ATTACHMENTS, PAGES):
        return {name.removeprefix(f"{folder.name}/") for name in manifest.side_files}
    at = position_of(manifest.segments, int(folder.name.partition("-")[0]))
    return {top_name(file) for e in manifest.segments[at : at + 1] if e.name == folder.name for file in e.files}


def _generation(path: Path) -> int:
    if path.parent.name == SEGMENTS:
        return int(path.name.partition("-")[2])
    return int(path.name.partition("-")[0]) if path.parent.name in (ATTACHMENTS, PAGES) else 0


def _changed_by(path: Path, deadline: float) -> bool:
    try:
        return path.lstat().st_mtime <= deadline
    except FileNotFoundError:
        return False
