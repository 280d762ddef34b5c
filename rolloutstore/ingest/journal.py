"""What a store remembers of each of its sources, so that the same command resumes and appends.

The journal is written when a run starts and ends. In between, a commit only advances `conversion["done"]` in the
manifest, the number of queued episodes that have been dealt with. So its cost does not grow with the number of files.
"""

import json
from collections.abc import Container, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from rolloutstore.errors import SourceError, UnsupportedFormatError, unknown_column
from rolloutstore.format.manifest import Manifest, read_attachment
from rolloutstore.format.schema import Column, dtype_name
from rolloutstore.ingest.columns import COLUMN, NOTHING, VALUE, Rule, Rules, common_dtype
from rolloutstore.ingest.names import writable
from rolloutstore.ingest.options import option
from rolloutstore.ingest.recipe import Layout, from_document
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.survey import Earlier

ATTACHMENT = "conversion.json"
JOURNAL_VERSION = 3
Ranges = list[list[int]]  # [start, stop] pairs


def to_ranges(indices: Iterable[int]) -> Ranges:
    runs = (list(run) for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]))
    return [[run[0][1], run[-1][1] + 1] for run in runs]


def from_ranges(ranges: Ranges) -> list[int]:
    return [index for start, stop in ranges for index in range(start, stop)]


class Entry(Struct, array_like=True):
    """One part of the source. Its episodes are counted from 0."""

    fingerprint: str
    count: int
    held: Ranges  # stored, or too short to store
    queued: Ranges
    failed: list[int]  # queued, but skipped when they were read
    short: Ranges = []  # those of `held` that were too short. They may have grown when the part changes

    @property
    def is_complete(self) -> bool:
        return self.held == [[0, self.count]]


class Journal(Struct):
    source: str
    recipe: Any  # a `Recipe`, which is saved as its document
    rules: Rules = field(default_factory=dict, name="contract")
    entries: dict[str, Entry] = {}  # those with a queue are in its order
    left_out: list[str] = []
    skipped: list[str] = []
    prefix: str = ""  # of its episodes' `source`, since two sources may name their files alike
    layouts: dict[str, Layout] = {}  # by the structure of their files
    is_recipe_given: bool = False
    has_function: bool = False
    has_inherited_options: bool = False
    renames_followed: int = 0
    begun_by_version: int = 2  # of the journal. Version 2 did not record this

    @property
    def earlier(self) -> Earlier:
        return Earlier(list(self.entries), self.layouts, self.is_recipe_given)

    def close_queue(self, done: int) -> None:
        """Counts the first `done` queued episodes as held, and forgets the others."""
        for name, entry in list(self.entries.items()):
            if entry.queued:
                stored = from_ranges(entry.queued)[:done]
                done -= len(stored)
                entry.held = to_ranges({*from_ranges(entry.held), *stored} - set(entry.failed))
                entry.queued, entry.failed = [], []
            if not entry.held:
                del self.entries[name]


def episode_name(prefix: str, part: str, label: str) -> str:
    """An episode's `source` in the store."""
    return prefix + writable(f"{part}#{label}" if label else part)


def part_name(name: str, parts: Container[str]) -> str:
    """An episode's `source` without its label, or "" if it is of none of `parts`. Their names may hold `#` too."""
    while name and name not in parts:
        name = name.rpartition("#")[0]
    return name


def encode(journals: list[Journal]) -> bytes:
    sources = [msgspec.to_builtins(replace(journal, recipe=journal.recipe.document())) for journal in journals]
    return json.dumps({"version": JOURNAL_VERSION, "sources": sources}, separators=(",", ":")).encode()


def read_journals(root: Path, manifest: Manifest) -> list[Journal]:
    """With the store's edits followed. The list is empty for a store that no conversion made."""
    if manifest.conversion is None or ATTACHMENT not in manifest.attachments:
        return []
    document = json.loads(read_attachment(root, manifest, ATTACHMENT))
    if document["version"] == 1:
        raise UnsupportedFormatError(
            f"{str(root)!r} was converted by an early rolloutstore, which recorded no recipe. It still opens, but it "
            "cannot be resumed, added to by `convert`, or compared with its source. Convert into a new store. To "
            "add other episodes, convert them by themselves and use `rolloutstore merge`."
        )
    if document["version"] > JOURNAL_VERSION:
        raise UnsupportedFormatError(f"{str(root)!r} was converted by a newer rolloutstore. Upgrade to continue.")
    journals = msgspec.convert(document["sources"], list[Journal])
    for journal in journals:
        journal.recipe = from_document(journal.recipe)
        journal.close_queue(manifest.conversion["done"])  # only one source has a queue
        _follow_edits(journal, manifest)
    return journals


# Fitting a source's rules to the store as it is now, after edits or other sources.


