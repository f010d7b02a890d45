"""The handle that serves a tensor, and the arrays that its solutions take."""

from __future__ import annotations

import ctypes
import weakref
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.host import HostRuntime
from miopen_py.handle import Handle
from miopen_py.torch.vendor import CpuVendor

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
ARRAY_TYPES = {**DTYPES, torch.int32: "int32", torch.int64: "int64"}

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_WORTH_GIVING_BACK_BYTES = 16 << 20
_WORTH_TRANSPOSING = 1 << 16  # elements
_CPU = torch.device("cpu")
_with_vendor: weakref.WeakKeyDictionary[Handle, Handle] = weakref.WeakKeyDictionary()


def handle_for(given: Handle | None, device: torch.device) -> Handle | None:
    """`given` if it serves this device. Without one: a handle that follows PyTorch's settings."""
    if given is None:
        return _following_pytorch(device)
    twin = _with_vendor.get(given) or _with_vendor.setdefault(given, given._also(CpuVendor))
    return twin if device_of(given) == device else None


def why_unserved(given: Handle | None, device: torch.device) -> str:
    return f"{'the handle has' if given else 'there are'} no kernels for {device}"


def is_host(handle: Handle) -> bool:
    """Whether its solutions take NumPy arrays."""
    return isinstance(handle.target.runtime, HostRuntime)


def device_of(handle: Handle) -> torch.device:
    runtime: Any = handle.target.runtime
    return _CPU if is_host(handle) else runtime.device


def _following_pytorch(device: torch.device) -> Handle | None:
    deterministic = torch.are_deterministic_algorithms_enabled()
    if device.type == "cpu":
        return _default("cpu", torch.get_num_threads(), deterministic, False)
    if device.type == "cuda":
        cudnn = torch.backends.cudnn
        precisions = (cudnn.conv.fp32_precision, cudnn.fp32_precision, torch.backends.fp32_precision)
        tf32 = next((precision for precision in precisions if precision != "none"), "ieee") == "tf32"
        return _default(f"gpu:{device.index}", None, deterministic or cudnn.deterministic, tf32)
    return None


@cache
def _default(target: str, threads: int | None, deterministic: bool, tf32: bool) -> Handle:
    accuracy = "tf32" if tf32 else "standard"
    return Handle(target, threads=threads, deterministic=deterministic, accuracy=accuracy)._also(CpuVendor)


def give_back(handle: Handle, freed_bytes: int) -> None:
    """After temporaries of that size: glibc keeps them in its heap, where no larger array can use them."""
    if is_host(handle) and freed_bytes >= _WORTH_GIVING_BACK_BYTES:
        with suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor whose memory means what it says: no subclass, and not sparse or nested."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def array(handle: Handle, tensor: torch.Tensor) -> Any:
    """The same memory, as the handle's kind of array."""
    if not is_host(handle):
        return tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    memory: Any = _Memory.from_address(tensor.data_ptr() or id(tensor))  # an empty tensor has no address
    memory.storage, dtype = tensor.untyped_storage(), _numpy_type(tensor.dtype)
    strides = None if tensor.is_contiguous() else [step * dtype.itemsize for step in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, 0, strides)


class _Memory(ctypes.Array):
    """All from an address on. `Tensor.numpy` would forbid ever resizing the tensor, and knows no bf16."""

    _type_, _length_ = ctypes.c_char, 1 << 56
    storage: torch.UntypedStorage


@cache
def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return numpy_dtype(ARRAY_TYPES[dtype])


def operand(handle: Handle, tensor: torch.Tensor, channels_last: bool) -> Any:
    """A tensor with PyTorch's order of axes, as a contiguous array in the problem's order."""
    ordered = tensor.movedim(1, -1) if channels_last else tensor
    if ordered.is_contiguous():
        return array(handle, ordered)
    return operand(handle, copy(handle, tensor, empty(tensor.shape, tensor, channels_last)), channels_last)


def copy(handle: Handle, source: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """The target's own kernel changes the layout: PyTorch's crawls where sides are powers of two."""
    transpose = handle.target.runtime._glue.transpose
    if transpose is None or source.numel() < _WORTH_TRANSPOSING or not _are_transposed(source, out):
        return out.copy_(source)
    x, y = (array(handle, _as_matrices(tensor)) for tensor in (source, out))
    transpose(x, y)
    return out


def _are_transposed(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether one has its channels first and the other last, and enough of them to fill a vector."""
    if first.dim() < 3 or first.shape[1] < 8 or first.dtype != second.dtype or first.dtype not in DTYPES:
        return False
    planar, other = (first, second) if first.is_contiguous() else (second, first)
    return planar.is_contiguous() and not other.is_contiguous() and other.movedim(1, -1).is_contiguous()


def _as_matrices(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(2) if tensor.is_contiguous() else tensor.movedim(1, -1).flatten(1, -2)


def empty(shape: Any, like: torch.Tensor, channels_last: bool) -> torch.Tensor:
    return like.new_empty_strided(shape, dense_strides(tuple(shape), channels_last))


@lru_cache(maxsize=1024)
def dense_strides(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    return tuple(strides_in(shape, axis_order(len(shape), channels_last)))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    """From the outermost axis in memory to the innermost."""
    return [0, *range(2, rank), 1] if channels_last else list(range(rank))


def strides_in(shape: Any, order: list[int]) -> list[int]:
    steps, step = [0] * len(shape), 1
    for axis in reversed(order):
        steps[axis], step = step, step * max(shape[axis], 1)
    return steps


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether PyTorch would give a result in that format."""
    return _is_channels_last(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _is_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """PyTorch's rule, which counts the strides of sides of 1 too: a model may `view` the result."""
    if len(shape) not in (4, 5) or 0 in shape or not strides[1]:
        return False
    reach = 0
    for axis in reversed(axis_order(len(shape), True)):
        is_single_element = axis == 0 and reach == strides[1]
        if strides[axis] < reach or is_single_element:
            return False
        reach = strides[axis] * shape[axis]
    return True
