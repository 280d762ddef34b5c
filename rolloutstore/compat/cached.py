"""A folder's store, kept up to date for callers that name no destination."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from rolloutstore.api import Store, open_store
from rolloutstore.errors import PathExistsError, SourceError, StorageError, UnsupportedFormatError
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


def converted(folder: Path) -> Store:
    """The episodes of the files that `folder` holds now, in natural order, whenever each was converted."""
    causes = []
    for place in (_beside, _in_cache):
        path = place(folder)
        with _locked(path) as writable, ExitStack() as cleanup:
            try:
                lister = Lister(folder, path, cleanup)
                listing, is_current = _listing(lister)
                if is_current:
                    return _in_order(open_store(path), listing)
                if writable:
                    print(f"Converting {str(folder)!r} into {str(path)!r}. Later runs reuse it.", flush=True)
                    options: dict[str, Any] = {} if earlier_runs(path)[1] else {"codec": _codec(listing)}
                    store = convert(folder, path, **options)
                    return _in_order(store, listing)
                causes.append(f"{str(path)!r} is not writable.")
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
def _locked(path: Path) -> Iterator[bool]:
    """Lets one process convert while the others wait. Yields whether the store can be written."""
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
