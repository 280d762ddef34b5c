"""What a gather reads from, and what it does to the rows. The numbers are those of c/kernel.h."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.kernel.rendering import Rendering

SKIP = -2  # as a run's row: leave its output as it is. Any other negative row gives zeros
KEY_BLOCK = 1 << 14  # a key-frame chunk is checked in blocks of this size


class Status(IntEnum):
    OK = 0
    BAD_CHECKSUM = 1
    BAD_ENCODING = 2
    BAD_ROW = 3


class ByteLayout(IntEnum):
    FLAT = 0
    BITS = 1
    RAW_CHUNKS = 2
    LZ4_CHUNKS = 3
    KEYFRAME_CHUNKS = 4
    BLOSC_CHUNKS = 5  # any other Blosc frames; only the twin reads them


class Operation(IntEnum):
    COPY = 0
    UINT8_TO_UINT8 = 1
    UINT8_TO_FLOAT32 = 2
    FLOAT16_TO_FLOAT32 = 3


class Conversion(NamedTuple):
    operation: Operation = Operation.COPY
    channels: int = 1  # above 1, a row of [pixels, channels] becomes [channels, pixels]
    scale: float = 1.0
    rendering: Rendering | None = None  # comes before the rest
    keep: Callable[..., None] | None = None  # gets the row numbers and the bytes of the frames that a decoder gave


COPY = Conversion()


@dataclass(frozen=True, eq=False)
class MappedColumn:
    """One column in one mapped file."""

    layout: ByteLayout
    data: NDArray[np.uint8]
    table: NDArray[Any]  # a uint32 checksum a block, or a uint64 offset and size a chunk
    checked: NDArray[np.uint8]  # a flag a block or chunk, set once its checksum has passed
    rows: int
    row_bytes: int
    offset: int  # FLAT and BITS: of row 0
    unit: int  # FLAT and BITS: log2 of the bytes in a block. Chunks: rows in a chunk
    expected: NDArray[np.uint32] | None = None  # the checksum that each chunk must have


def first_key_flag(chunk: int, offset: int) -> int:
    """A key-frame chunk has a flag for its head, and then one for each of its blocks. They begin here."""
    return 2 * chunk + offset // KEY_BLOCK


class GatherError(Exception):
    def __init__(self, status: Status, slot: int) -> None:
        super().__init__(status, slot)
        self.status, self.slot = status, slot
