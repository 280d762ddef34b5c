"""A user's function over batches of rows or over whole episodes, with its inputs prepared and its outputs checked."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rolloutstore.arguments import listed, whole_number
from rolloutstore.computing.fingerprint import fingerprint_of
from rolloutstore.errors import ArgumentError, SchemaError, add_note, unknown_column, with_advice
from rolloutstore.format.casting import checked_cast, numeric_dtype
from rolloutstore.format.schema import RESERVED_VALUES, Column, Schema, describe
from rolloutstore.kernel.draw import locate
from rolloutstore.messages import counted
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.writing.episode_input import as_ragged_rows, flatten
from rolloutstore.writing.new_segment import Rows, as_values


@runtime_checkable
class Prepared(Protocol):
    """An input such as a Field, which casts, scales or transposes its column's rows."""

    @property
    def column(self) -> str: ...

    def prepare_rows(self, rows: NDArray[Any]) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Output:
    """What one call gave: rows that follow those of the call before, and values of the episode with this id."""

    steps: float
    rows: Mapping[str, Rows]
    columns: Mapping[str, Column]
    values: Mapping[str, NDArray[Any] | None] = field(default_factory=dict)
    id: int = -1


class UserFunction(ABC):
    def __init__(
        self,
        batch_size: int,
        per_episode: Sequence[str],
        function: Callable[..., Any],
        inputs: Sequence[Any],
        outputs: Sequence[str] | None,
        dtype: DTypeLike | None,
        device: Any,
        ragged: str | Sequence[str],
    ) -> None:
        self._batch_size, self._per_episode = batch_size, set(listed(per_episode))
        # The outputs whose rows have changing length, with their columns once those are known.
        self._ragged: dict[str, Column | None] = dict.fromkeys(listed(ragged))
        self._inputs: list[str | Prepared] = list(inputs) if isinstance(inputs, list | tuple) else [inputs]  # type: ignore[list-item]
        if not self._inputs or not all(isinstance(x, str | Prepared) for x in self._inputs):
            raise ArgumentError(f"inputs must list one or more column names or Fields, not {inputs!r}.")
        self.inputs = [x if isinstance(x, str) else x.column for x in self._inputs]
        self._outputs = [outputs] if isinstance(outputs, str) else outputs
        if self._outputs is not None and len(set(self._outputs)) != len(self._outputs):
            raise ArgumentError(f"outputs must be distinct names, not {outputs!r}.")
        if not callable(function):
            raise ArgumentError(f"function must be a function or a torch module, not {function!r:.80}.")
        self._dtype = None if dtype is None else numeric_dtype(dtype)
        # Without the columns' names, so that it outlasts a rename. It is taken before a call can change any state.
        formats = [None if isinstance(x, str) else {**vars(x), "column": None} for x in self._inputs]
        self.fingerprint = fingerprint_of([function, formats, self._outputs, self._dtype, type(self).__name__])
        self._uses_torch = device is not None or hasattr(getattr(function, "__self__", function), "named_parameters")
        if self._uses_torch:
            from rolloutstore.devices import OnArrays

            function = OnArrays(function, device)
        self._function = function

    def running(self) -> AbstractContextManager[None]:
        """Meanwhile a torch module is in eval mode."""
        function: Any = self._function
        return function.evaluating() if self._uses_torch else nullcontext()

    @abstractmethod
    def check_inputs(self, schema: Schema) -> None: ...

    @abstractmethod
    def over(self, episodes: Snapshot) -> Iterator[Output]:
        """The outputs for all rows of these episodes, in order."""

    def _call(self, arguments: Sequence[Any]) -> dict[str, Any]:
        try:
            returned = self._function(*arguments)
        except Exception as error:
            given = {
                name: f"{a.dtype}{list(a.shape)}" if isinstance(a, np.ndarray) else f"{a!r:.40}"
                for name, a in zip(self.inputs, arguments, strict=True)
            }
            add_note(error, f"The function was given {given}. `scale` gives float32, and `channels_first` transposes.")
            raise
        results = flatten(self._named(returned))
        if not results:
            raise SchemaError("The function returned no columns. Return a dict such as {'mu': ..., 'logvar': ...}.")
        return results

    def _rows(self, name: str, output: Any) -> Rows:
        if (rows := as_ragged_rows(name, output, self._ragged.get(name), self._dtype, name in self._ragged)) is None:
            return self._cast(name, output)
        self._ragged[name] = describe(name, rows.dtype, rows.shape[1:])
        return rows

    def _cast(self, name: str, output: Any) -> NDArray[Any]:
        try:
            array = np.asarray(output)
        except ValueError:
            raise SchemaError(f"The output {name!r} is ragged. Only the first axis of its rows may vary.") from None
        if self._dtype is None or array.dtype.kind not in "biuf":
            return array
        return checked_cast(array, self._dtype, f"The output {name!r}")

    def _named(self, result: Any) -> Mapping[str, Any]:
        if hasattr(result, "_asdict") and self._outputs is None:
            result = result._asdict()
        if isinstance(result, Mapping):
            if not set(self._outputs or ()) <= result.keys():
                raise ArgumentError(f"outputs is {self._outputs}, but the function returned {list(result)}.")
            return {name: result[name] for name in self._outputs or result}
        parts = result if isinstance(result, tuple) else (result,)
        if self._outputs is None or len(self._outputs) != len(parts):
            raise with_advice(
                ArgumentError,
                f"The function returned {counted(len(parts), 'unnamed value')}, but outputs is {self._outputs}.",
                "Return a dict, or name each value, as in outputs=['mu', 'logvar'].",
                "Return a dict, or name each value, as in -o mu -o logvar.",
            )
        return dict(zip(self._outputs, parts, strict=True))


