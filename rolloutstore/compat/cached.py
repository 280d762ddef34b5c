"""A folder's store, kept up to date for callers that name no destination."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from rolloutstore.api import Store, open_store
from rolloutstore.errors import PathExistsError, SourceError, StorageError, UnsupportedFormatError
from rolloutstore.format.manifest import read_manifest
from rolloutstore.ingest.compare import list_again
from rolloutstore.ingest.convert import convert
from rolloutstore.ingest.journal import episode_name, part_name
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import Part
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.ingest.resume import earlier_runs
from rolloutstore.ingest.source import Lister, Listing
from rolloutstore.ingest.survey import Earlier, survey
from rolloutstore.kernel import backend
from rolloutstore.platform import FileLock
from rolloutstore.workers import Workers


def converted(folder: Path, *, may_replace: bool = False) -> Store:
    """The episodes of the files that `folder` holds now, in natural order, whenever each was converted.

    If episodes have changed since, that is an error, or with `may_replace` the folder is converted anew.
    """
    causes = []
    for place in (_beside, _in_cache):
        path = place(folder)
        with locked(path) as writable, ExitStack() as cleanup:
            try:
                listing, is_current = _listing(Lister(folder, path, cleanup))
                if not is_current and not writable:
                    causes.append(f"{str(path)!r} is not writable.")
                    continue
                if not is_current:
                    _update(folder, path, listing, may_replace)
                return _in_order(open_store(path), listing)
            except (PathExistsError, UnsupportedFormatError) as error:
                causes.append(str(error))
            except SourceError as error:
                raise SourceError(
                    f"{error}\nTo set options, run `rolloutstore convert` yourself and pass the store as root."
                ) from error
    raise StorageError(
        f"There is no place for the store of {str(folder)!r}. {' '.join(causes)} Set XDG_CACHE_HOME to a writable "
        "folder, or run `rolloutstore convert` yourself and pass the store as root."
    )


def _update(folder: Path, path: Path, listing: Listing, may_replace: bool) -> None:
    """A store is replaced only if this function made it and nobody has changed it, which a note beside it shows."""
    print(f"Converting {str(folder)!r} into {str(path)!r}. Later runs reuse it.", flush=True)
    note, is_new = path.with_name(f".{path.name}.made"), not earlier_runs(path)[1]
    is_ours = is_new or (note.is_file() and note.read_text() == _state(path))
    options: dict[str, Any] = {"codec": _codec(listing)} if is_new else {}
    try:
        convert(folder, path, **options)
    except SourceError as error:
        if is_new or not may_replace:
            raise
        if not is_ours:
            raise PathExistsError(
                f"{str(path)!r} no longer fits the folder, and may hold the only copy of an edit."
            ) from error
        fresh = path.with_name(f".{path.name}.new")  # the old store stays until the new one is whole
        shutil.rmtree(fresh, ignore_errors=True)
        convert(folder, fresh, codec=_codec(listing))
        shutil.rmtree(path.rename(fresh / "old"))  # moved first, so that a kill leaves no half of a store
        fresh.rename(path)
    if is_ours and may_replace:
        note.write_text(_state(path))


def _state(path: Path) -> str:
    manifest = read_manifest(path)
    return f"{manifest.uuid} {manifest.generation}"


def _in_order(store: Store, listing: Listing) -> Store:
    ranks = {episode_name("", part.name, ""): rank for rank, part in enumerate(listing.parts)}
    found = [ranks.get(part_name(name, ranks)) for name in store.episodes["source"].to_pylist()]
    return store[[position for rank, position in sorted((r, p) for p, r in enumerate(found) if r is not None)]]


def _codec(listing: Listing) -> str:
    """These datasets read few frames at a place, which `keyframe` does best. But video and JPEG stay as they are."""
    first = survey(listing, listing.parts[:1], Earlier(), Workers(1), progress=False).parts
    is_encoded = any(field.encoding for part in first for _, field in part.episodes[0].items)
    return "auto" if is_encoded or backend.native is None else "keyframe"


def _beside(folder: Path) -> Path:
    return folder.parent / f"{folder.name}.rollouts"


def _in_cache(folder: Path) -> Path:
    digest = hashlib.blake2b(os.fsencode(folder), digest_size=6).hexdigest()
    return platformdirs.user_cache_path("rolloutstore") / f"{folder.name}-{digest}.rollouts"


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Lets one process make `path` while the others wait. Yields whether it can be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f".{path.name}.lock"))
    except OSError:
        lock = None
    if lock is None:
        yield False
        return
    with closing(lock):
        lock.acquire()
        yield os.access(path if path.exists() else path.parent, os.W_OK)


def _listing(lister: Lister) -> tuple[Listing, bool]:
    """The folder's parts, and whether the store has all of them. It only reads, so the store may be read-only."""
    manifest, journals = earlier_runs(lister.destination)
    if not journals or manifest is None:
        return lister(Recipe()), False
    journal, *others = journals
    if others or journal.prefix or replace(journal.recipe.options, codec="auto") not in (Options(), Options(bgr=[])):
        raise PathExistsError(f"{str(lister.destination)!r} was converted with options, or has other sources.")
    listing = list_again(lister, journal, journal.recipe)

    def is_stored(part: Part) -> bool:
        entry = journal.entries.get(part.name)
        return entry is not None and entry.is_complete and entry.fingerprint == listing.source.fingerprint(part)

    return listing, bool((manifest.conversion or {}).get("finished")) and all(map(is_stored, listing.parts))
