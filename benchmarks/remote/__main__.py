"""Trains from SeaweedFS on loopback, with 20 ms added to each request, beside Lance. docs/remote.md has the method."""

import argparse
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from pyarrow import fs

import rolloutstore as rs
from benchmarks.remote import data, seaweed, trials
from benchmarks.remote.delay import delayed
from benchmarks.sets import CACHE, FULL, DataSets
from rolloutstore.format.disk import folder_bytes

# Batch size and window length.
SHAPES = {"simulator": [(64, 1), (16, 16)], "jpeg": [(64, 1), (16, 16)]}
LANCE_SETTINGS = [(16, None), (2, 2048), (2, 8192)]  # takes at once, and the frames in each if they are not a batch


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SHAPES, "segments"], default=[*SHAPES, "segments"])
    parser.add_argument("--frames", type=Path, metavar="DIR", help="use DIR/carracing, rather than record it")
    parser.add_argument("--video", type=Path, metavar="FILE", help="camera frames for the JPEG rows")
    parser.add_argument("--seconds", type=float, default=2, help="for each of Lance's settings")
    parser.add_argument("--cache", type=Path, default=CACHE, metavar="DIR", help="where the data is kept")
    arguments = parser.parse_args()
    if "jpeg" in arguments.only and not arguments.video:
        parser.error("the JPEG rows need --video, such as an mp4 file of a LeRobot dataset")
    if not seaweed.program():
        parser.error("SeaweedFS (`weed`) is not on PATH. conda-forge has it as `seaweedfs`.")
    return arguments


def _compare(name: str, made: data.Data, direct: str, arguments: argparse.Namespace) -> None:
    url, size = f"s3://{seaweed.BUCKET}/{name}", folder_bytes(made.folder / "store")
    rs.push(made.folder / "store", f"{url}/store", storage_options=seaweed.options_for(direct))
    system = fs.S3FileSystem(**seaweed.options_for(direct))
    fs.copy_files(made.folder / "lance", f"{seaweed.BUCKET}/{name}/lance", destination_filesystem=system)
    print(f"{name}: {size / 1e6:.0f} MB, and {folder_bytes(made.folder / 'lance') / 1e6:.0f} MB in Lance")
    with delayed(direct) as (endpoint, counts):
        for batch_size, length in SHAPES[name]:
            job = trials.Job(made, url, endpoint, batch_size, length)
            ours = trials.run(counts, trials.product, job, counts)
            small = trials.run(counts, trials.buffered, job, counts, size / 10, size / 20)
            theirs = [trials.run(counts, trials.peer, job, counts, *each, arguments.seconds) for each in LANCE_SETTINGS]
            best, rates = max(t["rate"] for t in theirs), ", ".join(f"{t['rate']:,.0f}" for t in theirs)
            print(
                f"  {batch_size}×{length}\n"
                f"    first batch   {ours['first_seconds']:.2f} s, {ours['first_bytes'] / size:.1%} of the store; "
                f"Lance {min(t['first_seconds'] for t in theirs):.2f} s\n"
                f"    first epoch   {ours['rate']:,.0f} frames/s, {ours['rate'] / best:.1f}× Lance ({rates})\n"
                f"    fetched       {ours['bytes'] / size:.2f}× the store, in {ours['requests']:,} requests\n"
                f"    small cache   {small['bytes'] / size:.2f}× the store, {small['rate']:,.0f} frames/s\n"
                f"    later epochs  {ours['warm']:.2f}× a local store's {ours['local_rate']:,.0f} frames/s",
                flush=True,
            )


def _segments(folder: Path, direct: str) -> None:
    if not folder.exists():
        with mock.patch("rolloutstore.writing.compaction.merge_small"), rs.Writer(folder) as writer:
            for _ in range(1000):
                writer.add({"reward": np.zeros(100)})
                writer.commit()
    url = f"s3://{seaweed.BUCKET}/segments"
    rs.push(folder, url, storage_options=seaweed.options_for(direct))
    with delayed(direct) as (endpoint, counts):
        found = trials.run(counts, trials.opening, url, endpoint, counts)
    print(
        f"{found['episodes']:,} segments open in {found['cold_seconds']:.2f} s, "
        f"and again in {found['cached_seconds']:.2f} s"
    )


def main() -> None:
    arguments = _arguments()
    root = arguments.cache.resolve() / "remote"
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as folder, seaweed.seaweed(Path(folder)) as direct:
        os.environ.update(seaweed.ENVIRONMENT, AWS_ENDPOINT_URL=direct)
        if "simulator" in arguments.only:
            recorded = DataSets(FULL, arguments.frames, arguments.cache)._recorded("carracing")
            _compare("simulator", data.simulator(root / "simulator", recorded, 800), direct, arguments)
        if "jpeg" in arguments.only:
            _compare("jpeg", data.camera(root / "jpeg", arguments.video, 100), direct, arguments)
        if "segments" in arguments.only:
            _segments(root / "segments", direct)


if __name__ == "__main__":
    main()
