"""One PNG file a frame."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.data import Array, Data
from benchmarks.feeding import frame_batches, write_frames
from benchmarks.work import Batch, Job


def _name(folder: Path, row: int) -> str:
    return f"{folder}/{row}.png"


def build(data: Data, folder: Path) -> None:
    def write(first: int, frames: Array) -> None:
        for row, frame in enumerate(frames, first):
            cv2.imwrite(_name(folder, row), frame if frame.ndim == 2 else cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    write_frames(data, write)


def batches(job: Job, *, decoder: str) -> Iterator[Batch]:
    flag = cv2.IMREAD_GRAYSCALE if len(job.data.frame_shape) == 2 else cv2.IMREAD_COLOR_RGB

    def decode(name: str) -> Array:
        with open(name, "rb", buffering=0) as file:
            if decoder == "OpenCV":
                return cv2.imdecode(np.frombuffer(file.read(), np.uint8), flag)
            return np.asarray(Image.open(file, formats=["PNG"]))

    def read(rows: list[int], out: Array) -> None:
        for window, first in zip(out, rows, strict=True):
            for step in range(len(window)):
                window[step] = decode(_name(job.folder, first + step))

    return frame_batches(job, lambda: read, "processes")
