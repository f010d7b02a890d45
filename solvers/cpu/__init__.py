"""A model's operations on the host's processor, generated through LLVM for its vector width."""

from solvers.cpu.conv.depthwise.solvers import CpuDepthwise, CpuDepthwiseWrw
from solvers.cpu.conv.fft.solver import CpuFft
from solvers.cpu.conv.gemm.direct import CpuDirect
from solvers.cpu.conv.gemm.im2col import CpuGemmIm2col
from solvers.cpu.conv.gemm.instances import CpuCkBwd, CpuCkFwd
from solvers.cpu.conv.gemm.paired import CpuPaired
from solvers.cpu.conv.gemm.pointwise import CpuGemm1x1
from solvers.cpu.conv.naive import CpuNaive
from solvers.cpu.conv.unfused import CpuUnfused
from solvers.cpu.conv.winograd.solver import CpuWinograd
from solvers.cpu.conv.wrw.gemm_solvers import CpuCkWrw, CpuGemmWrw
from solvers.cpu.conv.wrw.winograd_solver import CpuWinogradWrw
from solvers.cpu.embedding.solvers import CpuEmbeddingGeneral, CpuEmbeddingNaive, CpuEmbeddingRowwise
from solvers.cpu.ops.attention import CpuAttention
from solvers.cpu.ops.concat import CpuConcat
from solvers.cpu.ops.copy import CpuCopy
from solvers.cpu.ops.elementwise import CpuElementwise
from solvers.cpu.ops.fused.bottleneck import CpuBottleneck
from solvers.cpu.ops.fused.projection import CpuProjection
from solvers.cpu.ops.group_norm import CpuGroupNorm
from solvers.cpu.ops.matmul import CpuMatmul
from solvers.cpu.ops.pool import CpuPool
from solvers.cpu.ops.reduce import CpuReduce
from solvers.cpu.ops.resize import CpuResize
from solvers.cpu.ops.resize_rows import CpuResizeRows
from solvers.cpu.ops.row_norm import CpuRowNorm
from solvers.cpu.ops.softmax import CpuSoftmax
from solvers.cpu.ops.transpose import CpuTranspose
from solvers.cpu.target import open_target
from solvers.cpu.vendor import CpuVendor

# Ties in WTI go to the earlier solver.
SOLVERS = (
    CpuGemm1x1,
    CpuDirect,
    CpuWinograd,
    CpuGemmIm2col,
    CpuDepthwise,
    CpuPaired,
    CpuGemmWrw,
    CpuWinogradWrw,
    CpuDepthwiseWrw,
    CpuFft,
    CpuCkFwd,
    CpuCkBwd,
    CpuCkWrw,
    CpuVendor,
    CpuUnfused,
    CpuNaive,
    CpuEmbeddingRowwise,
    CpuEmbeddingGeneral,
    CpuEmbeddingNaive,
    CpuElementwise,
    CpuTranspose,
    CpuCopy,
    CpuConcat,
    CpuPool,
    CpuReduce,
    CpuRowNorm,
    CpuGroupNorm,
    CpuResize,
    CpuResizeRows,
    CpuBottleneck,
    CpuProjection,
    CpuAttention,
    CpuMatmul,
    CpuSoftmax,
)

__all__ = ["SOLVERS", "open_target"]
