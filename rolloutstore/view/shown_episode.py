"""One episode as the page shows it: its plots, and the pictures and values of its steps."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rolloutstore.errors import ArgumentError, CorruptStoreError, OutOfRangeError, unknown_column
from rolloutstore.format.schema import ELEMENT_NAMES, Column, dtype_name
from rolloutstore.messages import brief
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.frames import Film, Pixels, columns_of, data_url, film_of, image_columns
from rolloutstore.view.traces import as_plotted, plotted_columns, plotted_rows, trace

PAGE_ELEMENTS = 16
_POINTS = 2000
_NAMED_ELSEWHERE = 4
_GAIN = 3  # most differences are too faint to see as they are
_ALWAYS_EXACT_PIXELS = 128 * 128

Panel = tuple[Pixels | None, dict[str, str]]


class ShownEpisode:
    """Step T is the final row, and negative steps are history."""

    def __init__(self, episode: Snapshot) -> None:
        self.snapshot, self.id, self.length = episode, int(episode.ids[0]), int(episode.lengths[0])
        self.columns = columns_of(episode)
        self.values, self.source = episode.values(0), episode.table()["source"][0].as_py()
        self.images, self.plotted = image_columns(episode.schema.visible), plotted_columns(self.columns)
        self.texts = [name for name, column in self.columns.items() if column.is_text]
        ranges = [range(self.length), *map(self.steps_of, self.columns)]
        self.steps = range(min(steps.start for steps in ranges), max(steps.stop for steps in ranges))
        self._films: dict[str, Film] = {}

    def steps_of(self, name: str) -> range:
        if name not in self.columns:
            raise unknown_column(name, self.columns)
        return range(-self.columns[name].history, self.length + self.columns[name].final)

    def check_step(self, step: int, steps: range) -> None:
        if step not in steps:
            raise OutOfRangeError(f"Episode {self.id} has no step {step}: it has {self.length}.")

    def overview(self) -> dict[str, Any]:
        """It reads no step, so damage cannot stop it."""
        facts = [(name, str(value[()])) for name, value in self.values.items() if not value.shape]
        arrays = {name: self.snapshot.schema.values[name] for name, value in self.values.items() if value.shape}
        return {
            "id": self.id,
            "length": self.length,
            "first": self.steps[0],
            "last": self.steps[-1],
            "facts": [*facts, ("source", self.source)] if self.source else facts,
            "plots": [self._described(name, self.columns[name]) for name in self.plotted],
            "images": [self._described(name, self.columns[name]) for name in self.images if name in self.columns],
            "arrays": [self._described(name, column) for name, column in arrays.items()],
        }

    def plot(self, name: str, steps: range, elements: Sequence[int]) -> dict[str, Any]:
        if self.columns[name].is_text:
            raise ArgumentError(f"{name!r} is text, which cannot be plotted.")
        found = trace(self.snapshot.column(name), steps, _POINTS, elements)
        return {
            "name": name,
            "range": found.extent or ["", "no finite values"],
            "note": f"constant to within {brief(found.wobble, 1)}" if found.wobble else "",
            "flag": as_plotted(self.columns[name]).dtype == bool,
            "steps": found.steps.tolist(),
            "lines": [[None if math.isnan(y) else y for y in line] for line in found.heights.round(4).tolist()],
            "marks": found.marks,
        }

    def cells(self, name: str, offset: int, steps: Sequence[int]) -> list[dict[str, Any]]:
        """For each step, a page of the row's elements, or why there is none."""
        stored = [step for step in steps if step in self.steps_of(name)]
        try:
            read = self.snapshot.column(name).read(np.array([0]), np.array(stored, np.int64))
            rows = dict(zip(stored, plotted_rows(self.columns[name], read), strict=True))
        except CorruptStoreError as error:
            return [{"error": str(error)}] * len(steps)
        return [elements(rows[step], offset) if step in rows else {"values": []} for step in steps]

    def panels(self, name: str, steps: Sequence[int], *, exact: bool = True) -> list[Panel]:
        """For each step, a frame and its caption."""
        if name not in self.images:
            raise unknown_column(name, self.images, "image column")
        frames: dict[int, Pixels] = {}
        legend = missing = "this episode lacks the column"
        if name in self.columns:
            stored = [step for step in steps if step in self.steps_of(name)]
            missing = "no final frame is stored" if steps[-1] >= self.length else "no earlier frame is stored"
            try:
                film = self._films.get(name) or self._films.setdefault(name, film_of(self.snapshot, name))
                frames, legend = dict(zip(stored, film.frames(stored), strict=True)), film.legend()
            except CorruptStoreError as error:
                missing = str(error)
        panels: list[Panel] = []
        for step in steps:
            title, pixels = f"{name} · {'final' if step == self.length else f'step {step}'}", frames.get(step)
            caption = {"note": missing} if pixels is None else {"note": legend, "image": _url(pixels, exact)}
            panels.append((pixels, {"title": title, **caption}))
        return panels

    def comparisons(
        self, name: str, other: str | None, steps: Sequence[int], *, exact: bool = True
    ) -> list[list[dict[str, str]]]:
        """For each step, two frames and their difference. Without `other`, the second is the next frame."""
        other = other or (f"next_{name}" if f"next_{name}" in self.images else None)
        if other:
            lefts, rights = self.panels(name, steps, exact=exact), self.panels(other, steps, exact=exact)
        else:
            needed = sorted({*steps, *(step + 1 for step in steps)})
            by_step = dict(zip(needed, self.panels(name, needed, exact=exact), strict=True))
            lefts, rights = [by_step[step] for step in steps], [by_step[step + 1] for step in steps]
        return [[a[1], b[1], _difference(a[0], b[0], exact)] for a, b in zip(lefts, rights, strict=True)]

    def _described(self, name: str, column: Column) -> dict[str, Any]:
        if column.is_ragged:
            return {"name": name, "dtype": f"count of {column.item}", "shape": (), "names": None}
        labels = _element_names(self.snapshot.manifest.attrs, name, math.prod(column.shape))
        return {"name": name, "dtype": dtype_name(column.dtype), "shape": column.shape, "names": labels}