def _renames(manifest: Manifest) -> list[dict[str, str]]:
    return [dict(pairs) for pairs in (manifest.conversion or {}).get("renamed", [])]


def _after_renames(rules: Rules, renames: list[dict[str, str]]) -> Rules:
    for names in renames:
        # If another column takes a name, then the column that had it was dropped before.
        freed = set(names.values()) - set(names)
        rules = {key: Rule(NOTHING) if rule.name in freed else rule for key, rule in rules.items()}
        rules = {key: replace(rule, name=names.get(rule.name, rule.name)) for key, rule in rules.items()}
    return rules


def _is_computed(name: str, manifest: Manifest) -> bool:
    """Whether `add_columns` made the store's column or value, so that a source's would mean something else."""
    return name in manifest.schema.added or name in manifest.schema.replaced


def _follow_edits(journal: Journal, manifest: Manifest) -> None:
    """What was renamed in the store gets its new name. What was dropped or computed anew there is left out."""
    schema, is_finished = manifest.schema, (manifest.conversion or {}).get("finished")
    journal.rules = _after_renames(journal.rules, _renames(manifest)[journal.renames_followed :])
    journal.renames_followed = len(_renames(manifest))
    for key, rule in journal.rules.items():
        is_dropped = rule.name not in schema.columns if rule.kind == COLUMN else rule.name not in schema.values
        if (is_dropped and (rule.kind == COLUMN or is_finished)) or _is_computed(rule.name, manifest):
            journal.rules[key] = replace(rule, kind=NOTHING)


def note_edits(rules: Rules, manifest: Manifest, notes: Notes) -> None:
    for key, rule in rules.items():
        if rule.kind == NOTHING and _is_computed(rule.name, manifest):
            why = (
                f"the store's {rule.name!r} has been computed anew, and the source's would be on the old scale. "
                "New episodes lack it until `add_columns` gives it to them"
            )
            notes.leave_out(repr(key), why, is_data=True)
        elif rule.kind == NOTHING and rule.name:
            notes.leave_out(repr(key), f"{rule.name!r} was dropped from the store")


def fit_to_store(journal: Journal, manifest: Manifest, others: list[Journal]) -> None:
    """For a further source, which must bring the store's columns and no others."""
    schema, rules = manifest.schema, journal.rules
    lead = f"{journal.source} does not fit the store"
    old_names = {old for names in _renames(manifest) for old in names} - {*schema.columns, *schema.values}
    if any(rule.name in old_names for rule in rules.values()):
        rules = _after_renames(rules, _renames(manifest))
    dropped = {rule.name for other in others for rule in other.rules.values() if rule.kind == NOTHING}
    for key, rule in rules.items():
        stored = (schema.columns if rule.kind == COLUMN else schema.values).get(rule.name)
        if (stored is None and rule.name in dropped) or _is_computed(rule.name, manifest):
            rules[key] = replace(rule, kind=NOTHING)
        elif rule.kind == COLUMN and stored is None:
            unknown = unknown_column(rule.name, schema.visible)
            raise SourceError(f"{lead}. {unknown} Use `rename`, or {option('drop', key)}.")
        elif rule.kind != NOTHING and stored is not None:
            rules[key] = _like(rule, stored, f"{lead}: {key!r}", bool(journal.recipe.options.trim))
    names = {rule.name for rule in rules.values() if rule.kind == COLUMN}
    if missing := [name for name in schema.columns if name not in names and name not in schema.added]:
        raise SourceError(
            f"{lead}: it lacks {', '.join(map(repr, missing))}. Use `rename` if it has that under another name. "
            "Or convert it into a store of its own, and train on both with rs.Mix."
        )
    journal.rules, journal.renames_followed = rules, len(_renames(manifest))


def _like(rule: Rule, stored: Column, what: str, may_cut: bool) -> Rule:
    own, dtype = rule.column, dtype_name(stored.dtype)
    if rule.kind == VALUE and (rule.dtype, dtype, rule.shape) == ("float64", "int64", stored.shape):
        return rule  # the store widens it
    has_same_rows = (own.final, own.history) == (stored.final, stored.history)
    has_spare_rows = own.final >= stored.final and own.history >= stored.history
    if own.shape != stored.shape and not (stored.is_ragged and own.shape and own.shape[1:] == stored.item.shape):
        way_out = "Use `resize` or `gray` if these are frames, or another store"
    elif common_dtype({rule.dtype, dtype}, rule.shape) != dtype:
        way_out = "Use `dtypes` to cast it"
    elif not (has_same_rows or (has_spare_rows and may_cut)):
        way_out = f"Use {option('trim')} to cut the extra rows" if has_spare_rows else "Use another store"
    else:
        return replace(rule, dtype=dtype, shape=stored.shape, final=stored.final, history=stored.history)
    raise SourceError(f"{what} is {own}, and the store's is {stored}. {way_out}.")
