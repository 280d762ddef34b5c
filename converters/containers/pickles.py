"""Pickles, joblib dumps and torch files, rebuilt as plain data from the calls that `inert` recorded."""

import io
import math
import zipfile
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rolloutstore.errors import SourceError
from rolloutstore.ingest.limits import ITEM_BYTES, Budget, check_decoded_size, check_depth
from rolloutstore.ingest.protocol import Unstorable

from .dataframes import Pandas
from .inert import Call, InertUnpickler, Stored, raw_bytes
from .pictures import plain_pixels
from .streams import also_compressed, open_decompressed, read_exactly

SUFFIXES = (*also_compressed(".pkl", ".pickle", ".pck", ".p", ".joblib", ".jbl", ".pt", ".pth"), ".pbz2", ".pklz")
_BFLOAT16 = np.dtype("<u2", metadata={"bits of": "bfloat16"})
_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
# As `array.array` numbers them.
_ARRAY_DTYPES = [
    "u1",
    "i1",
    *(order + kind for kind in ("u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8") for order in "<>"),
]
_BIG_ENDIAN = "it was saved on a big-endian machine. Load and save it again with torch."
_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_DTYPES = {
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "<i2",
    "IntStorage": "<i4",
    "LongStorage": "<i8",
    "HalfStorage": "<f2",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "ComplexFloatStorage": "<c8",
    "ComplexDoubleStorage": "<c16",
    "UntypedStorage": "u1",
    "uint16": "<u2",
    "uint32": "<u4",
    "uint64": "<u8",
}


def read(path: Path) -> Any:
    budget = Budget(path.stat().st_size)
    with open_decompressed(path) as file:
        start = file.peek(32)[:32]
        if start.startswith(b"PK"):
            recorded = _torch_archive(path, budget)
        elif _OLD_TORCH_MAGIC.to_bytes(10, "little") in start:
            recorded = _load_old_torch(file, budget)
        else:
            recorded = _dumps(file, budget)
    return _Rebuilder(budget.stored).build(recorded, 0)


def _dumps(file: io.BufferedReader, budget: Budget) -> Any:
    """A collector may dump into one file again and again: that reads as a list."""

    def joblib_array(wrapper: Call) -> Any:
        state = {_text(key): value for key, value in wrapper.state.items()}
        dtype, shape = _dtype_of(state["dtype"]), state["shape"]
        if dtype.hasobject:
            return InertUnpickler(file, budget).load()
        if state.get("numpy_array_alignment_bytes") is not None:
            read_exactly(file, read_exactly(file, 1)[0])
        budget.spend(math.prod(shape) * dtype.itemsize)
        array = with_bfloat16_widened(np.frombuffer(read_exactly(file, math.prod(shape) * dtype.itemsize), dtype))
        return array.reshape(shape, order="F" if _text(state["order"]) == "F" else "C")

    dumps = []
    while file.peek(1):
        budget.spend(16 * ITEM_BYTES)
        dumps.append(InertUnpickler(file, budget, joblib_array).load())
    return dumps[0] if len(dumps) == 1 else dumps


def _torch_archive(path: Path, budget: Budget) -> Any:
    with zipfile.ZipFile(path) as archive:
        check_decoded_size(sum(member.file_size for member in archive.infolist()), path.stat().st_size)
        names = archive.namelist()
        folder = next((name.removesuffix("data.pkl") for name in names if name.endswith("/data.pkl")), None)
        if folder is None:
            raise SourceError("it is a zip archive but not a torch file. Name it .zip, or .npz if it is one.")
        if folder + "byteorder" in names and archive.read(folder + "byteorder") != b"little":
            raise SourceError(_BIG_ENDIAN)
        with archive.open(folder + "data.pkl") as file:
            unpickler = InertUnpickler(file, budget)
            content = unpickler.load()
        memory_of = cache(lambda key: archive.read(f"{folder}data/{key}"))  # tensors may share theirs
        for stored in unpickler.stored:
            stored.data = memory_of(_storage_key(stored))
    return content


def load_pickle(file: IO[bytes], stored_bytes: int) -> Any:
    return _Rebuilder(stored_bytes).build(InertUnpickler(file, Budget(stored_bytes)).load(), 0)


def _text(value: Any) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


def _dtype_of(call: Any) -> np.dtype[Any]:
    """Builds the dtype anew: NumPy's own `__setstate__` would trust the file's flags and sizes."""
    if not isinstance(call, Call):
        return np.dtype(_text(call))
    if getattr(call.args[0], "name", None) == "bfloat16":
        return _BFLOAT16
    dtype = np.dtype(_text(call.args[0]))
    _, order, subarray, names, fields, *_ = call.state
    if dtype.kind in "Mm":
        unit, count = call.state[8][1][:2]
        unit = _text(raw_bytes(unit))
        dtype = np.dtype(f"{dtype.kind}8[{int(count)}{unit}]") if unit != "generic" else dtype
    if subarray:
        return np.dtype((_dtype_of(subarray[0]), subarray[1]))
    if names:
        formats, offsets = [_dtype_of(fields[name][0]) for name in names], [fields[name][1] for name in names]
        names = [_text(name) for name in names]
        return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    return dtype.newbyteorder(">") if _text(order) == ">" else dtype


