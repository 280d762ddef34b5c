"""The cache keeps its bound, and gives right rows whatever happens to it."""

import errno
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from remote_data import bytes_under, loader, same_batches, same_rows, write_store

import rolloutstore as rs
from rolloutstore.format.disk import folder_bytes
from rolloutstore.remote import cache
from rolloutstore.remote.cache import BLOCK, Cache
from rolloutstore.store import open_segment

KEY = "0" * 32
sparse = pytest.mark.skipif(sys.platform == "win32", reason="files are not sparse there")


@sparse
def test_a_buffer_fetches_the_store_about_once_through_a_cache_a_quarter_its_size(folder, web, server):
    local = write_store(folder, 16, 1000, 8, codec="keyframe")
    size, sampler, where = bytes_under(folder), rs.Shuffle(buffer_bytes=bytes_under(folder) / 12), folder.parent / "c"
    store, most = rs.open(web, cache_dir=where, cache_bytes=size / 4), 0
    for got, want in zip(loader(store, 1, 64, sampler=sampler), loader(local, 1, 64, sampler=sampler), strict=True):
        assert same_batches([got], [want])
        most = max(most, folder_bytes(where, allocated=True))
    assert size * 0.98 < server.sent < size * 1.4 and size / 8 < most < size / 4 * 1.05


def test_a_batch_may_be_larger_than_the_cache(folder, web):
    local = write_store(folder, 4, 100)
    store = rs.open(web, cache_bytes=1e5)
    assert same_batches(loader(store, 1, 200), loader(local, 1, 200))


def test_what_is_in_use_outlives_what_is_not(folder, web, server):
    write_store(folder, 8, 400, 8)
    store = rs.open(web, cache_bytes=2e6)
    for episode in store[1:]:
        store[0]["obs"][:20], episode["obs"][:]
    assert sum(request.range is not None and request.range[0] == 0 for request in server.requests) == 2  # and the table


def test_a_copy_is_written_once_and_stays_whole_when_it_is_evicted(tmp_path):
    ours, theirs = Cache(tmp_path, 1 << 20), Cache(tmp_path, 1 << 20)
    mine, other, told = ours.open(KEY, 3 * BLOCK), theirs.open(KEY, 3 * BLOCK), []
    mine.on_retired = lambda: told.append(True)
    ours.add(mine, 0, b"a" * BLOCK)
    theirs.add(other, 0, b"x" * BLOCK + b"b" * BLOCK)
    assert mine.data[: 2 * BLOCK].tobytes() == b"a" * BLOCK + b"b" * BLOCK and not told
    for number in range(1, 100):
        theirs.add(theirs.open(f"{number:032}", BLOCK), 0, bytes(BLOCK))
    assert not ours.open(KEY, 3 * BLOCK).last_uses.any()
    ours.add(mine, 1, b"y" * BLOCK + b"c" * BLOCK)
    assert mine.data.tobytes() == b"a" * BLOCK + b"b" * BLOCK + b"c" * BLOCK and told


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_reader_lets_go_of_what_was_evicted(folder, web, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PERIOD_POLL_SECONDS", 0)
    local, store = write_store(folder, 4), rs.open(web, cache_dir=tmp_path / "c")
    assert same_rows(store, local)
    other = Cache(tmp_path / "c", 1 << 17)  # as another process's
    for number in range(20):
        other.add(other.open(f"{number:032}", BLOCK), 0, bytes(BLOCK))

    def held():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if str(tmp_path) in line and "deleted" in line]

    assert held()
    store[0]["reward"][:]
    assert not held()


