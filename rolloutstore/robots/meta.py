"""Writes a dataset's `meta/` folder, as LeRobot 3.0 has it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rolloutstore.robots.recorded import EPISODE_COLUMNS, INFO, STATS
from rolloutstore.robots.stats import FeatureStats
from rolloutstore.robots.view import View


def episode_table(view: View) -> pa.Table:
    """Per-episode values become further columns."""
    columns = {
        "episode_index": view.numbers,
        "tasks": [view.tasks_of(position) for position in range(len(view.numbers))],
        "length": np.diff(view.bounds),
        "dataset_from_index": view.bounds[:-1],
        "dataset_to_index": view.bounds[1:],
    }
    for name in (name for name in view.values.column_names if not EPISODE_COLUMNS.fullmatch(name)):
        cells = view.values[name].combine_chunks()
        columns[name] = getattr(cells, "storage", cells)
    return pa.table(columns)


def write_meta(
    view: View, root: Path, episodes: pa.Table, stats: Mapping[str, FeatureStats], storage: Mapping[str, Any]
) -> None:
    """`storage` is the part of info.json that says where the rows are."""
    count, tasks = int(view.numbers[-1]) + 1, [view.tasks.get(index, "") for index in range(max(view.tasks) + 1)]
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", _with_empty_episodes(episodes, view, count))
    _write_table(root / "meta/tasks.parquet", task_table(dict(enumerate(tasks))))
    write_json(root / STATS, {key: {name: row.tolist() for name, row in own.items()} for key, own in stats.items()})
    info = {
        "codebase_version": "v3.0",
        "robot_type": view.robot_type,
        "total_episodes": count,
        "total_frames": int(view.bounds[-1]),
        "total_tasks": len(tasks),
        "fps": view.fps,
        "splits": {"train": f"0:{count}"},
        "features": view.features,
    }
    write_json(root / INFO, info | ({"tools": view.tools} if view.tools else {}) | dict(storage))


def _with_empty_episodes(episodes: pa.Table, view: View, count: int) -> pa.Table:
    """LeRobot finds an episode's row by its number, so one that was deleted or not downloaded keeps an empty row."""
    if count == len(episodes):
        return episodes
    numbers = np.arange(count)
    rows, is_absent = np.searchsorted(view.numbers, numbers), ~np.isin(numbers, view.numbers)
    table = episodes.take(pa.array(rows, mask=is_absent))
    starts, stops = view.bounds[rows], view.bounds[rows + ~is_absent]
    filled: dict[str, Any] = {
        "episode_index": numbers,
        "length": stops - starts,
        "dataset_from_index": starts,
        "dataset_to_index": stops,
    }
    filled["tasks"] = [tasks or [] for tasks in table["tasks"].to_pylist()]
    return pa.table({name: filled.get(name, table[name]) for name in table.column_names})


def task_table(tasks: Mapping[int, str]) -> pa.Table:
    """LeRobot takes a task's text from the pandas index, which only this metadata restores."""
    kinds = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, (pandas_type, numpy_type) in kinds.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    return pa.table({"task_index": list(tasks), "task": list(tasks.values())}, metadata={"pandas": json.dumps(pandas)})


def _write_table(path: Path, table: pa.Table) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        pq.write_table(table, file)


def write_json(path: Path, document: Any) -> None:
    path.write_text(json.dumps(document, indent=1), "utf-8")
