"""`rolloutstore delete`, `rename`, `compact` and `merge`"""

import math
import sys
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate
from tqdm import tqdm

from rolloutstore.api import compact as compact_store
from rolloutstore.api import merge as merge_stores
from rolloutstore.api import open_store
from rolloutstore.cli.options import STORE, Place, codec_option
from rolloutstore.errors import ArgumentError
from rolloutstore.format.codec_choice import CodecArgument
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.manifest import read_manifest
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.indices import Indices, find_ids
from rolloutstore.messages import counted, printable, size_text
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.store.store import snapshot_of
from rolloutstore.urls import store_root
from rolloutstore.view.catalog import Catalog, cells
from rolloutstore.view.filters import Matches
from rolloutstore.view.survey import Inspection
from rolloutstore.writing import compaction, garbage
from rolloutstore.writing.staging import count_writers

_SHOWN_ROWS, _SHOWN_VALUES, _SHOWN_CHARACTERS = 20, 3, 60


@click.command()
@click.argument("store", type=STORE)
@click.argument("ids", nargs=-1, type=click.IntRange(0, 1 << 62), metavar="[ID]...")
@click.option("--where", "filters", multiple=True, metavar="FILTER", help="A filter as in the viewer, in place of ids.")
@click.option("--dry-run", is_flag=True, help="List all that would be deleted, and change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
def delete(store: Place, ids: tuple[int, ...], filters: tuple[str, ...], dry_run: bool, yes: bool) -> None:
    """Delete episodes, by id or by a filter. It shows them and asks first.

    The others keep their ids. `rolloutstore compact` frees the space.

    \b
    Example:
      rolloutstore delete car.rollouts 3 17
      rolloutstore delete car.rollouts --where 'length < 10 or nonfinite > 0' --dry-run
    """
    if bool(ids) == bool(filters) or len(filters) > 1:
        raise click.UsageError("Give either ids or one --where. Join conditions with `and` or `or`.")
    opened = open_store(store_root(store))
    snapshot = snapshot_of(opened)
    survey = Inspection(snapshot)
    rows, names = _matching(snapshot, survey, filters[0]) if filters else (_with_ids(snapshot, ids), set())
    if not len(rows):
        click.echo("No episode matches. Nothing was deleted.")
        return
    table = Catalog(snapshot, survey).table
    values = [name for name, value in snapshot.schema.values.items() if not value.shape][:_SHOWN_VALUES]
    heads = [name for name in table.schema.names if name in {"id", "length", "source", *values, *names}]
    shown = rows if dry_run else rows[:_SHOWN_ROWS]
    lines = [[printable(_shortened(cell)) for cell in row] for row in cells(table.select(heads).take(shown))]
    click.echo(tabulate(lines, [printable(head) for head in heads], tablefmt="plain", disable_numparse=True))
    if len(shown) < len(rows):
        click.echo(f"and {len(rows) - len(shown):,} more, which --dry-run lists")
    share = "ALL" if len(rows) == len(snapshot) else f"{len(rows):,} of"
    what = f"{share} {counted(len(snapshot), 'episode')} ({counted(int(snapshot.lengths[rows].sum()), 'step')})"
    if dry_run:
        click.echo(f"Would delete {what}.")
        return
    if not yes:
        _confirm(what)
    left = opened.delete(snapshot.ids[rows])
    click.echo(
        f"Deleted {counted(len(rows), 'episode')}, which leaves {len(left):,}. `rolloutstore compact` frees the space."
    )


def _shortened(text: str) -> str:
    """Keeps both ends, since paths differ at their last."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _confirm(what: str) -> None:
    try:
        click.confirm(f"Delete {what}? This cannot be undone.", abort=True)
    except click.Abort:
        hint = "" if sys.stdin.isatty() else " In a script, pass --yes."
        raise click.ClickException(f"Nothing was deleted.{hint}") from None


def _with_ids(store: Snapshot, ids: tuple[int, ...]) -> Indices:
    wanted = np.unique(ids)
    rows = find_ids(store.ids, wanted)
    if missing := wanted[rows < 0].tolist():
        listed = ", ".join(map(str, missing[:_SHOWN_ROWS])) + (", ..." if len(missing) > _SHOWN_ROWS else "")
        raise ArgumentError(f"No episode has the id {listed}. Nothing was deleted: name only episodes that exist.")
    return rows


def _matching(store: Snapshot, survey: Inspection, text: str) -> tuple[Indices, set[str]]:
    """The rows that match, and the columns that decided it."""
    if not text.strip():
        raise ArgumentError("The filter is empty, so nothing was deleted. Write one such as 'length < 10'.")
    catalog = Catalog(store, survey)
    # A first reading finds mistakes before any step is read, and tells which checks are needed.
    needed = {catalog.measures.get(name) for name in Matches(catalog.table, text).names}
    for name, results in survey.results.items():
        if needed.intersection(results.check.measures):
            with tqdm(desc=f"check {name}", total=len(store), unit="episode", leave=False, disable=None) as bar:
                while not survey.advance([name], 0.2):
                    bar.update(results.done.sum() - bar.n)
    selection = Matches(Catalog(store, survey).table, text)
    if selection.ambiguities:
        raise ArgumentError("\n".join(["The filter is unclear, so nothing was deleted.", *selection.ambiguities]))
    if selection.undecided:
        click.echo(f"Keeping {counted(selection.undecided, 'episode')} without a value that the filter needs.")
    return selection.rows, selection.names


@click.command()
@click.argument("store", type=STORE)
@click.argument("pairs", nargs=-1, required=True, metavar="OLD=NEW...")
def rename(store: Place, pairs: tuple[str, ...]) -> None:
    """Rename step columns, groups of them or per-episode values. No step is rewritten.

    All change at once or none does, so two names can be swapped.

    \b
    Example:
      rolloutstore rename car.rollouts image=obs
    """
    opened = open_store(store_root(store))
    schema, names = snapshot_of(opened).schema, {}
    for pair in pairs:
        # A name may itself hold "=".
        known = [name for name in (*schema.visible, *schema.values) if pair.startswith(f"{name}=")]
        old = max(known, key=len, default=pair.partition("=")[0])
        if not old or not pair[len(old) + 1 :]:
            raise click.UsageError(f"Write {pair!r} as OLD=NEW, such as image=obs.")
        if old in names:
            raise click.UsageError(f"{old!r} is renamed twice. Give it one new name.")
        names[old] = pair[len(old) + 1 :]
    opened.rename_columns(names)
    click.echo(printable("Renamed " + ", ".join(f"{old!r} to {new!r}" for old, new in names.items())))


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.option(
    "--grace",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help=f"Keep files that were replaced less than this long ago. [default: {garbage.GRACE_SECONDS:.0f} while "
    "writers are running or just after an edit, else 0]",
)
def compact(store: Path, grace: float | None) -> None:
    """Merge the small segments of STORE, and free the space of evicted and deleted episodes and of dead writers' files.

    Episodes, ids and values stay as they are. Writers and readers may keep running.

    \b
    Example:
      rolloutstore compact replay.rollouts
    """
    if grace is not None and math.isnan(grace):
        raise click.BadParameter("nan is not a number of seconds.", param_hint="--grace")
    root = store_root(store)
    segments, size = len(read_manifest(root).segments), folder_bytes(root, allocated=True)
    wait = compaction.usual_grace(root) if grace is None else grace
    compact_store(root, grace=wait)
    manifest = read_manifest(root)
    click.echo(f"Segments: {segments:,} -> {len(manifest.segments):,}")
    click.echo(f"On disk:  {size_text(size)} -> {size_text(folder_bytes(root, allocated=True))}")
    if waiting := sum(folder_bytes(path, allocated=True) for path in garbage.unnamed(root, manifest)):
        who = "The running writers will delete them then" if count_writers(root) else "Run this again then"
        click.echo(
            f"{size_text(waiting)} of that are replaced files, kept {wait:g} s for readers. {who}, or pass --grace 0."
        )


@click.command()
@click.argument("stores", nargs=-1, required=True, type=STORE)
@click.argument("out", type=click.Path(path_type=Path))
@codec_option(None, "By default as in the stores.")
@click.option("--alignment", type=click.Choice(ALIGNMENTS), help="That of the stores whose own is unknown.")
def merge(stores: tuple[Place, ...], out: Path, codec: CodecArgument | None, alignment: str | None) -> None:
    """Join stores into a new one, OUT, or copy one with another codec.

    \b
    Example:
      rolloutstore merge monday.rollouts tuesday.rollouts week.rollouts
      rolloutstore merge car.rollouts archive.rollouts --codec zstd
    """
    store = merge_stores(stores, out, codec=codec, alignment=alignment)
    click.echo(f"Wrote {printable(str(out))}: {counted(len(store), 'episode')}, {counted(store.num_steps, 'step')}")
