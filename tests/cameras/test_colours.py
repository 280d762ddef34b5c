"""A video's colours follow its tags under every PyAV, by FFmpeg or by the kernel."""

import av
import numpy as np
import pytest

import rolloutstore as rs
from rolloutstore.media import colours
from rolloutstore.media.demux import open_video
from rolloutstore.media.player import PlayedVideo

# FFmpeg's number for each colour space, with the shares of red and blue in its luma.
SPACES = {2: (0.299, 0.114), 5: (0.299, 0.114), 6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
RGB = np.array([[200, 30, 60], [20, 220, 90], [40, 70, 210], [250, 250, 250], [5, 5, 5]])


def write_flat_frames(path, space, is_full, pixels="yuv420p", width=64, codec="libx264"):
    """A frame of each colour in RGB, by the standard's formula."""
    (red, blue), bits = SPACES[space], 10 if "10" in pixels else 8
    luma = RGB @ (red, 1 - red - blue, blue)
    chroma = np.stack([(RGB[:, 2] - luma) / (2 - 2 * blue), (RGB[:, 0] - luma) / (2 - 2 * red)], axis=1)
    luma, chroma = (luma, chroma) if is_full else (16 + luma * 219 / 255, chroma * 224 / 255)
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, 30, {"qp": "0"}, width=width, height=32, pix_fmt=pixels)
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 1 + is_full
        for values in np.rint(np.column_stack([luma, chroma + 128]) * 2 ** (bits - 8)):
            frame = av.VideoFrame(width, 32, pixels)
            frame.colorspace, frame.color_range = space, 1 + is_full
            for plane, value in zip(frame.planes, values, strict=True):
                np.frombuffer(plane, np.uint16 if bits > 8 else np.uint8)[:] = value
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p"])
def test_tags_are_followed(tmp_path, space, is_full, pixels):
    path = write_flat_frames(tmp_path / "video.mp4", space, is_full, pixels)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"cam": open_video(path)})
    frames = rs.open(tmp_path / "s")[0]["cam"][:]
    assert np.abs(frames - RGB[:, None, None]).max() <= 3
    assert np.array_equal(frames, open_video(path)[:]) and np.array_equal(frames, PlayedVideo(path)[:])


@pytest.mark.parametrize("width", [64, 65])
def test_colour_of_ten_bits_does_not_overflow(tmp_path, width):
    frames = PlayedVideo(write_flat_frames(tmp_path / "video.mkv", 1, False, "yuv420p10le", width, "ffv1"))[:]
    assert frames.dtype == np.uint16 and np.abs(frames / 257 - RGB[:, None, None]).max() <= 2


def test_an_ffmpeg_that_rounds_otherwise_is_left_to_convert(tmp_path, monkeypatch, request):
    """As on Arm."""
    own = colours.Reformatter.pixels
    monkeypatch.setattr(colours.Reformatter, "pixels", lambda *arguments: own(*arguments) | 1)
    colours._checked_matrix.cache_clear()
    request.addfinalizer(colours._checked_matrix.cache_clear)
    with rs.Writer(tmp_path / "s") as writer:
        writer.add({"cam": open_video(write_flat_frames(tmp_path / "video.mp4", 6, False))})
    windows = rs.Windows(rs.open(tmp_path / "s"))
    assert all((windows[:]["cam"] % 2).all() for _ in ("cold", "warm"))
