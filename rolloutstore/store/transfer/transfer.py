"""Copies the files that another copy of a store lacks, and then the manifest."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from rolloutstore.errors import ArgumentError, PathExistsError, StorageError
from rolloutstore.format import disk, shard
from rolloutstore.format.checksums import FileEntry, crc32c, entry_of_file
from rolloutstore.format.damage import BadFileError, DamageError, damage_error
from rolloutstore.format.files import MISSING, Files, LocalFiles, check_size, refetching
from rolloutstore.format.history import HISTORY, seal_of
from rolloutstore.format.manifest import (
    MANIFEST,
    MANIFEST_COPY,
    MAX_MANIFEST_BYTES,
    Manifest,
    decode_manifest,
    read_manifest,
)
from rolloutstore.format.segment import SEGMENTS, Location, is_shard
from rolloutstore.remote.files import RemoteFiles
from rolloutstore.store.maintain.verify import side_files
from rolloutstore.store.transfer.ancestry import State, check_ancestor
from rolloutstore.store.transfer.destinations import INCOMING, Bucket, Destination, Folder

_FILES_AT_ONCE, _PIECES_AT_ONCE = 16, 4
_PIECE_BYTES = 1 << 23
_Advance = Callable[[int], object]


@dataclass
class Transferred:
    """What was copied, and the store as both now have it."""

    manifest: Manifest
    files: int = 0
    bytes: int = 0
    was_behind: bool = False


class _File(NamedTuple):
    name: str
    entry: FileEntry
    chunks: tuple[Location, int] | None = None  # of a shard, with its rows

    def check(self, path: Path) -> None:
        """Raises BadFileError unless the path holds this file."""
        try:
            check_size(path.stat().st_size, self.entry)
        except FileNotFoundError:
            raise BadFileError(MISSING) from None
        if self.chunks is None:
            is_sound = entry_of_file(path) == self.entry
        else:
            file = LocalFiles(path.parent).open(path.name, self.entry)
            places, checksums = shard.read_tables(file, *self.chunks)
            chunks = [file.data[start : start + size] for start, size in places.tolist()]
            stated = [int.from_bytes(chunk[-4:].data, "little") for chunk in chunks]
            is_sound = stated == [crc32c(chunk[:-4]) for chunk in chunks]
            is_sound &= checksums is None or stated == checksums.tolist()
        if not is_sound:
            raise BadFileError("it fails its checksum")

    def is_at(self, path: Path) -> bool:
        try:
            self.check(path)
        except BadFileError:
            return False
        return True


def transfer(source: Files, target: Files) -> Transferred:
    """One of the two is a folder. Readers of the target see its old state until the new one is complete."""
    destination = _destination(source, target)
    result = Transferred(read_manifest(source))
    with disk.storage_errors(f"copy {source.describe()!r} to {target.describe()!r}"):
        _check_is_free_or_a_store(destination)
        with destination.exclusively():
            while True:
                try:
                    _bring_up_to_date(source, destination, result)
                    return result
                except DamageError:
                    # A writer may have retired a file, and collected it, since the manifest was read.
                    if read_manifest(source).generation == result.manifest.generation:
                        raise


def _destination(source: Files, target: Files) -> Destination:
    if target.root is not None:
        if source.root is not None and target.root.is_relative_to(source.root):
            raise ArgumentError(f"{target.describe()!r} is, or lies in, the store itself. Choose another place.")
        return Folder(target.root)
    if source.root is None:
        raise ArgumentError("One of the two must be a folder. Pull the store into one, and push that.")
    if not (isinstance(target, RemoteFiles) and target.remote.is_writable):
        raise ArgumentError(
            f"{target.describe()!r} is a web address, which can only be read. Push to the bucket or the folder that "
            "the server serves."
        )
    return Bucket(target)


def _check_is_free_or_a_store(destination: Destination) -> None:
    files = destination.files
    if _read_if_there(files, MANIFEST) is not None:
        read_manifest(files)
    elif _incoming(files) is None and (destination.sizes() or (files.root and files.root.is_file())):
        raise PathExistsError(f"{files.describe()!r} already holds something that is not a store. Choose a new place.")


def _bring_up_to_date(source: Files, destination: Destination, result: Transferred) -> None:
    target = destination.files
    data, manifest = _manifest_of(source)
    result.manifest, state = manifest, _state(data, manifest)
    history = _read_if_there(source, HISTORY) or b""
    old_data, old = _manifest_of(target) if _read_if_there(target, MANIFEST) is not None else (None, None)
    places = target.describe(), source.describe()
    if old_data and old:
        check_ancestor(_state(old_data, old), state, history, places, (old, manifest))
    incoming = _incoming(target)
    is_resumed = incoming is not None and (old is None or incoming.generation > old.generation)
    # Within one history a name always stands for the same bytes. In a folder, the files themselves are checked.
    if incoming and is_resumed and (old is None or target.root is None):
        check_ancestor(incoming, state, history, (f"the unfinished copy at {places[0]}", places[1]), None)
    sizes, settled = destination.sizes(), {file.name: file.entry for file in _files_of(old)} if old else {}

    def is_there(file: _File) -> bool:
        if sizes.get(file.name) != file.entry.size:
            return False
        if settled.get(file.name) == file.entry:
            return True
        return file.is_at(target.root / file.name) if target.root else is_resumed

    lacking = [file for file in _files_of(manifest) if not is_there(file)]
    if lacking or old is None:
        destination.put_bytes(INCOMING, json.dumps({**state._asdict(), "seal": state.seal.decode()}).encode())
        _copy_all(source, destination, lacking, result)
    result.was_behind = data != old_data or bool(result.files)
    if data != old_data:
        if _read_if_there(target, MANIFEST) != old_data:
            raise StorageError(f"Another push has changed {target.describe()!r} meanwhile. Run this one again.")
        for name, content in ((HISTORY, history), (MANIFEST_COPY, data), (MANIFEST, data)):
            if content:
                destination.put_bytes(name, content)
    destination.finish()


def _copy_all(source: Files, destination: Destination, files: list[_File], result: Transferred) -> None:
    total = sum(file.entry.size for file in files)
    pool = ThreadPoolExecutor(_FILES_AT_ONCE)
    with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        try:
            for size in pool.map(partial(_copy, source, destination, bar.update), files):
                result.files, result.bytes = result.files + 1, result.bytes + size
        finally:
            pool.shutdown(cancel_futures=True)


def _copy(source: Files, destination: Destination, advance: _Advance, file: _File) -> int:
    """No file is passed on before it has passed its checksums."""
    try:
        if source.root is not None:
            file.check(source.root / file.name)
            destination.put(file.name, source.root / file.name)
            advance(file.entry.size)
        elif isinstance(source, RemoteFiles) and isinstance(destination, Folder):
            with destination.filling(file.name) as path:
                _download(source, file, path, advance)
    except (BadFileError, FileNotFoundError) as error:
        cause = MISSING if isinstance(error, FileNotFoundError) else error
        raise damage_error(source.describe(file.name), file.name, cause) from None
    return file.entry.size


def _download(source: RemoteFiles, file: _File, path: Path, advance: _Advance) -> None:
    size = file.entry.size

    def download(start: int) -> bool:
        """Whether that brought the whole file, as from a server that ignores ranges."""
        data = source.remote.read_range(file.name, start, min(start + _PIECE_BYTES, size), size)
        with path.open("r+b") as written:
            written.seek(0 if len(data) == size else start)
            advance(written.write(data))
        return len(data) == size

    def download_and_check() -> None:
        if not download(0):
            with ThreadPoolExecutor(_PIECES_AT_ONCE) as pool:
                list(pool.map(download, range(_PIECE_BYTES, size, _PIECE_BYTES)))
        file.check(path)

    path.touch()
    refetching(download_and_check, lambda: advance(-size))


def _files_of(manifest: Manifest) -> list[_File]:
    files = [_File(name, listed.entry) for name, listed in side_files(manifest).items()]
    for segment in manifest.segments:
        shards = {
            location.file: (location, segment.rows(manifest.schema.columns[name]))
            for name, location in segment.columns.items()
            if is_shard(location.file)
        }
        folder = f"{SEGMENTS}/{segment.name}"
        files += [_File(f"{folder}/{name}", entry, shards.get(name)) for name, entry in segment.files.items()]
    return files


def _manifest_of(files: Files) -> tuple[bytes, Manifest]:
    """Its bytes too, which are copied as they are."""
    while True:
        data = _read_if_there(files, MANIFEST) or b""
        try:
            return data, decode_manifest(files, MANIFEST, data)
        except DamageError:
            read_manifest(files)  # raises why, unless the fault has passed


def _state(data: bytes, manifest: Manifest) -> State:
    return State(manifest.uuid, manifest.generation, seal_of(data))


def _incoming(files: Files) -> State | None:
    data = _read_if_there(files, INCOMING)
    try:
        plain = json.loads(data or b"")
        return State(str(plain["uuid"]), int(plain["generation"]), str(plain["seal"]).encode())
    except (ValueError, KeyError, TypeError):
        return None


def _read_if_there(files: Files, name: str) -> bytes | None:
    try:
        return files.read(name, MAX_MANIFEST_BYTES)
    except BadFileError:
        return None
