"""Depthwise convolutions, with any channel multiplier, and those of other narrow groups."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, depthwise_plan, split_k
from solvers.cpu.conv.base import CpuConvSolver, float_data_refusal
from solvers.cpu.conv.blocking import LARGEST_PIECE_BYTES
from solvers.cpu.conv.depthwise_form import Form
from solvers.cpu.conv.layer import layer_of

_WIDEST_GROUP = 16
_MOST_GROUP_WEIGHTS = 1 << 16

_NEEDS_GROUPS = mi.Refusal("needs more than one group")
_NEEDS_NARROW_GROUPS = mi.Refusal(f"needs at most {_WIDEST_GROUP} channels or filters in a group")


class _NarrowGroupSolver(CpuConvSolver):
    algorithm = "depthwise"

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        best = next(iter(_forms(problem, ctx.target.lanes).values()))
        return costs.wti(ctx, problem, best.cycles(problem.direction == "wrw"))


class CpuDepthwise(_NarrowGroupSolver):
    """Forward and backward data. Config: whether `vectors` run along the groups, or one group's filters."""

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        refusal = float_data_refusal(problem)
        return _applicability(ctx, problem) if refusal is None else refusal

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        return ({"vectors": vectors} for vectors in _forms(problem, ctx.target.lanes))

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return depthwise_plan.plan(ctx, _forms(problem, ctx.target.lanes)[config["vectors"]])


class CpuDepthwiseWrw(_NarrowGroupSolver):
    """Backward weights. Config: what the `vectors` run along, and `split_k`."""

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        return _applicability(ctx, problem) if problem.direction == "wrw" else split_k.NEEDS_WRW

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        defaults = (
            {"vectors": vectors, "split_k": depthwise_plan.gradient_cut(ctx, form).split_k}
            for vectors, form in _forms(problem, ctx.target.lanes).items()
        )
        return split_k.with_other_splits(problem, defaults)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        return split_k.validity(problem, config, "vectors", list(_forms(problem, ctx.target.lanes)))

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return split_k.partials_bytes(layer_of(problem), config["split_k"])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        form = _forms(problem, ctx.target.lanes)[config["vectors"]]
        return depthwise_plan.gradient_plan(ctx, form, config["split_k"])


def _applicability(ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
    if problem.groups == 1:
        return _NEEDS_GROUPS
    if min(problem.c, problem.k) > _WIDEST_GROUP * problem.groups:
        return _NEEDS_NARROW_GROUPS
    if layer_of(problem).weights.group > _MOST_GROUP_WEIGHTS:
        return mi.Refusal(f"needs at most {_MOST_GROUP_WEIGHTS} weights in a group")
    if not _forms(problem, ctx.target.lanes):
        return mi.Refusal("the dilated filter, or the stride, covers too much to stage")
    return True


@functools.lru_cache(maxsize=256)
def _forms(problem: mi.ConvProblem, lanes: int) -> dict[str, Form]:
    """The choices of `vectors` that can win, quickest first."""
    is_gradient = problem.direction == "wrw"
    layer = split_k.gradient_layer(problem) if is_gradient else layer_of(problem)
    choices = ["groups"] * (layer.filters < lanes) + ["filters"] * (layer.filters > 1)
    forms = [(vectors, Form(layer, vectors, lanes)) for vectors in choices]
    forms = [each for each in forms if each[1].smallest_box_bytes <= LARGEST_PIECE_BYTES // 2]
    return dict(sorted(forms, key=lambda each: each[1].cycles(is_gradient)) if len(forms) > 1 else forms)
