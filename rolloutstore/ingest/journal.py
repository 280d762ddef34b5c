"""What a store remembers of each of its sources, so that the same command resumes and appends.

The journal is written when a run starts and ends. In between, a commit only advances `conversion["done"]`,
the number of queued episodes dealt with, so its cost does not grow with the number of files.
"""

import json
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from rolloutstore.errors import UnsupportedFormatError
from rolloutstore.format.manifest import Manifest, read_attachment
from rolloutstore.ingest.contract import Contract, Rule
from rolloutstore.ingest.recipe import Recipe, from_document, writable

ATTACHMENT = "conversion.json"
_VERSION = 2
Runs = list[list[int]]  # [start, stop] pairs


def to_runs(indices: Iterable[int]) -> Runs:
    groups = (list(run) for _, run in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]))
    return [[run[0][1], run[-1][1] + 1] for run in groups]


def from_runs(runs: Runs) -> list[int]:
    return [index for start, stop in runs for index in range(start, stop)]


@dataclass(slots=True)
class Entry:
    """One unit of the source. Its episodes are counted from 0."""

    stamp: str
    count: int
    held: Runs  # stored, or too short to store
    queued: Runs
    failed: list[int]  # queued, but skipped when they were read

    @property
    def is_complete(self) -> bool:
        return self.held == [[0, self.count]]


@dataclass
class Journal:
    source: str
    recipe: Recipe
    contract: Contract = field(default_factory=Contract)
    rank: int = 0  # how much its best units look like episodes
    entries: dict[str, Entry] = field(default_factory=dict)  # those with a queue are in its order
    guesses: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    prefix: str = ""  # of its episodes' `source`, since two sources may name their files alike
    outlines: list[str] = field(default_factory=list)  # of the kinds of file that the recipe was inferred from
    is_recipe_given: bool = False
    has_function: bool = False
    has_inherited_options: bool = False
    renames_followed: int = 0

    def close_queue(self, done: int) -> None:
        """Counts the first `done` queued episodes as held, and forgets the others."""
        for name, entry in list(self.entries.items()):
            if entry.queued:
                reached = list(islice(from_runs(entry.queued), done))
                done -= len(reached)
                entry.held = to_runs({*from_runs(entry.held), *reached} - set(entry.failed))
                entry.queued, entry.failed = [], []
            if not entry.held:
                del self.entries[name]

    def document(self) -> dict[str, Any]:
        return {
            **vars(self),
            "recipe": self.recipe.document(),
            "contract": {key: asdict(rule) for key, rule in self.contract.rules.items()},
            "entries": {n: (e.stamp, e.count, e.held, e.queued, e.failed) for n, e in self.entries.items()},
        }


def episode_name(prefix: str, unit: str, label: str) -> str:
    """An episode's `source` in the store."""
    return prefix + writable(f"{unit}#{label}" if label else unit)


def unit_name(name: str, units: Container[str]) -> str:
    """An episode's `source` without its label, or "" if none of `units` has it. Names may hold `#` too."""
    while name and name not in units:
        name = name.rpartition("#")[0]
    return name


def encode(journals: list[Journal]) -> bytes:
    document = {"version": _VERSION, "sources": [journal.document() for journal in journals]}
    return json.dumps(document, separators=(",", ":")).encode()


def read_journals(root: Path, manifest: Manifest) -> list[Journal]:
    """Empty for a store that no conversion made."""
    if manifest.conversion is None or ATTACHMENT not in manifest.attachments:
        return []
    document: dict[str, Any] = json.loads(read_attachment(root, manifest, ATTACHMENT))
    version = document.pop("version")
    if version not in (1, _VERSION):
        raise UnsupportedFormatError(f"{str(root)!r} was converted by a newer rolloutstore. Upgrade to continue.")
    if version == 1:
        raise UnsupportedFormatError(
            f"{str(root)!r} was converted by an early rolloutstore, which recorded no recipe. It still opens, but it "
            "cannot be resumed, added to by `convert`, or compared with its source. Convert into a new store. To "
            "add other episodes, convert them by themselves and use `rolloutstore merge`."
        )
    return [_journal(source, manifest.conversion["done"]) for source in document["sources"]]


def _journal(document: dict[str, Any], done: int) -> Journal:
    recipe = from_document(document.pop("recipe"))
    rules = {
        key: Rule(**rule | {"shape": tuple(rule["shape"]), "plans": tuple(rule["plans"])})
        for key, rule in document.pop("contract").items()
    }
    entries = {name: Entry(*entry) for name, entry in document.pop("entries").items()}
    journal = Journal(recipe=recipe, contract=Contract(rules, recipe.options.trim), entries=entries, **document)
    journal.close_queue(done)  # only one source has a queue
    return journal
