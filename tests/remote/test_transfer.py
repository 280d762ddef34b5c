"""push and pull, between folders and with a real S3 server."""

import os
import shutil
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from pyarrow.fs import FileSelector, LocalFileSystem, S3FileSystem
from remote_data import bytes_under, loader, run, same_batches, same_rows, write_store

import rolloutstore as rs
from rolloutstore.format.codec_choice import codec_names
from rolloutstore.remote import destinations, transfer
from rolloutstore.remote.requests import Remote
from rolloutstore.remote.threads import threads
from rolloutstore.urls import place_of


@pytest.fixture(params=["folder", "s3"])
def there(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else tmp_path / "there"


@pytest.fixture
def written(monkeypatch):
    """The names that were put, in order. Setting `fail_at` stops the transfer at that one."""

    class Names(list):
        fail_at = None

    def noting(put):
        def noted(self, file, content):
            if names.fail_at is not None and len(names) >= names.fail_at:
                raise rs.StorageError("the line is cut")
            names.append(getattr(file, "name", file))
            put(self, file, content)

        return noted

    names = Names()
    monkeypatch.setattr(transfer, "_FILES_AT_ONCE", 1)
    for kind in (destinations.Bucket, destinations.Folder):
        for method in ("copy", "put_bytes"):
            monkeypatch.setattr(kind, method, noting(getattr(kind, method)))
    return names


def sent(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return result.output


def refused(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1, result.output
    return result.output


def reach(place):
    """A stock file system, and the place's path in it."""
    if isinstance(place, str):
        return S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"]), place.removeprefix("s3://")
    return LocalFileSystem(), place.as_posix()


def listing(place):
    system, root = reach(place)
    found = system.get_file_info(FileSelector(root, recursive=True))
    return {info.path.removeprefix(f"{root}/"): info.size for info in found if info.is_file}


def damage(place, name, harm="flip"):
    system, root = reach(place)
    with system.open_input_file(f"{root}/{name}") as file:
        data = bytearray(file.read())
    if harm == "delete":
        return system.delete_file(f"{root}/{name}")
    data[len(data) // 2] ^= 1
    with system.open_output_stream(f"{root}/{name}") as file:
        return file.write(data[:-1] if harm == "cut" else data)


def shards(place):
    return sorted(name for name in listing(place) if ".zarr/c." in name)


def test_every_kind_of_change_is_pushed_followed_and_pulled(folder, there, tmp_path, unmerged):
    local, pulled = write_store(folder, 4, 5), tmp_path / "pulled"
    assert "4 episodes, 20 steps" in sent("push", folder, there)
    follower = first = rs.open(there)
    changes = [
        lambda: write_store(folder, 2, 5, first=4),
        lambda: local.refresh().delete([1]).update(2, reward=np.ones(5)).set_values("won", {3: True}),
        lambda: local.add_columns(lambda r: {"twice": 2 * r}, inputs=["reward"]).rename_columns({"twice": "two"}),
        lambda: (local.set_attrs(robot="ur5"), rs.compact(folder, grace=0)),
    ]
    for change in changes:
        before = listing(there)
        change()
        sent("push", folder, there), sent("pull", there, pulled)
        follower, local = follower.refresh(), local.refresh()
        assert same_rows(follower, local) and same_rows(rs.open(pulled), local) and follower.attrs == local.attrs
        assert before.keys() <= listing(there).keys()
    assert len(first[1]["obs"][:]) == 6
    assert "OK" in sent("verify", there) and "OK" in sent("verify", pulled)
    assert "up to date" in sent("push", folder, there) and "up to date" in sent("pull", there, pulled)
    write_store(pulled, 1, 5)
    sent("push", pulled, there), sent("pull", there, folder)
    assert same_rows(rs.open(folder), rs.open(pulled))


def test_a_paged_store_that_evicts(folder, tmp_path, web, unmerged, monkeypatch):
    monkeypatch.setattr("rolloutstore.format.manifest.PAGE_SEGMENTS", 3)
    for first in (0, 10):
        local = write_store(tmp_path / "live", 10, 2, 1, first=first, capacity=24)
        sent("push", local.path, folder), sent("pull", web, tmp_path / "pulled")
        assert (folder / "pages").is_dir() and same_rows(rs.open(tmp_path / "pulled"), local)
    assert "OK" in sent("verify", tmp_path / "pulled")


def test_only_what_is_new_is_sent_and_the_manifest_last(folder, there, written):
    write_store(folder, 2, 5)
    sent("push", folder, there)
    written.clear()
    write_store(folder, 2, 5, first=2)
    sent("push", folder, there)
    assert {name[:19] for name in written[1:-3]} == {"segments/0000000002"}
    assert written[-3:] == ["history", "manifest.copy.json", "manifest.json"]


@pytest.mark.parametrize("is_first", [True, False])
def test_a_push_that_is_cut_at_any_file_shows_the_old_store_and_resumes(folder, there, written, is_first):
    write_store(folder, 2, 5)
    if not is_first:
        sent("push", folder, there)
        write_store(folder, 2, 5, first=2)
    files = []
    for attempt in count():
        written.clear()
        written.fail_at = 2 if attempt < 4 else attempt - 3
        result = run("push", folder, there)
        files += [name for name in written if name.startswith("segments/")]
        if result.exit_code == 0:
            break
        assert "the line is cut" in result.output
        if is_first:
            assert refused("info", there)
        else:
            assert len(rs.open(there)) == 2
    assert attempt > 4 and len(files) == len(set(files)) == 4
    assert same_rows(rs.open(there), rs.open(folder))


def test_a_pull_resumes_and_checks_what_it_finds(folder, web, server, tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "_PIECE_BYTES", 50_000)
    local, pulled = write_store(folder, 6), tmp_path / "pulled"
    server.fault = lambda request: 500 if "0000000004" in request.path else None
    assert "500" in refused("pull", web, pulled)
    damaged = min(pulled.glob("segments/*/obs.zarr/c.*"))
    damaged.write_bytes(b"wrong" + damaged.read_bytes()[5:])
    server.fault = lambda request: None
    server.forget()
    sent("pull", web, pulled)
    assert server.sent < 0.75 * bytes_under(folder) and same_rows(rs.open(pulled), local)
    assert not [*pulled.rglob("*.partial"), *pulled.glob("incoming.json")]


def test_another_store_and_other_files_are_refused(folder, there, tmp_path, written):
    write_store(folder, 2, 5), write_store(other := tmp_path / "other", 2, 5, seed=1)
    written.fail_at = 3
    refused("push", folder, there)
    written.fail_at = None
    assert "another store" in refused("push", other, there)
    sent("push", folder, there)
    assert "another store" in refused("push", other, there) and "another store" in refused("pull", there, other)
    assert "not a store" in refused("push", folder, f"{there}/segments")
    assert same_rows(rs.open(there), rs.open(folder))


LATER = {
    "append": lambda store, seed: write_store(store.path, 2, 5, seed=seed),
    "attrs": lambda store, seed: store.set_attrs(seed=seed),
    "update": lambda store, seed: store.update(0, reward=np.full(5, float(seed))),
}


@pytest.mark.parametrize("change", LATER)
def test_a_backup_that_went_on_differently_is_refused(folder, there, tmp_path, change):
    store = write_store(folder, 2, 5)
    shutil.copytree(folder, backup := tmp_path / "backup")
    LATER[change](store, 1)
    sent("push", folder, there)
    before = listing(there)
    assert "has changes that" in refused("push", backup, there)
    LATER[change](rs.open(backup), 2)
    assert "diverged" in refused("push", backup, there) and "diverged" in refused("pull", there, backup)
    write_store(backup, 2, 5, seed=3)
    rs.compact(backup, grace=0)
    assert "diverged" in refused("push", backup, there)
    assert listing(there) == before and same_rows(rs.open(there), store.refresh())


def test_the_files_of_a_lost_history_are_not_taken_for_new_ones(folder, there, tmp_path, written):
    write_store(folder, 2, 5, codec="raw")
    sent("push", folder, there)
    shutil.copytree(folder, backup := tmp_path / "backup")
    write_store(folder, 2, 5, seed=1, codec="raw"), write_store(backup, 2, 5, seed=2, codec="raw")
    written.fail_at = len(written) + 5
    refused("push", folder, there)
    written.fail_at = None
    if isinstance(there, str):
        assert "diverged" in refused("push", backup, there)
    else:
        sent("push", backup, there)
        assert same_rows(rs.open(there), rs.open(backup))


def test_without_its_history_a_store_may_only_have_grown(folder, tmp_path):
    write_store(folder, 2, 5)
    sent("push", folder, tmp_path / "there")
    store = write_store(folder, 2, 5, first=2)
    (folder / "history").unlink()
    sent("push", folder, tmp_path / "there")
    store.delete(0)
    (folder / "history").unlink()
    assert "may have diverged" in refused("push", folder, tmp_path / "there")


def test_damage_is_not_passed_on(folder, web, tmp_path):
    write_store(folder, 2)
    shard = next(folder.glob("segments/*/obs.zarr/c.*"))
    shard.write_bytes(b"wrong" + shard.read_bytes()[5:])
    for command in (["push", folder], ["pull", web]):
        assert "fails its checksum" in refused(*command, tmp_path / command[0])
        assert not (tmp_path / command[0] / "manifest.json").exists()


def test_a_push_follows_a_compaction_that_overtakes_it(folder, tmp_path, monkeypatch, unmerged):
    def overtaken(*arguments):
        monkeypatch.setattr(destinations.Folder, "put_bytes", original)
        rs.compact(folder, grace=0)
        original(*arguments)

    store, original = write_store(folder, 4, 5), destinations.Folder.put_bytes
    monkeypatch.setattr(destinations.Folder, "put_bytes", overtaken)
    sent("push", folder, tmp_path / "there")
    assert same_rows(rs.open(tmp_path / "there"), store.refresh())


def test_the_python_calls_say_what_they_did(folder, s3, tmp_path, monkeypatch):
    store, options = write_store(folder, 4, 5), {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{os.environ['AWS_ENDPOINT_URL']}/elsewhere")
    done = rs.push(store, s3, storage_options=options)
    assert (done.episodes, done.steps, done.mended, done.was_up_to_date) == (4, 20, 0, False)
    sizes = [size for name, size in listing(folder).items() if name.startswith("segments/")]
    assert (done.files, done.bytes) == (len(sizes), sum(sizes))
    assert rs.pull(s3, str(tmp_path / "a"), storage_options=options).bytes == done.bytes
    rs.pull(rs.open(s3, storage_options=options), tmp_path / "b")
    assert same_rows(rs.open(tmp_path / "a"), store) and same_rows(rs.open(tmp_path / "b"), store)
    assert rs.push(folder, s3, storage_options=options).was_up_to_date


def test_a_view_or_a_replaced_store_is_not_pushed(folder, tmp_path):
    store = write_store(folder, 4, 5)
    with pytest.raises(rs.ArgumentError, match=r"view of 2 episodes.*save"):
        rs.push(store[:2], tmp_path / "there")
    shutil.rmtree(folder)
    write_store(folder, 4, 5, seed=1)
    with pytest.raises(rs.StaleStoreError, match="another store"):
        rs.push(store, tmp_path / "there")
    assert not (tmp_path / "there").exists()


@pytest.mark.parametrize("codec", codec_names())
def test_a_column_of_mixed_codecs_is_copied_and_mended(folder, web, tmp_path, codec):
    store, copy = write_store(folder, 6, 5, 6, codec=codec), tmp_path / "copy"
    for id, other in enumerate([None, *codec_names()[:: 1 if codec == "jpeg" else 3]]):
        store = store.update(id % 6, obs=store.by_id(id % 6)["obs"][:] + 1, codec=other)
        rs.pull(web, copy)
        assert same_rows(rs.open(copy), store)
    store = store.delete(1)
    rs.compact(folder, grace=0)
    rs.push(folder, fresh := tmp_path / "fresh")
    files = [name for name in listing(fresh) if name.startswith("segments/")]
    for name in files:
        damage(fresh, name)
    assert rs.push(folder, fresh).mended == len(files) and same_rows(rs.open(fresh), store.refresh())
    rs.open(fresh).verify()


@pytest.mark.parametrize("version", [1, 2])
def test_no_wrong_byte_of_a_released_shard_is_overlooked(tmp_path, version):
    source, copy = Path(__file__).parents[1] / "data" / f"version-{version}.rollouts", tmp_path / "copy"
    rs.pull(source, copy)
    sound = {name: (copy / name).read_bytes() for name in shards(copy)}
    for at in [0, *range(-64, 0, 3)]:
        for name, data in sound.items():
            (copy / name).write_bytes(data[:at] + bytes([data[at] ^ 0x80]) + data[at:][1:])
        assert rs.pull(source, copy).mended == len(sound) > 0
    assert all((copy / name).read_bytes() == data for name, data in sound.items())


@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_every_file_of_a_destination_is_mended(folder, there, harm, unmerged, monkeypatch):
    monkeypatch.setattr("rolloutstore.format.manifest.PAGE_SEGMENTS", 2)
    store = write_store(folder, 5, 5, 1)
    rs.push(folder, there)
    pages = sorted(name for name in listing(there) if name.startswith("pages/"))[:2]
    first_segment = [name for name in listing(there) if name.startswith("segments/0000000000")]
    assert len(pages) == 2 and len(first_segment) == 4
    for names in (first_segment, ["manifest.json", *shards(there)[:1]], ["manifest.copy.json"], pages[:1], pages):
        for name in names:
            damage(there, name, harm)
        assert not rs.push(folder, there).was_up_to_date
        rs.open(there).verify()
    assert same_rows(rs.open(there), store)


def test_damage_is_mended_along_with_what_is_new(folder, there):
    write_store(folder, 2, 5)
    rs.push(folder, there)
    damage(there, shards(there)[0])
    store = write_store(folder, 2, 5, first=2)
    assert "Copied 5 files" in (output := sent("push", folder, there)) and "Mended 1 damaged file" in output
    assert same_rows(rs.open(there), store)


def test_files_older_than_the_manifest_are_read_only_in_a_folder_or_if_asked(folder, there):
    write_store(folder, 2, 5)
    rs.push(folder, there)
    damage(there, shards(there)[0])
    time.sleep(1.1 if isinstance(there, str) else 0.05)  # S3 counts whole seconds
    system, root = reach(there)
    with system.open_output_stream(f"{root}/manifest.json") as file:  # now the damage looks like a disk's decay
        file.write((folder / "manifest.json").read_bytes())
    cheap, thorough = ([], ["--verify"]) if isinstance(there, str) else (["--no-verify"], [])
    assert "up to date" in sent("push", folder, there, *cheap)
    assert "Mended 1" in sent("push", folder, there, *thorough)


def test_an_older_backup_mends_a_store_and_leaves_its_later_changes(folder, there):
    write_store(folder, 2, 5)
    rs.push(folder, there)
    store = write_store(folder, 2, 5, first=2).delete(1)
    damage(folder, shards(folder)[0])
    with pytest.raises(rs.PathExistsError, match=r"Mended 1 damaged file.*keeps them"):
        rs.pull(there, folder)
    store.verify()
    assert rs.open(folder).episodes["id"].to_pylist() == [0, 2, 3]


def test_two_damaged_copies_mend_what_they_can(folder, tmp_path):
    write_store(folder, 4, 5)
    rs.push(folder, backup := tmp_path / "backup")
    in_both, in_one = shards(folder)
    damage(folder, in_both), damage(backup, in_both), damage(folder, in_one)
    with pytest.raises(rs.CorruptStoreError, match=r"backup.*0000000000"):
        rs.pull(backup, folder)
    assert (folder / in_one).read_bytes() == (backup / in_one).read_bytes()


def test_a_store_whose_state_is_unknown_is_not_overwritten(folder, tmp_path):
    write_store(folder, 2, 5)
    rs.push(folder, backup := tmp_path / "backup")
    write_store(folder, 2, 5, first=2)
    damage(folder, "manifest.json"), damage(folder, "manifest.copy.json")
    before = listing(folder)
    assert "Both copies" in refused("pull", backup, folder) and listing(folder) == before


@pytest.mark.parametrize("moment", ["history", "manifest.json"])
def test_a_push_that_another_overtakes_at_the_last_moment_says_so(folder, s3, tmp_path, monkeypatch, moment):
    def overtaken(self, name, data):
        if name == moment:
            monkeypatch.setattr(destinations.Bucket, "put_bytes", original)
            rs.push(later, s3)
        original(self, name, data)

    write_store(folder, 2, 5)
    shutil.copytree(folder, later := tmp_path / "later")
    store, original = write_store(later, 2, 5, first=2), destinations.Bucket.put_bytes
    monkeypatch.setattr(destinations.Bucket, "put_bytes", overtaken)
    with pytest.raises(rs.StorageError, match="Another push"):
        rs.push(folder, s3)
    rs.push(later, s3)
    assert same_rows(rs.open(s3), store)


def test_impossible_directions(folder, web):
    write_store(folder, 2, 5)
    assert "can only be read" in refused("push", folder, web + "2")
    assert "must be a folder" in refused("push", web, "s3://bucket/t")
    assert "the store itself" in refused("push", folder, folder / "inner")
    assert "read-only" in refused("pull", folder, web)


def test_a_real_server_trains_and_tells_what_is_wrong(folder, s3):
    local = write_store(folder, 8, 1000, 8, codec="raw")  # in several parts
    sent("push", folder, s3)
    assert same_batches(loader(rs.open(s3), 4, 256), loader(local, 4, 256))
    for options in ({"access_key": "nobody", "secret_key": "nothing"}, {"anonymous": True}):
        with pytest.raises(rs.StorageError, match="credentials are missing, wrong"):
            rs.open(s3, storage_options=options)
    assert "credentials" in refused("push", folder, f"{s3}?access_key=a-test-key&secret_key=wrong-secret")
    with pytest.raises(rs.PathNotFoundError, match="no store at"):
        rs.open("s3://absent/s")


def test_a_listing_has_more_than_one_page(s3):
    system, folder = S3FileSystem(endpoint_override=os.environ["AWS_ENDPOINT_URL"]), s3.removeprefix("s3://")
    names = [f"many/{number}" for number in range(1010)]
    Remote(place_of(s3)).write(names[0], b"x")
    list(threads().readers.map(lambda name: system.copy_file(f"{folder}/{names[0]}", f"{folder}/{name}"), names[1:]))
    assert Remote(place_of(s3)).listing().keys() == set(names)
