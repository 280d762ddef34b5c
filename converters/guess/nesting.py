"""What the lists and groups of a file hold, and what the fields of its tuples mean."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from rolloutstore.ingest.limits import check_depth
from rolloutstore.ingest.names import CORE, find_roles, folded, head_of, numbers_in, usual_role, with_head
from rolloutstore.ingest.options import Options, option
from rolloutstore.ingest.protocol import Attribute, UnsettledError
from rolloutstore.ingest.recipe import Holds, Layout
from rolloutstore.ingest.rows import ARRAYS, span, whole

from ..read.axes import are_whole_numbers, is_flag
from ..read.cuts import continues
from ..read.nesting import ALIKE, EPISODE_WORD, FIELD, inside, key_series, regrouped, unwrapped, with_episode_groups
from ..read.values import MAX_TUPLE, Ragged, Values, is_tuple, plain, shape_of
from .times import run_together, times_in
from .words import CAMERA, FRAME_NUMBERS, STEP_COUNTERS

_S = TypeVar("_S")
_T = TypeVar("_T")
_SAMPLE, _SAMPLE_ROWS = 16, 256
_EPISODE_KEY = re.compile(rf"(.*[_\- ])?{EPISODE_WORD}[a-z_\- ]*#", re.IGNORECASE)
_STEP_WORD = r"((time_?)?steps?|frames?|t|ts|tick|im|img|image)"
_STEP_KEY = re.compile(rf"{_STEP_WORD}?[_\- ]?#(\.#)?|(.*[_\- ])?{_STEP_WORD}[_\- ]#([_\- ].*)?", re.IGNORECASE)
_MANY_KEYS = 16


def answers_of(guess: Callable[[_S], _T | None], samples: Iterable[_S]) -> list[_T]:
    """Those of the samples that have evidence. A sample that is ambiguous is read like the others, if there are any."""
    answers, errors = [], []
    for sample in samples:
        try:
            if (answer := guess(sample)) is not None:
                answers.append(answer)
        except UnsettledError as error:
            errors.append(error)
    if errors and not answers:
        raise errors[0]
    return answers


def agreed(guess: Callable[[_S], _T | None], samples: Iterable[_S]) -> _T | None:
    """The most usual answer."""
    answers = answers_of(guess, samples)
    counts = Counter(map(repr, answers))
    return max(answers, key=lambda answer: counts[repr(answer)], default=None)


def _some(items: list[Any]) -> list[Any]:
    """A sample without the empty ones."""
    sample = items if len(items) <= 2 * _SAMPLE else items[:_SAMPLE] + items[-_SAMPLE:]
    return [item for item in map(unwrapped, sample) if item is not None and shape_of(item) != (0,)]


def _times_of(node: Any) -> NDArray[np.float64] | None:
    """Of a group of arrays, or a list of records."""
    if isinstance(node, list):
        records = [
            own if isinstance(own, dict) else {f"{FIELD}0": own[0]}
            for own in node
            if isinstance(own, dict | list | tuple) and own
        ]
        node = {key: [record.get(key) for record in records] for key in next(iter(records), ())}
    if not isinstance(node, dict):
        return None
    lists = {
        key: own for key, own in node.items() if isinstance(own, list) and all(isinstance(each, Real) for each in own)
    }
    return times_in(node | {key: np.array(own) for key, own in lists.items()})


def guess_nesting(trees: list[Any], place: str, given: Layout, options: Options) -> Layout:
    """Adds the answers for these files, whose places begin with `place`."""
    trees = [unwrapped(tree) for tree in trees]
    if given.numbered_names is None and not options.axes:
        given = replace(given, numbered_names=agreed(_numbered_names, trees))
    walk = _Walk(dict(given.lists), dict(given.keys), options)
    walk.visit([with_episode_groups(tree, given) for tree in trees], place, is_listed=False)
    return replace(given, lists=walk.lists, keys=walk.keys)


def _numbered_names(node: Any) -> Any:
    """`obs_3` numbers episodes, unless all are equally long: then it may number agents, or the parts of a vector."""
    for groups, rest in regrouped(node)[:1] if isinstance(node, dict) else ():
        rows = [[shape_of(value)[:1] for value in group.values()] for group in groups.values()]
        if any(map(usual_role, rest)) or any(count in ((), ("dict",)) for own in rows for count in own):
            return None
        lengths = {min(own) for own in rows}
        if all(max(own)[0] - min(own)[0] <= 1 for own in rows):
            return "episodes" if len(lengths) > 1 or not next(iter(groups))[0].isdigit() else "columns"
    return None


class _Walk:
    def __init__(self, lists: dict[str, Holds], keys: dict[str, Holds], options: Options) -> None:
        self.lists, self.keys, self.options = lists, keys, options

    def visit(self, nodes: list[Any], place: str, is_listed: bool) -> None:
        """`nodes` are samples of what is at `place`."""
        check_depth(place.count("/"))
        if lists := [node for node in nodes if isinstance(node, list)]:
            if (place or ".") not in self.lists:
                self.lists[place or "."] = agreed(self._list_holds, lists) or "steps"
            if self.lists[place or "."] == "episodes":
                self.visit(_some([item for own in lists for item in _some(own)]), inside(place, "0"), True)
        if dicts := [node for node in nodes if isinstance(node, dict)]:
            self._visit_dicts(dicts, place, is_listed, is_column=False)

    def _visit_dicts(self, nodes: list[dict[str, Any]], place: str, is_listed: bool, is_column: bool) -> None:
        """In a column, such as the group of observations, there are no episodes to look for."""
        check_depth(place.count("/"))
        is_column = is_column or any(self._has_own_steps(node) for node in nodes)
        all_series, taken = [key_series(node) for node in nodes], set[str]()
        for pattern in dict.fromkeys(pattern for series in all_series for pattern in series):
            found = [
                (node, series[pattern]) for node, series in zip(nodes, all_series, strict=True) if pattern in series
            ]
            at = inside(place, pattern)
            votes = [self._keys_hold(node, keys, pattern, is_listed) for node, keys in found]
            holds = self.keys.get(at) or Counter(votes).most_common(1)[0][0]
            if holds == "steps" or (holds == "episodes" and not is_column):
                self.keys[at] = holds
                taken.update(key for _, keys in found for key in keys)
            if self.keys.get(at) == "episodes":
                self.visit(_some([node[key] for node, keys in found for key in keys]), at, pattern != ALIKE)
        # What has the same many numbers as the steps has one for each of them, as `action_7` beside `frame_7`.
        numbers = {inside(place, pattern): [*map(numbers_in, keys)] for pattern, keys in all_series[0].items()}
        steps = [own for at, own in numbers.items() if self.keys.get(at) == "steps" and len(own) > _MANY_KEYS]
        self.keys |= {at: "steps" for at, own in numbers.items() if own in steps and at not in self.keys}
        for key in dict.fromkeys(key for node in nodes for key in node if key not in taken):
            children = [unwrapped(node[key]) for node in nodes if key in node]
            if dicts := [child for child in children if isinstance(child, dict)]:
                self._visit_dicts(
                    dicts, inside(place, key), is_listed, is_column or (bool(usual_role(key)) and len(key) > 1)
                )
            elif not is_column and self._holds_the_data(key, next(node for node in nodes if key in node)):
                self.visit(children, inside(place, key), is_listed)

    def _holds_the_data(self, key: str, node: dict[str, Any]) -> bool:
        """Whether a list is the file's steps or episodes, and not one of its columns or settings."""
        child = plain(node[key])
        if not isinstance(child, list) or not (sample := _some(child)):
            return False
        if self._has_usual_names(child):
            return True
        others = [shape_of(other)[0] for name, other in node.items() if name != key and shape_of(other)[:1]]
        longest = max((count for count in others if count != "dict"), default=0)
        has_groups = isinstance(sample[0], dict) or _is_run_of_records(sample[0])
        return has_groups and len(child) != longest and len(child) * _rows(sample[0]) > longest

    def _list_holds(self, items: list[Any]) -> Holds | None:
        if not _some(items):
            return None
        if _are_columns(items) or _is_array_with_settings(items):
            return "columns"
        return "episodes" if self.options.axes != "time_major" and self._are_episodes(items) else "steps"

    def _keys_hold(self, node: dict[str, Any], keys: list[str], pattern: str, is_listed: bool) -> Holds:
        if not (sample := _some([node[key] for key in keys])):
            return "columns"
        lengths = set(map(_rows, sample))
        others = {_rows(child) for key, child in node.items() if key not in keys and not isinstance(child, Attribute)}
        are_groups = isinstance(sample[0], dict) or _is_run_of_records(sample[0])
        are_complete = all(map(self._has_usual_names, sample))
        have_time = are_groups and self._are_episodes_or_tables(sample)
        if are_groups:
            may_be_streams = not (are_complete or _EPISODE_KEY.fullmatch(pattern) or pattern == "#")
            forms = {frozenset(own[1:] for own in _leaf_shapes(s).values()) for s in sample if isinstance(s, dict)}
            if may_be_streams and len(keys) <= _MANY_KEYS and (times := [*map(_times_of, sample)])[0] is not None:
                has_sibling = any(_times_of(plain(child)) is not None for key, child in node.items() if key not in keys)
                if run_together(times, len(forms) > 1 or has_sibling or all(map(CAMERA.fullmatch, keys))):
                    return "columns"
        if pattern == ALIKE:
            are_apart = (max(lengths) - min(lengths) > 1 or len(keys) > 8) and min(lengths) > 4 and not is_listed
            return "episodes" if have_time and (are_complete or are_apart) else "columns"
        if _EPISODE_KEY.fullmatch(pattern) and min(lengths) > 0:
            return "episodes"
        # What is as long as an array beside it is a column. What is as many as that array's rows is its steps.
        if len(lengths) == 1 and not lengths.isdisjoint(others - {0, len(keys)}):
            return "columns"
        if len(lengths) == 1 and len(keys) > 2 and not others.isdisjoint((len(keys), len(keys) - 1)) and not have_time:
            return "steps"
        is_frame_each = len(keys) > _MANY_KEYS and len(shape := shape_of(sample[0])) == 3 and shape[2] in (1, 3, 4)
        is_step_key = (bool(_STEP_KEY.fullmatch(pattern)) or is_frame_each) and len(keys) > 1 and _are_counted(keys)
        if have_time:
            may_be_agents = len(lengths) == 1 and (is_listed or not (are_complete or pattern == "#"))
            return "columns" if may_be_agents else "episodes"
        if are_groups:
            return "steps" if is_step_key or (are_complete and len(keys) > 1) else "columns"
        if pattern == "#" and len(lengths) > 1 and not is_listed:
            return "episodes"
        # Without a word such as `frame`, a few long vectors are rather the parts of a row.
        are_parts = pattern == "#" and len(shape_of(sample[0])) == 1 and 4 * len(keys) < max(lengths) and len(keys) < 32
        return "steps" if is_step_key and not are_parts else "columns"

    def _are_episodes_or_tables(self, sample: list[Any]) -> bool:
        return self._are_episodes(sample) or all(isinstance(item, dict) and _is_table(item) for item in sample)

    def _roles(self, keys: Iterable[str]) -> dict[str, str]:
        return find_roles([key for key in keys if key not in self.options.per_episode], self.options.rename)

    def _has_own_steps(self, node: dict[str, Any], scalars_count: bool = False) -> bool:
        shapes = {key: shape_of(node[key]) for key, role in self._roles(node).items() if role in CORE}
        # A group called "a" is rather one of a series than the actions.
        return any((scalars_count or shape) and (len(key) > 1 or shape != ("dict",)) for key, shape in shapes.items())

    def _has_usual_names(self, node: Any, depth: int = 0, is_item: bool = True) -> bool:
        """Whether observations, actions, rewards or transition tuples lie somewhere in `node`."""
        check_depth(depth)
        node = unwrapped(node)
        if isinstance(node, list):
            first = next((item for item in node[:_SAMPLE] if item is not None), None)
            return (is_tuple(first) and shape_of(first)[0] > 2) or self._has_usual_names(first, depth + 1)
        if not isinstance(node, dict):
            return False
        below = (self._has_usual_names(child, depth + 1, False) for child in node.values())
        return self._has_own_steps(node, is_item) or any(below)

    def _are_episodes(self, items: list[Any]) -> bool:
        sample = _some(items)
        if all(map(_is_run_of_records, sample)):
            return True
        if all(map(is_tuple, sample)):
            return _have_time_axis([{f"{FIELD}{at}": part for at, part in enumerate(own)} for own in sample], None)
        if all(isinstance(item, dict) for item in sample):
            if any(not self._has_own_steps(item, True) and self._has_usual_names(item, 0, False) for item in sample):
                return True
            return not _count_their_steps(items) and _have_time_axis(sample, self._roles)
        shapes = [shape_of(item) for item in sample]
        if not all(shapes):
            return False
        # Of bare arrays, frames and vectors are steps. Anything deeper, or of changing length, is an episode.
        are_frames = isinstance(sample[0], ARRAYS) and sample[0].dtype == np.uint8 and len(shapes[0]) <= 3
        return len({shape[0] for shape in shapes}) > 1 or (len(shapes[0]) > 1 and not are_frames)


