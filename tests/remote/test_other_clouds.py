"""gs://, az:// and hf://, with a folder in the place of each library's file system. Nothing is connected to."""

import errno
import sys
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from pyarrow import fs
from remote_data import run, same_rows, write_store

import rolloutstore as rs

URLS = ["gs://bucket/t?anonymous=true", "az://bucket/t?account_name=me&account_key=a+key", "hf://datasets/me/data/t"]


@pytest.fixture(autouse=True)
def library(tmp_path, monkeypatch):
    """What the file systems were made with, what was opened, and the error that opening raises."""
    seen = SimpleNamespace(made=[], opened=[], error=None)

    class Folder(DirFileSystem):
        cachable = False

        def __init__(self, *arguments, **options):
            seen.made.append((arguments, options))
            super().__init__((tmp_path / "cloud").as_posix(), LocalFileSystem(auto_mkdir=True))

        def resolve_path(self, path):
            return SimpleNamespace(unresolve=lambda: path)

        def isfile(self, path):
            if seen.error:
                raise seen.error
            return super().isfile(path)

        def open(self, path, mode="rb", **options):
            seen.opened.append((path, mode))
            return super().open(path, mode)

        def cat_file(self, path, start=None, end=None, **options):
            assert start is None or options == {"cache_type": "none"}
            return (tmp_path / "cloud" / path).read_bytes()[start:end]

    for name in ("GcsFileSystem", "AzureFileSystem"):
        monkeypatch.setattr(fs, name, lambda *a, **k: fs.PyFileSystem(fs.FSSpecHandler(Folder(*a, **k))), raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(HfFileSystem=Folder))
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME", raising=False)
    return seen


@pytest.mark.parametrize("url", URLS)
def test_push_read_and_refresh(folder, url, library):
    write_store(folder, 2, 5)
    assert run("push", folder, url).exit_code == 0
    store, local = rs.open(url), write_store(folder, 2, 5, first=2)
    assert "Copied 4 files" in run("push", folder, url).output
    assert same_rows(store.refresh(), local)
    expected = {
        "gs": ((), {"retry_time_limit": timedelta(seconds=10), "anonymous": True}),
        "az": (("me",), {"account_key": "a+key"}),
        "hf": ((), {}),
    }
    assert library.made[0] == expected[url[:2]]
    is_written_in_place = any(path.endswith("/manifest.json") and mode == "wb" for path, mode in library.opened)
    assert is_written_in_place != url.startswith("az")


@pytest.mark.parametrize(
    ("url", "error"),
    [
        (URLS[0], OSError(errno.EACCES, "google::cloud::Status(UNAUTHENTICATED: Permanent error)")),
        (URLS[1], OSError("GetProperties for 'https://me/t?sig=secret' failed. Azure Error: [AuthenticationFailed]")),
    ],
)
def test_a_refusal_is_told_as_one(url, error, library):
    library.error = error
    with pytest.raises(rs.StorageError, match="credentials are missing, wrong") as caught:
        rs.open(url)
    assert "secret" not in str(caught.value)


def test_what_is_lacking_is_named(monkeypatch, web):
    with pytest.raises(rs.ArgumentError, match="account_name"):
        rs.open("az://bucket/t")
    for module, url in (("huggingface_hub", URLS[2]), ("aiohttp", web)):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(rs.MissingExtraError, match="remote"):
            rs.open(url)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://b/t?request_timeout=60&connect_timeout=0.5", {"request_timeout": 60.0, "connect_timeout": 0.5}),
        ("s3://b/t?load_frequency=300&anon=0", {"load_frequency": 300, "anonymous": False}),
        ("s3://b/t?background_writes=False&anonymous=1", {"background_writes": False, "anonymous": True}),
        ("s3://b/t?key=0012&secret=true", {"access_key": "0012", "secret_key": "true"}),
        ("gs://b/t?retry_time_limit=90&project_id=42", {"retry_time_limit": timedelta(seconds=90), "project_id": "42"}),
        (
            "gs://b/t?credential_token_expiration=2030-01-31T12:00:00+00:00",
            {"credential_token_expiration": datetime(2030, 1, 31, 12, tzinfo=timezone.utc)},
        ),
        ("hf://datasets/me/data/t?token=false&block_size=4096", {"token": False, "block_size": 4096}),
    ],
)
def test_a_query_gives_each_option_its_type(url, expected, library, monkeypatch):
    monkeypatch.setattr(fs, "S3FileSystem", fs.GcsFileSystem)
    with pytest.raises(rs.PathNotFoundError):
        rs.open(url)
    options = library.made[0][1]
    assert {name: (options[name], type(options[name])) for name in expected} == {
        name: (value, type(value)) for name, value in expected.items()
    }


@pytest.mark.parametrize("query", ["anonymous=maybe", "anonymous", "request_timeout=soon", "connect_timeout=-1"])
def test_an_option_of_the_wrong_type_is_named(query):
    with pytest.raises(rs.ArgumentError, match=f"{query.partition('=')[0]} must be"):
        rs.open(f"s3://bucket/t?{query}")
