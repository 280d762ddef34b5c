"""Which axis of a table's arrays is time."""

import re

import numpy as np

from rolloutstore.errors import SourceError
from rolloutstore.ingest.names import CORE, FLAGS, folded
from rolloutstore.ingest.protocol import SourceEpisode, UnsettledError
from rolloutstore.ingest.rows import BLOCK_BYTES, is_near, row_bytes, whole
from rolloutstore.ingest.source import Reading

from . import markers, motion
from .filler import without_unused_rows
from .flat import cut_environments, cut_flat
from .stacked import LATENTS, Stack, cut_ragged, uneven_lists
from .tree import A_VIDEO_A_ROW, ARRAYS, Table, outline

_CHANNELS = (1, 3, 4)
_MAYBE_ONE_EPISODE = re.compile(r"(?!.*(batch|chunk|shard|part|series)[^/]*$).*\d\.\w+", re.IGNORECASE)
_ONE_EPISODE = re.compile(r"(.*[/_\-])?(ep|episode|traj|trajectory|demo|game)[_\-]?\d*(\.\w+)*", re.IGNORECASE)


def cut_by_axes(table: Table, reading: Reading) -> list[SourceEpisode]:
    stack, told, uneven = Stack(table, reading), markers.keyword(reading), uneven_lists(table, reading)
    if told:
        are_episodes = told == "stacked" or (uneven and _lists_episodes(table, reading))
        axes = "stacked" if are_episodes else "flat" if told == "file" else told
    else:
        axes = reading.decide("axes", lambda: _inferred(stack, bool(uneven)), "flat")
    if axes in ("flat", "time_last"):
        return cut_flat(table if axes == "flat" else _with_time_first(stack), reading)
    if uneven and axes == "stacked":
        return cut_ragged(table, len(uneven[0].items), reading)
    if not stack.deep:
        raise SourceError(f"its axes are to be {axes!r}, but no array has two.")
    if axes == "stacked":
        return stack.episodes()
    if not told:
        reading.guess("the first axis counts steps and the second environments")
    stack = Stack(without_unused_rows(table, reading), reading)
    return cut_environments(stack.table, stack.count, stack.steps, reading)


def _lists_episodes(table: Table, reading: Reading) -> bool:
    """Rows of changing size, such as point clouds, are steps if an ordinary column runs beside them."""
    uneven, kept = uneven_lists(table, reading), reading.kept_roles(table)
    if uneven[0].reason == A_VIDEO_A_ROW:  # an episode each, unless they are short clips beside a step's numbers
        return any(isinstance(rows, ARRAYS) and rows.ndim > 2 for rows in table.values())
    witnesses = [table[key] for key in kept if kept[key] == "action"]
    if not witnesses and len(uneven) == 1:
        witnesses = [table[key] for key in kept if kept[key] == "reward"] if kept else list(table.values())
    lengths = {outline(part)[0] for part in uneven[0].items}
    for value in witnesses:
        is_stack = isinstance(value, ARRAYS) and value.ndim > 1 and lengths <= {value.shape[1], value.shape[1] + 1}
        if isinstance(value, ARRAYS) and value.shape[:1] == (len(uneven[0].items),) and not is_stack:
            return False
    return True


def _inferred(stack: Stack, is_uneven: bool) -> str:
    """What the file states comes first, then what its values show, and its shapes last."""
    reading, deep, count, steps = stack.reading, stack.deep, stack.count, stack.steps
    if is_uneven and _lists_episodes(stack.table, reading):
        return "stacked"
    if not deep:
        return "flat"
    if _has_time_last(stack):
        return "time_last"
    may_infer = reading.options.boundaries is None
    is_side_by_side = all(array.shape[1:2] == (steps,) for array in stack.core.values())
    stated_widths = markers.scalars(stack.table, markers.ENVIRONMENT_COUNTS, reading).values()
    if may_infer and is_side_by_side and steps in stated_widths and count != steps:
        return "time_major"
    if may_infer and any(folded(key) == "demox" and array.ndim == 3 for key, array in deep.items()):
        return "stacked"  # a task's demos, however few their steps
    # A vector inside a group of observations, such as a goal, may be per-episode.
    if not all(
        len(a) == count and (a.shape[1] - steps in (0, 1) or ("/" in k and a.ndim == 2)) for k, a in deep.items()
    ):
        _refuse_uneven_stack(stack)
        has_rows = any(stack.roles.get(key) == "obs" and array.ndim > 2 for key, array in deep.items())
        has_final_rows = all(len(array) - count in (0, 1) for array in deep.values())
        if (
            may_infer
            and is_side_by_side
            and has_rows
            and has_final_rows
            and steps > 1
            and "reward" in stack.roles.values()
        ):
            raise _ambiguous(stack)
        return "flat"
    if stack.stated_padding:
        return "stacked"
    shaped = _by_shapes(stack) if may_infer else "flat"
    return shaped if shaped == "flat" else _by_values(stack, is_doubtful=shaped == "doubtful")


