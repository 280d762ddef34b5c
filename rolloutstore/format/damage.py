"""How damage is reported: first by what reads a file, then by what knows which episodes it holds."""

from rolloutstore.errors import CorruptStoreError


class BadFileError(Exception):
    """A file is not what the manifest says. The message is the cause alone, such as "it fails its checksum"."""


class DamageError(CorruptStoreError):
    """What users see. `file` is counted from the store's root."""

    file = cause = ""


def damage_error(where: str, file: str, cause: object, holds: str = "") -> DamageError:
    subject = f"{where!r}, which holds {holds}," if holds else repr(where)
    error = DamageError(
        f"{subject} is damaged: {cause}. Restore it with `rolloutstore pull` from a copy, or run `rolloutstore verify --repair`."
    )
    error.file, error.cause = file, str(cause)
    return error
