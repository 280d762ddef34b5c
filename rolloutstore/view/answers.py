"""What may be asked of the viewer about one snapshot. Each answer is plain JSON."""

import functools
import hashlib
import math
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from rolloutstore.errors import ArgumentError, UnknownEpisodeError, unknown_column
from rolloutstore.indices import IdRuns
from rolloutstore.messages import brief, counted, size_text
from rolloutstore.view.catalog import PAGE_ROWS, Catalog
from rolloutstore.view.frames import frame_layout, image_columns, is_camera
from rolloutstore.view.latest import Latest
from rolloutstore.view.shown_episode import PAGE_ELEMENTS, ShownEpisode, elements
from rolloutstore.view.survey import Inspection
from rolloutstore.view.traces import MAX_LINES, as_plotted, plotted_columns, plotted_rows

Query = Mapping[str, str]
_T = TypeVar("_T")
_Index = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]

_MAX_PLOTS = 48
_SURVEY_SECONDS = 0.25
_UNASKED_BYTES, _UNASKED_REMOTE_BYTES = 8e9, 2e8  # a check that reads more waits for the user
_MAX_RUN_BYTES = 1 << 26


class _IdRun(msgspec.Struct):
    """Some steps of an episode, and what to show of each."""

    steps: Annotated[list[int], msgspec.Meta(min_length=1, max_length=64)]
    cameras: list[str] = []
    difference: bool = False
    exact: bool = True  # or else large pictures are JPEG, which is much quicker
    values: list[tuple[str, _Index]] = []  # a column, and its first element


