"""A folder's store, kept up to date for callers that name no destination."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolloutstore.errors import PathExistsError, SourceError, StorageError
from rolloutstore.ingest.convert import convert
from rolloutstore.ingest.destination import earlier_run
from rolloutstore.ingest.names import natural_key
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.plan import episode_name
from rolloutstore.ingest.registry import list_source
from rolloutstore.ingest.survey import stamp_of
from rolloutstore.store.store import Store, open_store

# A record lock belongs to a process, so this shuts out its other threads.
_mutex = threading.Lock()


def converted(folder: Path) -> Store:
    """The episodes of the files that `folder` holds now, in natural order, whenever each was converted."""
    source, listing = list_source(folder, _beside(folder), Options())
    stamps = {unit.name: stamp_of(unit, source) for unit in listing.units}
    with _mutex:
        store = _first_usable(folder, stamps)
    ranks = {episode_name(name, ""): rank for rank, name in enumerate(sorted(stamps, key=natural_key))}
    # An episode's source is its file, and then `#label` if that holds several.
    found = [_rank(name, ranks) for name in store.episodes["source"].to_pylist()]
    return store[[position for rank, position in sorted((r, p) for p, r in enumerate(found) if r is not None)]]


def _rank(name: str, ranks: dict[str, int]) -> int | None:
    while name and name not in ranks:
        name = name.rpartition("#")[0]
    return ranks.get(name)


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
                    store: Store = convert(folder, path)
                    return store
                causes.append(f"{str(path)!r} is not writable.")
            except PathExistsError as error:
                causes.append(str(error))
            except SourceError as error:
                raise SourceError(
                    f"{error}\nTo set options, run `rolloutstore convert` yourself and pass the store as root."
                ) from error
    raise StorageError(
        f"There is no place for the store of {str(folder)!r}. {' '.join(causes)} Set XDG_CACHE_HOME to a writable "
        "folder, or run `rolloutstore convert` yourself and pass the store as root."
    )


def _beside(folder: Path) -> Path:
    return folder.parent / f"{folder.name}.rollouts"


def _in_cache(folder: Path) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    digest = hashlib.blake2b(os.fsencode(folder), digest_size=6).hexdigest()
    return cache / "rolloutstore" / f"{folder.name}-{digest}.rollouts"


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Lets one process convert while the others wait. Yields whether the store can be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path.with_name(f".{path.name}.lock"), os.O_RDWR | os.O_CREAT, 0o666)
    except OSError:
        descriptor = None
    if descriptor is None:
        yield False
        return
    try:
        os.lockf(descriptor, os.F_LOCK, 0)
        yield os.access(path if path.exists() else path.parent, os.W_OK)
    finally:
        os.close(descriptor)


def _is_current(folder: Path, path: Path, stamps: dict[str, str]) -> bool:
    """Reads only, so that it also serves a store that cannot be written."""
    manifest, journal = earlier_run(path, folder, Options())
    if manifest is None or manifest.conversion is None or not manifest.conversion["finished"]:
        return False
    known = {name: entry for name, entry in journal.entries.items() if name in stamps}
    if any(entry.stamp != stamps[name] or not entry.is_complete for name, entry in known.items()):
        return False
    # A file that the store does not know may be one that holds no episodes.
    return len(known) == len(stamps) or not convert(folder, path, dry_run=True, progress=False).episodes
