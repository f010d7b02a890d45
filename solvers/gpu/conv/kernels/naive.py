"""The definition of convolution, one sum at a time, with 64-bit indices throughout."""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.epilogue import Epilogue, finish
from solvers.gpu.conv.kernels.indexing import digits_of, product
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, pixel_offsets


@triton.jit
def _wide_product(sizes: tl.tuple) -> tl.tensor:
    return product((tl.full((), 1, tl.int64),) + sizes)


@triton.jit
def naive_data(
    source: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    source_layout: Layout,
    filter_layout: Layout,
    result_layout: Layout,
    groups: tl.tensor,
    stride: tl.tuple,
    pad: tl.tuple,
    dilation: tl.tuple,
    BACKWARD: tl.constexpr,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Forward and backward data: a lane per element of the result."""
    RANK: tl.constexpr = len(stride)
    SUM_TYPE: tl.constexpr = tl.int32 if source.dtype.element_ty == tl.int8 else tl.float32
    shape = (result_layout.outer, groups, result_layout.channels) + result_layout.sizes
    total = _wide_product(shape)
    await_previous_kernel(OVERLAP)
    for block in range(tl.program_id(0), tl.cdiv(total, LANES), tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * LANES + tl.arange(0, LANES)
        digits = digits_of(index, shape)
        image, group, channel = digits[0], digits[1], digits[2]
        position = ()
        for i in tl.static_range(RANK):
            position += (digits[3 + i],)
        sums = tl.zeros((LANES,), SUM_TYPE)
        for tap_index in range(_wide_product(filter_layout.sizes)):
            tap = digits_of(tl.cast(tap_index, tl.int64), filter_layout.sizes)
            valid = index < total
            pixel = ()
            for i in tl.static_range(RANK):
                if BACKWARD:
                    scaled = position[i] + pad[i] - tap[i] * dilation[i]
                    pixel += (tl.where(scaled % stride[i] == 0, scaled // stride[i], -1),)
                else:
                    pixel += (position[i] * stride[i] - pad[i] + tap[i] * dilation[i],)
                valid &= (pixel[i] >= 0) & (pixel[i] < source_layout.sizes[i])
            offsets = pixel_offsets(source_layout, image, pixel)
            tap_sums = tl.zeros((LANES,), SUM_TYPE)
            for depth_index in range(source_layout.channels):
                depth = tl.cast(depth_index, tl.int64)
                source_channel = group * source_layout.channels + depth
                values = tl.load(source + offsets + source_channel * source_layout.channel_stride, valid, 0)
                row = group * filter_layout.outer + (depth if BACKWARD else channel)
                column = (channel if BACKWARD else depth) * filter_layout.channel_stride
                weights = tl.load(filters + pixel_offsets(filter_layout, row, tap) + column, valid, 0)
                tap_sums += values.to(SUM_TYPE) * weights.to(SUM_TYPE)
            sums += tap_sums

        channel += group * result_layout.channels
        at = pixel_offsets(result_layout, image, position) + channel * result_layout.channel_stride
        if epilogue is not None:
            biases = None if bias is None else tl.load(bias + channel)
            residuals = None if residual is None else tl.load(residual + at)
            sums = finish(sums, biases, residuals, epilogue)
        tl.store(result + at, sums.to(result.dtype.element_ty), index < total)


@triton.jit
def naive_weights(
    dy: tl.tensor,
    x: tl.tensor,
    dw: tl.tensor,
    dy_layout: Layout,
    x_layout: Layout,
    dw_layout: Layout,
    groups: tl.tensor,
    stride: tl.tuple,
    pad: tl.tuple,
    dilation: tl.tuple,
    LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Backward weights: a program per element of dw, its lanes sharing out the pixels."""
    RANK: tl.constexpr = len(stride)
    dw_shape = dw_layout.sizes + (groups, dw_layout.outer, dw_layout.channels)
    dy_shape = dy_layout.sizes + (dy_layout.outer,)
    pixels = _wide_product(dy_shape)
    await_previous_kernel(OVERLAP)
    for element in range(tl.program_id(0), _wide_product(dw_shape), tl.num_programs(0)):
        digits = digits_of(tl.cast(element, tl.int64), dw_shape)
        group, channel = digits[RANK], digits[RANK + 2]
        row = group * dw_layout.outer + digits[RANK + 1]
        tap = ()
        for i in tl.static_range(RANK):
            tap += (digits[i],)
        dy_plane = dy + row * dy_layout.channel_stride
        x_plane = x + (group * dw_layout.channels + channel) * x_layout.channel_stride
        sums = tl.zeros((LANES,), tl.float32)
        for block in range(tl.cdiv(pixels, LANES)):
            index = tl.cast(block, tl.int64) * LANES + tl.arange(0, LANES)
            place = digits_of(index, dy_shape)
            valid = index < pixels
            position = ()
            pixel = ()
            for i in tl.static_range(RANK):
                position += (place[i],)
                pixel += (place[i] * stride[i] - pad[i] + tap[i] * dilation[i],)
                valid &= (pixel[i] >= 0) & (pixel[i] < x_layout.sizes[i])
            gradients = tl.load(dy_plane + pixel_offsets(dy_layout, place[RANK], position), valid, 0)
            values = tl.load(x_plane + pixel_offsets(x_layout, place[RANK], pixel), valid, 0)
            sums += gradients.to(tl.float32) * values.to(tl.float32)
        at = pixel_offsets(dw_layout, row, tap) + channel * dw_layout.channel_stride
        tl.store(dw + at, tl.sum(sums, 0).to(dw.dtype.element_ty))