def elements(row: Any, offset: int) -> dict[str, Any]:
    """A page of values with all their digits, and which elements on other pages are not finite."""
    flat: NDArray[Any] = np.array([row], object) if isinstance(row, str) else np.ravel(row)
    bad = np.flatnonzero(~np.isfinite(flat)) if flat.dtype.kind == "f" else np.zeros(0, np.int64)
    elsewhere = bad[(bad < offset) | (bad >= offset + PAGE_ELEMENTS)]
    return {
        "values": [str(value) for value in flat[offset : offset + PAGE_ELEMENTS]],
        "elsewhere": elsewhere[:_NAMED_ELSEWHERE].tolist(),
        "more": len(elsewhere[_NAMED_ELSEWHERE:]),
    }


def _element_names(attrs: Mapping[str, Any], column: str, size: int) -> list[str] | None:
    """Attributes may hold anything."""
    by_column = attrs.get(ELEMENT_NAMES)
    names = by_column.get(column) if isinstance(by_column, Mapping) else None
    if isinstance(names, Mapping):  # as in {"motors": [...]}
        names = [name for group in names.values() if isinstance(group, list) for name in group]
    return [str(name) for name in names] if isinstance(names, list) and len(names) == size else None


def _difference(left: Pixels | None, right: Pixels | None, exact: bool) -> dict[str, str]:
    if left is None or right is None:
        return {"title": "difference", "note": "needs two frames"}
    if left.shape != right.shape:
        return {"title": "difference", "note": "the frames differ in size"}
    change = np.maximum(left, right) - np.minimum(left, right)
    brighter = np.minimum(change, 255 // _GAIN) * np.uint8(_GAIN)
    return {
        "title": f"difference × {_GAIN}",
        "note": f"mean {change.mean():.2f} of 255",
        "image": _url(brighter, exact),
    }


def _url(pixels: Pixels, exact: bool) -> str:
    height, width, _ = pixels.shape
    too_long_for_jpeg = max(height, width) > 65_000
    return data_url(Image.fromarray(pixels), exact=exact or height * width <= _ALWAYS_EXACT_PIXELS or too_long_for_jpeg)
