"""Arrays that are read a slice at a time, so that a source may be larger than memory."""

import math
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.errors import RolloutStoreError, SourceError
from rolloutstore.format.disk import storage_errors
from rolloutstore.format.schema import Column
from rolloutstore.media import encoded as media

BLOCK_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 256 << 20
_Read = Callable[[int, int], NDArray[Any]]
_ReadWithin = Callable[[int, int, int], NDArray[Any]]


class FileError(SourceError):
    """A `SourceError` whose message already starts with its file."""


class LateDamageError(FileError):
    """A checksum at the end of a stream failed, so rows that were read before may be wrong too."""


@contextmanager
def blaming(path: Path | str) -> Iterator[None]:
    """Turns whatever goes wrong while reading `path` into an error that names it."""
    try:
        yield
    except FileError:
        raise
    except SourceError as error:
        raise FileError(f"{path}: {error}") from error
    except RolloutStoreError:
        raise
    except MemoryError as error:
        raise FileError(f"{path}: decoding it needs more memory than this process may use.") from error
    except RecursionError as error:
        raise FileError(f"{path}: its content is nested too deeply.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise FileError(f"{path}: it cannot be read ({error.strerror or error}).") from error
    except Exception as error:  # parsers of damaged files raise nearly anything
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise FileError(f"{path}: the file is cut off or corrupt ({cause}).") from error


class LazyRows:
    """An array of which `read(start, stop)` gives the rows on demand.

    `within(row, start, stop)`, where a file allows it, gives `array[row, start:stop]` without the rest of the row.
    """

    __slots__ = ("_read", "dtype", "is_bgr", "shape", "within")

    def __init__(
        self, shape: tuple[Any, ...], dtype: DTypeLike, read: _Read, within: _ReadWithin | None = None
    ) -> None:
        self.shape: tuple[Any, ...] = tuple(None if size is None else int(size) for size in shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._read, self.within = read, within
        self.is_bgr = False  # a container sets this if its file says that red and blue are swapped

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        return self._read(start, stop) if start < stop else np.empty((0, *self.shape[1:]), self.dtype)

    def span(self, start: int, stop: int) -> "LazyRows":
        return LazyRows((stop - start, *self.shape[1:]), self.dtype, lambda a, b: self[start + a : start + b])


class FrameRows(LazyRows):
    """Frames that are still JPEG, video or the like. Shape and dtype are the decoded ones, and slicing decodes.

    Cutting episodes only calls `span`, and the audit never reads them. So `encoded`, the same frames as bytes that
    a store can keep, reaches the writer unless an option changes their pixels.
    """

    __slots__ = ("encoded", "times")

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, read: _Read, encoded: media.EncodedRows | None = None
    ) -> None:
        super().__init__(shape, dtype, read)
        self.encoded = encoded
        self.times: NDArray[np.float64] | None = None  # the seconds at which a whole video shows its frames

    def span(self, start: int, stop: int) -> "FrameRows":
        shape, encoded = (
            (stop - start, *self.shape[1:]),
            None if self.encoded is None else self.encoded.span(start, stop),
        )
        return FrameRows(shape, self.dtype, lambda a, b: self[start + a : start + b], encoded)


class RaggedRows(LazyRows):
    """Rows of changing length, which `row(index)` gives. Like a text, each counts as one object in a slice."""

    __slots__ = ("item", "row", "usual_bytes")

    def __init__(self, count: int, item: Column, row: Callable[[int], Any], usual_bytes: int) -> None:
        def read(start: int, stop: int) -> NDArray[Any]:
            rows = (np.asarray(whole(row(at)), item.dtype).reshape(-1, *item.shape) for at in range(start, stop))
            return np.fromiter(rows, object, stop - start)

        super().__init__((count,), object, read)
        self.item, self.row, self.usual_bytes = item, row, usual_bytes

    @classmethod
    def of(cls, rows: Sequence["Array"], item: Column) -> "RaggedRows":
        numbers = sum(math.prod(row.shape) for row in rows)
        return cls(len(rows), item, rows.__getitem__, numbers * item.dtype.itemsize // max(1, len(rows)))

    def span(self, start: int, stop: int) -> "RaggedRows":
        return RaggedRows(stop - start, self.item, lambda at: self.row(start + at), self.usual_bytes)


Array = NDArray[Any] | LazyRows
ARRAYS = (np.ndarray, LazyRows)


def from_file(
    path: Path, shape: tuple[int, ...], dtype: DTypeLike, read: _Read, within: _ReadWithin | None = None
) -> LazyRows:
    """Lazy rows whose faults are laid at `path`."""

    def checked(function: Callable[..., Any]) -> Callable[..., NDArray[Any]]:
        def call(*place: int) -> NDArray[Any]:
            with blaming(path):
                return np.asarray(function(*place))

        return call

    return LazyRows(shape, dtype, checked(read), checked(within) if within else None)


def as_ragged(array: Array) -> RaggedRows:
    """Also of rows that happen to have one length."""
    if isinstance(array, RaggedRows):
        return array
    ahead = read_ahead(array)
    return RaggedRows(len(array), Column(array.dtype, array.shape[2:]), lambda at: ahead[at : at + 1], row_bytes(array))


def blank_rows(count: int, column: Column) -> LazyRows:
    """Of NaN, of "", without items, or else of zeros."""
    if column.is_ragged:
        return RaggedRows(count, column.item, lambda at: np.zeros(0, column.dtype), 0)
    filler, shape = "" if column.is_text else np.nan if column.dtype.kind == "f" else 0, column.shape
    return LazyRows((count, *shape), column.dtype, lambda a, b: np.full((b - a, *shape), filler, column.dtype))


def stored_kind(array: Array) -> Column:
    """The dtype and shape of a row."""
    if isinstance(array, RaggedRows):
        return Column(array.item.dtype, (None, *array.item.shape))
    return Column(array.dtype, array.shape[1:])


def row_bytes(array: Array) -> int:
    if isinstance(array, RaggedRows):
        return array.usual_bytes + array.dtype.itemsize
    return int(math.prod(array.shape[1:]) * array.dtype.itemsize)


def whole(array: Array) -> NDArray[Any]:
    return array[:] if isinstance(array, LazyRows) else array


def blocks(array: Array) -> Iterator[slice]:
    """Ascending slices of a few MB that cover `array`."""
    step = max(1, BLOCK_BYTES // max(1, row_bytes(array)))
    return (slice(start, min(start + step, len(array))) for start in range(0, len(array), step))


def span(array: Array, start: int, stop: int) -> Array:
    """`array[start:stop]`, still unread."""
    if not isinstance(array, LazyRows):
        return array[start:stop]
    stop = min(stop, len(array))
    return array if start == 0 and stop == len(array) else array.span(min(start, stop), stop)


def item(array: Array, index: int) -> Array:
    """`array[index]`, still unread unless it is a scalar."""
    if isinstance(array, RaggedRows):
        row: Array = array[index : index + 1][0]
        return row
    if not isinstance(array, LazyRows) or array.ndim == 1:
        return array[index : index + 1].reshape(array.shape[1:])
    if (within := array.within) and row_bytes(array) > BLOCK_BYTES:
        return LazyRows(array.shape[1:], array.dtype, lambda a, b: within(index, a, b))
    return LazyRows(array.shape[1:], array.dtype, lambda a, b: array[index : index + 1][0, a:b])


def mapped(array: Array, function: Callable[[NDArray[Any]], NDArray[Any]]) -> LazyRows:
    """`function`, which keeps the number of rows, applied to each slice as it is read."""
    probe = function(np.empty((0, *array.shape[1:]), array.dtype))

    def read(start: int, stop: int) -> NDArray[Any]:
        part = span(array, start, stop)  # in blocks, since the result's rows may be far narrower
        results = [function(part[block]) for block in blocks(part)]
        return results[0] if len(results) == 1 else np.concatenate(results)

    return LazyRows((len(array), *probe.shape[1:]), probe.dtype, read)


def joined(parts: Sequence[Array]) -> Array:
    """The parts end to end, still unread."""
    if len(parts) == 1:
        return parts[0]
    starts = [0, *accumulate(map(len, parts))]
    if ragged := [part for part in parts if isinstance(part, RaggedRows)]:
        own = list(map(as_ragged, parts))
        kind = Column(np.result_type(*(part.item.dtype for part in own)), ragged[0].item.shape)

        def row(index: int) -> Any:
            at = bisect_right(starts, index) - 1
            return own[at].row(index - starts[at])

        return RaggedRows(starts[-1], kind, row, ragged[0].usual_bytes)
    if parts[0].dtype.hasobject:
        return np.concatenate([whole(part) for part in parts])

    def read(start: int, stop: int) -> NDArray[Any]:
        needed = range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1))
        return np.concatenate([parts[at][max(0, start - starts[at]) : stop - starts[at]] for at in needed])

    return LazyRows((starts[-1], *parts[0].shape[1:]), parts[0].dtype, read)


def taken(array: Array, rows: NDArray[np.int64]) -> Array:
    """`array[rows]`, still unread, for rows that mostly rise. They may repeat and skip, and frames stay encoded."""
    if isinstance(array, RaggedRows):
        return RaggedRows(len(rows), array.item, lambda at: array.row(int(rows[at])), array.usual_bytes)
    if not isinstance(array, LazyRows) and array.dtype.hasobject:
        return array[rows]

    def read(start: int, stop: int) -> NDArray[Any]:
        if not isinstance(array, LazyRows):
            return array[rows[start:stop]]
        distinct, places = np.unique(rows[start:stop], return_inverse=True)
        # One read of narrow rows is quicker than many, but frames that nobody wants should not be decoded.
        skips = np.diff(distinct) > (1 if isinstance(array, FrameRows) else 64)
        is_new_block = np.diff(distinct * row_bytes(array) // BLOCK_BYTES) > 0
        runs = np.split(distinct, np.flatnonzero(skips | is_new_block) + 1)
        return np.concatenate([array[run[0] : run[-1] + 1][run - run[0]] for run in runs])[places]

    shape = (len(rows), *array.shape[1:])
    if isinstance(array, FrameRows):
        return FrameRows(shape, array.dtype, read, None if array.encoded is None else array.encoded.taken(rows))
    return LazyRows(shape, array.dtype, read)


def reordered(array: Array, order: NDArray[np.int64], axes: int = 1) -> Array:
    """`array[order]`, where its first `axes` axes count as one. A large one passes through a temporary file."""
    shape = (len(order), *array.shape[axes:])
    if isinstance(array, RaggedRows):
        return taken(array, order)
    if not isinstance(array, LazyRows):
        if array.dtype.hasobject:
            return array.reshape(shape)[order]
        return LazyRows(shape, array.dtype, lambda a, b: array[np.unravel_index(order[a:b], array.shape[:axes])])
    size, per_row = math.prod(shape[1:]) * array.dtype.itemsize, math.prod(array.shape[1:axes])
    spool: IO[bytes] | None = None

    def fill() -> IO[bytes]:
        file = tempfile.SpooledTemporaryFile(4 * BLOCK_BYTES)  # noqa: SIM115
        weakref.finalize(order, file.close)
        places = np.argsort(order)
        for block in blocks(array):
            targets = places[block.start * per_row : block.stop * per_row]
            rows, targets = array[block].reshape(len(targets), -1)[np.argsort(targets)], np.sort(targets)
            with storage_errors("write a temporary file, in the folder that TMPDIR names"):
                if len(order) * size > 4 * BLOCK_BYTES:
                    file.rollover()
                for start, stop in pairwise([0, *np.flatnonzero(np.diff(targets) != 1) + 1, len(targets)]):
                    file.seek(int(targets[start]) * size)
                    file.write(rows[start:stop].tobytes())
        return file

    def read(start: int, stop: int) -> NDArray[Any]:
        nonlocal spool
        spool = spool or fill()
        spool.seek(start * size)
        return np.frombuffer(spool.read((stop - start) * size), array.dtype).reshape(stop - start, *shape[1:])

    return LazyRows(shape, array.dtype, read)


def with_axes_swapped(array: Array) -> Array:
    """`array.swapaxes(0, 1)`, still unread."""
    if not isinstance(array, LazyRows):
        return array.swapaxes(0, 1)
    inner, outer = array.shape[:2]
    order = np.arange(inner * outer).reshape(inner, outer).T.ravel()
    rows = reordered(array, order, axes=2)
    return LazyRows(
        (outer, inner, *array.shape[2:]),
        array.dtype,
        lambda start, stop: rows[start * inner : stop * inner].reshape(stop - start, inner, *array.shape[2:]),
        lambda row, start, stop: rows[row * inner + start : row * inner + stop],
    )


def by_chunks(array: LazyRows, chunk_rows: int) -> LazyRows:
    """The same rows, fetched in whole chunks of the file, so that each of those is decoded once."""
    if chunk_rows < 2 or chunk_rows * row_bytes(array) > _MAX_CHUNK_BYTES:
        return array
    return _cached(array, lambda start, stop: stop + -stop % chunk_rows)


def read_ahead(array: Array) -> Array:
    """The same rows, fetched a block at a time: short episodes would otherwise cost a read each."""
    if not isinstance(array, LazyRows) or isinstance(array, FrameRows | RaggedRows) or row_bytes(array) > BLOCK_BYTES:
        return array
    step = BLOCK_BYTES // max(1, row_bytes(array))
    return _cached(array, lambda start, stop: max(stop, start + step))


def _cached(array: LazyRows, read_until: Callable[[int, int], int]) -> LazyRows:
    """`read_until(start, stop)` says how far to read when those rows are missing."""
    first, held = 0, array[0:0]

    def read(start: int, stop: int) -> NDArray[Any]:
        nonlocal first, held
        end = first + len(held)
        if not first <= start < end:
            first, held = start, array[start : read_until(start, stop)]
        elif stop > end:  # never step back: a compressed stream would have to start again
            first, held = start, np.concatenate([held[start - first :], array[end : read_until(end, stop)]])
        rows = held[start - first : stop - first]
        if start and stop == len(array) and held.nbytes > BLOCK_BYTES // 4:
            held = array[0:0]  # a file may have thousands of arrays
        return rows

    return LazyRows(array.shape, array.dtype, read, array.within)
