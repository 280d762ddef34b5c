"""The manifest: the one file that says what a store is. A large store lists its older segments in pages."""

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import asdict

from rolloutstore import platform
from rolloutstore.errors import (
    CorruptStoreError,
    PathNotFoundError,
    SchemaError,
    StaleStoreError,
    UnsupportedFormatError,
)
from rolloutstore.format import disk
from rolloutstore.format import manifest_document as documents
from rolloutstore.format.disk import FileEntry
from rolloutstore.format.files import MISSING, BadFileError, DamageError, Files, damage_error, files_at
from rolloutstore.format.manifest_document import Document, SideFile, to_json
from rolloutstore.format.schema import Schema
from rolloutstore.format.segment import SEGMENT_NAME, SEGMENTS, SegmentEntry

PAGES = "pages"
PAGE_SEGMENTS = 32
Entries = tuple[SegmentEntry, ...]


class Page(NamedTuple):
    listed: SideFile
    entries: Entries

    @property
    def files(self) -> tuple[str, str]:
        return page_files(self.listed.file)


def page_files(name: str) -> tuple[str, str]:
    """The page, and the same bytes again for a repair."""
    return f"{PAGES}/{name}", f"{PAGES}/{name.removesuffix('.json')}.copy.json"


def position_of(segments: Sequence[SegmentEntry], first_id: int) -> int:
    """Where a segment with this first id is, or would be."""
    return bisect.bisect_left(segments, first_id, key=attrgetter("first_id"))


def _parts(segments: Entries, old: Sequence[Page]) -> Iterator[Page | Entries]:
    """Each old page that still holds, or the entries of a new one."""
    done = 0
    for page in old:
        # Mostly a page follows the one before. Tuples compare by identity first, so that this is quick.
        at = done
        if segments[at : at + len(page.entries)] != page.entries:
            at = position_of(segments, page.entries[0].first_id)
            if segments[at : at + len(page.entries)] != page.entries:
                continue
        yield from (segments[start : min(start + PAGE_SEGMENTS, at)] for start in range(done, at, PAGE_SEGMENTS))
        yield page
        done = at + len(page.entries)
    # The newest are the ones that writers merge.
    while len(segments) - done >= 2 * PAGE_SEGMENTS:
        yield segments[done : done + PAGE_SEGMENTS]
        done += PAGE_SEGMENTS


MANIFEST = "manifest.json"
# The same bytes again. Only a repair reads it: without it, one flipped bit would cost the whole store.
MANIFEST_COPY = "manifest.copy.json"
LOCK = "store.lock"
ATTACHMENTS = "attachments"
MAX_MANIFEST_BYTES = 1 << 28
_REMEMBERED_STORES = 64


@dataclass(frozen=True)
class Manifest:
    uuid: str
    generation: int = 0
    next_id: int = 0
    alignment: str | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    conversion: Mapping[str, Any] | None = None
    schema: Schema = field(default_factory=Schema)
    segments: Entries = ()  # all of them, those of the pages too
    # The segments last evicted, so that a snapshot pickled just before still finds its episodes.
    evicted: Entries = ()
    attachments: Mapping[str, SideFile] = field(default_factory=dict)
    edited_at: float = 0.0  # the Unix time at which rows were last deleted, updated or renamed
    splits: tuple[str, ...] = ()  # those that chose its episodes, if it is a saved view
    reordered: bool = False  # whether its ids no longer tell which episodes were neighbours, as after a shuffled copy
    pages: tuple[Page, ...] = field(default=(), compare=False)  # as they were read or written

    @property
    def steps(self) -> int:
        every, evicted, deleted = (
            sum(map(attrgetter(name), self.segments)) for name in ("steps", "evicted_steps", "deleted_steps")
        )
        return int(every - evicted - deleted)

    @property
    def episodes(self) -> int:
        return sum(int(entry.is_live().sum()) for entry in self.segments)

    @property
    def unpaged(self) -> Entries:
        return self.segments[sum(len(page.entries) for page in self.pages) :]

    @property
    def side_files(self) -> dict[str, FileEntry]:
        """Its attachments and pages, by their names from the root."""
        attachments = {f"{ATTACHMENTS}/{listed.file}": listed.entry for listed in self.attachments.values()}
        return attachments | {file: page.listed.entry for page in self.pages for file in page.files}

    @property
    def files(self) -> dict[str, FileEntry]:
        """Its side files and the files of its segments, by their names from the root."""
        of_segments = {f"{entry.folder}/{name}": file for entry in self.segments for name, file in entry.files.items()}
        return self.side_files | of_segments

    def segment_like(self, entry: SegmentEntry) -> SegmentEntry | None:
        """What this manifest says of a segment that another one listed."""
        at = position_of(self.segments, entry.first_id)
        return self.segments[at] if at < len(self.segments) and self.segments[at].name == entry.name else None


