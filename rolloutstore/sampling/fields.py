"""What to serve from each window. These only describe; field_readers.py and transitions.py read."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from rolloutstore.errors import ArgumentError
from rolloutstore.format.schema import describe
from rolloutstore.sampling.row_format import RowFormat, check_format
from rolloutstore.store.arguments import keep_whole_numbers, number_between
from rolloutstore.store.stats import Normalizer, Stats


@dataclass(frozen=True)
class Field:
    """Row i is the column's row `_start + offset + i * every`, for `rows` rows (by default the span).

    `stack=k` adds an axis after time with the k latest rows; before step 0 it reads stored history, else
    repeats the first row. Then come `dtype`, `scale`, `normalize`, `channels_first`, and last `fill`, the
    value of missing rows: a number, or "edge" for the nearest row that exists.
    """

    column: str
    _: KW_ONLY
    offset: int = 0
    rows: int | None = None
    every: int = 1
    stack: int | None = None
    newest_first: bool = False
    dtype: Any = None
    scale: float | None = None
    normalize: Stats | Normalizer | None = None
    channels_first: bool = False
    fill: float | Literal["edge"] = 0

    def __post_init__(self) -> None:
        keep_whole_numbers(self, offset=None, rows=1, every=1, stack=1, optional=("rows", "stack"))
        check_format(self)

    def _prepare_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        """For add_columns, which works row by row."""
        if (self.offset, self.rows, self.every, self.stack) != (0, None, 1, None):
            raise ArgumentError(
                f"add_columns works on single rows, so the Field of {self.column!r} cannot have offset, rows, "
                "every or stack. Remove them."
            )
        return RowFormat(self, describe(self.column, rows.dtype, rows.shape[1:])).apply(rows)


@dataclass(frozen=True)
class Next:
    """At step t, row `t + min(n, T - t)` of the column, or the stored `next_<column>` of the step before it.

    Where the final observation was never stored, windows that need it stay only if the episode ended in
    termination. `terminated` names the column that says so. The other options are those of Field.
    """

    column: str = "obs"
    n: int = 1
    _: KW_ONLY
    offset: int | None = None
    rows: int | None = None
    terminated: str | Literal[False] | None = None
    stack: int | None = None
    newest_first: bool = False
    dtype: Any = None
    scale: float | None = None
    normalize: Stats | Normalizer | None = None
    channels_first: bool = False
    fill: float | Literal["edge"] = 0

    def __post_init__(self) -> None:
        keep_whole_numbers(self, n=1, offset=None, rows=1, stack=1, optional=("offset", "rows", "stack"))
        check_format(self)


@dataclass(frozen=True)
class NStep:
    """At step t, the discounted sum of `m = min(n, T - t)` rewards, as `<name>`.

    Also serves `<name>/steps`, m, and `<name>/discount`: `gamma ** m`, or 0 if the episode terminated within
    them. `terminated` names the column that says so; False means that no episode terminates.
    """

    column: str
    n: int
    gamma: float
    _: KW_ONLY
    offset: int | None = None
    rows: int | None = None
    terminated: str | Literal[False] | None = None

    def __post_init__(self) -> None:
        keep_whole_numbers(self, n=1, offset=None, rows=1, optional=("offset", "rows"))
        number_between("gamma", self.gamma, 0, 1)


@dataclass(frozen=True)
class Latent:
    """`mu + exp(logvar / 2) * noise` in float32, or `mu + exp(logvar) * noise` with `log_std`.

    The noise follows the Loader's seed. Outside a Loader it is fresh on every call.
    """

    mu: str = "mu"
    logvar: str = "logvar"
    _: KW_ONLY
    log_std: bool = False
    offset: int = 0
    rows: int | None = None
    every: int = 1

    def __post_init__(self) -> None:
        keep_whole_numbers(self, offset=None, rows=1, every=1, optional=("rows",))


AnyField = Field | Next | NStep | Latent
