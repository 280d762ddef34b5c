"""Which axis of a table's arrays is time, and which rows of a stack are padding.

What the file states comes first, then what its values show, and its shapes last.
"""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import SourceError
from rolloutstore.ingest.align import is_near
from rolloutstore.ingest.names import FLAGS, folded
from rolloutstore.ingest.options import option
from rolloutstore.ingest.protocol import UnsettledError
from rolloutstore.ingest.recipe import Axes
from rolloutstore.ingest.rows import BLOCK_BYTES, Array, FrameRows, blocks, item, read_ahead, row_bytes, span
from rolloutstore.pictures import is_picture

from ..read.axes import PADDING_MASKS, Spans, Stack, last_axis_steps, uneven_lists
from ..read.cuts import ENOUGH_BLANK_ROWS
from ..read.motion import is_smooth
from ..read.table import Table
from ..read.values import A_VIDEO_A_ROW, shape_of
from .words import ENVIRONMENT_COUNTS, LATENTS, LENGTHS, MASKS, ONE_EPISODE

_MAYBE_ONE_EPISODE = re.compile(r"(?!.*(batch|chunk|shard|part|series)[^/]*$).*\d\.\w+", re.IGNORECASE)
_SHORT_ROW = 32  # a second axis shorter than this, under one that is eight times as long, is seldom time


def guess_axes(table: Table, name: str, is_whole: bool) -> Axes | None:
    """None if nothing speaks against the first axis. `is_whole` says that the source lists the table as an episode."""
    if any(isinstance(array, FrameRows) for array in table.arrays.values()):
        return "flat"
    if not is_whole and lists_episodes(table):
        return "stacked"
    if _has_time_last(table, name, is_whole):
        return "time_last"
    stack = Stack(table)
    if is_whole or not stack.arrays:
        return None
    is_side_by_side = all(array.shape[1:2] == (stack.steps,) for array in stack.deciding.values())
    widths = [table.number(key) for key in table.values if table.word(key) in ENVIRONMENT_COUNTS]
    if is_side_by_side and stack.steps in widths and stack.count != stack.steps:
        return "time_major"
    if not _begin_alike(stack):
        _refuse_uneven_stack(stack, is_side_by_side)
        return None
    if stack.steps < 2 or any(table.roles.get(key) == "action" and a.ndim == 1 for key, a in table.arrays.items()):
        return "flat"
    if stated_padding(stack):
        return "stacked"
    if is_side_by_side and _has_mask(stack.swapped()):
        return "time_major"
    return _by_values(stack, name) or _by_shapes(stack, name)


def lists_episodes(table: Table) -> bool:
    """Lists of uneven arrays are episodes, unless an ordinary column runs beside them, as beside point clouds."""
    if not (lists := uneven_lists(table)):
        return False
    if lists[0].reason == A_VIDEO_A_ROW:  # an episode each, unless they are short clips beside a step's numbers
        return any(array.ndim > 2 for array in table.arrays.values())
    beside = list(table.numeric("action").values())
    if not beside and len(lists) == 1:
        beside = list((table.numeric("reward") if table.roles else table.arrays).values())
    lengths = {shape_of(each)[0] for each in lists[0].items}
    return not any(
        len(array) == len(lists[0].items) and not (array.ndim > 1 and lengths <= {array.shape[1], array.shape[1] + 1})
        for array in beside
    )


