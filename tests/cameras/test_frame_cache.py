"""The frame cache never changes a pixel, stays within its bounds, and goes with its last user."""

import errno
import gc
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from camera_data import COUNT, VIDEOS, ByColumn, numbered, numbers_of, played, video_bytes
from remote_data import serving
from torch.utils.data import DataLoader

import rolloutstore as rs
from rolloutstore import platform
from rolloutstore.media import decoder, jpeg
from rolloutstore.media.demux import open_video
from rolloutstore.store import cache_folder, frame_cache
from rolloutstore.store.store import snapshot_of

FRAME_BYTES = 48 * 80 * 3


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


@pytest.fixture
def decoded(monkeypatch):
    """An item for each packet or JPEG file that this process decodes."""
    calls = []

    def counted(function):
        return lambda *arguments: calls.append(1) or function(*arguments)

    monkeypatch.setattr(decoder, "av_packet", counted(decoder.av_packet))
    monkeypatch.setattr(jpeg, "_decoded", counted(jpeg._decoded))
    return calls


def write(path, first=0, codec="jpeg", count=40):
    with rs.Writer(path, codec={"cam": codec}) as writer:
        for numbers in np.split(np.arange(first, first + count), 2):
            writer.add({"cam": numbered(numbers), "action": numbers})
    return path


def epoch(store, seed=0, length=1, **options):
    """All windows, read in shuffled batches and put back in order."""
    windows = rs.Windows(store, length, fields={"cam": rs.Field("cam", **options)})
    order = np.random.default_rng(seed).permutation(len(windows))
    return np.concatenate([windows[part]["cam"] for part in np.array_split(order, 8)])[np.argsort(order)]


def uncached(path, **options):
    return epoch(rs.open(path, frame_cache_bytes=0), **options)


def cached_bytes(scratch):
    return sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())


def python(code, *arguments):
    """A process that has `rs` and this module's names. It is ready once it has printed a line."""
    paths = [str(Path(__file__).parents[1]), str(Path(rs.__file__).parents[1])]
    start = f"import sys; sys.path[:0] = {paths!r}; import os, rolloutstore as rs; path = sys.argv[1]\n"
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize("name", VIDEOS)
def test_cold_warm_and_off_give_ffmpegs_pixels_and_a_second_epoch_decodes_nothing(name, tmp_path, decoded):
    with rs.Writer(tmp_path / "s") as writer:
        for start, stop in ((3, 30), (37, COUNT)):
            writer.add({"cam": open_video(video_bytes(name)).span(start, stop)})
    store, truth = rs.open(tmp_path / "s"), played(video_bytes(name))[np.r_[3:30, 37:COUNT], None]
    assert np.array_equal(uncached(store.path), truth)
    without, decoded[:] = len(decoded), []
    assert np.array_equal(epoch(store), truth)
    assert len(decoded) < 0.85 * without or name == "mjpeg.avi"  # frames that are passed are kept too
    decoded.clear()
    assert np.array_equal(epoch(store, 1), truth) and not decoded


@pytest.mark.parametrize("source", ["jpeg", "video", "swapped", "grey", "odd"])
def test_it_changes_no_pixel_under_any_option_or_kernel(source, tmp_path, kernel, decoded):
    frames = np.random.default_rng(0).integers(0, 256, (10, 33 if source == "odd" else 36, 50, 3), np.uint8)
    given = {"swapped": open_video(video_bytes("av1.mp4")).span(0, 10).swapped(), "grey": frames[..., 0]}
    with rs.Writer(tmp_path / "s", codec={"cam": {"jpeg": "jpeg", "swapped": "auto"}.get(source, "video")}) as writer:
        writer.add({"cam": given.get(source, frames)})
    augment = rs.Augment(crop=0.8, shift=2, contrast=0.5, hue=0.1)
    fields = {
        "plain": "cam",
        "floats": rs.Field("cam", stack=2, scale=0.5, channels_first=True),
        "fitted": rs.Field("cam", resize=24, fit="crop"),
        "augmented": rs.Field("cam", stack=2, resize=40, fit="pad", augment=augment),
    }

    def read(store):
        return next(iter(rs.Loader(rs.Windows(store, 3, pad=True, fields=fields), 10, output="numpy")))

    store = rs.open(tmp_path / "s")
    off, cold = read(rs.open(store.path, frame_cache_bytes=0)), read(store)
    decoded.clear()
    warm = read(store)
    assert not decoded and all(np.array_equal(off[n], cold[n]) and np.array_equal(off[n], warm[n]) for n in off)
    truth = snapshot_of(store).column("cam").encoded(0, 0, 10)[:]  # by FFmpeg's own conversion
    assert np.array_equal(off["plain"][np.argsort(off["_start"]), 0], truth)


