"""Compares a store with its source: bit for bit, except for frames that were given a lossy codec."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.api import Store
from rolloutstore.errors import ArgumentError, SchemaError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest import read_manifest
from rolloutstore.ingest.contract import NOTHING, Contract
from rolloutstore.ingest.findings import gather
from rolloutstore.ingest.fitting import follow_edits, note_edits
from rolloutstore.ingest.journal import Journal, Runs, episode_name, from_runs, read_journals, unit_name
from rolloutstore.ingest.plan import located
from rolloutstore.ingest.registry import Lister, source_path
from rolloutstore.ingest.report import Notes, listed, section
from rolloutstore.ingest.rows import blocks
from rolloutstore.ingest.source import Listing, Source, Unit
from rolloutstore.ingest.survey import read_unit, stamp_of
from rolloutstore.ingest.workers import Workers
from rolloutstore.pictures import block_means
from rolloutstore.platform import usable_cores
from rolloutstore.store.episode import Episode
from rolloutstore.store.snapshot import latest_snapshot
from rolloutstore.store.store import snapshot_of
from rolloutstore.urls import store_root
from rolloutstore.writing.new_segment import EpisodeData

# A unit, the episodes of it to compare (None: all), and the ids of those in the store by their source.
_Job = tuple[Unit, Runs | None, dict[str, int]]
_SAMPLES = 4
_LOSSY_LEVELS = 24  # of 255. The worst settings of jpeg and video move the means of blocks by up to 22 on average
_UNPROVEN = (
    "This reads the source by the store's own recipe. So it cannot prove that the episodes are cut in the right "
    "places, or that the columns mean what their names say. Look at some episodes before you delete the original."
)


def compare_with_source(
    store_path: str | os.PathLike[str], src: str | os.PathLike[str], *, read: Callable[[Path], Any] | None = None
) -> str:
    """Returns text that says what was compared, and what that cannot prove. Any difference raises `SourceError`."""
    root, workers, notes = store_root(store_path), Workers(usable_cores()), Notes()
    manifest = read_manifest(root)
    journals = read_journals(root, manifest)
    if not journals:
        raise SourceError(f"{root} was not made by `convert`, so it has no source to compare with.")
    for journal in journals:
        follow_edits(journal, manifest)
    with ExitStack() as cleanup:
        function = cleanup.enter_context(workers.carrying(read)) if read else None
        journal, source, listing = _find_journal(Lister(source_path(src), root, cleanup, function), journals)
        # The audit runs again, since a store may be older than it.
        findings = gather(source, listing, list(listing.units), journal, workers, notes, progress=False)
        source = replace(source, recipe=findings.recipe)
        known = {unit.name: unit for unit in listing.units if unit.name in journal.entries}
        problems = differences(root, source, journal, [(unit, None) for unit in known.values()], workers)
    problems += [problem.text for problem in findings.problems if problem.text not in problems]
    problems += [f"{source.root / u.name}: it is not in the store." for u, _ in findings.data if u.name not in known]
    gone = [name for name in journal.entries if name not in known]
    problems += [f"{source.root / name}: the store has it, and the source does not." for name in gone]
    store = Store(latest_snapshot(root))
    found = _ids_by_unit(store, journal)
    others = found.pop(None, {})
    if others and len(journals) == 1 and not journal.prefix:
        problems.append(f"{root}: it has episodes that are not from this source, such as id {min(others.values())}.")
    if problems:
        raise SourceError(f"The store differs from its source.\n{listed(problems)}")
    ours = store[np.isin(store.episodes["id"], [number for ids in found.values() for number in ids.values()])]
    changes = [f"`{name}`" for name in ("dtypes", "resize", "gray") if getattr(source.options, name)]
    after = f" after {' and '.join(changes)}, which cannot be undone" if changes else ""
    lines = [f"All {len(ours):,} episodes and {ours.num_steps:,} steps equal the source bit for bit{after}."]
    if lossy := ", ".join(map(repr, _lossy_columns(journal.contract, source))):
        lines[0] = f"{lines[0][:-1]}, except for {lossy}: with a lossy codec, frames were only checked to look alike."
    lines += [f"The store's other {len(store) - len(ours):,} episodes came from elsewhere."] if others else []
    note_edits(journal.contract, manifest, notes)
    lines += section("Not stored", list(dict.fromkeys([*journal.left_out, *notes.left_out])))
    lines += section("Assumed", list(dict.fromkeys([*journal.doubts, *notes.doubts])))
    return "\n".join([*lines, _UNPROVEN])


def _find_journal(lister: Lister, journals: list[Journal]) -> tuple[Journal, Source, Listing]:
    """Of a store's sources, the one at the lister's path."""
    fitting = [journal for journal in journals if journal.has_function == bool(lister.read)]
    fitting.sort(key=lambda journal: journal.source != str(lister.path))
    at_path = [journal for journal in journals if journal.source == str(lister.path)]
    if not fitting or (at_path and fitting[0] not in at_path):
        how = "without a `read` function" if lister.read else "with a `read` function. Give it again, as --read"
        raise ArgumentError(f"{lister.destination} was converted {how}.")
    for journal in fitting if len(fitting) > 1 else ():
        with suppress(SourceError):
            source, listing = lister(journal.recipe)
            known = [unit for unit in listing.units if unit.name in journal.entries]
            if is_same_source(lister.destination, source, journal, known):
                return journal, source, listing
    return fitting[0], *lister(fitting[0].recipe)


def is_same_source(root: Path, source: Source, journal: Journal, known: list[Unit]) -> bool:
    """Whether units that have the journal's names have its data too. Two collectors name their files alike."""
    if any(stamp_of(unit, source) == journal.entries[unit.name].stamp for unit in known):
        return True
    stored = _ids_by_unit(Store(latest_snapshot(root)), journal)
    sample = [(unit, journal.entries[unit.name].held) for unit in known if unit.name in stored][:_SAMPLES]
    return len(differences(root, source, journal, list(sample), Workers(1))) < len(sample)


