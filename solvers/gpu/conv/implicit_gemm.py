"""Forward and backward data: dynamic solvers that choose a tile, and twins that list them all."""

import miopen_py as mi
from solvers.gpu.conv import tiles
from solvers.gpu.conv.gemm import CkStyle, GemmSolver
from solvers.gpu.conv.planning.routes import is_1x1


class _Dynamic(GemmSolver):
    """Leaves the other instances to its twin."""

    def offers_alternatives(self, problem: mi.ConvProblem) -> bool:
        return False


class _DataGemm(GemmSolver):
    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.DATA


class GpuImplicitGemmFwd(_Dynamic, _DataGemm):
    directions = ("fwd",)


class GpuImplicitGemmBwd(_Dynamic, _DataGemm):
    directions = ("bwd",)


class GpuCkFwd(CkStyle, _DataGemm):
    directions = ("fwd",)


class GpuCkBwd(CkStyle, _DataGemm):
    directions = ("bwd",)


class GpuGemm1x1(_Dynamic):
    """A plain GEMM over all pixels, by persistent programs that overlap stores with the next loads."""

    algorithm = "gemm"
    directions = ("fwd", "bwd")

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        if not is_1x1(problem) or max(problem.stride) > 1:
            return mi.Refusal("needs a 1x1 filter with stride 1 and no padding")
        return None

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.POINTWISE
