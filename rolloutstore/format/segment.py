"""A segment's entry in the manifest: whole episodes, and where their columns lie."""

import base64
import re
import uuid
import zlib
from collections.abc import Collection
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs
from numpy.typing import ArrayLike, NDArray

from rolloutstore.format.disk import Count, FileEntry
from rolloutstore.format.schema import Column, extra_rows
from rolloutstore.indices import Indices

SEGMENTS = "segments"
EPISODES_FILE = "episodes.arrow"
STEPS_FILE = "steps.arrow"
SEGMENT_NAME = r"\A[0-9]{10,19}-[0-9]{1,19}\Z"
# A file of a segment's folder, or a folder in it such as a Zarr array.
TOP_NAME = r"[a-z0-9_-]{1,80}\.[a-z0-9]{1,8}"
FileName = Annotated[str, Meta(pattern=rf"\A{TOP_NAME}(/[a-z0-9][a-z0-9_.-]{{0,80}}){{0,2}}\Z")]
# Windows gives these names to devices, whatever follows the dot.
_DEVICES = re.compile(r"con|prn|aux|nul|com[0-9]|lpt[0-9]")


class Location(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where a column lies in a segment. Each codec uses the members that it needs."""

    codec: str
    file: FileName
    field: str | None = None  # its name in an Arrow file
    offset: Count = 0  # of its values in an Arrow file
    chunk_rows: Count = 0
    chunk_checksums: bool = False  # whether a shard has the table that ties its chunks to the manifest
    automatic: bool = True  # whether "auto" chose the codec, so that a merge may choose again
    settings: dict[str, int | str] = {}
    ends: Count = 0  # for rows of changing length, the offset of the list of where they end


class SegmentEntry(Struct, frozen=True, omit_defaults=True, gc=False):
    """An episode's rank is its position in the segment's files."""

    name: Annotated[str, Meta(pattern=SEGMENT_NAME)]
    first_id: Count
    episodes: Count
    steps: Count
    files: dict[FileName, FileEntry]
    columns: dict[str, Location]
    # Leading episodes that are still in the files but no longer in the store.
    evicted_episodes: Count
    evicted_steps: Count
    table: FileName = EPISODES_FILE
    # These three are lists in the form of `pack`, so that thousands of deletions do not slow every commit.
    gaps: str = ""  # the ranks before which ids are left out, then how many at each
    deleted: str = ""  # ranks
    missing: dict[str, str] = {}  # for a computed column or value, the ranks whose stored rows do not count
    deleted_steps: Count = 0  # of the deleted episodes that are not also evicted

    @property
    def folder(self) -> str:
        return f"{SEGMENTS}/{self.name}"

    @property
    def end_id(self) -> int:
        return self._id_at(self.episodes - 1) + 1

    @property
    def id_span(self) -> range:
        """From the first id that is not evicted to the last. Ids within it may be absent."""
        return range(self._id_at(self.evicted_episodes), self.end_id)

    @property
    def live_steps(self) -> int:
        return self.steps - self.evicted_steps - self.deleted_steps

    def ids(self) -> Indices:
        """Of every episode in the files."""
        steps = np.ones(self.episodes, np.int64)
        ranks, counts = self.numbers(self.gaps).reshape(2, -1)
        steps[ranks] += counts
        return self.first_id - 1 + np.cumsum(steps)

    def is_live(self, *, evicted: bool = False) -> NDArray[np.bool_]:
        """For every episode in the files, whether it is in the store. Evicted ones may be counted in."""
        live = np.arange(self.episodes) >= (0 if evicted else self.evicted_episodes)
        live[self.numbers(self.deleted)] = False
        return live

    def is_marked_missing(self, name: str) -> NDArray[np.bool_]:
        """For every episode in the files."""
        marked = np.zeros(self.episodes, bool)
        marked[self.numbers(self.missing.get(name, ""))] = True
        return marked

    def with_missing(self, name: str, marked: NDArray[np.bool_]) -> "SegmentEntry":
        missing = self.missing | {name: pack(np.flatnonzero(marked))}
        return structs.replace(self, missing={key: ranks for key, ranks in missing.items() if ranks})

    def numbers(self, packed: str) -> Indices:
        return _unpack(packed, 2 * self.episodes)

    def rows(self, column: Column) -> int:
        return self.steps + self.episodes * extra_rows(column)

    def files_of(self, column: str) -> list[str]:
        return [file for file in self.files if top_name(file) == top_name(self.columns[column].file)]

    def changed(self, **members: Any) -> "SegmentEntry":
        """A copy that lists only the files that its table and columns use, among its own and any new `files`."""
        entry = structs.replace(self, **members)
        used = {entry.table, *(top_name(location.file) for location in entry.columns.values())}
        files = {name: file for name, file in (self.files | entry.files).items() if top_name(name) in used}
        return structs.replace(entry, files=files)

    def without(self, lengths: Indices, *, evicted: int = 0, deleted: Collection[int] = ()) -> "SegmentEntry":
        """A copy with the first `evicted` episodes and these ranks gone too. `lengths` are of all its episodes."""
        evicted, ranks = max(evicted, self.evicted_episodes), self.numbers(self.deleted)
        if deleted:
            ranks = np.union1d(ranks, list(deleted))
        return structs.replace(
            self,
            evicted_episodes=evicted,
            evicted_steps=int(lengths[:evicted].sum()),
            deleted=pack(ranks) if deleted else self.deleted,
            deleted_steps=int(lengths[ranks[ranks >= evicted]].sum()),
        )

    def _id_at(self, rank: int) -> int:
        if not self.gaps:
            return self.first_id + rank
        ranks, counts = self.numbers(self.gaps).reshape(2, -1)
        return self.first_id + rank + int(counts[: np.searchsorted(ranks, rank, "right")].sum())


def pack(numbers: ArrayLike) -> str:
    """Integers as short text: their differences as int64, through zlib and base64."""
    differences = np.diff(np.asarray(numbers, "<i8"), prepend=0)
    return base64.b64encode(zlib.compress(differences.tobytes())).decode() if len(differences) else ""


@lru_cache(256)
def _unpack(packed: str, most: int) -> Indices:
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(base64.b64decode(packed), 8 * most + 1)
    except zlib.error:
        raise ValueError("a list of episodes cannot be unpacked") from None
    if packed and not inflater.eof:
        raise ValueError("a list of episodes is cut off or too long")
    numbers: Indices = np.cumsum(np.frombuffer(data, "<i8"))
    numbers.flags.writeable = False  # the cache shares it
    return numbers


def gaps_of(ids: Indices) -> str:
    skipped = np.diff(ids) - 1
    before = np.flatnonzero(skipped)
    return pack(np.concatenate([before + 1, skipped[before]]))


def is_shard(file: str) -> bool:
    """A shard has checksums of its own. Every other file has one in the manifest for each block."""
    return ".zarr/c." in file


def top_name(file: str) -> str:
    """The entry of the segment's folder that holds this file."""
    return file.partition("/")[0]


def file_stem(column: str, taken: Collection[str] = ()) -> str:
    """A readable file name for any column name, distinct also where the file system ignores case."""
    base = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_")[:40] or "column"
    stem, number = base, 1
    while stem in taken or _DEVICES.fullmatch(stem):
        number += 1
        stem = f"{base}-{number}"
    return stem


def fresh_stem(column: str) -> str:
    """For a file that joins an existing segment. A name is never used twice, so that old readers cannot mix them."""
    return f"{file_stem(column)}-{uuid.uuid4().hex[:8]}"


def describe_ids(ids: range) -> str:
    return f"episode {ids[0]}" if len(ids) == 1 else f"episodes {ids.start}-{ids.stop - 1}"
