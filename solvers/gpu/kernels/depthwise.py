"""Depthwise convolution in registers: a thread keeps a patch of pixels, which share their loads."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.kernels.epilogue import Epilogue, finish
from solvers.gpu.kernels.indexing import Divisor, Strip, divide, meets, shifted, source_index, unravel
from solvers.gpu.kernels.memory import (
    Layout,
    await_previous_kernel,
    inside,
    load_tile,
    pixel_offsets,
)


class Reach(NamedTuple):
    """Lane position `i` and tap `t` read the source at `(i * step + origin + t * spacing) / divisor`,
    where that is a whole number."""

    step: int
    origin: int
    spacing: int
    divisor: Any  # a constant


@triton.jit
def _source_pixel(position: tl.tuple, tap: tl.tuple, reaches: tl.tuple) -> tl.tuple:
    """Where a lane reads for one tap; outside the tensor if that falls between two pixels."""
    pixel = ()
    for i in tl.static_range(len(reaches)):
        scaled = position[i] * reaches[i].step + reaches[i].origin + tap[i] * reaches[i].spacing
        if reaches[i].divisor > 1:
            scaled = tl.where(scaled % reaches[i].divisor == 0, scaled // reaches[i].divisor, -1)
        pixel += (scaled,)
    return pixel


@triton.constexpr_function
def _row(index: int, width: int) -> int:
    return index // width


@triton.constexpr_function
def _column(index: int, width: int) -> int:
    return index % width


@triton.jit
def _vectors(pointers: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    return pointers[:, None] + tl.arange(0, VECTOR)[None, :]


@triton.jit
def _moved(position: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    return shifted(shifted(position, len(position) - 2, down), len(position) - 1, right)


@triton.jit
def _patch_corner(position: tl.tuple, rows: Strip, columns: Strip) -> tl.tuple:
    return _moved(
        position, position[rows.axis] * (rows.length - 1), position[columns.axis] * (columns.length - 1)
    )


@triton.jit
def _nearby(
    layout: Layout, image: tl.tensor, corner: tl.tuple, down: tl.tensor, right: tl.tensor
) -> tl.tuple:
    """Offset and validity of a pixel near a corner, in a form whose parts neighbours can share."""
    step = down * layout.strides[len(corner) - 2] + right * layout.strides[len(corner) - 1]
    return pixel_offsets(layout, image, corner) + step, inside(layout, image, _moved(corner, down, right))


@triton.jit
def depthwise(
    source: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    source_layout: Layout,
    filter_layout: Layout,
    result_layout: Layout,
    vectors: Divisor,
    positions: tl.tuple,
    reaches: tl.tuple,
    taps: tl.tuple,
    steps: tl.tensor,
    rows: Strip,
    columns: Strip,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Forward and backward data. Lanes follow memory order; each sums a patch of VECTOR channels.

    The loop's `steps` cover the `taps` that the two strips do not unroll.
    """
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    if result_layout.channels_last:
        rest, vector = divide(lane, vectors)
        image, position = unravel(rest, positions)
    else:
        rest, position = unravel(lane, positions)
        image, vector = divide(rest, vectors)
    channel = vector * VECTOR
    source += channel * source_layout.channel_stride
    filters += channel * filter_layout.channel_stride
    sums = (tl.zeros((LANES, VECTOR), tl.float32),) * (rows.length * columns.length)
    await_previous_kernel(OVERLAP)
    for step in range(steps):
        tap = unravel(step, taps)[1]
        corner = _source_pixel(position, tap, reaches)
        weights = ()
        for t in tl.static_range(rows.taps * columns.taps):
            offset = pixel_offsets(
                filter_layout, 0, _moved(tap, _row(t, columns.taps), _column(t, columns.taps))
            )
            weights += (tl.load(_vectors(filters + offset, VECTOR)).to(tl.float32),)
        updated = ()
        # The compiler merges the loads that these unrolled loops repeat.
        for p in tl.static_range(len(sums)):
            pixel_sums = sums[p]
            for t in tl.static_range(len(weights)):
                if meets(rows, _row(p, columns.length), _row(t, columns.taps)) and meets(
                    columns, _column(p, columns.length), _column(t, columns.taps)
                ):
                    down = source_index(rows, _row(p, columns.length), _row(t, columns.taps))
                    right = source_index(columns, _column(p, columns.length), _column(t, columns.taps))
                    offsets, valid = _nearby(source_layout, image, corner, down, right)
                    pixels = tl.load(_vectors(source + offsets, VECTOR), valid[:, None], 0)
                    pixel_sums += pixels.to(tl.float32) * weights[t]
            updated += (pixel_sums,)
        sums = updated

    biases = None if bias is None else tl.load(_vectors(bias + channel, VECTOR))
    top_left = _patch_corner(position, rows, columns)
    for p in tl.static_range(len(sums)):
        offsets, valid = _nearby(
            result_layout, image, top_left, _row(p, columns.length), _column(p, columns.length)
        )
        offsets += channel * result_layout.channel_stride
        values = sums[p]
        if epilogue is not None:
            residuals = (
                None if residual is None else tl.load(_vectors(residual + offsets, VECTOR), valid[:, None])
            )
            values = finish(values, biases, residuals, epilogue)
        tl.store(_vectors(result + offsets, VECTOR), values.to(result.dtype.element_ty), valid[:, None])


