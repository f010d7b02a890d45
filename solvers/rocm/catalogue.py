"""Every solver name that MIOpen's files may hold: with rules here, without, or gone from MIOpen."""

from __future__ import annotations

from functools import lru_cache

import miopen_py as mi
from miopen_py.internal import NOT_MODELLED, ReleaseName, Rocm
from solvers.rocm import (
    assembly_gemm,
    compiled_gemm,
    composable_kernel,
    depthwise,
    direct,
    fft,
    gemm,
    naive,
    winograd,
    winograd_matrix,
    winograd_multipass,
    winograd_transposed,
)
from solvers.rocm.base import MiopenSolver, variant
from solvers.rocm.releases import Release

_FAMILIES = (
    *(assembly_gemm, compiled_gemm, composable_kernel, depthwise, direct, fft, gemm, naive),
    *(winograd, winograd_matrix, winograd_multipass, winograd_transposed),
)
# Registration order breaks ties in WTI, and MIOpen visits its solvers by id.
SOLVERS: list[type[MiopenSolver]] = sorted(
    (solver for family in _FAMILIES for solver in family.SOLVERS), key=lambda solver: solver.id or 0
)

WITHOUT_RULES = {
    "ConvAsm5x10u2v2f1",
    "ConvAsm5x10u2v2b1",
    "ConvAsm7x7c3h224w224k64u2v2p3q3f1",
    "ConvAsmBwdWrW3x3",
    "ConvAsmImplicitGemmGTCDynamicFwdDlopsNCHWC",
    "ConvCkIgemmFwdV6r1DlopsNchw",
    *("ConvHipConv", "ConvHipDirectFwd", "ConvHipDirectFwd11x11", "ConvHipBwdWrW53"),
    *(f"ConvAsmImplicitGemmGTCDynamic{stage}Xdlops" for stage in ("Fwd", "Bwd", "Wrw")),
    *(f"ConvAsmImplicitGemmV4R1Dynamic{stage}" for stage in ("Fwd", "Fwd_1x1", "Bwd", "Wrw")),
    *(f"ConvHipImplicitGemmBwdData{kind}" for kind in ("V4R1", "V1R1Xdlops", "V4R1Xdlops")),
    *(f"ConvMlirIgemm{stage}" for stage in ("Fwd", "Bwd", "WrW")),
    *(f"ConvMPBidirectWinograd{kind}<{tile}-3>" for kind in ("", "_xdlops") for tile in range(2, 7)),
}
REMOVED = {
    "gemm",
    "ConvOclDirectFwd3x3",
    "ConvSCGemmFGemm",
    *(
        f"ConvHipImplicitGemm{kind}"
        for kinds in (
            ("V4Fwd", "V4_1x1", "V4WrW", "V4R4FwdXdlops", "V4R4Xdlops_1x1", "V4R4WrWXdlops"),
            ("V4R4GenFwdXdlops", "V4R4GenWrWXdlops", "V4R4GenXdlopsFwdFp32", "V4R4GenXdlopsWrWFp32"),
            ("MlirCppFwd", "MlirCppBwd", "MlirCppWrW"),
        )
        for kind in kinds
    ),
}
_REMOVED_LATER: dict[str, Rocm] = dict.fromkeys(
    ("ConvCkIgemmFwdV6r1DlopsNchw", "ConvHipImplicitGemmBwdDataV1R1Xdlops", "ConvHipImplicitGemmBwdDataV4R1"),
    (10, 1),
)
FUSION_ONLY = {"ConvOclDirectFwdFused", "ConvBiasActivAsm1x1U"}
NAMES = {*(solver.name for solver in SOLVERS), *WITHOUT_RULES}
NAMES_BY_ID = {solver.id: solver.name for solver in SOLVERS} | {217: "ConvHipDirectFwd", 220: "ConvHipConv"}

_BY_NAME = {solver.name: solver() for solver in SOLVERS}
# What a name says of the algorithm, the first match counting.
_HINTS = {"Wino": "Winograd", "ImplicitGemm": "ImplicitGEMM", "Igemm": "ImplicitGEMM", "Gemm": "GEMM"}


def absence(name: str, release: Release) -> mi.Refusal | None:
    """Why a name that has no rules here is no solver of this release's convolutions."""
    if name in REMOVED:
        return mi.Refusal("removed from MIOpen before 3.3.0")
    if name in _REMOVED_LATER and release.rocm >= _REMOVED_LATER[name]:
        return mi.Refusal(f"removed in ROCm {ReleaseName.of_rocm(_REMOVED_LATER[name])}")
    return mi.Refusal("a fusion solver, which no convolution uses") if name in FUSION_ONLY else None


def solver_named(name: str) -> MiopenSolver:
    """Any name will do."""
    if (known := _BY_NAME.get(name)) is not None:
        return known
    return on_trust(name, "Algo" + next((word for hint, word in _HINTS.items() if hint in name), "Direct"))


class _Recorded(MiopenSolver):
    dynamic = False
    known_on = ("gfx",)


@lru_cache(maxsize=1024)
def on_trust(name: str, recorded_algorithm: str) -> MiopenSolver:
    """Stands for a solver whose rules we lack, so that its recorded entries can still win."""
    known = _BY_NAME.get(name)
    return variant(
        _Recorded,
        name,
        algorithm=recorded_algorithm.partition("Algo")[2] or "other",
        caveat=f"its rules are {NOT_MODELLED}: the record is taken on trust",
        switch=known.switch if known else "CONV_HIPCONV" * (name == "ConvHipConv"),
    )()
