"""What a Loader asks of a sampler."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Indices
from rolloutstore.sampling.fields.reader import Arrays, derived_seed
from rolloutstore.sampling.mixture import Mixture
from rolloutstore.sampling.source import WindowSource


@dataclass(frozen=True)
class Settings:
    """A Loader's arguments that decide its batches."""

    batch_size: int
    seed: int
    rank: int
    world_size: int
    drop_last: bool
    even: bool

    @property
    def windows_a_step(self) -> int:
        """Of all ranks together."""
        return self.batch_size * self.world_size

    def key(self, purpose: str, *counters: int) -> int:
        return derived_seed(self.seed, purpose, *counters)

    def generator(self, purpose: str, *counters: int) -> np.random.Generator:
        """One of this rank's own."""
        return np.random.default_rng(self.key(purpose, self.rank, *counters))


class Draw(NamedTuple):
    """The windows of one or more batches, in order."""

    mixture: Mixture
    indices: Indices
    shape: tuple[int, ...]  # the leading axes of one batch
    batches: int = 1
    on_delivery: Callable[[], Arrays] | None = None  # of a single batch; returns arrays to add to it


class Schedule:
    """A sampler at work on a mixture. Its draws do not depend on how far ahead the Loader asks."""

    batches: int | None = None  # in an epoch, if that is known
    max_ahead: int | None = None  # how many batches past the one being delivered may be drawn

    def __init__(self, mixture: Mixture, settings: Settings) -> None:
        self.mixture, self.settings = mixture, settings

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        """The batch at this position, and as many of the next as it likes, up to `most` in all."""
        raise NotImplementedError

    def is_over(self, epoch: int, position: int) -> bool:
        batches = self.batches_in(epoch)
        return batches is not None and position >= batches

    def batches_in(self, epoch: int) -> int | None:
        return self.batches

    def real_in_last_batch(self, epoch: int) -> int:
        """How many windows of all ranks' last batches come before those that only even out the ranks. 0 if all do."""
        return 0

    def noise_key(self, epoch: int) -> Callable[..., int]:
        """Gives a seed for each purpose and place, for the random draws of fields."""
        return lambda purpose, *place: self.settings.key(purpose, self.settings.rank, epoch, *place)

    def seek(self, batches: int) -> tuple[int, int]:
        """The epoch and position after this many batches."""
        return divmod(batches, self.batches) if self.batches else (0, batches)

    def refreshed(self, mixture: Mixture, position: int) -> "Schedule":
        return self if mixture is self.mixture else type(self)(mixture, self.settings)

    def sources(self) -> list[WindowSource]:
        return self.mixture.sources

    def state(self, position: int) -> dict[str, Any]:
        """What the epoch and position do not say."""
        return {}

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        pass

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        """For a state of another world size. Returns the epoch and position after the same count of windows."""
        position = position * then.windows_a_step // self.settings.windows_a_step
        self.restore(state, position, same_data)
        # A rank would draw again at positions that it has passed, so an endless sampler gets new seeds.
        return epoch + (self.batches is None), position


class Sampler:
    """The base of the samplers. It is not meant for subclassing outside this package."""

    is_endless = False

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        raise NotImplementedError

    def arguments(self) -> str:
        """What a saved state has to agree with."""
        return repr(self)


def only_source(mixture: Mixture) -> WindowSource:
    if mixture.is_mix:
        raise ArgumentError("A Mix takes the samplers Shuffle, Sequential, Uniform and Prioritized. Use one of those.")
    return mixture.sources[0]


def check_distinct_episodes(windows: WindowSource, sampler: str) -> None:
    if windows.geometry.join:
        raise ArgumentError(f"{sampler} needs each window to lie in one episode. Make the windows with join=False.")
    if not np.diff(np.sort(windows.snapshot.ids)).all():
        raise ArgumentError(f"The view has an episode twice, and {sampler} tells them apart by id. List each once.")
