"""The samplers that treat all windows alike. Each is a pure function of seed, epoch and position."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.errors import ArgumentError
from rolloutstore.kernel.draw import permute
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.blocks import Blocks, blocks_within
from rolloutstore.sampling.mix import WINDOW_BITS, Mix
from rolloutstore.sampling.placement import UNBOUNDED
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings
from rolloutstore.sampling.windows import Windows
from rolloutstore.store.arguments import number_between

_COUNTED_ROWS = 1 << 20  # at once, when a Mix seeks


class _Order:
    """Gives each place of an epoch a window. This one keeps them in order."""

    blocks: Blocks | None = None

    def __init__(self, windows: Windows, settings: Settings) -> None:
        self._count, self._settings = len(windows), settings

    def at(self, places: range, epoch: int, ranks: int | None = None) -> Indices:
        """Places past the last window wrap around. `ranks` began the epoch, if that is not the present number."""
        indices = np.arange(places.start, places.stop, places.step)
        return indices if places.stop <= self._count else indices % self._count


class _Shuffled(_Order):
    def at(self, places: range, epoch: int, ranks: int | None = None) -> Indices:
        settings, indices = self._settings, super().at(places, epoch)
        if self.blocks is None:
            return permute(indices, self._count, settings.key("shuffle", epoch))
        return self.blocks.order(
            indices, self._count, ranks or settings.world_size, lambda *purpose: settings.key(*purpose, epoch)
        )


class _WithReplacement(_Order):
    def at(self, places: range, epoch: int, ranks: int | None = None) -> Indices:
        key = self._settings.key("uniform", self._settings.rank, epoch)
        bits = np.random.PCG64(key).advance(places.start // places.step)
        return (bits.random_raw(len(places)) % np.uint64(self._count)).view(np.int64)


class Ordering(Sampler):
    def _order(self, windows: Windows, settings: Settings, share: float = 1) -> _Order:
        """`share` is that of a Mix's rows."""
        return _Order(windows, settings)

    def _schedule(self, windows: Windows, settings: Settings) -> Schedule:
        return _InOrder(windows, settings, self)

    def _mix_schedule(self, mix: Mix, settings: Settings) -> Schedule:
        return _Mixed(mix, settings, self)


@dataclass(frozen=True)
class Sequential(Ordering):
    """Every window once an epoch, in order. `Latent` and `Goal` draw the same in every pass, as validation needs."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Shuffle(Ordering):
    """Every window once an epoch, in a new order each time, with no memory per window.

    With `buffer_bytes`, each rank shuffles within one set of blocks after another, of about that stored size.
    """

    buffer_bytes: float | None = None

    def __post_init__(self) -> None:
        if self.buffer_bytes is not None:
            vars(self)["buffer_bytes"] = int(number_between("buffer_bytes", self.buffer_bytes, 1, 1e18))

    def _order(self, windows: Windows, settings: Settings, share: float = 1) -> _Order:
        order = _Shuffled(windows, settings)
        order.blocks = blocks_within(windows, self.buffer_bytes * share) if self.buffer_bytes else None
        return order

    def __repr__(self) -> str:
        return f"Shuffle(buffer_bytes={self.buffer_bytes})" if self.buffer_bytes else "Shuffle()"


@dataclass(frozen=True)
class Uniform(Ordering):
    """Windows drawn endlessly, with replacement."""

    _is_endless = True

    def _order(self, windows: Windows, settings: Settings, share: float = 1) -> _Order:
        return _WithReplacement(windows, settings)


def _blocks_state(orders: list[_Order]) -> dict[str, Any]:
    """Saved, since compaction changes stored sizes, and must not change the order of a resumed epoch."""
    return {"blocks": [list(order.blocks or ()) for order in orders]}


def _restore_blocks(orders: list[_Order], state: dict[str, Any]) -> None:
    for order, sizes in zip(orders, state.get("blocks", ()), strict=False):
        order.blocks = Blocks(*sizes) if sizes else None


class _Takeover(NamedTuple):
    """An epoch that another number of ranks began, and the places that lie before this one's first whole batch."""

    epoch: int = -1
    ranks: int = 0
    skipped: int = 0


