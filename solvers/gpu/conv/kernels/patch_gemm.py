"""GEMMs whose depth is a whole patch, all taps and channels, of a *thin* tensor: one with few channels."""

# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.arithmetic import multiply_add
from solvers.gpu.conv.kernels.epilogue import Epilogue, store_result
from solvers.gpu.conv.kernels.indexing import Divisor, divide, unravel
from solvers.gpu.conv.kernels.memory import Layout, await_previous_kernel, load_tile, pixel_offsets


class Patches(NamedTuple):
    """Pixel `i` of the wide tensor and tap `t` meet the thin one at `i * step + origin + t * spacing`.

    The first three fields are constants, so that a thread knows each element's tap without dividing.
    """

    depth: Any
    channels: Any
    taps: tuple[Any, ...]
    steps: tuple[int, ...]
    origins: tuple[int, ...]
    spacings: tuple[int, ...]
    filter_strides: tuple[int, int, int]  # of a tap, a thin channel and a wide channel


@triton.jit
def _load_patches(
    thin: tl.tensor, layout: Layout, patches: Patches, image: tl.tensor, position: tl.tuple, depth: tl.tensor
) -> tl.tensor:
    """A tile of pixels by depth."""
    rest, channel, tap = depth // patches.channels, depth % patches.channels, ()
    for i in tl.static_range(len(position) - 1, -1, -1):
        rest, tap = rest // patches.taps[i], (rest % patches.taps[i],) + tap
    corner, reach = (), ()
    mask = (image < layout.outer)[:, None] & (depth < patches.depth)[None, :]
    for i in tl.static_range(len(position)):
        corner += (position[i] * patches.steps[i] + patches.origins[i],)
        reach += (tap[i] * patches.spacings[i],)
        mask &= (corner[i][:, None] + reach[i][None, :]).to(tl.uint32) < tl.cast(layout.sizes[i], tl.uint32)
    within = pixel_offsets(layout, 0, reach) + channel * layout.channel_stride
    tile = pixel_offsets(layout, image, corner)[:, None] + within[None, :]
    # Lays the threads along the pixels. No access is wider than its alignment.
    return tl.load(thin + tl.max_contiguous(tl.multiple_of(tile, [1, 1]), [2, 1]), mask, 0)


@triton.jit
def _filter_tile(patches: Patches, depth: tl.tensor, columns: tl.tensor, wide_layout: Layout) -> tl.tuple:
    """Offsets and mask of wide channels by depth."""
    tap_index, channel = depth // patches.channels, depth % patches.channels
    within = tap_index * patches.filter_strides[0] + channel * patches.filter_strides[1]
    offsets = (columns * patches.filter_strides[2])[:, None] + within[None, :]
    return offsets, (columns < wide_layout.channels)[:, None] & (depth < patches.depth)[None, :]


@triton.jit
def patch_gemm(
    thin: tl.tensor,
    filters: tl.tensor,
    wide: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    thin_layout: Layout,
    wide_layout: Layout,
    patches: Patches,
    positions: tl.tuple,
    column_blocks: Divisor,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes the wide tensor."""
    block, column_block = divide(tl.program_id(0), column_blocks)
    image, position = unravel(block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), positions)
    columns = column_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    sums = tl.zeros((BLOCK_PIXELS, BLOCK_CHANNELS), tl.float32)
    await_previous_kernel(OVERLAP)
    for first in tl.static_range(0, patches.depth, BLOCK_DEPTH):
        depth = first + tl.arange(0, BLOCK_DEPTH)
        offsets, mask = _filter_tile(patches, depth, columns, wide_layout)
        weights = tl.load(filters + offsets, mask, 0)
        pixels = _load_patches(thin, thin_layout, patches, image, position, depth)
        sums = multiply_add(pixels, tl.trans(weights), sums, PRECISION)
    offsets, valid = pixel_offsets(wide_layout, image, position), image < wide_layout.outer
    store_result(sums, wide, wide_layout, offsets, valid, 0, columns, bias, residual, epilogue)


@triton.jit
def patch_weight_gemm(
    thin: tl.tensor,
    filters: tl.tensor,
    wide: tl.tensor,
    thin_layout: Layout,
    wide_layout: Layout,
    patches: Patches,
    positions: tl.tuple,
    column_blocks: Divisor,
    steps: tl.tensor,
    slices: tl.tensor,
    slice_stride: tl.tensor,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Writes one slice of the filters' gradient, for a block of wide channels."""
    slice_index, column_block = divide(tl.program_id(0), column_blocks)
    columns = column_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    BLOCKS: tl.constexpr = (patches.depth + BLOCK_DEPTH - 1) // BLOCK_DEPTH
    sums = (tl.zeros((BLOCK_CHANNELS, BLOCK_DEPTH), tl.float32),) * BLOCKS
    await_previous_kernel(OVERLAP)
    for step in range(slice_index, steps, slices):
        image, position = unravel(step * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS), positions)
        offsets = pixel_offsets(wide_layout, image, position)
        values = tl.trans(load_tile(wide, wide_layout, offsets, image < wide_layout.outer, 0, columns))
        updated = ()
        for i in tl.static_range(BLOCKS):
            depth = i * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
            pixels = _load_patches(thin, thin_layout, patches, image, position, depth)
            updated += (multiply_add(values, pixels, sums[i], PRECISION),)
        sums = updated
    filters += slice_index.to(tl.int64) * slice_stride
    for i in tl.static_range(BLOCKS):
        tile, mask = _filter_tile(patches, i * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH), columns, wide_layout)
        tl.store(filters + tile, sums[i].to(filters.dtype.element_ty), mask)
