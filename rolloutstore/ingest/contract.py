"""What the store makes of each key of a source, and one episode turned into that."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import EVERY_COLUMN
from rolloutstore.errors import SourceError
from rolloutstore.format.casting import checked_cast
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.ingest.names import CORE, FLAGS, must_equal_steps, under
from rolloutstore.ingest.options import is_named
from rolloutstore.ingest.protocol import Attribute, SourceEpisode, Unstorable
from rolloutstore.ingest.rows import is_near, mapped, span, whole
from rolloutstore.ingest.survey import TEXT, Field, Signature, signature_of
from rolloutstore.writing.new_segment import EpisodeData

COLUMN, VALUE, NOTHING = "column", "value", "nothing"


@dataclass(frozen=True)
class Rule:
    kind: str
    name: str = ""
    role: str | None = None
    dtype: str = ""
    shape: tuple[int, ...] = ()  # of a row, or of a whole per-episode value
    cast: bool = False  # the user chose the dtype, so floats may round
    final: bool = False
    history: int = 0
    plans: tuple[int, ...] = ()  # row counts of actions that were drawn in advance and never cut

    @property
    def column(self) -> Column:
        return Column(DTYPES[self.dtype], self.shape, self.history, self.final)


@dataclass(frozen=True)
class Contract:
    rules: dict[str, Rule] = field(default_factory=dict)
    trim: bool | str = False

    def misfit(self, signature: Signature) -> str | None:
        """Why such an episode cannot be stored."""
        fields = {found.key: found for found in signature.fields}
        for key, rule in self.rules.items():
            if rule.kind == COLUMN and key not in fields:
                return f"it lacks {key!r}, which the other episodes have.{_or_drop(rule, ' Use')}"
        for key, found in fields.items():
            if key not in self.rules:
                return f"it has {key!r}, which the other episodes lack. Use `drop` to leave that out."
            if self.rules[key].kind != NOTHING and (cause := self._misfit(found, signature)):
                return cause
        return None

    def _misfit(self, found: Field, signature: Signature) -> str | None:
        key, rule = found.key, self.rules[found.key]
        if found.fault:
            is_loss = rule.kind == COLUMN or found.is_unreadable
            advice = " Use `drop` to go on without it."
            if rule.name in CORE and not found.is_unreadable:
                advice = " If its items are episodes, set `boundaries` to 'stacked'. Else pad them, with `read`."
            return f"{key!r} cannot be stored: {found.fault}.{advice}" if is_loss else None
        shape = found.shape if rule.kind == VALUE else found.shape[1:]
        if shape != rule.shape or (rule.kind == COLUMN and (found.described or not found.shape)):
            resize = " Use `resize` if these are frames." if len(shape) > 1 else ""
            return (
                f"the shape changes: {key!r} is {found.shape} here, and the other episodes have "
                f"{'rows of ' if rule.kind == COLUMN else ''}{rule.shape}.{resize}{_or_drop(rule, ' Use')}"
            )
        is_number = TEXT not in (found.dtype, rule.dtype)
        if not (rule.cast and is_number) and common_dtype({found.dtype, rule.dtype}, shape) != rule.dtype:
            return (
                f"the dtype changes: {key!r} is {found.dtype} here and {rule.dtype} in the other episodes. "
                "Use `dtypes` to cast all to one, in a new store."
            )
        if rule.kind == VALUE:
            return None
        if found.history != rule.history and not (self.trim and found.history > rule.history):
            return (
                f"{key!r} has {found.history} frames before its first row, and {rule.history} in the other "
                "episodes. Use `trim` to keep the fewest."
            )
        rows, wanted = found.shape[0], signature.length + rule.final
        if rows == wanted or (rows > wanted and (self.trim or self.is_plan(found, signature))):
            return None
        counts = ", ".join(
            f"{other.key!r} has {other.shape[0]:,}"
            for other in signature.fields
            if other.shape and (other is found or self.rules.get(other.key, rule).role in CORE)
        )
        text = f"the lengths disagree: {key!r} has {rows:,} rows, and the episode has {signature.length:,} steps"
        text += f" ({counts})."
        if rows - signature.length in (0, 1) and not must_equal_steps(rule.role):
            text += f" Most episodes have {'a' if rule.final else 'no'} final row of {key!r}."
        if rule.role is None:
            text += " Use `per_episode` if it is one value for the episode."
        return f"{text} {trim_advice(rows, signature.length)}{_or_drop(rule, ' Or use')}"

    def is_plan(self, found: Field, signature: Signature) -> bool:
        """Actions may outlast an episode whose observations, rewards and end flags all agree."""
        if not found.shape or found.shape[0] not in self.rules[found.key].plans or found.shape[0] <= signature.length:
            return False
        roles = {
            self.rules[f.key].role
            for f in signature.fields
            if f.shape[:1] == (signature.length,) and f.key in self.rules
        }
        return {"obs", "reward"} <= roles and not roles.isdisjoint(FLAGS)

    def described(self, kind: str) -> dict[str, str]:
        return {rule.name: str(rule.column) for rule in self.rules.values() if rule.kind == kind}

    def columns(self) -> dict[str, Column]:
        """The store's step columns."""
        return {rule.name: rule.column for rule in self.rules.values() if rule.kind == COLUMN}

    def codecs(self, asked: str | dict[str, str]) -> str | dict[str, str]:
        """`codec`, with the source's names turned into the store's."""
        if isinstance(asked, str):
            return asked
        columns, chosen = {key: rule for key, rule in self.rules.items() if rule.kind == COLUMN}, {}
        for name, codec in sorted(asked.items(), key=lambda pair: len(pair[0])):
            if name == EVERY_COLUMN or any(under(rule.name, name) for rule in columns.values()):
                chosen[name] = codec
            else:
                chosen |= {rule.name: codec for key, rule in columns.items() if is_named([name], key, rule.role)}
        return chosen

    def raw_bytes(self, length: int) -> int:
        return sum(
            (length + rule.final + rule.history if rule.kind == COLUMN else 1)
            * math.prod(rule.shape)
            * DTYPES.get(rule.dtype, DTYPES[TEXT]).itemsize
            for rule in self.rules.values()
            if rule.kind != NOTHING
        )

    def apply(self, episode: SourceEpisode, source: str, where: str) -> EpisodeData:
        """`where` names the episode in errors."""
        if cause := self.misfit(signature_of(episode)):
            raise SourceError(f"{where}: {cause}")
        columns, history, meta = {}, {}, {}
        for key, rule in self.rules.items():
            value = episode.values.get(key)
            array = value.value if isinstance(value, Attribute) else value
            if rule.kind == NOTHING or array is None or isinstance(array, Unstorable):
                continue
            cast = partial(_cast, rule=rule, what=f"{where}: {key!r}")
            if rule.kind == VALUE:
                if array.size if isinstance(array, np.ndarray) else len(array):
                    meta[rule.name] = whole(array).item() if rule.dtype == TEXT else cast(whole(array))
                continue
            count = episode.length + rule.final
            first = len(array) - count if self.trim == "start" else 0
            rows = span(array, first, first + count)
            columns[rule.name] = rows if rows.dtype == DTYPES[rule.dtype] else mapped(rows, cast)
            if rule.history:
                before = episode.history[key]
                history[rule.name] = mapped(span(before, len(before) - rule.history, len(before)), cast)
        return EpisodeData(episode.length, columns, history, meta, source)


