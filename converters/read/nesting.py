"""Finds the episodes that a file lists one by one, in its lists and groups.

A *place* is a path in the file, with `#` for numbers: `data/demo_#`. The recipe's `lists` says what the list at a place
holds. Its `keys` says the same of keys that differ only in a number, or of alike groups (`*`).
"""

import re
from collections import Counter, defaultdict
from typing import Any

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import check_depth, check_episode_count
from rolloutstore.ingest.names import CORE, head_of, name_pattern, natural_key, usual_role, with_head, words_in
from rolloutstore.ingest.protocol import Attribute, NotRolloutsError, SourceEpisode, UnsettledError, Unstorable
from rolloutstore.ingest.recipe import Layout

from .groups import with_padded_fractions
from .reading import Reading
from .streams import TIME_WORDS
from .table import Table, counted_steps, share_out
from .values import Values, flatten, is_tuple, plain, shape_of, unused

EPISODE_WORD = r"(?:episodes?|eps?|traj|trajs|trajectory|trajectories|demos?|rollouts?|runs?|trials?|games?|paths?|seq)"
ALIKE, FIELD = "*", "field_"
_NUMBERED_NAMES = [
    re.compile(rf"(?P<column>.+?)[/_\-.](?P<episode>(?:{EPISODE_WORD}[_\- ]?)?\d+)", re.IGNORECASE),
    re.compile(rf"(?P<episode>(?:{EPISODE_WORD}[_\- ]?)?\d+)[_\-.](?P<column>.+)", re.IGNORECASE),
]


def inside(place: str, name: str) -> str:
    return f"{place}/{name_pattern(name)}".removeprefix("/") or "_"


def unwrapped(node: Any) -> Any:
    """Undoes what saving adds: the `arr_0` of `np.savez`, groups spelled as `a/b`, and a buffer's empty slots."""
    node = plain(node)
    if isinstance(node, list) and node and node[-1] is None and (is_tuple(node[0]) or shape_of(node[0]) == ("dict",)):
        return node[: next(count for count in range(len(node), 0, -1) if node[count - 1] is not None)]
    if not isinstance(node, dict):
        return node
    if node and list(node) == [f"arr_{index}" for index in range(len(node))]:
        return unwrapped(node["arr_0"]) if len(node) == 1 else list(node.values())
    nested: dict[str, Any] = {}
    for key, value in node.items():
        head, _, tail = key.partition("/")
        if head and tail and head not in node:
            nested.setdefault(head, {})[tail] = value
        else:
            nested[key] = value
    return nested


def key_series(node: dict[str, Any]) -> dict[str, list[str]]:
    """The keys that differ only in a number, by their pattern. Those of alike groups or lists are under `*`."""
    series, inner_keys = defaultdict(list), {}
    for key, child in node.items():
        if not isinstance(child, Attribute) and "#" in (pattern := name_pattern(key)):
            series[pattern].append(key)
    for key, child in node.items():
        if len(series.get(name_pattern(key), ())) < 2 and (own := _inner_keys(child, 0)):
            inner_keys[key] = own
    if inner_keys:
        usual = Counter(inner_keys.values()).most_common(1)[0][0]
        alike = [key for key, own in inner_keys.items() if 2 * len(own & usual) > len(own | usual)]
        if len(alike) > 1:
            series = defaultdict(list, {pattern: keys for pattern, keys in series.items() if keys[0] not in alike})
            series[ALIKE] = alike
    return {pattern: sorted(keys, key=natural_key) for pattern, keys in series.items()}


def _inner_keys(node: Any, depth: int) -> frozenset[str]:
    check_depth(depth)
    node = plain(node)
    if isinstance(node, list) and node:
        return frozenset([FIELD]) if is_tuple(node[0]) else _inner_keys(node[0], depth + 1)
    keys = [key for key, child in node.items() if not isinstance(child, Attribute)] if isinstance(node, dict) else []
    return frozenset(map(name_pattern, keys))


