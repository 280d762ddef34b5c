"""What a store holds: its step columns, its per-episode values, and what their names say."""

import math
import re
import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from rolloutstore.errors import SchemaError, unknown_column

TEXT = np.dtype(object)
DTYPES: Mapping[str, np.dtype[Any]] = {
    **{np.dtype(code).name: np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()},  # noqa: SIM905
    "text": TEXT,
}
RESERVED_VALUES = ("id", "length", "source")
MAX_ROW_BYTES = 1 << 30
MAX_AXES = 16
WIDE_ROW_BYTES = 1024
_RAGGED_BYTES = 1 << 15
_T = TypeVar("_T")


@dataclass(frozen=True)
class Column:
    """The dtype and shape of one row, and the rows that each episode has besides its steps.

    Where rows have changing length, the shape begins with None, as in (None, 3) for point clouds.

    >>> column = store.schema["obs"]
    >>> column.shape, column.final, column.is_text, column.is_ragged, column.row_bytes
    ((16, 16, 3), True, False, False, 768)
    """

    dtype: np.dtype[Any]
    shape: tuple[Any, ...]
    history: int = 0
    final: bool = False

    @property
    def is_text(self) -> bool:
        """Whether each row is one string."""
        return bool(self.dtype == TEXT)

    @property
    def row_bytes(self) -> int:
        """The size of one decoded row in a NumPy array."""
        return TEXT.itemsize if self.is_ragged else self.dtype.itemsize * math.prod(self.shape)

    @property
    def is_ragged(self) -> bool:
        """Whether its rows have changing length."""
        return self.shape[:1] == (None,)

    @property
    def item(self) -> "Column":
        """One of the items in a row of changing length."""
        return Column(self.dtype, self.shape[1:])

    @property
    def in_array(self) -> "Column":
        """As an array of rows holds it. There a row of changing length is one object, as a string is."""
        return replace(self, dtype=TEXT, shape=()) if self.is_ragged else self

    def __str__(self) -> str:
        extras = [f"{self.history} history rows"] if self.history else []
        extras += ["a final row"] if self.final else []
        shape = f"[{', '.join(map(str, self.shape))}]" if self.shape else ""
        return dtype_name(self.dtype) + shape + (" with " + " and ".join(extras) if extras else "")


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "text" if dtype == TEXT else dtype.name


def extra_rows(column: Column) -> int:
    return column.history + column.final


def is_one_number(column: Column) -> bool:
    return not column.in_array.is_text and math.prod(column.shape) == 1


def usual_row_bytes(column: Column) -> int:
    """For reading a few MB at a time, where the size of rows of changing length is not known yet."""
    return _RAGGED_BYTES if column.is_ragged else column.row_bytes


def is_wide(column: Column) -> bool:
    return column.row_bytes >= WIDE_ROW_BYTES