class _Rebuilder:
    """Objects become dicts of their attributes, named tuples and sets lists, and tensors NumPy arrays."""

    def __init__(self, stored_bytes: int) -> None:
        self._stored_bytes = stored_bytes
        self._budget = Budget(stored_bytes)  # a shared part counts each time it appears, as it will when it is written
        self._built: dict[int, tuple[Any, int, Any]] = {}
        self._dtypes: dict[int, np.dtype[Any]] = {}

    def build(self, node: Any, depth: int) -> Any:
        if type(node) in _PLAIN:
            return node
        if id(node) in self._built:
            result, size, _ = self._built[id(node)]
            self._budget.spend(size)
            return result
        check_depth(depth)
        before = self._budget.spent
        self._built[id(node)] = (Unstorable("it refers to itself", is_data=False), 0, node)
        result = self._build_new(node, depth + 1)
        if isinstance(result, np.ndarray):
            self._budget.spend(result.nbytes)
        self._built[id(node)] = (result, self._budget.spent - before, node)  # holding `node` keeps its id unique
        return result

    def _build_new(self, node: Any, depth: int) -> Any:
        if isinstance(node, list | tuple):
            self._budget.spend(ITEM_BYTES * len(node))
            return [self.build(child, depth) for child in node]
        if isinstance(node, dict):
            self._budget.spend(ITEM_BYTES * len(node))
            return {self._key(key, depth): self.build(child, depth) for key, child in node.items()}
        if isinstance(node, Call):
            return self._call(node, depth)
        if isinstance(node, set | frozenset):
            return sorted(self._build_new(list(node), depth), key=repr)  # Python's order changes from run to run
        if isinstance(node, bytearray):
            return bytes(node)
        if isinstance(node, type) and issubclass(node, Call) and node.name in ("NA", "NaT"):
            return None
        if isinstance(node, type):
            return Unstorable("it is code", is_data=False)
        return Unstorable(f"it is a {type(node).__name__}")

    def _key(self, key: Any, depth: int) -> Any:
        key = self.build(key, depth)
        return key if isinstance(key, int) else _text(key)

    def _call(self, call: Call, depth: int) -> Any:
        package = call.module.partition(".")[0]
        if package == "numpy":
            return self._numpy(call, depth)
        if package == "torch":
            return self._torch(call, depth)
        if package in ("jax", "jaxlib") and call.name in ("_reconstruct_array", "reconstruct_device_array"):
            array = call.args[0](*call.args[1])  # JAX wraps the parts of NumPy's own way to pickle
            array.state = call.args[2]
            return self.build(array, depth)
        if call.name == "_rebuild_tensordict_files_consolidated":
            return _consolidated(*self.build(call.args, depth))
        if package == "tensordict" and (state := call.args[1] if call.name == "_make_td" else call.state):
            parts = self.build(state, depth)  # a lazy stack has a list, and text has neither
            return next((parts[key] for key in ("_tensordict", "tensordicts") if parts.get(key)), parts.get("data"))
        if package == "pandas":
            return Pandas(lambda node: self.build(node, depth), self._budget).rebuilt(call)
        if package == "PIL" and call.name.endswith(("Image", "ImageFile")):
            return self._picture(*self.build(call.state[:5], depth))
        if package in ("pyarrow", "polars") or call.module.startswith("scipy.sparse"):
            return Unstorable(f"it is an object of {call.module}; save it as a NumPy array")
        if (value := _standard_value(call)) is not None:
            return value
        if call.name == "NumpyArrayWrapper":
            return self.build(call.args[0], depth) if isinstance(call.args[0], Call) else call.args[0]
        return self._object(call, depth)

    def _picture(self, info: dict[str, Any], mode: Any, size: list[int], palette: Any, data: bytes) -> NDArray[Any]:
        check_decoded_size(4 * math.prod(size), self._stored_bytes)
        image = Image.frombytes(_text(mode), (size[0], size[1]), data)
        if image.mode in ("P", "PA"):
            image.putpalette(palette)
            image.info.update(info)  # it may name a transparent colour
        return plain_pixels(image)

    def _object(self, call: Call, depth: int) -> Any:
        args, state = call.args, call.state
        if call.name == "_reconstructor":  # protocols 0 and 1: the class, its builtin base, and its content
            args = () if args[2] is None else (args[2],)
        elif call.name in ("__newobj__", "defaultdict"):
            args = args[1:]
        if call.items is not None:
            return self.build(call.items, depth)
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # with __slots__
            state = {**(state[0] if isinstance(state[0], dict) else {}), **state[1]}
        content = call.entries or state
        if content is not None:
            return self.build(content, depth)
        if call.name == "OrderedDict":  # Python 2 passed the pairs as an argument
            return self.build(dict(args[0]) if args else {}, depth)
        if call.name == "deque":
            args = args[:1] or ([],)
        if call.module in ("builtins", "__builtin__") and call.name in ("set", "frozenset"):
            return sorted(self.build(args[0], depth) if args else [], key=repr)
        if call.module in ("builtins", "__builtin__") and call.name in ("getattr", "object"):
            if args and isinstance(args[0], type):  # Python 3.11.2 saves an enum by its name
                return _text(args[1])
            return Unstorable("it is code", is_data=False)
        if call.module == "builtins" and call.name == "range":
            self._budget.spend(ITEM_BYTES * len(range(*args)))
            return range(*args)
        if not args:
            return Unstorable(f"it is a {call.name} object without data", is_data=False)
        return self.build(args[0] if len(args) == 1 else args, depth)

    def _numpy(self, call: Call, depth: int) -> Any:
        if call.name == "_reconstruct":
            shape, dtype, fortran, data = call.state[-4:]
            return self._array(data, self._dtype(dtype), shape, "F" if fortran else "C", depth)
        if call.name == "_frombuffer":
            data, dtype, shape, order, *axes = call.args
            if _text(order) == "K" and axes:  # contiguous in another order of its axes
                return self._array(data, self._dtype(dtype), shape, "C", depth).transpose(axes[0])
            return self._array(data, self._dtype(dtype), shape, _text(order), depth)
        if call.name == "scalar":
            dtype = self._dtype(call.args[0])
            if dtype.hasobject:
                return self.build(call.args[1], depth)
            return with_bfloat16_widened(np.frombuffer(raw_bytes(call.args[1]), dtype))[0] if dtype.itemsize else ""
        if call.name == "_mareconstruct":
            _, shape, dtype, fortran, data, mask, _ = call.state
            order = "F" if fortran else "C"
            values = self._array(data, self._dtype(dtype), shape, order, depth)
            return np.ma.array(values, mask=self._array(mask, np.dtype(bool), shape, order, depth))
        return Unstorable(f"it is a NumPy {call.name} object", is_data=False)

    def _dtype(self, call: Any) -> np.dtype[Any]:
        if id(call) not in self._dtypes:
            self._dtypes[id(call)] = _dtype_of(call)
        return self._dtypes[id(call)]

    def _array(self, data: Any, dtype: np.dtype[Any], shape: Any, order: Any, depth: int) -> NDArray[Any]:
        if not dtype.hasobject:
            return with_bfloat16_widened(np.frombuffer(raw_bytes(data), dtype).reshape(shape, order=order))
        if len(data) != math.prod(shape):
            raise SourceError(f"an object array of shape {shape} holds {len(data)} items: it is corrupt.")
        array = np.empty(len(data), dtype)
        for index, element in enumerate(self.build(data, depth)):
            array[index] = tuple(element) if dtype.names else element
        return array.reshape(shape)  # object items are listed in C order whatever the memory order was

    def _torch(self, call: Call, depth: int) -> Any:
        if call.name in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            storage = call.args[0]
            if isinstance(storage, Call):  # a tensor in a plain pickle holds a whole torch file
                if id(storage) not in self._built:
                    loaded = _load_old_torch(io.BytesIO(raw_bytes(storage.args[0])), Budget(self._stored_bytes))
                    self._built[id(storage)] = (loaded, 0, storage)
                storage = self._built[id(storage)][0]
            return _tensor(storage, call.args, self._stored_bytes)
        if call.name.startswith("_rebuild_parameter"):
            return self.build(call.args[0], depth)
        if call.name.startswith("_rebuild_from_type"):
            return self.build(call.args[0](*call.args[2]), depth)
        if call.name == "TensorDataset":
            return self.build(call.state["tensors"], depth)
        return Unstorable(f"it is a torch {call.name} object", is_data="tensor" in call.name.lower())


