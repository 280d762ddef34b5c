"""Serving frames: resizing, threads, and other processes."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from camera_data import COUNT, numbered, numbers_of, played, video_bytes
from PIL import Image

import rolloutstore as rs
from rolloutstore.loading import prefetch
from rolloutstore.media.demux import open_video

LENGTH = 12


def pillow(frames, size):
    return np.stack([np.asarray(Image.fromarray(frame).resize(size[::-1], Image.BILINEAR)) for frame in frames])


@pytest.fixture
def mixed(tmp_path):
    """An episode in each codec, whose frames are numbered as the actions are. The last segment has two codecs."""
    for number, codec in enumerate(["lz4", "zstd", "keyframe", "jpeg", "video", "video"]):
        numbers = np.arange(LENGTH + 1) + 20 * number
        with rs.Writer(tmp_path / "s", codec={"cam": codec}) as writer:
            writer.add({"cam": numbered(numbers, 96, 160), "action": numbers[:-1]})
    rs.compact(tmp_path / "s", grace=0)
    return rs.open(tmp_path / "s").update(5, cam=numbered(numbers, 96, 160))


@pytest.mark.parametrize("size", [(48, 80), (24, 40), (50, 70), (120, 200)])
def test_resize_is_pillows_for_every_codec(mixed, size):
    fields = {"cam": rs.Field("cam", resize=size), "action": "action"}
    batch = rs.Windows(mixed, 3, stride=3, fields=fields)[:]
    for frames, actions, id, start in zip(*(batch[n] for n in ("cam", "action", "_episode", "_start")), strict=True):
        want = pillow(mixed[int(id)]["cam"][start : start + 3], size)
        assert numbers_of(frames) == actions.tolist()
        assert np.array_equal(frames, want)


def test_resize_comes_before_every_other_option(mixed):
    options = {"resize": 40, "channels_first": True, "scale": 1 / 255}
    fields = {
        "stack": rs.Field("cam", stack=2, fill=-1, **options),
        "half": rs.Field("cam", dtype="float16", every=2, rows=2, fill="edge", **options),
        "next": rs.Next("cam", **options),
    }
    small = rs.Windows(mixed, LENGTH, fields={"cam": rs.Field("cam", resize=40, rows=LENGTH + 1)})[:]["cam"]
    want = small.transpose(0, 1, 4, 2, 3) * np.float32(1 / 255)
    windows = pickle.loads(pickle.dumps(rs.Windows(mixed, 2, stride=LENGTH - 1, pad=True, fields=fields)))
    for batch in rs.Loader(windows, 5, output="numpy"):
        for row, (id, start) in enumerate(zip(batch["_episode"], batch["_start"], strict=True)):
            assert np.array_equal(batch["stack"][row, 1], want[id, start : start + 2])
            assert np.array_equal(batch["half"][row], want[id, [start, min(start + 2, LENGTH)]].astype(np.float16))
            assert np.array_equal(batch["next"][row, 0], want[id, start + 1])


def test_statistics_are_resized_with_the_frames(mixed):
    lossless = mixed[:3]
    fields = {"cam": rs.Field("cam", resize=(24, 40), normalize=lossless.stats("cam").to_range(0, 1))}
    frames = rs.Windows(lossless, 1, fields=fields)[:]["cam"][:, 0, 6]  # a line through the bars
    lit = pillow(np.concatenate([episode["cam"][:LENGTH] for episode in lossless]), (24, 40))[:, 6]
    assert np.allclose(frames[:, 1:22], (lit[:, 1:22] - 25) / 200, atol=0.01)


def test_resize_follows_compaction_serves_add_columns_and_refuses_what_is_no_picture(mixed):
    windows = rs.Windows(mixed[4:5], LENGTH, fields={"cam": rs.Field("cam", resize=(48, 80))})
    mixed.delete(5)
    rs.compact(mixed.path, grace=0)
    assert numbers_of(windows[0]["cam"]) == list(range(80, 80 + LENGTH))
    store = mixed.refresh().add_columns(
        lambda cam: {"small": cam}, inputs=[rs.Field("cam", resize=(24, 40))], progress=False
    )
    assert np.array_equal(store[3]["small"], pillow(store[3]["cam"], (24, 40)))
    with pytest.raises(rs.ArgumentError, match="resize is for pictures"):
        rs.Windows(store, 1, fields={"action": rs.Field("action", resize=8)})
    with pytest.raises(rs.ArgumentError, match="resize must be"):
        rs.Field("cam", resize=(0, 8))


@pytest.fixture
def kept(tmp_path):
    with rs.Writer(tmp_path / "kept") as writer:
        writer.add({name: open_video(video_bytes(file)) for name, file in {"a": "av1.mp4", "b": "h264.mp4"}.items()})
    return rs.Windows(rs.open(tmp_path / "kept"), 2)


def test_many_threads_share_decoders_and_split_small_batches(kept, monkeypatch):
    parts, submit = [], prefetch.Prefetcher._submit
    monkeypatch.setattr(prefetch.Prefetcher, "_submit", lambda self, fill: parts.append(fill) or submit(self, fill))
    truth = {"a": played(video_bytes("av1.mp4")), "b": played(video_bytes("h264.mp4"))}
    loader = rs.Loader(rs.Windows(rs.open(kept.store.path, frame_cache_bytes=0), 2), 23, threads=4, output="numpy")
    for batch in [batch for _ in range(3) for batch in loader]:
        assert all(np.array_equal(batch[n], truth[n][batch["_start"][:, None] + [0, 1]]) for n in truth)
    assert len(parts) == 3 * 3 * 4


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_decoders_survive_into_other_processes(kept, method):
    want = kept[:]
    kept[20]  # leaves a decoder partway
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for key in (21, slice(COUNT - 1)):
            got = pool.submit(kept.__getitem__, key).result(60)
            assert all(np.array_equal(got[name], want[name][key]) for name in "ab")
