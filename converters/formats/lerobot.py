"""LeRobot 2.0, 2.1 and 3.0: rows in Parquet, and cameras as images there or as videos beside it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.format.schema import ELEMENT_NAMES, VIDEO_KEYS
from rolloutstore.ingest.limits import Budget
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import DROPPED, EXPORT_KEY, Attribute, FolderFormat, Part, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import ARRAYS, Array, LazyRows, blaming, span, whole
from rolloutstore.lerobot_view import TASK

from ..containers.arrow import arrow_values, image_column
from ..containers.video import read_video
from ..read.reading import Reading
from ..read.values import Values, flatten, unused
from .lerobot_meta import Detail, Listed, find, integers, open_parquet, tasks_of, video_keys
from .lerobot_video import Located, depth_settings, locate, millimetres

_BATCH_ROWS = 4096
_TRIM_ADVICE = (
    f"If both start together, {option('trim')} cuts them to the shorter. "
    f"If they end together, {option('trim', 'start')} does"
)


def episodes(folder: Path, part: Part, reading: Reading) -> Iterator[SourceEpisode]:
    detail: Detail = part.detail
    info, path = detail.info, folder / detail.data
    _describe(info, reading)
    with blaming(path):
        file = open_parquet(path)
        if not detail.episodes:
            raise SourceError("its column `episode_index` is missing or unreadable.")
        ranges = [listed.rows or range(file.metadata.num_rows) for listed in detail.episodes]
        rows = range(min(each.start for each in ranges), max(each.stop for each in ranges))
        names = file.schema_arrow.names
        images = {name: frames for name in names if (frames := _images(file, path, name, rows, reading)) is not None}
        table = _read(file, [name for name in names if name not in images], rows)
    # Those with a file of their own were placed by the metadata's length, which may be stale.
    counted = {listed.number: len(table) for listed in detail.episodes if listed.rows is None}
    cameras = {key: _camera(folder, key, detail, counted, reading) for key in detail.videos}
    budget = Budget(path.stat().st_size)
    for listed, own in zip(detail.episodes, ranges, strict=True):
        with blaming(f"{path}, episode {listed.number}"):
            order = _rows_of(listed, table, np.arange(own.start, own.stop) - rows.start)
            values: Values = {key: _taken(frames, order) for key, frames in images.items()}
            values |= _columns(table.take(order), info, budget, reading)
            episode = SourceEpisode(len(order), values, str(listed.number) if listed.rows else "")
            _add_task(episode, tasks_of(folder), detail.task_varies, reading)
            if listed.length not in (None, episode.length):
                reading.notes.guess("some episodes have more or fewer rows than the metadata lists. The rows are kept")
            if cameras and episode.length:
                _add_frames(episode, listed.number, cameras, reading)
            for key, value in flatten(Attribute(listed.values), reading).items():
                episode.values[unused(key, episode.values)] = value
        episode.alignment, episode.keeps_names = "obs_first", True
        yield episode


def _describe(info: Mapping[str, Any], reading: Reading) -> None:
    """The store's attrs get what an export or a policy needs and the columns do not tell."""
    names = {key: found for key, feature in info["features"].items() if (found := _element_names(feature))}
    reading.attrs |= info.get(EXPORT_KEY, {}).get("attrs", {})
    reading.attrs |= {"fps": info["fps"], ELEMENT_NAMES: names, VIDEO_KEYS: video_keys(info)}
    reading.attrs |= {"robot_type": info["robot_type"]} if info.get("robot_type") else {}
    reading.notes.names.update(key for key in video_keys(info) if reading.options.drops(key))


def _element_names(feature: Mapping[str, Any]) -> list[str] | None:
    """They may lie under one key, as in {"motors": [...]}. Those of a camera name its axes instead."""
    names = feature.get("names")
    names = next(iter(names.values())) if isinstance(names, dict) and len(names) == 1 else names
    return names if isinstance(names, list) and [len(names)] == feature.get("shape") else None


def _images(file: Any, path: Path, name: str, rows: range, reading: Reading) -> Array | Unstorable | None:
    kind = file.schema_arrow.field(name).type
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0 and reading.options.drops(name):
        return DROPPED
    frames = image_column(file, path, name, rows.start)
    return None if frames is None else span(frames, rows.start, rows.stop)


def _read(file: Any, names: list[str], rows: range) -> Any:
    """Holds only these rows, however large the file's row groups are."""
    bounds = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))])
    groups = np.flatnonzero((bounds[1:] > rows.start) & (bounds[:-1] < rows.stop)).tolist()
    if not groups:
        raise SourceError("it is empty: it holds no steps.")
    at, batches = int(bounds[groups[0]]), []
    for batch in file.iter_batches(_BATCH_ROWS, groups, names, use_threads=False):
        if at + len(batch) > rows.start:
            batches.append(batch[max(0, rows.start - at) : rows.stop - at])
        if (at := at + len(batch)) >= rows.stop:
            break
    return pa.Table.from_batches(batches).combine_chunks()


