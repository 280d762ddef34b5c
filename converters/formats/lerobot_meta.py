"""What a LeRobot dataset says about itself, and which of its files are there."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from string import Formatter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import natural_key
from rolloutstore.ingest.protocol import EXPORT_KEY, Part
from rolloutstore.ingest.rows import blaming
from rolloutstore.messages import counted
from rolloutstore.robots.recorded import EPISODE_COLUMNS, EXPORT_NOTE, INFO, LISTED_TASKS, STATS, STATS_FRAMES, attrs_of

from ..containers.arrow import streamed_parquet
from ..containers.streams import check_present
from ..read.reading import Reading
from . import lerobot_lance as lance

_VERSIONS = ("v2.", "v3.")


class Shown(NamedTuple):
    """Where the metadata puts an episode in a video. Without times, the video's episodes follow each other."""

    episode: int
    length: int
    start: float | None = None
    stop: float | None = None


class ListedVideo(NamedTuple):
    name: str
    episodes: tuple[Shown, ...]  # all that it shows, also those of other parts
    lance_row: int | None = None  # where it is no file of its own


class ListedEpisode(NamedTuple):
    number: int
    rows: range | None  # its rows lie within these; None is the whole file
    length: int | None  # as the metadata has it
    values: Mapping[str, Any]


class Detail(NamedTuple):
    """All that reading a part needs, so that no worker parses the metadata again."""

    data: str
    episodes: tuple[ListedEpisode, ...]
    videos: Mapping[str, ListedVideo]
    info: Mapping[str, Any]
    attrs: Mapping[str, Any]
    task_varies: bool  # within any episode of the dataset
    is_excerpt: bool  # its videos are known to go on after the episodes that are listed


def open_parquet(path: Path) -> Any:
    with path.open("rb") as file:
        check_present(file.read(64))
        file.seek(max(0, path.stat().st_size - 4))
        if file.read() != b"PAR1":
            raise SourceError("it has no Parquet footer: the recording was not finalised, or the file is cut off.")
    return streamed_parquet(path)


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    if "meta" not in names or not (folder / INFO).is_file():
        return []
    with blaming(folder / INFO):
        check_present(text := (folder / INFO).read_bytes())
        info = json.loads(text)
        if not isinstance(info, dict) or "codebase_version" not in info:
            return []
        if not str(info["codebase_version"]).startswith(_VERSIONS):
            raise SourceError(f"it is LeRobot {info['codebase_version']}. Versions 2.0, 2.1 and 3.0 are read.")
        if info.get("storage_format") not in (None, "lerobot", "parquet", "lance"):
            raise SourceError(f"its rows are in {info['storage_format']}. Only Parquet and Lance are read.")
        if missing := [key for key in ("fps", "features", "data_path") if not info.get(key)]:
            raise SourceError(f"it lacks {', '.join(missing)}.")
        if not (isinstance(info["fps"], int | float) and 0 < info["fps"] < np.inf):
            raise SourceError(f"its fps must be a positive number, not {info['fps']!r:.40}.")
        features = info["features"]
        if not isinstance(features, dict) or not all(isinstance(f, dict) and "dtype" in f for f in features.values()):
            raise SourceError("its `features` must give each name a dtype and a shape, as LeRobot writes them.")
        if (folder / EXPORT_NOTE).is_file():
            info[EXPORT_KEY] = json.loads((folder / EXPORT_NOTE).read_bytes())
    with blaming(folder / STATS):
        attrs = info.get(EXPORT_KEY, {}).get("attrs", {}) | attrs_of(folder, info)
    reading.accounted.update(folder / name for name in ("meta", "meta.lance", lance.VIDEOS))
    with blaming(folder):
        return _Dataset(folder, info, reading).parts(attrs)


class _Place(NamedTuple):
    data: str
    rows: range | None
    length: int


