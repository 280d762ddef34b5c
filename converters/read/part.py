"""Reads one part from its files to its episodes: load, flatten, join, turn the axes, cut, and attach."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import head_of, name_pattern, numbers_in, writable
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import (
    DROPPED,
    EXPORT_KEY,
    Attribute,
    FileFormat,
    Origin,
    Part,
    SourceEpisode,
    UnsettledError,
    Unstorable,
)
from rolloutstore.ingest.recipe import NONE, Layout, Spelling
from rolloutstore.ingest.rows import ARRAYS, blaming, item, span, whole

from .. import containers
from ..containers.text import NoRowsError
from . import cameras
from .axes import split_by_axes
from .cuts import cut_into_episodes
from .groups import CHUNK, ITEM, Member, PartFiles, normalised, unmatched, without_suffix, words_of
from .nesting import EPISODE_WORD, episodes_in, unwrapped
from .reading import Reading
from .series import end_to_end, steps_in
from .stated import from_content
from .streams import with_one_clock
from .table import Table, counted_steps, finish, share_out, with_rows
from .values import Values, described, flatten, plain, unused

BY_LABEL, BY_ORDER = "label", "order"  # answers of `episode_numbers` that are no columns
_LONGEST_HEADER = 1024


@dataclass
class Loaded:
    """A part whose data files have been parsed."""

    part: Part
    layout: Layout  # which has at least the spelling of its text files
    stated: list[SourceEpisode] | None = None
    trees: dict[str, Any] = field(default_factory=dict)  # the content of the other members, by template

    @property
    def members(self) -> tuple[Member, ...]:
        return self.part.detail.members if isinstance(self.part.detail, PartFiles) else ()

    def place_of(self, member: Member) -> str:
        """Where the recipe's places begin for this member."""
        tables = [each for each in self.members if each.template in self.trees and not each.is_description]
        return "" if len(tables) + (self.stated is not None) < 2 else name_pattern(member.label)


def spelling_key(part: Part, member: Member) -> str:
    """Under which key of the layout's `parts` a member's spelling is. It is "" for a part's only file."""
    names = [name_pattern(own.first.rpartition("/")[2]) for own in (member, *part.detail.members)]
    if member.first == part.name:
        return ""
    return writable(names[0] if names.count(names[0]) < 3 else "/".join(member.template.split("/")[-2:]))


def spelling_of(layout: Layout, key: str) -> Spelling:
    own = layout.parts.get(key, Spelling())
    shared = {name: getattr(layout, name) for name, value in structs.asdict(own).items() if value is None}
    return structs.replace(own, **shared, cells=layout.cells | own.cells)


def is_dropped(member: Member, reading: Reading) -> bool:
    if member.name and reading.options.drops(member.name, reading.options.stands_for(member.name)):
        # The arrays of a table may still cut episodes.
        return member.has_steps or ITEM in member.template or member.media is not None
    return False


def is_log_without_rows(part: Part, member: Member, reading: Reading) -> bool:
    """As a log of events is, beside the other files of an episode that had none."""
    path = reading.source.path_of(member.first)
    if len(part.detail.members) < 2 or member.has_steps or containers.by_suffix(path.name) is not containers.TEXT:
        return False
    try:
        with blaming(path):
            if path.stat().st_size < _LONGEST_HEADER:
                reading.spelling_of(path, Spelling(encoding=reading.options.encoding))
    except SourceError as error:
        return isinstance(error.__cause__, NoRowsError)
    return False


def load(part: Part, layout: Layout, formats: list[FileFormat], reading: Reading) -> Loaded:
    loaded = Loaded(part, layout)
    for member in loaded.members:
        if member.media or ITEM in member.template or is_dropped(member, reading):
            continue
        if is_log_without_rows(part, member, reading):
            reading.notes.leave_out(f"some files of {member.template}", "they have a header and no rows")
            continue
        content = _content(loaded, member, member.files[""], reading)
        is_plain_file = not (member.has_steps or member.is_description or CHUNK in member.template)
        if loaded.stated is None and is_plain_file:
            with blaming(reading.source.path_of(member.first)):
                loaded.stated = from_content(content, formats, reading)
            if loaded.stated is not None:
                continue
        if isinstance(content, dict) and isinstance(content.get(EXPORT_KEY), Attribute):
            content = {key: value for key, value in content.items() if key != EXPORT_KEY}  # it no longer holds
        loaded.trees[member.template] = content
    return loaded


