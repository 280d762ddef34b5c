"""What the store makes of each key of a source. The majority of the episodes decides, so an error names the odd one."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from rolloutstore import pictures
from rolloutstore.arguments import EVERY_COLUMN
from rolloutstore.errors import ArgumentError, CastError, SourceError, unknown_column
from rolloutstore.format.schema import DTYPES, RESERVED_VALUES, Column
from rolloutstore.ingest.align import Aligned, Counts, UnequalCountsError, align, columns_with_final_row, is_near
from rolloutstore.ingest.names import (
    AGE,
    ALL,
    CORE,
    TIME,
    find_roles,
    fits_its_name,
    follows_action,
    head_of,
    under,
    usual_role,
    with_head,
    writable,
)
from rolloutstore.ingest.options import Options, is_named, option
from rolloutstore.ingest.protocol import DROPPED, EMPTY, UnsettledError
from rolloutstore.ingest.report import Notes, some
from rolloutstore.ingest.survey import TEXT, Shapes, ValueFacts

COLUMN, VALUE, NOTHING = "column", "value", "nothing"
_INFOS = ("info", "infos", "env_info", "env_infos", "agent_info", "agent_infos", "extras")
_T = TypeVar("_T", bound=Hashable)


class Rule(Struct, frozen=True):
    """What becomes of one key: a step column, a per-episode value, or nothing."""

    kind: str
    name: str = ""
    role: str | None = None
    dtype: str = ""
    shape: tuple[int | None, ...] = ()  # of a row, or of a whole per-episode value
    cast: bool = False  # the user chose the dtype, so floats may round
    final: bool = False
    history: int = 0
    may_lack: bool = False  # an episode without this column gets NaN or ""
    as_json: bool = False  # a per-episode value that has no one dtype and shape is stored as JSON text

    @property
    def column(self) -> Column:
        return Column(DTYPES[self.dtype], self.shape, self.history, self.final)


Rules = dict[str, Rule]


def common_dtype(dtypes: set[str], shape: tuple[Any, ...]) -> str | None:
    """The dtype that holds them all, unless a mix would hide a change of scale, as between kinds of frames."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if TEXT in dtypes or (len(shape) > 1 and None not in shape and dtypes & {"bool", "uint8", "uint16"}):
        return None
    if "uint64" in dtypes and not any(name.startswith("float") for name in dtypes):
        return "uint64"  # NumPy would choose float64, which rounds seeds
    return str(np.result_type(*sorted(dtypes)).name)


