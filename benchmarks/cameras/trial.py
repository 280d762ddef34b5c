"""The work of one row, and how batches are checked. It also runs in the peers' environment."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

ACTIONS = 16
CAMERA = "observation.images.top"
SIDE, CROP = 224, 0.95
JITTER = {"brightness": 0.3, "contrast": 0.4, "saturation": 0.5}


@dataclass(frozen=True)
class Job:
    """Shuffled windows of 16 actions and `frames` frames, with channels first. None needs padding.

    Plain frames are uint8. Augmented ones are cropped, letterboxed to 224 and jittered, and float32.
    """

    folder: str
    episodes: int
    length: int
    frames: int
    is_augmented: bool
    seconds: float

    @property
    def batch(self) -> int:
        return 32 if self.frames <= 2 else 4

    @property
    def windows(self) -> int:
        return self.episodes * (self.length - ACTIONS + 1)


def actions(episode: int, length: int) -> Any:
    return np.random.default_rng(episode).random((length, 7), np.float32)


def digest(frame: Any) -> str:
    """Of a frame with its channels last."""
    return hashlib.sha256(np.ascontiguousarray(frame)).hexdigest()


@cache
def _digests(folder: str) -> dict[str, list[str]]:
    return json.loads(Path(folder, "digests.json").read_text())


def check(job: Job, store: str, batch: dict[str, Any], episodes: Any, starts: Any) -> None:
    """Against the source's actions, and plain frames against what PyAV or Pillow decodes."""
    frames = np.asarray(batch[CAMERA]).reshape(len(starts), job.frames, *batch[CAMERA].shape[-3:])
    for window, served, episode, start in zip(frames, batch["action"], episodes.tolist(), starts.tolist(), strict=True):
        assert np.array_equal(served, actions(episode, job.length)[start : start + ACTIONS]), "the actions differ"
        if job.is_augmented:
            assert window.dtype == np.float32 and window.shape[1:] == (3, SIDE, SIDE)
        else:
            found = [digest(frame) for frame in window.transpose(0, 2, 3, 1)]
            assert found == _digests(job.folder)[store][start : start + job.frames], "the pixels differ"


def letterbox(height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width of the picture between its bars."""
    height, width = (round(side * SIDE / max(height, width)) for side in (height, width))
    return (SIDE - height) // 2, (SIDE - width) // 2, height, width
