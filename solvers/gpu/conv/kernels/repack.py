"""Moving tensors into and out of the forms that the matrix kernels want."""

from typing import NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.epilogue import Epilogue, store_result
from solvers.gpu.conv.kernels.indexing import Divisor, divide, shifted, unravel
from solvers.gpu.conv.kernels.memory import (
    Layout,
    await_previous_kernel,
    inside,
    load_tile,
    pixel_offsets,
)


class Skew(NamedTuple):
    """Shifts each filter's channels by its group's place among the groups merged with it."""

    group_filters: Divisor
    merged_groups: Divisor
    channels: int  # per place: negative to spread filters along a diagonal, positive to collect


@triton.jit
def _locate(grid: tl.tuple, positions: tl.tuple, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """`grid` counts groups and channel blocks."""
    row_block, place = unravel(tl.program_id(0), grid)
    group, column_block = place
    outer, position = unravel(row_block * ROWS + tl.arange(0, ROWS), positions)
    return outer, position, group, column_block * CHANNELS + tl.arange(0, CHANNELS)


@triton.jit
def repack(
    source: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    source_layout: Layout,
    result_layout: Layout,
    grid: tl.tuple,
    positions: tl.tuple,
    margin: tl.tensor,
    skew: Skew,
    slices: tl.tensor,
    slice_stride: tl.tensor,
    flag: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_SLICES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copies between layouts and types, cropping or padding with zeros.

    Rows move `margin` pixels to the right. Several slices are added up, in a fixed order.
    If there is a `flag` and it is clear, the first slice holds the whole sum.
    """
    outer, position, group, channels = _locate(grid, positions, BLOCK_ROWS, BLOCK_CHANNELS)
    pixel = shifted(position, len(position) - 1, -margin)
    offsets = pixel_offsets(source_layout, outer, pixel)
    valid = inside(source_layout, outer, pixel)
    await_previous_kernel(OVERLAP)
    if skew is None and BLOCK_SLICES == 1:
        values = load_tile(source, source_layout, offsets, valid, group, channels)
    else:
        if flag is not None:
            slices = tl.where(tl.load(flag) != 0, slices, 1)
        columns = channels[None, :]
        if skew is not None:
            _, place = divide(divide(outer, skew.group_filters)[0], skew.merged_groups)
            columns += place[:, None] * skew.channels
        offsets += group * source_layout.channels * source_layout.channel_stride
        tile = source + (offsets[:, None] + columns * source_layout.channel_stride)
        mask = valid[:, None] & (columns >= 0) & (columns < source_layout.channels)
        sums = tl.zeros((BLOCK_SLICES, BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
        for first in tl.range(0, slices, BLOCK_SLICES, loop_unroll_factor=4):
            index = first + tl.arange(0, BLOCK_SLICES)[:, None, None]
            sums += tl.load(
                tile[None, :, :] + index.to(tl.int64) * slice_stride,
                mask[None, :, :] & (index < slices),
                0,
            ).to(tl.float32)
        values = tl.sum(sums, 0)
    offsets = pixel_offsets(result_layout, outer, position)
    valid = outer < result_layout.outer
    store_result(values, result, result_layout, offsets, valid, group, channels, bias, residual, epilogue)


@triton.jit
def overlap_add(
    source: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    source_layout: Layout,
    result_layout: Layout,
    grid: tl.tuple,
    positions: tl.tuple,
    margin: tl.tensor,
    stride: Divisor,
    OVERLAPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds up windows that start every `stride` pixels of a row.

    A source pixel is a whole window: its channels are the window's pixels, BLOCK_CHANNELS each.
    """
    LAST: tl.constexpr = len(positions) - 1
    outer, position, group, channels = _locate(grid, positions, BLOCK_ROWS, BLOCK_CHANNELS)
    last_window, first_pixel = divide(position[LAST] + margin, stride)
    sums = tl.zeros((BLOCK_ROWS, BLOCK_CHANNELS), tl.float32)
    await_previous_kernel(OVERLAP)
    for back in tl.static_range(OVERLAPS):
        window = shifted(position, LAST, last_window - back - position[LAST])
        start = (first_pixel + back * stride.value) * BLOCK_CHANNELS
        offsets = pixel_offsets(source_layout, outer, window) + start
        valid = inside(source_layout, outer, window) & (start < source_layout.channels)
        sums += load_tile(source, source_layout, offsets, valid, group, channels).to(tl.float32)
    offsets = pixel_offsets(result_layout, outer, position)
    valid = outer < result_layout.outer
    store_result(sums, result, result_layout, offsets, valid, group, channels, bias, residual, epilogue)


@triton.jit
def clear(result: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_previous_kernel(OVERLAP)
    tl.store(result + index, 0, index < count)
