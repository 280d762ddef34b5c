"""Pickled pandas objects, rebuilt from the calls that `inert` recorded. pandas itself is not needed."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from rolloutstore.ingest.limits import Budget
from rolloutstore.ingest.protocol import Attribute, Unstorable

from .arrow import arrow_values
from .inert import Call, raw_bytes

_UNITS = {7: "s", 8: "ms", 9: "us", 10: "ns"}  # as pandas numbers them


class Pandas:
    """A frame becomes a dict of columns, with its index among them. `build` rebuilds any other recorded object."""

    def __init__(self, build: Callable[[Any], Any], budget: Budget) -> None:
        self._build, self._budget = build, budget

    def rebuilt(self, call: Call) -> Any:
        name, state = call.name, call.state
        if name in ("DataFrame", "Series"):
            return self._table(state, is_series=name == "Series")
        if name in ("_unpickle_timestamp", "_timedelta_unpickle"):  # a timestamp counts from 1970 in UTC
            unit = _UNITS[call.args[-1]] if len(call.args) in (2, 4) else "ns"
            return np.array(call.args[0], f"{'M' if name == '_unpickle_timestamp' else 'm'}8[{unit}]")[()]
        if name.endswith("nat_unpickle"):
            return np.datetime64("NaT", "ns")
        if name.startswith("_new_"):
            return next(iter(self._levels(call).values()))
        if isinstance(state, tuple) and "NDArrayBacked" in name:
            kind, data = state[:2]
            if getattr(kind, "name", "") == "CategoricalDtype":
                return _picked(self._build(kind.state["categories"]), self._build(data))
            return self._build(data)
        if isinstance(state, dict) and "_mask" in state:
            return np.ma.array(self._build(state["_data"]), mask=self._build(state["_mask"]))
        if isinstance(state, dict) and "_pa_array" in state:
            return self._arrow(state["_pa_array"])
        return Unstorable(f"it is a pandas {name}; save the frame with to_parquet")

    def _table(self, state: dict[str, Any], is_series: bool) -> Any:
        manager = state.get("_mgr") or state["_data"]
        if manager.args:
            blocks, axes = [block.args[:2] for block in manager.args[0]], manager.args[1]
        else:  # a series, or a frame of pandas 1.2 or earlier
            old = manager.state[3]["0.14.1"]
            blocks, axes = [(block["values"], block["mgr_locs"]) for block in old["blocks"]], old["axes"]
        if is_series:
            values, labels = self._build(blocks[0][0]), self._labels(axes[0])
            is_record = all(isinstance(label, str) for label in labels) and len(set(labels)) == len(labels) > 0
            return dict(zip(labels, values, strict=True)) if is_record else values
        columns: dict[int, Any] = {}
        for block, places in blocks:
            values = self._build(block)
            places = range(*places.args) if getattr(places, "name", "") == "slice" else self._build(places).tolist()
            columns |= dict(zip(places, values if getattr(values, "ndim", 1) == 2 else [values], strict=True))
        table = {} if axes[1].args[0].name == "RangeIndex" and not axes[1].args[1]["name"] else self._levels(axes[1])
        for place, label in enumerate(map(str, self._labels(axes[0]))):
            while label in table:
                label += "_"
            table[label] = _without_nan_in_text(columns[place])
        return {str(key): Attribute(value) for key, value in self._build(state.get("attrs", {})).items()} | table

    def _levels(self, index: Call) -> dict[str, Any]:
        """The columns of an index, by their names."""
        kind, parts = index.args[0].name, index.args[1]
        if kind == "MultiIndex":
            levels = map(_picked, self._build(parts["levels"]), self._build(parts["codes"]))
            names = [str(name or f"index_{at}") for at, name in enumerate(parts["names"])]
            return dict(zip(names, levels, strict=True))
        if kind == "RangeIndex":
            bounds = parts["start"], parts["stop"], parts["step"]
            self._budget.spend(8 * len(range(*bounds)))
            return {str(parts["name"] or "index"): np.arange(*bounds)}
        return {str(parts.get("name") or "index"): self._build(parts["data"])}

    def _labels(self, index: Call) -> list[Any]:
        """Those of several levels are joined, so that ("obs", "x") gives `obs/x`."""
        levels = [list(level) for level in self._levels(index).values()]
        if len(levels) == 1:
            return levels[0]
        return ["/".join(filter(None, map(str, parts))) for parts in zip(*levels, strict=True)]

    def _arrow(self, call: Call) -> Any:
        arrays = []
        for chunk in call.args[0] if call.name == "chunked_array" else [call]:
            kind, length, _, offset, buffers = chunk.args[0][:5]
            if kind.name != "type_for_alias":
                return Unstorable("it is a column of nested Arrow values; save the frame with to_parquet")
            memory = [None if buffer is None else pa.py_buffer(raw_bytes(buffer)) for buffer in buffers]
            arrays.append(pa.Array.from_buffers(pa.type_for_alias(kind.args[0]), length, memory, offset=offset))
            arrays[-1].validate(full=True)
        return arrow_values(pa.concat_arrays(arrays), self._budget) if arrays else []


def _picked(values: Any, codes: Any) -> Any:
    """A code of -1 stands for a missing value."""
    return [None if code < 0 else values[code] for code in codes.tolist()]


def _without_nan_in_text(column: Any) -> Any:
    """Among text, lists or arrays, pandas marks a missing cell with NaN."""
    if isinstance(column, np.ndarray) and column.dtype.hasobject:
        return [None if isinstance(cell, float) and cell != cell else cell for cell in column]
    return column
