"""Checks and launches the kernels that run between a model's convolutions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

import miopen_py as mi
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.kernels import glue

if TYPE_CHECKING:
    from solvers.cpu.runtime import CpuRuntime

Shape = tuple[int, ...]
Call = Callable[[np.ndarray, np.ndarray], None]

_WORTH_THREADS_ELEMENTS = 1 << 15


def transpose(runtime: CpuRuntime, x: np.ndarray, out: np.ndarray) -> None:
    _transposing(runtime, x.dtype, x.shape)(x, out)


def max_pool(runtime: CpuRuntime, x: np.ndarray, out: np.ndarray, *geometry: Sequence[int]) -> None:
    _pooling(runtime, x.dtype, x.shape, out.shape[1:3], *map(tuple, geometry))(x, out)


@functools.lru_cache(maxsize=256)
def _transposing(runtime: CpuRuntime, dtype: np.dtype, shape: Shape) -> Call:
    matrices, rows, columns = shape
    blocks = matrices * -(-rows // glue.BLOCK) * -(-columns // glue.BLOCK)
    stage = Stage(routine(glue.transpose, _name(dtype)), glue.Matrices(rows, columns), blocks)
    return _checked(runtime, stage, _name(dtype), shape, (matrices, columns, rows))


@functools.lru_cache(maxsize=256)
def _pooling(runtime: CpuRuntime, dtype: np.dtype, shape: Shape, out_size: Shape, *geometry: Shape) -> Call:
    images, height, width, channels = shape
    h, w = map(glue.PooledAxis, (height, width), out_size, *geometry)
    stage = Stage(routine(glue.max_pool, _name(dtype)), glue.Pooling(h, w, channels), images * h.out_size)
    return _checked(runtime, stage, _name(dtype), shape, (images, *out_size, channels))


def _name(dtype: np.dtype) -> str:
    for name in ("fp32", "fp16", "bf16"):
        if dtype == mi.numpy_dtype(name):
            return name
    raise mi.BadOperand(f"x must have a floating-point type of at most 32 bits, not {dtype}")


def _checked(runtime: CpuRuntime, stage: Stage, dtype: str, shape: Shape, out_shape: Shape) -> Call:
    source = mi.Operand("x", shape, dtype)
    accept_x = runtime.acceptor(source)
    accept_out = runtime.acceptor(mi.Operand("out", out_shape, dtype, "write"))
    run = Program(runtime, [stage], parallel=source.size >= _WORTH_THREADS_ELEMENTS)

    def call(x: np.ndarray, out: np.ndarray) -> None:
        x, out = accept_x(x), accept_out(out)
        run(x, x, out, out)

    return call
