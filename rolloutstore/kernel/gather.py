"""Gathers, casts and transposes rows, with whichever kernel runs."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from rolloutstore.indices import Indices, as_indices, grouped
from rolloutstore.kernel import backend, twin
from rolloutstore.kernel.source import (
    COPY,
    SKIP,
    ByteLayout,
    Conversion,
    GatherError,
    MappedColumn,
    Status,
    first_key_flag,
)


class Decoder(Protocol):
    """Reads a slot that the kernel knows nothing of, such as text or video."""

    def gather(self, rows: Indices, count: int, out: NDArray[Any], runs: Indices, conversion: Conversion) -> int:
        """Fills `out[runs[i]]` from `rows[i]`, and returns the bytes decoded."""


class SourceTable:
    """A slot for each segment, filled by `load` when a gather first needs it."""

    def __init__(self, slots: int, row_bytes: int, load: Callable[[int], MappedColumn | Decoder]) -> None:
        self._row_bytes, self._load = row_bytes, load
        self._sources: list[MappedColumn | Decoder | None] = [None] * slots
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
        slots, rows = as_indices(slots), as_indices(rows)
        options = (count, self._row_bytes, out, revisit, conversion)
        is_native = backend.is_native and not out.dtype.hasobject
        if is_native and (result := backend.native.gather(self._handles, slots, rows, *options)):
            return _decoded_bytes(result, slots)
        slots, rows, decoded = slots.reshape(-1), rows.reshape(-1), 0
        by_run = out.reshape(len(rows), -1)
        by_run[(rows < 0) & (rows != SKIP)] = "" if out.dtype.hasobject else 0
        # Lists of this call's own: loading one slot may drop another from the table.
        handles: list[object] = []
        twin_sources: dict[int, MappedColumn] = {}
        handle_numbers, (native_rows, twin_rows) = np.zeros_like(slots), np.full((2, len(rows)), SKIP, np.int64)
        for slot, runs in runs_by_slot(slots, rows):
            source, handle = self._source(slot)
            if is_native and handle is not None:
                handle_numbers[runs], native_rows[runs] = len(handles), rows[runs]
                handles.append(handle)
            elif isinstance(source, MappedColumn):
                twin_sources[slot], twin_rows[runs] = source, rows[runs]
            else:
                decoded += source.gather(rows[runs], count, by_run, runs, conversion)
        if handles:
            decoded += _decoded_bytes(backend.native.gather(handles, handle_numbers, native_rows, *options), slots)
        if twin_sources:
            decoded += twin.gather(twin_sources, slots, twin_rows, count, out, conversion)
        return decoded

    def _source(self, slot: int) -> tuple[MappedColumn | Decoder, object]:
        source, handle = self._sources[slot] or self._load(slot), self._handles[slot]
        if (
            handle is None
            and backend.is_native
            and isinstance(source, MappedColumn)
            and source.layout != ByteLayout.BLOSC_CHUNKS
        ):
            handle = _handle_of(source)
        self._sources[slot], self._handles[slot] = source, handle
        return source, handle


def _handle_of(source: MappedColumn) -> object:
    buffers = source.data, source.table, b"" if source.expected is None else source.expected, source.checked
    return backend.native.source(source.layout, *buffers, source.rows, source.row_bytes, source.offset, source.unit)


def runs_by_slot(slots: Indices, rows: Indices) -> Iterator[tuple[int, Indices]]:
    """Each slot that is read, with the flat positions of its runs."""
    runs = np.flatnonzero(rows >= 0)
    return ((slot, runs[members]) for slot, members in grouped(slots.reshape(-1)[runs]))


def _decoded_bytes(result: tuple[int, int, int] | None, slots: Indices) -> int:
    assert result is not None
    status, run, decoded_bytes = result
    if status:
        raise GatherError(Status(status), int(slots.flat[run]))
    return decoded_bytes


def convert(rows: NDArray[Any], row_bytes: int, out: NDArray[Any], conversion: Conversion) -> None:
    """Fills the contiguous `out` from whole rows of `row_bytes` each, as a gather would. C releases the GIL."""
    if out.size:
        kernel = backend.native.convert if backend.is_native else twin.convert
        kernel(np.ascontiguousarray(rows), row_bytes, out, conversion)


MAX_ROW_BYTES = 1 << 26


def encode_chunk(rows: NDArray[Any], chunk_rows: int) -> bytes:
    """A chunk of `chunk_rows`, in which any rows past these repeat the last. Only the C kernel can do it."""
    channels = rows.shape[-1] if rows.ndim > 2 and rows.shape[-1] <= 4 else 1
    return backend.native.encode_keyframes(
        np.ascontiguousarray(rows), chunk_rows, rows.nbytes // len(rows), channels * rows.itemsize
    )


def decode_chunk(chunk: bytes, out: NDArray[Any]) -> None:
    """Fills the contiguous `out` with all its rows, or raises GatherError."""
    data = np.frombuffer(chunk + google_crc32c.value(chunk).to_bytes(4, "little"), np.uint8)
    index, flags = np.array([[0, len(data)]], np.uint64), np.zeros(first_key_flag(1, len(data)), np.uint8)
    source = MappedColumn(ByteLayout.KEYFRAME_CHUNKS, data, index, flags, len(out), out.nbytes // len(out), 0, len(out))
    zero = np.zeros(1, np.int64)
    SourceTable(1, source.row_bytes, lambda slot: source).gather(zero, zero, len(out), out)


def pick_items(rows: list[Any], item_bytes: int, keys: NDArray[np.uint64], wanted: int, out: NDArray[Any]) -> None:
    """Fills the contiguous `out` with `wanted` items of each row. Its key picks those of a longer row."""
    if out.size:
        (backend.native.pick_items if backend.is_native else twin.pick_items)(rows, item_bytes, keys, wanted, out)
