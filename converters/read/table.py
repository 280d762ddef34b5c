"""Named arrays seen as a table of steps, and how such arrays are shared out among episodes."""

import math
from collections import Counter
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.align import first_row, is_near, trimmed_rows_note
from rolloutstore.ingest.columns import may_be_a_stream
from rolloutstore.ingest.names import (
    FLAGS,
    find_roles,
    fits_its_name,
    folded,
    follows_action,
    head_of,
    under,
    usual_role,
    with_head,
    words_in,
)
from rolloutstore.ingest.options import Options
from rolloutstore.ingest.protocol import DROPPED, Attribute, NotRolloutsError, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import (
    ARRAYS,
    Array,
    FrameRows,
    RaggedRows,
    item,
    mapped,
    read_ahead,
    row_bytes,
    span,
    whole,
)

from .reading import Reading
from .values import Ragged, Values, WithGaps, as_rows, described, flatten, shape_of, unused

_BOOKKEEPING = ("meta/", "metadata/", "next/", "next.", "collector/")
_OTHER_FLAGS = dict.fromkeys(("isterminal", "isdone", "isterminated"), "terminated")
_OTHER_FLAGS |= dict.fromkeys(("istruncated", "infos/timelimittruncated", "info/timelimittruncated"), "truncated")
_SETTINGS = {"low", "high", "min", "max", "mean", "std", "var", "scale", "bias", "names", "bounds", "limits"}
_MAX_SHARED_BYTES, _MAX_ATTRIBUTE_ITEMS = 1 << 16, 1024


def bare(key: str) -> str:
    """A key without a group that is only for bookkeeping: `meta/episode_ends` gives `episode_ends`."""
    for group in _BOOKKEEPING:
        key = key.removeprefix(group)
    return key


class Table:
    """A view of `values`, which must not change while it is in use."""

    def __init__(self, values: Values, options: Options) -> None:
        self.values, self.options = values, options
        self._vectors: dict[str, NDArray[Any]] = {}

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """Those that may have a row for each step. Dropped ones are among them, since they still cut episodes."""
        return {
            key: value
            for key, value in self.values.items()
            if isinstance(value, ARRAYS) and value.ndim and not any(under(key, n) for n in self.options.per_episode)
        }

    @cached_property
    def roles(self) -> dict[str, str]:
        keys = [key for key, value in self.values.items() if key in self.arrays or isinstance(value, Ragged)]
        # Until the axes are known, a reward may have two of them.
        keys = [key for key in keys if fits_its_name(key, getattr(self.values[key], "shape", ())[2:])]
        return find_roles(keys, self.options.rename)

    def is_dropped(self, key: str) -> bool:
        return self.options.drops(key, self.roles.get(key))

    def word(self, key: str) -> str:
        """The key's name, or the user's for it, as lists of usual names spell it."""
        return folded(bare(self.options.rename.get(key, key)))

    def numeric(self, *roles: str) -> dict[str, Array]:
        """The arrays of numbers with these roles, but for frames that would have to be decoded."""
        return {
            key: array
            for key, array in self.arrays.items()
            if self.roles.get(key) in roles and not isinstance(array, FrameRows) and not array.dtype.hasobject
        }

    @cached_property
    def end_flags(self) -> dict[str, str]:
        """Every flag that ends an episode by its name, with its role."""
        roles = {key: self.options.stands_for(bare(key)) or _OTHER_FLAGS.get(self.word(key)) for key in self.arrays}
        return {key: role for key, role in roles.items() if role is not None and role in FLAGS}

    @cached_property
    def observation_pairs(self) -> dict[str, tuple[Array, Array]]:
        """Under each key of next observations: the observations, and those."""
        observations = {with_head(key, ""): array for key, array in self.numeric("obs").items()}
        pairs = {key: (observations.get(with_head(key, "")), after) for key, after in self.numeric("next_obs").items()}
        return {
            key: (obs, after) for key, (obs, after) in pairs.items() if obs is not None and obs.shape == after.shape
        }

    @cached_property
    def steps(self) -> int:
        """As the rewards or actions have it, since observations may have a final row. 0 if there is no array."""
        arrays = {key: array for key, array in self.arrays.items() if not isinstance(array, FrameRows)}
        if any(len(array) > 2 for array in self.arrays.values()):  # then one number is a value of the whole episode
            arrays = {key: array for key, array in arrays.items() if array.shape != (1,)}
        frames = [len(array) for array in self.arrays.values() if isinstance(array, FrameRows)]
        kept = {key: array for key, array in arrays.items() if not self.is_dropped(key)}
        steps, with_dropped = self._usual_count(kept), self._usual_count(arrays)
        if frames and not (self.roles.keys() & kept or any(is_near(count, steps) for count in frames) or steps > 16):
            return min(frames)  # the arrays beside the frames are small values, such as a goal
        has_acted = any(follows_action(self.roles.get(key)) for key in kept)
        has_spare_actions = steps > with_dropped + 1 and with_dropped in map(len, self.numeric("obs").values())
        return with_dropped if not kept or has_spare_actions or (steps == with_dropped + 1 and not has_acted) else steps

    def _usual_count(self, arrays: dict[str, Array]) -> int:
        for roles in (("reward",), ("action",), ("next_obs",), ("obs", *FLAGS)):
            if found := [array for key, array in arrays.items() if self.roles.get(key) in roles]:
                break
        counts = Counter(map(len, found or [array for array in arrays.values() if not array.dtype.hasobject]))
        counts = counts or Counter(map(len, arrays.values()))
        # A few long arrays count for more than many short ones, which are rather settings.
        return max(counts, key=lambda rows: ((counts[rows] + counts[rows + 1]) * min(rows, 64), rows), default=0)

    def vector(self, key: str) -> NDArray[Any] | None:
        """The array under `key`, if it has one value a row."""
        array = self.arrays.get(key)
        if array is None or math.prod(array.shape[1:]) != 1 or isinstance(array, RaggedRows):
            return None
        if key not in self._vectors:
            self._vectors[key] = whole(array).reshape(-1)
        return self._vectors[key]

    def column(self, key: str) -> NDArray[Any] | None:
        """The array under `key`, if it has one value for each step, or would have once it is trimmed."""
        rows = len(self.arrays.get(key, ()))
        if rows != self.steps and not (self.options.trim and is_near(rows, self.steps) and rows > 2):
            return None
        values = self.vector(key)
        if values is None or rows == self.steps:
            return values
        return values.take(np.arange(self.steps) + first_row(key, rows, self.steps, self.options), mode="clip")

    def number(self, key: str) -> int | None:
        """The single whole number under `key`, if there is one."""
        value = self.values.get(key)
        value = value.value if isinstance(value, Attribute) else value
        return int(value) if isinstance(value, np.ndarray) and not value.ndim and value.dtype.kind in "biu" else None

    def rows(self, start: int, stop: int) -> Values:
        """The values with only these steps, and with a final row where they have one."""
        return {
            key: span(value, start, stop + len(value) - self.steps)
            if key in self.arrays and len(value) - self.steps in (0, 1)
            else value
            for key, value in self.values.items()
        }


