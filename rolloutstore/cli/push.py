"""`rolloutstore push`"""

import click

from rolloutstore.cli.store_argument import STORE, Place
from rolloutstore.store.transfer import transfer
from rolloutstore.text import printable


@click.command()
@click.argument("store", type=STORE)
@click.argument("url", type=STORE)
@click.option(
    "--verify/--no-verify",
    default=None,
    help="Look for damage in every file there, or only in those written since the last push. By default a folder is "
    "read whole, and a bucket is not.",
)
def push(store: Place, url: Place, verify: bool | None) -> None:
    """Send what the copy of STORE at URL lacks or has damaged.

    URL is s3://, gs://, az://, hf:// or a folder. Another store there, or a diverged one, is refused, and nothing
    is deleted. Run it again to resume, or to send what is new.

    \b
    Example:
      rolloutstore push car.rollouts s3://bucket/car.rollouts
    """
    click.echo(printable(str(transfer.push(store, url, verify=verify))))
