"""One pass over one part: it loads files, and collects what the report should say."""

import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import Budget
from rolloutstore.ingest.protocol import READ_HINT
from rolloutstore.ingest.recipe import Spelling
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.rows import blaming
from rolloutstore.ingest.source import Source, files_under

from .. import containers
from ..containers import hdf5, text
from ..containers.streams import check_file_present

_T = TypeVar("_T")
_MEMORY_BYTES = 32 << 20
# Guessing, surveying and writing each ask for a file. What was parsed of the last few is kept, with each file's size.
_remembered: dict[Hashable, tuple[Any, int]] = {}


def forget_files() -> None:
    _remembered.clear()


class Reading:
    def __init__(self, source: Source) -> None:
        self.source, self.options = source, source.options
        self.notes, self.budget = Notes(), Budget()
        self.attrs = self.notes.attrs
        self.accounted: set[Path] = set()  # files and folders of a named format that are in none of its parts
        self.step_keys: list[tuple[str, list[str]]] = []  # each run of keys that number steps, with its episode's label

    def fresh(self) -> "Reading":
        """For another pass over the files that this one has loaded."""
        other = Reading(self.source)
        other.budget.stored = self.budget.stored
        return other

    def leave_out(self, what: str, why: str, *, is_data: bool = True) -> None:
        self.notes.leave_out(what, why, is_data=is_data)

    def load(self, path: Path, spelling: Spelling | None = None) -> Any:
        """A file's content, which the caller must not change."""
        with blaming(path):
            self.budget.stored += sum(file.stat().st_size for file in files_under(path))
            if not path.is_dir():
                check_file_present(path)
            container = containers.container_of(path)
            if container is None:
                raise SourceError(f"no converter reads this kind of file.\n{READ_HINT}")
            if container is containers.TEXT:
                own = spelling or self.spelling_of(path, Spelling()).spelling
                return self.remembered(path, repr(own), lambda: text.read(path, own))
            # An HDF5 file stays open while it is remembered, so only a few may be. The others are quick to open.
            is_large_hdf5 = container is containers.HDF5 and path.stat().st_size > 1 << 20
            if is_large_hdf5 or container in (containers.PICKLE, containers.MATLAB):
                content = self.remembered(path, os.getpid() if is_large_hdf5 else "", lambda: container.read(path))
            else:
                content = container.read(path)
            for what in content.unstored if isinstance(content, hdf5.Content) else ():
                self.notes.leave_out(what, "a column has no attributes")
            return content

    def spelling_of(self, path: Path, given: Spelling) -> text.Guessed:
        with blaming(path):
            check_file_present(path)
            return self.remembered(path, ("spelling", repr(given)), lambda: text.guess_spelling(path, given), False)

    def remembered(self, path: Path, what: Hashable, parse: Callable[[], _T], is_large: bool = True) -> _T:
        status = path.stat()
        key, size = (self.source.run, path, status.st_mtime_ns, status.st_size, what), status.st_size * is_large
        if (known := _remembered.get(key)) is None:
            sizes = [own for _, own in list(_remembered.values())]
            if (size and sum(sizes) + size > _MEMORY_BYTES) or len(sizes) > 256:
                for old in [old for old in list(_remembered) if old[1] != path]:  # type: ignore[index]
                    _remembered.pop(old, None)
            known = _remembered[key] = parse(), size
        found: _T = known[0]
        return found
