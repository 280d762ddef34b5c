"""Which part of a picture `resize`, `fit` and `augment` serve, and where in the served picture it lies."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.errors import ArgumentError
from rolloutstore.format.schema import Column
from rolloutstore.kernel.rendering import NO_JITTER, Rendering, rendered
from rolloutstore.sampling.fields.augment import Augment, CentredAugment, ranges_of
from rolloutstore.sampling.fields.reader import FLOAT32, AnyField, Arrays, Cursor, Outputs, Reader
from rolloutstore.store.store import ReadOnlyStore, snapshot_of

Draws = NDArray[np.float32]  # [windows, 8]: the four numbers of `_crop`, and then those of `_jitter`
FITS = ("stretch", "pad", "crop")
_FINENESS = 256  # boxes lie on a grid of this many to a pixel, on which float32 adds without rounding
_FRACTIONS = 9  # in a draw: the crop's share, the four of the jitter, the crop's place and the shift


def _lengths_on_grid(lengths: Any) -> Any:
    return np.maximum(np.rint(lengths * _FINENESS), 1) / _FINENESS


def _down_to_grid(places: Any) -> Any:
    return np.floor(places * _FINENESS) / _FINENESS


def _is_picture(name: str, column: Column) -> bool:
    """A small matrix of floats is none, unless its name says so."""
    is_named = column.dtype.kind in "uif" and pictures.holds_depth_or_labels(name, column.dtype, column.shape)
    return pictures.can_be_resized(np.dtype(np.uint8) if is_named else column.dtype, column.shape)


class Framing:
    """Those options, applied to one column. Pairs of numbers are for the height and the width."""

    def __init__(
        self, name: str, column: Column, resize: pictures.Size | None, fit: str, augment: Augment | None
    ) -> None:
        if not _is_picture(name, column):
            option = "resize" if resize else "augment"
            raise ArgumentError(f"{option} is for pictures, but {name!r} is {column}. Remove it.")
        height, width, channels = pictures.sides_of(column.shape)
        size, self._sides = resize or (height, width), np.array([height, width])
        self.shape = pictures.resized_shape(column.shape, size)
        self.has_augment, self.augment = augment is not None, augment or CentredAugment()
        self.is_random, self._ranges = not isinstance(self.augment, CentredAugment), ranges_of(self.augment)

        # "pad" fills only some of the served picture, and "crop" keeps only a share of the crop.
        zooms = np.divide(size, self._sides)
        self._filled = np.maximum(np.rint(self._sides * zooms.min()), 1).astype(int) if fit == "pad" else np.array(size)
        self._kept = zooms / zooms.max() if fit == "crop" else np.ones(2)
        place: Any = (*((size - self._filled) // 2).tolist(), *self._filled.tolist())
        self.centred = self._drawn(np.full((1, _FRACTIONS), 0.5))
        self.centred[:, 4:] = NO_JITTER

        is_blended = pictures.is_blended(name, column.dtype, column.shape)
        self._check(name, column, is_rgb=is_blended and channels == 3)
        # A shift alone needs no blending, which the kernel does only for uint8.
        blends = is_blended and (resize is not None or column.dtype == np.uint8)
        stored, is_planar = (height, width, channels), pictures.has_channels_first(column.shape)
        self._rendering = Rendering(stored, column.dtype.itemsize, is_planar, blends, size, place, self.centred)

    def _check(self, name: str, column: Column, is_rgb: bool) -> None:
        if self.augment.shift >= self._filled.min():
            served = "×".join(map(str, self._filled))
            raise ArgumentError(f"shift={self.augment.shift} can move all of {name!r}, which is {served}. Use less.")
        if is_rgb and column.dtype != np.uint8 and (self._ranges[:, 1:] != NO_JITTER).any():
            raise ArgumentError(
                f"Colours are changed from 0 to 255, but {name!r} is {column}. Store it as uint8, or give it an "
                "Augment with only crop and shift."
            )

    @property
    def geometry(self) -> tuple[object, ...]:
        """Fields that agree in this show the same part of a scene for the same draw."""
        shift = self.augment.shift and (self.augment.shift, np.rint(self._filled / self._kept).tolist())
        return self._ranges[:, 0].tolist(), shift, self.is_random

    def draw(self, name: str, cursor: Cursor) -> Draws | None:
        """For the field of this name. None if nothing is random."""
        own = f"augment named {name}"
        if self.is_random and own not in cursor.shared:
            purpose = own if self.augment.key is None else f"augment with key {self.augment.key}"
            cursor.shared[own] = self._drawn(cursor.noise.uniform(purpose, len(cursor.starts), _FRACTIONS))
        return cursor.shared.get(own)

    def _drawn(self, fractions: NDArray[np.float64]) -> Draws:
        least, most = self._ranges
        chosen, places, moves = least + fractions[:, :5] * (most - least), fractions[:, 5:7], fractions[:, 7:]
        sides = _lengths_on_grid(chosen[:, :1] * self._sides)
        room = self._sides - sides
        served_pixel = _lengths_on_grid(sides * self._kept) / self._filled  # its size in stored ones
        # A crop that is served at its own size lies on whole pixels, or blending would blur it.
        whole = np.minimum(np.floor(places * (room + 1)), np.floor(room))
        corners = np.where(served_pixel == 1, whole, _down_to_grid(places * room))
        if shift := self.augment.shift:
            corners += _down_to_grid((np.floor(moves * (2 * shift + 1)) - shift) * served_pixel)
        return np.concatenate([corners, sides, chosen[:, 1:]], axis=1, dtype=np.float32)

    def rendering(self, draws: Draws | None) -> Rendering:
        """Without draws, every picture gets the centred one."""
        views = self.centred if draws is None else draws
        if self._kept.min() < 1:
            views, sides = views.copy(), _lengths_on_grid(views[:, 2:4] * self._kept)
            cuts = (views[:, 2:4] - sides) / 2
            views[:, :2] += np.where(sides == self._filled, np.floor(cuts), _down_to_grid(cuts))
            views[:, 2:4] = sides
        return self._rendering._replace(views=views)

    def of_statistics(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """A picture of means or spreads, as the centred view sees it. Bars get each channel's mean."""
        rendering = self.rendering(None)
        (top, left, height, width), inside = rendering.place, np.zeros(rendering.size, bool)
        inside[top : top + height, left : left + width] = True
        served = rendered(values.astype(np.float64), rendering, rendering.views[0])
        planes = served if rendering.is_planar else served.transpose(2, 0, 1)
        planes[:, ~inside] = planes[:, inside].mean(axis=1, keepdims=True)
        return served.reshape(1, *self.shape)


