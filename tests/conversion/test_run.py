"""Workers, resuming, appending, skipping, and comparing a store with its source."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
from conversion.sources import (
    assert_holds,
    content,
    convert,
    convert_listing,
    joined,
    make_episodes,
    refusal,
    save_npzs,
    save_pickle,
    segment_bytes,
    with_flag,
)

import rolloutstore as rs
from rolloutstore.format.disk import storage_errors
from rolloutstore.ingest.compare import compare_with_source
from rolloutstore.writing.new_segment import SegmentBuilder

EPISODES = with_flag(make_episodes((9, 14, 11, 5, 20, 8, 12, 7, 10)))
pytestmark = pytest.mark.usefixtures("small_segments")


@pytest.fixture
def mixed(src):
    """Three files of one episode, and one of six that spans several segments."""
    save_npzs(src, EPISODES[:3])
    np.savez_compressed(src / "episode_10.npz", **joined(EPISODES[3:]))
    return src


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_store_is_the_same_for_any_workers_and_the_source_is_untouched(mixed):
    before = content(mixed)
    alone = convert(mixed)
    assert_holds(alone, EPISODES)
    assert len(list((alone.path / "segments").iterdir())) > 4
    with ThreadPoolExecutor(3) as threads:
        assert segment_bytes(convert(mixed, executor=threads)) == segment_bytes(alone)
    assert segment_bytes(convert(mixed, workers=3)) == segment_bytes(alone)
    assert content(mixed) == before


@pytest.mark.parametrize("segments", [1, 4])
def test_a_full_disk_resumes_to_the_same_store(mixed, out, monkeypatch, segments):
    finish, calls = SegmentBuilder.finish, iter(range(99))

    def fill_up(builder):
        with storage_errors("write"):
            if next(calls) == segments:
                raise OSError(errno.ENOSPC, "No space left on device")
        return finish(builder)

    monkeypatch.setattr(SegmentBuilder, "finish", fill_up)
    refusal(mixed, "No space left", error=rs.StorageError, dst=out)
    with pytest.warns(rs.RolloutStoreWarning, match="unfinished"):
        part = rs.open(out)
    assert 0 < len(part) < len(EPISODES)
    assert_holds(part, EPISODES[: len(part)])
    assert segment_bytes(convert(mixed, out)) == segment_bytes(convert(mixed))


KILLED_AT_A_COMMIT = """
import itertools, os, signal, sys
import rolloutstore as rs, rolloutstore.ingest.plan as plan
plan.SEGMENT_BYTES, commits, replace = 700, itertools.count(), os.replace
def dying(old, new):
    if str(new).endswith("manifest.json") and next(commits) == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(old, new)
