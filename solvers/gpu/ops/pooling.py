"""The launch of max pooling."""

import miopen_py as mi
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.planning.arguments import divisors, layout, pointer
from solvers.gpu.conv.planning.limits import INDEX_LIMIT
from solvers.gpu.conv.planning.views import Buffer, Sides, View, ceil_div
from solvers.gpu.device.launch import Fixed, Launch, Pointer
from solvers.gpu.ops.kernels.pooling import max_pool

_LANES = 128


def max_pool_launch(
    dtype: str, shape: Sides, out_size: Sides, window: Sides, stride: Sides, pad: Sides
) -> Launch:
    images, height, width, channels = shape
    source = View.dense(Buffer.X, dtype, images, (height, width), channels)
    vector = source.channel_vector()
    lanes = images * out_size[0] * out_size[1] * channels // vector
    if lanes >= INDEX_LIMIT:
        raise mi.BadOperand("max pooling counts its results in 32 bits")
    values = {
        "source": pointer(source),
        "result": Pointer(Buffer.OUT, 0, dtype),
        "source_layout": layout(source),
        "vectors": Divisor.of(channels // vector),
        "positions": divisors(*out_size),
        "window": tuple(map(Fixed, window)),
        "stride": stride,
        "pad": pad,
        "LANES": _LANES,
        "VECTOR": vector,
    }
    return Launch(max_pool, ceil_div(lanes, _LANES), values)
