"""The direct convolution, for any filter but the plain 1x1."""

from __future__ import annotations

from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, microkernels
from solvers.cpu.conv.base import NEEDS_DATA_DIRECTION, CpuConvSolver, is_pointwise, validity
from solvers.cpu.conv.blocking import SHARINGS
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.layer import Layer, trimmed_layer_of
from solvers.cpu.conv.patches import with_taps_as_channels

_IS_A_GEMM = mi.Refusal("a 1x1 filter without padding is a plain GEMM")


class CpuDirect(CpuConvSolver):
    """An implicit GEMM. Config: which operand is `shared`, and a `microkernel`."""

    algorithm = "direct"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if is_pointwise(problem):
            return _IS_A_GEMM
        return NEEDS_DATA_DIRECTION if problem.direction == "wrw" else implicit_gemm.applicability(problem)

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _estimates(ctx, problem)[0][0])

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        for _, microkernel, layer in _estimates(ctx, problem):
            for shared in implicit_gemm.sharings(layer, ctx.threads):
                yield microkernels.naming(microkernel, shared=shared)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        named = microkernels.choices(config, microkernels.offered(ctx, problem))
        return validity(config, shared=SHARINGS, **named)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return implicit_gemm.workspace_bytes(ctx, _layer(ctx, problem, config), config["shared"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return implicit_gemm.plan(ctx, _layer(ctx, problem, config), config["shared"])


def _layer(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Layer:
    return with_taps_as_channels(trimmed_layer_of(problem).using(microkernels.named(ctx, problem, config)))


def _estimates(ctx: mi.Context, problem: mi.ConvProblem) -> list[microkernels.Estimate[Layer]]:
    layers = map(trimmed_layer_of(problem).using, microkernels.offered(ctx, problem))
    return microkernels.ranked(
        (implicit_gemm.team_cycles(ctx, layer, problem.constant_weights), layer.microkernel, layer)
        for layer in map(with_taps_as_channels, layers)
    )
