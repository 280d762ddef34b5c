"""Prioritized replay."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import as_array, number_between, whole_number
from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Flags, Floats, Indices
from rolloutstore.sampling.fields.reader import Arrays
from rolloutstore.sampling.mixture import WINDOW_BITS, Mixture
from rolloutstore.sampling.priorities import PriorityTable, check_priorities, of_errors
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings


class Prioritized(Sampler):
    """Draws endlessly, in proportion to `priority ** alpha`, and adds `_weight` to each batch.

    `_weight` is `(priority ** alpha) ** -beta` over the batch's largest; `beta` can be assigned. Priorities
    start from `column`, or else at the largest so far. Per-step values become `eta * max + (1 - eta) * mean`
    of the learning rows' magnitudes, or the first learning row's if `eta` is None. After an update, `delay`
    more batches arrive that were drawn before it.

    >>> sampler = rs.Prioritized(alpha=0.9, beta=0.6)
    >>> batch = next(iter(rs.Loader(windows, 16, sampler=sampler)))
    >>> sampler.beta = 0.7
    >>> len(sampler.priorities) == len(windows)
    True
    """

    is_endless = True

    def __init__(
        self, alpha: float, beta: float, *, column: str | None = None, eta: float | None = 0.9, delay: int = 2
    ) -> None:
        self._alpha, self._column = number_between("alpha", alpha, 0, 2), column
        self._eta = None if eta is None else number_between("eta", eta, 0, 1)
        self._delay = whole_number("delay", delay, 0)
        self.beta = beta
        self._current: _Replay | None = None

    @property
    def beta(self) -> float:
        """The exponent of `_weight`. An assignment applies from the next batch on."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = number_between("beta", beta, 0, 10)

    @property
    def priorities(self) -> Any:
        """A copy of each window's priority, in the windows' order. For a Mix, a dict with that for each source."""
        return self._replay().priorities()

    def update(self, batch: Mapping[str, Any], values: Any) -> None:
        """Sets the batch's windows from [batch] priorities or [batch, time] errors. Evicted ones are ignored.

        >>> sampler = rs.Prioritized(alpha=0.9, beta=0.6)
        >>> batch = next(iter(rs.Loader(windows, 16, sampler=sampler)))
        >>> sampler.update(batch, batch["reward"] - 0.1)
        """
        replay = self._replay()
        ids, starts = _from_batch(batch, "_episode", np.int64), _from_batch(batch, "_start", np.int64)
        priorities = as_array(values, np.float64)
        if priorities.shape != starts.shape:
            priorities = self._from_errors(priorities, _from_batch(batch, "_learn", np.bool_), replay.mixture)
        replay.update(batch, ids, starts, priorities, check_priorities(priorities, "Priorities and errors"))

    def _from_errors(self, errors: Floats, learn: Flags, mixture: Mixture) -> Floats:
        geometry, whole = mixture.geometry, learn.shape
        if errors.shape != whole:
            learn = learn[:, geometry.burn_in : whole[1] - geometry.lookahead]
        if errors.shape != learn.shape:
            shapes = " or ".join(map(str, dict.fromkeys([whole, learn.shape])))
            raise ArgumentError(
                f"update takes priorities of the shape {whole[:1]} or errors of the shape {shapes}, but got "
                f"{errors.shape}."
            )
        return of_errors(errors, learn, self._eta)

    def _replay(self) -> "_Replay":
        if self._current is None:
            raise ArgumentError("This sampler has no windows yet. Pass it to a Loader first.")
        return self._current

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        tables = [PriorityTable(source, self._alpha, self._column, self._eta) for source in mixture.sources]
        if self._current is not None:
            self._current.is_replaced = True
        self._current = _Replay(mixture, settings, self, tables, self._delay)
        return self._current

    def arguments(self) -> str:
        return f"alpha={self._alpha}, column={self._column!r}, eta={self._eta}, delay={self._delay}"

    def __repr__(self) -> str:
        return f"Prioritized({self.arguments()}, beta={self.beta})"


def _from_batch(batch: Mapping[str, Any], key: str, dtype: type[np.generic]) -> NDArray[Any]:
    if not hasattr(batch, "keys") or key not in batch:
        raise ArgumentError(
            f"The batch has no {key!r}. Pass update the Loader's whole batch with its `_` keys, and not indices."
        )
    return as_array(batch[key], dtype)


