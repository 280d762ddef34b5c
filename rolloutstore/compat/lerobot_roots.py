"""Opens what LeRobot's `root` may name: a store, a LeRobot folder, or a TOML file that mixes those."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.request import url2pathname

import msgspec
import numpy as np

from rolloutstore.api import Store, open_store
from rolloutstore.compat.cached import converted
from rolloutstore.errors import ArgumentError, PathNotFoundError, unknown_column
from rolloutstore.format.schema import following_renames
from rolloutstore.ingest.protocol import is_store
from rolloutstore.robots.mixture import MixedView
from rolloutstore.robots.recorded import INFO, attrs_of
from rolloutstore.robots.relative import RelativeActions
from rolloutstore.robots.view import StoreView, View
from rolloutstore.store.store import snapshot_of
from rolloutstore.urls import is_url, place_of

Root = str | os.PathLike[str] | Store
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e100)]


class _Source(msgspec.Struct, forbid_unknown_fields=True):
    root: str
    weight: _Positive | None = None
    rename: dict[str, str] = {}
    drop: list[str] = []


class _Mixture(msgspec.Struct, forbid_unknown_fields=True):
    source: Annotated[list[_Source], msgspec.Meta(min_length=1)]
    fps: _Positive | None = None
    relative_actions: RelativeActions | None = None


def open_view(root: Root, storage_options: Mapping[str, Any] | None = None) -> View:
    place = root if isinstance(root, Store) else _place(root, Path())
    if isinstance(place, Path) and place.suffix.lower() == ".toml" and place.is_file():
        return _mixture(place, storage_options)
    store, folder_attrs = (place, None) if isinstance(place, Store) else _open(place, storage_options)
    return StoreView(store, store.schema, folder_attrs=folder_attrs)


def _place(root: str | os.PathLike[str], start: Path) -> Path | str:
    """A relative path that does not exist is a repo_id, which LeRobot keeps under HF_LEROBOT_HOME."""
    given = re.sub(r"^file://(localhost(?=/))?", "", os.fspath(root), flags=re.IGNORECASE)
    if is_url(given):
        return root if isinstance(root, str) else given
    # A path may have been put behind file:// as it is, or have been escaped as by Path.as_uri().
    names = [given] if given == os.fspath(root) else [given, url2pathname(given)]
    hub = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    home = Path(os.environ.get("HF_LEROBOT_HOME") or Path(hub, "lerobot")).expanduser()
    paths = dict.fromkeys((folder / Path(name).expanduser()).resolve() for folder in (start, home) for name in names)
    for path in filter(Path.exists, paths):
        return path
    raise PathNotFoundError(
        f"There is no store, LeRobot folder or TOML file at {' or '.join(repr(str(path)) for path in paths)}. "
        "Nothing is downloaded: fetch the dataset first."
    )


def _open(place: Path | str, storage_options: Mapping[str, Any] | None) -> tuple[Store, dict[str, Any] | None]:
    """The store, and what its LeRobot folder says now, if that is the root."""
    if isinstance(place, str):
        return open_store(place, storage_options=storage_options), None
    if is_store(place):
        return open_store(place), None
    if not (place / INFO).is_file():
        raise PathNotFoundError(
            f"root must be a store, a LeRobot folder or a TOML file, and {str(place)!r} has no {INFO}. Nothing is "
            "downloaded. Other data needs `rolloutstore convert` first."
        )
    store, attrs = converted(place, may_replace=True), attrs_of(place, json.loads((place / INFO).read_bytes()))
    for names in snapshot_of(store).schema.renames:
        attrs = following_renames(attrs, names)
    return store, attrs


def _mixture(path: Path, storage_options: Mapping[str, Any] | None) -> View:
    try:
        mixture = msgspec.toml.decode(path.read_text("utf-8-sig"), type=_Mixture)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ArgumentError(
            f"{path}: {error}. A mixture has a [[source]] table for each dataset, with `root` and perhaps `weight`, "
            "`rename` and `drop`. Put a name with dots in quotes. `fps = 30` and "
            "`relative_actions = { chunk_size = 50 }` go above the first table."
        ) from None
    weights = [source.weight for source in mixture.source if source.weight is not None]
    if 0 < len(weights) < len(mixture.source):
        raise ArgumentError(f"{path}: give every source a weight, or none, so that each frame counts once.")
    views, places = {}, [_place(source.root, path.parent) for source in mixture.source]
    for number, (source, place) in enumerate(zip(mixture.source, places, strict=True)):
        name = f"source {number + 1} ({place_of(place).name})"
        if place in places[:number]:
            raise ArgumentError(f"{path}: {name} is listed twice. List it once, with the sum of the weights.")
        views[name] = _source_view(source, *_open(place, storage_options), mixture.fps)
    view = MixedView(views, np.array(weights) if weights else None)
    view.set_relative_actions(mixture.relative_actions)
    return view


def _source_view(source: _Source, store: Store, attrs: Mapping[str, Any] | None, fps: float | None) -> StoreView:
    """`drop` and `rename` take a column's name in the store or in LeRobot."""
    columns = StoreView(store, store.schema, folder_attrs=attrs).columns | {name: [name] for name in store.schema}
    for name in (name for name in (*source.drop, *source.rename) if name not in columns):
        raise unknown_column(name, columns, "feature")
    dropped = {name for key in source.drop for name in columns[key]}
    rename = {name: new for old, new in source.rename.items() for name in columns[old]}
    names = [name for name in store.schema if name not in dropped]
    return StoreView(store, names, fps=fps, rename=rename, folder_attrs=attrs)
