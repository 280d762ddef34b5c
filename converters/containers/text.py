"""Text files: JSON, tables as people and spreadsheets save them, and plain words.

`guess_spelling` finds out how a file is written. `read` then goes by that, and guesses nothing.
"""

import codecs
import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import ITEM_BYTES, MAX_DEPTH, Budget, check_depth
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import EMPTY, UnsettledError
from rolloutstore.ingest.recipe import Spelling

from .cells import Ambiguous, guess_kind, is_missing, is_number, parse_column, spelled_number
from .streams import READ_BYTES, also_compressed, open_decompressed

JSON_SUFFIXES = also_compressed(".json", ".jsonl", ".ndjson", ".jsonlines")
TABLE_SUFFIXES = also_compressed(".csv", ".tsv", ".tab")
WORDS_SUFFIXES = (".md", ".rst", ".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".xml", ".html")
# A few accents in a table of numbers fit nearly any code page, so only the one that Excel uses in the West competes.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_NAME_THE_ENCODING = f"Name its encoding, such as {option('encoding', 'cp1251')}."
_BETWEEN_VALUES = re.compile(r"([\s,\x1e]|//.*|#.*|/\*(?s:.*?)\*/)*")
_KEYS_AND_BRACES = re.compile(
    r"[-+0-9.,\[\] \n]+|"  # lists of numbers are passed in one stride
    r"""("[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'|[^\W\d]\w*)\s*(:?)|([{}])|//.*|#.*|/\*(?s:.*?)\*/"""
)
_LINES = (".jsonl", ".ndjson", ".jsonlines")
_DELIMITERS = "\t;,| "
_SAMPLE_ROWS, _SAMPLE_LETTERS = 200, 1 << 16
_SUMMARY = re.compile(r"(grand )?(totals?|sum|mean|average|avg|median|min|max|std|count):?", re.IGNORECASE)
_STATED_DELIMITER = re.compile(r'"?sep=(.)"?\n')  # Excel's hint
_Row = tuple[int, list[str]]  # the line number and the cells


class NoRowsError(SourceError):
    """A table has only its header."""


class Guessed(NamedTuple):
    spelling: Spelling  # its `cells` has the columns whose own cells tell their kind
    undecided: dict[str, Ambiguous | None]  # the other columns, which other files may settle


def guess_spelling(path: Path, given: Spelling) -> Guessed:
    data, name = _bytes(path), path.name.lower()
    spelling = replace(given, encoding=given.encoding or _encoding(data))
    text = _decoded(data, spelling)
    if not name.endswith(JSON_SUFFIXES + TABLE_SUFFIXES):
        spelling = replace(spelling, text=given.text or ("words" if name.endswith(WORDS_SUFFIXES) else _kind(text)))
    if not _is_table(path, spelling):
        return Guessed(spelling, {})
    stated = _STATED_DELIMITER.match(text)
    delimiter = given.delimiter or (stated[1] if stated else _delimiter(text)) or "\t"
    rows = _rows(text, delimiter)
    header = _header_row(rows) if given.header is None else given.header
    kinds, undecided = dict(given.cells), dict[str, Ambiguous | None]()
    for column, cells in _cells(rows, header)[0].items():
        kind = kinds.get(column) or guess_kind(column, cells, delimiter)
        if not isinstance(kind, str):
            undecided[column] = kind
        elif header or kind != "number":  # a matrix of numbers needs no line for each column
            kinds[column] = kind
    return Guessed(replace(spelling, delimiter=delimiter, header=header, cells=kinds), undecided)


def read(path: Path, spelling: Spelling) -> Any:
    text = _decoded(_bytes(path), spelling)
    if spelling.text == "words":
        return text.strip()
    if not _is_table(path, spelling):
        return _json(text, any(suffix in _LINES for suffix in path.suffixes))
    cells, lines = _cells(_rows(text, spelling.delimiter or "\t"), spelling.header or 0)
    columns = {name: parse_column(name, own, lines, spelling.cells.get(name)) for name, own in cells.items()}
    is_matrix = not spelling.header and "number" not in spelling.cells.values()  # naming a column keeps them apart
    if is_matrix and all(type(cell) in (int, float) for own in columns.values() for cell in own):
        return np.array(list(columns.values())).T if len(columns) > 1 else np.array(*columns.values())  # np.savetxt's
    return {name: own if any(cell is not None for cell in own) else EMPTY for name, own in columns.items()}


def is_text(start: bytes) -> bool:
    """By a file's first bytes."""
    has_mark = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return has_mark or (bool(start.strip()) and not re.search(rb"[\x00-\x08\x0e-\x19\x1c\x1d\x1f]", start))


def _is_table(path: Path, spelling: Spelling) -> bool:
    return spelling.text == "table" if spelling.text else path.name.lower().endswith(TABLE_SUFFIXES)


def _kind(text: str) -> Any:
    """A table has mostly lines with equally many cells, of which some are numbers."""
    if re.match(r"""\s*(\{\s*["'}]|\[\s*[-\d\[{"'\]])""", text):
        try:
            _json(text, False)
        except SourceError:
            if text.lstrip().startswith("{"):
                raise
        else:
            return "json"
    lines = [
        line for line in text[:_SAMPLE_LETTERS].split("\n")[:_SAMPLE_ROWS] if line.strip(" \t#") and line[0] != "#"
    ]
    rows = [re.split(r"\s*[\t;,|]\s*| +", line.strip()) for line in lines]
    numbers = Counter(sum(map(is_number, cells)) for cells in rows)
    usual, count = numbers.most_common(1)[0] if numbers else (0, 0)
    is_sentence = len(rows) < 3 and usual < len(rows[-1] if rows else ())
    return "table" if usual and 2 * count >= len(rows) and not is_sentence else "words"


def _bytes(path: Path) -> bytes:
    budget, line_items = Budget(path.stat().st_size), 1 if path.name.lower().endswith(JSON_SUFFIXES) else 4
    with open_decompressed(path) as file:  # it is measured before any of it is kept
        while block := file.read(READ_BYTES):
            items = len(block) - len(block.translate(None, b",;|\t[{")) + line_items * block.count(b"\n")
            budget.spend(len(block) + ITEM_BYTES * items)
    with open_decompressed(path) as file:
        return b"".join(iter(lambda: file.read(READ_BYTES), b""))


def _encoding(data: bytes) -> str:
    from charset_normalizer import from_bytes

    if data.isascii() and b"\0" not in data:
        return "utf-8"
    matches = from_bytes(data, threshold=1.0, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    # Numbers and quotes score as disorder, but bytes are never valid UTF-8 beyond ASCII by chance.
    best = next((match for match in matches if match.encoding == "utf_8" and match.multi_byte_usage), matches.best())
    if best is None:
        raise UnsettledError(f"it is corrupt, or neither Unicode nor Western text. {_NAME_THE_ENCODING}")
    return codecs.lookup(best.encoding).name


def _decoded(data: bytes, spelling: Spelling) -> str:
    """With `\\n` for every line ending."""
    encoding = spelling.encoding or "utf-8"
    try:
        text = io.IncrementalNewlineDecoder(None, translate=True).decode(data.decode(encoding), final=True)
    except UnicodeError as error:
        raise UnsettledError(f"it is cut off or not {encoding} ({error}). {_NAME_THE_ENCODING}") from None
    text = text.replace("\ufeff", "").removesuffix("\x1a")  # marks of Windows tools, also where files were joined
    if "\0" in text:
        raise SourceError("it holds zero bytes, so it is corrupt or not text.")
    if not text or text.isspace():
        raise SourceError("the file is empty but for white space.")
    return text


def _json(text: str, is_lines: bool) -> Any:
    """One value, or a list of several that follow each other. JSON5 is allowed."""
    import pyjson5

    stream, values = io.StringIO(text), []
    while (gap := _BETWEEN_VALUES.match(text, stream.tell())) and stream.seek(gap.end()) < len(text):
        try:
            values.append(pyjson5.decode_io(stream, MAX_DEPTH, some=True))
        except pyjson5.Json5NestingTooDeep:
            check_depth(MAX_DEPTH + 1)
        except pyjson5.Json5DecoderException as error:
            line = text.count("\n", 0, stream.tell() - 1) + 1
            raise SourceError(f"line {line} is not valid JSON: the file is cut off or corrupt.") from error
    _check_keys_differ(text)
    is_log = is_lines and all(isinstance(value, dict) for value in values)
    return values[0] if len(values) == 1 and not is_log else values


def _check_keys_differ(text: str) -> None:
    """The parser keeps the last of two values under one key, and has no way to tell of the other."""
    open_objects: list[set[str]] = [set()]
    for found in _KEYS_AND_BRACES.finditer(text):
        word, colon, brace = found.groups()
        if brace == "{":
            open_objects.append(set())
        elif brace:
            open_objects.pop()
        elif colon:
            if (key := word[1:-1] if word[0] in "\"'" else word) in open_objects[-1]:
                line = text.count("\n", 0, found.start()) + 1
                raise SourceError(f"line {line} has the key {key[:60]!r} twice in one object. Rename or remove one.")
            open_objects[-1].add(key)


def _rows(text: str, delimiter: str) -> list[_Row]:
    """Those that are not blank."""
    if stated := _STATED_DELIMITER.match(text):
        text = text[stated.end() - 1 :]
    if text.count('"') % 2 and re.search(rf'(^|{re.escape(delimiter)}) *"[^"]*\Z', text, re.M):
        raise SourceError("a quote is never closed: the file is cut off or corrupt.")
    if delimiter == " ":
        text = re.sub(r"(?m)^# +| +$", lambda found: found[0].strip(), text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if row]
    filled = [(line, cells) for line, cells in rows if any(cells)]
    if len(filled) in (0, len(rows)) or not _may_all_be_nan([cells for _, cells in filled[1:]]):
        return filled
    lines, (first, _), (last, usual) = text.split("\n"), filled[0], filled[-1]
    empty = [line for line, cells in rows if not any(cells) and len(cells) == len(usual) and lines[line - 1].strip(" ")]
    empty = [line for line in empty if first < line < last]
    if empty and len(usual) > 1:  # in a single column, only pandas writes `""`
        raise SourceError(
            f"line {empty[0]} has only empty cells. pandas writes a step of NaN so, and a spreadsheet an empty row. "
            "Write nan into the cells of such lines if they are steps, and else remove them."
        )
    return sorted(filled + [(line, ["nan"]) for line in empty])


def _may_all_be_nan(rows: list[list[str]]) -> bool:
    """Whether a step may lack every value. It would still have its whole numbers, its text and its time."""
    cells = (cell for row in rows for cell in row if cell)
    if not all(is_number(cell) and not cell.lstrip("-").isdigit() for cell in cells):
        return False
    columns = (list(map(spelled_number, column)) for column in zip(*rows, strict=False))
    return not any(None not in own and len(own) > 2 and (np.diff(np.array(own)) > 0).all() for own in columns)


def _cells(rows: list[_Row], header_row: int) -> tuple[dict[str, list[str]], list[int]]:
    """Each column's cells, and the line that each row is on."""
    header, body = _split(rows, header_row)
    width = max(_filled_width(cells) for cells in [header, *(cells for _, cells in body)])
    _check_widths(body, len(header or body[0][1]), width)
    columns: dict[str, list[str]] = {}
    for index in range(width):
        cells = [row[index] if index < len(row) else "" for _, row in body]
        name = header[index] if index < len(header) else ""
        if name in columns:
            raise SourceError(f"the header has the column {name!r} twice. Rename one.")
        if name or any(cells):
            columns[name or f"column_{index}"] = cells
    return columns, [line for line, _ in body]


def _delimiter(text: str) -> str | None:
    """None for a single column."""
    from clevercsv import Sniffer

    lines = text[:_SAMPLE_LETTERS].strip().split("\n")[:_SAMPLE_ROWS]
    if len(lines) > 1 and not re.search(f"[{_DELIMITERS}]", lines[0]) and all(map(is_number, filter(None, lines[1:]))):
        return None  # under a header of one word, commas are decimal marks
    if all(re.fullmatch(r"[-+.\w ]*", line) for line in lines if line[:1] != "#") and " " in lines[-1].strip():
        return " "
    dialect = Sniffer().detect("\n".join(lines), delimiters=list(_DELIMITERS))
    return (dialect.delimiter or None) if dialect else None


def _filled_width(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith(("#", "//")) and not any(map(is_number, cells[1:]))


def _header_row(rows: list[_Row]) -> int:
    """Counted from 1 among the rows that are not blank, or 0 where there is no header."""
    plain = [cells for _, cells in rows if not _is_comment(cells)]
    filled = Counter(sum(map(bool, cells)) for cells in plain[-_SAMPLE_ROWS:]).most_common(1)
    least = min(filled[0][0], 1 + filled[0][0] // 2) if filled else 1
    wide = [index for index, (_, cells) in enumerate(rows) if sum(map(bool, cells)) >= least]
    if not wide or not plain:
        raise SourceError("it holds no table.")
    numeric = (i for i in wide if any(map(is_number, rows[i][1])) and not _is_comment(rows[i][1]))
    first_data = next(numeric, None)
    if first_data is None:  # all text
        above = [next(i for i in wide if not _is_comment(rows[i][1]))]
    else:
        above = [i for i in wide if i < first_data and _could_be_header(rows[i][1])]
        above = [i for i in above if not _is_comment(rows[i][1])] or above[-1:]
        if not above and _is_numbered_header(rows, first_data):
            above = [first_data]
    # Under the header may come a row of blanks and words, such as the first step's missing reward.
    return 1 + max(above, key=lambda i: (sum(map(bool, rows[i][1])), i if least == 1 else -i), default=-1)


def _split(rows: list[_Row], header_row: int) -> tuple[list[str], list[_Row]]:
    """The header, which is empty where there is none, and the data."""
    header = rows[header_row - 1][1] if 0 < header_row <= len(rows) else []
    body = [(line, cells) for line, cells in rows[header_row:] if cells != header]
    # Where rows have no numbers to tell them from comments, one such as `#ff0000,left` has the table's width.
    has_numbers = any(is_number(cell) for _, cells in body for cell in cells[1:])
    width = None if has_numbers or len(header) < 2 else len(header)
    body = [(line, cells) for line, cells in body if not _is_comment(cells) or _filled_width(cells) == width]
    if header and len(body) > 1 and _could_be_header(body[0][1]) and sum(map(is_number, body[1][1])) * 2 > len(header):
        body = body[1:] if _are_units(body[0][1], body[1][1]) else body
    while len(body) > 1 and _is_summary(body[-1][1], body[0][1]):
        body.pop()
    if not body:
        raise NoRowsError("it has a header and no rows.")
    if header:
        header = [header[0].lstrip("# "), *header[1:]]  # np.savetxt writes the header as a comment
    return header, body


def _could_be_header(cells: list[str]) -> bool:
    return not any(map(is_number, cells))


def _is_summary(cells: list[str], first: list[str]) -> bool:
    """A spreadsheet's last rows may sum up its columns, under a word that stands where the table has a number."""
    column = next(index for index, cell in enumerate(cells) if cell)
    return bool(_SUMMARY.fullmatch(cells[column])) and all(not c or is_number(c) for c in first[column : column + 1])


def _are_units(cells: list[str], below: list[str]) -> bool:
    """A first step may lack its numbers, but it has nothing such as `m/s` above them."""
    pairs = list(zip(cells, below, strict=False))
    has_words = any(is_number(number) and not is_missing(cell) for cell, number in pairs)
    return has_words or all(is_missing(cell) for cell in cells)


def _is_numbered_header(rows: list[_Row], index: int) -> bool:
    """A header such as `,0,1,reward` has a word, or pandas' blank corner, above a column of numbers."""
    below = [cells for _, cells in rows[index + 1 : index + 6]]
    return bool(below) and any(
        (re.match(r"[^\W\d]", cell) or (column == 0 and not cell and rows[index][1][1:2] == ["0"]))
        and not is_number(cell)
        and cell.casefold() not in ("none", "null", "na")
        and all(column < len(cells) and is_number(cells[column]) for cells in below)
        for column, cell in enumerate(rows[index][1])
    )


def _check_widths(body: list[_Row], expected: int, filled: int) -> None:
    for line, cells in body:
        if len(cells) < min(expected, filled) or _filled_width(cells) > expected:
            raise SourceError(
                f"line {line} has {len(cells)} cells where the table has {expected}: "
                "it is cut off, or a value holds the delimiter without quotes."
            )
