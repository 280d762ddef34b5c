"""How a view chooses its episodes, in a form that pickles small and can be applied to a later snapshot."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.arguments import number_between, whole_number
from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.indices import IdRuns, Indices, find_ids
from rolloutstore.kernel.twin import scramble

if TYPE_CHECKING:
    from pyarrow.compute import Expression


@dataclass(frozen=True)
class Chosen:
    """Episodes picked by position. They stay the same ones, so a refresh cannot move test data into training."""

    ids: IdRuns
    splits: tuple[str, ...] = ()  # the keys of those that the episodes went through

    def positions(self, table: pa.Table) -> Indices:
        found = find_ids(table["id"].to_numpy(), self.ids.expand())
        return found[found >= 0]


@dataclass(frozen=True, eq=False)
class Filter:
    """Episodes for which the condition is null do not match."""

    expression: "Expression"
    splits = ()

    def positions(self, table: pa.Table) -> Indices:
        if not len(table) and table.num_columns == 3:
            return np.zeros(0, np.int64)  # a store that awaits its first episode has no values yet
        position = "_" * (1 + max(map(len, table.schema.names)))
        try:
            kept = table.append_column(position, [np.arange(len(table))]).filter(self.expression)
        except (pa.ArrowException, TypeError) as error:
            cause = str(error).splitlines()[0]
            if "FieldRef.Name(" in cause:
                name = cause.partition("FieldRef.Name(")[2].rpartition(") in ")[0]
                raise unknown_column(name, table.schema.names, "per-episode value") from None
            raise ArgumentError(f"The filter {self.expression} does not fit store.episodes: {cause}") from None
        positions: Indices = kept[position].to_numpy()
        return np.sort(positions)


def filter_of(expression: "Expression", missing: str | None, table: pa.Table) -> Filter:
    from pyarrow.compute import Expression  # takes longer to import than a store takes to open

    if not isinstance(expression, Expression):
        raise ArgumentError(
            f"filter takes a pyarrow expression such as pc.field('length') >= 300, not {expression!r:.80}. "
            "For a mask, use store[mask]."
        )
    if missing not in (None, "keep", "drop"):
        raise ArgumentError(f"missing must be 'keep' or 'drop', not {missing!r:.60}.")
    if missing is None and len(undecided := Filter(expression.is_null()).positions(table)):
        raise ArgumentError(
            f"The filter {expression} is neither true nor false for {len(undecided):,} of {len(table):,} episodes, "
            f"such as episode {table['id'][int(undecided[0])]}, since they lack a value that it reads. "
            "Pass missing='keep' or missing='drop'."
        )
    return Filter(expression | expression.is_null() if missing == "keep" else expression)


@dataclass(frozen=True)
class Split:
    """Each id, or each value of `by`, draws a number. Those below the limit are held out, now and after any refresh."""

    seed: int
    by: str
    repeat: int  # how many splits with the same key these episodes went through before
    limit: tuple[float, int] = (0.0, 0)  # a draw, and a code that settles ties
    held_out: bool = True

    @property
    def splits(self) -> tuple[str]:
        return (split_key(self.seed, self.by),)

    def positions(self, table: pa.Table) -> Indices:
        """Episodes that lack the value are on neither side."""
        keys, positions = self.keys_in(table), np.arange(len(table))
        if keys.null_count:
            keys, positions = keys.drop_null(), positions[keys.is_valid().to_numpy(zero_copy_only=False)]
        codes, (draw, code) = _codes(keys), self.limit
        draws = self.draws(codes)
        is_below = (draws < draw) | ((draws == draw) & (codes < np.uint64(code)))
        return np.compress(is_below == self.held_out, positions)

    def draws(self, codes: NDArray[np.uint64]) -> NDArray[np.float64]:
        """A number in [0, 1) for each code. This can never change, or episodes would cross sides."""
        salt = np.uint64(_digest(["seed", self.seed, self.repeat] if self.repeat else ["seed", self.seed]))
        return scramble(scramble(codes ^ salt) + codes + salt) / 2**32

    def keys_in(self, table: pa.Table) -> pa.ChunkedArray:
        if self.by not in table.schema.names:
            raise unknown_column(self.by, table.schema.names, "per-episode value")
        return table[self.by]


def split_of(
    table: pa.Table, share: float, seed: int, by: str, exact: bool, earlier: Sequence[str]
) -> tuple[Split, Split]:
    """The rest and what is held out. An integer `share` is a count. `earlier` has the keys of earlier splits."""
    split, what = Split(seed, by, earlier.count(split_key(seed, by))), "episodes" if by == "id" else f"values of {by!r}"
    if lacking := split.keys_in(table).null_count:
        raise ArgumentError(f"{lacking} episodes have no {by!r} to split by. Filter them out.")
    codes = np.unique(_codes(table[by]))
    draws = split.draws(codes)
    if isinstance(share, Integral):
        count, wants_both = whole_number("The number to hold out", share, 0), share != 0
    else:
        share = number_between("fraction, the share to hold out,", share, 0, 1)
        count = round(share * len(codes)) if exact else int((draws < share).sum())
        wants_both = 0 < share < 1 and len(codes) > 0
    if wants_both and not 0 < count < len(codes):
        nearest = share if isinstance(share, Integral) else round(share * len(codes))
        fitting = min(max(1, int(nearest)), len(codes) - 1)
        advice = "Pass exact=True" if fitting == nearest else f"Even exact=True would. Use split({fitting})"
        raise ArgumentError(
            f"split({share}) would hold out {min(count, len(codes))} of {len(codes)} {what}, and leave one side empty. "
            + "The number is the share for validation. " * (0.5 < share < 1)
            + (f"{advice} to hold out {fitting}." if fitting > 0 else "A split needs at least two.")
        )
    limit = float(share), 0
    if (exact or isinstance(share, Integral)) and 0 < count < len(codes):
        first_kept = np.argsort(draws, kind="stable")[count]
        limit = float(draws[first_kept]), int(codes[first_kept])
    return replace(split, limit=limit, held_out=False), replace(split, limit=limit)


def split_key(seed: int, by: str) -> str:
    """Splits with one key would give an episode the same draw."""
    return f"{seed} by {'id' if by == 'id' else 'value'}"


def split_keys(steps: Iterable["Step"]) -> tuple[str, ...]:
    """Of the splits that a view's episodes went through."""
    return tuple(key for step in steps for key in step.splits)


def _codes(keys: pa.ChunkedArray) -> NDArray[np.uint64]:
    if pa.types.is_integer(keys.type):
        return np.asarray(keys.to_numpy()).astype(np.uint64)
    code = cache(_code) if keys.type == pa.large_string() else _code
    return np.array([code(key) for key in keys.to_pylist()], np.uint64)


def _code(key: Any) -> int:
    whole = isinstance(key, float) and key.is_integer()  # a later episode may widen a column of integers
    return int(key) % 2**64 if whole else _digest(key)


def _digest(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest(), "little")


Step = Chosen | Filter | Split
