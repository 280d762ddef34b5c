"""tianshou's replay buffers, pickled or from `save_hdf5`. A vector buffer is several rings end to end."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rolloutstore.ingest.protocol import FileFormat, SourceEpisode
from rolloutstore.ingest.recipe import Mark
from rolloutstore.ingest.rows import whole

from ..read.reading import Reading
from ..read.stated import episodes_by_marks
from ..read.values import flatten
from .buffers import note_settings, number, oldest_first


def recognises(content: Any) -> bool:
    return isinstance(content, dict) and "maxsize" in content and isinstance(content.get("_meta"), dict)


def episodes(content: dict[str, Any], reading: Reading) -> Iterator[SourceEpisode]:
    note_settings(content, reading)
    capacity, table = number(content["maxsize"]), flatten(content["_meta"], reading)
    is_vector = "_lengths" in content
    starts = np.ravel(whole(content["_offset"])).tolist() if is_vector else [0]
    sizes = np.ravel(whole(content["_lengths"])).tolist() if is_vector else [number(content["_size"])]
    marks: dict[str, Mark] = dict.fromkeys(("done", "terminated", "truncated"), "ends")
    for lane, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if not size:
            continue
        if is_vector:
            cursor = int(whole(content["last_index"])[lane]) + 1 - start if "last_index" in content else 0
        else:
            cursor = number(content.get("_insertion_idx", content.get("_index", 0)))
        ring = oldest_first(table, capacity, start, size, cursor % size)
        yield from episodes_by_marks(ring, marks, reading, str(lane) if is_vector else "")


FORMAT = FileFormat(name="tianshou", recognises=recognises, episodes=episodes)
