"""JPEG and video columns in a store: kept bytes, lossy codecs, copies, and what stock tools see."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from camera_data import COUNT, VIDEOS, from_jpeg, jpeg_bytes, numbered, numbers_of, played, video_bytes

import rolloutstore as rs
from rolloutstore.format.codecs import cameras as frame_codecs
from rolloutstore.format.manifest import read_manifest
from rolloutstore.media import decoder, jpeg
from rolloutstore.media.demux import open_video
from rolloutstore.media.jpeg import JpegRows
from rolloutstore.store.snapshot import latest_snapshot

CUTS = [(0, 7), (7, 8), (8, 29), (29, 47), (47, 58), (58, COUNT)]


def jpeg_rows(numbers, **options):
    files = [jpeg_bytes(frame) for frame in numbered(numbers)]
    return JpegRows(len(files), files.__getitem__, **options)


def write(path, rows, cuts=CUTS, commit_after=(), **options):
    with rs.Writer(path, **options) as writer:
        for number, (start, stop) in enumerate(cuts):
            writer.add({"cam": rows.span(start, stop), "action": np.arange(start, stop)})
            if number in commit_after:
                writer.commit()
    return rs.open(path)


def codecs(store, name="cam"):
    return [entry.columns[name].codec for entry in read_manifest(store.path).segments]


def check(store, truth):
    """Each frame is the one of its action, read by episodes and at random."""
    for episode in store:
        assert np.array_equal(episode["cam"][:], truth[episode["action"][:]])
    for batch in rs.Loader(rs.Windows(store, 1), 5, output="numpy"):
        assert np.array_equal(batch["cam"], truth[batch["action"]])
    store.verify()


@pytest.fixture
def no_decoding(monkeypatch):
    def forbid():
        monkeypatch.setattr(decoder, "decode", None)
        monkeypatch.setattr(jpeg, "_decoded", None)

    forbid.undo = monkeypatch.undo
    return forbid


@pytest.mark.parametrize("name", [*VIDEOS, "jpeg"])
def test_a_frame_meets_its_action_through_save_merge_delete_and_compact(name, tmp_path, no_decoding):
    rows = jpeg_rows(range(COUNT)) if name == "jpeg" else open_video(video_bytes(name))
    truth = np.stack([from_jpeg(f) for f in rows.files(0, COUNT)]) if name == "jpeg" else played(video_bytes(name))
    assert numbers_of(truth) == list(range(COUNT))
    no_decoding()
    store = write(tmp_path / "s", rows, commit_after=(1, 3))
    subset = store[[4, 1, 3, 3]].save(tmp_path / "subset")
    merged = rs.merge([subset, store[2:]], tmp_path / "merged")
    rs.compact(rs.merge([store, store], tmp_path / "twice"), grace=0)
    no_decoding.undo()
    rs.compact(merged, grace=0)
    rs.compact(store.delete([0, 3]), grace=0)
    for path, firsts in [
        ("s", [7, 8, 47, 58]),
        ("subset", [47, 7, 29, 29]),
        ("merged", [47, 7, 29, 29, 8, 29, 47, 58]),
        ("twice", [0, 7, 8, 29, 47, 58] * 2),
    ]:
        copy = rs.open(tmp_path / path)
        assert [episode["action"][0] for episode in copy] == firsts
        assert set(codecs(copy)) <= {rows.codec, "parts" if name != "jpeg" else "jpeg"}
        check(copy, truth)


def test_stock_tools_get_the_sources_bytes_and_neighbours_share_their_lead_in(tmp_path):
    data, files = video_bytes("h264-one-key.mkv"), jpeg_rows(range(COUNT))
    (mp4,) = write(tmp_path / "video", open_video(data)).path.rglob("*.mp4")
    assert np.array_equal(played(mp4), played(data)) and mp4.stat().st_size < 1.2 * len(data)
    (table,) = write(tmp_path / "jpeg", files).path.rglob("frames.arrow")
    assert pa.ipc.open_file(table).read_all()["jpeg"].to_pylist() == files.files(0, COUNT)


def test_unlike_episodes_keep_each_its_own_bytes_and_unlike_segments_stay_apart(tmp_path):
    kinds = [open_video(video_bytes("av1.mp4")), open_video(video_bytes("h264.mp4")), jpeg_rows(range(COUNT))]
    pieces = [rows.span(start, start + 9) for start in (3, 40) for rows in kinds] + [numbered(range(9))]
    for path, is_committed in (("together", False), ("apart", True)):
        with rs.Writer(tmp_path / path) as writer:
            for rows in pieces:
                writer.add({"cam": rows})
                writer.commit() if is_committed else None
        assert len(list((tmp_path / path).rglob("*.mp4"))) == (4 if is_committed else 2)
        rs.open(tmp_path / path).delete(1)
        rs.compact(tmp_path / path, grace=0)
        store = rs.open(tmp_path / path).save(tmp_path / f"{path}-copy")
        assert is_committed or codecs(store) == ["parts"]
        assert not is_committed or [codec for codec in codecs(store) if codec in ("jpeg", "lz4")] == [
            "jpeg",
            "jpeg",
            "lz4",
        ]
        want = [rows[:] for rows in pieces[:1] + pieces[2:]]
        assert all(np.array_equal(episode["cam"][:], frames) for episode, frames in zip(store, want, strict=True))
        for batch in rs.Loader(rs.Windows(store, 3), 16, output="numpy"):
            places = zip(batch["_episode"], batch["_start"], strict=True)
            assert np.array_equal(batch["cam"], [pieces[id][start : start + 3] for id, start in places])
        store.verify()


@pytest.mark.parametrize(
    ("codec", "loose", "stored", "is_kept"),
    [
        ("auto", False, "jpeg", True),
        ("auto", True, "lz4", True),
        ("keep", True, "jpeg", True),
        ("jpeg", True, "jpeg", True),
        ("zstd", False, "zstd", True),
        ("jpeg:30", False, "jpeg", False),
        ("video", False, "video", False),
    ],
)
def test_what_each_name_does_to_jpeg(codec, loose, stored, is_kept, tmp_path):
    rows = jpeg_rows(range(9), is_loose=loose)
    store = write(tmp_path / "s", rows, [(0, 9)], codec=codec)
    assert codecs(store) == [stored] and np.array_equal(store[0]["cam"], rows[:]) == is_kept
    assert numbers_of(store[0]["cam"]) == list(range(9))


def test_naming_video_brings_keyframes_close_and_encodes_only_once(tmp_path):
    kept = write(tmp_path / "kept", open_video(video_bytes("h264-one-key.mkv")))
    close = kept.save(tmp_path / "close", codec="video")
    frames = np.concatenate([episode["cam"][:] for episode in close])
    assert numbers_of(frames) == list(range(COUNT))
    assert stored_rows(kept).frames_per_read > 30 and stored_rows(close).frames_per_read <= 2.5
    check(close[::-1].save(tmp_path / "again", codec="video"), frames)
    check(close.save(tmp_path / "lossless", codec="lz4"), frames)
    smaller = close.save(tmp_path / "smaller", codec="video:40")
    assert stored_rows(smaller).frame_bytes < stored_rows(close).frame_bytes
    resized = close.save(tmp_path / "resized", resize=(24, 40))
    assert codecs(resized) == ["lz4"] and numbers_of(resized[2]["cam"]) == list(range(8, 29))


def stored_rows(store):
    snapshot = latest_snapshot(store.path)
    entry, column = snapshot.entries[0], store.schema["cam"]
    return snapshot.segments[0].storage(entry, "cam", column).encoded(0, entry.rows(column))


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_a_lossy_name_by_itself_spares_depth_masks_and_grey(codec, tmp_path):
    rgb = numbered(range(4))
    columns = {"obs": {"top": rgb, "Depth": rgb, "seg_ids": rgb, "grey": rgb[..., 0]}, "mask": rgb, "f": rgb / 2}
    for path, choice, lossy in [
        ("a", codec, "obs/top"),
        ("b", {"obs": codec}, "obs/top"),
        ("c", {"obs/grey": codec}, "obs/grey"),
    ]:
        with rs.Writer(tmp_path / path, codec=choice) as writer:
            writer.add(columns)
        store = rs.open(tmp_path / path)
        assert [name for name in store.schema if codecs(store, name) == [codec]] == [lossy]
        assert numbers_of(store[0][lossy]) == [0, 1, 2, 3] and store[0][lossy].shape == (4, *store.schema[lossy].shape)
    for choice, words in [({"f": codec}, "uint8 frames"), (f"{codec}:0", "from 1 to"), (f"{codec}:high", "'high'")]:
        with pytest.raises(rs.ArgumentError, match=words), rs.Writer(tmp_path / "d", codec=choice) as writer:
            writer.add(columns)


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_recording_step_by_step_past_capacity_then_adding_columns(codec, tmp_path):
    with rs.Writer(tmp_path / "s", codec=codec, capacity=40) as writer:
        for first in range(0, 90, 5):
            with writer.episode() as episode:
                for number in range(first, first + 5):
                    episode.step(cam=numbered([number])[0], action=number)
            writer.commit()
    rs.compact(tmp_path / "s", grace=0)
    store = rs.open(tmp_path / "s").add_columns(lambda cam: {"again": cam}, inputs=["cam"], codec=codec, progress=False)
    assert codecs(store) == codecs(store, "again") == [codec]
    for name in ("cam", "again"):
        assert [number for episode in store for number in numbers_of(episode[name])] == list(range(50, 90))
    frames = np.concatenate([episode["cam"][:] for episode in store])
    assert np.allclose(store.stats("cam").mean.mean(), frames.mean())


def test_swapped_colours_stay_encoded(tmp_path):
    for rows in (jpeg_rows(range(COUNT)), open_video(video_bytes("av1.mp4"))):
        store = write(tmp_path / rows.codec, rows.swapped())[1:].save(tmp_path / f"{rows.codec}-copy")
        assert codecs(store) == [rows.codec]
        check(store, rows[:][..., ::-1])


@pytest.mark.parametrize("codec", ["jpeg", "video"])
def test_damage_never_reaches_a_decoder_and_spares_other_frames(codec, tmp_path, monkeypatch):
    store = write(tmp_path / "s", jpeg_rows(range(COUNT)), codec=codec)
    (file,) = store.path.rglob("frames.*")
    table = pa.ipc.open_file(file.with_name(frame_codecs.PACKETS)).read_all().to_pylist()
    data = bytearray(file.read_bytes())
    data[table[8]["offset"] + table[8]["size"] - 5] ^= 1
    file.write_bytes(data)
    store = rs.open(store.path)
    assert numbers_of(store[1]["cam"]) == [7]
    monkeypatch.setattr(decoder, "av_packet", None)
    monkeypatch.setattr(jpeg, "_decoded", None)
    for use in (lambda: store[2]["cam"][0], lambda: store.save(tmp_path / "copy")):
        with pytest.raises(rs.CorruptStoreError, match=f"{file.name}.*fails its checksum"):
            use()


def test_without_the_extra_a_store_opens_and_frames_name_the_command(tmp_path):
    store = write(tmp_path / "s", open_video(video_bytes("av1.mp4")))
    program = """
import sys
sys.modules["av"] = sys.modules["simplejpeg"] = None
import rolloutstore as rs
store = rs.open(sys.argv[1])
print(store[1]["action"][0])
for use in (lambda: store[1]["cam"][0], lambda: rs.Writer(sys.argv[1], codec="jpeg")):
    try:
        use()
    except rs.MissingExtraError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program, store.path], capture_output=True, text=True, check=True)
    assert printed.stdout.startswith("7") and printed.stdout.count("[video]") == 2
