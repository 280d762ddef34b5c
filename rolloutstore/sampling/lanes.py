"""Consecutive slices of a few long streams, for recurrent states that carry over between batches."""

from dataclasses import dataclass, replace

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.kernel.draw import permute
from rolloutstore.sampling.mixture import Mixture
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings, only_source
from rolloutstore.sampling.source import WindowSource


@dataclass(frozen=True)
class Lanes(Sampler):
    """Each epoch shuffles and joins the episodes, and cuts them into `batch_size` lanes on each rank.

    A batch continues the last, `length` steps on. The windows are read as with `join=True`, whatever their
    stride. Steps that do not fill a last batch are left out of that epoch.

    >>> loader = rs.Loader(windows, 4, sampler=rs.Lanes())
    """

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        return _LaneSchedule(mixture, settings)


class _LaneSchedule(Schedule):
    batches: int

    def __init__(self, mixture: Mixture, settings: Settings) -> None:
        super().__init__(mixture, settings)
        self._source = windows = only_source(mixture)
        geometry = windows.geometry
        if geometry.length is None or geometry.pad is not False or geometry.starts or geometry.start_at is not None:
            raise ArgumentError(
                "Lanes decides where windows start. Give them a length, and no pad, starts or start_at."
            )
        self._length, self._geometry = geometry.length, replace(geometry, join=True, stride=1)
        self._stream = (0, self._shuffled(0))
        lanes, starts = settings.batch_size * settings.world_size, len(self._stream[1].sources[0])
        self.batches = (starts - 1 + self._length) // self._length // lanes
        if not self.batches:
            raise ArgumentError(
                f"{windows.store.num_steps} steps do not fill {lanes} lanes with a window of {geometry.span} each. "
                "Use a smaller batch_size or length."
            )
        self._lane_starts = (
            (settings.rank * settings.batch_size + np.arange(settings.batch_size)) * self.batches * self._length
        )

    def _shuffled(self, epoch: int) -> Mixture:
        store = self._source.store
        order = permute(np.arange(len(store)), len(store), self.settings.key("lanes", epoch))
        return Mixture([WindowSource(store[order], self._geometry, self._source.fields)])

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        if self._stream[0] != epoch:
            self._stream = (epoch, self._shuffled(epoch))
        count = min(most, self.batches - position)
        indices = self._lane_starts + np.arange(position, position + count)[:, None] * self._length
        return Draw(self._stream[1], indices.reshape(-1), (self.settings.batch_size,), count)
