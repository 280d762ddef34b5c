"""Damage anywhere gives right data or CorruptStoreError. verify names it, and a repair keeps the rest."""

import errno
import itertools
import os
import random
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from faults.fault_data import SCALE, add, add_columns, check_episode, contents, files_of, flip, keys_of, write
from faults.fault_disk import intercepted, read_tree, write_tree

import rolloutstore as rs
from rolloutstore.cli.main import main
from rolloutstore.format.manifest import read_manifest
from rolloutstore.kernel import backend
from rolloutstore.writing import garbage
from rolloutstore.writing.transaction import transaction

UNREAD = ("store.lock", "history")
CHUNK_ROW_BYTES = 1 << 17  # one row fills a chunk


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def sound(tmp_path):
    """A segment in each codec, the first partly evicted, with added columns and an attachment."""
    path = tmp_path / "sound"
    write(path, [[0, 1]], codec="lz4")
    write(path, [[2]], codec="zstd")
    write(path, [[3]], codec="raw", capacity=12)
    add_columns(path)
    with transaction(path) as change:
        change.attach("notes", b"some bytes")
    return path


def damages(file, rng, flips):
    """Damages the file in one way after another, and restores it."""
    data = file.read_bytes()
    positions = {0, len(data) - 1, *rng.sample(range(len(data)), min(flips, len(data)))}
    try:
        for position in sorted(positions):
            bit = rng.randrange(8)
            flip(file, position, bit)
            yield f"bit {bit} of byte {position}"
            flip(file, position, bit)
        for size in (len(data) - 1, *sorted(rng.choices(range(len(data)), k=SCALE), reverse=True), 0):
            os.truncate(file, size)
            yield f"cut to {size}"
        file.unlink()
        yield "missing"
    finally:
        file.write_bytes(data)


def readable(path):
    try:
        store = rs.open(path)
    except rs.CorruptStoreError:
        return []
    assert store.episodes["id"].to_pylist() == [1, 2, 3]
    found = []
    for episode in store:
        try:
            assert check_episode(episode, 1) == (episode.id, 1)
            found.append(episode.id)
        except rs.CorruptStoreError as error:
            assert f"{episode.id}, is damaged" in str(error)
    return found


@pytest.mark.parametrize("kernel", ["avx2", "numpy"])
def test_damage_anywhere(sound, kernel, request):
    request.addfinalizer(lambda before=backend.name: backend.select(before))
    backend.select(kernel)
    rng, store, count = random.Random(kernel), rs.open(sound), 0
    for file in files_of(sound):
        if file.name in UNREAD or (kernel == "numpy" and SCALE == 1 and "-2/" not in str(file)):
            continue
        for how in damages(file, rng, 2 * SCALE):
            found, count = readable(sound), count + 1
            assert len(found) >= 2 or file.name in ("manifest.json", "episodes.arrow"), (file, how)
            with pytest.raises(rs.CorruptStoreError) as caught:
                store.verify()
            assert str(file) in str(caught.value), how
    print(f"{count} damaged stores")
    assert count > 30 and readable(sound) == [1, 2, 3]


def test_a_repair_of_each_file_keeps_the_rest_and_deletes_nothing(sound, tmp_path):
    tree = read_tree(sound)
    names = [file.relative_to(sound) for file in files_of(sound) if file.name not in UNREAD]
    for number, name in enumerate(name for name in names if SCALE > 1 or "0000000003" not in str(name)):
        path = write_tree(tmp_path / str(number), tree)
        file = path / name
        file.unlink() if number % 3 == 0 else os.truncate(file, file.stat().st_size - 1)
        damaged = file.read_bytes() if file.exists() else None
        owner = max(1, int(name.parts[1][:10])) if name.parts[0] == "segments" else None
        needed = owner and name.name != "zarr.json" and name.parts[2] in ("episodes.arrow", "steps.arrow", "obs.zarr")

        report = rs.repair(path)
        garbage.collect(path, 0)

        assert [damage.file for damage in report.damage] == [str(name)]
        assert report.lost_episodes == ([owner] if needed else [])
        assert damaged is None or (report.folder / name).read_bytes() == damaged
        if needed:
            kept = set(files_of(report.folder / name.parts[0] / name.parts[1]))
            assert {report.folder / other for other in names if other.parts[:2] == name.parts[:2]} - kept <= {
                report.folder / name
            }
        rs.open(path).verify()
        write(path, [[4]])
        assert contents(add_columns(path)) == {key: (key, 1) for key in (1, 2, 3, 4) if not needed or key != owner}


