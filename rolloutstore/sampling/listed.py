"""Any iterable of window indices as a sampler."""

import operator
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from rolloutstore.errors import ArgumentError
from rolloutstore.sampling.fields.reader import Arrays
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings
from rolloutstore.sampling.windows import Windows
from rolloutstore.store.episode import as_positions


@dataclass(frozen=True, eq=False)
class Listed(Sampler):
    indices: Iterable[Any]

    def _schedule(self, windows: Windows, settings: Settings) -> Schedule:
        return _Listed(windows, settings, self.indices)

    def _arguments(self) -> str:
        return "indices"


class _Listed(Schedule):
    """Keeps the batches that are read but not delivered, since a second iteration may give another order."""

    def __init__(self, windows: Windows, settings: Settings, indices: Iterable[Any]) -> None:
        super().__init__(windows, settings)
        self._indices, self._epoch, self._waiting = indices, -1, dict[int, list[Any]]()
        self._next = 0  # the batch that the iterator gives next
        self._measure()

    def _measure(self) -> None:
        if isinstance(self._indices, Sized):
            size = self.settings.batch_size
            self.batches = (len(self._indices) + (0 if self.settings.drop_last else size - 1)) // size

    def _batch(self, epoch: int, position: int) -> list[Any]:
        size = self.settings.batch_size
        if epoch != self._epoch or (position not in self._waiting and position != self._next):
            if self._epoch >= 0 and isinstance(self._indices, Iterator):
                raise ArgumentError(
                    "The sampler is a one-shot iterator, so it cannot start again. Pass a list or a torch Sampler."
                )
            if hasattr(self._indices, "set_epoch"):
                self._indices.set_epoch(epoch)
            self._iterator = islice(self._indices, position * size, None)
            self._epoch, self._next, self._waiting = epoch, position, {}
            self._measure()
        if position not in self._waiting:
            self._waiting[position], self._next = list(islice(self._iterator, size)), position + 1
        return self._waiting[position]

    def is_over(self, epoch: int, position: int) -> bool:
        return len(self._batch(epoch, position)) < (self.settings.batch_size if self.settings.drop_last else 1)

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        given = self._batch(epoch, position)
        if isinstance(given[0].tolist() if hasattr(given[0], "tolist") else given[0], bool):
            raise ArgumentError("A sampler must give window indices, not a mask. Pass np.flatnonzero(mask).")
        try:
            listed = list(map(operator.index, given))
        except TypeError as error:
            raise ArgumentError(f"A sampler must give single window indices, not batches or floats: {error}.") from None
        indices = as_positions(listed, len(self.windows), "window")
        return Draw([(self.windows, indices)], indices.shape, 1, partial(self._forget, position))

    def _forget(self, position: int) -> Arrays:
        self._waiting.pop(position, None)
        return {}

    def seek(self, batches: int) -> tuple[int, int]:
        self.restore({}, batches, True)
        if batches and self.batches is None and self.is_over(0, batches - 1):
            raise ArgumentError("The sampler has no length, so seek cannot count its epochs. Use load_state_dict.")
        return super().seek(batches)

    def refreshed(self, windows: Windows, position: int) -> Schedule:
        self.windows = windows
        return self

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        if position and isinstance(self._indices, Iterator):
            raise ArgumentError(
                "The sampler is a one-shot iterator, so it cannot resume. Pass a list or a torch Sampler."
            )

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        position = position * then.batch_size // self.settings.batch_size  # indices are never sharded
        self.restore(state, position, same_data)
        return epoch, position

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epoch": -1, "_iterator": None}  # a generator cannot be copied
