"""The store as it is now, whichever store that is, and without the segments that cannot be opened."""

import platform
from dataclasses import dataclass, replace

from rolloutstore.errors import CorruptStoreError
from rolloutstore.format.disk import storage_errors
from rolloutstore.format.files import Files
from rolloutstore.format.manifest import Manifest, read_manifest
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.store.open_segment import OpenSegment
from rolloutstore.store.snapshot import Snapshot


@dataclass(frozen=True)
class Latest:
    snapshot: Snapshot
    damage: list[str]  # why segments were left out
    identity: str  # differs between a store and its copy, in which the same id may come to mean another episode
    manifest: Manifest
    opened: dict[str, OpenSegment]

    @classmethod
    def of(cls, files: Files, previous: "Latest | None" = None) -> "Latest":
        manifest = read_manifest(files)
        if previous and previous.manifest == manifest:
            return previous
        known = previous.opened if previous and previous.manifest.uuid == manifest.uuid else {}

        def attempt(entry: SegmentEntry) -> OpenSegment | str:
            segment = known.get(entry.name)
            if segment is None or not segment.serves(entry):
                segment = OpenSegment(files, entry, manifest.uuid)
            try:
                segment.table(manifest.schema.values)
            except CorruptStoreError as error:
                return str(error)
            return segment

        tried = list(zip(manifest.segments, files.each(attempt, manifest.segments), strict=True))
        damage = [outcome for _, outcome in tried if isinstance(outcome, str)]
        if damage and read_manifest(files) != manifest:  # the files may have been retired meanwhile
            return cls.of(files, previous)
        opened = {entry.name: outcome for entry, outcome in tried if isinstance(outcome, OpenSegment)}
        readable = replace(manifest, segments=tuple(entry for entry, _ in tried if entry.name in opened))
        return cls(Snapshot(files, readable, opened), damage, _identity(files, manifest), manifest, opened)

    def again(self) -> "Latest":
        """Itself if nothing has changed."""
        return Latest.of(self.snapshot.files, self)


def _identity(files: Files, manifest: Manifest) -> str:
    """A copy has the same uuid. Through a tunnel it may have the same path too, or it may be moved to that path."""
    if files.root is None:
        return f"{manifest.uuid} {files.describe()}"
    with storage_errors(f"read {files.describe()!r}"):
        return f"{manifest.uuid} {platform.node()} {files.root.stat().st_ino} {files.describe()}"
