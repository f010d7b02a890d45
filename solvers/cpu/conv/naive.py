"""The last resort."""

from __future__ import annotations

import math

import miopen_py as mi
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.layer import activation_strides
from solvers.cpu.conv.naive_kernel import Loop, Naive, Slide, naive_routine
from solvers.cpu.jit import program
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.micro.epilogue import slots_of
from solvers.cpu.sizing import ceil_div, useful_threads, wanted_tasks

_CYCLES_PER_FLOP = 2


class CpuNaive(CpuConvSolver):
    """Scalar loops for every valid problem, with no workspace."""

    algorithm = "naive"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool:
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_NAIVE

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        cycles = problem.flops * _CYCLES_PER_FLOP
        threads, outputs = useful_threads(ctx, cycles), math.prod(problem.operands[2].shape)
        per_task = ceil_div(outputs, wanted_tasks(threads, cycles))
        parameters = Naive._make([*_loops(problem), outputs, per_task])
        stage = Stage(naive_routine(problem.dtype, problem.fusion), parameters, ceil_div(outputs, per_task))
        run = Program(ctx.target.runtime, [stage], parallel=threads > 1, slots=slots_of(problem.fusion))
        return mi.Plan(run, run.kernels, launches=run.launches)


def _loops(p: mi.ConvProblem) -> list[int | Loop | Slide]:
    """The fields of `Naive`, from the slots to the reduced index."""
    c, k = p.c // p.groups, p.k // p.groups
    x_c, (x_n, *x_strides) = activation_strides(p.c, p.size, p.channels_last)
    y_k, (y_n, *y_strides) = activation_strides(p.k, p.out_size, p.channels_last)
    w_c, (w_k, *w_strides) = activation_strides(c, p.filter, p.channels_last)
    x_g, y_g, w_g = c * x_c, k * y_k, k * w_k

    slides = [Slide(Loop(1, 0, 0), Loop(1, 0, 0), 0, 0, 0, 1, 1, 0)] * (3 - p.rank)
    for i, (stride, pad, dilation) in enumerate(zip(p.stride, p.pad, p.dilation, strict=True)):
        x, y, w = (p.size[i], x_strides[i]), (p.out_size[i], y_strides[i]), (p.filter[i], w_strides[i])
        written, summed, sliding, steps = {
            "fwd": (y, w, x, (stride, dilation, -pad, 1)),
            "bwd": (x, w, y, (1, -dilation, pad, stride)),
            "wrw": (w, y, x, (dilation, stride, -pad, 1)),
        }[p.direction]
        slides.append(
            Slide(Loop(written[0], 0, 0, written[1]), Loop(summed[0], 0, summed[1]), *steps, *sliding)
        )

    if p.direction == "fwd":
        outputs = [Loop(p.groups, x_g, w_g, y_g, k), Loop(p.n, x_n, 0, y_n), Loop(k, 0, w_k, y_k, 1)]
        return [program.FIRST, program.SECOND, *outputs, *slides, Loop(c, x_c, w_c)]
    if p.direction == "bwd":
        outputs = [Loop(p.groups, y_g, w_g, x_g, c), Loop(p.n, y_n, 0, x_n), Loop(c, 0, w_c, x_c, 1)]
        return [program.FIRST, program.SECOND, *outputs, *slides, Loop(k, y_k, w_k)]
    outputs = [Loop(p.groups, x_g, y_g, w_g), Loop(k, 0, y_k, w_k), Loop(c, x_c, 0, w_c)]
    return [program.SECOND, program.FIRST, *outputs, *slides, Loop(p.n, x_n, y_n)]
