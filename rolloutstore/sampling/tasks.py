"""Batches for meta-learning: distinct tasks, each with support and query episodes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.fields.reader import Flags
from rolloutstore.sampling.fields.rows import episode_values, value_columns
from rolloutstore.sampling.schedule import Draw, Sampler, Schedule, Settings, check_distinct_episodes
from rolloutstore.sampling.windows import Windows, _rebuild
from rolloutstore.store.arguments import keep_whole_numbers
from rolloutstore.store.store import Store


@dataclass(frozen=True)
class Tasks(Sampler):
    """Endlessly, `batch_size` distinct values of `by`, and one window from each of distinct episodes of each.

    A batch is [tasks, support + query, time, ...]. `support_from` is another store, view or Windows with the
    same tasks, which then gives the support episodes.
    """

    by: str
    support: int
    query: int
    _: KW_ONLY
    support_from: Store | Windows | None = None
    _is_endless = True

    def __post_init__(self) -> None:
        keep_whole_numbers(self, support=0, query=0)
        if self.support + self.query == 0:
            raise ArgumentError("support and query are both 0. Ask for at least one episode a task.")
        if not isinstance(self.support_from, Store | Windows | None):
            raise ArgumentError(f"support_from must be a store or Windows, not {self.support_from!r:.80}.")

    def _schedule(self, windows: Windows, settings: Settings) -> Schedule:
        support = self.support_from
        if isinstance(support, Store):
            support = _rebuild(support, windows._geometry, windows._fields)
        return _Tasks(windows, settings, self, support)

    def _arguments(self) -> str:
        return f"Tasks({self.by!r}, {self.support}, {self.query})"


def _episodes_by_task(windows: Windows, by: str, live: bool) -> dict[Any, Indices]:
    """The positions of the episodes that give a window. A task may have none.

    On a `live` store, an episode waits until add_columns has given it its task.
    """
    check_distinct_episodes(windows, "Tasks")
    if by not in value_columns(windows.store):
        raise unknown_column(by, value_columns(windows.store), "per-episode value")
    values, column = episode_values(windows.store, by, awaited=live)
    if column.shape:
        raise ArgumentError(f"{by!r} is {column}. A task is named by one number or string.")
    tasks, owners, counts = np.unique(values, return_inverse=True, return_counts=True)
    groups = np.split(np.argsort(owners, kind="stable"), np.cumsum(counts)[:-1])
    is_served = windows._placement.counts > 0
    if by in windows._contents.schema.inputs:
        is_served &= windows._contents.has(by)
    return {task: g[is_served[g]] for task, g in zip(tasks.tolist(), groups, strict=True)}


class _Tasks(Schedule):
    windows: Windows

    def __init__(
        self, windows: Windows, settings: Settings, sampler: Tasks, support: Windows | None, live: bool = False
    ) -> None:
        """On a `live` store, a task that is short of episodes waits for more."""
        super().__init__(windows, settings)
        self._sampler, self._support = sampler, windows if support is None else support
        if self._support._outputs(1) != windows._outputs(1) or self._support._geometry != windows._geometry:
            raise ArgumentError("support_from gives other shapes, dtypes or fields than the windows. Make them alike.")
        self._same_store = self._support._contents.uuid == windows._contents.uuid
        queries = _episodes_by_task(windows, sampler.by, live)
        supports = queries if support is None else _episodes_by_task(support, sampler.by, live)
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
        return np.isin(self.windows._contents.ids[queries], self._support._contents.ids[supports]) & self._same_store

    def _shortage(self, supports: Indices, queries: Indices) -> str:
        sampler = self._sampler
        needed = sampler.query + min(sampler.support, int(self._shared(supports, queries).sum()))
        if self._support is self.windows and len(queries) < sampler.support + sampler.query:
            return f"{len(queries)}, and support + query is {sampler.support + sampler.query}"
        if len(supports) < sampler.support:
            return f"{len(supports)} in support_from, and support is {sampler.support}"
        return f"{len(queries)}, and a query set apart from the support needs {needed}" if len(queries) < needed else ""

    def draw(self, epoch: int, position: int, most: int) -> Draw:
        random, sampler = self.settings.generator("tasks", epoch, position), self._sampler
        pieces = []
        for task in random.choice(len(self._tasks), self.settings.batch_size, replace=False):
            supports, queries = self._tasks[task]
            supports = random.choice(supports, sampler.support, replace=False)
            queries = random.choice(queries[~self._shared(supports, queries)], sampler.query, replace=False)
            for windows, episodes in ((self._support, supports), (self.windows, queries)):
                if len(episodes):
                    placement = windows._placement
                    pieces.append((windows, placement.bounds[episodes] + random.integers(placement.counts[episodes])))
        if self._support is self.windows:
            pieces = [(self.windows, np.concatenate([indices for _, indices in pieces]))]
        return Draw(pieces, (self.settings.batch_size, sampler.support + sampler.query))

    def refreshed(self, windows: Windows, position: int) -> Schedule:
        support = None if self._support is self.windows else self._support.refresh()
        if windows is self.windows and (support is None or support is self._support):
            return self
        return _Tasks(windows, self.settings, self._sampler, support, live=True)

    def sources(self) -> list[Windows]:
        return [self.windows, self._support]
