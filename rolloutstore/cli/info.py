"""`rolloutstore info`"""

import json
import math
from collections.abc import Iterator
from typing import Any

import click
from tabulate import tabulate

from rolloutstore.api import open_store
from rolloutstore.cli.options import STORE, Place
from rolloutstore.messages import counted, printable, size_text
from rolloutstore.view.summary import summarize

_STATS_HEADS = ["min", "max", "NaN"]
_LEFT_ALIGNED = ("column", "per episode", "dtype", "shape", "codec", "")
_ATTRIBUTE_WIDTH = 100


@click.command()
@click.argument("store", type=STORE)
@click.option("--stats", is_flag=True, help="Read every row: ranges, NaN counts and constant columns.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def info(store: Place, stats: bool, as_json: bool) -> None:
    """Show a store's episodes, columns and size.

    \b
    Example:
      rolloutstore info car.rollouts --stats
    """
    summary = summarize(open_store(store), stats=stats)
    if as_json:
        click.echo(json.dumps(summary, indent=2, allow_nan=False))
    else:
        click.echo("\n".join(_report(store, summary, stats)))


def _report(path: Place, summary: dict[str, Any], stats: bool) -> Iterator[str]:
    yield f"{printable(str(path))}: {counted(summary['episodes'], 'episode')}, {counted(summary['steps'], 'step')}"
    if lengths := summary["lengths"]:
        yield f"  length     {lengths['min']:,} to {lengths['max']:,}, mean {lengths['mean']:,.1f}"
    raw = size_text(summary["raw_bytes"])
    yield f"  size       {size_text(summary['bytes'])} on disk, {raw} raw ({_ratio(summary)})"
    yield f"  alignment  {summary['alignment'] or 'unknown'}"
    heads = _STATS_HEADS if stats else []
    yield from _table(
        ["column", "dtype", "shape", "codec", "size", "ratio", *heads, ""],
        [_column_row(name, column, summary["episodes"]) for name, column in summary["columns"].items()],
    )
    yield from _table(
        ["per episode", "dtype", "shape", *heads, ""],
        [
            [name, value["dtype"], str(value["shape"]), *_last_cells(value, [])]
            for name, value in summary["per_episode"].items()
        ],
    )
    if summary["attrs"]:
        yield "\nattrs"
    for name, value in summary["attrs"].items():
        line = printable(f"  {name}: {json.dumps(value, ensure_ascii=False)}")
        yield line if len(line) <= _ATTRIBUTE_WIDTH else f"{line[:_ATTRIBUTE_WIDTH]}... (all with --json)"


def _column_row(name: str, column: dict[str, Any], episodes: int) -> list[str]:
    notes = [counted(column["history"], "history row")] if column["history"] else []
    notes += ["final row"] if column["final"] else []
    if column["episodes"] < episodes:
        notes.append(f"missing from {counted(episodes - column['episodes'], 'episode')}")
    storage = ["+".join(column["codecs"]), size_text(column["bytes"]), _ratio(column)]
    return [name, column["dtype"], str(column["shape"]), *storage, *_last_cells(column, notes)]


def _ratio(sizes: dict[str, Any]) -> str:
    return f"{sizes['raw_bytes'] / sizes['bytes']:,.1f}×" if sizes["bytes"] else "-"


def _last_cells(column: dict[str, Any], notes: list[str]) -> list[str]:
    """The statistics, if they were taken, and the notes with what stands out among those."""
    if not (stats := column.get("stats")):
        return [", ".join(notes)]
    found = [f"{stats['infinities']:,} infinite"] if stats["infinities"] else []
    if stats["constant"]:
        found.append("constant")
    elif constant := stats["constant_elements"]:
        found.append(f"{constant:,} of {math.prod(filter(None, column['shape'])):,} elements constant")
    return [_number(stats["min"]), _number(stats["max"]), f"{stats['nans']:,}", ", ".join(notes + found)]


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _table(heads: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        cells = [[printable(cell) for cell in row] for row in rows]
        sides = ["left" if head in _LEFT_ALIGNED else "right" for head in heads]
        yield "\n" + tabulate(cells, heads, tablefmt="plain", disable_numparse=True, colalign=sides)
