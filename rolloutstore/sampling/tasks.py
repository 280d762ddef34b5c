"""Batches for meta-learning: distinct tasks, each with support and query episodes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from rolloutstore.arguments import keep_whole_numbers
from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.indices import Flags, Indices, grouped
from rolloutstore.sampling.fields.field import episode_values, value_columns
from rolloutstore.sampling.mixture import WINDOW_BITS, Mixture
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings, check_distinct_episodes, only_source
from rolloutstore.sampling.source import WindowSource
from rolloutstore.sampling.windows import Windows, mixture_of
from rolloutstore.store.store import ReadOnlyStore


@dataclass(frozen=True)
class Tasks(Sampler):
    """Endlessly, `batch_size` distinct values of `by`, and one window from each of distinct episodes of each.

    A batch is [tasks, support + query, time, ...]. `support_from` is another store, view or Windows with the
    same tasks, which then gives the support episodes.

    >>> batch = next(iter(rs.Loader(windows, 4, sampler=rs.Tasks("task", support=2, query=1))))
    >>> tuple(batch["action"].shape)
    (4, 3, 8, 3)
    """

    by: str
    support: int
    query: int
    _: KW_ONLY
    support_from: ReadOnlyStore | Windows | None = None
    is_endless = True

    def __post_init__(self) -> None:
        keep_whole_numbers(self, support=0, query=0)
        if self.support + self.query == 0:
            raise ArgumentError("support and query are both 0. Ask for at least one episode a task.")
        if not isinstance(self.support_from, ReadOnlyStore | Windows | None):
            raise ArgumentError(f"support_from must be a store or Windows, not {self.support_from!r:.80}.")

    def schedule(self, mixture: Mixture, settings: Settings) -> Schedule:
        windows, given = only_source(mixture), self.support_from
        if isinstance(given, Windows):
            return _TaskSchedule(mixture, settings, self, mixture_of(given))
        support = None if given is None else Mixture([WindowSource(given, windows.geometry, windows.fields)])
        return _TaskSchedule(mixture, settings, self, support)

    def arguments(self) -> str:
        return f"Tasks({self.by!r}, {self.support}, {self.query})"


def _episodes_by_task(windows: WindowSource, by: str, live: bool) -> dict[Any, Indices]:
    """The positions of the episodes that give a window. A task may have none.

    On a `live` store, an episode waits until add_columns has given it its task.
    """
    check_distinct_episodes(windows, "Tasks")
    if by not in value_columns(windows.store):
        raise unknown_column(by, value_columns(windows.store), "per-episode value")
    values, column = episode_values(windows.store, by, awaited=live)
    if column.shape:
        raise ArgumentError(f"{by!r} is {column}. A task is named by one number or string.")
    is_served = windows.placement.counts > 0
    if by in windows.snapshot.schema.inputs:
        is_served &= windows.snapshot.has(by)
    return {task: episodes[is_served[episodes]] for task, episodes in grouped(values)}


class _TaskSchedule(Schedule):
    def __init__(
        self, mixture: Mixture, settings: Settings, sampler: Tasks, support: Mixture | None, live: bool = False
    ) -> None:
        """On a `live` store, a task that is short of episodes waits for more."""
        super().__init__(mixture, settings)
        self._sampler, self._given_support = sampler, support
        self._queries = windows = mixture.sources[0]
        self._support = windows if support is None else support.sources[0]
        if self._support.outputs(1) != windows.outputs(1) or self._support.geometry != windows.geometry:
            raise ArgumentError("support_from gives other shapes, dtypes or fields than the windows. Make them alike.")
        self._both = mixture if support is None else Mixture([windows, self._support])
        self._same_store = self._support.snapshot.uuid == windows.snapshot.uuid
        queries = _episodes_by_task(windows, sampler.by, live)
        supports = queries if support is None else _episodes_by_task(self._support, sampler.by, live)
        self._tasks: list[tuple[Indices, Indices]] = []
        for task, episodes in queries.items():
            pair = supports.get(task, episodes[:0]), episodes
            shortage = self._shortage(*pair)
            if shortage and not live:
                raise ArgumentError(
                    f"The task {task!r} has too few episodes that give a window: {shortage}. "
                    "Ask for fewer, or filter the task out."
                )
            if not shortage:
                self._tasks.append(pair)
        if len(self._tasks) < settings.batch_size:
            raise ArgumentError(
                f"A batch needs {settings.batch_size} distinct tasks, but there are {len(self._tasks)}. "
                "Use a smaller batch_size."
            )

    def _shared(self, supports: Indices, queries: Indices) -> Flags:
        """Which query episodes are among the support episodes."""
        return np.isin(self._queries.snapshot.ids[queries], self._support.snapshot.ids[supports]) & self._same_store

    def _shortage(self, supports: Indices, queries: Indices) -> str:
        sampler = self._sampler
        needed = sampler.query + min(sampler.support, int(self._shared(supports, queries).sum()))
        if self._support is self._queries and len(queries) < sampler.support + sampler.query:
            return f"{len(queries)}, and support + query is {sampler.support + sampler.query}"
        if len(supports) < sampler.support:
            return f"{len(supports)} in support_from, and support is {sampler.support}"
        return f"{len(queries)}, and a query set apart from the support needs {needed}" if len(queries) < needed else ""

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        random, sampler = self.settings.generator("tasks", epoch, position), self._sampler
        indices = []
        for task in random.choice(len(self._tasks), self.settings.batch_size, replace=False):
            supports, queries = self._tasks[task]
            supports = random.choice(supports, sampler.support, replace=False)
            queries = random.choice(queries[~self._shared(supports, queries)], sampler.query, replace=False)
            for source, episodes in ((len(self._both.sources) - 1, supports), (0, queries)):
                if len(episodes):
                    placement = self._both.sources[source].placement
                    chosen = placement.bounds[episodes] + random.integers(placement.counts[episodes])
                    indices.append(chosen | source << WINDOW_BITS)
        return Draw(self._both, np.concatenate(indices), (self.settings.batch_size, sampler.support + sampler.query))

    def refreshed(self, mixture: Mixture, position: int) -> Schedule:
        support = None if self._given_support is None else self._given_support.refreshed()
        if mixture is self.mixture and support is self._given_support:
            return self
        return _TaskSchedule(mixture, self.settings, self._sampler, support, live=True)

    def sources(self) -> list[WindowSource]:
        return [self._queries, self._support]
