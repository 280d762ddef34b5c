"""Copies the files that another copy of a store lacks or has damaged, and then the manifest."""

import json
import math
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, TypeVar

from tqdm import tqdm

from rolloutstore.errors import ArgumentError, CorruptStoreError, PathExistsError, StorageError
from rolloutstore.format import disk
from rolloutstore.format.files import BadFileError, DamageError, Files, LocalFiles, damage_error
from rolloutstore.format.history import HISTORY, checksum_of, recorded_checksum
from rolloutstore.format.manifest import (
    MANIFEST,
    MANIFEST_COPY,
    MAX_MANIFEST_BYTES,
    Manifest,
    check_same_store,
    decode_manifest,
    naming_damage,
    read_manifest,
)
from rolloutstore.format.manifest_document import CHECKSUM_HEADER, parse_document
from rolloutstore.messages import counted, size_text
from rolloutstore.remote.clients import Listed
from rolloutstore.remote.destinations import INCOMING, Advance, Bucket, File, Folder
from rolloutstore.remote.files import RemoteFiles, files_of
from rolloutstore.remote.threads import StoppablePool
from rolloutstore.store.store import ReadOnlyStore, snapshot_of
from rolloutstore.urls import store_root


@dataclass(frozen=True)
class Version:
    """What identifies a manifest, and as much as is known of it."""

    uuid: str
    generation: int
    checksum: bytes
    data: bytes = field(default=b"", compare=False)  # which is copied as it is
    manifest: Manifest | None = field(default=None, compare=False)

    @property
    def files(self) -> set[File]:
        return set(starmap(File, self.manifest.files.items())) if self.manifest else set()


def latest_version(files: Files) -> Version:
    while True:
        data = read_if_there(files, MANIFEST)
        try:
            manifest = decode_manifest(files, MANIFEST, data)
            return Version(manifest.uuid, manifest.generation, checksum_of(data), data, manifest)
        except DamageError:
            read_manifest(files)  # raises why, unless the fault has passed


def salvaged_version(files: Files) -> Version | None:
    """Of a store whose manifest or pages may be damaged. None if there is no store."""
    is_store = False
    for name in (MANIFEST, MANIFEST_COPY):
        data = read_if_there(files, name)
        is_store |= data.startswith(CHECKSUM_HEADER[:10])
        with suppress(DamageError), naming_damage(files, name):
            document, manifest = parse_document(data), None
            with suppress(DamageError):
                manifest = decode_manifest(files, name, data, salvage=True)
            return Version(document.uuid, document.generation, checksum_of(data), data, manifest)
    if is_store:
        raise CorruptStoreError(
            f"Both copies of the manifest of {files.describe()!r} are damaged, so it is unknown whether that store has "
            "changes that would be lost. Copy to a new place."
        )
    return None


def read_if_there(files: Files, name: str) -> bytes:
    try:
        return files.read(name, MAX_MANIFEST_BYTES)
    except BadFileError:
        return b""


def check_ancestor(old: Version, new: Version, history: bytes, there: str, here: str) -> None:
    """The older one lies `there`. The newer one, with its `history`, lies `here`."""
    if old.uuid != new.uuid:
        raise PathExistsError(f"{there} holds another store than {here}, and is never overwritten. Choose a new place.")
    if old.generation > new.generation:
        raise PathExistsError(
            f"{there} has changes that {here} lacks: they are at generations {old.generation} and {new.generation}. "
            "Copy in the other direction, or to a new place."
        )
    recorded = new.checksum if old.generation == new.generation else recorded_checksum(history, old.generation)
    if recorded is None:
        if not (old.manifest and new.manifest and _only_appends(old.manifest, new.manifest)):
            raise PathExistsError(
                f"The history of {here} has no record of generation {old.generation}, which {there} is at, so they "
                "may have diverged. Copy to a new place."
            )
    elif recorded != old.checksum:
        raise PathExistsError(
            f"{there} and {here} have diverged: one was copied or restored, and each then went on differently. "
            "Copy to a new place. `rolloutstore merge` joins the episodes of two stores."
        )


def _only_appends(old: Manifest, new: Manifest) -> bool:
    start = replace(new, generation=old.generation, next_id=old.next_id, segments=new.segments[: len(old.segments)])
    return start == old


_T = TypeVar("_T")
_FILES_AT_ONCE = 16


