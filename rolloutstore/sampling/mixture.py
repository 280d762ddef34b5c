"""What a Loader reads: the windows of one or several stores. `Windows` is a mixture of one."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.arguments import number_between
from rolloutstore.errors import ArgumentError
from rolloutstore.format.schema import belongs_to_the_action
from rolloutstore.indices import Floats, Indices
from rolloutstore.kernel.draw import locate
from rolloutstore.messages import warn
from rolloutstore.sampling.fields.framing import unchanged_draw
from rolloutstore.sampling.fields.ragged import RaggedReader
from rolloutstore.sampling.fields.reader import BOOL, INT64, Arrays, Noise, Outputs
from rolloutstore.sampling.fields.row_format import Scattered
from rolloutstore.sampling.source import WindowSource
from rolloutstore.store.lazy_reader import Fetch

WINDOW_BITS = 44  # window i of source s has the number `s << WINDOW_BITS | i`
_WINDOW_MASK = (1 << WINDOW_BITS) - 1


class Mixture:
    """With `names` it is a Mix, whose batches say each row's source. Shares default to the sources' sizes.

    A Mix is endless, unless it `is_once`. Then its windows have positions, one source after another.
    """

    def __init__(
        self,
        sources: Sequence[WindowSource],
        names: Sequence[str] = (),
        given_shares: Floats | None = None,
        *,
        is_once: bool = False,
    ) -> None:
        self.is_once, self.is_endless = is_once, bool(names) and not is_once
        self.sources, self.names, self.given_shares, self.is_mix = list(sources), list(names), given_shares, bool(names)
        self.sizes = np.array([len(source) for source in sources])
        self.shares: Floats = self.sizes / self.sizes.sum() if given_shares is None else given_shares
        self.geometry = sources[0].geometry
        self.needs_whole_batch = any(source.needs_whole_batch for source in sources)
        self.group_scale = min(3, -(-len(sources) // 2))  # each source costs a call for each group of batches
        self.has_warned = False  # of episodes that a refresh passed over
        # The fields whose rows of changing length are padded once their batch is known.
        self.padded_late = {reader.name: reader for source in sources for reader in padded_to_the_longest(source)}
        if self.is_mix:
            self._check_shapes()
            self._check_alignments()
        fields = dict.fromkeys(name for source in sources for name in source.fields)
        present = {name: np.array([name in source.fields for source in sources]) for name in fields}
        self._present = {f"_present/{name}": flags for name, flags in present.items() if not flags.all()}
        outputs = self._read_outputs(self.geometry.span if self.geometry.length else -1)
        if self.is_mix and (taken := outputs.keys() & {"_source", *self._present}):
            raise ArgumentError(f"Two arrays of a batch would be named {min(taken)!r}. Give that field another name.")
        own = [source.outputs(1) for source in sources]
        self._stand_ins = [
            {name: self._stand_in(source, name, outputs) for name in outputs if name not in served}
            for source, served in zip(sources, own, strict=True)
        ]
        scatters = [{name for reader in source.readers for name in reader.scatters} for source in sources]
        self._scattered = {n for n in outputs if all(n in s or n not in o for s, o in zip(scatters, own, strict=True))}

    def __len__(self) -> int:
        return int(self.sizes.sum())

    def at(self, positions: Indices) -> Indices:
        """The numbers of the windows at these positions."""
        if len(self.sources) == 1:
            return positions
        firsts = np.cumsum(self.sizes) - self.sizes
        sources = locate(firsts, positions)
        numbers: Indices = positions - firsts[sources] | sources << WINDOW_BITS
        return numbers

    def refreshed(self) -> "Mixture":
        """Over the latest state of each store. Itself, if none has changed."""
        sources = [source.refreshed() for source in self.sources]
        if sources == self.sources:
            return self
        mixture = Mixture(sources, self.names, self.given_shares, is_once=self.is_once)
        missing = next(filter(None, (source.coverage.missing_column() for source in sources)), None)
        if missing and not self.has_warned:
            warn(missing)
        mixture.has_warned = self.has_warned or bool(missing)
        return mixture

    def read(self, indices: Indices, noise: Noise) -> dict[str, NDArray[Any]]:
        """One batch, outside a Loader."""
        span = self.span(indices)
        batch = {name: np.empty((len(indices), *shape), dtype) for name, (shape, dtype) in self.outputs(span).items()}
        if len(indices):
            self.start_fetching(indices, noise)
            self.fill(indices, span, batch, noise)
        return batch | {name: reader.pad_batch(batch[name]) for name, reader in self.padded_late.items()}

    def _check_shapes(self) -> None:
        first: dict[str, tuple[str, Any]] = {}
        for source, windows in zip(self.names, self.sources, strict=True):
            geometry = windows.geometry
            outputs = windows.outputs(geometry.span if geometry.length else -1)  # -1 is any length
            facts = {name: getattr(geometry, name) for name in ("length", "burn_in", "lookahead", "join")}
            facts |= {repr(name): f"{dtype}{list(shape)}" for name, (shape, dtype) in outputs.items()}
            facts |= {
                f"each item of {r.name!r}": f"{r.served_item}, filled with {r.fill_value}"
                for r in padded_to_the_longest(windows)
            }
            for what, value in facts.items():
                other, expected = first.setdefault(what, (source, value))
                if value != expected:
                    raise ArgumentError(
                        f"In the Mix, {what} is {expected} in {other!r} and {value} in {source!r}. Make them alike, "
                        "as with Field's dtype=, resize= and pad_to=, or give the fields different names."
                    )

    def _check_alignments(self) -> None:
        """Row t's action follows its observation in one kind of store, and led to it in the other."""
        named = dict(zip(self.names, self.sources, strict=True))
        by_alignment = {
            kind: [name for name, windows in named.items() if windows.store.alignment == kind]
            for kind in ("obs_first", "action_first")
        }
        for early, late in product(*by_alignment.values()):
            if not _are_aligned(named[early], named[late]):
                raise ArgumentError(
                    f"In the Mix, {early!r} is obs_first and {late!r} is action_first, so their rows pair observations "
                    f"with different actions. In {late!r}, read actions, rewards and end flags one step on, as in "
                    "Field('action', offset=1)."
                )

    def _stand_in(self, windows: WindowSource, name: str, outputs: Outputs) -> Any:
        """The value of an array in the rows of a source that does not serve it. None stands for its `_mask`."""
        kind, _, field = name.partition("/")
        if kind == "_width" and field in windows.fields:
            return outputs[field][0][-1]
        if kind == "_mask" and field in windows.fields:
            return None if windows.geometry.padded and outputs[name] == outputs["_mask"] else True
        if kind in ("_crop", "_jitter") and field in windows.fields:
            return unchanged_draw(kind, windows.store, windows.fields[field])
        if outputs[name][1].hasobject:
            return ""
        fills = [getattr(other.fields[name], "fill", 0) for other in self.sources if name in other.fields]
        fills = [0 if fill == "edge" else fill for fill in fills]
        if len(np.unique(fills)) > 1:
            raise ArgumentError(f"A source lacks {name!r}, and the others disagree on its fill: {fills}. Use one.")
        return fills[0] if fills else 0

    def _read_outputs(self, span: int) -> Outputs:
        return {name: output for windows in self.sources for name, output in windows.outputs(span).items()}

    def outputs(self, span: int) -> Outputs:
        """The shape after the batch axis, and the dtype, of each array of a batch."""
        marks: Outputs = {"_source": ((), INT64), **dict.fromkeys(self._present, ((), BOOL))} if self.is_mix else {}
        return {**self._read_outputs(span), **marks}

    def choose(self, fractions: NDArray[np.float64]) -> Indices:
        """A source for each number in [0, 1)."""
        edges = np.cumsum(self.shares)
        return locate(
            (np.append(0, edges[:-1]) / edges[-1] * 2**53).astype(np.int64), (fractions * 2**53).astype(np.int64)
        )

    def by_source(self, sources: Indices) -> tuple[Indices, list[tuple[int, slice]]]:
        """The rows sorted by source, and which of those each source has, if any."""
        order = np.argsort(sources.astype(np.min_scalar_type(len(self.sources))), kind="stable")
        bounds = [0, *np.cumsum(np.bincount(sources)).tolist()]
        return order, [(source, slice(a, b)) for source, (a, b) in enumerate(pairwise(bounds)) if a < b]

    def span(self, indices: Indices) -> int:
        if self.geometry.length or not len(indices):
            return self.geometry.span
        order, parts = self.by_source(indices >> WINDOW_BITS)
        return max(self.sources[s].span(indices[order[part]] & _WINDOW_MASK) for s, part in parts)

    def start_fetching(self, indices: Indices, noise: Noise) -> list[Fetch]:
        if not any(source.lazy_readers for source in self.sources):
            return []
        order, parts = self.by_source(indices >> WINDOW_BITS)
        fetches = []
        for source, part in parts:
            own = indices[order[part]] & _WINDOW_MASK
            fetches += self.sources[source].start_fetching(own, noise.of_rows(order[part], len(order)))
        return fetches

    def fill(self, indices: Indices, span: int, out: Arrays, noise: Noise) -> None:
        """Each source is read once. Large rows go straight to their place, and the rest are sorted back at the end."""
        if len(self.sources) == 1 and not self.is_mix:
            self.sources[0].fill(indices, span, out, noise)
            return
        sources = np.right_shift(indices, WINDOW_BITS, out=out.get("_source"))
        for name, flags in self._present.items():
            out[name][...] = flags.take(sources)
        order, parts = self.by_source(sources)
        indices = indices.take(order) & _WINDOW_MASK
        done = {"_source", *self._present, *self._scattered}
        staged = {name: np.empty_like(array) for name, array in out.items() if name not in done}
        for source, part in parts:
            rows = order[part]
            own: dict[str, Any] = {name: array[part] for name, array in staged.items()}
            own |= {name: Scattered(out[name], rows) for name in self._scattered}
            self.sources[source].fill(indices[part], span, own, noise.of_rows(rows, len(order)))
            for name, value in self._stand_ins[source].items():
                own[name][...] = own["_mask"] if value is None else value
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        for name, array in staged.items():
            array.take(back, 0, out[name], "clip")  # only this mode writes without a buffer