class _Replay(Schedule):
    """Always stays exactly `delay` batches ahead, so that neither threads nor prefetch change a draw.

    In a Mix, the weights choose a row's source, and that source's priorities choose its window.
    """

    def __init__(
        self, mixture: Mixture, settings: Settings, sampler: Prioritized, tables: list[PriorityTable], delay: int
    ) -> None:
        super().__init__(mixture, settings)
        self._sampler, self._tables, self._delay, self.max_ahead = sampler, tables, delay, delay
        self._random = settings.generator("prioritized")
        self._drawn: dict[int, tuple[Indices, Floats]] = {}
        self.is_replaced = False  # by a newer Loader with the same sampler

    def priorities(self) -> Any:
        copies = [table.priorities.copy() for table in self._tables]
        return dict(zip(self.mixture.names, copies, strict=True)) if self.mixture.is_mix else copies[0]

    def update(self, batch: Mapping[str, Any], ids: Indices, starts: Indices, values: Floats, largest: float) -> None:
        if not self.mixture.is_mix:
            self._tables[0].update(ids, starts, values, largest)
            return
        sources = _from_batch(batch, "_source", np.int64)
        if not ((sources >= 0) & (sources < len(self._tables))).all():
            raise ArgumentError("The batch's `_source` is not of this Mix. Pass update a batch of its own Loader.")
        order, parts = self.mixture.by_source(sources)
        for source, part in parts:
            rows = order[part]
            self._tables[source].update(ids[rows], starts[rows], values[rows], float(values[rows].max()))

    def _draw_from(self, position: int, fractions: Floats) -> tuple[Indices, Floats]:
        mix = self.mixture
        if not mix.is_mix:
            return self._tables[0].draw(fractions)
        order, parts = mix.by_source(mix.choose(self.settings.generator("mix", position).random(len(fractions))))
        indices, weights = np.empty_like(order), np.empty(len(order))
        for source, part in parts:
            rows = order[part]
            drawn, weights[rows] = self._tables[source].draw(fractions[rows])
            indices[rows] = drawn | source << WINDOW_BITS
        return indices, weights

    def _least(self, indices: Indices, weights: Floats) -> Any:
        if not self.mixture.is_mix:
            return weights.min()
        sources, least = indices >> WINDOW_BITS, np.full(len(self._tables), np.inf)
        np.minimum.at(least, sources, weights)
        return least[sources]

    def _draw_once(self, position: int) -> tuple[Indices, Floats]:
        if self.is_replaced:
            raise ArgumentError("This Loader's Prioritized sampler now serves a newer Loader. Give each its own.")
        if position not in self._drawn:
            self._drawn[position] = self._draw_from(position, self._random.random(self.settings.batch_size))
        return self._drawn[position]

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        indices = self._draw_once(position)[0]
        return Draw(self.mixture, indices, indices.shape, 1, partial(self._deliver, position))

    def _deliver(self, position: int) -> Arrays:
        for ahead in range(position, position + self._delay + 1):
            self._draw_once(ahead)
        self._drawn.pop(position - 1, None)  # the latest stays, for a state that is taken one batch back
        indices, weights = self._drawn[position]
        return {"_weight": ((self._least(indices, weights) / weights) ** self._sampler.beta).astype(np.float32)}

    def refreshed(self, mixture: Mixture, position: int) -> Schedule:
        if mixture is not self.mixture:
            pairs = zip(self._tables, mixture.sources, strict=True)
            # All are prepared first, so that a bad priority in one leaves every table as it was.
            for follow in [table.prepare_to_follow(each) for table, each in pairs if each is not table.windows]:
                follow()
            self.mixture, self._drawn = mixture, {}
        return self

    def seek(self, batches: int) -> tuple[int, int]:
        raise ArgumentError("Prioritized draws depend on every update so far. Resume with load_state_dict instead.")

    def state(self, position: int) -> dict[str, Any]:
        return {
            "rank": self.settings.rank,
            "beta": self._sampler.beta,
            "random": repr(self._random.bit_generator.state["state"]["state"]),
            "drawn": [
                [at, indices.copy(), weights.copy()] for at, (indices, weights) in self._drawn.items() if at >= position
            ],
            **self._tables[0].state(),
            "others": [table.state() for table in self._tables[1:]],
        }

    def restore(self, state: dict[str, Any], position: int, same_data: bool) -> None:
        for table, saved in zip(self._tables, [state, *state.get("others", ())], strict=True):
            table.restore(saved, same_data)
        self._sampler.beta, self._random, self._drawn = state["beta"], self.settings.generator("prioritized"), {}
        bits: Any = self._random.bit_generator
        if state["rank"] != self.settings.rank:  # another rank's priorities, but this rank's own draws
            bits.advance(position * self.settings.batch_size)
            return
        bits.state = {**bits.state, "state": {**bits.state["state"], "state": int(state["random"])}}
        if same_data:
            self._drawn = {at: (as_array(i, np.int64), as_array(w, np.float64)) for at, i, w in state["drawn"]}

    def restore_on_other_ranks(
        self, state: dict[str, Any], epoch: int, position: int, same_data: bool, then: Settings
    ) -> tuple[int, int]:
        done = position * then.windows_a_step
        self.restore({**state, "drawn": []}, done, same_data)  # `done` puts each rank past all that it has drawn
        return epoch, done // self.settings.windows_a_step
