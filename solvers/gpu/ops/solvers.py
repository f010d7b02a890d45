"""The list that the `gpu` family registers."""

import miopen_py as mi
from solvers.gpu.ops.bottleneck import GpuBottleneck
from solvers.gpu.ops.concatenation import GpuConcat
from solvers.gpu.ops.elementwise import GpuCopy, GpuElementwise
from solvers.gpu.ops.normalisation import GpuGroupNorm, GpuRowNorm
from solvers.gpu.ops.pair import GpuPair
from solvers.gpu.ops.projection import GpuProjection
from solvers.gpu.ops.reduction import GpuReduce
from solvers.gpu.ops.windows import GpuGlobalPool, GpuPool, GpuResize

SOLVERS: tuple[type[mi.Solver], ...] = (
    GpuElementwise,
    GpuCopy,
    GpuConcat,
    GpuPool,
    GpuGlobalPool,
    GpuReduce,
    GpuRowNorm,
    GpuGroupNorm,
    GpuResize,
    GpuProjection,
    GpuBottleneck,
    GpuPair,
)
