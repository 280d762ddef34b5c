"""The table of episodes, with what has been measured of them: filtering, sorting and histograms."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.messages import brief, digits_apart
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.filters import TABLE_DIGITS, Matches, scalars
from rolloutstore.view.measures import LONG_RUN, MEANINGS
from rolloutstore.view.survey import Inspection
from rolloutstore.view.traces import rounding_noise

PAGE_ROWS = 100
_BINS = 24
# From what value on a measure is pointed out.
_TROUBLE = {"damaged": 1, "nonfinite": 1, "outliers": 1, "spike": 1, "late": 1, "frozen": LONG_RUN, "idle": LONG_RUN}


class Catalog:
    """As far as the survey has got. Without `trouble`, `return` is the only measure."""

    def __init__(self, store: Snapshot, survey: Inspection, *, trouble: bool = True) -> None:
        stored = store.table()
        columns = {name: stored[name] for name in ("id", "length")}
        self.measures: dict[str, str] = {}  # by the name of their column
        for measure, values in survey.columns().items():
            if trouble or measure == "return":
                name = measure
                while name in stored.schema.names:
                    name += "*"
                columns[name], self.measures[name] = values, measure
        self._name_of = {measure: name for name, measure in self.measures.items()}
        for name in stored.schema.names[3:]:
            # Arrow cannot compare or sort float16. Its shortest digits are what was meant: 0.1, not 0.0999756.
            columns[name] = _widened(stored[name]) if stored[name].type == pa.float16() else stored[name]
        if pc.any(pc.not_equal(stored["source"], "")).as_py():
            columns["source"] = stored["source"]
        self.table = pa.table(columns)

    def columns(self) -> list[dict[str, Any]]:
        return [
            {"name": field.name, "sortable": not pa.types.is_nested(field.type), "numeric": _is_number(field.type)}
            for field in self.table.schema
        ]

    def page(self, query: str, sort: str, descending: bool, offset: int, around: int | None = None) -> dict[str, Any]:
        """With `around`, the page of that id if the filter matches it."""
        selection = Matches(self.table, query)
        if selection.ambiguities and len(selection.rows):  # they may be other episodes than were meant
            raise ArgumentError("\n".join(selection.ambiguities))
        # Of episodes with equally many outliers, the one with the largest is the worst.
        names = [sort, self._name_of["spike"]] if self.measures.get(sort) == "outliers" else [sort]
        keys = pa.table({str(at): scalars(self.table, name).take(selection.rows) for at, name in enumerate(names)})
        direction = "descending" if descending else "ascending"
        rows = selection.rows[pc.sort_indices(keys, [(key, direction) for key in keys.schema.names]).to_numpy()]
        for place in np.flatnonzero(self.table["id"].to_numpy()[rows] == around)[:1].tolist():
            offset = place - place % PAGE_ROWS
        shown = self.table.take(rows[offset : offset + PAGE_ROWS])
        totals = [self._name_of["return"]] if "return" in self._name_of else []
        return {
            "matches": len(rows),
            "offset": offset,
            "sort": sort,
            "ids": shown["id"].to_pylist(),
            "columns": self.columns(),
            "rows": cells(shown),
            "measures": [self._summary(name, measure) for name, measure in self.measures.items()],
            "doubts": selection.ambiguities,
            "undecided": selection.undecided,
            "histograms": [
                {"name": name, **histogram(self.table[name].take(selection.rows).drop_null().to_numpy())}
                for name in (*totals, "length")
            ],
        }

    def _summary(self, name: str, measure: str) -> dict[str, Any]:
        summary: dict[str, Any] = {"name": name, "meaning": MEANINGS[measure]}
        if least := _TROUBLE.get(measure):
            summary["least"] = least
            summary["count"] = count = int((self.table[name].drop_null().to_numpy() >= least).sum())
            summary["hidden"] = not count and measure in ("damaged", "spike")
        if least and measure != "spike":  # which has the same episodes as `outliers`, and puts them in order
            summary["filter"] = f"{name} = true" if measure == "damaged" else f"{name} >= {least}"
            summary["sort"] = self._name_of["spike"] if measure == "outliers" else name
        return summary


def cells(table: pa.Table) -> list[tuple[str, ...]]:
    columns = [[brief(value, TABLE_DIGITS) for value in column.to_pylist()] for column in table.columns]
    return list(zip(*columns, strict=True))


def _widened(column: pa.ChunkedArray) -> pa.Array:
    return pa.array(column.to_numpy().astype(str).astype(np.float32), mask=column.is_null().to_numpy())


def histogram(values: NDArray[Any]) -> dict[str, Any]:
    finite = values[np.isfinite(values)]
    if not len(finite):
        return {"counts": [], "edges": [], "note": f"{len(values):,} not finite" if len(values) else ""}
    low, high = finite.min().item(), finite.max().item()
    most = min(_BINS, 2 * math.isqrt(len(finite)) + 2)
    if values.dtype.kind == "i":  # bins of a whole width, or some would hold more lengths than others
        width = -(-(high - low + 1) // most)
        edges = np.arange(low, high + width + 1, width)
    else:
        shares = np.linspace(0, 1, most + 1 if high - low > rounding_noise(values.dtype, low, high) else 2)
        edges = np.sort(low * (1 - shares) + high * shares)
    bins = (np.searchsorted(edges, finite, side="right") - 1).clip(0, len(edges) - 2)
    left_out = f", {len(values) - len(finite):,} not finite" if len(finite) < len(values) else ""
    digits = digits_apart(edges[0].item(), edges[1].item()) if len(edges) > 2 else 4
    return {
        "counts": np.bincount(bins, minlength=len(edges) - 1).tolist(),
        "edges": [brief(edge, digits) for edge in (*edges[:-1].tolist(), high)],
        "note": f"mean {brief(float((finite / len(finite)).sum()))}{left_out}",
    }


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))
