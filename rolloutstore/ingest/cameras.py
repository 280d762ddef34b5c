"""What the report says about cameras: which lose detail, which will be slow or large, and what would change that."""

import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from rolloutstore.errors import MissingExtraError, SchemaError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.codecs.cameras import is_camera
from rolloutstore.format.disk import folder_bytes
from rolloutstore.format.schema import Column
from rolloutstore.format.storage import Encoding
from rolloutstore.ingest.contract import Contract
from rolloutstore.ingest.plan import Plan
from rolloutstore.ingest.source import Source
from rolloutstore.ingest.survey import read_unit
from rolloutstore.media import encode
from rolloutstore.media.encoded import encoded_of
from rolloutstore.media.video import VideoRows
from rolloutstore.messages import size_text
from rolloutstore.writing.new_segment import EpisodeData, Rows, SegmentBuilder

_SAMPLE_FRAMES = 8
_LEAST_SIDE = 32
_SLOW_FRAMES = 8  # decoded, on average, to get one
_POOR_RATIO = 3  # simulators' frames shrink more than this without loss, and cameras' less


def camera_advice(source: Source, contract: Contract, plan: Plan) -> list[str]:
    choice, columns = CodecChoice(contract.codecs(source.options.codec)), contract.columns()
    lossy = defaultdict(list)
    for name, codec in choice.lossy_columns(columns).items():
        lossy[codec].append(repr(name))
    lines = [f"{codec} is lossy, and applies to {', '.join(names)}" for codec, names in lossy.items()]
    cameras = {name: column for name, column in columns.items() if is_camera(name, column)}
    names = [name for name in cameras if not choice.lossy_columns({name: cameras[name]})]
    if not names or not plan.segments:
        return lines
    piece = plan.segments[0][0]
    try:
        episode = contract.apply(read_unit(piece.unit, source)[piece.episodes[0][0]], "", "")
        for name in names:
            found = _advice(episode.columns[name], cameras[name], choice.encoding_for(name, cameras[name]), plan.steps)
            lines += [f"{name!r}: {text}" for text in found]
    except (SourceError, SchemaError):
        pass  # writing meets the fault too, and reports it
    return lines


def _advice(rows: Rows, column: Column, encoding: Encoding, steps: int) -> list[str]:
    encoded = encoded_of(rows)
    if encoded is not None and encoding.keeps(encoded):
        return _keyframe_advice(encoded) if isinstance(encoded, VideoRows) else []
    lines = []
    if encoded is not None and encoded.is_loose:
        size = size_text(encoded.frame_bytes * steps)
        lines.append(f"its JPEG files are stored as pixels. --codec keep stores the files' own bytes, about {size}")
    return lines + (_size_advice(rows, encoding, steps) if min(column.shape[:2]) >= _LEAST_SIDE else [])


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
