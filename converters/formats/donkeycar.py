"""donkeycar's tubs: catalogs of JSON lines that name the frames, and a manifest that lists the deleted records."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rolloutstore.ingest.protocol import FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.recipe import Spelling
from rolloutstore.ingest.rows import ARRAYS

from ..read.cameras import attach_by_paths, is_path
from ..read.reading import Reading
from ..read.stated import episodes_by_marks
from ..read.values import flatten

_MANIFEST = "manifest.json"
_RUN = "_run"  # numbers the stretches of driving


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    if _MANIFEST not in names or not any(name.endswith(".catalog") for name in names):
        return []
    images = [f"images/{path.name}" for path in sorted(folder.glob("images/[!.]*"))]
    return [Part(name=".", files=(_MANIFEST, *(name for name in names if ".catalog" in name), *images))]


def episodes(folder: Path, part: Part, reading: Reading) -> list[SourceEpisode]:
    *_, described, _, catalogs = reading.load(folder / _MANIFEST)
    reading.attrs |= described
    paths = [folder / Path(name).name for name in catalogs["paths"]]
    loaded = [reading.load(path, Spelling(text="json")) for path in paths if path.stat().st_size]
    records = [record for lines in loaded for record in (lines if isinstance(lines, list) else [lines])]
    deleted = set(catalogs["deleted_indexes"])
    kept = [(index, record) for index, record in enumerate(records) if record.get("_index", index) not in deleted]
    if len(kept) < len(records):
        reading.leave_out("some records", "the tub's manifest marks them as deleted", is_data=False)
    if not kept:
        return []
    table = flatten([record for _, record in kept], reading)
    # Driving breaks off where records were deleted, and where a new session begins.
    table[_RUN] = np.array([record.get("_index", index) for index, record in kept]) - np.arange(len(kept))
    found = episodes_by_marks(table, {_RUN: "ids", "_session_id": "ids"}, reading)
    for index, episode in enumerate(found):
        del episode.values[_RUN]
        episode.label = str(index)
    keys = [key for key, rows in table.items() if isinstance(rows, ARRAYS) and rows.ndim and is_path(rows[:1][0])]
    attach_by_paths(found, keys, folder / "images", reading)
    return found


FORMAT = FolderFormat(name="donkeycar", find=find, episodes=episodes)