def _has_time_last(stack: Stack) -> bool:
    """MATLAB's habit is a column for each step. The arrays then agree in their last axis, and not in their first."""
    arrays = [array for key, array in stack.core.items() if stack.roles.get(key) in CORE]
    firsts, lasts = [len(array) for array in arrays], [array.shape[-1] for array in arrays]
    if len(arrays) < 2 or max(lasts) - min(lasts) > 1 or max(firsts) - min(firsts) <= 1:
        return False
    has_witness = stack.reading.name.lower().endswith(".mat") or any(array.ndim == 1 for array in arrays)
    return has_witness and all(array.ndim == 1 or len(array) < min(lasts) for array in arrays)


def _with_time_first(stack: Stack) -> Table:
    table, steps = dict(stack.table), min(array.shape[-1] for array in stack.core.values())
    stack.reading.guess("the last axis counts steps")
    for key, array in stack.timed.items():
        if array.ndim > 1 and array.shape[-1] - steps in (0, 1):
            stack.reading.budget.spend(len(array) * row_bytes(array))
            table[key] = np.moveaxis(whole(array), -1, 0)
    return table


def _by_shapes(stack: Stack) -> str:
    """What the shapes alone suggest: "flat", "stacked" or "doubtful"."""
    deep, roles, count, steps = stack.deep, stack.roles, stack.count, stack.steps
    widest = max(deep.values(), key=lambda array: array.ndim)
    if steps < 2:
        return "flat"
    are_latents = any(folded(key) in LATENTS and array.ndim == 3 for key, array in deep.items())
    if any(len(array) == count for key, array in stack.core.items() if key not in deep):
        # A reward for each row: the rows are steps, or else it is each episode's return.
        sequences = {roles.get(key) for key, array in deep.items() if array.ndim > 2}
        if (are_latents or {"obs", "action"} <= sequences) and steps >= 8:
            raise _ambiguous(stack)
        return "flat"
    if are_latents or any(roles.get(key) in FLAGS for key in deep):
        return "stacked"  # flags are looked at next, and tell more than the shape does
    least = 8
    if not any(roles.get(key) == "reward" for key in deep):
        kinds, shape, least = {roles.get(key, key) for key in deep} - {"next_obs"}, widest.shape, 32
        frames = widest.ndim == 4 and (shape[1] in _CHANNELS or (shape[3] in _CHANNELS and shape[1] >= 16))
        if widest.ndim < 3 or (len(kinds) < 2 and (widest.ndim < 5 or steps < 8)):
            return "flat"
        if frames and min(shape[2], max(shape[1], shape[3])) >= 16:
            return "flat"
        if not roles and widest.ndim == 3 and widest.dtype == np.uint8:
            return "flat"
    return "doubtful" if steps < least and count >= 8 * steps else "stacked"