@pytest.mark.parametrize("harm", ["zero", "garble", "cut", "empty", "stamp", "delete"])
def test_a_power_loss_costs_only_fetches(folder, web, tmp_path, harm):
    local, rng = write_store(folder, 4, 100), np.random.default_rng(0)
    rs.Windows(rs.open(web, cache_dir=tmp_path / "before"), 1)[::150]
    shutil.copytree(tmp_path / "before", tmp_path / "c")
    for path in (tmp_path / "c").glob("*/*"):
        data = path.read_bytes()
        last_uses = len(data) // (BLOCK + 4) * 4
        harmed = {
            "zero": bytes(len(data) - last_uses) + data[len(data) - last_uses :],
            "garble": rng.bytes(len(data)),
            "cut": data[: len(data) // 2],
            "stamp": data[: len(data) - last_uses] + b"\1" * last_uses,
        }
        path.unlink() if harm == "delete" else path.write_bytes(harmed.get(harm, b""))
    assert same_rows(rs.open(web, cache_dir=tmp_path / "c", cache_bytes=5e5), local)


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be deleted there")
def test_the_cache_may_be_deleted_while_it_is_read(folder, web, tmp_path):
    local, store = write_store(folder, 4, 200), rs.open(web, cache_dir=tmp_path / "c")
    for start in range(0, 200, 50):
        assert all(np.array_equal(store[n]["obs"][: start + 50], local[n]["obs"][: start + 50]) for n in range(4))
        shutil.rmtree(tmp_path / "c")


@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be deleted there")
def test_the_cache_may_be_deleted_in_the_middle_of_any_write(folder, tmp_path, monkeypatch):
    def delete():
        while not done.wait(0.003):
            shutil.rmtree(tmp_path / "c", ignore_errors=True)

    monkeypatch.setattr(cache, "_SECONDS_IN_MEMORY", 0.05)  # so that it keeps coming back to the disk
    local, done = write_store(folder, 8, 100), threading.Event()
    (deleter := threading.Thread(target=delete)).start()
    try:
        assert same_batches(loader(rs.open(folder, cache_dir=tmp_path / "c", cache_bytes=5e5)), loader(local))
    finally:
        done.set()
        deleter.join()


def test_a_bound_on_maps_holds_too(folder, web, monkeypatch, unmerged):
    local = write_store(folder, 12, 20, 1)
    monkeypatch.setattr(open_segment, "MAX_MAPS", 3)
    assert same_batches(loader(rs.open(web)), loader(local))


@pytest.mark.parametrize("codec", ["lz4", "keyframe", "video"])
@pytest.mark.parametrize("is_full_at_first", [True, False])
def test_a_full_disk_costs_only_fetches_and_passes(folder, web, server, monkeypatch, tmp_path, codec, is_full_at_first):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    local, options = write_store(folder, 4, codec=codec), {"cache_dir": tmp_path / "c", "cache_bytes": 3e5}
    store = None if is_full_at_first else rs.open(web, **options)
    if store:
        store[0]["obs"][0]
    with monkeypatch.context() as patch, pytest.warns(rs.RolloutStoreWarning, match="No space.*fetched more often"):
        patch.setattr(cache, "write_all", full)
        store = store or rs.open(web, **options)
        assert same_batches(loader(store), loader(local)) and same_rows(store.save(tmp_path / "copy"), local)
    assert same_rows(rs.open(web, cache_dir=tmp_path / "c"), local)
    server.forget()
    assert same_rows(rs.open(web, cache_dir=tmp_path / "c"), local) and len(server.requests) == 1


ON_A_SMALL_DISK = """
import pathlib, shutil, sys, warnings, numpy as np, rolloutstore as rs
url, folder, disk = sys.argv[1:]

def train():
    stores = rs.open(url, cache_dir=f"{disk}/cache"), rs.open(folder)
    there, here = (rs.Loader(rs.Windows(s, 8, stride=8), 8, output="numpy") for s in stores)
    assert all(np.array_equal(got["obs"], want["obs"]) for got, want in zip(there, here, strict=True))

warnings.simplefilter("ignore")
train()
assert sum(path.stat().st_blocks * 512 for path in pathlib.Path(disk).rglob("*")) < 2.7e6
pathlib.Path(disk, "checkpoint").write_bytes(bytes(shutil.disk_usage(disk).free))
train()
shutil.rmtree(f"{disk}/cache")
pathlib.Path(disk, "another").write_bytes(bytes(shutil.disk_usage(disk).free))
train()
"""


def test_a_disk_smaller_than_cache_bytes_is_not_filled_and_may_fill_up(folder, web, tmp_path, unmerged):
    (disk := tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=3m tmpfs "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    write_store(folder, 40, 40, 1, codec="raw")
    subprocess.run([*mounted, sys.executable, "-c", ON_A_SMALL_DISK, web, folder, disk], check=True)


def test_a_cache_dir_that_can_never_work_is_refused(folder, web, tmp_path):
    write_store(folder, 2)
    (tmp_path / "file").touch()
    with pytest.raises(rs.StorageError, match="Give a cache_dir"):
        rs.open(web, cache_dir=tmp_path / "file" / "cache")


READER = """
import sys, numpy as np, rolloutstore as rs
url, folder, cache, seed = sys.argv[1:]
stores = rs.open(url, cache_dir=cache, cache_bytes=1.5e6), rs.open(folder)
there, here = (rs.Loader(rs.Windows(s, 2), 4, sampler=rs.Uniform(), seed=int(seed), output="numpy") for s in stores)
for got, want in zip(there, here):
    assert all(np.array_equal(got[name], want[name]) for name in want)
    print(flush=True)
"""


def test_processes_that_evict_and_are_killed_leave_each_other_right_rows(folder, web, server, tmp_path):
    def start(seed):
        command = [sys.executable, "-c", READER, web, folder, tmp_path / "c", str(seed)]
        return subprocess.Popen(command, stdout=subprocess.PIPE)

    local, chance = write_store(folder, 8, 250, 4), random.Random(0)
    server.fault = lambda request: "flip" if "zarr" in request.path and len(server.requests) % 97 == 0 else None
    readers = [start(seed) for seed in range(3)]
    try:
        for turn in range(3):
            for reader in readers[turn:]:
                assert len(list(islice(reader.stdout, 15))) == 15
            time.sleep(chance.random() / 20)
            assert readers[turn].poll() is None
            readers[turn].kill()
    finally:
        for reader in readers:
            reader.kill()
            reader.communicate()
    assert sys.platform == "win32" or folder_bytes(tmp_path / "c", allocated=True) < 1.5e6 * 1.1
    server.fault = lambda request: None
    assert same_rows(rs.open(web, cache_dir=tmp_path / "c"), local)
