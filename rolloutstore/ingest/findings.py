"""Surveys units in parallel, and sorts them into data, bystanders and problems."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from rolloutstore.ingest.journal import Journal
from rolloutstore.ingest.names import find_roles, name_pattern
from rolloutstore.ingest.protocol import Source, Unit
from rolloutstore.ingest.report import Notes, progress_bar
from rolloutstore.ingest.survey import Signature, Surveyed, survey
from rolloutstore.ingest.workers import Workers


@dataclass
class Findings:
    data: list[tuple[Unit, Surveyed]] = field(default_factory=list)
    bystanders: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    pictures: bool = False
    rank: int = 0


@dataclass(frozen=True)
class _Remarks:
    guesses: tuple[str, ...]
    left_out: tuple[str, ...]


def gather(
    source: Source, units: list[Unit], journal: Journal, workers: Workers, notes: Notes, progress: bool
) -> Findings:
    findings = Findings(rank=journal.rank)
    seen: list[tuple[Unit, Surveyed, int, _Remarks, dict[str, Any]]] = []
    shared: dict[Any, Any] = {}  # equal findings are kept once, however many files there are
    batches = workers.batches(units)
    with (
        workers.results(survey, [(source, batch) for batch in batches]) as results,
        progress_bar("Looking", len(units), "file", progress) as bar,
    ):
        for batch, result in zip(batches, results, strict=True):
            for unit, found in zip(batch, result, strict=True):
                reading, found.reading = found.reading, None
                found.signatures = [shared.setdefault(signature, signature) for signature in found.signatures]
                remarks = _Remarks(tuple(reading.guesses), tuple(reading.left_out)) if reading else _Remarks((), ())
                rank = max((_rank(unit, s, source) for s in found.signatures[:1] + found.signatures[-1:]), default=0)
                seen.append((unit, found, rank, shared.setdefault(remarks, remarks), reading.attrs if reading else {}))
                findings.rank = max(findings.rank, rank)
                findings.used |= reading.used if reading else set()
                findings.pictures |= bool(reading and reading.pictures)
            bar.update(len(batch))
    best = [
        *journal.entries,
        *(unit.name for unit, found, rank, _, _ in seen if rank == findings.rank and not found.problem),
    ]
    series, suffixes = set(map(name_pattern, best)), {PurePosixPath(name).suffix for name in best}
    for unit, found, rank, remarks, attrs in seen:
        is_kin = name_pattern(unit.name) in series
        if found.problem:
            unrelated = found.is_foreign or (unit.incidental and PurePosixPath(unit.name).suffix not in suffixes)
            is_bystander = bool(best) and unrelated and not is_kin
        else:
            is_bystander = rank < findings.rank and not is_kin
        if is_bystander:
            findings.bystanders.append(unit.name)
        elif found.problem:
            findings.problems.append(found.problem)
        else:
            findings.data.append((unit, found))
            notes.guesses |= dict.fromkeys(remarks.guesses)
            notes.left_out |= dict.fromkeys(remarks.left_out)
            for key, value in attrs.items():
                if findings.attrs.setdefault(key, value) != value:
                    findings.attrs[f"{unit.name}#{key}"] = value
    return findings


def _rank(unit: Unit, signature: Signature, source: Source) -> int:
    """Beside files with observations and actions, a log of returns or a model's weights is no episode."""
    keys = [found.key for found in signature.fields if found.shape and not found.described]
    roles = {"obs", "action"} & set(find_roles(keys, source.options.rename).values())
    if len(roles) == 2 or (roles and not unit.incidental):
        return 3
    return 2 if roles else 1
