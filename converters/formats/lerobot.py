"""LeRobot 2.0, 2.1 and 3.0: rows in Parquet or Lance, and cameras as images there or as videos beside it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import LEROBOT_STATS
from rolloutstore.indices import Floats
from rolloutstore.ingest.limits import Budget
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import DROPPED, Attribute, FolderFormat, Part, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import ARRAYS, Array, blaming, mapped, span, taken, whole
from rolloutstore.robots.recorded import LANGUAGE, TASK, DepthScale, is_camera, is_depth

from ..containers.arrow import ForwardReader, arrow_values, image_column
from ..containers.video import read_video
from ..read.reading import Reading
from ..read.values import Values, flatten, unused
from . import lerobot_lance as lance
from .lerobot_meta import Detail, ListedEpisode, find, integers, open_parquet, texts_of, video_keys
from .lerobot_video import Located, keep_pace, locate, named_frames

_BATCH_ROWS = 4096
_TRIM_ADVICE = (
    f"If both start together, {option('trim')} cuts them to the shorter. "
    f"If they end together, {option('trim', 'start')} does"
)


class _Camera(NamedTuple):
    frames: Array
    times: Floats
    located: Located


def episodes(folder: Path, part: Part, reading: Reading) -> Iterator[SourceEpisode]:
    detail: Detail = part.detail
    info, path = detail.info, folder / detail.data
    _describe(detail, reading)
    with blaming(path):
        file = None if lance.is_lance(info) else open_parquet(path)
        if not detail.episodes:
            raise SourceError("its column `episode_index` is missing or unreadable.")
        ranges = [listed.rows or range(file.metadata.num_rows if file else 0) for listed in detail.episodes]
        rows = range(min(each.start for each in ranges), max(each.stop for each in ranges))
        file, held = (file, rows) if file else (lance.rows_as_parquet(folder, info, rows), range(len(rows)))
        names = file.schema_arrow.names
        images = {name: frames for name in names if (frames := _images(file, path, name, held, reading)) is not None}
        if not held:
            raise SourceError("it is empty: it holds no steps.")
        others = ForwardReader(file, [name for name in names if name not in images], _BATCH_ROWS)
        table = pa.Table.from_batches(others.batches(held.start, held.stop)).combine_chunks()
    # Those with a file of their own were placed by the metadata's length, which may be stale.
    counted = {listed.number: len(table) for listed in detail.episodes if listed.rows is None}
    cameras = {key: _camera(folder, key, detail, counted, reading) for key in detail.videos}
    budget, texts = Budget(path.stat().st_size if path.is_file() else table.nbytes), texts_of(folder)
    for listed, own in zip(detail.episodes, ranges, strict=True):
        with blaming(f"{path}, episode {listed.number}"):
            order = _rows_of(listed, table, np.arange(own.start, own.stop) - rows.start)
            values: Values = {key: _taken(frames, order) for key, frames in images.items()}
            values |= _columns(table.take(order), info, budget, reading)
            episode = SourceEpisode(len(order), values, str(listed.number) if listed.rows else "")
            _add_texts(episode, texts, detail.task_varies, reading)
            if listed.length not in (None, episode.length):
                reading.notes.guess("some episodes have more or fewer rows than the metadata lists. The rows are kept")
            if episode.length:
                shown = {key: _frames(episode, listed.number, cameras[key], info["fps"], reading) for key in cameras}
                episode.values = shown | episode.values
            for key, value in flatten(Attribute(listed.values), reading).items():
                episode.values[unused(key, episode.values)] = value
        episode.alignment, episode.keeps_names = "obs_first", True
        yield episode


def _describe(detail: Detail, reading: Reading) -> None:
    options, stats = reading.options, detail.attrs[LEROBOT_STATS]
    if options.bgr or options.gray or options.resize:  # the cameras' statistics would be of other pixels
        stats = {key: own for key, own in stats.items() if not is_camera(detail.info["features"].get(key, {}))}
    reading.attrs |= {**detail.attrs, LEROBOT_STATS: stats}
    reading.notes.names.update(key for key in video_keys(detail.info) if options.drops(key))


def _images(file: Any, path: Path, name: str, rows: range, reading: Reading) -> Array | Unstorable | None:
    kind = file.schema_arrow.field(name).type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 and reading.options.drops(name):
        return DROPPED
    frames = image_column(file, path, name, rows.start)
    return None if frames is None else span(frames, rows.start, rows.stop)


def _rows_of(listed: ListedEpisode, table: Any, near: NDArray[np.int64]) -> NDArray[np.int64]:
    """An episode's rows of the table, in the order of their frames."""
    rows = near if listed.rows is None else near[integers(table["episode_index"].take(near)) == listed.number]
    if "frame_index" not in table.column_names:
        return rows
    return rows[np.argsort(integers(table["frame_index"].take(rows)), kind="stable")]


def _taken(frames: Array | Unstorable, order: NDArray[np.int64]) -> Array | Unstorable:
    if isinstance(frames, Unstorable):
        return frames
    is_one_run = (np.diff(order) == 1).all()
    return span(frames, int(order[0]), int(order[-1]) + 1) if is_one_run else taken(frames, order)


