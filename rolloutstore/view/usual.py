"""What is usual for each element of a column, from a sample of its episodes, and so which values are outliers."""

import math
import re
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from rolloutstore.errors import CorruptStoreError
from rolloutstore.format.schema import Column
from rolloutstore.indices import Floats
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.frames import is_camera, spaced

_SAMPLE_EPISODES, _SAMPLE_ROWS, _SAMPLE_BYTES = 32, 256, 1 << 20
_RARE_STEPS, _RARE_EPISODES = 0.05, 0.34
# In healthy simulator and robot data, no moving element of a vector passed 8 times the usual peak of its column.
_PEAKS = 20
# Bonuses, penalties, grippers and contact forces may leap from nothing to thousands, in a few episodes only.
_LEAP = 10_000
_REWARD = re.compile(r"reward|\brews?\b|^r$", re.IGNORECASE)


class Usual(NamedTuple):
    """For each element, or for all of a picture. NaN where the sample had no finite value."""

    width: Floats
    high: Floats
    limit: Floats  # an outlier lies further from 0


def can_have_outliers(column: Column) -> bool:
    """In a picture of 8 or 16 bits, every level is an ordinary one."""
    if column.is_ragged:
        return False
    return column.dtype.kind == "f" or (
        column.dtype.kind in "iu" and (column.dtype.itemsize > 2 or not is_camera(column))
    )


def usual_of(store: Snapshot, name: str) -> Generator[None, None, Usual]:
    """Yields after each episode. Rare steps and rare episodes are left out, so that trouble cannot become usual."""
    view = store.column(name)
    column, present = view.column, np.flatnonzero(view.present)
    size = 1 if is_camera(column) else math.prod(column.shape)
    most = max(2, min(_SAMPLE_ROWS, _SAMPLE_BYTES // column.row_bytes))
    samples = [np.full((3, size), np.nan)]
    for position in present[spaced(len(present), _SAMPLE_EPISODES)]:
        try:
            rows = view.read(np.array([position]), np.array(spaced(int(store.lengths[position]), most)))
        except CorruptStoreError:
            continue
        values = np.where(np.isfinite(rows), rows.astype(np.float64), np.nan).reshape(len(rows), -1)
        if is_camera(column):
            values = np.fmax.reduce(abs(values), axis=1, keepdims=True)
        # A rare step counts too, as a final bonus must, but only as far as a healthy value may leap.
        rare_peak = np.minimum(np.fmax.reduce(abs(values)), _LEAP)
        peak = np.fmax(_highest(abs(values), _RARE_STEPS), rare_peak)
        samples.append(np.stack([_highest(values, _RARE_STEPS), _highest(-values, _RARE_STEPS), peak]))
        yield
    high, negated_low, peak = (_highest(each, _RARE_EPISODES) for each in np.stack(samples, axis=1))
    with np.errstate(over="ignore"):
        width, limit = np.maximum(high + negated_low, 0), np.fmax(_PEAKS * peak, _LEAP)
        # A single number of one sign, such as a time, a score or a priority, may grow by any factor.
        is_state = size > 1 or min(high[0], negated_low[0]) > 0
        if is_state and column.dtype.kind == "f" and not _REWARD.search(name):
            # An element that moves about as much as the others in its column is held to their scale.
            scale = np.fmax.reduce(peak, initial=1)
            limit = np.where(_PEAKS * width >= scale, np.minimum(limit, _PEAKS * scale), limit)
    return Usual(width, high, limit)


def _highest(rows: Floats, share: float) -> Floats:
    """Of each element, without NaN and without this share of its highest values. Of two or more, one at least goes."""
    counts = (~np.isnan(rows)).sum(axis=0)
    places = counts - 1 - np.maximum(1, (counts * share).astype(np.int64))
    return np.take_along_axis(np.sort(rows, axis=0), np.maximum(places, 0)[None], axis=0).reshape(-1)
