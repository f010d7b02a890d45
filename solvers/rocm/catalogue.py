"""Every solver name that MIOpen's files may hold: with rules here, without, or gone from MIOpen."""

from __future__ import annotations

from functools import lru_cache

from solvers.rocm import assembly_gemm, compiled_gemm, composable_kernel, direct, fft, gemm, naive, winograd
from solvers.rocm.base import MiopenSolver, variant

VERSION = "3.3.0"
LAST_ID = 156

_FAMILIES = (assembly_gemm, compiled_gemm, composable_kernel, direct, fft, gemm, naive, winograd)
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
    "ConvWinoFuryRxS<2-3>",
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
FUSION_ONLY = {"ConvOclDirectFwdFused", "ConvBiasActivAsm1x1U"}
NAMES = {*(solver.name for solver in SOLVERS), *WITHOUT_RULES}


class _Recorded(MiopenSolver):
    dynamic = False
    on_every_gpu = True


@lru_cache(maxsize=1024)
def on_trust(name: str, recorded_algorithm: str) -> MiopenSolver:
    """Stands for a solver whose rules we lack, so that its recorded entries can still win."""
    unknown = "its rules are not modelled" if name in NAMES else f"unknown to MIOpen {VERSION}"
    algorithm = recorded_algorithm.partition("Algo")[2] or "other"
    return variant(_Recorded, name, algorithm=algorithm, caveat=f"{unknown}: the record is taken on trust")()
