"""A Minari dataset in its HDF5 form. Minari itself is not needed to write one."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SchemaError, missing_extra
from rolloutstore.exporting import Export
from rolloutstore.ingest.names import find_roles, with_head
from rolloutstore.ingest.protocol import EXPORT_KEY

from .description import Description

# The first that can hold frames as they are. Earlier ones would take them for JPEG files.
_MINARI_VERSION = "0.5.4"
_KEYS = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminations",
    "truncated": "truncations",
}
_STAND_INS = {
    "reward": "its rewards are 0",
    "terminated": "no episode terminates",
    "truncated": "an episode that does not terminate is truncated at its last step",
}


@dataclass(frozen=True)
class _Cut:
    """How a column fits Minari, where a step's action follows its observation and a last observation ends all."""

    key: str
    first: str | None = None  # where row 0 goes instead, if it precedes the first observation
    final: str | None = None  # where a final row goes that has no place
    filler: str | None = None  # the column whose last row stands in for the final observation


def write(export: Export, path: Path) -> None:
    try:
        import h5py
    except ImportError:
        raise missing_extra("Exporting to Minari", "hdf5") from None
    export.refuse_nul("HDF5's strings")
    for name in (name for name, column in export.columns.items() if column.is_ragged):
        raise SchemaError(
            f"{name!r} has rows of changing length, which Minari cannot hold. Name the other columns to export, "
            "or use npz, Parquet or Zarr."
        )
    roles = _roles(export)
    missing = [role for role in _STAND_INS if role not in roles.values()]
    description = Description(export, "groups", ["id", "total_steps", *(_KEYS[role] for role in missing)])
    cuts = _cuts(description, roles)
    description.place_values()
    _check_stand_ins(export, missing, cuts)
    shift = export.store.alignment == "action_first"
    (path / "data").mkdir(parents=True)
    with h5py.File(path / "data" / "main_data.hdf5", "x", track_order=True) as file:
        for position, length in enumerate(export.snapshot.lengths.tolist()):
            group = file.create_group(f"episode_{position}", track_order=True)
            group.attrs.update(id=position, total_steps=length - shift)
            _write_episode(group, position, cuts, description)
            group.require_group("infos")  # Minari cannot print an episode that lacks this group
            _write_stand_ins(group, missing, length - shift)
        file.attrs[EXPORT_KEY] = description.text()
    metadata = {
        "dataset_id": _dataset_id(export.destination),
        "total_episodes": len(export.store),
        "total_steps": export.store.num_steps - shift * len(export.store),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "minari_version": _MINARI_VERSION,
        "dataset_size": round((path / "data" / "main_data.hdf5").stat().st_size / 1e6, 1),
    }
    for role, entry in (("obs", "observation_space"), ("action", "action_space")):
        members = {cuts[name].key: name for name in roles if roles[name] == role}
        metadata[entry] = json.dumps(_space(export, _KEYS[role], members))
    (path / "data" / "metadata.json").write_text(json.dumps(metadata))
    export.hint(f"Load it with minari.MinariDataset({str(export.destination / 'data')!r}).")


def _check_stand_ins(export: Export, missing: list[str], cuts: dict[str, _Cut]) -> None:
    """Made-up rows would be trained on as if they were real, so the user must ask for them."""
    # Whether an episode was truncated follows from whether it terminated.
    lacks = [f"There is no {role!r} column, so {_STAND_INS[role]}." for role in missing if role != "truncated"]
    for name, cut in cuts.items():
        if cut.filler == name:
            lacks.append(f"{name!r} has no final observation, so each episode's last row stands there twice.")
    has_final_observation = any(export.columns[name].final for name in cuts if cuts[name].key.startswith(_KEYS["obs"]))
    if export.store.alignment is None and not has_final_observation:
        lacks.append("The store's alignment is unknown, so each action is taken to follow its row's observation.")
    if lacks and not export.stand_ins:
        raise SchemaError(
            f"Minari needs what this store lacks, and the export would have to make it up. {' '.join(lacks)} "
            "To accept that, pass stand_ins=True (--stand-ins). If a column has it under another name, such as "
            "'done', use rename_columns first."
        )
    for text in lacks:
        export.hint(text)


def _roles(export: Export) -> dict[str, str]:
    """The columns that have a place of their own in Minari. The rest are infos."""
    found = find_roles(export.columns, {})
    roles = {}
    for name, role in found.items():
        head, nested, _ = name.partition("/")
        if role in ("obs", "action"):
            fits = not (nested and head in found)  # a space is an array or a dict, never both
        else:
            fits = role in _STAND_INS and not nested and not export.columns[name].is_text
        if fits:
            roles[name] = role
    for role in ("obs", "action"):
        if role not in roles.values():
            raise SchemaError(
                f"A Minari dataset needs an {role!r} column, and there are only {list(export.columns)}. "
                f"Convert with --rename NAME={role}, or choose another format."
            )
    return roles


