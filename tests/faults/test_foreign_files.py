"""Files of another store that has the same shapes are never served, nor deleted through a link."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from faults.fault_data import add_columns, contents, files_of, write
from faults.fault_disk import read_tree

import rolloutstore as rs
from rolloutstore.writing import garbage


def run_of(path, run, codec="raw"):
    """Two runs differ in every row, and in no size."""
    with rs.Writer(path, codec=codec) as writer:
        writer.add({"obs": np.full((4, 100_000), run, np.uint8), "action": np.full(4, run)}, meta={"run": run})
    return path


def is_right_or_refused(path):
    try:
        episode = rs.open(path)[0]
        return (episode["obs"][:] == episode.meta["run"]).all() and (episode["action"][:] == episode.meta["run"]).all()
    except rs.CorruptStoreError:
        return True


@pytest.mark.parametrize("codec", ["raw", "lz4", "zstd"])
def test_each_file_of_another_run_is_noticed(tmp_path, codec):
    ours, theirs = run_of(tmp_path / "a", 1, codec), run_of(tmp_path / "b", 2, codec)
    foreign = [file for file in files_of(theirs) if file.name not in ("store.lock", "history", "zarr.json")]
    for number, file in enumerate(foreign):
        mixed = shutil.copytree(ours, tmp_path / str(number))
        shutil.copy(file, mixed / file.relative_to(theirs))
        assert is_right_or_refused(mixed), file
        with pytest.raises(rs.CorruptStoreError):
            rs.open(mixed).verify()
    assert len(foreign) == 5


def test_a_shard_that_was_half_overwritten_in_place_is_noticed(tmp_path, kernel):
    (ours,), (theirs,) = (run_of(tmp_path / str(run), run).glob("segments/*/obs.zarr/c.0.0") for run in (1, 2))
    with ours.open("r+b") as file:
        file.write(theirs.read_bytes()[: 200_000 + 4])  # a whole chunk, with its own right checksum
    rows = rs.open(tmp_path / "1")[0]["obs"]
    assert (rows[2:] == 1).all()
    with pytest.raises(rs.CorruptStoreError, match="checksum"):
        rows[0]


def test_a_store_that_was_made_again_is_not_read_or_changed_through_the_old_one(tmp_path):
    old, writer = rs.open(path := run_of(tmp_path / "s", 1)), rs.Writer(tmp_path / "s")
    shutil.rmtree(path)
    before = read_tree(run_of(path, 2))
    for use in (
        lambda: old[0]["obs"][0],
        lambda: old[0]["action"][0],
        lambda: old.delete(0),
        lambda: old.drop_columns("obs"),
        lambda: old.add_columns(lambda action: {"x": action}, inputs=["action"]),
        lambda: writer.add({"obs": np.zeros((1, 100_000), np.uint8), "action": [1]}),
    ):
        with pytest.raises(rs.StaleStoreError, match="another store"):
            use()
    writer.close()
    assert read_tree(path) == before


@pytest.mark.parametrize("name", ["manifest.json", "manifest.copy.json"])
def test_shards_of_format_1_are_refused_beside_another_stores_manifest(tmp_path, name):
    store = rs.open(shutil.copytree(Path(__file__).parents[1] / "data/version-1.rollouts", tmp_path / "s"))
    shutil.copy(run_of(tmp_path / "other", 2) / name, store.path)
    with pytest.raises((rs.StaleStoreError, rs.CorruptStoreError), match="another store"):
        store[0]["obs"][0]


def test_a_repair_does_not_take_half_a_copy_for_damage(tmp_path):
    ours, theirs = run_of(tmp_path / "a", 1), run_of(tmp_path / "b", 2)
    shutil.copy(theirs / "manifest.json", ours)
    before = read_tree(ours)
    with pytest.raises(rs.CorruptStoreError, match="two stores"):
        rs.repair(ours)
    assert read_tree(ours) == before


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
@pytest.mark.parametrize("linked", ["segments", "segments/*", "segments/*/*", "tmp"])
def test_nothing_is_deleted_or_added_through_a_link(tmp_path, linked):
    ours = write(tmp_path / "a", [[0], [1]])
    theirs = shutil.copytree(ours, tmp_path / "b")
    for path in list(theirs.glob(linked)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        path.symlink_to(ours / path.relative_to(theirs))
    add_columns(write(ours, [[2]]))
    (ours / "tmp" / ("0" * 32)).mkdir()
    before = read_tree(ours)
    garbage.collect(theirs, 0)
    assert read_tree(ours) == before
    if linked in ("segments", "segments/*"):
        with pytest.raises(rs.StorageError, match="symbolic link"):
            add_columns(theirs)
    if linked != "segments":
        rs.compact(rs.open(theirs).drop_columns("code" if linked.count("/") == 1 else []).path, grace=0)
        assert contents(rs.open(theirs)) == {0: (0, None), 1: (1, None)}
    assert read_tree(ours / "segments") == before["segments"]
