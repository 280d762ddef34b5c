"""What Windows asks of a field, and what the field learns about a batch."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolloutstore.format.schema import DTYPES
from rolloutstore.indices import Flags, Indices
from rolloutstore.kernel.draw import locate
from rolloutstore.sampling.placement import Geometry, RowRange
from rolloutstore.store.column_view import ColumnView, Places
from rolloutstore.store.store import ReadOnlyStore

if TYPE_CHECKING:
    from rolloutstore.sampling.fields.framing import Framing

Arrays = Mapping[str, NDArray[Any]]
Outputs = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]  # each array's shape after the batch axis, and dtype
Need = tuple[ColumnView, Indices, Indices, Indices]  # episodes, and the first and last step to be read in each
BOOL, INT64, FLOAT32 = DTYPES["bool"], DTYPES["int64"], DTYPES["float32"]


class Steps(NamedTuple):
    """A step for each row of each window. `episodes` and `lengths` broadcast against `t`."""

    episodes: Indices
    t: Indices
    lengths: Indices

    def exist(self, extra: int = 0) -> Flags:
        return (self.t >= 0) & (self.t < self.lengths + extra)


def derived_seed(seed: int, purpose: str, *counters: int) -> int:
    """64 bits that follow from the seed, and differ for each purpose and counter."""
    text = repr((seed, purpose, *counters)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


class Noise:
    """Random numbers for some windows, of which `first` came before in their epoch. `key` gives a seed a purpose."""

    def __init__(self, key: Callable[..., int], first: int = 0, place: tuple[int, ...] = ()) -> None:
        self._key, self._first, self._place = key, first, place
        self._stream: np.random.Generator | None = None
        self._drawn: dict[str, NDArray[np.float64]] = {}

    def uniform(self, purpose: str, windows: int, each: int) -> NDArray[np.float64]:
        """[windows, each] numbers in [0, 1), which do not depend on how batches are grouped or split."""
        if purpose not in self._drawn:
            bits = np.random.PCG64(self._key(purpose)).advance(self._first * each)
            self._drawn[purpose] = np.random.Generator(bits).random((windows, each))
        return self._drawn[purpose]

    def of_rows(self, rows: Indices, windows: int) -> "Noise":
        """For some of the windows."""
        return _NoiseOfRows(self, rows, windows)

    def stream(self) -> np.random.Generator:
        """One for each batch, and so only for readers with `needs_whole_batch`."""
        self._stream = self._stream or np.random.default_rng(self._key("noise", *self._place))
        return self._stream


class _NoiseOfRows(Noise):
    def __init__(self, whole: Noise, rows: Indices, windows: int) -> None:
        self._whole, self._rows, self._windows = whole, rows, windows

    def uniform(self, purpose: str, windows: int, each: int) -> NDArray[np.float64]:
        return self._whole.uniform(purpose, self._windows, each).take(self._rows, axis=0)

    def stream(self) -> np.random.Generator:
        return self._whole.stream()


@dataclasses.dataclass(eq=False)
class Cursor:
    """Where the windows being read lie."""

    episodes: Indices  # positions in the view; unused with `joined`
    starts: Indices
    span: int
    lengths: Indices  # of all the view's episodes
    step_bounds: Indices  # the steps before each episode and after the last, among those that have every column
    joined: Indices | None  # each episode's first step in the joined stream
    is_simple: bool  # each field's rows are known to be one run inside one episode
    noise: Noise
    shared: dict[Any, Any] = dataclasses.field(default_factory=dict)  # work that several readers need

    def steps(self, offset: int = 0, rows: int | None = None, every: int = 1) -> Steps:
        key = (offset, rows or self.span, every)
        if key not in self.shared:
            t = self.starts[:, None] + np.arange(offset, offset + key[1] * every, every)
            episodes = self.episodes[:, None]
            if self.joined is not None:
                episodes = locate(self.joined, t)
                t -= self.joined[episodes]
            self.shared[key] = Steps(episodes, t, self.lengths[episodes])
        steps: Steps = self.shared[key]
        return steps

    def extents(self, row_range: RowRange) -> tuple[Indices, Indices, Indices]:
        """Episodes, first steps and last steps that cover the rows of a RowRange."""
        if self.joined is None and row_range.every == 1:
            return self.episodes, self.starts + row_range.offset, self.starts + row_range.last(self.span)
        episodes, t, _ = self.steps(*row_range.grid)
        return episodes, t, t

    def places(self, view: ColumnView, offset: int) -> Places:
        """Of each window's row `offset`, if the cursor is simple."""
        key = (view.arrangement, offset)
        if key not in self.shared:
            self.shared[key] = view.locate(self.episodes, self.starts + offset if offset else self.starts)
        places: Places = self.shared[key]
        return places


class Reader:
    """A field bound to a store. Several threads may call `fill` at once."""

    row_range: RowRange | None = None  # the rows that a window needs
    columns: tuple[str, ...] = ()  # the step columns that it reads
    awaits: tuple[str, ...] = ()  # other columns and computed values, without which an episode gives no window
    scatters: tuple[str, ...] = ()  # the outputs that may be given as Scattered
    shared_draws: Mapping[str, Any] = {}  # by key, with what the other readers of that key must agree in
    decoded_bytes = served_bytes = 0  # so far, of its first column
    framing: "Framing | None" = None  # if it resizes or augments pictures
    needs_whole_batch = False  # so the Loader neither groups nor splits batches

    def outputs(self, span: int) -> Outputs:
        raise NotImplementedError

    def fill(self, cursor: Cursor, out: Arrays) -> None:
        """Writes every element of its outputs."""
        raise NotImplementedError

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        """What `fill` will read, so that it can be fetched early. A miss costs only time."""
        return ()

    def rows_that_exist(self, cursor: Cursor) -> Flags:
        """[batch, time]: which of the rows that it serves are no padding."""
        row_range = self.row_range or RowRange(0, None, 1, 0)
        return cursor.steps(*row_range.grid).exist(row_range.extra)

    def latest_starts(self, usable: Flags) -> Indices | None:
        """For each episode, the last start at which the data that it needs was stored."""
        return None

    def check(self) -> None:
        """Raises if the stored values are unfit. It may read a whole column, so a refresh does not call it."""


class WrappingReader(Reader):
    """Changes what another reader serves, and needs what that one needs."""

    def __init__(self, inner: Reader) -> None:
        self._inner, self.row_range, self.shared_draws = inner, inner.row_range, inner.shared_draws
        self.columns, self.awaits = inner.columns, inner.awaits

    def needs(self, cursor: Cursor) -> Iterable[Need]:
        return self._inner.needs(cursor)

    def rows_that_exist(self, cursor: Cursor) -> Flags:
        return self._inner.rows_that_exist(cursor)

    def latest_starts(self, usable: Flags) -> Indices | None:
        return self._inner.latest_starts(usable)

    def check(self) -> None:
        self._inner.check()


@dataclasses.dataclass(frozen=True, repr=False)
class AnyField:
    """The base of the fields, which only hold options."""

    def bind(self, store: ReadOnlyStore, name: str, geometry: Geometry) -> Reader:
        raise NotImplementedError

    def changed_options(self) -> Iterator[tuple[str, Any]]:
        """Those that are not at their default, the class's own before inherited ones."""
        own = type(self).__annotations__
        for option in sorted(dataclasses.fields(self), key=lambda option: option.name not in own):
            value = getattr(self, option.name)
            if value is not None if option.default is None else value != option.default:
                yield option.name, value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.changed_options())})"
