"""Dopamine's replay checkpoints, as in DQN Replay: a ring, with a gzipped array for each column."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.ingest.protocol import FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.rows import read_ahead, row_bytes, span, whole

from ..read.axes import is_used
from ..read.reading import Reading
from ..read.stated import whole_episode
from .buffers import number, oldest_first

_FILE = re.compile(r"(.+)_ckpt\.(\d+)\.gz")
_COLUMN = "$store$_"


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    checkpoints: dict[int, list[str]] = defaultdict(list)
    for found in filter(None, map(_FILE.fullmatch, names)):
        checkpoints[int(found[2])].append(found[0])
    numbers = sorted(n for n, files in checkpoints.items() if f"{_COLUMN}observation_ckpt.{n}.gz" in files)
    pairs = pairwise([None, *numbers])
    return [Part(name=f"ckpt.{n}", files=tuple(checkpoints[n or 0]), detail=(before, n)) for before, n in pairs]


def episodes(folder: Path, part: Part, reading: Reading) -> Iterator[SourceEpisode]:
    before, own = part.detail
    columns = [found[1] for name in part.files if (found := _FILE.fullmatch(name)) and name.startswith(_COLUMN)]
    rows, first = _ring(folder, own, columns, reading)
    steps, start = len(rows["terminal"]), 0
    if before is not None:  # a later checkpoint of one ring has some of the same rows
        older, older_first = _ring(folder, before, [f"{_COLUMN}action", f"{_COLUMN}reward"], reading)
        shared = older_first + len(older["action"]) - first
        if 0 < shared < steps and all(np.array_equal(a[-shared:], rows[k][:shared]) for k, a in older.items()):
            reading.leave_out("the rows that the checkpoint before has too", "they are stored once", is_data=False)
            start = shared
    is_end = whole(rows["terminal"]) != 0
    if (path := folder / f"episode_end_indices_ckpt.{own}.gz").is_file():
        listed = reading.load(path)
        places = np.array([number(place) for place in listed], np.int64)
        places = (places - first) % (steps if first else 2**62)
        is_end[places[places < steps]] = True
    is_step = ~_padding(rows, is_end)
    is_step[:start] = False
    is_first = is_step & np.r_[True, is_end[:-1] | ~is_step[:-1]]
    is_last = is_step & (is_end | np.r_[~is_step[1:], True])
    ahead = {key: read_ahead(array) for key, array in rows.items()}
    for index, (begin, last) in enumerate(zip(np.flatnonzero(is_first), np.flatnonzero(is_last), strict=True)):
        table: Any = {key: span(array, int(begin), int(last) + 1) for key, array in ahead.items()}
        yield whole_episode(table, reading, str(index), "obs_first")


def _ring(folder: Path, checkpoint: int, columns: list[str], reading: Reading) -> tuple[dict[str, Any], int]:
    """The rows in order, and how many were added before the first."""
    table = {name.removeprefix(_COLUMN): reading.load(folder / f"{name}_ckpt.{checkpoint}.gz") for name in columns}
    capacity, counter = len(table["action"]), folder / f"add_count_ckpt.{checkpoint}.gz"
    added = int(number(reading.load(counter))) if counter.is_file() else capacity
    size = min(added, capacity)
    return oldest_first(table, capacity, 0, size, added % capacity if added > capacity else 0), added - size


def _padding(rows: dict[str, Any], is_end: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Rows of zeros precede every episode, for stacking frames. They also show the ends that no flag marks."""
    is_blank = np.ones(len(is_end), bool)
    for array in sorted(rows.values(), key=row_bytes):
        if is_blank.any():
            is_blank &= ~is_used(array)
    edges = np.flatnonzero(np.diff(np.r_[False, is_blank, False])).reshape(-1, 2).tolist()
    after_ends = Counter(stop - start for start, stop in edges if start and is_end[start - 1])
    if not after_ends and (is_end[:-1].any() or not edges or edges[0][0]):
        return np.zeros(len(is_end), bool)
    width = min(after_ends) if after_ends else edges[0][1]
    padding = np.zeros(len(is_end), bool)
    for start, stop in edges:
        if start == 0 or (is_end[start - 1] and stop - start >= width) or stop - start == width:
            padding[start : min(stop, start + width)] = True
    return padding


FORMAT = FolderFormat(name="dopamine", find=find, episodes=episodes)
