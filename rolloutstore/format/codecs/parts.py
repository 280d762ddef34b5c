"""`parts`: a column whose episodes differ in codec within one segment, so that each keeps its own bytes."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.format import disk
from rolloutstore.format.codecs import registry
from rolloutstore.format.codecs.chunks import AUTO
from rolloutstore.format.disk import Count
from rolloutstore.format.files import BadFileError, FileBytes
from rolloutstore.format.schema import Column
from rolloutstore.format.segment import Location, top_name
from rolloutstore.format.storage import Codec, ColumnWriter, Encoding, Storage, Written
from rolloutstore.indices import Indices
from rolloutstore.kernel.source import Conversion
from rolloutstore.media.encoded import EncodedRows, Settings

_LIST = "parts.json"


class _Listing(msgspec.Struct):
    """Each part is stored as a column would be. A run is a part's number, and how many of its rows come next."""

    parts: list[Location]
    runs: list[tuple[Count, Count]]


class _Parts(Codec):
    name, is_offered = "parts", False

    def writer(self, folder: Path, stem: str, column: Column, settings: Settings) -> ColumnWriter:
        return PartsWriter(folder, stem, column, Encoding(AUTO, {}, True))

    def check(self, location: Location, column: Column, rows: int, size: int) -> None:
        if not location.file.endswith(f".parts/{_LIST}"):
            raise ValueError("a column lies in the wrong kind of file")

    def open(self, open_file: Callable[[str], FileBytes], location: Location, column: Column, rows: int) -> Storage:
        def open_inside(name: str) -> FileBytes:
            return open_file(f"{top_name(location.file)}/{name}")

        file = open_file(location.file)
        try:
            listing = msgspec.json.decode(file.checked_part(0, file.entry.size).data, type=_Listing)
            totals, firsts = [0] * len(listing.parts), []
            for part, count in listing.runs:
                firsts.append(totals[part])
                totals[part] += count
            if sum(totals) != rows or any(part.codec == self.name for part in listing.parts):
                raise ValueError("they are not the column's")
            storages = []
            for place, total in zip(listing.parts, totals, strict=True):
                registry()[place.codec].check(place, column, total, open_inside(place.file).entry.size)
                storages.append(registry()[place.codec].open(open_inside, place, column, total))
        except (msgspec.DecodeError, ValueError, LookupError) as error:
            raise BadFileError(f"its parts cannot be used ({error})") from None
        return _PartsStorage(column, rows, storages, np.array(listing.runs), np.array(firsts))


class _PartsStorage(Storage):
    def __init__(self, column: Column, rows: int, storages: list[Storage], runs: Indices, firsts: Indices) -> None:
        super().__init__(column, rows)
        self._storages, self._owners, self._ends = storages, runs[:, 0], np.cumsum(runs[:, 1])
        self._shifts = firsts - (self._ends - runs[:, 1])

    def _by_part(self, rows: Indices) -> Iterator[tuple[Storage, Indices, Indices]]:
        """Each part that has some of the rows, with their numbers in it and their places in `rows`."""
        runs = np.searchsorted(self._ends, rows, "right")
        for part in np.unique(self._owners[runs]).tolist():
            places = np.flatnonzero(self._owners[runs] == part)
            yield self._storages[part], rows[places] + self._shifts[runs[places]], places

    def fetch(self, rows: Indices, count: int) -> None:
        for storage, own, _ in self._by_part((rows[:, None] + np.arange(count)).reshape(-1)):
            storage.fetch(own, 1)

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        steps, single, decoded = np.arange(count), out.reshape(len(out) * count, -1), 0
        targets = (runs[:, None] * count + steps).reshape(-1)
        for storage, own, places in self._by_part((rows[:, None] + steps).reshape(-1)):
            keep = conversion.keep and partial(self._keep, conversion.keep, self._storages.index(storage))
            decoded += storage.gather(own, 1, single, targets[places], conversion._replace(keep=keep))
        return decoded

    def _keep(self, keep: Callable[..., None], part: int, own: Indices, frames: NDArray[np.uint8]) -> None:
        """Numbers a part's rows as the column does."""
        runs = np.flatnonzero(self._owners == part)
        runs = runs[np.searchsorted((self._ends + self._shifts)[runs], own, "right")]
        keep(own - self._shifts[runs], frames)

    def parts(self, bounds: Indices) -> Iterator[tuple[Storage, Indices]]:
        # An episode's history may lie in another run than its steps.
        bounds = np.union1d(bounds, self._ends[(bounds[0] < self._ends) & (self._ends < bounds[-1])])
        runs = np.searchsorted(self._ends, bounds[:-1], "right")
        for run in np.unique(runs).tolist():
            first, last = np.flatnonzero(runs == run)[[0, -1]]
            yield self._storages[self._owners[run]], bounds[first : last + 2] + self._shifts[run]


