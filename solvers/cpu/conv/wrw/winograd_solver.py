"""Backward weights by Winograd's minimal filtering."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import STANDARD, CpuConvSolver
from solvers.cpu.conv.winograd.tiles import Pair, allowed_pairs, shape_refusal, sides
from solvers.cpu.conv.wrw import split_k, winograd_plan
from solvers.cpu.conv.wrw.winograd_plan import Estimate, least_split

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
        if (refusal := shape_refusal(problem, split_k.gradient_layer)) is not None:
            return refusal
        return bool(_pairs(problem)) or _NEEDS_TILE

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
                "split_k": winograd_plan.best_split(ctx, layer, each),
            }
            for each in estimates
        )
        configs = split_k.with_other_splits(problem, defaults)
        yield next(configs)
        yield from (config for config in configs if self.IsValidConfig(ctx, problem, config))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        verdict = split_k.validity(
            problem, config, tile_h=(1, *_TILES), tile_w=(1, *_TILES), shared=_SHARINGS
        )
        if not verdict:
            return verdict
        if (pair := _pairs(problem).get((config["tile_h"], config["tile_w"]))) is None:
            return mi.Refusal("this filter has no such tile within the accuracy bound")
        if config["split_k"] < (least := least_split(split_k.gradient_layer(problem), *pair)):
            return mi.Refusal(f"needs a split_k of at least {least} to stay within the accuracy bound")
        return True

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        if config["shared"] == "none":
            return split_k.partials_bytes(split_k.gradient_layer(problem), config["split_k"])
        return _cut(ctx, problem, config).workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return winograd_plan.plan(ctx, _cut(ctx, problem, config))


def _cut(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> winograd_plan.Cut:
    layer, pair = split_k.gradient_layer(problem), _pairs(problem)[config["tile_h"], config["tile_w"]]
    chosen = winograd_plan.estimate(layer, *pair, ctx.target.lanes)._replace(shared=config["shared"])
    return winograd_plan.cut_of(ctx, layer, chosen, config["split_k"])


@functools.lru_cache(maxsize=256)
def _pairs(problem: mi.ConvProblem) -> dict[tuple[int, int], Pair]:
    """Every allowed pair of tiles, by their sizes."""
    layer = split_k.gradient_layer(problem)
    return {
        (h.tile, w.tile): (h, w)
        for h, w in allowed_pairs(*(sides(axis, _TILES) for axis in layer.axes[2:]))
        if split_k.is_affordable(layer, 1 << (least_split(layer, h, w) - 1).bit_length())
    }


@functools.lru_cache(maxsize=256)
def _estimates(problem: mi.ConvProblem, lanes: int) -> list[Estimate]:
    """Of those pairs, quickest first."""
    layer = split_k.gradient_layer(problem)
    return sorted(winograd_plan.estimate(layer, h, w, lanes) for h, w in _pairs(problem).values())
