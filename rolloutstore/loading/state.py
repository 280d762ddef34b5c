"""What a saved state says of its Loader, so that it is not applied to something else."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.format.casting import numeric_dtype
from rolloutstore.sampling.fields.reader import AnyField
from rolloutstore.sampling.mixture import Mixture
from rolloutstore.sampling.schedule import Sampler, Schedule, Settings
from rolloutstore.sampling.source import WindowSource

_VERSION = 2
_SUMMARY_NUMBERS = 64


def identity(schedule: Schedule, sampler: Sampler) -> dict[str, Any]:
    settings = {name: repr(value) for name, value in vars(schedule.settings).items() if name != "rank"}
    return {
        "version": _VERSION,
        "stores": [windows.snapshot.uuid for windows in schedule.sources()],
        "episodes": _episodes_digest(schedule.sources()),
        "arguments": {**settings, "sampler": sampler.arguments(), **_arguments_of(schedule.mixture)},
        "normalizers": [_normalizers_of(windows) for windows in schedule.sources()],
    }


def check_state(state: Mapping[str, Any], own: Mapping[str, Any], strict: bool) -> bool:
    """Against the Loader's own identity. Returns whether the episodes are the same."""
    if not isinstance(state, Mapping) or state.get("version") not in (1, _VERSION) or "arguments" not in state:
        raise ArgumentError("This is not the state of a Loader. Pass what loader.state_dict() returned.")
    has_other_ranks = state["arguments"].get("world_size") != own["arguments"]["world_size"]
    if has_other_ranks and strict:
        raise ArgumentError(
            f"The state is of a Loader with world_size={state['arguments'].get('world_size')}, and this one has "
            f"world_size={own['arguments']['world_size']}. Pass strict=False to go on after the same count of windows."
        )
    for name, value in own["arguments"].items():
        saved = state["arguments"].get(name)
        # In states of version 1, `terminated` could be left out where it now has to be given.
        if state["version"] == 1 and "terminated=" not in str(saved):
            value = re.sub(r", terminated=[^,)]*|terminated=[^,)]*(, )?", "", value)
        if saved != value and not (has_other_ranks and name in ("world_size", "batch_size")):
            raise ArgumentError(
                f"The state is of a Loader with {name}={saved}, and this one has {name}={value}. "
                "Use the same arguments, or start afresh."
            )
    for saved, now in zip(state.get("normalizers", ()), own["normalizers"], strict=False):
        for name in (name for name in now if not _is_same_normalizer(saved[name], now[name])):
            raise ArgumentError(
                f"The state is of a Loader that normalises {name!r} otherwise. Save the Normalizer or Stats in the "
                "checkpoint and use that again, or start afresh."
            )
    if list(state["stores"]) != own["stores"]:
        raise ArgumentError("The state is from other data: another store. Open the same one, or start afresh.")
    if strict and state["episodes"] != own["episodes"]:
        raise ArgumentError(
            "The state is from other data: the store's episodes or columns differ. Use the same view, or pass "
            "strict=False if it was written to or edited since."
        )
    return bool(state["episodes"] == own["episodes"])


def settings_then(state: Mapping[str, Any], settings: Settings) -> Settings:
    arguments = state["arguments"]
    return replace(settings, world_size=int(arguments["world_size"]), batch_size=int(arguments["batch_size"]))


def _normalizers_of(windows: WindowSource) -> dict[str, list[list[float]]]:
    """For each field, some means of its centers, of its spreads, and its clip. A digest would miss no rounding."""
    found = {}
    for name, field in windows.fields.items():
        if (normalizer := getattr(field, "normalizer", None)) is not None:
            arrays = np.broadcast_arrays(normalizer.center, normalizer.spread)
            pieces = (np.array_split(array.ravel(), min(array.size, _SUMMARY_NUMBERS)) for array in arrays)
            found[name] = [*([float(piece.mean()) for piece in each] for each in pieces), list(normalizer.clip or ())]
    return found


def _is_same_normalizer(saved: list[list[float]], now: list[list[float]]) -> bool:
    """But for the last bits, in which statistics differ between machines."""
    if saved[2] != now[2] or len(saved[0]) != len(now[0]):
        return False
    return bool((np.abs(np.subtract(saved[:2], now[:2])) <= 1e-6 * np.abs(now[1]) + 1e-12 * np.abs(now[0])).all())


def _episodes_digest(sources: Sequence[WindowSource]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for windows in sources:
        snapshot = windows.snapshot
        read = [*(name for reader in windows.readers for name in reader.columns), windows.geometry.start_at or ""]
        digest.update(repr([snapshot.column(name).revision if name else None for name in read]).encode())
        if snapshot.schema.edited:  # also of what only a sampler or a filter reads
            digest.update(repr(sorted(snapshot.schema.edited.items())).encode())
        digest.update(
            np.concatenate([snapshot.ids, snapshot.lengths, windows.placement.counts]).astype("<i8").tobytes()
        )
    return digest.hexdigest()


def _arguments_of(mixture: Mixture) -> dict[str, str]:
    if not mixture.is_mix:
        return _arguments_of_source(mixture.sources[0])
    shares = mixture.given_shares
    weights = "each once" if mixture.is_once else None if shares is None else np.round(shares, 12).tolist()
    each = {
        f"{key} of {name!r}": value
        for name, source in zip(mixture.names, mixture.sources, strict=True)
        for key, value in _arguments_of_source(source).items()
    }
    return {"sources": repr(mixture.names), "weights": repr(weights), **each}


def _arguments_of_source(windows: WindowSource) -> dict[str, str]:
    fields = {name: _describe(field) for name, field in sorted(windows.fields.items())}
    return {**{name: repr(value) for name, value in vars(windows.geometry).items()}, "fields": repr(fields)}


def _describe(field: AnyField) -> str:
    """Options at their default are left out, so that adding an option later keeps old states valid."""
    options = dict(field.changed_options())
    if "normalize" in options:
        options["normalize"] = "..."  # it is compared by itself
    if "dtype" in options:
        options["dtype"] = numeric_dtype(options["dtype"]).name
    return f"{type(field).__name__}({', '.join(f'{name}={value}' for name, value in options.items())})"
