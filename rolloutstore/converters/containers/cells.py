"""The kind of a CSV column, from all of its cells, and their values."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from rolloutstore.errors import SourceError
from rolloutstore.ingest.protocol import UnsettledError
from rolloutstore.ingest.source import Reading

_MISSING = frozenset({"", "na", "n/a", "#n/a", "none", "null", "-", "–", "—", "<na>"})
_TRUTH = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
_FLAGS = _TRUTH | {"yes": True, "no": False, "y": True, "n": False}
_NUMBER = re.compile(r"[+-]?(?:([0-9]{1,99})|([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.I)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([, '’][0-9]{3})+(\.[0-9]*)?")
_MAYBE_TEXT = re.compile(r"0\d+|[yn]|yes|no", re.I)
_SPELLING = str.maketrans("\u2212\u00a0\u202f", "-  ")
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    return _number(cell) is not None or _decimal_comma(cell) is not None


def parse_column(name: str, cells: list[str], lines: list[int], delimiter: str, reading: Reading) -> list[Any]:
    """Booleans, numbers, lists of numbers or text. A missing value is None."""
    present = {cell for cell in set(cells) if not is_missing(cell)}
    if not any(cells):
        return [None] * len(cells)
    if present:
        kind = reading.decide(("cells", name), lambda: _kind(name, cells, present, delimiter), "number")
    else:  # words such as "none" mean a missing number only beside numbers, here or in other files
        kind = reading.decide(("cells", name), lambda: None, "text")
    if kind == "text":
        return cells
    if not present:
        return [math.nan] * len(cells)
    parsed = {cell: _PARSERS[kind](cell) for cell in present}
    if None in parsed.values():
        line, cell = next((n, c) for n, c in zip(lines, cells, strict=True) if c in present and parsed[c] is None)
        raise SourceError(
            f"line {line} has {cell[:60]!r} in the column {name!r}, which otherwise holds {kind}s. Correct that "
            'line, or remove it if it is no step. If the column is meant to be "text", say so in the recipe.'
        )
    if odd := min(filter(_MAYBE_TEXT.fullmatch, present), default=None):
        reading.guess(f"{name!r} has cells such as {odd!r}, read as {kind}s. The recipe can keep them as text")
    return [parsed.get(cell) for cell in cells]


def _kind(name: str, cells: list[str], present: set[str], delimiter: str) -> str | None:
    """None for whole numbers, which say nothing against what the column is in other files."""
    if all(cell.isascii() and cell.isdigit() for cell in present):
        return None
    if all(cell.casefold() in _FLAGS for cell in present):
        return "flag"
    kinds = ["list"] if all(cell[0] in "[(" for cell in present) else ["number"]
    if kinds == ["number"] and any("," in cell or cell.count(".") > 1 for cell in present):
        kinds.insert(0, "decimal_comma")
    misses = {kind: {cell for cell in present if _PARSERS[kind](cell) is None} for kind in kinds}
    if len(kinds) > 1 and not any(misses.values()) and delimiter != ";":  # semicolons go with decimal commas
        example = min(cell for cell in present if "," in cell)
        raise UnsettledError(
            f"{example!r} in the column {name!r} could be {_number(example)} or {_decimal_comma(example)}. Make "
            'the column "number" or "decimal_comma" under [layout.cells] in the recipe (--save-recipe).'
        )
    kind = min(kinds, key=lambda kind: len(misses[kind]))
    failed, filled = sum(cell in misses[kind] for cell in cells), sum(cell in present for cell in cells)
    return kind if failed * 2 < filled and failed <= max(2, filled // 10) else "text"  # a few are typing errors


def _number(cell: str) -> int | float | None:
    if not cell.isascii():
        cell = cell.translate(_SPELLING)
    if found := _NUMBER.fullmatch(cell):
        return int(cell) if found[1] else float(cell)
    return _number(re.sub("[, '’]", "", cell)) if _GROUPED.fullmatch(cell) else None


def _decimal_comma(cell: str) -> int | float | None:
    return _number(cell.translate(_SWAP_MARKS))


def _number_or_truth(cell: str) -> int | float | None:
    return _TRUTH.get(cell.casefold()) if (number := _number(cell)) is None else number


def _list(cell: str) -> Any:
    """A list as Python or NumPy prints it: `[1, 2.5]`, `(1, 2.5)` or `[1.  2.5]`."""
    plain = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", cell).replace("(", "[").replace(")", "]")
    tokens = re.findall(r"[\[\]]|[^\s,;\[\]]+", plain)
    written = ",".join(token if token in "[]" else json.dumps(_number_or_truth(token)) for token in tokens)
    try:
        return None if "null" in written else json.loads(written.replace("[,", "[").replace(",]", "]"))
    except json.JSONDecodeError:
        return None


_PARSERS: dict[str, Callable[[str], Any]] = {
    "number": _number_or_truth,
    "decimal_comma": _decimal_comma,
    "flag": lambda cell: (_FLAGS | {"1": True, "0": False}).get(cell.casefold()),
    "list": _list,
}
