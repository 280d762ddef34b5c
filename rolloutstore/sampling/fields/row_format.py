"""A field's framing, cast, scale, normalisation and transposition: in the kernel where it can, else in NumPy."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import column_name, keep_whole_numbers, picture_size
from rolloutstore.errors import ArgumentError, CastError
from rolloutstore.format.casting import checked_cast, numeric_dtype
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.kernel.gather import convert
from rolloutstore.kernel.rendering import Rendering, rendered
from rolloutstore.kernel.source import COPY, SKIP, Conversion, Operation
from rolloutstore.sampling.fields.augment import Augment
from rolloutstore.sampling.fields.framing import FITS, Draws, Framing
from rolloutstore.sampling.fields.reader import AnyField, Cursor
from rolloutstore.store.column_view import ColumnView, Places
from rolloutstore.store.stats import Normalizer, Stats

_KERNEL_OPERATIONS = {
    ("uint8", "uint8"): Operation.UINT8_TO_UINT8,
    ("uint8", "float32"): Operation.UINT8_TO_FLOAT32,
    ("float16", "float32"): Operation.FLOAT16_TO_FLOAT32,
}


@dataclass(frozen=True, kw_only=True, repr=False)
class FormattedField(AnyField):
    """The options that say how rows are served. Field describes them."""

    stack: int | None = None
    newest_first: bool = False
    dtype: Any = None
    scale: float | None = None
    normalize: Stats | Normalizer | None = None
    channels_first: bool = False
    fill: float | Literal["edge"] = 0
    pad_to: int | None = None
    resize: int | tuple[int, int] | None = None
    fit: Literal["stretch", "pad", "crop"] = "stretch"
    augment: Augment | None = None
    items: int | None = None

    def __post_init__(self) -> None:
        column_name(getattr(self, "column", ""))
        keep_whole_numbers(self, stack=1, pad_to=1, items=1, optional=("stack", "pad_to", "items"))
        if self.resize is not None:
            object.__setattr__(self, "resize", picture_size(self.resize))
        if not isinstance(self.fit, str) or self.fit not in FITS:
            raise ArgumentError(f"fit must be 'stretch', 'pad' or 'crop', not {self.fit!r:.60}.")
        if not isinstance(self.augment, Augment | None):
            raise ArgumentError(f"augment takes an rs.Augment(...), not {self.augment!r:.60}.")
        if self.resize is None and (self.fit != "stretch" or (self.augment and self.augment.crop)):
            option = "An Augment with crop" if self.fit == "stretch" else f"fit={self.fit!r}"
            raise ArgumentError(f"{option} needs the size to serve. Add resize=(height, width) to the field.")
        if self.scale is not None and not (isinstance(self.scale, numbers.Real) and math.isfinite(self.scale)):
            raise ArgumentError(f"scale must be a finite number, not {self.scale!r}.")
        if not isinstance(self.normalize, Stats | Normalizer | None):
            raise ArgumentError(f"normalize takes store.stats(name) or its to_range(), not {self.normalize!r:.60}.")
        if self.normalize is not None and self.scale not in (None, 1):
            raise ArgumentError(
                "normalize works on the stored values, which scale would change first. Leave scale out. For "
                "statistics of scaled values, divide their center and spread by the scale."
            )
        fill: object = self.fill
        if not (fill == "edge" if isinstance(fill, str) else isinstance(fill, numbers.Real | np.bool_)):
            raise ArgumentError(f"fill must be a number or 'edge', not {self.fill!r}.")
        if self.dtype is not None and numeric_dtype(self.dtype).kind != "f" and self.rescales:
            raise ArgumentError(f"scale and normalize need a float dtype, not {self.dtype}. Leave dtype out.")

    @property
    def normalizer(self) -> Normalizer | None:
        return self.normalize.standard() if isinstance(self.normalize, Stats) else self.normalize

    @property
    def rescales(self) -> bool:
        return self.scale is not None or self.normalize is not None


def check_fill(fill: float | str, name: str, dtype: np.dtype[Any]) -> None:
    if fill != "edge" and not dtype.hasobject:
        try:
            checked_cast(np.array([fill]), dtype, "fill")
        except CastError:
            raise ArgumentError(f"fill={fill} does not fit {name!r}, served as {dtype}.") from None


class Scattered:
    """Some windows' places in an array that they share with others, as those of one source in a Mix do."""

    def __init__(self, array: NDArray[Any], rows: Indices) -> None:
        self.array, self.rows, self.shape, self.dtype = array, rows, (len(rows), *array.shape[1:]), array.dtype

    def __setitem__(self, where: Any, values: Any) -> None:
        """For `...` and for boolean masks."""
        windows, *rest = (where,) if where is ... else np.nonzero(where)
        self.array[(self.rows[windows], *rest)] = values

    def spread(self, places: Places) -> Places:
        """For a gather into the whole array that leaves the other windows alone."""
        shape = (len(self.array), *places.rows.shape[1:])
        spread = Places(np.zeros(shape, np.int64), np.full(shape, SKIP))
        spread.slots[self.rows], spread.rows[self.rows] = places
        return spread

    def spread_draws(self, draws: Draws) -> Draws:
        spread = draws[:1].repeat(len(self.array), axis=0)
        spread[self.rows] = draws
        return spread


