"""A 1x1 convolution is a matrix product."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import CpuConvSolver, float_data_refusal, is_pointwise, validity
from solvers.cpu.conv.blocking import SHARINGS
from solvers.cpu.conv.gemm import implicit_gemm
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
        return implicit_gemm.applicability(problem) if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _forms(problem, ctx.target.lanes)[0][0])

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        for _, vectors in _forms(problem, ctx.target.lanes):
            for shared in implicit_gemm.sharings(_layer(problem, vectors)):
                yield {"vectors": vectors, "shared": shared}

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        return validity(config, vectors=_choices(problem), shared=SHARINGS)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return implicit_gemm.workspace_bytes(ctx, _layer(problem, config["vectors"]), config["shared"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return implicit_gemm.plan(ctx, _layer(problem, config["vectors"]), config["shared"])


def _choices(problem: mi.ConvProblem) -> tuple[str, ...]:
    is_planar = not problem.channels_last and max(problem.size) > 1
    return ("filters", "pixels") if is_planar and problem.groups == 1 == max(problem.stride) else ("filters",)


def _layer(problem: mi.ConvProblem, vectors: str) -> Layer:
    layer = layer_of(problem)
    return layer.exchanged() if vectors == "pixels" else layer


@functools.lru_cache(maxsize=256)
def _forms(problem: mi.ConvProblem, lanes: int) -> list[tuple[float, str]]:
    """The cycles of each choice of `vectors`, fewest first."""
    return sorted([(cycles(problem, vectors, lanes), vectors) for vectors in _choices(problem)])


def cycles(p: mi.ConvProblem, vectors: str, lanes: int) -> float:
    """Most layers of most networks are plain products, so theirs come without building a `Layer`."""
    pixels = math.prod(p.size)
    if p.groups > 1 or max(p.stride) > 1 or min(pixels, p.c, p.k) == 1:
        return implicit_gemm.cycles(_layer(p, vectors), lanes)
    is_forward, copy, transpose = p.direction == "fwd", costs.move(1), costs.move(1, is_copy=False)
    channels, filters = (p.c, p.k) if is_forward else (p.k, p.c)
    conversion = 0 if p.dtype == "fp32" else copy
    if vectors == "pixels":
        staging = filters / p.n * (conversion if is_forward else transpose)
        return p.n * costs.gemm(
            lanes,
            rows=filters,
            channels=channels,
            filters=pixels,
            packing=copy,
            staging=staging,
            scattering=conversion,
        )
    rows, moving, packing = (
        p.n * pixels,
        conversion if p.channels_last else transpose,
        transpose if is_forward else copy,
    )
    return costs.gemm(
        lanes,
        rows=rows,
        channels=channels,
        filters=filters,
        packing=packing,
        staging=rows * moving,
        scattering=moving,
    )
