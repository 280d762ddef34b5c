"""A pool of states in progress, which a model takes out, advances and puts back."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rolloutstore.arguments import as_array, whole_number
from rolloutstore.devices import to_device, usable_device
from rolloutstore.errors import ArgumentError, SchemaError
from rolloutstore.format.casting import checked_cast
from rolloutstore.indices import Indices
from rolloutstore.kernel.draw import permute
from rolloutstore.sampling.fields.reader import Noise, derived_seed
from rolloutstore.sampling.mixture import padded_to_the_longest
from rolloutstore.sampling.windows import Windows, mixture_of
from rolloutstore.store.store import ReadOnlyStore

Records = dict[str, torch.Tensor]
Refill = Callable[[int], Mapping[str, Any]] | Mapping[str, Any] | ReadOnlyStore | Windows

_WINDOW_FLAGS = ("_episode", "_start", "_mask", "_learn", "_first")


def as_tensor(name: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    try:
        array = np.asarray(value)
        return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
    except (TypeError, ValueError, RuntimeError):
        raise SchemaError(f"A pool holds arrays or tensors of numbers, but {name!r} is {value!r:.60}.") from None


def as_records(values: Any, giver: str) -> Records:
    if not isinstance(values, Mapping) or not values:
        raise SchemaError(f"{giver} must be a dict with an array for each column, not {values!r:.60}.")
    records = {name: as_tensor(name, value) for name, value in values.items()}
    common_length(records, giver)
    return records


def common_length(columns: Mapping[str, Any], giver: str) -> int:
    shapes = {name: tuple(column.shape) for name, column in columns.items()}
    lengths = {shape[:1] for shape in shapes.values()}
    if len(lengths) != 1 or () in lengths:
        raise SchemaError(f"{giver} must have one row for each record in every column, but the shapes are {shapes}.")
    return int(lengths.pop()[0])


def count(records: Records) -> int:
    return len(next(iter(records.values())))


def conformed(records: Records, columns: Records, giver: str) -> Records:
    """The records in the columns' dtypes and on their device. Floats may round, but nothing overflows."""
    found, expected = ({name: list(c.shape[1:]) for name, c in side.items()} for side in (records, columns))
    if found != expected:
        raise SchemaError(f"The pool's records have the columns and shapes {expected}, but {giver} has {found}.")
    return {name: _cast(name, records[name], column.dtype).to(column.device) for name, column in columns.items()}


