"""Makes a damaged store sound again. What cannot be read moves to damaged/, and nothing is deleted."""

import itertools
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from rolloutstore import platform
from rolloutstore.errors import CorruptStoreError
from rolloutstore.format import disk
from rolloutstore.format.files import DamageError, LocalFiles
from rolloutstore.format.manifest import (
    ATTACHMENTS,
    MANIFEST,
    MANIFEST_COPY,
    MAX_MANIFEST_BYTES,
    Manifest,
    Page,
    decode_manifest,
    encode_manifest,
    naming_damage,
    read_manifest,
    read_side_file,
    write_manifest,
)
from rolloutstore.format.segment import SegmentEntry, top_name
from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.store.column_view import ColumnView
from rolloutstore.store.snapshot import snapshot_of_segments
from rolloutstore.store.verify import find_damage
from rolloutstore.writing import garbage
from rolloutstore.writing.new_segment import StagedSegment
from rolloutstore.writing.rewrite import rewrite
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import store_lock, transaction

DAMAGED = "damaged"


@dataclass
class Repair:
    """What was wrong, and what it cost."""

    folder: Path
    damage: list[DamageError] = field(default_factory=list)
    lost_episodes: list[int] = field(default_factory=list)
    lost_columns: dict[str, list[int]] = field(default_factory=dict)  # added ones, whose episodes stay

    @property
    def damaged_files(self) -> list[str]:
        return [damage.file for damage in self.damage]


def repair_store(root: Path, on_segment: Callable[[SegmentEntry], object] | None = None) -> Repair:
    folders = (root / DAMAGED / str(number) for number in itertools.count(1))
    report = Repair(next(folder for folder in folders if not folder.exists()))
    with disk.storage_errors(f"repair {str(root)!r}"):
        _restore_manifest(root, report)
        found = find_damage(root, on_segment)
        report.damage += found
        for file in (damage.file for damage in found if damage.segment is None):
            _repair_root_file(root, file, report)
        for entry, damages in itertools.groupby(found, lambda damage: damage.segment):
            files = {damage.file.split("/")[2] for damage in damages if entry}
            while entry and not _repair_segment(root, entry, files, report):
                pass
    return report


def _restore_manifest(root: Path, report: Repair) -> None:
    with suppress(DamageError):
        read_manifest(root)  # raises for what is no store
    with store_lock(root):
        try:
            manifest, lost = _salvaged(root, MANIFEST), None
        except DamageError as error:
            manifest, lost = _salvaged_copy(root, error), error
        with suppress(DamageError):
            if _salvaged(root, MANIFEST_COPY).uuid != manifest.uuid:
                raise CorruptStoreError(
                    f"{str(root)!r} has the manifests of two stores, as after a copy over it that stopped half-way. "
                    "Copy again, into an empty folder."
                )
        for page in manifest.pages:
            _restore_page(root, page, report)
        if lost:
            # The lost manifest may have named files that its copy does not, and they must not pass for garbage.
            for path in (root / MANIFEST, *garbage.unnamed(root, manifest)):
                _preserve(root, path, report)
            write_manifest(root, manifest)
            report.damage.append(lost)


def _salvaged(root: Path, name: str) -> Manifest:
    files = LocalFiles(root)
    with naming_damage(files, name):
        data = files.read(name, MAX_MANIFEST_BYTES)
    return decode_manifest(files, name, data, salvage=True)


def _salvaged_copy(root: Path, error: DamageError) -> Manifest:
    try:
        return _salvaged(root, MANIFEST_COPY)
    except DamageError:
        raise CorruptStoreError(
            f"Both copies of {error.file.replace('.copy', '')} in {str(root)!r} are damaged, so it cannot be repaired. "
            "Restore one from a backup, or convert again. Zarr and Arrow can still read the segments' files."
        ) from None


def _restore_page(root: Path, page: Page, report: Repair) -> None:
    for file, twin in itertools.permutations(page.files):
        try:
            read_side_file(LocalFiles(root), file, page.listed.entry)
        except DamageError as error:
            _preserve(root, root / file, report)
            (root / file).unlink(missing_ok=True)  # or the link that preserves it would be written over
            disk.write_durably(root / file, (root / twin).read_bytes())
            platform.sync((root / file).parent)
            report.damage.append(error)


