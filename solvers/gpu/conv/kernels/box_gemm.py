"""Implicit GEMM, forward and backward data, whose tiles are boxes moved by the copy engine."""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.arithmetic import multiply_add, zero_sums
from solvers.gpu.conv.kernels.boxes import Box, load_box, load_matrix, store_box, touching
from solvers.gpu.conv.kernels.epilogue import Epilogue, finish
from solvers.gpu.conv.kernels.indexing import (
    Divisor,
    Strip,
    advance,
    divide,
    meets,
    product,
    select_phase,
    shifted,
    slice_steps,
    source_index,
    unravel,
)
from solvers.gpu.conv.kernels.memory import await_previous_kernel


@triton.jit
def box_gemm(
    source: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    tiles: tl.tensor,
    grid: tl.tuple,
    positions: tl.tuple,
    axes: tl.tuple,
    phasings: tl.tuple,
    box: Box,
    strip: Strip,
    tap_strides: tl.tuple,
    source_sizes: tl.tuple,
    source_channels: tl.tensor,
    result_channels: tl.tensor,
    bias_length: tl.tensor,
    slices: Divisor,
    images: tl.tensor,
    BACKWARD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PERSISTENT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile is a strip of boxes of BLOCK_M pixels, by BLOCK_N channels.

    `grid` counts groups and channel blocks; `positions` counts one phase's tiles along each axis.
    `filters` has the axes (tap, filter, channel). The two channel counts are those of one group.
    With `slices`, partial sums follow each other along the result's images.
    TRANSPOSED makes the pixels the right operand, which is read in place whatever the box's shape.
    """
    RANK: tl.constexpr = len(axes)
    turns = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1
    await_previous_kernel(OVERLAP)
    for turn in tl.range(turns, flatten=PERSISTENT):
        rest, place = unravel(tl.program_id(0) + turn * tl.num_programs(0), grid)
        group, column_block = place
        slice_index = 0
        if slices is not None:
            rest, slice_index = divide(rest, slices)
        rest, phases, origins, tap_counts, first_taps = select_phase(rest, axes, phasings)
        image_block, position = unravel(rest, positions)
        image = image_block * box.images
        column = column_block * BLOCK_N
        first_channel = group * result_channels + column

        corner = ()
        destination = ()
        limits = ()
        first_tap = 0
        for i in tl.static_range(RANK):
            start = position[i] * axes[i].step + origins[i]
            skipped, taps = 0, tap_counts[i]
            # A flattened loop needs the same number of steps for every tile.
            if not PERSISTENT and (i != strip.axis or strip.taps == 1):
                skipped, taps = touching(start, axes[i].spacing, taps, box.extents[i], source_sizes[i])
            corner += (start + skipped * axes[i].spacing,)
            destination += (position[i] * axes[i].result_step + phases[i],)
            limits += (taps,)
            first_tap += (first_taps[i] + skipped * axes[i].tap_step) * tap_strides[i]
        limits += (tl.cdiv(source_channels, BLOCK_K),)
        if slices is None:
            digits, steps = (tl.full((), 0, tl.int32),) * (RANK + 1), product(limits)
        else:
            digits, steps = slice_steps(limits, slice_index, slices.value)
        source_image = image
        if BLOCK_M * BLOCK_N > 128 * 128 and not (BACKWARD or PERSISTENT):
            # ptxas serialises these tiles' products if their loop might not run. So it runs, on padding.
            source_image, steps = tl.where(steps > 0, image, -box.images), tl.maximum(steps, 1)

        zeros = zero_sums(
            BLOCK_N if TRANSPOSED else BLOCK_M, BLOCK_M if TRANSPOSED else BLOCK_N, source.dtype
        )
        sums = (zeros,) * strip.length
        for _ in range(steps):
            pixel = ()
            step_tap = first_tap
            for i in tl.static_range(RANK):
                pixel += (corner[i] + digits[i] * axes[i].spacing,)
                step_tap += digits[i] * axes[i].tap_step * tap_strides[i]
            depth = digits[RANK] * BLOCK_K
            channel = group * source_channels + depth
            digits = advance(digits, limits)
            updated = ()
            # The compiler merges the loads that these unrolled loops repeat.
            for row in tl.static_range(strip.length):
                row_sums = sums[row]
                for row_tap in tl.static_range(strip.taps):
                    if meets(strip, row, row_tap):
                        at = shifted(pixel, strip.axis, source_index(strip, row, row_tap))
                        pixels = load_box(source, box, source_image, at, channel)
                        tap = step_tap + row_tap * tap_strides[strip.axis]
                        if BACKWARD:
                            weights = load_matrix(filters, (tap, channel, column))
                        else:
                            weights = tl.trans(load_matrix(filters, (tap, first_channel, depth)))
                        if TRANSPOSED:
                            row_sums = multiply_add(tl.trans(weights), tl.trans(pixels), row_sums, PRECISION)
                        else:
                            row_sums = multiply_add(pixels, weights, row_sums, PRECISION)
                updated += (row_sums,)
            sums = updated

        biases = None
        if bias is not None:
            columns = first_channel + tl.arange(0, BLOCK_N)
            biases = tl.load(bias + columns, columns < bias_length)[None, :]
        for row in tl.static_range(strip.length):
            row_corner = shifted(destination, strip.axis, row)
            values = tl.trans(sums[row]) if TRANSPOSED else sums[row]
            if epilogue is not None:
                residuals = None
                if residual is not None:
                    residuals = load_box(residual, box, image, row_corner, first_channel)
                values = finish(values, biases, residuals, epilogue)
            store_box(result, box, slice_index * images + image, row_corner, first_channel, values)
