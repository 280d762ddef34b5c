"""Imports the function or model that a command names, as in `vae.py:VAE.encoder`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from rolloutstore.errors import ArgumentError, PathNotFoundError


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


@cache
def _reader(target: str) -> Callable[..., Any]:
    return find_function(target, {}, None, None)


def _read_with(target: str, path: Path) -> Any:
    return _reader(target)(path)


def _named(_: click.Context, __: click.Parameter, target: str | None) -> Callable[[Path], Any] | None:
    """The result pickles as the function's name, so that a cluster's workers import it themselves."""
    if target is None:
        return None
    location, colon, name = target.rpartition(":")
    target = f"{Path(location).absolute() if location.endswith('.py') else location}{colon}{name}"
    _reader.cache_clear()
    _reader(target)  # a wrong name fails before any work
    return partial(_read_with, target)


read_option = click.option(
    "--read",
    metavar="FILE.py:NAME",
    callback=_named,
    help="Your function of a file's path, which yields a dict of arrays for each episode.",
)
