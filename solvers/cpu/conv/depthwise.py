"""Depthwise convolutions, with any channel multiplier, and those of other narrow groups."""

from __future__ import annotations

from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, depthwise_plan, split_k
from solvers.cpu.conv.base import CpuConvSolver, float_data_refusal
from solvers.cpu.conv.blocking import LARGEST_PIECE_BYTES
from solvers.cpu.conv.layer import Layer, layer_of

_WIDEST_GROUP = 16
_MOST_GROUP_WEIGHTS = 1 << 16

_NEEDS_GROUPS = mi.Refusal("needs more than one group")
_NEEDS_NARROW_GROUPS = mi.Refusal(f"needs at most {_WIDEST_GROUP} channels or filters in a group")


class CpuDepthwise(CpuConvSolver):
    """Forward and backward data, with vectors along the groups."""

    algorithm = "depthwise"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        refusal = float_data_refusal(problem)
        return _applicability(ctx, problem) if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, depthwise_plan.cycles(layer_of(problem), ctx.target.lanes, False))

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return depthwise_plan.plan(ctx, layer_of(problem))


class CpuDepthwiseWrw(CpuConvSolver):
    """Backward weights, with vectors along the groups. Config: `split_k`."""

    algorithm = "depthwise"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        return _applicability(ctx, problem) if problem.direction == "wrw" else split_k.NEEDS_WRW

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, depthwise_plan.cycles(layer_of(problem), ctx.target.lanes, True))

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        layer = layer_of(problem)
        best = depthwise_plan.gradient_cut(ctx, layer).split_k
        yield {"split_k": best}
        yield from ({"split_k": other} for other in split_k.nearby_splits(layer, best))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != {"split_k"}:
            return mi.Refusal("needs split_k, and nothing else")
        return split_k.split_validity(layer_of(problem), config["split_k"])

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return split_k.partials_bytes(layer_of(problem), config["split_k"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return depthwise_plan.gradient_plan(ctx, split_k.gradient_layer(problem), config["split_k"])


def _applicability(ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
    if problem.groups == 1:
        return _NEEDS_GROUPS
    if min(problem.c, problem.k) > _WIDEST_GROUP * problem.groups:
        return _NEEDS_NARROW_GROUPS
    layer: Layer = layer_of(problem)
    if layer.weights.group > _MOST_GROUP_WEIGHTS:
        return mi.Refusal(f"needs at most {_MOST_GROUP_WEIGHTS} weights in a group")
    if depthwise_plan.smallest_box_bytes(layer, ctx.target.lanes) > LARGEST_PIECE_BYTES // 2:
        return mi.Refusal("the dilated filter, or the stride, covers too much to stage")
    return True
