"""Columns that are gathered a row at a time, in a temporary file so that memory stays level."""

import math
import mmap
import sys
import tempfile
import weakref
from array import array
from bisect import bisect_right
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.disk import storage_errors
from rolloutstore.format.schema import Column
from rolloutstore.ingest.rows import LazyRows, RaggedRows

_BLOCK_BYTES = 1 << 16


class Spool:
    """One file for many columns. It has no name, so it goes with its process."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write(self, data: bytearray) -> int:
        with storage_errors("write a temporary file, in the folder that TMPDIR names"):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.write(data)
            self._file.flush()
        return self._file.tell() - len(data)

    def read(self, offset: int, size: int) -> bytes:
        """Through a map, since forked workers share the file's position."""
        assert self._file is not None
        before = offset % mmap.ALLOCATIONGRANULARITY
        with mmap.mmap(self._file.fileno(), before + size, access=mmap.ACCESS_READ, offset=offset - before) as view:
            return view[before:]


class SpooledColumn:
    """Its rows are texts, or arrays of one dtype. A row that was never added is empty."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._dtype, self._count = spool, np.dtype(np.float64), 0
        self._texts: dict[int, str] = {}  # by the row from which on each holds, as are the shapes
        self._first_rows, self._shapes = array("q"), list[tuple[int, ...]]()
        self._starts, self._offsets, self._tail = [0], list[int](), bytearray()

    def add(self, row: int, value: NDArray[Any] | str) -> None:
        if self._count < row:
            self._note("" if isinstance(value, str) else (0,))
            self._count = row
        self._note(value if isinstance(value, str) else value.shape)
        self._count += 1
        if not isinstance(value, str):
            self._dtype = value.dtype
            self._tail += value.tobytes()
        if len(self._tail) >= _BLOCK_BYTES:
            self._offsets.append(self._spool.write(self._tail))
            self._starts.append(self._starts[-1] + len(self._tail))
            self._tail = bytearray()

    def _note(self, form: str | tuple[int, ...]) -> None:
        if isinstance(form, str):
            if not self._texts or self._texts[next(reversed(self._texts))] != form:
                self._texts[self._count] = sys.intern(form)
        elif not self._shapes or self._shapes[-1] != form:
            self._first_rows.append(self._count)
            self._shapes.append(form)

    def _numbers(self, first: int, count: int) -> NDArray[Any]:
        at, stop, data = first * self._dtype.itemsize, (first + count) * self._dtype.itemsize, bytearray()
        while at < stop:
            block = bisect_right(self._starts, at) - 1
            skipped = at - self._starts[block]
            if block < len(self._offsets):
                data += self._spool.read(self._offsets[block] + skipped, min(stop, self._starts[block + 1]) - at)
            else:
                data += self._tail[skipped : skipped + stop - at]
            at = first * self._dtype.itemsize + len(data)
        return np.frombuffer(data, self._dtype)

    def rows(self, count: int) -> Any:
        """As an array. It is a list if the rows differ in more than their length."""
        if self._count < count:
            self._note("" if self._texts else (0,))
        if self._texts:
            return np.repeat(np.array(list(self._texts.values()), object), np.diff([*self._texts, count]))
        if len(self._shapes) == 1:
            shape, size = self._shapes[0], math.prod(self._shapes[0])
            return LazyRows(
                (count, *shape),
                self._dtype,
                lambda a, b: self._numbers(a * size, (b - a) * size).reshape(b - a, *shape),
            )
        kinds = np.repeat(np.arange(len(self._shapes)), np.diff([*self._first_rows, count]))
        bounds = np.append(0, np.cumsum(np.array(list(map(math.prod, self._shapes)))[kinds]))

        def row(at: int) -> NDArray[Any]:
            return self._numbers(int(bounds[at]), int(bounds[at + 1] - bounds[at])).reshape(self._shapes[kinds[at]])

        items = {shape[1:] for shape in self._shapes if 0 not in shape} or {()}
        if len(items) > 1:
            return list(map(row, range(count)))
        return RaggedRows(count, Column(self._dtype, items.pop()), row, int(bounds[-1]) * self._dtype.itemsize // count)
