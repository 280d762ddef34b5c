"""Gives episodes the frames of image files, GIFs and videos: by order, by frame numbers, or by the paths in rows."""

import os
import posixpath
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import head_of, natural_key, numbers_in, writable
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import Attribute, Origin, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import blaming

from ..containers import pictures
from ..containers.video import video_columns
from .groups import ANY, STEP, Member, media_kind, without_suffix
from .reading import Reading
from .table import Table
from .values import Values, flatten, unused

_LARGEST_STILL_BYTES = 1 << 18  # a store holds the per-episode values of all its episodes in memory


def camera_names(taken: Sequence[str], has_observations: bool, cameras: Sequence[Sequence[str]]) -> list[str]:
    """`obs`, or `image` beside other observations. Several cameras get the words in which they differ under that."""
    heads = {head_of(key) for key in taken}
    usual = ("image",) if has_observations else ("obs", "image")
    head = next((name for name in usual if name not in heads), unused("frames", heads))
    if len(cameras) == 1:
        return [head]
    shared, names = set(cameras[0]).intersection(*cameras[1:]), list[str]()
    for words in cameras:
        own = "_".join(word for word in words if word and word not in shared)
        names.append(unused(f"{head}/{own or 'frames'}", names))
    return names


def frames_of(
    member: Member, files: Sequence[str], steps: int | None, reading: Reading, log: Table | None = None
) -> Values:
    """`steps` is the length of the episode that they show, if that is known. Its `log` may list their numbers."""
    paths, kind = [reading.source.path_of(name) for name in files], media_kind(files[0])
    if kind == "video":
        return video_columns(paths[0], member.name, reading.options, reading.notes)
    if kind == "gif":
        return {member.name: pictures.gif_rows(paths[0], steps)}
    if member.has_steps:
        numbers = step_numbers(paths)
        columns = (log.vector(key) for key, array in log.arrays.items() if len(array) == len(paths)) if log else ()
        if not any(column is not None and column.tolist() == numbers for column in columns):
            check_no_hole(paths, "frame")
        values: Values = {member.name: pictures.frame_rows(paths)}
        if ANY in member.template.partition(STEP)[2]:  # the names may tell something of each step, such as its action
            values[f"{member.name.replace('/', '_')}_file"] = np.array([writable(path.name) for path in paths], object)
        return values
    still = pictures.frame_rows(paths)[:][0]
    if still.nbytes > _LARGEST_STILL_BYTES and member.name not in reading.options.per_episode:
        advice = f"To keep it all the same, use {option('per_episode', member.name)}"
        return {member.name: Unstorable(f"it is a large picture for each episode. {advice}")}
    return {member.name: Attribute(still)}


def step_numbers(paths: Sequence[Path | str]) -> list[int] | None:
    """The counter in the files' paths, if they have one."""
    texts = [without_suffix(str(path)) for path in paths]
    rows = [numbers_in(text) for text in texts]
    if len({len(row) for row in rows}) > 1 or not rows[0]:
        return None
    varying = [list(column) for column in zip(*rows, strict=True) if len(set(column)) > 1]
    if len(varying) > 1 and len(set(varying[0])) < len(rows):
        return None  # a time, as in 12_30_59
    return varying[0] if varying else [row[-1] for row in rows]


def stride_of(numbers: Sequence[int]) -> int | None:
    """By how much most of these numbers rise, if they count steps. Times seldom rise so evenly."""
    if min(numbers, default=0) > 9e8:
        return None  # times since 1970, however even they are
    gaps = [after - before for before, after in pairwise(numbers)]
    stride = min(gaps, default=1)
    is_uneven = stride and (gaps.count(stride) * 2 < len(gaps) or any(gap % stride for gap in gaps))
    return None if is_uneven else stride


def check_no_hole(paths: Sequence[Path], what: str) -> None:
    """Numbers that mostly rise by one stride must always do so."""
    numbers = step_numbers(paths) or []
    if (stride := stride_of(numbers)) is None:
        return
    gaps = [after - before for before, after in pairwise(numbers)]
    for (before, after), number, gap in zip(pairwise(paths), numbers, gaps, strict=False):
        with blaming(before.parent):
            if gap == 0:
                raise SourceError(f"{before.name} and {after.name} have the same {what} number.")
            if stride and gap != stride:
                raise SourceError(
                    f"{what} {number + stride} is missing: there is a hole in the numbers between {before.name} and "
                    f"{after.name}."
                )


