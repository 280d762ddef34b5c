"""Copies stored episodes into a new segment, column by column. Compaction, repair, saving and merging share it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore import pictures
from rolloutstore.format.codec_choice import CodecChoice, automatic, encoding_of, has_encoded_frames
from rolloutstore.format.codecs.cameras import VIDEO, as_damage
from rolloutstore.format.codecs.chunks import AUTO
from rolloutstore.format.codecs.parts import PARTS
from rolloutstore.format.codecs.table import ARROW
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.files import BadFileError
from rolloutstore.format.manifest import Manifest
from rolloutstore.format.schema import Column, Schema, extra_rows
from rolloutstore.format.segment import Location, SegmentEntry, gaps_of
from rolloutstore.format.storage import ColumnWriter, Encoding, Storage, blank_rows, slices
from rolloutstore.indices import Indices
from rolloutstore.media.encode import encode_exactly
from rolloutstore.media.video import VideoRows
from rolloutstore.pictures import Size
from rolloutstore.store.episode_table import large_integers
from rolloutstore.store.open_segment import OpenSegment
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.writing.new_segment import ColumnFiles, StagedSegment, finish_segment, writing

_KEEPING = Encoding(AUTO, {}, True)  # unlike Arrow, it keeps even the smallest frames encoded
_LOSSY_RATIO = 16  # about what JPEG makes of camera frames


def rewrite(
    episodes: Snapshot,
    names: Collection[str],
    directory: Path,
    *,
    choice: CodecChoice | None = None,
    sizes: Mapping[str, Size] | None = None,
    keep_ids: bool = True,
    drops_hidden_frames: bool = False,
) -> StagedSegment:
    """Each column keeps its codec, unless `choice` names another or `sizes` has a new size for its pictures.

    With `drops_hidden_frames`, videos lose the frames that these episodes need only for decoding their own.
    """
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
            resize = partial(pictures.resized_column, name, size=sizes[name]) if columns[name] != stored[name] else None
            drops = drops_hidden_frames and any(may_hold_video(entry.columns[name]) for entry in entries)
            for run in consecutive_runs(episodes) if drops else [episodes]:
                run.column(name).visit(partial(_copy_rows, writer, resize=resize, drops_hidden_frames=drops))
    table = episodes.stored_table().drop_columns("id")
    arrays = {name: table[name].combine_chunks() for name in table.schema.names if table[name].null_count < len(table)}
    values = episodes.schema.values
    staged = finish_segment(files, arrays, Schema(columns, values, large_integers=large_integers(table, values)))
    entry = staged.entry.changed(gaps=gaps_of(episodes.ids) if keep_ids else "")
    for name in (*columns, *values):
        if (marked := episodes.marked_missing(name)) is not None:
            entry = entry.with_missing(name, marked)
    return replace(staged, entry=entry)


def consecutive_runs(episodes: Snapshot) -> list[Snapshot]:
    """Episodes that followed each other in their video, as far as their ids tell."""
    is_cut = (np.diff(episodes.ids) != 1) | episodes.manifest.reordered
    runs = np.split(np.arange(len(episodes)), np.flatnonzero(is_cut) + 1)
    return [episodes.take(run) for run in runs]


def has_lost_frames(manifest: Manifest) -> bool:
    """Whether episodes have left the store or were updated, so that their neighbours' videos may have their frames."""
    videos = {name for entry in manifest.segments for name, at in entry.columns.items() if may_hold_video(at)}
    return bool(videos) and (manifest.episodes < manifest.next_id or not videos.isdisjoint(manifest.schema.edited))


def may_hold_video(location: Location) -> bool:
    return location.codec in (VIDEO.name, PARTS.name)