def _are_counted(keys: list[str]) -> bool:
    """Whether the keys' numbers rise evenly, or are times."""
    numbers = [numbers_in(key) for key in keys]
    return all(numbers) and (len(keys) > 8 or len(set(np.diff([own[-1] for own in numbers]).tolist())) == 1)


def _leaf_shapes(node: Mapping[str, Any], depth: int = 0) -> dict[str, tuple[Any, ...]]:
    check_depth(depth)
    shapes: dict[str, tuple[Any, ...]] = {}
    for key, child in node.items():
        if isinstance(child := plain(child), dict):
            shapes |= {f"{key}/{name}": shape for name, shape in _leaf_shapes(child, depth + 1).items()}
        elif child is not None and not isinstance(child, Attribute):
            is_pair = is_tuple(child) and shape_of(child)[0] == 2 and "dict" not in shape_of(child)
            shapes[key] = () if is_pair else shape_of(child)  # as a position with a rotation is
    return shapes


def _rows(node: Any) -> int:
    """The most usual length of the arrays and lists in `node`, or 0."""
    node = plain(node)
    shapes = _leaf_shapes(node).values() if isinstance(node, dict) else [shape_of(node)]
    counts = Counter(shape[0] for shape in shapes if shape)
    return int(max(counts, key=lambda rows: (counts[rows] + counts[rows + 1], rows), default=0))