@dataclass
class Transfer:
    """What `push` or `pull` did. `episodes` and `steps` are what both copies now hold.

    `files` and `bytes` count the data that was copied, and `mended` the files that were damaged or lost there.

    >>> print(rs.push("car.rollouts", "backup/car.rollouts"))
    Copied 4 files, 1.2 MB, to /data/backup/car.rollouts: 12 episodes, 1,626 steps
    """

    destination: str
    episodes: int = 0
    steps: int = 0
    files: int = 0
    bytes: int = 0
    mended: int = 0
    was_up_to_date: bool = False

    def __str__(self) -> str:
        holds = f"{counted(self.episodes, 'episode')}, {counted(self.steps, 'step')}"
        if self.was_up_to_date:
            return f"{self.destination} is up to date: {holds}"
        mended = f". Mended {counted(self.mended, 'damaged file')}." if self.mended else ""
        return f"Copied {counted(self.files, 'file')}, {size_text(self.bytes)}, to {self.destination}: {holds}{mended}"


def push(
    store: ReadOnlyStore | str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    verify: bool | None = None,
    progress: bool = True,
) -> Transfer:
    """Brings the copy at `destination`, a URL or a folder, up to the latest state of the whole store.

    It sends the files that are new, lost or damaged there. Readers see the old state until the new one is complete.
    Another store there, or a copy that is ahead or has diverged, is refused. Call it again to resume.

    To find damage, it reads every file of a folder, and at a URL those that were written since the last push.
    `verify=True` reads all in both cases, and `verify=False` only the latter. `storage_options` are those of `open`.

    >>> report = rs.push("car.rollouts", "backup/car.rollouts")  # or "s3://bucket/car.rollouts"
    """
    source, target = _files_of_source(store, storage_options), files_of(destination, storage_options)
    return _Job(_destination(source, target), verify, progress).run()


def pull(
    source: ReadOnlyStore | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    verify: bool | None = None,
    progress: bool = True,
) -> Transfer:
    """As `push`, from a URL or a folder into the folder `path`. It also mends that folder from a backup.

    >>> report = rs.pull("car.rollouts", "copy.rollouts")  # or from "s3://bucket/car.rollouts"
    """
    return push(source, store_root(path), storage_options=storage_options, verify=verify, progress=progress)


def _files_of_source(store: ReadOnlyStore | str | os.PathLike[str], storage_options: Mapping[str, Any] | None) -> Files:
    if not isinstance(store, ReadOnlyStore):
        return files_of(store, storage_options)
    snapshot = snapshot_of(store)
    if not snapshot.is_whole:
        raise ArgumentError(
            f"push and pull copy a whole store, and this is a view of {counted(len(store), 'episode')}. "
            "Give store.path for all of it, or save() the view and copy that."
        )
    files = snapshot.files if snapshot.files.root is None else LocalFiles(snapshot.files.root)
    check_same_store(read_manifest(files), snapshot.uuid, files.describe())
    return files


def _destination(source: Files, target: Files) -> Bucket | Folder:
    if target.root is not None:
        if source.root is not None and target.root.is_relative_to(source.root):
            raise ArgumentError(f"{target.describe()!r} is, or lies in, the store itself. Choose another place.")
        return Folder(target.root, source)
    if source.root is None:
        raise ArgumentError("One of the two must be a folder. Pull the store into one, and push that.")
    if not (isinstance(target, RemoteFiles) and target.remote.is_writable):
        raise ArgumentError(
            f"{target.describe()!r} is a web address, which can only be read. Push to the bucket or the folder that "
            "the server serves."
        )
    return Bucket(target, source.root)