class RowFunction(UserFunction):
    """Its outputs have the history and final rows that all inputs have."""

    def check_inputs(self, schema: Schema) -> None:
        for name in self.inputs:
            if name in schema.values:
                raise ArgumentError(f"{name!r} is a per-episode value. To use it as an input, pass per='episode'.")
            schema.column(name)

    def over(self, episodes: Snapshot) -> Iterator[Output]:
        views = [episodes.column(name) for name in self.inputs]
        history, final = min(view.column.history for view in views), all(view.column.final for view in views)
        bounds = np.concatenate([[0], np.cumsum(episodes.lengths + history + final)])
        steps_per_row = episodes.lengths.sum() / bounds[-1]
        for start in range(0, int(bounds[-1]), self._batch_size):
            positions = np.arange(start, min(start + self._batch_size, bounds[-1]))
            owners = locate(bounds, positions)
            stored = [view.read(owners, positions - bounds[owners] - history) for view in views]
            results = self._call([_prepared(x, rows) for x, rows in zip(self._inputs, stored, strict=True)])
            rows = {name: self._rows(name, value) for name, value in results.items()}
            for name, array in rows.items():
                if array.shape[:1] != positions.shape:
                    raise SchemaError(
                        f"For {len(positions)} input rows, the function gave {name!r} the shape {array.shape}. "
                        "Return one row for each."
                    )
            columns = {name: describe(name, a.dtype, a.shape[1:], history, final) for name, a in rows.items()}
            yield Output(len(positions) * steps_per_row, rows, columns)


class EpisodeFunction(UserFunction):
    """It gets a column as `episode[name][:]` gives it, and a per-episode value as `episode.meta.get(name)` does."""

    def check_inputs(self, schema: Schema) -> None:
        known = [*schema.visible, *schema.values, *RESERVED_VALUES]
        for name in set(self.inputs).difference(known):
            raise unknown_column(name, known)

    def over(self, episodes: Snapshot) -> Iterator[Output]:
        for position, (id, length) in enumerate(zip(episodes.ids.tolist(), episodes.lengths.tolist(), strict=True)):
            results = self._call([self._argument(x, episodes, position) for x in self._inputs])
            for name in self._per_episode - results.keys():
                raise ArgumentError(f"per_episode names {name!r}, but the function returned {list(results)}.")
            names = [n for n, v in results.items() if n in self._per_episode or _is_one_value(v)]
            given = as_values({name: results[name] for name in names})
            values = {name: self._cast(name, given[name]) if name in given else None for name in names}
            rows = {name: self._rows(name, v) for name, v in results.items() if name not in names}
            for name, array in rows.items():
                if array.shape[0] - length not in (0, 1):
                    raise SchemaError(
                        f"Episode {id} has {length} steps, and the function gave {name!r} the shape {array.shape}. "
                        f"Return {length} or {length + 1} rows, or pass per_episode=[{name!r}] if it is one value."
                    )
            columns = {name: describe(name, a.dtype, a.shape[1:], 0, a.shape[0] > length) for name, a in rows.items()}
            yield Output(length, rows, columns, values, id)

    def _argument(self, given: str | Prepared, episodes: Snapshot, position: int) -> Any:
        name = given if isinstance(given, str) else given.column
        if name in episodes.schema.columns:
            view = episodes.column(name)
            return _prepared(given, view.read_run(position, 0, int(episodes.lengths[position]) + view.column.final))
        if name in RESERVED_VALUES:
            cell = episodes.take(np.array([position])).table()[name][0].as_py()
            value = as_values({name: cell}).get(name)
        else:
            value = episodes.values(position).get(name)
        if value is not None:
            value = _prepared(given, value[None])[0, ...]
        return value.item() if value is not None and not value.shape else value


def _is_one_value(output: Any) -> bool:
    return not isinstance(output, list | tuple) and not np.ndim(output)


def _prepared(given: str | Prepared, rows: NDArray[Any]) -> Any:
    if rows.dtype.hasobject and isinstance(rows[0], np.ndarray):  # of changing length, and still in their file
        return [_prepared(given, np.array(row)) for row in rows]
    return rows if isinstance(given, str) else given.prepare_rows(rows)


def user_function(per: str, batch_size: int, per_episode: Sequence[str], *arguments: Any) -> UserFunction:
    if per != "episode" and (per != "step" or per_episode):
        raise ArgumentError(f"per must be 'step' or 'episode', and per_episode needs the latter, not {per!r}.")
    kind = EpisodeFunction if per == "episode" else RowFunction
    return kind(whole_number("batch_size", batch_size, 1), per_episode, *arguments)
