"""Builds one segment out of whole episodes, away from the store."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from msgspec import structs
from numpy.typing import NDArray

from rolloutstore import platform
from rolloutstore.errors import SchemaError
from rolloutstore.format import arrow, disk
from rolloutstore.format.casting import exact_array
from rolloutstore.format.codec_choice import CodecArgument, CodecChoice
from rolloutstore.format.codecs.cameras import holds_frames
from rolloutstore.format.codecs.parts import PartsWriter
from rolloutstore.format.codecs.table import ARROW, FieldWriter, write_fields
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.schema import TEXT, Column, Schema, check_text, describe, extra_rows
from rolloutstore.format.segment import EPISODES_FILE, STEPS_FILE, Location, SegmentEntry, file_stem, fresh_stem
from rolloutstore.format.storage import ColumnWriter, Encoding, slices
from rolloutstore.media.encoded import encoded_of
from rolloutstore.store import episode_table


class ColumnFiles:
    """Each column gets its own files, except that Arrow columns of a row a step share steps.arrow.

    Files that are `joining` a segment which exists already share nothing, and get names that it never had.
    """

    def __init__(
        self,
        directory: Path,
        columns: Mapping[str, Column],
        encodings: Mapping[str, Encoding],
        *,
        joining: bool = False,
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self._encodings = directory, encodings
        self.writers: dict[str, ColumnWriter] = {}
        self._tables: dict[str, dict[str, FieldWriter]] = {}
        taken = {"episodes", "steps"}
        for name, column in columns.items():
            stem = fresh_stem(name) if joining else file_stem(name, taken)
            taken.add(stem)
            writer = self.writers[name] = _writer(directory, stem, column, encodings[name])
            if isinstance(writer, FieldWriter):
                file = f"{stem}.arrow" if joining or extra_rows(column) or column.is_ragged else STEPS_FILE
                self._tables.setdefault(file, {})[name] = writer

    def switch(self, name: str, encoding: Encoding) -> None:
        """Has the next rows of a column of frames stored under another encoding."""
        if isinstance(writer := self.writers[name], PartsWriter):
            writer.encoding = encoding

    def finish(self) -> tuple[dict[str, Location], dict[str, FileEntry]]:
        """Makes the files durable."""
        locations: dict[str, Location] = {}
        files: dict[str, FileEntry] = {}
        for name, writer in self.writers.items():
            if not isinstance(writer, FieldWriter):
                location, written = writer.finish()
                locations[name] = structs.replace(location, automatic=self._encodings[name].automatic)
                files |= written
        for file, fields in self._tables.items():
            placed, written = write_fields(self.directory, file, fields)
            locations |= placed
            files |= written
        return {name: locations[name] for name in self.writers}, files


def _writer(directory: Path, stem: str, column: Column, encoding: Encoding) -> ColumnWriter:
    if holds_frames(column) and encoding.codec is not ARROW:
        return PartsWriter(directory, stem, column, encoding)
    return encoding.codec.writer(directory, stem, column, encoding.settings)


SEGMENT_BYTES = 1 << 28
_RAGGED_ROWS_AT_ONCE = 32


class Rows(Protocol):
    """An array, or something lazy that gives one for a slice of its rows.

    Where rows have changing length, its shape is (rows, None, ...), and a slice is a sequence of arrays.
    """

    @property
    def shape(self) -> tuple[Any, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, rows: slice, /) -> Any: ...


@dataclass(frozen=True)
class EpisodeData:
    length: int
    columns: Mapping[str, Rows]
    history: Mapping[str, Rows] = field(default_factory=dict)
    meta: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""


@dataclass(frozen=True)
class StagedSegment:
    """Durable files, waiting for a commit to give them a name and ids."""

    directory: Path
    schema: Schema
    entry: SegmentEntry


def schema_of(episode: EpisodeData) -> Schema:
    if episode.length < 1 or not episode.columns:
        raise SchemaError("The episode is empty. It needs at least one column and one step.")
    for name in episode.history:
        if name not in episode.columns:
            raise SchemaError(f"There is history for {name!r}, but no such column. Give its steps too.")
    check_text(episode.source, "An episode's source")
    columns = {name: _column_of(episode, name) for name in episode.columns}
    return Schema().accepting(with_values(columns, as_values(episode.meta)))


def with_values(columns: Mapping[str, Column], values: Mapping[str, NDArray[Any]]) -> Schema:
    described = {name: describe(name, array.dtype, array.shape) for name, array in values.items()}
    large = frozenset(name for name, array in values.items() if episode_table.is_large(array))
    return Schema(columns, described, large_integers=large)


def as_values(meta: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Copies of the per-episode values that are given; None means absent."""
    return {name: _as_value(name, value) for name, value in meta.items() if value is not None}


def _as_value(name: str, value: Any) -> NDArray[Any]:
    if_ragged = f"The per-episode value {name!r} is ragged. Give a number, string or array."
    array = np.array(value, TEXT) if isinstance(value, str) else exact_array(name, value, if_ragged)
    if array.dtype.kind in "OUT" and not array.shape:
        check_text(array.item(), f"The per-episode value {name!r}, which is not numeric,")
    return array


def _column_of(episode: EpisodeData, name: str) -> Column:
    rows = episode.columns[name]
    count = rows.shape[0] if rows.shape else 0
    if count - episode.length not in (0, 1):
        raise SchemaError(
            f"{name!r} has {count} rows in an episode of {episode.length} steps. "
            "A column has a row for each step, and observations may have one more."
        )
    column = describe(name, rows.dtype, rows.shape[1:])
    history = episode.history.get(name)
    if history is not None and (not history.shape or describe(name, history.dtype, history.shape[1:]) != column):
        raise SchemaError(f"The history of {name!r} is {history.dtype}{history.shape}. Give rows of {column}.")
    return Column(column.dtype, column.shape, 0 if history is None else history.shape[0], count > episode.length)