def _standard_value(call: Call) -> Any:
    """For the kinds of value in Python's own library, which are made from their arguments alone. Else None."""
    args = call.args
    match call.module.partition(".")[0], call.name:
        case ("_codecs", "encode") | ("builtins" | "__builtin__", "bytes" | "bytearray"):
            return bytes(raw_bytes(call)) if not args or not isinstance(args[0], int) else None
        case "builtins" | "__builtin__", "complex":
            return complex(*args)
        case "array", "array" if _text(args[0]) not in "uw":
            return np.array(args[1] if len(args) > 1 else [], _text(args[0]))
        case "array", "_array_reconstructor" if args[2] < len(_ARRAY_DTYPES):
            return np.frombuffer(args[3], _ARRAY_DTYPES[args[2]])
        case "datetime", "datetime" | "date" | "time":
            kind: Any = {"datetime": datetime, "date": date, "time": time}[call.name]
            return kind(raw_bytes(args[0]), *map(_zone, args[1:]))
        case "datetime", "timedelta":
            return timedelta(*args)
        case "decimal", "Decimal":
            return float(args[0])
        case "fractions", "Fraction":
            numerator, denominator, *_ = map(int, args if len(args) == 2 else f"{args[0]}/1".split("/"))
            return numerator / denominator
        case "pathlib", _:
            return PurePosixPath(*map(_text, args))
        case "uuid", "UUID":
            return UUID(int=call.state["int"])
    return None


