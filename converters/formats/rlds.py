"""RLDS, as TensorFlow Datasets writes it: shards with a record for each episode, and their schema in JSON."""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import STREAMED_RATIO, check_decoded_size, check_depth
from rolloutstore.ingest.protocol import EMPTY, Attribute, FolderFormat, Part, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import Array, blaming, from_file, item, mapped, whole
from rolloutstore.messages import counted

from ..containers.pictures import image_rows
from ..containers.streams import check_present
from ..read.reading import Reading
from ..read.values import Ragged, as_rows
from .tfrecord import BYTES, Values, examples

_FEATURES, _INFO, _STEPS = "features.json", "dataset_info.json", "steps/"
_SHARD = re.compile(r".+-(?P<split>[^-]+)\.(?P<format>tfrecord|riegeli|array_record)-(?P<index>\d+)-of-\d+")
_VARIES = Unstorable("its shape changes from step to step")
_Numbers = Callable[[Values], NDArray[Any]]


class _Leaf(NamedTuple):
    kind: str  # "tensor", "image", or a kind that is not read
    dtype: str = ""
    shape: tuple[int, ...] = ()  # -1 where it is unknown
    encoding: str = "none"
    sequences: int = 0  # how many it lies in, `steps` included


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    shards = {name: match for name in names if (match := _SHARD.fullmatch(name))}
    if not shards and {_FEATURES, _INFO} <= set(names) and b'"steps"' in (folder / _FEATURES).read_bytes():
        raise SourceError("it describes an RLDS dataset, but none of its shards is there. Download them too.")
    if not shards:
        return []
    if missing := [name for name in (_FEATURES, _INFO) if name not in names]:
        raise SourceError(f"its shards cannot be read without {' and '.join(missing)}. Put that beside them.")
    with blaming(folder / _INFO):
        info = _json(folder / _INFO)
        if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise SourceError(f"its shards are {kind}, and only tfrecord is read. Build it with that `file_format`.")
        counts = {split["name"]: [int(n) for n in split.get("shardLengths", ())] for split in info.get("splits", ())}
    parts = []
    reading.accounted.update(folder / name for name in (_FEATURES, _INFO))
    for name, match in shards.items():
        split = max((known for known in counts if f"-{known}." in name), key=len, default=match["split"])
        listed = counts.get(split, [])[int(match["index"]) :]
        if listed[:1] == [0]:
            reading.accounted.add(folder / name)
        else:
            parts.append(Part(name=name, files=(name,), detail=(split, listed[0] if listed else None)))
    for split, listed in counts.items():
        if (absent := sum(map(bool, listed)) - sum(part.detail[0] == split for part in parts)) > 0:
            reading.leave_out(f"{counted(absent, 'shard')} of the split {split!r}", "listed, but not in the folder")
    return parts


def episodes(folder: Path, part: Part, reading: Reading) -> Iterator[SourceEpisode]:
    with blaming(folder / _FEATURES):
        leaves = dict(_leaves(_json(folder / _FEATURES), "", 0))
        if not any(name.startswith(_STEPS) for name in leaves):
            raise SourceError("it describes no `steps`, so this is a TensorFlow dataset but not RLDS.")
    (split, listed), count = part.detail, 0
    numbers = lru_cache(maxsize=1)(Values.numbers)  # a wide column is read in many slices
    with blaming(folder / part.name):
        for count, example in enumerate(examples(folder / part.name), 1):
            episode = _episode(example, leaves, numbers)
            episode.values.setdefault("split", Attribute(np.array(split, object)))
            episode.label = str(count - 1)
            yield episode
        if listed not in (None, count):
            raise SourceError(f"it has {count:,} episodes, and {_INFO} lists {listed:,}. It may be cut off.")
    reading.notes.guess("each record is an episode, with its last step, whose action and reward may be only padding")


def _json(path: Path) -> Any:
    check_present(data := path.read_bytes())
    return json.loads(data)