class PartsWriter(ColumnWriter):
    """Stores pixels under `encoding`, and the encoded frames that it keeps as they are.

    Mostly all are alike, and then they are stored as a plain column. `encoding` may change between episodes.
    """

    def __init__(self, folder: Path, stem: str, column: Column, encoding: Encoding) -> None:
        self._folder, self._stem, self._column, self.encoding = folder, stem, column, encoding
        self._parts: list[tuple[tuple[Encoding, bool], ColumnWriter]] = []
        self._runs: list[tuple[int, int]] = []

    @property
    def working_bytes(self) -> int:
        return sum(writer.working_bytes for _, writer in self._parts)

    def announce(self, counts: Indices) -> None:
        self._writer(self.encoding, 0).announce(counts)

    def append(self, rows: NDArray[Any]) -> None:
        self._writer(self.encoding, len(rows)).append(rows)

    def takes(self, rows: EncodedRows) -> bool:
        return self.encoding.keeps(rows)

    def append_encoded(self, rows: EncodedRows) -> None:
        encoding = Encoding(registry()[rows.codec], rows.settings, True)
        self._writer(encoding, len(rows), rows).append_encoded(rows)

    def _writer(self, encoding: Encoding, count: int, kept: EncodedRows | None = None) -> ColumnWriter:
        """Of the part that gets the next `count` rows."""
        is_kept, part = kept is not None, len(self._parts)
        latest = next((at for at in reversed(range(part)) if self._parts[at][0] == (encoding, is_kept)), None)
        if latest is not None and (kept is None or self._parts[latest][1].can_follow(kept)):
            part = latest
        if part == len(self._parts):
            writer = encoding.codec.writer(self._folder, self._stem_of(part), self._column, encoding.settings)
            self._parts.append(((encoding, is_kept), writer))
        if self._runs and self._runs[-1][0] == part:
            count += self._runs.pop()[1]
        self._runs.append((part, count))
        return self._parts[part][1]

    def _stem_of(self, part: int) -> str:
        return f"{self._stem}-part{part}" if part else self._stem

    def mark(self) -> Any:
        return [writer.mark() for _, writer in self._parts], len(self._runs), self._runs[-1:]

    def roll_back(self, mark: Any) -> None:
        marks, runs, last = mark
        for part in range(len(marks), len(self._parts)):
            for path in self._folder.glob(f"{self._stem_of(part)}.*"):
                shutil.rmtree(path, ignore_errors=True)
        del self._parts[len(marks) :]
        self._runs[max(0, runs - 1) :] = last
        for (_, writer), its_mark in zip(self._parts, marks, strict=True):
            writer.roll_back(its_mark)

    def finish(self) -> Written:
        written = [writer.finish() for _, writer in self._parts]
        if len(written) == 1:
            return written[0]
        folder = self._folder / f"{self._stem}.parts"
        folder.mkdir()
        for location, _ in written:
            (self._folder / top_name(location.file)).rename(folder / top_name(location.file))
        listing = msgspec.json.encode(_Listing([location for location, _ in written], self._runs))
        files = {name: entry for _, files in written for name, entry in files.items()}
        files[_LIST] = disk.write_durably(folder / _LIST, listing)
        platform.sync(folder)
        return Location(PARTS.name, f"{folder.name}/{_LIST}"), {f"{folder.name}/{n}": e for n, e in files.items()}


PARTS = _Parts()
CODECS = [PARTS]
