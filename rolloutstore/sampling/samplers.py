"""The samplers that treat all windows alike. Each is a pure function of seed, epoch and position."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Indices
from rolloutstore.kernel.draw import permute
from rolloutstore.sampling.fields.reader import Arrays
from rolloutstore.sampling.mixture import WINDOW_BITS, Mixture
from rolloutstore.sampling.placement import UNBOUNDED
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings
from rolloutstore.sampling.source import WindowSource
from rolloutstore.store.episode import as_positions

_FEWEST_BLOCKS, _MOST_BLOCKS = 8, 1024  # in a buffer
_CHUNK_STEPS = 32  # about how far a read goes past its rows, in whole chunks
_EDGES_PER_BLOCK = 16  # so that what two neighbouring blocks both read stays near a sixteenth
_BLOCK_BYTES = 1_000_000  # at least, as stored: a remote read goes some 50 kB past each edge


class Blocks(NamedTuple):
    """Runs of consecutive windows are shuffled, dealt out to the ranks, and cut into buffers that are shuffled too."""

    block: int  # windows in each
    buffer: int

    def order(self, places: Indices, count: int, ranks: int, key: Callable[..., int]) -> Indices:
        """A permutation of range(count), in which rank r has the places r, r + ranks, ..."""
        turns, rank = np.divmod(places, ranks)
        buffers = -(-count // (ranks * self.buffer))
        size = -(-count // (ranks * buffers))  # all alike, or the last would barely mix
        numbers, stream = turns // size, np.empty_like(places)
        starts = np.flatnonzero(np.diff(numbers * ranks + rank, prepend=-1)).tolist()
        for start, stop in pairwise([*starts, len(places)]):
            own, first = int(rank[start]), int(numbers[start]) * size
            before, share = own * (count // ranks) + min(own, count % ranks), len(range(own, count, ranks))
            shuffled = permute(turns[start:stop] - first, min(size, share - first), key("buffer", before + first))
            stream[start:stop] = before + first + shuffled
        blocks, within = np.divmod(stream, self.block)
        is_full = blocks < count // self.block
        if is_full.any():
            blocks[is_full] = permute(blocks[is_full], count // self.block, key("blocks"))
        # The shift moves the blocks' edges, and the short last block, each epoch.
        indices: Indices = (blocks * self.block + within + key("shift") % count) % count
        return indices


def _stored_bytes(windows: WindowSource) -> float:
    episodes, names = windows.snapshot, {name for reader in windows.readers for name in reader.columns}
    stored = 0.0
    for entry, positions in episodes.by_segment():
        files = {file for name in names & entry.columns.keys() for file in entry.files_of(name)}
        stored += sum(entry.files[file].size for file in files) * int(episodes.lengths[positions].sum()) / entry.steps
    return stored


def blocks_within(sources: Sequence[WindowSource], buffer_bytes: float) -> Blocks | None:
    """None if all that the windows read fits, as stored."""
    stored = sum(map(_stored_bytes, sources))
    if stored <= buffer_bytes:
        return None
    steps = sum(source.store.num_steps for source in sources)
    buffer_steps, windows_per_step = steps * buffer_bytes / stored, sum(map(len, sources)) / steps
    edge = sources[0].geometry.span + _CHUNK_STEPS
    fitting = min(buffer_steps / (_EDGES_PER_BLOCK * edge), buffer_bytes / _BLOCK_BYTES)
    count = int(np.clip(fitting, _FEWEST_BLOCKS, _MOST_BLOCKS))
    block_steps = buffer_steps / count
    block = max(1, int(max(block_steps - edge, block_steps / 2) * windows_per_step))
    return Blocks(block, block * max(1, min(count, int(buffer_steps * windows_per_step))))


_COUNTED_ROWS = 1 << 20  # at once, when a Mix seeks


class _Order:
    """Gives each place of an epoch a window. This one keeps them in order."""

    blocks: Blocks | None = None

    def __init__(self, sources: Sequence[WindowSource], settings: Settings) -> None:
        self._count, self._settings = sum(map(len, sources)), settings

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
    def order(self, sources: Sequence[WindowSource], settings: Settings, share: float = 1) -> _Order:
        """`share` is that of a Mix's rows."""
        return _Order(sources, settings)

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        return (_Mixed if mixture.is_endless else _InOrder)(mixture, settings, self)


