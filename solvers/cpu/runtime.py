"""Compiles, allocates and runs on the host's processor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

import miopen_py as mi
from miopen_py.internal import cached
from solvers.cpu.jit import pool, scheduler
from solvers.cpu.jit.cache import KernelCache
from solvers.cpu.jit.kernel import Kernel
from solvers.cpu.jit.program import LaunchList, address_of
from solvers.cpu.micro.ranges import RangeChecker

_CACHE_LINE = 64
_WORTH_ALIGNING_BYTES = 16 << 10


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that starts on a cache line, so that no vector store straddles two."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address_of(raw) % _CACHE_LINE)


class CpuRuntime(mi.HostRuntime):
    def __init__(self, cache: KernelCache, threads: int) -> None:
        self.cache, self.threads = cache, threads

    def compile(self, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            if self.cache.load(kernel):
                self.compiles += 1

    @cached
    def pool(self) -> pool.Pool:
        self.compile([scheduler.LEAD.kernel])
        return pool.pool(self.threads, self.cache)

    def record(self, steps: Sequence[mi.Step]) -> Callable[[], object]:
        """Native steps in a row become one launch list; a step that is Python runs between two lists."""
        parts: list[Callable[[], object]] = []
        for is_native, group in itertools.groupby(steps, lambda step: step.launches is not None):
            if is_native:
                parts.append(
                    LaunchList([launch for step in group if step.launches for launch in step.launches()])
                )
            else:
                parts += [step.run for step in group]

        def replay() -> None:
            for part in parts:
                part()

        return parts[0] if len(parts) == 1 else replay

    def span(self, array: np.ndarray) -> tuple[int, int]:
        start = address_of(array)
        return start, start + array.nbytes

    def range_checker(self, limits: Sequence[int], segments: int) -> Callable[[np.ndarray, np.ndarray], bool]:
        return RangeChecker(self, limits, segments)

    def allocator(self, operand: mi.Operand) -> Callable[[], np.ndarray]:
        if operand.nbytes < _WORTH_ALIGNING_BYTES:
            return super().allocator(operand)
        return functools.partial(aligned_empty, operand.shape, mi.numpy_dtype(operand.dtype))