def share_out(values: Values, episodes: list[SourceEpisode], reading: Reading, *, is_whole_file: bool) -> None:
    """Gives `episodes`, whose lengths are known, their rows of each array, their item of each list, or a copy."""
    table, count = Table(values, reading.options), len(episodes)
    steps = sum(episode.length for episode in episodes)
    for key, value in values.items():
        rows = len(value.items) if isinstance(value, Ragged) else len(value) if key in table.arrays else -1
        is_timed = isinstance(value, FrameRows) or (key in table.roles and head_of(key) == key)
        if isinstance(value, Ragged) and rows == steps != count:
            value = as_rows(value, table.roles.get(key))
        if isinstance(value, Attribute) and count > 1 and is_whole_file:
            _add_attribute(key, value.value, reading)
            continue
        if isinstance(value, Ragged) and rows == count:
            pairs = zip(value.items, episodes, strict=True)
            have_steps = all(shape_of(each)[:1] in ((own.length,), (own.length + 1,)) for each, own in pairs)
            shares = [flatten(each if have_steps else Attribute(each), reading, key) for each in value.items]
        elif not isinstance(value, ARRAYS) or not value.ndim:
            shares = [{key: described(value) if isinstance(value, Ragged) else value}] * count
        elif rows in (steps, steps + count) or (rows != count and (is_timed or is_near(rows, steps))):
            is_left_out = table.is_dropped(key) and rows not in (steps, steps + count)
            shares = [{key: DROPPED}] * count if is_left_out else _own_rows(key, value, episodes, reading)
        elif len(value) == count and not _is_setting(key, value, table, episodes):
            ahead = read_ahead(value)
            shares = [{key: Attribute(item(ahead, index))} for index in range(count)]
        else:
            shares = [{key: _copied(key, value, steps, reading)}] * count
        for episode, share in zip(episodes, shares, strict=True):
            for name, own in share.items():
                episode.values[unused(name, episode.values)] = own


def _is_setting(key: str, array: Array, table: Table, episodes: list[SourceEpisode]) -> bool:
    """Whether it is named and shaped like `action_low`, which has a number for each of an action's."""
    words = words_in(key)
    if len(episodes) < 2 or words.isdisjoint(_SETTINGS):
        return False
    columns = Table(episodes[0].values | table.values, table.options).numeric(*filter(None, map(usual_role, words)))
    return any(column.shape[1:] == array.shape for column in columns.values())


