"""Writes reference.md from the docstrings and the commands' help: `make reference`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from rolloutstore.cli.main import COMMANDS, main
from rolloutstore.format.schema import Column
from rolloutstore.store.episode import EpisodeColumn
from rolloutstore.writing.open_episode import OpenEpisode

MODULES = ["rolloutstore", "rolloutstore.gym", "rolloutstore.compat", "rolloutstore.ingest.protocol"]
# What fields, samplers and columns offer to the rest of the package, and what only trainers call.
INTERNAL = {"bind", "changed_options", "prepare_rows", "rescales", "normalizer", "schedule", "order", "arguments"}
INTERNAL |= {"item", "in_array", "batch_sampler"}
RETURNED = {"store.schema[name]": Column, "episode[name]": EpisodeColumn, "writer.episode()": OpenEpisode}
PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

This page is generated from the docstrings and the commands' help. The [glossary](glossary.md) defines the terms.

The examples begin with `rs`, `np`, `torch` and `pc` (`pyarrow.compute`) imported, and with these names:

| Name | Is |
|---|---|
| `store` | `rs.open("car.rollouts")`: 12 episodes of 20 steps, with `obs`, `state`, `action`, `reward` and a `task` |
| `windows`, `loader`, `mix` | `rs.Windows(store, length=8)`, a Loader of them, and a Mix |
| `writer`, `pool` | a Writer of an empty store, and the Pool of its own example |
"""


def public_names() -> dict[str, Any]:
    modules = map(importlib.import_module, MODULES)
    return {name: getattr(module, name) for module in modules for name in module.__all__} | RETURNED


def public_members(kind: Any) -> dict[str, Any]:
    bases = [base for base in kind.__mro__[::-1] if "rolloutstore" in base.__module__] if inspect.isclass(kind) else []
    members = {name: value for base in bases for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("_")
        and name not in INTERNAL
        and (inspect.isroutine(value) or isinstance(value, property))
    }


def _signature(value: Any) -> str:
    """Without types, which the editor shows."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values() if p.name != "self"
    ]
    return str(inspect.Signature(parameters))


def _text(value: Any) -> str:
    """A docstring as Markdown: examples become code, and lines that begin with options a list."""
    prose, prompt, example = (inspect.getdoc(value) or "").partition(">>> ")
    prose = re.sub(r"^([a-z_]+(?:, [a-z_]+)*): ", r"- `\1`: ", prose.strip(), flags=re.MULTILINE)
    return f"{prose}\n\n```pycon\n{prompt}{example}\n```" if prompt else prose


def _entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if inspect.isclass(value) and issubclass(value, Exception):
        yield "Derives from " + " and ".join(f"`{base.__name__}`" for base in value.__bases__) + "."
    elif name not in (*RETURNED, "Store", "Episode", "Stats"):  # which users get, and do not make
        home = next(module for module in MODULES if name in importlib.import_module(module).__all__)
        yield f"`{'rs' if home == 'rolloutstore' else home}.{name}{_signature(value)}`"
    yield _text(value)
    for key, member in public_members(value).items():
        yield f"#### {name}.{key}"
        if inspect.isfunction(member):
            yield f"`{key}{_signature(member)}`"
        yield _text(member)


def _command(name: str) -> Iterator[str]:
    parent = click.Context(main, info_name="rolloutstore", terminal_width=100, **main.context_settings)
    command = main.get_command(parent, name)
    yield f"### rolloutstore {name}"
    yield f"```text\n{command.get_help(click.Context(command, parent, name))}\n```"


def reference() -> str:
    names = public_names()
    errors = [name for name, value in names.items() if inspect.isclass(value) and issubclass(value, Exception)]
    functions = [name for name, value in names.items() if not inspect.isclass(value)]
    sections = {
        "Functions": functions,
        "Classes": [name for name in names if name not in errors + functions],
        "Errors": errors,
    }
    parts, contents = [], ["| Section | Names |", "|---|---|"]
    for title, listed in {**sections, "Commands": [f"rolloutstore {name}" for name in COMMANDS]}.items():
        anchors = (re.sub(r"[^\w -]", "", name).replace(" ", "-").lower() for name in listed)
        contents.append(f"| {title} | {', '.join(map('[`{}`](#{})'.format, listed, anchors))} |")
        parts.append(f"## {title}")
        for name in listed:
            parts += _entry(name, names[name]) if name in names else _command(name.split()[1])
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