os.replace = dying
rs.convert(*sys.argv[1:], workers=2)
"""


def test_a_killed_run_leaves_no_worker_and_resumes(mixed, out):
    # The pipe closes only when every worker has gone too.
    killed = subprocess.run([sys.executable, "-c", KILLED_AT_A_COMMIT, mixed, out], capture_output=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    store = convert(mixed, out)
    store.verify()
    assert segment_bytes(store) == segment_bytes(convert(mixed))


@pytest.mark.skipif(sys.platform != "linux", reason="workers are processes only on Linux")
def test_a_worker_that_dies_gives_a_clear_error_and_the_run_resumes(mixed, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SegmentBuilder, "finish", lambda builder: os._exit(1))
        refusal(mixed, "worker process died", error=rs.StorageError, dst=out, workers=2)
    assert_holds(convert(mixed, out, workers=2), EPISODES)


def test_a_conversion_without_a_recipe_opens_and_says_that_it_cannot_go_on(tmp_path):
    """The archive has the source `runs`, as `mixed` writes it, and the store of a run that stopped midway."""
    shutil.unpack_archive(Path(__file__).with_name("begun_by_version_1.zip"), tmp_path)
    before = content(tmp_path / "store")
    refusal(tmp_path / "runs", "new store", error=rs.UnsupportedFormatError, dst=tmp_path / "store")
    assert content(tmp_path / "store") == before
    with pytest.warns(rs.RolloutStoreWarning, match="unfinished"):
        part = rs.open(tmp_path / "store")
    assert len(part) > 3
    assert_holds(part, EPISODES[: len(part)])


def test_a_grown_source_appends_only_what_is_new(src, out):
    first = convert(save_npzs(src, EPISODES[:3], first=5), out)
    before = segment_bytes(first)
    manifest = (out / "manifest.json").read_bytes()
    assert len(convert(src, out)) == 3 and (out / "manifest.json").read_bytes() == manifest
    store = convert(save_npzs(src, EPISODES[3:5]), out)
    assert_holds(store, EPISODES[:5])
    assert segment_bytes(store)[: len(before)] == before
    assert "5 episodes" in compare_with_source(out, src)


def test_a_copied_source_and_deleted_originals_still_append(src, tmp_path, out):
    convert(save_npzs(src, EPISODES[:2]), out)
    copy = shutil.copytree(src, tmp_path / "copy", copy_function=shutil.copyfile)
    assert_holds(convert(save_npzs(copy, EPISODES[2:3], first=2), out), EPISODES[:3])
    shutil.rmtree(copy)
    assert_holds(convert(save_npzs(copy, EPISODES[3:4], first=3), out), EPISODES[:4])


def test_a_file_that_gained_episodes_appends_them(src, out):
    for first, stop in ((0, 2), (2, 4)):
        with h5py.File(src / "a.h5", "a") as file:
            for number in range(first, stop):
                file.create_group(f"episode_{number}").update(EPISODES[number])
        assert_holds(convert(src, out), EPISODES[:stop])


def test_a_store_is_never_mixed_with_something_else(src, tmp_path, out):
    convert(save_npzs(src, EPISODES[:2]), out)
    before = content(out)
    refusal(src, "other options", "min_length", error=rs.PathExistsError, dst=out, min_length=2)
    for first in (0, 7):
        other = save_npzs(tmp_path / f"other{first}", EPISODES[2:4], first)
        refusal(other, "new destination", error=rs.PathExistsError, dst=out)
    refusal(save_npzs(src, [{**EPISODES[2], "obs": np.ones((11, 5))}], 2), "episode_2.npz", "shape", dst=out)
    refusal(save_npzs(src, EPISODES[3:4]), "episode_0.npz", "changed", dst=out)
    assert content(out) == before


def test_bad_paths(src, tmp_path, out):
    refusal(src / "nowhere", "nowhere", error=rs.PathNotFoundError)
    (src / "notes.txt").write_text("hello")
    refusal(src, "nothing to convert", "notes.txt")
    refusal(src / "notes.txt", "no array", "--read")
    refusal(save_npzs(src, EPISODES), "not a store", error=rs.PathExistsError, dst=src)
    with rs.Writer(out) as writer:
        writer.add(EPISODES[0])
    refusal(src, "no conversion made", error=rs.PathExistsError, dst=out)
    refusal(out, "store already")


def test_stores_links_and_bystanders_in_the_source_add_no_episodes(src):
    save_npzs(src / "run_1", EPISODES[:2])
    (src / "latest").symlink_to(src / "run_1")
    (src / "run_1/up").symlink_to(src)
    (src / "metrics.jsonl").write_text('{"step": 1, "reward": 3}\n{"step": 2, "reward": 4}\n')
    (src / "config.json").write_text("{broken")
    np.savez(src / "weights.npz", layer=np.ones((4, 4)))
    for name in ("first", "second"):
        assert_holds(convert_listing(src, "weights.npz", dst=src / name), EPISODES[:2])
    assert_holds(convert(src, src / "first"), EPISODES[:2])
    listed = " ".join(convert(src, dry_run=True).left_out)
    assert all(name in listed for name in ("latest", "metrics.jsonl", "config.json", "weights.npz", "second"))


def test_skipped_files_are_listed_and_converted_once_repaired(src, out, capsys):
    save_npzs(src, EPISODES[:4])
    (src / "episode_0.npz").write_bytes(b"")
    np.savez(src / "episode_2.npz", **{**EPISODES[2], "reward": np.full(11, 1e9)})
    options = {"dtypes": {"reward": "float16"}, "progress": True}
    store = convert(src, out, on_error="skip", **options)
    assert store.episodes["source"].to_pylist() == ["episode_1.npz", "episode_3.npz"]
    skipped = capsys.readouterr().out.rpartition("Skipped:")[2]
    assert "episode_0.npz: the file is empty" in skipped and "episode_2.npz: 'reward' holds" in skipped
    with pytest.raises(rs.SourceError, match=r"episode_0\.npz"):
        compare_with_source(out, src)
    save_npzs(src, EPISODES[:4])
    assert_holds(convert(src, out, **options), [{"obs": EPISODES[i]["obs"]} for i in (1, 3, 0, 2)])
    assert "cannot be undone" in compare_with_source(out, src)


def test_skipping_everything_is_an_error(src, out):
    (src / "a.npz").write_bytes(b"PK")
    refusal(src, "a.npz", "nothing is left", on_error="skip", dst=out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda e: e.update(obs=e["obs"] * np.where(np.arange(14) == 6, -1, 1).astype("f4")[:, None]), "row 6"),
        (lambda e: e.update(zero=-e["zero"]), "'zero' differs"),
        (lambda e: e.update(seed=2), "'seed' differs"),
        (lambda e: e.update(extra=np.ones(14)), "'extra'"),
        (lambda e: e.clear(), "the source does not"),
    ],
)
def test_comparing_finds_any_difference(src, out, change, words):
    episodes = [{**e, "zero": e["reward"] * 0, "seed": 1, "gap": np.float32("nan")} for e in EPISODES[:3]]
    convert(save_npzs(src, episodes), out)
    equal, unproven = compare_with_source(out, src).split("\n")
    assert equal == "All 3 episodes and 34 steps equal the source bit for bit." and "cannot prove" in unproven
    status = (src / "episode_1.npz").stat()
    change(episodes[1])
    save_npzs(src, episodes)
    os.utime(src / "episode_1.npz", ns=(status.st_atime_ns, status.st_mtime_ns))
    if not episodes[1]:
        (src / "episode_1.npz").unlink()
    with pytest.raises(rs.SourceError, match=rf"episode_1\.npz.*{words}"):
        compare_with_source(out, src)


def test_comparing_tells_what_the_store_lacks(src, out):
    convert(save_npzs(src, EPISODES[:2]), out, drop="action")
    (src / "notes.txt").write_text("keep me")
    line = compare_with_source(out, src)
    assert "'action'" in line and "notes.txt" in line
    with pytest.raises(rs.SourceError, match=r"episode_2\.npz: it is not in the store"):
        compare_with_source(out, save_npzs(src, EPISODES[2:3], 2))


@pytest.mark.parametrize("codec", ["jpeg", "jpeg:1", "video", "video:51"])
def test_frames_with_a_lossy_codec_resume_and_are_compared_with_their_source(src, out, monkeypatch, codec):
    def save(frames):
        np.savez(src / "all.npz", obs=frames, action=np.arange(24.0), done=np.arange(24) % 4 == 3)

    def fill_up(builder):
        if next(calls) == 2:
            raise rs.StorageError("The disk is full.")
        return finish(builder)

    frames = np.random.default_rng(0).integers(0, 100, (24, 32, 32, 3), np.uint8)
    save(frames)
    finish, calls = SegmentBuilder.finish, iter(range(99))
    monkeypatch.setattr("rolloutstore.ingest.plan.SEGMENT_BYTES", 700)
    monkeypatch.setattr(SegmentBuilder, "finish", fill_up)
    with pytest.raises(rs.StorageError):
        rs.convert(src, out, codec=codec, progress=False, workers=1)
    os.utime(src / "all.npz", (0, 0))  # as a copy of the source would be
    store = rs.convert(src, out, codec=codec, progress=False, workers=1)
    assert np.concatenate([episode["action"][:] for episode in store]).tolist() == list(range(24))
    assert "except for 'obs': with a lossy codec" in compare_with_source(out, src)
    frames[6] += 100
    save(frames)
    with pytest.raises(rs.SourceError, match="'obs' differs from episode 1 of the store at row 2"):
        compare_with_source(out, src)


def test_a_file_with_one_episode_gains_a_second(src, out):
    np.savez(src / "a.npz", **joined(with_flag(EPISODES[:1])))
    convert(src, out)
    np.savez(src / "a.npz", **joined(with_flag(EPISODES[:2])))
    assert_holds(convert(src, out), EPISODES[:2])


def test_new_files_follow_a_drop_and_a_rename_to_the_same_name(src, out):
    shaped = [episode | {"shaped": episode["reward"] + 7} for episode in EPISODES[:3]]
    convert(save_npzs(src, shaped[:2]), out).drop_columns("reward").rename_columns({"shaped": "reward"})
    assert_holds(
        convert(save_npzs(src, shaped[2:], first=2), out), [{"reward": episode["shaped"]} for episode in shaped]
    )


def test_skipping_an_episode_that_cannot_be_stored_can_be_repeated(src, out):
    save_npzs(src, EPISODES[:2])
    save_pickle(src / "episode_2.pkl", EPISODES[2] | {"obs": [np.ones(n + 1) for n in range(len(EPISODES[2]["obs"]))]})
    for _ in range(2):
        with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
            assert_holds(convert(src, out, on_error="skip"), EPISODES[:2])


USES_PYAV = """
import sys, threading
import av, numpy as np, rolloutstore as rs

