"""Short digests of what a Loader reads, so that a saved state is not applied to something else."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from rolloutstore.sampling.windows import Windows
from rolloutstore.store.casting import numeric_dtype


def store_ids(sources: Sequence[Windows]) -> list[str]:
    return [windows.store._snapshot.manifest.uuid for windows in sources]


def episodes_digest(sources: Sequence[Windows]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for windows in sources:
        index, added = windows.store._index, windows.store._snapshot.manifest.schema.added
        read = [*(name for reader in windows._readers for name in reader.columns), windows._geometry.start_at or ""]
        digest.update(repr([added.get(name) for name in read]).encode())
        digest.update(np.stack([index.ids, index.lengths, windows._placement.counts]).astype("<i8").tobytes())
    return digest.hexdigest()


def arguments_of(windows: Windows) -> dict[str, str]:
    fields = {name: _describe(field) for name, field in sorted(windows._fields.items())}
    return {**{name: repr(value) for name, value in vars(windows._geometry).items()}, "fields": repr(fields)}


def _describe(field: Any) -> str:
    """Options at their default are left out, so that adding an option later keeps old states valid."""
    options = []
    for option in dataclasses.fields(field):
        value = getattr(field, option.name)
        if option.name == "normalize":
            value = value and "..."  # the last bits of statistics differ between machines
        elif option.name == "dtype" and value is not None:
            value = numeric_dtype(value).name
        if value != option.default:
            options.append(f"{option.name}={value}")
    return f"{type(field).__name__}({', '.join(options)})"
