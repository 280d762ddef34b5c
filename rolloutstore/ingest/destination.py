"""What the destination holds already, and so which units are left to convert."""

from dataclasses import replace
from pathlib import Path

from rolloutstore.errors import PathExistsError, SourceError, UnsupportedFormatError
from rolloutstore.format.manifest import LOCK, MANIFEST, Manifest, read_manifest
from rolloutstore.ingest.compare import differences
from rolloutstore.ingest.journal import Journal, Runs, read_journal
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import Listing, Source, Unit
from rolloutstore.ingest.report import listed
from rolloutstore.ingest.survey import stamp_of
from rolloutstore.ingest.workers import Workers

_WAY_OUT = "Choose a new destination, or delete this one first."


def earlier_run(root: Path, path: Path, options: Options) -> tuple[Manifest | None, Journal]:
    """The store's manifest, if there is one, and the journal to go on from."""
    fresh = Journal(str(path), options)
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        return None, fresh
    if (root / LOCK).exists() and not (root / MANIFEST).exists():
        return None, fresh  # killed while it was being created
    try:
        manifest = read_manifest(root)
    except UnsupportedFormatError:
        if (root / LOCK).exists():
            raise
        raise PathExistsError(
            f"{str(root)!r} already holds something that is not a store. Choose a new path or an empty folder."
        ) from None
    if manifest.next_id == 0:
        return manifest, fresh
    journal = read_journal(root, manifest)
    if journal is None:
        raise PathExistsError(f"{str(root)!r} is a store that no conversion made. {_WAY_OUT}")
    before = replace(journal.options, frames=options.frames).to_json()  # the frames may have moved
    changed = [f"`{name}` was {before[name]!r}" for name, now in options.to_json().items() if now != before[name]]
    if changed:
        raise PathExistsError(
            f"{str(root)!r} was converted with other options: {', '.join(changed)}. Give the same to go on. {_WAY_OUT}"
        )
    journal.options = options
    return manifest, journal


def pending_units(
    root: Path, path: Path, source: Source, listing: Listing, journal: Journal, workers: Workers
) -> list[Unit]:
    """Those that are new, unfinished or touched. What the store has of a touched one must still be the same."""
    known = [unit for unit in listing.units if unit.name in journal.entries]
    if journal.entries and not known and journal.source != str(path):
        raise PathExistsError(f"{str(root)!r} was converted from another source, {journal.source}. {_WAY_OUT}")
    touched: list[tuple[Unit, Runs | None]] = [
        (unit, journal.entries[unit.name].held)
        for unit in known
        if stamp_of(unit, source) != journal.entries[unit.name].stamp
    ]
    if touched and (found := differences(root, source, journal, touched, workers)):
        kind = SourceError if journal.source == str(path) else PathExistsError
        raise kind(f"{str(root)!r} was converted from files that have changed since. {_WAY_OUT}\n{listed(found)}")
    again = {unit.name for unit, _ in touched}
    entries = journal.entries
    return [u for u in listing.units if u.name in again or u.name not in entries or not entries[u.name].is_complete]
