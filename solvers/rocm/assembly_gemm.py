"""The implicit-GEMM assembly kernels: often the fastest, but with no WTI. They transpose NCHW."""

from __future__ import annotations

from solvers.rocm import gpus, needs
from solvers.rocm.base import MiopenSolver
from solvers.rocm.case import Case, aligned
from solvers.rocm.needs import Need
from solvers.rocm.releases import ALWAYS, NEVER

# The size, filter, pad and stride of single-channel problems that MIOpen keeps from the wrw kernel.
_FAULTY_SHAPES = {
    ((1, 1), (3, 3), (2, 2), (2, 2)),
    ((1, 5), (3, 6), (2, 1), (2, 1)),
    ((1, 1), (2, 3), (1, 2), (1, 2)),
}
_COMMON = (
    *needs.architecture_since(dict.fromkeys(gpus.XDL, ALWAYS) | {"gfx950": (7, 0)}),
    needs.TWO_D,
    needs.UNGROUPED,
    needs.FLOAT,
    Need(
        "a GPU after gfx908 for BF16", lambda case: (case.type, case.gpu.architecture) != ("BF16", "gfx908")
    ),
    needs.EITHER_LAYOUT,
    needs.NO_CASTS,
    needs.NO_XNACK,
    needs.FITS,
    Need("each image under 4 GiB", lambda case: max(case.x.nbytes, case.y.nbytes) // case.n < 2**32 - 1),
    needs.SMALL.only(since=(7, 14), until=(10, 1), guessed=True),
    Need(
        "weights under 2 GiB, and in direction wrw x and y too",
        lambda case: needs.SMALL.holds(case) if case.direction == "wrw" else case.w.nbytes < 2**31,
        since=(10, 1),
    ),
)


class _AssemblyGemm(MiopenSolver):
    algorithm = "ImplicitGEMM"
    deterministic_since = NEVER

    def workspace(self, case: Case) -> int:
        transposed = [t for t in case.tensors if case.default_layout and t.channels > 1 and t.area > 1]
        sums = 0 if case.type == "FP32" else 4 * case.result.elements
        return sum(aligned(tensor.nbytes) for tensor in transposed) + aligned(sums)


class ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC(_AssemblyGemm):
    id = 107
    switch = "CONV_IMPLICIT_GEMM_ASM_FWD_GTC_XDLOPS_NHWC"
    needs = (
        needs.FORWARD,
        *_COMMON,
        Need(
            "more than 4 channels for a filter dilated in height",
            lambda case: case.c > 4 or case.filter[0] == 1 or case.dilation[0] == 1,
        ),
    )


class ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC(_AssemblyGemm):
    id = 108
    switch = "CONV_IMPLICIT_GEMM_ASM_BWD_GTC_XDLOPS_NHWC"
    needs = (needs.BACKWARD, *_COMMON)


class ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC(_AssemblyGemm):
    id = 110
    switch = "CONV_IMPLICIT_GEMM_ASM_WRW_GTC_XDLOPS_NHWC"
    needs = (
        needs.WEIGHTS,
        *_COMMON,
        Need(
            "another shape: the kernel is known to fail on this one",
            lambda c: c.c * c.k > 1 or (c.x.sides, c.filter, c.pad, c.stride) not in _FAULTY_SHAPES,
        ),
    )


SOLVERS = (
    ConvAsmImplicitGemmGTCDynamicFwdXdlopsNHWC,
    ConvAsmImplicitGemmGTCDynamicBwdXdlopsNHWC,
    ConvAsmImplicitGemmGTCDynamicWrwXdlopsNHWC,
)
