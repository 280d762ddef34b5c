"""`rolloutstore render`"""

from pathlib import Path

import click

from rolloutstore.store.store import open_store
from rolloutstore.text import printable
from rolloutstore.view import sheets


@click.command()
@click.argument("store", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--episode",
    "ids",
    type=int,
    multiple=True,
    metavar="ID",
    help=f"May be repeated. By default {sheets.SHEET_EPISODES} across the store, or the first for a GIF.",
)
@click.option("--column", "columns", multiple=True, metavar="NAME", help="An image column. May be repeated.")
@click.option(
    "--frames",
    type=click.IntRange(1),
    help=f"The most frames of an episode, evenly spaced. By default {sheets.SHEET_FRAMES}, "
    f"or {sheets.GIF_FRAMES} for a GIF.",
)
@click.option("--fps", type=click.IntRange(1, 50), default=25, show_default=True, help="The speed of a GIF.")
def render(
    store: Path, out: Path, ids: tuple[int, ...], columns: tuple[str, ...], frames: int | None, fps: int
) -> None:
    """Draw episodes as a contact sheet (.png, .jpg) or a GIF (.gif).

    \b
    Example:
      rolloutstore render car.rollouts sheet.png
      rolloutstore render car.rollouts lap.gif --episode 3
    """
    shown = sheets.render(open_store(store), out, ids=ids, columns=columns, frames=frames, fps=fps)
    click.echo(printable(f"Wrote {out}: {shown}"))