def trim_advice(rows: int, steps: int) -> str:
    """Trimming pairs rows by their order, which is wrong for columns of different rates or meanings."""
    if not is_near(rows, steps):
        return "They differ too much for `trim`, unless both have one rate: check `boundaries` and the columns' names."
    return "If all start together, `trim` cuts them to the shortest; if they end together, --trim-start does."


def _or_drop(rule: Rule, lead: str) -> str:
    return "" if rule.name in CORE else f"{lead} `drop` to leave it out of all episodes."


def common_dtype(dtypes: set[str], shape: tuple[int, ...]) -> str | None:
    """The dtype that holds them all, unless a mix would hide a change of scale, as between kinds of frames."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if TEXT in dtypes or (len(shape) > 1 and dtypes & {"bool", "uint8", "uint16"}):
        return None
    if "uint64" in dtypes and not any(name.startswith("float") for name in dtypes):
        return "uint64"  # NumPy would choose float64, which rounds seeds
    return str(np.result_type(*sorted(dtypes)).name)


def _cast(rows: NDArray[Any], rule: Rule, what: str) -> NDArray[Any]:
    if rule.dtype == TEXT:
        return rows
    result = checked_cast(rows, rule.dtype, what)
    if not rule.cast and rows.dtype.kind in "iu" and result.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            if (result.astype(rows.dtype) != rows).any():
                raise SourceError(f"{what} has integers that {rule.dtype}, its dtype in other episodes, would round.")
    return result
