"""Max pooling on channels-last images, which would otherwise be a network's slowest layer."""

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor, divide, unravel
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, inside, pixel_offsets


@triton.jit
def max_pool(
    source: tl.tensor,
    result: tl.tensor,
    source_layout: Layout,
    vectors: Divisor,
    positions: tl.tuple,
    window: tl.tuple,
    stride: tl.tuple,
    pad: tl.tuple,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A lane per vector of the result. The padding never wins, and NaN always does."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    pixel, vector = divide(lane, vectors)
    image, position = unravel(pixel, positions)
    channels = tl.arange(0, VECTOR)[None, :]
    largest = tl.full((LANES, VECTOR), float("-inf"), tl.float32)
    await_previous_kernel(OVERLAP)
    for row in range(window[0]):
        for column in range(window[1]):
            at = (position[0] * stride[0] - pad[0] + row, position[1] * stride[1] - pad[1] + column)
            offsets = pixel_offsets(source_layout, image, at) + vector * VECTOR
            valid = inside(source_layout, image, at)[:, None]
            values = tl.load(source + offsets[:, None] + channels, valid, 0).to(tl.float32)
            largest = tl.where(valid, tl.maximum(largest, values, tl.PropagateNan.ALL), largest)
    tile = result + lane.to(tl.int64)[:, None] * VECTOR + channels
    tl.store(tile, largest.to(result.dtype.element_ty), (image < source_layout.outer)[:, None])
