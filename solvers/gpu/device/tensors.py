"""The part of a runtime that PyTorch provides: checking, making and comparing tensors."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import miopen_py as mi
from solvers.gpu.device.bounds import RangeChecker
from solvers.gpu.device.launch import ALIGNMENT, BoundLaunch, Launch, Slots

TORCH_TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "int32": torch.int32,
    "int64": torch.int64,
}
_COMPARED_AT_ONCE = 1 << 26  # elements: bounds the memory that a comparison takes


class TensorRuntime(mi.Runtime):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._no_workspace: Any = None

    @abstractmethod
    def bind(self, launch: Launch, slots: Slots) -> BoundLaunch:
        """A launch ready to run on values that are in this order."""

    @abstractmethod
    def submit(self, launches: Sequence[BoundLaunch], values: Sequence[Any]) -> None:
        """Runs launches in order, on the caller's current stream."""

    def acceptor(self, operand: mi.Operand) -> Callable[[Any], Any]:
        shape, dtype, device = torch.Size(operand.shape), TORCH_TYPES[operand.dtype], self.device

        def accept(tensor: Any) -> Any:
            if not isinstance(tensor, torch.Tensor) or tensor.device != device:
                found = f"one on {tensor.device}" if torch.is_tensor(tensor) else type(tensor).__name__
                raise mi.BadOperand(f"{operand.name} must be a torch tensor on {device}, not {found}")
            if tensor.dtype != dtype:
                raise mi.BadOperand(f"{operand.name} must have the type {dtype}, not {tensor.dtype}")
            if tensor.shape != shape:
                raise mi.BadOperand(
                    f"{operand.name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}"
                )
            if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
                return tensor
            if operand.access != "read":
                raise mi.BadOperand(f"{operand.name} must be contiguous and aligned to {ALIGNMENT} bytes")
            return tensor.detach().clone(memory_format=torch.contiguous_format)

        return accept

    def allocator(self, operand: mi.Operand) -> Callable[[], Any]:
        strides = torch.empty(operand.shape, device="meta").stride()
        return partial(self._empty, tuple(operand.shape), strides, TORCH_TYPES[operand.dtype])

    def _empty(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Any:
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def overlaps(self, first: Any, second: Any) -> bool:
        first_start, second_start = first.data_ptr(), second.data_ptr()
        if first_start <= second_start:
            return second_start < first_start + _extent(first) and second.numel() > 0
        return first_start < second_start + _extent(second) and first.numel() > 0

    def span(self, array: Any) -> tuple[int, int]:
        start = array.data_ptr()
        return start, start + array.nbytes

    def range_checker(self, limits: Sequence[int], segments: int) -> Callable[[Any, Any], bool]:
        return RangeChecker(self, limits, segments)

    def new_flag(self) -> Any:
        """A cleared word that kernels can set. It lies in the host's memory, so reading it takes no copy."""
        return torch.zeros(1, dtype=torch.int32, device="cpu")

    def read_flag(self, flag: Any) -> bool:
        """Once the current stream's kernels have ended."""
        return bool(flag)

    def take_workspace(self, nbytes: int) -> Any:
        if nbytes:
            return self._empty((nbytes,), (1,), torch.uint8)
        if self._no_workspace is None:
            self._no_workspace = torch.empty(0, dtype=torch.uint8, device=self.device)
        return self._no_workspace

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError)

    def upload(self, values: np.ndarray) -> Any:
        values = np.require(values, requirements=["C", "W"])
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).to(self.device, copy=True).view(torch.bfloat16)
        return torch.from_numpy(values).to(self.device, copy=True)

    def download(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()

    def gather(self, array: Any, indices: np.ndarray) -> np.ndarray:
        return array.detach().reshape(-1)[self.upload(indices)].double().cpu().numpy()

    def copy(self, source: Any, destination: Any) -> None:
        destination.detach().copy_(source.detach())

    def zero(self, array: Any) -> None:
        array.detach().zero_()

    def poison(self, array: Any) -> None:
        if array.is_floating_point():
            array.fill_(torch.nan)
        else:
            array.fill_(0xFF if array.dtype == torch.uint8 else torch.iinfo(array.dtype).min)

    def equal(self, first: Any, second: Any) -> bool:
        return bool(torch.equal(first, second))

    def largest_difference(self, first: Any, second: Any) -> tuple[float, int]:
        if not first.numel():
            return 0.0, 0
        common = torch.float32 if first.is_floating_point() and second.is_floating_point() else torch.float64
        chunks = zip(*(array.reshape(-1).split(_COMPARED_AT_ONCE) for array in (first, second)), strict=True)
        largest = []
        for number, (left, right) in enumerate(chunks):
            difference = (left.to(common) - right.to(common)).abs_().nan_to_num_(torch.inf, torch.inf)
            value, index = difference.max(0)
            largest.append((float(value), number * _COMPARED_AT_ONCE + int(index)))
        return max(largest)


def _extent(tensor: Any) -> int:
    """Bytes from the start of a tensor to its end."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()
