"""`rolloutstore verify`"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from rolloutstore.api import open_store
from rolloutstore.cli.options import STORE, Place
from rolloutstore.cli.user_code import read_option
from rolloutstore.errors import CorruptStoreError
from rolloutstore.format.files import Files
from rolloutstore.format.manifest import read_manifest
from rolloutstore.format.segment import SegmentEntry, describe_ids
from rolloutstore.indices import IdRuns
from rolloutstore.messages import counted, printable
from rolloutstore.remote.files import files_of
from rolloutstore.store.verify import find_damage
from rolloutstore.urls import store_root
from rolloutstore.writing.repair import Repair, repair_store


@click.command()
@click.argument("store", type=STORE)
@click.option("--source", type=click.Path(path_type=Path), help="Also compare every row with what was converted.")
@read_option
@click.option("--repair", is_flag=True, help="Move what is damaged to the store's damaged/ folder, and keep the rest.")
def verify(store: Place, source: Path | None, read: Callable[[Path], object] | None, repair: bool) -> None:
    """Read every file of STORE, and name each damaged one and its episodes.

    The exit status is 1 if damage remains. A repair deletes nothing.

    \b
    Example:
      rolloutstore verify car.rollouts
      rolloutstore verify car.rollouts --source datasets/carracing
      rolloutstore verify car.rollouts --repair
    """
    if read is not None and source is None:
        raise click.UsageError("--read is for reading the source. Pass --source too.")
    files = files_of(store_root(store) if repair or source else store)  # those two refuse a URL
    with _progress(files) as advance:
        report = repair_store(store_root(store), advance) if repair else None
        found = find_damage(files, advance) if report is None else report.damage
    for damage in found:
        holds = f" ({describe_ids(damage.segment.id_span)})" if damage.segment else ""
        click.echo(printable(f"Damaged: {damage.file}{holds}: {damage.cause}"))
    if found and report is not None:
        _print_repair(report)
    elif found:
        raise CorruptStoreError(
            f"{counted(len(found), 'file')} of {files.describe()!r} {'is' if len(found) == 1 else 'are'} damaged. "
            "Restore from a copy, or run this again with --repair."
        )
    opened = open_store(store)
    click.echo(f"OK: {counted(len(opened), 'episode')} and {counted(opened.num_steps, 'step')} pass their checksums.")
    if source is not None:
        from rolloutstore.ingest.compare import compare_with_source

        click.echo("\n".join(map(printable, compare_with_source(store, source, read=read).splitlines())))


@contextmanager
def _progress(files: Files) -> Iterator[Callable[[SegmentEntry], object]]:
    total = None
    with suppress(CorruptStoreError):
        total = read_manifest(files).steps
    with tqdm(total=total, desc="verify", unit="step", unit_scale=True, leave=False, disable=None) as bar:
        yield lambda entry: bar.update(entry.live_steps)


def _print_repair(report: Repair) -> None:
    lost = len(report.lost_episodes)
    click.echo(
        f"Set aside {counted(lost, 'episode')}: {_ids(report.lost_episodes)}." if lost else "No episode was lost."
    )
    for name, ids in report.lost_columns.items():
        click.echo(printable(f"The added column {name!r} is now missing from the ids {_ids(ids)}: compute it again."))
    if report.folder.exists():
        click.echo(
            printable(f"What was set aside is in {str(report.folder)!r}. Delete that when you no longer need it.")
        )


def _ids(ids: Sequence[int]) -> str:
    runs = IdRuns.of(np.array(ids)).ranges()
    return ", ".join(str(run.start) if len(run) == 1 else f"{run.start}-{run.stop - 1}" for run in runs)
