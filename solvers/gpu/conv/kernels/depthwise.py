"""Depthwise convolution in registers: a thread keeps a patch of pixels, which share their loads."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.epilogue import Epilogue, finish
from solvers.gpu.conv.kernels.indexing import Divisor, Strip, divide, shifted, unravel
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, pixel_offsets
from solvers.gpu.conv.kernels.windows import RESULTS, SOURCE, TAPS, address_window, load_window, source_place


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


@triton.jit
def _moved(position: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    return shifted(shifted(position, len(position) - 2, down), len(position) - 1, right)


@triton.jit
def _patch_corner(position: tl.tuple, rows: Strip, columns: Strip) -> tl.tuple:
    return _moved(
        position, position[rows.axis] * (rows.length - 1), position[columns.axis] * (columns.length - 1)
    )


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
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)[:, None]
    if result_layout.channels_last:
        rest, vector = divide(lane, vectors)
        image, position = unravel(rest, positions)
    else:
        rest, position = unravel(lane, positions)
        image, vector = divide(rest, vectors)
    channels = vector * VECTOR + tl.arange(0, VECTOR)[None, :]
    sums = (tl.zeros((LANES, VECTOR), tl.float32),) * (rows.length * columns.length)
    await_previous_kernel(OVERLAP)
    for step in range(steps):
        tap = unravel(step, taps)[1]
        corner = _source_pixel(position, tap, reaches)
        weights = load_window(filters, filter_layout, channels, True, 0, tap, rows, columns, TAPS)
        pixels = load_window(source, source_layout, channels, True, image, corner, rows, columns, SOURCE)
        updated = ()
        for p in tl.static_range(len(sums)):
            total = sums[p]
            for t in tl.static_range(len(weights)):
                if source_place(rows, columns, p, t) >= 0:
                    total = tl.fma(pixels[source_place(rows, columns, p, t)], weights[t], total)
            updated += (total,)
        sums = updated

    biases = None if bias is None else tl.load(bias + channels)
    corner = _patch_corner(position, rows, columns)
    if residual is not None:
        residuals = load_window(
            residual, result_layout, channels, True, image, corner, rows, columns, RESULTS
        )
    pointers, masks = address_window(
        result, result_layout, channels, True, image, corner, rows, columns, RESULTS
    )
    for p in tl.static_range(len(sums)):
        values = sums[p]
        if epilogue is not None:
            values = finish(values, biases, None if residual is None else residuals[p], epilogue)
        tl.store(pointers[p], values.to(result.dtype.element_ty), masks[p])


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
        image, position = unravel(step * LANES + tl.arange(0, LANES)[:, None], positions)
        top_left, corner = _patch_corner(position, rows, columns), _source_pixel(position, tap, reaches)
        lanes, present = channels[None, :], channels[None, :] < dy_layout.channels
        gradients = load_window(dy, dy_layout, lanes, present, image, top_left, rows, columns, RESULTS)
        pixels = load_window(x, x_layout, lanes, present, image, corner, rows, columns, SOURCE)
        updated = ()
        for t in tl.static_range(len(sums)):
            total = sums[t]
            for p in tl.static_range(len(gradients)):
                total = tl.fma(gradients[p], pixels[source_place(rows, columns, p, t)], total)
            updated += (total,)
        sums = updated

    dw += slice_index.to(tl.int64) * slice_stride + channels * dw_layout.channel_stride
    for row in tl.static_range(rows.taps):
        for column in tl.static_range(columns.taps):
            at = _moved(tap, row, column)
            stored = tl.where(at[columns.axis] < dw_layout.sizes[columns.axis], dw_layout.channels, 0)
            total = tl.sum(sums[columns.taps * row + column], 0).to(dw.dtype.element_ty)
            tl.store(dw + pixel_offsets(dw_layout, 0, at), total, channels < stored)
