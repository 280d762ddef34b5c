"""`bgr`, `gray` and `resize`, for the columns whose rows are pictures."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.arguments import picture_sizes, size_for
from rolloutstore.errors import ArgumentError
from rolloutstore.ingest.options import ALL_PICTURES, is_named
from rolloutstore.ingest.protocol import SourceEpisode
from rolloutstore.ingest.rows import Array, EncodedRows, LazyRows, is_near, mapped
from rolloutstore.ingest.source import Reading
from rolloutstore.media import encoded as media

_LUMA = (0.299, 0.587, 0.114)


def is_picture(array: Array) -> bool:
    return pictures.is_picture(array.dtype, array.shape[1:])


def with_pictures_changed(episode: SourceEpisode, reading: Reading) -> SourceEpisode:
    options = reading.options
    if not (options.resize or options.gray or options.bgr):
        return episode
    values, history, roles = dict(episode.values), dict(episode.history), reading.roles(episode.values)
    sizes = picture_sizes(options.resize)
    for key, value in episode.values.items():
        if not isinstance(value, np.ndarray | LazyRows):
            continue
        is_frames = roles.get(key) != "action" and is_picture(value)
        is_frames = is_frames and (is_near(len(value), episode.length) or key in roles or bool(options.trim))
        has_colour = is_frames and _planes(value[0:0]).shape[1] in (3, 4)
        names = {key, options.rename.get(key, key)}
        if names & set(options.bgr) and not has_colour:
            raise ArgumentError(f"`bgr` names {key!r}, whose rows of shape {value.shape[1:]} are no colour pictures.")
        is_asked = ALL_PICTURES in options.bgr or any(is_named(options.bgr, name, roles.get(key)) for name in names)
        swap = has_colour and is_asked
        name = next((name for name in (*names, roles.get(key)) if name in sizes), options.rename.get(key, key))
        size = size_for(sizes, name, value.dtype, value.shape[1:]) if is_frames or name in sizes else None
        if swap or size or (is_frames and options.gray):
            change = partial(_changed, name=name, size=size, gray=options.gray, swap=swap)
            values[key] = changed = mapped(value, change)
            if (encoded := media.encoded_of(value)) is not None and not (size or options.gray):
                values[key] = _offering(changed, encoded.swapped())
            history |= {key: mapped(history[key], change)} if key in history else {}
            reading.pictures = True
            swapped = ", with red and blue swapped" if swap else ""
            reading.guess(f"{key!r} holds pictures, so its rows become {changed.shape[1:]}{swapped}")
    return replace(episode, values=values, history=history)


def _offering(rows: LazyRows, encoded: media.EncodedRows) -> EncodedRows:
    return EncodedRows(rows.shape, rows.dtype, lambda start, stop: rows[start:stop], encoded)


def _planes(rows: NDArray[Any]) -> NDArray[Any]:
    return pictures.as_planes(rows, pictures.has_channels_first(rows.shape[1:]))


def _changed(rows: NDArray[Any], name: str, size: pictures.Size | None, gray: bool, swap: bool) -> NDArray[Any]:
    if swap:
        rows = rows.copy()
        _planes(rows)[:, :3] = _planes(rows)[:, 2::-1].copy()
    if gray and _planes(rows).shape[1] <= 4:
        rows = _gray(_planes(rows))
    return pictures.resized_column(name, rows, size) if size else rows


def _gray(planes: NDArray[Any]) -> NDArray[Any]:
    if planes.shape[1] < 3:
        return planes[:, 0]
    if planes.dtype == np.uint8:  # in the fixed point of Pillow's convert("L")
        red, green, blue = (planes[:, channel].astype(np.uint32) for channel in range(3))
        return np.asarray((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16, np.uint8)
    luma: NDArray[Any] = np.tensordot(planes[:, :3].astype(np.float64), _LUMA, (1, 0))
    return np.asarray(luma if planes.dtype.kind == "f" else np.rint(luma), planes.dtype)
