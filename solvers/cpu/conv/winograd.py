"""Winograd's minimal filtering, for small filters of any stride or dilation."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, winograd_plan
from solvers.cpu.conv.base import STANDARD, CpuConvSolver, float_data_refusal
from solvers.cpu.conv.blocking import Blocking, blocked_plan
from solvers.cpu.conv.layer import Axis, trimmed_layer_of
from solvers.cpu.conv.winograd_plan import Tiling
from solvers.cpu.conv.winograd_tiles import Estimate, Side, estimates, shape_refusal, sides, summed_along_h

# Each tile is a compile, so the heuristic keeps to a few, by taps and stride. Tuning considers all.
_USUAL_TILES = {(3, 1): (2, 4, 5, 7), (5, 1): (2, 5), (7, 1): (3, 7), (3, 2): (4, 7), (7, 2): (4, 7)}
_TILES = (2, 3, 4, 5, 6, 7, 8)
_TUNED_TILINGS = 3
_SHARINGS = ("weights", "input", "none")

_NO_TILE = mi.Refusal("no tile for this filter saves products within the accuracy bound")


class CpuWinograd(CpuConvSolver):
    """F(`tile_h` x `tile_w`) over h and w, such as F(2x2) and F(4x4). It sums directly along d, and
    along h when `tile_h` is 1.

    Config: the two tiles, and which transformed operand is `shared`.
    """

    algorithm = "winograd"
    traits = STANDARD

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if (refusal := float_data_refusal(problem)) is not None:
            return refusal
        if (refusal := shape_refusal(trimmed_layer_of(problem))) is not None:
            return refusal
        return bool(_estimates(problem, ctx.target.lanes)) or _NO_TILE

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _estimates(problem, ctx.target.lanes)[0].cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        def config(estimate: Estimate, shared: str) -> mi.Config:
            return {"tile_h": estimate.tile_h, "tile_w": estimate.tile_w, "shared": shared}

        default = _estimates(problem, ctx.target.lanes)[0]
        yield config(default, default.shared)
        others = [
            other for other in _estimates(problem, ctx.target.lanes, _TILES, _TILES) if other != default
        ]
        yield from (config(other, other.shared) for other in others[:_TUNED_TILINGS])
        yield from (config(default, shared) for shared in _SHARINGS if shared != default.shared)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != {"tile_h", "tile_w", "shared"} or config["shared"] not in _SHARINGS:
            return mi.Refusal(f"needs tile_h, tile_w, and shared as one of {', '.join(_SHARINGS)}")
        if not all(
            type(config[name]) is int and 1 <= config[name] <= max(_TILES) for name in ("tile_h", "tile_w")
        ):
            return mi.Refusal(f"a tile must be a whole number from 1 to {max(_TILES)}")
        return _estimate_of(ctx, problem, config) is not None or mi.Refusal(
            "this filter has no such tile within the accuracy bound"
        )

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return _cut(ctx, problem, config)[1].workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        tiling, blocking, prepares = _cut(ctx, problem, config)
        return blocked_plan(ctx, blocking, winograd_plan.algorithm_of(ctx, tiling, blocking), prepares)


def _cut(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> tuple[Tiling, Blocking, bool]:
    estimate = _estimate_of(ctx, problem, config)
    assert estimate is not None, "the config has not been validated"
    layer = trimmed_layer_of(problem)
    tiling = Tiling(
        (estimate.tile_h == 1 and summed_along_h(layer)) or layer, estimate.tile_h, estimate.tile_w
    )
    blocking = winograd_plan.blocking_of(ctx, tiling, config["shared"], estimate.cycles)
    return tiling, blocking, estimate.prepares or config["shared"] == "weights"


def _estimate_of(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Estimate | None:
    h, w = config["tile_h"], config["tile_w"]
    for tiles in ((), ((h,), (w,))):  # the usual tiles have been estimated already
        for estimate in _estimates(problem, ctx.target.lanes, *tiles):
            if (estimate.tile_h, estimate.tile_w) == (h, w):
                return estimate
    return None


@functools.lru_cache(maxsize=256)
def _estimates(
    problem: mi.ConvProblem,
    lanes: int,
    tiles_h: tuple[int, ...] = (),
    tiles_w: tuple[int, ...] = (),
) -> list[Estimate]:
    def sides_of(axis: Axis, tiles: tuple[int, ...]) -> list[Side]:
        tiles = tiles or _USUAL_TILES.get((axis.taps, axis.stride), ())
        return sides(axis, tiles) if tiles else sides(axis, (4,)) or sides(axis, (2,))

    layer, is_bound = trimmed_layer_of(problem), problem.constant_weights
    along_h, along_w = sides_of(layer.axes[2], tiles_h), sides_of(layer.axes[3], tiles_w)
    found = estimates(layer, along_h, along_w, lanes, is_bound)
    if tiles_h in ((), (1,), _TILES) and (flat := summed_along_h(layer)):
        found = [estimate for estimate in found if estimate.tile_h > 1]
        found += estimates(flat, sides(flat.axes[2], ()), along_w, lanes, is_bound)
    return sorted(found)
