"""An episode that is being written step by step."""

import copy
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Self

from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.format import disk
from rolloutstore.format.disk import RowSpool
from rolloutstore.format.schema import Column, describe, is_wide
from rolloutstore.writing.episode_input import RaggedItems, flatten, has_dtype


class _StepRows:
    """Wide rows stream to disk. Narrow ones wait in a list, so that a first reward of 0 fixes no dtype."""

    def __init__(self, path: Path, column: Column, typed: bool) -> None:
        self._column = column
        self._spool = RowSpool(path, column) if typed and is_wide(column) else None
        self._rows: list[Any] = []

    def check(self, name: str, column: Column, value: Any) -> None:
        first = self._column
        if (column.shape, column.is_text) != (first.shape, first.is_text) or (self._spool and column != first):
            raise SchemaError(
                f"{name!r} is {column} in this step, and was {first} in the first. Keep it the same, or if its length "
                f"changes, open the Writer with ragged=[{name!r}]."
            )

    def append(self, value: Any) -> None:
        if self._spool:
            self._spool.append(np.asarray(value, self._column.dtype))
        else:
            self._rows.append(
                np.array(value) if has_dtype(value) and not self._column.is_text else copy.deepcopy(value)
            )

    def rows(self) -> Any:
        return self._spool.rows() if self._spool else self._rows


class _RaggedStepRows:
    """Rows of changing length stream to disk as items. The first row that has any fixes their dtype and shape."""

    def __init__(self, path: Path, column: Column, typed: bool) -> None:
        self._path, self._column, self._spool = path, column, RowSpool(path, column.item)
        self._counts: list[int] = []

    def check(self, name: str, column: Column, value: Any) -> None:
        if len(value) and any(self._counts) and column != self._column:
            raise SchemaError(f"{name!r} is {column} in this step, and was {self._column}. Only its length may change.")

    def append(self, value: Any) -> None:
        items = np.asarray(value)
        if len(items) and not any(self._counts):
            self._column = Column(items.dtype.newbyteorder("="), (None, *items.shape[1:]))
            self._spool = RowSpool(self._path, self._column.item)
        if len(items):
            self._spool.append(items.astype(self._column.dtype, copy=False))
        self._counts.append(len(items))

    def rows(self) -> Any:
        return (
            RaggedItems(self._spool.rows(), self._counts)
            if any(self._counts)
            else [self._spool.rows()] * len(self._counts)
        )


class OpenEpisode:
    """From `Writer.episode()`. It joins the writer at `end()`, or when its `with` block ends normally.

    >>> with writer.episode() as episode:
    ...     for t in range(10):
    ...         episode.step(obs=[t, t], action=1)
    """

    def __init__(
        self,
        scratch: Path,
        meta: Mapping[str, Any],
        ragged: Collection[str],
        finish: Callable[[dict[str, Any], dict[str, Any]], None],
    ) -> None:
        self._scratch, self._ragged, self._finish = scratch, ragged, finish
        self._columns: dict[str, _StepRows | _RaggedStepRows] = {}
        self._steps = 0
        self._open = True
        self.meta = copy.deepcopy(dict(meta))
        """The per-episode values. They may be set until the episode ends."""

    def __len__(self) -> int:
        return self._steps

    def step(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Adds a copy of one step. Every step has the same columns. A refused step changes nothing.

        >>> writer.episode().step({"obs/position": [0.0, 0.5]}, action=1)
        """
        row = flatten({**(values or {}), **named})
        if not row or (self._steps and row.keys() != self._columns.keys()):
            expected = f"the first had {list(self._columns)}" if self._steps else "it needs at least one"
            raise SchemaError(f"This step has the columns {list(row)}, but {expected}.")
        self._append(row)
        self._steps += 1

    def end(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Ends the episode, with the observation after its last action if there is one.

        >>> episode = writer.episode()
        >>> episode.step(obs=[0.0, 0.5], action=1)
        >>> episode.end(obs=[0.1, 0.5])
        """
        final = flatten({**(values or {}), **named})
        if self._steps and not final.keys() < self._columns.keys():
            raise SchemaError(
                f"end() got {list(final)}, but takes only observations among {list(self._columns)}. "
                "At least one column, such as the action, has no final row."
            )
        self._append(final if self._steps else {})
        try:
            with disk.storage_errors(f"write to {str(self._scratch)!r}"):
                self._finish({name: rows.rows() for name, rows in self._columns.items()}, self.meta)
        finally:
            self.discard()

    def discard(self) -> None:
        """Drops this episode and no other.

        >>> writer.episode().discard()
        """
        self._open, self._columns = False, {}
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _append(self, row: Mapping[str, Any]) -> None:
        if not self._open:
            raise ArgumentError("This episode has ended. Start another with writer.episode().")
        columns = {name: _describe_row(name, value, name in self._ragged) for name, value in row.items()}
        if not self._steps:
            self._columns = {
                name: (_RaggedStepRows if column.is_ragged else _StepRows)(
                    self._scratch / str(number), column, has_dtype(row[name])
                )
                for number, (name, column) in enumerate(columns.items())
            }
        for name, column in columns.items():
            self._columns[name].check(name, column, row[name])
        try:
            with disk.storage_errors(f"write to {str(self._scratch)!r}"):
                if not self._steps:
                    self._scratch.mkdir(exist_ok=True)
                for name, value in row.items():
                    self._columns[name].append(value)
        except BaseException:
            self.discard()  # some columns have the row and some do not
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._open and kind is None and self._steps:
            self.end()
        self.discard()


def _describe_row(name: str, value: Any, is_ragged: bool) -> Column:
    try:
        array = np.asarray(value)
    except ValueError:
        raise SchemaError(f"{name!r} is ragged in this step. Pad it to one shape.") from None
    if array.dtype.kind == "O" and not isinstance(value, str):
        raise SchemaError(f"{name!r} is a {type(value).__name__} in this step. Give a number, array or string.")
    if is_ragged and not array.ndim:
        raise SchemaError(f"{name!r} is one value in this step, but has rows of changing length. Give a list or array.")
    return describe(name, array.dtype, (None, *array.shape[1:]) if is_ragged else array.shape)
