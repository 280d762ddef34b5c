"""A LeRobot v3.0 dataset. LeRobot itself is not needed to write one."""

import json
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rolloutstore.errors import SchemaError
from rolloutstore.exporting import Export
from rolloutstore.format.storage import slices
from rolloutstore.lerobot_view import COUNTERS, EXPORT_NOTE, INFO, TASK, LeRobotView, is_rgb

from ..formats.lerobot_meta import EPISODE_COLUMNS
from .lerobot_cameras import CHUNK_FILES, IMAGE, VIDEO_MB, VIDEO_PATH, VideoFiles, image_cells, is_video, numbered

_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
_DATA_MB = 100
_MOST_AXES = 5
_RENAME = "Change the name with rename_columns, or name the columns to export."


def write(export: Export, path: Path) -> None:
    view = LeRobotView(export.store, export.columns, export.fps)
    videos = {key: VideoFiles(path, key, view) for key in view.columns if is_video(view, key)}
    _check(export, view, videos)
    values = _values(export, view)
    features, episodes = view.features(videos), defaultdict(list)
    with ExitStack() as closing:
        data = closing.enter_context(_DataFiles(path))
        for files in videos.values():
            closing.enter_context(files)
        for position, length in enumerate(view.lengths.tolist()):
            row = {"episode_index": position, "tasks": view.tasks_of(position), "length": length}
            row |= data.add(_tables(view, features, position, export))
            row |= {
                "dataset_from_index": int(view.bounds[position]),
                "dataset_to_index": int(view.bounds[position + 1]),
            }
            for files in videos.values():
                row |= files.add(position)
            for key, value in (row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}).items():
                episodes[key].append(value)
    for key, files in videos.items():
        features[key]["info"] = files.info
    _write_table(path / _EPISODES_PATH, pa.table({**episodes, **values}))
    _write_table(path / "meta/tasks.parquet", _task_table(view.tasks))
    stats = {key: {name: values.tolist() for name, values in found.items()} for key, found in view.stats().items()}
    _write_json(path / "meta/stats.json", stats)
    _write_json(path / EXPORT_NOTE, {"attrs": export.store.attrs})
    _write_json(path / INFO, _info(view, features, bool(videos)))


def _check(export: Export, view: LeRobotView, videos: Container[str]) -> None:
    """Refuses what LeRobot cannot hold, and says what changes."""
    for key, name in view.columns.items():
        column = export.columns[name]
        if len(column.shape) > _MOST_AXES:
            raise SchemaError(
                f"{name!r} has more than the {_MOST_AXES} axes that LeRobot holds. Name the other columns."
            )
        if column.final or column.history:
            export.warn(f"LeRobot has no final or history rows, so those of {name!r} are left out.")
        if key != name:
            export.hint(f"{name!r} is called {key!r} in the export.")
        if is_rgb(column) and key not in videos:
            export.hint(f"{key!r} is exported as images, without loss. For mp4, save it with codec='video' first.")
    if view.shift:
        export.warn("The store is action_first, so each action moves to the frame before it, and a step is lost.")
    if view.task_source is None or "" in view.tasks:
        export.hint(f"There is no text named {TASK!r} for some or all episodes, so their task is ''.")
    elif view.task_source != TASK:
        export.hint(f"The tasks are those of {view.task_source!r}.")
    if TASK in export.columns and view.task_source != TASK:
        raise SchemaError(f"LeRobot's {TASK!r} is text, and this column is not. {_RENAME}")
    own = [name for name in COUNTERS if name in export.columns]
    if own and "episode_index" not in own:
        raise SchemaError(f"LeRobot's own counters would replace {', '.join(map(repr, own))}. {_RENAME}")
    if "action" not in view.columns or not any(key.startswith("observation.") for key in view.columns):
        export.hint(
            "LeRobot's policies look for 'action' and 'observation.*'. rename_columns gives a store such names."
        )


def _tables(view: LeRobotView, features: dict[str, Any], position: int, export: Export) -> Iterator[pa.Table]:
    """An episode's rows, a few MB at a time."""
    keys = [key for key, feature in features.items() if feature["dtype"] != "video"]
    row_bytes = 64 + sum(export.columns[view.columns[key]].row_bytes for key in keys if key in view.columns)
    for part in slices(int(view.lengths[position]), row_bytes):
        steps, arrays = np.arange(part.start, part.stop), {}
        for key in keys:
            if features[key]["dtype"] == "image":
                arrays[key] = pa.array(image_cells(view, key, position, part), IMAGE)
            else:
                arrays[key] = _cells(view.rows(key, np.array([position]), steps))
        export.count(len(steps) * row_bytes)
        yield pa.table(arrays)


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


def _values(export: Export, view: LeRobotView) -> dict[str, Any]:
    """Per-episode values become further columns of the episodes' table."""
    names = [name for name in export.values if name != TASK or view.task_source != TASK]
    for name in filter(EPISODE_COLUMNS.fullmatch, names):
        raise SchemaError(f"LeRobot uses the name of the per-episode value {name!r}. Change it with rename_columns.")
    arrays = {name: export.store.episodes[name].combine_chunks() for name in names}
    return {name: getattr(array, "storage", array) for name, array in arrays.items()}


def _task_table(tasks: list[str]) -> pa.Table:
    """LeRobot takes a task's text from the pandas index, which only this metadata restores."""
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, (pandas_type, numpy_type) in kinds.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    return pa.table({"task_index": np.arange(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(pandas)})


def _info(view: LeRobotView, features: dict[str, Any], has_videos: bool) -> dict[str, Any]:
    return {
        "codebase_version": "v3.0",
        "robot_type": view.store.attrs.get("robot_type"),
        "total_episodes": len(view.lengths),
        "total_frames": int(view.bounds[-1]),
        "total_tasks": len(view.tasks),
        "chunks_size": CHUNK_FILES,
        "data_files_size_in_mb": _DATA_MB,
        "video_files_size_in_mb": VIDEO_MB,
        "fps": view.fps,
        "splits": {"train": f"0:{len(view.lengths)}"},
        "data_path": _DATA_PATH,
        "video_path": VIDEO_PATH if has_videos else None,
        "features": features,
    }


def _write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        pq.write_table(table, file)


def _write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, indent=1), "utf-8")
