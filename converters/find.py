"""Walks a source once, and lists its files and the parts of its named formats. It goes by names alone."""

import os
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import IO

from rolloutstore.errors import ArgumentError, SourceError, StorageError
from rolloutstore.format.disk import storage_errors
from rolloutstore.ingest.limits import STREAMED_RATIO, Budget, check_depth
from rolloutstore.ingest.names import under
from rolloutstore.ingest.protocol import FolderFormat, Part, is_store
from rolloutstore.ingest.report import some
from rolloutstore.ingest.rows import FileError, blaming
from rolloutstore.ingest.source import Source, files_under

from . import containers
from .containers import bags
from .containers.streams import check_file_present, open_decompressed
from .read.groups import media_kind
from .read.reading import Reading
from .read.stated import InFolder

FRAMES = "<frames>"  # what the files of the option `frames` are listed under, if they are outside the source
_LITTER = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|__pycache__|(eh)?thumbs\.db|desktop\.ini|Icon\r|lost\+found|@eaDir"
    r"|\$RECYCLE\.BIN|System Volume Information|.*:Zone\.Identifier|_SUCCESS|.*\.db3-(shm|wal)",
    re.IGNORECASE,
)
_UNFINISHED = (".tmp", ".part", ".partial", ".crdownload", ".bak", ".lock")
_ARCHIVE = re.compile(r"(.*)\.(tar(\.\w+)?|tgz|tbz2?|txz|(?<!\.zarr\.)zip)", re.IGNORECASE)
_ENTRY_BYTES = 4096  # what even an empty file takes


def fits_patterns(name: str, patterns: list[str]) -> bool:
    patterns = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in patterns]
    return any(name == own or fnmatchcase(name, own) or fnmatchcase(name, f"*/{own}") for own in patterns)


