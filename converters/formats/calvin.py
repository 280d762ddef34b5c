"""CALVIN: an npz for each step, and a table of each episode's first and last file number."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.protocol import Attribute, FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.rows import whole

from ..read.reading import Reading
from ..read.series import steps_in
from ..read.stated import whole_episode
from ..read.values import flatten, plain

_SPANS, _LANGUAGE = "ep_start_end_ids.npy", "lang_annotations/auto_lang_ann.npy"
_STEP = re.compile(r"(\D*)(\d+)(\.npz)")


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    steps = [found for name in names if (found := _STEP.fullmatch(name))] if _SPANS in names else []
    if not steps:
        return []
    prefix, digits, suffix = steps[0].groups()
    others = (_SPANS, _LANGUAGE) if (folder / _LANGUAGE).is_file() else (_SPANS,)
    parts = []
    for first, last in whole(reading.load(folder / _SPANS)).reshape(-1, 2).tolist():
        if not 0 <= last - first < len(steps):
            raise SourceError(f"{_SPANS} has an episode from {first} to {last}, and there are {len(steps):,} files.")
        files = [f"{prefix}{step:0{len(digits)}}{suffix}" for step in range(first, last + 1)]
        parts.append(Part(name=files[0], files=(*files, *others), detail=(first, len(files))))
    return parts


def episodes(folder: Path, part: Part, reading: Reading) -> list[SourceEpisode]:
    first, steps = part.detail
    table = flatten(steps_in([folder / name for name in part.files[:steps]], None, reading), reading)
    if _LANGUAGE in part.files:
        notes = plain(reading.load(folder / _LANGUAGE))
        spans = np.array(plain(notes["info"]["indx"]), np.int64).reshape(-1, 2) - first
        reading.notes.guess("a step has the language annotation that began last among those that cover it, or ''")
        for kind in ("ann", "task"):
            table[f"language/{kind}"] = texts = np.full(steps, "", object)
            for index in np.argsort(spans[:, 0], kind="stable"):
                texts[max(0, spans[index, 0]) : max(0, spans[index, 1] + 1)] = str(notes["language"][kind][index])
    if folder.name in ("training", "validation"):
        table["split"] = Attribute(np.array(folder.name, object))
    return [whole_episode(table, reading)]


FORMAT = FolderFormat(name="calvin", find=find, episodes=episodes)
