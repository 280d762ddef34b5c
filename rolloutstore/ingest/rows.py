"""Arrays that are read a slice at a time, so that a source may be larger than memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.errors import RolloutStoreError, SourceError

BLOCK_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 256 << 20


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
    """An array of which `read(start, stop)` gives the rows on demand."""

    __slots__ = ("_read", "dtype", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[int, int], NDArray[Any]]) -> None:
        self.shape = tuple(map(int, shape))
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self._read = read

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        start, stop, _ = rows.indices(len(self))
        return self._read(start, stop) if start < stop else np.empty((0, *self.shape[1:]), self.dtype)


Array = NDArray[Any] | LazyRows


def from_file(path: Path, shape: tuple[int, ...], dtype: DTypeLike, read: Callable[[int, int], Any]) -> LazyRows:
    """Lazy rows whose faults are laid at `path`."""

    def checked(start: int, stop: int) -> NDArray[Any]:
        with blaming(path):
            return np.asarray(read(start, stop))

    return LazyRows(shape, dtype, checked)


def row_bytes(array: Array) -> int:
    return math.prod(array.shape[1:]) * int(array.dtype.itemsize)


def is_near(rows: int, steps: int) -> bool:
    """Whether an array of `rows` was surely meant to have a row for each of `steps`."""
    return abs(rows - steps) <= max(1, 0.3 * steps)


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
    if start == 0 and stop >= len(array):
        return array
    rows = min(stop, len(array)) - start
    return LazyRows((rows, *array.shape[1:]), array.dtype, lambda a, b: array[start + a : start + b])


def item(array: Array, index: int) -> Array:
    """`array[index]`, still unread unless it is a scalar."""
    if not isinstance(array, LazyRows) or array.ndim == 1:
        return array[index : index + 1].reshape(array.shape[1:])
    return LazyRows(array.shape[1:], array.dtype, lambda a, b: array[index : index + 1][0, a:b])


def mapped(array: Array, function: Callable[[NDArray[Any]], NDArray[Any]]) -> LazyRows:
    """`function`, which keeps the number of rows, applied to each slice as it is read."""
    probe = function(np.empty((0, *array.shape[1:]), array.dtype))

    def read(start: int, stop: int) -> NDArray[Any]:
        part = span(array, start, stop)  # in blocks, since the result's rows may be far narrower
        results = [function(part[block]) for block in blocks(part)]
        return results[0] if len(results) == 1 else np.concatenate(results)

    return LazyRows((len(array), *probe.shape[1:]), probe.dtype, read)


def by_chunks(array: LazyRows, chunk_rows: int) -> LazyRows:
    """The same rows, fetched in whole chunks of the file, so that each of those is decoded once."""
    if chunk_rows < 2 or chunk_rows * row_bytes(array) > _MAX_CHUNK_BYTES:
        return array
    first, held = 0, array[0:0]

    def read(start: int, stop: int) -> NDArray[Any]:
        nonlocal first, held
        parts = [held[start - first : stop - first]] if first <= start < first + len(held) else []
        if (reached := start + sum(map(len, parts))) < stop:
            first, held = reached, array[reached : stop + -stop % chunk_rows]
            parts.append(held[: stop - first])
        if stop == len(array):
            held = array[0:0]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    return LazyRows(array.shape, array.dtype, read)


def read_ahead(array: Array) -> Array:
    """The same rows, fetched a block at a time: short episodes would otherwise cost a read each."""
    if not isinstance(array, LazyRows):
        return array
    step = max(1, BLOCK_BYTES // max(1, row_bytes(array)))
    first, held = 0, array[0:0]

    def read(start: int, stop: int) -> NDArray[Any]:
        nonlocal first, held
        end = first + len(held)
        if not first <= start < end:
            first, held = start, array[start : max(stop, start + step)]
        elif stop > end:  # never step back: a compressed stream would have to start again
            first, held = start, np.concatenate([held[start - first :], array[end : max(stop, end + step)]])
        return held[start - first : stop - first]

    return LazyRows(array.shape, array.dtype, read)