def regrouped(node: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """The ways to read `obs/3`, `obs_3` or `ep3_obs` as a group for each episode. Each also has the other keys."""
    ways = []
    for spelling in _NUMBERED_NAMES:
        groups, rest = defaultdict[str, dict[str, Any]](dict), {}
        for key, child in node.items():
            members = {f"{key}/{name}": value for name, value in child.items()} if type(child) is dict else {key: child}
            found = [match for name in members if (match := spelling.fullmatch(name))]
            if found and len(found) == len(members) and not isinstance(child, Attribute):
                for match in found:
                    groups[match["episode"]][match["column"]] = members[match[0]]
            else:
                rest[key] = child
        if groups and rest.keys().isdisjoint(groups) and all(len(group) > 1 for group in groups.values()):
            ways.append((dict(groups), rest))
    return ways


def with_episode_groups(node: Any, layout: Layout) -> Any:
    if isinstance(node, dict) and layout.numbered_names == "episodes":
        for groups, rest in regrouped(node):
            return rest | groups
    return node


def episodes_in(tree: Any, layout: Layout, reading: Reading, name: str = "", place: str = "") -> list[SourceEpisode]:
    """Those that the file lists, or else one that holds all of its rows. A bare array is called `name`."""
    return _Walk(layout, reading, name).episodes(with_episode_groups(unwrapped(tree), layout), place, "", False)


class _Walk:
    def __init__(self, layout: Layout, reading: Reading, name: str) -> None:
        self.layout, self.reading, self.name = layout, reading, name
        self.with_episodes = [at for at, held in (layout.lists | layout.keys).items() if held == "episodes"]

    def episodes(self, node: Any, place: str, label: str, is_whole: bool) -> list[SourceEpisode]:
        check_depth(place.count("/"))
        node = unwrapped(node)
        if isinstance(node, list) and self.layout.lists.get(place or ".") == "episodes":
            return self._each([(str(index), item) for index, item in enumerate(node)], inside(place, "0"), label, True)
        episodes, rest = [], dict(node) if isinstance(node, dict) else {}
        for pattern, keys in key_series(rest).items() if self._has_episodes(place) else ():
            if self.layout.keys.get(inside(place, pattern)) == "episodes":
                members = [(key, rest.pop(key)) for key in keys]
                is_listed = bool(re.fullmatch(rf"({EPISODE_WORD}[a-z_\- ]*)?#", pattern, re.IGNORECASE))
                episodes += self._each(members, inside(place, pattern), label, is_whole or is_listed)
        holders = [key for key in rest if self._has_episodes(inside(place, key))]
        are_several = bool(episodes) or sum(not self.reading.options.drops(key) for key in holders) > 1
        for key in holders:
            own_label = f"{label}/{key}".lstrip("/") if are_several else label
            episodes += self.episodes(rest.pop(key), inside(place, key), own_label, is_whole)
        if not episodes:
            values = self._values(node, place, label)
            return [SourceEpisode(counted_steps(values, self.reading.options), values, label, is_whole=is_whole)]
        beside = flatten(self._arranged(rest, place, label), self.reading)
        share_out(beside, episodes, self.reading, is_whole_file=not label)
        return episodes

    def _has_episodes(self, place: str) -> bool:
        return any(not place or at == place or at.startswith(f"{place}/") for at in self.with_episodes)

    def _each(self, members: list[tuple[str, Any]], place: str, label: str, is_whole: bool) -> list[SourceEpisode]:
        check_episode_count(len(members))
        dropped = {key for key, _ in members if self.reading.options.drops(key)}
        self.reading.notes.names |= dropped
        episodes = []
        for key, member in members:
            own_label, member = f"{label}/{key}".lstrip("/"), plain(member)
            if key in dropped:
                continue
            if member is None or shape_of(member)[:1] == (0,) or (isinstance(member, dict) and not member):
                episodes.append(SourceEpisode(0, {}, own_label))
                continue
            try:
                episodes += self.episodes(member, place, own_label, is_whole)
            except SourceError as error:
                kind = type(error) if isinstance(error, UnsettledError | NotRolloutsError) else SourceError
                raise kind(f"in episode {key}, {error}") from error
            check_episode_count(len(episodes))
        return episodes

    def _values(self, node: Any, place: str, label: str) -> Values:
        values = flatten(self._arranged(node, place, label), self.reading)
        if "" in values:
            if isinstance(values[""], Unstorable) and not values[""].is_data:
                raise NotRolloutsError(f"it cannot be read as episodes: {values[''].reason}.")
            values[unused(self.name or "obs", values)] = values.pop("")
        elif self.name:
            keys = [self.name] if len(values) == 1 else [f"{self.name}/{key}" for key in values]
            return dict(zip(keys, values.values(), strict=True))
        return with_field_names(_without_wrapper(values, self.reading), self.layout, self.reading)

    def _arranged(self, node: Any, place: str, label: str) -> Any:
        """With tuples as dicts of fields, and with the keys that number steps as lists."""
        check_depth(place.count("/"))
        node = unwrapped(node)
        if isinstance(node, list):
            return _as_fields(node, self.layout.lists.get(place or "."))
        if not isinstance(node, dict) or not (self.layout.keys or self.layout.lists):
            return node
        arranged = dict(node)
        for pattern, keys in key_series(node).items() if "steps" in self.layout.keys.values() else ():
            if self.layout.keys.get(inside(place, pattern)) == "steps":
                keys = _in_order_of_time(keys) if pattern.count("#") == 2 and "#.#" in pattern else keys
                self.reading.step_keys.append((label, keys))
                steps = _as_fields([arranged.pop(key) for key in keys], "steps")
                name = re.sub(r"[_\-. ]?#", "", pattern).strip("_-. ")
                if not arranged and (not name or shape_of(steps)[-1] == "dict" or place):
                    return steps
                if shape_of(steps)[-1] == "dict":
                    arranged = flatten(steps, self.reading) | arranged
                else:
                    arranged[unused(name or "steps", arranged)] = steps
        return {
            key: self._arranged(child, inside(place, key), label) if key in node else child
            for key, child in arranged.items()
        }


def _in_order_of_time(keys: list[str]) -> list[str]:
    """The natural order would put `0.5` before `0.25`."""
    times = [match[0] for key in keys if (match := re.search(r"\d+\.\d+", key))]
    if len(times) < len(keys):
        return keys
    return [key for _, key in sorted(zip(map(float, with_padded_fractions(times)), keys, strict=True))]


def _as_fields(items: list[Any], holds: str | None) -> Any:
    if holds == "columns":
        return {f"{FIELD}{index}": column for index, column in enumerate(items)}
    if holds != "steps" or not items or not is_tuple(items[0]):
        return items
    steps = [plain(step) for step in items]
    for row, step in enumerate(steps):
        if not isinstance(step, list) or len(step) != len(steps[0]):
            raise SourceError(f"item {row} is not a tuple of {len(steps[0])} fields, as the first is.")
    return _as_fields([list(column) for column in zip(*steps, strict=True)], "columns")


def _without_wrapper(values: Values, reading: Reading) -> Values:
    """If one group holds the steps, as `data` does in `data/action`, its name is left off."""

    def is_usual(name: str) -> bool:
        return reading.options.stands_for(name) in CORE or name.startswith(FIELD)

    while True:
        keys = [key for key, value in values.items() if not isinstance(value, Attribute)]
        heads = {head_of(key) for key in keys}
        if any(is_usual(head_of(key)) for key in Table(values, reading.options).arrays):
            return values
        times = [a for key, a in Table(values, reading.options).arrays.items() if words_in(key) & TIME_WORDS]
        if len(heads) > 1 and len(set(map(len, times))) > 1:
            return values  # the groups are streams, which go by their names
        holders = {head_of(key) for key in keys if any(map(is_usual, key.split("/")[1:]))} or heads
        if len(holders) != 1 or usual_role(head := holders.pop()) or head in values or reading.options.mentions(head):
            return values
        inner: Values = {}
        for key in sorted(values, key=lambda key: head_of(key) != head):
            inner[unused(key.removeprefix(f"{head}/"), inner)] = values[key]
        values = inner


def with_field_names(values: Values, layout: Layout, reading: Reading) -> Values:
    """A tuple's field that `rename` or `drop` names keeps its own name, so that the option finds it."""
    options = reading.options
    names = {
        field: role
        for field, role in (layout.fields or {}).items()
        if field not in (*options.rename, *options.drop) and role not in options.rename.values()
    }
    return {with_head(key, names.get(head_of(key), head_of(key))): value for key, value in values.items()}
