"""One Zarr group with the episodes end to end, as Diffusion Policy's replay buffer has them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from numpy.typing import NDArray

from rolloutstore.exporting import Export
from rolloutstore.ingest.protocol import EXPORT_KEY

from ..formats.exported import ENDS, STEPS_GROUP
from .description import Description, counts_and_items

_CHUNK_BYTES = 1 << 20
_IS_ZARR_2 = zarr.__version__.startswith("2.")


def write(export: Export, path: Path) -> None:
    description, store = Description(export, "flat"), export.store
    description.reserve([ENDS])
    description.place_columns(group=STEPS_GROUP, final_apart=True)
    description.place_items_apart()
    description.place_values(group="episodes", masks=True)
    # Version 2 is the one that both zarr-python 2 and 3 read.
    options: dict[str, Any] = {} if _IS_ZARR_2 else {"zarr_format": 2}
    root = zarr.open_group(path, mode="w-", **options)
    for name, column in export.columns.items():
        placed = description.columns[name]
        arrays = {placed.keys[0]: (store.num_steps, export.joined(name, final=False))}
        if column.final:
            arrays[placed.keys[1]] = len(store), export.finals(name)
        if placed.history:
            arrays[placed.history] = len(store), export.histories(name)
        for key, (count, blocks) in arrays.items():
            if column.is_ragged:
                counts, items = counts_and_items(blocks, column)
                _add(root, placed.items[key], int(counts.sum()), items)
            _add(root, key, count, [counts] if column.is_ragged else blocks)
    for name, placed in description.values.items():
        values, present = export.filled_values(name)
        _add(root, placed.keys[0], len(store), [values])
        if placed.present:
            _add(root, placed.present, len(store), [present])
    _add(root, ENDS, len(store), [np.cumsum(export.snapshot.lengths)])
    root.attrs[EXPORT_KEY] = description.text()


def _add(root: Any, key: str, count: int, blocks: Iterable[NDArray[Any]]) -> None:
    array, start = None, 0
    for block in blocks:
        if array is None:
            # Without empty chunks, one of -0.0 could pass for the fill value.
            codec, keep = Blosc("lz4", 5, Blosc.SHUFFLE), {"write_empty_chunks": True}
            options = {"compressor": codec, **keep} if _IS_ZARR_2 else {"compressors": codec, "config": keep}
            array = (root.create_dataset if _IS_ZARR_2 else root.create_array)(
                key,
                shape=(count, *block.shape[1:]),
                dtype=str if block.dtype == object else block.dtype,
                chunks=(max(1, min(count, _CHUNK_BYTES // max(1, block[:1].nbytes))), *block.shape[1:]),
                **options,
            )
        array[start : start + len(block)] = block
        start += len(block)
