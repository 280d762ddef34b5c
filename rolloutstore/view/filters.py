"""The filter language of the viewer and of `rolloutstore delete`, such as `length < 10 or task = "pick up"`."""

import math
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.messages import brief

TABLE_DIGITS = 6
_MAX_DEPTH = 50
# Whether a value passes that is below, equal to or above the one in the filter, or is none of these, as NaN.
_SIGNS = {
    ">=": (False, True, True, False),
    "<=": (True, True, False, False),
    "!=": (True, False, True, True),
    "=": (False, True, False, False),
    ">": (False, False, True, False),
    "<": (True, False, False, False),
}
_SPELLINGS = {"≥": ">=", "≤": "<=", "≠": "!=", "<>": "!=", "==": "="}
_SIGN = re.compile("|".join([*_SPELLINGS, *_SIGNS]))
_AND, _OR, _NOT = (
    re.compile(rf"{word}(?=[\s(\"']|$)|{symbol}", re.IGNORECASE)
    for word, symbol in (("and", "&&?"), ("or", r"\|\|?"), ("not", "!(?!=)"))
)
_OPEN, _CLOSE = re.compile(r"\("), re.compile(r"\)")
_QUOTED = re.compile(r""""([^"]*)"|'([^']*)'|“([^”]*)”|‘([^’]*)’""")
# A word may hold brackets that it closes, as in speed(m/s).
_WORD = re.compile(r"""(?!['“‘(&|])(?:(?!&&|\|\|)[^\s"<>=!≥≤≠()]|\([^\s"<>=!≥≤≠()]*\))+""")
_EXAMPLE = 'Write terms such as: length >= 300 and task = "pick up"'


