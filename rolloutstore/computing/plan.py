"""Decides, for each output of a function, whether add_columns fills it in, resumes it or starts it anew."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.computing.user_function import Output, UserFunction
from rolloutstore.errors import SchemaError, with_advice
from rolloutstore.format.codec_choice import has_encoded_frames
from rolloutstore.format.schema import RESERVED_VALUES, extra_rows
from rolloutstore.format.segment import SegmentEntry
from rolloutstore.kernel.draw import locate
from rolloutstore.store.snapshot import Snapshot, snapshot_of_segments
from rolloutstore.writing.edits import AFTER_ANOTHER

# Float16 storage and GPU kernels both round. Another model's output is much further off.
_ROUNDING_TOLERANCE = 0.01


class ColumnPlan:
    """`keys` has the name in the manifest of each column that is continued. The others have yet to be started."""

    def __init__(self, root: Path, store: Snapshot, function: UserFunction, replace: bool | None) -> None:
        self._store, self._function, self._schema = store, function, store.schema
        self.sample = self._first_output(root)
        self.outputs = [*self.sample.columns, *self.sample.values]
        self.overwritten = [name for name in self.outputs if name in function.inputs]
        self.replace = self._checked_replace(replace)
        self.keys: dict[str, str] = {}
        self._check_names()
        existing = [name for name in self.outputs if name in self._schema.columns or name in self._schema.values]
        if not self.replace:
            self._check_can_fill(existing)
            self.keys = {name: name for name in existing if name in self.sample.columns}
        unfinished = {
            name: token
            for token, name in self._schema.pending.items()
            if name not in self.keys and self._schema.columns[token] == self.sample.columns.get(name)
        }
        if self.replace is False or self._made(unfinished):
            self.keys |= unfinished

    def _first_output(self, root: Path) -> Output:
        """Of recorded rows if there are any, since a function that replaced its input may not take its own output."""
        store, replaced = self._store, [name for name in self._function.inputs if name in self._schema.replaced]
        marks = [marked for name in replaced if (marked := store.marked_missing(name)) is not None]
        position = int(marks[0].argmax()) if marks else 0
        episodes = snapshot_of_segments(root, store.manifest, without_marks(store.entry(position), replaced))
        return next(self._function.over(episodes.take(np.flatnonzero(episodes.ids >= store.ids[position]))))

    def _checked_replace(self, replace: bool | None) -> bool | None:
        """A function that has replaced its own input must not run over its results again."""
        latest = {self._schema.functions.get(name, "").removesuffix(AFTER_ANOTHER) for name in self.overwritten}
        has_run = all(name in self._schema.inputs_of(name) for name in self.overwritten)
        if not (replace and has_run and latest == {self._function.fingerprint}):
            return replace
        if all(self._store.marked_missing(name) is None for name in self.overwritten):
            raise with_advice(
                SchemaError,
                f"This function has already replaced {self.overwritten[0]!r}, and would now be applied twice.",
                "Leave replace=True out, and it only fills in newer episodes.",
                "Leave --replace out, and it only fills in newer episodes.",
            )
        return None

    def _check_names(self) -> None:
        for name in self.sample.values:
            if name in self._schema.columns or name in RESERVED_VALUES:
                raise SchemaError(f"The output {name!r} is one value an episode, but has a column's name. Rename it.")
        for name in self.sample.columns:
            if name in self._schema.values or name in RESERVED_VALUES:
                raise SchemaError(f"The output {name!r} has the name of a per-episode value. Rename it.")

    def _check_can_fill(self, names: list[str]) -> None:
        schema = self._schema
        for name in names:
            was, now = schema.columns.get(name) or schema.values[name], self.sample.columns.get(name)
            is_own_result = name in self.overwritten and self._has_same_fingerprint(name)
            if not schema.is_computed(name) or (now not in (None, was) and not is_own_result):
                gives = "" if now is None else f", and the function gives {now}"
                raise with_advice(
                    SchemaError,
                    f"The store already has a column {name!r}, of {was}{gives}.",
                    "Pass replace=True to replace it, or choose another name.",
                    "Pass --replace to replace it, or choose another name.",
                )
        if self.replace is None and not self._made({name: name for name in names}):
            advice = "Pass {} to compute all of it again, or {} to keep it and fill only episodes that lack it."
            raise with_advice(
                SchemaError,
                f"The stored {', '.join(map(repr, names))} came from another function, or this one is random.",
                advice.format("replace=True", "replace=False"),
                advice.format("--replace", "--keep"),
            )

    def _has_same_fingerprint(self, key: str) -> bool:
        function, schema = self._function, self._schema
        recorded = schema.functions.get(key), schema.inputs.get(key)
        return function.fingerprint is not None and recorded == (function.fingerprint, tuple(function.inputs))

    def _made(self, keys: dict[str, str]) -> bool:
        """Whether what is stored under these keys is this function's output.

        With the same fingerprint, one call has to agree too, since a function may read a file or be random. With
        another, as after an upgrade of Python, every stored row has to come out again exactly.
        """
        is_known = all(map(self._has_same_fingerprint, keys.values()))
        if any(key in self.overwritten for key in keys.values()):
            return is_known  # the rows that it was given are gone
        if is_known:
            pairs = (pair for name, key in keys.items() if (pair := next(self._new_and_stored(name, key), None)))
            return self._is_lossy(keys.values()) or all(_is_close(*pair) for pair in pairs)
        return all(_is_equal(*pair) for name, key in keys.items() for pair in self._new_and_stored(name, key))

    def _is_lossy(self, keys: Collection[str]) -> bool:
        entries = self._store.manifest.segments
        return any(has_encoded_frames(entry.columns[key]) for entry in entries for key in keys if key in entry.columns)

    def _new_and_stored(self, name: str, key: str) -> Iterator[tuple[Any, NDArray[Any]]]:
        """What each call gives and what is stored for it, in the batches that a run would form."""
        store = self._store.take(np.flatnonzero(self._store.has(key)))
        for _, positions in store.by_segment():
            episodes, done = store.take(positions), 0
            for number, output in enumerate(self._function.over(episodes)):
                if name in self.sample.values:
                    yield output.values.get(name), episodes.values(number)[key]
                    continue
                view = episodes.column(key)
                bounds = np.append(0, np.cumsum(episodes.lengths + extra_rows(view.column)))
                rows = np.arange(done, min(done + output.rows[name].shape[0], bounds[-1]))
                owners, done = locate(bounds, rows), done + len(rows)
                yield output.rows[name][:], view.read(owners, rows - bounds[owners] - view.column.history)


def without_marks(entry: SegmentEntry, names: Collection[str]) -> SegmentEntry:
    """So that the recorded rows of these replaced columns can be read."""
    return entry.changed(missing={name: ranks for name, ranks in entry.missing.items() if name not in names})


def _is_equal(new: Any, stored: NDArray[Any]) -> bool:
    if stored.dtype.hasobject and stored.shape and isinstance(stored[0], np.ndarray):  # rows of changing length
        return len(new) == len(stored) and all(map(_is_equal, new, stored))
    are_floats = new is not None and new.dtype.kind == stored.dtype.kind == "f"
    return bool(np.array_equal(new, stored, equal_nan=are_floats))


def _is_close(new: Any, stored: NDArray[Any]) -> bool:
    if stored.dtype.hasobject and stored.shape and isinstance(stored[0], np.ndarray):
        return len(new) == len(stored) and all(map(_is_close, new, stored))
    if new is None or new.dtype.kind != "f" or stored.dtype.kind != "f" or new.shape != stored.shape:
        return _is_equal(new, stored)
    new, stored = new.astype(np.float64), stored.astype(np.float64)
    finite = stored[np.isfinite(stored)]
    spread = finite.std() if finite.size else 0.0
    rounding = 2 * float(np.finfo(np.float16).eps)
    return bool(np.allclose(new, stored, rounding, _ROUNDING_TOLERANCE * spread, equal_nan=True))
