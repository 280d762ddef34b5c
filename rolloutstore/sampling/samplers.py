"""The samplers that treat all windows alike. Each is a pure function of seed, epoch and position."""

from dataclasses import dataclass

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.kernel.draw import permute
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.schedule import Draw, Run, Sampler, Schedule
from rolloutstore.sampling.windows import Windows


@dataclass(frozen=True)
class Sequential(Sampler):
    """Every window once an epoch, in order."""

    def _schedule(self, windows: Windows, run: Run) -> Schedule:
        return _InOrder(windows, run)


@dataclass(frozen=True)
class Shuffle(Sampler):
    """Every window once an epoch, in a new order each time, with no memory per window."""

    def _schedule(self, windows: Windows, run: Run) -> Schedule:
        return _Shuffled(windows, run)


@dataclass(frozen=True)
class Uniform(Sampler):
    """Windows drawn endlessly, with replacement."""

    def _schedule(self, windows: Windows, run: Run) -> Schedule:
        return _WithReplacement(windows, run)


class _InOrder(Schedule):
    """Ranks take turns along one order. To keep them even, it wraps around to its start."""

    def __init__(self, windows: Windows, run: Run) -> None:
        super().__init__(windows, run)
        share = len(range(run.rank, len(windows), run.world_size))
        if run.even:
            share = len(windows) // run.world_size if run.drop_last else -(-len(windows) // run.world_size)
        self._share = share - share % run.batch_size if run.drop_last else share
        if run.drop_last and not self._share:
            raise ArgumentError(
                f"{len(windows)} windows do not fill one batch of {run.batch_size} on each of {run.world_size} ranks. "
                "Use a smaller batch_size, or drop_last=False."
            )
        self.batches, self.full_batches = -(-self._share // run.batch_size), self._share // run.batch_size

    def draw(self, epoch: int, position: int, count: int) -> Draw:
        run = self.run
        first, last = position * run.batch_size, min((position + count) * run.batch_size, self._share)
        places = np.arange(first * run.world_size + run.rank, last * run.world_size, run.world_size)
        if places[-1] >= len(self.windows):
            places %= len(self.windows)
        return Draw([(self.windows, self._order(places, epoch))], (len(places) // count,))

    def _order(self, places: Indices, epoch: int) -> Indices:
        return places


class _Shuffled(_InOrder):
    def _order(self, places: Indices, epoch: int) -> Indices:
        return permute(places, len(self.windows), self.run.key("shuffle", epoch))


class _WithReplacement(Schedule):
    def draw(self, epoch: int, position: int, count: int) -> Draw:
        run = self.run
        bits = np.random.PCG64(run.key("uniform", run.rank, epoch)).advance(position * run.batch_size)
        indices = bits.random_raw(count * run.batch_size) % np.uint64(len(self.windows))
        return Draw([(self.windows, indices.view(np.int64))], (run.batch_size,))
