"""The GPU's convolution solvers. Equal WTIs go to the earlier one."""

import miopen_py as mi
from solvers.gpu.conv.depthwise import GpuDepthwise
from solvers.gpu.conv.implicit_gemm import (
    GpuCkBwd,
    GpuCkFwd,
    GpuGemm1x1,
    GpuImplicitGemmBwd,
    GpuImplicitGemmFwd,
)
from solvers.gpu.conv.joined import GpuJoinedAxes
from solvers.gpu.conv.naive import GpuNaive
from solvers.gpu.conv.patches import GpuPatchGemm
from solvers.gpu.conv.reshaped import GpuFewChannels, GpuMergedGroups
from solvers.gpu.conv.unfused import GpuUnfused
from solvers.gpu.conv.vendor import GpuVendor
from solvers.gpu.conv.vendor_gemm import GpuVendorGemm
from solvers.gpu.conv.weights import GpuWrwAtomic, GpuWrwTwoStage, GpuWrwV3
from solvers.gpu.conv.winograd.solver import GpuWinograd

SOLVERS: tuple[type[mi.Solver], ...] = (
    GpuGemm1x1,
    GpuDepthwise,
    GpuFewChannels,
    GpuPatchGemm,
    GpuMergedGroups,
    GpuImplicitGemmFwd,
    GpuImplicitGemmBwd,
    GpuWrwV3,
    GpuWrwTwoStage,
    GpuJoinedAxes,
    GpuWinograd,
    GpuCkFwd,
    GpuCkBwd,
    GpuWrwAtomic,
    GpuVendor,
    GpuVendorGemm,
    GpuUnfused,
    GpuNaive,
)
