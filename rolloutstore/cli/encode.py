"""`rolloutstore encode`"""

import ast
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from rolloutstore.api import Store, open_store
from rolloutstore.cli.options import codec_option
from rolloutstore.cli.user_code import find_function
from rolloutstore.errors import ArgumentError
from rolloutstore.messages import printable
from rolloutstore.sampling.fields import Field
from rolloutstore.store.store import snapshot_of


@click.command()
@click.argument("path", metavar="STORE", type=click.Path(path_type=Path))
@click.argument("function")
@click.option("-i", "--input", "inputs", multiple=True, default=["obs"], help="A column to pass. Repeatable. [obs]")
@click.option("-o", "--output", "outputs", multiple=True, help="Names a returned value, or picks a key. Repeatable.")
@click.option("--arg", "arguments", multiple=True, metavar="NAME=VALUE", help="For building a class. Repeatable.")
@click.option("--weights", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A torch checkpoint.")
@click.option("--weights-key", metavar="KEY", help="The checkpoint's entry, if several hold weights.")
@click.option("--scale", metavar="NUMBER", help="Make the first input float32 and multiply it, as by 1/255.")
@click.option("--channels-first", is_flag=True, help="Pass the first input as [rows, C, H, W].")
@click.option("--dtype", metavar="DTYPE", help="Store the outputs as this, such as float16. Overflow is an error.")
@click.option("--device", metavar="DEVICE", help="Run on this torch device. A plain function then gets tensors too.")
@click.option("--batch-size", type=click.IntRange(1), default=256, show_default=True, metavar="N", help="Rows a call.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address.")
@codec_option("auto")
@click.option("--replace/--keep", default=None, help="Compute stored rows again, or keep them whatever made them.")
def encode(
    path: Path,
    function: str,
    inputs: tuple[str, ...],
    outputs: tuple[str, ...],
    arguments: tuple[str, ...],
    weights: Path | None,
    weights_key: str | None,
    scale: str | None,
    channels_first: bool,
    **options: Any,
) -> None:
    """Add columns that a function or a torch module computes from others.

    FUNCTION is file.py:name or package.module:name. The name is a function, a torch module or a class, and
    may go on to a part or a method. Run the same command again to resume, or to fill in newer episodes.

    \b
    Example:
      rolloutstore encode car.rollouts vae.py:VAE.encoder --arg latent_size=32 \\
        --weights best.tar --scale 1/255 --channels-first -o mu -o logvar --dtype float16
    """
    store = open_store(path)
    for name in inputs:
        store.schema[name]  # an unknown column is reported before the model loads
    if weights_key is not None and weights is None:
        raise ArgumentError("--weights-key names an entry of a checkpoint. Pass --weights too.")
    first = Field(inputs[0], scale=_number(scale), channels_first=channels_first)
    found = find_function(function, dict(map(_argument, arguments)), weights, weights_key)
    given = [first if scale is not None or channels_first else inputs[0], *inputs[1:]]
    encoded = store.add_columns(found, inputs=given, outputs=list(outputs) or None, **options)
    click.echo("\n".join(map(printable, _changes(store, encoded))) or "Nothing to do: every episode has these columns.")


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ArgumentError(f"--scale must be a number or a fraction such as 1/255, not {text!r}.") from None


def _argument(text: str) -> tuple[str, Any]:
    """The value is a Python literal, or else text."""
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise ArgumentError(f"--arg takes NAME=VALUE, as in --arg latent_size=32, not {text!r}.")
    try:
        return name, {"true": True, "false": False}[value] if value in ("true", "false") else ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError):
        return name, value


def _changes(before: Store, after: Store) -> list[str]:
    old, new = (snapshot_of(store).schema.added for store in (before, after))
    lines = []
    for name, column in after.schema.items():
        if name in new:
            kept = _episodes_with(before, name) if old.get(name) == new[name] else 0
            if computed := _episodes_with(after, name) - kept:
                verb = "Filled in" if kept else "Replaced" if name in before.schema else "Added"
                lines.append(f"{verb} {name!r}, {column}, for {computed:,} of {len(after):,} episodes.")
    return lines


def _episodes_with(store: Store, name: str) -> int:
    return int(snapshot_of(store).column(name).present.sum())