def pixels():
    return av.VideoFrame.from_ndarray(np.zeros((96, 64), np.uint8), "yuv420p").to_ndarray(format="rgb24")

def read(path):
    yield {"obs": np.stack([pixels()] * 4), "action": np.arange(4)}

has_begun = threading.Event()
threading.Thread(target=lambda: (pixels(), has_begun.set(), threading.Event().wait()), daemon=True).start()
pixels(), has_begun.wait()
print(len(rs.convert(sys.argv[1], sys.argv[1] + ".rollouts", read=read, workers=2, progress=False)))
"""


def test_workers_run_in_a_program_that_has_used_pyav(src):
    for number in range(40):
        (src / f"{number}.take").write_text("x")
    done = subprocess.run([sys.executable, "-c", USES_PYAV, src], stdout=subprocess.PIPE, text=True, timeout=120)
    assert done.stdout == "40\n"


def test_a_later_run_stores_or_refuses_what_was_empty_before(src, out):
    convert(save_npzs(src, [EPISODES[0] | {"goal": np.zeros(0), "touch": np.zeros(0)}]), out)
    store = convert(save_npzs(src, [EPISODES[1] | {"goal": np.ones(3), "touch": np.zeros(0)}], 1), out)
    assert store[1].meta["goal"].tolist() == [1, 1, 1] and "bit for bit" in compare_with_source(out, src)
    refusal(save_npzs(src, [EPISODES[2] | {"touch": EPISODES[2]["obs"]}], 2), "it has 'touch'", dst=out)


def test_a_later_run_does_not_round_a_column_that_some_episodes_lack(src, out):
    convert(save_npzs(src, [EPISODES[0] | {"infos/x": np.ones(9, "f4")}, EPISODES[1]]), out)
    refusal(save_npzs(src, [EPISODES[2] | {"infos/x": 1e9 + np.arange(11.0)}], 2), "the dtype changes", dst=out)


def test_an_episode_that_was_too_short_is_added_once_it_has_grown(src, out):
    begun = {name: rows[:3] for name, rows in EPISODES[1].items()}
    assert len(convert(save_npzs(src, [EPISODES[0], begun]), out, min_length=5)) == 1
    assert_holds(convert(save_npzs(src, EPISODES[1:2], 1), out), EPISODES[:2])
    assert_holds(convert(src, out), EPISODES[:2])
