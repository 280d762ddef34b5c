"""LeRobot's items, for the dataset class and for the trainer's reader alike."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from rolloutstore.errors import ArgumentError, unknown_column
from rolloutstore.indices import Indices
from rolloutstore.loading.ranks import default_threads
from rolloutstore.robots.recorded import DEPTH_CODES, TASK, DepthScale, in_unit, is_camera, is_depth
from rolloutstore.robots.view import View
from rolloutstore.store.episode import as_positions

Item = dict[str, Any]
# A thread reads this much at a time. The allocator reuses such blocks, where a batch's would be fresh pages each time.
_TASK_BYTES = 1 << 22


class _OfABatch(dict[str, Any]):
    """An item, with a type by which torch's default collate function finds `_collate`."""


def _collate(items: Sequence[Item], **_: Any) -> dict[str, Any]:
    return {key: _stacked([item[key] for item in items]) for key in items[0]}


def _stacked(rows: list[Any]) -> Any:
    """Frames that still lie as they were read are a batch already. Copying them takes longer than reading them did."""
    first = rows[0]
    are_frames = isinstance(first, torch.Tensor) and first.ndim >= 3
    # A worker's batch has to be copied anyway, into shared memory.
    if are_frames and not get_worker_info() and first.untyped_storage().nbytes() == len(rows) * first.nbytes:
        batch = first.new_empty(0).set_(first.untyped_storage()).view(len(rows), *first.shape)
        if all(row.dtype == own.dtype and row.is_set_to(own) for row, own in zip(rows, batch, strict=True)):
            return batch
    return default_collate(rows)


default_collate_fn_map[_OfABatch] = _collate


