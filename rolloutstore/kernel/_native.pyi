from typing import Any

from numpy.typing import NDArray

from rolloutstore.kernel.source import Conversion

_Array = NDArray[Any]

def source(
    layout: int,
    data: _Array,
    table: _Array,
    expected: _Array | bytes,
    checked: _Array,
    rows: int,
    row_bytes: int,
    offset: int,
    unit: int,
    /,
) -> object: ...
def gather(
    handles: list[object],
    slots: _Array,
    rows: _Array,
    count: int,
    row_bytes: int,
    out: _Array,
    revisit: int,
    conversion: Conversion,
    /,
) -> tuple[int, int, int] | None: ...
def convert(rows: _Array, row_bytes: int, out: _Array, conversion: Conversion, /) -> None: ...
def serve_frames(
    data: _Array,
    sides: tuple[int, ...],
    offsets: _Array,
    places: _Array,
    keys: _Array | bytes,
    out: _Array,
    rows: int,
    conversion: Conversion,
    served: _Array,
    /,
) -> None: ...
def frame_checksum(frame: _Array, /) -> int: ...
def encode_keyframes(rows: _Array, chunk_rows: int, row_bytes: int, pixel: int, /) -> bytes: ...
def pick_items(rows: list[Any], item_bytes: int, keys: _Array, wanted: int, out: _Array, /) -> None: ...
def permute(indices: _Array, size: int, key: int, /) -> None: ...
def locate(bounds: _Array, indices: _Array, out: _Array, /) -> None: ...
def tree_set(tree: _Array, leaves: int, indices: _Array, values: _Array, /) -> None: ...
def tree_draw(tree: _Array, leaves: int, fractions: _Array, out: _Array, /) -> None: ...
def use_vectors(wanted: bool, /) -> str: ...