def _repair_root_file(root: Path, file: str, report: Repair) -> None:
    with transaction(root) as change:
        _preserve(root, root / file, report)
        if file == MANIFEST_COPY:
            write_manifest(root, change.manifest)
        for name, attachment in change.manifest.attachments.items():
            if file == f"{ATTACHMENTS}/{attachment.file}":
                change.detach(name)


def _repair_segment(root: Path, damaged: SegmentEntry, files: Collection[str], report: Repair) -> bool:
    """Puts the readable episodes in the segment's place. False if another process changed it meanwhile."""
    manifest = read_manifest(root)
    entry = manifest.segment_like(damaged)
    if entry is None:
        return True
    with Staging(root) as staging:
        pieces = [] if entry.table in files else _salvage(root, manifest, entry, files, staging)
        lost = np.setdiff1d(entry.ids()[entry.is_live()], np.concatenate([[], *(ids for ids, _ in pieces)]))
        folder = root / entry.folder
        # A lost episode's sound columns are kept too, with the manifest that says how to read them.
        aside = [folder] if len(lost) else [folder / file for file in files]
        with transaction(root) as change:
            if change.manifest.segment_like(entry) != entry:
                return False
            for path in aside:
                _preserve(root, path, report)
            _record(change.manifest, report)
            change.swap(entry, [change.place(staged, int(ids[0])) for ids, staged in pieces])
    for path in aside:
        garbage.delete(root, path)
    report.lost_episodes += lost.astype(np.int64).tolist()
    for ids, staged in pieces:
        for column in entry.columns.keys() - staged.entry.columns.keys():
            name = manifest.schema.pending.get(column, column)
            report.lost_columns.setdefault(name, []).extend(ids.tolist())
    return True


def _salvage(
    root: Path, manifest: Manifest, entry: SegmentEntry, files: Collection[str], staging: Staging
) -> list[tuple[Indices, StagedSegment]]:
    """A new segment for each run of episodes that have every column, or lack the same added ones."""
    episodes = snapshot_of_segments(root, manifest, entry)
    stored = snapshot_of_segments(root, manifest, entry.changed(missing={}))
    suspects = [stored.column(name) for name, place in entry.columns.items() if top_name(place.file) in files]

    def unreadable(position: int) -> set[str]:
        return {view.name for view in suspects if not _is_readable(view, position, int(episodes.lengths[position]))}

    pieces = []
    for missing, positions in itertools.groupby(range(len(episodes)), unreadable):
        names = [name for name in entry.columns if name not in missing]
        if names and missing <= manifest.schema.added.keys():
            kept = episodes.take(np.array(list(positions)))
            pieces.append((kept.ids, rewrite(kept, names, staging.new_directory())))
    return pieces


def _is_readable(view: ColumnView, position: int, length: int) -> bool:
    history = view.column.history
    try:
        for part in slices(history + length + view.column.final, view.column.row_bytes):
            view.read_run(position, part.start - history, part.stop - history)
    except CorruptStoreError:
        return False
    return True


def _record(manifest: Manifest, report: Repair) -> None:
    path = report.folder / "manifest-before.json"
    if not path.exists():
        disk.make_directory(report.folder)
        disk.write_durably(path, encode_manifest(replace(manifest, pages=())))
        platform.sync(report.folder)


def _preserve(root: Path, path: Path, report: Repair) -> None:
    """Links a file or folder into damaged/, durably, while the manifest still protects it from collection."""
    target = report.folder / path.relative_to(root)
    if path.is_dir():
        for child in path.iterdir():
            _preserve(root, child, report)
    elif path.is_file() and not target.exists():
        disk.make_directory(target.parent)
        try:
            os.link(path, target)
        except OSError:  # a file system without hard links
            shutil.copyfile(path, target)
            platform.sync(target)
        platform.sync(target.parent)
