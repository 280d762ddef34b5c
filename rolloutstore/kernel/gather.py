"""Gathers rows from the sources of one column, with whichever kernel runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.kernel import backend, twin_gather
from rolloutstore.kernel.source import COPY, Conversion, GatherError, Indices, Layout, Source, Status


class SourceTable:
    """A slot for each segment, filled by `load` when a gather first needs it."""

    def __init__(self, slots: int, row_bytes: int, load: Callable[[int], Source]) -> None:
        self._row_bytes, self._load = row_bytes, load
        self._sources: list[Source | None] = [None] * slots
        self._handles: list[object] = [None] * slots

    def drop(self, slot: int) -> None:
        """Safe while other threads gather: they hold their own references."""
        self._handles[slot] = self._sources[slot] = None

    def gather(
        self,
        slots: Indices,
        rows: Indices,
        count: int,
        out: NDArray[Any],
        conversion: Conversion = COPY,
        revisit: int = 0,
    ) -> int:
        """Fills `out` with a run of `count` rows from each `rows[i]` of slot `slots[i]`, or zeros if negative.

        A run may start up to `revisit` rows before an earlier one's end without a second decoding.
        Returns the number of bytes decompressed.
        """
        if not out.size:
            return 0
        arguments = (slots, rows, count, self._row_bytes, out, revisit, *conversion)
        result = backend.native.gather(self._handles, *arguments) if backend.is_native else None
        if result is None:
            # A list of this call's own: loading one slot may drop another from the table.
            handles: list[object] = [None] * len(self._handles)
            sources = {}
            for slot in np.flatnonzero(np.bincount(slots[rows >= 0])).tolist():
                sources[slot], handles[slot] = self._source(slot)
            result = backend.native.gather(handles, *arguments) if backend.is_native else None
            if result is None:
                return twin_gather.gather(sources, slots.reshape(-1), rows.reshape(-1), count, out, conversion)
        status, run, decoded_bytes = result
        if status:
            raise GatherError(Status(status), int(slots.flat[run]))
        return decoded_bytes

    def _source(self, slot: int) -> tuple[Source, object]:
        source, handle = self._sources[slot] or self._load(slot), self._handles[slot]
        if handle is None and backend.is_native and source.layout != Layout.BLOSC_CHUNKS:
            s = source
            handle = backend.native.source(
                s.layout, s.data, s.table, s.checked, s.rows, s.row_bytes, s.offset, s.unit, s.shift
            )
        self._sources[slot], self._handles[slot] = source, handle
        return source, handle
