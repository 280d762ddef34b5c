"""Compressed, crash-safe rollout datasets that read into torch at memory-map speed.

Names load on first use, so importing the package, converting and writing do not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from rolloutstore.errors import (
    ArgumentError,
    CastError,
    CorruptStoreError,
    MissingExtraError,
    OutOfRangeError,
    PathExistsError,
    PathNotFoundError,
    RolloutStoreError,
    RolloutStoreWarning,
    SchemaError,
    SourceError,
    StaleStoreError,
    StorageError,
    UnknownColumnError,
    UnknownEpisodeError,
    UnsupportedFormatError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from rolloutstore.ingest.convert import convert
    from rolloutstore.sampling.fields import Field, Latent, Next, NStep
    from rolloutstore.sampling.lanes import Lanes
    from rolloutstore.sampling.prioritized import Prioritized
    from rolloutstore.sampling.samplers import Sequential, Shuffle, Uniform
    from rolloutstore.sampling.tasks import Tasks
    from rolloutstore.sampling.windows import Windows
    from rolloutstore.store.copying import merge
    from rolloutstore.store.episode import Episode
    from rolloutstore.store.exporting import export
    from rolloutstore.store.stats import Normalizer, Stats
    from rolloutstore.store.store import Store, wait_for
    from rolloutstore.store.store import open_store as open
    from rolloutstore.store.writer import Writer
    from rolloutstore.training.loader import Loader
    from rolloutstore.training.pool import Pool

__version__ = "0.1.0"

_MODULES = {
    "Episode": "store.episode",
    "Field": "sampling.fields",
    "Lanes": "sampling.lanes",
    "Latent": "sampling.fields",
    "Loader": "training.loader",
    "NStep": "sampling.fields",
    "Next": "sampling.fields",
    "Normalizer": "store.stats",
    "Pool": "training.pool",
    "Prioritized": "sampling.prioritized",
    "Sequential": "sampling.samplers",
    "Shuffle": "sampling.samplers",
    "Stats": "store.stats",
    "Store": "store.store",
    "Tasks": "sampling.tasks",
    "Uniform": "sampling.samplers",
    "Windows": "sampling.windows",
    "Writer": "store.writer",
    "convert": "ingest.convert",
    "export": "store.exporting",
    "merge": "store.copying",
    "open": "store.store",
    "wait_for": "store.store",
}

__all__ = [
    "ArgumentError",
    "CastError",
    "CorruptStoreError",
    "Episode",
    "Field",
    "Lanes",
    "Latent",
    "Loader",
    "MissingExtraError",
    "NStep",
    "Next",
    "Normalizer",
    "OutOfRangeError",
    "PathExistsError",
    "PathNotFoundError",
    "Pool",
    "Prioritized",
    "RolloutStoreError",
    "RolloutStoreWarning",
    "SchemaError",
    "Sequential",
    "Shuffle",
    "SourceError",
    "StaleStoreError",
    "Stats",
    "StorageError",
    "Store",
    "Tasks",
    "Uniform",
    "UnknownColumnError",
    "UnknownEpisodeError",
    "UnsupportedFormatError",
    "WaitTimeoutError",
    "Windows",
    "Writer",
    "convert",
    "export",
    "merge",
    "open",
    "wait_for",
]

if not TYPE_CHECKING:  # or type checkers would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rolloutstore' has no attribute {name!r}")
        module = importlib.import_module(f"rolloutstore.{_MODULES[name]}")
        globals()[name] = getattr(module, "open_store" if name == "open" else name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