def padded_to_the_longest(source: WindowSource) -> list[RaggedReader]:
    return [reader for reader in source.readers if isinstance(reader, RaggedReader) and reader.served_item]


def _are_aligned(obs_first: WindowSource, action_first: WindowSource) -> bool:
    """Whether the fields of the action are read one step later than the others, in the second store."""
    shifts = {}
    for name in obs_first.fields.keys() & action_first.fields.keys():
        early, late = obs_first.fields[name], action_first.fields[name]
        if (column := getattr(late, "column", "")) in action_first.store.schema:
            shifts[name, column] = (getattr(late, "offset", 0) or 0) - (getattr(early, "offset", 0) or 0)
    if not any(map(belongs_to_the_action, action_first.store.schema)):  # the names do not tell which is which
        return len(shifts) < 2 or len(set(shifts.values())) > 1
    of_actions = {shift for (_, column), shift in shifts.items() if belongs_to_the_action(column)}
    others = [shift for (_, column), shift in shifts.items() if not belongs_to_the_action(column)]
    return of_actions <= {min(others) + 1} if others else len(of_actions) < 2


def shares_of(weights: Mapping[str, float], names: list[str]) -> Any:
    if not isinstance(weights, Mapping) or weights.keys() != set(names):
        raise ArgumentError(f"weights must be a dict with a number for each of {names}, not {weights!r:.200}.")
    numbers = np.array([number_between(f"The weight of {name!r}", weights[name], 0, 1e300) for name in names])
    if not numbers.any():
        raise ArgumentError("Every weight is 0, so nothing can be drawn. Give a source a positive one.")
    return numbers / math.fsum(numbers)
