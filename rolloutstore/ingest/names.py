"""The usual names of step columns, and the natural order of files."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from natsort import natsort_keygen

# For each role: the sure names, then those that count only if no sure one is there.
_USUAL = {
    "obs": ("obs observation observations ob obses", "state states s o demox"),
    "action": ("action actions act acts ac acs", "a demou"),
    "reward": ("reward rewards rew rews", "r"),
    "next_obs": (
        "nextobs nextobservation nextobservations nextob nextobses obsnext observationnext obs2 newobs",
        "nextstate nextstates newstate newstates statenext s2 o2",
    ),
    "terminated": ("terminated terminal terminals termination terminations terminateds", ""),
    "truncated": ("truncated timeout timeouts truncation truncations truncateds", ""),
    "done": ("done dones", ""),
    "priority": ("priority priorities", "tde"),
}
_ROLE_AND_TIER = {
    name: (role, tier) for role, tiers in _USUAL.items() for tier, names in enumerate(tiers) for name in names.split()
}
ROLES = tuple(_USUAL)
CORE = ("obs", "action", "reward")
TIME, AGE, ALL = "time", "age", "all"  # the column, and the groups of columns, that streams on one clock get
FLAGS = ("terminated", "truncated", "done")
_natural = lru_cache(maxsize=4096)(natsort_keygen())  # the names of folders and frames come back again and again


def natural_key(path: str) -> Any:
    """Sorts `2.png` before `10.png`, folder by folder. The spelling breaks ties such as `1` and `01`."""
    return [(_natural(part.casefold()), part) for part in path.split("/")]


def name_pattern(name: str) -> str:
    """The name with `#` in place of its numbers and hashes: `demo_12` gives `demo_#`."""
    return re.sub(r"[0-9a-f]{8,}|\d+", "#", name)


def numbers_in(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]{1,99}", name)]


def writable(name: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return name.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """`name` without letter case and separators."""
    return re.sub(r"[\s_.\-]", "", name).casefold()


def words_in(name: str) -> set[str]:
    """`cam0_TimeStamp` gives `cam0`, `time` and `stamp`."""
    return set(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def under(key: str, name: str) -> bool:
    """Whether `name` is `key` or a group that holds it. A topic may be named with its leading slash."""
    return key == name or key.startswith(name + "/") or (name.startswith("/") and under(key, name[1:]))


def head_of(key: str) -> str:
    return key.partition("/")[0]


def with_head(key: str, head: str) -> str:
    return head + key[len(head_of(key)) :]


@lru_cache(maxsize=4096)
def usual_role(name: str) -> str | None:
    """The role that a name suggests by itself."""
    plain = folded(name)
    found = _ROLE_AND_TIER.get(plain) or _ROLE_AND_TIER.get(re.sub(r"(buf|buffer|memory|list)$", "", plain))
    return found[0] if found else None


def follows_action(role: str | None) -> bool:
    """Such a column has exactly one row for each step. Any other may have a final row too."""
    return role in ("action", "reward", "next_obs", *FLAGS)


def fits_its_name(key: str, row_shape: tuple[int, ...]) -> bool:
    """`r` is the reward only if it is one number a step. A 3×3 `R` is a rotation."""
    return folded(key) != "r" or math.prod(row_shape) == 1


def find_roles(keys: Iterable[str], rename: Mapping[str, str]) -> dict[str, str]:
    """The role of each key that has one. A key in a group has the group's: `observations/pixels` is `obs`."""
    return _find_roles(tuple(keys), tuple(rename.items()))


@lru_cache(maxsize=64)
def _find_roles(keys: tuple[str, ...], rename: tuple[tuple[str, str], ...]) -> dict[str, str]:
    given = {key: new for key in keys for old, new in rename if new in ROLES and under(key, old)}
    candidates: dict[str, dict[str, int]] = {}
    for key in keys:
        head = head_of(key)
        role = usual_role(head)
        if role and key not in given and role not in given.values():
            tier = -1 if head == role else _ROLE_AND_TIER.get(folded(head), (role, 1))[1]
            candidates.setdefault(role, {})[head] = tier
    chosen = {}
    for role, tiers in candidates.items():
        best = [head for head, tier in tiers.items() if tier == min(tiers.values())]
        if len(best) == 1:
            chosen[best[0]] = role
    # One letter says little by itself: in a log of `t, x, v, a`, the `a` is an acceleration.
    if not given and len(chosen) == 1 and len(next(iter(chosen))) == 1:
        return {}
    return {key: chosen[head_of(key)] for key in keys if head_of(key) in chosen} | given
