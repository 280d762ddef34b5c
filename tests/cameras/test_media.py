"""Encoded frames by themselves, against PyAV playing the whole file and against Pillow."""

import io
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from camera_data import COUNT, ONE_THREAD, VIDEOS, from_jpeg, jpeg_bytes, numbered, numbers_of, played, video_bytes

from rolloutstore.media import decoder
from rolloutstore.media.demux import open_video
from rolloutstore.media.encode import encode_video
from rolloutstore.media.encoded import MediaError
from rolloutstore.media.jpeg import JpegRows
from rolloutstore.media.mp4 import Mp4Writer


def remuxed(data, change, **options):
    """`change` gets each packet and its number, and says whether it stays."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4", options) as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        for number, packet in enumerate(packet for packet in source.demux() if packet.size):
            if change(packet, number):
                packet.stream = stream
                target.mux(packet)
    return file.getvalue()


@pytest.fixture
def fed(monkeypatch):
    """The packets that decoders are given."""
    numbers, make = [], decoder.av_packet
    monkeypatch.setattr(decoder, "av_packet", lambda data, number: numbers.append(number) or make(data, number))
    return numbers


@pytest.mark.parametrize("name", VIDEOS)
def test_any_frames_of_a_video_are_those_that_a_player_shows(name, tmp_path):
    (tmp_path / name).write_bytes(video_bytes(name))
    rows, truth, rng = open_video(tmp_path / name), played(video_bytes(name)), np.random.default_rng(0)
    assert rows.shape == truth.shape and numbers_of(truth) == list(range(COUNT))
    assert np.allclose(np.diff(rows.times), 1001 / 30000, atol=0.001)
    assert np.array_equal(rows[:], truth)
    for start in rng.permutation(COUNT):
        stop = start + rng.choice([1, 2, 9])
        assert np.array_equal(rows.span(start, stop)[:], truth[start:stop])
    assert np.array_equal(np.concatenate([rows[at : at + 3] for at in range(0, COUNT, 3)]), truth)
    assert np.array_equal(rows[::-7], truth[::-7])


@pytest.mark.parametrize("name", VIDEOS)
def test_clips_copied_to_mp4_play_at_the_frames_reported(name, tmp_path):
    rows, truth = open_video(video_bytes(name)), played(video_bytes(name))
    files, placed = [Mp4Writer(tmp_path / "0.mp4", 29.97)], []
    for start, stop in [(3, 10), (10, 11), (11, 30), (50, 70), (26, 27), (0, 5), (37, 49), (12, 14)]:
        if not files[-1].fits(rows.span(start, stop)):
            files.append(Mp4Writer(tmp_path / f"{len(files)}.mp4", 29.97))
        placed.append((len(files) - 1, files[-1].append(rows.span(start, stop)), truth[start:stop]))
    assert len(files) == 1 or "open-gop" in name or name == "mpeg4.avi"
    for number, file in enumerate(files):
        file.finish()
        with av.open(str(tmp_path / f"{number}.mp4")) as video:
            shown = {frame.pts * frame.time_base * Fraction(2997, 100): frame for frame in video.decode()}
        for _, first, frames in (place for place in placed if place[0] == number):
            got = [shown[first + k].to_ndarray(format="rgb24", **ONE_THREAD) for k in range(len(frames))]
            assert np.array_equal(got, frames)
    assert not list(tmp_path.glob("*.packets"))


def test_reading_in_order_decodes_each_packet_once_also_for_two_cameras(fed):
    others = [open_video(video_bytes("av1-far.webm")) for _ in range(8)]
    assert [numbers_of(rows[20:21]) for rows in others] == [[20]] * 8  # whose decoders now wait there
    fed.clear()
    cameras = [open_video(video_bytes("h264-one-key.mkv", first=first)) for first in (0, 100)]
    for at in range(0, COUNT, 5):
        assert [numbers_of(rows[at : at + 5])[0] for rows in cameras] == [at, 100 + at]
    assert len(fed) < 2 * (COUNT + 35)  # the first few reads start again, which is cheaper near a keyframe


def test_times_that_hide_the_b_frames_do_not_reorder_them():
    def without_times(packet, number):
        packet.pts = packet.dts = number * 1001
        return True

    rows = open_video(remuxed(video_bytes("h264.mp4"), without_times))
    assert [numbers_of(rows[at : at + 1])[0] for at in range(COUNT)] == list(range(COUNT))


def test_frames_that_a_cut_hides_or_breaks_are_not_counted():
    def earlier(packet, number):
        packet.pts, packet.dts = packet.pts - 7 * 1001, packet.dts - 7 * 1001
        return True

    hidden = remuxed(video_bytes("h264.mp4", start=0), earlier)
    assert numbers_of(open_video(hidden)[:]) == numbers_of(played(hidden)) == list(range(7, COUNT))
    cut = remuxed(video_bytes("h264-open-gop.mp4"), lambda packet, number: number >= 9)
    assert numbers_of(open_video(cut)[:]) == numbers_of(played(cut)) == list(range(12, COUNT))


def test_what_is_no_whole_video_is_refused():
    whole = remuxed(video_bytes("h264.mp4"), lambda packet, number: True, movflags="frag_keyframe+empty_moov")
    for data in (b"", b"version https://git-lfs", video_bytes("h264.mp4")[:-900], whole[: len(whole) // 2]):
        with pytest.raises(MediaError, match=r"no whole|cut off"):
            open_video(data)


@pytest.mark.parametrize("name", ["h264.mp4", "av1.mp4"])
def test_a_packet_that_was_damaged_at_its_source_is_an_error_and_no_other_frame(name):
    data = video_bytes(name)
    sound = open_video(data)
    packet = sound.track.read(int(sound.packets[50]))
    assert data.count(packet) == 1
    rows = open_video(data.replace(packet, packet[:12] + b"\xff" * (len(packet) - 12)))
    assert numbers_of(rows[49:50]) == [49]
    with pytest.raises(MediaError):
        rows[50:51]
    assert numbers_of(rows[10:14]) == [10, 11, 12, 13]


def test_idle_decoders_are_bounded():
    for width in range(16, 16 + 2 * (decoder.MAX_IDLE + 4), 2):
        assert encode_video([numbered([1], 16, width)])[:].shape == (1, 16, width, 3)
    assert len(decoder._idle) == decoder.MAX_IDLE


@pytest.mark.parametrize("shape", [(48, 80, 3), (47, 81, 3), (47, 80), (48, 80, 1)])
def test_encoded_video_has_the_frames_shape_and_colours(shape):
    frames = numbered(range(7), *shape[:2])
    frames = frames if shape[2:] == (3,) else frames[..., 0].reshape(7, *shape)
    rows = encode_video([frames[:3], frames[3:]])
    assert rows.shape == frames.shape and rows.frames_per_read < 3
    assert np.abs(rows[:].astype(int) - frames).mean() < 3


def test_jpeg_is_what_pillow_reads_without_its_padding():
    files = [jpeg_bytes(frame, progressive=number % 2) for number, frame in enumerate(numbered(range(70)))]
    rows = JpegRows(70, lambda row: files[row] + bytes(9))
    assert np.array_equal(rows[:], [from_jpeg(data) for data in files])
    assert rows.span(2, 9).span(1, 3).files(0, 2) == files[3:5]
    assert np.array_equal(rows.swapped()[:5], rows[:5][..., ::-1])


def test_jpeg_with_stray_bytes_reads_and_a_broken_or_unlike_one_is_named():
    frame = numbered([5])[0]
    good = jpeg_bytes(frame)

    def with_second(data):
        return JpegRows(2, [good, data].__getitem__)

    assert np.array_equal(with_second(good[:-2] + b"\1" * 30 + good[-2:])[1:][0], from_jpeg(good))
    for data, words in [
        (good[:-60], "cut off"),
        (good[:-60] + good[-2:], "cannot be decoded"),
        (b"\x89PNG" + good, "no readable JPEG"),
        (b"", "no readable JPEG"),
        (jpeg_bytes(frame[:32]), r"shape \(32, 80, 3\)"),
    ]:
        with pytest.raises(MediaError, match=f"frame 1 .*{words}"):
            with_second(data)[:]


def with_header(data, change):
    """The same packets under `change(header)`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0], opaque=True)
        stream.codec_context.extradata = change(stream.codec_context.extradata)
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def test_b_frames_that_the_header_does_not_announce():
    def without_vui(header):
        """As some cameras write it. In this header, the flag for that last part is bit 62."""
        size = int.from_bytes(header[6:8], "big")
        bits = "".join(f"{byte:08b}" for byte in header[8 : 8 + size])[:62] + "01"
        short = int(bits.ljust(-(-len(bits) // 8) * 8, "0"), 2).to_bytes(-(-len(bits) // 8), "big")
        return header[:6] + len(short).to_bytes(2, "big") + short + header[8 + size :]

    rows = open_video(with_header(video_bytes("h264.mp4"), without_vui))
    for start in range(0, COUNT - 6, 9):
        decoder._idle.clear()
        assert numbers_of(rows[start : start + 6]) == list(range(start, start + 6))


def test_a_video_whose_header_changes_is_refused_when_it_is_opened():
    # An H.264 keyframe, and then one of other settings. PyAV 15 cannot write such a file.
    with pytest.raises(MediaError, match="settings change"):
        open_video(Path(__file__).parents[1] / "data/two-headers.mp4")
