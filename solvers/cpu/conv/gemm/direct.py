"""The direct convolution, for any filter but the plain 1x1."""

from __future__ import annotations

from collections.abc import Iterable

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import CpuConvSolver, float_data_refusal, is_pointwise, validity
from solvers.cpu.conv.blocking import SHARINGS
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.layer import trimmed_layer_of

_IS_A_GEMM = mi.Refusal("a 1x1 filter without padding is a plain GEMM")


class CpuDirect(CpuConvSolver):
    """An implicit GEMM with the processor's best tile. Config: which operand is `shared`."""

    algorithm = "direct"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if is_pointwise(problem):
            return _IS_A_GEMM
        refusal = float_data_refusal(problem)
        return implicit_gemm.applicability(problem) if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, implicit_gemm.cycles(trimmed_layer_of(problem), ctx.target.lanes))

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterable[mi.Config]:
        return ({"shared": shared} for shared in implicit_gemm.sharings(trimmed_layer_of(problem)))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        return validity(config, shared=SHARINGS)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return implicit_gemm.workspace_bytes(ctx, trimmed_layer_of(problem), config["shared"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return implicit_gemm.plan(ctx, trimmed_layer_of(problem), config["shared"])
