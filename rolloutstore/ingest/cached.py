"""A folder's store, kept up to date for callers that name no destination."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import platformdirs

from rolloutstore.api import Store, open_store
from rolloutstore.errors import PathExistsError, SourceError, StorageError, UnsupportedFormatError
from rolloutstore.ingest.convert import convert
from rolloutstore.ingest.destination import earlier_runs
from rolloutstore.ingest.journal import episode_name, unit_name
from rolloutstore.ingest.names import natural_key
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.ingest.registry import Lister
from rolloutstore.ingest.survey import read_unit, signature_of, stamp_of
from rolloutstore.kernel import backend
from rolloutstore.platform import FileLock


def converted(folder: Path) -> Store:
    """The episodes of the files that `folder` holds now, in natural order, whenever each was converted."""
    with ExitStack() as cleanup:
        source, listing = Lister(folder, _beside(folder), cleanup)(Recipe())
        stamps = {unit.name: stamp_of(unit, source) for unit in listing.units}
    store = _first_usable(folder, stamps)
    ranks = {episode_name("", name, ""): rank for rank, name in enumerate(sorted(stamps, key=natural_key))}
    found = [ranks.get(unit_name(name, ranks)) for name in store.episodes["source"].to_pylist()]
    return store[[position for rank, position in sorted((r, p) for p, r in enumerate(found) if r is not None)]]


def _first_usable(folder: Path, stamps: dict[str, str]) -> Store:
    causes = []
    for place in (_beside, _in_cache):
        path = place(folder)
        with _locked(path) as writable:
            try:
                if _is_current(folder, path, stamps):
                    return open_store(path)
                if writable:
                    print(f"Converting {str(folder)!r} into {str(path)!r}. Later runs reuse it.", flush=True)
                    store: Store = convert(folder, path, **_codec_option(folder, path))
                    return store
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


def _codec_option(folder: Path, path: Path) -> dict[str, Any]:
    """These datasets read few frames at a place, which `keyframe` does best. But video and JPEG stay as they are."""
    if earlier_runs(path)[1] or backend.native is None:
        return {}
    with ExitStack() as cleanup:
        source, listing = Lister(folder, path, cleanup)(Recipe())
        for unit in listing.units:
            with suppress(SourceError):  # the conversion reports it
                fields = signature_of(read_unit(unit, source)[0]).fields
                if any(found.encoding for found in fields):
                    return {}
                if not unit.incidental:
                    break
    return {"codec": "keyframe"}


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


def _is_current(folder: Path, path: Path, stamps: dict[str, str]) -> bool:
    """Reads only, so that it also serves a store that cannot be written."""
    manifest, journals = earlier_runs(path)
    if len(journals) > 1 or any(
        journal.prefix or replace(journal.recipe.options, codec="auto") != Options() for journal in journals
    ):
        raise PathExistsError(f"{str(path)!r} was converted with options, or has other sources.")
    if not journals or manifest is None or not (manifest.conversion or {}).get("finished"):
        return False
    (journal,) = journals
    known = {name: entry for name, entry in journal.entries.items() if name in stamps}
    if any(entry.stamp != stamps[name] or not entry.is_complete for name, entry in known.items()):
        return False
    # A file that the store does not know may be one that holds no episodes.
    return len(known) == len(stamps) or not convert(folder, path, dry_run=True, progress=False).episodes
