"""The options that decide what a converted store holds. They are part of its recipe."""

import codecs
import os
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.arguments import picture_size, whole_number
from rolloutstore.errors import ArgumentError, PathNotFoundError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest_document import ALIGNMENTS
from rolloutstore.ingest.names import under, usual_role, with_head

ALL_PICTURES = "*"
_AXES = ("stacked", "time_major", "time_last")
_SAMPLINGS = ("latest", "next", "nearest", "linear", "hold")
_KEYWORDS = ("file", "folder", *_AXES)


class _NotGiven:
    def __repr__(self) -> str:
        return "<not given>"


NOT_GIVEN: Any = _NotGiven()  # tells an option that was left out from one that was passed at its default


@dataclass(frozen=True)
class Options:
    """Plain JSON values throughout, so that recorded options compare equal to the same ones given again."""

    files: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    drop: list[str] = field(default_factory=list)
    dtypes: dict[str, str] = field(default_factory=dict)
    per_episode: list[str] = field(default_factory=list)
    boundaries: int | list[str] | None = None
    trim: bool | str = False
    clock: str | float | None = None
    sample: dict[str, str] = field(default_factory=dict)
    resize: list[int] | dict[str, list[int]] | None = None
    gray: bool = False
    bgr: list[str] | None = None  # None swaps the columns that the source says are BGR
    min_length: int = 1
    codec: str | dict[str, str] = "auto"
    frames: str | None = None
    alignment: str | None = None
    encoding: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def drops(self, key: str, role: str | None = None) -> bool:
        return is_named(self.drop, key, role)

    def renamed(self, name: str) -> str | None:
        """What `rename` makes of a name, also through its group."""
        old = max((old for old in self.rename if under(name, old)), key=len, default=None)
        return None if old is None else self.rename[old] + name[len(old if name.startswith(old) else old[1:]) :]

    def spellings(self, key: str, role: str | None = None) -> tuple[str, str, str]:
        """A column's name in the source, its usual name, and its name after `rename`."""
        usual = with_head(key, role) if role else key
        return key, usual, self.renamed(key) or self.renamed(usual) or usual

    def naming(self, names: Iterable[str], key: str, role: str | None = None) -> str | None:
        """Which of an option's names stands for this column, in any spelling. Its own wins over its group's."""
        fitting = [name for name in names if any(under(own, name) for own in self.spellings(key, role))]
        return max(fitting, key=lambda name: (name.strip("/").count("/"), len(name)), default=None)

    def mentions(self, key: str) -> bool:
        return is_named([*self.rename, *self.drop, *self.dtypes, *self.per_episode, *(self.bgr or ())], key)

    @property
    def boundary_words(self) -> list[str]:
        """The keywords and names in `boundaries`."""
        texts = self.boundaries if isinstance(self.boundaries, list) else []
        return [word for text in texts for word in text.split(",")]

    @property
    def axes(self) -> Any:
        """What `boundaries` says of the axes, or None."""
        told = [word for word in self.boundary_words if word in _AXES]
        return told[0] if told else "flat" if "file" in self.boundary_words else None

    @property
    def mark_names(self) -> list[str]:
        return [word for word in self.boundary_words if word not in _KEYWORDS]

    @property
    def says_where_to_cut(self) -> bool:
        return isinstance(self.boundaries, int) or bool(self.mark_names) or "file" in self.boundary_words

    def stands_for(self, key: str) -> str | None:
        """The role of a key by its name alone, which the user's `rename` may give it."""
        return usual_role(self.rename.get(key, "")) or usual_role(key)


def is_named(names: Iterable[str], key: str, role: str | None = None) -> bool:
    """Whether `names` has this key, its group, or the usual name that it would get."""
    spellings = (key, with_head(key, role)) if role else (key,)
    return any(under(spelling, name) for name in names for spelling in spellings)


def option(name: str, value: Any = True) -> str:
    """An option as advice spells it, for the shell and for Python: `--drop depth (drop='depth')`."""
    if name in ("rename", "sample"):
        key, own = value
        return f"--{name} {shlex.quote(f'{key}={own}')} ({name}={dict([value])!r})"
    flag = "--" + name.replace("_", "-")
    if name == "trim" and value == "start":
        flag = "--trim-start"
    elif value is not True:
        flag = f"{flag} {shlex.quote(str(value))}"
    return f"{flag} ({name}={value!r})"


