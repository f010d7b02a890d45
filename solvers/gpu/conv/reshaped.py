"""Convolutions with too few channels to fill a tile, reshaped until they do."""

import math

import miopen_py as mi
from solvers.gpu.conv import tiles
from solvers.gpu.conv.gemm import GemmSolver
from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.conv.planning.routes import Route
from solvers.gpu.device.launch import ALIGNMENT

_MOST_FOLDED_CHANNELS = 8
_WIDEST_FOLDED_FILTER = 32
_WIDEST_MERGED_GROUP = 32


class _Reshaped(GemmSolver):
    def offers_alternatives(self, problem: mi.ConvProblem) -> bool:
        return True

    def most_slices(self, problem: mi.ConvProblem) -> int:
        # Their weight gradients are a few tiles, which only many slices can spread over the card.
        return 512 if problem.direction == "wrw" else 1


class GpuFewChannels(_Reshaped):
    """A network's first layer: each row of the filter becomes one tap with many channels."""

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        if problem.c > _MOST_FOLDED_CHANNELS or problem.groups > 1:
            return mi.Refusal(f"needs one group of at most {_MOST_FOLDED_CHANNELS} input channels")
        if not 1 < problem.filter[-1] <= _WIDEST_FOLDED_FILTER or problem.dilation[-1] > 1:
            return mi.Refusal(f"needs undilated filter rows of 2 to {_WIDEST_FOLDED_FILTER} taps")
        return None

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.FEW_CHANNELS[problem.direction]

    def route(self, problem: mi.ConvProblem, tile: Tile, staging: str) -> Route:
        return Route(tile.loads, staging, fold_rows=True)


class GpuMergedGroups(_Reshaped):
    """Small groups side by side in one tile, with zero weights between them."""

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        if problem.groups == 1 or _group_width(problem) > _WIDEST_MERGED_GROUP:
            return mi.Refusal(f"needs several groups of at most {_WIDEST_MERGED_GROUP} channels")
        return None

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.MERGED_GROUPS[problem.direction]

    def route(self, problem: mi.ConvProblem, tile: Tile, staging: str) -> Route:
        merged = min(max(tile.block_n // _group_width(problem), 1), problem.groups)
        # Boxes are clipped at the tensor's edge, so their last group may be short.
        if not (tile.loads == "box" and _is_aligned(problem, merged)):
            while problem.groups % merged:
                merged -= 1
        return Route(tile.loads, staging, merged_groups=merged)


def _is_aligned(problem: mi.ConvProblem, merged: int) -> bool:
    """Whether every pixel and every merged group starts on a vector, so that no copy pads them."""
    channels = math.gcd(problem.c, problem.k) // problem.groups * math.gcd(problem.groups, merged)
    return channels * mi.ITEM_SIZES[problem.dtype] % ALIGNMENT == 0


def _group_width(problem: mi.ConvProblem) -> int:
    return max(problem.c, problem.k) // problem.groups
