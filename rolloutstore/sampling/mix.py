"""Windows of several stores, read as one dataset."""

import math
from collections.abc import Mapping
from itertools import pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.attrs import belongs_to_the_action
from rolloutstore.kernel.draw import locate
from rolloutstore.kernel.source import Indices
from rolloutstore.sampling.fields.reader import BOOL, INT64, Arrays, Noise, Outputs
from rolloutstore.sampling.fields.row_format import Scattered
from rolloutstore.sampling.windows import Windows
from rolloutstore.store.arguments import number_between
from rolloutstore.store.read.lazy_reader import Fetch

WINDOW_BITS = 44  # window i of source s has the number `s << WINDOW_BITS | i`
_WINDOW_MASK = (1 << WINDOW_BITS) - 1


class Mix:
    """For a Loader, which then draws each row's source by the weights, endlessly. By default they are the windows.

    `_source` is a row's position in `sources`. A field that a source lacks is `fill` there, and adds
    `_present/<name>`. Within a source the Loader's sampler applies, and starts again when it runs out.
    """

    def __init__(self, sources: Mapping[str, Windows], *, weights: Mapping[str, float] | None = None) -> None:
        if not (isinstance(sources, Mapping) and sources and all(isinstance(w, Windows) for w in sources.values())):
            raise ArgumentError(f"Mix takes a dict from names to Windows, not {sources!r:.80}.")
        self._names, self._sources = list(sources), list(sources.values())
        self._given_shares = None if weights is None else _shares_of(weights, self._names)
        self._sizes = np.array([len(windows) for windows in self._sources])
        self._shares: Any = self._sizes / self._sizes.sum() if weights is None else self._given_shares
        self._geometry = self._sources[0]._geometry
        self._needs_whole_batch = any(windows._needs_whole_batch for windows in self._sources)
        self._group_scale = min(3, -(-len(sources) // 2))  # each source costs a call for each group of batches
        self._check_shapes()
        self._check_alignments()
        fields = dict.fromkeys(name for windows in self._sources for name in windows._fields)
        present = {name: np.array([name in windows._fields for windows in self._sources]) for name in fields}
        self._present = {f"_present/{name}": flags for name, flags in present.items() if not flags.all()}
        outputs = self._read_outputs(self._geometry.span if self._geometry.length else -1)
        if taken := outputs.keys() & {"_source", *self._present}:
            raise ArgumentError(f"Two arrays of a batch would be named {min(taken)!r}. Give that field another name.")
        own = [windows._outputs(1) for windows in self._sources]
        self._stand_ins = [
            {name: self._stand_in(windows, name, outputs) for name in outputs if name not in served}
            for windows, served in zip(self._sources, own, strict=True)
        ]
        scatters = [{name for reader in windows._readers for name in reader.scatters} for windows in self._sources]
        self._scattered = {n for n in outputs if all(n in s or n not in o for s, o in zip(scatters, own, strict=True))}

    @property
    def sources(self) -> dict[str, Windows]:
        """The Windows by name, in the order that `_source` counts."""
        return dict(zip(self._names, self._sources, strict=True))

    @property
    def weights(self) -> dict[str, float]:
        """Each source's share of the rows."""
        return dict(zip(self._names, self._shares.tolist(), strict=True))

    def refresh(self) -> "Mix":
        """The same mixture over the latest state of each store."""
        sources = {name: windows.refresh() for name, windows in self.sources.items()}
        if sources == self.sources:
            return self
        mix = Mix(sources)
        if self._given_shares is not None:
            mix._shares = mix._given_shares = self._given_shares
        return mix

    def __repr__(self) -> str:
        parts = (
            f"{name!r} {share:.1%} from {len(self.sources[name]):,} windows" for name, share in self.weights.items()
        )
        return f"<Mix: {', '.join(parts)}>"

    def _check_shapes(self) -> None:
        first: dict[str, tuple[str, Any]] = {}
        for source, windows in self.sources.items():
            geometry = windows._geometry
            outputs = windows._outputs(geometry.span if geometry.length else -1)  # -1 is any length
            facts = {name: getattr(geometry, name) for name in ("length", "burn_in", "lookahead", "join")}
            facts |= {repr(name): f"{dtype}{list(shape)}" for name, (shape, dtype) in outputs.items()}
            for what, value in facts.items():
                other, expected = first.setdefault(what, (source, value))
                if value != expected:
                    raise ArgumentError(
                        f"In the Mix, {what} is {expected} in {other!r} and {value} in {source!r}. Make them alike, "
                        "as with Field's dtype= and pad_to=, or give the fields different names."
                    )

    def _check_alignments(self) -> None:
        """Row t's action follows its observation in one kind of store, and led to it in the other."""
        by_alignment = {
            kind: [name for name, windows in self.sources.items() if windows.store.alignment == kind]
            for kind in ("obs_first", "action_first")
        }
        for early, late in product(*by_alignment.values()):
            if not _are_aligned(self.sources[early], self.sources[late]):
                raise ArgumentError(
                    f"In the Mix, {early!r} is obs_first and {late!r} is action_first, so their rows pair observations "
                    f"with different actions. In {late!r}, read actions, rewards and end flags one step on, as in "
                    "Field('action', offset=1)."
                )

    def _stand_in(self, windows: Windows, name: str, outputs: Outputs) -> Any:
        """The value of an array in the rows of a source that does not serve it. None stands for its `_mask`."""
        kind, _, field = name.partition("/")
        if kind == "_width" and field in windows._fields:
            return outputs[field][0][-1]
        if kind == "_mask" and field in windows._fields:
            return None if windows._geometry.padded and outputs[name] == outputs["_mask"] else True
        if outputs[name][1].hasobject:
            return ""
        fills = [getattr(other._fields[name], "fill", 0) for other in self._sources if name in other._fields]
        fills = [0 if fill == "edge" else fill for fill in fills]
        if len(np.unique(fills)) > 1:
            raise ArgumentError(f"A source lacks {name!r}, and the others disagree on its fill: {fills}. Use one.")
        return fills[0] if fills else 0

    def _read_outputs(self, span: int) -> Outputs:
        return {name: output for windows in self._sources for name, output in windows._outputs(span).items()}

    def _outputs(self, span: int) -> Outputs:
        return {**self._read_outputs(span), "_source": ((), INT64), **dict.fromkeys(self._present, ((), BOOL))}

    def _choose(self, fractions: NDArray[np.float64]) -> Indices:
        """A source for each number in [0, 1)."""
        edges = np.cumsum(self._shares)
        return locate(
            (np.append(0, edges[:-1]) / edges[-1] * 2**53).astype(np.int64), (fractions * 2**53).astype(np.int64)
        )

    def _by_source(self, sources: Indices) -> tuple[Indices, list[tuple[int, slice]]]:
        """The rows sorted by source, and which of those each source has, if any."""
        order = np.argsort(sources.astype(np.min_scalar_type(len(self._sources))), kind="stable")
        bounds = [0, *np.cumsum(np.bincount(sources)).tolist()]
        return order, [(source, slice(a, b)) for source, (a, b) in enumerate(pairwise(bounds)) if a < b]

    def _span(self, indices: Indices) -> int:
        if self._geometry.length:
            return self._geometry.span
        order, parts = self._by_source(indices >> WINDOW_BITS)
        return max(self._sources[s]._span(indices[order[part]] & _WINDOW_MASK) for s, part in parts)

    def _start_fetching(self, indices: Indices, noise: Noise) -> list[Fetch]:
        order, parts = self._by_source(indices >> WINDOW_BITS)
        fetches = []
        for source, part in parts:
            own = indices[order[part]] & _WINDOW_MASK
            fetches += self._sources[source]._start_fetching(own, noise.of_rows(order[part], len(order)))
        return fetches

    def _fill(self, indices: Indices, span: int, out: Arrays, noise: Noise) -> None:
        """Each source is read once. Large rows go straight to their place, and the rest are sorted back at the end."""
        sources = np.right_shift(indices, WINDOW_BITS, out=out["_source"])
        for name, flags in self._present.items():
            out[name][...] = flags.take(sources)
        order, parts = self._by_source(sources)
        indices = indices.take(order) & _WINDOW_MASK
        done = {"_source", *self._present, *self._scattered}
        staged = {name: np.empty_like(array) for name, array in out.items() if name not in done}
        for source, part in parts:
            rows = order[part]
            own: dict[str, Any] = {name: array[part] for name, array in staged.items()}
            own |= {name: Scattered(out[name], rows) for name in self._scattered}
            self._sources[source]._fill(indices[part], span, own, noise.of_rows(rows, len(order)))
            for name, value in self._stand_ins[source].items():
                own[name][...] = own["_mask"] if value is None else value
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        for name, array in staged.items():
            array.take(back, 0, out[name], "clip")  # only this mode writes without a buffer


def _are_aligned(obs_first: Windows, action_first: Windows) -> bool:
    """Whether the fields of the action are read one step later than the others, in the second store."""
    shifts = {}
    for name in obs_first._fields.keys() & action_first._fields.keys():
        early, late = obs_first._fields[name], action_first._fields[name]
        if (column := getattr(late, "column", "")) in action_first.store.schema:
            shifts[name, column] = (getattr(late, "offset", 0) or 0) - (getattr(early, "offset", 0) or 0)
    if not any(map(belongs_to_the_action, action_first.store.schema)):  # the names do not tell which is which
        return len(shifts) < 2 or len(set(shifts.values())) > 1
    of_actions = {shift for (_, column), shift in shifts.items() if belongs_to_the_action(column)}
    others = [shift for (_, column), shift in shifts.items() if not belongs_to_the_action(column)]
    return of_actions <= {min(others) + 1} if others else len(of_actions) < 2


def _shares_of(weights: Mapping[str, float], names: list[str]) -> Any:
    if not isinstance(weights, Mapping) or weights.keys() != set(names):
        raise ArgumentError(f"weights must be a dict with a number for each of {names}, not {weights!r:.200}.")
    numbers = np.array([number_between(f"The weight of {name!r}", weights[name], 0, 1e300) for name in names])
    if not numbers.any():
        raise ArgumentError("Every weight is 0, so nothing can be drawn. Give a source a positive one.")
    return numbers / math.fsum(numbers)