def _is_table(node: dict[str, Any]) -> bool:
    """Whether nearly all of its values are equally long, and longer than a step's vectors tend to be."""
    shapes, rows = _leaf_shapes(node).values(), _rows(node)
    agreeing = sum(shape[:1] in ((rows,), (rows + 1,)) for shape in shapes)
    return rows > 16 and agreeing >= 0.8 * len(shapes) and not any(len(s) == 3 and s[2] <= 4 < s[1] for s in shapes)


def _is_run_of_records(node: Any) -> bool:
    """Whether `node` is a list of dicts or of tuples."""
    node = plain(node)
    if not isinstance(node, list) or not node or (is_tuple(node) and not all(map(is_tuple, node))):
        return False
    return all(isinstance(plain(item), dict) or is_tuple(item) for item in node[:_SAMPLE])


def _are_columns(node: list[Any]) -> bool:
    """Whether a list is one tuple of arrays, such as (observations, actions, rewards)."""
    shapes = [shape_of(item) for item in node[: MAX_TUPLE + 1]]
    if not is_tuple(node) or not all(shape and shape[0] != "dict" for shape in shapes):
        return False
    if _are_ragged_columns(node):
        return True
    are_runs, rows = [_is_run_of_records(item) or is_tuple(item) for item in node], [shape[0] for shape in shapes]
    if any(are_runs) and (are_runs.count(False) < 2 or max(rows) - min(rows) > 1):  # otherwise they are the infos
        return False
    return len({shape[1:] for shape in shapes}) > 1 and all(rows)


