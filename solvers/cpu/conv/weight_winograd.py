"""Backward weights by Winograd's minimal filtering."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs, split_k, weight_winograd_plan
from solvers.cpu.conv.base import STANDARD, CpuConvSolver
from solvers.cpu.conv.blocking import useful_threads
from solvers.cpu.conv.layer import Layer
from solvers.cpu.conv.weight_winograd_plan import Estimate
from solvers.cpu.conv.winograd_tiles import shape_refusal, sides

_TILES = (2, 4, 7)
_MOST_MAGNIFICATION = 125.0
_SHARINGS = ("none", "dy")
_TUNED = 4
_FIELDS = ("tile_h", "tile_w", "shared", "split_k")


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
        return bool(_estimates(ctx, problem)) or mi.Refusal(
            "this filter has no tile within the accuracy bound"
        )

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _estimates(ctx, problem)[0].cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        best = _estimates(ctx, problem)[:_TUNED]
        yield from map(_config, best)
        for split in split_k.nearby_splits(split_k.gradient_layer(problem), best[0].split_k):
            yield _config(best[0]._replace(split_k=split))

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if config.keys() != set(_FIELDS):
            return mi.Refusal(f"needs {', '.join(_FIELDS)}")
        if _chosen(ctx, problem, config) is None:
            return mi.Refusal("needs tiles within the accuracy bound, and shared as none or dy")
        return split_k.split_validity(split_k.gradient_layer(problem), config["split_k"])

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        if config["shared"] == "none":
            return split_k.partials_bytes(split_k.gradient_layer(problem), config["split_k"])
        return _cut(ctx, problem, config).workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return weight_winograd_plan.plan(ctx, _cut(ctx, problem, config))


def _config(estimate: Estimate) -> mi.Config:
    return {field: getattr(estimate, field) for field in _FIELDS}


def _chosen(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Estimate | None:
    for estimate in _estimates(ctx, problem):
        if _config(chosen := estimate._replace(split_k=config["split_k"])) == config:
            return chosen
    return None


def _cut(ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> weight_winograd_plan.Cut:
    chosen = _chosen(ctx, problem, config)
    assert chosen is not None, "the config has not been validated"
    return weight_winograd_plan.cut_of(ctx, split_k.gradient_layer(problem), chosen)


def _estimates(ctx: mi.Context, problem: mi.ConvProblem) -> list[Estimate]:
    """Of every allowed pair of tiles and sharing, quickest first."""
    threads = useful_threads(ctx, ctx.target.arithmetic_cycles(problem))
    return _ranked(split_k.gradient_layer(problem), ctx.target.lanes, threads)


@functools.lru_cache(maxsize=256)
def _ranked(layer: Layer, lanes: int, threads: int) -> list[Estimate]:
    along_h, along_w = (sides(axis, _TILES) for axis in layer.axes[2:])
    return sorted(
        weight_winograd_plan.estimate(layer, h, w, shared, lanes, threads)
        for h in along_h
        for w in along_w
        if h.magnification * w.magnification <= _MOST_MAGNIFICATION and h.tile * w.tile > 1
        for shared in _SHARINGS
    )