@dataclass(frozen=True)
class Sequential(Ordering):
    """Every window once an epoch, in order. `Latent` and `Goal` draw the same in every pass, as validation needs.

    >>> validation = rs.Loader(windows, 16, sampler=rs.Sequential())
    """


@dataclass(frozen=True, kw_only=True, repr=False)
class Shuffle(Ordering):
    """Every window once an epoch, in a new order each time, with no memory per window.

    With `buffer_bytes`, each rank shuffles within one set of blocks after another, of about that stored size.

    >>> loader = rs.Loader(windows, 16, sampler=rs.Shuffle(buffer_bytes=2e9))
    """

    buffer_bytes: float | None = None

    def __post_init__(self) -> None:
        if self.buffer_bytes is not None:
            vars(self)["buffer_bytes"] = int(number_between("buffer_bytes", self.buffer_bytes, 1, 1e18))

    def order(self, sources: Sequence[WindowSource], settings: Settings, share: float = 1) -> _Order:
        order = _Shuffled(sources, settings)
        order.blocks = blocks_within(sources, self.buffer_bytes * share) if self.buffer_bytes else None
        return order

    def __repr__(self) -> str:
        return f"Shuffle(buffer_bytes={self.buffer_bytes})" if self.buffer_bytes else "Shuffle()"


