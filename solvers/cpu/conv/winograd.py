"""Winograd's minimal filtering, for small filters of any stride or dilation."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv import costs, winograd_plan
from solvers.cpu.conv.base import STANDARD, CpuConvSolver, float_data_refusal
from solvers.cpu.conv.blocking import Blocking, blocked_plan, ceil_div
from solvers.cpu.conv.cook_toom import MOST_POINTS, magnification, part_taps, products
from solvers.cpu.conv.layer import Axis, Layer, trimmed_layer_of
from solvers.cpu.conv.winograd_plan import Tiling, interleaving

# Each tile is a compile, so the heuristic keeps to a few. Tuning tries the best of them all.
_USUAL_TILES = (2, 4, 7)
_TILES = (2, 3, 4, 5, 6, 7, 8)
_TUNED_TILINGS = 3
_MOST_MAGNIFICATION = 125.0  # leaves errors under half of fp32's bound
_MOST_PRODUCTS = 24  # along one axis
_MOST_TILES_PER_CELL = 1024
_MOST_D_TAPS = 7
_SHARINGS = ("weights", "input", "none")


class Side(NamedTuple):
    """One axis under one tile."""

    tile: int
    tiles: int
    products: int
    magnification: float


class _Estimate(NamedTuple):
    cycles: float
    tile_h: int
    tile_w: int
    shared: str
    prepares: bool


class CpuWinograd(CpuConvSolver):
    """F(`tile_h` x `tile_w`) over h and w, such as F(2x2) and F(4x4), with a direct sum along d.

    Config: the two tiles, and which transformed operand is `shared`.
    """

    algorithm = "winograd"
    traits = STANDARD

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if (refusal := float_data_refusal(problem)) is not None:
            return refusal
        if (refusal := shape_refusal(trimmed_layer_of(problem))) is not None:
            return refusal
        if not _usual_estimates(problem, ctx.target.lanes):
            return mi.Refusal(
                f"needs between 2 and {MOST_POINTS - 1} taps to a stride, and at most 8 on both axes"
            )
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _usual_estimates(problem, ctx.target.lanes)[0].cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        def config(estimate: _Estimate, shared: str) -> mi.Config:
            return {"tile_h": estimate.tile_h, "tile_w": estimate.tile_w, "shared": shared}

        default = _usual_estimates(problem, ctx.target.lanes)[0]
        yield config(default, default.shared)
        squarish = (e for e in _estimates(problem, ctx.target.lanes, _TILES) if _is_squarish(problem, e))
        others = [e for e in squarish if e != default][:_TUNED_TILINGS]
        yield from (config(estimate, estimate.shared) for estimate in others)
        yield from (config(default, shared) for shared in _SHARINGS if shared != default.shared)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != {"tile_h", "tile_w", "shared"} or config["shared"] not in _SHARINGS:
            return mi.Refusal(f"needs tile_h, tile_w, and shared as one of {', '.join(_SHARINGS)}")
        tiles = config["tile_h"], config["tile_w"]
        if any(type(tile) is not int for tile in tiles) or _estimate_of(ctx, problem, config) is None:
            return mi.Refusal("this filter has no such tile within the accuracy bound")
        return True

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return _cut(ctx, problem, config)[1].workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        tiling, blocking, prepares = _cut(ctx, problem, config)
        return blocked_plan(ctx, blocking, winograd_plan.algorithm_of(ctx, tiling, blocking), prepares)


_NEEDS_TAPS = mi.Refusal("needs a filter larger than 1x1")


def shape_refusal(layer: Layer) -> mi.Refusal | None:
    if layer.taps == 1:
        return _NEEDS_TAPS
    _, d, h, w = layer.axes
    if min(layer.channels, layer.filters) < 4 and layer.groups > 1:
        return mi.Refusal("needs at least 4 channels and filters in a group")
    if d.taps > _MOST_D_TAPS or (d.backward and d.stride > 1):
        return mi.Refusal(f"along the depth, needs at most {_MOST_D_TAPS} taps and, backward, a stride of 1")
    if any(
        axis.stride > 1 and (interleaving(axis) > 1 or axis.stride > min(axis.out_size, 8)) for axis in (h, w)
    ):
        return mi.Refusal("a stride must be small, and cannot be combined with a dilation")
    if interleaving(h) * interleaving(w) > _MOST_TILES_PER_CELL:
        return mi.Refusal(f"needs dilations whose product is at most {_MOST_TILES_PER_CELL}")
    return None


def _is_squarish(problem: mi.ConvProblem, estimate: _Estimate) -> bool:
    """Unequal tiles pay only where the axes differ."""
    _, _, h, w = trimmed_layer_of(problem).axes
    return estimate.tile_h == estimate.tile_w or (h.out_size, h.taps, h.stride) != (
        w.out_size,
        w.taps,
        w.stride,
    )


def _cut(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> tuple[Tiling, Blocking, bool]:
    estimate = _estimate_of(ctx, problem, config)
    assert estimate is not None, "the config has not been validated"
    tiling = Tiling(trimmed_layer_of(problem), estimate.tile_h, estimate.tile_w)
    blocking = winograd_plan.blocking_of(ctx, tiling, config["shared"], estimate.cycles)
    return tiling, blocking, estimate.prepares or config["shared"] == "weights"


def _estimate_of(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> _Estimate | None:
    layer = trimmed_layer_of(problem)
    tiles = (config["tile_h"], config["tile_w"])
    h, w = (
        [side for side in sides(axis, (tile,) if tile in _TILES else ()) if side.tile == tile]
        for axis, tile in zip(layer.axes[2:], tiles, strict=True)
    )
    return next(iter(_paired(layer, h, w, ctx.target.lanes, problem.constant_weights)), None)


@functools.lru_cache(maxsize=256)
def _usual_estimates(problem: mi.ConvProblem, lanes: int) -> list[_Estimate]:
    return _estimates(problem, lanes, _USUAL_TILES)


def _estimates(problem: mi.ConvProblem, lanes: int, tiles: tuple[int, ...]) -> list[_Estimate]:
    """Of every allowed pair of tiles, quickest first."""
    layer = trimmed_layer_of(problem)
    h, w = (sides(axis, tiles) for axis in layer.axes[2:])
    return sorted(_paired(layer, h, w, lanes, problem.constant_weights))


def sides(axis: Axis, tiles: tuple[int, ...]) -> list[Side]:
    cells, spread = ceil_div(axis.out_size, axis.out_advance), interleaving(axis)
    return [
        Side(tile, ceil_div(cells, tile * spread) * spread, count, error)
        for tile, count, error in _schemes(axis.taps, axis.stride, tiles)
    ]


@functools.lru_cache(maxsize=256)
def _schemes(taps: int, stride: int, tiles: tuple[int, ...]) -> list[tuple[int, int, float]]:
    parts = part_taps(Axis(taps=taps, stride=stride))
    schemes = [
        (tile, sum(products(tile, part) for part in parts), magnification(tile, parts[0]))
        for tile in (tiles if parts[0] > 1 else (1,))
    ]
    return [scheme for scheme in schemes if scheme[1] <= _MOST_PRODUCTS]


def _paired(
    layer: Layer, along_h: list[Side], along_w: list[Side], lanes: int, is_bound: bool
) -> list[_Estimate]:
    n, d, h_axis, w_axis = layer.axes
    channels, filters = ceil_div(layer.channels, lanes), ceil_div(layer.filters, lanes)
    slices, weights = n.out_size * d.out_size, d.taps * layer.channels * filters
    fixed = costs.TASK
    if layer.dtype != "fp32" or layer.input.channel != 1 or layer.channels % lanes:
        fixed += costs.move(1.3 * n.in_size * d.in_size * h_axis.in_size * w_axis.in_size * channels, False)
    if not layer.has_native_output or layer.filters % lanes:
        fixed += costs.move(slices * h_axis.out_size * w_axis.out_size * filters, False)
    packing = costs.move(weights * h_axis.taps * w_axis.taps, False)
    estimates = []
    for h in along_h:
        for w in along_w:
            if h.magnification * w.magnification > _MOST_MAGNIFICATION or h.tile == w.tile == 1:
                continue
            planes, tiles = h.products * w.products, slices * h.tiles * w.tiles
            shares_input = tiles * d.stride < layer.filters * d.taps
            multiplying = planes * costs.multiply(tiles, filters, d.taps * layer.channels, d.taps + 1)
            making = packing + planes * weights * (
                costs.NEAR_TRANSFORM if shares_input else costs.FAR_TRANSFORM
            )
            kept = max(multiplying, planes * weights * costs.stream(lanes))
            cycles = min(kept, multiplying + making) if is_bound else multiplying + making
            passes = 1 if min(h.products, w.products) == 1 else 2
            vectors = tiles * planes * (channels * d.stride * (1 + (d.taps > 1) / 2) + filters)
            cycles += vectors * (costs.FAR_TRANSFORM + passes) + tiles * costs.TILE + fixed
            shared = "input" if shares_input else "weights"
            estimates.append(
                _Estimate(layer.groups * cycles, h.tile, w.tile, shared, kept < multiplying + making)
            )
    return estimates