def _leaves(node: Mapping[str, Any], name: str, sequences: int) -> Iterator[tuple[str, _Leaf]]:
    check_depth(name.count("/") + sequences)
    if "type" in node and "content" in node:
        node = _in_current_form(node["type"].rpartition(".")[2], node["content"])
    if "featuresDict" in node:
        for key, child in node["featuresDict"]["features"].items():
            yield from _leaves(child, f"{name}/{key}" if name else key, sequences)
    elif "sequence" in node:
        yield from _leaves(node["sequence"]["feature"], name, sequences + 1)
    elif "text" in node or "classLabel" in node:
        yield name, _Leaf("tensor", "string" if "text" in node else "int64", sequences=sequences)
    elif kind := next((kind for kind in ("tensor", "image") if kind in node), None):
        spec = node[kind]
        shape = tuple(int(size) for size in spec.get("shape", {}).get("dimensions", ()))
        yield name, _Leaf(kind, spec.get("dtype", "uint8"), shape, spec.get("encoding", "none"), sequences)
    else:
        yield name, _Leaf(str(node.get("pythonClassName", "unknown")).rpartition(".")[2], sequences=sequences)


def _in_current_form(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    """Older versions of TensorFlow Datasets describe a feature by its class and that class's arguments."""
    if kind == "FeaturesDict":
        is_wrapped = "features" in content and "type" not in content["features"]
        return {"featuresDict": content if is_wrapped else {"features": content}}
    if kind in ("Dataset", "Sequence"):
        return {"sequence": content}
    if kind in ("Text", "ClassLabel"):
        return {"text" if kind == "Text" else "classLabel": content}
    if kind not in ("Tensor", "Scalar", "Image"):
        return {"pythonClassName": kind}
    shape = content.get("shape") or []
    shape = shape if isinstance(shape, dict) else {"dimensions": [-1 if size is None else size for size in shape]}
    return {"image" if kind == "Image" else "tensor": {**content, "shape": shape}}


def _all_numbers(values: Values, leaf: _Leaf) -> NDArray[Any]:
    if values.kind != BYTES:
        return values.numbers().astype("float32" if leaf.dtype == "bfloat16" else leaf.dtype)
    if leaf.dtype == "string":
        return np.array([text.decode() for text in values.strings()], object)
    return np.frombuffer(
        b"".join(map(zlib.decompress, values.strings()) if leaf.encoding == "zlib" else values.strings()), leaf.dtype
    )


def _changing_rows(flat: NDArray[Any], shapes: list[list[int]]) -> Any:
    rows = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return as_rows(Ragged([own.reshape(shape) for own, shape in zip(rows, shapes, strict=True)], _VARIES.reason))


def _episode(example: Mapping[str, Values], leaves: Mapping[str, _Leaf], numbers: _Numbers) -> SourceEpisode:
    length = _length(example, leaves)
    values: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if name.startswith(_STEPS):
            values[name.removeprefix(_STEPS)] = _rows(example, name, leaf, length, numbers)
    for name, leaf in leaves.items():
        if not name.startswith(_STEPS):
            rows = _rows(example, name, leaf._replace(sequences=leaf.sequences + 1), 1, numbers)
            key = f"episode/{name}" if name in values else name
            values[key] = rows if isinstance(rows, Unstorable) else Attribute(whole(item(rows, 0)))
    return SourceEpisode(length, values if length else {}, alignment="obs_first")


def _length(example: Mapping[str, Values], leaves: Mapping[str, _Leaf]) -> int:
    for name in sorted(leaves, key=lambda name: name != f"{_STEPS}is_first"):
        leaf = leaves[name]
        if name.startswith(_STEPS) and name in example and leaf.sequences == 1 and min(leaf.shape, default=1) > 0:
            is_string_a_step = leaf.kind == "image" or leaf.encoding != "none"
            return example[name].count // (1 if is_string_a_step else math.prod(leaf.shape))
    raise SourceError(f"a record has none of the step columns that {_FEATURES} describes.")


def _rows(example: Mapping[str, Values], name: str, leaf: _Leaf, steps: int, numbers: _Numbers) -> Any:
    if leaf.kind not in ("tensor", "image"):
        return Unstorable(f"it is a feature of the kind {leaf.kind}, which is not read")
    key, sizes = name, list[NDArray[Any]]()
    if f"{name}/ragged_flat_values" in example:
        key = f"{name}/ragged_flat_values"
        levels = (f"{name}/ragged_row_lengths_{level}" for level in range(leaf.sequences))
        sizes = [example[level].numbers() for level in levels if level in example]
    elif f"{name}/value" in example and f"{name}/shape" in example and leaf.sequences == 1 and steps:
        shapes = example[f"{name}/shape"].numbers().reshape(steps, -1)
        if (shapes != shapes[0]).any():
            return _changing_rows(_all_numbers(example[f"{name}/value"], leaf), shapes.tolist())
        key, leaf = f"{name}/value", leaf._replace(shape=tuple(shapes[0].tolist()))
    if key not in example or not example[key].count:
        return EMPTY
    if any((size != size[0]).any() for size in sizes):
        if len(sizes) > 1 or -1 in leaf.shape or leaf.kind == "image":
            return _VARIES
        return _changing_rows(_all_numbers(example[key], leaf), [[size, *leaf.shape] for size in sizes[0].tolist()])
    values, inner = example[key], [int(size[0]) for size in sizes]
    if leaf.kind == "image" or leaf.encoding != "none":
        rows = _images(values, name, leaf) if leaf.kind == "image" else _buffers(values, leaf)
        if isinstance(rows, Unstorable) or (leaf.sequences == 1 and len(rows) == steps):
            return rows
        if leaf.sequences > 1:
            return Unstorable("it has several images or buffers a step")
        raise SourceError(f"{name!r} has {len(rows):,} rows in an episode of {steps:,} steps.")
    shape = (*inner, *([-1] * (leaf.sequences - 1 - len(inner))), *leaf.shape)
    if (found := _resolved((steps, *shape), values.count)) is None:
        if -1 in shape:
            return _VARIES
        raise SourceError(f"{name!r} has {values.count:,} values, which do not make {steps:,} rows of shape {shape}.")
    if values.kind == BYTES:
        try:
            return np.array([text.decode() for text in values.strings()], object).reshape(found)
        except UnicodeError:
            return Unstorable("it is bytes that are not text")
    dtype = np.dtype("float32" if leaf.dtype == "bfloat16" else leaf.dtype)
    return from_file(values.path, found, dtype, lambda a, b: numbers(values).reshape(found)[a:b].astype(dtype))


def _resolved(shape: tuple[int, ...], count: int) -> tuple[int, ...] | None:
    """`shape` with its one unknown size filled in, if `count` values fit it."""
    known = math.prod(size for size in shape if size != -1)
    filled = tuple(count // max(1, known) if size == -1 else size for size in shape)
    return filled if shape.count(-1) < 2 and math.prod(filled) == count else None


def _buffers(values: Values, leaf: _Leaf) -> Any:
    """Each row is a string of its raw bytes."""
    if leaf.dtype in ("string", "bfloat16"):
        return Unstorable(f"its dtype is {leaf.dtype}")
    dtype = np.dtype(leaf.dtype)

    def row(index: int) -> NDArray[Any]:
        data = values.string(index)
        return np.frombuffer(zlib.decompress(data) if leaf.encoding == "zlib" else data, dtype)

    sizes = {row(index).size for index in range(values.count)} if -1 in leaf.shape else {math.prod(leaf.shape)}
    if len(sizes) > 1 and all(shapes := [_resolved(leaf.shape, row(index).size) for index in range(values.count)]):
        return _changing_rows(_all_numbers(values, leaf), [list(own or ()) for own in shapes])
    if len(sizes) > 1 or (shape := _resolved(leaf.shape, sizes.pop())) is None:
        return _VARIES
    check_decoded_size(values.count * math.prod(shape) * dtype.itemsize, values.path.stat().st_size, STREAMED_RATIO)
    rows = (values.count, *shape)
    return from_file(values.path, rows, dtype, lambda a, b: np.stack([row(at).reshape(shape) for at in range(a, b)]))


def _images(values: Values, name: str, leaf: _Leaf) -> Array:
    frames = image_rows(
        values.count,
        values.string,
        lambda row: f"{values.path}, row {row} of {name!r}",
        is_mixed=not values.start_alike,
    )
    if leaf.dtype == "float32" and frames.shape[3:] == (4,):  # the four bytes of each pixel are the float
        return mapped(frames, lambda rows: np.ascontiguousarray(rows).view("<f4"))
    if frames.ndim == 3 and frames.encoded is None:  # grey JPEG keeps its bytes instead of its channel axis
        return mapped(frames, lambda rows: rows[..., None])
    return frames


FORMAT = FolderFormat(name="rlds", find=find, episodes=episodes)
