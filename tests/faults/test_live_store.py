"""Writers, eviction, merging and collection, as readers see them."""

import copy
import errno
import gc
import os
import pickle
import shutil
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner
from faults.fault_data import add, add_columns, check_episode, contents, encoder, keys_of, leftovers, length_of, write

import rolloutstore as rs
from rolloutstore import pictures
from rolloutstore.cli.main import main
from rolloutstore.format import disk, manifest_document
from rolloutstore.format.files import LocalFiles
from rolloutstore.format.manifest import read_manifest
from rolloutstore.store import column_reader, open_segment
from rolloutstore.store.store import snapshot_of
from rolloutstore.writing import compaction, garbage
from rolloutstore.writing.transaction import store_lock, transaction


@pytest.fixture
def path(tmp_path):
    return tmp_path / "s"


def size_of(path):
    return disk.folder_bytes(path, allocated=True)


def singly(keys):
    return [[key] for key in keys]


def test_threads_create_and_fill_one_store_while_a_reader_waits(path):
    with ThreadPoolExecutor(5) as pool:
        waiting = pool.submit(rs.wait_for, path, episodes=30, timeout=60)
        for job in [pool.submit(write, path, singly(range(first, 40, 4))) for first in range(4)]:
            job.result()
        assert len(contents(waiting.result())) >= 30
    keys = keys_of(rs.open(path))
    assert [[key for key in keys if key % 4 == first] for first in range(4)] == [
        list(range(first, 40, 4)) for first in range(4)
    ]
    with pytest.raises(rs.WaitTimeoutError, match="has 40 episodes"):
        rs.wait_for(path, episodes=41, timeout=0)


def test_segments_and_disk_use_stay_level_at_capacity(path, monkeypatch):
    monkeypatch.setattr(garbage, "GRACE_SECONDS", 0)
    monkeypatch.setattr(garbage, "COLLECT_EVERY_SECONDS", 0)
    rng, segments, held = np.random.default_rng(0), [], []
    with rs.Writer(path, capacity=3000) as writer:
        for _ in range(250):
            writer.add({"x": np.zeros(rng.integers(1, 60))})
            writer.commit()
            manifest = read_manifest(path)
            segments.append(len(os.listdir(path / "segments")))
            held.append(sum(entry.steps for entry in manifest.segments))
    assert manifest.next_id - len(rs.open(path)) > 100
    assert max(segments) <= 2 * compaction.FAN_IN and max(held) <= 3000 * 9 / 8


def test_a_refresh_reads_only_what_changed(path, monkeypatch):
    store = rs.open(write(path, singly(range(8)))).filter(pc.field("key") != 3)
    opened, parsed = [], []
    for owner, name, calls in ((LocalFiles, "read_checked", opened), (manifest_document, "check_segment", parsed)):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real, calls=calls: calls.append(a) or real(*a))
    assert store.refresh() is store
    write(path, [[8]])
    assert keys_of(store.refresh()) == [0, 1, 2, 4, 5, 6, 7, 8]
    assert [file.split("/")[1] for _, file, _ in opened] == [entry.name for entry, _ in parsed] == ["0000000008-9"]


def test_a_snapshot_and_its_pickle_follow_merged_and_collected_files(path):
    write(path, [[0, 1], [2], [3]], capacity=12)
    stale, view = rs.open(path), pickle.dumps(rs.open(path)[::-1])
    for key in (4, 5):
        write(path, [[key]])
        rs.compact(path, grace=0)
        assert check_episode(stale[key - 4])[0] == key - 3
    assert len(os.listdir(path / "segments")) == 1
    assert keys_of(stale) == [1, 2, 3] and keys_of(pickle.loads(view)) == [3, 2, 1]


def test_following_survives_a_second_merge_in_the_middle(path, monkeypatch):
    stale = rs.open(write(path, singly(range(2))))
    rs.compact(path, grace=0)

    def read_then_merge(root):
        monkeypatch.undo()
        manifest = read_manifest(root)
        rs.compact(write(path, [[2]]), grace=0)
        return manifest

    monkeypatch.setattr(column_reader, "read_manifest", read_then_merge)
    assert keys_of(stale) == [0, 1]


def test_a_copy_is_right_if_another_reader_follows_a_merge_meanwhile(tmp_path, monkeypatch):
    with rs.Writer(tmp_path / "s") as writer:
        for number in range(2):
            writer.add({"obs": np.full((3, 32, 32, 3), number, np.uint8)})
            writer.commit()
    store, resized_column = rs.open(tmp_path / "s"), pictures.resized_column

    def merge_and_read(*arguments, **options):
        rs.compact(store.path, grace=0)
        assert [episode["obs"][0].max() for episode in store[::-1]] == [1, 0]
        return resized_column(*arguments, **options)

    monkeypatch.setattr(open_segment, "MAX_MAPS", 1)
    monkeypatch.setattr(pictures, "resized_column", merge_and_read)
    copy = store.save(tmp_path / "copy", resize=24)
    assert [episode["obs"][:].max() for episode in copy] == [0, 1]


