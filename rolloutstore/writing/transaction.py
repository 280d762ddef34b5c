"""The one way to change a store: lock, reread the manifest, move staged files in, swap the manifest."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from rolloutstore import platform
from rolloutstore.errors import PathExistsError, RolloutStoreError, StorageError, UnsupportedFormatError
from rolloutstore.format import disk
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.files import LocalFiles
from rolloutstore.format.history import record_checksum
from rolloutstore.format.manifest import (
    ATTACHMENTS,
    LOCK,
    MANIFEST,
    Manifest,
    check_same_store,
    position_of,
    read_manifest,
    with_pages_written,
    write_manifest,
)
from rolloutstore.format.manifest_document import SideFile
from rolloutstore.format.schema import Schema, would_round
from rolloutstore.format.segment import SEGMENTS, SegmentEntry, file_stem, top_name
from rolloutstore.store.episode_table import large_integers
from rolloutstore.store.open_segment import OpenSegment
from rolloutstore.writing.new_segment import StagedSegment

# What schedulers and users send to ask a program to stop. Timers are left alone, so that timeouts still work.
_NAMES = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def handlers_deferred() -> Iterator[None]:
    """The handlers of signals that arrive meanwhile run on exit. Plain Ctrl-C still interrupts."""
    is_main = threading.current_thread() is threading.main_thread()  # Python runs handlers in no other
    found = {number: signal.getsignal(number) for number in _SIGNALS if is_main}
    handlers = {n: h for n, h in found.items() if callable(h) and h is not signal.default_int_handler}
    if not handlers:
        yield
        return
    arrived: dict[int, FrameType | None] = {}
    holding_process: int | None = os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        if holding_process == os.getpid():
            arrived[number] = frame
        else:  # in a forked child, or if another handler raised while they were being put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        try:
            for number, handler in handlers.items():
                if signal.getsignal(number) is hold:
                    signal.signal(number, handler)
        finally:
            holding_process = None
            with ExitStack() as later:  # one handler's exception must not stop the others
                for number, frame in reversed(arrived.items()):
                    later.callback(handlers[number], number, frame)


_held = threading.local()


class Change:
    """The manifest as it will be, and the files that have to move for it."""

    def __init__(self, root: Path, manifest: Manifest) -> None:
        self.root = root
        self.manifest = self._before = manifest
        self.generation = manifest.generation + 1
        self._moves: list[tuple[Path, Path]] = []
        self._attached: dict[str, bytes] = {}
        self.visible: bool | None = False
        """After an error, whether readers see the change all the same. None if that could not be learned."""

    def update(self, **fields: Any) -> None:
        self.manifest = replace(self.manifest, **fields)

    def update_schema(self, **fields: Any) -> None:
        self.update(schema=replace(self.manifest.schema, **fields))

    def append(self, staged: StagedSegment) -> None:
        """Newly recorded episodes. Their rows of a replaced column are on the old scale, so they do not count yet."""
        schema = self.manifest.schema.accepting(staged.schema)
        check_widening(self.root, self._before, schema)
        entry = self.place(staged, self.manifest.next_id)
        for name in schema.replaced:
            if staged.schema.has(name):
                entry = entry.with_missing(name, np.ones(entry.episodes, bool))
        self.update(schema=schema, segments=(*self.manifest.segments, entry), next_id=entry.end_id)

    def place(self, staged: StagedSegment, first_id: int) -> SegmentEntry:
        """Names a staged segment. The caller lists the entry in the manifest."""
        entry = staged.entry.changed(name=f"{first_id:010d}-{self.generation}", first_id=first_id)
        _check_staged(staged.directory, entry.files)
        self._moves.append((staged.directory, self.root / entry.folder))
        return entry

    def with_files(
        self, entry: SegmentEntry, folder: Path, files: Mapping[str, FileEntry], **members: Any
    ) -> SegmentEntry:
        """Moves new files into a segment, and returns its entry with these members. The caller lists it."""
        _check_staged(folder, files)
        self._moves += [(folder / top, self.root / entry.folder / top) for top in set(map(top_name, files))]
        return entry.changed(files=dict(files), **members)

    def swap(self, old: SegmentEntry, new: Sequence[SegmentEntry]) -> None:
        segments = self.manifest.segments
        at = position_of(segments, old.first_id)
        self.update(segments=segments[:at] + tuple(new) + segments[at + 1 :])

    def replace_entries(self, entries: Iterable[SegmentEntry]) -> None:
        """Each takes the place of the listed one of its name."""
        changed = {entry.name: entry for entry in entries}
        self.update(segments=tuple(changed.get(entry.name, entry) for entry in self.manifest.segments))

    def open_segment(self, entry: SegmentEntry) -> OpenSegment:
        """Also of a segment that this change brings in."""
        staged = next((str(staged) for staged, target in self._moves if target.name == entry.name), None)
        return OpenSegment(LocalFiles(self.root), entry, self.manifest.uuid, staged)

    def attach(self, name: str, data: bytes) -> None:
        self._attached[name] = data

    def detach(self, name: str) -> None:
        self.update(attachments={key: file for key, file in self.manifest.attachments.items() if key != name})

    def land(self) -> None:
        same_attrs = repr(self.manifest.attrs) == repr(self._before.attrs)  # 1 equals True
        if self.manifest == self._before and same_attrs and not self._attached:
            return
        self._write_attachments()
        self._move_files()
        after = with_pages_written(self.root, replace(self.manifest, generation=self.generation))
        for path in _retired(self._before, after):
            # The grace period of a retired file runs from its modification time.
            with suppress(FileNotFoundError, PermissionError):
                if is_inside(self.root, self.root / path):
                    os.utime(self.root / path)
        record_checksum(self.root, self._before.generation)
        self.visible = None
        try:
            write_manifest(self.root, after)
        except OSError:
            # Asked while the lock is held: afterwards another writer may take this generation.
            with suppress(RolloutStoreError):
                self.visible = read_manifest(self.root).generation == self.generation
            raise
        self.visible = True

    def _move_files(self) -> None:
        folders = {target.parent for _, target in self._moves}
        for folder in folders:
            if folder.name != SEGMENTS and not is_inside(self.root, folder):
                raise StorageError(
                    f"{str(folder)!r} is reached through a symbolic link, so it may be another store's, which would "
                    "delete the new files. Copy the store without links first, as `cp -rL` does."
                )
            if not folder.is_dir():
                disk.make_directory(folder)
        for staged, target in self._moves:
            # Only an attempt at this same generation that never landed can have left this name.
            if target.is_dir() and is_inside(self.root, target):
                shutil.rmtree(target)
            platform.replace(staged, target)
        for folder in folders:
            platform.sync(folder)

    def _write_attachments(self) -> None:
        if self._attached:
            folder = self.root / ATTACHMENTS
            disk.make_directory(folder)
            for number, (name, data) in enumerate(self._attached.items()):
                file = f"{self.generation}-{number}-{file_stem(name)}"
                entry = disk.write_durably(folder / file, data)
                self.update(attachments={**self.manifest.attachments, name: SideFile(file, entry.size, entry.crc32c)})
            platform.sync(folder)


def is_inside(root: Path, path: Path) -> bool:
    """Whether no symbolic link lies on the way from the store's root to the path, or at its end."""
    steps = path.relative_to(root)
    return not any((root / step).is_symlink() for step in (steps, *list(steps.parents)[:-1]))