class Answers:
    """Any number of threads may ask. `version` changes whenever a name may come to mean something else."""

    def __init__(self, latest: Latest, previous: "Answers | None" = None) -> None:
        self.latest, self._store = latest, latest.snapshot
        store, schema = self._store, self._store.schema
        self.survey: Inspection = Inspection(
            store, previous.survey if previous and previous.latest.snapshot.uuid == store.uuid else None
        )
        meaning = [(name, c, schema.revision(name)) for name, c in (*schema.visible.items(), *schema.values.items())]
        self.version = hashlib.sha256(repr((latest.identity, meaning, store.manifest.attrs)).encode()).hexdigest()[:16]
        self._shown = functools.lru_cache(maxsize=4)(lambda at: ShownEpisode(store.take(np.array([at]))))

    def status(self, query: Query) -> dict[str, Any]:
        return {"version": self.version, "generation": self._store.manifest.generation}

    def about_the_store(self, query: Query) -> dict[str, Any]:
        store, manifest, visible = self._store, self._store.manifest, self._store.schema.visible
        counts = [counted(len(store), "episode"), counted(int(store.lengths.sum()), "step")]
        where, images, fps = store.files.describe(), image_columns(visible), manifest.attrs.get("fps")
        is_local, damage = store.files.root is not None, self.latest.damage
        notices = [f"Episodes are left out. {text}" for text in damage[:3]]
        notices += [f"Also left out: {counted(len(damage) - 3, 'more segment')}."] if len(damage) > 3 else []
        if manifest.conversion is not None and not manifest.conversion["finished"]:
            notices.append("The conversion into this store is unfinished.")
        return self.status(query) | {
            "name": re.split(r"[/\\]" if sys.platform == "win32" else "/", where.rstrip("/"))[-1],
            "facts": [*counts, *filter(None, [manifest.alignment])],
            "images": images,
            "columns": Catalog(store, self.survey, trouble=False).columns(),
            "pageRows": PAGE_ROWS,
            "pageElements": PAGE_ELEMENTS,
            "uuid": store.uuid,
            "identity": hashlib.sha256(ascii(self.latest.identity).encode()).hexdigest()[:32],
            "ids": [(run.start, run.stop) for run in IdRuns.of(store.ids).ranges()],
            "cameras": [name for name in images if is_camera(visible[name]) or visible[name].is_ragged] or images[:1],
            "fps": fps if isinstance(fps, int | float) and 0 < fps < math.inf else None,
            "notices": notices,
            "deleteCommand": f"rolloutstore delete {_quoted(where) if is_local else 'LOCAL_COPY'}",
            "local": is_local,
        }

    def advance(self, query: Query) -> dict[str, Any]:
        """Gives a moment to the checks that are cheap or `asked` for, and says how far each has got."""
        limit = _UNASKED_REMOTE_BYTES if self._store.files.is_lazy else _UNASKED_BYTES
        asked, first = _parsed(query, "asked", list[str], []), _parsed(query, "first", list[_Index], [])
        cheap = [check["name"] for check in self.survey.progress() if check["bytes"] <= limit]
        running = [] if "paused" in query else ["returns", *cheap, *asked]
        finished = self.survey.advance(running, _SURVEY_SECONDS, first)
        checks = [
            {**check, "size": size_text(check["bytes"]), "running": check["name"] in running}
            for check in self.survey.progress()
        ]
        return {"finished": finished, "episodes": len(self._store), "checks": checks}

    def episodes(self, query: Query) -> dict[str, Any]:
        """With `trouble`, it has every measure as far as it is known. Without, it waits for the returns."""
        if "trouble" not in query:
            self.survey.advance(["returns"], math.inf)
        offset, around = max(0, _integer(query, "offset")), _integer(query, "around") if "around" in query else None
        catalog = Catalog(self._store, self.survey, trouble="trouble" in query)
        text, sort, descending = query.get("filter", ""), query.get("sort", "id"), "descending" in query
        if "trouble" in query and sort not in catalog.table.schema.names:  # as after it was renamed
            page = catalog.page(text, "id", False, offset, around)
            return page | {"doubts": [*page["doubts"], f"There is no column {sort!r} to sort by."]}
        return catalog.page(text, sort, descending, offset, around)

    def overview(self, query: Query) -> dict[str, Any]:
        return self._episode(query).overview()

    def findings(self, query: Query) -> dict[str, Any]:
        found, is_complete = self.survey.findings(self._position(query))
        return {"findings": [asdict(finding) for finding in found], "complete": is_complete}

    def plot(self, query: Query) -> dict[str, Any]:
        episode, name = self._episode(query), query.get("name", "")
        return episode.plot(name, episode.steps_of(name), _parsed(query, "elements", list[_Index], [0])[:PAGE_ELEMENTS])

    def array(self, query: Query) -> dict[str, Any]:
        values, name = self._episode(query).values, query.get("name", "")
        if name not in values:
            raise unknown_column(name, values, "per-episode value")
        return elements(values[name], max(0, _integer(query, "offset")))

    def steps(self, query: Query) -> dict[str, Any]:
        """It leaves the later steps out if their frames would take too much memory."""
        episode, run = self._episode(query), _parsed(query, "run", _IdRun, _IdRun([0]))
        for step in run.steps:
            episode.check_step(step, episode.steps)
        read = [name for name in (*run.cameras, *(name for name, _ in run.values)) if name in episode.columns]
        steps = run.steps[: max(1, _MAX_RUN_BYTES // (1 + sum(episode.columns[name].row_bytes for name in read)))]
        if run.difference and run.cameras:
            other = run.cameras[1] if len(run.cameras) > 1 else None
            panels = episode.comparisons(run.cameras[0], other, steps, exact=run.exact)
        else:
            films = [[panel for _, panel in episode.panels(name, steps, exact=run.exact)] for name in run.cameras]
            panels = [[film[at] for film in films] for at in range(len(steps))]
        values = [episode.cells(name, offset, steps) for name, offset in run.values]
        texts = {name: episode.cells(name, 0, steps) for name in episode.texts}
        return {
            "steps": [
                {
                    "step": step,
                    "panels": panels[at],
                    "values": [cells[at] for cells in values],
                    "texts": [(name, cells[at]) for name, cells in texts.items()],
                }
                for at, step in enumerate(steps)
            ]
        }

    def episode(self, query: Query) -> dict[str, Any]:
        episode, plots = self._episode(query), []
        names = _not_drawn(episode)
        for name in names[:_MAX_PLOTS]:
            size = math.prod(as_plotted(episode.columns[name]).shape)
            note = f"first {MAX_LINES} of {size:,}" if size > MAX_LINES else ""
            plots.append(episode.plot(name, range(episode.length), range(MAX_LINES)) | {"note": note})
        facts = [*episode.values.items(), *([("source", episode.source)] if episode.source else [])]
        return {
            "id": episode.id,
            "length": episode.length,
            "facts": [(name, brief(value)) for name, value in facts],
            "plots": plots,
            "unplotted": names[_MAX_PLOTS:],
        }

    def step(self, query: Query) -> dict[str, Any]:
        """`left` and `right` name image columns. Without `right`, the next frame stands there."""
        episode, step = self._episode(query), _integer(query, "step")
        episode.check_step(step, range(episode.length))
        names = _not_drawn(episode)[:_MAX_PLOTS]
        rows = {name: episode.snapshot.column(name).read_run(0, step, step + 1) for name in (*names, *episode.texts)}
        left = query.get("left", episode.images[0]) if episode.images else None
        return {
            "panels": [] if left is None else episode.comparisons(left, query.get("right"), [step])[0],
            "values": [
                list(map(brief, plotted_rows(episode.columns[name], rows[name]).ravel()[:MAX_LINES])) for name in names
            ],
            "texts": [(name, brief(rows[name][0])) for name in episode.texts],
        }

    def _episode(self, query: Query) -> ShownEpisode:
        return self._shown(self._position(query))

    def _position(self, query: Query) -> int:
        id = _integer(query, "id")
        for position in np.flatnonzero(self._store.ids == id).tolist():
            return int(position)
        if 0 <= id < self._store.manifest.next_id:
            damaged = ", or lies in a damaged file" if self.latest.damage else ""
            raise UnknownEpisodeError(f"No episode here has the id {id}: it was deleted or evicted{damaged}.")
        raise UnknownEpisodeError(f"No episode here has the id {id}. Choose one from the table.")


def _not_drawn(episode: ShownEpisode) -> list[str]:
    """The plots of /api/episode and /api/step, which give a matrix as a picture alone."""
    return plotted_columns(episode.columns, is_drawn=frame_layout)


def _quoted(path: str) -> str:
    """For a POSIX shell, or for PowerShell on Windows."""
    return "'" + re.sub("['‘’‚‛]", r"\g<0>\g<0>", path) + "'" if sys.platform == "win32" else shlex.quote(path)


def _integer(query: Query, key: str) -> int:
    try:
        return int(query.get(key, "0"))
    except ValueError:
        raise ArgumentError(f"{key} must be an integer, not {query[key]!r:.60}.") from None


def _parsed(query: Query, key: str, kind: type[_T], default: _T) -> _T:
    try:
        return msgspec.json.decode(query[key], type=kind) if key in query else default
    except msgspec.DecodeError as error:
        raise ArgumentError(f"Cannot read {key}: {error}.") from None
