"""Kinds of file. Each container turns a file into dicts, lists and arrays, and none runs code from it."""

import re
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from rolloutstore.errors import UnsupportedFormatError
from rolloutstore.ingest.protocol import Container, FileFormat, FolderFormat
from rolloutstore.ingest.recipe import Spelling
from rolloutstore.ingest.source import BUILT_IN, GROUP

from . import arrow, bags, hdf5, numpy, pickles, text, zarr
from .streams import also_compressed, open_decompressed

_NUMPY = Container(read=numpy.read, suffixes=(*also_compressed(".npy"), ".npz"))
HDF5 = Container(read=hdf5.read, suffixes=(".h5", ".hdf5", ".hdf", ".he5"))
PICKLE = Container(read=pickles.read, suffixes=pickles.SUFFIXES)
MATLAB = Container(read=hdf5.read_matlab, suffixes=(".mat",))
TEXT = Container(
    read=lambda path: text.read(path, Spelling()),
    suffixes=(*text.JSON_SUFFIXES, *text.TABLE_SUFFIXES, *text.WORDS_SUFFIXES),
)
BAG = Container(read=lambda path: bags.Bag((path,)), suffixes=bags.SUFFIXES)
_BUILT_IN = (
    _NUMPY,
    HDF5,
    PICKLE,
    MATLAB,
    TEXT,
    BAG,
    Container(read=arrow.read_parquet, suffixes=(".parquet", ".pq")),
    Container(read=arrow.read_arrow, suffixes=(".arrow", ".feather")),
    Container(read=zarr.read, suffixes=(".zarr.zip",), markers=zarr.MARKERS),
)
_FIRST_BYTES = (
    (re.compile(rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*?\.npy", re.DOTALL), _NUMPY),
    (re.compile(rb"\x89HDF\r\n"), HDF5),
    (re.compile(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]*?data\.pkl", re.DOTALL), PICKLE),
)


@cache
def plug_ins() -> list[Any]:
    """The containers and named formats that other packages add."""
    found = []
    for point in sorted(entry_points(group=GROUP), key=lambda point: point.name):
        if point.name == BUILT_IN or point.module.startswith(GROUP):
            continue
        what = f"The converter {point.name!r} ({point.value})"
        try:
            found.append(point.load())
        except Exception as error:
            raise UnsupportedFormatError(f"{what} failed to load: {error!r}. Fix or uninstall it.") from error
        if not isinstance(found[-1], Container | FileFormat | FolderFormat):
            raise UnsupportedFormatError(f"{what} must be a Container, FileFormat or FolderFormat.")
    return found


@cache
def _containers() -> list[Container]:
    """Another package's come first, so that they win a suffix."""
    return [*(each for each in plug_ins() if isinstance(each, Container)), *_BUILT_IN]


@cache
def _suffixes() -> list[tuple[str, Container]]:
    pairs = [(suffix.lower(), each) for each in _containers() for suffix in each.suffixes]
    return sorted(pairs, key=lambda pair: -len(pair[0]))


def by_suffix(name: str) -> Container | None:
    """The container with the longest suffix that ends `name`."""
    name = name.lower()
    return next((each for suffix, each in _suffixes() if name.endswith(suffix)), None)


def of_folder(folder: Path) -> Container | None:
    return next((each for each in _containers() if any((folder / name).is_file() for name in each.markers)), None)


def container_of(path: Path) -> Container | None:
    """By its suffix, or else by its first bytes."""
    if path.is_dir():
        return of_folder(path)
    if found := by_suffix(path.name):
        return found
    with open_decompressed(path) as file:
        start = file.read(512)
    found = next((container for pattern, container in _FIRST_BYTES if pattern.match(start)), None)
    return found or (TEXT if text.is_text(start) else None)
