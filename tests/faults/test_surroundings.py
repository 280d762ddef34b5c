"""What other programs and the file system do to a store that is being written."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest
from faults.fault_data import add, files_of, keys_of, write
from faults.fault_disk import intercepted

import rolloutstore as rs
from rolloutstore import platform
from rolloutstore.format import disk
from rolloutstore.writing import garbage
from rolloutstore.writing import writer as writer_module
from rolloutstore.writing.transaction import store_lock

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows keeps open files from being moved or deleted")


def step_of(t):
    return {"obs": np.full(150_000, t + 1, np.uint8), "state": np.full(100, t + 1.0), "note": f"{t:>999}"}


@pytest.mark.parametrize("harm", [os.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)])
@pytest.mark.parametrize("moment", ["open episode", "open segment", "finished segment"])
def test_a_scratch_file_that_is_lost_is_never_committed(tmp_path, monkeypatch, harm, moment):
    monkeypatch.setattr(disk, "_SPILL_BYTES", 1000)
    monkeypatch.setattr(writer_module, "SEGMENT_BYTES", 1 if moment == "finished segment" else 1 << 30)

    def record(path, victim):
        def strike(now):
            if now == moment:
                scratch.extend(file for file in files_of(path / "tmp") if file.name != "alive")
                harm(scratch[victim])

        with rs.Writer(path, codec="raw") as writer:
            for number in range(3):
                with writer.episode() as episode:
                    for t in range(4):
                        episode.step(step_of(t))
                        strike("open episode" if (number, t) == (0, 1) else "")
                strike("open segment" if number == 0 else "finished segment" if number == 1 else "")

    for victim in range(99):
        scratch, path = [], tmp_path / str(victim)
        with pytest.raises(rs.StorageError):
            record(path, victim)
        rs.open(path).verify()
        for episode in rs.open(path):
            assert all(np.array_equal(episode[name][t], row) for t in range(4) for name, row in step_of(t).items())
        if victim == len(scratch) - 1:
            break


@posix_only
def test_a_writer_goes_on_after_its_empty_folder_was_cleaned_away(tmp_path):
    with rs.Writer(tmp_path / "s") as writer:
        shutil.rmtree(tmp_path / "s/tmp")
        add(writer, 0)
        garbage.collect(tmp_path / "s", 0)
    assert keys_of(rs.open(tmp_path / "s")) == [0]


@posix_only
@pytest.mark.parametrize("added", [False, True])
def test_a_writer_of_a_moved_store_says_so_and_makes_no_new_one(tmp_path, added):
    writer = rs.Writer(write(tmp_path / "s", [[0]]))
    if added:
        add(writer, 1)
    (tmp_path / "s").rename(tmp_path / "t")
    with pytest.raises(rs.StorageError, match="was moved or deleted"):
        writer.close() if added else add(writer, 1)
    writer.close()
    assert os.listdir(tmp_path) == ["t"] and keys_of(rs.open(tmp_path / "t")) == [0]


def test_a_writer_keeps_its_episodes_when_its_own_process_copies_the_store(tmp_path):
    collect = "import pathlib, sys, rolloutstore.writing.garbage as g; g.collect(pathlib.Path(sys.argv[1]), 0)"
    with rs.Writer(path := write(tmp_path / "s", [[0]])) as writer:
        add(writer, 1)
        shutil.copytree(path, tmp_path / "checkpoint")
        subprocess.run([sys.executable, "-c", collect, path], check=True)
    assert (keys_of(rs.open(path)), keys_of(rs.open(tmp_path / "checkpoint"))) == ([0, 1], [0])


def test_a_commit_that_waits_holds_up_no_other_store(tmp_path):
    first, second = write(tmp_path / "a", [[0]]), tmp_path / "b"
    waiting = threading.Thread(target=write, args=(first, [[1]]))
    with store_lock(first):
        waiting.start()
        assert keys_of(rs.open(write(second, [[2]]))) == [2]
        assert waiting.is_alive() and keys_of(rs.open(first)) == [0]
    waiting.join()
    assert keys_of(rs.open(first)) == [0, 1]


@posix_only
def test_the_lock_excludes_that_of_format_1s_writers(tmp_path):
    code = "import os, sys; os.lockf(os.open(sys.argv[1], os.O_RDWR), os.F_TLOCK, 0)"
    command = [sys.executable, "-c", code, write(tmp_path / "s", [[0]]) / "store.lock"]
    with store_lock(tmp_path / "s"):
        assert subprocess.run(command, capture_output=True).returncode
    assert not subprocess.run(command).returncode


@posix_only
def test_a_forked_child_does_not_keep_its_killed_parents_lock(tmp_path):
    code = (
        "import os, pathlib, sys, rolloutstore.writing.transaction as t\n"
        "with t.store_lock(pathlib.Path(sys.argv[1])):\n"
        "    if os.fork(): os.kill(os.getpid(), 9)\n"
        "    print(flush=True), sys.stdin.read()"
    )
    path = write(tmp_path / "s", [[0]])
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline(), parent.wait()
        lock = platform.FileLock(path / "store.lock")
        assert lock.acquire(wait=False)
        lock.close()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_is_named_and_can_still_be_read(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    path = write(tmp_path / "s", [[0]])
    monkeypatch.setattr(platform, "_lock", refuse)
    for change in (lambda: rs.Writer(path), lambda: rs.open(path).save(tmp_path / "copy")):
        with pytest.raises(rs.StorageError, match=r"has no locks.*Lustre"):
            change()
    assert keys_of(rs.open(path)) == [0]


@pytest.mark.parametrize("same_writer", [True, False])
def test_a_bounded_replay_goes_on_after_a_full_disk(tmp_path, monkeypatch, same_writer):
    path = tmp_path / "s"

    def refuse_when_full(kind):
        if kind in ("create", "write") and disk.folder_bytes(path) > 60_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    def commits(writer, keys):
        done = []
        for key in keys:
            with suppress(rs.StorageError):
                add(writer, key)
                writer.commit()
                done.append(key)
        return done

    with intercepted(refuse_when_full), rs.Writer(path, capacity=5) as writer:
        assert 3 < len(commits(writer, range(30))) < 25
        monkeypatch.setattr(garbage, "GRACE_SECONDS", 0)
        monkeypatch.setattr(garbage, "COLLECT_EVERY_SECONDS", 0)
        with writer if same_writer else rs.Writer(path, capacity=5) as later:
            assert commits(later, range(30, 40)) == list(range(30, 40))
    assert keys_of(rs.open(path)) == [39]


def test_macos_flushes_the_drive_and_falls_back_where_that_is_refused(tmp_path, monkeypatch):
    fcntl, calls = pytest.importorskip("fcntl"), []

    def full_sync(_, command):
        calls.append(command)
        if len(calls) > 1:
            raise OSError(errno.ENOTSUP, "Operation not supported")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", full_sync)
        patch.setattr(os, "fsync", lambda _: calls.append("fsync"))
        platform.sync(tmp_path), platform.sync(tmp_path)
    assert calls == [51, 51, "fsync"]
