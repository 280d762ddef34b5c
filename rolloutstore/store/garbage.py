"""Deletes what no manifest names: retired files after a grace period, and dead writers' leftovers."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rolloutstore.format import disk
from rolloutstore.format.manifest import ATTACHMENTS, Manifest
from rolloutstore.format.manifest_json import ATTACHMENT_NAME
from rolloutstore.format.segment import SEGMENT_NAME, SEGMENTS, top_name
from rolloutstore.store.staging import is_alive, staging_folders
from rolloutstore.store.transaction import transaction

GRACE_SECONDS = 60.0
_COLUMN_FILE = re.compile(r"[a-z0-9_-]+\.(arrow|zarr)")


def collect(root: Path, grace: float | None = None) -> None:
    """Files that the store did not write are left alone."""
    deadline = time.time() - (GRACE_SECONDS if grace is None else grace)
    with transaction(root) as change:
        doomed = [path for path in _unnamed(root, change.manifest) if _changed_by(path, deadline)]
        # A name of a later generation is from a commit that died, and the next commit may take it again.
        reusable = [path for path in doomed if _generation(path) > change.manifest.generation]
        if doomed:
            disk.sync(root)  # a writer may have died before the manifest that retires them was durable
        for path in reusable:
            _delete(path)
        leftovers = [folder for folder in staging_folders(root) if not is_alive(folder)]
    for path in (*(path for path in doomed if path not in reusable), *leftovers):
        _delete(path)


def _unnamed(root: Path, manifest: Manifest) -> Iterator[Path]:
    segments = {entry.name: entry for entry in manifest.segments}
    for folder in (root / SEGMENTS).glob("*"):
        if folder.name in segments:
            named = set(map(top_name, segments[folder.name].files))
            yield from (p for p in folder.iterdir() if p.name not in named and _COLUMN_FILE.fullmatch(p.name))
        elif SEGMENT_NAME.fullmatch(folder.name):
            yield folder
    named = {file for file, _ in manifest.attachments.values()}
    yield from (p for p in (root / ATTACHMENTS).glob("*") if p.name not in named and ATTACHMENT_NAME.fullmatch(p.name))


def _generation(path: Path) -> int:
    if SEGMENT_NAME.fullmatch(path.name):
        return int(path.name.partition("-")[2])
    return int(path.name.partition("-")[0]) if path.parent.name == ATTACHMENTS else 0


def _changed_by(path: Path, deadline: float) -> bool:
    try:
        return path.lstat().st_mtime <= deadline
    except FileNotFoundError:
        return False


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()