def _is_array_with_settings(node: list[Any]) -> bool:
    """As in `(samples, normaliser)`."""
    shapes = [shape_of(item) for item in node[: MAX_TUPLE + 1]]
    is_array = len(shapes[0]) > 1 and "dict" not in shapes[0] and shapes[0][0] > _MANY_KEYS
    return is_array and 1 < len(node) <= MAX_TUPLE and all(shape in ((), ("dict",)) for shape in shapes[1:])


def _count_their_steps(records: list[Any]) -> bool:
    """Whether each record has a number such as `tick` or `frame`, which rises evenly."""
    first = [record for record in map(plain, records[:_SAMPLE]) if isinstance(record, dict)]
    for key in (key for key in first[0] if folded(key) in (*STEP_COUNTERS, *FRAME_NUMBERS, "tick")) if first else ():
        numbers = [record.get(key) for record in first]
        if len(numbers) > 2 and all(isinstance(number, int | np.integer) for number in numbers):
            strides = set(np.diff(np.array(numbers)).tolist())
            if len(strides) == 1 and strides.pop() > 0:
                return True
    return False


def _are_ragged_columns(node: list[Any]) -> bool:
    """Whether each item lists one kind of array, and the i-th arrays of all are equally long."""
    columns = [plain(item) for item in node]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return False
    shapes = [[shape_of(array) for array in column[:_SAMPLE]] for column in columns]
    if not all(shape and "dict" not in shape for column in shapes for shape in column):
        return False
    kinds = [{shape[1:] for shape in column} for column in shapes]
    rows = [[shape[0] for shape in episode] for episode in zip(*shapes, strict=True)]
    is_one_kind_each = all(len(kind) == 1 for kind in kinds) and len(set().union(*kinds)) > 1
    return is_one_kind_each and all(max(own) - min(own) <= 1 for own in rows) and len(set(map(min, rows))) > 1


