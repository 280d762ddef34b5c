"""`bgr`, `gray` and `resize`, for the columns whose rows are pictures."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.arguments import picture_sizes, size_for
from rolloutstore.errors import ArgumentError
from rolloutstore.ingest.align import is_near
from rolloutstore.ingest.names import find_roles
from rolloutstore.ingest.options import ALL_PICTURES, Options
from rolloutstore.ingest.protocol import SourceEpisode
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.rows import ARRAYS, Array, FrameRows, mapped
from rolloutstore.media.encoded import encoded_of

PICTURES_CHANGED = "<pictures>"  # among `Notes.names` once an option has found a column to change
_LUMA = (0.299, 0.587, 0.114)


def is_picture(array: Array) -> bool:
    return pictures.is_picture(array.dtype, array.shape[1:])


def has_colour(array: Array) -> bool:
    return is_picture(array) and _planes(array[0:0]).shape[1] in (3, 4)


def with_red_and_blue_swapped(array: Array) -> Array:
    """Encoded frames keep their bytes, and are swapped as they are decoded."""

    def swap(rows: NDArray[Any]) -> NDArray[Any]:
        rows = rows.copy()
        _planes(rows)[:, :3] = _planes(rows)[:, 2::-1].copy()
        return rows

    swapped, encoded = mapped(array, swap), encoded_of(array)
    if not isinstance(array, FrameRows):
        return swapped
    kept = None if encoded is None else encoded.swapped()
    return FrameRows(swapped.shape, swapped.dtype, lambda start, stop: swapped[start:stop], kept)


def with_pictures_changed(episode: SourceEpisode, options: Options, notes: Notes) -> SourceEpisode:
    if not (options.resize or options.gray or options.bgr):
        return episode
    arrays = {key: value for key, value in episode.values.items() if isinstance(value, ARRAYS) and value.ndim}
    roles, sizes = find_roles(arrays, options.rename), picture_sizes(options.resize)
    values, history = dict(episode.values), dict(episode.history)
    for key, array in arrays.items():
        role, bgr = roles.get(key), options.bgr or ()
        names = options.spellings(key, role)
        has_steps = is_near(len(array), episode.length) or role is not None or isinstance(array, FrameRows)
        is_frames = role != "action" and is_picture(array) and has_steps
        if set(names) & set(bgr) and not (is_frames and has_colour(array)):
            raise ArgumentError(f"`bgr` names {key!r}, whose rows of shape {array.shape[1:]} are no colour pictures.")
        is_bgr = ALL_PICTURES in bgr or options.naming(bgr, key, role) is not None
        swap = is_frames and is_bgr and has_colour(array)
        gray = is_frames and options.gray and _planes(array[0:0]).shape[1] in (1, 3, 4)  # optical flow has two
        name, asked = _telling_name(names, array), options.naming(sizes, key, role) or ALL_PICTURES
        size = None
        if asked in sizes and (is_frames or asked in names):
            own = {name if asked in (*names, role) else ALL_PICTURES: sizes[asked]}
            size = size_for(own, name, array.dtype, array.shape[1:])
        if swap or gray or size:
            change = partial(_changed, name=name, size=size, gray=gray, swap=swap)
            values[key] = change(array)
            if key in history:
                history[key] = change(history[key])
            notes.names.add(PICTURES_CHANGED)
            swapped = ", with red and blue swapped" if swap else ""
            notes.guess(f"{key!r} holds pictures, so its rows become {values[key].shape[1:]}{swapped}")
    return replace(episode, values=values, history=history)


def _telling_name(names: tuple[str, ...], array: Array) -> str:
    """The name that chooses the filter. A mask stays a mask, whatever it is renamed to."""
    is_labels = pictures.holds_depth_or_labels(names[0], array.dtype, array.shape[1:]) and not has_colour(array)
    return names[0] if is_labels else names[-1]


def _planes(rows: NDArray[Any]) -> NDArray[Any]:
    return pictures.as_planes(rows, pictures.has_channels_first(rows.shape[1:]))


def _changed(array: Array, name: str, size: pictures.Size | None, gray: bool, swap: bool) -> Array:
    is_frames = isinstance(array, FrameRows)
    if swap:
        array = with_red_and_blue_swapped(array)
    if gray:
        array = mapped(array, lambda rows: _gray(_planes(rows)))
    if size:
        array = mapped(array, partial(pictures.resized_column, name, size=size))
    if is_frames and not isinstance(array, FrameRows):
        return FrameRows(array.shape, array.dtype, lambda start, stop: array[start:stop])
    return array


def _gray(planes: NDArray[Any]) -> NDArray[Any]:
    if planes.shape[1] < 3:
        return planes[:, 0]
    if planes.dtype == np.uint8:  # in the fixed point of Pillow's convert("L")
        red, green, blue = (planes[:, channel].astype(np.uint32) for channel in range(3))
        return np.asarray((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16, np.uint8)
    luma: NDArray[Any] = np.tensordot(planes[:, :3].astype(np.float64), _LUMA, (1, 0))
    return np.asarray(luma if planes.dtype.kind == "f" else np.rint(luma), planes.dtype)
