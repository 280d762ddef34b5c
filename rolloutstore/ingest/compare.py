"""Compares a store with its source: bit for bit, except for frames that were given a lossy codec."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from rolloutstore.api import Store
from rolloutstore.errors import ArgumentError, SchemaError, SourceError
from rolloutstore.format.manifest import read_manifest
from rolloutstore.format.schema import Column, usual_row_bytes
from rolloutstore.format.storage import slices
from rolloutstore.ingest.columns import NOTHING, VALUE, Rules
from rolloutstore.ingest.journal import Journal, Ranges, episode_name, from_ranges, note_edits, part_name, read_journals
from rolloutstore.ingest.names import numbers_in, under
from rolloutstore.ingest.protocol import Part
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.ingest.report import listed, section
from rolloutstore.ingest.source import Lister, Listing, Source, source_path
from rolloutstore.ingest.stored_form import StoredForm
from rolloutstore.ingest.survey import read_part, survey
from rolloutstore.pictures import block_means
from rolloutstore.platform import usable_cores
from rolloutstore.store.episode import Episode, history_of
from rolloutstore.store.snapshot import latest_snapshot
from rolloutstore.store.store import snapshot_of
from rolloutstore.urls import store_root
from rolloutstore.workers import Workers
from rolloutstore.writing.new_segment import EpisodeData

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
    root, workers = store_root(store_path), Workers(usable_cores())
    manifest = read_manifest(root)
    journals = read_journals(root, manifest)
    if not journals:
        raise SourceError(f"{root} was not made by `convert`, so it has no source to compare with.")
    with ExitStack() as cleanup:
        journal, listing = _find_journal(Lister(source_path(src), root, cleanup, read), journals)
        found = survey(listing, listing.parts, journal.earlier, workers, progress=False)
        source, names = found.source, {part.name for part in listing.parts}
        comparison = Comparison(root, source, journal)
        problems = comparison.differences([each.part for each in found.parts], workers)
    problems += [problem.text for problem in found.problems]
    gone = [name for name in journal.entries if name not in names]
    problems += [f"{source.place(name)}: the store has it, and the source does not." for name in gone]
    store, others = comparison.store, comparison.positions.pop(None, {})
    if others and len(journals) == 1 and not journal.prefix:
        first = store[min(others.values())].id
        problems.append(f"{root}: it has episodes that are not from this source, such as id {first}.")
    if problems:
        raise SourceError(f"The store differs from its source.\n{listed(problems)}")
    ours = store[[position for own in comparison.positions.values() for position in own.values()]]
    lines = [_verdict(ours, comparison.form)]
    if others:
        lines.append(f"The store's other {len(store) - len(ours):,} episodes came from elsewhere.")
    note_edits(journal.rules, manifest, found.notes)
    left_out = list(dict.fromkeys([*journal.left_out, *found.notes.left_out]))
    return "\n".join([*lines, *section("Not stored", left_out, len(left_out)), _UNPROVEN])


def _verdict(episodes: Store, form: StoredForm) -> str:
    text = f"All {len(episodes):,} episodes and {episodes.num_steps:,} steps equal the source bit for bit"
    if changes := [f"`{name}`" for name in ("dtypes", "resize", "gray") if getattr(form.source.options, name)]:
        text += f" after {' and '.join(changes)}, which cannot be undone"
    if lossy := ", ".join(map(repr, form.lossy_columns)):
        text += f", except for {lossy}: with a lossy codec, frames were only checked to look alike"
    return f"{text}."


def _find_journal(lister: Lister, journals: list[Journal]) -> tuple[Journal, Listing]:
    """Of a store's sources, the one at the lister's path."""
    fitting = [journal for journal in journals if journal.has_function == bool(lister.read)]
    fitting.sort(key=lambda journal: journal.source != str(lister.path))
    at_path = [journal for journal in journals if journal.source == str(lister.path)]
    if not fitting or (at_path and fitting[0] not in at_path):
        how = "without a `read` function" if lister.read else "with a `read` function. Give it again, as --read"
        raise ArgumentError(f"{lister.destination} was converted {how}.")
    for journal in fitting if len(fitting) > 1 else ():
        with suppress(SourceError):
            listing = list_again(lister, journal, journal.recipe)
            if is_same_source(lister.destination, listing, journal):
                return journal, listing
    return fitting[0], list_again(lister, fitting[0], fitting[0].recipe)


def list_again(lister: Lister, journal: Journal, recipe: Recipe) -> Listing:
    """Lists a source that has a journal, with its parts under the names that they have there."""
    listing = lister(recipe)
    if journal.begun_by_version > 2:
        return listing
    # Version 2 named a part of several files after another of its files, its folder or its number.
    unmatched = journal.entries.keys() - {part.name for part in listing.parts}
    by_numbers = defaultdict(list)
    for name in sorted(unmatched):
        by_numbers[tuple(numbers_in(name))].append(name)
    for at, part in enumerate(listing.parts):
        if unmatched and part.name not in journal.entries and part.files:
            alike = [name for name in by_numbers[tuple(numbers_in(part.name))] if name in unmatched]
            own = unmatched.intersection(part.files) or [n for n in alike if n == "." or under(part.files[0], n)]
            for name in sorted(own)[:1] or (alike if len(alike) == 1 < len(part.files) else []):
                listing.parts[at] = replace(part, name=name)
                unmatched.remove(name)
    return listing


def is_same_source(root: Path, listing: Listing, journal: Journal) -> bool:
    """Whether parts that have the journal's names have its data too. Two collectors may name their files alike."""
    source, known = listing.source, [part for part in listing.parts if part.name in journal.entries]
    if any(source.fingerprint(part) == journal.entries[part.name].fingerprint for part in known):
        return True
    comparison = Comparison(root, source, journal)
    sample = [part for part in known if part.name in comparison.positions][:_SAMPLES]
    return len(comparison.changes(sample, Workers(1))) < len(sample)


