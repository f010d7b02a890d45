"""Backward weights by Winograd's minimal filtering."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, split_k, weight_winograd_plan
from solvers.cpu.conv.base import STANDARD, CpuConvSolver
from solvers.cpu.conv.weight_winograd_plan import Estimate
from solvers.cpu.conv.winograd_tiles import allowed_pairs, shape_refusal, sides

_TILES = (2, 4, 7)
_TUNED_TILINGS = 3
_SHARINGS = ("none", "dy")
_NEEDS_TILE = mi.Refusal("this filter has no tile within the accuracy bound")


class CpuWinogradWrw(CpuConvSolver):
    """Tiles of `tile_h` x `tile_w` elements of dy, such as F(2x2) and F(4x4), with a direct sum along d.

    Config: the two tiles, whether the transformed dy is `shared`, and `split_k`.
    """

    algorithm = "winograd"
    traits = STANDARD

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.direction != "wrw":
            return split_k.NEEDS_WRW
        if (refusal := shape_refusal(split_k.gradient_layer(problem))) is not None:
            return refusal
        return True if _estimates(problem, ctx.target.lanes) else _NEEDS_TILE

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _estimates(problem, ctx.target.lanes)[0].cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        layer = split_k.gradient_layer(problem)
        estimates = _estimates(problem, ctx.target.lanes)[:_TUNED_TILINGS]
        if estimates[0].shared == "dy":
            estimates.append(estimates[0]._replace(shared="none"))
        defaults = (
            {
                "tile_h": each.tile_h,
                "tile_w": each.tile_w,
                "shared": each.shared,
                "split_k": weight_winograd_plan.best_split(ctx, layer, each),
            }
            for each in estimates
        )
        configs = split_k.with_other_splits(problem, defaults)
        yield next(configs)
        yield from (config for config in configs if self.IsValidConfig(ctx, problem, config))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != {"tile_h", "tile_w", "shared", "split_k"} or config["shared"] not in _SHARINGS:
            return mi.Refusal("needs tile_h, tile_w, split_k, and shared as none or dy")
        if (chosen := _chosen(ctx, problem, config)) is None:
            return mi.Refusal("this filter has no such tile within the accuracy bound")
        validity = split_k.split_validity(problem, config["split_k"])
        if validity and config["split_k"] < chosen.least_split:
            return mi.Refusal(
                f"needs a split_k of at least {chosen.least_split} to stay within the accuracy bound"
            )
        return validity

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        if config["shared"] == "none":
            return split_k.partials_bytes(split_k.gradient_layer(problem), config["split_k"])
        return _cut(ctx, problem, config).workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return weight_winograd_plan.plan(ctx, _cut(ctx, problem, config))


def _chosen(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Estimate | None:
    for estimate in _estimates(problem, ctx.target.lanes):
        if (estimate.tile_h, estimate.tile_w) == (config["tile_h"], config["tile_w"]):
            return estimate._replace(shared=config["shared"])
    return None


def _cut(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> weight_winograd_plan.Cut:
    chosen = _chosen(ctx, problem, config)
    assert chosen is not None, "the config has not been validated"
    return weight_winograd_plan.cut_of(ctx, split_k.gradient_layer(problem), chosen, config["split_k"])


@functools.lru_cache(maxsize=256)
def _estimates(problem: mi.ConvProblem, lanes: int) -> list[Estimate]:
    """Of every allowed pair of tiles, quickest first."""
    layer = split_k.gradient_layer(problem)
    pairs = allowed_pairs(*(sides(axis, _TILES) for axis in layer.axes[2:]))
    estimates = (weight_winograd_plan.estimate(layer, h, w, lanes) for h, w in pairs)
    return sorted(
        each for each in estimates if split_k.is_affordable(layer, 1 << (each.least_split - 1).bit_length())
    )