@dataclass(frozen=True)
class Uniform(Ordering):
    """Windows drawn endlessly, with replacement.

    >>> batches = iter(rs.Loader(windows, 16, sampler=rs.Uniform()))
    """

    is_endless = True

    def order(self, sources: Sequence[WindowSource], settings: Settings, share: float = 1) -> _Order:
        return _WithReplacement(sources, settings)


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

    def __init__(self, mixture: Mixture, settings: Settings, sampler: Ordering) -> None:
        super().__init__(mixture, settings)
        self._sampler, self._order, self._takeover = sampler, sampler.order(mixture.sources, settings), _Takeover()
        self._count = len(mixture)
        self.batches = self.batches_in(0)
        if settings.drop_last and self.batches == 0:
            raise ArgumentError(
                f"{len(mixture)} windows do not fill one batch of {settings.batch_size} on each of "
                f"{settings.world_size} ranks. Use a smaller batch_size, or drop_last=False."
            )

    def _takeover_of(self, epoch: int) -> _Takeover:
        return self._takeover if epoch == self._takeover.epoch else _Takeover()

    def _share(self, epoch: int) -> int:
        """This rank's windows in the epoch."""
        if self._sampler.is_endless:
            return UNBOUNDED
        settings, count = self.settings, max(0, self._count - self._takeover_of(epoch).skipped)
        share = len(range(settings.rank, count, settings.world_size))
        if settings.even:
            share = count // settings.world_size if settings.drop_last else -(-count // settings.world_size)
        return share - share % settings.batch_size if settings.drop_last else share

    def batches_in(self, epoch: int) -> int | None:
        return None if self._sampler.is_endless else -(-self._share(epoch) // self.settings.batch_size)

    def _repeats(self, epoch: int) -> int:
        """The windows that are served again, so that all ranks get equally many."""
        if self._sampler.is_endless or self.settings.drop_last or not self.settings.even:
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
        return Draw(
            self.mixture, self.mixture.at(self._order.at(places, epoch, takeover.ranks)), (own // count,), count
        )

    def seek(self, batches: int) -> tuple[int, int]:
        self._takeover = _Takeover()
        return super().seek(batches)

    def refreshed(self, mixture: Mixture, position: int) -> Schedule:
        return self if mixture is self.mixture else _InOrder(mixture, self.settings, self._sampler)

    def state(self, position: int) -> dict[str, Any]:
        return {**_blocks_state([self._order]), "takeover": list(self._takeover)}

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        _restore_blocks([self._order], state)
        self._takeover = _Takeover(*state.get("takeover", ()))

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        if self._sampler.is_endless:
            return super().restore_on_other_ranks(state, epoch, position, same_data, then)
        self.restore(state, position, same_data)
        earlier = self._takeover_of(epoch)
        done = earlier.skipped + position * then.windows_a_step
        position, skipped = divmod(done, self.settings.windows_a_step)
        self._takeover = _Takeover(epoch, earlier.ranks or then.world_size, skipped) if done else _Takeover()
        return epoch, position


class _Mixed(Schedule):
    """All ranks draw the same sources and take turns within each, so they share its passes and have one state."""

    def __init__(self, mixture: Mixture, settings: Settings, sampler: Ordering) -> None:
        super().__init__(mixture, settings)
        self._sampler = sampler
        self._position = 0
        self._taken = np.zeros(len(mixture.sources), np.int64)  # each source's rows before that batch
        self._adopt(mixture)

    def _adopt(self, mixture: Mixture) -> None:
        self.mixture, self._orders = mixture, list[_Order]()
        for source, (windows, share) in enumerate(zip(mixture.sources, mixture.shares, strict=True)):
            settings = replace(self.settings, seed=self.settings.key("source", source))
            self._orders.append(self._sampler.order([windows], settings, share))

    def _sources_between(self, first: int, last: int) -> Indices:
        size = self.settings.batch_size
        bits = np.random.PCG64(self.settings.key("mix")).advance(first * size)
        return self.mixture.choose(np.random.Generator(bits).random((last - first) * size))

    def _move_to(self, position: int) -> None:
        step = max(1, _COUNTED_ROWS // self.settings.batch_size)
        while self._position != position:
            then = min(max(position, self._position - step), self._position + step)
            counts = np.bincount(self._sources_between(*sorted((self._position, then))), minlength=len(self._taken))
            self._position, self._taken = then, self._taken + (counts if then > self._position else -counts)

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        self._move_to(position)
        order, parts = self.mixture.by_source(self._sources_between(position, position + most))
        indices, taken = np.empty_like(order), self._taken.copy()
        for source, part in parts:
            indices[order[part]] = self._next_of(source, part.stop - part.start, epoch) | source << WINDOW_BITS
            taken[source] += part.stop - part.start
        self._position, self._taken = position + most, taken
        return Draw(self.mixture, indices, (self.settings.batch_size,), most)

    def _next_of(self, source: int, count: int, epoch: int) -> Indices:
        windows, ranks = self.mixture.sources[source], self.settings.world_size
        first, parts = int(self._taken[source]) * ranks + self.settings.rank, []
        size = UNBOUNDED if self._sampler.is_endless else len(windows)
        while count:
            passes, place = divmod(first, size)
            places = range(place, size, ranks)[:count]
            parts.append(self._orders[source].at(places, epoch if self._sampler.is_endless else passes))
            first, count = first + len(places) * ranks, count - len(places)
        return np.concatenate(parts)

    def seek(self, batches: int) -> tuple[int, int]:
        self._position, self._taken = 0, 0 * self._taken
        return 0, batches

    def refreshed(self, mixture: Mixture, position: int) -> Schedule:
        if mixture is not self.mixture:
            self._move_to(position)  # by the old weights
            if not self._sampler.is_endless:  # a source that has grown stays in its pass
                ranks, before, after = self.settings.world_size, self.mixture.sizes, mixture.sizes
                epochs, places = np.divmod(self._taken * ranks, before)
                self._taken = (epochs * after + np.minimum(places, after)) // ranks
            self._adopt(mixture)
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


@dataclass(frozen=True, eq=False)
class GivenIndices(Sampler):
    indices: Iterable[Any]

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        if mixture.is_endless:
            raise ArgumentError("A Mix is endless, so its windows have no indices. Pass mix.once() instead.")
        return _GivenSchedule(mixture, settings, self.indices)

    def arguments(self) -> str:
        return "indices"


class _GivenSchedule(Schedule):
    """Keeps the batches that are read but not delivered, since a second iteration may give another order."""

    def __init__(self, mixture: Mixture, settings: Settings, indices: Iterable[Any]) -> None:
        super().__init__(mixture, settings)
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
        indices = self.mixture.at(as_positions(listed, len(self.mixture), "window"))
        return Draw(self.mixture, indices, indices.shape, 1, partial(self._forget, position))

    def _forget(self, position: int) -> Arrays:
        self._waiting.pop(position, None)
        return {}

    def seek(self, batches: int) -> tuple[int, int]:
        self.restore({}, batches, True)
        if batches and self.batches is None and self.is_over(0, batches - 1):
            raise ArgumentError("The sampler has no length, so seek cannot count its epochs. Use load_state_dict.")
        return super().seek(batches)

    def refreshed(self, mixture: Mixture, position: int) -> Schedule:
        self.mixture = mixture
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