def may_be_a_stream(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bool:
    """Whether an array that has no row for each step looks like samples at another rate, and not like one value."""
    if not shape or shape[0] <= 32:
        return False
    if len(shape) == 1:
        return shape[0] % 64 != 0  # the sizes of embeddings are multiples of 64
    is_one_picture = len(shape) < 4 and pictures.is_picture(dtype, shape) and min(shape[:2]) > 32
    return not is_one_picture or (len(shape) == 3 and shape[2] > 4)


# Settling the rules.


class _Seen(NamedTuple):
    """A key as some episodes have it."""

    field: ValueFacts
    steps: int
    episodes: int


def _majority(votes: Iterable[tuple[_T, int]]) -> _T:
    """The first wins a tie."""
    counts: Counter[_T] = Counter()
    for choice, weight in votes:
        counts[choice] += weight
    return counts.most_common(1)[0][0]


def settle(episodes: Mapping[Shapes, int], earlier: Rules, options: Options, notes: Notes) -> Rules:
    """`earlier` is what the store has already. It can gain per-episode values, but no step column."""
    total, seen = sum(episodes.values()), defaultdict[str, list[_Seen]](list)
    for shapes, count in episodes.items():
        for key, field in shapes.items:
            seen[key].append(_Seen(field, shapes.length, count))
    for key, own in list(seen.items()):
        if all(each.field.simpler for each in own) and (key not in earlier or earlier[key].kind != COLUMN):
            seen[key] = [each._replace(field=each.field.simpler) for each in own]
            if all(each.field.fault for each in seen[key]):
                del seen[key]
                notes.names.add(key)
    usual = [key for key in seen if 2 * sum(each.episodes for each in seen[key]) >= total]
    roles = find_roles([key for key in usual if _may_have_a_role(key, seen[key], options)], options.rename)
    rules = {key: _widened(rule, seen.get(key, [])) for key, rule in earlier.items()}
    dropped = _dropped({key: roles.get(key) for key in (*seen, *notes.names)}, options)
    for key in (key for key in seen if key not in earlier):
        faults = [each.field.fault for each in seen[key] if each.field.fault]
        if key in dropped or DROPPED in faults:
            notes.leave_out(repr(key), DROPPED.reason)
            rules[key] = Rule(NOTHING, role=roles.get(key))
        elif len(faults) == len(seen[key]) and not any(fault.is_data for fault in faults):
            # It gets no rule, so that a later run notices if it holds data then.
            if faults[0] != EMPTY:
                notes.leave_out(repr(key), faults[0].reason)
        else:
            rule = _rule(key, roles.get(key), seen[key], total, options, notes)
            if rule.kind != COLUMN or (not earlier and (key in usual or rule.may_lack)):
                rules[key] = rule
    if not earlier:
        rules = _with_final_rows(rules, episodes, options)
    keeps_names = all(shapes.keeps_names for shapes in episodes)
    return _named(rules, set(earlier), keeps_names, options, notes)


def _dropped(roles: Mapping[str, str | None], options: Options) -> set[str]:
    """The source's own names come first, since its `reward` may be dropped so that `rename` can give another that."""
    own_roles = {key: role for key, role in roles.items() if role == usual_role(head_of(key))}
    dropped: set[str] = set()
    for name in options.drop:
        own = {key for key in roles if is_named([name], key, own_roles.get(key))}
        dropped |= own or {key for key, role in roles.items() if options.naming([name], key, role)}
    return dropped


def _may_have_a_role(key: str, seen: list[_Seen], options: Options) -> bool:
    field = seen[0].field
    has_rows = any(each.field.shape or each.field.fault for each in seen)
    return has_rows and key not in options.per_episode and fits_its_name(key, field.shape[1:])


def _rule(key: str, role: str | None, seen: list[_Seen], total: int, options: Options, notes: Notes) -> Rule:
    sound, has_empty = [each for each in seen if not each.field.fault], any(each.field.fault == EMPTY for each in seen)
    if not sound:
        return Rule(VALUE, dtype=TEXT)  # `fitted` then refuses each episode that has it
    if _is_per_episode(key, role, sound, options):
        shapes = {each.field.shape for each in sound}
        dtype = common_dtype({each.field.dtype for each in sound}, ())
        if len(shapes) > 1 or dtype is None or (dtype == TEXT and shapes != {()}):
            return Rule(VALUE, dtype=TEXT, as_json=True)
        return Rule(VALUE, dtype=dtype, shape=shapes.pop())
    sound = [each for each in sound if each.field.shape] or sound
    shape = _row_shape(sound, role)
    sound = [each for each in sound if _has_rows_of(shape, each.field)]
    dtypes = {each.field.dtype for each in sound}
    is_everywhere = sum(each.episodes for each in seen) == total and not has_empty
    is_optional = head_of(key) in _INFOS or has_empty or all(each.field.is_optional for each in sound)
    may_lack = not is_everywhere and is_optional and role not in CORE
    if may_lack and TEXT not in dtypes and None not in shape:
        dtypes = {np.result_type("float32", *dtypes).name}
    dtype = common_dtype(dtypes, shape) or _majority((each.field.dtype, each.episodes) for each in sound)
    if len(dtypes) > 1 and common_dtype(dtypes, shape):
        notes.guess(f"{key!r} is {' or '.join(sorted(dtypes))} by episode, and is stored as {dtype}, which holds all")
    histories = [(each.field.history, each.episodes) for each in sound]
    history = min(histories)[0] if options.trim else _majority(histories)
    return Rule(COLUMN, role=role, dtype=dtype, shape=shape, history=history, may_lack=may_lack)


def _row_shape(seen: list[_Seen], role: str | None) -> tuple[Any, ...]:
    """Rows have changing length if they do in any episode, or if each episode has its own number of vectors."""
    if ragged := [(each.field.shape[1:], each.episodes) for each in seen if None in each.field.shape]:
        is_rare = 2 * sum(count for _, count in ragged) < sum(each.episodes for each in seen)
        if not (is_rare and role and _majority(ragged) == (None,)):  # a state vector that changes its length is damaged
            return _majority(ragged)
    usual = _majority((each.field.shape[1:], each.episodes) for each in seen)
    agreeing = sum(each.episodes for each in seen if each.field.shape[1:] == usual)
    is_usual = 2 * agreeing > sum(each.episodes for each in seen)
    if usual and len({each.field.shape[1:] for each in seen}) > 1 and all(each.field.is_optional for each in seen):
        return (None, *usual[1:])  # an event lists what there is to tell
    if is_usual or len(usual) < 2 or role == "action" or pictures.is_picture(DTYPES[seen[0].field.dtype], usual):
        return usual
    return (None, *usual[1:]) if all(each.field.shape[2:] == usual[1:] for each in seen) else usual


def _has_rows_of(shape: tuple[Any, ...], field: ValueFacts) -> bool:
    own = field.shape[1:]
    return own == shape or (None in shape and len(own) == len(shape) and own[1:] == shape[1:])


def _is_per_episode(key: str, role: str | None, seen: list[_Seen], options: Options) -> bool:
    if options.naming(options.per_episode, key, role):
        return True
    if _majority((each.field.is_value or not each.field.shape, each.episodes) for each in seen):
        return True
    field, lengths = seen[0].field, {each.steps for each in seen}
    if field.is_frames or any(None in each.field.shape for each in seen) or (role is not None and "/" not in key):
        return False
    if len({each.field.shape for each in seen}) > 1:
        # Its size changes, but is always small and never that of the episode: a list of goals, say.
        return all(each.field.shape[:1] <= (16,) and 4 * math.prod(each.field.shape[:1]) < each.steps for each in seen)
    if len(lengths) > 1:  # its shape stays while the episodes' lengths change
        return True
    return not is_near(field.shape[0], lengths.pop()) and not may_be_a_stream(DTYPES[field.dtype], field.shape)


def _with_final_rows(rules: Rules, episodes: Mapping[Shapes, int], options: Options) -> Rules:
    first = next(iter(episodes))
    keys = [
        key for key, rule in rules.items() if rule.kind == COLUMN and (first.is_exact or not follows_action(rule.role))
    ]
    counts = [(_counts(rules, shapes), number) for shapes, number in episodes.items()]
    final = columns_with_final_row(counts, keys, options)
    # Recorders drop and repeat frames, so one spare frame in one video shows nothing by itself.
    videos = {key for key, field in first.items if field.encoding == "video"}
    if final <= videos and sum(episodes.values()) == 1 and not first.is_exact:
        return rules
    return rules | {key: replace(rules[key], final=True) for key in final}


def _widened(rule: Rule, seen: list[_Seen]) -> Rule:
    """A store lets a per-episode integer become a float, as when a return of 0 is followed by one of 0.5."""
    can_widen = rule.kind == VALUE and rule.dtype == "int64" and not rule.cast
    return replace(rule, dtype="float64") if can_widen and any(each.field.dtype == "float64" for each in seen) else rule


def _named(rules: Rules, settled: set[str], keeps_names: bool, options: Options, notes: Notes) -> Rules:
    """Gives the new rules their names in the store, and the dtypes that the user asked for."""
    taken = {rules[key].name: key for key in settled if rules[key].kind != NOTHING}
    new = [key for key, rule in rules.items() if key not in settled and rule.kind != NOTHING]
    named, changes = dict(rules), dict[str, None]()
    for key in sorted(new, key=lambda key: rules[key].kind != COLUMN):  # a column wins a name from a value
        rule = rules[key]
        usual = with_head(key, rule.role) if rule.role else key
        chosen = options.renamed(key) or options.renamed(usual)
        if None in rule.shape and (sampled := key.removeprefix(f"{ALL}/")) != key and sampled in rules:
            chosen = chosen or f"{ALL}/{named[sampled].name or sampled}"
        name = chosen or writable(key if keeps_names else usual)
        while name in taken or (rule.kind == VALUE and name in RESERVED_VALUES):
            if chosen or (name in taken and options.renamed(taken[name])):
                holder = f"{taken[name]!r} has" if name in taken else "the store uses"
                raise ArgumentError(f"`rename` leaves {key!r} with the name {name!r}, which {holder} too.")
            name = f"source_{name}"
        if name != key and not chosen:
            changes[f"{head_of(key)!r} is stored as {head_of(name)!r}"] = None
        asked = options.naming(options.dtypes, key, rule.role) or options.naming(options.dtypes, name)
        if asked and rule.dtype == TEXT and asked in (key, name):
            raise CastError(f"{key!r} holds text, so it cannot be cast to {options.dtypes[asked]}.")
        if asked and rule.dtype != TEXT:
            rule = replace(rule, dtype=options.dtypes[asked], cast=True)
        taken[name], named[key] = key, replace(rule, name=name)
    if changes:
        notes.guess(some(list(changes), 8))
    return named


def check_option_names(options: Options, rules: Rules, others: Iterable[str]) -> None:
    """`others` are what options may name besides the keys of `rules`."""
    usual = [with_head(key, rule.role) for key, rule in rules.items() if rule.role]
    known = [*rules, *(rule.name for rule in rules.values() if rule.name), *usual, *others]
    for option_name in ("rename", "drop", "dtypes", "per_episode", "bgr", "codec", "resize", "sample"):
        names = getattr(options, option_name) or ()
        every = [EVERY_COLUMN] if option_name in ("bgr", "codec", "resize") else []
        for name in () if isinstance(names, str) else names:
            if isinstance(name, str) and not any(under(key, name) for key in (*every, *known)):
                error = unknown_column(name, dict.fromkeys(known))
                raise type(error)(f"`{option_name}` does not fit the source. {error}")


# Holding one episode to the rules.


def _counts(rules: Rules, shapes: Shapes) -> Counts:
    columns = [(key, field) for key, field in shapes.items if key in rules and rules[key].kind == COLUMN]
    return Counts(shapes.length, {key: field.shape[0] for key, field in columns if field.shape})


def _is_simplified(key: str, field: ValueFacts, rules: Rules) -> bool:
    return field.simpler is not None and (key not in rules or rules[key].kind != COLUMN)


def fitted(rules: Rules, shapes: Shapes, options: Options) -> Aligned:
    """The rows to store of such an episode. Raises a `SourceError` that says why, if it does not fit the rules."""
    fields = {key: field.simpler if _is_simplified(key, field, rules) else field for key, field in shapes.items}
    _check_streams(fields, rules)
    for key, field in fields.items():
        if key not in rules and field.fault and not field.fault.is_data:
            continue
        if key not in rules:
            raise SourceError(f"it has {key!r}, which the other episodes lack. {_or_drop(key, 'Use')}")
        if rules[key].kind != NOTHING:
            _check_field(key, field, rules[key], options)
    for key, rule in rules.items():
        if rule.kind == COLUMN and not rule.may_lack and (key not in fields or fields[key].fault):
            raise SourceError(f"it lacks {key!r}, which the other episodes have. {_or_drop(key, 'Use')}")
    try:
        return align(_counts(rules, shapes), [key for key, rule in rules.items() if rule.final], options)
    except UnequalCountsError as error:
        key, text = error.key, str(error)
        if rules[key].role is None and not fields[key].is_frames:
            text += f" If it is one value for the episode, use {option('per_episode', key)}."
        group = {field.shape[:1] for name, field in fields.items() if head_of(name) == head_of(key)}
        is_odd_group = len(group) == 1 and rules[key].role is None  # such as all columns of one sensor's log
        raise SourceError(f"{text} {_or_drop(head_of(key) if is_odd_group else key, 'Or use')}") from None


def _check_streams(fields: Mapping[str, ValueFacts], rules: Rules) -> None:
    """Each has an age. Its columns would each be refused too, and one at a time."""
    ours = {key for key, field in fields.items() if head_of(key) == AGE != key and not field.fault}
    theirs = {key for key, rule in rules.items() if head_of(key) == AGE != key}
    if TIME not in fields:
        return
    if ours and not theirs and TIME not in rules:
        raise SourceError(
            "the times of its streams disagree, and those of the other episodes do not. To put all of them on one "
            f"clock, in a new store, name a stream or a rate, as in {option('clock', 30)}."
        )
    lacking = [key for key in theirs - fields.keys() if rules[key].kind == COLUMN and not rules[key].may_lack]
    for key in sorted(ours - theirs) + sorted(lacking):
        name = key.removeprefix(f"{AGE}/")
        ours_do, theirs_do = ("has", "lack") if key in ours else ("lacks", "have")
        raise SourceError(
            f"it {ours_do} the stream {name!r}, which the other episodes {theirs_do}. {_or_drop(name, 'Use')}"
        )


def _or_drop(key: str, lead: str) -> str:
    return f"{lead} {option('drop', key)} to leave it out of all episodes."


def _check_field(key: str, field: ValueFacts, rule: Rule, options: Options) -> None:
    if field.fault and field.fault.is_data:
        raise UnsettledError(f"{key!r} cannot be stored: {field.fault.reason}. {_or_drop(key, 'Use')}")
    if field.fault or rule.as_json:
        return
    shape = field.shape if rule.kind == VALUE else field.shape[1:]
    has_rows = bool(field.shape) and not field.is_value and _has_rows_of(rule.shape, field)
    if not (shape == rule.shape if rule.kind == VALUE else has_rows):
        usual = f"rows of {rule.shape}" if rule.kind == COLUMN else rule.shape
        text = f"the shape changes: {key!r} is {field.shape} here, and the other episodes have {usual}."
        wanted = rule.column
        if len(shape) == len(wanted.shape) and pictures.is_resized_unasked(key, wanted.dtype, wanted.shape):
            height, width = wanted.shape[1:] if pictures.has_channels_first(wanted.shape) else wanted.shape[:2]
            text += f" Use --resize {height}x{width} (resize=({height}, {width})) to give all frames one size."
        raise SourceError(f"{text} {_or_drop(key, 'Use')}")
    may_become_float = rule.may_lack and not field.dtype.startswith("float")
    is_cast = (rule.cast or may_become_float) and TEXT not in (field.dtype, rule.dtype)
    if not is_cast and common_dtype({field.dtype, rule.dtype}, rule.shape) != rule.dtype:
        text = f"the dtype changes: {key!r} is {field.dtype} here, and {rule.dtype} in the other episodes."
        if TEXT not in (field.dtype, rule.dtype):
            text += f" To cast all to one in a new store, use --dtypes {key}={np.result_type(field.dtype, rule.dtype)}."
        raise SourceError(f"{text} {_or_drop(key, 'Use')}")
    if rule.kind == COLUMN and (field.history < rule.history or (field.history > rule.history and not options.trim)):
        raise SourceError(
            f"{key!r} has {field.history} frames before its first row, and {rule.history} in the other episodes. "
            f"Use {option('trim')} to keep the fewest."
        )
