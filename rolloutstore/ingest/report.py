"""What a conversion tells its user: the guesses, what is not stored, and the result."""

import re
import sys
from collections import defaultdict
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import ELEMENT_NAMES, PUBLISHED_NAMES
from rolloutstore.ingest.names import TIME
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import READ_HINT
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.messages import counted, printable, size_text

_COLUMN_LINES, _OTHER_LINES = 14, 6  # of a section, so that a report fits on a screen
_EXAMPLES = 4


class Problem(NamedTuple):
    text: str
    is_damage: bool = True  # otherwise the data is sound, and skipping it would be bad advice


@dataclass(frozen=True)
class StreamFacts:
    """They add up over episodes."""

    worst_age: float = 0.0
    samples: int = 0
    stored: int = 0
    periods: int = 0  # these take `seconds`, which gives its rate
    seconds: float = 0.0
    stalls: int = 0
    leads: int = 0  # in how many episodes its samples are the steps

    def __add__(self, other: "StreamFacts") -> "StreamFacts":
        sums = [ours + theirs for ours, theirs in zip(astuple(self)[1:], astuple(other)[1:], strict=True)]
        return StreamFacts(max(self.worst_age, other.worst_age), *sums)

    @property
    def rate(self) -> float:
        """A measured 29.9 is taken for 30."""
        rate = self.periods / self.seconds
        return round(rate) if abs(rate - round(rate)) < rate / 100 else float(f"{rate:.4g}")

    def __str__(self) -> str:
        parts = [f"{self.rate:g} Hz" if self.seconds else "events"]
        parts.append("gives the steps" if self.leads else f"worst age {1000 * self.worst_age:,.0f} ms")
        parts += [counted(self.stalls, "stall")] if self.stalls else []
        return ", ".join(
            [*parts, f"{max(0, self.samples - self.stored):,} of {counted(self.samples, 'sample')} left out"]
        )


@dataclass
class Notes:
    """What reading found out besides the episodes. Dicts keep their lines in order, and each line once."""

    guesses: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, bool] = field(default_factory=dict)  # with whether it is episode data that nobody asked to lose
    attrs: dict[str, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)  # which options or the recipe may name, besides the episodes' keys
    files_used: int = 0  # of those that rows lead to by a path or a number
    streams: dict[str, StreamFacts] = field(default_factory=dict)  # the steps' own rate is under `TIME`

    def add_stream(self, name: str, facts: StreamFacts) -> None:
        self.streams[name] = self.streams.get(name, StreamFacts()) + facts

    def stream_lines(self) -> list[str]:
        """Those that cut episodes come first, since a report shows only so many."""
        names = sorted(self.streams.keys() - {TIME}, key=lambda n: (-self.streams[n].leads, -self.streams[n].stalls, n))
        return [f"{name}: {self.streams[name]}" for name in names]

    def guess(self, text: str) -> None:
        self.guesses[text] = None

    def leave_out(self, what: str, why: str, *, is_data: bool = False) -> None:
        self.left_out[f"{what}: {why}"] = is_data

    def add(self, other: "Notes", part_name: str) -> None:
        self.guesses |= other.guesses
        self.left_out |= other.left_out
        self.names |= other.names
        self.files_used += other.files_used
        for name, facts in other.streams.items():
            self.add_stream(name, facts)
        for key, value in other.attrs.items():
            if key in (ELEMENT_NAMES, PUBLISHED_NAMES) and other.streams:  # an episode may lack a stream
                self.attrs[key] = value | self.attrs.get(key, {})
            elif self.attrs.setdefault(key, value) != value:
                self.attrs[f"{part_name}#{key}"] = value


