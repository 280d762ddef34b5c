"""A Minari dataset in its HDF5 form. Minari itself is not needed to write one."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SchemaError, missing_extra
from rolloutstore.exporting import Export
from rolloutstore.ingest.names import find_roles, with_head
from rolloutstore.ingest.protocol import EXPORT_KEY
from rolloutstore.store.episode import Episode, LazyRows, history_of
from rolloutstore.store.store import snapshot_of

from .description import Description
from .minari_spaces import space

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
    description, roles = Description(export, "groups"), _roles(export)
    missing = [role for role in _STAND_INS if role not in roles.values()]
    description.reserve(["id", "total_steps", *(_KEYS[role] for role in missing)])
    cuts = _cuts(description, roles)
    description.place_values()
    _check_stand_ins(export, missing, cuts)
    shift = export.store.alignment == "action_first"
    (path / "data").mkdir(parents=True)
    with h5py.File(path / "data" / "main_data.hdf5", "x", track_order=True) as file:
        for position, episode in enumerate(export.store):
            group = file.create_group(f"episode_{position}", track_order=True)
            group.attrs.update(id=position, total_steps=len(episode) - shift)
            _write_episode(group, episode, cuts, description)
            group.require_group("infos")  # Minari cannot print an episode that lacks this group
            _write_stand_ins(group, missing, len(episode) - shift)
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
        metadata[entry] = json.dumps(space(export.store, _KEYS[role], members))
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


def _write_episode(group: Any, episode: Episode, cuts: dict[str, _Cut], description: Description) -> None:
    export, length = description.export, len(episode)
    for name, cut in cuts.items():
        rows = episode[name]
        span = range(cut.first is not None, length if cut.final else len(rows))
        dataset = _write_rows(group, cut.key, rows, span, export, room=cut.filler is not None)
        if cut.filler is not None:
            dataset[length:] = episode[cut.filler][length - 1 : length]
        if cut.first:
            _write_rows(group, cut.first, rows, range(1), export)
        if cut.final:
            _write_rows(group, cut.final, rows, range(length, length + 1), export)
        if key := description.columns[name].history:
            _write_rows(
                group, key, history_of(snapshot_of(episode).column(name)), range(export.columns[name].history), export
            )
    for name, value in snapshot_of(episode).values(0).items():
        group.attrs[description.values[name].keys[0]] = value[()]


def _write_rows(group: Any, key: str, rows: LazyRows, span: range, export: Export, room: bool = False) -> Any:
    import h5py

    dtype = h5py.string_dtype() if rows.dtype == object else rows.dtype
    is_frames = rows.ndim > 2 and len(span) > 0
    options = {"chunks": (1, *rows.shape[1:]), "compression": "gzip", "compression_opts": 1} if is_frames else {}
    dataset, start = group.create_dataset(key, (len(span) + room, *rows.shape[1:]), dtype, **options), 0
    for block in export.blocks(rows, span):
        dataset[start : start + len(block)] = block
        start += len(block)
    return dataset


def _write_stand_ins(group: Any, missing: list[str], steps: int) -> None:
    for role in missing:
        rows = np.zeros(steps, float if role == "reward" else bool)
        if role == "truncated" and steps:
            rows[-1] = not group[_KEYS["terminated"]][-1].any()
        group[_KEYS[role]] = rows


def _dataset_id(destination: Path) -> str:
    """Its place under Minari's own folder, where `minari.load_dataset` looks, or else its name."""
    home = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    place = destination.resolve()
    name = re.sub(r"[^-\w/]", "_", place.relative_to(home).as_posix() if home in place.parents else place.name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"
