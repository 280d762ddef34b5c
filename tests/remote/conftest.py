import os
from pathlib import Path

import pytest
from remote_data import serving

from rolloutstore.remote import requests

with pytest.MonkeyPatch.context() as _patch:
    _patch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks.remote import seaweed


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Also the endpoint of any S3 client that a test gives no other."""
    (tmp_path / "bucket").mkdir()
    with serving(tmp_path) as server:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in {**seaweed.ENVIRONMENT, "AWS_ENDPOINT_URL": server.url, "HF_HUB_OFFLINE": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
        monkeypatch.setattr("rolloutstore.loading.loader.wasted_decoding", lambda *_: None)
        monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no power is cut here
        yield server


@pytest.fixture
def folder(tmp_path):
    """Where the store lies that `url` and `web` name."""
    return tmp_path / "bucket" / "s"


@pytest.fixture
def web(server):
    return f"{server.url}/bucket/s"


@pytest.fixture(params=["http", "s3"])
def url(request, web):
    return web if request.param == "http" else "s3://bucket/s"


@pytest.fixture(scope="session")
def _seaweed(tmp_path_factory):
    if not seaweed.program():
        pytest.skip("SeaweedFS (`weed`) is not on PATH, so no real S3 server was tried")
    with seaweed.seaweed(tmp_path_factory.mktemp("seaweed")) as endpoint:
        yield endpoint


@pytest.fixture
def s3(_seaweed, server, monkeypatch, tmp_path):
    """A fresh URL on a real S3 server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", _seaweed)
    return f"s3://{seaweed.BUCKET}/{tmp_path.name}/my store"


@pytest.fixture
def unmerged(monkeypatch):
    """Each commit stays a segment."""
    monkeypatch.setattr("rolloutstore.writing.compaction.merge_small", lambda *_: None)
