"""Where in an episode its trouble lies: the column, the step and the worst elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.indices import Indices
from rolloutstore.messages import brief

_NAMED_ELEMENTS = 5
_WORST_FIRST = ("damaged", "nonfinite", "outliers", "late", "frozen", "idle")


@dataclass
class Finding:
    measure: str
    column: str
    step: int | None = None  # where it begins, or where the largest outlier lies. None in a per-episode value
    count: int = 0
    element: int | None = None
    error: str = ""
    largest: str = ""  # of the outliers, or of a late stream's ages
    more: int = 0  # on a column's last finding, the elements with such trouble that are not named
    severity: float = 0

    def rank(self) -> tuple[int, float]:
        return _WORST_FIRST.index(self.measure), -(self.severity or self.count)


class Tally:
    """The values that are not finite, or those that are too large, in each element of one column of one episode."""

    def __init__(self, measure: str, column: str, size: int) -> None:
        self._measure, self._column = measure, column
        self._counts, self._steps, self._worst = np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size)

    def add(self, steps: Indices, rows: NDArray[Any], flags: NDArray[np.bool_]) -> None:
        """`rows` and `flags` are [steps, elements]."""
        # Values that are not finite are all equally bad, so the first one stays the worst.
        values = np.where(flags, rows, 0) if self._measure != "nonfinite" else flags.astype(np.int8)
        places = abs(values).argmax(axis=0)
        worst = np.take_along_axis(values, places[None], axis=0)[0]
        is_worse = abs(worst) > abs(self._worst)
        self._worst[is_worse], self._steps[is_worse] = worst[is_worse], steps[places[is_worse]]
        self._counts += flags.sum(axis=0)

    def findings(self) -> list[Finding]:
        have_sizes, elements = self._measure != "nonfinite", np.flatnonzero(self._counts)
        severities = abs(self._worst) if have_sizes else self._counts
        named = elements[np.lexsort((self._steps[elements], -severities[elements]))[:_NAMED_ELEMENTS]]
        found = [
            Finding(
                self._measure,
                self._column,
                int(self._steps[element]),
                int(self._counts[element]),
                element,
                largest=brief(self._worst[element]) if have_sizes else "",
                severity=float(severities[element]),
            )
            for element in named.tolist()
        ]
        if found:
            found[-1].more = len(elements) - len(found)
        return found