def test_evicted_episodes_stay_readable_for_the_grace_period(path):
    write(path, singly(range(2)))
    for file in path.rglob("*"):
        os.utime(file, (0, 0))
    early, late, pickled = rs.open(path), rs.open(path), pickle.dumps(rs.open(path))
    write(path, [[2, 3]], capacity=9)
    garbage.collect(path)
    assert keys_of(early) == keys_of(pickle.loads(pickled)) == [0, 1]
    for folder in (path / "segments").iterdir():
        os.utime(folder, (0, time.time() - garbage.GRACE_SECONDS))
    garbage.collect(path)
    assert keys_of(early) == [0, 1]  # mapped by now
    for read in (lambda: late[0]["obs"][0], lambda: late[0]["note"][0], lambda: pickle.loads(pickled)):
        with pytest.raises(rs.StaleStoreError, match="evicted"):
            read()
    assert keys_of(late.refresh()) == [2, 3]


def test_a_store_restored_from_a_backup_is_not_taken_for_the_one_opened(path, tmp_path):
    shutil.copytree(write(path, [[0]]), tmp_path / "backup")
    store = rs.open(write(path, [[1]]))
    assert keys_of(store) == [0, 1]
    shutil.rmtree(path)
    write((tmp_path / "backup").rename(path), [[5]])
    assert keys_of(store.refresh()) == [0, 5]


def test_the_cache_of_maps_is_bounded(path, monkeypatch):
    monkeypatch.setattr(open_segment, "MAX_MAPS", 3)
    store = rs.open(write(path, singly(range(6))))
    assert keys_of(store) == keys_of(store) == list(range(6))
    assert 0 < sum(len(segment._opened) for segment in snapshot_of(store).segments) <= 3


@pytest.mark.parametrize("meanwhile", ["evict one", "evict two", "evict all", "add columns", "drop a column"])
def test_a_change_during_a_merge_is_kept(path, monkeypatch, meanwhile):
    write(path, [[0, 1], [2], [3]])
    rewrite = compaction.rewrite
    change, expected = {
        "evict one": (lambda: write(path, [[4]], capacity=14), [1, 2, 3, 4]),
        "evict two": (lambda: write(path, [[4]], capacity=11), [2, 3, 4]),
        "evict all": (lambda: write(path, [[4]], capacity=1), [4]),
        "add columns": (lambda: add_columns(path), [0, 1, 2, 3]),
        "drop a column": (lambda: rs.open(path).drop_columns("note"), [0, 1, 2, 3]),
    }[meanwhile]

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        staged = rewrite(*arguments, **options)
        change()
        return staged

    monkeypatch.setattr(compaction, "rewrite", interrupted)
    rs.compact(path, grace=0)
    store = rs.open(path)
    store.verify()
    assert store.episodes["key"].to_pylist() == expected and not leftovers(path)
    if meanwhile == "drop a column":
        assert store[0].keys() == ["obs", "reward", "done"]
    else:
        assert contents(store) == {key: (key, 1 if meanwhile == "add columns" else None) for key in expected}


@pytest.mark.parametrize("call", [1, 2, 3, 4])
def test_add_columns_survives_writers_and_compaction(path, call):
    write(path, [[0, 1], [2], [3], [4]])
    calls = []

    def encode(obs):
        calls.append(len(obs))
        if len(calls) == call:
            rs.compact(write(path, [[5]], capacity=10), grace=0)
        return encoder(1)(obs)

    found = contents(rs.open(path).add_columns(encode, inputs=["obs"], progress=False))
    assert (found[3], found[4], list(found)) == ((3, 1), (4, 1), [3, 4, 5])


def test_add_columns_never_mixes_two_versions_of_an_input(path):
    add_columns(write(path, singly(range(2))))
    calls = []

    def double(code):
        calls.append(len(code))
        if len(calls) == 2:
            add_columns(path, 2, replace=True)
        return {"double": 2 * code}

    with pytest.raises(rs.StaleStoreError, match="'code'"):
        rs.open(path).add_columns(double, inputs=["code"], progress=False)
    for episode in rs.open(path).add_columns(double, inputs=["code"], progress=False):
        assert np.array_equal(episode["double"], 2 * episode["code"]) and episode["code"][0, 0] // 1000 == 2


