"""Recordings whose samples hold their own numbers, and the steps that they should give, found by brute force."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

import rolloutstore as rs

EPOCH = 1_790_000_000
JOINTS, COMMANDS, FORCE = 10_000, 50_000, 100_000  # what sample 0 of each holds
SHAPE = (16, 80, 3)


def frame(number):
    image = np.full(SHAPE, (200, 40, 40), np.uint8)
    image[:8] = np.repeat((number >> np.arange(10) & 1) * 255, 8)[:, None]
    return image


def frames(count):
    return np.stack([frame(number) for number in range(count)])


def numbers_in(pictures):
    assert (pictures[:, 14, :, 0] > 150).all() and (pictures[:, 14, :, 2] < 90).all()
    return ((pictures[:, 3, 4::8, 1] > 127) << np.arange(10)).sum(-1)


def encoded(pixels, kind="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, quality=95)
    return file.getvalue()


def write_video(path, ticks, rate=30):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=rate, width=SHAPE[1], height=SHAPE[0], pix_fmt="yuv420p")
        for number, tick in enumerate(ticks):
            picture = av.VideoFrame.from_ndarray(frame(number), format="rgb24")
            picture.pts, picture.time_base = int(tick), Fraction(1, rate)
            file.mux(stream.encode(picture))
        file.mux(stream.encode())


def write_log(path, columns, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = zip(*(np.asarray(values).tolist() for values in columns.values()), strict=True)
    lines = [columns] * any(map(str.strip, columns)) + list(rows)
    path.write_text("".join(separator.join(map(str, line)) + "\n" for line in lines))


def ticks(rate, seconds, start=0.0, jitter=0.0, dropped=()):
    count = int(rate * seconds)
    noise = np.random.default_rng(count).uniform(-jitter, jitter, count)
    return np.delete(start + np.arange(count) / rate + noise, list(dropped))


def usual_times(seconds=2.0, start=EPOCH):
    """A camera that jitters and drops frames, joints that begin late, and commands."""
    camera = ticks(30, seconds, start + 0.005, 0.003, [11, 12, 40])
    return {"camera": camera, JOINTS: ticks(200, seconds, start + 0.1123), COMMANDS: ticks(15, seconds, start + 0.0217)}


def numbered(first, times, width=None):
    values = first + np.arange(len(times), dtype=np.float64)
    return values if width is None else np.column_stack([values, np.sin(np.outer(values / 99, range(1, width)))])


def converted(src, **options):
    return rs.convert(src, src.parent / "out.rollouts", progress=False, workers=1, **options)


def latest(times, step, slack=1e-3):
    return max((row for row, time in enumerate(times) if time <= step + slack), default=-1)


def series_of(episode, schema):
    names = [name for name, column in schema.items() if not column.is_text and len(column.shape) < 2]
    rows = [episode[name][:] for name in names if None not in schema[name].shape]
    return [element for own in rows for element in own.reshape(len(episode), -1).T]


def assert_on_one_clock(store, runs, clock="camera"):
    """`runs` has each episode's times by stream. A key that is no number names a camera."""
    assert len(store) == len(runs)
    for episode, times in zip(store, runs, strict=True):
        start, stop = max(own[0] for own in times.values()), min(own[-1] for own in times.values())
        steps = [time for time in times[clock] if start - 1e-3 <= time <= stop + 1e-3]
        assert np.allclose(episode["time"][:], steps, 0, 1e-5)
        series = series_of(episode, store.schema)
        series += [numbers_in(episode[name][:]) for name, column in store.schema.items() if column.shape == SHAPE]
        every = [np.concatenate(episode[name][:]).ravel() for name in store.schema if name.startswith("all/")]
        for stream, own in times.items():
            slack = min(1e-3, np.median(np.diff(own)) / 2)
            wanted = np.array([latest(own, step, slack) for step in steps]).clip(0) + (
                0 if isinstance(stream, str) else stream
            )
            assert any(np.array_equal(found, wanted) for found in series), stream
            if not isinstance(stream, str) and len(own) > 1.5 * len(times[clock]):
                assert any(np.isin(np.arange(wanted[0], wanted[-1] + 1), kept).all() for kept in every), stream
