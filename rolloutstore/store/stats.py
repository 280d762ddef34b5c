"""Statistics of a column, in one pass and bounded memory, and the normalisations that follow from them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import as_array, column_name, number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.format import arrow
from rolloutstore.indices import Floats
from rolloutstore.store.snapshot import Snapshot

SPREAD_FLOOR = 1e-3
_NOISE = 1e-5  # a range no wider than this is rounding noise
_FLOAT32_NOISE = 1e-6  # and so is this share of a float32's size, about eight of its steps


class _PicklesPlainly:
    """As lists and numbers, and `from_plain`, which is all that a default `torch.load` then has to allow."""

    def __reduce__(self) -> tuple[Any, ...]:
        return from_plain, (isinstance(self, Stats), _to_plain(vars(self)))


def _to_plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return [value.tolist(), value.dtype.name]
    return {key: _to_plain(item) for key, item in value.items()} if isinstance(value, Mapping) else (value,)


def _to_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return np.array(*value)[()]
    return {key: _to_arrays(item) for key, item in value.items()} if isinstance(value, dict) else value[0]


def from_plain(is_stats: bool, attributes: dict[str, Any]) -> "Stats | Normalizer":
    """Checkpoints name this function, so it cannot move."""
    return (Stats if is_stats else Normalizer)(**_to_arrays(attributes))


@dataclass(frozen=True, eq=False)
class Normalizer(_PicklesPlainly):
    """`(x - center) / spread`, kept within `clip`, for NumPy arrays and torch tensors whose last axes are a row's.

    >>> rs.Normalizer(center=np.array([1.0]), spread=np.array([2.0]))([5.0]).tolist()
    [2.0]
    """

    center: Floats
    spread: Floats
    _: KW_ONLY
    clip: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        center, spread = np.broadcast_arrays(as_array(self.center, np.float64), as_array(self.spread, np.float64))
        if not spread.all():
            raise ArgumentError("A normaliser divides by its spread, so none may be 0. Use 1 for a constant element.")
        vars(self).update(center=center.copy()[()], spread=spread.copy()[()])

    def __call__(self, values: Any) -> Any:
        values = self._applied(values, lambda rows, center, spread: (rows - center) / spread)
        return values.clip(*self.clip) if self.clip else values

    def inverse(self, values: Any) -> Any:
        """Back to the stored scale. What `clip` cut off stays lost.

        >>> store.stats("reward").to_range(-1, 1).inverse([-1, 1]).tolist()
        [0.0, 19.0]
        """
        return self._applied(values, lambda rows, center, spread: rows * spread + center)

    def _applied(self, values: Any, formula: Callable[[Any, Any, Any], Any]) -> Any:
        """Integers give float32, but large ones such as times would lose their differences in it."""
        own, given = np.shape(self.center), tuple(np.shape(values))
        if any(1 != a != b != 1 for a, b in zip(own[::-1], given[::-1], strict=False)):
            raise ArgumentError(
                f"This normaliser is for rows of the shape {own}, but got {given}. If pad_to widened them, pass "
                f"values[..., :{own[-1]}]."
            )
        if hasattr(values, "new_tensor"):
            if values.is_floating_point():
                return formula(values, values.new_tensor(self.center), values.new_tensor(self.spread))
            is_wide = values.element_size() > 2 and values.device.type != "mps"  # MPS has no float64
            return self._applied(values.double() if is_wide else values.float(), formula).float()
        values = np.asarray(values)
        working = np.promote_types(values.dtype, np.float32)
        result = formula(values.astype(working, copy=False), self.center.astype(working), self.spread.astype(working))
        return result if values.dtype == np.float64 else result.astype(np.float32, copy=False)


@dataclass(frozen=True, eq=False)
class Stats(_PicklesPlainly):
    """Float64 statistics for each element of a row. NaN is left out, and counted.

    `quantiles` maps each share that was asked for to its values. Their true rank is off by at most `rank_error`,
    a share of `count`.

    >>> stats = store.stats("reward", quantiles=(0.5,))
    >>> stats.count, float(stats.min), float(stats.max), float(stats.quantiles[0.5])
    (240, 0.0, 19.0, 9.5)
    """

    mean: Floats
    std: Floats
    min: Floats
    max: Floats
    count: int
    nans: NDArray[np.int64]
    _: KW_ONLY
    quantiles: Mapping[float, Floats] = field(default_factory=dict)
    rank_error: float = 0.0

    def standard(self) -> Normalizer:
        """A normaliser to mean 0 and standard deviation 1. A deviation below 0.001 counts as 0.001.

        >>> field = rs.Field("action", normalize=store.stats("action").standard())
        """
        return Normalizer(self.mean, np.maximum(self.std, SPREAD_FLOOR))

    def to_range(
        self, low: float = -1.0, high: float = 1.0, *, quantiles: Sequence[float] | None = None, clip: bool = False
    ) -> Normalizer:
        """A normaliser from [min, max], or from two of the `quantiles`, to [low, high].

        `clip` keeps values beyond the quantiles within that range. An element that is constant but for rounding goes
        to the middle, unscaled.

        >>> store.stats("reward").to_range(-1, 1)([0, 19]).tolist()
        [-1.0, 1.0]
        """
        if not low < high:
            raise ArgumentError(f"low must be below high, but they are {low} and {high}.")
        least, most = (self.min, self.max) if quantiles is None else self._between(_shares(quantiles))
        with np.errstate(over="ignore"):
            is_float32 = (least.astype(np.float32) == least) & (most.astype(np.float32) == most)
        noise = np.maximum(_NOISE, np.where(is_float32, _FLOAT32_NOISE * np.abs(most), 0))
        spread = np.where(most - least > noise, (most - least) / (high - low), 1.0)
        center = (least + most) / 2 - spread * (low + high) / 2
        return Normalizer(center, spread, clip=(float(low), float(high)) if clip else None)

    def _between(self, shares: list[float]) -> tuple[Floats, Floats]:
        if len(shares) != 2 or shares[0] >= shares[1]:
            raise ArgumentError(f"quantiles must be a lower and a higher share, such as (0.01, 0.99), not {shares}.")
        if not self.quantiles.keys() >= set(shares):
            raise ArgumentError(
                f"These statistics were taken without those quantiles. Pass quantiles={tuple(shares)} to stats() too."
            )
        return self.quantiles[shares[0]], self.quantiles[shares[1]]


def _shares(quantiles: Any) -> list[float]:
    listed = quantiles if isinstance(quantiles, Iterable) else () if quantiles is None else [quantiles]
    return [number_between("A quantile", share, 0, 1) for share in listed]


def stats_of(pieces: Iterable[NDArray[Any]], shape: tuple[int, ...], quantiles: Sequence[float] | None = ()) -> Stats:
    """Merges each piece's mean and squared deviations, which stays exact far from zero."""
    shares, streamed = _shares(quantiles), _StreamingQuantiles(shape)
    rows, seen = 0, np.zeros(shape, np.int64)
    mean, squares = np.zeros(shape), np.zeros(shape)
    low, high = np.full(shape, np.nan), np.full(shape, np.nan)
    with np.errstate(all="ignore"):
        for piece in _laid_out(pieces, shape):
            if shares:
                streamed.add(piece)
            values = piece.astype(np.float64)
            piece_low, piece_high = piece.min(axis=0), piece.max(axis=0)
            count: Any = len(values)
            known: Any = True
            if np.isnan(piece_low).any():
                known = ~np.isnan(values)
                count, piece_low, piece_high = known.sum(axis=0), np.fmin.reduce(values), np.fmax.reduce(values)
            low, high = np.fmin(low, piece_low), np.fmax(high, piece_high)
            piece_mean = values.sum(axis=0, where=known) / np.maximum(count, 1)
            values -= piece_mean
            gap, share = piece_mean - mean, count / np.maximum(seen + count, 1)
            squares = squares + np.square(values, out=values).sum(axis=0, where=known) + gap**2 * seen * share
            mean, seen, rows = mean + gap * share, seen + count, rows + len(values)
        mean, std = np.where(seen > 0, mean, np.nan)[()], np.sqrt(squares / seen)
        found = {q: {0.0: low, 1.0: high}.get(q, v) for q, v in zip(shares, streamed.quantiles(shares), strict=True)}
    # With NaN, the streamed count of the other values is off as well.
    error = streamed.rank_error * (1 if np.all(seen == rows) else 2) / max(rows, 1)
    return Stats(mean, std, low, high, rows, rows - seen, quantiles=found, rank_error=error)


