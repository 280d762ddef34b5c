"""What the destination holds already: which of its sources this is, and which units are left to convert."""

from dataclasses import dataclass, replace
from pathlib import Path

from rolloutstore.errors import ArgumentError, PathExistsError, SourceError, UnsupportedFormatError
from rolloutstore.format.manifest import LOCK, MANIFEST, Manifest, read_manifest
from rolloutstore.ingest.compare import differences, is_same_source
from rolloutstore.ingest.fitting import follow_edits
from rolloutstore.ingest.journal import Journal, Runs, read_journals
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.recipe import Recipe, writable
from rolloutstore.ingest.registry import Lister
from rolloutstore.ingest.report import listed
from rolloutstore.ingest.source import Listing, Source, Unit
from rolloutstore.ingest.survey import stamp_of
from rolloutstore.ingest.workers import Workers

_WAY_OUT = "Choose a new destination, or delete this one first."
_APPEND = "To add these episodes to it, use --append (append=True). Or choose a new destination."


@dataclass(frozen=True)
class Asked:
    """What the call says of how to read the source."""

    recipe: Recipe
    is_recipe_given: bool
    append: bool
    passed: frozenset[str]  # the names of the options


def earlier_runs(root: Path) -> tuple[Manifest | None, list[Journal]]:
    """The store's manifest, if there is one, and a journal for each of its sources."""
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        return None, []
    if (root / LOCK).exists() and not (root / MANIFEST).exists():
        return None, []  # killed while it was being created
    try:
        manifest = read_manifest(root)
    except UnsupportedFormatError:
        if (root / LOCK).exists():
            raise
        raise PathExistsError(
            f"{str(root)!r} already holds something that is not a store. Choose a new path or an empty folder."
        ) from None
    journals = [journal for journal in read_journals(root, manifest) if journal.entries] if manifest.next_id else []
    for journal in journals:
        follow_edits(journal, manifest)
    return manifest, journals


def open_source(
    lister: Lister, asked: Asked, manifest: Manifest | None, journals: list[Journal]
) -> tuple[Journal, Source, Listing]:
    """Goes on with the journal of this source, or adds one to `journals`."""
    root, path = lister.destination, str(lister.path)
    for journal in sorted(journals, key=lambda journal: journal.source == path)[::-1]:
        is_sure = not asked.append and (journal.source == path or len(journals) == 1)
        if journal.has_function != bool(lister.read):
            if is_sure:
                how = "with a `read` function. Give it again" if journal.has_function else "without a `read` function"
                raise PathExistsError(f"{str(root)!r} was converted {how}. {_WAY_OUT}")
            continue
        recipe = journal.recipe
        if frames := asked.recipe.options.frames:  # they may have moved
            recipe = replace(recipe, options=replace(recipe.options, frames=frames))
        try:
            source, listing = lister(recipe)
        except SourceError:
            if journal.source == path and not asked.append:
                raise
            continue
        known = [unit for unit in listing.units if unit.name in journal.entries]
        if (is_sure or is_same_source(root, source, journal, known)) if known else journal.source == path:
            assert manifest is not None
            _check_options(root, recipe.options, asked, manifest)
            if not asked.is_recipe_given:
                return journal, source, listing
            journal.is_recipe_given = True
            return journal, *lister(replace(asked.recipe, options=recipe.options))
    recipe = asked.recipe
    journal = Journal(path, recipe, is_recipe_given=asked.is_recipe_given, has_function=bool(lister.read))
    if manifest is not None and manifest.next_id:
        if not asked.append:
            made = f"was converted from another source, {journals[0].source}" if journals else None
            raise PathExistsError(f"{str(root)!r} {made or 'is a store that no conversion made'}. {_APPEND}")
        if (manifest.conversion or {}).get("done"):
            raise ArgumentError(f"A conversion into {str(root)!r} is unfinished. Run its command again first.")
        taken, journal.prefix = {other.prefix for other in journals}, writable(f"{lister.path.name}/")
        while journal.prefix in taken or any(name.startswith(journal.prefix) for j in journals for name in j.entries):
            journal.prefix = journal.prefix[:-1] + "_/"
        if journals and not asked.is_recipe_given:
            last = journals[-1]
            own = Options(files=recipe.options.files, frames=recipe.options.frames)
            if asked.passed <= {"files", "frames"}:
                journal.has_inherited_options = True
                recipe = replace(recipe, options=replace(last.recipe.options, files=own.files, frames=own.frames))
            recipe, journal.outlines = replace(recipe, sections=last.recipe.sections), list(last.outlines)
    journals.append(journal)
    return journal, *lister(recipe)


def _check_options(root: Path, recorded: Options, asked: Asked, manifest: Manifest) -> None:
    before, now = recorded.to_json(), asked.recipe.options.to_json()
    if now == Options().to_json():
        now = before | {name: now[name] for name in asked.passed}
    if now["alignment"] in (None, manifest.alignment):
        del now["alignment"]  # a saved recipe spells out the one that was inferred
    if changed := [f"`{name}` was {before[name]!r}" for name in now if now[name] != before[name]]:
        raise PathExistsError(
            f"{str(root)!r} was converted with other options: {', '.join(changed)}. Give the same, or none, to go "
            f"on. {_WAY_OUT}"
        )


def pending_units(
    root: Path, path: Path, source: Source, listing: Listing, journal: Journal, workers: Workers
) -> list[Unit]:
    """Those that are new, unfinished or touched. What the store has of a touched one must still read the same."""
    entries, touched = journal.entries, list[tuple[Unit, Runs | None]]()
    for unit in (unit for unit in listing.units if unit.name in entries):
        entry, before = entries[unit.name], journal.recipe.answers(unit.name)
        is_read_anew = any(source.recipe.answers(unit.name).get(q) != answer for q, answer in before.items())
        if is_read_anew or stamp_of(unit, source) != entry.stamp or not (entry.is_complete or before):
            touched.append((unit, entry.held))
    if touched and (found := differences(root, source, journal, touched, workers)):
        kind = SourceError if journal.source == str(path) else PathExistsError
        raise kind(
            f"{str(root)!r} was converted from files that have changed since, or that read differently now. "
            f"{_WAY_OUT} If this is another source, use --append.\n{listed(found)}"
        )
    again = {unit.name for unit, _ in touched}
    return [u for u in listing.units if u.name in again or u.name not in entries or not entries[u.name].is_complete]