def layout_option(answer: str) -> str:
    """The option that gives one answer of the recipe, such as `lanes = "agent"`."""
    return f"--recipe {shlex.quote(f'layout = [{{{answer}}}]')}"


def checked_options(given: Mapping[str, Any]) -> Options:
    """`Options` from the looser forms that `convert` accepts."""
    return Options(**{name: _CHECKS[name](name, value) for name, value in given.items()})


def _resize(name: str, value: Any) -> list[int] | dict[str, list[int]] | None:
    if isinstance(value, Mapping):
        return {name: list(picture_size(size)) for name, size in value.items()}
    return None if value is None else list(picture_size(value))


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return choices[choices.index(value)]


def _mapping(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ArgumentError(f"{name} must be a dict keyed by column name, not {value!r}.")
    return dict(value or {})


def _rename(name: str, value: Any) -> dict[str, str]:
    rename = _mapping(name, value)
    if not all(isinstance(new, str) and new for new in rename.values()):
        raise ArgumentError(f"rename must map names to names, not {rename!r}.")
    return rename


def _names(name: str, value: Any) -> list[str]:
    names = [] if value is None else [value]
    if isinstance(value, Iterable) and not isinstance(value, str):
        names = list(value)
    if not all(isinstance(each, str) and each for each in names):
        raise ArgumentError(f"{name} must be a name or a list of names, not {value!r}.")
    return sorted(set(names))


def _dtype(name: str, value: Any) -> str:
    try:
        dtype = np.dtype(value)
    except (TypeError, ValueError):
        dtype = np.dtype(object)
    if value is None or dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ArgumentError(f"dtypes[{name!r}] must be a bool, integer or float dtype, not {value!r}.")
    return str(dtype.name)


def _boundaries(name: str, value: Any) -> int | list[str] | None:
    return whole_number(name, value, 1) if isinstance(value, Integral) else _names(name, value) or None


def _clock(name: str, value: Any) -> str | float | None:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < float("inf"):
        return float(value)
    if value is not None and not (isinstance(value, str) and value):
        raise ArgumentError(f"clock must be a stream's name or a number of steps a second, not {value!r}.")
    return value


def _sample(name: str, value: Any) -> dict[str, str]:
    return {key: one_of(f"sample[{key!r}]", how, _SAMPLINGS) for key, how in _mapping(name, value).items()}


def _bgr(name: str, value: Any) -> list[str] | None:
    if isinstance(value, bool):
        return [ALL_PICTURES] if value else []
    return None if value is None else _names(name, value)


def _folder(name: str, value: Any) -> str | None:
    if value is None:
        return None
    path = Path(os.path.abspath(os.path.expanduser(str(value))))
    if not path.is_dir():
        raise PathNotFoundError(f"frames must be a folder, and there is none at {path}.")
    return str(path)


def _codec(name: str, value: Any) -> str | dict[str, str]:
    codec = _mapping(name, value) if isinstance(value, Mapping) else value or "auto"
    CodecChoice(codec)
    return codec


def _encoding(name: str, value: Any) -> str | None:
    try:
        if value is None:
            return None
        "".encode(value)  # which refuses codecs such as hex
        return codecs.lookup(value).name
    except (LookupError, TypeError):
        raise ArgumentError(f"encoding must name a text encoding, such as 'cp1252', not {value!r}.") from None


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "files": _names,
    "rename": _rename,
    "drop": _names,
    "dtypes": lambda name, value: {key: _dtype(key, dtype) for key, dtype in _mapping(name, value).items()},
    "per_episode": _names,
    "boundaries": _boundaries,
    "trim": lambda name, value: one_of(name, value, (False, True, "start")),
    "clock": _clock,
    "sample": _sample,
    "resize": _resize,
    "gray": lambda name, value: one_of(name, value, (False, True)),
    "bgr": _bgr,
    "min_length": lambda name, value: whole_number(name, value, 1),
    "codec": _codec,
    "frames": _folder,
    "alignment": lambda name, value: one_of(name, value, (None, *ALIGNMENTS)),
    "encoding": _encoding,
}
