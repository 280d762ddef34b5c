"""Servers that fail are tried again within bounds, or refused clearly. No row is wrong, and no secret is told."""

import pickle
import random
import shutil
import socket
import traceback
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from remote_data import Redirect, bytes_under, loader, rows_of, run, same_batches, same_rows, write_store

import rolloutstore as rs
from rolloutstore.remote.requests import ATTEMPTS
from rolloutstore.store.store import snapshot_of

SECRET = "very-secret-words"


def first_time(fault):
    """Fails the first two requests for each file."""
    seen = Counter()

    def choose(request):
        seen[request.method, request.path] += 1
        return fault if request.method == "GET" and seen["GET", request.path] <= 2 else None

    return choose


@pytest.mark.parametrize("fault", [500, 503, "cut", "short", "flip", "shift"])
def test_passing_faults_go_unnoticed(folder, url, server, fault, tmp_path):
    local = write_store(folder, 4)
    readers = [
        lambda store: same_rows(store, local),
        lambda store: same_batches(loader(store, 2), loader(local, 2)),
        lambda store: same_rows(store.save(tmp_path / "copy"), local),
    ]
    for number, read in enumerate(readers):
        server.fault = first_time(fault)
        assert read(rs.open(url, cache_dir=tmp_path / str(number)))
    server.fault = first_time(fault)
    assert run("verify", url).exit_code == 0
    server.fault = first_time(fault)
    assert run("pull", url, tmp_path / "pulled").exit_code == 0
    assert same_rows(rs.open(tmp_path / "pulled"), local)


@pytest.mark.parametrize("codec", ["lz4", "raw", "keyframe", "jpeg", "video"])
def test_a_poor_connection_still_gives_every_row(folder, web, server, codec):
    local, chance = write_store(folder, 4, 150, codec=codec), random.Random(0)
    store, failed = rs.open(web), Counter()

    def fault(request):
        """One request in five, but no range twice."""
        if chance.random() < 0.2 and not failed[request.path, request.range]:
            failed[request.path, request.range] += 1
            return chance.choice([502, "cut", "short", "flip", "shift"])
        return None

    server.fault = fault
    assert same_batches(loader(store, 1, 8), loader(local, 1, 8))


def test_a_silent_server_times_out(folder, url, server):
    local = write_store(folder, 2)
    server.fault = lambda request: "silent" if request.method == "GET" and len(server.requests) <= 2 else None
    options = {"timeout": 0.2} if url.startswith("http") else {"request_timeout": 1}
    assert same_rows(rs.open(url, storage_options=options), local)
    assert not server.ended.is_set() and sum(r.path.endswith("manifest.json") for r in server.requests) >= 3


def test_throttling_is_obeyed(folder, web, server, monkeypatch):
    write_store(folder, 2)
    pauses = []
    monkeypatch.setattr("rolloutstore.remote.requests.pause", pauses.append)
    server.fault = lambda request: 429 if len(server.requests) == 1 else None
    assert len(rs.open(web)) == 2 and pauses == [1]


def test_a_server_that_stays_down_is_given_up(folder, url, server):
    local, store = write_store(folder), rs.open(url)
    server.forget()
    server.fault = lambda request: 503
    with pytest.raises(rs.StorageError, match=rf"manifest.json' in {ATTEMPTS} attempts.*503"):
        store.refresh()
    assert len(server.requests) == ATTEMPTS
    with pytest.raises(rs.StorageError, match="503"):
        next(iter(batches := loader(store)))
    server.fault = lambda request: None
    assert same_batches(batches, loader(local))


def test_wrong_packets_are_fetched_anew_before_they_are_copied(folder, web, server):
    local = write_store(folder, 2, codec="jpeg")
    server.fault = first_time("flip")
    there, here = (snapshot_of(store).column("obs").encoded(1, 0, 60) for store in (rs.open(web), local))
    assert list(there.batches()) == list(here.batches())


def test_a_closed_port_is_named():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(rs.StorageError, match=r"127\.0\.0\.1.*Check the address"):
            rs.open(f"http://127.0.0.1:{held.getsockname()[1]}/s")


@pytest.mark.parametrize("fault", ["flip", "short", "shift"])
def test_lasting_wrong_bytes_are_refused_and_not_kept(folder, url, server, fault):
    local, store = write_store(folder, 2, 200), rs.open(url)
    store[0]["obs"][0]
    server.fault = lambda request: fault if "obs.zarr" in request.path and request.method == "GET" else None
    with pytest.raises((rs.CorruptStoreError, rs.StorageError), match=r"obs\.zarr"):
        rs.Windows(store, 1)[100:300]
    assert len(server.requests) < 200
    server.fault = lambda request: None
    assert same_rows(store, local) and same_rows(rs.open(url), local)


def test_a_server_that_ignores_ranges_sends_each_file_once(folder, web, server, tmp_path):
    local = write_store(folder, 4, 200)
    server.fault = lambda request: "whole"
    assert same_batches(loader(rs.open(web)), loader(local))
    assert server.sent < bytes_under(folder)
    with pytest.raises(rs.StorageError, match=r"ignores ranges.*pull"):
        rs.open(web, cache_dir=tmp_path / "small", cache_bytes=1e6)[0]["obs"][0]
    assert run("pull", web, tmp_path / "pulled").exit_code == 0
    assert same_rows(rs.open(tmp_path / "pulled"), local)


def test_an_s3_server_that_ignores_ranges_gives_no_row(folder, server):
    write_store(folder, 2, codec="raw")
    store = rs.open("s3://bucket/s")
    server.fault = lambda request: "whole"
    with pytest.raises((rs.CorruptStoreError, rs.StorageError), match=r"obs\.zarr"):
        store[1]["obs"][:]


