"""Frames that show their own numbers, and video files of them in the shapes that recorders leave."""

import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import cache

import av
import numpy as np
from PIL import Image

from rolloutstore.store.store import snapshot_of

HEIGHT, WIDTH, BITS = 48, 80, 10
_B_FRAMES = "bframes=3:b-adapt=0:scenecut=0"
VIDEOS = {
    "h264.mp4": ("libx264", {"x264-params": f"keyint=25:{_B_FRAMES}"}),
    "h264-open-gop.mp4": ("libx264", {"x264-params": f"open-gop=1:keyint=12:{_B_FRAMES}"}),
    "h264-one-key.mkv": ("libx264", {"x264-params": f"keyint=250:{_B_FRAMES}"}),
    "h264-intra-refresh.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=12:bframes=0:scenecut=0"}),
    "h264.avi": ("libx264", {"x264-params": f"keyint=25:{_B_FRAMES}"}),
    "hevc-open-gop.mkv": ("libx265", {"x265-params": f"log-level=none:pools=none:keyint=12:{_B_FRAMES}"}),
    "hevc-radl.mp4": (
        "libx265",
        {"x265-params": f"log-level=none:pools=none:keyint=12:min-keyint=12:open-gop=0:radl=2:{_B_FRAMES}"},
    ),
    "av1.mp4": ("libsvtav1", {"g": "2", "preset": "12"}),
    "av1-far.webm": ("libsvtav1", {"g": "32", "preset": "12"}),
    "vp9.webm": ("libvpx-vp9", {"g": "25", "deadline": "realtime", "cpu-used": "8"}),
    "mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2", "qmax": "4"}),
    "mpeg4.mp4": ("mpeg4", {"g": "12", "qmax": "4"}),
    "mjpeg.avi": ("mjpeg", {}),
}
COUNT = 70
# PyAV's threads for converting would hang a worker that a later test forks. Older versions have none.
ONE_THREAD = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}


def numbered(numbers, height=HEIGHT, width=WIDTH):
    """Bars for the bits above, and a red field with a moving blue bar below."""
    frames = np.zeros((len(numbers), height, width, 3), np.uint8)
    frames[:, height // 2 :] = (180, 60, 40)
    for frame, number in zip(frames, numbers, strict=True):
        frame[: height // 2] = ((number >> (np.arange(width) * BITS // width)) & 1)[:, None] * 200 + 25
        frame[height // 2 :, number % width : number % width + 8] = (40, 90, 200)
    return frames


def numbers_of(frames):
    frames = np.asarray(frames)
    height, width = frames.shape[1:3]
    bars = frames[:, height // 4, (2 * np.arange(BITS) + 1) * width // (2 * BITS)].reshape(len(frames), BITS, -1)
    return ((bars.mean(-1) > 125) @ (1 << np.arange(BITS))).tolist()


@cache
def video_bytes(name, count=COUNT, first=0, start=3):
    """At 29.97 frames a second, and its first frame comes `start` frames late."""
    (encoder, options), file = VIDEOS[name], io.BytesIO()
    container = name.rpartition(".")[2].replace("mkv", "matroska")
    with av.open(file, "w", container) as video:
        stream = video.add_stream(encoder, Fraction(30000, 1001), options, height=HEIGHT, width=WIDTH)
        stream.pix_fmt, stream.thread_count = "yuvj420p" if encoder == "mjpeg" else "yuv420p", 1
        for number, pixels in enumerate(numbered(range(first, first + count))):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number + (0 if container == "avi" else start)
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return file.getvalue()


def played(source):
    """What PyAV gives from start to end."""
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as video:
        return np.stack([frame.to_ndarray(format="rgb24", **ONE_THREAD) for frame in video.decode(video=0)])


def jpeg_bytes(frame, **options):
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", **options)
    return file.getvalue()


def from_jpeg(data):
    return np.asarray(Image.open(io.BytesIO(data)))


class ByColumn:
    """Reads as the reader behind LeRobot's DataLoader does: on threads, and never in the parent.

    The store has two episodes of 20 steps.
    """

    def __init__(self, store):
        self.snapshot = snapshot_of(store)

    def __len__(self):
        return 40

    def __getitems__(self, frames):
        with ThreadPoolExecutor(2) as pool:
            parts = pool.map(
                lambda own: self.snapshot.column("cam").read(*np.divmod(own, 20)), np.array_split(frames, 2)
            )
            return list(zip(frames, np.concatenate(list(parts)), strict=True))