def _by_values(stack: Stack, is_doubtful: bool) -> str:
    """For arrays whose first two axes agree."""
    count, steps, raised = stack.count, stack.steps, stack.raised
    time_axis = _time_axis(stack)
    if time_axis == 1 and motion.observation_pairs(stack.table, stack.reading):
        return "stacked"
    if time_axis == 0 and raised is not None and motion.observation_pairs(stack.table, stack.reading):
        ends_apart = (raised.any(axis=1) != raised.all(axis=1)).any()
        if ends_apart and not (raised[1:] & raised[:-1]).any():  # an agent that is done would stay so
            return "time_major"
    ends_midway = raised is not None and raised[:-1].any()
    if _ONE_EPISODE.fullmatch(stack.reading.name) and count > steps and steps < 32 and not ends_midway:
        stack.reading.doubt(
            "a file with an episode's name has steps on its first axis, and agents or the like on its second. "
            "If not, set `boundaries` to 'stacked' or 'time_major'"
        )
        return "flat"
    is_doubtful |= time_axis == 0
    if raised is None and time_axis != 1 and not stack.evident_padding:
        is_doubtful |= _may_be_agents(stack)
    if raised is not None and not stack.evident_padding:
        is_doubtful |= count > steps if raised[:, :-1].any() else steps < 32 and count >= 8 * steps and not raised.any()
    if is_doubtful:
        raise _ambiguous(stack)
    return "stacked"


def _may_be_agents(stack: Stack) -> bool:
    """Whether a numbered file of many short rows could as well be one episode, with a reward for each agent."""
    is_numbered = _MAYBE_ONE_EPISODE.fullmatch(stack.reading.name) and "reward" in stack.roles.values()
    shows_time = any(array.shape[1] == stack.steps + 1 or folded(k) in LATENTS for k, array in stack.deep.items())
    return bool(is_numbered) and not shows_time and stack.steps < 32 and stack.count >= 8 * stack.steps


def _time_axis(stack: Stack) -> int | None:
    """The axis along which next observations run on. Failing those, the one along which rows change far less."""
    pairs, observations = (
        motion.observation_pairs(stack.table, stack.reading),
        motion.numeric(stack.table, stack.reading, "obs"),
    )
    key = motion.telling({k: pair[0] for k, pair in pairs.items()} or observations)
    arrays = pairs.get(key or "") or ([observations[key]] if key else [])
    rows = min(stack.count, BLOCK_BYTES // max(1, row_bytes(arrays[0]))) if arrays and arrays[0].ndim > 1 else 0
    if rows < 2:
        return None
    obs = arrays[0][:rows]
    if pairs:
        following = arrays[1][:rows]
        runs = [(obs[1:] == following[:-1]).mean() > 0.7, (obs[:, 1:] == following[:, :-1]).mean() > 0.7]
        return runs.index(True) if sum(runs) == 1 else None
    first, second = (np.median(motion.distances(obs, axis)) for axis in (0, 1))
    if 0 < 8 * second < first:
        return 1
    # Scripted demos differ little from each other too, but they are few and long, and have no ends midway.
    may_be = stack.count > stack.steps or (stack.raised is not None and stack.raised[:, :-1].any())
    return 0 if may_be and 0 < 4 * first < second and not stack.evident_padding else None


def _ambiguous(stack: Stack) -> SourceError:
    count, steps = stack.count, stack.steps
    return UnsettledError(
        f"its arrays start with the axes ({count}, {steps}), which is ambiguous. Set `boundaries` to 'stacked' "
        f"for {count} episodes of {steps} steps, to 'time_major' for {count} steps of {steps} environments, or "
        f"to 'file' or an end flag's name for steps whose rows have {steps} parts."
    )


def _refuse_uneven_stack(stack: Stack) -> None:
    """Read as flat arrays, a stack with one wrong length would pass as one episode of very wide rows."""
    deep = stack.deep
    rewards = [key for key in deep if stack.roles.get(key) in ("reward", *FLAGS) and deep[key].shape[1] >= 8]
    latents = [key for key in deep if folded(key) in LATENTS and deep[key].ndim == 3]
    if (rewards or latents) and all(is_near(array.shape[1], stack.steps) for array in deep.values()):
        shapes = ", ".join(f"{key!r} {array.shape}" for key, array in deep.items())
        raise UnsettledError(
            f"the lengths disagree: {shapes}. If the first axis counts episodes, set `boundaries` to 'stacked' and "
            "use `trim`. If it is time, set `boundaries` to 'time_major' or 'file'."
        )
