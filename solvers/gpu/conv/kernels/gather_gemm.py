"""Implicit GEMM, forward and backward data, that computes an address for every tile row."""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.arithmetic import multiply_add, zero_sums
from solvers.gpu.conv.kernels.epilogue import Epilogue, store_result
from solvers.gpu.conv.kernels.indexing import advance, select_phase, slice_steps, unravel
from solvers.gpu.conv.kernels.memory import (
    Gate,
    Layout,
    await_previous_kernel,
    gated_turns,
    inside,
    load_tile,
    pixel_offsets,
)
from solvers.gpu.conv.kernels.sums import Norm


@triton.jit
def gather_gemm(
    source: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    norm: Norm,
    source_layout: Layout,
    filter_layout: Layout,
    result_layout: Layout,
    grid: tl.tuple,
    positions: tl.tuple,
    axes: tl.tuple,
    phasings: tl.tuple,
    slice_stride: tl.tensor,
    gate: Gate,
    BACKWARD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program sums one slice of the taps and channels for BLOCK_M pixels by BLOCK_N channels.

    `grid` counts slices, groups and channel blocks; `positions` counts one phase's pixels.
    """
    RANK: tl.constexpr = len(axes)
    for turn in range(1 if gate is None else gated_turns(gate, OVERLAP)):
        rest, place = unravel(tl.program_id(0) + turn * tl.num_programs(0), grid)
        slice_index, group, column_block = place
        row_block, phases, origins, tap_counts, first_taps = select_phase(rest, axes, phasings)
        image, position = unravel(row_block * BLOCK_M + tl.arange(0, BLOCK_M), positions)
        columns = column_block * BLOCK_N + tl.arange(0, BLOCK_N)

        corner = ()
        destination = ()
        for i in tl.static_range(RANK):
            corner += (position[i] * axes[i].step + origins[i],)
            destination += (position[i] * axes[i].result_step + phases[i],)
        limits = tap_counts + (tl.cdiv(source_layout.channels, BLOCK_K),)
        corner_offsets = pixel_offsets(source_layout, image, corner)

        digits, steps = slice_steps(limits, slice_index, grid[0].value)
        sums = zero_sums(BLOCK_M, BLOCK_N, source.dtype.element_ty)
        await_previous_kernel(OVERLAP)
        for _ in range(steps):
            reach = ()
            pixel = ()
            tap = ()
            for i in tl.static_range(RANK):
                reach += (digits[i] * axes[i].spacing,)
                pixel += (corner[i] + reach[i],)
                tap += (first_taps[i] + digits[i] * axes[i].tap_step,)
            depth = digits[RANK] * BLOCK_K + tl.arange(0, BLOCK_K)
            offsets = corner_offsets + pixel_offsets(source_layout, 0, reach)
            valid = inside(source_layout, image, pixel)
            pixels = load_tile(source, source_layout, offsets, valid, group, depth)

            rows = depth if BACKWARD else columns
            weights = load_tile(
                filters,
                filter_layout,
                pixel_offsets(filter_layout, group * filter_layout.outer + rows, tap),
                rows < filter_layout.outer,
                0,
                columns if BACKWARD else depth,
            )
            sums = multiply_add(pixels, weights if BACKWARD else tl.trans(weights), sums, PRECISION)
            digits = advance(digits, limits)

        store_result(
            sums,
            result + slice_index.to(tl.int64) * slice_stride,
            result_layout,
            pixel_offsets(result_layout, image, destination),
            inside(result_layout, image, destination),
            group,
            columns,
            bias,
            residual,
            epilogue,
            norm,
            rest,
        )