class Matches:
    """The rows of a table that a filter matches. It raises ArgumentError or UnknownColumnError if it cannot be read.

    A null matches neither a term nor its negation. `ambiguities` says where the filter may not mean what was intended.
    """

    def __init__(self, table: pa.Table, text: str) -> None:
        self._table, self._rest, self._depth, self._negated = table, text.strip(), 0, False
        self._value_before: tuple[str, str] | None = None  # the column and unquoted value that were read last
        self.ambiguities: list[str] = []
        self.names: set[str] = set()  # of the columns that it looked at
        result = self._any() if self._rest else pa.array(np.ones(len(table), bool))
        if self._rest:
            raise self._unreadable()
        self.rows = np.flatnonzero(result.fill_null(False).to_numpy(zero_copy_only=False))
        self.undecided: int = result.null_count

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._rest):
            self._rest, self._value_before = self._rest[found.end() :].lstrip(), None
        return found

    def _unreadable(self, rest: str | None = None) -> ArgumentError:
        rest = self._rest if rest is None else rest
        return ArgumentError(f"Cannot read {rest!r:.80}. {_EXAMPLE}" if rest else f"The filter ends early. {_EXAMPLE}")

    def _any(self) -> pa.Array:
        result = self._all()
        while self._take(_OR):
            result = pc.or_kleene(result, self._all())
        return result

    def _all(self) -> pa.Array:
        result = self._term()
        while self._rest and not _OR.match(self._rest) and not _CLOSE.match(self._rest):
            self._take(_AND)
            result = pc.and_kleene(result, self._term())
        return result

    def _term(self) -> pa.Array:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ArgumentError(f"The filter is nested more than {_MAX_DEPTH} deep. Write it more simply.")
        if self._take(_NOT):
            self._negated = not self._negated
            result = pc.invert(self._term())
            self._negated = not self._negated
        elif self._take(_OPEN):
            result = self._any()
            if not self._take(_CLOSE):
                raise ArgumentError("A bracket of the filter is never closed. Add a ')'.")
        else:
            result = self._comparison_or_word()
        self._depth -= 1
        return result

    def _comparison_or_word(self) -> pa.Array:
        before = self._value_before
        name, is_quoted = self._word()
        rest = self._rest
        if not (sign := self._take(_SIGN)):
            found = self._containing(name)
            if not is_quoted:
                self._note_ambiguous_word(name, before, bool(found.any()))
            return pa.array(found)
        if not _QUOTED.match(self._rest) and not _WORD.match(self._rest):
            raise self._unreadable(rest)
        value, is_quoted = self._word()
        self._value_before = None if is_quoted else (name, value)
        return self._compared(name, _SPELLINGS.get(sign[0], sign[0]), value)

    def _word(self) -> tuple[str, bool]:
        if quoted := self._take(_QUOTED):
            return quoted[quoted.lastindex or 0], True
        if _AND.match(self._rest) or _OR.match(self._rest) or not (word := self._take(_WORD)):
            raise self._unreadable()
        return word[0], False

    def _note_ambiguous_word(self, word: str, before: tuple[str, str] | None, is_found: bool) -> None:
        if before and (is_text(self._table[before[0]].type) or not word[0].isalpha()):
            self.ambiguities.append(
                f"{word!r} was searched for in all text, and is no part of {before[1]!r}. Quote a value that has "
                "spaces, or write `and` between the terms."
            )
        elif word in self._table.schema.names:
            example = f"{word} = true" if pa.types.is_boolean(self._table[word].type) else f"{word} > 0"
            self.ambiguities.append(f"{word!r} was searched for as text. Quote it for that, or compare it: {example}")
        elif re.fullmatch(r"[-+]?[0-9.]+", word):
            self.ambiguities.append(f"{word!r} was searched for as text. Quote it for that, or compare it: id = {word}")
        elif not is_found:
            self.ambiguities.append(f"{word!r} was searched for as text, and no episode has it. {_EXAMPLE}")

    def _containing(self, word: str) -> NDArray[np.bool_]:
        if not word:
            raise ArgumentError('All text contains "". Give a word, or a comparison such as: source = ""')
        found = np.zeros(len(self._table), bool)
        for name, column in zip(self._table.schema.names, self._table.columns, strict=True):
            if is_text(column.type):
                self.names.add(name)
                found |= pc.match_substring(column, word, ignore_case=True).fill_null(False).to_numpy()
        return found

    def _compared(self, name: str, sign: str, text: str) -> pa.Array:
        column = scalars(self._table, name)
        self.names.add(name)
        known, values = column.is_valid().to_numpy(), column.drop_null().to_numpy()
        values = values.astype(np.uint8) if values.dtype == bool else values  # flags cannot meet a huge integer
        value = text if is_text(column.type) else _number(name, text)
        with np.errstate(all="ignore"):
            equal = _equal(values, value)
            passes = np.select([equal, values < value, values > value], [1, 0, 2], 3)
        if is_text(column.type) and sign not in ("=", "!="):
            self.ambiguities.append(f"{name!r} is text, so {sign} compared it letter by letter. Use = or !=.")
        elif is_text(column.type) and (sign == "!=") != self._negated and len(values) and not equal.any():
            self.ambiguities.append(f"No episode has {text!r} as its {name!r}, so that term leaves none out.")
        found = np.zeros(len(known), bool)
        found[known] = np.array(_SIGNS[sign])[passes]
        return pa.array(found, mask=~known)


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_large_string(kind))


def scalars(table: pa.Table, name: str) -> pa.ChunkedArray:
    if name not in table.schema.names:
        raise unknown_column(name, table.schema.names)
    if pa.types.is_nested(table[name].type):
        raise ArgumentError(f"{name!r} holds arrays, which cannot be compared or sorted.")
    return table[name]


def _equal(values: NDArray[Any], value: float | str) -> NDArray[np.bool_]:
    """A float equals the number that the table shows for it, so 2.0999999 equals 2.1."""
    equal: NDArray[np.bool_] = np.asarray(values == value, bool)
    if values.dtype.kind != "f" or isinstance(value, str):
        return equal
    if math.isnan(value):
        return np.asarray(np.isnan(values))
    near = np.isclose(values.astype(np.float64), float(value), 10.0 ** (1 - TABLE_DIGITS), 0)
    distinct, places = np.unique(values[near], return_inverse=True)
    equal[near] |= np.array([float(brief(each, TABLE_DIGITS)) == value for each in distinct], bool)[places]
    return equal


def _number(name: str, text: str) -> float:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    plain = text.replace("−", "-").replace("∞", "inf")
    try:
        return int(plain) if re.fullmatch(r"[+-]?[0-9]{1,20}", plain) else float(plain)
    except ValueError:
        raise ArgumentError(f"{name!r} holds numbers, and {text!r} is not one.") from None
