"""Which state a copy of a store is in, and whether bringing it up to another one loses nothing."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rolloutstore.errors import CorruptStoreError, PathExistsError
from rolloutstore.format.damage import BadFileError, DamageError
from rolloutstore.format.files import Files
from rolloutstore.format.history import recorded_seal, seal_of
from rolloutstore.format.manifest import (
    MANIFEST,
    MANIFEST_COPY,
    MAX_MANIFEST_BYTES,
    Manifest,
    decode_manifest,
    naming_damage,
    read_manifest,
)
from rolloutstore.format.manifest_document import SEAL, parse_document


class State(NamedTuple):
    """What identifies a manifest."""

    uuid: str
    generation: int
    seal: bytes


class Version(NamedTuple):
    """A state, with as much as is known of its manifest."""

    state: State
    data: bytes = b""  # which is copied as it is
    manifest: Manifest | None = None


def latest_version(files: Files) -> Version:
    while True:
        data = read_if_there(files, MANIFEST) or b""
        try:
            manifest = decode_manifest(files, MANIFEST, data)
            return Version(State(manifest.uuid, manifest.generation, seal_of(data)), data, manifest)
        except DamageError:
            read_manifest(files)  # raises why, unless the fault has passed


def salvaged_version(files: Files) -> Version | None:
    """Of a store whose manifest or pages may be damaged. None if there is no store."""
    is_store = False
    for name in (MANIFEST, MANIFEST_COPY):
        data = read_if_there(files, name) or b""
        is_store |= data.startswith(SEAL[:10])
        with suppress(DamageError), naming_damage(files, name):
            document, manifest = parse_document(data), None
            with suppress(DamageError):
                manifest = decode_manifest(files, name, data, salvage=True)
            return Version(State(document.uuid, document.generation, seal_of(data)), data, manifest)
    if is_store:
        raise CorruptStoreError(
            f"Both copies of the manifest of {files.describe()!r} are damaged, so it is unknown whether that store has "
            "changes that would be lost. Copy to a new place."
        )
    return None


def read_if_there(files: Files, name: str) -> bytes | None:
    try:
        return files.read(name, MAX_MANIFEST_BYTES)
    except BadFileError:
        return None


def check_ancestor(old: Version, new: Version, history: bytes, places: tuple[str, str]) -> None:
    """`history` is the newer one's. `places` has the older one's first."""
    there, here = map(repr, places)
    (uuid, generation, seal), now = old.state, new.state
    if uuid != now.uuid:
        raise PathExistsError(f"{there} holds another store than {here}, and is never overwritten. Choose a new place.")
    if generation > now.generation:
        raise PathExistsError(
            f"{there} has changes that {here} lacks: they are at generations {generation} and {now.generation}. "
            "Copy in the other direction, or to a new place."
        )
    recorded = now.seal if generation == now.generation else recorded_seal(history, generation)
    if recorded is None:
        if not (old.manifest and new.manifest and _only_appends(old.manifest, new.manifest)):
            raise PathExistsError(
                f"The history of {here} has no record of generation {generation}, which {there} is at, so they "
                "may have diverged. Copy to a new place."
            )
    elif recorded != seal:
        raise PathExistsError(
            f"{there} and {here} have diverged: one was copied or restored, and each then went on differently. "
            "Copy to a new place. `rolloutstore merge` joins the episodes of two stores."
        )


def is_ancestor(old: Version, new: Version, history: bytes) -> bool:
    try:
        check_ancestor(old, new, history, ("", ""))
    except PathExistsError:
        return False
    return True


def _only_appends(old: Manifest, new: Manifest) -> bool:
    start = replace(new, generation=old.generation, next_id=old.next_id, segments=new.segments[: len(old.segments)])
    return start == old
