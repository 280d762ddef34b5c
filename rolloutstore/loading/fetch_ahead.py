"""Draws batches well before they are filled, so that a store that lies elsewhere has time to send their bytes."""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait

import numpy as np

from rolloutstore.sampling.fields.reader import Noise
from rolloutstore.sampling.schedule import Draw, Schedule
from rolloutstore.store.lazy_reader import Fetch

_LAST_SMALL_BURST, _MOST_DRAWS = 5, 256
_MOST_BYTES = 1 << 27
_CACHE_SHARE = 1 / 16  # what comes early must not push out what is in use
_EDGE_BYTES = 1 << 16  # about what a window fetches besides its own rows


class FetchAhead(Schedule):
    """Another schedule's draws, for one Prefetcher, which asks for them in order.

    They are drawn in growing bursts, and a burst is fetched as one, so that ranges of different batches are joined.
    """

    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.mixture, schedule.settings)
        self._schedule, self.batches, self.max_ahead = schedule, schedule.batches, schedule.max_ahead
        self._early: deque[Draw] = deque()
        self._fetches: list[Fetch] = []
        self._next = self._burst = 0  # the position after the early draws, and how many the last burst had
        self._fetched_for_batch = 0.0  # bytes, in the last burst
        sources = [windows for windows in schedule.sources() if windows.lazy_readers]
        self._readers = {reader for windows in sources for reader in windows.lazy_readers}
        room = min(windows.snapshot.files.room for windows in sources)
        self._budget = min(_MOST_BYTES, room * _CACHE_SHARE)
        self._is_tight = sum(reader.stored_bytes for reader in self._readers) > room / 2
        window = max(w.geometry.span * sum(reader.row_cost for reader in w.lazy_readers) for w in sources)
        self._batch_bytes = self.settings.batch_size * window

    def is_over(self, epoch: int, position: int) -> bool:
        return self._schedule.is_over(epoch, position)

    def noise_key(self, epoch: int) -> Callable[..., int]:
        return self._schedule.noise_key(epoch)

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        if self._is_tight:  # the Prefetcher fills several groups at once
            most = max(1, min(most, int(self._budget / 4 / self._batch_bytes)))
        if not self._early:
            is_first, self._next = not self._burst, position
            self._draw_burst(epoch, most, 1)
            if is_first:
                wait([fetch.future for fetch in self._fetches])  # the first batch has the line to itself
                return self._early.popleft()
        draw = self._early.popleft()
        has_room = not self._is_tight or self._batch_bytes <= self._budget
        is_due = has_room and self.max_ahead is None and len(self._early) <= self._burst // 2
        if is_due and not all(reader.is_fetched for reader in self._readers):
            # Under a buffer's shuffle, a run of batches that need nothing is followed by some that need everything.
            worst = self._batch_bytes + self.settings.batch_size * _EDGE_BYTES
            cost = most * (worst if self._is_tight else self._fetched_for_batch)
            # Small bursts start the epoch quickly, but each leaves holes that later take a request apiece.
            grown = self._burst**2 + 1 if self._burst < _LAST_SMALL_BURST else _MOST_DRAWS
            self._draw_burst(epoch, most, int(np.clip(self._budget / (cost + 1), 1, grown)))
        return draw

    def close(self) -> None:
        for fetch in self._fetches:
            fetch.future.cancel()

    def _draw_burst(self, epoch: int, most: int, count: int) -> None:
        settings, first, draws = self.settings, self._next, list[Draw]()
        while len(draws) < count and not self._schedule.is_over(epoch, self._next):
            draws.append(self._schedule.draw(epoch, self._next, most))
            self._next += draws[-1].batches
        if not draws:
            return
        # The noise is the Prefetcher's, so that the same goals are drawn.
        noise = Noise(self.noise_key(epoch), first * settings.batch_size * math.prod(draws[0].shape[1:]))
        fetches = draws[0].mixture.start_fetching(np.concatenate([draw.indices for draw in draws]), noise)
        self._early += draws
        self._fetches = [fetch for fetch in self._fetches if not fetch.future.done()] + fetches
        self._burst, self._fetched_for_batch = len(draws), sum(fetch.bytes for fetch in fetches) / (self._next - first)


def fetching_ahead(schedule: Schedule) -> FetchAhead | None:
    """None where every store is local."""
    return FetchAhead(schedule) if any(windows.lazy_readers for windows in schedule.sources()) else None