def check_widening(root: Path, manifest: Manifest, schema: Schema) -> None:
    """Raises if a value of integers would become one of floats, and so round one that is stored."""
    names = [name for name, value in manifest.schema.values.items() if schema.values.get(name, value) != value]
    for entry in manifest.segments if names else ():
        table = OpenSegment(LocalFiles(root), entry, manifest.uuid).stored_table()
        for name in large_integers(table, names):
            raise would_round(name)


def _check_staged(folder: Path, files: Mapping[str, FileEntry]) -> None:
    for name, entry in files.items():
        disk.check_scratch(folder / name, entry.size)


def _retired(before: Manifest, after: Manifest) -> Iterable[str]:
    kept = {page.listed for page in after.pages}
    pages = [page for page in before.pages if page.listed not in kept]
    yield from (file for page in pages for file in page.files)
    for segment in chain(*(page.entries for page in pages), before.unpaged):
        now = after.segment_like(segment)
        if now is None:
            yield segment.folder
        elif now is not segment:
            yield from (f"{segment.folder}/{top_name(f)}" for f in segment.files if f not in now.files)
    for name, attachment in before.attachments.items():
        if after.attachments.get(name) != attachment:
            yield f"{ATTACHMENTS}/{attachment.file}"


def is_changing_a_store() -> bool:
    """Whether this thread holds a store's lock."""
    return bool(getattr(_held, "roots", None))


@contextmanager
def store_lock(root: Path) -> Iterator[None]:
    roots = vars(_held).setdefault("roots", set())
    if root in roots:
        raise StorageError(f"A change of {str(root)!r} was begun in the middle of another, as by a timer's handler.")
    with handlers_deferred(), closing(platform.FileLock(root / LOCK)) as lock:
        try:
            roots.add(root)
            lock.acquire()
            yield
        finally:
            roots.discard(root)


@contextmanager
def transaction(root: Path, uuid: str | None = None) -> Iterator[Change]:
    """Lands the change whole and durably on exit, or not at all. With `uuid`, only in that store."""
    if not (root / MANIFEST).is_file():
        read_manifest(root)  # says why, before the lock file is created in a foreign folder
    with disk.storage_errors(f"commit to {str(root)!r}"), store_lock(root):
        change = Change(root, read_manifest(root))
        check_same_store(change.manifest, uuid or change.manifest.uuid, root)
        yield change
        change.land()


def create_store(root: Path, **fields: Any) -> Manifest:
    """Makes an empty store with these manifest fields, unless there is a store already."""
    with disk.storage_errors(f"create a store at {str(root)!r}"):
        _check_destination(root)
        disk.make_directory(root)
        with store_lock(root):
            if not (root / MANIFEST).exists():
                _check_destination(root)
                platform.sync(root)  # the lock file first: it is how a half-made store is known for one
                disk.make_directory(root / SEGMENTS)
                write_manifest(root, Manifest(uuid.uuid4().hex, **fields))
            return read_manifest(root)


def _check_destination(root: Path) -> None:
    if not root.exists() or (root.is_dir() and not any(root.iterdir())):
        return
    try:
        read_manifest(root)
    except UnsupportedFormatError:
        # With the lock file, this is a store that is being created, or one of a later format.
        if not (root / LOCK).exists():
            raise PathExistsError(
                f"{str(root)!r} already holds something that is not a store. Choose a new path or an empty folder."
            ) from None