def _own_rows(key: str, array: Array, episodes: list[SourceEpisode], reading: Reading) -> list[Values]:
    lengths = [episode.length for episode in episodes]
    if len(array) == sum(lengths) + len(lengths):
        lengths = [length + 1 for length in lengths]
    if len(episodes) == 1:
        return [{key: array}]
    first = first_row(key, len(array), sum(lengths), reading.options)
    if len(array) > sum(lengths):
        reading.notes.leave_out(f"some rows of {key!r}", trimmed_rows_note(reading.options))
    rows, starts = array if isinstance(array, WithGaps) else read_ahead(array), accumulate(lengths, initial=first)
    return [{key: span(rows, max(0, at), max(0, at + length))} for at, length in zip(starts, lengths, strict=False)]


def _copied(key: str, array: Array, steps: int, reading: Reading) -> Any:
    """For an array beside several episodes, with a row neither for each step nor for each episode."""
    is_large = len(array) * row_bytes(array) > _MAX_SHARED_BYTES
    if may_be_a_stream(array.dtype, array.shape) and bare(key) == key and not under(key, "metadata"):
        return Unstorable(f"it has {len(array):,} rows for {steps:,} steps, so it may have another rate")
    if is_large:
        return Unstorable("it has a row neither for each step nor for each episode", is_data=False)
    return described(array) if isinstance(array, RaggedRows) else Attribute(whole(array))


def _add_attribute(key: str, array: Array, reading: Reading) -> None:
    if math.prod(array.shape) > _MAX_ATTRIBUTE_ITEMS:
        reading.notes.leave_out(repr(key), "it describes the file, and is too large for an attribute of the store")
    elif array.dtype.kind == "f" and not np.isfinite(whole(array)).all():
        reading.attrs[key] = str(whole(array).tolist())  # JSON has no NaN or infinity
    else:
        reading.attrs[unused(key, reading.attrs)] = whole(array).tolist()


def with_rows(values: Values, options: Options, steps: int | None = None) -> Values:
    """Once the first axis is known to be time, lists that do not stack become arrays, if they have about `steps`."""
    lists = {key: value for key, value in values.items() if isinstance(value, Ragged)}
    timed = [key for key, value in lists.items() if steps is None or is_near(len(value.items), steps)]
    roles = Table(values, options).roles if timed else {}
    return values | {key: as_rows(lists[key], roles.get(key)) for key in timed} if timed else values


def finish(episode: SourceEpisode, options: Options) -> None:
    """Makes an episode ready for the store, once it has all of its values."""
    table, values = Table(episode.values, options), dict(episode.values)
    if episode.is_exact or not episode.length:
        return
    for key, value in episode.values.items():
        may_be_a_value = episode.length > 2 and table.roles.get(key) not in ("obs", "action")
        if isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim > 1:
            value = Ragged(value.tolist(), "")
        if isinstance(value, Ragged):
            is_timed = is_near(len(value.items), episode.length) or key in table.roles or len(value.items) > 32
            values[key] = as_rows(value, table.roles.get(key)) if is_timed else described(value)
        elif key in table.arrays and value.shape == (1,) and may_be_a_value:
            values[key] = Attribute(item(value, 0))
    acted = {key: values[key] for key, role in table.roles.items() if follows_action(role)}
    if acted and all(_lacks_only_last_row(rows, episode.length) for rows in acted.values()):
        episode.length -= 1  # the last record has only the final observation, so it is no step
        for key, rows in acted.items():
            values[key] = _without_last_row(rows)
    episode.values = values
    if "next_obs" in table.roles.values():
        episode.alignment = episode.alignment or "obs_first"


def _lacks_only_last_row(rows: Any, steps: int) -> bool:
    return isinstance(rows, WithGaps) and np.flatnonzero(rows.is_missing).tolist() == [steps - 1] != [0]


def _without_last_row(rows: WithGaps) -> Array:
    return mapped(span(rows, 0, len(rows) - 1), lambda block: block.astype(rows.given_dtype))


def counted_steps(values: Values, options: Options) -> int:
    """The steps of a table. Raises if it has none."""
    table = Table(values, options)
    if table.arrays:
        return table.steps
    for key, value in values.items():
        if isinstance(value, Ragged) and not table.is_dropped(key):
            return len(value.items)
        if isinstance(value, Unstorable) and value.is_data:
            raise SourceError(f"{key or 'it'!r} cannot be stored: {value.reason}.")
    if any(value is DROPPED for value in values.values()):
        raise SourceError("no column with a row for each step is left to store. Check `drop`.")
    raise NotRolloutsError("it holds no array with a row for each step.")
