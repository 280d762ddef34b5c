"""What a converter is. `Container` is public: it is all that a new file format needs.

A container turns a file into a tree of dicts, lists, arrays and scalars. The layout groups a folder's files
into units and cuts each unit's tree into episodes. The rest of `ingest` writes them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rolloutstore.errors import SourceError
from rolloutstore.format.manifest import LOCK, MANIFEST
from rolloutstore.ingest.names import find_roles
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.rows import Array, blaming

__all__ = ["Container"]

EXPORT_KEY = "rolloutstore"  # under which an export describes itself


@dataclass(frozen=True, kw_only=True)
class Container:
    """A file format, registered under the entry-point group `rolloutstore.converters`.

    `read(path)` returns the file's content as dicts, lists, NumPy arrays, numbers and text. It is called for
    files whose name ends in one of `suffixes`, and for folders that hold a file named in `markers`.
    """

    read: Callable[[Path], Any]
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Unstorable:
    """Stands where a value cannot be stored, so that the report can list it."""

    reason: str


@dataclass(frozen=True)
class Attribute:
    """A value that describes its episode as a whole, whatever its shape."""

    value: Any


Value = Array | Attribute | Unstorable


@dataclass
class SourceEpisode:
    """An episode under the source's own names.

    Which values are step columns is settled later, over all episodes: a vector of three in an episode of
    three steps looks like one.
    """

    length: int
    values: dict[str, Value]
    label: str = ""  # where it lies in a file of several
    history: dict[str, Array] = field(default_factory=dict)
    alignment: str | None = None


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / LOCK).exists()


class NotRolloutsError(SourceError):
    """A file is sound but holds no episodes. Beside files that do, it is only listed."""


@dataclass(frozen=True)
class Source:
    """The folder that names are relative to, and how to read what is in it."""

    root: Path
    options: Options
    containers: Callable[[], tuple[Container, ...]]  # a function, so that each worker loads its own

    def container_for(self, name: str) -> Container | None:
        """The container with the longest suffix that ends `name`; the last registered wins a tie."""
        folded = name.lower()
        matches = [
            (len(suffix), position)
            for position, container in enumerate(self.containers())
            for suffix in container.suffixes
            if folded.endswith(suffix.lower())
        ]
        return self.containers()[max(matches)[1]] if matches else None

    def folder_container(self, folder: Path) -> Container | None:
        marked = (c for c in self.containers() if any((folder / marker).is_file() for marker in c.markers))
        return next(marked, None)

    def load(self, path: Path) -> Any:
        with blaming(path):
            container = self.folder_container(path) if path.is_dir() else self.container_for(path.name)
            if container is None:
                raise SourceError("no converter reads this kind of file.")
            if path.stat().st_size == 0 and not path.is_dir():
                raise SourceError("the file is empty (0 bytes).")
            return container.read(path)


@dataclass
class Reading:
    """One pass over one unit, which collects what the report should say about it."""

    source: Source
    guesses: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)
    described: dict[str, Array] = field(default_factory=dict)  # the attributes of a whole file of episodes
    attrs: dict[str, Any] = field(default_factory=dict)  # the same, where they are JSON already
    used: set[str] = field(default_factory=set)  # the loose frames that found rows
    pictures: bool = False  # whether `resize` or `gray` found a column

    @property
    def options(self) -> Options:
        return self.source.options

    def guess(self, text: str) -> None:
        self.guesses[text] = None

    def leave_out(self, what: str, why: str) -> None:
        self.left_out[f"{what}: {why}"] = None

    @contextmanager
    def describing(self) -> Iterator[dict[str, Array]]:
        """Collects the attributes of one part of a file, which are not those of the whole store."""
        outer, self.described = self.described, {}
        try:
            yield self.described
        finally:
            self.described = outer

    def roles(self, values: Mapping[str, Any]) -> dict[str, str]:
        """The usual meaning of each key that has one, among those that could be step columns."""
        keys = [
            key
            for key, value in values.items()
            if key not in self.options.per_episode
            and not isinstance(value, Attribute)
            and getattr(value, "shape", None) != ()
        ]
        return find_roles(keys, self.options.rename)


class Unit(Protocol):
    """Files that are read together. It pickles small, to travel to a worker."""

    @property
    def name(self) -> str: ...

    @property
    def incidental(self) -> bool:
        """Whether it is of a kind that often just lies beside the data, as logs and plots do."""

    def files(self, source: Source) -> list[Path]: ...

    def episodes(self, reading: Reading) -> list[SourceEpisode]: ...


@dataclass
class Listing:
    """A source's units in natural order, and what else is there."""

    units: Sequence[Unit]
    size: int
    guesses: list[str]
    ignored: list[str]
    loose: list[str]  # frames that belong to no unit until its rows name them


@dataclass(frozen=True)
class Layout:
    """Finds the units under a path, passing over the folder given last (the destination)."""

    find: Callable[[Source, Path, Path], Listing]
