"""`rolloutstore bench`"""

import itertools
import json
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from tabulate import tabulate

from rolloutstore.api import Store, open_store
from rolloutstore.cli.options import STORE, Place
from rolloutstore.errors import ArgumentError, RolloutStoreError
from rolloutstore.format.codec_choice import lossless_codecs
from rolloutstore.format.schema import is_wide
from rolloutstore.loading.loader import Batch, Loader
from rolloutstore.loading.ranks import default_threads
from rolloutstore.messages import counted, printable, size_text
from rolloutstore.remote.files import store_bytes
from rolloutstore.sampling.samplers import Uniform
from rolloutstore.sampling.windows import Windows
from rolloutstore.store.store import snapshot_of
from rolloutstore.writing.writer import Writer

ROUNDS = 3
_CHECKED_WINDOWS = 256
_THREAD_BYTES = 1 << 20
Batches = Generator[Batch, None, None]


class _Sample:
    """Random episodes that hold a window, end to end in a raw file a column. The last is cut to fit the size."""

    def __init__(self, store: Store, names: list[str], length: int, size: int, folder: Path) -> None:
        self.folder, self.length, self._schema = folder, length, {name: store.schema[name] for name in names}
        self.step_bytes = sum(column.row_bytes for column in self._schema.values())
        lengths = snapshot_of(store).lengths
        chosen = np.random.default_rng(0).permutation(np.flatnonzero(lengths >= length))
        bounds = np.minimum(np.cumsum([0, *lengths[chosen]]), max(length, size // self.step_bytes))
        self.bounds = bounds[: 1 + np.count_nonzero(np.diff(bounds) >= length)]
        self.raw_bytes = int(self.bounds[-1]) * self.step_bytes
        self.columns: dict[str, NDArray[Any]] = {}
        for number, (name, column) in enumerate(self._schema.items()):
            # Not written through the map, where a full disk would end the process with a signal.
            with (folder / f"{number}.raw").open("wb") as file:
                for position, steps in zip(chosen, np.diff(self.bounds), strict=False):
                    file.write(store[position][name][:steps].tobytes())
            shape = (int(self.bounds[-1]), *column.shape)
            self.columns[name] = np.asarray(np.memmap(file.name, column.dtype, "r", shape=shape))

    def rows(self, name: str, episode: int, start: int, stop: int) -> NDArray[Any]:
        return self.columns[name][self.bounds[episode] + start : self.bounds[episode] + stop]

    def stored(self, codec: str) -> Store:
        with Writer(self.folder / codec, codec=codec) as writer:
            for episode, steps in enumerate(np.diff(self.bounds)):
                writer.add({name: self.rows(name, episode, 0, steps) for name in self.columns})
        return open_store(self.folder / codec)

    def batches(self, batch_size: int, threads: int) -> Batches:
        """The least work that gives such batches: a copy into buffers that are used again."""
        length = self.length
        out = {name: np.empty((batch_size, length, *c.shape), c.dtype) for name, c in self._schema.items()}
        wide = [name for name, column in self._schema.items() if is_wide(column)]
        windows = np.cumsum([0, *(np.diff(self.bounds) - length + 1)])
        random, steps = np.random.default_rng(0), np.arange(length)
        parts = max(1, min(threads, batch_size * length * self.step_bytes // _THREAD_BYTES))

        def copy(part: int, rows: NDArray[Any]) -> None:
            for name, place in itertools.product(wide, range(part, batch_size, parts)):
                out[name][place] = self.columns[name][rows[place] : rows[place] + length]

        with ThreadPoolExecutor(parts) as pool:
            while True:
                drawn = random.integers(windows[-1], size=batch_size)
                episodes = np.searchsorted(windows, drawn, side="right") - 1
                starts = drawn - windows[episodes]
                rows = self.bounds[episodes] + starts
                others = [pool.submit(copy, part, rows) for part in range(1, parts)]
                copy(0, rows)
                for name in out.keys() - wide:
                    self.columns[name].take(rows[:, None] + steps, 0, out[name], "clip")
                for other in others:
                    other.result()
                yield {**out, "_episode": episodes, "_start": starts}


def _loaded(windows: Windows, batch_size: int, threads: int) -> Batches:
    loader = Loader(windows, batch_size, sampler=Uniform(), threads=threads, output="numpy", rank=0, world_size=1)
    warnings.filterwarnings("ignore", "This Loader decodes")  # the table shows what that advice would say
    yield from loader


def _numeric_columns(store: Store, asked: Sequence[str]) -> list[str]:
    for name in asked:
        if store.schema[name].in_array.is_text:
            raise ArgumentError(f"{name!r} is text or changes in length, which a memory map cannot hold. Leave it out.")
    names = list(dict.fromkeys(asked)) or [name for name, c in store.schema.items() if not c.in_array.is_text]
    if len(store) and not names:
        raise ArgumentError("The store has only text and rows of changing length, which a memory map cannot hold.")
    return names


def _timings(
    store: Store, sample: _Sample, batch_size: int, threads: Sequence[int], codecs: Sequence[str], seconds: float
) -> list[dict[str, Any]]:
    """The contenders take turns, `seconds` in all for each, and each rate is a median."""

    def stored_rows(name: str, episode: int, start: int, stop: int) -> Any:
        return store.by_id(episode)[name][start:stop]

    stores = {"store": store} | {codec: sample.stored(codec) for codec in dict.fromkeys(codecs)}
    windows = {data: Windows(own, sample.length, fields=list(sample.columns)) for data, own in stores.items()}
    rates: dict[tuple[str, int], list[float]] = {(data, count): [] for count in threads for data in (*stores, "memmap")}
    for _, (data, count) in itertools.product(range(ROUNDS), rates):
        read = partial(_loaded, windows[data]) if data in windows else sample.batches
        with closing(read(batch_size, count)) as batches:
            _rate(batches, seconds / ROUNDS / 2)  # maps the pages, and starts the threads
            rates[data, count].append(_rate(batches, seconds / ROUNDS))
            _check(data, next(batches), sample, stored_rows if data == "store" else sample.rows)
    sizes = {data: store_bytes(snapshot_of(own), allocated=True) for data, own in stores.items()}
    return [
        {
            "data": data,
            "threads": count,
            "bytes": sizes.get(data, sample.raw_bytes),
            "raw_bytes": None if data == "store" else sample.raw_bytes,  # its folder may hold other columns too
            "batches_per_second": float(np.median(measured)),
        }
        for (data, count), measured in rates.items()
    ]


def _rate(batches: Batches, seconds: float) -> float:
    began, count, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < seconds or count < 2:
        next(batches)
        count, elapsed = count + 1, time.perf_counter() - began
    return count / elapsed


def _check(data: str, batch: Mapping[str, Any], sample: _Sample, rows: Callable[..., Any]) -> None:
    places = list(zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True))[:_CHECKED_WINDOWS]
    for (place, (episode, start)), name in itertools.product(enumerate(places), sample.columns):
        if batch[name][place].tobytes() != rows(name, episode, start, start + sample.length).tobytes():
            raise RolloutStoreError(
                f"Reading {name!r} ({data}) gave other bytes than were stored, in episode {episode} from step {start}. "
                "Run `rolloutstore verify` on the store, and report this as a bug if it passes."
            )


_LENGTH = 32
_CACHED_BYTES = 100_000_000
_POSITIVE = click.IntRange(min=1)


@click.command()
@click.argument("store", type=STORE)
@click.option("--length", type=_POSITIVE, help=f"Steps in a window.  [default: {_LENGTH}, or the longest episode]")
@click.option("--batch-size", type=_POSITIVE, default=16, show_default=True, help="Windows in a batch.")
@click.option(
    "--threads", type=click.IntRange(min=0), multiple=True, help="Repeat to compare.  [default: the Loader's]"
)
@click.option("--codec", type=click.Choice(lossless_codecs()), multiple=True, help="Repeat for more.  [default: all]")
@click.option("--column", multiple=True, help="Repeat for more.  [default: all numeric ones]")
@click.option("--sample-mb", type=_POSITIVE, default=256, show_default=True, help="The sample's raw size.")
@click.option("--seconds", type=float, default=1.5, show_default=True, help="Time for each line.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def bench(
    store: Place,
    length: int | None,
    batch_size: int,
    threads: tuple[int, ...],
    codec: tuple[str, ...],
    column: tuple[str, ...],
    sample_mb: int,
    seconds: float,
    as_json: bool,
) -> None:
    """Time shuffled windows from a store, beside other codecs and a raw memory map.

    The store is only read. The codecs and the memory map are timed on a sample of its episodes, in the
    temporary folder (TMPDIR).

    \b
    Example:
      rolloutstore bench car.rollouts --length 33 --batch-size 16 --threads 1 --threads 2
    """
    if not 0 < seconds < math.inf:
        raise click.BadParameter(f"{seconds} is not a positive number.", param_hint="--seconds")
    opened = open_store(store)
    names = _numeric_columns(opened, column)
    length = length or min(_LENGTH, int(snapshot_of(opened).lengths.max(initial=1)))
    Windows(opened, length, fields=names or None)  # which explains why a store has no such windows
    with tempfile.TemporaryDirectory(prefix="rolloutstore-bench-") as folder:
        sample = _Sample(opened, names, length, sample_mb * 1_000_000, Path(folder))
        counts, codecs = threads or [default_threads()], codec or lossless_codecs()
        report = {
            "columns": names,
            "length": length,
            "batch_size": batch_size,
            "batch_bytes": batch_size * length * sample.step_bytes,
            "sample_episodes": len(sample.bounds) - 1,
            "timings": _timings(opened, sample, batch_size, counts, codecs, seconds),
        }
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(_lines(store, report)))


def _lines(path: Place, report: Mapping[str, Any]) -> Iterator[str]:
    timings, batch_bytes = report["timings"], report["batch_bytes"]
    memmaps = {timing["threads"]: timing["batches_per_second"] for timing in timings if timing["data"] == "memmap"}
    sample_bytes = timings[-1]["bytes"]
    batch = f"{counted(report['batch_size'], 'window')} of {counted(report['length'], 'step')}"
    yield f"{printable(str(path))}: batches of {batch}, {size_text(batch_bytes)} each"
    yield f"  columns  {', '.join(map(printable, report['columns']))}"
    yield f"  sample   {counted(report['sample_episodes'], 'episode')}, {size_text(sample_bytes)} raw"
    heads = ["", "threads", "size", "smaller", "batches/s", "GB/s", "of memmap"]
    table = [
        [
            "the store" if data == "store" else f"sample, {data}",
            str(threads),
            size_text(size),
            f"{raw_bytes / size:.1f}×" if raw_bytes else "",
            f"{rate:,.{int(rate < 100)}f}",
            f"{rate * batch_bytes / 1e9:.2f}",
            f"{rate / memmaps[threads]:.2f}×",
        ]
        for data, threads, size, raw_bytes, rate in (timing.values() for timing in timings)
    ]
    sides = ["left"] + ["right"] * (len(heads) - 1)
    yield f"\n{tabulate(table, heads, tablefmt='plain', disable_numparse=True, colalign=sides)}\n"
    yield "Bytes were checked in a batch of every timing. Pages that have been read stay cached: these are warm rates."
    if sample_bytes < _CACHED_BYTES:
        yield "A sample this small partly fits the CPU's caches, which flatters the raw formats most."
