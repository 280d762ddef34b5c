"""`rolloutstore merge`"""

from pathlib import Path

import click

from rolloutstore.format.shard import CODECS
from rolloutstore.store import copying
from rolloutstore.text import counted, printable


@click.command()
@click.argument("stores", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--codec", type=click.Choice(CODECS), help="For wide columns. By default as in the stores.")
def merge(stores: tuple[Path, ...], out: Path, codec: str | None) -> None:
    """Join stores into a new one, OUT, or copy one with another codec.

    \b
    Example:
      rolloutstore merge monday.rollouts tuesday.rollouts week.rollouts
      rolloutstore merge car.rollouts archive.rollouts --codec zstd
    """
    store = copying.merge(stores, out, codec=codec)
    click.echo(f"Wrote {printable(str(out))}: {counted(len(store), 'episode')}, {counted(store.num_steps, 'step')}")