# The last reading of each manifest, so that a commit or refresh reads and checks only the segments that changed.
_remembered: dict[str, tuple[bytes, Manifest]] = {}


def read_manifest(store: Path | Files) -> Manifest:
    files = files_at(store)
    data = _read_root(files)
    while True:
        try:
            return decode_manifest(files, MANIFEST, data)
        except DamageError:
            # A page may have been retired and collected since.
            tried, data = data, _read_root(files)
            if data == tried:
                raise


def check_same_store(manifest: Manifest, uuid: str, where: str | Path) -> None:
    if manifest.uuid != uuid:
        raise StaleStoreError(f"{str(where)!r} is now another store than the one opened. Open it again.") from None


def _read_root(files: Files) -> bytes:
    try:
        data = files.read(MANIFEST, MAX_MANIFEST_BYTES)
    except BadFileError:
        # Listed before the second try: a store that is being created gets its manifest before any segment.
        has_segments = _has_segments(files)
        try:
            data = files.read(MANIFEST, MAX_MANIFEST_BYTES)
        except BadFileError:
            if files.names() is None:
                raise PathNotFoundError(
                    f"There is no store at {files.describe()!r}. Check the path, or make one with "
                    "`rolloutstore convert`."
                ) from None
            raise damage_error(files, MANIFEST, MISSING) if has_segments else _foreign(files) from None
    if (
        not data.startswith(documents.CHECKSUM_HEADER[:10])
        and LOCK not in (files.names() or ())
        and not _has_segments(files)
    ):
        raise _foreign(files)
    return data


def decode_manifest(files: Files, name: str, data: bytes, *, salvage: bool = False) -> Manifest:
    """With `salvage`, nothing is taken from memory, and a damaged page's copy stands in for it."""
    key = files.describe(name)
    last_data, last = _remembered.get(key, (b"", None)) if not salvage else (b"", None)
    if last is not None and last_data == data:
        return last
    with naming_damage(files, name):
        manifest = _from_document(files, documents.parse_document(data), last, salvage)
    if not salvage:
        if key not in _remembered and len(_remembered) >= _REMEMBERED_STORES:
            _remembered.clear()
        _remembered[key] = data, manifest
    return manifest


def _from_document(files: Files, document: Document, last: Manifest | None, salvage: bool) -> Manifest:
    schema = documents.parse_schema(document.schema)
    last = last if last is not None and last.uuid == document.uuid else Manifest("")
    is_checked = (last.schema.columns, last.schema.added.keys()) == (schema.columns, schema.added.keys())
    known_pages = {page.listed: page for page in last.pages}
    known_evicted = {entry.name: entry for entry in last.evicted}

    def checked(entry: SegmentEntry) -> SegmentEntry:
        """The object that earlier snapshots hold, if nothing has changed, so that comparing them is quick."""
        known = last.segment_like(entry) or known_evicted.get(entry.name)
        if not (is_checked and known == entry):
            documents.check_segment(entry, schema)
        return known if known is not None and known == entry else entry

    def read_page(listed: SideFile) -> Page:
        known = known_pages.get(listed)
        return Page(listed, tuple(map(checked, known.entries if known else _read_page(files, listed, salvage))))

    unread = [listed for listed in document.pages if not (is_checked and listed in known_pages)]
    known_pages |= {page.listed: page for page in list(files.each(read_page, unread))}
    pages = tuple(known_pages[listed] for listed in document.pages)
    newest, evicted = tuple(map(checked, document.segments)), tuple(map(checked, document.evicted))
    ends = (entry for page in pages for entry in page.entries[:: max(1, len(page.entries) - 1)])
    documents.check_order(chain(evicted, ends, newest), document.next_id)
    segments = tuple(chain(*(page.entries for page in pages), newest))
    members: dict[str, Any] = dict(asdict(document), schema=schema, segments=segments, evicted=evicted, pages=pages)
    return Manifest(**members)


