"""Deletes what no manifest names: retired files after a grace period, and dead writers' leftovers."""

import math
import os
import random
import re
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from rolloutstore import platform
from rolloutstore.format import disk
from rolloutstore.format.manifest import ATTACHMENTS, LOCK, PAGES, Manifest, read_manifest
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
        side_files = _side_files(change.manifest) if found else set()
        doomed = [
            path for path in found if not _is_named(change.manifest, side_files, path) and _changed_by(path, deadline)
        ]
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
    yield from _others(root, root / SEGMENTS, SEGMENT_NAME, map(attrgetter("name"), manifest.segments))
    for folder in (ATTACHMENTS, PAGES):
        named = (name for parent, name in _side_files(manifest) if parent == folder)
        yield from _others(root, root / folder, SIDE_FILE_NAME, named)
    for entry in manifest.segments if inside is None else inside:
        yield from _others(root, root / SEGMENTS / entry.name, _COLUMN_FILE, map(top_name, entry.files))


def delete(root: Path, path: Path) -> None:
    """A symbolic link may lead into another store, so it is itself deleted, and never followed."""
    if path.parent == root or is_inside(root, path.parent):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            with suppress(OSError):
                path.unlink()


def _others(root: Path, folder: Path, pattern: str, named: Iterable[str]) -> list[Path]:
    try:
        names = set(os.listdir(folder)).difference(named)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names) if re.match(pattern, name) and is_inside(root, folder)]


def _side_files(manifest: Manifest) -> set[tuple[str, ...]]:
    pages = (tuple(file.split("/")) for page in manifest.pages for file in page.files)
    return {*pages, *((ATTACHMENTS, listed.file) for listed in manifest.attachments.values())}


def _is_named(manifest: Manifest, side_files: set[tuple[str, ...]], path: Path) -> bool:
    if path.parent.name in (ATTACHMENTS, PAGES):
        return (path.parent.name, path.name) in side_files
    folder = path if path.parent.name == SEGMENTS else path.parent
    entry = manifest.segment_from(int(folder.name.partition("-")[0]))
    if entry is None or entry.name != folder.name:
        return False
    return folder == path or path.name in map(top_name, entry.files)


def _generation(path: Path) -> int:
    if path.parent.name == SEGMENTS:
        return int(path.name.partition("-")[2])
    return int(path.name.partition("-")[0]) if path.parent.name in (ATTACHMENTS, PAGES) else 0


def _changed_by(path: Path, deadline: float) -> bool:
    try:
        return path.lstat().st_mtime <= deadline
    except FileNotFoundError:
        return False
