"""A store at a URL is like any other, and asks for little."""

import json
import multiprocessing
import pickle
import shutil
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from remote_data import bytes_under, loader, rows_of, run, same_batches, same_rows, write_store

import rolloutstore as rs
from rolloutstore.format.codec_choice import codec_names
from rolloutstore.store.lazy_reader import LazyReader

VERSION_1 = Path(__file__).parents[1] / "data" / "version-1.rollouts"


@pytest.mark.parametrize("codec", codec_names())
def test_every_codec_gives_the_local_rows(folder, web, codec, tmp_path):
    local = write_store(folder, 4, codec=codec)
    assert same_batches(islice(loader(rs.open(web), 3, 4), 3), islice(loader(local, 3, 4), 3))
    assert same_rows(rs.open(web, cache_dir=tmp_path / "second"), local)
    assert same_rows(rs.open(web, cache_dir=tmp_path / "third")[1:].save(tmp_path / "copy", keep_ids=True), local[1:])


def test_text_flags_history_and_format_1(folder, url):
    local = rs.open(shutil.copytree(VERSION_1, folder))
    store = rs.open(url)
    assert same_rows(store, local)
    assert np.array_equal(store[0].history("obs"), local[0].history("obs"))
    store.verify()


def test_a_few_windows_fetch_a_small_part_and_a_second_reader_nothing(folder, url, server):
    local = write_store(folder, 8, 500, 4)
    assert same_batches([rs.Windows(rs.open(url), 2)[[5, 900, 3000]]], [rs.Windows(local, 2)[[5, 900, 3000]]])
    assert server.sent < bytes_under(folder) / 6
    assert same_batches(loader(rs.open(url), batch_size=64), loader(local, batch_size=64))
    assert server.sent < bytes_under(folder) * 1.02
    server.forget()
    assert same_rows(rs.open(url), local)
    assert {request.path for request in server.requests} == {"bucket/s/manifest.json"}


def test_near_ranges_are_joined_and_a_scan_reads_ahead(folder, web, server):
    local = write_store(folder, 1, 3000, codec="raw")
    store = rs.open(web)
    store.rows("obs", episodes=0, steps=np.arange(0, 1000, 70))
    assert sum("obs.zarr" in request.path for request in server.requests) == 2  # the index, and the chunks
    server.forget()
    for start in range(1000, 3000, 50):
        assert np.array_equal(store[0]["obs"][start : start + 50], local[0]["obs"][start : start + 50])
    assert len(server.requests) < 10


def test_many_segments_are_opened_at_once(folder, url, server, unmerged):
    local = write_store(folder, 70, 2, 1)
    assert (folder / "pages").is_dir()
    server.delay = 0.1
    store = rs.open(url)
    assert server.most_at_once > 10
    server.delay = 0
    assert same_rows(store[::9], local[::9])


FIELDS = {
    "obs": rs.Field("obs", stack=3),
    "early": rs.Field("action", pad_to=4, offset=-2, rows=2, every=2),
    "next": rs.Next("obs", 30),
    "sooner": rs.Next("obs", 5),
    "return": rs.NStep("reward", 5, 0.9, terminated=False),
    "goal": rs.Goal("obs"),
}


@pytest.mark.parametrize("kind", ["plain", "padded", "mix", "lanes", "prioritized", "listed", "buffer"])
def test_the_loader_asks_for_all_that_it_reads_before_it_reads_it(folder, web, server, kind, monkeypatch):
    def batches(store):
        fields = {"obs": "obs", "action": "action"} if kind == "lanes" else FIELDS
        windows = rs.Windows(store, 2, pad=kind == "padded", fields=fields)
        if kind == "mix":
            windows = rs.Mix({"there": windows, "here": rs.Windows(local, 2, fields=FIELDS)})
        samplers = {"lanes": rs.Lanes(), "prioritized": rs.Prioritized(0.6, 0.4), "listed": range(0, 1000, 7)}
        sampler = rs.Shuffle(buffer_bytes=1e6) if kind == "buffer" else samplers.get(kind)
        return list(islice(rs.Loader(windows, 2, sampler=sampler, output="numpy"), 12))

    def fetch(reader, fetched, group):
        unasked.extend(group[1][~fetched.is_asked[group[1]]])
        return original(reader, fetched, group)

    local, unasked, original = write_store(folder, 8, 300), [], LazyReader._fetch
    monkeypatch.setattr(LazyReader, "_fetch", fetch)
    assert same_batches(batches(rs.open(web)), batches(local))
    assert unasked == []


def test_round_trips_of_columns_and_segments_overlap(folder, web, server):
    write_store(folder, 8, 60, 1)
    windows = rs.Windows(rs.open(web), 1)
    server.forget()
    server.delay = 0.3
    windows[list(range(0, 480, 60))]
    assert server.most_at_once > 8


