"""What the report foretells from a sample of the plan: the store's size, and which cameras will be slow or large."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from rolloutstore.errors import MissingExtraError, SchemaError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.codecs.cameras import is_camera
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.storage import Encoding
from rolloutstore.ingest.plan import Plan, Selection, working_bytes
from rolloutstore.ingest.report import some
from rolloutstore.ingest.rows import Array, span
from rolloutstore.ingest.stored_form import StoredForm
from rolloutstore.ingest.survey import read_part, shapes_of
from rolloutstore.media import encode
from rolloutstore.media.encoded import encoded_of
from rolloutstore.media.video import VideoRows
from rolloutstore.messages import size_text
from rolloutstore.writing.new_segment import EpisodeData, Rows, SegmentBuilder

_SAMPLE_SEGMENTS, _SAMPLE_BYTES, _SAMPLE_FRAMES = 4, 8 << 20, 8
_LEAST_SIDE = 32
_SLOW_FRAMES = 8  # decoded, on average, to get one
_POOR_RATIO = 3  # simulators' frames shrink more than this without loss, and cameras' less


def _episodes(form: StoredForm, segment: list[Selection]) -> Iterator[tuple[EpisodeData, int]]:
    """Each with the bytes that the plan counts for it."""
    for part, _, indices in segment:
        episodes = read_part(form.source, part)
        for index in indices:
            yield form.of(part, episodes[index]), working_bytes(form, shapes_of(episodes[index]))


def estimated_bytes(plan: Plan, skip: bool) -> int:
    """Compresses the first few MB of some segments."""
    with tempfile.TemporaryDirectory() as scratch:
        builder, sampled = SegmentBuilder(Path(scratch, "sample"), plan.form.codecs), 0
        segments = plan.segments[:: max(1, len(plan.segments) // _SAMPLE_SEGMENTS)][:_SAMPLE_SEGMENTS]
        for number, segment in enumerate(segments, 1):
            try:
                for episode, size in _episodes(plan.form, segment):
                    length = min(episode.length, max(1, episode.length * _SAMPLE_BYTES // size))
                    builder.add(_first_steps(episode, length))
                    sampled += size * length // episode.length
                    if sampled >= number * _SAMPLE_BYTES:
                        break
            except (SourceError, SchemaError):
                if not skip:
                    raise
        size = folder_bytes(builder.finish().directory) if builder.episodes else 0
    return plan.working_bytes * size // max(1, sampled)


def _first_steps(episode: EpisodeData, length: int) -> EpisodeData:
    cut = episode.length - length
    columns = {name: span(cast(Array, rows), 0, rows.shape[0] - cut) for name, rows in episode.columns.items()}
    return replace(episode, length=length, columns=columns)


def camera_advice(plan: Plan) -> list[str]:
    choice, columns, lossy = CodecChoice(plan.form.codecs), plan.form.columns, plan.form.lossy_columns
    lines = [
        f"{codec} is lossy, and applies to {', '.join(repr(name) for name in lossy if lossy[name] == codec)}"
        for codec in dict.fromkeys(lossy.values())
    ]
    cameras = [name for name, column in columns.items() if is_camera(name, column) and name not in lossy]
    if not cameras or not plan.segments:
        return lines
    alike = defaultdict(list)  # advice that differs only in its figures is given once, with those of the first camera
    with suppress(SourceError, SchemaError):  # writing meets the fault too, and reports it
        episode, _ = next(_episodes(plan.form, plan.segments[0]))
        for name in cameras:
            encoding = choice.encoding_for(name, columns[name])
            for text in _advice(episode.columns[name], encoding, plan):
                alike[text[:30]].append((repr(name), text))
    return lines + [f"{some([name for name, _ in own])}: {own[0][1]}" for own in alike.values()]


def _advice(rows: Rows, encoding: Encoding, plan: Plan) -> list[str]:
    encoded = encoded_of(rows)
    if encoded is not None and encoding.keeps(encoded):
        if isinstance(encoded, VideoRows):
            return _keyframe_advice(encoded)
        is_told = plan.form.source.options.bgr is not None
        is_unsure = not (is_told or encoded.is_loose or encoded.is_swapped or encoded.is_grey)
        return ["its JPEG bytes are kept. If red and blue look swapped, use `bgr`"] if is_unsure else []
    lines = []
    if encoded is not None and encoded.is_loose:
        size = size_text(encoded.frame_bytes * plan.steps)
        lines.append(f"its JPEG files are stored as pixels. --codec keep stores the files' own bytes, about {size}")
    return lines + (_size_advice(rows, encoding, plan.steps) if min(rows.shape[1:3]) >= _LEAST_SIDE else [])


def _keyframe_advice(video: VideoRows) -> list[str]:
    if video.frames_per_read < _SLOW_FRAMES:
        return []
    # A row that is as far from its keyframe as the average one.
    row = int(np.abs(video.packets - video.track.keyframes[video.packets] + 1 - video.frames_per_read).argmin())
    began = time.perf_counter()
    video[row : row + 1]
    return [
        f"its keyframes are far apart, so a window first decodes about {video.frames_per_read:.0f} frames, "
        f"which takes {max(1, 1000 * (time.perf_counter() - began)):.0f} ms. "
        "--codec video re-encodes with close keyframes, and --codec jpeg reads fastest"
    ]


def _size_advice(rows: Rows, encoding: Encoding, steps: int) -> list[str]:
    frames = np.asarray(rows[0:_SAMPLE_FRAMES])
    with tempfile.TemporaryDirectory() as scratch:
        builder = SegmentBuilder(Path(scratch, "sample"), encoding.codec.name)
        builder.add(EpisodeData(len(frames), {"frames": frames}))
        size = folder_bytes(builder.finish().directory)
    if size * _POOR_RATIO < frames.nbytes:
        return []
    text = f"its frames barely shrink without loss, to about {size_text(size * steps / len(frames))}."
    try:
        lossy = {codec: size_text(each * steps) for codec, each in encode.estimated_bytes(frames).items()}
    except MissingExtraError:
        return [f"{text} With the 'video' extra, the lossy --codec jpeg and --codec video are far smaller"]
    return [
        f"{text} With some loss, --codec jpeg takes about {lossy['jpeg']}, and --codec video about {lossy['video']}"
    ]