def test_edits_are_seen_and_a_segment_of_several_codecs_is_cached(tmp_path, decoded):
    for first, codec in ((0, "video"), (40, "jpeg"), (80, "lz4")):
        store = rs.open(write(tmp_path / "s", first, codec))
    expected = list(range(120))
    assert numbers_of(epoch(store)[:, 0]) == expected
    with rs.Writer(store.path, codec={"cam": "video"}) as writer:
        for first in (120, 140, 160):
            writer.add({"cam": numbered(range(first, first + 20)), "action": np.arange(20)})
    for id, first in ((1, 500), (7, 600)):
        store = store.refresh().update(id, cam=numbered(range(first, first + 20)), codec="jpeg")
    expected = [*range(20), *range(500, 520), *range(40, 140), *range(600, 620), *range(160, 180)]
    assert list(store.path.rglob("parts.json"))
    for _ in range(2):
        decoded.clear()
        assert numbers_of(epoch(store)[:, 0]) == expected
    assert not decoded
    old, store = rs.open(store.path)[1:], rs.compact(store.delete(0), grace=0)
    assert numbers_of(epoch(store)[:, 0]) == numbers_of(epoch(old)[:, 0]) == expected[20:]


def test_a_store_replaced_at_the_same_path_or_a_copy_that_went_another_way(tmp_path):
    shutil.copytree(write(tmp_path / "s", 0), tmp_path / "copy")
    stores = [rs.open(write(tmp_path / name, first)) for name, first in (("s", 100), ("copy", 200))]
    for store, first in zip(stores, (100, 200), strict=True):
        assert numbers_of(epoch(store)[:, 0]) == [*range(40), *range(first, first + 40)]
    shutil.rmtree(tmp_path / "s")
    assert numbers_of(epoch(rs.open(write(tmp_path / "s", 300)))[:, 0]) == list(range(300, 340))


