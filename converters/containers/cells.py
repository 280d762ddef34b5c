"""The kind of a table's column, from all of its cells, and their values."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from rolloutstore.errors import SourceError
from rolloutstore.ingest.options import layout_option
from rolloutstore.ingest.protocol import UnsettledError
from rolloutstore.ingest.recipe import Cells

_MISSING = frozenset({"", "na", "n/a", "#n/a", "none", "null", "-", "–", "—", "<na>"})
_TRUTH = {"true": True, "false": False, "wahr": True, "falsch": False, "vrai": True, "faux": False}
_FLAGS = _TRUTH | {"yes": True, "no": False, "y": True, "n": False}
_NUMBER = re.compile(r"[+-]?(?:([0-9]{1,99})|([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.I)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([, '’][0-9]{3})+(\.[0-9]*)?")
_IN_PARENTHESES = re.compile(r"\(([0-9.,]*[0-9])\)")
_LIST_START = re.compile(r"((tensor|array|Array)\()?\[|\(")
_SPELLING = str.maketrans("\u2212\u00a0\u202f", "-  ")
_SWAP_MARKS = str.maketrans(",.", ".,")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_number(cell: str) -> bool:
    return _number(cell) is not None or _decimal_comma(cell) is not None


class Ambiguous(NamedTuple):
    """A column whose cells can be read in several ways. Whole numbers name none, since they fit any kind."""

    example: str
    kinds: tuple[Cells, ...]

    def error(self, name: str) -> UnsettledError:
        ways = [f"For {_PARSERS[kind](self.example)}, use {_kind_option(name, kind)}" for kind in self.kinds]
        return UnsettledError(f"{self.example!r} in the column {name!r} is ambiguous. {'. '.join(ways)}.")


def _kind_option(name: str, kind: str) -> str:
    return layout_option(f'cells = {{{json.dumps(name, ensure_ascii=False)} = "{kind}"}}')


def guess_kind(name: str, cells: list[str], delimiter: str) -> Cells | Ambiguous | None:
    """None if it has only words such as "none", which may be text or missing numbers."""
    present = {cell for cell in set(cells) if not is_missing(cell)}
    if not present:
        return None
    if all(cell.isascii() and cell.isdigit() for cell in present):
        return Ambiguous("", ())
    if _plain_numbers(cells) is not None:
        return "number"
    if all(cell.casefold() in _FLAGS for cell in present):
        return "flag"
    if bracketed := [cell for cell in present if _IN_PARENTHESES.fullmatch(cell) and "," not in cell]:
        # Spreadsheets write -0.5 as (0.5), and then no number has a minus sign.
        is_sure = len(bracketed) < len(present) and not any(cell.startswith("-") for cell in present)
        if all(_accounting(cell) is not None for cell in present):
            return "accounting" if is_sure else Ambiguous(min(bracketed), ("accounting", "list"))
    kinds: list[Cells] = ["list"] if all(_LIST_START.match(cell) for cell in present) else ["number"]
    if kinds == ["number"] and any("," in cell or cell.count(".") > 1 for cell in present):
        kinds.insert(0, "decimal_comma")
    misses = {kind: {cell for cell in present if _PARSERS[kind](cell) is None} for kind in kinds}
    if len(kinds) > 1 and not any(misses.values()) and delimiter != ";":  # semicolons go with decimal commas
        return Ambiguous(min(cell for cell in present if "," in cell), ("number", "decimal_comma"))
    kind = min(kinds, key=lambda kind: len(misses[kind]))
    failed, filled = sum(cell in misses[kind] for cell in cells), sum(cell in present for cell in cells)
    return kind if failed * 2 < filled and failed <= max(2, filled // 10) else "text"  # a few are typing errors


def parse_column(name: str, cells: list[str], lines: list[int], kind: Cells | None) -> list[Any]:
    """Booleans, numbers, lists of numbers or text. A missing value is None."""
    if kind in (None, "number") and (numbers := _plain_numbers(cells)) is not None:
        return numbers
    present = {cell for cell in set(cells) if not is_missing(cell)}
    if kind == "text" or (kind is None and not present):  # a word such as "none" is missing only among numbers
        return list(cells) if any(cells) else [None] * len(cells)
    parsed = {cell: _PARSERS[kind or "number"](cell) for cell in present}
    if None in parsed.values():
        line, cell = next((n, c) for n, c in zip(lines, cells, strict=True) if c in present and parsed[c] is None)
        raise SourceError(
            f"line {line} has {cell[:60]!r} in the column {name!r}, which otherwise holds {kind or 'number'}s. "
            f"Correct that line, or remove it if it is no step. To keep the column as text, use "
            f"{_kind_option(name, 'text')}."
        )
    return [parsed.get(cell) for cell in cells]


def _plain_numbers(cells: list[str]) -> list[Any] | None:
    """The fast way for the usual column, in which a program has written a number into every cell."""
    if re.search(r"[^-+.0-9eE]", "".join(cells)) or max(map(len, cells), default=0) > 99:
        return None
    try:
        return [int(cell) if cell.lstrip("+-").isdigit() else float(cell) for cell in cells]
    except ValueError:
        return None


def spelled_number(text: str) -> int | float | None:
    """A number or truth value that a JSON log has in quotes."""
    return _number_or_truth(text.strip()) if "," not in text else None


def _number(cell: str) -> int | float | None:
    if not cell.isascii():
        cell = cell.translate(_SPELLING)
    if cell.endswith("-") and cell[0].isdigit():  # as accounting software writes it
        cell = f"-{cell[:-1]}"
    if found := _NUMBER.fullmatch(cell):
        return int(cell) if found[1] else float(cell)
    return _number(re.sub("[, '’]", "", cell)) if _GROUPED.fullmatch(cell) else None


def _decimal_comma(cell: str) -> int | float | None:
    return _number(cell.translate(_SWAP_MARKS))


def _accounting(cell: str) -> int | float | None:
    if not (found := _IN_PARENTHESES.fullmatch(cell)):
        return _number(cell)
    return None if (number := _number(found[1])) is None else -number


def _number_or_truth(cell: str) -> int | float | None:
    if (number := _number(cell)) is None and "(" in cell:
        number = _number(cell := _without_wrappers(cell))
    return _TRUTH.get(cell.casefold()) if number is None else number


def _without_wrappers(cell: str) -> str:
    """`np.float32(0.5)` gives `0.5`, and `tensor([1, 2], device='cuda:0')` gives `[1, 2]`."""
    cell = re.sub(r",\s*(dtype|device|grad_fn|requires_grad)=[^,()]+", "", cell)
    return re.sub(r"\b(?:np\.\w+|tensor|array|Array)\(([^()]*)\)", r"\1", cell)


def _list(cell: str) -> Any:
    """A list as Python or NumPy prints it: `[1, 2.5]`, `(1, 2.5)` or `[1.  2.5]`."""
    plain = _without_wrappers(cell).replace("(", "[").replace(")", "]")
    tokens = re.findall(r"[\[\]]|[^\s,;\[\]]+", plain)
    written = ",".join(token if token in "[]" else json.dumps(_number_or_truth(token)) for token in tokens)
    try:
        return None if "null" in written else json.loads(written.replace("[,", "[").replace(",]", "]"))
    except json.JSONDecodeError:
        return None


_PARSERS: dict[str, Callable[[str], Any]] = {
    "number": _number_or_truth,
    "decimal_comma": _decimal_comma,
    "accounting": _accounting,
    "flag": lambda cell: (_FLAGS | {"1": True, "0": False}).get(cell.casefold()),
    "list": _list,
}
