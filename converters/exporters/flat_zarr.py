"""One Zarr group with the episodes end to end, as Diffusion Policy's replay buffer has them."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numcodecs import Blosc
from numpy.typing import NDArray

from rolloutstore.exporting import Export
from rolloutstore.ingest.protocol import EXPORT_KEY

from ..formats.exported import ENDS, STEPS_GROUP
from .description import Description

_CHUNK_BYTES = 1 << 20
_IS_ZARR_2 = zarr.__version__.startswith("2.")


def write(export: Export, path: Path) -> None:
    description, store = Description(export, "flat", [ENDS]), export.store
    description.place_columns(group=STEPS_GROUP, final_apart=True)
    description.place_values(group="episodes", masks=True)
    # Version 2 is the one that both zarr-python 2 and 3 read.
    options: dict[str, Any] = {} if _IS_ZARR_2 else {"zarr_format": 2}
    root = zarr.open_group(path, mode="w-", **options)
    put = partial(_put, root)
    for name, placed in description.columns.items():
        description.put_rows(put, name, placed.keys[0], (store.num_steps,), export.joined(name, final=False))
        if placed.final:
            description.put_rows(put, name, placed.keys[1], (len(store),), export.finals(name))
    description.put_histories_and_values(put)
    put(ENDS, (len(store),), np.dtype(np.int64), [np.cumsum(export.snapshot.lengths)])
    root.attrs[EXPORT_KEY] = description.text()


def _put(root: Any, key: str, shape: tuple[int, ...], dtype: np.dtype[Any], blocks: Iterable[NDArray[Any]]) -> None:
    # Without empty chunks, one of -0.0 could pass for the fill value.
    codec, keep = Blosc("lz4", 5, Blosc.SHUFFLE), {"write_empty_chunks": True}
    options = {"compressor": codec, **keep} if _IS_ZARR_2 else {"compressors": codec, "config": keep}
    chunks = max(1, min(shape[0], _CHUNK_BYTES // (dtype.itemsize * math.prod(shape[1:])))), *shape[1:]
    create, start = root.create_dataset if _IS_ZARR_2 else root.create_array, 0
    array = create(key, shape=shape, dtype=str if dtype.hasobject else dtype, chunks=chunks, **options)
    for block in blocks:
        array[start : start + len(block)] = block
        start += len(block)
