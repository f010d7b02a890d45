"""Convolutions and embeddings on the host's processor, generated through LLVM for its vector width."""

from solvers.cpu.conv.depthwise import CpuDepthwise, CpuDepthwiseWrw
from solvers.cpu.conv.direct import CpuDirect
from solvers.cpu.conv.fft import CpuFft
from solvers.cpu.conv.im2col import CpuGemmIm2col
from solvers.cpu.conv.instances import CpuCkBwd, CpuCkFwd
from solvers.cpu.conv.naive import CpuNaive
from solvers.cpu.conv.pointwise import CpuGemm1x1
from solvers.cpu.conv.unfused import CpuUnfused
from solvers.cpu.conv.weight_gradient import CpuCkWrw, CpuGemmWrw
from solvers.cpu.conv.weight_winograd import CpuWinogradWrw
from solvers.cpu.conv.winograd import CpuWinograd
from solvers.cpu.embedding.solvers import CpuEmbeddingGeneral, CpuEmbeddingNaive, CpuEmbeddingRowwise
from solvers.cpu.target import open_target

# Ties in WTI go to the earlier solver.
SOLVERS = (
    CpuGemm1x1,
    CpuDirect,
    CpuWinograd,
    CpuGemmIm2col,
    CpuDepthwise,
    CpuGemmWrw,
    CpuWinogradWrw,
    CpuDepthwiseWrw,
    CpuFft,
    CpuCkFwd,
    CpuCkBwd,
    CpuCkWrw,
    CpuUnfused,
    CpuNaive,
    CpuEmbeddingRowwise,
    CpuEmbeddingGeneral,
    CpuEmbeddingNaive,
)

__all__ = ["SOLVERS", "open_target"]
