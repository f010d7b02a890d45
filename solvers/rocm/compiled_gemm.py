"""Implicit GEMMs compiled for each shape, from HIP or MLIR. Their conditions can only reject an entry."""

from __future__ import annotations

from collections.abc import Callable

from solvers.rocm import gpus, needs
from solvers.rocm.base import NECESSARY_ONLY, MiopenSolver
from solvers.rocm.case import Case
from solvers.rocm.needs import Need

_COMMON = (*needs.OLDER_KERNEL, needs.SMALL)
_XDL = (*_COMMON, needs.XDL_GPU, needs.TWO_D)


def _tiled(sides: Callable[[int, int, int], tuple[int, int, int]]) -> tuple[Need, ...]:
    """`sides` orders the output channels, the pixels and the filter taps as rows, columns and depth."""

    def whole_tiles(case: Case) -> bool:
        rows, columns, depth = sides(case.k, case.n * case.y.area, case.c * case.w.area)
        return rows % 32 == columns % 32 == depth % 4 == 0

    return (*_COMMON, needs.FP32, needs.UNGROUPED, Need("a GEMM of whole 32x32x4 tiles", whole_tiles))


class _Compiled(MiopenSolver):
    algorithm = "ImplicitGEMM"
    caveat = NECESSARY_ONLY
    dynamic = False
    known_on = gpus.OLDEST_MODELLED


class ConvHipImplicitGemmV4R1Fwd(_Compiled):
    id = 26
    needs = (
        needs.FORWARD,
        *_COMMON,
        needs.TWO_D,
        Need("a batch in multiples of 8", lambda case: case.n % 8 == 0),
        Need("output channels per group in multiples of 16", lambda case: case.k // case.groups % 16 == 0),
    )


class ConvHipImplicitGemmV4R1WrW(_Compiled):
    id = 31
    needs = (
        needs.WEIGHTS,
        *_COMMON,
        needs.TWO_D,
        needs.USUAL_FP16,
        Need("input channels per group in multiples of 8", lambda case: case.w.channels % 8 == 0),
    )


class ConvHipImplicitGemmV4R4Fwd(_Compiled):
    id = 54
    needs = (needs.FORWARD, *_tiled(lambda channels, pixels, taps: (channels, pixels, taps)))


class ConvHipImplicitGemmBwdDataV1R1(_Compiled):
    id = 55
    needs = (needs.BACKWARD, *_tiled(lambda channels, pixels, taps: (taps, pixels, channels)))


class ConvHipImplicitGemmV4R4WrW(_Compiled):
    id = 61
    needs = (needs.WEIGHTS, *_tiled(lambda channels, pixels, taps: (channels, taps, pixels)))


class ConvHipImplicitGemmForwardV4R4Xdlops(_Compiled):
    id = 64
    needs = (needs.FORWARD, *_XDL)


class ConvHipImplicitGemmForwardV4R4Xdlops_Padded_Gemm(ConvHipImplicitGemmForwardV4R4Xdlops):
    id = 81


class ConvHipImplicitGemmForwardV4R5Xdlops(_Compiled):
    id = 80
    needs = (needs.FORWARD, *_XDL, Need("a filter larger than 1x1", lambda case: case.w.area > 1))


class ConvHipImplicitGemmWrwV4R4Xdlops(_Compiled):
    id = 73
    needs = (needs.WEIGHTS, *_XDL, needs.USUAL_FP16)

    def workspace(self, case: Case) -> int:
        return 0 if case.type == "FP32" else 4 * case.k * case.c * case.w.area


class ConvHipImplicitGemmWrwV4R4Xdlops_Padded_Gemm(ConvHipImplicitGemmWrwV4R4Xdlops):
    id = 83


class _Mlir(_Compiled):
    caveat = "uncertain: only necessary conditions are known, and the MLIR compiler decides"


class ConvMlirIgemmFwdXdlops(_Mlir):
    id = 103
    needs = (needs.FORWARD, needs.XDL_GPU)


class ConvMlirIgemmBwdXdlops(_Mlir):
    id = 104
    needs = (needs.BACKWARD, needs.XDL_GPU)


class ConvMlirIgemmWrWXdlops(_Mlir):
    id = 105
    needs = (needs.WEIGHTS, needs.XDL_GPU)

    def workspace(self, case: Case) -> int:
        """FP16 sums in FP32, unless the GEMM must be padded. The tiles are inferred from gfx90a's records."""
        sides = (case.k // case.groups, case.w.channels * case.w.area, case.n * case.y.area)
        tiles = ((4, 64, 16), (8, 64, 8), (16, 16, 16), (32, 64, 4))
        unpadded = any(not any(map(int.__mod__, sides, tile)) for tile in tiles)
        return 4 * case.w.elements if unpadded and case.type == "FP16" else 0


SOLVERS = (
    ConvHipImplicitGemmV4R1Fwd,
    ConvHipImplicitGemmV4R1WrW,
    ConvHipImplicitGemmV4R4Fwd,
    ConvHipImplicitGemmBwdDataV1R1,
    ConvHipImplicitGemmV4R4WrW,
    ConvHipImplicitGemmForwardV4R4Xdlops,
    ConvHipImplicitGemmForwardV4R4Xdlops_Padded_Gemm,
    ConvHipImplicitGemmForwardV4R5Xdlops,
    ConvHipImplicitGemmWrwV4R4Xdlops,
    ConvHipImplicitGemmWrwV4R4Xdlops_Padded_Gemm,
    ConvMlirIgemmFwdXdlops,
    ConvMlirIgemmBwdXdlops,
    ConvMlirIgemmWrWXdlops,
)