def _rows_of(listed: Listed, table: Any, near: NDArray[np.int64]) -> NDArray[np.int64]:
    """An episode's rows of the table, in the order of their frames."""
    rows = near if listed.rows is None else near[integers(table["episode_index"].take(near)) == listed.number]
    if "frame_index" not in table.column_names:
        return rows
    return rows[np.argsort(integers(table["frame_index"].take(rows)), kind="stable")]


def _taken(frames: Array | Unstorable, order: NDArray[np.int64]) -> Array | Unstorable:
    if isinstance(frames, Unstorable):
        return frames
    near = span(frames, int(order.min()), int(order.max()) + 1)
    if (np.diff(order) == 1).all():
        return near
    return LazyRows(
        (len(order), *near.shape[1:]),
        near.dtype,
        lambda a, b: np.concatenate([frames[row : row + 1] for row in order[a:b]]),
    )


def _columns(table: Any, info: Mapping[str, Any], budget: Budget, reading: Reading) -> Values:
    values = {}
    for name in table.column_names:
        if name.startswith("__index_level_"):  # pandas adds it
            continue
        feature = info["features"].get(name, {})
        for key, value in flatten(arrow_values(table[name].combine_chunks(), budget), reading, name).items():
            is_scalar = isinstance(value, np.ndarray) and value.shape[1:] == (1,) and feature.get("shape") == [1]
            values[key] = value[:, 0] if is_scalar and isinstance(value, np.ndarray) else value
    return values


def _add_task(episode: SourceEpisode, tasks: Mapping[int, str], varies: bool, reading: Reading) -> None:
    indices = episode.values.get("task_index")
    if not isinstance(indices, ARRAYS) or TASK in episode.values:
        return
    numbers = whole(indices).reshape(-1).tolist()
    if not tasks.keys() >= set(numbers):
        reading.notes.guess("the metadata lacks the text of some tasks, which is stored as ''")
    texts = np.array([tasks.get(number, "") for number in numbers], object)
    if varies:
        reading.notes.guess(f"the task changes within episodes, so {TASK!r} is a step column")
    elif len(set(numbers)) > 1:
        reading.notes.guess(
            f"some episodes change their task, though they list one. {TASK!r} is that of their first step"
        )
    episode.values[TASK] = texts if varies else Attribute(texts[:1].reshape(()))


def _camera(
    folder: Path, key: str, detail: Detail, counted: Mapping[int, int], reading: Reading
) -> tuple[Array, Located]:
    video = detail.videos[key]
    shown = (each._replace(length=counted.get(each.episode, each.length)) for each in video.episodes)
    video = video._replace(episodes=tuple(shown))
    frames, times, _ = read_video(folder / video.name)
    located = locate(video, times, detail.info["fps"], detail.is_excerpt, reading.options.trim == "start")
    if depth := depth_settings(detail.info["features"][key]):
        if frames.dtype == np.uint16:
            reading.notes.guess(f"{key!r} is quantised depth, which is stored as millimetres")
            return millimetres(frames, depth), located
        reading.notes.guess(f"{key!r} is flagged as depth, but its video has 8-bit colour, which is stored as it is")
    return frames, located


def _add_frames(
    episode: SourceEpisode, number: int, cameras: Mapping[str, tuple[Array, Located]], reading: Reading
) -> None:
    trim, rows, shown = reading.options.trim, episode.length, {}
    counter = episode.values.get("frame_index")
    numbers = whole(counter).reshape(-1) if isinstance(counter, ARRAYS) else np.arange(rows)
    for key, (frames, located) in cameras.items():
        own = located.frames[number]
        cause = located.mismatch or ("" if len(own) == rows else f"its video has {len(own):,} frames for {rows:,} rows")
        if cause and (np.diff(numbers) != 1).any():
            cause = f"{cause}, and `frame_index` has holes, so no frame can be placed"
        elif cause and own and numbers[0] and trim != "start":
            cause = f"{cause}, and `frame_index` begins at {numbers[0]}. If both end together, --trim-start cuts them"
        elif cause and trim and own:
            cause = ""
        elif cause and own:
            cause = f"{cause}. {_TRIM_ADVICE}"
        if cause:
            episode.values[key] = Unstorable(cause)
        else:
            shown[key] = span(frames, own.start, own.stop)
    episode.values = shown | episode.values


FORMAT = FolderFormat(name="lerobot", find=find, episodes=episodes)
