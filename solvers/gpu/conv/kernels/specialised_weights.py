"""`box_weight_gemm`'s strips with specialised warps, in Gluon, for Hopper.

A box of dy goes into registers once, and feeds the taps of the filter's rows and columns alike. Each of two
warp groups takes half of a strip's rows, and so has a slice of its own.
"""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, var-annotated, arg-type"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from solvers.gpu.conv.kernels.boxes import Box
from solvers.gpu.conv.kernels.indexing import Strip, advance, shifted, slice_steps, source_index, unravel
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, pixel_offsets, store_tile
from solvers.gpu.conv.kernels.register_strips import source_count, source_place, source_row
from solvers.gpu.conv.kernels.rings import (
    allocate_barriers,
    allocate_boxes,
    as_matrix,
    next_stage,
    release,
    start_load,
    sum_layout,
)


@gluon.jit
def _loading(
    dy: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    ring: gl.tuple,
    work: gl.tuple,
    counts: gl.tuple,
    axes: gl.tuple,
    box: Box,
    strip: Strip,
    COLUMN_TAPS: gl.constexpr,
    BYTES: gl.constexpr,
) -> None:
    gradients, pixels, full, empty = ring
    digits, steps, _, tap, first_filter, first_channel = work
    LAST: gl.constexpr = len(axes) - 1
    SOURCES: gl.constexpr = source_count(strip)
    stage, phase = gl.to_tensor(0), gl.to_tensor(1)
    for _step in range(steps):
        image, dy_corner, x_corner = digits[0] * box.images, (), ()
        for i in gl.static_range(len(axes)):
            dy_corner += (digits[i + 1] * axes[i].result_step,)
            x_corner += (digits[i + 1] * axes[i].step + axes[i].origin + tap[i] * axes[i].spacing,)
        digits = advance(digits, counts)
        mbarrier.wait(empty.index(stage), phase)
        arrived = full.index(stage)
        mbarrier.expect(arrived, BYTES)
        for row in gl.static_range(strip.length):
            at = (image,) + shifted(dy_corner, strip.axis, row) + (first_filter,)
            start_load(dy, at, arrived, gradients.index(stage * strip.length + row))
        for i in gl.static_range(SOURCES):
            corner = shifted(x_corner, strip.axis, source_row(strip, i))
            for column in gl.static_range(COLUMN_TAPS):
                at = (image,) + shifted(corner, LAST, column * axes[LAST].spacing) + (first_channel,)
                start_load(x, at, arrived, pixels.index((stage * SOURCES + i) * COLUMN_TAPS + column))
        stage, phase = next_stage(stage, phase, full.shape[0])


@gluon.jit
def _multiplying(
    dw: gl.tensor,
    layout: Layout,
    slice_stride: gl.tensor,
    ring: gl.tuple,
    work: gl.tuple,
    strip: Strip,
    HALF: gl.constexpr,
    COLUMN_TAPS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    ATOMIC: gl.constexpr,
) -> None:
    gradients, pixels, full, empty = ring
    _, steps, slice_pair, tap, first_filter, first_channel = work
    ROWS: gl.constexpr = strip.length // 2
    SUMS: gl.constexpr = sum_layout(BLOCK_N)
    sums = (gl.zeros((BLOCK_M, BLOCK_N), gl.float32, SUMS),) * (strip.taps * COLUMN_TAPS)
    stage, phase = gl.to_tensor(0), gl.to_tensor(0)
    for _step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        lefts, running = (), ()
        for row in gl.static_range(ROWS):
            left = as_matrix(gradients.index(stage * strip.length + HALF * ROWS + row)).permute((1, 0))
            lefts += (left.load(gl.DotOperandLayout(0, SUMS, 2)),)
        for row_tap in gl.static_range(strip.taps):
            for column in gl.static_range(COLUMN_TAPS):
                total = sums[row_tap * COLUMN_TAPS + column]
                for row in gl.static_range(ROWS):
                    place = stage * source_count(strip) + source_place(
                        strip, source_index(strip, HALF * ROWS + row, row_tap)
                    )
                    right = as_matrix(pixels.index(place * COLUMN_TAPS + column))
                    total = hopper.warpgroup_mma(lefts[row], right, total, is_async=True)
                running += (total,)
        sums = hopper.warpgroup_mma_wait(0, deps=running + lefts)[: len(running)]
        release(empty.index(stage))
        stage, phase = next_stage(stage, phase, full.shape[0])

    dw += (2 * slice_pair + HALF).to(gl.int64) * slice_stride
    filters = first_filter + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SUMS))
    channels = first_channel + gl.arange(0, BLOCK_N, gl.SliceLayout(0, SUMS))
    for i in gl.static_range(len(sums)):
        at = shifted(shifted(tap, strip.axis, i // COLUMN_TAPS), len(tap) - 1, i % COLUMN_TAPS)
        offsets = pixel_offsets(layout, filters, at)
        store_tile(dw, layout, offsets, filters < layout.outer, 0, channels, sums[i], ATOMIC)


@gluon.jit
def specialised_weight_gemm(
    dy: tma.tensor_descriptor,
    x: tma.tensor_descriptor,
    dw: gl.tensor,
    dw_layout: Layout,
    grid: gl.tuple,
    taps: gl.tuple,
    counts: gl.tuple,
    axes: gl.tuple,
    box: Box,
    strip: Strip,
    slices: gl.tensor,
    slice_stride: gl.tensor,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    ATOMIC: gl.constexpr,
    COLUMN_TAPS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """The arguments are those of `box_weight_gemm`, for one group. COLUMN_TAPS is 1, or all of a row's."""
    BOXES: gl.constexpr = source_count(strip) * COLUMN_TAPS
    BYTES: gl.constexpr = (strip.length * BLOCK_M + BOXES * BLOCK_N) * BLOCK_K * 2
    gradients, pixels = allocate_boxes(dy, STAGES * strip.length), allocate_boxes(x, STAGES * BOXES)
    ring = (gradients, pixels, allocate_barriers(STAGES, 1), allocate_barriers(STAGES, 2))
    rest, place = unravel(gl.program_id(0), grid)
    slice_pair, tap = unravel(rest, taps)
    digits, steps = slice_steps(counts, slice_pair, slices // 2)
    work = (digits, steps, slice_pair, tap, place[1] * BLOCK_M, place[2] * BLOCK_N)
    hopper.fence_async_shared()
    await_previous_kernel(OVERLAP)
    gl.warp_specialize(
        [
            (
                _multiplying,
                (dw, dw_layout, slice_stride, ring, work, strip, 0, COLUMN_TAPS, BLOCK_M, BLOCK_N, ATOMIC),
            ),
            (
                _multiplying,
                (dw, dw_layout, slice_stride, ring, work, strip, 1, COLUMN_TAPS, BLOCK_M, BLOCK_N, ATOMIC),
            ),
            (_loading, (dy, x, ring, work, counts, axes, box, strip, COLUMN_TAPS, BYTES)),
        ],
        [4, 1],
        [232, 40],
    )
