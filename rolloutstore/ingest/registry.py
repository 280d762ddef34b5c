"""Finds the installed converters, and with them the units of a source."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from rolloutstore.errors import ArgumentError, PathNotFoundError, SourceError, UnsupportedFormatError
from rolloutstore.ingest.protocol import READ_HINT, Container, FileFormat, FolderFormat, is_store
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.ingest.source import Converters, Layout, Listing, Source, TextContainer
from rolloutstore.urls import is_url, place_of

GROUP = "rolloutstore.converters"


@cache
def installed() -> Converters:
    # The built-in ones come first, so that another package's converter wins a suffix from them.
    points = sorted(entry_points(group=GROUP), key=lambda point: (not point.module.startswith(GROUP), point.name))
    layouts, containers, formats = [], [], []
    for point in points:
        try:
            loaded = point.load()
        except Exception as error:
            raise UnsupportedFormatError(
                f"The converter {point.name!r} ({point.value}) failed to load: {error!r}. Fix or uninstall it."
            ) from error
        if isinstance(loaded, Container | TextContainer):
            containers.append(loaded)
        elif isinstance(loaded, FileFormat | FolderFormat):
            formats.append(loaded)
        elif isinstance(loaded, Layout):
            layouts.append(loaded)
        else:
            raise UnsupportedFormatError(
                f"The converter {point.name!r} ({point.value}) must be a Container, FileFormat or FolderFormat."
            )
    if not layouts:
        raise UnsupportedFormatError("No converters are registered. Install rolloutstore with pip to register them.")
    return Converters(layouts[0], tuple(containers), (*formats, *layouts[0].formats))


def source_path(src: str | os.PathLike[str]) -> Path:
    """Absolute, with links kept: the name of a link tells the format."""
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
    """Lists the source at `path` under any recipe. What it unpacks lasts until `cleanup` closes."""

    path: Path
    destination: Path
    cleanup: ExitStack
    read: Callable[[Path], Any] | None = None
    shared_folder: Path | None = None  # where to unpack for workers on other machines

    def __call__(self, recipe: Recipe) -> tuple[Source, Listing]:
        path, source = self.path, Source(self.path, recipe, installed, self.read)
        if not path.is_dir() or (source.folder_container(path) and not recipe.options.files):
            source = replace(source, root=path.parent)
            if self.destination.is_relative_to(path.resolve()):
                raise ArgumentError(
                    f"{self.destination} lies inside the source's own files. Choose a destination outside {path}."
                )
        listing = installed().layout.find(source, path, self.destination, self._scratch)
        if not listing.units:
            found = sorted(listing.ignored, key=lambda name: -listing.ignored[name])
            only = f", only {', '.join(found[:3])}{', ...' if len(found) > 3 else ''}" if found else ""
            if recipe.options.files:
                raise SourceError(f"{path} has nothing to convert that fits `files`, {recipe.options.files}{only}.")
            raise SourceError(f"{path} holds nothing to convert{only}. docs/sources.md lists what is.\n{READ_HINT}")
        return source, listing

    def _scratch(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix=".unpacked-", dir=self.shared_folder, ignore_cleanup_errors=True)
        return Path(self.cleanup.enter_context(folder))
