"""A segment's table of episodes: lengths, sources and per-episode values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.format import arrow
from rolloutstore.format.files import BadFileError
from rolloutstore.format.schema import DTYPES, TEXT, Column
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.indices import Indices

_MAGIC_BYTES = 8


@dataclass(frozen=True)
class Record:
    length: int
    source: str
    values: Mapping[str, NDArray[Any]]


def to_arrays(records: Sequence[Record], values: Mapping[str, Column]) -> dict[str, pa.Array]:
    arrays = {
        "length": arrow.to_arrow(np.array([record.length for record in records], np.int64)),
        "source": arrow.to_arrow(np.array([record.source for record in records], TEXT)),
    }
    for name, column in values.items():
        given = np.array([name in record.values for record in records])
        rows = np.stack([record.values[name].astype(column.dtype) for record in records if name in record.values])
        arrays[name] = arrow.with_nulls(arrow.to_arrow(rows), given)
    return arrays


def large_integers(table: pa.Table, names: Iterable[str]) -> frozenset[str]:
    """Which of these values hold an integer that float64 would round."""

    def leaves(name: str) -> NDArray[Any]:
        array = table[name].combine_chunks().drop_null()
        while pa.types.is_fixed_size_list(array.type):
            array = array.flatten()
        return integers_of(array) if array.type == pa.int64() else np.zeros(0)

    return frozenset(name for name in names if name in table.schema.names and is_large(leaves(name)))


def is_large(array: NDArray[Any]) -> bool:
    if array.dtype != np.int64:
        return False
    return any(int(float(number)) != number for number in array[(array > 2**53) | (array < -(2**53))].tolist())


def integers_of(array: pa.Array) -> Indices:
    return arrow.to_numpy(array, Column(DTYPES["int64"], ()))


def lengths_in(file: bytes, segment: SegmentEntry) -> Indices:
    """The table's first column, which begins where the two messages that head an Arrow file end.

    Having Arrow find it would take most of the time of opening a store.
    """
    start = _MAGIC_BYTES
    for _ in ("schema", "record batch"):  # each has a marker of 4 bytes, then its size in 4 more
        start += 8 + int.from_bytes(file[start + 4 : start + 8], "little")
    if start + 8 * segment.episodes > len(file):
        raise BadFileError("it lacks the episodes' lengths")
    lengths = np.frombuffer(file, "<i8", segment.episodes, start)
    numbers = lengths.tolist()  # for the few that most segments have, Python is quicker than NumPy
    has_losses = segment.evicted_episodes or segment.evicted_steps or segment.deleted or segment.deleted_steps
    if not 1 <= min(numbers) <= max(numbers) <= segment.steps == sum(numbers) or (
        has_losses and segment.without(lengths) != segment
    ):
        raise BadFileError("its lengths disagree with the manifest")
    return lengths


def parse(file: bytes, lengths: Indices) -> pa.Table:
    table = arrow.read_table(file)
    head = list(zip(table.schema.names[:2], table.schema.types, strict=False))
    if head != [("length", pa.int64()), ("source", pa.large_string())] or table.num_rows != len(lengths):
        raise BadFileError("it lacks the episodes' lengths or sources")
    return table


def conform(table: pa.Table, ids: Indices, values: Mapping[str, Column]) -> pa.Table:
    """A segment's table with ids and every value of the store, null where the segment lacks one."""
    arrays = {
        "id": arrow.to_arrow(ids),
        "length": table["length"],
        "source": table["source"],
    }
    for name, column in values.items():
        kind = arrow.arrow_type(column)
        try:
            known = name in table.schema.names
            arrays[name] = table[name].cast(kind, safe=False) if known else pa.nulls(len(table), kind)
        except (pa.ArrowException, KeyError):
            raise BadFileError(f"its {name!r} is not {column}") from None
    return pa.table(arrays)
