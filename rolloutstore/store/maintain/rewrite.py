"""Copies stored episodes into a new segment, column by column. Compaction, repair, saving and merging share it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.format.codec_choice import CodecChoice, automatic, encoding_of
from rolloutstore.format.codecs.chunks import AUTO
from rolloutstore.format.codecs.parts import PARTS
from rolloutstore.format.codecs.table import ARROW
from rolloutstore.format.schema import Column, Schema
from rolloutstore.format.segment import Location, SegmentEntry, gaps_of
from rolloutstore.format.storage import ColumnWriter, Encoding, Written
from rolloutstore.kernel.source import Indices
from rolloutstore.pictures import Size
from rolloutstore.store.read.contents import Contents
from rolloutstore.store.read.episode_table import large_integers
from rolloutstore.store.write.builder import StagedSegment, finish_segment, writing
from rolloutstore.store.write.column_files import ColumnFiles

_KEEPING = Encoding(AUTO, {}, True)  # unlike Arrow, it keeps even the smallest frames encoded
_LOSSY_RATIO = 16  # about what JPEG makes of camera frames


def rewrite(
    episodes: Contents,
    names: Collection[str],
    directory: Path,
    *,
    choice: CodecChoice | None = None,
    sizes: Mapping[str, Size] | None = None,
    keep_ids: bool = True,
) -> StagedSegment:
    """Each column keeps its codec, unless `choice` names another or `sizes` has a new size for its pictures."""
    stored = {name: episodes.schema.columns[name] for name in names}
    sizes = sizes or {}
    columns = {name: resized_column(column, sizes.get(name)) for name, column in stored.items()}
    entries = [entry for entry, _ in episodes.by_segment()]
    encodings = {
        name: (choice and choice.named_for(name, column))
        or kept_encoding([entry.columns[name] for entry in entries], name, column, has_new_rows=column != stored[name])
        for name, column in columns.items()
    }
    with writing(directory):
        files = ColumnFiles(directory, columns, encodings)
        for name, writer in files.writers.items():
            is_resized = columns[name] != stored[name]
            episodes.column(name).copy_to(_Resizing(writer, name, sizes[name]) if is_resized else writer)
    table = episodes.table().drop_columns("id")
    arrays = {name: table[name].combine_chunks() for name in table.schema.names if table[name].null_count < len(table)}
    values = episodes.schema.values
    staged = finish_segment(files, arrays, Schema(columns, values, large_integers=large_integers(table, values)))
    return replace(staged, entry=staged.entry.changed(gaps=gaps_of(episodes.ids))) if keep_ids else staged


def resized_column(column: Column, size: Size | None) -> Column:
    return column if size is None else replace(column, shape=pictures.resized_shape(column.shape, size))


def kept_encoding(locations: Sequence[Location], name: str, column: Column, *, has_new_rows: bool) -> Encoding:
    """The lossless codec that the locations have in common, or else "auto", which keeps encoded frames as they are."""
    if any(map(has_encoded_frames, locations)):
        return _KEEPING
    first = encoding_of(locations[0])
    if any((location.codec, location.settings) != (first.codec.name, first.settings) for location in locations):
        return automatic(column)
    if has_new_rows and not first.codec.suits(name, column):
        return automatic(column)
    return first._replace(automatic=all(location.automatic for location in locations))


def update_encodings(location: Location, name: str, column: Column, choice: CodecChoice) -> tuple[Encoding, Encoding]:
    """For a segment's other episodes, which must lose nothing and keep their frames, and for the updated one."""
    kept = kept_encoding([location], name, column, has_new_rows=True)
    new = choice.named_for(name, column) or kept
    if not (new.codec.is_lossy or has_encoded_frames(location)):
        return new, new
    return _KEEPING if kept.codec is ARROW else kept, new


def has_encoded_frames(location: Location) -> bool:
    return encoding_of(location).codec.is_lossy or location.codec == PARTS.name


def stored_alike(first: SegmentEntry, second: SegmentEntry, *, exactly: bool) -> bool:
    """Whether one segment can hold both without a change of codec, or else with none but what "auto" chose."""

    def alike(a: Location, b: Location) -> bool:
        if (a.codec, a.settings) == (b.codec, b.settings):
            return True
        return not exactly and a.automatic and b.automatic and {a.codec, b.codec} == {"lz4", "raw"}

    columns = first.columns
    return columns.keys() == second.columns.keys() and all(alike(columns[n], second.columns[n]) for n in columns)


def working_bytes(entry: SegmentEntry, schema: Schema, choice: CodecChoice | None = None) -> int:
    """What the segment's episodes count towards a segment's size, also once they are stored under `choice`.

    That is their decoded rows, but text, values, JPEG and video as they are stored.
    """
    texts = {location.file for name, location in entry.columns.items() if schema.columns[name].is_text}
    total = sum(entry.files[file].size for file in {entry.table, *texts})
    for name, location in entry.columns.items():
        column = schema.columns[name]
        named = choice.named_for(name, column) if choice else None
        is_lossy = named is not None and named.codec.is_lossy
        if has_encoded_frames(location) and (named is None or named.automatic or is_lossy):
            total += sum(entry.files[file].size for file in entry.files_of(name))
        elif location.file not in texts:
            total += entry.rows(column) * column.row_bytes // (_LOSSY_RATIO if is_lossy else 1)
    return total * entry.live_steps // entry.steps


class _Resizing(ColumnWriter):
    def __init__(self, writer: ColumnWriter, name: str, size: Size) -> None:
        self._writer, self._name, self._size = writer, name, size

    def announce(self, counts: Indices) -> None:
        self._writer.announce(counts)

    def append(self, rows: NDArray[Any]) -> None:
        self._writer.append(pictures.resized_column(self._name, rows, self._size))

    def mark(self) -> Any:
        return self._writer.mark()

    def roll_back(self, mark: Any) -> None:
        self._writer.roll_back(mark)

    def finish(self) -> Written:
        return self._writer.finish()
