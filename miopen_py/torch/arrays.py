"""Tensors as the arrays that a handle's solutions take."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.handle import Handle
from miopen_py.torch.devices import is_host
from miopen_py.torch.layouts import empty, is_dense

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
ARRAY_TYPES = {**DTYPES, torch.int32: "int32", torch.int64: "int64"}

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_WORTH_TRANSPOSING = 1 << 16  # elements
_FEWEST_TRANSPOSED_CHANNELS = 8  # fewer fill no vector


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor whose memory means what it says: no subclass, and not sparse or nested."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout == torch.strided and not tensor.is_nested


def array(handle: Handle, tensor: torch.Tensor) -> Any:
    """The same memory, as the handle's kind of array."""
    if not is_host(handle):
        return tensor.detach() if tensor.requires_grad else tensor
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    strides = None if tensor.is_contiguous() else [step * tensor.itemsize for step in tensor.stride()]
    return _on_host(tensor, tensor.shape, strides)


def _on_host(tensor: torch.Tensor, shape: tuple[int, ...], strides: list[int] | None = None) -> np.ndarray:
    memory: Any = _Memory.from_address(tensor.data_ptr() or id(tensor))  # an empty tensor has no address
    memory.storage = tensor.untyped_storage()
    return np.ndarray(shape, _numpy_type(tensor.dtype), memory, 0, strides)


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
    transpose = handle.target.runtime._glue.transpose if source.is_cpu else None
    sides = transpose and _transposed(source.shape, source.stride(), out.stride())
    if not (transpose and sides and source.dtype == out.dtype and source.dtype in DTYPES) or source.is_neg():
        return out.copy_(source)
    images, rows, columns = sides
    transpose(_on_host(source, sides), _on_host(out, (images, columns, rows)))
    return out


@lru_cache(maxsize=256)
def _transposed(shape: torch.Size, source: tuple[int, ...], out: tuple[int, ...]) -> tuple[int, ...] | None:
    """The source as matrices, if of these strides one has the channels first and the other last."""
    if len(shape) < 3 or shape[1] < _FEWEST_TRANSPOSED_CHANNELS or shape.numel() < _WORTH_TRANSPOSING:
        return None
    images, channels, pixels = shape[0], shape[1], shape[2:].numel()
    for to_last, sides in ((True, (images, channels, pixels)), (False, (images, pixels, channels))):
        if is_dense(shape, source, not to_last) and is_dense(shape, out, to_last):
            return sides
    return None
