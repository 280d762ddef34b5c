"""Writes a plan: workers stage segments, and this process commits them in order."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rolloutstore.errors import PathExistsError, SchemaError, SourceError
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.manifest import Manifest, read_attachment
from rolloutstore.format.schema import Column
from rolloutstore.ingest.journal import ATTACHMENT, Journal, encode
from rolloutstore.ingest.plan import Plan, Selection
from rolloutstore.ingest.protocol import Part, SourceEpisode
from rolloutstore.ingest.report import Problem, progress_bar, refusal
from rolloutstore.ingest.rows import FileError, LateDamageError
from rolloutstore.ingest.source import Source
from rolloutstore.ingest.stored_form import StoredForm
from rolloutstore.ingest.survey import read_part
from rolloutstore.media.encoded import MediaError, encoded_of
from rolloutstore.workers import Workers
from rolloutstore.writing.garbage import collect
from rolloutstore.writing.new_segment import EpisodeData, SegmentBuilder, StagedSegment
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import Change, transaction

# A large file spans many segments. Each worker keeps the part that it is in, so that it is opened and cut once.
_open = threading.local()


class _Staged(NamedTuple):
    segment: StagedSegment | None
    episodes: int  # dealt with, the failed ones too
    failures: list[tuple[str, int, str]]  # the part, the episode in it, and why


def _stage(form: StoredForm, skip: bool, threads: int, selections: list[Selection], folder: Path) -> _Staged:
    # A cluster runs a task again when its worker dies, so each attempt has its own folder.
    builder, failures = SegmentBuilder(folder / uuid.uuid4().hex, form.codecs), []
    choice, columns = CodecChoice(form.codecs), form.columns
    for part, fingerprint, indices in selections:
        for index in indices:
            try:
                episode = _episode(form.source, part, fingerprint, index)
                place = form.source.place(part.name, episode.label)
                builder.add(_with_frames_checked(form.of(part, episode), choice, columns, place, threads))
            except (SourceError, SchemaError) as error:
                _forget_open_part()
                failures.append((part.name, index, _failure(error, form.source.place(part.name), index, skip)))
    count = sum(len(selection.episodes) for selection in selections)
    return _Staged(builder.finish() if builder.episodes else None, count, failures)


def _failure(error: Exception, place: str, index: int, skip: bool) -> str:
    """Why an episode is skipped. Raises if it may not be."""
    text = str(error) if isinstance(error, FileError) or place in str(error) else f"{place}: {error}"
    if isinstance(error, LateDamageError) and index > 0:
        raise SourceError(
            f"{text} Its earlier episodes may be wrong too, so it cannot be skipped. "
            "Restore or remove it, and convert into a new store."
        ) from error
    if not skip:
        raise (refusal([Problem(text)], skip) if isinstance(error, SourceError) else type(error)(text)) from error
    return text


def _with_frames_checked(
    episode: EpisodeData, choice: CodecChoice, columns: dict[str, Column], place: str, threads: int
) -> EpisodeData:
    """Frames that are stored still encoded are decoded once now, so that training never meets a corrupt one."""

    @contextmanager
    def blame(name: str) -> Iterator[None]:
        try:
            yield
        except MediaError as error:
            raise SourceError(f"{place}: in {name!r}, {error}.") from error

    def checked(name: str, rows: Any) -> Any:
        encoded = encoded_of(rows)
        if encoded is None or not choice.encoding_for(name, columns[name]).keeps(encoded):
            return rows
        return encoded.checked(threads, partial(blame, name))

    steps, history = ({name: checked(name, own[name]) for name in own} for own in (episode.columns, episode.history))
    return replace(episode, columns=steps, history=history)


def _episode(source: Source, part: Part, fingerprint: str, index: int) -> SourceEpisode:
    key = (source.run, part.name)
    if getattr(_open, "key", None) != key:
        _forget_open_part()
        episodes = read_part(source, part)
        if source.fingerprint(part) != fingerprint:
            raise SourceError("it changed during the conversion. Run the command again when it is complete.")
        _open.key, _open.episodes = key, episodes
    episode: SourceEpisode = _open.episodes[index]
    if index == len(_open.episodes) - 1:
        _forget_open_part()
    return episode


def _forget_open_part() -> None:
    vars(_open).clear()


class Run:
    """Commits to a store that no other conversion may touch meanwhile."""

    def __init__(self, root: Path, manifest: Manifest, journal: Journal, journals: list[Journal], plan: Plan) -> None:
        self._root, self._journal, self._journals, self._plan = root, journal, journals, plan
        self._expected = _progress_of(manifest)
        self._was_empty = manifest.next_id == 0
        # Until its first run ends, a store has no replaced files that a reader could still need.
        self._grace = None if manifest.conversion is None or manifest.conversion["finished"] else 0
        self._done = self.added = 0

    def write(self, workers: Workers, skip: bool, progress: bool) -> None:
        if self._plan.segments:
            collect(self._root, self._grace)  # what an interrupted run left may be filling the disk
            with self._commit() as change:
                change.attach(ATTACHMENT, encode(self._journals))
                earlier, plan = Manifest("") if self._was_empty else change.manifest, self._plan
                change.update(alignment=earlier.alignment or plan.alignment, attrs=plan.attrs | dict(earlier.attrs))
            try:
                self._write_segments(workers, skip, progress)
            finally:
                _forget_open_part()
        if self._was_empty and not self.added:
            raise refusal([Problem(text) for text in self._journal.skipped], skip)
        self._journal.close_queue(self._done)
        with self._commit(finished=True) as change:
            if read_attachment(self._root, change.manifest, ATTACHMENT) != encode(self._journals):
                change.attach(ATTACHMENT, encode(self._journals))
        collect(self._root, self._grace)

    def _write_segments(self, workers: Workers, skip: bool, progress: bool) -> None:
        plan = self._plan
        # One long recording is one segment, whose frames then get the cores that no other segment needs.
        threads = 1 if workers.executor else max(1, workers.count // len(plan.segments))
        stage = partial(_stage, plan.form, skip, threads)
        with (
            Staging(self._root) as staging,
            workers.results(stage, [(selections, staging.new_directory()) for selections in plan.segments]) as results,
            progress_bar("Converting", plan.episodes, "episode", progress) as bar,
        ):
            for segment, episodes, failures in results:
                self._done += episodes
                for name, index, message in failures:
                    self._journal.entries[name].failed.append(index)
                    self._journal.skipped.append(message)
                with self._commit() as change:
                    if segment is not None:
                        change.append(segment)
                    if failures:
                        change.attach(ATTACHMENT, encode(self._journals))
                self.added += episodes - len(failures)
                bar.update(episodes)

    @contextmanager
    def _commit(self, finished: bool = False) -> Iterator[Change]:
        with transaction(self._root) as change:
            if _progress_of(change.manifest) != self._expected:
                raise PathExistsError(f"Another conversion is writing to {str(self._root)!r}. Let that one finish.")
            state = {**(change.manifest.conversion or {}), "finished": finished, "done": 0 if finished else self._done}
            state["segment_bytes"] = self._plan.segment_bytes
            if finished:
                del state["segment_bytes"]
            change.update(conversion=state)
            yield change
        self._expected = _progress_of(change.manifest)


def _progress_of(manifest: Manifest) -> tuple[Any, ...]:
    state = manifest.conversion or {}
    return state.get("finished"), state.get("done"), manifest.attachments.get(ATTACHMENT)
