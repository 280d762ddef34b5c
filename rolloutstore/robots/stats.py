"""Statistics of a dataset or of one episode, in LeRobot's shapes."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.storage import slices
from rolloutstore.indices import Indices
from rolloutstore.robots.features import ACTION
from rolloutstore.robots.recorded import depth_unit, in_unit, is_camera, is_depth
from rolloutstore.robots.view import View
from rolloutstore.store.stats import stats_of

FeatureStats = dict[str, NDArray[Any]]
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_NEEDED = {"min", "max", "mean", "std", *_QUANTILES}  # by one policy or another
_SAMPLED_FRAMES, _SAMPLED_OF_AN_EPISODE = 500, 8
_MOST_ELEMENTS = 4096  # in a row of a feature whose every frame counts
_DEPTH_STRIDE = 4


def dataset_stats(view: View) -> dict[str, FeatureStats]:
    """Those that LeRobot recorded, so that training gives its losses. Only what they lack is computed."""
    found, recorded = {}, view.recorded_stats()
    for key in _numeric_keys(view):
        if key == ACTION and view.relative_actions:
            found[key] = _number_stats(view.relative_actions.rows(view), view.features[key]["shape"][-1])
            continue
        own = {name: np.atleast_1d(value) for name, value in recorded.get(key, {}).items()}
        lacking = {} if own.keys() >= _NEEDED else _stats(view, key, range(view.bounds[-1]), _SAMPLED_FRAMES)
        found[key] = lacking | own
    return found


def episode_stats(view: View, episode: int) -> dict[str, FeatureStats]:
    frames = range(view.bounds[episode], view.bounds[episode + 1])
    return {key: _stats(view, key, frames, _SAMPLED_OF_AN_EPISODE) for key in _numeric_keys(view)}


def _numeric_keys(view: View) -> list[str]:
    return [key for key, feature in view.features.items() if feature["dtype"] not in ("string", "language")]


def _stats(view: View, key: str, frames: range, sampled: int) -> FeatureStats:
    """Of every frame, but for cameras and other wide features, of which `sampled` evenly spaced ones stand for all."""
    feature, elements = view.features[key], math.prod(view.features[key]["shape"])
    count = min(len(frames), sampled) if is_camera(feature) or elements > _MOST_ELEMENTS else len(frames)
    places = (
        view.locate(frames.start + (2 * np.arange(part.start, part.stop) + 1) * len(frames) // (2 * count))
        for part in slices(count, 8 * elements + 64)
    )
    if is_camera(feature):
        found = (_depth_stats if is_depth(feature) else _colour_stats)(view, key, places)
        found = {name: values.reshape(-1, 1, 1) for name, values in found.items()}
    else:
        width = feature["shape"][-1]
        found = _number_stats((view.rows(key, *place).reshape(-1, width) for place in places), width)
    return found | {"count": np.array([len(frames)])}


def _number_stats(pieces: Iterator[NDArray[Any]], width: int) -> FeatureStats:
    stats = stats_of(pieces, (width,), list(_QUANTILES.values()))
    quantiles = {name: stats.quantiles[share] for name, share in _QUANTILES.items()}
    moments = {"min": stats.min, "max": stats.max, "mean": stats.mean, "std": stats.std}
    return moments | quantiles | {"count": np.array([stats.count])}


def _depth_stats(view: View, key: str, places: Iterator[tuple[Indices, Indices]]) -> FeatureStats:
    sparse = (view.frames(key, *place, cached=False)[..., ::_DEPTH_STRIDE, ::_DEPTH_STRIDE] for place in places)
    found = _number_stats((frames.reshape(-1, 1) for frames in sparse), 1)
    return {name: in_unit(values, view.unit_of(key), depth_unit(view.features[key])) for name, values in found.items()}


def _colour_stats(view: View, key: str, places: Iterator[tuple[Indices, Indices]]) -> FeatureStats:
    """For each channel, on a scale of 0 to 1."""
    from PIL import Image  # its histogram is several times as fast as NumPy's

    histograms = []
    for place in places:
        channels = view.frames(key, *place, cached=False).swapaxes(0, 1)
        histograms.append([Image.fromarray(own.reshape(-1, own.shape[-1])).histogram() for own in channels])
    counts = np.sum(histograms, axis=0)
    shares, levels = counts / counts.sum(axis=1, keepdims=True), np.arange(256) / 255
    mean, below = shares @ levels, shares.cumsum(axis=1)
    return {
        "min": levels[(counts > 0).argmax(axis=1)],
        "max": levels[::-1][(counts[:, ::-1] > 0).argmax(axis=1)],
        "mean": mean,
        "std": np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(axis=1)),
        **{name: levels[(below >= share).argmax(axis=1)] for name, share in _QUANTILES.items()},
    }