@dataclass(frozen=True)
class Report:
    """What `convert(dry_run=True)` returns. The counts are of what the run would add, and `str()` gives the text."""

    episodes: int
    steps: int
    columns: dict[str, str]
    per_episode: dict[str, str]
    alignment: str | None
    guesses: list[str]
    left_out: list[str]
    skipped: list[str]
    source_bytes: int
    estimated_bytes: int | None
    recipe: Recipe
    streams: list[str]  # those with their own clocks: each one's rate, worst age and samples left out
    cameras: list[str]  # what their codec loses or costs, and what else there is
    assumed: list[str] = field(default_factory=list)  # always empty: what is not settled stops the conversion

    def __str__(self) -> str:
        lines = [f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')} to convert"]
        lines += section("Columns", _by_kind(self.columns), _COLUMN_LINES)
        lines += section("Per episode", _by_kind(self.per_episode))
        lines += section("Streams", self.streams, _COLUMN_LINES)
        lines += section("Guessed", self.guesses)
        lines += section("Not stored", self.left_out)
        lines += section("Cameras", self.cameras)
        lines += section("Skipped", self.skipped, len(self.skipped))
        if self.estimated_bytes is not None:
            lines.append(f"Estimated size: {size_text(self.estimated_bytes)}, from {size_text(self.source_bytes)}")
        return "\n".join(lines)


def _by_kind(columns: dict[str, str]) -> list[str]:
    """A line for each dtype and shape."""
    names = defaultdict(list)
    for name, kind in columns.items():
        names[kind].append(name)
    width = max(map(len, names), default=0)
    return [f"{kind:{width}}  {some(own, 8)}" for kind, own in names.items()]


def some(names: list[str], most: int = _EXAMPLES) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def section(title: str, items: list[str], most: int = _OTHER_LINES) -> list[str]:
    lines = [f"  {printable(item.removesuffix(READ_HINT).rstrip())}" for item in items[:most]]
    if len(items) > most:
        lines[-1] += f" (and {len(items) - most:,} more lines)"
    return [f"{title}:", *lines] if lines else []


def summary(episodes: int, steps: int, added: int, source_bytes: int, store_bytes: int) -> str:
    text = f"{counted(episodes, 'episode')}, {counted(steps, 'step')}"
    if added != episodes:
        return f"{text} ({counted(added, 'episode')} added): {size_text(store_bytes)}"
    text += f": {size_text(source_bytes)} -> {size_text(store_bytes)}"
    if store_bytes <= source_bytes:
        return f"{text}, {source_bytes / store_bytes:.1f} times smaller"
    if store_bytes < 1.2 * source_bytes:  # as where a source's encoded frames are kept
        return text
    return (
        f"{text}\nThe store is larger than the source, since it is laid out to read fast. "
        "`rolloutstore info` lists each column's size."
    )


def listed(problems: list[str]) -> str:
    """Each problem begins with its place. Those that differ only in place and numbers are told once."""
    alike = defaultdict(list)
    for text in dict.fromkeys(problems):
        cause = text.partition(": ")[2]
        alike[re.sub(r"\d[\d,]*", "", cause)].append(text.removesuffix(READ_HINT).rstrip())
    lines = []
    for first, *others in list(alike.values())[:_EXAMPLES]:
        lines.append(printable(first))
        if others:
            places = [text.partition(": ")[0] for text in others]
            lines.append(printable(f"  The same goes for {some(places, 2)}."))
    if len(alike) > _EXAMPLES:
        lines.append(f"There are {len(alike) - _EXAMPLES:,} more kinds of problem.")
    if any(text.endswith(READ_HINT) for text in problems):
        lines.append(READ_HINT)
    return "\n".join(lines)


def refusal(problems: list[Problem], skipping: bool, has_good: bool = True) -> SourceError:
    text = listed([problem.text for problem in problems])
    if not all(problem.is_damage for problem in problems):
        return SourceError(text)
    if skipping:
        return SourceError(f"{text}\nWith these skipped, nothing is left to convert.")
    advice = f"\nTo go on without what is bad, use {option('on_error', 'skip')}." if has_good else ""
    return SourceError(text + advice)


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # its thread would be in the way of forking workers


def progress_bar(action: str, total: int, unit: str, shown: bool) -> Any:
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
    return _Bar(desc=action, total=total, unit=unit, disable=not (shown and total and is_watched), miniters=1)
