"""Settles the contract from all episodes at once. The majority decides, so the odd file gets the blame."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from rolloutstore.errors import ArgumentError, CastError, unknown_column
from rolloutstore.format.schema import RESERVED_VALUES
from rolloutstore.ingest.contract import COLUMN, NOTHING, VALUE, Contract, Rule, common_dtype
from rolloutstore.ingest.names import CORE, find_roles, must_equal_steps, under, with_head
from rolloutstore.ingest.options import ALL_PICTURES, Options
from rolloutstore.ingest.recipe import writable
from rolloutstore.ingest.report import Notes
from rolloutstore.ingest.rows import is_near
from rolloutstore.ingest.survey import TEXT, Field, Signature

_T = TypeVar("_T", bound=Hashable)
_INFOS = ("info", "infos", "env_info", "env_infos", "agent_info", "agent_infos", "extras")


class _Case(NamedTuple):
    found: Field
    steps: int
    episodes: int


def _majority(votes: Iterable[tuple[_T, int]]) -> _T:
    """The first wins a tie."""
    counts: Counter[_T] = Counter()
    for choice, weight in votes:
        counts[choice] += weight
    return counts.most_common(1)[0][0]


def settle(signatures: Mapping[Signature, int], options: Options, earlier: Contract, notes: Notes) -> Contract:
    """`earlier` is what the store has fixed already: it can gain per-episode values, but no step column."""
    cases: dict[str, list[_Case]] = defaultdict(list)
    for signature, count in signatures.items():
        for found in signature.fields:
            cases[found.key].append(_Case(found, signature.length, count))
    has = [({found.key for found in signature.fields}, count) for signature, count in signatures.items()]
    usual = [key for key in cases if _majority((key in keys, count) for keys, count in has)]
    timed = [key for key in usual if any(case.found.shape or case.found.fault for case in cases[key])]
    roles = find_roles([key for key in timed if key not in options.per_episode], options.rename)
    rules = dict(earlier.rules)
    for key, seen in cases.items():
        if key in rules:
            rules[key] = _widened(rules[key], seen)
            continue
        everywhere = sum(case.episodes for case in seen) == sum(signatures.values()) and not earlier.rules
        rule = _rule(key, roles.get(key), seen, everywhere, options, notes)
        if rule.kind != COLUMN or (key in usual and not earlier.rules):
            rules[key] = rule
    keeps_names = all(signature.keeps_names for signature in signatures)
    rules = _named(rules, set(earlier.rules), keeps_names, options, notes)
    if options.trim == "start" and not earlier.rules:
        rules = _with_final_rows(rules, cases)
    return Contract(rules, options.trim)


def _with_final_rows(rules: dict[str, Rule], cases: Mapping[str, list[_Case]]) -> dict[str, Rule]:
    """Where ends meet and an observation has a final row, the last of any longer column is a final row too."""
    if not any(rule.final for rule in rules.values()):
        return rules
    longer = [key for key, rule in rules.items() if rule.kind == COLUMN and not must_equal_steps(rule.role)]
    longer = [key for key in longer if all(case.found.shape[:1] > (case.steps,) for case in cases[key])]
    return rules | {key: replace(rules[key], final=True) for key in longer}


def _rule(key: str, role: str | None, cases: list[_Case], everywhere: bool, options: Options, notes: Notes) -> Rule:
    def nothing(why: str, is_data: bool = True) -> Rule:
        notes.leave_out(f"{key!r}: {why}", is_data and why != "it is empty")
        return Rule(NOTHING)

    if options.drops(key, role):
        return replace(nothing("`drop` names it", False), role=role)  # its length still tells a plan of actions
    if all(case.found.is_unreadable for case in cases):
        return Rule(COLUMN, role=role, dtype="uint8")  # which no episode fits
    essential = (role in CORE and "/" not in key) or any(c.found.is_unreadable for c in cases)
    faults = [(c.found.fault or ("it is empty" if c.found.shape[:1] == (0,) else ""), c.episodes) for c in cases]
    sound = [case for case, (fault, _) in zip(cases, faults, strict=True) if not fault]
    if not sound or _majority((bool(fault), count) for fault, count in faults):
        if not essential:
            return nothing(next(fault for fault, _ in faults if fault))
        sound = sound or cases
    if _is_per_episode(key, role, sound, options):
        shapes, dtype = {case.found.shape for case in sound}, common_dtype({c.found.dtype for c in sound}, ())
        if len(shapes) > 1 or dtype is None:
            return nothing("its shape or type differs between episodes")
        if dtype == TEXT and shapes != {()}:
            return nothing("it is a list of texts, and not one for each step")
        if len(sound) < len(cases):
            notes.leave_out(f"{key!r} in some episodes: {next(fault for fault, _ in faults if fault)}")
        if shapes != {()} and not sound[0].found.described:
            notes.guess(f"{key!r} of shape {sound[0].found.shape} is one value for each episode, not a step column")
        return Rule(VALUE, dtype=dtype, shape=shapes.pop())
    rule = _column(key, role, [case for case in sound if case.found.shape] or sound, options, notes)
    if rule.dtype == TEXT and rule.shape:
        return nothing("it has several texts a row")
    if key.partition("/")[0] in _INFOS and (
        not everywhere
        or any(c.found.shape != (c.steps + rule.final, *rule.shape) for c in cases)
        or common_dtype({case.found.dtype for case in cases}, rule.shape) is None
    ):
        return nothing("not every step of every episode has it in the same form")
    return rule


def _is_per_episode(key: str, role: str | None, cases: list[_Case], options: Options) -> bool:
    if any(under(key, name) for name in options.per_episode):
        return True
    if _majority((case.found.described or not (case.found.shape or case.found.fault), case.episodes) for case in cases):
        return True
    if options.trim and all(len(case.found.shape) > 2 and case.found.shape[0] >= case.steps for case in cases):
        return False  # frames that ran far longer than the log
    if (role is not None and "/" not in key) or len({case.found.shape for case in cases}) > 1:
        return False
    steps = {case.steps for case in cases}
    return len(steps) > 1 or not is_near(cases[0].found.shape[0], steps.pop())


def _column(key: str, role: str | None, cases: list[_Case], options: Options, notes: Notes) -> Rule:
    shape = _majority((case.found.shape[1:], case.episodes) for case in cases)
    cases = [case for case in cases if case.found.shape[1:] == shape]
    dtypes = {case.found.dtype for case in cases}
    dtype = common_dtype(dtypes, shape) or _majority((case.found.dtype, case.episodes) for case in cases)
    if len(dtypes) > 1 and common_dtype(dtypes, shape):
        notes.guess(f"{key!r} is {' or '.join(sorted(dtypes))} by episode, and is stored as {dtype}, which holds all")
    rows = [(case.found.shape[0] if case.found.shape else 0, case) for case in cases]
    finals = [(count == case.steps + 1, case.episodes) for count, case in rows]
    histories = [(case.found.history, case.episodes) for case in cases]
    final = all(extra for extra, _ in finals) if options.trim else _majority(finals)
    history = min(histories)[0] if options.trim else _majority(histories)
    plans: tuple[int, ...] = ()
    if role == "action":
        size = _majority((count, case.episodes) for count, case in rows)
        if _majority((abs(count - size) <= 1, case.episodes) for count, case in rows):
            outlasts = any(abs(count - size) <= 1 and min(count, size) > case.steps for count, case in rows)
            plans = (size - 1, size, size + 1) if outlasts else (size,)
    final = final and (cases[0].found.may_be_final or not must_equal_steps(role))
    return Rule(COLUMN, "", role, dtype, shape, final=final, history=history, plans=plans)


def _widened(rule: Rule, cases: list[_Case]) -> Rule:
    """A store lets a per-episode integer become a float, as a return of 0 is followed by one of 0.5."""
    if rule.kind == VALUE and rule.dtype == "int64" and not rule.cast:
        return replace(rule, dtype="float64") if any(c.found.dtype == "float64" for c in cases) else rule
    return rule


def _renamed(name: str, rename: Mapping[str, str]) -> str | None:
    old = max((old for old in rename if under(name, old)), key=len, default=None)
    return None if old is None else rename[old] + name[len(old) :]


def _named(
    rules: dict[str, Rule], settled: set[str], keeps_names: bool, options: Options, notes: Notes
) -> dict[str, Rule]:
    taken = {rules[key].name: key for key in settled}
    named = dict(rules)
    for key in sorted((k for k in rules if k not in settled), key=lambda key: rules[key].kind != COLUMN):
        rule = rules[key]
        if rule.kind == NOTHING:
            continue
        usual = with_head(key, rule.role) if rule.role else key
        chosen = _renamed(key, options.rename) or _renamed(usual, options.rename)
        name = chosen or writable(key if keeps_names else usual)
        while name in taken or (rule.kind == VALUE and name in RESERVED_VALUES):
            if chosen or (name in taken and _renamed(taken[name], options.rename)):
                holder = f"{taken[name]!r} has" if name in taken else "the store uses"
                raise ArgumentError(f"`rename` leaves {key!r} with the name {name!r}, which {holder} too.")
            name = f"source_{name}"
        if name != key and not chosen:
            notes.guess(f"{key.partition('/')[0]!r} is stored as {name.partition('/')[0]!r}")
        asked = [old for old in options.dtypes if any(under(spelling, old) for spelling in (key, usual, name))]
        if rule.dtype == TEXT and {key, name} & set(asked):
            raise CastError(f"{key!r} holds text, so it cannot be cast to {options.dtypes[asked[0]]}.")
        if asked and rule.dtype != TEXT:
            rule = replace(rule, dtype=options.dtypes[max(asked, key=len)], cast=True)
        taken[name], named[key] = key, replace(rule, name=name)
    return named


def check_names(options: Options, contract: Contract, others: Iterable[str]) -> None:
    """`others` are what options may name besides the contract's keys."""
    rules = contract.rules
    usual = [with_head(key, rule.role) for key, rule in rules.items() if rule.role]
    known = [*rules, *(rule.name for rule in rules.values() if rule.name), *usual, *others]
    for option in ("rename", "drop", "dtypes", "per_episode", "bgr", "codec"):
        names = getattr(options, option)
        for name in () if isinstance(names, str) else names:
            if name != ALL_PICTURES and not any(under(key, name) for key in known):
                error = unknown_column(name, dict.fromkeys(known))
                raise type(error)(f"`{option}` does not fit the source. {error}")


def alignment_of(signatures: Iterable[Signature], contract: Contract) -> str | None:
    signatures = list(signatures)
    told = {signature.alignment for signature in signatures}
    if len(told) == 1 and None not in told:
        return told.pop()
    if any(rule.role == "obs" and rule.final for rule in contract.rules.values()):
        return "obs_first"
    if any(contract.is_plan(found, signature) for signature in signatures for found in signature.fields):
        return "action_first"
    return None
