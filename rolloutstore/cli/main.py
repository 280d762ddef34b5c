"""The `rolloutstore` command: finds subcommands, and prints errors without a traceback."""

import importlib
import sys
import warnings
from typing import Any

import click

from rolloutstore import __version__
from rolloutstore.errors import RolloutStoreError
from rolloutstore.messages import printable
from rolloutstore.urls import without_credentials

# Each command's module. They load on demand, since some import torch.
COMMANDS = {
    "convert": "convert",
    "info": "info",
    "verify": "verify",
    "view": "view",
    "render": "view",
    "encode": "encode",
    "delete": "edit",
    "rename": "edit",
    "compact": "edit",
    "merge": "edit",
    "push": "transfer",
    "pull": "transfer",
    "export": "export",
    "bench": "bench",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"rolloutstore.cli.{COMMANDS[cmd_name]}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except click.UsageError as error:  # which quotes the arguments that were one too many
                if "://" in error.message:
                    raise click.UsageError(without_credentials(error.format_message()), error.ctx) from None
                raise
            except (RolloutStoreError, OSError) as error:
                raise click.ClickException(_printable_lines(getattr(error, "in_shell", None) or error)) from None


def _printable_lines(message: object) -> str:
    return "\n".join(map(printable, str(message).split("\n")))


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {_printable_lines(message)}", file=sys.stderr)


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from rolloutstore.kernel import backend

        click.echo(f"rolloutstore {__version__} ({backend.DESCRIPTIONS[backend.name]})")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Show the version and which read kernel runs.",
)
def main() -> None:
    """Compressed, crash-safe rollout datasets that read fast into torch.

    \b
    Example:
      rolloutstore convert datasets/carracing car.rollouts
      rolloutstore info car.rollouts
    """