class ColumnPatch:
    """New files for some columns of a segment that exists. In order, each episode keeps its rows or gets new ones.

    `stored_as` has the columns' names in the segment, where those differ.
    """

    def __init__(
        self,
        segment: OpenSegment,
        entry: SegmentEntry,
        columns: Mapping[str, Column],
        choice: CodecChoice,
        directory: Path,
        *,
        stored_as: Mapping[str, str] | None = None,
        drops_hidden_frames: bool = False,
    ) -> None:
        self.directory, self._segment, self._entry, self._columns = directory, segment, entry, columns
        self._keys, self._drops_hidden_frames = stored_as or {name: name for name in columns}, drops_hidden_frames
        self._steps_before: Indices = np.append(0, np.cumsum(segment.lengths()))
        self._old: dict[str, Encoding] = {}
        self._new: dict[str, Encoding] = {}
        for name, column in columns.items():
            location = entry.columns.get(self._keys[name])
            self._old[name], self._new[name] = _patch_encodings(location, name, column, choice)
        with writing(directory):
            self._files = ColumnFiles(directory, columns, self._old, joining=True)

    def new_rows(self, name: str) -> ColumnWriter:
        """Where the rows of the next episodes go."""
        self._files.switch(name, self._new[name])
        return self._files.writers[name]

    def keep(self, name: str, first: int, stop: int) -> None:
        """The episodes of these ranks. If the segment lacks the column, they get blank rows."""
        if first < stop:
            self._keep_rows(name, self._bounds(name, first, stop))

    def keep_history(self, name: str, rank: int) -> None:
        if history := self._columns[name].history:
            self._keep_rows(name, self._bounds(name, rank, rank) + np.array([0, history]))

    def finish(self) -> tuple[dict[str, Location], dict[str, FileEntry]]:
        """The new locations, by the columns' names in the segment, and their files."""
        with writing(self.directory):
            locations, files = self._files.finish()
        return {self._keys[name]: location for name, location in locations.items()}, files

    def _bounds(self, name: str, first: int, stop: int) -> Indices:
        return self._steps_before[first : stop + 1] + np.arange(first, stop + 1) * extra_rows(self._columns[name])

    def _keep_rows(self, name: str, bounds: Indices) -> None:
        column, key, writer = self._columns[name], self._keys[name], self._files.writers[name]
        self._files.switch(name, self._old[name])
        with writing(self.directory):
            if key in self._entry.columns:
                with self._segment.reading(self._entry.columns[key].file):
                    storage = self._segment.storage(self._entry, key, column)
                    _copy_rows(writer, storage, bounds, drops_hidden_frames=self._drops_hidden_frames)
                return
            writer.announce(np.diff(bounds))
            for part in slices(int(bounds[-1] - bounds[0]), column.row_bytes):
                writer.append(blank_rows(column, part.stop - part.start))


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


def _patch_encodings(
    location: Location | None, name: str, column: Column, choice: CodecChoice
) -> tuple[Encoding, Encoding]:
    """For the episodes that stay, which must lose nothing and keep their frames, and for those that get new rows."""
    if location is None:
        return choice.encoding_for(name, column), choice.encoding_for(name, column)
    kept = kept_encoding([location], name, column, has_new_rows=True)
    new = choice.named_for(name, column) or kept
    if not (new.codec.is_lossy or has_encoded_frames(location)):
        return new, new
    return _KEEPING if kept.codec is ARROW else kept, new


def stored_alike(first: SegmentEntry, second: SegmentEntry, *, exactly: bool) -> bool:
    """Whether one segment can hold both without a change of codec, or else with none but what "auto" chose."""

    def alike(a: Location, b: Location) -> bool:
        if (a.codec, a.settings) == (b.codec, b.settings):
            return True
        return not exactly and a.automatic and b.automatic and {a.codec, b.codec} <= {"lz4", "raw", "zstd"}

    columns = first.columns
    return columns.keys() == second.columns.keys() and all(alike(columns[n], second.columns[n]) for n in columns)


def working_bytes(entry: SegmentEntry, schema: Schema, choice: CodecChoice | None = None) -> int:
    """What the segment's episodes count towards a segment's size, also once they are stored under `choice`.

    That is their decoded rows, but text, rows of changing length, values, JPEG and video as they are stored.
    """
    texts = {location.file for name, location in entry.columns.items() if schema.columns[name].in_array.is_text}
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


def _copy_rows(
    writer: ColumnWriter,
    storage: Storage,
    bounds: Indices,
    *,
    resize: Callable[[NDArray[Any]], NDArray[Any]] | None = None,
    drops_hidden_frames: bool,
) -> None:
    """Appends all the episodes between these bounds, or none. Encoded frames stay so if the writer takes them.

    Every row passes its checksum, so that damage never gets a fresh one.
    """
    mark = writer.mark()
    try:
        for part, own in storage.parts(bounds):
            start, stop = int(own[0]), int(own[-1])
            with as_damage():
                frames = None if resize else part.encoded(start, stop)
                if frames is not None and writer.takes(frames):
                    if drops_hidden_frames and isinstance(frames, VideoRows):
                        _append_without_hidden_frames(writer, frames)
                    else:
                        writer.append_encoded(frames)
                    continue
            writer.announce(np.diff(own))
            for piece in slices(stop - start, part.column.row_bytes):
                rows = part.read(start + piece.start, start + piece.stop)
                writer.append(resize(rows) if resize else rows)
    except BadFileError:
        writer.roll_back(mark)
        raise


def _append_without_hidden_frames(writer: ColumnWriter, frames: VideoRows) -> None:
    """The frames at the ends that depend on frames outside are encoded anew, without loss."""
    start, stop = frames.independent_part()
    _append_exactly(writer, frames.span(0, start))
    if start < stop:
        writer.append_encoded(frames.span(start, stop))
    _append_exactly(writer, frames.span(stop, len(frames)))


def _append_exactly(writer: ColumnWriter, frames: VideoRows) -> None:
    if not len(frames):
        return
    if (clip := encode_exactly([frames])) is not None:
        writer.append_encoded(clip)
        return
    writer.announce(np.array([len(frames)]))
    for piece in slices(len(frames), math.prod(frames.shape[1:])):
        writer.append(frames[piece])