def _have_time_axis(records: list[dict[str, Any]], find: Callable[[Iterable[str]], dict[str, str]] | None) -> bool:
    """Whether each record is an episode, and not a step. `find` gives the roles. Tuples have none yet."""
    lengths, sure, possible = set(), 0, 0
    for record in records:
        shapes = _leaf_shapes(record)
        roles = find(shapes) if find else dict.fromkeys(list(shapes)[:3], FIELD)
        usual = [key for key in shapes if roles.get(key) in (*CORE, FIELD)] or [key for key in shapes if shapes[key]]
        counts = Counter(shapes[key][0] for key in usual if shapes[key])
        if not counts or any(not shapes[key] for key in usual if roles.get(key) in ("action", FIELD)):
            return False
        steps = max(counts, key=lambda rows: counts[rows] + counts[rows + 1])
        lengths.add(steps)
        agreeing, has_vectors = counts[steps] + counts[steps + 1], any(len(shapes[key]) > 1 for key in usual)
        if rewards := [shapes[key] for key in usual if roles.get(key) == "reward"]:
            # One reward is a step's, or else the return of an episode whose other arrays are long.
            is_timed = rewards[0][0] > 1 if rewards[0] else has_vectors and steps >= 8
            sure, possible = sure + (is_timed and agreeing > 1), possible + (agreeing > 1)
            continue
        # A frame of (3, H, W) beside three actions is a step, and so are two frames alone.
        are_frames = steps <= 4 and any(len(shapes[key]) == 3 for key in usual)
        kinds = {roles.get(key, key) if find else key for key in usual}
        do_agree = len(kinds) > 1 and agreeing * 2 > len(usual) and agreeing > 1
        sure += do_agree and (has_vectors or steps > 64) and steps > 1 and not are_frames
        possible += do_agree or len(kinds) == 1
    return sure * 2 >= len(records) or (len(lengths) > 1 and possible * 2 >= len(records))


# The fields of tuples have only their order and their content to go by.


def guess_fields(values: Values, options: Options) -> dict[str, str] | None:
    """The role of `field_0`, `field_1` and so on. None if there are no such keys."""
    fields = list(dict.fromkeys(head_of(key) for key in values if re.fullmatch(rf"{FIELD}\d+", head_of(key))))
    told = {field: options.rename[field] for field in fields if field in options.rename}
    rows = {key: len(value.items) if isinstance(value, Ragged) else _rows(value) for key, value in values.items()}
    timed = {head_of(key) for key in values if 4 * rows[key] >= max(rows.values())}  # the others hold settings
    free, names = [field for field in fields if field in timed and field not in (*told, *options.drop)], {}

    def give(role: str, field: str | None) -> None:
        if field is not None and role not in told.values():
            names[field] = role
            free.remove(field)

    give("obs", _observations(values, free))
    obs = next((field for field, role in (told | names).items() if role == "obs"), None)
    give("next_obs", _next_observations(values, obs, free) if obs else None)
    if told.keys().isdisjoint(fields) and len(free) > 1 and _may_have_reward_first(values, free):
        raise UnsettledError(
            f"its tuples have a number before a vector, and no reward after them. "
            f"If the number is the reward, use {option('rename', (free[0], 'reward'))}. "
            f"If it is the action, use {option('rename', (free[0], 'action'))}."
        )
    give("action", next(iter(free), None))
    scalars = {field: own for field in free if (own := _scalars(values.get(field))) is not None}
    numeric = [field for field, own in scalars.items() if own.dtype.kind != "b"]
    graded = [field for field in numeric if not is_flag(scalars[field])]
    if len(graded) > 1 and "reward" not in told.values():
        ways = " or ".join(option("rename", (field, "reward")) for field in graded)
        raise UnsettledError(f"its tuples have several numbers that could be the reward. Say which, with {ways}.")
    # Of two fields of zeros and ones, the end flag is the one that agrees with the next observations.
    after = next((field for field, role in (told | names).items() if role == "next_obs"), "")
    if len(numeric) > 1 and _shows_the_ends(values.get(obs or ""), values.get(after), *map(scalars.get, numeric[:2])):
        numeric.pop(0)
    give("reward", next(iter(graded + numeric), None))
    # A flag that is mostly set is a mask (1 - done), not an end.
    flags = [f for f in free if f in scalars and is_flag(own := scalars[f]) and np.nansum(own) <= max(1, len(own) / 2)]
    for role, field in zip(("terminated", "truncated") if len(flags) > 1 else ("done",), flags, strict=False):
        give(role, field)
    return names if fields else None


