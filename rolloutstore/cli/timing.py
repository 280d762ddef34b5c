"""Times reading a store, and a temporary sample of it in each codec and as a raw memory map."""

import itertools
import tempfile
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, RolloutStoreError
from rolloutstore.format.schema import is_wide
from rolloutstore.loading.loader import Batch, Loader
from rolloutstore.sampling.samplers import Uniform
from rolloutstore.sampling.windows import Windows
from rolloutstore.store.places import store_bytes
from rolloutstore.store.store import Store, contents_of, open_store
from rolloutstore.store.writer import Writer

ROUNDS = 3
_CHECKED_WINDOWS = 256
_THREAD_BYTES = 1 << 20
Batches = Generator[Batch, None, None]


@dataclass(frozen=True)
class Timing:
    data: str  # "store", a codec of the sample, or "memmap"
    threads: int
    bytes: int
    raw_bytes: int | None  # None for the store itself, whose folder may hold more than the timed columns
    batches_per_second: float


@dataclass(frozen=True)
class Results:
    columns: list[str]
    length: int
    batch_size: int
    batch_bytes: int
    sample_episodes: int
    timings: list[Timing]


class _Sample:
    """Random episodes that hold a window, end to end in a raw file a column. The last is cut to fit the size."""

    def __init__(self, store: Store, names: list[str], length: int, size: int, folder: Path) -> None:
        self.folder, self._schema = folder, {name: store.schema[name] for name in names}
        self.step_bytes = sum(column.row_bytes for column in self._schema.values())
        lengths = contents_of(store).lengths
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

    def batches(self, length: int, batch_size: int, threads: int) -> Batches:
        """The least work that gives such batches: a copy into buffers that are used again."""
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


def measure(
    store: Store,
    *,
    length: int,
    batch_size: int,
    threads: Sequence[int],
    codecs: Sequence[str],
    columns: Sequence[str],
    sample_bytes: int,
    seconds: float,
) -> Results:
    """Only reads `store`. The contenders take turns, `seconds` in all for each, and each rate is a median."""
    for name in columns:
        if store.schema[name].is_text:
            raise ArgumentError(f"{name!r} is text, which a memory map cannot hold. Time numeric columns.")
    windows = Windows(store, length, fields=list(dict.fromkeys(columns)) or None)
    names = list(windows._fields)
    if not names:
        raise ArgumentError(
            "The store has only text columns, which a memory map cannot hold. There is nothing to time."
        )

    def stored_rows(name: str, episode: int, start: int, stop: int) -> Any:
        return store.by_id(episode)[name][start:stop]

    def loading(windows: Windows, threads: int) -> Batches:
        loader = Loader(windows, batch_size, sampler=Uniform(), threads=threads, output="numpy", rank=0, world_size=1)
        loader._has_advised = True  # the table shows what its advice would say
        yield from loader

    with tempfile.TemporaryDirectory(prefix="rolloutstore-bench-") as folder:
        sample = _Sample(store, names, length, sample_bytes, Path(folder))
        readers: dict[str, Callable[[int], Batches]] = {"store": partial(loading, windows)}
        sizes = {"store": store_bytes(contents_of(store), allocated=True), "memmap": sample.raw_bytes}
        for codec in dict.fromkeys(codecs):
            copy = sample.stored(codec)
            readers[codec], sizes[codec] = (
                partial(loading, Windows(copy, length)),
                store_bytes(contents_of(copy), allocated=True),
            )
        readers["memmap"] = partial(sample.batches, length, batch_size)
        rates: dict[tuple[str, int], list[float]] = {(data, count): [] for count in threads for data in readers}
        for _, (data, count) in itertools.product(range(ROUNDS), rates):
            with closing(readers[data](count)) as batches:
                _rate(batches, seconds / ROUNDS / 2)  # maps the pages, and starts the threads
                rates[data, count].append(_rate(batches, seconds / ROUNDS))
                _check(data, next(batches), names, length, stored_rows if data == "store" else sample.rows)
    timings = [
        Timing(data, count, sizes[data], None if data == "store" else sample.raw_bytes, float(np.median(measured)))
        for (data, count), measured in rates.items()
    ]
    return Results(names, length, batch_size, batch_size * length * sample.step_bytes, len(sample.bounds) - 1, timings)


def _rate(batches: Batches, seconds: float) -> float:
    began, count, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < seconds or count < 2:
        next(batches)
        count, elapsed = count + 1, time.perf_counter() - began
    return count / elapsed


def _check(data: str, batch: Mapping[str, Any], names: list[str], length: int, rows: Callable[..., Any]) -> None:
    places = zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True)
    for (place, (episode, start)), name in itertools.product(enumerate(list(places)[:_CHECKED_WINDOWS]), names):
        if batch[name][place].tobytes() != rows(name, episode, start, start + length).tobytes():
            raise RolloutStoreError(
                f"Reading {name!r} ({data}) gave other bytes than were stored, in episode {episode} from step {start}. "
                "Run `rolloutstore verify` on the store, and report this as a bug if it passes."
            )
