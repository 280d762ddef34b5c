"""The checksums of a store's earlier manifests, which tell a copy that is behind from one that has diverged.

Nothing else reads them, so they are not synced: a lost one only makes `push` and `pull` more cautious.
"""

from contextlib import suppress
from pathlib import Path

from rolloutstore.format.manifest import MANIFEST
from rolloutstore.format.manifest_document import CHECKSUM_HEADER

HISTORY = "history"
_DIGITS = 8
_CHECKSUM_AT = CHECKSUM_HEADER.index(b"%s")


def checksum_of(manifest: bytes) -> bytes:
    return manifest[_CHECKSUM_AT : _CHECKSUM_AT + _DIGITS]


def record_checksum(root: Path, generation: int) -> None:
    """Notes the manifest of this generation, just before it is replaced. The caller holds the store's lock."""
    path = root / HISTORY
    with suppress(OSError), (root / MANIFEST).open("rb") as manifest:
        checksum = checksum_of(manifest.read(_CHECKSUM_AT + _DIGITS))
        # A link may be shared with a backup, which keeps its own history.
        if path.exists() and (path.is_symlink() or path.stat().st_nlink > 1):
            known = path.read_bytes()
            path.unlink()
            path.write_bytes(known)
        with path.open("r+b" if path.exists() else "wb") as file:
            file.seek(_DIGITS * generation)
            file.write(checksum)
            file.truncate()


def recorded_checksum(history: bytes, generation: int) -> bytes | None:
    checksum = history[_DIGITS * generation :][:_DIGITS]
    return checksum if len(checksum) == _DIGITS and checksum.isalnum() else None
