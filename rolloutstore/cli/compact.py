"""`rolloutstore compact`"""

import math
from pathlib import Path

import click

from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.manifest import read_manifest
from rolloutstore.store import compaction
from rolloutstore.store.store import compact as compact_store
from rolloutstore.store.store import store_root
from rolloutstore.store.write import garbage
from rolloutstore.store.write.staging import count_writers
from rolloutstore.text import size_text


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
