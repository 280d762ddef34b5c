"""`rolloutstore view` and `render`"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from rolloutstore.api import Store, open_store
from rolloutstore.cli.options import STORE, Place
from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.messages import counted, printable
from rolloutstore.remote.files import files_of
from rolloutstore.store.store import snapshot_of
from rolloutstore.view.frames import image_columns, spaced
from rolloutstore.view.server import Viewer
from rolloutstore.view.sheets import contact_sheet, write_gif
from rolloutstore.writing.staging import new_path


@click.command()
@click.argument("store", type=STORE)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1. By default a free one.")
def view(store: Place, port: int) -> None:
    """Browse and play a store's episodes in a web page, and find the broken ones.

    The page is served to this machine only, and only with the token in the address that is printed. From another
    machine, forward the port: ssh -L 8000:127.0.0.1:8000 HOST

    \b
    Example:
      rolloutstore view car.rollouts --port 8000
    """
    with Viewer(files_of(store), port) as viewer, suppress(KeyboardInterrupt):
        click.echo(f"Viewing {printable(str(store))} at {viewer.url} (Ctrl-C stops)")
        viewer.serve_forever()


SHEET_EPISODES, SHEET_FRAMES, GIF_FRAMES = 8, 10, 1000
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif")


@click.command()
@click.argument("store", type=STORE)
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--episode",
    "ids",
    type=int,
    multiple=True,
    metavar="ID",
    help=f"May be repeated. By default {SHEET_EPISODES} across the store, or the first for a GIF.",
)
@click.option("--column", "columns", multiple=True, metavar="NAME", help="An image column. May be repeated.")
@click.option(
    "--frames",
    type=click.IntRange(1),
    help=f"The most frames of an episode, evenly spaced. By default {SHEET_FRAMES}, or {GIF_FRAMES} for a GIF.",
)
@click.option("--fps", type=click.IntRange(1, 50), default=25, show_default=True, help="The speed of a GIF.")
def render(
    store: Place, out: Path, ids: tuple[int, ...], columns: tuple[str, ...], frames: int | None, fps: int
) -> None:
    """Draw episodes as a contact sheet (.png, .jpg) or a GIF (.gif).

    \b
    Example:
      rolloutstore render car.rollouts sheet.png
      rolloutstore render car.rollouts lap.gif --episode 3
    """
    opened, is_gif = open_store(store), out.suffix.lower() == ".gif"
    if out.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"{str(out)!r} must end in .png or .jpg for a contact sheet, or in .gif.")
    if not len(opened):
        raise ArgumentError(f"{str(opened.path)!r} has no episodes to draw.")
    names = _checked_columns(opened, columns)
    usual = spaced(len(opened), 1 if is_gif else SHEET_EPISODES)
    episodes = [opened.by_id(id) for id in ids] or [opened[position] for position in usual]
    shown = f"{', '.join(map(repr, names))} of {'episodes' if len(episodes) > 1 else 'episode'} "
    shown += ", ".join(str(episode.id) for episode in episodes)
    drawn = [snapshot_of(episode) for episode in episodes]
    with new_path(out) as partial:
        if is_gif:
            written, rows = write_gif(partial, drawn, names, frames or GIF_FRAMES, fps)
            shown += f", {counted(written, 'frame')}" + (f" evenly spaced over {rows:,}" if written < rows else "")
        else:
            contact_sheet(drawn, names, frames or SHEET_FRAMES).save(partial)
    click.echo(printable(f"Wrote {out}: {shown}"))


def _checked_columns(store: Store, columns: Sequence[str]) -> list[str]:
    images = image_columns(store.schema)
    for name in columns:
        if name not in images and name in store.schema:
            raise ArgumentError(f"{name!r} is {store.schema[name]}, not a picture. `rolloutstore view` plots it.")
        if name not in images:
            raise unknown_column(name, images, "image column")
    if not images:
        raise ArgumentError(f"{str(store.path)!r} has no column of pictures. `rolloutstore view` plots its numbers.")
    return list(columns) or images[:1]
