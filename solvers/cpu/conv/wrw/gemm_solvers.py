"""Backward weights by the universal GEMM: a dynamic solver, and its twin that lists every instance."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, microkernels
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.gemm.instances import TILES, suits
from solvers.cpu.conv.layer import Layer
from solvers.cpu.conv.patches import with_taps_as_channels
from solvers.cpu.conv.wrw import gemm_plan, split_k
from solvers.cpu.micro.product import Microkernel, TileShape


class _WeightGemmSolver(CpuConvSolver):
    algorithm = "implicit_gemm"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.direction != "wrw":
            return split_k.NEEDS_WRW
        return implicit_gemm.applicability(problem)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return split_k.partials_bytes(split_k.gradient_layer(problem), config["split_k"])


class CpuGemmWrw(_WeightGemmSolver):
    """Config: what the `vectors` run along ("channels" only for 1x1), `split_k`, and a `microkernel`."""

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _forms(ctx, problem)[0][0])

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        return split_k.with_other_splits(problem, (config for _, _, config in _forms(ctx, problem)))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        named = microkernels.choices(config, _microkernels(ctx, problem))
        return split_k.validity(problem, config, vectors=_choices(problem), **named)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        layer = _layer(problem, config["vectors"], microkernels.named(ctx, problem, config))
        return gemm_plan.plan(ctx, layer, layer.tile(ctx.target.isa), config["split_k"])


class CpuCkWrw(_WeightGemmSolver):
    """In the style of Composable Kernel. Config: the `instance`, which names a tile, and `split_k`."""

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_CK

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        layer = split_k.gradient_layer(problem)
        defaults = (
            {"instance": name, "split_k": gemm_plan.estimate(ctx, layer, tile).split_k}
            for name, tile in _instances(ctx, problem).items()
        )
        return split_k.with_other_splits(problem, defaults)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        return split_k.validity(problem, config, instance=list(_instances(ctx, problem)))

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        tile = _instances(ctx, problem)[config["instance"]]
        return gemm_plan.plan(ctx, split_k.gradient_layer(problem), tile, config["split_k"])


def _instances(ctx: mi.Context, problem: mi.ConvProblem) -> dict[str, TileShape]:
    filters = problem.k // problem.groups
    return {f"tile{tile.rows}x{tile.vectors}": tile for tile in TILES if suits(tile, ctx.target.isa, filters)}


def _choices(problem: mi.ConvProblem) -> tuple[str, ...]:
    return (
        ("channels", "filters") if gemm_plan.is_pointwise(split_k.gradient_layer(problem)) else ("filters",)
    )


def _microkernels(ctx: mi.Context, problem: mi.ConvProblem) -> list[Microkernel]:
    offered = microkernels.offered(ctx, problem)
    return offered if gemm_plan.has_images_to_pair(split_k.gradient_layer(problem)) else offered[:1]


def _layer(problem: mi.ConvProblem, vectors: str, microkernel: Microkernel) -> Layer:
    layer = with_taps_as_channels(split_k.gradient_layer(problem)).using(microkernel)
    return gemm_plan.exchanged(layer) if vectors == "channels" else layer


def _forms(ctx: mi.Context, problem: mi.ConvProblem) -> list[microkernels.Estimate[mi.Config]]:
    """The cycles and the config of each microkernel and choice of `vectors`."""
    forms = []
    for microkernel, vectors in itertools.product(_microkernels(ctx, problem), _choices(problem)):
        layer = _layer(problem, vectors, microkernel)
        estimate = gemm_plan.estimate(ctx, layer, layer.tile(ctx.target.isa))
        config = microkernels.naming(microkernel, vectors=vectors, split_k=estimate.split_k)
        forms.append((estimate.cycles, microkernel, config))
    return microkernels.ranked(forms)