def test_what_is_missing_is_named(folder, url, tmp_path):
    with pytest.raises(rs.PathNotFoundError, match=f"no store at '{url}'"):
        rs.open(url)
    write_store(folder, 4)
    min(folder.glob("segments/*/obs.zarr/c.*")).unlink()
    with pytest.raises(rs.CorruptStoreError, match=rf"{url}/segments/.*episodes 0-1.*it is missing"):
        rs.open(url)[0]["obs"][:]


def test_verify_reads_the_server_and_not_the_cache(folder, url):
    local, store = write_store(folder, 4), rs.open(url)
    assert same_rows(store, local)
    shard = max(folder.glob("segments/*/obs.zarr/c.*"))
    shard.write_bytes(b"wrong" + shard.read_bytes()[5:])
    with pytest.raises(rs.CorruptStoreError, match=r"episodes 2-3.*checksum"):
        store.verify()
    assert np.array_equal(store[2]["obs"][:], rows_of(2, 60)["obs"])


@pytest.mark.parametrize("codec", ["raw", "lz4", "keyframe"])
def test_a_replaced_store_gives_neither_reader_the_others_rows(folder, url, codec):
    write_store(folder, 4, codec=codec)
    old = rs.open(url)
    old[0]["obs"][:3]
    shutil.rmtree(folder)
    local = write_store(folder, 4, seed=1, codec=codec)
    with pytest.raises(rs.StaleStoreError, match="another store"):
        old[1]["obs"][:]
    assert same_rows(rs.open(url), local)


def test_a_replaced_store_of_format_1_is_noticed_though_its_shards_look_alike(folder, web):
    shutil.copytree(Path(__file__).parents[1] / "data" / "version-1.rollouts", folder)
    old = rs.open(web)
    shutil.move(folder / "segments", folder.parent / "kept")
    shutil.rmtree(folder)
    write_store(folder, 1)
    shutil.copytree(folder.parent / "kept", folder / "segments", dirs_exist_ok=True)
    with pytest.raises(rs.StaleStoreError, match="another store"):
        old.by_id(3)["obs"][:]


def secretive(server):
    host = server.url.removeprefix("http://")
    return [
        (f"http://user:{SECRET}@{host}/bucket/s", None),
        (f"{server.url}/bucket/s?sig={SECRET}", None),
        (f"{server.url}/bucket/s", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
        ("s3://bucket/s", {"key": f"{SECRET}-id", "secret": SECRET, "endpoint_url": server.url}),
        (f"s3://bucket/s?access_key={SECRET}-id&secret_key={SECRET}", None),
    ]


@pytest.mark.parametrize("number", range(5))
def test_credentials_reach_the_server_and_nothing_else(folder, server, number, tmp_path):
    url, options = secretive(server)[number]
    write_store(folder, 2)
    store = rs.open(url, storage_options=options)
    batches = loader(pickle.loads(pickle.dumps(store)))
    assert len(list(batches)) == 8
    sent = [f"{request.query} {request.headers}" for request in server.requests]
    assert all(SECRET in text or "Basic dXNlcj" in text for text in sent)
    told = [repr(store), store._repr_html_(), pickle.dumps(store.path), pickle.dumps(batches.state_dict())]
    told += [(path, path.is_file() and path.read_bytes()) for path in (tmp_path / "cache").rglob("*")]
    told += [] if options else [run("info", url).output, run("pull", url, tmp_path / "pulled").output]
    for status, message in ((403, "credentials are missing, wrong"), (401, "denied"), (500, "500"), (404, "no store")):
        server.fault = lambda request, status=status: status
        with pytest.raises(rs.RolloutStoreError, match=message) as caught:
            rs.open(url, storage_options=options)
        told += [traceback.format_exception(caught.value), repr(caught.value.__context__)]
    assert SECRET not in repr(told)


def test_a_url_too_many_is_quoted_without_its_credentials(tmp_path):
    output = run("info", tmp_path, f"http://user:{SECRET}@127.0.0.1/s?token={SECRET}").output
    assert "http://127.0.0.1/s" in output and SECRET not in output


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}/x@bucket/s", f"http://user:{SECRET}/x@127.0.0.1/s"])
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(rs.ArgumentError, match="not of the form") as caught:
        rs.open(url)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_refused_redirect_does_not_tell_its_signature(folder, web, server):
    server.fault = lambda request: 403 if request.query else Redirect(f"/x?name=UTF-8''file&Signature={SECRET}")
    with pytest.raises(rs.StorageError, match="denied") as caught:
        rs.open(web)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(("status", "advice", "requests"), [(400, "wrong or expired", 2), (301, "region=", 1)])
def test_s3_refusals_that_have_only_a_status_are_named_and_not_waited_out(server, status, advice, requests):
    server.fault = lambda request: status
    with pytest.raises(rs.StorageError, match=advice):
        rs.open("s3://bucket/s")
    assert len(server.requests) == requests


def test_credentials_that_were_renewed_in_their_file_are_picked_up(folder, server, tmp_path, monkeypatch):
    def renew(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = s\n")
        server.fault = lambda request: None if key in str(request.headers) else 400

    monkeypatch.delenv("AWS_ACCESS_KEY_ID"), monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    renew("first-key")
    local, store = write_store(folder), rs.open("s3://bucket/s")
    store[0]["obs"][0]
    renew("second-key")
    assert same_batches(loader(store), loader(local))
