"""One column of some episodes, addressed by episode and step. Everything that reads rows goes through it."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import UnknownColumnError
from rolloutstore.format.schema import extra_rows, usual_row_bytes
from rolloutstore.format.storage import Storage, joined_items, slices
from rolloutstore.indices import Flags, Indices
from rolloutstore.kernel.draw import locate
from rolloutstore.kernel.source import COPY, Conversion
from rolloutstore.media.encode import encode_exactly
from rolloutstore.media.encoded import EncodedRows
from rolloutstore.media.video import VideoRows
from rolloutstore.store.column_reader import ColumnReader
from rolloutstore.store.lazy_reader import Fetch, LazyReader

if TYPE_CHECKING:
    from rolloutstore.store.snapshot import Snapshot

_ADDRESS_BYTES = 32  # the memory that it takes to address one row


class Places(NamedTuple):
    """Where runs of rows begin: a segment and a row of its file each. A negative row stands for zeros."""

    slots: Indices
    rows: Indices


class ColumnView:
    """Episodes are positions in the view. Steps run from `-history` to the final row; callers keep within that.

    A row of changing length comes as one object: a read-only view of its file.
    """

    def __init__(self, episodes: "Snapshot", reader: ColumnReader, marked_missing: Flags | None) -> None:
        self._episodes, self._reader, self._marked = episodes, reader, marked_missing
        self.name, self.column = reader.name, reader.column
        # Changes when the column is edited or replaced. None for a column that never was, nor was added.
        self.revision = episodes.schema.revision(self.name)
        # Views of the same episodes that agree in this can use each other's Places.
        self.arrangement = (self.column.history, self.column.final)
        self.lazy = reader if isinstance(reader, LazyReader) else None  # if its bytes lie elsewhere
        self._first_rows = episodes.first_rows(self.column)

    @property
    def present(self) -> Flags:
        """Which episodes have the column. Only an added one can be absent."""
        episodes = self._episodes
        if self.name not in episodes.schema.added:
            return np.ones(len(episodes), bool)
        slots, which = np.unique(episodes.slots, return_inverse=True)
        is_stored = np.array([self.name in episodes.entries[slot].columns for slot in slots.tolist()], bool)[which]
        return is_stored if self._marked is None else is_stored & ~self._marked

    def locate(self, episodes: Indices, steps: Indices, wanted: NDArray[np.bool_] | None = None) -> Places:
        """The arguments broadcast against each other."""
        if self._marked is not None:
            self._refuse_marked(episodes, self._marked.take(episodes) & (True if wanted is None else wanted))
        rows = self._first_rows.take(episodes) + steps
        return Places(self._episodes.slots.take(episodes), rows if wanted is None else np.where(wanted, rows, -1))

    def _refuse_marked(self, episodes: Indices, is_marked: NDArray[np.bool_]) -> None:
        for id in self._episodes.ids[np.broadcast_to(episodes, is_marked.shape)[is_marked][:1]]:
            raise UnknownColumnError(
                f"The added column {self.name!r} is missing from episode {id}: its inputs have changed, or its rows "
                "were appended after the column was replaced. Run add_columns again to fill it in, then refresh()."
            )

    def gather(
        self,
        places: Places,
        count: int,
        out: NDArray[Any],
        conversion: Conversion = COPY,
        revisit: int = 0,
    ) -> int:
        """Fills the contiguous `out` with `count` rows from each place, and returns the bytes decompressed.

        A run may start up to `revisit` rows before an earlier one's end without a second decoding.
        """
        return self._reader.gather(*places, count, out, conversion, revisit, cached=True)

    def start_fetching(self, episodes: Indices, firsts: Indices, lasts: Indices) -> list[Fetch]:
        """For a read to come, of the steps from each first to each last. These may lie outside their episodes."""
        if self.lazy is None or self.lazy.is_fetched:
            return []
        episodes, firsts, lasts = (array.reshape(-1) for array in np.broadcast_arrays(episodes, firsts, lasts))
        limits = -self.column.history, self._episodes.lengths.take(episodes) - (not self.column.final)
        rows = self._first_rows.take(episodes) + np.clip(np.stack([firsts, lasts]), *limits)
        return self.lazy.start_fetching(self._episodes.slots.take(episodes), *rows)

    def read(
        self, episodes: Indices, steps: Indices, wanted: Flags | None = None, *, cached: bool = True
    ) -> NDArray[Any]:
        """A row for each step, and zeros where it is not wanted. A single pass has no use for the frame cache."""
        places = self.locate(episodes, steps, wanted)
        return self._reader.read(*places, cached=cached).reshape((*places.rows.shape, *self.column.in_array.shape))

    def read_run(self, episode: int, start: int, stop: int) -> NDArray[Any]:
        """The steps from `start` up to `stop` of one episode."""
        rows: NDArray[Any] = self._reader.read(*self.locate(np.array([episode]), np.array([start])), stop - start)[0]
        return rows

    def encoded(self, episode: int, start: int, stop: int) -> EncodedRows | None:
        """As `read_run`, but still as JPEG or video. None where they are stored otherwise."""
        pieces = self._encoded_pieces(episode, start, stop)
        return pieces[0] if len(pieces) == 1 else None

    def video(self, episode: int, start: int, stop: int) -> VideoRows | None:
        """As one video. Rows that lie in several, as after a neighbour was deleted, are joined without loss."""
        pieces = self._encoded_pieces(episode, start, stop)
        videos = [rows for rows in pieces if isinstance(rows, VideoRows)]
        if len(videos) < len(pieces):
            return None
        return videos[0] if len(videos) == 1 else encode_exactly(videos)

    def _encoded_pieces(self, episode: int, start: int, stop: int) -> list[EncodedRows | None]:
        def pieces(storage: Storage, bounds: Indices) -> list[EncodedRows | None]:
            return [part.encoded(*own.tolist()) for part, own in storage.parts(bounds)]

        slot, first = (int(place[0]) for place in self.locate(np.array([episode]), np.array([start])))
        return self._reader.visit(slot, np.array([first, first + stop - start]), pieces)[0]

    def scan(self, counts: Indices) -> Iterator[NDArray[Any]]:
        """The first `counts[i]` steps of each episode, joined and cut into pieces of a few megabytes."""
        bounds = np.concatenate([[0], np.cumsum(counts)])
        for part in slices(int(bounds[-1]), usual_row_bytes(self.column) + _ADDRESS_BYTES):
            positions = np.arange(part.start, part.stop)
            owners = locate(bounds, positions)
            yield self.read(owners, positions - bounds[owners], cached=False)

    def scan_items(self, counts: Indices) -> Iterator[NDArray[Any]]:
        """As `scan`, but rows of changing length give their items."""
        for rows in self.scan(counts):
            yield from (items for _, items in joined_items(rows)) if self.column.is_ragged else [rows]

    def visit(self, action: Callable[[Storage, Indices], None]) -> None:
        """As ColumnReader.visit, for every episode whole and in order."""
        slots, starts = self._episodes.slots, self._first_rows - self.column.history
        stops = starts + self._episodes.lengths + extra_rows(self.column)
        breaks = np.flatnonzero((slots[1:] != slots[:-1]) | (starts[1:] != stops[:-1])) + 1
        for first, end in pairwise([0, *breaks.tolist(), len(slots)] if len(slots) else []):
            self._reader.visit(int(slots[first]), np.append(starts[first:end], stops[end - 1]), action)
