"""A bundle of data files with its frames, read as episodes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rolloutstore.converters.folders import frames, words
from rolloutstore.converters.folders.bundles import Bundle
from rolloutstore.converters.folders.clips import Shot
from rolloutstore.converters.folders.inventory import files_under
from rolloutstore.converters.folders.named_frames import attach_named, path_columns
from rolloutstore.converters.layouts import records
from rolloutstore.converters.layouts.cut import cut, cut_table, table_of, unwrapped
from rolloutstore.converters.layouts.exported import ExportedEpisode, exported_episodes
from rolloutstore.converters.layouts.steps import episode_of, share, step_count, timed_arrays
from rolloutstore.converters.layouts.tree import Table, flatten, settled, unused

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import folded, usual_role
from rolloutstore.ingest.protocol import Attribute, Reading, Source, SourceEpisode
from rolloutstore.ingest.rows import blaming, is_near

# How the world-models collector files its rollouts, whose frame in row t comes after action t.
_ACTION_FIRST = re.compile(r"(.*/)?thread_\d+/rollout_\d+\.npz")


@dataclass(frozen=True)
class FileUnit:
    name: str
    bundle: Bundle | None = None
    shots: tuple[Shot, ...] = ()  # one for all its episodes, or one each
    by_id: Mapping[str, Shot] | None = None  # or else frames to look up by its episode column
    task: int | str = 0
    is_task: bool = False
    fault: str = ""

    @property
    def incidental(self) -> bool:
        return self.bundle is None or (not self.shots and all(words.is_text(p) for p, _ in self.bundle.files))

    def files(self, source: Source) -> list[Path]:
        bundle = self.bundle
        names = [*(path for path, _ in bundle.files), *bundle.one_step_each] if bundle else []
        stills = [path for shot in self.shots for clip in shot.clips for path in clip.paths]
        return [file for name in names for file in files_under(source.root / name)] + stills

    def episodes(self, reading: Reading) -> list[SourceEpisode]:
        with blaming(reading.source.root / self.name):
            if self.fault:
                raise SourceError(self.fault)
            if self.bundle is None:
                return [self._frames_alone(reading)]
            episodes = self.rows(reading)
            if not any(episode.length for episode in episodes) or isinstance(episodes[0], ExportedEpisode):
                return episodes
            self._add_frames([episode for episode in episodes if episode.length], reading)
            for demo, episode in enumerate(episodes):
                if self.is_task or "demox" in map(folded, episode.values):
                    episode.values.setdefault("task", Attribute(_scalar(self.task)))
                    episode.values.setdefault("demo", Attribute(_scalar(demo)))
                if episode.alignment is None and _ACTION_FIRST.fullmatch(str(reading.source.root / self.name)):
                    episode.alignment = "action_first"
            return episodes

    def rows(self, reading: Reading) -> list[SourceEpisode]:
        """The episodes in the data files, still without frames."""
        assert self.bundle is not None
        load, root = reading.source.load, reading.source.root
        trees = [(path, name, unwrapped(load(root / path))) for path, name in self.bundle.files]
        if len(trees) == 1 and not self.shots and (exported := exported_episodes(trees[0][2], reading)):
            return exported
        if self.bundle.one_step_each:
            steps = [load(root / path) for path in self.bundle.one_step_each]
            trees.append((self.bundle.one_step_each[0], "", steps))
        notes = [tree for path, _, tree in trees if _is_note(path, tree, reading)]
        parts = [part for part in trees if not any(part[2] is note for note in notes)]
        for path in self.bundle.optional:
            self._add_if_it_fits(path, parts, notes, reading)
        if len(self.shots) == 1 and all(not words.is_text(path) for path, _, _ in parts):
            table = self._merged([*parts, *(("", "", note) for note in notes)], reading, only_plain=True)
            if table is not None and not self._shows_steps(table, reading):
                clip = self.shots[0].clips[0]
                return [episode_of(table, len(frames.clip_rows(clip, None, reading)), reading)]
        if not parts:
            parts, notes = [("", "", note) for note in notes], []
        _, name, tree = parts[0]
        if len(parts) == 1 and (not name or records.holds_rollouts(tree, reading)):
            episodes = cut(tree, reading)
        else:
            episodes = cut_table(self._merged(parts, reading) or {}, reading)
        for note in notes:
            if len(episodes) == 1:
                for key, value in flatten(note, reading).items():
                    episodes[0].values[unused(key, episodes[0].values)] = settled(value)
            else:
                share(episodes, flatten(Attribute(note), reading), reading)
        return episodes

    def _add_if_it_fits(self, path: str, parts: list[Any], notes: list[Any], reading: Reading) -> None:
        try:
            tree = unwrapped(reading.source.load(reading.source.root / path))
            if _is_note(path, tree, reading):
                notes.append(Attribute(tree))
                return
            table = table_of(tree, reading, words.stem(path))
            own = self._merged(parts, reading, only_plain=True) or {}
            new_roles = set(reading.roles(table).values()) - set(reading.roles(own).values())
            fits = bool(own) and step_count(table, reading) - step_count(own, reading) in (-1, 0)
        except SourceError as error:
            if usual_role(words.stem(path)):
                raise
            reading.leave_out(path, f"it is not readable as a log ({error})")
            return
        if own and (fits or {"obs", "action"} & new_roles):
            parts.append((path, words.stem(path), tree))
        else:
            reading.leave_out(words.series(path), "its rows are not the steps of the data beside it")

    def _merged(self, parts: list[Any], reading: Reading, only_plain: bool = False) -> Table | None:
        """The columns of several files as one table. `only_plain` gives None if one holds whole episodes."""
        merged: Table = {}
        for path, name, tree in parts:
            with blaming(reading.source.root / (path or self.name)):
                is_nested = isinstance(tree, dict) and not records.has_own_steps(tree, reading)
                if _names_column(name) and not records.holds_rollouts(tree, reading):
                    table = flatten(tree, reading)
                    table = {name: table.popitem()[1]} if len(table) == 1 else flatten(tree, reading, name)
                elif only_plain and (isinstance(tree, list) or is_nested) and records.holds_rollouts(tree, reading):
                    return None
                elif is_nested and records.holds_rollouts(tree, reading):
                    first, *others = cut(tree, reading, bounded=True)
                    if others:
                        raise SourceError("it holds several episodes, so the files beside it cannot be matched.")
                    table = dict(first.values)
                else:
                    table = table_of(tree, reading, name or "obs")
            for key, value in table.items():
                merged[unused(f"{words.stem(path)}/{key}", merged) if key in merged else key] = value
        return merged

    def _shows_steps(self, table: Table, reading: Reading) -> bool:
        timed, clip = timed_arrays(table, reading), self.shots[0].clips[0]
        count = len(frames.clip_rows(clip, None, reading)) if clip.is_gif and timed else clip.count
        return bool(reading.roles(table)) or any(is_near(len(array), count) for array in timed.values())

    def _frames_alone(self, reading: Reading) -> SourceEpisode:
        episode, clips = SourceEpisode(0, {}), self.shots[0].clips
        names = frames.frame_names(episode, [clip.camera for clip in clips], reading)
        rows = {name: frames.clip_rows(clip, None, reading) for name, clip in zip(names, clips, strict=True)}
        counts = sorted(map(len, rows.values()))
        if counts[0] != counts[-1] and not reading.options.trim:
            found = ", ".join(f"{name!r} has {len(array)}" for name, array in rows.items())
            raise SourceError(f"the counts of frames differ: {found}. Use `trim` to cut all to the shortest.")
        episode.length = counts[0]
        episode.values.update(rows)
        return episode

    def _add_frames(self, episodes: list[SourceEpisode], reading: Reading) -> None:
        assert self.bundle is not None
        if path_columns(episodes[0], reading):
            log = next((path for path, _ in self.bundle.files), None) or self.bundle.one_step_each[0]
            attach_named(episodes, (reading.source.root / log).parent, self.shots, reading)
        elif self.by_id is not None:
            frames.attach_by_id(episodes, self.by_id, reading)
        elif len(self.shots) == 1 and not self.is_task:
            frames.attach(episodes, self.shots[0], reading)
        elif self.shots:
            if len(self.shots) != len(episodes):
                folder = Path(self.shots[0].name).parent
                raise SourceError(
                    f"the counts differ: it has {len(episodes)} episodes, and {folder} has frames of {len(self.shots)}."
                )
            for episode, shot in zip(episodes, self.shots, strict=True):
                frames.attach([episode], shot, reading)


def _scalar(value: int | str) -> Any:
    return np.array(value, object if isinstance(value, str) else np.int64)


def _names_column(name: str) -> bool:
    return usual_role(name) is not None


def _is_note(path: str, tree: Any, reading: Reading) -> bool:
    """Whether a file is JSON that describes the data, such as its seed or settings."""
    is_object = words.is_json(path) and isinstance(tree, dict)
    return is_object and not records.holds_rollouts(tree, reading)