class RowFormat:
    """Those options, applied to one column."""

    def __init__(self, options: FormattedField, name: str, column: Column) -> None:
        self._stored, size = column, None if options.resize is None else picture_size(options.resize)
        self.framing = Framing(name, column, size, options.fit, options.augment) if size or options.augment else None
        if self.framing:
            column = replace(column, shape=self.framing.shape)
            self.framing = self.framing if options.augment or column != self._stored else None
        # A gather can neither blend numbers other than uint8 nor render flags, which may be stored as bits.
        rendering = self.framing.rendering(None) if self.framing else None
        self._is_framed_later = rendering is not None and (column.dtype == bool or not rendering.suits_the_kernel)
        self._name, self._column, self._scale = name, column, options.scale
        default = DTYPES["float32"] if options.rescales else column.dtype
        self.dtype = default if options.dtype is None else numeric_dtype(options.dtype)
        if column.is_text and self.dtype != column.dtype:
            raise ArgumentError(f"{self._name!r} is text, so it has no dtype, scale or normalize. Remove them.")
        self._working = np.promote_types(self.dtype, np.float32) if options.rescales else self.dtype
        if options.normalize is not None:  # in float32, a Unix time would lose its seconds before it is centred
            self._working = np.promote_types(self._working, column.dtype)
        self.shape, self._channels = self._arrange(options)
        self._center_and_spread = self._normalization(options.normalizer)
        self._clip = getattr(options.normalize, "clip", None)
        self._conversion = self._kernel_conversion()
        check_fill(options.fill, name, self.dtype)

    def _arrange(self, options: FormattedField) -> tuple[tuple[int, ...], int]:
        """A served row's shape, and the number of channels to move to its front."""
        shape = self._column.shape
        if not options.channels_first:
            return shape, 1
        if len(shape) < 2:
            raise ArgumentError(f"channels_first is for images, but {self._name!r} is {self._column}. Remove it.")
        if len(shape) == 2:  # grey: a stack is the channel axis, or else there is one channel
            return shape if options.stack else (1, *shape), 1
        if self._has_channels_first():
            return shape, 1
        return (shape[-1], *shape[:-1]), shape[-1]

    def _has_channels_first(self) -> bool:
        first, middle, last = self._stored.shape[-3:]
        if last <= 4 or last <= min(first, middle) or (first == middle and first > 4):
            return False
        if (first in (1, 3, 4) and min(middle, last) >= 8) or middle == last:
            return True
        raise ArgumentError(
            f"{self._name!r} is {self._stored}, whose channels could be its first axis or its last. If they are first, "
            "remove channels_first. If they are last, move them in the Loader's transform."
        )

    def _transposed(self, rows: NDArray[Any]) -> NDArray[Any]:
        return (np.moveaxis(rows, -1, 1) if self._channels > 1 else rows).reshape(len(rows), *self.shape)

    def _normalization(self, normalizer: Normalizer | None) -> list[NDArray[Any]]:
        if normalizer is None:
            return []
        # `windows.stats` gives statistics of pictures as they are served.
        is_served = np.shape(normalizer.center) == self.shape != self._stored.shape
        shape = self.shape if is_served else self._stored.shape
        try:
            parts = [np.broadcast_to(part, (1, *shape)) for part in (normalizer.center, normalizer.spread)]
        except ValueError:
            raise ArgumentError(
                f"normalize has the shape {np.shape(normalizer.center)}, but {self._name!r} is {self._stored}. "
                f"Use store.stats({self._name!r})."
            ) from None
        if not (np.isfinite(parts).all() and parts[1].all()):
            raise ArgumentError(f"The statistics for {self._name!r} are not finite. Look for inf or NaN in it.")
        if not is_served:
            parts = [self._transposed(self.framing.of_statistics(part) if self.framing else part) for part in parts]
        return [np.ascontiguousarray(part, self._working) for part in parts]

    def _kernel_conversion(self) -> Conversion | None:
        if self.dtype != self._working or self._is_framed_later:
            return None
        if self.dtype == self._column.dtype and self._scale is None and self._channels == 1:
            return COPY
        operation = _KERNEL_OPERATIONS.get((self._column.dtype.name, self.dtype.name))
        scale = 1.0 if self._scale is None else float(self._scale)
        return None if operation is None else Conversion(operation, self._channels, scale)

    def draws(self, name: str, cursor: Cursor) -> Draws | None:
        """For the field of this name, if it has an Augment."""
        return self.framing.draw(name, cursor) if self.framing else None

    def apply(self, rows: NDArray[Any], draws: Draws | None = None) -> NDArray[Any]:
        """New, contiguous rows from stored ones. Each draw is for equally many."""
        return self._converted(self._framed(rows, self.framing.rendering(draws)) if self.framing else rows)

    def _framed(self, rows: NDArray[Any], rendering: Rendering) -> NDArray[Any]:
        out = np.empty((len(rows), *self._column.shape), rows.dtype)
        if rendering.suits_the_kernel:
            convert(rows, self._stored.row_bytes, out, Conversion(rendering=rendering))
        else:
            for at, view in enumerate(rendering.views.repeat(len(rows) // len(rendering.views), axis=0)):
                out[at] = rendered(rows[at], rendering, view).reshape(self._column.shape)
        return out

    def _converted(self, rows: NDArray[Any]) -> NDArray[Any]:
        values = np.array(self._transposed(checked_cast(rows, self._working, repr(self._name))), order="C")
        if self._scale is not None:
            values *= self._working.type(self._scale)
        self._normalize(values)
        return checked_cast(values, self.dtype, repr(self._name))

    def _normalize(self, rows: NDArray[Any]) -> None:
        if self._center_and_spread:
            rows -= self._center_and_spread[0]
            rows /= self._center_and_spread[1]
        if self._clip:
            rows.clip(*self._clip, out=rows)

    @property
    def is_one_gather(self) -> bool:
        """Whether `read` does nothing but gather into `out`, which may then be Scattered."""
        return self._conversion is not None and not self._center_and_spread

    def read(
        self,
        view: ColumnView,
        places: Places,
        count: int,
        out: NDArray[Any] | Scattered,
        revisit: int = 0,
        draws: Draws | None = None,
    ) -> int:
        """As ColumnView.gather, with a draw for each window. The caller overwrites what a negative row gives."""
        if isinstance(out, Scattered):
            places, draws, out = out.spread(places), None if draws is None else out.spread_draws(draws), out.array
        rendering = self.framing.rendering(draws) if self.framing else None
        if self._conversion is None:
            stored = np.empty((places.rows.size * count, *self._column.shape), self._column.dtype)
            if rendering and self._is_framed_later:
                decoded = self._gather_and_frame(view, places, count, stored, rendering)
            else:
                decoded = view.gather(places, count, stored, Conversion(rendering=rendering), revisit)
            wanted = places.rows.reshape(-1) >= 0
            if self._center_and_spread and not wanted.all():  # a normalised zero may overflow the dtype
                out.reshape(-1, *self.shape)[wanted.repeat(count)] = self._converted(stored[wanted.repeat(count)])
            else:
                out[...] = self._converted(stored).reshape(out.shape)
        else:
            conversion = self._conversion._replace(rendering=rendering) if rendering else self._conversion
            decoded = view.gather(places, count, out, conversion, revisit)
            if self._center_and_spread:
                self._normalize(out.reshape(-1, *self.shape))
        return decoded

    def _gather_and_frame(
        self, view: ColumnView, places: Places, count: int, out: NDArray[Any], rendering: Rendering
    ) -> int:
        """A few at a time, since stored pictures may be far larger than the batch."""
        slots, rows = (array.reshape(-1) for array in np.broadcast_arrays(*places))
        views, decoded = rendering.views.repeat(len(rows) // len(rendering.views), axis=0), 0
        for part in slices(len(rows), count * self._stored.row_bytes):
            stored = np.empty(((part.stop - part.start) * count, *self._stored.shape), self._stored.dtype)
            decoded += view.gather(Places(slots[part], rows[part]), count, stored)
            out[part.start * count : part.stop * count] = self._framed(stored, rendering._replace(views=views[part]))
        return decoded
