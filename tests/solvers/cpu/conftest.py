"""Runs CPU solvers directly, on buffers that give away any stray read or write."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import miopen_py as mi
from solvers import cpu
from solvers.cpu.target import CpuTarget

GUARD_BYTE = 0xFF  # a NaN in every floating-point type
PROT_NONE = 0
# The others run PyTorch or a solver that a handle picks, and are tested through a handle.
KERNEL_SOLVERS = [cls for cls in cpu.SOLVERS if not issubclass(cls, mi.UnfusedSolver | cpu.CpuVendor)]


class Fenced:
    """An array with an unreadable page on one side and a zone of NaN on the other."""

    def __init__(self, shape, dtype, at_end, alignment=1):
        nbytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        page = mmap.PAGESIZE
        inner = nbytes + -nbytes % page + page
        memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
        self._inner = memory[page:-page]
        self._inner.fill(GUARD_BYTE)
        for fence in (memory[:page], memory[-page:]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, PROT_NONE) == 0
        self._start = (inner - nbytes) // alignment * alignment if at_end else 0
        self._stop = self._start + nbytes
        self.array = self._inner[self._start : self._stop].view(dtype).reshape(shape)

    @property
    def is_intact(self):
        zones = self._inner[: self._start], self._inner[self._stop :]
        return all((zone == GUARD_BYTE).all() for zone in zones)


class Bench:
    """Checks solvers of one context against the float64 reference."""

    def __init__(self, cache_dir, threads=3, lanes="", isa=None):
        environ = {"MIOPEN_PY_CPU_LANES": str(lanes)}
        request = mi.TargetRequest(name="cpu", threads=threads, cache_dir=cache_dir, environ=environ)
        target = CpuTarget(request, isa) if isa else cpu.open_target(request)
        self.ctx = mi.Context(target=target, threads=threads, find=None)
        self._rng = np.random.default_rng(0)

    def candidates(self, problem, configs=3):
        """Each applicable solver, with its default config and a sample of the others."""
        for solver in (cls() for cls in KERNEL_SOLVERS):
            types = solver.problem_type if isinstance(solver.problem_type, tuple) else (solver.problem_type,)
            if (
                type(problem) in types
                and problem.needs <= solver.supports
                and solver.IsApplicable(self.ctx, problem)
            ):
                default, *others = solver.GetConfigs(self.ctx, problem)
                sample = [others[i] for i in self._rng.permutation(len(others))[: configs - 1]]
                yield from ((solver, config) for config in (default, *sample))

    def run(self, solver, config, problem, inputs, bound=False):
        assert solver.IsValidConfig(self.ctx, problem, config)
        plan = solver.GetSolution(self.ctx, problem, config)
        plan = plan if isinstance(plan, mi.Plan) else mi.Plan(plan)
        self.ctx.target.runtime.compile(plan.kernels)
        at_end = self._rng.random() < 0.7
        fenced = {o.name: Fenced(o.shape, mi.numpy_dtype(o.dtype), at_end) for o in problem.operands}
        for name in fenced.keys() & inputs.keys():
            fenced[name].array[...] = inputs[name]
        nbytes = solver.GetWorkspaceSize(self.ctx, problem, config)
        workspace = Fenced((nbytes,), np.uint8, at_end, alignment=64)
        first, second, out = (fenced[operand.name].array for operand in problem.operands[:3])
        keywords = {operand.name: fenced[operand.name].array for operand in problem.operands[3:]}
        keywords |= {name: inputs[name] for name in problem.scalars}
        if bound and plan.prepare:
            plan.run_prepared(first, plan.prepare(second), out, workspace.array, **keywords)
        else:
            plan.run(first, second, out, workspace.array, **keywords)
        assert all(buffer.is_intact for buffer in (*fenced.values(), workspace)), "wrote outside a buffer"
        for name in fenced.keys() & inputs.keys():
            assert fenced[name].array.tobytes() == inputs[name].tobytes(), f"changed {name}"
        return out

    def check(self, problem, configs=3, only=lambda solver: True):
        """Returns the names of the solvers that were checked."""
        problem = problem.canonical()
        inputs = problem.sample(self._rng)
        expected = problem.reference(inputs)["out"]
        allowed = problem.tolerance("standard") * np.abs(expected).max()
        checked = set()
        for solver, config in self.candidates(problem, configs):
            if only(solver):
                bound = self._rng.random() < 0.3
                result = self.run(solver, config, problem, inputs, bound)
                error = np.abs(result.astype(np.float64) - expected).max()
                assert error <= allowed, f"{solver.name} {config} {bound=} is off by {error} on {problem!r}"
                checked.add(solver.name)
        return checked


@pytest.fixture(scope="session")
def make_bench():
    cache_dir = Path(os.environ["MIOPEN_PY_CACHE"])
    return lambda **options: Bench(cache_dir, **options)


@pytest.fixture(scope="session")
def fenced():
    return Fenced


@pytest.fixture
def bench(make_bench):
    return make_bench()


def _random_problem(rng, uneven=False, **fixed):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    while True:
        rank, groups = pick(1, 2, 2, 2, 3), pick(1, 1, 1, 1, 2, 3, 12)
        widths = (1, 1, 2, 4, 8) if groups > 3 else (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 45, 64, 100)

        def axes(*choices, rank=rank):
            return (
                (pick(*choices),) * rank if rng.random() < 0.6 else tuple(pick(*choices) for _ in range(rank))
            )

        fields = {
            "n": pick(1, 1, 2, 3, 5),
            "c": groups * pick(*widths),
            "k": groups * pick(*widths),
            "size": tuple(int(side) for side in rng.integers(1, (200, 30, 12)[rank - 1], rank)),
            "filter": axes(1, 1, 2, 3, 3, 3, 4, 5, 7, *((11, 31) if rank == 1 else ())),
            "stride": axes(1, 1, 1, 1, 2, 2, 3),
            "pad": axes(0, 0, 0, 1, 1, 2, 3),
            "dilation": axes(1, 1, 1, 1, 2, 3),
            "groups": groups,
            "layout": pick("NCHW", "NHWC"),
            "direction": pick("fwd", "bwd", "wrw"),
        }
        if uneven:
            fields["pad_end"] = axes(-3, -1, 0, 0, 1, 2, 9)
        try:
            problem = mi.ConvProblem(**{**fields, **fixed})
        except mi.BadProblem:
            continue
        if problem.flops < 6e7:
            return problem


@pytest.fixture(scope="session")
def random_problems():
    """`random_problems(seed, count, **fields)`: small problems of every rank, with awkward sizes."""

    def generate(seed, count, **fixed):
        rng = np.random.default_rng(seed)
        return [_random_problem(rng, **fixed) for _ in range(count)]

    return generate
