"""The key-frame codec for zarr-python 3, which finds it through the `zarr.codecs` entry point."""

import asyncio
from dataclasses import dataclass
from typing import Any

import numpy as np
from zarr.abc.codec import BytesBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer

from rolloutstore.errors import CorruptStoreError, RolloutStoreError
from rolloutstore.format.codecs.keyframe import ZARR_NAME
from rolloutstore.kernel import backend
from rolloutstore.kernel.gather import decode_chunk, encode_chunk
from rolloutstore.kernel.source import GatherError


@dataclass(frozen=True)
class KeyframeCodec(BytesBytesCodec):
    """A chunk's first axis counts its rows, which have `row_bytes` each."""

    row_bytes: int
    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "KeyframeCodec":
        return cls(**data["configuration"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": ZARR_NAME, "configuration": {"row_bytes": self.row_bytes}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError  # how zarr's codecs say that the size varies

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        out = np.empty((chunk_spec.shape[0], self.row_bytes), np.uint8)
        try:
            await asyncio.to_thread(decode_chunk, chunk_data.to_bytes(), out)
        except GatherError:
            raise CorruptStoreError("A key-frame chunk is damaged. Run `rolloutstore verify` on its store.") from None
        return chunk_spec.prototype.buffer.from_array_like(out.reshape(-1).view("B"))

    async def _encode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        if backend.native is None:
            raise RolloutStoreError(f"Only the C kernel encodes key frames. {backend.why_missing()}")
        data = chunk_data.as_numpy_array().reshape(*chunk_spec.shape, -1)
        rows = data.view(f"V{data.shape[-1]}")[..., 0]
        if rows[0].nbytes != self.row_bytes:
            raise ValueError(f"row_bytes is {self.row_bytes}, but this array's chunks have rows of {rows[0].nbytes}.")
        return chunk_spec.prototype.buffer.from_bytes(await asyncio.to_thread(encode_chunk, rows, len(rows)))
