"""What LeRobot's storage hook calls: `localize_root` for a folder with `meta/`, and then `DATASET_READER`."""

import hashlib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from lerobot.configs.train import TrainPipelineConfig
from lerobot.datasets.dataset_reader import BaseDatasetReader

import rolloutstore
from rolloutstore.compat.cached import locked
from rolloutstore.compat.lerobot_items import Item, Items
from rolloutstore.compat.lerobot_roots import open_view
from rolloutstore.errors import ArgumentError, SchemaError, UnknownEpisodeError
from rolloutstore.lerobot import STORAGE_FORMAT
from rolloutstore.messages import counted, inform
from rolloutstore.robots.features import ACTION
from rolloutstore.robots.meta import episode_table, write_meta
from rolloutstore.robots.relative import RelativeActions
from rolloutstore.robots.stats import dataset_stats
from rolloutstore.robots.view import View
from rolloutstore.urls import BUCKETS
from rolloutstore.writing.staging import new_path

# The view that the last folder describes. Opening its root again might find a store that has changed meanwhile.
_described: dict[Path, View] = {}


def localize_root(
    repo_id: str | None,
    root: str | Path,
    revision: str | None = None,
    token: str | bool | None = None,
    force_cache_sync: bool = False,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Path:
    """Returns a folder in the cache, with a `meta/` that describes the root."""
    try:
        view = _open(str(root), revision, token, storage_options)
        folder = _describe(view)
    except (FileNotFoundError, ImportError) as error:
        # After these LeRobot asks its reader of Lance, whose error would hide ours. A bucket may really hold Lance.
        if str(root).lower().startswith((*(f"{scheme}://" for scheme in BUCKETS), "hf://")):
            raise
        raise ArgumentError(str(error)) from error
    notes = view.notes() + ([view.relative_actions.note(view.features)] if view.relative_actions else [])
    if folder not in _described and notes:
        inform("\n".join(notes))
    _described.clear()
    _described[folder] = view
    return folder


def _describe(view: View) -> Path:
    """The folder is named by all that it describes, so it is never stale, and never changes under another run."""
    state = repr((rolloutstore.__version__, view.state(), view.relative_actions)).encode(errors="backslashreplace")
    folder = platformdirs.user_cache_path("rolloutstore") / "lerobot" / hashlib.sha256(state).hexdigest()[:24]
    with locked(folder):  # one rank takes the statistics while the others wait
        if not folder.exists():
            with new_path(folder) as partial:
                storage = {"storage_format": STORAGE_FORMAT}
                write_meta(view, partial, episode_table(view), dataset_stats(view), storage)
    return folder


def _open(root: str, revision: str | None, token: str | bool | None, options: Mapping[str, Any] | None) -> View:
    if root.startswith("hf://"):
        if revision:
            raise ArgumentError("Put the revision into the root, as in hf://datasets/OWNER/NAME@REVISION.")
        options = options if token is None else {"token": token, **(options or {})}
    view = open_view(root, options)
    for name in view.lacking_actions():
        raise SchemaError(
            f"LeRobot's policies learn {ACTION!r}, which {name} lacks. Name the column that holds the commands with "
            f'store.rename_columns({{"NAME": "{ACTION}"}}), or list the store in a TOML file with '
            f'rename = {{ "NAME" = "{ACTION}" }}. Several columns that get one name there are joined.'
        )
    if (policy := _policy_being_trained()) is not None:
        view.set_relative_actions(RelativeActions.of_policy(policy))
    return view


def _policy_being_trained() -> Any:
    """Its options may come from flags, a file or a checkpoint, and LeRobot hands a reader none of them."""
    values = (value for frame, _ in traceback.walk_stack(None) for value in list(frame.f_locals.values()))
    return next((value.trainable_config for value in values if issubclass(type(value), TrainPipelineConfig)), None)


class StoreReader(BaseDatasetReader):  # type: ignore[misc]
    """`meta` is LeRobot's, of the folder that `localize_root` has just returned."""

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None = None,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        **for_localize_root: Any,
    ) -> None:
        if (view := _described.get(Path(meta.root))) is None:
            raise ArgumentError(f"{str(meta.root)!r} only describes a dataset. Give the store's URL as the root.")
        self.set_image_transforms(image_transforms)
        numbers, order = view.numbers, view.episode_order()
        self.episodes = numbers[order].tolist() if episodes is None else _present(episodes, view)
        options: dict[str, Any] = {"tolerance_s": tolerance_s, "return_uint8": return_uint8}
        positions = np.searchsorted(numbers, self.episodes)
        self._items = Items(view, positions, delta_timestamps, depth_unit=depth_output_unit, **options)
        if episodes is None and self.episodes == list(range(len(numbers))):
            self.episodes = None

    @property
    def num_frames(self) -> int:
        return len(self._items)

    @property
    def num_episodes(self) -> int:
        return len(self._items.positions)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        return None if self.episodes is None else _RelativeIndices(self._items)

    def get_item(self, idx: int) -> Item:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[Item]:
        return self._items.get(indices, self._image_transforms)


def _present(episodes: Sequence[int], view: View) -> list[int]:
    """`exclude_episodes` comes as a list of all other numbers, with those of episodes that were deleted among them."""
    known = set(view.numbers.tolist())
    present = [int(number) for number in episodes if number in known]
    if not present:
        raise UnknownEpisodeError(
            f"None of the episodes {list(episodes)!r:.80} is among this dataset's {len(known):,}."
        )
    if absent := [number for number in episodes if number not in known]:
        inform(f"The dataset lacks {counted(len(absent), 'episode')} of those asked for, such as {absent[0]}.")
    return present


class _RelativeIndices(Mapping[int, int]):
    """From a frame's index among all episodes to that among the chosen ones, without an entry for each."""

    def __init__(self, items: Items) -> None:
        self._starts, self._bounds = items.starts, items.bounds

    def __getitem__(self, index: int) -> int:
        at = int(np.searchsorted(self._starts, index, "right")) - 1
        found = int(self._bounds[at] + index - self._starts[at])
        if at < 0 or found >= self._bounds[at + 1]:
            raise KeyError(index)
        return found

    def __iter__(self) -> Iterator[int]:
        for start, count in zip(self._starts.tolist(), np.diff(self._bounds).tolist(), strict=True):
            yield from range(start, start + count)

    def __len__(self) -> int:
        return int(self._bounds[-1])


DATASET_READER = StoreReader