class Comparison:
    """`positions` has, for each part, the store's episodes by their `source`. Those from elsewhere are under None."""

    def __init__(self, root: Path, source: Source, journal: Journal) -> None:
        self.store, self._entries = Store(latest_snapshot(root)), journal.entries
        self.form = StoredForm(source, journal.rules, journal.prefix)
        self.positions: dict[str | None, dict[str, int]] = defaultdict(dict)
        parts = {episode_name(journal.prefix, part, ""): part for part in journal.entries}
        for position, name in enumerate(self.store.episodes["source"].to_pylist()):
            part = parts.get(part_name(name, parts))
            self.positions[None if name in self.positions[part] else part][name] = position

    def differences(self, parts: list[Part], workers: Workers) -> list[str]:
        """In which parts the store and the source differ, and how."""
        new = [part.name for part in parts if part.name not in self._entries]
        found = self._compared(self.form, [(part, None) for part in parts if part.name in self._entries], workers)
        return found + [f"{self.form.source.place(name)}: it is not in the store." for name in new]

    def changes(self, parts: list[Part], workers: Workers) -> list[str]:
        """Whether the source has changed. So its newer episodes and the store's edits are passed over."""
        edited, rules = snapshot_of(self.store).schema.edited, self.form.rules
        rules = rules | {key: structs.replace(rule, kind=NOTHING) for key, rule in rules.items() if rule.name in edited}
        jobs = [(part, self._entries[part.name].held) for part in parts]
        return self._compared(replace(self.form, rules=rules), jobs, workers)

    def _compared(self, form: StoredForm, jobs: Sequence[tuple[Part, Ranges | None]], workers: Workers) -> list[str]:
        tasks = [(part, held, dict(self.positions.get(part.name, {}))) for part, held in jobs]
        with workers.results(partial(_compare_part, self.store, form), tasks, batched=True) as results:
            return list(filter(None, results))


def _compare_part(store: Store, form: StoredForm, part: Part, held: Ranges | None, positions: dict[str, int]) -> str:
    """The first difference among the `held` episodes, or among all. It is "" if there is none."""
    source, rules, lossy = form.source, form.rules, form.lossy_columns
    try:
        episodes = read_part(source, part)
        if held is not None:
            episodes = [episodes[index] for index in from_ranges(held) if index < len(episodes)]
        for episode in (episode for episode in episodes if episode.length >= source.options.min_length):
            place = source.place(part.name, episode.label)
            position = _pop_position(positions, episode_name(form.prefix, part.name, episode.label))
            if position is None and held is None:
                return f"{place}: it is not in the store. It may have been deleted there."
            # A key that the store has no rule for is a difference only if it is a step column.
            episode.values = {k: v for k, v in episode.values.items() if k in rules or _has_rows(v, episode.length)}
            if position is not None and (cause := _difference(store[position], form.of(part, episode), rules, lossy)):
                is_edited = held is None and snapshot_of(store).schema.edited
                return f"{place}: {cause}." + (" The store has been edited since." if is_edited else "")
    except (SourceError, SchemaError) as error:
        return str(error)
    return f"{source.place(part.name)}: it lacks {next(iter(positions))}, which the store has." if positions else ""


def _has_rows(value: Any, steps: int) -> bool:
    return getattr(value, "shape", ())[:1] in ((steps,), (steps + 1,))


def _pop_position(positions: dict[str, int], name: str) -> int | None:
    """An only episode has no number in its name. It gets the number 0 when its file gains a second."""
    for known in (name, name.removesuffix("/0"), name.removesuffix("#0")):
        if known in positions:
            return positions.pop(known)
    return None


def _difference(stored: Episode, wanted: EpisodeData, rules: Rules, lossy: Collection[str]) -> str | None:
    if len(stored) != wanted.length:
        return f"it has {wanted.length:,} steps, and episode {stored.id} of the store has {len(stored):,}"
    if missing := [name for name in wanted.columns if name not in stored.keys()]:  # noqa: SIM118
        return f"the store has no column {missing[0]!r}"
    pairs: list[tuple[str, str, Any, Any]] = [(n, repr(n), stored[n], rows) for n, rows in wanted.columns.items()]
    for name, rows in wanted.history.items():
        pairs.append((name, f"the history of {name!r}", history_of(snapshot_of(stored).column(name)), rows))
    for name, what, ours, theirs in pairs:
        column = Column(ours.dtype, ours.shape[1:])
        match = _look_alike if name in lossy else _same_rows if column.is_ragged else _same
        if ours.shape != theirs.shape:
            return f"{what} has the shape {theirs.shape}, and {ours.shape} in the store"
        for block in slices(len(theirs), usual_row_bytes(column)):
            a, b = ours[block], theirs[block]
            if not match(a, b):
                row = next((row for row in range(len(a)) if not match(a[row : row + 1], b[row : row + 1])), 0)
                return f"{what} differs from episode {stored.id} of the store at row {block.start + row}"
    for name in (rule.name for rule in rules.values() if rule.kind == VALUE):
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


def _same_rows(a: Any, b: Any) -> bool:
    return all(map(_same, a, b))


def _look_alike(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool((abs(block_means(a) - block_means(b)).mean(axis=1) <= _LOSSY_LEVELS).all())
