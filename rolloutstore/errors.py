"""Every error and warning of the package. Each error is also the fitting builtin."""

import difflib
import re
from collections.abc import Iterable


class RolloutStoreError(Exception):
    """The base of every error that rolloutstore raises on purpose.

    >>> try:
    ...     store = rs.open("car.rollouts")
    ... except rs.RolloutStoreError as error:
    ...     print(error)
    """

    in_shell: str | None = None  # the message with a command's flags in place of keyword arguments

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return str(self.args[0]) if len(self.args) == 1 else super().__str__()


class ArgumentError(RolloutStoreError, ValueError):
    """An argument is impossible, alone or for this data.

    >>> rs.Windows(store, length=0)
    Traceback (most recent call last):
    ArgumentError: ...
    """


class SchemaError(RolloutStoreError, ValueError):
    """Data does not fit the store's columns, or cannot be stored at all.

    >>> rs.Writer("car.rollouts").add({"action": [1, 2]})
    Traceback (most recent call last):
    SchemaError: ...
    """


class CastError(SchemaError, OverflowError):
    """A value does not fit the dtype that was asked for.

    >>> rs.Windows(store, fields=[rs.Field("action", dtype="uint8")])[0]
    Traceback (most recent call last):
    CastError: ...
    """


class UnknownColumnError(RolloutStoreError, KeyError):
    """No column has this name, or an episode lacks it.

    >>> store[0]["actions"]
    Traceback (most recent call last):
    UnknownColumnError: ...
    """


class OutOfRangeError(RolloutStoreError, IndexError):
    """A position is past the last episode, window or row.

    >>> store[99]
    Traceback (most recent call last):
    OutOfRangeError: ...
    """


class UnknownEpisodeError(RolloutStoreError, KeyError):
    """No episode has this id.

    >>> store.by_id(99)
    Traceback (most recent call last):
    UnknownEpisodeError: ...
    """


class StaleStoreError(RolloutStoreError, LookupError):
    """What a snapshot names has since been evicted, deleted, edited or dropped. Refresh it.

    >>> try:
    ...     rows = store[0]["action"][:]
    ... except rs.StaleStoreError:
    ...     store = store.refresh()
    """


class PathNotFoundError(RolloutStoreError, FileNotFoundError):
    """There is no store or source at this path.

    >>> rs.open("nowhere.rollouts")
    Traceback (most recent call last):
    PathNotFoundError: ...
    """


class PathExistsError(RolloutStoreError, FileExistsError):
    """The destination already holds something else.

    >>> store.save("car.rollouts")
    Traceback (most recent call last):
    PathExistsError: ...
    """


class UnsupportedFormatError(RolloutStoreError, ValueError):
    """The folder is not a store, or needs a newer rolloutstore.

    >>> rs.open("datasets")
    Traceback (most recent call last):
    UnsupportedFormatError: ...
    """


class CorruptStoreError(RolloutStoreError, OSError):
    """A file of the store is missing, cut off or fails its checksum.

    >>> try:
    ...     store.verify()
    ... except rs.CorruptStoreError:
    ...     rs.repair(store)
    """


class StorageError(RolloutStoreError, OSError):
    """The operating system refused a read or write: a full disk, a permission, an I/O fault.

    >>> try:
    ...     writer.commit()
    ... except rs.StorageError as error:
    ...     print(error)
    """


class SourceError(RolloutStoreError, ValueError):
    """A source of a conversion is unreadable, inconsistent or ambiguous.

    >>> try:
    ...     store = rs.convert("datasets/carracing", "new.rollouts", progress=False)
    ... except rs.SourceError as error:
    ...     print(error)
    """


class MissingExtraError(RolloutStoreError, ImportError):
    """An optional dependency is not installed.

    >>> try:
    ...     import rolloutstore.gym
    ... except rs.MissingExtraError as error:
    ...     print(error)
    """


class WaitTimeoutError(RolloutStoreError, TimeoutError):
    """The awaited data did not arrive in time.

    >>> rs.wait_for("car.rollouts", episodes=100, timeout=0)
    Traceback (most recent call last):
    WaitTimeoutError: ...
    """


class RolloutStoreWarning(UserWarning):
    """The base of every warning of the package.

    >>> import warnings
    >>> warnings.simplefilter("error", rs.RolloutStoreWarning)
    """


def unknown_column(name: object, known: Iterable[str], kind: str = "column") -> UnknownColumnError:
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    wanted = str(name).casefold()
    nearest = difflib.get_close_matches(wanted, by_folded, n=1) or [
        folded for folded in by_folded if folded and (folded in wanted or wanted in folded)
    ]
    hint = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    numbered = re.compile(re.escape(str(name).rstrip("*_./")) + r"[_./]?\d+")
    if len(parts := [part for part in names if numbered.fullmatch(part)]) > 1:
        hint = f" To make one vector of {parts[0]!r} to {parts[-1]!r}, stack them with add_columns."
    choices = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    return UnknownColumnError(f"There is no {kind} {name!r}.{hint} There are: {choices or 'none'}.")


def with_advice(kind: type[RolloutStoreError], cause: str, python: str, shell: str) -> RolloutStoreError:
    error = kind(f"{cause} {python}")
    error.in_shell = f"{cause} {shell}"
    return error


def missing_extra(purpose: str, extra: str) -> MissingExtraError:
    return MissingExtraError(
        f"{purpose} needs the {extra!r} extra. In the rolloutstore checkout, run: pip install '.[{extra}]'"
    )


def add_note(error: BaseException, note: str) -> None:
    """As `error.add_note`, which Python 3.10 lacks."""
    vars(error).setdefault("__notes__", []).append(note)
