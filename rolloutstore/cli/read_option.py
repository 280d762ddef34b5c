"""`--read`, which `convert` and `verify --source` share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import click

from rolloutstore.cli.encode import find_function


@dataclass(frozen=True)
class _Named:
    """Pickles as its name, so that a cluster's workers import the function themselves."""

    target: str

    def __call__(self, path: Path) -> Any:
        return _function(self.target)(path)


@cache
def _function(target: str) -> Callable[..., Any]:
    return find_function(target, {}, None, None)


def _named(_: click.Context, __: click.Parameter, target: str | None) -> _Named | None:
    if target is None:
        return None
    location, colon, name = target.rpartition(":")
    target = f"{Path(location).absolute() if location.endswith('.py') else location}{colon}{name}"
    _function.cache_clear()
    _function(target)  # a wrong name fails before any work
    return _Named(target)


read_option = click.option(
    "--read",
    metavar="FILE.py:NAME",
    callback=_named,
    help="Your function of a file's path, which yields a dict of arrays for each episode.",
)
