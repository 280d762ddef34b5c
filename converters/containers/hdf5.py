"""HDF5: groups become dicts, datasets stream, and attributes describe their group."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError, missing_extra
from rolloutstore.ingest.limits import STREAMED_RATIO, check_decoded_size, check_depth
from rolloutstore.ingest.protocol import Attribute, Container, Unstorable
from rolloutstore.ingest.rows import from_file


def read(path: Path) -> dict[str, Any]:
    try:
        import h5py
    except ImportError as error:
        raise missing_extra(f"Reading {path}", "hdf5") from error
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers Blosc, LZ4 and Zstandard)

    file = h5py.File(path, "r")  # closed when the last of its arrays goes
    stored_bytes, decoded, visits = path.stat().st_size, 0, 0

    def group(node: Any, depth: int) -> dict[str, Any]:
        nonlocal visits
        check_depth(depth)
        tree: dict[str, Any] = {}
        for name in node:
            visits += 1
            if visits > stored_bytes:
                raise SourceError("its groups link to each other more often than the file has bytes.")
            if isinstance(node.get(name, getlink=True), h5py.ExternalLink):
                tree[name] = Unstorable("it is a link to another file")
            elif isinstance(child := node[name], h5py.Group):
                tree[name] = group(child, depth + 1)
            elif isinstance(child, h5py.Dataset):
                tree[name] = dataset(child)
        for name, value in node.attrs.items():
            tree[f"attrs/{name}" if name in tree else name] = Attribute(value)
        return tree

    def dataset(node: Any) -> Any:
        nonlocal decoded
        if node.external or node.is_virtual:
            return Unstorable("its data lies in other files")
        if node.shape is None:
            return None
        decoded += node.nbytes
        check_decoded_size(decoded, stored_bytes, STREAMED_RATIO)
        if not node.shape or node.dtype.hasobject:
            check_decoded_size(node.nbytes, stored_bytes)
            return node[()]
        name = node.name  # an open dataset holds a chunk cache, and a file may have very many
        return from_file(path, node.shape, np.dtype(node.dtype), lambda start, stop: file[name][start:stop])

    return group(file, 0)


CONTAINER = Container(read=read, suffixes=(".h5", ".hdf5", ".hdf", ".he5"))
