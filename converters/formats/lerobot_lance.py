"""LeRobot's Lance layout: the rows are in one table, and the mp4 files are cells of another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from rolloutstore.errors import missing_extra

FRAMES, VIDEOS = "frames.lance", "videos.lance"
_PLACE = ["video_key", "chunk_index", "file_index"]


def is_lance(info: Mapping[str, Any]) -> bool:
    return bool(info.get("storage_format") == "lance")


def _table(folder: Path, name: str) -> Any:
    try:
        import lancedb
    except ImportError as error:
        raise missing_extra("Reading LeRobot's Lance layout", "lance") from error
    return lancedb.connect(folder).open_table(name.removesuffix(".lance"))


def read_columns(folder: Path, names: Sequence[str]) -> pa.Table:
    return _table(folder, FRAMES).search().select(list(names)).to_arrow()


def rows_as_parquet(folder: Path, info: Mapping[str, Any], rows: range) -> Any:
    """In memory, so that the code for Parquet reads them too. They get back the dots in their names."""
    import pyarrow.parquet as pq

    table = _table(folder, FRAMES).search().offset(rows.start).limit(len(rows)).to_arrow()
    names = {key.replace(".", "_"): key for key in info["features"]}
    file = pa.BufferOutputStream()
    pq.write_table(table.rename_columns([names.get(name, name) for name in table.column_names]), file)
    return pq.ParquetFile(file.getvalue())


def video_rows(folder: Path, info: Mapping[str, Any]) -> dict[str, int]:
    """The row of each video, by the name that its file had."""
    if not (folder / VIDEOS).is_dir():
        return {}
    listed = _table(folder, VIDEOS).search().select(_PLACE).with_row_id(True).to_arrow().to_pylist()
    return {info["video_path"].format(**row): row["_rowid"] for row in listed}


def read_video_file(folder: Path, row: int) -> bytes:
    return bytes(_table(folder, VIDEOS).fetch_blob_files("video_bytes", [row])[0].read())
