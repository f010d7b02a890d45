"""Forward and backward data: dynamic solvers that choose a tile, and twins that list them all."""

from typing import ClassVar

import miopen_py as mi
from solvers.gpu.conv import tiles
from solvers.gpu.conv.gemm import CkStyle, GemmSolver
from solvers.gpu.planning.routes import is_1x1


class _Dynamic(GemmSolver):
    """Leaves the other instances to its twin."""

    def offers_alternatives(self, problem: mi.ConvProblem) -> bool:
        return False


class _DataGemm(GemmSolver):
    direction: ClassVar[str]

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        return (
            None if problem.direction == self.direction else mi.Refusal(f"needs direction {self.direction}")
        )

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.DATA


class GpuImplicitGemmFwd(_Dynamic, _DataGemm):
    direction = "fwd"


class GpuImplicitGemmBwd(_Dynamic, _DataGemm):
    direction = "bwd"


class GpuCkFwd(CkStyle, _DataGemm):
    direction = "fwd"


class GpuCkBwd(CkStyle, _DataGemm):
    direction = "bwd"


class GpuGemm1x1(_Dynamic):
    """A plain GEMM over all pixels, by persistent programs that overlap stores with the next loads."""

    algorithm = "gemm"

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        if problem.direction == "wrw":
            return mi.Refusal("needs direction fwd or bwd")
        if not is_1x1(problem) or max(problem.stride) > 1:
            return mi.Refusal("needs a 1x1 filter with stride 1 and no padding")
        return None

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.POINTWISE
