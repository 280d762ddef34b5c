"""Every public name, with the members of its classes."""

import importlib
import inspect

from rolloutstore.format.schema import Column
from rolloutstore.store.episode import LazyRows
from rolloutstore.writing.open_episode import OpenEpisode

MODULES = ["rolloutstore", "rolloutstore.gym"]
# What fields, samplers and columns offer to the rest of the package, and what only trainers call.
INTERNAL = {"bind", "changed_options", "prepare_rows", "rescales", "normalizer", "schedule", "order", "arguments"}
INTERNAL |= {"item", "in_array", "batch_sampler"}
RETURNED = {"store.schema[name]": Column, "episode[name]": LazyRows, "writer.episode()": OpenEpisode}


def public_names():
    modules = map(importlib.import_module, MODULES)
    return {name: getattr(module, name) for module in modules for name in module.__all__} | RETURNED


def public_members(kind):
    bases = [base for base in kind.__mro__[::-1] if "rolloutstore" in base.__module__] if inspect.isclass(kind) else []
    members = {name: value for base in bases for name, value in vars(base).items()}
    return {
        name: value
        for name, value in members.items()
        if not name.startswith("_")
        and name not in INTERNAL
        and (inspect.isroutine(value) or isinstance(value, property))
    }
