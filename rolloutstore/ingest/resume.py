"""What the destination holds already: which of its sources this is, and which parts are left to convert."""

from dataclasses import dataclass, replace
from pathlib import Path

from rolloutstore.errors import ArgumentError, PathExistsError, SourceError, UnsupportedFormatError
from rolloutstore.format.manifest import LOCK, MANIFEST, Manifest, read_manifest
from rolloutstore.ingest.compare import Comparison, is_same_source, list_again
from rolloutstore.ingest.journal import JOURNAL_VERSION, Journal, read_journals
from rolloutstore.ingest.names import writable
from rolloutstore.ingest.options import Options, option
from rolloutstore.ingest.protocol import Part
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.ingest.report import listed
from rolloutstore.ingest.source import Lister, Listing
from rolloutstore.ingest.survey import Survey
from rolloutstore.workers import Workers

_WAY_OUT = "Choose a new destination, or delete this one first."


@dataclass(frozen=True)
class Request:
    """What the call says of how to read the source."""

    recipe: Recipe
    passed: frozenset[str]  # the names of the options that the call has
    is_recipe_given: bool
    append: bool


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
    journals = read_journals(root, manifest) if manifest.next_id else []
    return manifest, [journal for journal in journals if journal.entries]


def open_source(
    lister: Lister, request: Request, manifest: Manifest | None, journals: list[Journal]
) -> tuple[Journal, Listing]:
    """Goes on with the journal of this source, or adds one to `journals`."""
    path = str(lister.path)
    for journal in sorted(journals, key=lambda journal: journal.source == path)[::-1]:
        is_sure = not request.append and (journal.source == path or len(journals) == 1)
        if (listing := _list_if_same(lister, request, journal, is_sure)) is None:
            continue
        assert manifest is not None
        _check_options(lister.destination, listing.source.options, request, manifest)
        if request.is_recipe_given:
            journal.is_recipe_given = True
            listing = list_again(lister, journal, replace(request.recipe, options=listing.source.options))
        return journal, listing
    journal = Journal(path, request.recipe, begun_by_version=JOURNAL_VERSION)
    journal.is_recipe_given, journal.has_function = request.is_recipe_given, bool(lister.read)
    if manifest is not None and manifest.next_id:
        _prepare_appending(journal, lister.destination, request, manifest, journals)
    journals.append(journal)
    return journal, lister(journal.recipe)


def _list_if_same(lister: Lister, request: Request, journal: Journal, is_sure: bool) -> Listing | None:
    """None if the journal is of another source."""
    root, is_at_path = lister.destination, journal.source == str(lister.path)
    if journal.has_function != bool(lister.read):
        if is_sure:
            how = "with a `read` function. Give it again" if journal.has_function else "without a `read` function"
            raise PathExistsError(f"{str(root)!r} was converted {how}. {_WAY_OUT}")
        return None
    recipe = journal.recipe
    if frames := request.recipe.options.frames:  # they may have moved
        recipe = replace(recipe, options=replace(recipe.options, frames=frames))
    if not journal.is_recipe_given:
        recipe = replace(recipe, formats=None)
    try:
        listing = list_again(lister, journal, recipe)
    except SourceError:
        if is_at_path and not request.append:
            raise
        return None
    if not any(part.name in journal.entries for part in listing.parts):
        return listing if is_at_path else None
    return listing if is_sure or is_same_source(root, listing, journal) else None


def _check_options(root: Path, recorded: Options, request: Request, manifest: Manifest) -> None:
    before, now = recorded.to_json(), request.recipe.options.to_json()
    if now == Options().to_json():
        now = before | {name: now[name] for name in request.passed}
    if now["alignment"] in (None, manifest.alignment):
        del now["alignment"]  # a saved recipe spells out the one that was guessed
    if now["bgr"] is None and not before["bgr"]:
        del now["bgr"]  # journals of version 2 have an empty list where none was given
    if changed := [f"`{name}` was {before[name]!r}" for name in now if now[name] != before[name]]:
        raise PathExistsError(
            f"{str(root)!r} was converted with other options: {', '.join(changed)}. To go on with it, give the "
            "same options or none. To convert anew, choose a new destination or delete this one."
        )


def _prepare_appending(
    journal: Journal, root: Path, request: Request, manifest: Manifest, journals: list[Journal]
) -> None:
    if not request.append:
        what = f"was converted from another source, {journals[0].source}" if journals else "no conversion made"
        raise PathExistsError(
            f"{str(root)!r} is a store that {what}. To add these episodes to it, use {option('append')}. "
            "Or choose a new destination."
        )
    if (manifest.conversion or {}).get("done"):
        raise ArgumentError(f"A conversion into {str(root)!r} is unfinished. Run its command again first.")
    prefixes, names = {other.prefix for other in journals}, [name for other in journals for name in other.entries]
    journal.prefix = writable(f"{Path(journal.source).name}/")
    while journal.prefix in prefixes or any(name.startswith(journal.prefix) for name in names):
        journal.prefix = journal.prefix[:-1] + "_/"
    if journals and not request.is_recipe_given and request.passed <= {"files", "frames"}:
        own, last = request.recipe.options, journals[-1]
        journal.recipe = Recipe(replace(last.recipe.options, files=own.files, frames=own.frames))
        journal.has_inherited_options, journal.layouts = True, dict(last.layouts)


def parts_to_survey(listing: Listing, journal: Journal) -> list[Part]:
    """Those that are new, unfinished, changed, or to be read by another layout."""
    source = listing.source
    known = [part for part in listing.parts if part.name in journal.entries]
    finished = {
        part.name
        for part in known
        if journal.entries[part.name].is_complete
        and not _may_differ(part, source.fingerprint(part), source.recipe, journal)
    }
    if journal.begun_by_version < 3 and known:
        finished.discard(known[-1].name)  # an earlier converter stored it, and this shows whether both read alike
    return [part for part in listing.parts if part.name not in finished]


def _may_differ(part: Part, fingerprint: str, recipe: Recipe, journal: Journal) -> bool:
    is_changed = fingerprint != journal.entries[part.name].fingerprint
    return is_changed or recipe.layout_of(part.name) != journal.recipe.layout_of(part.name)


def check_stored_parts(lister: Lister, found: Survey, journal: Journal, workers: Workers) -> None:
    """What the store has of a part must still read the same, or its new episodes would not belong with the others."""
    unsure = [
        each.part
        for each in found.parts
        if each.part.name in journal.entries
        and (journal.begun_by_version < 3 or _may_differ(each.part, each.fingerprint, found.source.recipe, journal))
    ]
    if unsure and (texts := Comparison(lister.destination, found.source, journal).changes(unsure, workers)):
        kind = SourceError if journal.source == str(lister.path) else PathExistsError
        raise kind(
            f"{str(lister.destination)!r} holds other data under these files' names. If this is another source, use "
            f"{option('append')}. Otherwise the files have changed, or read differently now. "
            f"{_WAY_OUT}\n{listed(texts)}"
        )