class _Job:
    def __init__(self, destination: Bucket | Folder, verify: bool | None, progress: bool) -> None:
        self._destination, self._source, self._target = destination, destination.source, destination.files
        self._is_folder = isinstance(destination, Folder)
        # An object store guards its files itself, and charges for reading them.
        self._reads_all = self._is_folder if verify is None else verify
        self._progress, self._result = progress, Transfer(self._target.describe())

    def run(self) -> Transfer:
        new = latest_version(self._source)
        with disk.storage_errors(f"copy {self._source.describe()!r} to {self._target.describe()!r}"):
            self._check_is_free_or_a_store()
            with self._destination.exclusively() if isinstance(self._destination, Folder) else nullcontext():
                while True:
                    try:
                        self._bring_up_to(new)
                        return self._result
                    except DamageError:
                        # A writer may have retired a file, and collected it, since the manifest was read.
                        tried, new = new, latest_version(self._source)
                        if new == tried:
                            raise

    def _check_is_free_or_a_store(self) -> None:
        target = self._target
        is_ours = salvaged_version(target) is not None or _incoming(target) is not None
        if not is_ours and (self._destination.listing() or (target.root and target.root.is_file())):
            raise PathExistsError(
                f"{target.describe()!r} already holds something that is not a store. Choose a new place."
            )

    def _bring_up_to(self, new: Version) -> None:
        target, result = self._target, self._result
        found, found_copy = read_if_there(target, MANIFEST), read_if_there(target, MANIFEST_COPY)
        old = salvaged_version(target)
        history, there, here = read_if_there(self._source, HISTORY), target.describe(), self._source.describe()
        if old and old.generation > new.generation:
            self._mend_later_copy(old, new)
        if old:
            check_ancestor(old, new, history, repr(there), repr(here))
        incoming = _incoming(target)
        is_resumed = incoming is not None and (old is None or incoming.generation > old.generation)
        # Within one history a name always stands for the same bytes. In a folder, the files themselves are checked.
        if incoming and is_resumed and not (old and self._is_folder):
            check_ancestor(incoming, new, history, f"the unfinished copy at {there!r}", repr(here))
        settled = old.files if old else set()
        lacking = self._lacking(new.files, settled, is_resumed)
        has_same_manifests = found == found_copy == new.data
        if lacking or not has_same_manifests:
            state = {"uuid": new.uuid, "generation": new.generation, "checksum": new.checksum.decode()}
            self._destination.put_bytes(INCOMING, json.dumps(state).encode())
            self._copy(lacking, settled)
            self._commit(new, history, found)
        if old and not is_resumed:
            result.mended += (found != old.data) + (found_copy not in (old.data, new.data))
        assert new.manifest is not None
        result.episodes, result.steps = new.manifest.episodes, new.manifest.steps
        result.was_up_to_date = has_same_manifests and not result.files

    def _mend_later_copy(self, later: Version, backup: Version) -> None:
        """A backup is mostly behind the store that it mends. The files that both have are the same."""
        try:
            check_ancestor(backup, later, read_if_there(self._target, HISTORY), "", "")
        except PathExistsError:
            return
        shared = later.files & backup.files
        if damaged := self._lacking(shared, shared, is_resumed=False):
            self._copy(damaged, shared)
            raise PathExistsError(
                f"Mended {counted(len(damaged), 'damaged file')} of {self._target.describe()!r}. It has changes "
                f"that {self._source.describe()!r} lacks, and keeps them. `rolloutstore verify` checks their files."
            )

    def _lacking(self, files: set[File], settled: set[File], is_resumed: bool) -> list[File]:
        """Those that are not there, or not sound. The destination's manifest names the `settled` ones."""
        listing = self._destination.listing()
        committed_at = listing.get(MANIFEST, Listed(0, -math.inf)).written_at
        lacking, doubtful = [], []
        for file in sorted(files, key=lambda file: file.name):
            listed = listing.get(file.name)
            if listed is None or listed.size != file.entry.size:
                lacking.append(file)
            elif file in settled:
                if self._reads_all or listed.written_at >= committed_at:
                    doubtful.append(file)
            elif self._reads_all or self._is_folder or not is_resumed:
                doubtful.append(file)

        def is_sound(file: File, advance: Advance) -> bool:
            answer = self._destination.has_sound(file)
            advance(file.entry.size)
            return answer

        answers = self._each("check", is_sound, doubtful)
        return lacking + [file for file, answer in zip(doubtful, answers, strict=True) if not answer]

    def _copy(self, files: list[File], settled: set[File]) -> None:
        """A file that is damaged on both sides does not keep the others from being mended."""

        def copy(file: File, advance: Advance) -> DamageError | None:
            try:
                self._destination.copy(file, advance)
            except BadFileError as error:
                return damage_error(self._source, file.name, error)
            return None

        errors = self._each("copy", copy, files)
        copied = [file for file, error in zip(files, errors, strict=True) if error is None]
        self._result.files += len(copied)
        self._result.bytes += sum(file.entry.size for file in copied)
        self._result.mended += len(settled.intersection(copied))
        for error in filter(None, errors):
            raise error

    def _each(self, title: str, work: Callable[[File, Advance], _T], files: list[File]) -> list[_T]:
        total, is_hidden = sum(file.entry.size for file in files), None if self._progress and files else True
        with (
            tqdm(desc=title, total=total, unit="B", unit_scale=True, disable=is_hidden, leave=False) as bar,
            StoppablePool(_FILES_AT_ONCE, "rolloutstore-transfer") as workers,
        ):
            return workers.each(lambda file: work(file, bar.update), files)

    def _commit(self, new: Version, history: bytes, found: bytes) -> None:
        """A bucket has no lock. But each push writes INCOMING first, so of two at once, one finds the other's."""
        is_alone = read_if_there(self._target, MANIFEST) == found and _incoming(self._target) == new
        if is_alone:
            if history and found != new.data:
                self._destination.put_bytes(HISTORY, history)
            for name in (MANIFEST_COPY, MANIFEST):
                self._destination.put_bytes(name, new.data)
        if not is_alone or _incoming(self._target) != new:
            raise StorageError(
                f"Another push to {self._target.describe()!r} ran at the same time. Run both again, in turn."
            )


def _incoming(files: Files) -> Version | None:
    with suppress(ValueError, KeyError, TypeError):
        plain = json.loads(read_if_there(files, INCOMING))
        return Version(str(plain["uuid"]), int(plain["generation"]), str(plain["checksum"]).encode())
    return None
