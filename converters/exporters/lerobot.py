"""A LeRobot v3.0 dataset. LeRobot itself is not needed to write one."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.exporting import Export
from rolloutstore.format.storage import slices
from rolloutstore.robots.meta import episode_table, write_json, write_meta
from rolloutstore.robots.recorded import COUNTERS, EPISODE_COLUMNS, EXPORT_NOTE, TASK, is_camera, is_depth
from rolloutstore.robots.stats import dataset_stats, episode_stats
from rolloutstore.robots.view import StoreView

from .lerobot_cameras import CHUNK_FILES, IMAGE, VIDEO_MB, VIDEO_PATH, VideoFiles, as_exported, image_cells, numbered

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_DATA_MB = 100
_MOST_AXES = 5
_RENAME = "Change the name with rename_columns, or name the columns to export."


def write(export: Export, path: Path) -> None:
    view = StoreView(export.store, export.columns, fps=export.fps, renumber=True)
    _check(export, view)
    stats = dataset_stats(view)
    for key in [key for key, feature in view.features.items() if is_camera(feature)]:
        as_exported(view, key, stats[key])
        if view.features[key]["dtype"] == "image" and not is_depth(view.features[key]):
            export.hint(f"{key!r} is exported as images, without loss. For mp4, save it with codec='video' first.")
    videos = {key: VideoFiles(path, key, view) for key, feature in view.features.items() if feature["dtype"] == "video"}
    columns = defaultdict(list)
    with _DataFiles(path) as data:
        for position in range(len(view.lengths)):
            row: dict[str, Any] = data.add(_tables(view, position, export))
            for files in videos.values():
                row |= files.add(position)
            for key, own in episode_stats(view, position).items():
                row |= {f"stats/{key}/{name}": values.tolist() for name, values in own.items()}
            for key, value in (row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}).items():
                columns[key].append(value)
    for key, files in videos.items():
        files.finish()
        view.features[key]["info"] = files.info
    storage = {
        "chunks_size": CHUNK_FILES,
        "data_files_size_in_mb": _DATA_MB,
        "video_files_size_in_mb": VIDEO_MB,
        "data_path": _DATA_PATH,
        "video_path": VIDEO_PATH if videos else None,
    }
    episodes = episode_table(view)
    episodes = pa.table(dict(zip(episodes.column_names, episodes.columns, strict=True)) | columns)
    write_meta(view, path, episodes, stats, storage)
    write_json(path / EXPORT_NOTE, {"attrs": export.store.attrs})


def _check(export: Export, view: StoreView) -> None:
    """Refuses what LeRobot cannot hold, and says what changes."""
    if view.rate is None:
        raise ArgumentError(
            "LeRobot needs a frame rate, and the store has none. Pass fps= (--fps), or record it with "
            "store.set_attrs(fps=30)."
        )
    for name in (name for names in view.columns.values() for name in names):
        column = export.columns[name]
        if len(column.shape) > _MOST_AXES:
            raise SchemaError(
                f"{name!r} has more than the {_MOST_AXES} axes that LeRobot holds. Name the other columns."
            )
        if column.final or column.history:
            export.warn(f"LeRobot has no final or history rows, so those of {name!r} are left out.")
    for text in view.omissions():
        export.warn(text)
    for text in (*view.renames(), *view.lacks()):
        export.hint(text)
    if view.shift:
        export.warn("The store is action_first, so each action moves to the frame before it, and a step is lost.")
    if view.task_source not in (None, TASK):
        export.hint(f"The tasks are those of {view.task_source!r}.")
    if TASK in export.columns and view.task_source != TASK:
        raise SchemaError(f"LeRobot's {TASK!r} is text, and this column is not. {_RENAME}")
    own = [name for name in COUNTERS if name in export.columns]
    if own and "episode_index" not in own:
        raise SchemaError(f"LeRobot's own counters would replace {', '.join(map(repr, own))}. {_RENAME}")
    for name in filter(EPISODE_COLUMNS.fullmatch, view.values.column_names):
        raise SchemaError(f"LeRobot uses the name of the per-episode value {name!r}. Change it with rename_columns.")


def _tables(view: StoreView, position: int, export: Export) -> Iterator[pa.Table]:
    """An episode's rows, a few MB at a time."""
    features = {key: feature for key, feature in view.features.items() if feature["dtype"] != "video"}
    row_bytes = 64 + sum(export.columns[name].row_bytes for key in features for name in view.columns.get(key, ()))
    for part in slices(int(view.lengths[position]), row_bytes):
        steps, arrays = np.arange(part.start, part.stop), {}
        for key, feature in features.items():
            if feature["dtype"] == "image":
                arrays[key] = pa.array(image_cells(view, key, position, steps), IMAGE)
            else:
                rows = view.rows(key, np.full(len(steps), position), steps)
                arrays[key] = _messages(key, rows) if feature["dtype"] == "language" else _cells(rows)
        export.count(len(steps) * row_bytes)
        yield pa.table(arrays)


def _messages(key: str, rows: NDArray[Any]) -> pa.Array:
    """Only those that persist have a time of their own."""
    fields = {"role": pa.string(), "content": pa.string(), "style": pa.string()}
    fields |= {"timestamp": pa.float32()} if key == "language_persistent" else {}
    fields |= {"camera": pa.string(), "tool_calls": pa.list_(pa.string())}
    return pa.array([json.loads(text) for text in rows], pa.list_(pa.struct(fields)))


def _cells(rows: NDArray[Any]) -> pa.Array:
    """A row of one number is a scalar, a vector a fixed list, and more axes are plain lists."""
    cells = pa.array(rows.reshape(-1), pa.string() if rows.dtype.hasobject else None)
    if rows.ndim == 2 and rows.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(cells, rows.shape[1])
    for size in rows.shape[:0:-1] if rows.ndim > 2 else ():
        cells = pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, size, dtype=np.int32), cells)
    return cells


class _DataFiles(ExitStack):
    """Begins a new file, between episodes, once one is large enough."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root, self._number, self._bytes = root, -1, 0
        self._writer: Any = None

    def add(self, tables: Iterator[pa.Table]) -> dict[str, int]:
        for index, table in enumerate(tables):
            if self._writer is None or (index == 0 and self._bytes >= _DATA_MB << 20):
                self.close()
                self._number, self._bytes = self._number + 1, 0
                path = self._root / _DATA_PATH.format(**numbered(self._number))
                path.parent.mkdir(parents=True, exist_ok=True)
                file = self.enter_context(path.open("xb"))
                self._writer = self.enter_context(pq.ParquetWriter(file, table.schema, write_page_checksum=True))
            self._writer.write_table(table)
            self._bytes += table.nbytes
        return {f"data/{field}": number for field, number in numbered(self._number).items()}
