"""Surveys units in parallel, and sorts them into data, bystanders and problems."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from rolloutstore.ingest.journal import Journal
from rolloutstore.ingest.names import find_roles, name_pattern
from rolloutstore.ingest.protocol import Source, Unit
from rolloutstore.ingest.report import Notes, progress_bar
from rolloutstore.ingest.survey import Surveyed, survey
from rolloutstore.ingest.workers import Workers

_FEW_FILES = 8


@dataclass
class Findings:
    data: list[tuple[Unit, Surveyed]] = field(default_factory=list)
    bystanders: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    pictures: bool = False
    rank: int = 0  # how much the best units look like episodes


def gather(
    source: Source, units: list[Unit], journal: Journal, workers: Workers, notes: Notes, progress: bool
) -> Findings:
    findings = Findings()
    surveyed = _survey_all(source, units, workers, findings.used, progress)
    ranks = [_rank(unit, found, source) for unit, found in zip(units, surveyed, strict=True)]
    findings.rank = max([journal.rank, *ranks])
    best = [*journal.entries, *(unit.name for unit, rank in zip(units, ranks, strict=True) if rank == findings.rank)]
    series, suffixes = set(map(name_pattern, best)), {os.path.splitext(name)[1] for name in best}
    for unit, found, rank in zip(units, surveyed, ranks, strict=True):
        if found.problem:
            is_unrelated = found.is_foreign or (unit.incidental and os.path.splitext(unit.name)[1] not in suffixes)
        else:
            is_unrelated = rank < findings.rank
        if best and is_unrelated and name_pattern(unit.name) not in series:
            files = [os.path.relpath(path, source.root) for path in unit.files(source)]
            findings.bystanders += files if len(files) <= _FEW_FILES else [unit.name]
        elif found.problem:
            findings.problems.append(found.problem)
        else:
            findings.data.append((unit, found))
            findings.pictures |= found.remarks.pictures
            notes.guesses |= dict.fromkeys(found.remarks.guesses)
            notes.left_out |= dict.fromkeys(found.remarks.left_out)
            for key, value in json.loads(found.remarks.attrs).items():
                if findings.attrs.setdefault(key, value) != value:
                    findings.attrs[f"{unit.name}#{key}"] = value
    return findings


def _survey_all(source: Source, units: list[Unit], workers: Workers, used: set[str], progress: bool) -> list[Surveyed]:
    surveyed = []
    shared: dict[Any, Any] = {}  # equal findings are kept once, however many files there are
    with (
        workers.results(survey, [(source, batch) for batch in workers.batches(units)]) as results,
        progress_bar("Looking", len(units), "file", progress) as bar,
    ):
        for batch in results:
            for found in batch:
                found.signatures = tuple(shared.setdefault(each, each) for each in found.signatures)
                found.labels = shared.setdefault(found.labels, found.labels)
                found.remarks = shared.setdefault(found.remarks, found.remarks)
                used.update(found.used)
                found.used = ()
            surveyed += batch
            bar.update(len(batch))
    return surveyed


def _rank(unit: Unit, found: Surveyed, source: Source) -> int:
    """Beside files with observations and actions, a log of returns or a model's weights is no episode."""
    if found.problem:
        return -1
    fields = next(signature.fields for signature in found.signatures if signature.length)
    keys = [each.key for each in fields if (each.shape or each.fault) and not each.described]
    roles = {"obs", "action"} & set(find_roles(keys, source.options.rename).values())
    if len(roles) == 2 or (roles and len(keys) > 1 and not unit.incidental):
        return 3
    return 2 if roles else int(not unit.incidental)
