"""`rolloutstore merge`"""

from pathlib import Path

import click

from rolloutstore.cli.codec_option import codec_option
from rolloutstore.cli.store_argument import STORE, Place
from rolloutstore.format.codec_choice import CodecArgument
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.store.store import merge as merge_stores
from rolloutstore.text import counted, printable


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
