"""16-bit depth with holes and sensor noise, in a store and as PNG files."""

import io
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import rolloutstore as rs
from benchmarks.suites import Figure, Setup, rates
from rolloutstore.format.disk import folder_bytes

HEIGHT, WIDTH, BATCH = 480, 640, 8
SENSORS = ("stereo", "time of flight")
_DISPARITY_MM = 32 * 390 * 50  # 32 steps a pixel, a focal length of 390 pixels and a baseline of 50 mm


def scene(step: int) -> Any:
    """Millimetres to a wall, a sloping table and five moving balls."""
    y, x = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
    distance = np.minimum(2400 + 0.4 * x, 3.2e5 / np.maximum(y - 60 + 0.05 * x, 1))
    for ball in range(5):
        radius = 40 + 12 * ball
        inside = radius**2 - (x - 80 - 115 * ball - 50 * np.sin(step / 20 + ball)) ** 2 - (y - 330 + 35 * ball) ** 2
        distance = np.where(inside > 0, 650 + 90 * ball - 1.5 * np.sqrt(np.maximum(inside, 0)), distance)
    return distance


def sensed(step: int, sensor: str) -> Any:
    """A stereo camera errs by patches and in steps of disparity, the other by the pixel. Both leave holes of zeros."""
    random, distance = np.random.default_rng(step), scene(step)

    def patches(size: int) -> Any:
        coarse = random.standard_normal((HEIGHT // size, WIDTH // size), np.float32)
        return np.asarray(Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.BICUBIC))

    if sensor == "stereo":
        depth = _DISPARITY_MM / np.round(_DISPARITY_MM / distance + 2.5 * patches(8))
    else:
        depth = distance + (1 + distance / 1000) * random.standard_normal(distance.shape)
    shadows = np.roll(distance, -12, axis=1) < distance - 150
    return np.where(shadows | (patches(16) > 1.5), 0, depth.round()).astype(np.uint16)


def png_batches(files: list[bytes], pool: ThreadPoolExecutor, decode: Any) -> Iterator[tuple[Any, Any]]:
    random, out = np.random.default_rng(0), np.empty((BATCH, HEIGHT, WIDTH), np.uint16)
    while True:
        rows = random.integers(len(files), size=BATCH)
        list(pool.map(lambda place, row: np.copyto(out[place], decode(files[row])), range(BATCH), rows))
        yield rows, out


def of_sensor(sensor: str, setup: Setup, path: Path) -> Iterator[Figure]:
    import cv2
    import imagecodecs

    frames = np.stack([sensed(step, sensor) for step in range(16 if setup.is_quick else 160)])
    shutil.rmtree(path, ignore_errors=True)
    with rs.Writer(path) as writer:
        writer.add({"depth": frames})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        files = list(pool.map(as_png, frames))
        sizes = folder_bytes(path) / len(frames), sum(map(len, files)) / len(frames)
        yield Figure(f"{sensor}: a frame of {frames[0].nbytes:,} bytes", sizes[0], "bytes", "PNG", sizes[1])
        decoders = {
            "PNG, OpenCV": lambda file: cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_UNCHANGED),
            "PNG, libpng": imagecodecs.png_decode,
        }
        loader = iter(rs.Loader(rs.Windows(rs.open(path), fields=["depth"]), BATCH, sampler=rs.Uniform()))
        peers = [png_batches(files, pool, decode) for decode in decoders.values()]
        ours, *theirs = rates(setup, loader, *peers)
        batch = next(loader)
        for rows, served in [(batch["_start"], batch["depth"][:, 0]), *map(next, peers)]:
            assert np.array_equal(served, frames[rows])
    best, peer = max(zip(theirs, decoders, strict=True))
    yield Figure(f"{sensor}: shuffled frames", BATCH * ours, "frames/s", peer, BATCH * best)


def as_png(frame: Any) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "PNG")
    return file.getvalue()


def measure(setup: Setup) -> Iterator[Figure]:
    for sensor in SENSORS:
        yield from of_sensor(sensor, setup, setup.folder("depth") / "depth.rollouts")