def _cast(name: str, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if values.dtype == dtype:
        return values
    # NumPy has no bfloat16, and float32 has the same range.
    target = "float32" if dtype == torch.bfloat16 else str(dtype).removeprefix("torch.")
    return torch.from_numpy(checked_cast(as_array(values), target, repr(name))).to(dtype)


def rows_of(records: Records, rows: Indices) -> Records:
    return {name: _signed(column)[torch.from_numpy(rows)].view(column.dtype) for name, column in records.items()}


def set_rows(columns: Records, rows: Indices, records: Records) -> None:
    for name, column in columns.items():
        _signed(column)[torch.from_numpy(rows)] = _signed(records[name])


def _signed(column: torch.Tensor) -> torch.Tensor:
    """torch cannot index its wider unsigned types."""
    twins = {"torch.uint16": torch.int16, "torch.uint32": torch.int32, "torch.uint64": torch.int64}
    return column.view(twins.get(str(column.dtype), column.dtype))


class Supply:
    """Fresh records. Stored ones come in shuffled passes, so `position` and `seed` are all of the state."""

    def __init__(self, source: Refill, initial: Mapping[str, Any], seed: int) -> None:
        self._source: Any = Windows(source) if isinstance(source, ReadOnlyStore) else source
        self._initial = {name: as_tensor(name, value) for name, value in initial.items()}
        self.seed, self.position = seed, 0
        self.size: int | None = None
        if isinstance(self._source, Windows):
            self.size = len(self._source)
            for reader in padded_to_the_longest(mixture_of(self._source).sources[0]):
                raise SchemaError(
                    f"A Pool's records have one shape. Pass Windows with Field({reader.name!r}, items=...)."
                )
        elif isinstance(source, Mapping) and source:
            self._source = {name: v if hasattr(v, "shape") else as_tensor(name, v) for name, v in source.items()}
            self.size = common_length(self._source, "refill")
        elif not callable(source):
            raise ArgumentError(
                "refill must be a function of n, a dict of arrays such as {'image': images}, a store or Windows, "
                f"not {source!r:.60}."
            )
        if self.size == 0:
            raise ArgumentError("refill has no rows, so it cannot fill the pool. Give at least one.")

    def __call__(self, n: int) -> Records:
        fresh = self._source(n) if self.size is None else self._read(self._next_rows(n, self.size))
        records = as_records(fresh, f"The result of refill({n})")
        if count(records) != n:
            raise SchemaError(f"refill({n}) gave {count(records)} records. Return exactly {n}.")
        if both := sorted(records.keys() & self._initial.keys()):
            raise ArgumentError(f"Both refill and initial give {both}. Leave them out of one.")
        self.position += n
        return records | {name: value.expand(n, *value.shape) for name, value in self._initial.items()}

    def _next_rows(self, n: int, size: int) -> Indices:
        passes, rows = np.divmod(np.arange(self.position, self.position + n), size)
        for number in np.unique(passes).tolist():
            key = int(np.random.SeedSequence([self.seed, number]).generate_state(1, np.uint64)[0])
            rows[passes == number] = permute(rows[passes == number], size, key)
        return rows

    def _read(self, rows: Indices) -> dict[str, Any]:
        if not isinstance(self._source, Windows):
            # In order and without repeats, as an HDF5 dataset demands.
            distinct, places = np.unique(rows, return_inverse=True)
            return rows_of({name: as_tensor(name, array[distinct]) for name, array in self._source.items()}, places)
        windows = mixture_of(self._source)
        noise = Noise(partial(derived_seed, self.seed), self.position, (self.position,))
        batch = {name: array for name, array in windows.read(rows, noise).items() if name not in _WINDOW_FLAGS}
        if windows.geometry.length is None or windows.geometry.span > 1:
            return batch
        # An axis that grows with the span is time.
        one, two = windows.outputs(1), windows.outputs(2)
        return {name: array if one[name] == two[name] else array[:, 0] for name, array in batch.items()}


Predicate = Callable[[Records], Any]
_STATE_VERSION = 1
# `take` concludes that fresh records never match after this many in a row have not.
_PATIENCE = 1000


class Pool:
    """Up to `capacity` records, as a dict of tensors with one row for each. It starts full of fresh ones.

    `refill` is a function that returns n fresh records, or what to draw them from in shuffled passes: a dict
    of arrays, the steps of a store, or Windows. `initial` adds columns that every fresh record starts with.
    A predicate, `where`, gets all records, must not change them, and returns one flag for each.
    A call that raises leaves the records as they were.

    >>> pool = rs.Pool(100, lambda n: {"state": np.zeros((n, 3))}, initial={"age": 0})
    >>> pool.capacity
    100
    """

    def __init__(
        self,
        capacity: int,
        refill: Refill,
        seed: int = 0,
        *,
        initial: Mapping[str, Any] | None = None,
        device: str | int | torch.device = "cpu",
    ) -> None:
        self._capacity = self._size = whole_number("capacity", capacity, 1)
        self._random = np.random.default_rng(whole_number("seed", seed, 0))
        self._supply, place = Supply(refill, initial or {}, int(seed)), usable_device(device)
        # The records are the first `_size` rows, in no order.
        self._columns = {name: _copy(rows, place) for name, rows in self._supply(self._capacity).items()}
        # The number of the `put` that brought each record, or 0 for a fresh one.
        self._arrivals = np.zeros(self._capacity, np.int64)

    @property
    def capacity(self) -> int:
        """The most records that it holds."""
        return self._capacity

    def __len__(self) -> int:
        return self._size

    def count(self, where: Predicate | None = None) -> int:
        """How many records match.

        >>> pool.count(lambda records: records["age"] == 0)
        100
        """
        return int(_matches(self._records(), where).sum())

    def take(self, n: int, where: Predicate | None = None, *, drop_others: bool = False) -> Records:
        """Removes and returns `n` matching records, met in random order. Fresh ones make up a shortfall.

        With `drop_others`, the records that are met on the way and do not match leave the pool too.

        >>> young = pool.take(16, lambda records: records["age"] < 50)
        """
        if whole_number("n", n, 1) > self._capacity:
            raise ArgumentError(f"Cannot take {n} records from a pool of capacity {self._capacity}. Take fewer.")
        matches, order = _matches(self._records(), where), self._random.permutation(self._size)
        places = np.flatnonzero(matches[order])[:n]
        taken = rows_of(self._columns, order[places])
        if len(places) < n:
            parts = [taken, *self._fresh_matches(n - len(places), where)]
            taken = {name: torch.cat([part[name] for part in parts]) for name in taken}
        met = order[: places[-1] + 1] if len(places) == n else order
        self._remove(met if drop_others else order[places])
        return taken

    def sample(self, n: int, where: Predicate | None = None) -> Records:
        """Copies of `n` random matching records, which stay. If fewer match, all of them repeat evenly.

        >>> records = pool.sample(16)
        """
        n, rows = whole_number("n", n, 1), np.flatnonzero(_matches(self._records(), where))
        if not len(rows):
            raise ArgumentError(
                f"No record matches: the pool holds {self._size}, and {n} were asked for. "
                "Put matching ones first, or check pool.count(where)."
            )
        return rows_of(self._columns, self._random.permutation(np.resize(self._random.permutation(rows), n)))

    def put(self, records: Mapping[str, Any], where: Predicate | None = None) -> None:
        """Stores copies of the records that match, then tops the pool up with fresh ones.

        Where room is short, fresh records give way first, then those put longest ago.

        >>> records = pool.take(16)
        >>> pool.put({**records, "age": records["age"] + 1})
        """
        given = conformed(as_records(records, "What is put"), self._columns, "what is put")
        if where is not None:
            given = rows_of(given, np.flatnonzero(_matches(given, where)))
        if count(given) > self._capacity:
            raise ArgumentError(f"Cannot put {count(given)} records in a pool of capacity {self._capacity}. Put fewer.")
        room = self._capacity - self._size - count(given)
        fresh = self.refill(room) if room > 0 else None
        arrival = int(self._arrivals[: self._size].max(initial=0)) + 1
        if room < 0:
            self._remove(np.argsort(self._arrivals[: self._size], kind="stable")[:-room])
        self._append(given, arrival)
        if fresh is not None:
            self._append(fresh, 0)

    def refill(self, n: int) -> Records:
        """The next `n` fresh records. They do not enter the pool.

        >>> fresh = pool.refill(16)
        """
        fresh = conformed(self._supply(whole_number("n", n, 1)), self._columns, "what refill gave")
        return {name: _copy(rows, rows.device) for name, rows in fresh.items()}

    def state_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which `torch.load` takes with `weights_only=True`.

        A refill function's own state is not among them.

        >>> torch.save(pool.state_dict(), "pool.pt")
        """
        return {
            "version": _STATE_VERSION,
            "sizes": self._sizes(),
            "records": {name: _copy(rows, torch.device("cpu")) for name, rows in self._records().items()},
            "arrivals": torch.from_numpy(self._arrivals[: self._size].copy()),
            "random": self._random.bit_generator.state,
            "supply": [self._supply.seed, self._supply.position],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on exactly as the saved pool would have.

        >>> pool.load_state_dict(pool.state_dict())
        """
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION or "records" not in state:
            raise ArgumentError("This is not the state of a Pool. Pass what pool.state_dict() returned.")
        if state["sizes"] != self._sizes():
            raise ArgumentError(
                f"The state is of a pool with {state['sizes']}, and this one has {self._sizes()}. "
                "Use the same arguments, or start afresh."
            )
        records = conformed(as_records(state["records"], "The state"), self._columns, "the state")
        self._random.bit_generator.state = state["random"]
        self._supply.seed, self._supply.position = state["supply"]
        self._size = 0
        self._append(records, as_array(state["arrivals"]))

    def __repr__(self) -> str:
        return f"<Pool: {self._size:,} of {self._capacity:,} records; columns {list(self._columns)}>"

    def _sizes(self) -> dict[str, int | None]:
        return {"capacity": self._capacity, "refill rows": self._supply.size}

    def _records(self) -> Records:
        return {name: column[: self._size] for name, column in self._columns.items()}

    def _fresh_matches(self, missing: int, where: Predicate | None) -> list[Records]:
        parts, wanted, misses = [], missing, 0
        while missing:
            fresh = self.refill(min(max(missing, misses), self._capacity))
            rows = np.flatnonzero(_matches(fresh, where))[:missing]
            parts.append(rows_of(fresh, rows))
            missing, misses = missing - len(rows), 0 if len(rows) else misses + count(fresh)
            if misses >= _PATIENCE:
                raise ArgumentError(
                    f"Too few records match: the pool is {wanted} short, and none of {misses} fresh ones matches. "
                    "Put matching ones first, or check pool.count(where)."
                )
        return parts

    def _append(self, records: Records, arrivals: int | Indices) -> None:
        rows = np.arange(self._size, self._size + count(records))
        set_rows(self._columns, rows, records)
        self._arrivals[rows] = arrivals
        self._size += len(rows)

    def _remove(self, rows: Indices) -> None:
        """The last records move into the gaps, so that a predicate can be given views."""
        size = self._size - len(rows)
        gaps, last = rows[rows < size], np.setdiff1d(np.arange(size, self._size), rows)
        set_rows(self._columns, gaps, rows_of(self._columns, last))
        self._arrivals[gaps], self._size = self._arrivals[last], size


def _copy(rows: torch.Tensor, device: torch.device) -> torch.Tensor:
    return to_device(rows, device).clone(memory_format=torch.contiguous_format)


def _matches(records: Records, where: Predicate | None) -> NDArray[np.bool_]:
    size = count(records)
    if where is not None and not callable(where):
        raise ArgumentError(f"where must be a function such as lambda r: r['state'][:, 1] == 0, not {where!r:.60}.")
    if where is None or not size:
        return np.ones(size, bool)
    flags = as_array(where(dict(records)))
    if flags.dtype != bool or flags.shape != (size,):
        raise ArgumentError(
            f"where must return {size} booleans, one for each record, but gave {flags.dtype}{list(flags.shape)}. "
            "It gets whole columns: write r['state'][:, 1] == 0."
        )
    return flags