def _sample(array: Array) -> Any:
    """The first few MB."""
    return array[: max(1, BLOCK_BYTES // max(1, row_bytes(array)))] if row_bytes(array) <= 8 * BLOCK_BYTES else None


def _has_time_last(table: Table, name: str, is_whole: bool) -> bool:
    """MATLAB's habit is a column for each step. The arrays then agree in their last axis more than in their first."""
    steps, arrays = last_axis_steps(table), [array for array in table.arrays.values() if not array.dtype.hasobject]
    turned = [array for array in arrays if array.shape[-1] - steps in (0, 1)]
    deep = [array for array in turned if array.ndim > 1]
    if not deep or any(len(array) >= steps for array in deep) or len(deep) < sum(a.ndim > 1 for a in arrays) / 2:
        return False
    if any(key in table.roles and not any(array is own for own in turned) for key, array in table.arrays.items()):
        return False
    firsts, is_matlab = [len(array) for array in deep], name.lower().endswith(".mat")
    has_vector = len(turned) > len(deep)
    if (is_matlab or has_vector) and (max(firsts) - min(firsts) > 1 or (has_vector and 4 * max(firsts) < steps)):
        return True
    if any(array.ndim > 2 for array in deep) or steps < max(32, 4 * max(firsts)) or "reward" in table.roles.values():
        return False
    if any(a.ndim == 1 and len(a) == firsts[0] and a.dtype.kind == "f" for a in arrays):
        return False  # it has a number for each row, such as a time
    samples = [sample for array in deep if (sample := _sample(array)) is not None]
    if not any(is_smooth(sample, 1) for sample in samples) or any(is_smooth(sample, 0) for sample in samples):
        return False
    if is_matlab or max(firsts) - min(firsts) > 1:
        return True
    if is_whole and len(deep) == 1 and firsts[0] > 16:
        return False
    raise UnsettledError(
        f"its arrays have the shape {deep[0].shape}, and change smoothly only along the second axis. "
        f"That is ambiguous. For {steps:,} steps of {firsts[0]} numbers, use {option('boundaries', 'time_last')}. "
        f"For {firsts[0]} episodes of {steps:,} steps, use {option('boundaries', 'stacked')}. "
        f"For {firsts[0]} steps of {steps:,} numbers, use {option('boundaries', 'file')}."
    )


def _begin_alike(stack: Stack) -> bool:
    """Whether the arrays agree in their first two axes. A vector in a group, such as a goal, may be per-episode."""
    odd = [
        key
        for key, array in stack.deciding.items()
        if len(array) != stack.count or not (array.shape[1] - stack.steps in (0, 1) or ("/" in key and array.ndim == 2))
    ]
    has_roles = next(iter(stack.deciding)) in stack.table.roles
    # Without usual names, matrices beside deeper arrays may be per-episode vectors too.
    deeper = [array for key, array in stack.deciding.items() if key not in odd and array.ndim > 2]
    return not odd or (not has_roles and len(deeper) > 1 and all(stack.deciding[key].ndim == 2 for key in odd))


def _refuse_uneven_stack(stack: Stack, is_side_by_side: bool) -> None:
    """Read as flat arrays, a stack with one wrong length would pass as one episode of very wide rows."""
    deep, roles = stack.deciding, stack.table.roles
    has_long_rewards = any(roles.get(key) in ("reward", *FLAGS) and a.shape[1] >= 8 for key, a in deep.items())
    if has_long_rewards and all(len(a) == stack.count and is_near(a.shape[1], stack.steps) for a in deep.values()):
        shapes = ", ".join(f"{key!r} {array.shape}" for key, array in deep.items())
        raise UnsettledError(
            f"the lengths disagree: {shapes}. For {stack.count:,} episodes, use {option('boundaries', 'stacked')} with "
            f"{option('trim')}. For {stack.count:,} steps, use {option('boundaries', 'file')}."
        )
    has_vectors = any(roles.get(key) == "obs" and array.ndim > 2 for key, array in deep.items())
    has_rewards = any(roles.get(key) == "reward" for key in deep)
    has_final_rows = all(len(array) - stack.count in (0, 1) for array in deep.values())
    if is_side_by_side and has_vectors and has_rewards and has_final_rows and stack.steps > 1:
        raise _ambiguous(stack)


def _ambiguous(stack: Stack) -> UnsettledError:
    count, steps = f"{stack.count:,}", f"{stack.steps:,}"
    return UnsettledError(
        f"its arrays begin with the axes ({count}, {steps}), which is ambiguous. "
        f"For {count} episodes of {steps} steps, use {option('boundaries', 'stacked')}. "
        f"For {steps} environments of {count} steps, use {option('boundaries', 'time_major')}. "
        f"For one episode of {count} steps whose rows have {steps} parts, use {option('boundaries', 'file')}."
    )


def _is_frames(array: Array) -> bool:
    """Whether the axes after the first are a picture, or a picture's channels."""
    if array.ndim == 3:
        return array.dtype.kind == "u" and is_picture(array.dtype, array.shape[1:])
    shape = array.shape
    has_channels = array.ndim == 4 and (shape[1] in (1, 3, 4) or (shape[3] in (1, 3, 4) and shape[1] >= 16))
    return has_channels and min(shape[2], max(shape[1], shape[3])) >= 16


def _grey_clips(stack: Stack) -> NDArray[np.int16] | None:
    """A corner of the only array, if that has two long axes in front of grey frames."""
    array = next(iter(stack.deciding.values()))
    if len(stack.table.arrays) > 1 or array.ndim != 4 or array.dtype != np.uint8:
        return None
    if min(array.shape[:2]) < 8 or min(array.shape[2:]) < 16:
        return None
    return np.stack([span(item(array, index), 0, 8)[:] for index in range(4)]).astype(np.int16)


def _by_values(stack: Stack, name: str) -> Axes | None:
    table = stack.table
    has_outcomes = any(table.roles.get(key) in ("reward", *FLAGS) for key in stack.arrays)
    if not has_outcomes and any(map(_is_frames, stack.deciding.values())):
        return "flat"
    if not table.roles.keys() - {"obs"} and (clips := _grey_clips(stack)) is not None:
        across, along = (np.abs(np.diff(clips, axis=axis)).mean() for axis in (0, 1))
        if along < 0.7 * across:
            return "stacked"
        raise _ambiguous(stack)
    if stack.count == 1:  # a batch of one
        return "stacked" if any(array.ndim > 2 for array in stack.deciding.values()) or has_outcomes else "flat"
    axis, is_sure = _time_axis(stack)
    has_vectors = any(array.ndim > 2 for array in stack.deciding.values())
    if axis == 1 and (has_vectors or has_outcomes):
        return "stacked"
    if axis != 0:
        return None
    has_actions = any(table.roles.get(key) == "action" and array.ndim > 2 for key, array in stack.arrays.items())
    has_one_reward_a_row = any(table.roles.get(key) == "reward" for key in table.arrays.keys() - stack.arrays)
    if not (has_outcomes or has_actions) or has_one_reward_a_row:
        return "flat"
    ends = stack.ends
    if ends is not None and (is_sure or ends[: -stack.count // 8].any()) and _end_as_environments_do(ends):
        return "time_major"
    if ONE_EPISODE.fullmatch(name) and (ends is None or not ends[:-1].all(axis=1).any()):
        return "flat"
    raise _ambiguous(stack)


def _end_as_environments_do(ends: NDArray[np.bool_]) -> bool:
    """They end at different times and go on. An agent that is done would stay so."""
    return bool((ends.any(axis=1) != ends.all(axis=1)).any() and not (ends[1:] & ends[:-1]).any())


def _time_axis(stack: Stack) -> tuple[int | None, bool]:
    """The axis along which next observations run on, which is sure. Or else the one along which values are smooth."""
    for obs, after in stack.table.observation_pairs.values():
        if obs.ndim > 1 and (first := _sample(obs)) is not None and len(first) > 1:
            second = _sample(after)
            runs_on = [(first[1:] == second[:-1]).mean() > 0.7, (first[:, 1:] == second[:, :-1]).mean() > 0.7]
            if sum(runs_on) == 1:
                return runs_on.index(True), True
    arrays = [a for key, a in stack.arrays.items() if stack.table.roles.get(key) == "obs"] or stack.data
    arrays = sorted((array for array in arrays if array.dtype.kind in "iuf"), key=lambda array: array.ndim < 3)
    if not arrays or (sample := _sample(arrays[0])) is None:
        return None, False
    sample = sample.reshape(*sample.shape[:2], -1)[:, :, :: max(1, sample[0, 0].size // 64)]
    if is_smooth(sample, 0):  # both may be, as when each row is a planned path
        # Scripted demos that are sorted by a setting look smooth too, but they are few and long.
        return (0 if stack.count > stack.steps or not is_smooth(sample, 1) else None), False
    # A short first axis cannot show that it is smooth, so its neighbours must differ more than the second's.
    moves = [np.nanmedian(np.abs(np.diff(sample.astype(np.float64), axis=axis))) for axis in (0, 1) if len(sample) > 1]
    is_told_apart = len(sample) >= 8 or (bool(moves) and moves[0] > 2 * moves[1]) or stack.steps >= _SHORT_ROW
    return (1 if is_told_apart and is_smooth(sample, 1) else None), False


def _by_shapes(stack: Stack, name: str) -> Axes | None:
    table, count, steps, ends = stack.table, stack.count, stack.steps, stack.ends
    roles = {key: table.roles.get(key) for key in stack.arrays}
    are_latents = any(folded(key) in LATENTS and array.ndim == 3 for key, array in stack.arrays.items())
    deeper = {roles[key] or key for key, array in stack.arrays.items() if array.ndim > 2}
    if any(array.shape == (count,) for array in table.numeric("reward", *FLAGS).values()):
        # A reward for each row: the rows are steps, or else it is each episode's return.
        if (are_latents or {"obs", "action"} <= deeper) and steps >= 8:
            raise _ambiguous(stack)
        return "flat"
    has_rewards, is_short = "reward" in roles.values(), steps < _SHORT_ROW and count >= 8 * steps
    has_final_rows = any(array.shape[1] == steps + 1 for array in stack.arrays.values())
    if not (are_latents or has_rewards or ends is not None):
        kinds = {table.roles.get(key) or key for key in stack.deciding} - {"next_obs"}
        has_clips = any(array.ndim >= 5 for array in stack.deciding.values()) and steps >= 8
        if not deeper or (len(kinds) < 2 and not has_clips) or (not table.roles and steps <= 16):
            return None
        if is_short:
            raise _ambiguous(stack)
    if ONE_EPISODE.fullmatch(name) and count > steps and steps < _SHORT_ROW and (ends is None or not ends[:-1].any()):
        return "flat"  # the second axis counts agents or the like
    if are_latents or has_final_rows or guess_padding(stack):
        return "stacked"
    if ends is None:
        is_ambiguous = is_short and (steps < 8 or bool(_MAYBE_ONE_EPISODE.fullmatch(name)))
    else:
        is_ambiguous = count > steps if ends[:, :-1].any() else is_short and not ends.any()
    if is_ambiguous:
        raise _ambiguous(stack)
    return "stacked"


def _has_mask(stack: Stack) -> bool:
    return stack.matrix(stated_padding(stack) or "") is not None


def stated_padding(stack: Stack) -> str | None:
    """The key of a mask or of lengths. One with an unusual name counts if the rows outside it are filler."""
    table, told = stack.table, stack.table.options.mark_names
    has_vectors = any(array.ndim > 2 for array in stack.arrays.values())
    for key in sorted(table.arrays, key=lambda key: key not in told):
        word, is_mask = table.word(key), key in stack.arrays
        is_named = key in told or word in ((*MASKS, *PADDING_MASKS) if is_mask else LENGTHS)
        if key in table.roles or key in table.end_flags or not (is_mask or (has_vectors and len(stack.arrays) > 1)):
            continue
        if (spans := stack.stated_spans(key)) is None:
            if is_named and not is_mask:
                _check_lengths_fit(stack, key)
            continue
        lengths = np.diff(spans)[:, 0]
        is_one_sided = not spans[:, 0].any() or (spans[lengths > 0, 1] == stack.steps).all()
        # A mask that cuts no row says nothing, and one that cuts one from each is 1 - done.
        says_little = (is_mask and any((lengths == stack.steps - cut).all() for cut in (0, 1))) or lengths.max() < 2
        is_borne_out = (lengths < stack.steps).any() and lengths.all() and _is_filler_outside(stack, spans)
        if is_one_sided and not says_little and (is_named or is_borne_out):
            return key
    return None


def _check_lengths_fit(stack: Stack, key: str) -> None:
    values = stack.table.vector(key)
    if values is not None and len(values) == stack.count and values.dtype.kind in "iu" and values.max() > stack.steps:
        raise SourceError(f"{key!r} gives {values.max()} steps, but the arrays have room for {stack.steps}.")


def guess_padding(stack: Stack) -> str | None:
    """Filler after end flags, NaN in every array, or rows of zeros."""
    if stated := stated_padding(stack):
        return stated
    lengths = stack.spans("after_flags")[:, 1]
    is_cut = (lengths < stack.steps).any()
    if is_cut and not _is_filler_outside(stack, stack.spans("after_flags")):
        return None
    is_flagged = np.zeros(stack.count, bool) if stack.ends is None else stack.ends.any(axis=1)
    floats = sum(np.prod(array.shape[2:]) for array in stack.data if array.dtype.kind == "f")
    for padding in ("nan", "zeros") if all(array.dtype.kind == "f" for array in stack.data) else ("zeros",):
        if not stack.data:
            break
        starts, stops = stack.spans(padding).T
        blank_rows = (lengths - (stops - starts)).max()
        # A row in which several floats are all zero is no step. Whole numbers may be zero for a while.
        enough = 1 if padding == "nan" or stack.table.options.trim or floats >= 4 else ENOUGH_BLANK_ROWS
        if (stops == lengths)[is_flagged].all() and (stops > starts).all() and blank_rows >= enough:
            return padding
    return "after_flags" if is_cut else None


def _is_filler_outside(stack: Stack, spans: Spans) -> bool:
    """Whether the rows outside are zero or NaN, one constant for each array, or copies of the last row."""
    if not stack.data or stack.is_blank_outside(spans):
        return bool(stack.data)
    is_constant, is_copied, size = True, True, 0
    for array in map(read_ahead, stack.data):
        value = None
        for index in np.flatnonzero(spans[:, 1] < stack.steps).tolist():
            rows = span(item(array, index), int(spans[index, 1]) + array.shape[1] - stack.steps - 1, array.shape[1])
            last, rows = np.nan_to_num(rows[:1]), span(rows, 1, len(rows))
            for tail in (np.nan_to_num(rows[block]) for block in blocks(rows)):
                value = tail.flat[0] if value is None else value
                is_constant &= bool((tail == value).all())
                is_copied &= bool((tail == last).all()) or not tail.any()
                size += tail.size
                if not (is_constant or is_copied):
                    return False
    return size >= ENOUGH_BLANK_ROWS