def test_a_file_system_that_cannot_sync_folders_can_be_written(path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    assert keys_of(rs.open(write(path, [[0]]))) == [0]


def test_a_value_that_takes_a_pending_columns_name_does_not_break_the_store(path):
    def encode(x):
        if read_manifest(path).schema.pending:
            with rs.Writer(path) as writer:
                writer.add({"x": [2.0]}, meta={"y": 1})
        return {"y": x}

    with rs.Writer(path) as writer:
        writer.add({"x": [1.0]})
    with pytest.raises(rs.SchemaError, match="per-episode value 'y'"):
        rs.open(path).add_columns(encode, inputs=["x"], progress=False)
    with pytest.raises(rs.SchemaError, match="unreadable"), transaction(path) as change:
        change.update(next_id=0)
    assert len(rs.open(path)) == 2


def test_compact_frees_space_unless_writers_run_and_says_so(path):
    def compact(*options):
        return CliRunner().invoke(main, ["compact", str(path), *options]).output

    size = size_of(write(path, singly(range(10))))
    for stranger in ("notes.txt", "segments/notes.txt", "tmp/notes.txt"):
        (path / stranger).write_text("mine")
    with rs.Writer(path):
        assert "Segments: 10 -> 1\n" in (output := compact())
        assert "kept 60 s for readers" in output and size_of(path) > size
    assert "kept" not in compact() and size_of(path) < size / 2
    assert keys_of(rs.open(path)) == list(range(10)) and len(list(path.rglob("notes.txt"))) == 3


def test_merging_keeps_values_that_only_some_episodes_have(path):
    metas = [{"score": 1}, {}, {"score": 0.5, "task": "a", "won": True}, {"pose": np.ones((2, 2))}]
    with rs.Writer(path) as writer:
        for meta in metas:
            writer.add({"x": [1.0]}, meta=meta)
            writer.commit()
    before = rs.open(path).episodes
    rs.compact(path, grace=0)
    assert rs.open(path).episodes == before and len(read_manifest(path).segments) == 1


def test_a_second_writer_of_an_empty_store_learns_its_columns(path):
    with rs.Writer(path) as first, rs.Writer(path) as second, rs.Writer(path) as third:
        third.add({"y": [1]})
        first.add({"x": np.float32([0.5])})
        first.commit()
        with pytest.raises(rs.SchemaError, match="does not fit"):
            second.add({"y": [1]})
        with pytest.raises(rs.SchemaError, match="last episode added was not stored"):
            third.commit()
        for writer in (second, third):
            writer.add({"x": [2]})
    assert rs.open(path).to_arrow()["x"].to_pylist() == [0.5, 2, 2]


def test_a_writer_that_is_open_when_python_exits_commits_quietly(path):
    code = (
        f"import rolloutstore as rs; w = rs.Writer({str(path)!r}); w.add({{'x': [1, 2]}}); rs.kept = [w, w.episode()]"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert rs.open(path)[0]["x"][:].tolist() == [1, 2] and not leftovers(path)


def test_a_writer_that_is_dropped_unclosed_commits(path):
    writer = rs.Writer(path)
    add(writer, 0)
    with pytest.raises(rs.ArgumentError, match="open one in each process"):
        copy.copy(writer)
    writer.cycle = writer
    del writer
    gc.collect()
    assert contents(rs.open(path)) == {0: (0, None)} and not leftovers(path)


@pytest.mark.parametrize(("edited", "rewrites"), [(3, 1), (0, 2)], ids=["elsewhere", "in the merge"])
def test_edits_do_not_starve_a_merge(path, monkeypatch, edited, rewrites):
    write(write(path, [[0], [1], [2]], codec="zstd"), [[3]], codec="raw")
    rewrite, calls = compaction.rewrite, []

    def while_editing(*arguments, **options):
        calls.append(rewrite(*arguments, **options))
        if len(calls) == 1:
            rs.open(path).set_values("label", {edited: 1})
        return calls[-1]

    monkeypatch.setattr(compaction, "rewrite", while_editing)
    assert rs.compact(path, grace=0).by_id(edited).meta["label"] == 1
    assert len(calls) == rewrites and len(list((path / "segments").iterdir())) == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_neither_hangs_nor_touches_its_parents_episodes(path):
    held, release = threading.Event(), threading.Event()
    with rs.Writer(path) as writer:
        add(writer, 1)

        def hold():
            with writer._mutex, store_lock(path):
                held.set()
                release.wait()

        (thread := threading.Thread(target=hold)).start()
        held.wait()
        if (child := os.fork()) == 0:
            status = 1
            try:
                with pytest.raises(rs.ArgumentError, match="parent process"):
                    writer.commit()
                writer.close()
                garbage.collect(write(path, [[0]]), 0)
                status = 0
            finally:
                os._exit(status)
        release.set()
        thread.join()
        assert os.waitpid(child, 0)[1] == 0
    assert keys_of(rs.open(path)) == [0, 1]


def test_priorities_survive_appends_evictions_and_merges(path):
    write(path, singly(range(4)))
    sampler = rs.Prioritized(1, 0)
    loader = rs.Loader(rs.Windows(rs.open(path), 2), 64, sampler=sampler)
    batches, everything = iter(loader), loader.windows[:]
    next(batches)
    sampler.update(everything, 1 + everything["_episode"] + everything["_start"] / 10)
    rs.compact(write(path, [[4], [5]], capacity=14), grace=0)
    loader.refresh()
    sampler.update({"_episode": [0], "_start": [0]}, [99.0])
    windows = [(key, start) for key in range(2, 6) for start in range(length_of(key) - 1)]
    assert sampler.priorities.tolist() == [1 + key + start / 10 if key < 4 else 4.3 for key, start in windows]
    drawn = {
        note
        for _ in range(3)
        for b in [next(batches)]
        for note in zip(b["_episode"].tolist(), b["_start"].tolist(), strict=True)
    }
    assert drawn == set(windows)
