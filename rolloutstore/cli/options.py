"""Arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from rolloutstore.arguments import EVERY_COLUMN
from rolloutstore.errors import ArgumentError
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice, codec_names
from rolloutstore.urls import Url, is_url, place_of

Place = Path | Url


class _PathOrUrl(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        # A Url prints without its credentials.
        return place_of(value) if is_url(value) else super().convert(value, param, ctx)


STORE = _PathOrUrl(path_type=Path)


_Command = TypeVar("_Command", bound=Callable[..., Any])


def codec_option(default: str | None, remark: str = "") -> Callable[[_Command], _Command]:
    def parse(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> CodecArgument | None:
        pairs = (text.rpartition("=") for text in texts)
        given = {column if equals else EVERY_COLUMN: name for column, equals, name in pairs}
        try:
            CodecChoice(given)
        except ArgumentError as error:
            raise click.BadParameter(str(error)) from None
        return given if given.keys() - {EVERY_COLUMN} else given.get(EVERY_COLUMN, default)

    help = f"One of {', '.join(codec_names())}, for wide columns or for one column or group. Repeatable. {remark}"
    return click.option("--codec", multiple=True, metavar="[COLUMN=]NAME", callback=parse, help=help.strip())