def _columns(table: Any, info: Mapping[str, Any], budget: Budget, reading: Reading) -> Values:
    values = {}
    for name in table.column_names:
        if name.startswith("__index_level_"):  # pandas adds it
            continue
        feature, column = info["features"].get(name, {}), table[name].combine_chunks()
        if name in LANGUAGE:
            values[name] = np.array([json.dumps(row, ensure_ascii=False) for row in column.to_pylist()], object)
            continue
        if isinstance(column.type, pa.ExtensionType):  # a matrix, in a program that has imported `datasets`
            column = column.storage
        for key, value in flatten(arrow_values(column, budget), reading, name).items():
            is_scalar = isinstance(value, np.ndarray) and value.shape[1:] == (1,) and feature.get("shape") == [1]
            values[key] = value[:, 0] if is_scalar else value
    return values


def _numbers(episode: SourceEpisode, name: str) -> NDArray[Any] | None:
    rows = episode.values.get(name)
    return whole(rows).reshape(-1) if isinstance(rows, ARRAYS) else None


def _add_texts(episode: SourceEpisode, texts: Mapping[str, Mapping[int, str]], varies: bool, reading: Reading) -> None:
    if texts["subtask"] and (indices := _numbers(episode, "subtask_index")) is not None:
        subtasks = [texts["subtask"].get(number, "") for number in indices.tolist()]
        episode.values.setdefault("subtask", np.array(subtasks, object))
    if TASK not in episode.values and (indices := _numbers(episode, "task_index")) is not None:
        episode.values[TASK] = _task(indices.tolist(), texts[TASK], varies, reading)


def _task(numbers: list[int], tasks: Mapping[int, str], varies: bool, reading: Reading) -> Array | Attribute:
    if not tasks.keys() >= set(numbers):
        reading.notes.guess("the metadata lacks the text of some tasks, which is stored as ''")
    texts = np.array([tasks.get(number, "") for number in numbers], object)
    if varies:
        reading.notes.guess(f"the task changes within episodes, so {TASK!r} is a step column")
    elif len(set(numbers)) > 1:
        reading.notes.guess(
            f"some episodes change their task, though they list one. {TASK!r} is that of their first step"
        )
    return texts if varies else Attribute(texts[:1].reshape(()))


def _camera(folder: Path, key: str, detail: Detail, counted: Mapping[int, int], reading: Reading) -> _Camera:
    video, feature = detail.videos[key], detail.info["features"][key]
    shown = (each._replace(length=counted.get(each.episode, each.length)) for each in video.episodes)
    video, path = video._replace(episodes=tuple(shown)), folder / video.name
    file = path if video.lance_row is None else lance.read_video_file(folder, video.lance_row)
    frames, times, _ = read_video(file, str(path))
    located = locate(video, times, detail.info["fps"], detail.is_excerpt, reading.options.trim == "start")
    if is_depth(feature) and frames.dtype == np.uint16:
        levels = DepthScale.of(feature).stored_levels()
        unit = "metres" if levels.dtype == np.float32 else "millimetres"
        reading.notes.guess(f"{key!r} is quantised depth, which is stored as {unit}")
        return _Camera(mapped(frames, lambda codes: levels[codes][..., None]), times, located)
    if is_depth(feature):
        reading.notes.guess(f"{key!r} is flagged as depth, but its video has 8-bit colour, which is stored as it is")
    return _Camera(frames, times, located)


def _frames(episode: SourceEpisode, number: int, camera: _Camera, fps: float, reading: Reading) -> Array | Unstorable:
    """One for each row, or why there is no telling which."""
    trim, rows, own = reading.options.trim, episode.length, camera.located.frames[number]
    steps, stamps = _numbers(episode, "frame_index"), _numbers(episode, "timestamp")
    steps = np.arange(rows) if steps is None else steps
    stamps = steps / fps if stamps is None else stamps.astype(np.float64)
    frames, times = span(camera.frames, own.start, own.stop), camera.times[own.start : own.stop]
    cause = camera.located.mismatch
    if not cause and (named := named_frames(stamps, times)) is not None:
        reading.notes.guess("some rows' timestamps pass over frames, so only those that they name are stored")
        return _taken(frames, named)
    if not cause and len(own) == rows:
        return frames
    cause = cause or f"its video has {len(own):,} frames for {rows:,} rows"
    if (np.diff(steps) != 1).any():
        return Unstorable(f"{cause}, and `frame_index` has holes, so no frame can be placed")
    if not own or not keep_pace(stamps, times, fps):
        return Unstorable(f"{cause}, and their times differ")
    if steps[0] and trim != "start":
        return Unstorable(
            f"{cause}, and `frame_index` begins at {steps[0]}. If both end together, --trim-start cuts them"
        )
    if not trim:
        return Unstorable(f"{cause}. {_TRIM_ADVICE}")
    first = max(0, len(own) - rows) if trim == "start" else 0
    return span(frames, first, first + rows)


FORMAT = FolderFormat(name="lerobot", find=find, episodes=episodes)
