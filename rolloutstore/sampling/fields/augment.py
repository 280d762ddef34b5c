"""Augment: the options of random crops, shifts and colours."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import keep_whole_numbers, number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.kernel.rendering import MAX_FACTOR, NO_JITTER

Range = float | tuple[float, float]
_COLOURS = ("brightness", "contrast", "saturation", "hue")


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Augment:
    """Random changes to the pictures of a Field, Next or Goal. A window has one draw for all its rows and stacks.

    crop: the share of each side that is kept, or a range of it, at a uniform place. It needs the field's `resize`.
    shift: moves the picture by up to this many served pixels each way, and repeats its edge, as DrQ does.
    brightness, contrast, saturation, hue: as in torchvision's `ColorJitter`, in this order. They change only RGB.
    key: fields with the same key share a draw, as the colour and the depth of one camera must.

    The batch says what was drawn. `_crop/<name>` has the top, left, height and width in stored pixels, and
    `_jitter/<name>` has the three factors and the hue.

    >>> augment = rs.Augment(crop=0.95, brightness=0.3, key="top")
    >>> rs.Field("top", resize=224, fit="pad", augment=augment).augment
    Augment(crop=0.95, brightness=0.3, key='top')
    """

    crop: Range | None = None
    shift: int = 0
    brightness: Range = 0
    contrast: Range = 0
    saturation: Range = 0
    hue: Range = 0
    key: str | None = None

    def __post_init__(self) -> None:
        keep_whole_numbers(self, shift=0)
        if self.crop is not None:
            self._keep_range("crop", (0, 1), (0, 1))
            if np.min(self.crop) == 0:
                raise ArgumentError("crop is the share of each side that is kept, such as 0.95, so it cannot be 0.")
        for name in _COLOURS[:3]:
            self._keep_range(name, (0, MAX_FACTOR - 1), (0, MAX_FACTOR))
        self._keep_range("hue", (0, 0.5), (-0.5, 0.5))
        if not isinstance(self.key, str | None):
            raise ArgumentError(f"key must be a string, not {self.key!r:.60}.")

    def _keep_range(self, name: str, of_one: tuple[float, float], of_two: tuple[float, float]) -> None:
        """As plain floats, so that equal options read alike in a saved state."""
        given = getattr(self, name)
        if not isinstance(given, list | tuple):
            vars(self)[name] = number_between(name, given, *of_one)
            return
        ends = tuple(number_between(name, end, *of_two) for end in given)
        if len(ends) != 2 or ends[0] > ends[1]:
            raise ArgumentError(f"{name} must be one number, or the least and the greatest, not {given!r:.60}.")
        vars(self)[name] = ends

    def centred(self) -> "Augment":
        """The same for validation and for a robot: the middle of the mean crop, and nothing random.

        >>> rs.Augment(crop=(0.75, 1.0), hue=0.1).centred()
        Augment(crop=0.875).centred()
        """
        return CentredAugment(crop=None if self.crop is None else float(np.mean(self.crop)), key=self.key)

    def __repr__(self) -> str:
        options = ((option.name, getattr(self, option.name), option.default) for option in dataclasses.fields(self))
        changed = ", ".join(f"{name}={value!r}" for name, value, default in options if value != default)
        return f"Augment({changed}){'.centred()' if isinstance(self, CentredAugment) else ''}"


class CentredAugment(Augment):
    """What `Augment.centred` gives."""


def ranges_of(augment: Augment) -> NDArray[np.float64]:
    """[2, 5]: the least and the greatest crop, and of each number of the jitter."""
    crop = augment.crop or 1
    ranges = [crop if isinstance(crop, tuple) else (crop, crop)]
    for name, middle in zip(_COLOURS, NO_JITTER, strict=True):
        given = getattr(augment, name)
        least = -0.5 if name == "hue" else 0
        ranges.append(given if isinstance(given, tuple) else (max(least, middle - given), middle + given))
    return np.array(ranges, np.float64).T
