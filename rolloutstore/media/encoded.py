"""What JPEG and video frames have in common while they are still encoded."""

import copy
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError, missing_extra
from rolloutstore.indices import Indices

Pixels = NDArray[np.uint8]
Settings = dict[str, int | str]
Blame = Callable[[], AbstractContextManager[None]]
_Rows = TypeVar("_Rows", bound="EncodedRows")


class MediaError(SourceError):
    """Encoded frames cannot be read. The message is the cause alone: the caller knows where they lie."""


@cache
def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise missing_extra("Reading or writing this kind of camera frame", "video") from error


class EncodedRows(ABC):
    """Frames that read like an array. A slice decodes them to RGB or grey; `span` cuts without decoding."""

    codec: str  # the one that stores their bytes as they are
    dtype = np.dtype(np.uint8)
    is_loose = False  # a file each, which only `keep` keeps

    def __init__(self, count: int, row_shape: tuple[int, ...], settings: Settings) -> None:
        """Frames can share a file if their `settings` are equal."""
        self.shape, self.settings = (count, *row_shape), settings
        self._first = 0

    @property
    def encoded(self: _Rows) -> _Rows:
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_grey(self) -> bool:
        return self.shape[3:] != (3,)

    @property
    def is_swapped(self) -> bool:
        return "bgr" in self.settings

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Pixels:
        wanted = np.arange(*rows.indices(len(self)))
        order, out = np.argsort(wanted), np.empty((len(wanted), *self.shape[1:]), np.uint8)
        for place, frame in self.decode(wanted[order]):
            out[order[place]] = frame.reshape(self.shape[1:])
        return out

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def span(self: _Rows, start: int, stop: int) -> _Rows:
        start, stop, _ = slice(start, stop).indices(len(self))
        part = copy.copy(self)
        part._first = self._first + start  # noqa: SLF001
        part.shape = (max(0, stop - start), *self.shape[1:])
        return part

    def swapped(self: _Rows) -> _Rows:
        """The same bytes, with red and blue exchanged when they are decoded."""
        other = copy.copy(self)
        other.settings = {key: value for key, value in self.settings.items() if key != "bgr"}
        other.settings |= {} if self.is_swapped else {"bgr": 1}
        return other

    @abstractmethod
    def taken(self, rows: Indices) -> "EncodedRows":
        """These rows, which may repeat and skip, without decoding."""

    @property
    @abstractmethod
    def frame_bytes(self) -> int:
        """About what one frame takes, encoded."""

    @abstractmethod
    def checked(self, threads: int, blame: Blame) -> "EncodedRows":
        """The same rows. A frame that does not decode raises MediaError within `blame()`: now, or as it is kept."""

    @abstractmethod
    def decode(self, rows: Indices) -> Iterator[tuple[int, Pixels]]:
        """Each of these ascending rows, in any order, with its place in `rows`. A frame is valid until the next."""


def encoded_of(rows: object) -> EncodedRows | None:
    """Lazy rows of any class offer their encoded frames as the attribute `encoded`."""
    encoded = getattr(rows, "encoded", None)
    return encoded if isinstance(encoded, EncodedRows) else None