@pytest.mark.parametrize("damage", ["flips", "zeros", "shifted", "cut", "emptied", "removed"])
def test_a_damaged_cache_costs_only_time(damage, tmp_path, scratch):
    store, random = rs.open(write(tmp_path / "s", codec="video")), np.random.default_rng(0)
    truth = epoch(store)
    (file,) = scratch.rglob("*.frames")
    data = np.fromfile(file, np.uint8)
    frames = data[-40 * (FRAME_BYTES // 2 + 64) :]
    if damage == "flips":
        data[random.integers(len(data), size=300)] ^= 16
    frames[:] = {
        "zeros": frames * (np.arange(len(frames)) % 8192 < 4096),
        "shifted": np.roll(frames, len(frames) // 40),
    }.get(damage, frames)
    with file.open("r+b") as opened:
        opened.write(data)
        opened.truncate({"cut": len(data) - len(frames) // 2, "emptied": 0}.get(damage, len(data)))
    if damage == "removed":
        shutil.rmtree(file.parents[1])
    assert all(np.array_equal(epoch(store, seed), truth) for seed in (1, 2))
    assert cached_bytes(scratch) > 20 * FRAME_BYTES // 2


@pytest.mark.parametrize("written", [0, 1, 2, 3])
def test_a_kill_in_the_middle_of_a_write(written, tmp_path):
    """The writes are of the table, its size, frames, and an entry."""
    store = rs.open(write(tmp_path / "s"))
    code = """
from rolloutstore.store import frame_cache
write, left = frame_cache.write_all, [None] * int(sys.argv[2])
def half(file, offset, data):
    write(file, offset, data if left else data[: len(data) // 2])
    left.pop() if left else (print(flush=True), os.kill(os.getpid(), 9))
frame_cache.write_all = half
rs.Windows(rs.open(path))[:]
"""
    with python(code, store.path, written) as process:
        assert process.wait() == -signal.SIGKILL
    assert all(numbers_of(epoch(store, seed)[:, 0]) == list(range(40)) for seed in range(2))


def test_it_is_private_and_goes_with_its_last_user_or_after_a_kill_with_the_next(tmp_path, scratch, decoded):
    path, reading = write(tmp_path / "s"), "store = rs.open(path); rs.Windows(store)[:]; print(flush=True); input()"
    umask = os.umask(0)
    with python(reading, path) as process:
        os.umask(umask)
        assert not any(each.stat().st_mode & 0o077 for each in scratch.rglob("*"))
        assert numbers_of(epoch(rs.open(path))[:, 0]) == list(range(40)) and not decoded
        gc.collect()
        assert cached_bytes(scratch) > 40 * FRAME_BYTES
        process.communicate(b"\n")
    assert not list(scratch.iterdir())
    with python(reading, path) as process:
        process.kill()
    assert cached_bytes(scratch) > 40 * FRAME_BYTES
    other = rs.open(write(tmp_path / "other"))
    assert cached_bytes(scratch) == 0
    epoch(other)
    del other
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("flaw", ["open", "link", "file", "owner"])
def test_a_folder_that_others_could_read_is_not_used(flaw, tmp_path, scratch, monkeypatch, caplog):
    if flaw == "owner":
        monkeypatch.setattr(platform, "user_id", lambda: os.geteuid() + 1)
    root, elsewhere = scratch / f"rolloutstore-frames-{platform.user_id()}", tmp_path / "elsewhere"
    elsewhere.mkdir(0o700)
    {"link": lambda: root.symlink_to(elsewhere), "file": root.touch}.get(flaw, lambda: root.mkdir(0o700))()
    if flaw == "open":
        root.chmod(0o755)
    store = rs.open(write(tmp_path / "s"))
    assert numbers_of(epoch(store)[:, 0]) == list(range(40))
    assert list(scratch.rglob("*")) == [root] and not list(elsewhere.iterdir())
    assert caplog.text.count("Decoded frames cannot be kept") == 1


def test_all_stores_share_one_bound_and_what_fits_is_kept(tmp_path, scratch, decoded):
    bound = 30.5 * FRAME_BYTES
    stores = [rs.open(write(tmp_path / str(first), first), frame_cache_bytes=bound) for first in (0, 100)]
    with ThreadPoolExecutor(4) as pool:
        for first, frames in zip(
            (0, 0, 100, 100), pool.map(epoch, [stores[i // 2] for i in range(4)], range(4)), strict=True
        ):
            assert numbers_of(frames[:, 0]) == list(range(first, first + 40))
    assert 0.9 * bound < cached_bytes(scratch) <= bound
    decoded.clear()
    epoch(stores[0]), epoch(stores[1])
    assert 50 <= len(decoded) < 70


@pytest.mark.parametrize("scarce", ["memory", "disk"])
def test_by_default_it_takes_a_quarter_of_the_memory_and_half_of_the_free_disk(scarce, tmp_path, scratch, monkeypatch):
    if scarce == "memory":
        monkeypatch.setattr(platform, "usable_memory", lambda: 800_000)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000 - cached_bytes(scratch)))
    store = rs.open(write(tmp_path / "s"))
    assert numbers_of(epoch(store)[:, 0]) == list(range(40))
    assert 180_000 < cached_bytes(scratch) <= 200_000


def test_the_limits_of_a_container_and_of_a_job(tmp_path):
    limits = {"memory.max": "max", "job/memory.max": "7", "job/step/memory.high": "9", "other/memory.max": "1"}
    for name, text in {**limits, "memory/old/memory.limit_in_bytes": "5"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert sorted(platform.cgroup_memory_limits("3:cpu:/other\n2:memory:/old/a\n0::/job/step\n", tmp_path)) == [5, 7, 9]


@pytest.mark.parametrize("trouble", ["missing", "full at once", "full later", "too large", "suspended"])
def test_reading_goes_on_whatever_is_wrong_with_the_disk(trouble, tmp_path, scratch, monkeypatch, request):
    def fail(file, offset, data, own=frame_cache.write_all):
        if trouble == "full at once" or (offset and len(data) > FRAME_BYTES):
            own(file, offset, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        own(file, offset, data)

    path = write(tmp_path / "s")
    if trouble == "missing":
        scratch.rmdir()
    store = rs.open(path)
    if trouble.startswith("full"):
        monkeypatch.setattr(frame_cache, "write_all", fail)
    elif trouble == "too large":
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        request.addfinalizer(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))
    elif trouble == "suspended":
        monkeypatch.setattr(cache_folder, "_WAIT_SECONDS", 0.01)
        lock = platform.FileLock(next(scratch.rglob("lock")))
        request.addfinalizer(lock.close)
        lock.acquire()
    assert all(numbers_of(epoch(store, seed)[:, 0]) == list(range(40)) for seed in range(2))


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_it_outlasts_the_workers_that_filled_it(method, tmp_path, scratch, decoded):
    store = rs.open(write(tmp_path / "s", codec="video"))
    # Tensors would come through a socket in TMPDIR, whose path is too long for one here.
    options = {"shuffle": True, "num_workers": 2, "multiprocessing_context": method, "collate_fn": list}
    for items in DataLoader(ByColumn(store), 8, **options):
        assert numbers_of([frame for _, frame in items]) == [number for number, _ in items]
    assert numbers_of(epoch(store)[:, 0]) == list(range(40)) and not decoded
    del store
    gc.collect()
    assert not list(scratch.iterdir())


def test_with_0_nothing_is_written_also_by_a_copy_and_bad_bounds_are_refused(tmp_path, scratch):

    store = rs.open(write(tmp_path / "s"), frame_cache_bytes=0)
    held = pickle.loads(pickle.dumps(store)), rs.wait_for(store.path, frame_cache_bytes=0), store.delete(0)
    assert all(len(epoch(each)) for each in held) and not list(scratch.iterdir())
    for bound in (-1, "1GB", float("nan")):
        with pytest.raises(rs.ArgumentError, match="frame_cache_bytes must be"):
            rs.open(store.path, frame_cache_bytes=bound)


def test_single_passes_do_not_fill_it(tmp_path, scratch):
    store = rs.open(write(tmp_path / "s", codec="video"))
    store.verify(), store.stats("cam"), store.to_arrow("cam"), [episode["cam"][:] for episode in store]
    store.save(tmp_path / "small", resize=16)
    for format in ("npz", "parquet", "zarr", "lerobot"):
        rs.export(store, tmp_path / f"out.{format}", format=format, **({"fps": 10} if format == "lerobot" else {}))
    converted = rs.convert(tmp_path / "out.lerobot", tmp_path / "again", codec="jpeg", workers=1, progress=False)
    store.add_columns(lambda cam: {"mean": cam.mean(axis=(1, 2, 3))}, inputs=["cam"], progress=False)
    assert len(converted) == 2 and cached_bytes(scratch) == 0


def test_a_full_cache_starts_again_once_its_frames_have_left_the_store(tmp_path, decoded):
    store = rs.open(write(tmp_path / "s"), frame_cache_bytes=45 * FRAME_BYTES)
    epoch(store)
    write(store.path, 100)
    store = rs.compact(store.refresh().delete([0, 1]), grace=0)
    epoch(store), epoch(store)
    decoded.clear()
    assert numbers_of(epoch(store)[:, 0]) == list(range(100, 140)) and not decoded


def test_a_small_bound_of_one_program_does_not_hold_back_another(tmp_path, decoded):
    small, large = (
        rs.open(write(tmp_path / "s") if n else tmp_path / "s", frame_cache_bytes=n) for n in (40_000, None)
    )
    epoch(small), epoch(large), epoch(large)
    decoded.clear()
    assert numbers_of(epoch(large)[:, 0]) == list(range(40)) and not decoded


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_a_remote_store(codec, tmp_path, decoded):
    options = {"length": 2, "resize": 32, "fit": "pad", "augment": rs.Augment(crop=0.9).centred()}
    truth = uncached(write(tmp_path / "s", codec=codec, count=400), **options)
    with serving(tmp_path) as server:
        store = rs.open(f"{server.url}/s", cache_dir=tmp_path / "bytes")
        assert np.array_equal(epoch(store, **options), truth)
        server.forget(), decoded.clear()
        assert np.array_equal(epoch(store, 1, **options), truth) and not decoded and not server.requests
