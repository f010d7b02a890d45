"""Fused problems through a solver that has no epilogue, such as the vendor's or a plug-in."""

import miopen_py as mi
from solvers.gpu.conv.planning import limits
from solvers.gpu.conv.planning.copy_launches import copy_launch
from solvers.gpu.conv.planning.staging import Copy
from solvers.gpu.conv.planning.views import Conv
from solvers.gpu.device.program import Program


class GpuUnfused(mi.UnfusedSolver):
    target = "gpu"
    supports = frozenset({"pad_end"})

    def IsApplicable(self, ctx: mi.Context, problem: mi.FusedConvProblem) -> bool | mi.Refusal:  # type: ignore[override]
        refusal = limits.index_refusal(problem)
        return True if refusal is None else refusal

    def GetEpilogue(self, ctx: mi.Context, problem: mi.FusedConvProblem) -> mi.Plan:
        result = Conv.of(problem).result
        launch = copy_launch(Copy(result, result), problem.fusion)
        return Program(launches=(launch,)).plan(ctx.target.runtime, problem)
