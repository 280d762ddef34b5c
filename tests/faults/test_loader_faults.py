"""However iteration ends, a Loader neither hangs nor leaves threads."""

import faulthandler
import gc
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest
from faults.fault_data import episode_of, flip, write

import rolloutstore as rs

ROW_BYTES = 1 << 16  # so that a batch is worth a thread


@pytest.fixture(autouse=True)
def no_hang_and_no_leak():
    before = set(threading.enumerate())
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()
    assert set(threading.enumerate()) <= before


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "s", [range(4)], row_bytes=ROW_BYTES, codec="lz4")


def loader_of(path, sampler=None):
    return rs.Loader(rs.Windows(rs.open(path), 2, fields=["obs"]), 4, sampler=sampler or rs.Uniform(), threads=2)


def loader_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("rolloutstore-loader")]


def check(batch):
    for key, start, rows in zip(batch["_episode"].tolist(), batch["_start"].tolist(), batch["obs"], strict=True):
        assert np.array_equal(rows.numpy(), episode_of(key, row_bytes=ROW_BYTES)[0]["obs"][start : start + 2])


@pytest.mark.parametrize("delay", [0.0001, 0.001, 0.003, 0.01, 0.03])
def test_ctrl_c(path, delay):
    loader, timer = loader_of(path), threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()  # Python drops a signal that arrives in another test's finalizer
    try:
        for count, _ in enumerate(loader):
            if count == 2:
                timer.start()
    except KeyboardInterrupt:
        timer.join()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not loader_threads()
    check(next(iter(loader)))


@pytest.mark.parametrize("sampler", [rs.Uniform, lambda: rs.Prioritized(1, 1)])
def test_an_error_in_a_prefetch_thread_reaches_the_loop(path, sampler):
    (shard,) = path.glob("segments/*/obs.zarr/c.0.0")
    flip(shard, position := shard.stat().st_size // 2)
    loader = loader_of(path, sampler())
    with pytest.raises(rs.CorruptStoreError, match=r"obs\.zarr") as caught:
        for batch in itertools.islice(loader, 200):
            check(batch)
    assert any(entry.name == "run" and "concurrent" in str(entry.path) for entry in caught.traceback)
    assert not loader_threads()
    flip(shard, position)
    for batch in itertools.islice(loader, 5):
        check(batch)


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_an_abandoned_iterator(path, in_a_cycle):
    holder = [iter(loader_of(path))]
    next(holder[0])
    assert loader_threads()
    holder += [holder] * in_a_cycle
    del holder
    if in_a_cycle:
        gc.collect()
    assert not loader_threads()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_after_reading(path):
    expected = [batch["_start"].tolist() for batch in itertools.islice(loader_of(path), 40)]
    batches = iter(loader_of(path))

    def read(first, last):
        for starts, batch in zip(expected[first:last], batches, strict=False):
            check(batch)
            assert batch["_start"].tolist() == starts

    for first in range(0, 15, 3):
        read(first, first + 3)
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                read(first + 3, 40)
                batches.close()
                status = len(loader_threads())
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
    batches.close()