@triton.jit
def depthwise_weights(
    dy: tl.tensor,
    x: tl.tensor,
    dw: tl.tensor,
    dy_layout: Layout,
    x_layout: Layout,
    dw_layout: Layout,
    channel_blocks: Divisor,
    positions: tl.tuple,
    reaches: tl.tuple,
    taps: tl.tuple,
    steps: tl.tensor,
    rows: Strip,
    columns: Strip,
    slices: tl.tensor,
    slice_stride: tl.tensor,
    LANES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One slice's share of the taps that the two strips unroll, for a block of channels.

    `taps` counts such pieces of the filter along each axis. A step takes LANES patches of dy.
    """
    rest, channel_block = divide(tl.program_id(0), channel_blocks)
    slice_index, piece = unravel(rest, taps)
    tap = _moved(piece, 0, piece[columns.axis] * (columns.taps - 1))
    channels = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    sums = (tl.zeros((LANES, BLOCK_CHANNELS), tl.float32),) * (rows.taps * columns.taps)
    share = tl.cdiv(steps, slices)
    await_previous_kernel(OVERLAP)
    for step in range(slice_index * share, tl.minimum((slice_index + 1) * share, steps)):
        image, position = unravel(step * LANES + tl.arange(0, LANES), positions)
        top_left = _patch_corner(position, rows, columns)
        corner = _source_pixel(position, tap, reaches)
        # The compiler merges the loads that these unrolled loops repeat.
        for p in tl.static_range(rows.length * columns.length):
            offsets, valid = _nearby(
                dy_layout, image, top_left, _row(p, columns.length), _column(p, columns.length)
            )
            gradients = load_tile(dy, dy_layout, offsets, valid, 0, channels).to(tl.float32)
            updated = ()
            for t in tl.static_range(len(sums)):
                down = source_index(rows, _row(p, columns.length), _row(t, columns.taps))
                right = source_index(columns, _column(p, columns.length), _column(t, columns.taps))
                offsets, valid = _nearby(x_layout, image, corner, down, right)
                pixels = load_tile(x, x_layout, offsets, valid, 0, channels).to(tl.float32)
                updated += (sums[t] + gradients * pixels,)
            sums = updated

    dw += slice_index.to(tl.int64) * slice_stride + channels * dw_layout.channel_stride
    for t in tl.static_range(len(sums)):
        at = _moved(tap, _row(t, columns.taps), _column(t, columns.taps))
        stored_channels = tl.where(at[columns.axis] < dw_layout.sizes[columns.axis], dw_layout.channels, 0)
        total = tl.sum(sums[t], 0).to(dw.dtype.element_ty)
        tl.store(dw + pixel_offsets(dw_layout, 0, at), total, channels < stored_channels)
