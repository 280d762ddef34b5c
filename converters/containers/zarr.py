"""Zarr v2 and v3, as a folder or zipped."""

import json
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import STREAMED_RATIO, check_decoded_size, check_depth
from rolloutstore.ingest.protocol import Attribute, Unstorable
from rolloutstore.ingest.rows import LazyRows, by_chunks, from_file, row_bytes
from rolloutstore.media.encoded import library

MARKERS = (".zgroup", ".zarray", "zarr.json")
_IMAGE_CODEC = re.compile(r"imagecodecs_(jpegxl|jpeg2k|jpeg|png|webp|avif)")


def read(path: Path) -> Any:
    import zarr

    files: Any = path if path.is_dir() else zipfile.Path(path)
    store: Any = str(path) if path.is_dir() else zarr.storage.ZipStore(str(path), mode="r")
    stored_bytes = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    if (files / "zarr.json").is_file() and zarr.__version__.startswith("2."):
        raise SourceError(f"it is Zarr v3, which zarr {zarr.__version__} cannot read. Install zarr 3.")

    def array(name: str, metadata: str) -> Any:
        # Stock zarr would hand such chunks to pickle.loads.
        if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', metadata):
            return Unstorable("its chunks are pickles")
        if (frames := _image_chunks(path, files / name, json.loads(metadata))) is not None:
            check_decoded_size(len(frames) * row_bytes(frames), stored_bytes, STREAMED_RATIO)
            return frames
        try:
            node = zarr.open_array(store, path=name, mode="r")
        except (ValueError, KeyError) as error:
            if '"|O"' in metadata:
                return Unstorable("it holds Python objects")
            return Unstorable(f"zarr cannot open it ({error})")
        dtype = np.dtype(node.dtype)
        check_decoded_size(math.prod(node.shape) * dtype.itemsize, stored_bytes, STREAMED_RATIO)
        check_decoded_size(math.prod(node.chunks) * dtype.itemsize, stored_bytes)
        if not node.shape or dtype.kind in "OT":
            return np.asarray(node[...]).tolist() if dtype.kind in "OT" else np.asarray(node[...])
        chunks: Any = node
        rows = from_file(path, node.shape, dtype, lambda a, b: chunks[a:b], lambda row, a, b: chunks[row, a:b])
        return by_chunks(rows, node.chunks[0])

    def tree(folder: Any, name: str) -> Any:
        """Walked here, since zarr warns of litter and passes over an array that lost its metadata."""
        check_depth(name.count("/"))
        marker = next((marker for marker in MARKERS[::-1] if (folder / marker).is_file()), None)
        if marker is None:
            return Unstorable("its folder has no Zarr metadata, so it is incomplete")
        metadata = json.loads((folder / marker).read_bytes())
        if marker == ".zarray" or metadata.get("node_type") == "array":
            return array(name, json.dumps(metadata))
        members = sorted(child.name for child in folder.iterdir() if child.is_dir() and child.name[0] != ".")
        children = {member: tree(folder / member, f"{name}/{member}".lstrip("/")) for member in members}
        has_file = marker == ".zgroup" and (folder / ".zattrs").is_file()
        attrs = json.loads((folder / ".zattrs").read_bytes()) if has_file else metadata.get("attributes", {})
        return children | {f"attrs/{key}" if key in children else key: Attribute(v) for key, v in attrs.items()}

    return tree(files, "")


def _image_chunks(path: Path, folder: Any, metadata: dict[str, Any]) -> LazyRows | None:
    """Where each chunk is an image file, it is decoded directly, since its codec's options vary between releases."""
    codec = _IMAGE_CODEC.fullmatch((metadata.get("compressor") or {}).get("id", ""))
    if not codec or metadata["chunks"][1:] != metadata["shape"][1:] or metadata["filters"] or metadata["order"] != "C":
        return None
    imagecodecs = library("imagecodecs")
    chunks, dtype, separator = metadata["chunks"], np.dtype(metadata["dtype"]), metadata.get("dimension_separator", ".")
    check_decoded_size(math.prod(chunks) * dtype.itemsize, 0)

    def chunk(index: int) -> NDArray[Any]:
        file = folder / separator.join([str(index), *"0" * (len(chunks) - 1)])
        if not file.is_file():
            return np.full(chunks, metadata["fill_value"] or 0, dtype)
        pixels: NDArray[Any] = getattr(imagecodecs, f"{codec[1]}_decode")(file.read_bytes())
        return pixels.reshape(chunks).astype(dtype, casting="safe", copy=False)

    def read(start: int, stop: int) -> NDArray[Any]:
        first, skipped = divmod(start, chunks[0])
        return np.concatenate(list(map(chunk, range(first, -(-stop // chunks[0])))))[skipped:][: stop - start]

    return by_chunks(from_file(path, metadata["shape"], dtype, read), chunks[0])
