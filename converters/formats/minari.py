"""Minari's datasets, in HDF5, Arrow or Parquet. `metadata.json` has the spaces, and becomes the store's attributes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.ingest.protocol import Attribute, FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.recipe import Layout
from rolloutstore.ingest.rows import ARRAYS, LazyRows, mapped, span

from ..containers.arrow import field_shapes
from ..read.nesting import episodes_in
from ..read.reading import Reading
from ..read.stated import whole_episode
from ..read.table import share_out
from ..read.values import flatten
from . import exported

_METADATA, _HDF5 = "metadata.json", "main_data.hdf5"


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    if _METADATA not in names or b'"observation_space"' not in (folder / _METADATA).read_bytes():
        return []
    if _HDF5 in names:
        return [Part(name=_HDF5, files=(_HDF5, _METADATA))]
    parts = []
    for name in filter(str.isdigit, names):
        files = tuple(f"{name}/{path.name}" for path in sorted((folder / name).iterdir()))
        if tables := [file for file in files if file.endswith((".arrow", ".parquet")) and "/." not in file]:
            parts.append(Part(name=name, files=(*files, _METADATA), detail=tables[0]))
    return parts


def episodes(folder: Path, part: Part, reading: Reading) -> list[SourceEpisode]:
    if part.detail is None:
        return _from_hdf5(folder, reading)
    described, columns = reading.load(folder / _METADATA), reading.load(folder / part.detail)
    reading.attrs |= {key: value for key, value in described.items() if not key.startswith(("total_", "dataset_size"))}
    steps = len(columns["rewards"]) - 1  # all but the observations and infos are padded with a row
    content = {name: columns[name][:steps] for name in ("rewards", "terminations", "truncations")}
    content["observations"] = _shaped(columns["observations"], json.loads(described["observation_space"]), steps + 1)
    content["actions"] = _shaped(columns["actions"], json.loads(described["action_space"]), steps)
    table = flatten(content | {"infos": columns.get("infos")}, reading)
    for key, shape in field_shapes(folder / part.detail).items():
        if isinstance(rows := table.get(key), ARRAYS):
            table[key] = _reshaped(rows, shape)
    if (own := folder / part.name / _METADATA).is_file():
        table |= flatten(Attribute(reading.load(own)), reading)
    return [whole_episode(table, reading)]


def _from_hdf5(folder: Path, reading: Reading) -> list[SourceEpisode]:
    content = reading.load(folder / _HDF5)
    if exported.recognises(content):
        return exported.episodes(content, reading)
    found = episodes_in(content, Layout(keys={"episode_#": "episodes"}), reading)
    share_out(flatten(Attribute(reading.load(folder / _METADATA)), reading), found, reading, is_whole_file=True)
    return found


def _shaped(column: Any, space: dict[str, Any], rows: int) -> Any:
    """Arrow has each row of a space flat. Images may be JPEG files instead."""
    if space["type"] in ("Dict", "Tuple"):
        parts = space["subspaces"].items() if space["type"] == "Dict" else enumerate(space["subspaces"])
        prefix = "" if space["type"] == "Dict" else "_index_"  # as in HDF5
        return {f"{prefix}{name}": _shaped(column[str(name)], subspace, rows) for name, subspace in parts}
    if not isinstance(column, ARRAYS):
        return column[:rows]
    shapes = {"Box": space.get("shape"), "MultiBinary": space.get("n"), "MultiDiscrete": np.shape(space.get("nvec", 0))}
    return _reshaped(span(column, 0, rows), np.ravel(shapes.get(space["type"], column.shape[1:])).tolist())


def _reshaped(rows: Any, shape: Sequence[int]) -> LazyRows:
    return mapped(rows, lambda block: block.reshape(len(block), *map(int, shape)))


FORMAT = FolderFormat(name="minari", find=find, episodes=episodes)
