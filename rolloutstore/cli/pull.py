"""`rolloutstore pull`"""

import click

from rolloutstore.cli.store_argument import STORE, Place
from rolloutstore.store.transfer import transfer
from rolloutstore.text import printable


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
