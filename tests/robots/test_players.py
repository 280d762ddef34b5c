"""Frames are those that a player shows."""

import struct

import av
import numpy as np
import pytest
from robots.robot_data import write_video


def encode(path, frames, codec, pixels, given):
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, given)))
        file.mux(stream.encode())


def played(path, pixels):
    with av.open(str(path)) as file:
        return np.stack([frame.to_ndarray(format=pixels) for frame in file.decode(video=0)])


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
        ("libx265", "mp4", "yuv420p10le", "rgb48le"),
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