class Items:
    """The frames of some episodes of a view, which are given by their positions in it. It pickles small."""

    def __init__(
        self,
        view: View,
        positions: Indices,
        delta_timestamps: Mapping[str, Sequence[float]] | None,
        *,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        depth_unit: str = "mm",
    ) -> None:
        if not isinstance(delta_timestamps, Mapping | None):
            raise ArgumentError(f"delta_timestamps must be a dict of lists of seconds, not {delta_timestamps!r:.80}.")
        if depth_unit not in ("m", "mm"):
            raise ArgumentError(f"The unit of depth must be 'm' or 'mm', not {depth_unit!r:.80}.")
        self.view, self._return_uint8, self._depth_unit = view, return_uint8, depth_unit
        self._deltas = {key: self._steps(key, times, tolerance_s) for key, times in (delta_timestamps or {}).items()}
        self.positions = np.unique(positions)
        self.starts = view.bounds[self.positions]  # among all frames of the view
        self.bounds = np.concatenate([[0], np.cumsum(view.bounds[self.positions + 1] - self.starts)])

    def _steps(self, key: str, times: Sequence[float], tolerance_s: float) -> Indices:
        if key not in self.view.features:
            raise unknown_column(key, self.view.features, "feature")
        fps = self.view.fps
        try:
            steps = np.asarray(times, np.float64) * fps
        except (TypeError, ValueError):
            steps = np.zeros(0)
        if steps.ndim != 1 or not steps.size or not (np.abs(steps - np.rint(steps)) <= tolerance_s * fps).all():
            raise ArgumentError(f"delta_timestamps[{key!r}] must list multiples of 1/{fps} s, not {times!r:.200}.")
        return np.rint(steps).astype(np.int64)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def get(self, indices: Sequence[int], transform: Callable[[Any], Any] | None) -> list[Item]:
        view, frames = self.view, as_positions(indices, len(self), "frame")
        if not len(frames):
            return []
        chosen = np.searchsorted(self.bounds, frames, "right") - 1
        episodes, steps = view.locate(self.starts[chosen] + frames - self.bounds[chosen])
        batch: dict[str, Any] = {}
        cameras = {}
        for key, feature in view.features.items():
            own = steps
            if key in self._deltas:
                wanted = steps[:, None] + self._deltas[key]
                own = wanted.clip(0, view.lengths[episodes, None] - 1)
                is_absent = ~view.has(key, episodes)[:, None]
                batch[f"{key}_is_pad"] = torch.from_numpy((wanted != own) | is_absent)
            if not is_camera(feature):
                rows = view.rows(key, episodes.repeat(own[0].size), own.reshape(-1))
                batch[key] = _values(rows.reshape(*own.shape, *rows.shape[1:]), feature["dtype"])
            else:  # LeRobot drops the time axis of a single frame, but only for videos
                cameras[key] = own.reshape(-1) if feature["dtype"] == "video" and own[0].size == 1 else own
        batch |= {key: self._camera(key, episodes, own) for key, own in cameras.items()}
        batch |= {f"{key}_padding_mask": torch.from_numpy(view.has(key, episodes)) for key in view.masked}
        batch[TASK] = [view.tasks[index] for index in view.rows("task_index", episodes, steps).tolist()]
        kind = _OfABatch if len(frames) > 1 else dict  # JAX's trees take only a plain dict apart
        items: list[Item] = [kind(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]
        if transform is not None:  # in LeRobot's order, so that a random transform makes the same draws
            colours = [key for key in cameras if not is_depth(view.features[key])]
            for item in items:
                item |= {key: transform(item[key]) for key in colours}
        return items

    def _camera(self, key: str, episodes: Indices, steps: Indices) -> torch.Tensor:
        """A DataLoader's worker has other workers beside it. Without workers, threads share the batch."""
        feature, threads = self.view.features[key], 1 if get_worker_info() else default_threads()
        if threads == 1 or len(steps) == 1:
            return torch.from_numpy(self._frames(key, episodes, steps))
        rounds = steps.size * math.prod(feature["shape"]) // threads // _TASK_BYTES + 1
        parts = np.array_split(np.arange(len(steps)), min(len(steps), threads * rounds))
        out = np.empty((*steps.shape, *self.view.frame_shape(key)), np.uint8 if self._is_uint8(key) else np.float32)

        def fill(part: Indices) -> None:
            out[part[0] : part[-1] + 1] = self._frames(key, episodes[part], steps[part])

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, parts))
        return torch.from_numpy(out)

    def _is_uint8(self, key: str) -> bool:
        feature = self.view.features[key]
        return self._return_uint8 and feature["dtype"] == "video" and not is_depth(feature)

    def _frames(self, key: str, episodes: Indices, steps: Indices) -> NDArray[Any]:
        feature = self.view.features[key]
        frames = self.view.frames(key, episodes.repeat(steps[0].size), steps.reshape(-1))
        frames, is_video = frames.reshape(*steps.shape, *frames.shape[1:]), feature["dtype"] == "video"
        if not is_depth(feature):
            return frames if self._is_uint8(key) else np.divide(frames, np.float32(255))
        if is_video and frames.dtype == np.uint16:
            return _as_lerobot_decodes(DepthScale.of(feature), self._depth_unit).take(frames)
        depth: NDArray[Any] = in_unit(frames.astype(np.float32), self.view.unit_of(key), self._depth_unit)
        return np.rint(depth) if is_video and self._depth_unit == "mm" else depth


def _values(rows: NDArray[Any], dtype: str) -> Any:
    """LeRobot's numbers pass through Python, so all floats end as float32 and all integers as int64."""
    if dtype == "language":
        return np.frompyfunc(_messages, 1, 1)(rows).tolist()
    if dtype == "string":
        return rows.tolist()
    return torch.from_numpy(rows.astype({"f": np.float32, "b": bool}.get(rows.dtype.kind, np.int64)))


def _messages(text: str) -> Any:
    messages = json.loads(text)
    for message in messages or ():
        if message.get("tool_calls"):  # each is JSON text of its own
            message["tool_calls"] = [json.loads(own) if isinstance(own, str) else own for own in message["tool_calls"]]
    return messages


@cache
def _as_lerobot_decodes(scale: DepthScale, unit: str) -> NDArray[np.float32]:
    """From stored millimetres to the value of the code that they stand for, with float32's rounding as in LeRobot."""
    (low, high), levels = scale.ends, scale.stored_levels()
    metres = torch.arange(DEPTH_CODES, dtype=torch.float32) * ((high - low) / (DEPTH_CODES - 1)) + low
    metres = (metres.exp() - scale.shift if scale.use_log else metres).clamp(scale.depth_min, scale.depth_max)
    table: NDArray[np.float32] = in_unit(np.arange(1 << 16, dtype=np.float32), "mm", unit)
    if levels.dtype == np.uint16:
        table[levels] = (metres if unit == "m" else (metres * 1000).round()).numpy()
    return table