class Walk:
    """After `run`, `source` knows its root, `files` has the loose files' sizes, and `parts` the named formats'."""

    def __init__(
        self, source: Source, formats: list[FolderFormat], destination: Path, cleanup: ExitStack, scratch: Path | None
    ) -> None:
        self.source, self.reading = source, Reading(source)
        self.files: dict[str, int] = {}
        self.parts: list[Part] = []
        self.size = 0  # of the parts' files
        self._formats, self._destination, self._cleanup, self._scratch = formats, destination, cleanup, scratch
        self._passed_over: dict[str, list[str]] = {}  # by the reason
        self._entered = {source.root.resolve()}

    def run(self) -> None:
        start, options = self.source.root, self.source.options
        if start.is_dir() and not (containers.of_folder(start) and not options.files):
            self._folder("", is_chosen=not options.files)
        elif self._destination.is_relative_to(start.resolve()):
            raise ArgumentError(
                f"{self._destination} lies inside the source's own files. Choose a place outside {start}."
            )
        else:
            self.source = replace(self.source, root=start.parent, is_one_file=True)
            self._file(start.name, is_chosen=not options.files or not _ARCHIVE.fullmatch(start.name))
        if options.frames:
            self._take_frames_from(Path(options.frames))
        stills = [name for name in self.files if media_kind(name) in ("still", "gif")]
        if any(fits_patterns(name, options.files) for name in stills):  # otherwise `files` chooses only among the data
            self._remove([name for name in stills if not fits_patterns(name, options.files)], "`files` leaves them out")
        for why, names in self._passed_over.items():
            self.reading.notes.leave_out(some(names), why)

    def _pass_over(self, name: str, why: str) -> None:
        self._passed_over.setdefault(why, []).append(name)

    def _add_unreadable(self, name: str, error: SourceError | str, *files: str) -> None:
        """Reading this part raises the error, so that it can be skipped like any bad file."""
        self.parts.append(Part(name=name or ".", files=files, detail=FileError(str(error))))

    def _remove(self, names: list[str], why: str) -> None:
        for name in names:
            del self.files[name]
            self._pass_over(name, why)

    def _take_frames_from(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ArgumentError(f"frames must be a folder, and there is none at {folder}.")
        is_inside = folder.is_relative_to(self.source.root) and not self.source.is_one_file
        prefix = folder.relative_to(self.source.root).as_posix() if is_inside else FRAMES
        elsewhere = [name for name in self.files if media_kind(name) and prefix != "." and not under(name, prefix)]
        self._remove(elsewhere, "`frames` names another folder")
        if not is_inside:
            self._add_place(FRAMES, folder)
            self._folder(FRAMES, is_chosen=True)
            for name in [name for name in self.files if under(name, FRAMES) and not media_kind(name)]:
                del self.files[name]
        if not any(map(media_kind, self.files)):
            raise SourceError(f"{folder}: `frames` names a folder without frames, GIFs or videos.")

    def _add_place(self, name: str, folder: Path) -> None:
        self.source = replace(self.source, elsewhere={**self.source.elsewhere, name: folder})

    def _folder(self, folder: str, is_chosen: bool) -> None:
        """`is_chosen` says that `files` takes all that is in it."""
        path = self.source.path_of(folder)
        with blaming(path):
            check_depth(folder.count("/"))
            with os.scandir(path) as listing:
                entries = [entry for entry in listing if not _LITTER.fullmatch(entry.name)]
        entries.sort(key=lambda entry: entry.name)
        names = [entry.name for entry in entries]
        if not self.source.read and not folder.startswith(FRAMES) and self._take_named_format(folder, names, is_chosen):
            return
        if not self.source.read and (listed := bags.listed_files(path / bags.METADATA)) is not None:
            if missing := [name for name in listed if name not in names]:
                self._add_unreadable(folder, f"{path}: its {bags.METADATA} lists {some(missing)}, which is missing.")
                return
            entries = [entry for entry in entries if entry.name != bags.METADATA]
        for entry in entries:
            name = posixpath.join(folder, entry.name)
            if not entry.is_dir():
                stem = _ARCHIVE.fullmatch(entry.name)
                if stem and stem[1] in names and (path / stem[1]).is_dir():
                    self._pass_over(name, "a folder of the same name stands beside it")
                elif entry.is_file() or (entry.is_symlink() and "." in entry.name):  # a broken link is then reported
                    self._file(name, is_chosen)
            elif self._may_enter(entry, name):
                is_for_function = self.source.read and fits_patterns(name, self.source.options.files)
                if is_for_function or containers.of_folder(Path(entry.path)):
                    self._file(name, is_chosen)
                else:
                    self._folder(name, is_chosen)

    def _may_enter(self, entry: os.DirEntry[str], name: str) -> bool:
        path = Path(entry.path).resolve()
        if path == self._destination:
            return False
        # A link such as `latest` would bring the same episodes twice, and a link upwards would never end.
        if entry.is_symlink() and any(path.is_relative_to(own) or own.is_relative_to(path) for own in self._entered):
            self._pass_over(name, "they are links to folders that are read anyway")
            return False
        if is_store(path):
            self._pass_over(name, "they are stores")
            return False
        if entry.is_symlink():
            self._entered.add(path)
        return True

    def _file(self, name: str, is_chosen: bool) -> None:
        options, path = self.source.options, self.source.path_of(name)
        is_chosen = is_chosen or fits_patterns(name, options.files)
        is_in_archive = any(name.startswith(f"{folder}/") for folder in self.source.elsewhere)
        if self._is_dropped(name):
            self._pass_over(name, "`drop` names them")
        elif self.source.recipe.ignores(name):
            self._pass_over(name, "the recipe ignores them")
        elif not self.source.read and not is_in_archive and _is_archive(path):
            self._archive(name, is_chosen)
        elif not is_chosen and (self.source.read or media_kind(name) not in ("still", "gif")):
            self._pass_over(name, "`files` leaves them out")
        elif name.lower().endswith(_UNFINISHED) and not self.source.is_one_file:
            self._pass_over(name, "they are unfinished files or backups")
        elif self.source.read:
            self.parts.append(Part(name=name, files=(name,)))
            self.size += _size_of(path)
        elif not name.lower().endswith(bags.PACKED):
            self.files[name] = _size_of(path)
        elif folder := self._unpacked(name, _decompress):  # a bag's messages are read in any order
            self.files[name] = _size_of(path)
            self._add_place(name, folder / path.name)

    def _unpacked(self, name: str, unpack: Callable[[Path, Path], None]) -> Path | None:
        """A folder with the file's content, for the length of the run. None if the file is bad."""
        scratch = tempfile.TemporaryDirectory(prefix=".unpacked-", dir=self._scratch, ignore_cleanup_errors=True)
        folder = Path(self._cleanup.enter_context(scratch))
        try:
            unpack(self.source.path_of(name), folder)
        except SourceError as error:
            self._add_unreadable(name, error, name)
            return None
        return folder

    def _is_dropped(self, name: str) -> bool:
        patterns = [pattern for pattern in self.source.options.drop if fits_patterns(name, [pattern])]
        self.reading.notes.names.update(patterns)
        return bool(patterns)

    def _archive(self, name: str, is_chosen: bool) -> None:
        """It is read as a folder of the same name."""
        links: dict[str, str] = {}
        if not (folder := self._unpacked(name, partial(_unpack, links=links))):
            return
        for link, target in links.items():
            own, path = f"{name}/{link}", Path(os.path.normpath(folder / posixpath.dirname(link) / target))
            is_inside = path.is_relative_to(folder) and path.exists()
            if is_inside or not (containers.by_suffix(link) or media_kind(link)) or self._is_dropped(own):
                self._pass_over(own, "they are links in an archive")
            else:
                text = f"{self.source.root / own}: it is a link to {target!r}, which is not in the archive."
                self._add_unreadable(own, text)
        self._add_place(name, folder)
        if containers.of_folder(folder):
            self.files[name] = _size_of(folder)
        else:
            self._folder(name, is_chosen)

    def _take_named_format(self, folder: str, names: list[str], is_chosen: bool) -> bool:
        """A named format takes its folder with all below it. What it does not read is listed."""
        path = self.source.path_of(folder)
        for own in self._formats:
            try:
                with blaming(path):
                    found = list(own.find(path, names, self.reading))
            except SourceError as error:
                self._add_unreadable(folder, error)
                return True
            if found:
                break
        else:
            return False
        used = set[str]()
        for part in found:
            files = tuple(posixpath.join(folder, name) for name in part.files)
            if is_chosen or any(fits_patterns(name, self.source.options.files) for name in files):
                name = posixpath.normpath(posixpath.join(folder, part.name))
                self.parts.append(replace(part, name=name, files=files, detail=InFolder(own.name, folder, part)))
                used.update(files)
        for file in files_under(path):
            name = posixpath.join(folder, file.relative_to(path).as_posix())
            is_litter = any(map(_LITTER.fullmatch, name.split("/")))
            if name in used or not self.reading.accounted.isdisjoint((file, *file.parents)):
                self.size += file.stat().st_size
            elif not is_litter and not file.resolve().is_relative_to(self._destination):
                self._pass_over(name, f"they belong to no episode of the {own.name} dataset")
        return True


def _size_of(path: Path) -> int:
    try:
        return sum(file.stat().st_size for file in files_under(path))
    except OSError:
        return 0  # reading it says what is wrong


def _is_archive(path: Path) -> bool:
    if not _ARCHIVE.fullmatch(path.name) or not path.is_file():
        return False
    if path.suffix.lower() != ".zip" or not zipfile.is_zipfile(path):
        return True
    with blaming(path), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    is_npz = all(name.endswith(".npy") and "/" not in name for name in names)
    return not is_npz and not any(name.endswith("/data.pkl") for name in names)


def _decompress(path: Path, folder: Path) -> None:
    with blaming(path), open_decompressed(path, STREAMED_RATIO) as data:
        _copy(data, folder / path.name, path)


def _copy(data: IO[bytes], target: Path, archive: Path) -> None:
    """The copy gets the archive's time, so that a later run knows it."""
    with target.open("wb") as file:
        while block := data.read(1 << 20):
            with storage_errors(f"unpack {archive} into the folder that TMPDIR names"):
                file.write(block)
    status = archive.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _unpack(path: Path, folder: Path, links: dict[str, str]) -> None:
    """Only regular files, and only inside `folder`. Its links are left out, and go into `links` with their targets."""
    with blaming(path):
        check_file_present(path)
        for name, size, data in _members(path, Budget(path.stat().st_size, STREAMED_RATIO), links):
            parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
            target = folder.joinpath(*parts)
            if ".." in parts or not target.is_relative_to(folder) or not parts:
                raise SourceError(f"it holds {name!r}, which would lie outside the archive's folder.")
            if size > shutil.disk_usage(folder).free:
                raise StorageError(f"There is no room to unpack {path} in {folder}. Set TMPDIR, or unpack it yourself.")
            target.parent.mkdir(parents=True, exist_ok=True)
            _copy(data, target, path)


def _members(path: Path, budget: Budget, links: dict[str, str]) -> Iterator[tuple[str, int, IO[bytes]]]:
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            budget.spend(sum(member.file_size + _ENTRY_BYTES for member in archive.infolist()))
            yield from ((m.filename, m.file_size, archive.open(m)) for m in archive.infolist() if not m.is_dir())
        return
    with open_decompressed(path, STREAMED_RATIO) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            budget.spend(member.size + _ENTRY_BYTES)
            if member.isfile() and (data := tar.extractfile(member)):
                yield member.name, member.size, data
            elif member.issym():
                links[member.name] = member.linkname
            elif member.islnk():
                raise SourceError(f"it holds the hard link {member.name!r}. Unpack it yourself.")
        while stream.read(1 << 20):  # on to the checksum
            pass
