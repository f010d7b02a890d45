"""Checks and launches the kernels that run between a model's convolutions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

import miopen_py as mi
from solvers.cpu.jit.kernel import Kernel, Routine
from solvers.cpu.jit.program import Launch, Program, Stage
from solvers.cpu.ops import glue_kernels
from solvers.cpu.sizing import ceil_div

if TYPE_CHECKING:
    from solvers.cpu.runtime import CpuRuntime

Shape = tuple[int, ...]

_DTYPES = ("fp32", "fp16", "bf16")
_EMITTERS = (glue_kernels.transpose, glue_kernels.mean, glue_kernels.max_pool, glue_kernels.linear)
_WORTH_THREADS_ELEMENTS = 1 << 15

_recorded: ContextVar[list[Launch] | None] = ContextVar("recorded", default=None)


def kernel_of(dtype: str) -> Kernel:
    return Kernel(_EMITTERS, (dtype,))


class CpuGlue:
    def __init__(self, runtime: CpuRuntime) -> None:
        self._runtime = runtime

    def compile(self, dtype: str) -> None:
        if dtype in _DTYPES:
            self._runtime.compile([kernel_of(dtype)])

    def launches_of(self, function: Callable[[], Any]) -> list[Launch]:
        launches: list[Launch] = []
        token = _recorded.set(launches)
        try:
            function()
        finally:
            _recorded.reset(token)
        return launches

    def transpose(self, x: np.ndarray, out: np.ndarray) -> None:
        matrices, rows, columns = x.shape
        sizes, tasks = glue_kernels.Matrices(rows, columns), matrices * _blocks(rows) * _blocks(columns)
        shapes = (("x", x.shape), ("out", (matrices, columns, rows)))
        _kernel(self._runtime, glue_kernels.transpose, x.dtype, sizes, tasks, shapes)(x=x, out=out)

    def mean(self, x: np.ndarray, out: np.ndarray) -> None:
        matrices, rows, columns = x.shape
        tasks, shapes = matrices * _blocks(columns), (("x", x.shape), ("out", (matrices, columns)))
        _kernel(
            self._runtime, glue_kernels.mean, x.dtype, glue_kernels.Matrices(rows, columns), tasks, shapes
        )(x=x, out=out)

    def max_pool(self, x: np.ndarray, out: np.ndarray, *geometry: Sequence[int]) -> None:
        (images, *size, channels), out_size = x.shape, out.shape[1:3]
        h, w = map(glue_kernels.PooledAxis, size, out_size, *geometry)
        tasks, shapes = images * h.out_size, (("x", x.shape), ("out", (images, *out_size, channels)))
        _kernel(
            self._runtime, glue_kernels.max_pool, x.dtype, glue_kernels.Pooling(h, w, channels), tasks, shapes
        )(x=x, out=out)

    def linear(self, x: np.ndarray, w: np.ndarray, bias: Any, out: np.ndarray) -> None:
        (rows, inputs), features = x.shape, len(w)
        shapes = (("x", x.shape), ("w", (features, inputs)), ("out", (rows, features)), ("bias", (features,)))
        sizes = glue_kernels.Linear(rows, inputs, features, bias is not None)
        _kernel(self._runtime, glue_kernels.linear, x.dtype, sizes, _blocks(features), shapes)(
            x=x, w=w, bias=bias, out=out
        )


def _blocks(count: int) -> int:
    return ceil_div(count, glue_kernels.BLOCK)


@functools.lru_cache(maxsize=256)
def _kernel(
    runtime: CpuRuntime,
    emit: Any,
    dtype: np.dtype,
    sizes: Any,
    tasks: int,
    shapes: Sequence[tuple[str, Shape]],
) -> Callable[..., None]:
    name = next((name for name in _DTYPES if dtype == mi.numpy_dtype(name)), None)
    if name is None:
        raise mi.BadOperand(f"x must have a floating-point type of at most 32 bits, not {dtype}")
    operands = [mi.Operand(role, shape, name, "write" if role == "out" else "read") for role, shape in shapes]
    acceptors = {operand.name: runtime.acceptor(operand) for operand in operands}
    parallel = max(operand.size for operand in operands) >= _WORTH_THREADS_ELEMENTS
    stage = Stage(Routine(kernel_of(name), _EMITTERS.index(emit)), sizes, tasks)
    run = Program(runtime, [stage], parallel=parallel)

    def call(**given: Any) -> None:
        arrays = {role: acceptors[role](array) for role, array in given.items() if array is not None}
        slots = (arrays["x"], arrays.get("w", arrays["x"]), arrays["out"], arrays["out"], arrays.get("bias"))
        if (launches := _recorded.get()) is None:
            run(*slots)
        else:
            launches += run.launches(*slots)

    return call
