"""Decides what a run writes. The plan alone cuts the segments, so any workers give the same store."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolloutstore.errors import ArgumentError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest import Manifest
from rolloutstore.format.schema import DTYPES, Column, following_renames
from rolloutstore.ingest.contract import COLUMN, Contract
from rolloutstore.ingest.findings import Findings
from rolloutstore.ingest.fitting import fitted_to_store
from rolloutstore.ingest.journal import Entry, Journal, Runs, from_runs, to_runs
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.report import Notes, Problem, refusal
from rolloutstore.ingest.source import Source, Unit
from rolloutstore.ingest.survey import LOOSE_JPEG, Signature
from rolloutstore.ingest.vote import alignment_of, check_names, settle
from rolloutstore.messages import counted
from rolloutstore.writing.new_segment import SEGMENT_BYTES

_LEAST_SEGMENT_BYTES = 8 << 20
_LOSSY_RATIO, _VIDEO_RATIO = 16, 64
_SEGMENTS_TO_SHARE = 32  # a small source is still cut this often, to keep many cores busy


@dataclass(frozen=True, slots=True)
class Piece:
    """Some episodes of one unit."""

    unit: Unit
    stamp: str
    episodes: Runs


@dataclass
class Plan:
    segments: list[list[Piece]] = field(default_factory=list)
    segment_bytes: int = 0
    episodes: int = 0
    steps: int = 0
    working_bytes: int = 0
    alignment: str | None = None
    attrs: dict[str, Any] = field(default_factory=dict)


def located(source: Source, unit: str, label: str) -> str:
    return f"{source.root / unit}, episode {label}" if label else str(source.root / unit)


def make_plan(
    source: Source,
    findings: Findings,
    journal: Journal,
    journals: list[Journal],
    manifest: Manifest | None,
    notes: Notes,
    skip: bool,
) -> Plan:
    """Also queues the plan's episodes in `journal`."""
    options = source.options
    wanted, short = {}, 0
    counts: Counter[Signature] = Counter()
    for unit, found in findings.data:
        held = set(from_runs(journal.entries[unit.name].held)) if unit.name in journal.entries else ()
        indices = [i for i, s in enumerate(found.signatures) if i not in held and s.length >= options.min_length]
        counts.update(found.signatures[index] for index in indices)
        wanted[unit.name] = to_runs(indices)
        short += len(found.signatures) - len(held) - len(indices)
    if short:
        notes.leave_out(f"{counted(short, 'episode')}: shorter than `min_length`, which is {options.min_length}", False)
    is_new = not journal.contract.rules
    if counts:
        journal.contract = settle(counts, options, journal.contract, notes)
        if is_new and not journal.has_inherited_options:
            keys = {found.key for signature in counts for found in signature.fields}
            check_names(options, journal.contract, [*sorted(keys), *findings.dropped])
        if is_new and manifest and manifest.schema.columns:
            others = [other for other in journals if other is not journal]
            journal.contract = fitted_to_store(journal.contract, manifest, others, journal.source)
            journal.renames_followed = len((manifest.conversion or {}).get("renamed", []))
    causes = {signature: journal.contract.misfit(signature) for signature in counts}
    problems, queue = list(findings.problems), []
    for unit, found in findings.data:
        indices = from_runs(wanted[unit.name])
        misfits = {index: cause for index in indices if (cause := causes[found.signatures[index]])}
        problems += [Problem(f"{located(source, unit.name, found.labels[i])}: {why}") for i, why in misfits.items()]
        entry = Entry(found.stamp, len(found.signatures), [], to_runs(set(indices) - set(misfits)), [])
        entry.held = to_runs(set(range(entry.count)) - set(indices))
        journal.entries.pop(unit.name, None)
        journal.entries[unit.name] = entry
        queue.append((unit, found, entry))
    fitting = {signature: count for signature, count in counts.items() if not causes[signature]}
    if problems and (not skip or (is_new and not fitting)):
        raise refusal(problems, skip, has_good=not is_new or sum(fitting.values()) >= len(problems))
    notes.skipped += [problem.text for problem in problems]
    if is_new:
        _check_something_is_left(source, journal, findings, bool(fitting))
    _note_trims(fitting, journal.contract, notes)
    sizes = {signature: working_bytes(journal.contract, signature, options) for signature in fitting}
    names = {key: rule.name for key, rule in journal.contract.rules.items() if rule.kind == COLUMN}
    plan = Plan(attrs=following_renames(findings.attrs, names), episodes=sum(fitting.values()))
    plan.steps = sum(signature.length * count for signature, count in fitting.items())
    plan.working_bytes = sum(sizes[signature] * count for signature, count in fitting.items())
    share = max(_LEAST_SEGMENT_BYTES, plan.working_bytes // _SEGMENTS_TO_SHARE)
    begun = (manifest.conversion or {}).get("segment_bytes") if manifest and not is_new else None
    plan.segment_bytes = begun or min(SEGMENT_BYTES, share)
    plan.alignment = options.alignment or alignment_of(fitting, journal.contract)
    if is_new and manifest and manifest.next_id and len({manifest.alignment, plan.alignment} - {None}) > 1:
        raise SourceError(
            f"{journal.source} is {plan.alignment} and the store {manifest.alignment}, so a row would mean two "
            "things. Use another store, or set `alignment` if the source's is wrong."
        )
    room = 0
    for unit, found, entry in queue:
        for index in from_runs(entry.queued):
            size = sizes[found.signatures[index]]
            if size > room:
                plan.segments.append([])
                room = plan.segment_bytes
            room -= size
            _extend(plan.segments[-1], unit, found.stamp, index)
    return plan


def working_bytes(contract: Contract, signature: Signature, options: Options) -> int:
    """What an episode counts towards a segment: its raw bytes, but a usual share of those for JPEG and video."""
    total, choice = contract.raw_bytes(signature.length), CodecChoice(contract.codecs(options.codec))
    for found in signature.fields:
        rule = contract.rules[found.key]
        if rule.kind == COLUMN and len(rule.shape) > 1:
            column = Column(DTYPES[rule.dtype], rule.shape)
            encoding, raw = choice.encoding_for(rule.name, column), signature.length * column.row_bytes
            is_kept = encoding.keeps_loose_files if found.encoding == LOOSE_JPEG else encoding.automatic
            if encoding.codec.is_lossy or (found.encoding and is_kept):
                total -= raw - raw // (_VIDEO_RATIO if found.encoding == "video" and is_kept else _LOSSY_RATIO)
    return max(1, total)


def _extend(pieces: list[Piece], unit: Unit, stamp: str, index: int) -> None:
    if not pieces or pieces[-1].unit is not unit:
        pieces.append(Piece(unit, stamp, []))
    runs = pieces[-1].episodes
    if runs and runs[-1][1] == index:
        runs[-1][1] += 1
    else:
        runs.append([index, index + 1])


def _check_something_is_left(source: Source, journal: Journal, findings: Findings, has_episodes: bool) -> None:
    options, where = source.options, Path(source.root, findings.data[0][0].name if findings.data else "")
    if not has_episodes:
        longest = max((s.length for _, found in findings.data for s in found.signatures), default=0)
        raise ArgumentError(f"`min_length` is {options.min_length}, and the longest episode has {longest} steps.")
    if not any(rule.kind == COLUMN for rule in journal.contract.rules.values()):
        raise SourceError(f"{where}: no column with a row for each step is left to store. Check `drop`.")
    if (options.resize or options.gray or options.bgr) and not (findings.pictures or journal.has_inherited_options):
        raise ArgumentError("`resize`, `gray` and `bgr` change pictures, but no column of this source holds any.")


def _note_trims(signatures: dict[Signature, int], contract: Contract, notes: Notes) -> None:
    cut: Counter[tuple[str, str]] = Counter()
    for signature, count in signatures.items():
        for found in signature.fields:
            rule = contract.rules[found.key]
            if rule.kind == COLUMN and (found.shape[0] > signature.length + rule.final or found.history > rule.history):
                is_plan = contract.is_plan(found, signature)
                cut[found.key, "they were planned and never ran" if is_plan else "`trim` cuts them"] += count
    for (key, why), count in cut.items():
        place = "before the first" if contract.trim == "start" else "past the last"
        notes.leave_out(f"the rows of {key!r} {place} step, trimmed in {counted(count, 'episode')}: {why}", False)
    for key, rule in contract.rules.items():
        if rule.final and signatures:
            notes.guess(f"{key!r} has one row more than there are steps, which is kept as its final row")
