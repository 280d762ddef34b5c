"""`rolloutstore encode`"""

import ast
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from fractions import Fraction
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from rolloutstore.api import Store, open_store
from rolloutstore.cli.options import codec_option
from rolloutstore.errors import ArgumentError, PathNotFoundError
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


def find_function(
    target: str, arguments: Mapping[str, Any], weights: Path | None, weights_key: str | None
) -> Callable[..., Any]:
    """Follows the dotted name. Its first class is built with `arguments`, and its first module gets the weights."""
    location, _, dotted = target.rpartition(":")
    if not location or not dotted:
        raise ArgumentError(f"The function must be given as file.py:name or package.module:name, not {target!r}.")
    found: Any = _import_file(Path(location)) if location.endswith(".py") else _import_module(location)
    built: Any = None
    module: Any = None
    for name in dotted.split("."):
        if not hasattr(found, name):
            known = [other for other in dir(found) if not other.startswith("_") and callable(getattr(found, other))]
            raise ArgumentError(f"There is no {name!r} in {target!r}. There are: {', '.join(known[:40]) or 'none'}.")
        found = getattr(found, name)
        if built is None and inspect.isclass(found):
            found = built = _build(found, arguments)
        if module is None and hasattr(found, "named_parameters"):
            module = found
    if not callable(found):
        raise ArgumentError(f"{target!r} is a {type(found).__name__}. Name a function, a torch module or a class.")
    if arguments and built is None:
        raise ArgumentError(f"--arg is for building a class, and {target!r} names none. Remove it.")
    if weights is not None:
        if module is None:
            raise ArgumentError(f"--weights is for a torch module, and {target!r} names none. Remove it.")
        # Only here, so that a NumPy function does not wait for torch.
        from rolloutstore.cli.weights import load_weights

        load_weights(module, weights, weights_key)
    elif module is not None and module is built and _has_random_weights(module, arguments):
        raise ArgumentError(
            f"{target!r} is built with random weights. Pass --weights, or name a module that your file has built "
            "and loaded."
        )
    function: Callable[..., Any] = found
    return function


def _has_random_weights(module: Any, arguments: Mapping[str, Any]) -> bool:
    """One that loads its own has the same weights each time that it is built."""
    pairs = zip(module.parameters(), _build(type(module), arguments).parameters(), strict=True)
    return not all(first.equal(second) for first, second in pairs)


def _build(kind: type, arguments: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise ArgumentError(f"Cannot build {kind.__name__}: {error}. Give each as --arg NAME=VALUE.") from None
    return kind(**arguments)


def _import_file(path: Path) -> ModuleType:
    # Under a name of its own, so that the user's `random.py` replaces no other module.
    spec = importlib.util.spec_from_file_location("_rolloutstore_user_file", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise PathNotFoundError(f"There is no file {str(path)!r} to take the function from.")
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())]
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ArgumentError(f"{name!r} is neither a .py file nor a module's name. Write file.py:name.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"Cannot import {name!r}: {error}. Install it, or run from its folder.") from None
