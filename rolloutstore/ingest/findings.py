"""Surveys units in parallel, agrees on their recipe, and sorts them into data, unrelated files and problems."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rolloutstore.errors import ArgumentError
from rolloutstore.ingest.infer import agreed_answers, dissents, with_answers
from rolloutstore.ingest.journal import Journal
from rolloutstore.ingest.names import find_roles, name_pattern
from rolloutstore.ingest.protocol import READ_HINT
from rolloutstore.ingest.recipe import Answers, Recipe, writable
from rolloutstore.ingest.report import Notes, Problem, progress_bar
from rolloutstore.ingest.source import Listing, Source, Unit
from rolloutstore.ingest.survey import Surveyed, survey
from rolloutstore.ingest.workers import Workers
from rolloutstore.messages import counted

_FEW_FILES = 8
_NOTE_SUFFIXES = (".md", ".txt", ".rst", ".log", ".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cfg", ".ini")
_NOTE_BYTES = 1 << 20


@dataclass
class Findings:
    recipe: Recipe
    data: list[tuple[Unit, Surveyed]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    dropped: set[str] = field(default_factory=set)
    pictures: bool = False
    has_inferred: bool = False
    rank: int = 0  # how much the best units look like episodes


def relative(path: Path | str, root: Path) -> str:
    return Path(path).relative_to(root).as_posix() if Path(path).is_relative_to(root) else str(path)


def gather(
    source: Source,
    listing: Listing,
    units: list[Unit],
    journal: Journal,
    workers: Workers,
    notes: Notes,
    progress: bool,
) -> Findings:
    findings = Findings(source.recipe, attrs=dict(listing.attrs))
    ignored = [unit for unit in units if source.recipe.ignores(writable(unit.name))]
    units = [unit for unit in units if not source.recipe.ignores(writable(unit.name))] if ignored else units

    def look(jobs: list[tuple[Unit, Answers]]) -> list[Surveyed]:
        return _survey_all(source, jobs, workers, findings.used, progress)

    surveyed, answers = _under_one_recipe(units, source.recipe, journal, look, findings)
    ranks = [_rank(unit, found, source) for unit, found in zip(units, surveyed, strict=True)]
    findings.rank = max([journal.rank, *ranks])
    best = [*journal.entries, *(unit.name for unit, rank in zip(units, ranks, strict=True) if rank == findings.rank)]
    series, suffixes = set(map(name_pattern, best)), {os.path.splitext(name)[1] for name in best}
    unrelated, formats = [], set(listing.formats)
    for unit, found, rank in zip(units, surveyed, ranks, strict=True):
        if found.problem:
            is_unrelated = found.is_foreign or (unit.incidental and os.path.splitext(unit.name)[1] not in suffixes)
        else:
            is_unrelated = rank < findings.rank
        if best and is_unrelated and name_pattern(unit.name) not in series:
            unrelated.append(unit)
            del answers[unit.name]
            continue
        formats.update(found.remarks.formats)
        if found.problem:
            findings.problems.append(found.problem)
        else:
            _take(unit, found, findings, notes)
    for group, why in (
        (unrelated, "they hold no episodes like the other files'"),
        (ignored, "the recipe ignores them"),
    ):
        names = [name for unit in group for name in _file_names(unit, source)]
        is_data = group is unrelated and not all(name.lower().endswith(".json") for name in names)
        notes.leave_files(names, why, is_data)
    _account_for_the_rest(source, listing, findings, notes)
    _check_marks_exist(findings, journal)
    recipe = with_answers(source.recipe, answers)
    findings.recipe = replace(
        recipe,
        formats=tuple(sorted(formats)) if recipe.formats is None else recipe.formats,
        ignore=recipe.ignore if journal.entries else (*recipe.ignore, *(writable(unit.name) for unit in unrelated)),
    )
    return findings


def _under_one_recipe(
    units: list[Unit],
    recipe: Recipe,
    journal: Journal,
    look: Callable[[list[tuple[Unit, Answers]]], list[Surveyed]],
    findings: Findings,
) -> tuple[list[Surveyed], dict[str, Answers]]:
    """Each unit as its final answers read it, and those answers."""
    answers = [recipe.answers(unit.name) for unit in units]
    surveyed = look(list(zip(units, answers, strict=True)))

    def look_again(positions: list[int]) -> None:
        for at, found in zip(positions, look([(units[at], answers[at]) for at in positions]), strict=True):
            surveyed[at] = found

    if not journal.is_recipe_given:  # a recipe that was inferred says nothing of a new kind of file
        known = set(journal.outlines)
        new = [at for at, u in enumerate(units) if answers[at] and u.name not in journal.entries]
        strangers = [at for at in new if surveyed[at].outline not in known]
        for at in strangers:
            answers[at] = {}
        look_again(strangers)
    findings.has_inferred = any(found.votes for found in surveyed)
    agreed = agreed_answers(surveyed)
    answers = [{**more, **given} if given else more for more, given in zip(agreed, answers, strict=True)]
    look_again([at for at, found in enumerate(surveyed) if found.outline and dissents(found, agreed[at])])
    for at, more in enumerate(agreed_answers(surveyed)):  # another answer may raise another question
        answers[at] = {**more, **answers[at]} if more.keys() - answers[at].keys() else answers[at]
    return surveyed, {unit.name: given for unit, given in zip(units, answers, strict=True)}


def _survey_all(
    source: Source, jobs: list[tuple[Unit, Answers]], workers: Workers, used: set[str], progress: bool
) -> list[Surveyed]:
    surveyed = []
    shared: dict[Any, Any] = {}  # equal findings are kept once, however many files there are
    with (
        workers.results(survey, [(source, batch) for batch in workers.batches(jobs)]) as results,
        progress_bar("Looking", len(jobs), "file", progress) as bar,
    ):
        for batch in results:
            for found in batch:
                found.signatures = tuple(shared.setdefault(each, each) for each in found.signatures)
                found.labels = shared.setdefault(found.labels, found.labels)
                found.remarks = shared.setdefault(found.remarks, found.remarks)
                found.votes = shared.setdefault(found.votes, found.votes)
                used.update(found.used)
                found.used = ()
            surveyed += batch
            bar.update(len(batch))
    return surveyed


def _take(unit: Unit, found: Surveyed, findings: Findings, notes: Notes) -> None:
    findings.data.append((unit, found))
    findings.pictures |= found.remarks.pictures
    findings.dropped.update(found.remarks.dropped)
    notes.guesses |= dict.fromkeys(found.remarks.guesses)
    notes.doubts |= dict.fromkeys(found.remarks.doubts)
    notes.left_out |= dict(found.remarks.left_out)
    for key, value in json.loads(found.remarks.attrs).items():
        if findings.attrs.setdefault(key, value) != value:
            findings.attrs[f"{unit.name}#{key}"] = value


def _file_names(unit: Unit, source: Source) -> list[str]:
    files = unit.files(source)
    return (
        [relative(path, source.root) for path in files]
        if len(files) <= _FEW_FILES and all(path.is_relative_to(source.root) for path in files)
        else [unit.name]
    )


def _rank(unit: Unit, found: Surveyed, source: Source) -> int:
    """Beside files with observations and actions, a log of returns or a model's weights is no episode."""
    if found.problem:
        return -1
    fields = next(signature.fields for signature in found.signatures if signature.length)
    keys = [each.key for each in fields if (each.shape or each.fault) and not each.described]
    roles = {"obs", "action"} & set(find_roles(keys, source.options.rename).values())
    if source.read or found.remarks.is_stated or len(roles) == 2 or (roles and len(keys) > 1 and not unit.incidental):
        return 3
    return 2 if roles else int(not unit.incidental)


