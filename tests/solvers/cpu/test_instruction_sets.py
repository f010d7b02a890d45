"""Kernels for processors other than this one: compiled and inspected, but not run."""

import re

import pytest

import miopen_py as mi
from solvers.cpu.jit import compiler
from solvers.cpu.jit.isa import AVX2, AVX512, NEON, SSE2
from solvers.cpu.kernels.multiply import default_tile, multiply_routine
from solvers.cpu.target import CpuTarget

FMA = {
    "avx2": r"vfmadd\d+ps\s+%ymm",
    "avx512": r"vfmadd\d+ps\s+%zmm",
    "neon": r"fmla\s+v\d+\.4s|fmla\.4s",
}
VECTOR_SPILL = r"(mm\d+.*\(%r[sb]p\)|\(%r[sb]p\).*mm\d+|\bq\d+, \[sp)"


@pytest.mark.parametrize("isa", [AVX2, AVX512, NEON], ids=lambda isa: isa.name)
def test_the_microkernel_keeps_its_sums_in_registers(isa):
    tile = default_tile(isa)
    blocks = re.split(
        r"^\.?LBB\w+:", compiler.assembly(multiply_routine(tile).kernel, isa), flags=re.MULTILINE
    )
    hottest = max(blocks, key=lambda block: len(re.findall(FMA[isa.name], block)))
    assert len(re.findall(FMA[isa.name], hottest)) >= 4 * tile.rows * tile.vectors
    assert not re.search(VECTOR_SPILL, hottest)


@pytest.mark.parametrize("isa", [SSE2, AVX512, NEON], ids=lambda isa: isa.name)
def test_every_solver_compiles(make_bench, tmp_path, isa):
    bench = make_bench()
    target = CpuTarget(mi.TargetRequest(name="cpu", threads=2, cache_dir=tmp_path), isa)
    bench.ctx = mi.Context(target=target, threads=2, find=None)
    dense = mi.ConvProblem(n=1, c=32, k=32, size=(8, 8), filter=3, pad=1)
    problems = [dense.replace(direction=d, groups=g) for d in ("fwd", "bwd", "wrw") for g in (1, 32)]
    problems += [dense.replace(dtype="int8"), dense.replace(dtype="fp16").fuse(True, True, "gelu")]
    kernels = {
        kernel
        for problem in problems
        for solver, config in bench.candidates(problem, configs=1)
        for kernel in solver.GetSolution(bench.ctx, problem, config).kernels
    }
    assert len(kernels) > 15
    for kernel in kernels:
        # Nothing links a kernel, so it must not call into any library.
        assert not re.search(
            r"\t(callq?|bl)\t[A-Za-z_]|movabsq\s+\$[A-Za-z_]", compiler.assembly(kernel, isa)
        )


def test_a_forced_width_must_be_one_that_kernels_have(make_bench):
    with pytest.raises(mi.BadSetting, match="MIOPEN_PY_CPU_LANES must be 4, 8 or 16"):
        make_bench(lanes=5)
