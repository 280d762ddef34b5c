"""What a package adds under the entry-point group `rolloutstore.converters`, and the values that it deals in.

A `Container` turns a file into dicts, lists and arrays, in which the episodes are then looked for. A named format,
`FileFormat` or `FolderFormat`, states its episodes itself. Its functions get a `reading`: `reading.load(path)` reads a
file with its container, `reading.attrs` becomes the store's attributes, and `reading.leave_out(what, why)` tells the
user of data that is not stored.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.format.manifest import LOCK, MANIFEST
from rolloutstore.ingest.rows import Array

__all__ = ["Container", "FileFormat", "FolderFormat", "Part"]

EXPORT_KEY = "rolloutstore"  # under which an export describes itself


@dataclass(frozen=True, kw_only=True)
class Container:
    """A kind of file.

    `read(path)` returns the file's content as dicts, lists, NumPy arrays, numbers and text. It is called for
    files whose name ends in one of `suffixes`, and for folders that hold a file named in `markers`.

    >>> from rolloutstore.ingest.protocol import Container
    >>> FLOATS = Container(read=lambda path: {"obs": np.fromfile(path, "<f4")}, suffixes=(".f32",))
    """

    read: Callable[[Path], Any]
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class FileFormat:
    """A library's way to arrange episodes in one file.

    `recognises(content)` is asked of what a container read. `episodes(content, reading)` then yields a dict of
    arrays for each episode, with scalars and text as its per-episode values.

    >>> from rolloutstore.ingest.protocol import FileFormat
    >>> RUNS = FileFormat(
    ...     name="runs",
    ...     recognises=lambda content: isinstance(content, dict) and "runs" in content,
    ...     episodes=lambda content, reading: content["runs"],
    ... )
    """

    name: str
    recognises: Callable[[Any], bool]
    episodes: "Callable[[Any, Any], Episodes]"


@dataclass(frozen=True, kw_only=True, slots=True)
class Part:
    """Files of a folder that are read together. Workers, resuming and skipping go by parts.

    `name` stays the same as the folder grows. It and `files` are relative to the folder, with `/`. `detail` is
    anything small that pickles. `version` is text that changes whenever the same files would be read otherwise, as
    after an edit of metadata that many parts share.

    >>> from rolloutstore.ingest.protocol import Part
    >>> part = Part(name="run 3", files=("3/states.npy", "3/actions.npy"))
    """

    name: str
    files: tuple[str, ...]
    detail: Any = None
    version: str = ""


@dataclass(frozen=True, kw_only=True)
class FolderFormat:
    """A library's way to arrange episodes in a folder.

    `find(folder, names, reading)` is asked of every folder, with the names in it, and returns no parts unless the
    folder is its own. `episodes(folder, part, reading)` yields a dict of arrays for each episode of a part.

    >>> from rolloutstore.ingest.protocol import FolderFormat, Part
    >>> def find(folder, names, reading):
    ...     return [Part(name=name, files=(name,)) for name in names if name.startswith("lab_run")]
    >>> LAB = FolderFormat(name="lab", find=find, episodes=lambda folder, part, reading: [np.load(folder / part.name)])
    """

    name: str
    find: Callable[[Path, Sequence[str], Any], Iterable[Part]]
    episodes: "Callable[[Path, Part, Any], Episodes]"


@dataclass(frozen=True)
class Unstorable:
    """Stands where a value cannot be stored. If it is data, the conversion stops until the user drops it."""

    reason: str
    is_data: bool = True  # False for what cannot be an episode's data, such as a function in a pickle


EMPTY = Unstorable("it is empty", is_data=False)
DROPPED = Unstorable("`drop` names it", is_data=False)


@dataclass(frozen=True)
class Attribute:
    """A value that describes its episode as a whole, whatever its shape."""

    value: Any


class Stream(NamedTuple):
    """Arrays of an episode that have a row for each of the same times."""

    name: str
    times: NDArray[np.float64]  # in seconds
    keys: tuple[str, ...]
    time_keys: tuple[str, ...] = ()  # those of `keys` that only spell the times
    has_events: bool = False  # the source says that it has no rate
    received: NDArray[np.float64] | None = None  # when a recorder got the samples. It is `times` if they have no stamps
    is_camera: bool = False  # its rows lead to frames, which are attached later


class Origin(NamedTuple):
    """Where an array is from, among files that are read together."""

    label: str = ""
    files: tuple[str, ...] = ()


@dataclass
class SourceEpisode:
    """An episode under the source's own names. Until it is cut, it may hold the rows of several.

    Which arrays are step columns is settled later, over all episodes: in an episode of three steps, a goal of three
    numbers looks like a column.
    """

    length: int
    values: dict[str, Any]  # arrays, `Attribute`s and `Unstorable`s
    label: str = ""  # where it lies in a file of several
    history: dict[str, Array] = field(default_factory=dict)
    alignment: str | None = None
    is_whole: bool = True  # the source lists it as one episode, so that only `boundaries` may cut it
    keeps_names: bool = False  # `actions` is then not stored as `action`
    is_exact: bool = False  # an export: any column may have a final row, and text is never a path
    origins: Mapping[str, Origin] = field(default_factory=dict)
    streams: Sequence[Stream] = ()  # that the source states, until they are put on one clock
    is_on_one_clock: bool = False
    # What may stand for a column, if no episode needs it in full: a per-episode value, or `EMPTY`.
    simpler: dict[str, Any] = field(default_factory=dict)
    optional: set[str] = field(default_factory=set)  # the columns of events, which other episodes may lack


Episodes = Iterable[Mapping[str, Any] | SourceEpisode]


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() and (folder / LOCK).exists()


class NotRolloutsError(SourceError):
    """A file is sound but holds no episodes. Beside files that do, it is only listed."""


class UnsettledError(SourceError):
    """A file is sound, and an option must say how to read it. Skipping it would lose good data."""


READ_HINT = """To read it with a function of your own, write
    def episodes(path):  # in my.py
        yield {"obs": observations, "action": actions, "reward": rewards}  # arrays, once for each episode
and add --read my.py:episodes --files 'PATTERN' (read=episodes, files="PATTERN")."""