def describe(name: str, dtype: Any, shape: tuple[Any, ...], history: int = 0, final: bool = False) -> Column:
    """The column for such rows, or a SchemaError if the format cannot hold them."""
    if shape[:1] == (None,):
        item = describe(name, dtype, shape[1:])
        if item.is_text or item.is_ragged:
            raise SchemaError(f"Only the first axis of a row of numbers may vary, which {name!r} does not keep to.")
        return Column(item.dtype, (None, *item.shape), history, final)
    check_text(name, "A name")
    dtype = np.dtype(dtype)
    stored = TEXT if dtype.kind in "OUT" else DTYPES.get(dtype.name)
    if stored is None:
        raise SchemaError(f"{name!r} has dtype {dtype}. Cast it to bool, an integer, float16/32/64 or str.")
    column = Column(stored, tuple(int(size) for size in shape), history, final)
    if column.is_text and shape:
        raise SchemaError(f"{name!r} has text or objects of shape {shape}. Give numbers, or one string a row.")
    if not 0 < column.row_bytes <= MAX_ROW_BYTES or len(shape) > MAX_AXES:
        raise SchemaError(
            f"{name!r} has rows of shape {shape}. A row holds 1 byte to 1 GiB in up to {MAX_AXES} axes: "
            "leave it out or split it."
        )
    return column


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise SchemaError(f"{what} must be a string, but is {type(text).__name__} {text!r:.60}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"{what} is not valid Unicode: {text!r:.60}. Replace its surrogates.") from None
    return text


@dataclass(frozen=True)
class Schema:
    columns: Mapping[str, Column] = field(default_factory=dict)
    values: Mapping[str, Column] = field(default_factory=dict)
    # Computed columns, which a segment may lack, each with a token that changes when it is replaced.
    added: Mapping[str, str] = field(default_factory=dict)
    # Added columns still being computed, under their token, each with the name that it will take.
    pending: Mapping[str, str] = field(default_factory=dict)
    # Columns and values that were edited, and values that have gone, each with a token that changes at every edit.
    edited: Mapping[str, str] = field(default_factory=dict)
    # What each computed column or value was computed from.
    inputs: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Recorded columns and values that computed ones have replaced. A writer still gives them on the old scale.
    replaced: tuple[str, ...] = ()
    # A fingerprint of the function that computed each of `inputs`, where that is known.
    functions: Mapping[str, str] = field(default_factory=dict)
    # Every rename so far, oldest first, from old names to new ones.
    renames: tuple[dict[str, str], ...] = ()
    # Values of uncommitted episodes that hold an integer which float64 would round. It is not stored.
    large_integers: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def visible(self) -> dict[str, Column]:
        return {name: column for name, column in self.columns.items() if name not in self.pending}

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise unknown_column(name, self.visible)
        return self.columns[name]

    def has(self, name: str) -> bool:
        return name in self.columns or name in self.values

    def revision(self, name: str) -> str | None:
        """Changes whenever the stored rows of a column or value do."""
        return self.edited.get(name) or self.added.get(name)

    def is_computed(self, name: str) -> bool:
        return name in self.added or name in self.inputs

    def inputs_of(self, name: str) -> tuple[str, ...]:
        """Format 1 did not record them, so its added columns may come from any other."""
        unknown = tuple(other for other in self.visible if other != name) if name in self.added else ()
        return self.inputs.get(name, unknown)

    def computed_from(self, names: Collection[str]) -> list[str]:
        """The columns and values that depend on these, directly or through others."""
        computed, found = dict.fromkeys([*self.added, *self.inputs]), set(names)
        while more := {name for name in computed if name not in found and found.intersection(self.inputs_of(name))}:
            found |= more
        return [name for name in computed if name in found and name not in names]

    def check_not_renamed(self, names: Iterable[str], renames_known: int) -> None:
        """Refuses a writer's names that now mean something else. It opened the store after so many renames."""
        for name in names if self.renames else ():
            now = name
            for rename in self.renames[renames_known if self.has(name) else 0 :]:
                now = rename.get(now, now)
            if now != name and self.has(now):
                raise SchemaError(f"{name!r} was renamed to {now!r} in the store. Open a new Writer, and use {now!r}.")

    def with_edits(self, names: Iterable[str]) -> "Schema":
        return replace(self, edited={**self.edited, **{name: uuid.uuid4().hex for name in names}})

    def renamed(self, names: Mapping[str, str | None]) -> "Schema":
        """With these columns and values under new names, or without those whose new name is None."""

        def listed(old: Iterable[str]) -> tuple[str, ...]:
            return tuple(renamed(dict.fromkeys(old), names))

        members = ("columns", "values", "added", "pending", "edited", "functions")
        mappings: dict[str, Any] = {member: renamed(getattr(self, member), names) for member in members}
        inputs = {name: listed(sources) for name, sources in renamed(self.inputs, names).items()}
        return replace(self, **mappings, inputs=inputs, replaced=listed(self.replaced))

    def accepting(self, incoming: "Schema") -> "Schema":
        """This schema once episodes of `incoming` have joined, or a SchemaError if they do not fit."""
        if self.columns:
            self._check_columns(incoming.columns)
        columns = self.columns or incoming.columns
        values, large = dict(self.values), self.large_integers | incoming.large_integers
        for name, value in incoming.values.items():
            if name in RESERVED_VALUES or name in columns:
                raise SchemaError(f"The per-episode value {name!r} has the name of a column. Rename it.")
            values[name] = _common_value(name, values.get(name, value), value)
            if name in large and values[name].dtype.kind == "f":
                raise would_round(name)
        return replace(self, columns=columns, values=values, large_integers=large)

    def _check_columns(self, incoming: Mapping[str, Column]) -> None:
        for name, column in incoming.items():
            if name not in self.columns:
                raise SchemaError(
                    f"The episode does not fit the store. {unknown_column(name, self.visible)} "
                    "Rename it, leave it out, or add it to the stored episodes with add_columns."
                )
            if column != self.columns[name]:
                raise SchemaError(
                    f"The episode does not fit the store: {name!r} is {column}, and the store's is "
                    f"{self.columns[name]}. {_how_to_fit(name, column, self.columns[name])}"
                )
        missing = [name for name in self.columns if name not in incoming and name not in self.added]
        if missing:
            raise SchemaError(
                f"The episode does not fit the store: it lacks {', '.join(map(repr, missing))}. "
                "Give every column, or write to another store."
            )


def _how_to_fit(name: str, given: Column, stored: Column) -> str:
    if given.shape != stored.shape:
        ragged = f" If its rows change in length, start a store with ragged=[{name!r}]."
        return "Reshape it, or write to another store." + ragged * (given.shape[:1] != stored.shape[:1])
    if given.dtype != stored.dtype:
        return f"Cast it, as with dtypes={{{name!r}: {dtype_name(stored.dtype)!r}}}, or write to another store."
    return "Give it the same final and history rows, or write to another store and read the two as a Mix."


def renamed(mapping: Mapping[str, _T], names: Mapping[str, str | None]) -> dict[str, _T]:
    return {new: value for old, value in mapping.items() if (new := names.get(old, old)) is not None}


def would_round(name: str) -> SchemaError:
    return SchemaError(
        f"The per-episode value {name!r} would hold both floats and integers beyond 2**53, which floats round. "
        "Give an integer, or None where it is unknown."
    )


def _common_value(name: str, known: Column, value: Column) -> Column:
    if known == value:
        return known
    # Python has no dtypes: a return of 0 and one of 0.5 are the same kind of value.
    if known.shape == value.shape and {known.dtype.name, value.dtype.name} == {"int64", "float64"}:
        return Column(DTYPES["float64"], value.shape)
    raise SchemaError(f"The per-episode value {name!r} is {value}, and was {known}. Give it one type and shape.")


ELEMENT_NAMES = "names"  # for each column, as the viewer and a LeRobot export show them
PUBLISHED_NAMES = "published_names"  # their order in the source, for a column whose elements were sorted by name
LEROBOT_FEATURES, LEROBOT_STATS = "lerobot_features", "lerobot_stats"  # for each column, as LeRobot recorded them
_OF_THE_ACTION = re.compile(r"(actions?|rewards?|terminated|truncated|terminals?|dones?|discount|next)([./_].*)?")


def belongs_to_the_action(name: str) -> bool:
    """Whether a column's row comes with the action, and so before the observation in an `action_first` store."""
    return _OF_THE_ACTION.fullmatch(name) is not None


def by_column(attrs: Mapping[str, Any], attr: str) -> Mapping[str, Any]:
    """One of the attrs above. Users may have given its name to something else."""
    return found if isinstance(found := attrs.get(attr), Mapping) else {}


def following_renames(attrs: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    followed = dict(attrs)
    reused = set(names.values()) - names.keys()  # what the attrs say of these was about a column that is gone
    for attr in (ELEMENT_NAMES, PUBLISHED_NAMES, LEROBOT_FEATURES, LEROBOT_STATS):
        if isinstance(by_name := attrs.get(attr), Mapping):
            followed[attr] = {names.get(name, name): own for name, own in by_name.items() if name not in reused}
    return followed