def _account_for_the_rest(source: Source, listing: Listing, findings: Findings, notes: Notes) -> None:
    """The part of the audit that takes the whole source: files that were not read, and episodes that repeat."""
    unread = dict(sorted(listing.ignored.items(), key=lambda pair: -pair[1]))
    why = "`files` leaves them out" if source.options.files else "no converter reads them"
    notes.leave_files(list(unread), why, not source.options.files and _has_data(unread))
    is_description = all(unit.incidental and ".json" in unit.name.lower() for unit, _ in findings.data)
    if findings.data and findings.rank < 2 and is_description and not source.options.files:
        largest = next(iter(unread), "")
        if unread.get(largest, 0) > 4 * listing.size and not largest.lower().endswith(_NOTE_SUFFIXES):
            text = (
                f"{source.root / largest}: no converter reads it, and {findings.data[0][0].name} seems only to "
                f"describe such files. If that is all the data, name it with `files`.\n{READ_HINT}"
            )
            findings.problems.insert(0, Problem(text, False))
            findings.data.clear()
    copies = Counter(digest for _, found in findings.data for digest in found.digests)
    if repeats := sum(copies.values()) - len(copies):
        notes.doubts[
            f"{counted(repeats, 'episode')} with the same numbers as an earlier one will be stored again. "
            "If they are copies, choose among the files with `files`"
        ] = None


def _has_data(sizes: Mapping[str, int]) -> bool:
    def is_note(name: str) -> bool:
        return os.path.splitext(name)[1].lower() in ("", *_NOTE_SUFFIXES) and sizes[name] < _NOTE_BYTES

    return not all(map(is_note, sizes))


def _check_marks_exist(findings: Findings, journal: Journal) -> None:
    """A mark that a file lacks is passed over, so a misspelt one would silently cut nothing."""
    if journal.is_recipe_given and findings.data and not findings.problems and not journal.entries:
        met = {key for _, found in findings.data for key in found.remarks.cut_by}
        sections: Iterable[int | None] = {findings.recipe.section_of(unit.name) for unit, _ in findings.data}
        for section in (findings.recipe.sections[at] for at in sections if at is not None):
            missing = section.answers.get(("marks",), {}).keys() - met
            if missing and findings.recipe.options.boundaries is None:
                raise ArgumentError(f"The recipe cuts episodes by {min(missing)!r}, which no file has to cut by.")
