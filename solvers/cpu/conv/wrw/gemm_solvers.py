"""Backward weights by the universal GEMM: a dynamic solver, and its twin that lists every instance."""

from __future__ import annotations

from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.gemm.instances import TILES, suits
from solvers.cpu.conv.layer import Layer
from solvers.cpu.conv.wrw import gemm_plan, split_k
from solvers.cpu.conv.wrw.gemm_plan import Estimate
from solvers.cpu.micro.multiply import TileShape, tile_for


class _WeightGemmSolver(CpuConvSolver):
    algorithm = "implicit_gemm"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.direction != "wrw":
            return split_k.NEEDS_WRW
        return implicit_gemm.applicability(problem)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return split_k.partials_bytes(split_k.gradient_layer(problem), config["split_k"])


class CpuGemmWrw(_WeightGemmSolver):
    """Config: what the `vectors` run along, and `split_k`. Only a 1x1 filter can take "channels"."""

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _forms(ctx, problem)[0][0].cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        forms = _forms(ctx, problem)
        defaults = ({"vectors": vectors, "split_k": estimate.split_k} for estimate, vectors in forms)
        return split_k.with_other_splits(problem, defaults)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        is_pointwise = gemm_plan.is_pointwise(split_k.gradient_layer(problem))
        choices = ["filters", "channels"] if is_pointwise else ["filters"]
        return split_k.validity(problem, config, vectors=choices)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        layer = _layer(problem, config["vectors"])
        return gemm_plan.plan(ctx, layer, tile_for(ctx.target.isa, layer.filters), config["split_k"])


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


def _layer(problem: mi.ConvProblem, vectors: str) -> Layer:
    layer = split_k.gradient_layer(problem)
    return gemm_plan.exchanged(layer) if vectors == "channels" else layer


def _forms(ctx: mi.Context, problem: mi.ConvProblem) -> list[tuple[Estimate, str]]:
    """The estimate of each choice of `vectors`, quickest first."""
    layers = {"filters": (layer := split_k.gradient_layer(problem))}
    if gemm_plan.is_pointwise(layer):
        layers["channels"] = gemm_plan.exchanged(layer)
    return sorted(
        (gemm_plan.estimate(ctx, form, tile_for(ctx.target.isa, form.filters)), vectors)
        for vectors, form in layers.items()
    )
