"""Convolution through the FFT, whose cost hardly depends on the size of the filter."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import NEEDS_FLOAT, CpuConvSolver
from solvers.cpu.conv.fft.planning import Tiles, tiles_of
from solvers.cpu.conv.fft.running import DataRun, GradientRun

_FEWEST_TAPS = 32
_TILE_SPANS = (2, 4, 16, 128)
_LARGEST_WORKSPACE_BYTES = 1 << 30
_MOST_TILES = 1 << 20

_NEEDS_LARGE_FILTER = mi.Refusal(f"needs a filter of at least {_FEWEST_TAPS} taps")


class CpuFft(CpuConvSolver):
    """Overlap-save in every direction. Config: `tile_spans`, the longest tile in lengths of the filter."""

    algorithm = "fft"
    traits = mi.Traits(accuracy="standard")

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if math.prod(problem.filter) < _FEWEST_TAPS:
            return _NEEDS_LARGE_FILTER
        if problem.dtype == "int8":
            return NEEDS_FLOAT
        if max(problem.stride) > 1:
            return mi.Refusal("needs a stride of 1")
        if not _choices(problem, ctx.threads):
            return mi.Refusal(
                f"would need over {_LARGEST_WORKSPACE_BYTES >> 30} GB, or {_MOST_TILES} tiles an image"
            )
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        best = next(iter(_choices(problem, ctx.threads).values()))
        return costs.wti(ctx, problem, ctx.threads * best.elapsed_cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        return ({"tile_spans": tile_spans} for tile_spans in _choices(problem, ctx.threads))

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return sum(_choices(problem, ctx.threads)[config["tile_spans"]].parts)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        tiles = _choices(problem, ctx.threads)[config["tile_spans"]]
        return mi.Plan(GradientRun(tiles)) if problem.direction == "wrw" else DataRun(ctx, tiles).plan()


@functools.lru_cache(maxsize=256)
def _choices(problem: mi.ConvProblem, threads: int) -> dict[int, Tiles]:
    """The distinct tilings within the limits, quickest first."""
    choices: dict[int, Tiles] = {}
    sides = None
    for tile_spans in _TILE_SPANS:
        tiles = tiles_of(problem, tile_spans, threads)
        fits = tiles.number <= _MOST_TILES * problem.n and sum(tiles.parts) <= _LARGEST_WORKSPACE_BYTES
        if fits and tiles.sides != sides:
            choices[tile_spans], sides = tiles, tiles.sides
        if tiles.number == problem.n:
            break
    return dict(sorted(choices.items(), key=lambda choice: choice[1].elapsed_cycles))
