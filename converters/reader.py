"""The functions that a conversion calls. `rolloutstore.ingest` finds this module through an entry point."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import natural_key, writable
from rolloutstore.ingest.protocol import READ_HINT, FileFormat, FolderFormat, NotRolloutsError, Part, SourceEpisode
from rolloutstore.ingest.recipe import Cells, Layout
from rolloutstore.ingest.report import some
from rolloutstore.ingest.rows import FileError, blaming
from rolloutstore.ingest.source import Examined, Listing, Source

from . import containers
from .audit import Rest, audit, check_nothing_is_lost, digests_of
from .find import Walk
from .formats import FORMATS
from .guess.groups import Grouping, guess_groups
from .guess.layout import describe, guess_layout, structure_of, with_spelling, with_spelling_of, without_spelling
from .guess.series import Looker
from .guess.splits import with_splits_joined
from .read import stated
from .read.groups import ITEM, PartFiles, parts_of, sort_files, with_unique_names
from .read.nesting import unwrapped
from .read.part import Loaded, cut_tables, episodes_of, joined_tables, load
from .read.reading import Reading, forget_files

__all__ = ["check_nothing_is_lost", "examine", "forget_files", "guess_layouts", "list_parts", "read"]
_Format = TypeVar("_Format", FileFormat, FolderFormat)
_CELLS = "cells"  # among the layouts by structure, the one that has the usual kinds of text columns
_FEW_FILES = 8


def _formats(kind: type[_Format], source: Source) -> list[_Format]:
    every = (*containers.plug_ins(), *FORMATS)
    return [each for each in every if isinstance(each, kind) and source.recipe.allows(each.name)]


def list_parts(source: Source, destination: Path, cleanup: ExitStack, scratch: Path | None) -> Listing:
    """Sorts the files by the recipe's groups. For those that fit none, groups are guessed and added to it."""
    start, walk = source.root, Walk(source, _formats(FolderFormat, source), destination, cleanup, scratch)
    walk.run()
    source, names, notes = walk.source, sorted(walk.files, key=natural_key), walk.reading.notes
    files, rest = sort_files(source.recipe.groups, names)
    grouping = Grouping(groups=[], leftovers=[], has_observations=True, is_complete=True)
    if rest:
        with _naming_archives(source):
            source, grouping = _with_guessed_groups(source, names, set(rest), bool(walk.parts))
        files, _ = sort_files(source.recipe.groups, [name for name in names if not source.recipe.ignores(name)])
    groups = source.recipe.groups
    parts = with_unique_names([*walk.parts, *(part for group in groups for part in parts_of(group, files))])
    parts = with_splits_joined(parts, source)
    if not parts:
        raise _nothing_to_convert(start, source, walk.files)
    for group in grouping.groups:
        if len(group.files) > 1 or any(slot in next(iter(group.files)) for slot in ("{step", "{chunk}")):
            folder = posixpath.commonpath([posixpath.dirname(template) for template in group.files])
            files_there = some([template[len(folder) :].lstrip("/") for template in group.files], 6)
            order = ", paired by order" if group.by_order else ""
            notes.guess(f"read together{f' in {folder}' if folder else ''}: {files_there}{order}")
    indirect = [t for group in groups for t in (*group.named_in_rows, *(own for own in group.files if ITEM in own))]
    size = walk.size + sum(walk.files[name] for own in files.values() for name in own)
    return Listing(source, parts, size, notes, Rest(grouping, walk.files, {t: len(files.get(t, ())) for t in indirect}))


def _with_guessed_groups(source: Source, names: list[str], new: set[str], has_parts: bool) -> tuple[Source, Grouping]:
    """The guess sees all files, since those that are grouped already show what the new ones are."""

    def recognises(content: Any) -> bool:
        nodes = [content, content := unwrapped(content), *(content.values() if isinstance(content, dict) else ())]
        return any(own.recognises(node) for own in _formats(FileFormat, source) for node in nodes[:_FEW_FILES])

    grouping = guess_groups(names, Looker(source, recognises), partial(_tables_only, source), has_parts)
    others = [other for other in grouping.leftovers if new.intersection(other.files)]
    taken = {name for other in others for name in other.files}
    files, _ = sort_files(grouping.groups, new - taken)
    groups = [group for group in grouping.groups if files.keys() & {*group.files, *group.named_in_rows}]
    # A later run must not take these for data: neither by a template, nor because the data is no longer beside them.
    lookalikes, _ = sort_files(groups, taken)
    ignore = [name for own in lookalikes.values() for name in own]
    ignore += [
        name for other in others if other.kind == "table" and len(other.files) <= _FEW_FILES for name in other.files
    ]
    recipe = source.recipe
    recipe = replace(
        recipe, groups=(*recipe.groups, *groups), ignore=(*recipe.ignore, *dict.fromkeys(map(writable, ignore)))
    )
    return replace(source, recipe=recipe), grouping._replace(groups=groups, leftovers=others)


def _tables_only(source: Source, part: Part) -> list[SourceEpisode]:
    """A part's episodes without their frames, unless frames are all that it has."""
    members = tuple(own for own in part.detail.members if not own.media and ITEM not in own.template)
    if members:
        part = replace(part, detail=replace(part.detail, members=members))
    reading = Reading(source)
    loaded = _load(part, with_spelling(part, source.recipe.layout_of(part.name), {}, reading), reading)
    layout = guess_layout([loaded], reading)
    if not members:
        return episodes_of(loaded, layout, reading)
    return cut_tables(joined_tables(loaded, layout, reading), loaded, layout, reading)


