"""HDF5 and MATLAB. Groups become dicts, datasets stream, and attributes describe their group."""

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError, missing_extra
from rolloutstore.ingest.limits import ITEM_BYTES, STREAMED_RATIO, Budget, check_decoded_size, check_depth
from rolloutstore.ingest.names import name_pattern
from rolloutstore.ingest.protocol import Attribute, Unstorable
from rolloutstore.ingest.rows import LazyRows, by_chunks, from_file, row_bytes, whole

from .pictures import image_rows, is_image
from .streams import read_at

_COLOUR_ORDER = re.compile(r"(rgb|bgr)a?(8|24)?", re.IGNORECASE)


class Content(dict[str, Any]):
    """A file's tree. It has no place for the attributes of datasets, so it names them for the report."""

    unstored: Sequence[str] = ()


def read(path: Path) -> Content:
    try:
        import h5py
    except ImportError as error:
        raise missing_extra(f"Reading {path}", "hdf5") from error
    with contextlib.suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers Blosc, LZ4 and Zstandard)

    file = h5py.File(path, "r")  # closed when the last of its arrays goes
    walk = _Walk(h5py, path, file)
    content = Content(walk.group(file, 0, False))
    content.unstored = list(walk.unstored)
    return content


def _says_bgr(attrs: Any, inherited: bool) -> bool:
    """Whether an attribute, such as RoboNet's `image_format`, gives the order of the colours as BGR."""
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else value for value in attrs.values()]
    orders = {text[:3].lower() for text in texts if isinstance(text, str) and _COLOUR_ORDER.fullmatch(text)}
    return orders == {"bgr"} if orders else inherited


class _Walk:
    def __init__(self, h5py: Any, path: Path, file: Any) -> None:
        self._h5py, self._path, self._file = h5py, path, file
        self._budget, self._visits = Budget(path.stat().st_size, STREAMED_RATIO), 0
        self.unstored: dict[str, None] = {}

    def group(self, node: Any, depth: int, is_bgr: bool) -> dict[str, Any]:
        check_depth(depth)
        attrs = dict(node.attrs)
        is_bgr = _says_bgr(attrs, is_bgr)
        tree: dict[str, Any] = {}
        for name in node:
            self._visits += 1
            if self._visits > self._budget.stored:
                raise SourceError("its groups link to each other more often than the file has bytes.")
            if isinstance(node.get(name, getlink=True), self._h5py.ExternalLink):
                tree[name] = Unstorable("it is a link to another file")
            elif (child := node.get(name)) is None:
                tree[name] = Unstorable("it is damaged, or a link to nothing")
            elif child.id.fileno != self._file.id.fileno:  # a soft link may lead through such a link
                tree[name] = Unstorable("it is a link to another file")
            elif isinstance(child, self._h5py.Group):
                tree[name] = self.group(child, depth + 1, is_bgr)
            elif isinstance(child, self._h5py.Dataset):
                tree[name] = rows = self._dataset(child)
                for key in child.attrs:
                    self.unstored[f"the attribute {key!r} of {name_pattern(child.name[1:])!r}"] = None
                if isinstance(rows, LazyRows) and rows.dtype.kind in "uSV":
                    rows.is_bgr = _says_bgr(child.attrs, is_bgr)
        for name, value in attrs.items():
            tree[f"attrs/{name}" if name in tree else name] = Attribute(value)
        return tree

    def _dataset(self, node: Any) -> Any:
        if node.external or node.is_virtual:
            return Unstorable("its data lies in other files")
        if node.shape is None:
            return None
        self._budget.spend(node.nbytes)
        # An open dataset holds a chunk cache, and there may be very many. So each read opens its own.
        file, path, name = self._file, self._path, node.name
        if node.ndim == 1 and node.size and self._h5py.check_vlen_dtype(node.dtype) == np.uint8:
            with contextlib.suppress(SourceError):  # a bad first frame is refused later, unless `drop` names it
                if is_image(node[0].tobytes()):
                    return image_rows(
                        len(node), lambda row: file[name][row].tobytes(), lambda row: f"{path}, row {row} of {name!r}"
                    )
        if not node.shape or node.dtype.hasobject:
            check_decoded_size(max(node.nbytes, ITEM_BYTES * node.size), self._budget.stored)
            return node[()]
        shape, dtype = (*node.shape, *node.dtype.shape), node.dtype.base  # its dtype may itself be an array
        rows = from_file(path, shape, dtype, lambda a, b: file[name][a:b], lambda i, a, b: file[name][i, a:b])
        return by_chunks(rows, node.chunks[0]) if node.chunks else rows


def read_matlab(path: Path) -> dict[str, Any]:
    """Structs become dicts and cells lists. Axes of size 1 go, since MATLAB has no vectors."""
    budget = Budget(path.stat().st_size)
    if read_at(path, 0, 10) == b"MATLAB 7.3":
        tree: dict[str, Any] = _from_hdf5(read(path), budget)
        return tree
    try:
        import scipy.io
    except ImportError as error:
        raise missing_extra(f"Reading the MATLAB file {path}", "matlab") from error
    budget.spend(sum(8 * math.prod(shape) for _, shape, _ in scipy.io.whosmat(str(path))))
    variables = scipy.io.loadmat(str(path), simplify_cells=True)
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _from_hdf5(node: Any, budget: Budget) -> Any:
    """Version 7.3 is HDF5 with each array's axes reversed."""
    if isinstance(node, dict):
        kept = {name: child for name, child in node.items() if not isinstance(child, Attribute) and name[0] != "#"}
        return {name: _from_hdf5(child, budget) for name, child in kept.items()}
    if not isinstance(node, LazyRows | np.ndarray):
        return node
    if node.dtype.hasobject:
        return Unstorable("it is a cell or struct array of version 7.3; save it with -v7")
    budget.spend(len(node) * row_bytes(node))
    return whole(node).T.squeeze()
