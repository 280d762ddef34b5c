"""Action chunks: rows relative to a state, and rows that have a normaliser each."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import as_array
from rolloutstore.errors import ArgumentError
from rolloutstore.format.casting import checked_cast, numeric_dtype
from rolloutstore.format.schema import ELEMENT_NAMES, PUBLISHED_NAMES, Column, belongs_to_the_action, by_column
from rolloutstore.sampling.fields.field import Field, StepReader
from rolloutstore.sampling.fields.poses import Pose, element_numbers, move_frame
from rolloutstore.sampling.fields.reader import FLOAT32, Arrays, Cursor, Need, Outputs, Reader
from rolloutstore.sampling.fields.row_format import check_fill
from rolloutstore.sampling.placement import Geometry, RowRange
from rolloutstore.store.store import ReadOnlyStore, snapshot_of


@dataclass(frozen=True, repr=False)
class Relative(Field):
    """As Field, less the row of `to` at the step of its own first row, or the nearest that exists.

    `elements` picks what is subtracted, by default all. The rest, such as a gripper, stay absolute. The elements of
    each of `poses` are given in the frame of that state instead.

    >>> chunks = rs.Windows(store, 8, fields={"action": rs.Relative("action", to="state", elements=range(2))})
    """

    _: KW_ONLY
    to: str
    elements: Sequence[int] | None = None
    poses: Sequence[Pose] = ()

    def __post_init__(self) -> None:
        if self.elements is not None:
            vars(self)["elements"] = element_numbers("elements", self.elements)
        vars(self)["poses"] = poses = tuple(self.poses) if isinstance(self.poses, Iterable) else (self.poses,)
        if not all(isinstance(pose, Pose) for pose in poses):
            raise ArgumentError(f"poses must be a list of rs.Pose, not {self.poses!r:.80}.")
        if len(set(in_poses := _in_poses(self))) < len(in_poses):
            raise ArgumentError("The poses name an element twice. Give each position and rotation its own.")
        super().__post_init__()

    def inverse(self, served: Any, state: Any) -> Any:
        """The stored rows again, from served ones and the state that they are relative to. It needs no store.

        `served` is [..., time, elements] and `state` is [..., elements], as arrays or tensors.

        >>> field = rs.Relative("action", to="state")
        >>> assert field.inverse([[1.0, 2.0]], [10.0, 10.0]).tolist() == [[11, 12]]
        """
        rows, states = as_array(served, np.float64), as_array(state, np.float64)
        if self.normalizer is not None:
            width = np.shape(self.normalizer.center)[-1] if self.pad_to and np.ndim(self.normalizer.center) else None
            rows = self.normalizer.inverse(rows[..., :width])
        if self.pad_to and self.elements is None:
            rows, states = (x[..., : min(rows.shape[-1], states.shape[-1])] for x in (rows, states))
        _check_widths(self, rows.shape[-1], states.shape[-1])
        states = states if states.ndim == rows.ndim else states[..., None, :]
        rows = _moved(self, rows / (self.scale or 1), states, back=True)
        if hasattr(served, "new_tensor"):  # half precision suits small differences, but not a joint's position
            return (served if served.element_size() == 8 else served.float()).new_tensor(rows)
        return rows.astype(np.result_type(np.asarray(served).dtype, np.float32))

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        if geometry.join:
            raise ArgumentError("Relative needs each window to lie in one episode. Make the windows with join=False.")
        return ChunkReader(store, name, self, geometry)

    def prepare_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        raise ArgumentError("add_columns takes no Relative. Pass both columns, and subtract in the function.")


def _in_poses(field: Relative) -> list[int]:
    return [number for pose in field.poses for number in (*pose.position, *pose.rotation)]


def _check_widths(field: Relative, own: int, of_state: int) -> None:
    if field.elements is None and own != of_state:
        raise ArgumentError(
            f"{field.column!r} has {own} elements and {field.to!r} has {of_state}. Name those that they share, as in "
            f"elements=range({min(own, of_state)})."
        )
    if (last := max([*(field.elements or ()), *_in_poses(field)], default=0)) >= min(own, of_state):
        raise ArgumentError(f"There is no element {last}: {field.column!r} has {own}, and {field.to!r} has {of_state}.")


def check_same_joints(attrs: Mapping[str, Any], action: str, state: str, elements: Iterable[int]) -> None:
    """Each of these elements has to mean the same in both columns, as far as their names tell."""

    def listed(attr: str, column: str) -> list[Any]:
        names = by_column(attrs, attr).get(column)
        return list(names) if isinstance(names, list | tuple) else []

    # A column without names most likely has the order in which the other's joints were published.
    own, of_state = (
        listed(ELEMENT_NAMES, one) or listed(PUBLISHED_NAMES, other)
        for one, other in ((action, state), (state, action))
    )
    for at in (at for at in elements if at < min(len(own), len(of_state))):
        if own[at] != of_state[at] and own[at] in of_state:
            order = [of_state.index(name) for name in own if name in of_state]
            raise ArgumentError(
                f"Element {at} would subtract {of_state[at]!r} from {own[at]!r}: the order of {state!r} is "
                f"{of_state!r:.300}, and that of {action!r} seems to be {own!r:.300}. Add a state in the action's "
                f'order, and use that: store.add_columns(lambda rows: {{"ordered_state": rows[:, {order}]}}, '
                f"inputs=[{state!r}]). If they do have one order, give both the same list in attrs[{ELEMENT_NAMES!r}]."
            )


def _moved(field: Relative, rows: NDArray[Any], states: NDArray[Any], *, back: bool) -> NDArray[Any]:
    if field.elements is None:
        amounts = states
    else:
        amounts = np.zeros((*states.shape[:-1], rows.shape[-1]), states.dtype)
        amounts[..., list(field.elements)] = states[..., list(field.elements)]
    moved: NDArray[Any] = rows + amounts if back else rows - amounts
    for pose in field.poses:
        move_frame(pose, rows, states, moved, back=back)
    return moved


def has_a_normalizer_for_each_row(field: Field, column: Column) -> bool:
    """As `windows.stats(per_row=True)` gives."""
    return field.normalizer is not None and np.ndim(field.normalizer.center) > len(column.shape) + bool(field.stack)


class ChunkReader(Reader):
    """Reads a window's rows as they are stored, and then changes them together."""

    row_range: RowRange

    def __init__(self, store: ReadOnlyStore, name: str, field: Field, geometry: Geometry) -> None:
        column, self._name, self._field = store.schema[field.column], name, field
        if field.resize or field.augment or field.channels_first or column.in_array.is_text:
            raise ArgumentError(f"{name!r} takes only vectors of numbers, and no resize, augment or channels_first.")
        as_stored = Field(field.column, offset=field.offset, rows=field.rows, every=field.every, fill="edge")
        self._rows = StepReader(
            store, name, replace(as_stored, stack=field.stack, newest_first=field.newest_first), geometry
        )
        self.row_range, self.columns = self._rows.row_range, (field.column,)
        self._working = np.result_type(column.dtype, np.float32)
        self._dtype = FLOAT32 if field.rescales else self._working
        self._dtype = self._dtype if field.dtype is None else numeric_dtype(field.dtype)
        check_fill(field.fill, name, self._dtype)
        if isinstance(field, Relative):
            self._states, self.columns = snapshot_of(store).column(field.to), (field.column, field.to)
            state = self._states.column
            if len(column.shape) > 1 or len(state.shape) > 1 or state.in_array.is_text:
                raise ArgumentError(
                    f"Relative takes vectors, but {field.column!r} is {column} and {field.to!r} is {state}. Make a "
                    'vector with add_columns, as in lambda rows: {"first": rows[:, 0]}.'
                )
            _check_widths(field, math.prod(column.shape), math.prod(state.shape))
            subtracted = range(math.prod(column.shape)) if field.elements is None else field.elements
            check_same_joints(store.attrs, field.column, field.to, [*subtracted, *_in_poses(field)])
            self._working = np.result_type(self._working, state.dtype)
            # In such a store, an action was chosen on the state of the row before.
            is_late = belongs_to_the_action(field.column) and not belongs_to_the_action(field.to)
            self._state_offset = field.offset - (is_late and store.alignment == "action_first")
        self._check_normalizer(self.outputs(geometry.span)[name][0])

    def _check_normalizer(self, shape: tuple[int, ...]) -> None:
        if (normalizer := self._field.normalizer) is not None:
            own = np.shape(normalizer.center)
            if len(own) > len(shape) or any(a not in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
                raise ArgumentError(
                    f"normalize has the shape {own}, but {self._name!r} is {shape}. Use windows.stats({self._name!r})."
                )
            if not (np.isfinite(normalizer.center).all() and np.isfinite(normalizer.spread).all()):
                raise ArgumentError(f"The statistics for {self._name!r} are not finite. Look for inf or NaN in it.")

    def outputs(self, span: int) -> Outputs:
        return {self._name: (self._rows.outputs(span)[self._name][0], self._dtype)}

    def _state_steps(self, cursor: Cursor) -> Any:
        last = cursor.lengths.take(cursor.episodes) - (not self._states.column.final)
        return np.clip(cursor.starts + self._state_offset, 0, last)

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        yield from self._rows.needs(cursor)
        if isinstance(self._field, Relative):
            yield self._states, cursor.episodes, self._state_steps(cursor), self._state_steps(cursor)

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        field, target = self._field, out[self._name]
        stored = np.empty(target.shape, self._rows.outputs(1)[self._name][1])
        self._rows.fill(cursor, {self._name: stored})
        rows: NDArray[Any] = stored.astype(self._working, copy=False)
        if isinstance(field, Relative):
            states = self._states.read(cursor.episodes, self._state_steps(cursor)).astype(self._working, copy=False)
            vectors = rows.reshape(len(rows), -1, rows.shape[-1] if rows.ndim > 2 + bool(field.stack) else 1)
            rows = _moved(field, vectors, states.reshape(len(rows), 1, -1), back=False).reshape(target.shape)
        if field.scale is not None:
            rows *= self._working.type(field.scale)
        target[...] = checked_cast(field.normalizer(rows) if field.normalizer else rows, self._dtype, repr(self._name))
        if field.fill != "edge" and not cursor.is_simple:
            target[~self.rows_that_exist(cursor)] = field.fill
