"""Forward and backward data: dynamic solvers that choose a tile, and twins that list them all."""

from collections.abc import Iterable
from typing import ClassVar

import miopen_py as mi
from solvers.gpu.conv import tiles
from solvers.gpu.conv.gemm import CkStyle, GemmSolver
from solvers.gpu.planning.instance import Instance


class _DataGemm(GemmSolver):
    direction: ClassVar[str]

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        return (
            None if problem.direction == self.direction else mi.Refusal(f"needs direction {self.direction}")
        )

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.DATA


class _OneChoice(GemmSolver):
    """Leaves the rest of the tuning space to its CK-style twin."""

    def alternatives(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterable[Instance]:
        return ()


class GpuImplicitGemmFwd(_OneChoice, _DataGemm):
    direction = "fwd"


class GpuImplicitGemmBwd(_OneChoice, _DataGemm):
    direction = "bwd"


class GpuCkFwd(CkStyle, _DataGemm):
    direction = "fwd"


class GpuCkBwd(CkStyle, _DataGemm):
    direction = "bwd"


class GpuGemm1x1(_OneChoice):
    """A plain GEMM over all pixels, by persistent programs that overlap stores with the next loads."""

    algorithm = "gemm"

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        if problem.direction == "wrw":
            return mi.Refusal("needs direction fwd or bwd")
        if max(problem.filter) > 1 or any(problem.pad):
            return mi.Refusal("needs a 1x1 filter without padding")
        if problem.direction == "bwd" and max(problem.stride) > 1:
            return mi.Refusal("backward data needs stride 1")
        return None

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        return tiles.POINTWISE
