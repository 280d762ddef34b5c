"""TorchRL's TensorDicts: pickled, saved as a folder, or in a dumped replay buffer.

What came of a step lies under `next`. The flags at the top describe the moment before it, and are all but never set.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import FLAGS
from rolloutstore.ingest.protocol import FileFormat, FolderFormat, Part, SourceEpisode, Unstorable
from rolloutstore.ingest.recipe import Mark
from rolloutstore.ingest.rows import ARRAYS, item, mapped, read_ahead, span, whole

from ..containers.numpy import raw_rows
from ..containers.pickles import torch_dtype, with_bfloat16_widened
from ..containers.streams import read_at
from ..read.nesting import unwrapped
from ..read.reading import Reading
from ..read.stated import episodes_by_marks
from ..read.values import Values, flatten, shape_of
from .buffers import number, oldest_first

_OUTCOMES = ("reward", *FLAGS)
_META = "meta.json"


def recognises(content: Any) -> bool:
    if not isinstance(content, dict):
        return False
    following = content.get("next")
    if not isinstance(following, dict):  # a state dict joins names with dots, as LeRobot's tables do
        following = {k.removeprefix("next."): v for k, v in content.items() if "next.observation" in content}
    shapes = [shape_of(following[name]) for name in _OUTCOMES if name in following]
    return bool(shapes) and "dict" not in shapes[-1] and shapes[-1] not in ((), (1,))  # one step is no rollout


def episodes(content: dict[str, Any], reading: Reading) -> Iterator[SourceEpisode]:
    table = flatten(content, reading)
    if "next" not in content:
        table = {key.replace(".", "/"): value for key, value in table.items()}
    model = next(table[key] for name in _OUTCOMES[::-1] if (key := f"next/{name}") in table)
    batch = getattr(model, "shape", (0,))
    names = {f"next/{name}": name for name in _OUTCOMES} | {"next/observation": "next_obs"}
    names = {old: new for old, new in names.items() if old in table and not reading.options.mentions(old)}
    if replaced := [repr(name) for name in names.values() if name in table]:
        reading.leave_out(", ".join(replaced), "those under `next` are stored in their place", is_data=False)
    table = {names.get(key, key): value for key, value in table.items() if key not in names.values()}
    yield from _runs(table, batch[:-1] if len(batch) > 1 and batch[-1] == 1 else batch, "", reading)


def _runs(table: Values, batch: tuple[int, ...], label: str, reading: Reading) -> Iterator[SourceEpisode]:
    """Time is the last axis of the batch."""
    if len(batch) > 1:
        arrays = {k: read_ahead(v) for k, v in table.items() if isinstance(v, ARRAYS) and v.shape[:1] == batch[:1]}
        for index in range(batch[0]):
            row = table | {key: item(array, index) for key, array in arrays.items()}
            yield from _runs(row, batch[1:], f"{label}/{index}".lstrip("/"), reading)
        return
    if isinstance(mask := table.pop("collector/mask", None), ARRAYS):  # from split_trajectories
        steps = int(np.count_nonzero(whole(mask)))
        table = {k: span(v, 0, steps) if isinstance(v, ARRAYS) and v.ndim else v for k, v in table.items()}
    flags = [f"next/{name}" if f"next/{name}" in table else name for name in FLAGS]
    marks: dict[str, Mark] = dict.fromkeys(flags, "ends")
    yield from episodes_by_marks(table, marks | {"collector/traj_ids": "ids"}, reading, label)


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    is_buffer = "writer" in names and (folder / "storage/storage_metadata.json").is_file()
    is_saved = _META in names and ("next" in names or any(name.endswith(".memmap") for name in names))
    if not (is_buffer or (is_saved and b"tensordict" in (folder / _META).read_bytes())):
        return []
    files = tuple(path.relative_to(folder).as_posix() for path in sorted(folder.rglob("*")) if path.is_file())
    return [Part(name=".", files=files, detail=is_buffer)]


def saved_episodes(folder: Path, part: Part, reading: Reading) -> Iterator[Any]:
    storage = folder / "storage" if part.detail else folder
    content = _saved(storage, reading)
    if (storage / "storage_metadata.json").is_file():
        table, size = flatten(content, reading), reading.load(storage / "storage_metadata.json")["len"]
        shape = reading.load(storage / _META)["shape"]
        if len(shape) > 1:
            raise SourceError("its storage has several axes, which is not read. Save `buffer[:]` instead.")
        cursor = reading.load(folder / "writer/metadata.json").get("cursor", 0) if part.detail else 0
        content = unwrapped(oldest_first(table, shape[0], 0, size, cursor % max(size, 1)))
    if recognises(content):
        yield from episodes(content, reading)
    else:
        batch = (0,) if part.detail else tuple(reading.load(storage / _META)["shape"])
        yield from _runs(flatten(content, reading), batch, "", reading)


def _saved(folder: Path, reading: Reading) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, leaf in reading.load(folder / _META).items():
        if isinstance(leaf, dict) and "dtype" in leaf:
            if leaf.get("is_nested") or not leaf["shape"]:
                tree[key] = Unstorable("it is a nested or single tensor")
                continue
            path = folder / f"{key}.memmap"
            rows = raw_rows(path, tuple(leaf["shape"]), torch_dtype(leaf["dtype"]), partial(read_at, path))
            tree[key] = mapped(rows, with_bfloat16_widened) if rows.dtype.metadata else rows
        elif isinstance(leaf, dict) and "type" in leaf:
            is_group = leaf["type"] == "TensorDict"
            tree[key] = _saved(folder / key, reading) if is_group else Unstorable(f"it is a {leaf['type']}")
    return tree


def is_buffer_state(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("_storage"), dict) and "_len" in content["_storage"]


def buffer_episodes(content: dict[str, Any], reading: Reading) -> Iterator[SourceEpisode]:
    """A replay buffer's `state_dict()` has its whole storage, with how much of that is filled."""
    size, cursor = number(content["_storage"]["_len"]), number(content.get("_writer", {}).get("_cursor", 0))
    stored = {key: child for key, child in content["_storage"]["_storage"].items() if not key.startswith("__")}
    table = {key.replace(".", "/"): value for key, value in flatten(stored, reading).items() if "/__" not in key}
    capacity = max((len(value) for value in table.values() if isinstance(value, ARRAYS) and value.ndim), default=0)
    rows = unwrapped(oldest_first(table, capacity, 0, size, cursor % max(size, 1)))
    yield from episodes(rows, reading) if recognises(rows) else _runs(flatten(rows, reading), (size,), "", reading)


BUFFER = FileFormat(name="torchrl", recognises=is_buffer_state, episodes=buffer_episodes)
FORMAT = FileFormat(name="torchrl", recognises=recognises, episodes=episodes)
SAVED = FolderFormat(name="tensordict", find=find, episodes=saved_episodes)
