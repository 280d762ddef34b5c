"""Proxies, redirects, sockets and Ctrl-C."""

import signal
import socket
import subprocess
import sys
import threading
import time
from base64 import b64encode
from contextlib import ExitStack
from itertools import islice

import pytest
from remote_data import Redirect, loader, same_batches, same_rows, serving, wait_until, write_store

import rolloutstore as rs
from rolloutstore.remote import requests

SIGNED = "name=filename%2A%3DUTF-8%27%27file&Signature=a%2fb%7E+c%3D"


@pytest.fixture
def closed():
    """A host and port at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def at(kind, scheme, host):
    return f"{scheme}://{host}/bucket/s" if kind == "web" else f"s3://bucket/s?endpoint_url={scheme}://{host}"


@pytest.mark.parametrize("kind", ["web", "s3"])
@pytest.mark.parametrize("proxy", ["http://127.0.0.1:{}", "127.0.0.1:{}", "http://me:pass%40word@127.0.0.1:{}"])
def test_http_proxy_is_used(folder, server, closed, monkeypatch, kind, proxy):
    local = write_store(folder, 2)
    monkeypatch.setenv("http_proxy", proxy.format(server.server_port))
    if "@" in proxy:
        server.fault = lambda request: None if b64encode(b"me:pass@word").decode() in str(request.headers) else 407
    assert same_rows(rs.open(at(kind, "http", closed)), local)


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_https_proxy_is_asked_for_a_tunnel_and_named_if_it_refuses(server, closed, monkeypatch, kind):
    monkeypatch.setenv("HTTPS_PROXY", server.url.replace("//", "//me:a-password@"))
    server.fault = lambda request: 407
    with pytest.raises(rs.StorageError, match="https_proxy") as caught:
        rs.open(at(kind, "https", closed))
    assert {(request.method, request.headers["Host"]) for request in server.requests} == {("CONNECT", closed)}
    assert "a-password" not in str(caught.value)


@pytest.mark.parametrize("exempt", ["127.0.0.1", "localhost, 127.0.0.1:{}", "*"])
def test_no_proxy_exempts_a_host(folder, url, server, closed, monkeypatch, exempt):
    local = write_store(folder, 2)
    monkeypatch.setenv("http_proxy", f"http://{closed}")
    monkeypatch.setenv("no_proxy", exempt.format(server.server_port))
    assert same_rows(rs.open(url), local)


def test_each_address_of_a_redirect_gets_its_own_proxy(folder, web, server, closed, tmp_path, monkeypatch):
    local = write_store(folder, 2)
    server.fault = lambda request: Redirect(f"http://{closed}/{request.path}")
    with serving(tmp_path) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{server.server_port}")
        assert same_rows(rs.open(web, storage_options={"headers": {"Authorization": "Bearer ours"}}), local)
    assert {request.headers["Host"] for request in proxy.requests} == {closed}
    assert "ours" not in str(proxy.requests)


@pytest.mark.parametrize("is_redirected", [True, False])
def test_a_signed_query_arrives_byte_for_byte(tmp_path, server, is_redirected):
    def fault(request):
        if request.query:
            return None if request.query == SIGNED else 403
        return Redirect(f"/{request.path.replace('%', '%25').replace('é', '%C3%A9')}?{SIGNED}")

    local, server.fault = write_store(tmp_path / "100% é", 2), fault
    address = f"{server.url}/100% é" + ("" if is_redirected else f"?{SIGNED}")
    assert same_rows(rs.open(address), local)
    rs.pull(address, tmp_path / "pulled")
    assert same_rows(rs.open(tmp_path / "pulled"), local)


def train_on_a_mix(stores):
    mix = rs.Mix({str(number): rs.Windows(store, 1) for number, store in enumerate(stores)})
    return list(islice(rs.Loader(mix, 16 * len(stores), output="numpy"), 2))


def test_stores_on_one_server_share_their_sockets(folder, url, server, tmp_path, unmerged):
    local, server.delay = write_store(folder, 20, 2, 1), 0.02
    stores = [rs.open(url, cache_dir=tmp_path / f"cache{number}") for number in range(8)]
    assert same_batches(train_on_a_mix(stores), train_on_a_mix([local] * 8))
    assert server.most_at_once > 10 and len(server.sockets) <= 70


@pytest.mark.parametrize("kind", ["web", "s3"])
def test_stores_on_many_servers_keep_few_sockets(folder, tmp_path, unmerged, monkeypatch, kind):
    monkeypatch.setattr(requests, "_MOST_SOCKETS", 20)
    local = write_store(folder, 10, 2, 1)
    with ExitStack() as stack:
        servers, stores = [stack.enter_context(serving(tmp_path)) for _ in range(6)], []
        for number, server in enumerate(servers):
            server.delay, address = 0.05, at(kind, "http", server.url.removeprefix("http://"))
            stores.append(rs.open(address, cache_dir=tmp_path / f"cache{number}"))
        assert sum(server.most_at_once for server in servers) > 30
        assert sum(len(server.sockets) for server in servers) <= 30
        assert same_batches(train_on_a_mix(stores), train_on_a_mix([local] * 6))


def test_a_store_does_not_borrow_the_credentials_of_another(folder, web, server):
    write_store(folder, 2)
    server.fault = lambda request: None if "Authorization" in request.headers else 401
    allowed = rs.open(web, storage_options={"headers": {"Authorization": "Bearer ours"}})
    with pytest.raises(rs.StorageError, match="denied"):
        rs.open(web)
    assert len(allowed.refresh()) == 2


def test_leaving_a_loader_does_not_wait_for_a_silent_server(folder, url, server):
    write_store(folder, 8, 200)
    server.fault = lambda request: "silent" if "0000000004" in request.path and "obs" in request.path else None
    batches = iter(loader(rs.open(url), 100, 1, sampler=range(0, 800, 101), threads=2, prefetch=8))
    next(batches)
    wait_until(lambda: any(server.fault(request) for request in server.requests))
    time.sleep(0.3)  # for the Loader's own threads to come to those rows
    (closer := threading.Thread(target=batches.close)).start()
    closer.join(20)  # a request is given up after 30 s
    assert not closer.is_alive()


CALLS = {
    "open": ("manifest.json", "rs.open(url, cache_dir=cache)"),
    "Loader": (".zarr/c", "list(rs.Loader(rs.Windows(rs.open(url, cache_dir=cache), 30), 16, output='numpy'))"),
    "verify": (".zarr/c", "rs.open(url, cache_dir=cache).verify()"),
    "pull": (".zarr/c", "rs.pull(url, cache)"),
    "push": ("manifest.json", "rs.push(folder, 's3://bucket/t')"),
}
INTERRUPTED = """
import atexit, signal, sys, rolloutstore as rs
signal.signal(signal.SIGINT, signal.default_int_handler)
atexit.register(print, "cleaned up")
url, folder, cache = sys.argv[1:]
try:
    {}
except KeyboardInterrupt:
    sys.exit(7)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a program that ends waits for S3 to time out")
def test_ctrl_c_ends_every_call_while_the_server_is_silent(folder, tmp_path):
    write_store(folder, 4)
    with ExitStack() as stack:
        running = []
        for name, (silent, call) in CALLS.items():
            for kind in ["s3"] if name == "push" else ["web", "s3"]:
                server = stack.enter_context(serving(tmp_path))
                server.fault = lambda request, silent=silent: "silent" if silent in request.path else None
                url = at(kind, "http", server.url.removeprefix("http://"))
                script = INTERRUPTED.format(call.replace("bucket/t", f"bucket/t?endpoint_url={server.url}"))
                command = [sys.executable, "-c", script, url, folder, tmp_path / f"{name}-{kind}"]
                process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
                stack.callback(process.kill)
                wait_until(lambda server=server: any(map(server.fault, server.requests)))
                process.send_signal(signal.SIGINT)
                running.append((name, kind, process))
        for name, kind, process in running:
            # A request is given up after 30 s, and then made again.
            assert (process.communicate(timeout=15)[0], process.returncode) == ("cleaned up\n", 7), (name, kind)
    assert not list(tmp_path.rglob("*.partial"))
