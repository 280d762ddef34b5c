"""Positions and rotations among the elements of a row, and how they look from another pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rolloutstore.arguments import whole_number
from rolloutstore.errors import ArgumentError
from rolloutstore.indices import Floats

_SIZES = {"quat_xyzw": 4, "quat_wxyz": 4, "rotvec": 3, "euler_xyz": 3, "6d": 6, "6d_columns": 6}
_CONJUGATE = np.array([-1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True)
class Pose:
    """Which elements of a row are a position and a rotation. `position` may be empty.

    `kind` is "quat_xyzw", "quat_wxyz", "rotvec", "euler_xyz" (radians about the fixed axes, as SciPy's lower case),
    "6d" (the matrix's first two rows, as in PyTorch3D) or "6d_columns".

    >>> hand = rs.Pose(position=(0, 1, 2), rotation=(3, 4, 5, 6), kind="quat_xyzw")
    """

    position: Sequence[int]
    rotation: Sequence[int]
    kind: str

    def __post_init__(self) -> None:
        for name in ("position", "rotation"):
            vars(self)[name] = element_numbers(name, getattr(self, name))
        if self.kind not in _SIZES:
            raise ArgumentError(f"kind must be one of {', '.join(_SIZES)}, not {self.kind!r:.60}.")
        if len(self.position) not in (0, 3) or len(self.rotation) != _SIZES[self.kind]:
            raise ArgumentError(
                f"A {self.kind} pose has 3 elements of position and {_SIZES[self.kind]} of rotation, not "
                f"{len(self.position)} and {len(self.rotation)}."
            )


def element_numbers(option: str, given: object) -> tuple[int, ...]:
    if not hasattr(given, "__iter__") or isinstance(given, str):
        raise ArgumentError(f"{option} must list the numbers of elements, as in range(6), not {given!r:.60}.")
    return tuple(whole_number(f"Each of {option}", number, 0) for number in given)


def move_frame(pose: Pose, rows: Floats, states: Floats, out: Floats, *, back: bool) -> None:
    """Writes the rows' pose in the frame of the states' pose, or from there `back` to the world's."""
    position, rotation = list(pose.position), list(pose.rotation)
    frame = _quaternions(states[..., rotation].astype(np.float64), pose.kind)
    turn = frame if back else frame * _CONJUGATE
    own = _quaternions(rows[..., rotation].astype(np.float64), pose.kind)
    out[..., rotation] = _of_kind(_product(turn, own), pose.kind)
    if position and back:
        out[..., position] = _rotated(turn, rows[..., position]) + states[..., position]
    elif position:
        out[..., position] = _rotated(turn, rows[..., position].astype(np.float64) - states[..., position])


def _product(first: Floats, second: Floats) -> Floats:
    """Of quaternions, which are x, y, z, w throughout."""
    v, w, other_v, other_w = first[..., :3], first[..., 3:], second[..., :3], second[..., 3:]
    vector = w * other_v + other_w * v + np.cross(v, other_v)
    return np.concatenate([vector, w * other_w - (v * other_v).sum(-1, keepdims=True)], -1)


def _rotated(turn: Floats, vectors: Floats) -> Floats:
    twice = 2 * np.cross(turn[..., :3], vectors)
    rotated: Floats = vectors + turn[..., 3:] * twice + np.cross(turn[..., :3], twice)
    return rotated


def _unit(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if (lengths == 0).any():
        raise ArgumentError("A pose's rotation is all zeros, or has parallel axes. Check its elements and its kind.")
    unit: Floats = vectors / lengths
    return unit


def _quaternions(rotations: Floats, kind: str) -> Floats:
    if kind.startswith("quat"):
        return _unit(rotations if kind == "quat_xyzw" else rotations[..., [1, 2, 3, 0]])
    if kind == "rotvec":
        angles = np.linalg.norm(rotations, axis=-1, keepdims=True)
        return np.concatenate([rotations * np.sinc(angles / (2 * np.pi)) / 2, np.cos(angles / 2)], -1)
    if kind == "euler_xyz":
        x, y, z = (_quaternions(rotations * axis, "rotvec") for axis in np.eye(3))
        return _product(z, _product(y, x))
    first = _unit(rotations[..., :3])
    second = _unit(rotations[..., 3:] - first * (first * rotations[..., 3:]).sum(-1, keepdims=True))
    of_rows = _from_matrices(np.stack([first, second, np.cross(first, second)], -2))
    return of_rows if kind == "6d" else of_rows * _CONJUGATE


def _from_matrices(matrices: Floats) -> Floats:
    """Each row of `multiples` is the quaternion times four times one of its elements. The largest is the most exact."""
    trace = np.trace(matrices, axis1=-2, axis2=-1)
    skew = (matrices - matrices.swapaxes(-1, -2))[..., [2, 0, 1], [1, 2, 0]]
    multiples = np.empty((*trace.shape, 4, 4))
    multiples[..., :3, :3] = matrices + matrices.swapaxes(-1, -2) + (1 - trace)[..., None, None] * np.eye(3)
    multiples[..., 3, :3], multiples[..., :3, 3], multiples[..., 3, 3] = skew, skew, 1 + trace
    largest = np.diagonal(multiples, axis1=-2, axis2=-1).argmax(-1)
    return _unit(np.take_along_axis(multiples, largest[..., None, None], -2)[..., 0, :])


def _of_kind(turns: Floats, kind: str) -> Floats:
    turns = np.where(turns[..., 3:] < 0, -turns, turns)  # of the two signs, the one that is near no rotation
    if kind.startswith("quat"):
        return turns if kind == "quat_xyzw" else turns[..., [3, 0, 1, 2]]
    if kind == "rotvec":
        halves = np.arctan2(np.linalg.norm(turns[..., :3], axis=-1, keepdims=True), turns[..., 3:])
        vectors: Floats = 2 * turns[..., :3] / np.sinc(halves / np.pi)
        return vectors
    if kind == "euler_xyz":
        # From half the sum and half the difference of roll and yaw, which stay exact where the pitch is 90 degrees.
        x, y, z, w = np.moveaxis(turns, -1, 0)
        half_sum, half_difference = np.arctan2(z + x, w - y), np.arctan2(z - x, w + y)
        pitch = 2 * np.arctan2(np.hypot(z - x, w + y), np.hypot(z + x, w - y)) - np.pi / 2
        angles = np.stack([half_sum - half_difference, pitch, half_sum + half_difference], -1)
        return np.asarray((angles + np.pi) % (2 * np.pi) - np.pi)
    axes = turns * _CONJUGATE if kind == "6d" else turns
    return np.concatenate([_rotated(axes, axis) for axis in np.eye(3)[:2]], -1)
