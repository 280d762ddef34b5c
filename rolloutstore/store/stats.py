"""Statistics of a column, and the normalisations that follow from them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.store.arguments import number_between
from rolloutstore.store.quantiles import QuantileSketch

Floats = NDArray[np.float64]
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
    """`(x - center) / spread`, kept within `clip`, for NumPy arrays and torch tensors whose last axes are a row's."""

    center: Floats
    spread: Floats
    _: KW_ONLY
    clip: tuple[float, float] | None = None

    def __call__(self, values: Any) -> Any:
        values, center, spread = self._operands(values)
        values = (values - center) / spread
        return values.clip(*self.clip) if self.clip else values

    def inverse(self, values: Any) -> Any:
        """Back to the stored scale. What `clip` cut off stays lost."""
        values, center, spread = self._operands(values)
        return values * spread + center

    def _operands(self, values: Any) -> tuple[Any, Any, Any]:
        if hasattr(values, "new_tensor"):
            values = values if values.is_floating_point() else values.float()
            return values, values.new_tensor(self.center), values.new_tensor(self.spread)
        values = np.asarray(values)
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        return values.astype(dtype, copy=False), self.center.astype(dtype), self.spread.astype(dtype)


@dataclass(frozen=True, eq=False)
class Stats(_PicklesPlainly):
    """Float64 statistics for each element of a row. NaN is left out, and counted.

    `quantiles` maps each share that was asked for to its values. Their true rank is off by at most `rank_error`,
    a share of `count`.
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
        """To mean 0 and standard deviation 1. The deviation is floored at 1e-3."""
        return Normalizer(self.mean, np.maximum(self.std, SPREAD_FLOOR))

    def to_range(
        self, low: float = -1.0, high: float = 1.0, *, quantiles: Sequence[float] | None = None, clip: bool = False
    ) -> Normalizer:
        """From [min, max], or from two of the `quantiles`, to [low, high]. `clip` keeps other values within that.

        An element that is constant but for rounding goes to the middle, unscaled.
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
                f"These statistics have the quantiles {list(self.quantiles)}. "
                f"Take them with store.stats(name, quantiles={tuple(shares)})."
            )
        return self.quantiles[shares[0]], self.quantiles[shares[1]]


def _shares(quantiles: Any) -> list[float]:
    listed = quantiles if isinstance(quantiles, Iterable) else () if quantiles is None else [quantiles]
    return [number_between("A quantile", share, 0, 1) for share in listed]


def stats_of(pieces: Iterable[NDArray[Any]], shape: tuple[int, ...], quantiles: Sequence[float] | None = ()) -> Stats:
    """Merges each piece's mean and squared deviations, which stays exact far from zero."""
    shares, sketch = _shares(quantiles), QuantileSketch(shape)
    rows, seen = 0, np.zeros(shape, np.int64)
    mean, squares = np.zeros(shape), np.zeros(shape)
    low, high = np.full(shape, np.nan), np.full(shape, np.nan)
    with np.errstate(all="ignore"):
        for piece in pieces:
            if shares:
                sketch.add(piece)
            values = piece.astype(np.float64)
            low, high = np.fmin(low, np.fmin.reduce(values)), np.fmax(high, np.fmax.reduce(values))
            known: Any = ~np.isnan(values) if piece.dtype.kind == "f" else True
            count = len(values) if known is True else known.sum(axis=0)
            piece_mean = values.sum(axis=0, where=known) / np.maximum(count, 1)
            values -= piece_mean
            gap, share = piece_mean - mean, count / np.maximum(seen + count, 1)
            squares = squares + np.square(values, out=values).sum(axis=0, where=known) + gap**2 * seen * share
            mean, seen, rows = mean + gap * share, seen + count, rows + len(values)
        mean, std = np.where(seen > 0, mean, np.nan)[()], np.sqrt(squares / seen)
        found = {q: {0.0: low, 1.0: high}.get(q, v) for q, v in zip(shares, sketch.quantiles(shares), strict=True)}
    # With NaN, the sketch's count of the other values is off as well.
    error = sketch.rank_error * (1 if np.all(seen == rows) else 2) / max(rows, 1)
    return Stats(mean, std, low, high, rows, rows - seen, quantiles=found, rank_error=error)
