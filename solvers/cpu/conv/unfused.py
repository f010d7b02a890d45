"""Fused problems through a solver that has no epilogue, such as a plug-in."""

from __future__ import annotations

import miopen_py as mi
from solvers.cpu.conv.unfused_kernel import Rows, in_place_routine
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.micro.epilogue import slots_of
from solvers.cpu.sizing import ceil_div, useful_threads, wanted_tasks

_CYCLES_PER_ELEMENT = 1


class CpuUnfused(mi.UnfusedSolver):
    supports = frozenset({"pad_end"})

    def GetEpilogue(self, ctx: mi.Context, problem: mi.FusedConvProblem) -> mi.Plan:
        out = problem.operands[2]
        channels = out.shape[-1 if problem.channels_last else 1]
        length = channels if problem.channels_last else out.size // (problem.n * channels)
        rows, cycles = out.size // length, out.size * _CYCLES_PER_ELEMENT
        threads = useful_threads(ctx, cycles)
        per_task = ceil_div(rows, wanted_tasks(threads, cycles))
        routine = in_place_routine(problem.dtype, problem.fusion, problem.channels_last)
        stage = Stage(routine, Rows(rows, length, per_task, channels), ceil_div(rows, per_task))
        run = Program(ctx.target.runtime, [stage], parallel=threads > 1, slots=slots_of(problem.fusion))
        return mi.Plan(run, run.kernels, launches=run.launches)
