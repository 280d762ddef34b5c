"""Episodes that a named format or the user's function states, so that there is nothing to guess."""

import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import rolloutstore
from rolloutstore.errors import RolloutStoreError, SourceError
from rolloutstore.ingest.limits import check_depth, check_episode_count
from rolloutstore.ingest.protocol import EXPORT_KEY, Attribute, Episodes, FileFormat, FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.recipe import Layout, Mark
from rolloutstore.ingest.rows import LazyRows, row_bytes
from rolloutstore.ingest.source import files_under

from ..containers.streams import check_file_present
from .axes import split_by_axes
from .cuts import cut, cuts_by
from .motion import NARROW_BYTES
from .nesting import unwrapped
from .reading import Reading
from .table import Table, counted_steps
from .values import Values, flatten


@dataclass(frozen=True, slots=True)
class InFolder:
    """The `detail` of a part that a `FolderFormat` found."""

    format_name: str
    folder: str
    part: Part


def from_folder(own: FolderFormat, folder: Path, part: Part, reading: Reading) -> list[SourceEpisode]:
    return _checked(own.episodes(folder, part, reading), own.name, reading)


def from_content(content: Any, formats: list[FileFormat], reading: Reading) -> list[SourceEpisode] | None:
    """None unless a format knows `content`, each item of it, or a part of it such as a checkpoint's buffer."""

    def format_of(node: Any) -> FileFormat | None:
        return next((each for each in formats if each.recognises(node)), None)

    found = [("", content, own)] if (own := format_of(content)) else []
    if not found and (own := format_of(content := unwrapped(content))):
        found = [("", content, own)]
    if not found and isinstance(content, dict):
        found = [(key, node, own) for key, child in content.items() if (own := format_of(node := unwrapped(child)))]
        alike = [key for key, child in content.items() if found and _has_same_keys(unwrapped(child), found[0][1])]
        if len(alike) > len(found):
            return None  # it fits only some of the groups, and so by chance
    elif not found and isinstance(content, list) and content and (own := format_of(unwrapped(content[0]))):
        found = [(str(index), node, own) for index, node in enumerate(map(unwrapped, content)) if own.recognises(node)]
        if len(found) < len(content):
            return None
    if not found and isinstance(content, dict) and isinstance(content.get(EXPORT_KEY), Attribute):
        reading.notes.guess("an export has changed since it was written, so it is read like any other file")
    episodes = []
    for label, node, own in found:
        if label and reading.options.drops(label):
            reading.notes.names.add(label)
            continue
        for episode in _checked(own.episodes(node, reading), own.name, reading):
            episode.label = f"{label}/{episode.label}".strip("/")
            episodes.append(episode)
    if found and found[0][0] and isinstance(content, dict):
        rest = [repr(key) for key in content.keys() - {label for label, _, _ in found}]
        if rest:
            reading.notes.leave_out(", ".join(sorted(rest)[:8]), f"they lie beside the data of {found[0][2].name}")
    return episodes if found else None


def _has_same_keys(one: Any, other: Any) -> bool:
    return isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys()


def from_function(path: Path, reading: Reading) -> list[SourceEpisode]:
    reading.budget.stored += sum(file.stat().st_size for file in files_under(path))
    if path.is_file():
        check_file_present(path)
    return _checked(_called(reading.source.read, path), "", reading)


def _checked(stated: Episodes, format_name: str, reading: Reading) -> list[SourceEpisode]:
    episodes = []
    for index, episode in enumerate(stated):
        check_episode_count(index + 1)
        if isinstance(episode, Mapping):
            episode = whole_episode(flatten(episode, reading), reading, str(index))
        if not isinstance(episode, SourceEpisode):
            who = format_name or "`read`"
            raise SourceError(f"{who} must yield a dict for each episode, not a {type(episode).__name__}.")
        episodes.append(episode)
    if format_name:
        reading.notes.guess(f"the format is {format_name!r}")
    return episodes


def _called(function: Any, path: Path) -> Iterator[Any]:
    try:
        result = function(path)
        for episode in [result] if hasattr(result, "keys") else result:
            yield _copied(episode, 0)
    except (RolloutStoreError, MemoryError):
        raise
    except Exception as error:
        ours = (__file__, str(Path(rolloutstore.__file__).parent))
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
        place = f" in line {theirs[0].lineno} of {Path(theirs[0].filename).name}" if theirs else ""
        hint = "" if theirs else " It must yield a dict of arrays for each episode."
        raise SourceError(f"`read` raised {type(error).__name__}{place}: {error}.{hint}") from error


def _copied(node: Any, depth: int) -> Any:
    """In plain arrays, since the function may close its file or fill the same buffers again."""
    check_depth(depth)
    if isinstance(node, Mapping) or hasattr(node, "columns"):  # a DataFrame too
        return {key: _copied(node[key], depth + 1) for key in node.keys()}  # noqa: SIM118
    if isinstance(node, list | tuple):
        return [_copied(child, depth + 1) for child in node]
    if is_dataclass(node) or isinstance(node, SimpleNamespace):
        return _copied(vars(node), depth + 1)
    if isinstance(node, np.memmap | np.generic | np.ma.MaskedArray | LazyRows) or not hasattr(node, "__array__"):
        return node
    return np.asarray(node.detach().cpu() if hasattr(node, "detach") else node).copy()


# What named formats use to state their episodes.


def whole_episode(values: Values, reading: Reading, label: str = "", alignment: str | None = None) -> SourceEpisode:
    return SourceEpisode(counted_steps(values, reading.options), values, label, alignment=alignment)


def episodes_by_marks(
    values: Values, marks: dict[str, Mark], reading: Reading, label: str = "", axes: Any = None
) -> list[SourceEpisode]:
    """`values` are the consecutive steps of one environment, or of several along the axis that `axes` says."""
    run = whole_episode(values, reading, label)
    run.is_whole, episodes = False, []
    for lane in split_by_axes(run, Layout(axes=axes), reading):
        is_told = reading.options.says_where_to_cut
        own = {} if is_told else marks | _unflagged_resets(Table(lane.values, reading.options))
        episodes += cut(lane, Layout(marks=own), reading)
    for episode in episodes:
        episode.is_whole = True
    return episodes


def _unflagged_resets(table: Table) -> dict[str, Mark]:
    """A buffer that was filled in several runs has resets that only its next observations show."""
    for key, (_, after) in table.observation_pairs.items():
        breaks = cuts_by(table, key, "breaks") if row_bytes(after) <= NARROW_BYTES else None
        if breaks is not None and 4 * len(breaks) < table.steps - 1:
            return {key: "breaks"}
    return {}
