"""Frames are those that a player shows."""

import struct

import av
import h5py
import numpy as np
import pytest
from camera_data import ONE_THREAD
from robots.robot_data import actions, image_bytes, images, numbered, numbers_of, write_video

import rolloutstore as rs


def encode(path, frames, codec, pixels, given):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, given)))
        file.mux(stream.encode())


def played(path, pixels):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format=pixels, **ONE_THREAD) for frame in file.decode(video=0)])


@pytest.mark.parametrize(
    ("codec", "suffix", "pixels", "plain"),
    [
        ("png", "mov", "rgb24", "rgb24"),
        ("png", "mov", "rgba", "rgba"),
        ("qtrle", "mov", "rgb24", "rgb24"),
        ("ffv1", "mkv", "bgr0", "rgb24"),
        ("ffv1", "mkv", "gbrp16le", "rgb48le"),
        ("ffv1", "mkv", "gray16le", "gray16le"),
        ("huffyuv", "avi", "rgb24", "rgb24"),
        ("utvideo", "avi", "gbrp", "rgb24"),
        ("rawvideo", "avi", "bgr24", "rgb24"),
        ("msvideo1", "avi", "rgb555le", "rgb24"),
        ("mpeg2video", "mkv", "yuv420p", "rgb24"),
        ("libvpx", "webm", "yuv420p", "rgb24"),
        ("prores", "mov", "yuv422p10le", "rgb48le"),
        ("libx264", "mp4", "yuv420p10le", "rgb48le"),
    ],
)
def test_every_codec_gives_what_ffmpeg_decodes(src, convert, codec, suffix, pixels, plain):
    channels = {"rgba": (4,), "gray16le": ()}.get(plain, (3,))
    dtype = np.uint16 if plain.endswith("le") else np.uint8
    frames = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (15, 32, 48, *channels), dtype)
    frames[1:, :16] = frames[0, :16]  # so that codecs have something to carry from frame to frame
    encode(path := src / f"run.{suffix}", frames, codec, pixels, plain)
    np.testing.assert_array_equal(convert()[0]["obs"][:], played(path, plain), strict=True)


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), lambda frames: np.rot90(frames, -1, (1, 2))),
        ((0, -1, 1, 0), lambda frames: np.rot90(frames, 1, (1, 2))),
        ((-1, 0, 0, -1), lambda frames: np.rot90(frames, 2, (1, 2))),
        ((-1, 0, 0, 1), lambda frames: frames[:, :, ::-1]),
    ],
)
def test_a_video_is_turned_as_its_file_says(src, convert, matrix, shown):
    write_video(path := src / "run.mp4", range(5))
    stored, data = played(path, "rgb24"), bytearray(path.read_bytes())
    a, b, c, d = (number << 16 for number in matrix)
    start = data.find(b"tkhd") + 44
    data[start : start + 36] = struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30)
    path.write_bytes(data)
    np.testing.assert_array_equal(convert()[0]["obs"][:], shown(stored))


def test_each_track_of_a_video_is_a_camera(src, convert):
    with av.open(str(src / "run.mkv"), "w") as file:
        streams = [file.add_stream("ffv1", 30, width=64, height=64, pix_fmt="bgr0") for _ in range(2)]
        for number in range(5):
            for track, stream in enumerate(streams):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(numbered([number + 10 * track])[0], "rgb24")))
        for stream in streams:
            file.mux(stream.encode())
    store = convert()
    assert [numbers_of(store[0][name][:]) for name in store.schema] == [[0, 1, 2, 3, 4], [10, 11, 12, 13, 14]]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi"])
def test_a_cut_off_video_is_refused_or_skipped(src, convert, suffix):
    frames = np.random.default_rng(0).integers(0, 255, (30, 32, 48, 3), np.uint8)
    for number in range(2):
        encode(path := src / f"{number}.{suffix}", frames, "mpeg4", "yuv420p", "rgb24")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(rs.SourceError, match=path.name):
        convert()
    with pytest.warns(rs.RolloutStoreWarning, match="skipped"):
        assert len(convert(on_error="skip")) == 1


def test_a_corrupt_frame_whose_bytes_would_be_kept_is_found(src, convert):
    frames = images(range(9))
    frames[5] = frames[5][:-40]
    with h5py.File(src / "a.h5", "w") as file:
        file["action"], file["cam"] = actions(range(9)), np.array(frames)
    with pytest.raises(rs.SourceError, match=r"a\.h5"):
        convert()


@pytest.mark.parametrize("is_aloha", [False, True])
def test_frames_that_the_source_says_are_bgr_come_out_as_rgb(src, convert, is_aloha):
    blue = np.zeros((5, 32, 32, 3), np.uint8) + np.uint8([0, 0, 250])
    with h5py.File(src / "episode_0.hdf5", "w") as file:
        file["action"] = actions(range(5))
        if is_aloha:
            file["observations/images/top"] = np.array([image_bytes(frame) for frame in blue])
            file.attrs["compress"] = True
        else:
            file["observations/images/top"] = blue
            file["observations/images/top"].attrs["color_order"] = "BGR"
    assert convert()[0]["obs/images/top"][0][0, 0].argmax() == 0
    assert convert("as_stored", bgr=False)[0]["obs/images/top"][0][0, 0].argmax() == 2
