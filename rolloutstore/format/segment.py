"""A segment's entry in the manifest: whole episodes, and where their columns lie."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from rolloutstore.format.checksums import FileEntry
from rolloutstore.format.schema import Column, extra_rows

SEGMENTS = "segments"
EPISODES_FILE = "episodes.arrow"
STEPS_FILE = "steps.arrow"
SEGMENT_NAME = re.compile(r"[0-9]{10,19}-[0-9]{1,19}")
FILE_NAME = re.compile(r"[a-z0-9_-]{1,80}\.(arrow|zarr/zarr\.json|zarr/c(\.0){1,17})")


@dataclass(frozen=True)
class ArrowLocation:
    file: str
    field: str
    offset: int  # of the values in the file; unused for text


@dataclass(frozen=True)
class ShardLocation:
    file: str
    codec: str
    chunk_rows: int


Location = ArrowLocation | ShardLocation


@dataclass(frozen=True)
class SegmentEntry:
    name: str
    first_id: int
    episodes: int
    steps: int
    files: Mapping[str, FileEntry]
    columns: Mapping[str, Location]
    # Leading episodes that are still in the files but no longer in the store.
    evicted_episodes: int = 0
    evicted_steps: int = 0

    @property
    def ids(self) -> range:
        return range(self.first_id, self.first_id + self.episodes)

    @property
    def live_ids(self) -> range:
        return self.ids[self.evicted_episodes :]

    @property
    def live_steps(self) -> int:
        return self.steps - self.evicted_steps

    def rows(self, column: Column) -> int:
        return self.steps + self.episodes * extra_rows(column)

    def with_columns(self, columns: Mapping[str, Location], files: Mapping[str, FileEntry]) -> "SegmentEntry":
        """The entry with these columns, naming only those of its own and the new files that they use."""
        used = {EPISODES_FILE} | {top_name(location.file) for location in columns.values()}
        kept = {name: entry for name, entry in {**self.files, **files}.items() if top_name(name) in used}
        return replace(self, columns=columns, files=kept)


def top_name(file: str) -> str:
    """The entry of the segment's folder that holds this file."""
    return file.partition("/")[0]


def file_stem(column: str, taken: Collection[str]) -> str:
    """A readable file name for any column name, distinct also where the file system ignores case."""
    base = re.sub(r"[^a-z0-9]+", "_", column.lower()).strip("_")[:40] or "column"
    stem, number = base, 1
    while stem in taken:
        number += 1
        stem = f"{base}-{number}"
    return stem


def describe_ids(ids: range) -> str:
    return f"episode {ids[0]}" if len(ids) == 1 else f"episodes {ids.start}-{ids.stop - 1}"