@pytest.fixture
def one_bad_chunk(tmp_path):
    """Episodes 0 to 3 in one segment, with a flipped bit in the frames of episode 1."""
    path = write(tmp_path / "s", [range(4)], row_bytes=CHUNK_ROW_BYTES, codec="lz4")
    (shard,) = path.glob("segments/*/obs.zarr/c.0.0")
    flip(shard, shard.stat().st_size * 6 // 22)
    return path


def test_the_commands_name_the_damage_and_lose_one_episode(one_bad_chunk):
    found = run("verify", one_bad_chunk)
    assert found.exit_code == 1
    assert "Damaged: segments/0000000000-1/obs.zarr/c.0.0 (episodes 0-3): it fails its checksum\n" in found.output
    repaired = run("verify", one_bad_chunk, "--repair")
    assert repaired.exit_code == 0 and "Set aside 1 episode: 1.\n" in repaired.output
    assert run("verify", one_bad_chunk).output == "OK: 3 episodes and 11 steps pass their checksums.\n"
    assert "--grace" in run("compact", one_bad_chunk, "--grace", "nan").output
    assert run("compact", one_bad_chunk).exit_code == 0
    assert contents(rs.open(one_bad_chunk)) == {key: (key, None) for key in (0, 2, 3)}
    assert len(files_of(one_bad_chunk / "damaged")) == 5


def test_a_snapshot_from_before_a_repair_gives_no_wrong_row(one_bad_chunk):
    stale = rs.open(one_bad_chunk)
    rs.repair(one_bad_chunk)
    assert [check_episode(stale[position])[0] for position in (2, 3)] == [2, 3]
    with pytest.raises(rs.StaleStoreError, match="set aside"):
        stale[1]["obs"][:]


def test_a_repair_that_fails_at_any_step_can_be_run_again(tmp_path):
    start = write(tmp_path / "s", [[0], [1]])
    flip(start / "segments/0000000000-1/steps.arrow", 9)
    flip(start / "manifest.json", 40)
    tree = read_tree(start)
    for failing in itertools.count(0, 3 if SCALE == 1 else 1):
        path, steps = write_tree(tmp_path / "work", tree), itertools.count()

        def fail(kind, steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.EIO, "Input/output error")

        try:
            with intercepted(fail):
                rs.repair(path)
        except rs.StorageError:
            rs.repair(path)
        garbage.collect(path, 0)
        assert keys_of(rs.open(path)) == [1]
        saved = {file.read_bytes() for file in files_of(path / "damaged")}
        assert {tree["manifest.json"], *(f.read_bytes() for f in files_of(start / "segments/0000000000-1"))} <= saved
        shutil.rmtree(path)
        if next(steps) <= failing:
            break
    assert failing > 20


def test_with_both_manifests_damaged_nothing_is_touched(sound):
    for name in ("manifest.json", "manifest.copy.json"):
        flip(sound / name, 50)
    before = read_tree(sound)
    result = run("verify", sound, "--repair")
    assert result.exit_code == 1 and "cannot be repaired" in result.output
    with pytest.raises(rs.CorruptStoreError):
        rs.Writer(sound)
    assert read_tree(sound) == before


def test_the_commands_leave_other_folders_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments in (["verify"], ["verify", "--repair"], ["compact"]):
        assert "is not a store" in run(*arguments, tmp_path).output
        assert "There is no store" in run(*arguments, tmp_path / "absent").output
    assert read_tree(tmp_path) == {"notes.txt": b"mine"}


def test_verify_compares_with_the_source(tmp_path):
    (tmp_path / "src").mkdir()
    np.savez(tmp_path / "src/0.npz", obs=np.zeros((5, 3)), action=np.arange(5))
    assert run("convert", tmp_path / "src", tmp_path / "s", "--workers", 1).exit_code == 0
    assert run("verify", tmp_path / "s", "--source", tmp_path / "src").exit_code == 0
    np.savez(tmp_path / "src/0.npz", obs=np.ones((5, 3)), action=np.arange(5))
    result = run("verify", tmp_path / "s", "--source", tmp_path / "src")
    assert result.exit_code == 1 and "0.npz" in result.output


def test_damage_stops_neither_merging_nor_eviction(tmp_path):
    path = write(tmp_path / "s", [[0, 1]])
    flip(path / "segments/0000000000-1/episodes.arrow", 9)
    with rs.Writer(path) as writer, pytest.warns(rs.RolloutStoreWarning, match="episodes.arrow") as warned:
        for key in range(2, 40):
            add(writer, key)
            writer.commit()
    assert len(warned) == 1 and len(read_manifest(path).segments) < 30
    with pytest.warns(rs.RolloutStoreWarning, match="The commit succeeded"):
        write(path, [[40]], capacity=read_manifest(path).steps)  # would cut into the damaged segment
    write(path, [[41]], capacity=20)
    assert keys_of(rs.open(path)) == list(range(36, 42))
