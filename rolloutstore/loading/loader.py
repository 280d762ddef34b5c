"""Batches of windows: passes, epochs, ranks and resuming."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError
from rolloutstore.loading import trainers
from rolloutstore.loading.fetch_ahead import fetching_ahead
from rolloutstore.loading.prefetch import BufferPool, NumpyOutput, Prefetcher
from rolloutstore.loading.ranks import check_alone, default_threads, process_group, rank_and_world_size
from rolloutstore.loading.state import check_state, identity, settings_then
from rolloutstore.messages import warn
from rolloutstore.sampling.samplers import GivenIndices, Shuffle
from rolloutstore.sampling.schedule import Sampler, Settings
from rolloutstore.sampling.source import WindowSource
from rolloutstore.sampling.windows import FiniteWindows, Mix, mixture_of

if TYPE_CHECKING:
    import torch

Batch = dict[str, Any]


class _NoLengthError(ArgumentError, TypeError):
    """A TypeError too, which is how list() and tqdm learn that there is no length."""


class _LoadersSampler:
    """A Loader's sampler, except that `set_epoch` goes to that Loader, since others may share the sampler."""

    def __init__(self, sampler: object, set_epoch: Callable[[int], None]) -> None:
        vars(self).update(set_epoch=set_epoch, _target=sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_target"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


class Loader:
    """Iterates over batches: dicts of tensors, or of arrays with `output="numpy"`, [batch, time, ...].

    Each `iter()` is a whole pass, of the next epoch. With `restart=False`, it goes on where the last one stopped.
    The same seed gives the same batches whatever `threads` and `prefetch` are. `batch_size` is per rank.
    `transform(batch, generator)` returns the batch to deliver, and its generator is seeded anew for each batch.

    >>> loader = rs.Loader(windows, batch_size=16, seed=0)
    >>> for batch in loader:
    ...     frames = batch["obs"]
    >>> loader.epoch, loader.windows is windows
    (1, True)
    """

    def __init__(
        self,
        windows: FiniteWindows | Mix,
        batch_size: int,
        *,
        sampler: Sampler | Iterable[Any] | None = None,
        seed: int = 0,
        device: "str | int | torch.device" = "cpu",
        output: Literal["torch", "numpy"] = "torch",
        threads: int | None = None,
        prefetch: int = 2,
        drop_last: bool = False,
        even: bool = True,
        restart: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        transform: Callable[[Batch, Any], Batch] | None = None,
    ) -> None:
        if not isinstance(windows, FiniteWindows | Mix):
            raise ArgumentError(
                f"Loader takes Windows or a Mix, not a {type(windows).__name__}. Use rs.Windows(store, length)."
            )
        if isinstance(sampler, type):
            raise ArgumentError(f"sampler is the class {sampler.__name__}. Call it, as in sampler=rs.Shuffle().")
        if not isinstance(sampler, Sampler | Iterable | None) or isinstance(sampler, str):
            raise ArgumentError(f"sampler must be one such as rs.Shuffle(), or window indices, not {sampler!r:.80}.")
        if transform is not None and not callable(transform):
            raise ArgumentError(f"transform must be a function of a batch and a generator, not {transform!r:.80}.")
        settings = Settings(
            whole_number("batch_size", batch_size, 1),
            whole_number("seed", seed),
            *rank_and_world_size(rank, world_size),
            bool(drop_last),
            bool(even),
        )
        self._given_place, self._has_advised = (rank, world_size), False
        self._threads = None if threads is None else whole_number("threads", threads, 0)
        self._prefetch = whole_number("prefetch", prefetch, 0)
        self._output, self._buffers, self._transform = _output(output, device), BufferPool(), transform
        self._given_sampler = sampler = Shuffle() if sampler is None else sampler
        self._sampler = sampler if isinstance(sampler, Sampler) else GivenIndices(sampler)
        self._is_endless = self._sampler.is_endless or isinstance(windows, Mix)
        self._restarts = restart and not self._is_endless and not isinstance(sampler, Iterator)
        self._windows = windows
        self._schedule = self._sampler.schedule(mixture_of(windows), settings)
        self._epoch = self._position = 0
        self._asked_epoch: int | None = None  # by set_epoch, for the next pass
        # Which of "set_epoch" and "iter" have yet to be called after resuming, and so keep the position.
        self._resuming: set[str] = set()
        self._jumps = 0  # how often seek or a state has moved the position
        self._latest_pass: object = None  # whichever last moved it otherwise
        self._fetched_early = 0  # batches that Lightning has taken, but not trained on
        # The prefetcher whose batches follow on from the position. Any other is out of date.
        self._current: Prefetcher | None = None

    @property
    def _settings(self) -> Settings:
        return self._schedule.settings

    @property
    def windows(self) -> Any:
        """The Windows or the Mix, as of the last refresh."""
        return self._windows

    @property
    def epoch(self) -> int:
        """The epoch of the next batch."""
        return self._epoch if self._asked_epoch is None else self._asked_epoch

    @property
    def sampler(self) -> Any:
        """Trainers call `loader.sampler.set_epoch`."""
        return _LoadersSampler(self._given_sampler, self.set_epoch)

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this wherever there is a `sampler`."""

    def set_epoch(self, epoch: int) -> None:
        """The next pass is this epoch's, from its start. Without effect if endless, or straight after resuming.

        >>> loader.set_epoch(3)  # or loader.sampler.set_epoch(3)
        """
        epoch = whole_number("epoch", epoch, 0)
        if "set_epoch" in self._resuming:
            self._resuming.remove("set_epoch")
        elif self._is_endless:
            if epoch and not self._jumps and self._position <= self._fetched_early:
                trainers.refuse_resume_without_state()
        else:
            self._asked_epoch = epoch
            if hasattr(self._given_sampler, "set_epoch"):
                self._given_sampler.set_epoch(epoch)

    def _find_rank(self) -> None:
        """A Loader is often made before its process group, or copied into the processes of one."""
        if process_group():
            rank, world_size = rank_and_world_size(*self._given_place)
            if (rank, world_size) != (self._settings.rank, self._settings.world_size):
                state = self._schedule.state(self._position)
                settings = replace(self._settings, rank=rank, world_size=world_size)
                self._schedule, self._current = self._sampler.schedule(self._schedule.mixture, settings), None
                self._schedule.restore(state, self._position, True)

    def __len__(self) -> int:
        """The batches in an epoch."""
        self._find_rank()
        if self._schedule.batches is None:
            kind = "is endless" if self._is_endless else "has no length"
            culprit = self.windows if isinstance(self.windows, Mix) else self._given_sampler
            raise _NoLengthError(f"{type(culprit).__name__} {kind}. Take batches with itertools.islice.")
        return self._schedule.batches

    def __bool__(self) -> bool:
        return True

    def _begin_pass(self) -> None:
        self._find_rank()
        if self._given_place[1] is None:
            check_alone(self._settings.world_size)
        resumes = "iter" in self._resuming
        self._resuming = self._resuming - {"iter"} if resumes else set()
        self._latest_pass, self._fetched_early = None, int(self._is_endless and trainers.is_fetching_early())
        restarts = self._restarts and not resumes
        if self._asked_epoch is not None:
            self._move_to(self._asked_epoch, 0)
            self._asked_epoch = None
        elif self._position and (restarts or self._schedule.is_over(self._epoch, self._position)):
            self._move_to(self._epoch + 1, 0)

    def __iter__(self) -> Iterator[Batch]:
        self._begin_pass()
        epoch = self._epoch
        while self._epoch == epoch:
            if self._schedule.is_over(epoch, self._position):
                self._next_epoch()
            else:
                yield from self._batches()

    def _batches(self) -> Iterator[Batch]:
        """Until the epoch ends, or something else moves the position."""
        threads = default_threads() if self._threads is None else self._threads
        ahead = fetching_ahead(self._schedule)
        self._current = prefetcher = Prefetcher(
            ahead or self._schedule, self._output, self._buffers, threads, self._prefetch, self._epoch, self._position
        )
        schedule, epoch, transform = self._schedule, self._epoch, self._transform
        end, jumps, this_pass = schedule.batches_in(epoch), self._jumps, object()
        try:
            while prefetcher.is_ours and (batches := prefetcher.take()):
                for batch in batches:
                    if transform is not None:
                        batch = self._transformed(batch, transform)
                    position = self._position = self._position + 1
                    self._latest_pass = this_pass
                    if position == end:
                        self._next_epoch()
                        with trainers.last_batch(schedule.real_in_last_batch(epoch)):
                            yield batch
                    else:
                        yield batch
                    if self._current is not prefetcher:
                        if self._latest_pass is this_pass or self._jumps != jumps or not self._restarts:
                            return
                        # Another pass has run inside this one, which goes on as if it had not.
                        self._move_to(epoch, position)
                        self._latest_pass = this_pass
                        if self._schedule is not schedule:
                            return
                        self._current = prefetcher
                    if self._asked_epoch == self._epoch:  # set_epoch named the pass that is running
                        self._asked_epoch = None
                del batches, batch  # so that their memory can take the next ones
                if not self._has_advised and (advice := wasted_decoding(self._schedule.sources())):
                    self._has_advised = True
                    warn(advice)
        finally:
            if self._current is prefetcher:
                self._current = None
            if ahead and prefetcher.is_ours:
                ahead.close()
            prefetcher.close()

    def _transformed(self, batch: Batch, transform: Callable[[Batch, Any], Batch | None]) -> Batch:
        seed = self._settings.key("transform", self._settings.rank, self._epoch, self._position)
        transformed = transform(batch, self._output.generator(seed))
        return batch if transformed is None else transformed

    def _next_epoch(self) -> None:
        self._resuming = set()
        self._move_to(self._epoch + 1, 0)

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch, self._position, self._current = epoch, position, None

    def _resume_at(self, epoch: int, position: int) -> None:
        self._move_to(epoch, position)
        self._asked_epoch, self._resuming = None, {"set_epoch", "iter"}
        self._jumps, self._fetched_early = self._jumps + 1, 0

    def refresh(self) -> None:
        """Takes in appended, evicted and edited episodes, keeping filters, priorities and the count of batches.

        >>> loader.refresh()
        """
        windows = self._windows.refresh()
        schedule = self._schedule.refreshed(mixture_of(windows), self._position)
        if schedule is not self._schedule or windows is not self._windows:
            self._windows, self._schedule, self._current = windows, schedule, None

    def seek(self, batches: int) -> None:
        """Goes on as if this many batches had been delivered since the start.

        >>> loader.seek(1000)
        """
        self._find_rank()
        self._resume_at(*self._schedule.seek(whole_number("batches", batches, 0)))

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which a default `torch.load` takes. NumPy output has arrays for the tensors.

        >>> torch.save(loader.state_dict(), "loader.pt")
        """
        self._find_rank()
        position = self._position - self._fetched_early
        return {
            **identity(self._schedule, self._sampler),
            "epoch": self.epoch,
            "position": position if self._asked_epoch is None else 0,
            "sampler": self._output.saved(self._schedule.state(position)),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, strict: bool = True) -> None:
        """Resumes at the batch after the last one delivered.

        With `strict=False`, the store may have been changed since, and so may the number of ranks. Windows that
        remain keep their priorities.

        >>> rs.Loader(windows, batch_size=16).load_state_dict(loader.state_dict())
        """
        self._find_rank()
        same_data = check_state(state, identity(self._schedule, self._sampler), strict)
        saved, place = dict(state["sampler"]), (state["epoch"], state["position"])
        then = settings_then(state, self._settings)
        if then == self._settings:
            self._schedule.restore(saved, state["position"], same_data)
        else:
            place = self._schedule.restore_on_other_ranks(saved, *place, same_data, then)
        self._resume_at(*place)

    def __getstate__(self) -> dict[str, Any]:
        # Threads do not travel, but a copy of a running Loader goes on with its pass.
        return {**vars(self), "_current": None, "_resuming": self._resuming | ({"iter"} if self._current else set())}

    def __repr__(self) -> str:
        place = f"batch {self._position} of epoch {self._epoch}"
        return f"<Loader: {self._given_sampler!r:.100}, batch_size {self._settings.batch_size}, at {place}>"


def _output(output: str, device: "str | int | torch.device") -> Any:
    if output == "torch":
        from rolloutstore.devices import TorchOutput  # only here, so that NumPy output does not import torch

        return TorchOutput(device)
    if output != "numpy" or str(device) != "cpu":
        raise ArgumentError(f"output must be 'torch', or 'numpy' with no device, not {output!r} on {device!r}.")
    return NumpyOutput()


_ENOUGH_BYTES = 1 << 28  # decoded but not served; a short look at a store stays below this
_SEVERAL = 3


def wasted_decoding(sources: Sequence[WindowSource]) -> str | None:
    for windows in sources:
        for reader in windows.readers:
            decoded, served = reader.decoded_bytes, reader.served_bytes
            if decoded - served > _ENOUGH_BYTES and decoded > _SEVERAL * served > 0:
                name, snapshot = reader.columns[0], windows.snapshot
                if getattr(snapshot.entry(0).columns.get(name), "codec", None) in ("lz4", "zstd"):
                    store = snapshot.files.describe()
                    command = shlex.join(
                        ["rolloutstore", "merge", store, "NEW.rollouts", "--codec", f"{name}=keyframe"]
                    )
                    return (
                        f"This Loader decodes {decoded / served:.0f} times the rows of {name!r} that it serves, since "
                        f"a chunk is decoded from its start. The keyframe codec decodes only those served: {command}"
                    )
    return None
