"""`rolloutstore convert`."""

import re
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from rolloutstore.cli.options import codec_option
from rolloutstore.cli.user_code import read_option
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.ingest.convert import convert as run_conversion


def _names(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name for value in values for name in value.split(",")]


def _pairs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [pair.rpartition("=") for pair in _names(context, parameter, values)]
    if not all(left and right for left, _, right in pairs):
        raise click.BadParameter(f"expected {parameter.metavar}, not {','.join(values)!r}.")
    return {left: right for left, _, right in pairs}


def _boundaries(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
    names = _names(context, parameter, values)
    return int(names[0]) if len(names) == 1 and names[0].isdecimal() else names


def _clock(_: click.Context, __: click.Parameter, value: str | None) -> Any:
    return float(value) if value and re.fullmatch(r"-?[\d.]*\d", value) and value.count(".") < 2 else value


def _sizes(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> Any:
    sizes = {}
    for value in values:
        if not (found := re.fullmatch(r"(?:(.+)=)?(\d+)(?:[x×,](\d+))?", value)):
            raise click.BadParameter(f"expected HEIGHTxWIDTH such as 64x64, or NAME=64x64, not {value!r}.")
        sizes[found[1] or "*"] = int(found[2]), int(found[3] or found[2])
    return sizes["*"] if list(sizes) == ["*"] else sizes


_names_option = partial(click.option, multiple=True, metavar="NAME", callback=_names)
_pairs_option = partial(click.option, multiple=True, callback=_pairs)


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option("--dry-run", is_flag=True, help="Show episodes, columns, guesses and size; write nothing.")
@click.option("--save-recipe", metavar="FILE", help="Write every decision to a TOML file, to read and edit.")
@click.option("--recipe", metavar="FILE", help="Take decisions from such a file, or from this text.")
@click.option("--append", is_flag=True, help="Add SRC to a store that has episodes from elsewhere.")
@read_option
@click.option("--files", multiple=True, metavar="PATTERN", help="Read only the files that fit, such as '*.mat'.")
@_pairs_option("--rename", metavar="OLD=NEW", help="Store a column under another name.")
@_names_option("--drop", help="Leave out a column, group or files.")
@_pairs_option("--dtypes", metavar="NAME=DTYPE", help="Cast a column. Overflow is an error.")
@_names_option("--per-episode", help="An array that is one value an episode.")
@_names_option(
    "--boundaries",
    metavar="HOW",
    callback=_boundaries,
    help="What cuts episodes: a column, a number of steps, file, folder, jumps, stacked, time_major or time_last.",
)
@click.option("--trim/--no-trim", help="Cut columns of unequal length to the shortest.")
@click.option("--trim-start", is_flag=True, help="The same, but cut their first rows, so that their ends meet.")
@click.option(
    "--clock", metavar="STREAM|RATE", callback=_clock, help="The stream whose samples are the steps, or steps a second."
)
@_pairs_option(
    "--sample", metavar="NAME=HOW", help="Which sample of a stream a step gets: latest, next, nearest, linear or hold."
)
@click.option(
    "--resize", multiple=True, metavar="[NAME=]HxW", callback=_sizes, help="Resize all pictures, or one column."
)
@click.option("--gray/--no-gray", help="Store pictures as grey.")
@_names_option("--bgr", help="Swap red and blue in a column, or in '*'.")
@click.option("--no-bgr", is_flag=True, help="Swap no column, even if the source says that it is BGR.")
@click.option("--min-length", default=1, metavar="STEPS", help="Leave out shorter episodes.")
@click.option("--frames", metavar="FOLDER", help="Where the frames or GIFs are, if not inside SRC.")
@click.option("--encoding", metavar="NAME", help="The encoding of text files, such as cp1251.")
@click.option("--alignment", type=click.Choice(ALIGNMENTS), help="Whether a row's observation or action came first.")
@codec_option("auto")
@click.option(
    "--on-error", type=click.Choice(["raise", "skip"]), default="raise", help="skip goes on and lists bad files."
)
@click.option("--workers", type=int, metavar="N", help="Processes to use. Default: every core.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, which shares the file system.")
@click.option("--progress/--quiet", default=True, help="Print bars, guesses and the summary, or only warnings.")
@click.pass_context
def convert(context: click.Context, /, src: str, dst: str, **options: Any) -> None:
    """Convert the rollouts in SRC, a file or folder, into a store at DST.

    The same command resumes after an interruption, and appends files that are new. SRC is only read.
    Options that take names may be repeated, or take a list with commas.

    \b
    Examples:
      rolloutstore convert datasets/carracing car.rollouts
      rolloutstore convert demos.hdf5 demos.rollouts --dry-run --save-recipe demos.toml
      rolloutstore convert trials trials.rollouts --read my.py:episodes --files '*.trial'
      rolloutstore convert runs runs.rollouts --resize 64x64 --dtypes obs=float16
    """
    # Only what was typed is passed on, since that overrides a recipe.
    typed = {
        name: value for name, value in options.items() if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
    if typed.pop("trim_start", False):
        typed["trim"] = "start"
    if typed.pop("no_bgr", False):
        typed["bgr"] = False
    run_conversion(src, dst, **typed)
