"""`rolloutstore push` and `pull`"""

import click

from rolloutstore.cli.options import STORE, Place
from rolloutstore.messages import printable
from rolloutstore.remote import transfer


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


@click.command()
@click.argument("url", type=STORE)
@click.argument("store", type=STORE)
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Look for damage in every file of STORE, as by default, or only in those written since its last commit.",
)
def pull(url: Place, store: Place, verify: bool) -> None:
    """Fetch what the folder STORE lacks or has damaged from the store at URL.

    URL is s3://, gs://, az://, hf://, http(s):// or a folder. Another store in STORE, or a diverged one, is refused,
    and nothing is deleted. Run it again to resume, or to fetch what is new.

    \b
    Example:
      rolloutstore pull s3://bucket/car.rollouts car.rollouts
    """
    click.echo(printable(str(transfer.pull(url, store, verify=verify))))
