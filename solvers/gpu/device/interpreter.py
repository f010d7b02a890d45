"""A runtime without a card: with TRITON_INTERPRET=1, kernels run slowly on tensors in host memory."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorDescHandle, TensorHandle
from triton.tools.tensor_descriptor import TensorDescriptor

from miopen_py.internal import fork_safe
from solvers.gpu.device.launch import (
    BoundLaunch,
    Descriptor,
    Fixed,
    Integer,
    Launch,
    Pointer,
    Scalar,
    Slots,
    locate,
    map_leaves,
)
from solvers.gpu.device.tensors import TORCH_TYPES, TensorRuntime

_INTERPRETING = fork_safe(threading.Lock())  # the interpreter keeps its state in globals
_STEPS: dict[tuple[int, ...], tuple[int, ...]] = {}  # of the running launch's descriptors


@functools.cache
def _see_through_constants() -> None:
    """Interpreted, `constant - tensor` and `tuple * constant` are constants, which 3.6 and 3.7 refuse."""
    to_tensor = TritonSemantic.to_tensor

    def unwrapping(self: Any, x: Any, check_type: bool = True) -> Any:
        return to_tensor(self, x.value if isinstance(x, Fixed) else x, check_type)

    TritonSemantic.to_tensor = unwrapping


@functools.cache
def _round_to_nearest() -> None:
    """The interpreter truncates to bf16, where a card rounds."""
    cast = InterpreterBuilder.cast_impl

    def rounding(self: Any, source: Any, dtype: Any) -> Any:
        if source.dtype.scalar == tl.float32 and dtype.scalar == tl.bfloat16:
            return TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, source, dtype)

    InterpreterBuilder.cast_impl = rounding


@functools.cache
def _step_through_boxes() -> None:
    """Triton's descriptors have no steps, so each is looked up by its address and box."""
    materialize = TensorDescHandle.materialize_pointers

    def stepping(self: Any, corner: Any) -> Any:
        if steps := _STEPS.get((self.base.data.item(), *map(int, self.block_shape))):
            corner = [
                TensorHandle(start.data + np.arange(int(side)) * (step - 1), tl.int64) if step > 1 else start
                for start, side, step in zip(corner, self.block_shape, steps, strict=True)
            ]
        return materialize(self, corner)

    TensorDescHandle.materialize_pointers = stepping


class InterpreterRuntime(TensorRuntime):
    def __init__(self) -> None:
        _see_through_constants()
        _round_to_nearest()
        _step_through_boxes()
        super().__init__(torch.device("cpu"))

    def bind(self, launch: Launch, slots: Slots) -> BoundLaunch:
        def call(values: Sequence[Any], stream: int) -> None:
            def value_of(leaf: Any) -> Any:
                if isinstance(leaf, Pointer):
                    place, offset = leaf.locate(slots)
                    tensor = values[place].detach()
                    raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
                    return raw[offset:].view(TORCH_TYPES[leaf.dtype])
                if isinstance(leaf, Descriptor):
                    base = value_of(leaf.pointer)
                    _STEPS[base.data_ptr(), *leaf.box] = leaf.steps
                    return TensorDescriptor(base, leaf.shape, leaf.strides, list(leaf.box))
                if isinstance(leaf, Scalar):
                    return (float if leaf.dtype == "fp32" else int)(values[locate(leaf.slot, slots)[0]])
                return leaf.value if isinstance(leaf, Integer) else leaf

            arguments = tuple(launch.arguments[name] for name in launch.function.arg_names[:-1])
            with _INTERPRETING, np.errstate(all="ignore"):
                _STEPS.clear()
                launch.function[(launch.programs,)](*map_leaves(value_of, arguments), OVERLAP=False)

        return call

    def submit(self, launches: Sequence[BoundLaunch], values: Sequence[Any]) -> None:
        for launch in launches:
            launch(values, 0)

    def timer(self, call: Callable[[], Any]) -> Callable[[], float]:
        def measure() -> float:
            start = time.perf_counter()
            call()
            return (time.perf_counter() - start) * 1e3

        return measure
