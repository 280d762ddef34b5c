"""The recipe: a source's options, and the answer to every question that reading it raises. It prints as TOML."""

import codecs
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct, structs

from rolloutstore.errors import ArgumentError, PathNotFoundError
from rolloutstore.ingest.names import ROLES, usual_role, writable
from rolloutstore.ingest.options import Options, checked_options, one_of

Cells = Literal["number", "decimal_comma", "accounting", "flag", "list", "text"]
Holds = Literal["episodes", "steps", "columns"]
Axes = Literal["flat", "stacked", "time_major", "time_last"]
Mark = Literal[
    "ends", "starts", "goes_on", "step_type", "ids", "counter", "breaks",  # columns
    "offsets", "last_rows", "lengths", "seam", "jumps",
]  # fmt: skip
Unit = Literal["s", "ms", "us", "ns", "received", "none"]
NONE = "none"  # the answer that a question does not apply
_VERSION = 2
_HEAD = "# How rolloutstore reads a source. Edit it, and give it back with --recipe. docs/converting.md explains it.\n"
_ARCHIVES = ("*.zip", "*.tar", "*.tar.*", "*.tgz")


class Spelling(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """How a text file is written. None, here and in `Layout`, is a question that is still open."""

    text: Literal["json", "table", "words"] | None = None  # only where the suffix does not tell
    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = None
    cells: dict[str, Cells] = {}

    def __post_init__(self) -> None:
        if len(self.delimiter or "") > 1:
            raise ValueError(f"delimiter must be one character, not {self.delimiter!r}")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError as error:
            raise ValueError(str(error)) from None


class Layout(Spelling, frozen=True, kw_only=True):
    """Where the episodes are in the files of one part. docs/converting.md explains each key."""

    files: str | list[str] = "*"
    parts: dict[str, Spelling] = {}
    lists: dict[str, Holds] = {}
    keys: dict[str, Holds] = {}
    numbered_names: Literal["episodes", "columns"] | None = None
    fields: dict[str, str] | None = None
    times: dict[str, Unit] | None = None
    clock: str | None = None
    axes: Axes | None = None
    padding: str | None = None
    filled: str | None = None
    oldest: str | None = None
    lanes: str | None = None
    order: str | None = None
    marks: dict[str, Mark] | None = None
    every: int | None = None
    reset_rows: bool | None = None
    planned: list[str] | None = None
    paths: list[str] | None = None
    frame_numbers: str | None = None
    episode_numbers: str | None = None
    frames_by: Literal["number", "order"] | None = None


class Group(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Which files are read together. Each key is a template of paths, such as `ep{episode}/rgb/{step}.png`."""

    files: dict[str, str]  # with the name of its column or group of columns, or "" if its own keys are the names
    descriptions: list[str] = []  # those of `files` that hold per-episode values
    by_order: list[str] = []  # those of `files` whose i-th file goes with the i-th of the first template
    named_in_rows: list[str] = []  # files that a column of paths leads to
    tables_of_episodes: dict[str, str] = {}  # a file with a row for each episode, and the column that names it


@dataclass(frozen=True)
class Recipe:
    options: Options = field(default_factory=Options)
    formats: tuple[str, ...] | None = None  # the named formats to look for; None is all
    ignore: tuple[str, ...] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    groups: tuple[Group, ...] = ()
    layouts: tuple[Layout, ...] = ()

    def allows(self, format_name: str) -> bool:
        return self.formats is None or format_name in self.formats

    def ignores(self, name: str) -> bool:
        patterns = [own for own in self.ignore if own != "*.zip" or not name.endswith(".zarr.zip")]  # it is no archive
        return any(writable(name) == pattern or fnmatchcase(name, pattern) for pattern in patterns)

    def layout_of(self, name: str) -> Layout:
        """The layout that has this name, or else the first with a pattern that fits."""
        by_name, by_pattern = self._layouts_by_files
        found = by_name.get(writable(name))
        return found or next((layout for pattern, layout in by_pattern if fnmatchcase(name, pattern)), Layout())

    @cached_property
    def _layouts_by_files(self) -> tuple[dict[str, Layout], list[tuple[str, Layout]]]:
        by_name: dict[str, Layout] = {}
        for layout in self.layouts:
            names = [layout.files] if isinstance(layout.files, str) else layout.files
            by_name |= dict.fromkeys(names, structs.replace(layout, files="*"))
        by_pattern = [(name, layout) for name, layout in by_name.items() if "*" in name or "?" in name]
        return by_name, sorted(by_pattern, key=lambda pair: pair[0] == "*")

    def with_layouts(self, layouts: Mapping[str, Layout]) -> "Recipe":
        """`layouts` has one for each part. A suffix's usual layout gets a pattern, and the others list their parts."""
        by_suffix: dict[str, dict[str, bytes]] = defaultdict(dict)
        for name, layout in layouts.items():
            match = re.search(r"\.[A-Za-z]\w*$", name)
            by_suffix[match[0] if match else ""][writable(name)] = msgspec.msgpack.encode(layout)
        files: dict[bytes, list[str]] = defaultdict(list)
        for suffix, encoded in by_suffix.items():
            usual = Counter(encoded.values()).most_common(1)[0][0]
            files[usual].append(f"*{suffix}")
            for name, own in encoded.items():
                if own != usual:
                    files[own].append(name)
        found = [structs.replace(msgspec.msgpack.decode(own, type=Layout), files=names) for own, names in files.items()]
        return replace(self, layouts=tuple(found) or self.layouts)

    def with_options(self, passed: Mapping[str, Any]) -> "Recipe":
        """An option that is passed overrides the recipe, and reopens the questions that it bears on."""
        options = checked_options(self.options.to_json() | dict(passed))
        reopened = []
        if options.trim != self.options.trim:
            reopened += ["padding", "filled"]
        if options.boundaries != self.options.boundaries:
            reopened += ["axes", "padding", "filled", "marks", "every"]
        if options.clock != self.options.clock:
            reopened += ["clock"]
        is_regrouped = ("folder" in options.boundary_words) != ("folder" in self.options.boundary_words)
        layouts = tuple(structs.replace(layout, **dict.fromkeys(reopened)) for layout in self.layouts)
        return replace(self, options=options, layouts=layouts, groups=() if is_regrouped else self.groups)

    def document(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.to_json().items() if value is not None}
        formats = {} if self.formats is None else {"formats": list(self.formats)}
        tables = {"group": msgspec.to_builtins(self.groups), "layout": msgspec.to_builtins(self.layouts)}
        return {"version": _VERSION, **formats, **options, "ignore": self.ignore, "roles": dict(self.roles), **tables}

    def __str__(self) -> str:
        import tomli_w

        document = self.document()
        # Tables are written one at a time, or short ones would be folded into one line.
        tables = [
            f"\n[[{kind}]]\n" + re.sub(r"(?m)^\[", f"[{kind}.", tomli_w.dumps(table))
            for kind in ("group", "layout")
            for table in document.pop(kind)
        ]
        top = tomli_w.dumps({key: value for key, value in document.items() if value != {}})
        return writable(re.sub(r'\[\n    (".*"|\d+),\n\]', r"[\1]", "".join([_HEAD, top, *tables])))


def read_recipe(given: object) -> Recipe:
    """From the path of a TOML file, its text, or a report's `recipe`."""
    if not isinstance(given, Recipe | str | os.PathLike):
        raise ArgumentError(f"recipe must be the path of a TOML file, or a report's recipe, not {given!r:.60}.")
    is_text = isinstance(given, Recipe) or ("=" in str(given) and not os.path.exists(str(given)))
    try:
        text = str(given) if is_text else Path(str(given)).expanduser().read_text("utf-8-sig")
        return from_document(msgspec.toml.decode(text))
    except FileNotFoundError:
        raise PathNotFoundError(f"There is no recipe at {str(given)!r}. Write one with --save-recipe.") from None
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ArgumentError(f"The recipe{'' if is_text else f' {given}'}: {error}{_choices(error)}") from error


def _choices(error: Exception) -> str:
    """msgspec names a wrong value, but not the right ones."""
    kinds = {".axes": Axes, ".marks": Mark, ".cells": Cells, ".lists": Holds, ".keys": Holds, ".times": Unit}
    found = [get_args(kind) for key, kind in kinds.items() if key in str(error) and "enum" in str(error)]
    return f". Choose among {', '.join(found[0])}." if found else ""


class _Document(Struct):
    version: Literal[1, 2] = 2
    formats: str | tuple[str, ...] | None = None
    ignore: str | tuple[str, ...] = ()
    roles: dict[str, str] = {}
    rename: dict[str, str] = {}
    group: tuple[Group, ...] = ()
    layout: tuple[Layout, ...] = ()


def from_document(document: Mapping[str, Any]) -> Recipe:
    names = [each.name for each in fields(Options)]
    for key in document:
        one_of("each key", key, (*_Document.__struct_fields__, *names))
    parsed = msgspec.convert(document, _Document)
    unusual = {key: role for key, role in parsed.roles.items() if one_of(key, role, ROLES) != usual_role(key)}
    options: dict[str, Any] = {name: document[name] for name in names if name in document}
    options["rename"] = unusual | parsed.rename
    formats = (parsed.formats,) if isinstance(parsed.formats, str) else parsed.formats
    ignore = (parsed.ignore,) if isinstance(parsed.ignore, str) else parsed.ignore
    if parsed.version == 1 and formats is not None:
        # Version 1 listed only the formats that it had met. Archives and MATLAB files were among them, and these not.
        ignore += (() if "archive" in formats else _ARCHIVES) + (() if "matlab" in formats else ("*.mat",))
        formats += ("aloha", "dreamer", "mil", "robotwin", "world_models")
    layouts = parsed.layout
    if parsed.version == 1 and "time_major" in str(options.get("boundaries")):
        layouts = tuple(structs.replace(layout, lists={}) for layout in layouts)  # it called such steps "episodes"
    return Recipe(Options(**options), formats, ignore, parsed.roles, parsed.group, layouts)
