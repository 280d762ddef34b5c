"""A digest of what a function does: its code, the values that it captures, and the weights of its models."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
# Where a class was defined, and what Python caches in it, say nothing of what it does.
_NOT_BEHAVIOUR = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl"}


def fingerprint_of(value: object) -> str | None:
    """None if it reaches something whose state cannot be seen, such as an open file."""
    try:
        return _Digest().of(value)
    except Exception:  # whatever a foreign object raises when it is asked for its state
        return None


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._seen: dict[int, tuple[int, object]] = {}  # it holds each object, so that no other gets its id

    def of(self, value: object) -> str:
        self.add(value)
        return self.hash.hexdigest()

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self.hash.update(f"{value!r},".encode())
        elif id(value) in self._seen and not isinstance(value, tuple):  # Python shares equal tuples at will
            self.add(f"object {self._seen[id(value)][0]}")
        else:
            if not isinstance(value, tuple):
                self._seen[id(value)] = len(self._seen), value
            self.add(type(value).__qualname__)
            for part in self._parts(value):
                self.add(part)
            self.hash.update(b";")

    def _parts(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return list(value.items())
        if type(value) in (set, frozenset):  # their order differs between processes
            return sorted(_Digest().of(item) for item in value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.hash.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return value.dtype.str, value.shape
        if torch and isinstance(value, torch.Tensor):
            raw = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), raw
        if torch and isinstance(value, torch.nn.Module):  # it always runs in eval mode
            return type(value), {name: item for name, item in vars(value).items() if name != "training"}
        return _parts_of_code(value) or _state(value)


def _parts_of_code(value: Any) -> list[Any]:
    """Installed libraries count by name alone. The list is empty for what is no code."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        if _is_library(sys.modules.get(value.__module__)):
            return [value.__module__, value.__qualname__]
        return [value.__bases__, {name: item for name, item in vars(value).items() if name not in _NOT_BEHAVIOUR}]
    if isinstance(value, FunctionType):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_installed(value.__code__.co_filename):
            return [value.__module__, value.__qualname__, captured]  # a decorator captures the user's function
        names = list(dict.fromkeys(_names_in(value.__code__)))
        used = [*captured, *(value.__globals__[name] for name in names if name in value.__globals__)]
        own_modules = [item for item in used if isinstance(item, ModuleType) and not _is_library(item)]
        used += [vars(module)[name] for module in own_modules for name in names if name in vars(module)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used]
    return []


def _state(value: Any) -> list[Any]:
    """What pickle would save."""
    if isinstance(value, np.ufunc):
        return [value.__name__]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # pickle takes its name, as for a cached function
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_library(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or _is_installed(file)


@cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    homes = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    is_in_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_packages or file.startswith("<frozen") or any(map(path.is_relative_to, homes))
