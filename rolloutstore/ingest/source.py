"""A source as the run sees it: its parts, and the reader in `converters/` that finds and reads them."""

import hashlib
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rolloutstore.errors import PathNotFoundError, SourceError, UnsupportedFormatError
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import Part, SourceEpisode, is_store
from rolloutstore.ingest.recipe import Layout, Recipe
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.rows import blaming
from rolloutstore.urls import is_url, place_of

GROUP, BUILT_IN = "rolloutstore.converters", "rolloutstore"


@dataclass(frozen=True)
class Source:
    """Where a source's files are, and how to read them. It pickles small, to travel to the workers."""

    root: Path  # the names of files and parts are relative to this folder
    recipe: Recipe
    read: Callable[[Path], Any] | None = None  # the user's function
    elsewhere: Mapping[str, Path] = field(default_factory=dict)  # unpacked archives and `frames`, by their names
    is_one_file: bool = False  # then `root` is only the folder that it is in
    run: str = field(default_factory=lambda: uuid.uuid4().hex)  # what a worker has cached is good for one run

    @property
    def options(self) -> Options:
        return self.recipe.options

    def path_of(self, name: str) -> Path:
        folder = name if self.elsewhere else ""
        while folder and folder not in self.elsewhere:
            folder = folder.rpartition("/")[0]
        return self.elsewhere[folder] / name[len(folder) + 1 :] if folder else self.root / name

    def place(self, name: str, label: str = "") -> str:
        """How a message names a part, or an episode of it."""
        return f"{self.root / name}, episode {label}" if label else str(self.root / name)

    def fingerprint(self, part: Part) -> str:
        """Changes when one of the part's files does. It reads none of them, so it also changes when they are copied."""
        digest = hashlib.blake2b(part.version.encode(), digest_size=8)
        for path in (file for name in part.files for file in files_under(self.path_of(name))):
            with blaming(path):
                status = path.stat()
            digest.update(f"{path.name!r} {status.st_size} {status.st_mtime_ns}\n".encode(errors="replace"))
        return digest.hexdigest()


def files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.rglob("*") if file.is_file() and not file.name.startswith((".DS_", "._")))


@dataclass
class Listing:
    source: Source  # its recipe now says which files are read together
    parts: list[Part]  # in natural order
    size: int
    notes: Notes
    rest: Any  # the files that are in no part, which `check_nothing_is_lost` accounts for


class Examined(NamedTuple):
    episodes: list[SourceEpisode]
    layout: Layout
    notes: Notes
    digests: list[bytes]  # of the episodes' numbers, which show copies


class SourceReader(Protocol):
    """The functions of `converters/reader.py`, which documents them."""

    def list_parts(self, source: Source, destination: Path, cleanup: ExitStack, scratch: Path | None) -> Listing: ...

    def guess_layouts(
        self, source: Source, samples: Sequence[tuple[Part, Layout]], known: Mapping[str, Layout]
    ) -> dict[str, Layout]: ...

    def examine(self, source: Source, part: Part, given: Layout, known: Mapping[str, Layout]) -> Examined: ...

    def read(self, source: Source, part: Part) -> list[SourceEpisode]: ...

    def check_nothing_is_lost(
        self, listing: Listing, lengths: Sequence[int], digests: Sequence[tuple[str, bytes]], notes: Notes
    ) -> list[str]: ...

    def forget_files(self) -> None: ...


@cache
def reader() -> SourceReader:
    for point in entry_points(group=GROUP, name=BUILT_IN):
        found: SourceReader = point.load()
        return found
    raise UnsupportedFormatError("The converters are not registered. Install rolloutstore with pip to register them.")


def source_path(src: str | os.PathLike[str]) -> Path:
    """Absolute, with links kept, since the name of a link tells the format."""
    if is_url(src):
        raise SourceError(f"{str(place_of(src))!r} is a URL. Convert a local copy, or open a store there with rs.open.")
    path = Path(os.path.abspath(Path(src).expanduser()))
    if not path.exists():
        raise PathNotFoundError(f"There is no source at {str(path)!r}. Check the path.")
    if is_store(path):
        raise SourceError(f"{path} is a store already. Open it with rs.open, or copy it with `rolloutstore merge`.")
    return path


@dataclass(frozen=True)
class Lister:
    """Lists the source at `path` under any recipe. What it unpacks and caches lasts until `cleanup` closes."""

    path: Path
    destination: Path
    cleanup: ExitStack
    read: Callable[[Path], Any] | None = None
    scratch: Path | None = None  # where to unpack, if workers on other machines must see it

    def __call__(self, recipe: Recipe) -> Listing:
        self.cleanup.callback(reader().forget_files)
        return reader().list_parts(Source(self.path, recipe, self.read), self.destination, self.cleanup, self.scratch)