def differences(
    root: Path, source: Source, journal: Journal, units: list[tuple[Unit, Runs | None]], workers: Workers
) -> list[str]:
    """With runs, the question is whether the source has changed, so what was edited in the store is passed over."""
    ids = _ids_by_unit(Store(latest_snapshot(root)), journal)
    jobs: list[_Job] = [(unit, runs, ids.get(unit.name, {})) for unit, runs in units]
    tasks = [(root, source, journal.contract, journal.prefix, batch) for batch in workers.batches(jobs)]
    with workers.results(_compare_units, tasks) as results:
        return [difference for result in results for difference in result]


def _ids_by_unit(store: Store, journal: Journal) -> dict[str | None, dict[str, int]]:
    names = {episode_name(journal.prefix, unit, ""): unit for unit in journal.entries}
    found: dict[str | None, dict[str, int]] = defaultdict(dict)
    for name, number in zip(store.episodes["source"].to_pylist(), store.episodes["id"].to_pylist(), strict=True):
        unit = names.get(unit_name(name, names))
        found[None if name in found[unit] else unit][name] = number
    return found


def _compare_units(root: Path, source: Source, contract: Contract, prefix: str, jobs: list[_Job]) -> list[str]:
    store = Store(latest_snapshot(root))
    positions = store.episodes["id"].to_numpy()
    edited = snapshot_of(store).schema.edited
    unedited = {key: replace(r, kind=NOTHING) if r.name in edited else r for key, r in contract.rules.items()}
    found, lossy = [], _lossy_columns(contract, source)
    for unit, runs, ids in jobs:
        try:
            episodes = read_unit(unit, source)
            wanted = range(len(episodes)) if runs is None else [i for i in from_runs(runs) if i < len(episodes)]
            unmatched = dict(ids)
            for episode in (episodes[i] for i in wanted if episodes[i].length >= source.options.min_length):
                name, where = episode_name(prefix, unit.name, episode.label), located(source, unit.name, episode.label)
                number = unmatched.pop(name, None)
                if runs is not None and number is None:
                    continue
                if number is None:
                    raise SourceError(f"{where}: it is not in the store. It may have been deleted there.")
                stored = store[int(np.searchsorted(positions, number))]
                compared = contract if runs is None else replace(contract, rules=unedited)
                if cause := _difference(stored, compared.apply(episode, name, where), compared, lossy):
                    remark = " The store has been edited since." if edited and runs is None else ""
                    raise SourceError(f"{where}: {cause}.{remark}")
            if unmatched:
                raise SourceError(f"{source.root / unit.name}: it lacks {next(iter(unmatched))}, which the store has.")
        except (SourceError, SchemaError) as error:
            found.append(str(error))
    return found


def _lossy_columns(contract: Contract, source: Source) -> Collection[str]:
    return CodecChoice(contract.codecs(source.options.codec)).lossy_columns(contract.columns())


def _difference(stored: Episode, wanted: EpisodeData, contract: Contract, lossy: Collection[str]) -> str | None:
    if len(stored) != wanted.length:
        return f"it has {wanted.length:,} steps, and episode {stored.id} of the store has {len(stored):,}"
    if missing := [name for name in wanted.columns if name not in stored.keys()]:  # noqa: SIM118
        return f"the store has no column {missing[0]!r}"
    pairs: list[tuple[str, str, Any, Any]] = [(n, repr(n), stored[n], rows) for n, rows in wanted.columns.items()]
    pairs += [(n, f"the history of {n!r}", stored.history(n), rows) for n, rows in wanted.history.items()]
    for name, what, ours, theirs in pairs:
        match = _look_alike if name in lossy else _same
        if ours.shape != theirs.shape:
            return f"{what} has the shape {theirs.shape}, and {ours.shape} in the store"
        for block in blocks(theirs):
            a, b = ours[block], theirs[block]
            if not match(a, b):
                row = next((row for row in range(len(a)) if not match(a[row : row + 1], b[row : row + 1])), 0)
                return f"{what} differs from episode {stored.id} of the store at row {block.start + row}"
    for name in (rule.name for rule in contract.rules.values() if rule.kind != NOTHING):
        if name in wanted.columns:
            continue
        ours, theirs = stored.meta.get(name), wanted.meta.get(name)
        if isinstance(theirs, np.ndarray) and ours is not None:
            is_same = _same(np.asarray(ours, theirs.dtype), theirs)
        else:
            is_same = type(ours) is type(theirs) and ours == theirs
        if not is_same:
            return f"{name!r} differs from episode {stored.id} of the store"
    return None


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a.dtype.hasobject or b.dtype.hasobject:
        return bool(a.tolist() == b.tolist())
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def _look_alike(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool((abs(block_means(a) - block_means(b)).mean(axis=1) <= _LOSSY_LEVELS).all())