def _laid_out(pieces: Iterable[NDArray[Any]], shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
    """Pieces that fit the CPU's cache. NumPy is slow along a short last axis, so narrow rows go element by element."""
    elements = math.prod(shape)
    step = max(_FEWEST_ROWS, _CACHED_ELEMENTS // elements)
    for piece in pieces:
        for first in range(0, len(piece), step):
            rows = piece[first : first + step]
            yield np.moveaxis(np.moveaxis(rows, 0, -1).copy(), -1, 0) if elements < _FEWEST_ROWS else rows


_CACHED_ELEMENTS = 1 << 17
_LEVEL_ELEMENTS = 1 << 22
_FEWEST_ROWS, _MOST_ROWS = 256, 1 << 16
_SORTED_AT_ONCE = 1 << 20


class _StreamingQuantiles:
    """A row of level h stands for 4 ** h rows. A full level is sorted, and a middle one of each four rows moves up.

    That changes any value's rank by at most 2 * 4 ** h, so the error is known. Nothing is random.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._elements = shape, math.prod(shape)
        self._capacity = min(_MOST_ROWS, max(_FEWEST_ROWS, _LEVEL_ELEMENTS // max(1, self._elements)))
        self._levels: list[list[NDArray[Any]]] = []  # pieces of [elements, rows]
        self._turn = 0
        self.rank_error = 0  # in rows

    def add(self, rows: NDArray[Any]) -> None:
        values = rows.reshape(len(rows), self._elements).T
        for height in range(64):
            if height == len(self._levels):
                self._levels.append([])
            level = self._levels[height]
            level.append(values)
            if (count := sum(piece.shape[1] for piece in level)) <= self._capacity:
                return
            values = np.concatenate(level, axis=1, out=np.empty((self._elements, count), np.result_type(*level)))
            values.sort()
            grouped = values.shape[1] // 4 * 4
            level[:] = [values[:, grouped:].copy()]
            self._turn, self.rank_error = 1 - self._turn, self.rank_error + 2 * 4**height
            values = values[:, 1 + self._turn : grouped : 4].copy()  # in turns, so that the errors tend to cancel

    def quantiles(self, shares: Sequence[float]) -> NDArray[np.float64]:
        """[shares, *shape], interpolated as `np.nanquantile` does."""
        result = np.full((len(shares), self._elements), np.nan)
        pieces = [(piece, 4**height) for height, level in enumerate(self._levels) for piece in level]
        weights = np.repeat([weight for _, weight in pieces], [piece.shape[1] for piece, _ in pieces]) if pieces else ()
        step = max(1, _SORTED_AT_ONCE // max(1, len(weights)))
        for first in range(0, self._elements if len(weights) else 0, step):
            values = np.concatenate([piece[first : first + step] for piece, _ in pieces], axis=1).astype(np.float64)
            order = np.argsort(values)  # NaN comes last
            values = np.take_along_axis(values, order, axis=1)
            ranks = np.cumsum(np.take(weights, order) * ~np.isnan(values), axis=1)
            for share, row in zip(shares, result, strict=True):
                rank = share * (ranks[:, -1:] - 1)
                low, high = (
                    np.take_along_axis(values, (ranks[:, :-1] <= whole).sum(axis=1, keepdims=True), axis=1)
                    for whole in (np.floor(rank), np.ceil(rank))
                )
                row[first : first + step] = np.where(low == high, low, low + (high - low) * (rank % 1))[:, 0]
        return result.reshape(len(shares), *self._shape)


def column_stats(episodes: Snapshot, name: str, quantiles: Sequence[float]) -> Stats:
    column = episodes.schema.values.get(column_name(name)) or episodes.column(name).column
    if column.is_text or not len(episodes):
        raise ArgumentError(f"{name!r} has no numbers to take statistics of: it is text, or the view is empty.")
    if name in episodes.schema.values:
        values = arrow.to_numpy(episodes.table()[name].combine_chunks().drop_null(), column)
        return stats_of([values] if len(values) else [], column.shape, quantiles)
    pieces = episodes.column(name).scan_items(episodes.lengths + column.final)
    return stats_of(pieces, column.item.shape if column.is_ragged else column.shape, quantiles)
