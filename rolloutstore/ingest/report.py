"""What a conversion tells its user: the guesses, what is left out, and the result."""

import sys
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

from rolloutstore.errors import SourceError
from rolloutstore.text import counted, printable, size_text

_MOST_LINES = 200
_EXAMPLES = 8


@dataclass
class Notes:
    guesses: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def guess(self, text: str) -> None:
        self.guesses[text] = None

    def leave_out(self, text: str) -> None:
        self.left_out[text] = None

    def leave_files(self, names: list[str], why: str) -> None:
        if names:
            more = f" and {len(names) - _EXAMPLES:,} more" if len(names) > _EXAMPLES else ""
            self.leave_out(f"{', '.join(names[:_EXAMPLES])}{more}: {why}")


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
    estimated_bytes: int | None = None

    def __str__(self) -> str:
        lines = [f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')} to convert"]
        width = max(map(len, [*self.columns, *self.per_episode]), default=0)
        lines += section("Columns", [f"{name:{width}}  {kind}" for name, kind in self.columns.items()])
        lines += section("Per episode", [f"{name:{width}}  {kind}" for name, kind in self.per_episode.items()])
        lines += section("Guessed", self.guesses) + section("Not stored", self.left_out)
        lines += section("Skipped", self.skipped, most=len(self.skipped))
        if self.estimated_bytes is not None:
            lines.append(f"Estimated size: {size_text(self.estimated_bytes)}, from {size_text(self.source_bytes)}")
        return "\n".join(lines)


def section(title: str, items: list[str], most: int = _MOST_LINES) -> list[str]:
    more = [f"  and {len(items) - most:,} more"] * (len(items) > most)
    return [f"{title}:", *(f"  {printable(item)}" for item in items[:most]), *more] if items else []


def summary(episodes: int, steps: int, added: int, source_bytes: int, store_bytes: int) -> str:
    new = "" if added == episodes else f" ({counted(added, 'episode')} added)"
    text = f"{counted(episodes, 'episode')}, {counted(steps, 'step')}{new}: "
    text += f"{size_text(source_bytes)} -> {size_text(store_bytes)}"
    if store_bytes <= source_bytes:
        return f"{text}, {source_bytes / store_bytes:.1f} times smaller"
    return (
        f"{text}\nThe store is larger than the source: it keeps the decoded values exactly, in a form that reads fast."
    )


def listed(problems: list[str]) -> str:
    more = [f"and {len(problems) - _EXAMPLES:,} more."] * (len(problems) > _EXAMPLES)
    return "\n".join([*map(printable, problems[:_EXAMPLES]), *more])


def refusal(problems: list[str], skipping: bool) -> SourceError:
    if skipping:
        return SourceError(f"{listed(problems)}\nWith these skipped, nothing is left to convert.")
    return SourceError(f"{listed(problems)}\nTo go on without what is bad, use --on-error skip (on_error='skip').")


class _Bar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # its thread would be in the way of forking workers


def progress_bar(action: str, total: int, unit: str, shown: bool) -> Any:
    seconds = 0.1 if sys.stderr is not None and sys.stderr.isatty() else 30  # a log file gets few lines
    return _Bar(desc=action, total=total, unit=unit, disable=not (shown and total), mininterval=seconds, miniters=1)