def _content(loaded: Loaded, member: Member, files: Sequence[str], reading: Reading) -> Any:
    """For chunks of a table, that of the first."""
    paths = [reading.source.path_of(name) for name in files]
    with blaming(paths[0]):
        container = containers.container_of(paths[0])
    if container is None and member.name and paths[0].stat().st_size:
        return Unstorable(f"no converter reads {paths[0].name}")
    if container is containers.BAG:
        return replace(reading.load(paths[0]), paths=tuple(paths))
    spelling = spelling_of(loaded.layout, spelling_key(loaded.part, member)) if container is containers.TEXT else None
    if not member.has_steps:
        return reading.load(paths[0], spelling)
    cameras.check_no_hole(paths, "step")
    return steps_in(paths, spelling, reading)


def _tables(loaded: Loaded, member: Member, content: Any, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    place = loaded.place_of(member)
    if isinstance(content, Unstorable) and member.name:
        return [SourceEpisode(0, {member.name: content}, is_whole=False)]
    if member.is_description:
        name = member.name or ("" if isinstance(plain(content), dict) else member.label)
        return [SourceEpisode(0, flatten(Attribute(unwrapped(content)), reading, name), is_whole=False)]
    if member.has_steps:
        layout = structs.replace(layout, lists={place or ".": "steps"}, keys={})
    with blaming(reading.source.path_of(member.first)):
        tables = episodes_in(content, layout, reading, member.name, place)
    if member.has_steps:
        tables[0].values = with_rows(tables[0].values, reading.options)
    if CHUNK in member.template:
        spelling = spelling_of(loaded.layout, spelling_key(loaded.part, member))

        def read_chunk(path: Path) -> Values:
            chunk = episodes_in(reading.load(path, spelling), layout, reading, member.name, place)[0]
            return with_rows(chunk.values, reading.options, chunk.length)

        values = end_to_end([reading.source.path_of(name) for name in member.files[""]], read_chunk, reading)
        return [SourceEpisode(counted_steps(values, reading.options), values, is_whole=False)]
    return tables


def joined_tables(loaded: Loaded, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    """The episodes that the files list, or else one table, with the columns of all data files."""
    found = [] if loaded.stated is None else [("", [_copy(episode) for episode in loaded.stated])]
    for member in (member for member in loaded.members if member.template in loaded.trees):
        found.append((member.label, _tables(loaded, member, loaded.trees[member.template], layout, reading)))
        for table in found[-1][1] if len(loaded.members) > 1 else ():
            table.origins = dict.fromkeys(table.values, _origin(member, member.files[""], loaded))
    episodes = max((own for _, own in found), key=len, default=[SourceEpisode(0, {}, is_whole=False)])
    for label, own in (pair for pair in found if pair[1] is not episodes):
        if len(own) == len(episodes):
            odd = unmatched([each.label for each in episodes], [each.label for each in own])
            if odd and len({episode.length for episode in episodes}) == 1:  # otherwise the lengths show a mismatch
                raise UnsettledError(
                    f"{label!r} lists other episodes than the file beside it. To go without those that only one of "
                    f"them has, use {option('drop', ','.join(odd))}."
                )
            for episode, other in zip(episodes, own, strict=True):
                origin = next(iter(other.origins.values()), None)
                _join(episode, _named_apart(other.values, episode.values, label), origin)
                episode.length = counted_steps(episode.values, reading.options) if other.length else episode.length
        elif len(own) == 1:
            values = {key: _listed_by_episode(key, value, len(episodes)) for key, value in own[0].values.items()}
            share_out(_named_apart(values, episodes[0].values, label), episodes, reading, is_whole_file=True)
        elif own:
            raise UnsettledError(f"the counts differ: it has {len(episodes):,} episodes, and {label!r} {len(own):,}.")
    return episodes


def _origin(member: Member, files: Sequence[str], loaded: Loaded) -> Origin:
    """Its label is what its path says, since a lone camera's column is called `obs` whatever its file is."""
    shared = posixpath.commonpath([posixpath.dirname(own.template) for own in loaded.members if not own.is_shared])
    levels = without_suffix(member.template).removeprefix(shared).strip("/").split("/")
    levels = levels[:-1] if member.has_steps and len(levels) > 1 else levels
    return Origin("/".join(filter(None, map(words_of, levels))) or member.label, tuple(files))


def _join(episode: SourceEpisode, values: Values, origin: Origin | None) -> None:
    episode.values |= values
    episode.origins = {**episode.origins, **dict.fromkeys(values if origin else (), origin or Origin())}


def _listed_by_episode(key: str, value: Any, count: int) -> Any:
    """A description of the whole file may list its episodes. A short list must say so by its name."""
    is_list = isinstance(value, Attribute) and value.value.shape[:1] == (count,)
    return value.value if is_list and (count > 16 or re.fullmatch(EPISODE_WORD, head_of(key))) else value


def _copy(episode: SourceEpisode) -> SourceEpisode:
    return replace(episode, values=dict(episode.values), history=dict(episode.history))


def _named_apart(values: Values, taken: Values, label: str) -> Values:
    def apart(key: str) -> str:
        return unused(label if label.endswith(f"/{key}") else f"{label}/{key}", taken)

    return {apart(key) if key in taken else key: value for key, value in values.items()}


def _comes_after_cutting(member: Member, layout: Layout) -> bool:
    is_numbered = layout.frame_numbers not in (None, NONE) and member.has_steps and member.media
    return ITEM in member.template or member.media == "gif" or bool(is_numbered)


def add_frames(tables: list[SourceEpisode], loaded: Loaded, layout: Layout, reading: Reading) -> None:
    """Frames that run through all the rows become columns before the cutting, which may reorder the rows."""
    for member in loaded.members:
        if is_dropped(member, reading):
            share_out({member.name: DROPPED}, tables, reading, is_whole_file=False)
        elif member.media and not _comes_after_cutting(member, layout):
            files, log = member.files[""], Table(dict(tables[0].values), reading.options) if len(tables) == 1 else None
            _add(cameras.frames_of(member, files, None, reading, log), _origin(member, files, loaded), tables, reading)


def _add(values: Values, origin: Origin, episodes: list[SourceEpisode], reading: Reading) -> None:
    if len(episodes) > 1:
        share_out(values, episodes, reading, is_whole_file=False)
    elif episodes:
        _join(episodes[0], values, origin)
        if not episodes[0].is_whole:
            episodes[0].length = Table(episodes[0].values, reading.options).steps


def cut_tables(tables: list[SourceEpisode], loaded: Loaded, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    if loaded.stated is not None and not (reading.options.axes or reading.source.read):
        layout = structs.replace(layout, axes=None)  # a named format has turned its own
    runs = [run for table in tables for run in split_by_axes(table, layout, reading)]
    return [episode for run in runs for episode in cut_into_episodes(run, layout, reading)]


def item_keys(episodes: list[SourceEpisode], how: str, items: Sequence[str], reading: Reading) -> list[str | None]:
    """For each episode, its item by the column or label that `how` names. None if it has none."""
    by_number = {str(numbers[-1]): name for name in items if (numbers := numbers_in(name))}
    known = (by_number if len(by_number) == len(items) else {}) | {name: name for name in items}
    keys = []
    for episode in episodes:
        value = episode.label if how == BY_LABEL else episode.values.get(how)
        value = value.value if isinstance(value, Attribute) else value
        if isinstance(value, ARRAYS):
            first = span(value, 0, 1) if value.ndim else value
            value = None if 0 in value.shape else whole(first).ravel().tolist()[0]
        text = str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
        keys.append(known.get(normalised(text)) or known.get("".join(map(str, numbers_in(text)[-1:]))))
    return keys


def _attach(episodes: list[SourceEpisode], member: Member, loaded: Loaded, layout: Layout, reading: Reading) -> None:
    if ITEM not in member.template:
        shares = [(episodes, member.files[""])]
    elif layout.episode_numbers not in (None, BY_ORDER):
        keys = item_keys(episodes, layout.episode_numbers or "", list(member.files), reading)
        shares = [([own], member.files[key]) for own, key in zip(episodes, keys, strict=True) if key is not None]
    elif len(member.files) == len(episodes):
        shares = [([episode], files) for episode, files in zip(episodes, member.files.values(), strict=True)]
    else:
        raise SourceError(
            f"the counts differ: it has {len(episodes):,} episodes, and there are {len(member.files):,} such as "
            f"{member.first}. To go without those, use {option('drop', member.name or member.first)}."
        )
    for own, files in shares:
        reading.notes.files_used += len(files) * (ITEM in member.template)
        if cameras.attach_by_number(own, member, files, layout.frame_numbers or NONE, reading):
            continue
        if member.media:
            values = cameras.frames_of(member, files, sum(episode.length for episode in own) or None, reading)
        else:
            one = member._replace(files={"": files})
            values = _tables(loaded, one, _content(loaded, member, files, reading), layout, reading)[0].values
        if len(own) == 1 and own[0].length:
            _join(own[0], _named_apart(values, own[0].values, member.label), _origin(member, files, loaded))
        else:
            _add(values, _origin(member, files, loaded), own, reading)


def with_all_files(loaded: Loaded, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    """Streams that disagree are put on one clock first, since only a table of steps can be cut."""
    tables = joined_tables(loaded, layout, reading)
    add_frames(tables, loaded, layout, reading)
    episodes = cut_tables(with_one_clock(tables, layout, reading, is_complete=False), loaded, layout, reading)
    played = [episode for episode in episodes if episode.length] or episodes
    for member in loaded.members:
        if _comes_after_cutting(member, layout) and not is_dropped(member, reading):
            _attach(played, member, loaded, layout, reading)
    return episodes


def episodes_of(loaded: Loaded, layout: Layout, reading: Reading) -> list[SourceEpisode]:
    episodes = with_one_clock(with_all_files(loaded, layout, reading), layout, reading, is_complete=True)
    if layout.paths and loaded.members:
        played = [episode for episode in episodes if episode.length] or episodes
        cameras.attach_by_paths(played, layout.paths, reading.source.path_of(loaded.members[0].first).parent, reading)
    if loaded.members:
        _add_what_the_names_tell(episodes, loaded, reading)
    for episode in episodes:
        finish(episode, reading.options)
    if not any(episode.length for episode in episodes):
        raise SourceError("it is empty: it holds no steps.")
    return episodes


def _add_what_the_names_tell(episodes: list[SourceEpisode], loaded: Loaded, reading: Reading) -> None:
    part, files = loaded.part, loaded.part.detail
    gifs = [member for member in loaded.members if member.media == "gif"]
    has_gif_folder = any(ITEM in member.template and not member.is_shared for member in gifs)
    for demo, episode in enumerate(episodes):
        if (has_gif_folder and files.key) or "demoX" in episode.values:  # a file is a task, as in meta-imitation
            task = np.array(writable(part.name), object) if files.number is None else np.array(files.number)
            episode.values.setdefault("task", Attribute(task))
            episode.values.setdefault("demo", Attribute(np.array(demo)))
    for name, column in files.tables_of_episodes.items():
        values, rows = table_of_episodes(name, column, reading)
        row = row_of(part, rows)
        for episode in episodes if row is not None else ():
            own = {key: described(item(value, row or 0)) for key, value in values.items()}
            episode.values |= _named_apart(own, episode.values, listed_name(name, 1))


def listed_name(path: str, levels: int) -> str:
    """The end of a path without its suffix. With 2 levels, `runs/train/ep3.npz` gives `train/ep3`."""
    return "/".join(without_suffix(path).split("/")[-levels:])


def row_of(part: Part, rows: Mapping[str, int]) -> int | None:
    """A table of episodes may call a part by its path, its name, its number or its folder."""
    folder = part.name.rpartition("/")[0]
    names = [listed_name(part.name, 2), listed_name(part.name, 1), *part.detail.key[-1:], listed_name(folder, 1)]
    return next((rows[name] for name in names if name in rows), None)


def table_of_episodes(name: str, column: str, reading: Reading) -> tuple[Values, dict[str, int]]:
    """The file's columns, and the row that has each name in `column`. A dict of episodes has its keys under ""."""
    path = reading.source.path_of(name)

    def parse() -> tuple[Values, dict[str, int]]:
        content = unwrapped(reading.load(path))
        is_keyed = isinstance(content, dict) and all(isinstance(child, dict) for child in content.values())
        values = flatten(list(content.values()) if is_keyed else content, reading)
        names = Table(values, reading.options).vector(column)
        if is_keyed and not column:
            names = np.array(list(content), object)
        texts = [] if names is None else [str(each).replace("\\", "/").rstrip("/") for each in names.tolist()]
        short, long = ({normalised(listed_name(text, n)): row for row, text in enumerate(texts)} for n in (1, 2))
        rows = long | short if len(short) == len(texts) else long
        values = with_rows(values, reading.options)
        sized = {key: value for key, value in values.items() if isinstance(value, ARRAYS) and value.ndim}
        return {key: value for key, value in sized.items() if len(value) == len(texts) or not texts}, rows

    with blaming(path):
        return reading.remembered(path, ("episodes", column), parse)
