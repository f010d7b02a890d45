"""Tensors as the arrays that a handle's solutions take, and as what a graph works on."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from miopen_py.contracts.dtypes import numpy_dtype
from miopen_py.contracts.problem import Operand
from miopen_py.errors import NoSolution
from miopen_py.graph.arrays import Array, Buffer, Shape, dense_strides, extent, merged
from miopen_py.graph.guards.snapshot import sampled
from miopen_py.graph.steps import pick
from miopen_py.handle import Handle
from miopen_py.problems.copy import CopyProblem
from miopen_py.problems.view import View
from miopen_py.torch import compat, devices

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
ARRAY_TYPES = {**DTYPES, torch.int32: "int32", torch.int64: "int64"}
TYPE_NAMES = {kind: str(kind) for kind in vars(torch).values() if isinstance(kind, torch.dtype)} | DTYPES
TORCH_TYPES = {name: kind for kind, name in TYPE_NAMES.items()}
_WORTH_TRANSPOSING = 1 << 16  # elements


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor whose memory means what it says: no subclass, and not sparse or nested."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj())


def array(handle: Handle, tensor: torch.Tensor) -> Any:
    """The same memory, as the handle's kind of array."""
    if not devices.is_host(handle):
        return tensor.detach() if tensor.requires_grad else tensor
    tensor = tensor.resolve_neg()
    strides = None if tensor.is_contiguous() else [step * tensor.itemsize for step in tensor.stride()]
    return _on_host(tensor, tensor.shape, strides)


def _on_host(
    tensor: torch.Tensor, shape: Shape, strides: list[int] | None = None, offset: int = 0
) -> np.ndarray:
    memory: Any = _Memory.from_address(tensor.data_ptr() or id(tensor))  # an empty tensor has no address
    memory.storage = tensor.untyped_storage()
    kind = _numpy_type(tensor.dtype)
    return np.ndarray(shape, kind, memory, offset * kind.itemsize, strides)


class _Memory(ctypes.Array):
    """All from an address on. `Tensor.numpy` would forbid ever resizing the tensor, and knows no bf16."""

    _type_, _length_ = ctypes.c_char, 1 << 56
    storage: torch.UntypedStorage


@cache
def _numpy_type(dtype: torch.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == torch.uint8 else numpy_dtype(ARRAY_TYPES[dtype])


def operand(handle: Handle, tensor: torch.Tensor, channels_last: bool) -> Any:
    """A tensor with PyTorch's order of axes, as a contiguous array in the problem's order."""
    ordered = tensor.movedim(1, -1) if channels_last else tensor
    is_large = devices.is_host(handle) and tensor.numel() >= _WORTH_TRANSPOSING
    # PyTorch's own copy crawls where sides are powers of two.
    if is_large and not ordered.is_contiguous() and is_plain(tensor):
        shape, (strides,) = merged(ordered.shape, [ordered.stride()])
        source = View(extent(shape, strides), 0, strides, dtype := DTYPES[tensor.dtype])
        with suppress(NoSolution):
            copy = pick(handle, CopyProblem(shape=shape, source=source, dtype=dtype))
            return copy(_on_host(tensor, (source.size,))).reshape(ordered.shape)
    return array(handle, ordered.contiguous())


class Tensors:
    """The graph's `Framework`."""

    def __init__(self, handle: Handle) -> None:
        self._runtime, self._device = handle.target.runtime, devices.device_of(handle)
        self.handle, self._is_host = handle, devices.is_host(handle)
        self.capturing, self.shares_memory = self._runtime.capturing, compat.shares_memory

    @contextmanager
    def working(self, lasting: bool = False) -> Iterator[None]:
        if lasting:
            devices.give_back(self.handle)
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(torch.is_inference_mode_enabled() and not lasting), torch.no_grad():
            yield
        if lasting:
            devices.give_back(self.handle)

    def alias(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach()

    def empty(self, size: int, dtype: str) -> torch.Tensor:
        return torch.empty(size, dtype=TORCH_TYPES[dtype], device=self._device)

    def adopt(self, tensor: torch.Tensor) -> Array:
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Array(
            Buffer(extent(shape, strides), TYPE_NAMES[tensor.dtype], tensor.itemsize), shape, strides
        )

    def flat(self, tensor: torch.Tensor, size: int) -> torch.Tensor:
        return tensor.as_strided((size,), (1,))

    def tensor(self, flat: torch.Tensor, array: Array) -> torch.Tensor:
        return flat.as_strided(array.shape, array.strides, flat.storage_offset() + array.offset).detach()

    def operand(self, flat: torch.Tensor, offset: int, shape: Shape) -> Any:
        if self._is_host:
            return _on_host(flat, shape, None, offset)
        return flat.as_strided(shape, dense_strides(shape, range(len(shape))), flat.storage_offset() + offset)

    def arena(self, nbytes: int) -> torch.Tensor:
        # NumPy, unlike PyTorch, asks for huge pages.
        arena = self._runtime.allocator(Operand("arena", (max(nbytes, 1 << 14),), "int8", "write"))()
        return (torch.from_numpy(arena) if self._is_host else arena).view(torch.uint8)

    def part(self, arena: torch.Tensor, start: int, size: int, dtype: str) -> torch.Tensor:
        return arena[start : start + size * TORCH_TYPES[dtype].itemsize].view(TORCH_TYPES[dtype])

    def take_turn(self, arena: torch.Tensor, last: Any) -> Any:
        stream = torch.cuda.current_stream(self._device) if arena.is_cuda else None
        if stream is not None and last is not None and stream != last:
            stream.wait_stream(last)
            arena.record_stream(stream)
        return stream

    def publish(self) -> None:
        if self._device.type == "cuda" and not self.capturing():
            torch.cuda.current_stream(self._device).synchronize()

    def copy(self, source: torch.Tensor, destination: torch.Tensor) -> None:
        destination.copy_(source)

    def clone(self, tensor: torch.Tensor, order: Sequence[int] | None = None) -> torch.Tensor:
        if order is None:
            return tensor.clone()
        return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)

    def values(self, tensor: torch.Tensor) -> np.ndarray:
        return tensor.to("cpu", torch.float64, copy=True).numpy()

    def upload(self, values: np.ndarray, dtype: str) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, TORCH_TYPES[dtype])

    def filters(self, weight: torch.Tensor, scale: Any, order: Shape, dtype: str) -> torch.Tensor:
        flat = self.empty(weight.numel(), dtype)
        out = flat.as_strided(weight.shape, dense_strides(weight.shape, order))
        torch.mul(weight, 1 if scale is None else scale, out=out)
        return flat


def samples(tensor: torch.Tensor, whole_bytes: int) -> list[np.ndarray]:
    """Live bytes of a tensor on the host."""
    if not tensor.is_cpu or not tensor.numel():
        return []
    memory: Any = _Memory.from_address(tensor.data_ptr())
    memory.storage = tensor.untyped_storage()  # while it lives, no other tensor can come to have its address
    span = np.ndarray(extent(tensor.shape, tensor.stride()) * tensor.itemsize, np.uint8, memory)
    return sampled(span, tensor.stride(0) * tensor.itemsize if tensor.dim() else 0, whole_bytes)
