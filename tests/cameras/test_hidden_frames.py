"""Episodes that are cut from one video share frames with their neighbours, until those are deleted."""

import json

import numpy as np
import pyarrow as pa
import pytest
from camera_data import ONE_THREAD

import rolloutstore as rs

av = pytest.importorskip("av")

STEPS, EPISODES = 50, 4
ENCODERS = {
    "h264": ("libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0"}),
    "h264 open": ("libx264", {"x264-params": "keyint=12:scenecut=0:b-adapt=0:open-gop=1"}),
    "h264 one keyframe": ("libx264", {"x264-params": "keyint=250:scenecut=0"}),
    "hevc open": ("libx265", {"x265-params": "keyint=12:min-keyint=12:b-adapt=0:scenecut=0:log-level=none:pools=none"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2", "sc_threshold": "1000000000"}),
    "vp9": ("libvpx-vp9", {"g": "12", "deadline": "realtime"}),
}


def number_of(frame):
    return int(frame[16, :, 1].argmax())


@pytest.fixture(params=ENCODERS)
def store(request, tmp_path):
    """Frame n has a white bar at column n."""
    (tmp_path / "source").mkdir()
    codec, options = ENCODERS[request.param]
    with av.open(str(tmp_path / "source/a.mp4"), "w") as file:
        stream = file.add_stream(codec, rate=30, options=options)
        stream.height, stream.width, stream.pix_fmt = 32, 208, "yuv420p"
        for number in range(STEPS * EPISODES):
            frame = np.zeros((32, 208, 3), np.uint8)
            frame[:, number] = 255
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode(None))
    steps = np.arange(STEPS * EPISODES)
    np.savez(tmp_path / "source/a.npz", action=np.ones((len(steps), 2), "f4"), done=steps % STEPS == STEPS - 1)
    return rs.convert(tmp_path / "source", tmp_path / "s", progress=False, workers=1, boundaries="done")


def shown(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24", **ONE_THREAD) for frame in video.decode()]


def numbers_in_files(store):
    return {number_of(frame) for path in store.path.rglob("*.mp4") for frame in shown(path)}


def read_with_stock_libraries(folder):
    if folder.suffix == ".parts":
        listing = json.loads((folder / "parts.json").read_text())
        parts = [iter(read_with_stock_libraries((folder / part["file"]).parent)) for part in listing["parts"]]
        return [next(parts[part]) for part, count in listing["runs"] for _ in range(count)]
    packets, rows = (pa.ipc.open_file(folder / name).read_all() for name in ("packets.arrow", "rows.arrow"))
    frames = shown(folder / "frames.mp4")
    return [frames[position] for position in packets["position"].take(rows["packet"]).to_pylist()]


def assert_holds(store, frames, ids):
    store.verify()
    np.testing.assert_array_equal([episode["obs"][:] for episode in store], frames[ids])
    folders = sorted(path for path in store.path.glob("segments/*/obs*") if path.is_dir())
    stock = [frame for folder in folders for frame in read_with_stock_libraries(folder)]
    np.testing.assert_array_equal(stock, np.concatenate(frames[ids]))


def numbers_of(ids):
    return {STEPS * id + step for id in ids for step in range(STEPS)}


@pytest.mark.parametrize("kept", [[1, 3], [0, 2, 3]])
def test_no_frame_of_a_deleted_episode_stays(store, tmp_path, kept):
    frames = np.array([episode["obs"][:] for episode in store])
    store = store.delete(set(range(EPISODES)) - set(kept))
    for result in (store.save(tmp_path / "copy"), rs.compact(store, grace=0)):
        assert_holds(result, frames, kept)
        assert numbers_in_files(result) == numbers_of(kept)
    files = sorted(store.path.rglob("*.mp4"))
    assert sorted(rs.compact(store.path, grace=0).path.rglob("*.mp4")) == files


def test_a_view_is_copied_as_it_is_until_the_copy_is_compacted(store, tmp_path):
    frames = np.array([episode["obs"][:] for episode in store])
    copy = store[[1, 3]].save(tmp_path / "copy")
    assert_holds(copy, frames, [1, 3])
    assert numbers_in_files(rs.compact(copy, grace=0)) == numbers_of([1, 3])


def test_an_update_leaves_none_of_the_old_frames(store):
    frames = np.array([episode["obs"][:] for episode in store])
    frames[1] = 0
    store = rs.compact(store.update(1, obs=frames[1]), grace=0)
    np.testing.assert_array_equal([episode["obs"][:] for episode in store], frames)
    assert numbers_in_files(store) == numbers_of([0, 2, 3])


def test_a_reordered_copy_loses_the_frames_of_a_former_neighbour(store, tmp_path):
    copy = store[[3, 2, 0, 1]].save(tmp_path / "copy")
    assert numbers_in_files(rs.compact(copy.delete(3), grace=0)) == numbers_of([0, 2, 3])


def test_a_copy_with_new_ids_loses_the_frames_from_outside_it_when_it_is_compacted(store, tmp_path):
    frames = np.array([episode["obs"][:] for episode in store])
    for copy, ids in [
        (store[[3, 1]].save(tmp_path / "shuffled"), [3, 1]),
        (store[1:3].save(tmp_path / "renumbered", keep_ids=False), [1, 2]),
        (rs.merge([store[:1], store[2:]], tmp_path / "merged"), [0, 2, 3]),
        (rs.merge([store[:1], store[2:], store[1:2]], tmp_path / "complete").delete(3), [0, 2, 3]),
    ]:
        compacted = rs.compact(copy, grace=0)
        assert_holds(compacted, frames, ids)
        assert numbers_in_files(compacted) == numbers_of(ids)