def append_rows(writer: ColumnWriter, name: str, column: Column, rows: Rows, directory: Path) -> None:
    """Reads lazy rows a piece at a time. An error of their source is not taken for one of the disk."""
    if column.is_ragged:
        _append_ragged(writer, name, column, rows, directory)
        return
    for part in slices(rows.shape[0], column.row_bytes):
        piece = np.asarray(rows[part])
        promised = (part.stop - part.start, *column.shape)
        if piece.shape != promised or describe(name, piece.dtype, column.shape).dtype != column.dtype:
            raise SchemaError(f"Rows of {name!r} from {part.start} on are {piece.dtype}{piece.shape}, not {column}.")
        for text in piece.tolist() if column.is_text else ():
            check_text(text, f"Each row of {name!r}")
        with writing(directory):
            writer.append(piece.astype(column.dtype, copy=False))


def _append_ragged(writer: ColumnWriter, name: str, column: Column, rows: Rows, directory: Path) -> None:
    for start in range(0, rows.shape[0], _RAGGED_ROWS_AT_ONCE):
        count = min(_RAGGED_ROWS_AT_ONCE, rows.shape[0] - start)
        arrays = [np.asarray(row) for row in rows[start : start + count]]
        if len(arrays) != count or any(
            not a.ndim or describe(name, a.dtype, a.shape[1:]) != column.item for a in arrays
        ):
            raise SchemaError(f"Some of the rows of {name!r} from {start} on are missing, or are not {column}.")
        with writing(directory):
            writer.append(np.fromiter((array.astype(column.dtype, copy=False) for array in arrays), object, count))


def append_episode(writer: ColumnWriter, name: str, column: Column, pieces: Sequence[Rows], directory: Path) -> None:
    """One episode's history and steps. Encoded frames stay so, if the writer takes all of them."""
    pieces = [rows for rows in pieces if rows.shape[0]]
    frames = [encoded for encoded in map(encoded_of, pieces) if encoded is not None and writer.takes(encoded)]
    if [encoded.shape for encoded in frames] == [rows.shape for rows in pieces] and all(
        (encoded.codec, encoded.settings) == (frames[0].codec, frames[0].settings) for encoded in frames
    ):
        for encoded in frames:
            with writing(directory):
                writer.append_encoded(encoded)
    else:
        with writing(directory):
            writer.announce(np.array([sum(rows.shape[0] for rows in pieces)]))
        for rows in pieces:
            append_rows(writer, name, column, rows, directory)


def finish_segment(files: ColumnFiles, table: Mapping[str, pa.Array], schema: Schema) -> StagedSegment:
    """`table` has the arrays of the episode table."""
    with writing(files.directory):
        columns, written = files.finish()
        written[EPISODES_FILE], _ = arrow.write_table(files.directory / EPISODES_FILE, table)
        platform.sync(files.directory)
    lengths = episode_table.integers_of(table["length"])
    entry = SegmentEntry("", 0, len(lengths), int(lengths.sum()), written, columns, 0, 0)
    return StagedSegment(files.directory, schema, entry)


def writing(directory: Path) -> AbstractContextManager[None]:
    return disk.storage_errors(f"write to {str(directory)!r}")


class SegmentBuilder:
    def __init__(self, directory: Path, codec: CodecArgument = "auto") -> None:
        self._directory, self._choice = directory, CodecChoice(codec)
        self._files: ColumnFiles | None = None
        self._records: list[episode_table.Record] = []
        self._value_bytes = 0
        self.schema = Schema()

    @property
    def episodes(self) -> int:
        return len(self._records)

    @property
    def working_bytes(self) -> int:
        writers = self._files.writers.values() if self._files else ()
        return self._value_bytes + sum(writer.working_bytes for writer in writers)

    def add(self, episode: EpisodeData) -> None:
        """Adds the whole episode or, on any exception, none of it."""
        schema = self.schema.accepting(schema_of(episode))
        record = episode_table.Record(episode.length, episode.source, as_values(episode.meta))
        if not self._records or self._files is None:
            self.abort()
            self._choice.check_names(schema.columns)
            encodings = {name: self._choice.encoding_for(name, column) for name, column in schema.columns.items()}
            with writing(self._directory):
                self._files = ColumnFiles(self._directory, schema.columns, encodings)
        marks = [(writer, writer.mark()) for writer in self._files.writers.values()]
        before = len(self._records), self.schema, self._value_bytes
        try:
            for name, column in schema.columns.items():
                pieces = [rows for rows in (episode.history.get(name), episode.columns[name]) if rows is not None]
                append_episode(self._files.writers[name], name, column, pieces, self._directory)
            self._records.append(record)
            self.schema = schema
            self._value_bytes += sum(len(v.item()) if v.dtype == TEXT else v.nbytes for v in record.values.values())
        except BaseException:
            for writer, mark in marks:
                writer.roll_back(mark)
            count, self.schema, self._value_bytes = before
            del self._records[count:]
            raise

    def finish(self) -> StagedSegment:
        if not self._records or self._files is None:
            raise SchemaError("A segment needs at least one episode.")
        return finish_segment(self._files, episode_table.to_arrays(self._records, self.schema.values), self.schema)

    def abort(self) -> None:
        self._files, self._records, self.schema, self._value_bytes = None, [], Schema(), 0
        shutil.rmtree(self._directory, ignore_errors=True)