def _cuts(description: Description, roles: dict[str, str]) -> dict[str, _Cut]:
    export, cuts = description.export, {}
    shift = export.store.alignment == "action_first"
    if shift:
        export.hint(
            "The store is action_first, and in Minari an action follows its observation. So each episode has one "
            "step less there: its first action, reward and flags are in first_NAME arrays, which Minari does not read."
        )
    for name in sorted(export.columns, key=lambda name: name not in roles):
        role, column = roles.get(name), export.columns[name]
        if role is None:
            key = description.key(name.removeprefix("infos/"), "infos")
        elif "/" in name:
            key = description.key(name.partition("/")[2], _KEYS[role])
        else:
            key = description.key(_KEYS[role])
        first = description.key(f"first_{name}") if shift and role not in (None, "obs") else None
        no_place = column.final and role is not None and (shift or role != "obs")
        final = description.key(f"final_{name}") if no_place else None
        filler = _filler(export, name) if role == "obs" and not column.final and not shift else None
        cuts[name] = _Cut(key, first, final, filler)
        description.place(name, [part for part in (first, key, final) if part], filler=filler is not None)
    description.columns = {name: description.columns[name] for name in export.columns}
    return cuts


def _filler(export: Export, name: str) -> str:
    column = export.columns[name]
    for other, role in find_roles(export.columns, {}).items():
        if role == "next_obs" and with_head(other, "") == with_head(name, "") and export.columns[other] == column:
            return other
    return name


def _write_episode(group: Any, position: int, cuts: dict[str, _Cut], description: Description) -> None:
    export = description.export
    length = int(export.snapshot.lengths[position])
    for name, cut in cuts.items():
        column = export.columns[name]
        spans = {
            cut.key: range(cut.first is not None, length + (column.final and not cut.final)),
            cut.first: range(1),
            cut.final: range(length, length + 1),
            description.columns[name].history: range(-column.history, 0),
        }
        for key, span in spans.items():
            count, blocks = len(span), export.rows(name, position, span)
            if key == cut.key and cut.filler is not None:
                count, blocks = count + 1, chain(blocks, export.rows(cut.filler, position, range(length - 1, length)))
            if key:
                _put(group, key, (count, *column.shape), column.dtype, blocks)
    for name, value in export.snapshot.values(position).items():
        group.attrs[description.values[name].keys[0]] = value[()]


def _put(group: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[NDArray[Any]]) -> None:
    import h5py

    is_frames = len(shape) > 2 and shape[0] > 0
    options = {"chunks": (1, *shape[1:]), "compression": "gzip", "compression_opts": 1} if is_frames else {}
    dataset, start = group.create_dataset(key, shape, h5py.string_dtype() if dtype.hasobject else dtype, **options), 0
    for block in blocks:
        dataset[start : start + len(block)] = block
        start += len(block)


def _write_stand_ins(group: Any, missing: list[str], steps: int) -> None:
    for role in missing:
        rows = np.zeros(steps, float if role == "reward" else bool)
        if role == "truncated" and steps:
            rows[-1] = not group[_KEYS["terminated"]][-1].any()
        group[_KEYS[role]] = rows


def _space(export: Export, key: str, columns: Mapping[str, str]) -> dict[str, Any]:
    """A Gymnasium space that holds the array or group `key`, since a store does not know the real one.

    `columns` names the column behind each key.
    """
    if key not in columns:
        below = [other.removeprefix(key + "/") for other in columns if other.startswith(key + "/")]
        children = dict.fromkeys(other.partition("/")[0] for other in below)
        return {"type": "Dict", "subspaces": {child: _space(export, f"{key}/{child}", columns) for child in children}}
    column, blocks = export.columns[columns[key]], export.joined(columns[key], final=True)
    if column.is_text:
        texts = {text for block in blocks for text in block}
        characters = "".join(sorted({character for text in texts for character in text}))
        return {"type": "Text", "min_length": 0, "max_length": max(map(len, texts)), "charset": characters}
    if column.dtype.kind in "iu" and not column.shape:
        ends = [int(end) for block in blocks for end in (block.min(), block.max())]
        start = min(0, *ends)
        if max(ends) - start < 1 << 31:
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": max(ends) - start + 1}
    low, high = (np.full(column.shape, bound, column.dtype).tolist() for bound in _bounds(column.dtype))
    return {"type": "Box", "dtype": column.dtype.name, "shape": list(column.shape), "low": low, "high": high}


def _bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)


def _dataset_id(destination: Path) -> str:
    """Its place under Minari's own folder, where `minari.load_dataset` looks, or else its name."""
    home = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    place = destination.resolve()
    name = re.sub(r"[^-\w/]", "_", place.relative_to(home).as_posix() if home in place.parents else place.name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
