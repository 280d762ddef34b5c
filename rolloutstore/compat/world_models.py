"""Drop-in replacements for the datasets of ctallec/world-models. Changing the import is enough."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from rolloutstore.api import Store, open_store
from rolloutstore.arguments import whole_number
from rolloutstore.compat.cached import converted
from rolloutstore.errors import ArgumentError, PathNotFoundError
from rolloutstore.ingest.protocol import is_store
from rolloutstore.sampling.fields import Field
from rolloutstore.sampling.windows import Windows
from rolloutstore.urls import is_url, store_root

_Root = str | os.PathLike[str] | Store
_Transform = Callable[[Any], Any] | None


class _RolloutDataset(Dataset[Any]):
    _windows: Windows

    def __init__(self, transform: _Transform) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentError(f"transform must be a function or None, not {transform!r:.80}.")
        self._transform = np.asarray if transform is None else transform

    def load_next_buffer(self) -> None:
        """Does nothing: there is no buffer, and every episode can be drawn at any time."""

    def __len__(self) -> int:
        return len(self._windows)

    def _window(self, index: int) -> dict[str, Any]:
        return self._windows[whole_number("index", index)]


class RolloutSequenceDataset(_RolloutDataset):
    """Items are `(obs, action, reward, terminal, next_obs)`, each of `seq_len` rows.

    `root` is a store, or a folder of rollouts, which is converted once. The last `num_val_rollouts` episodes
    are the test split. `transform` gets the `seq_len + 1` observations as one float32 array. Row i of the other
    three, also float32, is the step from `obs[i]` to `next_obs[i]`. `buffer_size` has no effect.

    >>> from rolloutstore.compat import RolloutSequenceDataset
    >>> train = RolloutSequenceDataset("car.rollouts", 8, lambda frames: frames / 255, num_val_rollouts=2)
    >>> train.load_next_buffer()
    >>> obs, action, reward, terminal, next_obs = train[0]
    """

    def __init__(
        self,
        root: _Root,
        seq_len: int,
        transform: _Transform,
        buffer_size: int = 200,
        train: bool = True,
        num_val_rollouts: int = 600,
    ) -> None:
        super().__init__(transform)
        length = whole_number("seq_len", seq_len, 1)
        store = _split(root, train, num_val_rollouts)
        # World-models stores an action in the row of the observation that it led to.
        obs_first = store.alignment == "obs_first" or (store.alignment is None and store.schema["obs"].final)
        offset = 0 if obs_first else 1
        terminal = "done" if "done" in store.schema and "terminated" not in store.schema else "terminated"
        columns = {"action": "action", "reward": "reward", "terminal": terminal}
        fields = {name: Field(column, offset=offset, rows=length, dtype="float32") for name, column in columns.items()}
        fields["obs"] = Field("obs", rows=length + 1, dtype="float32")
        self._windows = Windows(store, length + offset, fields=fields)

    def __getitem__(self, index: int) -> Any:
        window = self._window(index)
        frames = self._transform(window["obs"])
        return frames[:-1], window["action"], window["reward"], window["terminal"], frames[1:]


class RolloutObservationDataset(_RolloutDataset):
    """Items are `transform(frame)`, one for each step. The other arguments are RolloutSequenceDataset's.

    >>> from rolloutstore.compat import RolloutObservationDataset
    >>> frames = RolloutObservationDataset("car.rollouts", None, train=False, num_val_rollouts=2)
    >>> frames.load_next_buffer()
    >>> frames[0].shape
    (16, 16, 3)
    """

    def __init__(
        self,
        root: _Root,
        transform: _Transform,
        buffer_size: int = 200,
        train: bool = True,
        num_val_rollouts: int = 600,
    ) -> None:
        super().__init__(transform)
        self._windows = Windows(_split(root, train, num_val_rollouts), fields=["obs"])

    def __getitem__(self, index: int) -> Any:
        return self._transform(self._window(index)["obs"][0])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a torch DataLoader calls, so that its batch is read at once."""
        if type(self).__getitem__ is not RolloutObservationDataset.__getitem__:  # a subclass has its own items
            return [self[index] for index in indices]
        return [self._transform(frame) for frame in self._windows[indices]["obs"][:, 0]]


def _split(root: _Root, train: bool, num_val_rollouts: int) -> Store:
    held_out = whole_number("num_val_rollouts", num_val_rollouts, 0 if train else 1)
    store = root if isinstance(root, Store) else _open(root)
    cut = len(store) - held_out
    if cut < (1 if train else 0):
        raise ArgumentError(
            f"{str(store.path if root is store else root)!r} has {len(store)} episodes, too few to hold out the last "
            f"{held_out} for testing and train on the rest. Pass a smaller num_val_rollouts to both datasets, "
            f"such as {max(1, len(store) // 10)}, or record more."
        )
    return store[:cut] if train else store[cut:]


def _open(root: str | os.PathLike[str]) -> Store:
    if is_url(root):
        return open_store(root)
    path = store_root(root)
    if not path.is_dir():
        raise PathNotFoundError(f"root must be a store or a folder of rollouts, and there is no folder {str(path)!r}.")
    return open_store(path) if is_store(path) else converted(path)
