"""Finds the installed converters, and with them the units of a source."""

import os
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from rolloutstore.errors import PathNotFoundError, SourceError, UnsupportedFormatError
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import Container, Layout, Listing, Source, is_store

GROUP = "rolloutstore.converters"


@cache
def _installed() -> tuple[Layout, tuple[Container, ...]]:
    # The built-in ones come first, so that another package's converter wins a suffix from them.
    points = sorted(entry_points(group=GROUP), key=lambda point: (not point.module.startswith(GROUP), point.name))
    layouts, containers = [], []
    for point in points:
        try:
            loaded = point.load()
        except Exception as error:
            raise UnsupportedFormatError(
                f"The converter {point.name!r} ({point.value}) failed to load: {error!r}. Fix or uninstall it."
            ) from error
        if isinstance(loaded, Container):
            containers.append(loaded)
        elif isinstance(loaded, Layout):
            layouts.append(loaded)
        else:
            raise UnsupportedFormatError(f"The converter {point.name!r} ({point.value}) must be a Container.")
    if not layouts:
        raise UnsupportedFormatError("No converters are registered. Install rolloutstore with pip to register them.")
    return layouts[0], tuple(containers)


def _containers() -> tuple[Container, ...]:
    return _installed()[1]


def source_path(src: str | os.PathLike[str]) -> Path:
    """Absolute, with links kept: the name of a link tells the format."""
    path = Path(os.path.abspath(Path(src).expanduser()))
    if not path.exists():
        raise PathNotFoundError(f"There is no source at {str(path)!r}. Check the path.")
    if is_store(path):
        raise SourceError(f"{path} is a store already. Open it with rs.open, or copy it with `rolloutstore merge`.")
    return path


def list_source(path: Path, destination: Path, options: Options) -> tuple[Source, Listing]:
    layout, _ = _installed()
    source = Source(path, options, _containers)
    if not path.is_dir() or source.folder_container(path):
        source = Source(path.parent, options, _containers)
    listing = layout.find(source, path, destination)
    if not listing.units:
        examples = f", only {', '.join(listing.ignored[:3])}{', ...' * (len(listing.ignored) > 3)}"
        raise SourceError(
            f"{path} holds nothing to convert{examples if listing.ignored else ''}. A source has npz, npy, pickle, "
            "torch, HDF5, Zarr, Parquet, CSV or JSON files, numbered images or GIFs."
        )
    return source, listing
