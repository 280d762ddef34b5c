"""Reads some episodes, and measures their returns and their trouble: NaN, outliers, frozen frames, idle steps."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import CorruptStoreError
from rolloutstore.format import arrow
from rolloutstore.format.schema import Column, extra_rows
from rolloutstore.format.storage import joined_items, slices
from rolloutstore.indices import Flags, Indices
from rolloutstore.media.video import VideoRows
from rolloutstore.pictures import block_means
from rolloutstore.store.snapshot import Snapshot
from rolloutstore.view.findings import Finding, Tally
from rolloutstore.view.frames import is_camera
from rolloutstore.view.traces import is_age
from rolloutstore.view.usual import Usual, can_have_outliers

MEANINGS = {
    "return": "The sum of the rewards",
    "nonfinite": "How many values are NaN or infinite",
    "outliers": "How many values are far larger than is usual for their element",
    "late": "How many samples are far older than is usual for their stream",
    "frozen": "The most frames in a row that repeat the one before, in any camera",
    "idle": "The most steps in a row in which the action does not change",
    "spike": "The size of the largest outlier",
    "damaged": "Whether a file of the episode cannot be read",
    "task": "The task of the first step",
}
LONG_RUN = 10  # shorter runs of frozen frames or idle steps are counted, but not pointed out
_ACTION = re.compile(r"actions?($|[/.])")
_REWARD = re.compile(r"(next[/._])?rew(ard)?s?", re.IGNORECASE)
_IDLE_SHARE = 1e-4
_LATE_AGES, _LATE_SECONDS = 2.5, 0.02  # one lost sample doubles an age, and a fast stream jitters by more
_VIDEO_LEVELS = 2
_ROW_OVERHEAD = 64


class Check(NamedTuple):
    """Columns that are read together, and what they give."""

    name: str
    columns: Mapping[str, Column]
    measures: tuple[str, ...]


def checks_of(store: Snapshot) -> list[Check]:
    """The cheapest comes first."""
    visible = store.schema.visible
    cameras = {name: column for name, column in visible.items() if is_camera(column)}
    others = {name: column for name, column in visible.items() if name not in cameras}
    rewards = [name for name, column in others.items() if _REWARD.fullmatch(name) and not column.in_array.is_text]
    totals = {"return": "reward" if "reward" in rewards else rewards[0]} if rewards else {}
    totals |= {"task": "task"} if "task" in visible and visible["task"].is_text else {}
    of_values = ("nonfinite", "outliers", "spike")
    idle = ["idle"] if _actions(others) else []
    late = ["late"] if any(is_age(name, column) for name, column in others.items()) else []
    checks = [
        Check("returns", {name: visible[name] for name in totals.values()}, tuple(totals)),
        Check("numbers", others, (*of_values, *late, *idle)),
        Check("frames", cameras, (*(of_values if any(map(can_have_outliers, cameras.values())) else ()), "frozen")),
    ]
    return [check._replace(measures=(*check.measures, "damaged")) for check in checks if check.columns]


def blank(measure: str, count: int) -> NDArray[Any]:
    fill: Any = {"return": 0.0, "spike": 0.0, "task": None, "damaged": False}.get(measure, 0)
    return np.full(count, fill)


def nonfinite_values(episodes: Snapshot) -> dict[str, NDArray[np.bool_]]:
    """For each per-episode value of floats, which elements are not finite, as [episodes, elements]."""
    found, table = {}, episodes.table()
    for name, column in episodes.schema.values.items():
        if column.dtype.kind == "f":
            flags = np.zeros((len(episodes), *column.shape), bool)
            given = arrow.to_numpy(table[name].combine_chunks().drop_null(), column)
            flags[table[name].is_valid().to_numpy()] = ~np.isfinite(given)
            found[name] = flags.reshape(len(episodes), math.prod(column.shape))
    return found


class Measurement:
    """One check of some episodes. Damage raises if there are several, and is a finding if there is one."""

    def __init__(self, check: Check, episodes: Snapshot, usual: Mapping[str, Usual], *, locate: bool) -> None:
        self._check, self._episodes, self._usual, self._locate = check, episodes, usual, locate
        self.values = {measure: blank(measure, len(episodes)) for measure in check.measures}
        self.findings: dict[int, list[Finding]] = {}  # by position, and only with `locate`
        self._tallies: dict[tuple[int, str], Tally] = {}  # of the column at hand, by position and measure
        self._firsts = np.cumsum(episodes.lengths) - episodes.lengths
        self._actions = _actions(check.columns) if "idle" in check.measures else []
        self._idle = np.ones(int(episodes.lengths.sum()) if self._actions else 0, bool)

    def run(self) -> Iterator[None]:
        """Yields after every few megabytes."""
        read = {"returns": self._totals, "numbers": self._numbers, "frames": self._frames}[self._check.name]
        for name in self._check.columns:
            try:
                yield from read(name)
            except CorruptStoreError as error:
                if len(self._episodes) > 1:
                    raise
                self.values["damaged"][0] = True
                self._note(0, Finding("damaged", name, error=str(error)))
                if name in self._actions:
                    self._idle[:] = False
            for (position, _), tally in self._tallies.items():
                self.findings.setdefault(position, []).extend(tally.findings())
            self._tallies.clear()
        if self._actions:
            present = np.any([self._episodes.column(name).present for name in self._actions], axis=0)
            self._longest_runs("idle", self._actions[0], self._idle & np.repeat(present, self._episodes.lengths))

    def _pieces(self, name: str) -> Iterator[tuple[Indices, Indices, NDArray[Any]]]:
        """The episode, step and value of every row, history and final ones too."""
        view = self._episodes.column(name)
        bounds = np.r_[0, np.cumsum((self._episodes.lengths + extra_rows(view.column)) * view.present)]
        for part in slices(int(bounds[-1]), view.column.row_bytes + _ROW_OVERHEAD):
            places = np.arange(part.start, part.stop)
            owners = np.searchsorted(bounds, places, "right") - 1
            steps = places - bounds[owners] - view.column.history
            yield owners, steps, view.read(owners, steps)

    def _is_step(self, owners: Indices, steps: Indices) -> NDArray[np.bool_]:
        is_step: Flags = (steps >= 0) & (steps < self._episodes.lengths[owners])
        return is_step

    def _totals(self, name: str) -> Iterator[None]:
        view = self._episodes.column(name)
        present = np.flatnonzero(view.present)
        if name == "task":
            self.values["task"][present] = view.read(present, np.zeros_like(present))
            return
        totals = self.values["return"]
        for owners, steps, rows in self._pieces(name):
            with np.errstate(all="ignore"):
                sums = rows.reshape(len(rows), -1).sum(axis=1, dtype=np.float64)
                totals += np.bincount(owners, np.where(self._is_step(owners, steps), sums, 0), len(totals))
            yield

    def _numbers(self, name: str) -> Iterator[None]:
        before = None
        for owners, steps, rows in self._pieces(name):
            if self._check.columns[name].is_ragged:
                for at, items in joined_items(rows):
                    self._count_values(name, owners[at], steps[at], items.reshape(len(at), -1).astype(np.float64))
            elif rows.dtype.kind != "O":
                rows = rows.reshape(len(rows), -1).astype(np.float64)
                self._count_values(name, owners, steps, rows)
            if name in self._actions:
                width = np.nan_to_num(self._usual[name].width, posinf=0) if name in self._usual else 0
                with np.errstate(all="ignore"):
                    change = abs(np.diff(rows, axis=0, prepend=rows[:1] if before is None else before))
                moved = ~(change <= _IDLE_SHARE * width).all(axis=1)
                self._idle[(self._firsts[owners] + steps)[moved & self._is_step(owners, steps)]] = False
                before = rows[-1:]
            yield

    def _frames(self, name: str) -> Iterator[None]:
        view = self._episodes.column(name)
        is_video = np.array(
            [there and isinstance(view.encoded(at, 0, 1), VideoRows) for at, there in enumerate(view.present)], bool
        )
        repeated, before = np.zeros(int(self._episodes.lengths.sum()), bool), None
        still = None  # the block means of the frame with which the present run began
        for owners, steps, rows in self._pieces(name):
            if name in self._usual:
                self._count_values(name, owners, steps, rows.reshape(len(rows), -1).astype(np.float64))
            frames = np.concatenate([rows[:1] if before is None else before, rows])
            stored = frames.reshape(len(frames), -1).view(np.uint8)
            is_same = (stored[1:] == stored[:-1]).all(axis=1)
            # A video gives equal pictures back a little differently. A slow movement also changes little from one
            # frame to the next, but it adds up.
            in_video = np.flatnonzero(is_video[owners])
            for at, means in zip(in_video, block_means(rows[in_video]), strict=True):
                if still is not None and steps[at] > 0 and (abs(means - still) <= _VIDEO_LEVELS).all():
                    is_same[at] = True
                else:
                    still = means
            repeated[(self._firsts[owners] + steps)[is_same & self._is_step(owners, steps)]] = True
            before = rows[-1:]
            yield
        self._longest_runs("frozen", name, repeated)

    def _count_values(self, name: str, owners: Indices, steps: Indices, rows: NDArray[np.float64]) -> None:
        finite, sizes = np.isfinite(rows), abs(rows)
        outliers = finite & (sizes > (self._usual[name].limit if name in self._usual else np.inf))
        found = {"nonfinite": ~finite, "outliers": outliers}
        if is_age(name, self._check.columns[name]):
            outliers[:] = False
            found["late"] = finite & (sizes > _LATE_AGES * np.maximum(self._usual[name].high, 0) + _LATE_SECONDS)
        for measure, flags in found.items():
            if not flags.any():
                continue
            counts = flags.sum(axis=1)
            np.add.at(self.values[measure], owners, counts)
            for owner in np.unique(owners[counts > 0]).tolist() if self._locate else ():
                own = owners == owner
                tally = self._tallies.setdefault((owner, measure), Tally(measure, name, rows.shape[1]))
                tally.add(steps[own], rows[own], flags[own])
        if outliers.any():
            np.maximum.at(self.values["spike"], owners, sizes.max(axis=1, initial=0, where=outliers))

    def _longest_runs(self, measure: str, name: str, repeats: NDArray[np.bool_]) -> None:
        """`repeats` has a flag for each step."""
        repeats[self._firsts] = False
        starts, stops = np.flatnonzero(np.diff(repeats, prepend=False, append=False)).reshape(-1, 2).T
        owners, runs = np.searchsorted(self._firsts, starts, "right") - 1, stops - starts
        np.maximum.at(self.values[measure], owners, runs)
        for owner in np.unique(owners[runs >= LONG_RUN]).tolist() if self._locate else ():
            longest = np.argmax(np.where(owners == owner, runs, 0))
            self._note(owner, Finding(measure, name, int(starts[longest] - self._firsts[owner]), int(runs[longest])))

    def _note(self, position: int, finding: Finding) -> None:
        if self._locate:
            self.findings.setdefault(position, []).append(finding)


def _actions(columns: Mapping[str, Column]) -> list[str]:
    return [name for name, column in columns.items() if _ACTION.match(name) and not column.in_array.is_text]