def test_the_loader_runs_ahead_of_its_prefetching(folder, web, server):
    write_store(folder, 4, 100)
    batches = iter(loader(rs.open(web), 1, 20, sampler=rs.Sequential(), prefetch=0, threads=0))
    assert next(batches)["_episode"].max() == 0
    assert not any("0000000002" in request.path and "obs" in request.path for request in server.requests)
    assert next(batches)["_episode"].max() == 0
    deadline = time.monotonic() + 30
    while not any("0000000002" in request.path and "obs" in request.path for request in server.requests):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_pickles_and_forks(folder, url, server):
    local, store = write_store(folder), rs.open(url)
    assert same_rows(pickle.loads(pickle.dumps(store[:2])), local[:2])
    from torch.utils.data import DataLoader

    server.forget()
    server.delay = 0.2
    threading.Thread(target=lambda: store[2]["obs"][:]).start()
    while not server.requests:  # so that the fork comes in the middle of one
        time.sleep(0.001)
    threading.Timer(0.1, setattr, [server, "delay", 0]).start()
    if "fork" in multiprocessing.get_all_start_methods():
        options = {"batch_size": 32, "multiprocessing_context": "fork", "num_workers": 2, "timeout": 60}
        assert same_batches(DataLoader(rs.Windows(store, 2), **options), DataLoader(rs.Windows(local, 2), 32))
    assert same_rows(store.refresh(), local)


def test_a_snapshot_follows_compaction_and_never_gives_edited_rows(folder, url, unmerged):
    local = write_store(folder)
    old, other = rs.open(url), rs.open(url)
    write_store(folder, 2, first=8)
    rs.compact(folder, grace=0)
    assert np.array_equal(old[1]["obs"][:], rows_of(1, 60)["obs"]) and len(old.refresh()) == 10
    local = local.refresh().update(5, reward=np.ones(60))
    rs.compact(folder, grace=0)
    with pytest.raises(rs.StaleStoreError, match="edited"):
        other[5]["reward"][:]
    assert same_rows(other.refresh(), local)


def test_a_slow_mount_is_cached_and_can_still_be_edited(folder, tmp_path):
    local = write_store(folder)
    store = rs.open(folder, cache_dir=tmp_path / "near")
    assert same_rows(store, local) and store.path == local.path
    store = store.delete(0)
    for shard in folder.glob("segments/*/obs.zarr"):
        shutil.rmtree(shard)
    assert np.array_equal(store[0]["obs"][:], rows_of(1, 60)["obs"])


def test_it_is_read_only(folder, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local, store = write_store(folder, 2), rs.open(url)
    assert (store.path, store.path.name, len(rs.open(store.path))) == (url, "s", 2)
    for change in (
        lambda: store.delete(0),
        lambda: store.set_attrs(robot="ur5"),
        lambda: store.add_columns(lambda reward: {"twice": 2 * reward}, inputs=["reward"]),
        lambda: rs.Writer(url),
        lambda: local.save(url),
        lambda: rs.export(local, f"{url}.parquet"),
        lambda: rs.convert(tmp_path, url),
    ):
        with pytest.raises(rs.ArgumentError, match=r"read-only.*rolloutstore push"):
            change()
    for command in (["compact", url], ["verify", url, "--repair"], ["merge", folder, url]):
        assert "read-only" in run(*command).output
    assert {path.name for path in tmp_path.iterdir()} == {"bucket", "cache"}


def test_wait_for_sees_a_store_arrive(folder, url, tmp_path):
    with pytest.raises(rs.WaitTimeoutError, match="does not exist"):
        rs.wait_for(url, timeout=0)
    write_store(tmp_path / "made", 2)
    threading.Timer(0.1, (tmp_path / "made").rename, [folder]).start()
    assert len(rs.wait_for(url, episodes=2, timeout=60, cache_dir=tmp_path / "own")) == 2


def test_commands_take_urls(folder, web, tmp_path):
    local = write_store(folder, 4)
    there, here = (json.loads(run("info", place, "--json", "--stats").output) for place in (web, folder))
    assert there.pop("bytes") == bytes_under(folder / "segments") < here.pop("bytes") and there == here
    assert run("info", web).output.startswith(f"{web}: 4 episodes")
    assert run("verify", web).output.startswith("OK: 4 episodes")
    assert "the store" in run("bench", web, "--seconds", 0.01, "--codec", "raw", "--length", 2).output
    assert run("render", web, tmp_path / "a.png").exit_code == 0
    assert run("merge", web, tmp_path / "merged").exit_code == 0
    assert same_rows(rs.open(tmp_path / "merged"), local)
    assert run("export", web, tmp_path / "out", "--format", "npz").exit_code == 0
    assert np.array_equal(np.load(min((tmp_path / "out").glob("*.npz")))["obs"], local[0]["obs"][:])


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("ftp://127.0.0.1/s", {}, "begins with one of s3://"),
        ("s3://", {}, "s3://BUCKET/PATH"),
        ("s3://bucket/s", {"storage_options": {"colour": "red"}}, "colour"),
        ("s3://bucket/s", {"storage_options": "anonymous"}, "must be a dict"),
        ("s3://bucket/s", {"cache_bytes": 50}, "cache_bytes"),
        ("s3://bucket/s", {"cache_dir": "s3://bucket/cache"}, "local disk"),
    ],
)
def test_bad_arguments(given, options, message):
    with pytest.raises(rs.ArgumentError, match=message):
        rs.open(given, **options)


def test_the_compat_datasets_take_a_url(folder, web):
    from rolloutstore.compat import LeRobotDataset, RolloutObservationDataset

    write_store(folder, 2).set_attrs(fps=10)
    assert np.array_equal(LeRobotDataset(web)[61]["action"], rows_of(1, 60)["action"][1])
    assert np.array_equal(RolloutObservationDataset(web, np.asarray, num_val_rollouts=1)[3], rows_of(0, 60)["obs"][3])