def _zone(call: Call) -> tzinfo:
    """Of the standard library, pytz or dateutil."""
    if call.name == "timezone":
        return timezone(_standard_value(call.args[0]))
    if call.name == "_p" and len(call.args) > 1:
        return timezone(timedelta(seconds=call.args[1]))
    return timezone.utc if "utc" in f"{call.name}{call.args}".lower() else ZoneInfo(_text(call.args[0]))


def _consolidated(described: dict[str, Any], memory: NDArray[Any]) -> dict[str, Any]:
    """A TensorDict whose tensors lie end to end in one block."""
    tree = {
        key: with_bfloat16_widened(np.ndarray(shape, torch_dtype(kind), memory[start:stop]))
        for key, (kind, shape, start, stop, *_) in described["leaves"].items()
    }
    groups = {key: child for key, child in described.items() if isinstance(child, dict) and "leaves" in child}
    return tree | {key: _consolidated(child, memory) for key, child in groups.items()}


def _storage_key(stored: Stored) -> str:
    return _text(stored.reference[2])


def _load_old_torch(file: IO[bytes], budget: Budget) -> Any:
    """The recorded content of a file from before torch 1.6: five pickles, then each storage's memory."""
    magic, _, system = (InertUnpickler(file, budget).load() for _ in range(3))
    if magic != _OLD_TORCH_MAGIC:
        raise SourceError("it does not start as a torch file does.")
    if not system.get("little_endian", True):
        raise SourceError(_BIG_ENDIAN)
    unpickler = InertUnpickler(file, budget)
    content = unpickler.load()
    kinds = {_storage_key(stored): stored.reference[1].name for stored in unpickler.stored}
    memory = {}
    for key in map(_text, InertUnpickler(file, budget).load()):
        count = int.from_bytes(read_exactly(file, 8), "little", signed=True)
        memory[key] = read_exactly(file, count * torch_dtype(_DTYPES[kinds[key]]).itemsize)
    for stored in unpickler.stored:
        stored.data = memory[_storage_key(stored)]
    return content


def _tensor(storage: Stored, args: tuple[Any, ...], stored_bytes: int) -> Any:
    """The tensor that the arguments of one of torch's `_rebuild_tensor` functions describe."""
    _, offset, shape, strides = args[:4]
    kind = storage.reference[1].name
    if kind == "UntypedStorage" and len(args) > 6:
        kind = args[6].name
    if kind not in _DTYPES:
        return Unstorable(f"it is a tensor of {kind}")
    if len(storage.reference) > 5 and storage.reference[5]:  # torch 0.3 could save a view of a storage
        offset += storage.reference[5][1]
    dtype = torch_dtype(_DTYPES[kind])
    if math.prod(shape) == 0:
        return with_bfloat16_widened(np.empty(shape, dtype))
    check_decoded_size(math.prod(shape) * dtype.itemsize, stored_bytes)
    # NumPy refuses an offset or strides that leave the buffer.
    memory = np.frombuffer(storage.data, np.uint8)
    array = np.ndarray(shape, dtype, memory, offset * dtype.itemsize, [s * dtype.itemsize for s in strides])
    array, pending = with_bfloat16_widened(array), args[-1] if isinstance(args[-1], dict) else {}
    array = array.conj() if pending.get("conj") else array  # torch notes these two, and leaves the memory as it was
    return -array if pending.get("neg") else array


def torch_dtype(name: str) -> np.dtype[Any]:
    """Of a name such as "torch.float32". NumPy lacks bfloat16, so that is read as its bits."""
    name = name.removeprefix("torch.")
    return _BFLOAT16 if name == "bfloat16" else np.dtype(name)


def with_bfloat16_widened(array: NDArray[Any]) -> NDArray[Any]:
    """It is the upper half of a float32, so this is exact."""
    if array.dtype.metadata != _BFLOAT16.metadata:
        return array
    return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
