"""Reconciles the row counts of an episode's columns. No other module decides which rows `trim` cuts.

`align` answers with the rows that each column keeps. They are ranges, since columns are paired by their order. Columns
whose times disagree never come here as they are: `clocks.py` has given them a row for each step.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from rolloutstore.ingest.options import Options, option
from rolloutstore.ingest.protocol import UnsettledError


class Counts(NamedTuple):
    steps: int  # as the rewards or actions have it
    rows: Mapping[str, int]  # of each step column


class Aligned(NamedTuple):
    steps: int
    rows: dict[str, range]


class UnequalCountsError(UnsettledError):
    def __init__(self, text: str, key: str = "") -> None:
        super().__init__(text)
        self.key = key


def is_near(rows: int, steps: int) -> bool:
    """Whether an array of `rows` was surely meant to have a row for each of `steps`."""
    return abs(rows - steps) <= max(1, 0.3 * steps)


def align(counts: Counts, final: Collection[str], options: Options) -> Aligned:
    """The columns in `final` have one row more than there are steps."""
    steps = counts.steps
    if options.trim:
        # A column of less than half the rows has another rate or meaning. Cutting to it would lose the episode.
        usable = [rows - (key in final) for key, rows in counts.rows.items() if 2 * rows >= steps]
        steps = min([steps, *usable])
    elif counts.rows:
        # If most columns agree, an error names the odd one, even if that holds the rewards.
        usual, votes = Counter(rows - (key in final) for key, rows in counts.rows.items()).most_common(1)[0]
        steps = usual if len(counts.rows) > votes > max(1, len(counts.rows) / 2) else steps
    kept = {}
    for key, rows in counts.rows.items():
        wanted = steps + (key in final)
        if rows < wanted or (rows > wanted and not options.trim):
            raise UnequalCountsError(_mismatch(key, rows, steps, key in final), key)
        first = rows - wanted if options.trim == "start" else 0
        kept[key] = range(first, first + wanted)
    return Aligned(steps, kept)


def columns_with_final_row(episodes: Sequence[tuple[Counts, int]], keys: Collection[str], options: Options) -> set[str]:
    """Those of `keys` that have one row more than there are steps. Each `Counts` stands for a number of episodes."""
    if not options.trim:
        return {
            key
            for key in keys
            if sum(number if own.rows.get(key) == own.steps + 1 else -number for own, number in episodes) > 0
        }
    spare = {key: {own.rows[key] - own.steps for own, _ in episodes if key in own.rows} for key in keys}
    final = {key for key in keys if spare[key] == {1}}
    if final and options.trim == "start":  # the ends meet, so the last row of a longer column is a final row too
        return {key for key in keys if min(spare[key], default=0) > 0}
    return final


def first_row(key: str, rows: int, steps: int, options: Options) -> int:
    """Which row of a column goes with the first of `steps`, which may be those of many episodes. It may be negative."""
    if rows != steps and not options.trim:
        raise UnequalCountsError(f"{_mismatch(key, rows, steps, False)} Or use {option('drop', key)}.", key)
    return rows - steps if options.trim == "start" else 0


def trimmed_rows_note(options: Options) -> str:
    return f"`trim` cuts their {'first' if options.trim == 'start' else 'last'} rows"


def _mismatch(key: str, rows: int, steps: int, is_final: bool) -> str:
    text = f"the lengths disagree: {key!r} has {rows:,} rows for {steps:,} steps"
    if is_final and rows == steps:
        text += ", and in most episodes it has a final row besides"
    if not is_near(rows, steps):
        text += ". It may have another rate, and has no times to sample it by"
    if 2 * rows < steps:
        return f"{text}."
    return (
        f"{text}. If all columns have one rate and start together, {option('trim')} cuts them to the shortest. "
        f"If they end together, {option('trim', 'start')} does."
    )
