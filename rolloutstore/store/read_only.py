"""Dicts and lists that refuse assignments, which would otherwise look like edits of a store and be forgotten."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np


def read_only(value: Any, advice: str) -> Any:
    """At every depth. The result equals the value, and copies and pickles of it are plain and writable."""
    frozen: _Dict | _List
    if isinstance(value, Mapping):
        frozen = _Dict({key: read_only(item, advice) for key, item in value.items()})
    elif isinstance(value, list):
        frozen = _List(read_only(item, advice) for item in value)
    else:
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
        return value
    frozen.advice = advice
    return frozen


def _refuse(container: Any, *_: Any, **__: Any) -> NoReturn:
    raise TypeError(f"Assigning here would not change the store. {container.advice}")


class _Dict(dict[Any, Any]):
    advice: str
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _List(list[Any]):
    advice: str
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)