def draw_readers(name: str, reader: Reader, earlier: Iterable[Reader]) -> list[Reader]:
    """What a field's Augment adds to the batch, if it has one."""
    framing = reader.framing
    if framing is None or not framing.has_augment:
        return []
    key = framing.augment.key
    for other in (other for other in earlier if isinstance(other, _DrawReader)):
        if key is not None and other.drawn_for.augment.key == key and other.drawn_for.geometry != framing.geometry:
            raise ArgumentError(
                f"{name!r} and {other.name!r} share their draw by Augment(key={key!r}), but would show "
                "different parts of a scene. Give them the same crop and shift, and under shift the same size."
            )
    return [_DrawReader(name, framing)]


class _DrawReader(Reader):
    def __init__(self, name: str, framing: Framing) -> None:
        self.name, self.drawn_for = name, framing

    def outputs(self, span: int) -> Outputs:
        return dict.fromkeys((f"_crop/{self.name}", f"_jitter/{self.name}"), ((4,), FLOAT32))

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        draws = self.drawn_for.draw(self.name, cursor)
        draws = self.drawn_for.centred if draws is None else draws
        out[f"_crop/{self.name}"][...], out[f"_jitter/{self.name}"][...] = draws[:, :4], draws[:, 4:]


def unchanged_draw(kind: str, store: ReadOnlyStore, field: AnyField) -> tuple[int, ...]:
    """`_crop` or `_jitter` in the rows of a Mix whose source serves the field without an Augment."""
    schema, name = snapshot_of(store).schema, getattr(field, "column", "")
    column = schema.columns.get(name) or schema.values.get(name)
    return NO_JITTER if kind == "_jitter" else (0, 0, *(pictures.sides_of(column.shape)[:2] if column else (0, 0)))