def attach_by_number(
    episodes: list[SourceEpisode], member: Member, files: Sequence[str], key: str, reading: Reading
) -> bool:
    """Each row gets the frame that has its number under `key`. False if these files are not numbered so."""
    numbers = step_numbers(files) if member.has_steps and media_kind(files[0]) else None
    columns = [Table(episode.values, reading.options).vector(key) for episode in episodes]
    counters = [column.tolist() for column in columns if column is not None]
    if numbers is None or len(counters) < len(episodes):
        return False
    paths = dict(zip(numbers, map(reading.source.path_of, files), strict=True))
    wanted = [number for counter in counters for number in counter]
    if missing := [number for number in wanted if number not in paths]:
        if reading.options.trim and missing[0] > numbers[-1] and wanted[0] == numbers[0]:
            return False
        with blaming(paths[numbers[0]].parent):
            raise SourceError(f"frame {missing[0]} is missing, though a row has that {key!r}.")
    spare = set(paths) - set(wanted)
    if episodes[0].is_on_one_clock:
        spare = set()  # the report counts them as samples that are left out
    before = sorted(number for number in spare if number < wanted[0])
    if len(episodes) == 1 and before and before[-1] + 1 == wanted[0]:
        check_no_hole([paths[number] for number in (*before, wanted[0])], "frame")
        episodes[0].history[member.name] = pictures.frame_rows([paths[number] for number in before])
        if len(before) > 1:  # an agent stacked these frames to choose its first action
            episodes[0].alignment = "obs_first"
        reading.notes.guess("the frames before an episode's first row are kept as its history")
        spare -= set(before)
    elif spare == {counter[-1] + 1 for counter in counters}:
        counters, spare = [[*counter, counter[-1] + 1] for counter in counters], set()
    for episode, counter in zip(episodes, counters, strict=True):
        episode.values[member.name] = pictures.frame_rows([paths[number] for number in counter])
    if spare:
        reading.leave_out("frames between or after the rows", f"no row has their number in {key!r}")
    return True


def is_path(text: Any) -> bool:
    return isinstance(text, str) and text.strip().lower().endswith((*pictures.SUFFIXES, ".npy"))


def attach_by_paths(episodes: list[SourceEpisode], keys: Sequence[str], folder: Path, reading: Reading) -> None:
    """The columns `keys` hold paths, as seen from wherever the log in `folder` was written."""
    finders = cache(partial(_Finder, reading=reading))
    for episode in episodes:
        table = Table(dict(episode.values), reading.options)
        texts = {
            key: column.tolist()
            for key in keys
            if (column := table.vector(key)) is not None and not table.is_dropped(key)
        }
        stills = [key for key, own in texts.items() if key not in table.roles and media_kind(own[0].strip())]
        for key in texts:
            if key not in stills or key == "image":  # the files' content takes the name, and the paths step aside
                episode.values[unused(f"{key}_path", episode.values)] = episode.values.pop(key)
        cameras = [key.split("/") for key in stills]
        names = camera_names(list(episode.values), "obs" in table.roles.values(), cameras) if stills else []
        for key, own in texts.items():
            log = episode.origins.get(key, Origin()).files[:1]
            finder = finders(reading.source.path_of(log[0]).parent if log else folder)
            name, paths = names[stills.index(key)] if key in stills else key, [finder.find(text, key) for text in own]
            if len(episodes) == len(texts) == 1 and len(paths) == episode.length and not episode.is_on_one_clock:
                paths = _with_final_frame(paths)
            reading.notes.files_used += len(set(paths))
            if media_kind(paths[0].name):
                episode.values[name] = pictures.frame_rows(paths)
            else:
                episode.values |= flatten([reading.load(path) for path in paths], reading, name)


def _with_final_frame(paths: list[Path]) -> list[Path]:
    """If their folder has exactly one more frame, after the last of these, that is the final observation."""
    names = [name for name in os.listdir(paths[0].parent) if name.endswith(paths[0].suffix) and name[0] != "."]
    beside = [paths[0].parent / name for name in sorted(names, key=natural_key)] if len(names) == len(paths) + 1 else []
    return beside if beside[:-1] == paths else paths


class _Finder:
    """Looks only inside the source and the `frames` folder, since a log is not trusted with other paths."""

    def __init__(self, folder: Path, reading: Reading) -> None:
        roots = [reading.source.root, *reading.source.elsewhere.values()]
        above = [each for each in (folder, *folder.parents) if any(map(each.is_relative_to, roots))]
        frames = [Path(reading.options.frames)] if reading.options.frames else []
        self._bases = [*frames, *above, *reading.source.elsewhere.values()]
        self._folders: dict[str, Path] = {}

    def find(self, text: str, key: str) -> Path:
        written, _, name = text.strip().replace("\\", "/").rpartition("/")
        folder = self._folders.get(written) or self._search(written, name)
        if folder is None or not name or not os.path.isfile(folder / name):
            raise SourceError(
                f"{key!r} names the file {text!r}, which is missing from the source. If such files are elsewhere, "
                f"give their folder as `frames`. To go without them, use {option('drop', key)}."
            )
        self._folders[written] = folder
        return folder / name

    def _search(self, written: str, name: str) -> Path | None:
        parts = posixpath.normpath(written or ".").split("/")
        parts = [part for part in parts if part not in ("", ".", "..") and ":" not in part]
        # A numbered folder tells the episode, so a file of the same name elsewhere will not do.
        is_numbered = bool(parts) and bool(numbers_in(parts[-1]))
        candidates = [base.joinpath(*parts[start:]) for start in range(len(parts)) for base in self._bases]
        candidates += [base for base in self._bases if not is_numbered or base.name == parts[-1]]
        found = next((folder for folder in candidates if os.path.isfile(folder / name)), None)
        if found is None and not is_numbered:
            below = [folder for folder in self._bases[0].iterdir() if os.path.isfile(folder / name)]
            found = below[0] if len(below) == 1 else None
        return found
