"""The recipe: a source's options, and an answer to every question that reading it raises. It prints as TOML."""

import codecs
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from rolloutstore.errors import ArgumentError, PathNotFoundError
from rolloutstore.ingest.names import ROLES, usual_role
from rolloutstore.ingest.options import Options, checked_options, one_of

Question = tuple[str, ...]  # its place in the TOML, such as ("cells", "reward")
Answers = Mapping[Question, Any]

MARKS = (
    "ends",
    "starts",
    "goes_on",
    "step_type",
    "ids",
    "counter",
    "breaks",
    "offsets",
    "last_rows",
    "lengths",
    "seam",
)
# Each question's choices, or the type of its answer.
ABOUT_TEXT: dict[str, Any] = {
    "encoding": str,
    "delimiter": str,
    "header": int,
    "cells": ("number", "decimal_comma", "flag", "list", "text"),
}
_QUESTIONS: dict[str, Any] = ABOUT_TEXT | {
    "lists": ("episodes", "steps", "columns"),
    "numbered_names": ("episodes", "columns"),
    "fields": ROLES,
    "axes": ("flat", "stacked", "time_major", "time_last"),
    "padding": str,
    "filled": str,
    "oldest": str,
    "lanes": str,
    "marks": MARKS,
    "reset_rows": bool,
    "frames_by": ("number", "order"),
}
_ONE_TABLE = ("marks", "fields")  # answered as a whole
_FOR_EACH_NAME = ("cells", "lists")
_VERSION = 1
_HEAD = "# How rolloutstore reads a source. Edit it, and give it back with --recipe. docs/converting.md explains it.\n"


@dataclass(frozen=True)
class Section:
    files: tuple[str, ...]  # names and glob patterns
    answers: Answers


@dataclass(frozen=True)
class Recipe:
    options: Options = field(default_factory=Options)
    formats: tuple[str, ...] | None = None  # the named formats to look for; None is all
    ignore: tuple[str, ...] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    sections: tuple[Section, ...] = ()

    def allows(self, name: str) -> bool:
        return self.formats is None or name in self.formats

    def ignores(self, name: str) -> bool:
        return name in self.ignore or any(fnmatchcase(name, pattern) for pattern in self.ignore)

    def answers(self, name: str) -> Answers:
        position = self.section_of(name)
        return {} if position is None else self.sections[position].answers

    def section_of(self, name: str) -> int | None:
        """The section that has this name, else the first with a pattern that fits."""
        names, patterns = self._index
        name = writable(name)
        return names.get(name, next((at for pattern, at in patterns if fnmatchcase(name, pattern)), None))

    @cached_property
    def _index(self) -> tuple[dict[str, int], list[tuple[str, int]]]:
        names = {name: at for at, section in enumerate(self.sections) for name in section.files}
        patterns = [(name, at) for name, at in names.items() if "*" in name or "?" in name]
        return names, sorted(patterns, key=lambda pair: pair[0] == "*")

    def document(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.to_json().items() if value is not None}
        formats = {} if self.formats is None else {"formats": list(self.formats)}
        layouts = [{"files": list(section.files), **_nested(section.answers)} for section in self.sections]
        rest = {"ignore": list(self.ignore), "roles": dict(self.roles), "layout": layouts}
        return {"version": _VERSION, **formats, **options, **rest}

    def __str__(self) -> str:
        import tomli_w

        document = self.document()
        layouts = document.pop("layout")
        # One at a time, or short ones would be folded into inline tables.
        texts = [re.sub(r"(?m)^\[", "[layout.", tomli_w.dumps(layout)) for layout in layouts]
        shown = {key: value for key, value in document.items() if value != {}}
        text = _HEAD + "\n[[layout]]\n".join([tomli_w.dumps(shown), *texts])
        return re.sub(r'\[\n    (".*"|\d+),\n\]', r"[\1]", text)


def writable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def _nested(answers: Answers) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for question, answer in answers.items():
        node = tree
        for key in question[:-1]:
            node = node.setdefault(key, {})
        node[question[-1]] = answer
    return tree


def read_recipe(given: object) -> Recipe:
    """From a TOML file, or a report's `recipe`."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    if not isinstance(given, Recipe | str | os.PathLike):
        raise ArgumentError(f"recipe must be the path of a TOML file, or a report's recipe, not {given!r:.60}.")
    try:
        is_text = isinstance(given, Recipe) or "\n" in str(given)
        text = str(given) if is_text else Path(str(given)).expanduser().read_text("utf-8-sig")
        recipe = from_document(tomllib.loads(text))
        return replace(recipe, options=checked_options(recipe.options.to_json()))
    except FileNotFoundError as error:
        if isinstance(error, PathNotFoundError):
            raise
        raise PathNotFoundError(f"There is no recipe at {str(given)!r}. Write one with --save-recipe.") from None
    except (OSError, ValueError) as error:
        raise ArgumentError(f"The recipe{'' if isinstance(given, Recipe) else f' {given!s:.200}'}: {error}") from error


def from_document(document: Mapping[str, Any]) -> Recipe:
    names = [each.name for each in fields(Options)]
    for key in document:
        one_of("each key", key, ("version", "formats", "ignore", "roles", "layout", *names))
    one_of("version", document.get("version", _VERSION), (_VERSION,))
    given = {name: document[name] for name in names if name in document}
    roles = _typed("roles", document.get("roles", {}), dict)
    unusual = {key: one_of(f"roles.{key}", role, ROLES) for key, role in roles.items() if role != usual_role(key)}
    given["rename"] = unusual | _typed("rename", given.get("rename", {}), dict)
    sections = []
    for layout in _typed("layout", document.get("layout", []), list):
        asked = dict(_typed("layout", layout, dict))
        sections.append(Section(_texts("files", asked.pop("files", "*")), _answers(asked, _QUESTIONS)))
    formats = _texts("formats", document["formats"]) if "formats" in document else None
    return Recipe(Options(**given), formats, _texts("ignore", document.get("ignore", [])), roles, tuple(sections))


def _answers(table: Mapping[str, Any], questions: Mapping[str, Any]) -> dict[Question, Any]:
    answers: dict[Question, Any] = {}
    for key, value in table.items():
        if key == "parts":
            for part, inner in _typed(key, value, dict).items():
                answers |= {(key, part, *q): a for q, a in _answers(_typed(part, inner, dict), ABOUT_TEXT).items()}
            continue
        kind = questions[one_of("each key of a layout", key, tuple(questions))]
        if key in _ONE_TABLE + _FOR_EACH_NAME:
            each = {name: one_of(f"{key}.{name}", answer, kind) for name, answer in _typed(key, value, dict).items()}
            answers |= {(key,): each} if key in _ONE_TABLE else {(key, name): each[name] for name in each}
        else:
            answers[key,] = one_of(key, value, kind) if isinstance(kind, tuple) else _typed(key, value, kind)
    if len(answers.get(("delimiter",), "")) > 1:
        raise ArgumentError(f"delimiter must be one character, not {answers['delimiter',]!r}.")
    try:
        codecs.lookup(answers.get(("encoding",), "utf-8"))
    except LookupError as error:
        raise ArgumentError(f"{error}.") from None
    return answers


def _typed(key: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ArgumentError(f"{key} must be of type {kind.__name__}, not {value!r:.60}.")
    return value


def _texts(key: str, value: Any) -> tuple[str, ...]:
    return tuple(_typed(key, text, str) for text in (value if isinstance(value, list) else [value]))
