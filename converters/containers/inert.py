"""Unpickling that calls nothing a file names.

Every class or function in a pickle, NumPy's included, becomes a `Call` that only records what it was given.
`pickles` then makes arrays and dicts from those records.
"""

import io
import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, ClassVar

from rolloutstore.ingest.limits import ITEM_BYTES, Budget

from .streams import read_exactly


class Call:
    """A call that a pickle asked for, and what it went on to do with the result."""

    module: ClassVar[str] = ""
    name: ClassVar[str] = ""
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None

    def __new__(cls, *args: Any, **keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.args, call.entries = args, keywords or None
        return call

    def __call__(self, *args: Any) -> "Call":
        return Call(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.entries is None:
            self.entries = {}
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.extend([value])

    def extend(self, values: Iterable[Any]) -> None:
        if self.items is None:
            self.items = []
        self.items.extend(values)


def raw_bytes(data: Any) -> Any:
    """Array memory. Before protocol 3, Python 3 wrote bytes as a call that encodes text."""
    if isinstance(data, Call):
        data = raw_bytes(data.args[0]) if data.args else b""
    return data.encode("latin-1") if isinstance(data, str) else data


class Stored:
    """A reference to data outside the pickle, which torch uses for a tensor's memory."""

    __slots__ = ("data", "reference")

    def __init__(self, reference: Any) -> None:
        self.reference = reference
        self.data: Any = None


class _Tuple(tuple[Any, ...]):
    """Hashed by identity. Python hashes a tuple by recursing without a limit, so a nested key could crash it."""

    __slots__ = ()
    __hash__ = object.__hash__


def _as_identity_tuple(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_tuple(unpickler: Any) -> None:
        load(unpickler)
        unpickler.stack[-1] = _Tuple(unpickler.stack[-1])

    return load_tuple


def _load_bytearray(unpickler: Any) -> None:
    """The stock one fills the claimed size with zeros before it reads."""
    unpickler.append(read_exactly(unpickler, int.from_bytes(unpickler.read(8), "little")))


_EMPTY_SET = pickle.EMPTY_SET[0]  # the largest object that one byte makes
_STOCK: dict[int, Any] = pickle._Unpickler.dispatch  # noqa: SLF001
_LOADERS = _STOCK | {pickle.BYTEARRAY8[0]: _load_bytearray}
_LOADERS |= {
    code: _as_identity_tuple(_STOCK[code]) for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
}


class _Counted:
    """The loaders of the opcodes. Each use counts as an item, since one byte can make an object."""

    def __init__(self, budget: Budget) -> None:
        self._budget, self._count = budget, 0

    def __getitem__(self, code: int) -> Any:
        self._count += 4 if code == _EMPTY_SET else 1
        if self._count > 255:
            self._budget.spend(self._count * ITEM_BYTES)
            self._count = 0
        return _LOADERS[code]


class InertUnpickler(pickle._Unpickler):  # noqa: SLF001
    """Built on the unpickler that is written in Python: the one in C allocates whatever memo index a file names.

    `follows` is called for each array that joblib wrote into the stream after its description.
    """

    def __init__(self, file: IO[bytes], budget: Budget, follows: Callable[[Call], Any] | None = None) -> None:
        super().__init__(file, encoding="bytes")  # Python 2 kept text and array data in the same type
        # Counting doubles the time, and no opcode of an uncompressed file makes enough to pass the limit.
        is_uncompressed = isinstance(getattr(file, "raw", None), io.FileIO)
        self.dispatch = _LOADERS if is_uncompressed else _Counted(budget)  # type: ignore[assignment, misc]
        self.stored: list[Stored] = []
        self._follows = follows

    def find_class(self, module: str, name: str) -> type[Call]:
        members: dict[str, Any] = {"module": module, "name": name}
        if name == "NumpyArrayWrapper" and (follows := self._follows):

            def read_array(call: Call, state: Any) -> None:
                call.state = state
                call.args = (follows(call),)

            members["__setstate__"] = read_array
        return type("Call", (Call,), members)

    def persistent_load(self, reference: Any) -> Stored:
        self.stored.append(Stored(reference))
        return self.stored[-1]
