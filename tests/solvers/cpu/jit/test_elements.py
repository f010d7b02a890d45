"""Conversions between types in memory, bit for bit against NumPy's."""

import numpy as np
import pytest

import miopen_py as mi
from solvers.cpu.jit.cache import KernelCache
from solvers.cpu.jit.isa import SSE2, host_isa
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import FIRST, OUT, Program, Stage
from solvers.cpu.jit.records import Task
from solvers.cpu.runtime import CpuRuntime


def convert(k, source_dtype, target_dtype):
    task = k.arguments(Task)
    first = task.number * k.lanes
    task.buffer(OUT, target_dtype)[first] = task.buffer(FIRST, source_dtype)[first]


def converted(isa, directory, values, source_dtype, target_dtype):
    out = np.empty(values.shape, mi.numpy_dtype(target_dtype))
    stage = Stage(routine(convert, source_dtype, target_dtype), (), values.size // isa.lanes)
    Program(CpuRuntime(KernelCache(isa, directory, ()), 1), [stage])(values, values, out, out)
    return out


def assert_same(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    assert np.array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    assert actual[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("isa", [host_isa(), *[SSE2] * host_isa().is_x86], ids=lambda isa: isa.name)
def test_every_half_and_every_tie_between_two(tmp_path, isa, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(mi.numpy_dtype(dtype))
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        assert_same(converted(isa, tmp_path, halves, dtype, "fp32"), wide)
        ties = ((wide.astype(np.float64) + np.roll(wide, 1)) / 2).astype(np.float32).view(np.uint32)
        anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, np.uint32)
        values = np.concatenate([ties - 1, ties, ties + 1, anything]).view(np.float32)
        assert_same(converted(isa, tmp_path, values, "fp32", dtype), values.astype(halves.dtype))
