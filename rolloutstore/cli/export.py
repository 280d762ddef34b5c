"""`rolloutstore export`"""

from pathlib import Path

import click

from rolloutstore.api import open_store
from rolloutstore.cli.options import STORE, Place
from rolloutstore.exporting import run_export
from rolloutstore.messages import counted, printable


@click.command()
@click.argument("store", type=STORE)
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--format", metavar="FORMAT", help="Needed unless OUT ends in .npz, .parquet or .zarr.")
@click.option("--column", "columns", multiple=True, metavar="NAME", help="Only this step column. May be repeated.")
@click.option("--fps", type=float, help="The frame rate of a LeRobot dataset, if the store has none.")
@click.option("--stand-ins", is_flag=True, help="Make up what Minari needs and the store lacks, such as rewards of 0.")
def export(
    store: Place, out: Path, format: str | None, columns: tuple[str, ...], fps: float | None, stand_ins: bool
) -> None:
    """Write a store in another format. `convert` reads each of them back.

    \b
    npz      a folder with one .npz for each episode
    series   one .npz of (episodes, steps, ...) arrays, without the frames
    parquet  one table with a row for each step
    zarr     one group with data/NAME and meta/episode_ends
    minari   a Minari dataset (needs the hdf5 extra)
    lerobot  a LeRobot v3.0 dataset, with its statistics

    \b
    Example:
      rolloutstore export car.rollouts car.parquet
      rolloutstore export car.rollouts episodes --format npz
    """
    opened = open_store(store)
    hints = run_export(opened, out, format, columns or None, fps, stand_ins)
    lines = [f"Wrote {out}: {counted(len(opened), 'episode')}, {counted(opened.num_steps, 'step')}", *hints]
    if any(opened.episodes["source"].unique().to_pylist()):
        lines.append("The episodes' sources are not exported.")
    click.echo("\n".join(map(printable, lines)))