def _may_have_reward_first(values: Values, free: list[str]) -> bool:
    """As in (s, r, a): a float, then a vector of floats, and then no number but flags."""
    first, second, *rest = (values.get(field) for field in free)
    if not isinstance(first, ARRAYS) or first.ndim != 1 or first.dtype.kind != "f":
        return False  # a continuous action is an array, even if it has one number
    numbers = whole(first)
    if are_whole_numbers(numbers) and numbers.min() >= 0 and 5 * np.count_nonzero(np.diff(numbers)) > len(numbers):
        return False  # a discrete action
    is_vector = isinstance(second, ARRAYS) and second.ndim == 2 and second.shape[1] > 1 and second.dtype.kind == "f"
    return is_vector and all(own is None or own.dtype.kind == "b" for own in map(_scalars, rest))


def _shows_the_ends(obs: Any, after: Any, flag: Any, other: Any) -> bool:
    """Whether `flag` is set exactly where the observations break off, while `other` looks like a sparse reward."""
    if not (isinstance(obs, ARRAYS) and _runs_on(obs, after) and len(obs) == len(flag) == len(other) and is_flag(flag)):
        return False
    goes_on = continues(obs, after)
    is_exact = (goes_on == (flag[:-1] == 0)).all()
    return bool(is_exact and not other[flag == 1].all() and 0 < other[:-1][goes_on].mean() < 0.5)


def _observations(values: Values, free: list[str]) -> str | None:
    """The first field, unless another has a final row, or runs on in a later field while the first does not."""
    if not free or _next_observations(values, free[0], free[1:]):
        return next(iter(free), None)
    shapes = {field: _first_shape(values.get(field)) for field in free}
    for at, field in enumerate(free[1:], 1):
        shape, first = shapes[field], shapes[free[0]]
        if shape and first and shape[0] == first[0] + 1 and (at == 1 or len(shape) > 1):
            return field
        if len(shape) > 1 and any(_runs_on(values[field], values.get(other)) for other in free[at + 1 :]):
            return field
    return free[0]


def _first_shape(value: Any) -> tuple[Any, ...]:
    shape = shape_of(value.items[0] if isinstance(value, Ragged) else value)
    return () if "dict" in shape else shape


def _runs_on(first: Any, other: Any) -> bool:
    if not (isinstance(first, ARRAYS) and isinstance(other, ARRAYS) and first.shape == other.shape):
        return False
    same = continues(span(first, 0, _SAMPLE_ROWS), span(other, 0, _SAMPLE_ROWS))
    return bool(same.sum() * 2 > len(same) and other.dtype.kind != "b")


def _scalars(value: Any) -> NDArray[Any] | None:
    """All values of a field that has one number a step, in one array or in one for each episode."""
    if isinstance(value, Ragged):
        if any(len(shape := shape_of(item)) != 1 or shape == ("dict",) for item in value.items):
            return None
        value = np.concatenate([whole(item) for item in value.items])
    if not isinstance(value, ARRAYS) or value.dtype.kind not in "biuf" or not value.ndim:
        return None
    return whole(value).ravel() if set(value.shape[1:]) <= {1} else None


def _next_observations(values: Values, obs: str, free: list[str]) -> str | None:
    """The field that repeats the observations a row later, or else the only one that is shaped like them."""
    key = next(key for key in values if head_of(key) == obs)
    first = values[key]
    if not isinstance(first, ARRAYS) or not first.ndim:
        return None
    others = {field: values.get(with_head(key, field)) for field in free}
    alike = [field for field, other in others.items() if getattr(other, "shape", None) == first.shape]
    later = [field for field in alike if field != free[0]]  # the one right after is usually the action
    if len(later) == 1 and first.ndim > 1 and first.shape[1:] != (1,):
        return later[0]
    return next((field for field in (*later, *alike) if _runs_on(first, others[field])), None)
