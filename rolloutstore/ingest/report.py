"""What a conversion tells its user: the guesses, what is left out, and the result."""

import sys
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from rolloutstore.errors import SourceError
from rolloutstore.ingest.protocol import READ_HINT
from rolloutstore.ingest.recipe import Recipe
from rolloutstore.messages import counted, printable, size_text

_MOST_LINES = 200
_EXAMPLES = 8


class Problem(NamedTuple):
    text: str
    is_damage: bool = True  # else the data is sound, and skipping it is bad advice


@dataclass
class Notes:
    guesses: dict[str, None] = field(default_factory=dict)
    doubts: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, bool] = field(default_factory=dict)  # with whether it is data that nobody asked to lose
    skipped: list[str] = field(default_factory=list)

    def guess(self, text: str) -> None:
        self.guesses[text] = None

    def leave_out(self, text: str, is_data: bool = True) -> None:
        self.left_out[text] = is_data

    def leave_files(self, names: list[str], why: str, is_data: bool = True) -> None:
        if names:
            more = f" and {len(names) - _EXAMPLES:,} more" if len(names) > _EXAMPLES else ""
            self.leave_out(f"{', '.join(names[:_EXAMPLES])}{more}: {why}", is_data)


@dataclass(frozen=True)
class Report:
    """What `convert(dry_run=True)` returns. Counts are of what the run would add; `str()` gives the text."""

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
    assumed: list[str]  # with no evidence
    recipe: Recipe
    cameras: list[str]  # what their codec loses or costs, and what else there is

    def __str__(self) -> str:
        lines = [f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')} to convert"]
        width = max(map(len, [*self.columns, *self.per_episode]), default=0)
        lines += section("Columns", [f"{name:{width}}  {kind}" for name, kind in self.columns.items()])
        lines += section("Per episode", [f"{name:{width}}  {kind}" for name, kind in self.per_episode.items()])
        lines += section("Guessed", [text for text in self.guesses if text not in self.assumed])
        lines += section("Assumed, so please check", self.assumed) + section("Not stored", self.left_out)
        lines += section("Cameras", self.cameras)
        lines += section("Skipped", self.skipped, most=len(self.skipped))
        if self.estimated_bytes is not None:
            lines += section("Recipe", str(self.recipe).splitlines())
            lines.append(f"Estimated size: {size_text(self.estimated_bytes)}, from {size_text(self.source_bytes)}")
        return "\n".join(lines)


def section(title: str, items: list[str], most: int = _MOST_LINES) -> list[str]:
    more = [f"  and {len(items) - most:,} more"] if len(items) > most else []
    shown = (item.removesuffix(f"\n{READ_HINT}") for item in items[:most])
    return [f"{title}:", *(f"  {printable(item)}".rstrip() for item in shown), *more] if items else []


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
        f"{text}\nThe store is larger than the source: it keeps the decoded values exactly, in a form that reads fast."
    )


def listed(problems: list[str]) -> str:
    shown = [printable(problem.removesuffix(f"\n{READ_HINT}")) for problem in problems[:_EXAMPLES]]
    if len(problems) > _EXAMPLES:
        shown.append(f"and {len(problems) - _EXAMPLES:,} more.")
    return "\n".join([*shown, READ_HINT] if any(problem.endswith(READ_HINT) for problem in problems) else shown)


def refusal(problems: list[Problem], skipping: bool, has_good: bool = True) -> SourceError:
    text = listed([problem.text for problem in problems])
    if skipping:
        return SourceError(f"{text}\nWith these skipped, nothing is left to convert.")
    if has_good and all(problem.is_damage for problem in problems):
        return SourceError(f"{text}\nTo go on without what is bad, use --on-error skip (on_error='skip').")
    return SourceError(text)


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # its thread would be in the way of forking workers


def progress_bar(action: str, total: int, unit: str, shown: bool) -> Any:
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__)
    return _Bar(desc=action, total=total, unit=unit, disable=not (shown and total and is_watched), miniters=1)