class _InOrder(Schedule):
    """Ranks take turns along the places."""

    def __init__(self, windows: Windows, settings: Settings, sampler: Ordering) -> None:
        super().__init__(windows, settings)
        self._sampler, self._order, self._takeover = sampler, sampler._order(windows, settings), _Takeover()
        self._count = len(windows)
        self.batches = self.batches_in(0)
        if settings.drop_last and self.batches == 0:
            raise ArgumentError(
                f"{len(windows)} windows do not fill one batch of {settings.batch_size} on each of "
                f"{settings.world_size} ranks. Use a smaller batch_size, or drop_last=False."
            )

    def _takeover_of(self, epoch: int) -> _Takeover:
        return self._takeover if epoch == self._takeover.epoch else _Takeover()

    def _share(self, epoch: int) -> int:
        """This rank's windows in the epoch."""
        if self._sampler._is_endless:
            return UNBOUNDED
        settings, count = self.settings, max(0, self._count - self._takeover_of(epoch).skipped)
        share = len(range(settings.rank, count, settings.world_size))
        if settings.even:
            share = count // settings.world_size if settings.drop_last else -(-count // settings.world_size)
        return share - share % settings.batch_size if settings.drop_last else share

    def batches_in(self, epoch: int) -> int | None:
        return None if self._sampler._is_endless else -(-self._share(epoch) // self.settings.batch_size)

    def _repeats(self, epoch: int) -> int:
        """The windows that are served again, so that all ranks get equally many."""
        if self._sampler._is_endless or self.settings.drop_last or not self.settings.even:
            return 0
        return (self._takeover_of(epoch).skipped - self._count) % self.settings.world_size

    def real_in_last_batch(self, epoch: int) -> int:
        count = self._count - self._takeover_of(epoch).skipped
        return count % self.settings.windows_a_step if self._repeats(epoch) else 0

    def noise_key(self, epoch: int) -> Callable[..., int]:
        return super().noise_key(0 if isinstance(self._sampler, Sequential) else epoch)

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        size, rank, ranks = self.settings.batch_size, self.settings.rank, self.settings.world_size
        share, takeover, has_repeats = self._share(epoch), self._takeover_of(epoch), self._repeats(epoch) > 1
        count = max(1, min(most, (share - has_repeats) // size - position))  # a special last batch goes alone
        first, own = takeover.skipped + position * size * ranks, min(count * size, share - position * size)
        places = range(first + rank, first + own * ranks, ranks)
        if has_repeats and position * size + own == share:
            # The repeats then end the ranks' joined batches, where Accelerate cuts them off.
            places = range(first + rank * own, first + (rank + 1) * own)
        return Draw([(self.windows, self._order.at(places, epoch, takeover.ranks))], (own // count,), count)

    def seek(self, batches: int) -> tuple[int, int]:
        self._takeover = _Takeover()
        return super().seek(batches)

    def refreshed(self, windows: Windows, position: int) -> Schedule:
        return self if windows is self.windows else _InOrder(windows, self.settings, self._sampler)

    def state(self, position: int) -> dict[str, Any]:
        return {**_blocks_state([self._order]), "takeover": list(self._takeover)}

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        _restore_blocks([self._order], state)
        self._takeover = _Takeover(*state.get("takeover", ()))

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        if self._sampler._is_endless:
            return super().restore_on_other_ranks(state, epoch, position, same_data, then)
        self.restore(state, position, same_data)
        earlier = self._takeover_of(epoch)
        done = earlier.skipped + position * then.windows_a_step
        position, skipped = divmod(done, self.settings.windows_a_step)
        self._takeover = _Takeover(epoch, earlier.ranks or then.world_size, skipped) if done else _Takeover()
        return epoch, position


class _Mixed(Schedule):
    """All ranks draw the same sources and take turns within each, so they share its passes and have one state."""

    windows: Mix

    def __init__(self, mix: Mix, settings: Settings, sampler: Ordering) -> None:
        super().__init__(mix, settings)
        self._sampler = sampler
        self._position, self._taken = 0, np.zeros(len(mix._sources), np.int64)  # each source's rows before that batch
        self._adopt(mix)

    def _adopt(self, mix: Mix) -> None:
        self.windows, self._orders = mix, list[_Order]()
        for source, (windows, share) in enumerate(zip(mix._sources, mix._shares, strict=True)):
            settings = replace(self.settings, seed=self.settings.key("source", source))
            self._orders.append(self._sampler._order(windows, settings, share))

    def _sources_between(self, first: int, last: int) -> Indices:
        size = self.settings.batch_size
        bits = np.random.PCG64(self.settings.key("mix")).advance(first * size)
        return self.windows._choose(np.random.Generator(bits).random((last - first) * size))

    def _move_to(self, position: int) -> None:
        step = max(1, _COUNTED_ROWS // self.settings.batch_size)
        while self._position != position:
            then = min(max(position, self._position - step), self._position + step)
            counts = np.bincount(self._sources_between(*sorted((self._position, then))), minlength=len(self._taken))
            self._position, self._taken = then, self._taken + (counts if then > self._position else -counts)

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        self._move_to(position)
        order, parts = self.windows._by_source(self._sources_between(position, position + most))
        indices, taken = np.empty_like(order), self._taken.copy()
        for source, part in parts:
            indices[order[part]] = self._next_of(source, part.stop - part.start, epoch) | source << WINDOW_BITS
            taken[source] += part.stop - part.start
        self._position, self._taken = position + most, taken
        return Draw([(self.windows, indices)], (self.settings.batch_size,), most)

    def _next_of(self, source: int, count: int, epoch: int) -> Indices:
        windows, ranks = self.windows._sources[source], self.settings.world_size
        first, parts = int(self._taken[source]) * ranks + self.settings.rank, []
        size = UNBOUNDED if self._sampler._is_endless else len(windows)
        while count:
            passes, place = divmod(first, size)
            places = range(place, size, ranks)[:count]
            parts.append(self._orders[source].at(places, epoch if self._sampler._is_endless else passes))
            first, count = first + len(places) * ranks, count - len(places)
        return np.concatenate(parts)

    def seek(self, batches: int) -> tuple[int, int]:
        self._position, self._taken = 0, 0 * self._taken
        return 0, batches

    def refreshed(self, windows: Mix, position: int) -> Schedule:
        if windows is not self.windows:
            self._move_to(position)  # by the old weights
            if not self._sampler._is_endless:  # a source that has grown stays in its pass
                ranks, before, after = self.settings.world_size, self.windows._sizes, windows._sizes
                epochs, places = np.divmod(self._taken * ranks, before)
                self._taken = (epochs * after + np.minimum(places, after)) // ranks
            self._adopt(windows)
        return self

    def state(self, position: int) -> dict[str, Any]:
        self._move_to(position)
        return {"taken": self._taken.tolist(), **_blocks_state(self._orders)}

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        self._position, self._taken = position, np.array(state["taken"])
        _restore_blocks(self._orders, state)

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        taken = np.array(state["taken"]) * then.world_size // self.settings.world_size
        return super().restore_on_other_ranks({**state, "taken": taken}, epoch, position, same_data, then)