def _read_page(files: Files, listed: SideFile, salvage: bool) -> Entries:
    page, copy = page_files(listed.file)
    try:
        data = read_side_file(files, page, listed.entry)
    except DamageError:
        if not salvage:
            raise
        data = read_side_file(files, copy, listed.entry)
    return documents.parse_page(data)


def encode_manifest(manifest: Manifest) -> bytes:
    schema, pages = documents.schema_document(manifest.schema), tuple(page.listed for page in manifest.pages)
    members: dict[str, Any] = dict(vars(manifest), schema=schema, segments=manifest.unpaged, pages=pages)
    return documents.encode_document(Document(**members))


def with_pages_written(root: Path, manifest: Manifest) -> Manifest:
    """Pages list all but the newest segments, which stay in the manifest."""
    pages: list[Page] = []
    is_changed = False
    for part in _parts(manifest.segments, manifest.pages):
        if not isinstance(part, Page):
            if not (root / PAGES).is_dir():
                disk.make_directory(root / PAGES)
            data, name = to_json(part), f"{manifest.generation}-{len(pages)}-segments.json"
            for file in page_files(name):
                entry = disk.write_durably(root / file, data)
            part, is_changed = Page(SideFile(name, entry.size, entry.crc32c), part), True
        pages.append(part)
    if is_changed:
        platform.sync(root / PAGES)
    return replace(manifest, pages=tuple(pages))


def write_manifest(root: Path, manifest: Manifest) -> None:
    """The commit point of every change. The caller holds the store's lock, and has written the pages."""
    data = encode_manifest(manifest)
    if len(data) > MAX_MANIFEST_BYTES:
        raise SchemaError(
            f"This change would give {str(root)!r} a manifest of {len(data):,} bytes, and readers accept "
            f"{MAX_MANIFEST_BYTES:,}, so it was not made. Keep attrs small: large data belongs in columns or "
            "per-episode values."
        )
    try:
        decode_manifest(files_at(root), MANIFEST, data)
    except CorruptStoreError as error:
        raise SchemaError(f"This change would make {str(root)!r} unreadable, so it was not made.") from error
    # The copy goes first: it may be ahead by a commit that was never acknowledged, but never behind.
    for name in (MANIFEST_COPY, MANIFEST):
        disk.write_durably(root / f"{name}.new", data)
    for name in (MANIFEST_COPY, MANIFEST):
        platform.replace(root / f"{name}.new", root / name)
    platform.sync(root)


def read_attachment(store: Path | Files, manifest: Manifest, name: str) -> bytes:
    listed = manifest.attachments[name]
    return read_side_file(files_at(store), f"{ATTACHMENTS}/{listed.file}", listed.entry)


def read_side_file(files: Files, name: str, entry: FileEntry) -> bytes:
    with naming_damage(files, name):
        return files.read_checked(name, entry)


@contextmanager
def naming_damage(files: Files, name: str) -> Iterator[None]:
    try:
        yield
    except UnsupportedFormatError as error:
        raise UnsupportedFormatError(
            f"{files.describe(name)!r} has {error}. Upgrade rolloutstore to read it."
        ) from None
    except (BadFileError, ValueError, RecursionError) as error:
        raise damage_error(files, name, error) from None


def _has_segments(files: Files) -> bool:
    return any(re.match(SEGMENT_NAME, name) for name in files.names(SEGMENTS) or ())


def _foreign(files: Files) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{files.describe()!r} is not a store: it has no rolloutstore {MANIFEST}. "
        "If it holds rollouts, run `rolloutstore convert SRC DST` on it first."
    )
