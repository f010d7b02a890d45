"""The solvers built on Composable Kernel (CK), whose compiled instances have the last word."""

from __future__ import annotations

import miopen_py as mi
from solvers.rocm import gpus, needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, aligned
from solvers.rocm.needs import Need
from solvers.rocm.releases import ALWAYS, NEVER

_RDNA = (*gpus.RDNA3, *gpus.RDNA4)
_CDNA = dict.fromkeys(gpus.XDL, ALWAYS) | {"gfx950": (7, 1)}
_COMMON = (*needs.architecture_since(_CDNA), needs.FITS)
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
        guessed=True,
    ),
)
_GROUPED = (
    *needs.architecture_since(_CDNA | dict.fromkeys(_RDNA, (7, 11))),
    needs.FITS.only(until=(7, 14)),
    needs.EITHER_LAYOUT,
    needs.dtype("FP32", "FP16", "BF16", "INT8"),
    Need(
        "FP16 or BF16 on RDNA (a guess at CK's kernels)",
        lambda case: case.type in ("FP16", "BF16") or not case.gpu.architecture.startswith(_RDNA),
        guessed=True,
    ),
    needs.SMALL.only(until=(7, 0), guessed=True),
)


def _types(*words: str) -> tuple[Need, Need]:
    """Of the ungrouped solvers, which later took BF16 too."""
    return needs.dtype(*words).only(until=(7, 0)), needs.dtype(*words, "BF16")


def _float8(x: str, w: str, y: str) -> tuple[Need, ...]:
    casts = " and ".join(
        f"{name} cast to {cast}" for name, cast in zip("xwy", (x, w, y), strict=True) if cast
    )
    exactly = Need(casts, lambda case: (case.x.cast, case.w.cast, case.y.cast) == (x, w, y))
    return (*_COMMON, exactly, needs.dtype("FP16"), needs.CHANNELS_LAST)


class _Ck(MiopenSolver):
    algorithm = "ImplicitGEMM"
    caveat = "uncertain: only necessary conditions are known, and the CK library decides"
    deterministic_since = NEVER

    def wti(self, case: Case) -> float:
        return mi.WTI_CK


class _Grouped(_Ck):
    def workspace(self, case: Case) -> int:
        odd = (case.c // case.groups) % 2 or (case.k // case.groups) % 2
        widened = ("FP16", "BF16") if case.gpu.release.rocm >= (7, 0) else ("FP16",)
        sums = 4 * case.x.elements if odd and case.direction == "wrw" and case.type in widened else 0
        return sums if case.channels_last else aligned(sums) + sum(aligned(t.nbytes) for t in case.tensors)


class ConvHipImplicitGemmFwdXdlops(_Ck):
    id = 128
    until = (7, 14)
    switch = "CONV_IMPLICIT_GEMM_HIP_FWD_XDLOPS"
    needs = (needs.FORWARD, *_types("FP32", "FP16", "INT8"), *_UNGROUPED)


class ConvHipImplicitGemmBwdXdlops(_Ck):
    id = 129
    until = (7, 14)
    switch = "CONV_IMPLICIT_GEMM_HIP_BWD_XDLOPS"
    needs = (needs.BACKWARD, *_types("FP32", "FP16"), *_UNGROUPED)


class ConvHipImplicitGemmGroupFwdXdlops(_Grouped):
    id = 137
    switch = "GROUP_CONV_IMPLICIT_GEMM_HIP_FWD_XDLOPS"
    needs = (needs.FORWARD, needs.TWO_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemmGroupBwdXdlops(_Grouped):
    id = 155
    switch = "CONV_IMPLICIT_GEMM_HIP_GROUP_BWD_XDLOPS"
    deterministic_since = (7, 12)
    needs = (needs.BACKWARD, needs.TWO_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemmGroupWrwXdlops(_Grouped):
    id = 156
    switch = "GROUP_CONV_IMPLICIT_GEMM_HIP_WRW_XDLOPS"
    deterministic_since = (7, 12)
    needs = (needs.WEIGHTS, needs.TWO_D, *_GROUPED)


class ConvHipImplicitGemm3DGroupFwdXdlops(_Grouped):
    id = 138
    switch = "3D_CONV_IMPLICIT_GEMM_HIP_FWD_XDLOPS"
    needs = (needs.FORWARD, needs.THREE_D, *_GROUPED)

    def wti(self, case: Case) -> float:
        if case.gpu.release.rocm < (7, 1) or case.type not in ("FP16", "BF16") or case.w.area == 1:
            return mi.WTI_CK
        return 0.00002 if case.c < 8 and case.n < 4 else 1.0


class ConvHipImplicitGemm3DGroupBwdXdlops(_Grouped):
    id = 141
    switch = "3D_CONV_IMPLICIT_GEMM_HIP_BWD_XDLOPS"
    deterministic_since = (7, 12)
    needs = (needs.BACKWARD, needs.THREE_D, *_GROUPED, needs.NO_CASTS)


class ConvHipImplicitGemm3DGroupWrwXdlops(_Grouped):
    id = 140
    switch = "3D_CONV_IMPLICIT_GEMM_HIP_WRW_XDLOPS"
    deterministic_since = (7, 12)
    needs = (needs.WEIGHTS, needs.THREE_D, *_GROUPED)


class ConvHipImplicitGemmF16F8F16FwdXdlops(_Ck):
    id = 149
    until = (6, 4)
    needs = (needs.FORWARD, *_float8("FP8", "FP8", ""))


class ConvHipImplicitGemmF16F8F16BwdXdlops(_Ck):
    id = 150
    until = (6, 4)
    needs = (needs.BACKWARD, *_float8("BF8", "FP8", ""))


class ConvHipImplicitGemmF16F8F16WrwXdlops(_Ck):
    id = 151
    until = (6, 4)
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
