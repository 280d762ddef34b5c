"""Training from SeaweedFS on loopback, with 20 ms added to each request, beside Lance."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from pyarrow import fs

import rolloutstore as rs
from benchmarks.remote import data, seaweed, trials
from benchmarks.remote.delay import delayed
from benchmarks.suites import Figure, Setup
from rolloutstore.format.disk import folder_bytes

SHAPES = [(64, 1), (16, 16)]  # batch size and window length
LANCE_SETTINGS = [(16, None), (2, 2048), (2, 8192)]  # takes at once, and the frames in each if they are not a batch


def _compare(name: str, made: data.Data, direct: str, setup: Setup) -> Iterator[Figure]:
    url, size = f"s3://{seaweed.BUCKET}/{name}", folder_bytes(made.folder / "store")
    rs.push(made.folder / "store", f"{url}/store", storage_options=seaweed.options_for(direct))
    system = fs.S3FileSystem(**seaweed.options_for(direct))
    fs.copy_files(made.folder / "lance", f"{seaweed.BUCKET}/{name}/lance", destination_filesystem=system)
    yield Figure(f"{name}: size", size / 1e6, "MB", "Lance", folder_bytes(made.folder / "lance") / 1e6)
    with delayed(direct) as (endpoint, counts):
        for batch_size, length in SHAPES:
            job = trials.Job(made, url, endpoint, batch_size, length)
            ours = trials.run(counts, trials.product, job, counts)
            small = trials.run(counts, trials.buffered, job, counts, size / 10, size / 20)
            theirs = [
                trials.run(counts, trials.peer, job, counts, *each, 2 * setup.scale.seconds) for each in LANCE_SETTINGS
            ]
            work, lance_rate = f"{name} {batch_size}×{length}", max(each["rate"] for each in theirs)
            lance_first = min(each["first_seconds"] for each in theirs)
            yield Figure(f"{work}: open to first batch", ours["first_seconds"], "s", "Lance", lance_first)
            yield Figure(f"{work}: first epoch", ours["rate"], "frames/s", "Lance", lance_rate)
            yield Figure(f"{work}: with a small cache", small["rate"], "frames/s", "Lance", lance_rate)
            yield Figure(f"{work}: fetched with it", small["bytes"] / 1e6, "MB", "the store", size / 1e6)
            local = ours["local_rate"]
            yield Figure(f"{work}: later epochs", ours["warm"] * local, "frames/s", "a local store", local)


def _segments(folder: Path, count: int, direct: str) -> Iterator[Figure]:
    if not folder.exists():
        with mock.patch("rolloutstore.writing.compaction.merge_small"), rs.Writer(folder) as writer:
            for _ in range(count):
                writer.add({"reward": np.zeros(100)})
                writer.commit()
    url = f"s3://{seaweed.BUCKET}/segments"
    rs.push(folder, url, storage_options=seaweed.options_for(direct))
    with delayed(direct) as (endpoint, counts):
        found = trials.run(counts, trials.opening, url, endpoint, counts)
    assert found["episodes"] == count
    yield Figure(f"opening {count:,} segments", found["cold_seconds"], "s")
    yield Figure("the same from the cache", found["cached_seconds"], "s")


def measure(setup: Setup) -> Iterator[Figure]:
    if not seaweed.program():
        raise SystemExit("SeaweedFS (`weed`) is not on PATH. conda-forge has it as `seaweedfs`.")
    root, share = setup.folder("remote"), 20 if setup.is_quick else 1
    with tempfile.TemporaryDirectory(dir=root) as folder, seaweed.seaweed(Path(folder)) as direct:
        os.environ.update(seaweed.ENVIRONMENT, AWS_ENDPOINT_URL=direct)
        frames = data.simulator(root / "simulator", setup.recorded("carracing"), 800 // share)
        yield from _compare("CarRacing", frames, direct, setup)
        if setup.videos:
            yield from _compare("JPEG", data.camera(root / "jpeg", setup.videos[0], 100 // share), direct, setup)
        yield from _segments(root / "segments", 1000 // share, direct)
