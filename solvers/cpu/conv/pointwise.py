"""A 1x1 convolution is a matrix product."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, implicit_gemm
from solvers.cpu.conv.base import CpuConvSolver, float_data_refusal, is_pointwise
from solvers.cpu.conv.layer import Layer, layer_of

_NEEDS_POINTWISE = mi.Refusal("needs a 1x1 filter without padding")


class CpuGemm1x1(CpuConvSolver):
    """Config: what the `vectors` run along, and which operand is `shared`.

    With channels first, vectors along the pixels spare both transpositions.
    """

    algorithm = "gemm"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if not is_pointwise(problem):
            return _NEEDS_POINTWISE
        refusal = float_data_refusal(problem)
        return implicit_gemm.applicability(layer_of(problem)) if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _forms(problem, ctx.target.lanes)[0][0])

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        for _, vectors in _forms(problem, ctx.target.lanes):
            for shared in implicit_gemm.sharings(_layer(problem, vectors)):
                yield {"vectors": vectors, "shared": shared}

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return implicit_gemm.workspace_bytes(ctx, _layer(problem, config["vectors"]), config["shared"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return implicit_gemm.plan(ctx, _layer(problem, config["vectors"]), config["shared"])


def _layer(problem: mi.ConvProblem, vectors: str) -> Layer:
    layer = layer_of(problem)
    return layer.exchanged() if vectors == "pixels" else layer


@functools.lru_cache(maxsize=256)
def _forms(problem: mi.ConvProblem, lanes: int) -> list[tuple[float, str]]:
    """The cycles of each choice of `vectors`, fewest first."""
    choices = ["filters"]
    is_planar = not problem.channels_last and max(problem.size) > 1
    if is_planar and problem.groups == 1 and max(problem.stride) == 1:
        choices.append("pixels")
    return sorted((implicit_gemm.cycles(_layer(problem, vectors), lanes), vectors) for vectors in choices)
