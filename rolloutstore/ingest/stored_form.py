"""Makes the store's episodes of the source's: with the columns, names, dtypes and rows that the rules give."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import EVERY_COLUMN
from rolloutstore.errors import SourceError
from rolloutstore.format.casting import checked_cast
from rolloutstore.format.codec_choice import CodecChoice
from rolloutstore.format.schema import DTYPES, Column
from rolloutstore.ingest.columns import COLUMN, VALUE, Rule, Rules, fitted
from rolloutstore.ingest.journal import episode_name
from rolloutstore.ingest.names import under
from rolloutstore.ingest.options import is_named
from rolloutstore.ingest.protocol import EMPTY, Attribute, Part, SourceEpisode
from rolloutstore.ingest.rows import ARRAYS, Array, LazyRows, as_ragged, blank_rows, mapped, span, whole
from rolloutstore.ingest.source import Source
from rolloutstore.ingest.survey import TEXT, shapes_of
from rolloutstore.writing.new_segment import EpisodeData


@dataclass(frozen=True)
class StoredForm:
    """Writing, forecasting and verifying all go by it. It pickles small, to travel to the workers."""

    source: Source
    rules: Rules
    prefix: str  # of each episode's `source`

    @property
    def columns(self) -> dict[str, Column]:
        return {rule.name: rule.column for rule in self.rules.values() if rule.kind == COLUMN}

    @property
    def codecs(self) -> str | dict[str, str]:
        """The option `codec`, with the source's names turned into the store's."""
        if isinstance(given := self.source.options.codec, str):
            return given
        columns, chosen = {key: rule for key, rule in self.rules.items() if rule.kind == COLUMN}, {}
        for name, codec in sorted(given.items(), key=lambda pair: len(pair[0])):
            if name == EVERY_COLUMN or any(under(rule.name, name) for rule in columns.values()):
                chosen[name] = codec
            else:
                chosen |= {rule.name: codec for key, rule in columns.items() if is_named([name], key, rule.role)}
        return chosen

    @property
    def lossy_columns(self) -> dict[str, str]:
        return CodecChoice(self.codecs).lossy_columns(self.columns)

    def of(self, part: Part, episode: SourceEpisode) -> EpisodeData:
        place = self.source.place(part.name, episode.label)
        try:
            aligned = fitted(self.rules, shapes_of(episode), self.source.options)
        except SourceError as error:
            raise SourceError(f"{place}: {error}") from None
        columns, history, meta = {}, {}, {}
        for key, rule in self.rules.items():
            value = episode.values.get(key, EMPTY)
            value = episode.simpler.get(key, value) if rule.kind == VALUE else value
            array = value.value if isinstance(value, Attribute) else value
            cast = partial(_cast, rule=rule, what=f"{place}: {key!r}")
            if rule.kind == VALUE and isinstance(array, ARRAYS) and 0 not in array.shape:
                meta[rule.name] = _as_text(whole(array)) if rule.dtype == TEXT else cast(whole(array))
            elif rule.kind == COLUMN and key in aligned.rows:
                rows = aligned.rows[key]
                columns[rule.name] = _as_stored(span(array, rows.start, rows.stop), rule, cast)
                if rule.history:
                    before = episode.history[key]
                    history[rule.name] = _as_stored(span(before, len(before) - rule.history, len(before)), rule, cast)
            elif rule.kind == COLUMN:
                columns[rule.name] = _as_stored(blank_rows(aligned.steps + rule.final, rule.column), rule, cast)
        return EpisodeData(aligned.steps, columns, history, meta, episode_name(self.prefix, part.name, episode.label))


def _as_stored(rows: Array, rule: Rule, cast: Callable[[NDArray[Any]], NDArray[Any]]) -> Array:
    if not rule.column.is_ragged:
        return rows if rows.dtype == DTYPES[rule.dtype] else mapped(rows, cast)
    own = as_ragged(rows)
    return LazyRows((len(own), *rule.shape), rule.dtype, lambda a, b: np.fromiter(map(cast, own[a:b]), object, b - a))


def _as_text(array: NDArray[Any]) -> str:
    is_plain_text = array.dtype.hasobject and not array.ndim
    return (
        str(array.item())
        if is_plain_text
        else json.dumps(array.tolist(), default=np.ndarray.tolist, ensure_ascii=False)
    )


def _cast(rows: NDArray[Any], rule: Rule, what: str) -> NDArray[Any]:
    if rule.dtype == TEXT:
        return rows
    result = checked_cast(rows, rule.dtype, what)
    if not rule.cast and rows.dtype.kind in "iu" and result.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            if (result.astype(rows.dtype) != rows).any():
                raise SourceError(f"{what} has integers that {rule.dtype}, its dtype in other episodes, would round.")
    return result
