"""The solvers built on Composable Kernel (CK), whose compiled instances have the last word."""

from __future__ import annotations

import miopen_py as mi
from solvers.rocm import needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, aligned
from solvers.rocm.needs import Need

_COMMON = (needs.XDL_GPU, needs.FITS)
_UNGROUPED = (
    *_COMMON,
    needs.TWO_D,
    needs.CHANNELS_LAST,
    needs.UNGROUPED,
    needs.SMALL,
    needs.USUAL_FP16,
    needs.NO_CASTS,
    Need(
        "channels in multiples of 16 bytes (a guess at CK's tiles)",
        lambda case: all(channels * case.x.item % 16 == 0 for channels in (case.c, case.k)),
    ),
)
_GROUPED = (*_COMMON, needs.EITHER_LAYOUT, needs.dtype("FP32", "FP16", "BF16", "INT8"), needs.SMALL)


def _float8(x: str, w: str, y: str) -> tuple[Need, ...]:
    casts = " and ".join(
        f"{name} cast to {cast}" for name, cast in zip("xwy", (x, w, y), strict=True) if cast
    )
    exactly = Need(casts, lambda case: (case.x.cast, case.w.cast, case.y.cast) == (x, w, y))
    return (*_COMMON, exactly, needs.dtype("FP16"), needs.CHANNELS_LAST)


class _Ck(MiopenSolver):
    algorithm = "ImplicitGEMM"
    caveat = "uncertain: only necessary conditions are known, and the CK library decides"
    deterministic = False

    def wti(self, case: Case) -> float:
        return mi.WTI_CK


class _Grouped(_Ck):
    def workspace(self, case: Case) -> int:
        odd = (case.c // case.groups) % 2 or (case.k // case.groups) % 2
        sums = 4 * case.x.elements if odd and case.direction == "wrw" and case.type == "FP16" else 0
        return sums if case.channels_last else aligned(sums) + sum(aligned(t.nbytes) for t in case.tensors)


class ConvHipImplicitGemmFwdXdlops(_Ck):
    id = 128
    needs = (needs.FORWARD, needs.dtype("FP32", "FP16", "INT8"), *_UNGROUPED)


class ConvHipImplicitGemmBwdXdlops(_Ck):
    id = 129
    needs = (needs.BACKWARD, needs.dtype("FP32", "FP16"), *_UNGROUPED)


class ConvHipImplicitGemmGroupFwdXdlops(_Grouped):
    id = 137
    needs = (needs.FORWARD, needs.TWO_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemmGroupBwdXdlops(_Grouped):
    id = 155
    needs = (needs.BACKWARD, needs.TWO_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemmGroupWrwXdlops(_Grouped):
    id = 156
    needs = (needs.WEIGHTS, needs.TWO_D, *_GROUPED)


class ConvHipImplicitGemm3DGroupFwdXdlops(_Grouped):
    id = 138
    needs = (needs.FORWARD, needs.THREE_D, *_GROUPED)


class ConvHipImplicitGemm3DGroupBwdXdlops(_Grouped):
    id = 141
    needs = (needs.BACKWARD, needs.THREE_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemm3DGroupWrwXdlops(_Grouped):
    id = 140
    needs = (needs.WEIGHTS, needs.THREE_D, *_GROUPED)


class ConvHipImplicitGemmF16F8F16FwdXdlops(_Ck):
    id = 149
    needs = (needs.FORWARD, *_float8("FP8", "FP8", ""))


class ConvHipImplicitGemmF16F8F16BwdXdlops(_Ck):
    id = 150
    needs = (needs.BACKWARD, *_float8("BF8", "FP8", ""))


class ConvHipImplicitGemmF16F8F16WrwXdlops(_Ck):
    id = 151
    needs = (needs.WEIGHTS, *_float8("BF8", "", "FP8"))


SOLVERS = (
    ConvHipImplicitGemmFwdXdlops,
    ConvHipImplicitGemmBwdXdlops,
    ConvHipImplicitGemmGroupFwdXdlops,
    ConvHipImplicitGemmGroupBwdXdlops,
    ConvHipImplicitGemmGroupWrwXdlops,
    ConvHipImplicitGemm3DGroupFwdXdlops,
    ConvHipImplicitGemm3DGroupBwdXdlops,
    ConvHipImplicitGemm3DGroupWrwXdlops,
    ConvHipImplicitGemmF16F8F16FwdXdlops,
    ConvHipImplicitGemmF16F8F16BwdXdlops,
    ConvHipImplicitGemmF16F8F16WrwXdlops,
)
