"""What needs torch: tensors on a device, and running a module on NumPy rows. Import it only where it is used."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rolloutstore.arguments import as_array
from rolloutstore.errors import ArgumentError, with_advice

_EXACT_IN_FLOAT32 = 2**24


def usable_device(device: str | int | torch.device) -> torch.device:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0][:200]
        problem = f"The device {device!r} is not available: {cause}."
        raise with_advice(ArgumentError, problem, "Use device='cpu'.", "Use --device cpu.") from None
    return torch.device(device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Only CUDA copies without blocking: MPS would read the source after it has been freed."""
    if device.type == "mps" and tensor.dtype == torch.float64:
        if ((tensor.abs() >= _EXACT_IN_FLOAT32) & tensor.isfinite()).any():
            raise ArgumentError(
                "MPS has no float64, and float32 would round away whole units of a column with values over 2**24, "
                "such as times. Leave it out of the fields, or accept that with Field(..., dtype='float32')."
            )
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def as_tensor(array: NDArray[Any]) -> Any:
    """Without a copy. Text becomes nested lists of str."""
    _check_dtype(array.dtype)
    return array.tolist() if array.dtype.hasobject else torch.from_numpy(array)


def _check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.kind == "u" and not hasattr(torch, dtype.name):
        raise ArgumentError(f"torch has {dtype} only from 2.3 on. Use Field(..., dtype='int64') or a float dtype.")


class TorchOutput:
    """A Loader's batches as tensors. For CUDA they are read into pinned memory."""

    def __init__(self, device: str | int | torch.device) -> None:
        self._device = usable_device(device)
        self._pins, self._is_cpu = self._device.type == "cuda", self._device.type == "cpu"

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any] | None:
        if not self._pins or dtype.hasobject:
            return None
        _check_dtype(dtype)
        # torch's allocator reuses pinned memory only once the copies from it have finished.
        return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu", pin_memory=True).numpy()

    def batches(self, array: NDArray[Any], shape: tuple[int, ...]) -> Iterable[Any]:
        if self._pins and isinstance(array.base, torch.Tensor):  # it tracks copies from this tensor, not from an alias
            return (
                pinned.to(self._device, non_blocking=True) for pinned in array.base.view(-1, *shape, *array.shape[1:])
            )
        grouped = (
            (array,)
            if shape == (len(array),)
            else array.reshape(len(array) // math.prod(shape), *shape, *array.shape[1:])
        )
        if array.dtype.hasobject:
            return map(as_tensor, grouped)
        _check_dtype(array.dtype)
        # Not views of one tensor: those share a version counter, so changing one would upset autograd for all.
        tensors = map(torch.from_numpy, grouped)
        return tensors if self._is_cpu else (to_device(tensor, self._device) for tensor in tensors)

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator("cpu" if self._device.type == "meta" else self._device).manual_seed(seed)

    def saved(self, state: Any) -> Any:
        """With tensors for arrays, which a default `torch.load` refuses."""
        if isinstance(state, dict):
            return {key: self.saved(value) for key, value in state.items()}
        if isinstance(state, list):
            return list(map(self.saved, state))
        return torch.from_numpy(state) if isinstance(state, np.ndarray) else state


class OnArrays:
    """A module, or a method's module, moves to `device`, if one is given, and runs on NumPy rows without gradients."""

    def __init__(self, function: Callable[..., Any], device: str | int | torch.device | None) -> None:
        owner = getattr(function, "__self__", function)
        self._function, self._module = function, owner if isinstance(owner, torch.nn.Module) else torch.nn.Module()
        if device is None:
            held = itertools.chain(self._module.parameters(), self._module.buffers())
            self._device = next(held, torch.empty(0)).device
        else:
            self._device = usable_device(device)
            self._module.to(self._device)

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad():
            return _on_host(self._function(*map(self._tensor, arguments)))

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, list):  # rows of changing length
            return list(map(self._tensor, value))
        if not isinstance(value, np.ndarray):
            return value
        return value.tolist() if value.dtype.hasobject else to_device(torch.from_numpy(value), self._device)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around a whole job, since its calls may run on several threads at once."""
        modes = {part: part.training for part in self._module.modules()}
        self._module.eval()
        try:
            yield
        finally:
            for part, training in modes.items():
                part.training = training


def _on_host(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return as_array(result)
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        return {name: _on_host(value) for name, value in result.items()}
    if isinstance(result, list):
        return list(map(_on_host, result))
    return tuple(map(_on_host, result)) if isinstance(result, tuple) else result
