"""Runaway files are refused, and large ones stream, in a process that may not use much memory."""

import bz2
import gzip
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conversion.sources import made, zarr_group
from PIL import Image

CAPPED = """
import json, resource, sys, threading
from pathlib import Path
import h5py, pyarrow.parquet, zarr
import rolloutstore as rs, rolloutstore.ingest.convert
data = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (data + (150 << 20),) * 2)
threading.stack_size(1 << 19)  # the cap counts the unused 8 MB of each thread that Zarr starts
results = {}
for path in sorted(Path(sys.argv[1]).iterdir()):
    try:
        results[path.name] = rs.convert(path, Path(sys.argv[2], path.name), workers=1, progress=False).num_steps
    except rs.SourceError as error:
        results[path.name] = str(error)
print(json.dumps(results))
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")


def convert_each(src, out):
    environment = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system"}  # its own allocator reserves 128 MB
    command = [sys.executable, "-c", CAPPED, src, out]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_runaway_files_are_refused(src, tmp_path):
    (src / "deep.json").write_text("[" * 100_000 + "]" * 100_000)
    (src / "deep.pkl").write_bytes(b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".")
    laughs = [0] * 10
    for _ in range(12):
        laughs = [laughs] * 10
    (src / "laughs.pkl").write_bytes(pickle.dumps({"obs": laughs}))
    (src / "bomb.pkl.bz2").write_bytes(bz2.compress(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 40) + bytes(1 << 16)))
    with (src / "claims.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 4)})
    with h5py.File(src / "sparse.h5", "w") as file:
        file.create_dataset("rewards", (10**12,), "f4", chunks=(1000,))
    with h5py.File(src / "loop.h5", "w") as file:
        file["self"] = file["/"]
    zarr_group(src / "sparse.zarr").zeros(name="obs", shape=(10**12, 4), dtype="f4", chunks=(9, 4))
    image = io.BytesIO()
    Image.new("L", (1, 1)).save(image, "PNG")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + image.getvalue()[24:29]
    (src / "huge").mkdir()
    (src / "huge/0.png").write_bytes(
        image.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + image.getvalue()[33:]
    )
    zeros = gzip.compress(b"0,0\n" * (1 << 21))
    (src / "rows.csv.gz").write_bytes(gzip.compress(b"action,reward\n") + zeros * 9)
    (src / "items.json.gz").write_bytes(gzip.compress(b"[") + zeros * 9)
    texts = pa.DictionaryArray.from_arrays(np.zeros(50_000, "i4"), ["x" * 50_000])
    pq.write_table(pa.table({"say": texts}), src / "texts.parquet", store_schema=False)
    np.savez_compressed(src / "ends.npz", obs=np.zeros(4_000_000, "u1"), done=np.arange(4_000_000) % 3 == 2)
    (src / "key.pkl").write_bytes(b"\x80\x02})" + b"\x85" * 200_000 + b"K\x01s.")
    (src / "memo.pkl").write_bytes(b"\x80\x02]r\xff\xff\xff\x7f.")
    causes = {"key.pkl": "nested", "memo.pkl": "empty"}
    causes |= {"deep.json": "nested", "deep.pkl": "nested", "loop.h5": "nested", "claims.npy": "cut off"}
    causes |= {"bomb.pkl.bz2": "memory", "huge": "pixels"}
    results = convert_each(src, tmp_path / "out")
    assert len(results) == 15
    for name, message in results.items():
        assert name in message and causes.get(name, "The limit is") in message


def test_arrays_larger_than_memory_stream(src, tmp_path):
    shape, done = (300, 1000, 600), np.arange(300) % 120 == 119
    np.save(made(src / "npy/dones.npy"), done)
    np.lib.format.open_memmap(src / "npy/obs.npy", "w+", "u1", shape).flush()
    np.savez_compressed(src / "a.npz", obs=np.broadcast_to(np.uint8(7), shape), done=done)
    with h5py.File(src / "a.h5", "w") as file:
        file.create_dataset("obs", shape, "u1", chunks=(7, 100, 600))
        file["done"] = done
    stacked = {"obs": np.broadcast_to(np.uint8(7), (1, *shape)), "reward": np.ones((1, 300))}
    np.savez_compressed(src / "stacked.npz", **stacked)
    assert convert_each(src, tmp_path / "out") == {"stacked.npz": 300, "a.h5": 300, "a.npz": 300, "npy": 300}
