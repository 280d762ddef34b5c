"""Writes a plan: workers stage segments, and this process commits them in order."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rolloutstore.errors import PathExistsError, SchemaError, SourceError
from rolloutstore.format.manifest import Manifest, read_attachment
from rolloutstore.ingest.contract import Contract
from rolloutstore.ingest.journal import ATTACHMENT, Journal, encode, episode_name, from_runs
from rolloutstore.ingest.plan import Piece, Plan, located
from rolloutstore.ingest.protocol import SourceEpisode
from rolloutstore.ingest.report import Problem, progress_bar, refusal
from rolloutstore.ingest.rows import FileError, LateDamageError
from rolloutstore.ingest.source import Source
from rolloutstore.ingest.survey import read_unit, stamp_of
from rolloutstore.ingest.workers import Workers
from rolloutstore.writing.garbage import collect
from rolloutstore.writing.new_segment import SegmentBuilder, StagedSegment
from rolloutstore.writing.staging import Staging
from rolloutstore.writing.transaction import Change, transaction

# A large file spans many segments. Each worker keeps the one it is in, so it is opened and scanned once.
_open = threading.local()


@dataclass(frozen=True)
class Staged:
    segment: StagedSegment | None
    episodes: int  # dealt with, the failed ones too
    failures: list[tuple[str, int, str]]  # the unit, the episode in it, and why


def stage(source: Source, contract: Contract, prefix: str, pieces: list[Piece], directory: Path, skip: bool) -> Staged:
    # A cluster runs a task again when its worker dies, so each attempt has its own folder.
    builder = SegmentBuilder(directory / uuid.uuid4().hex, contract.codecs(source.options.codec))
    failures, count = [], 0
    for piece in pieces:
        name = piece.unit.name
        for index in from_runs(piece.episodes):
            count += 1
            try:
                episode = _episode(source, piece, index, directory.parent)
                where = located(source, name, episode.label)
                builder.add(contract.apply(episode, episode_name(prefix, name, episode.label), where))
            except (SourceError, SchemaError) as error:
                forget_open_unit()
                message = str(error)
                if not isinstance(error, FileError) and str(source.root / name) not in message:
                    message = f"{source.root / name}: {message}"
                if isinstance(error, LateDamageError) and index > 0:
                    raise SourceError(
                        f"{message} Its earlier episodes may be wrong too, so it cannot be skipped. "
                        "Restore or remove it, and convert into a new store."
                    ) from error
                if not skip:
                    raise (
                        refusal([Problem(message)], skip) if isinstance(error, SourceError) else type(error)(message)
                    ) from error
                failures.append((name, index, message))
    return Staged(builder.finish() if builder.episodes else None, count, failures)


def _episode(source: Source, piece: Piece, index: int, run: Path) -> SourceEpisode:
    if getattr(_open, "key", None) != (run, piece.unit.name):
        forget_open_unit()
        episodes = read_unit(piece.unit, source)
        if stamp_of(piece.unit, source) != piece.stamp:
            raise SourceError("it changed during the conversion. Run the command again when it is complete.")
        _open.key, _open.episodes = (run, piece.unit.name), episodes
    episode: SourceEpisode = _open.episodes[index]
    if index == len(_open.episodes) - 1:
        forget_open_unit()
    return episode


def forget_open_unit() -> None:
    vars(_open).clear()


class Run:
    """Commits to a store that no other conversion may touch meanwhile."""

    def __init__(self, root: Path, manifest: Manifest, journal: Journal, journals: list[Journal], plan: Plan) -> None:
        self._root, self._journal, self._journals, self._plan = root, journal, journals, plan
        self._expected = _mark(manifest)
        self._was_empty = manifest.next_id == 0
        # Until its first run ends, a store has no replaced files that a reader could still need.
        self._grace = None if manifest.conversion is None or manifest.conversion["finished"] else 0
        self.done = self.added = 0

    def write(self, source: Source, workers: Workers, skip: bool, progress: bool) -> None:
        plan, journal = self._plan, self._journal
        if plan.segments:
            collect(self._root, self._grace)  # what an interrupted run left may be filling the disk
            with self._commit() as change:
                change.attach(ATTACHMENT, encode(self._journals))
                earlier = Manifest("") if self._was_empty else change.manifest
                change.update(alignment=earlier.alignment or plan.alignment, attrs=plan.attrs | dict(earlier.attrs))
            with Staging(self._root) as staging:
                tasks = [
                    (source, journal.contract, journal.prefix, pieces, staging.new_directory(), skip)
                    for pieces in plan.segments
                ]
                try:
                    with (
                        workers.results(stage, tasks) as results,
                        progress_bar("Converting", plan.episodes, "episode", progress) as bar,
                    ):
                        for staged in results:
                            self._append(staged)
                            bar.update(staged.episodes)
                finally:
                    forget_open_unit()
        if self._was_empty and not self.added:
            raise refusal([Problem(text) for text in journal.skipped], skip)
        journal.close_queue(self.done)
        with self._commit(finished=True) as change:
            if read_attachment(self._root, change.manifest, ATTACHMENT) != encode(self._journals):
                change.attach(ATTACHMENT, encode(self._journals))
        collect(self._root, self._grace)

    def _append(self, staged: Staged) -> None:
        self.done += staged.episodes
        for name, index, message in staged.failures:
            self._journal.entries[name].failed.append(index)
            self._journal.skipped.append(message)
        with self._commit() as change:
            if staged.segment is not None:
                change.append(staged.segment)
            if staged.failures:
                change.attach(ATTACHMENT, encode(self._journals))
        self.added += staged.episodes - len(staged.failures)

    @contextmanager
    def _commit(self, finished: bool = False) -> Iterator[Change]:
        with transaction(self._root) as change:
            if _mark(change.manifest) != self._expected:
                raise PathExistsError(f"Another conversion is writing to {str(self._root)!r}. Let that one finish.")
            state = {**(change.manifest.conversion or {}), "finished": finished, "done": 0 if finished else self.done}
            state["segment_bytes"] = self._plan.segment_bytes
            if finished:
                del state["segment_bytes"]
            change.update(conversion=state)
            yield change
        self._expected = _mark(change.manifest)


def _mark(manifest: Manifest) -> tuple[Any, ...]:
    state = manifest.conversion or {}
    return state.get("finished"), state.get("done"), manifest.attachments.get(ATTACHMENT)