class _Dataset:
    def __init__(self, folder: Path, info: Mapping[str, Any], reading: Reading) -> None:
        self.folder, self.info, self.reading = folder, info, reading
        self.records = {int(record["episode_index"]): record for record in _table(folder, "episodes")}
        self.is_lance = lance.is_lance(info)
        self.data_path = lance.FRAMES if self.is_lance else info["data_path"]
        self.files = dict(_matching(folder, self.data_path))
        self.lance_rows = lance.video_rows(folder, info) if self.is_lance and video_keys(info) else {}
        self.places: dict[int, _Place] = {}
        self.task_varies = False

    def parts(self, attrs: Mapping[str, Any]) -> list[Part]:
        """A part is the episodes that share a data file and each camera's video."""
        if not self.files:
            raise SourceError(f"none of its data files, {self.data_path}, is there. Download them too.")
        unreadable = [name for name in self.files if not self._scan(name)]
        if (absent := len(self.records.keys() - self.places.keys())) and not unreadable:
            self.reading.leave_out(f"{counted(absent, 'episode')} of the metadata", "their data files are not there")
        numbers = sorted(self.places.keys() & self.records.keys() if self.records else self.places)
        if unlisted := len(self.places) - len(numbers):
            self.reading.leave_out(f"{counted(unlisted, 'episode')} of the data files", "the metadata lacks them")
        cameras = {key: self._videos(key, numbers) for key in video_keys(self.info)}
        self.reading.accounted.update(self.folder / video.name for own in cameras.values() for video in own.values())
        self.reading.accounted.update(self.folder / name for name in self.files)
        cameras = self._downloaded({key: own for key, own in cameras.items() if not self.reading.options.drops(key)})
        firsts = {self.places[number].data: number for number in reversed(numbers)}
        complete = [number for number in numbers if all(number in videos for videos in cameras.values())]
        if numbers and not complete:
            raise SourceError(
                f"no episode has the videos of all of {', '.join(cameras)}. Download more, or use `drop`."
            )

        def files(number: int) -> tuple[str, ...]:
            return (self.places[number].data, *(videos[number].name for videos in cameras.values()))

        is_excerpt = EXPORT_KEY in self.info or (self.info.get("total_episodes") or 0) > len(self.records) > 0
        attrs = {**attrs, STATS_FRAMES: sum(record.get("length", 0) for record in self.records.values())}
        parts, common = [], Detail("", (), {}, self.info, attrs, self.task_varies, is_excerpt)
        shared = _digest(self.info["features"], self.info["fps"], texts_of(self.folder), self.task_varies)
        for names, run in groupby(sorted(complete, key=files), files):
            listed = tuple(map(self._listed, run))
            data, first = names[0], listed[0].number
            detail = common._replace(data=data, episodes=listed, videos={key: cameras[key][first] for key in cameras})
            name = data if first == firsts[data] else f"{data}@{first}"
            own = (data, lance.VIDEOS)[: len(names)] if self.is_lance else names
            parts.append(Part(name=name, files=own, detail=detail, version=_digest(shared, listed, detail.videos)))
        return parts + [Part(name=name, files=(name,), detail=common._replace(data=name)) for name in unreadable]

    def _scan(self, name: str) -> bool:
        """Places a data file's episodes by its rows, since the metadata's file numbers and ranges may be wrong."""
        number = self.files[name].get("episode_index")
        record = self.records.get(-1 if number is None else number, {})
        if number is not None and len(record.get("tasks") or ()) == 1 and "length" in record:
            self._place(number, _Place(name, None, record["length"]))
            return True
        try:
            with blaming(name):
                table = self._read_columns(name, ("episode_index", "task_index"))
                owners = integers(table["episode_index"]) if number is None else np.full(len(table), number)
                tasks = integers(table["task_index"]) if "task_index" in table.column_names else owners
        except SourceError:
            return False  # reading its part says why
        self.task_varies |= bool(((np.diff(tasks) != 0) & (np.diff(owners) == 0)).any())
        found, starts, counts = np.unique(owners, return_index=True, return_counts=True)
        stops = len(owners) - np.unique(owners[::-1], return_index=True)[1]
        for episode, start, stop, count in np.stack([found, starts, stops, counts], 1).tolist():
            self._place(episode, _Place(name, range(start, stop) if number is None else None, count))
        return True

    def _read_columns(self, name: str, keys: Sequence[str]) -> Any:
        if self.is_lance:
            return lance.read_columns(self.folder, keys)
        with open_parquet(self.folder / name) as file:
            return file.read([key for key in keys if key in file.schema_arrow.names])

    def _place(self, number: int, place: _Place) -> None:
        if (known := self.places.setdefault(number, place)) != place:
            raise SourceError(f"episode {number} has rows in both {known.data} and {place.data}. Remove the stale one.")

    def _listed(self, number: int) -> ListedEpisode:
        record = self.records.get(number, {})
        values = {key: value for key, value in record.items() if not EPISODE_COLUMNS.fullmatch(key)}
        if self.task_varies:
            values[LISTED_TASKS] = json.dumps(record.get("tasks") or [], ensure_ascii=False)
        return ListedEpisode(number, self.places[number].rows, record.get("length"), values)

    def _videos(self, key: str, numbers: list[int]) -> dict[int, ListedVideo]:
        """Each episode's video of one camera."""
        template, prefix = self.info.get("video_path") or "", f"videos/{key}/"
        fields = _fields(template)
        shown = defaultdict(list)
        for number in sorted({*numbers, *self.records}):
            record, place = self.records.get(number, {}), self.places.get(number)
            if record.get(f"{prefix}file_index") is not None:
                given = {
                    name: int(record[prefix + ("chunk_index" if "chunk" in name else "file_index")]) for name in fields
                }
            elif place:  # the video is numbered as the data file is
                given = {"episode_chunk": number // self.info.get("chunks_size", 1000), **self.files[place.data]}
            else:
                continue
            name = template.format(**given | {"video_key": key})
            length = place.length if place else record["length"]
            times = (record.get(f"{prefix}{end}_timestamp") for end in ("from", "to"))
            shown[name].append(Shown(number, length, *times))
        videos = [
            ListedVideo(_inside(name), tuple(episodes), self.lance_rows.get(name)) for name, episodes in shown.items()
        ]
        wanted = set(numbers)
        return {each.episode: video for video in videos for each in video.episodes if each.episode in wanted}

    def _downloaded(self, cameras: dict[str, dict[int, ListedVideo]]) -> dict[str, dict[int, ListedVideo]]:
        kept = {}
        for key, videos in cameras.items():
            names = {video.name for video in videos.values()}
            there = {name for name in names if name in self.lance_rows or (self.folder / name).is_file()}
            if not there:
                self.reading.leave_out(f"the camera {key!r}", "none of its video files is there")
                continue
            kept[key] = {number: video for number, video in videos.items() if video.name in there}
            if lacking := len(videos) - len(kept[key]):
                why = f"their videos of {key!r} are not there. Download them, or `drop` that camera"
                self.reading.leave_out(counted(lacking, "episode"), why)
        return kept


def video_keys(info: Mapping[str, Any]) -> list[str]:
    return [key for key, feature in info["features"].items() if feature["dtype"] == "video"]


def integers(column: Any) -> NDArray[np.int64]:
    """Of a Parquet column of numbers, or of lists of one."""
    values = column.combine_chunks()
    return np.asarray(values.flatten() if hasattr(values, "flatten") else values).astype(np.int64)


def _digest(*facts: object) -> str:
    return hashlib.blake2b(repr(facts).encode(errors="replace"), digest_size=8).hexdigest()


def texts_of(folder: Path) -> Mapping[str, Mapping[int, str]]:
    """For "task" and "subtask", the text of each index."""
    files = [*_table_files(folder, "tasks"), *_table_files(folder, "subtasks")]
    return _texts(folder, tuple((path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in files))


@lru_cache(maxsize=1)
def _texts(folder: Path, fingerprint: object) -> dict[str, dict[int, str]]:
    """Version 3 keeps the text as a pandas index, which may have no name."""
    return {
        kind: {int(row[f"{kind}_index"]): str(row.get(kind, row.get("__index_level_0__")) or "") for row in rows}
        for kind, rows in (("task", _table(folder, "tasks")), ("subtask", _table(folder, "subtasks")))
    }


def _table_files(folder: Path, name: str) -> list[Path]:
    """A dataset that was converted to version 3 may keep the older files too."""
    meta = folder / "meta"
    found = [*meta.glob(f"{name}.parquet"), *meta.glob(f"{name}/*/[!.]*.parquet")]
    return sorted(found or meta.glob(f"{name}.jsonl"))


def _table(folder: Path, name: str) -> list[dict[str, Any]]:
    rows = []
    for path in _table_files(folder, name):
        with blaming(path):
            if path.suffix == ".jsonl":
                check_present((text := path.read_bytes()) or b" ")
                rows += [json.loads(line) for line in text.splitlines() if line.strip()]
                continue
            with open_parquet(path) as file:
                rows += file.read([key for key in file.schema_arrow.names if not key.startswith("stats/")]).to_pylist()
    return rows


def _fields(template: str) -> list[str]:
    """Only plain names and short number formats, since `format` can do much more."""
    fields = [(name, spec) for _, name, spec, _ in Formatter().parse(template) if name is not None]
    if not all(name.isidentifier() and re.fullmatch(r"\d{0,2}d?", spec or "") for name, spec in fields):
        raise SourceError(f"{template!r} is not a template of file names.")
    return [name for name, _ in fields]


def _inside(name: str) -> str:
    if Path(name).anchor or ".." in Path(name).parts:
        raise SourceError(f"it names {name!r}, which lies outside the dataset's folder.")
    return name


def _matching(folder: Path, template: str) -> Iterator[tuple[str, dict[str, int]]]:
    """The files that a template describes, each with the numbers in its name."""
    fields, texts = _fields(_inside(template)), re.split(r"\{.*?\}", template.removeprefix("./"))
    pattern = re.compile(r"(\d+)".join(map(re.escape, texts)))
    for name in sorted((path.relative_to(folder).as_posix() for path in folder.glob("*".join(texts))), key=natural_key):
        if match := pattern.fullmatch(name):
            yield name, dict(zip(fields, map(int, match.groups()), strict=True))
