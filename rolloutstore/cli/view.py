"""`rolloutstore view`"""

from contextlib import suppress

import click

from rolloutstore.cli.store_argument import STORE, Place
from rolloutstore.store.places import files_of
from rolloutstore.text import printable
from rolloutstore.view.server import Viewer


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
