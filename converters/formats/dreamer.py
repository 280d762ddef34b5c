"""Dreamer's replay. Versions 1 and 2 save an episode a file. Version 3 saves chunks that name their successors."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import usual_role
from rolloutstore.ingest.protocol import FileFormat, FolderFormat, Part, SourceEpisode
from rolloutstore.ingest.rows import ARRAYS

from ..read.reading import Reading
from ..read.series import end_to_end
from ..read.stated import episodes_by_marks
from ..read.table import Table
from ..read.values import Values, flatten

_CHUNK = re.compile(r"\d{8}T\w+-(?P<id>[0-9A-Za-z]+)-(?P<next>[0-9A-Za-z]+)-(?P<rows>\d+)\.npz")


def find(folder: Path, names: Sequence[str], reading: Reading) -> list[Part]:
    """A part for each chain. Environments write in turn, so the order of names says nothing."""
    found = sorted(filter(None, map(_CHUNK.fullmatch, names)), key=lambda chunk: int(chunk["rows"]))
    chunks = {chunk["id"]: chunk for chunk in found}  # one that was saved early too counts at its longest
    successors, parts = {chunk["next"] for chunk in chunks.values()}, []
    for key in [key for key in chunks if key not in successors]:
        chain = []
        while key in chunks:
            chain.append(chunks.pop(key))
            key = chain[-1]["next"]
        name = chain[0][0].rsplit("-", 2)[0]
        parts.append(Part(name=name, files=tuple(c[0] for c in chain), detail=[int(c["rows"]) for c in chain]))
    return parts


def chained_episodes(folder: Path, part: Part, reading: Reading) -> list[SourceEpisode]:
    filled = {folder / name: rows for name, rows in zip(part.files, part.detail, strict=True)}

    def chunk(path: Path) -> Values:
        table = Table(flatten(reading.load(path), reading), reading.options)
        if table.steps < filled[path]:
            raise SourceError(f"{path.name} has {table.steps:,} of the {filled[path]:,} rows that its name says.")
        return table.rows(0, filled[path])

    found = episodes_by_marks(end_to_end(list(filled), chunk, reading), {"is_first": "starts"}, reading)
    return [episode for episode in (_with_rewards_after_actions(own, reading) for own in found) if episode.length]


def _with_rewards_after_actions(episode: SourceEpisode, reading: Reading) -> SourceEpisode:
    """A row of version 3 has the reward that came with its observation, so that of its action is in the next row."""
    table = Table(episode.values, reading.options)
    episode.alignment = "obs_first"
    if (rewards := table.vector("reward")) is None:
        return episode
    reading.notes.guess("each reward moves up a row, to the action that earned it")
    starts, ends = table.vector("is_first"), table.vector("is_last")
    moved = np.roll(rewards, -1)  # the first row's reward, which is 0, goes to the last row, whose action never ran
    if starts is not None and not starts[0]:
        moved[-1] = 0  # that reward belongs to an action in a chunk that is gone
    episode.values["reward"] = moved.reshape(episode.values["reward"].shape)
    if ends is not None and not ends[-1]:
        reading.notes.leave_out("the last row of an unfinished episode", "its reward was never recorded")
        episode.length -= 1
        episode.values = Table(episode.values, reading.options).rows(0, episode.length)
    return episode


def _is_numbers(rows: Any) -> bool:
    return isinstance(rows, ARRAYS) and rows.ndim > 0 and rows.dtype.kind in "biuf"


def is_padded_episode(content: Any) -> bool:
    """No action led to the first row, so versions 1 and 2 give it an action and a reward of zeros."""
    if not isinstance(content, dict) or not {"action", "reward"} <= content.keys():
        return False
    action, reward, marks = content["action"], content["reward"], content.get("is_first", content.get("discount"))
    if marks is None or not all(map(_is_numbers, (action, reward, marks))):
        return False
    is_one_run = reward.ndim == 1 and len(reward) > 1 and ("is_first" in content or bool(marks[:][1:-1].all()))
    roles = set(map(usual_role, content))
    has_other_marks = not roles.isdisjoint(("next_obs", "done", "truncated")) and "is_first" not in content
    return is_one_run and not has_other_marks and not any(np.nan_to_num(rows[:1]).any() for rows in (action, reward))


def padded_episodes(content: dict[str, Any], reading: Reading) -> list[SourceEpisode]:
    found = episodes_by_marks(flatten(content, reading), {"is_first": "starts"}, reading)
    return [replace(episode, alignment="action_first") for episode in found]


CHUNKS = FolderFormat(name="dreamerv3", find=find, episodes=chained_episodes)
EPISODES = FileFormat(name="dreamer", recognises=is_padded_episode, episodes=padded_episodes)
