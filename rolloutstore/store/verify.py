"""Finds damaged files by reading everything."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rolloutstore.format.files import DamageError, Files, files_at
from rolloutstore.format.manifest import (
    MANIFEST_COPY,
    MAX_MANIFEST_BYTES,
    Manifest,
    naming_damage,
    read_manifest,
    read_side_file,
)
from rolloutstore.format.manifest_document import parse_document
from rolloutstore.format.segment import SegmentEntry, is_shard
from rolloutstore.store.open_segment import OpenSegment


def find_damage(store: Path | Files, on_segment: Callable[[SegmentEntry], object] | None = None) -> list[DamageError]:
    found: dict[str, DamageError] = {}
    with files_at(store).uncached() as files:
        manifest = read_manifest(files)
        for group in _groups(manifest.segments, files.room // 4):
            for entry, damage in zip(group, files.each(partial(_check_segment, files, manifest), group), strict=True):
                found |= damage
                if on_segment:
                    on_segment(entry)
        for name, file in manifest.side_files.items():
            with _noting(found):
                read_side_file(files, name, file)
        if manifest.generation:  # a store's creation may have been cut short between the two files
            with _noting(found), naming_damage(files, MANIFEST_COPY):
                if parse_document(files.read(MANIFEST_COPY, MAX_MANIFEST_BYTES)).uuid != manifest.uuid:
                    raise ValueError("it belongs to another store")
        # Files that another process has retired meanwhile are no longer the store's.
        named = {MANIFEST_COPY, *read_manifest(files).files}
    return [damage for file, damage in found.items() if file in named]


def _groups(entries: Iterable[SegmentEntry], limit: int) -> Iterator[list[SegmentEntry]]:
    """Segments that may be fetched together."""
    group: list[SegmentEntry] = []
    total = 0
    for entry in entries:
        size = sum(file.size for file in entry.files.values())
        if group and total + size > limit:
            yield group
            group, total = [], 0
        group.append(entry)
        total += size
    yield group


def _check_segment(files: Files, manifest: Manifest, entry: SegmentEntry) -> dict[str, DamageError]:
    segment, found = OpenSegment(files, entry, manifest.uuid), dict[str, DamageError]()

    def check(file: str) -> None:
        if file == entry.table:
            segment.table(manifest.schema.values)
        elif not is_shard(file):
            segment.open(entry, file).checked_part(0, entry.files[file].size)
        for name, location in entry.columns.items():
            if location.file == file:
                segment.storage(entry, name, manifest.schema.columns[name]).verify()

    for file in entry.files:
        with _noting(found):
            segment.refetching(entry, file, partial(check, file))
    return found


@contextmanager
def _noting(found: dict[str, DamageError]) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        found.setdefault(error.file, error.with_traceback(None))