def _nothing_to_convert(start: Path, source: Source, files: Mapping[str, int]) -> SourceError:
    only = f", only {some(sorted(files, key=lambda name: -files[name]), 3)}" if files else ""
    if source.options.files:
        return SourceError(f"{start} has nothing to convert that fits `files`, {source.options.files}{only}.")
    return SourceError(f"{start} holds nothing to convert{only}. docs/sources.md lists the formats.\n{READ_HINT}")


@contextmanager
def _naming_archives(source: Source) -> Iterator[None]:
    """An error names a file in an archive by the archive's path, and not by where it was unpacked."""
    try:
        yield
    except SourceError as error:
        for name, folder in source.elsewhere.items():
            if (source.root / name).is_file():
                error.args = (str(error).replace(str(folder), str(source.root / name)),)
        raise


def _load(part: Part, layout: Layout, reading: Reading) -> Loaded:
    source, detail = reading.source, part.detail
    if isinstance(detail, FileError):
        raise FileError(str(detail))
    if isinstance(detail, PartFiles):
        return load(part, layout, _formats(FileFormat, source), reading)
    if detail is None:
        return Loaded(part, layout, stated.from_function(source.path_of(part.name), reading))
    own = next(each for each in _formats(FolderFormat, source) if each.name == detail.format_name)
    return Loaded(part, layout, stated.from_folder(own, source.path_of(detail.folder), detail.part, reading))


def guess_layouts(
    source: Source, samples: Sequence[tuple[Part, Layout]], known: Mapping[str, Layout]
) -> dict[str, Layout]:
    """`known`, and a layout for each new structure among the samples. A sample comes with its given answers."""
    layouts, alike = dict(known), defaultdict(list)
    cells: dict[str, Cells] = dict(known.get(_CELLS, Layout()).cells)
    for part, given in (sample for sample in samples if isinstance(sample[0].detail, PartFiles)):
        with suppress(SourceError), blaming(part.name):  # `examine` meets the fault too, and reports it
            reading = Reading(source)
            spelled = with_spelling(part, given, {}, reading)
            for spelling in (spelled, *spelled.parts.values()):
                cells |= {name: kind for name, kind in spelling.cells.items() if cells.get(name, "number") == "number"}
            loaded = _load(part, spelled, reading)
            alike[structure_of(loaded)].append((loaded, reading))
    for structure, own in alike.items():
        with suppress(SourceError), blaming(structure):
            if structure not in layouts:
                own[0][1].budget.stored = sum(reading.budget.stored for _, reading in own)
                layouts[structure] = without_spelling(guess_layout([loaded for loaded, _ in own], own[0][1]))
    return layouts | ({_CELLS: Layout(cells=cells)} if cells else {})


def examine(source: Source, part: Part, given: Layout, known: Mapping[str, Layout]) -> Examined:
    """Reads and audits a part by the layout for its structure, or else by a guess of its own."""
    with _naming_archives(source), blaming(source.place(part.name)):
        loading = Reading(source)
        spelled = with_spelling(part, given, known.get(_CELLS, Layout()).cells, loading)
        loaded = _load(part, spelled, loading)
        if (shared := known.get(structure_of(loaded))) is not None:
            with suppress(SourceError):
                examined = _audited(loaded, with_spelling_of(shared, spelled), given, loading)
                if not _has_other_units(loaded, examined, loading):
                    return examined
        try:
            return _audited(loaded, guess_layout([loaded], loading.fresh()), given, loading)
        except SourceError as error:
            if isinstance(error.__cause__ or error, NotRolloutsError) and not source.read:
                error.args = (f"{error}\n{READ_HINT}",)
            raise


def _has_other_units(loaded: Loaded, examined: Examined, loading: Reading) -> bool:
    """Whether the other parts' units of time give a stream an odd rate, and the part alone suggests others."""
    rates = [facts.rate for facts in examined.notes.streams.values() if facts.seconds]
    if not (units := examined.layout.times) or all(0.15 < rate < 2000 for rate in rates):
        return False
    own = guess_layout([loaded], loading.fresh()).times or {}
    return any(own.get(key, unit) != unit for key, unit in units.items())


def _audited(loaded: Loaded, layout: Layout, given: Layout, loading: Reading) -> Examined:
    reading, options = loading.fresh(), loading.options
    reading.notes.add(loading.notes, "")
    episodes = episodes_of(loaded, layout, reading)
    if loaded.stated is None or loading.source.read:
        audit(episodes, loaded, layout, given, reading)
    for line in describe(layout, given):
        reading.notes.guess(line)
    played = [episode for episode in episodes if episode.length and not episode.is_exact]
    return Examined(episodes, layout, reading.notes, digests_of(played, options) if played else [])


def read(source: Source, part: Part) -> list[SourceEpisode]:
    """By the recipe alone."""
    with _naming_archives(source), blaming(source.place(part.name)):
        reading, layout = Reading(source), source.recipe.layout_of(part.name)
        return episodes_of(_load(part, layout, reading), layout, reading)
