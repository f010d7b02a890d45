"""Winograd's passes: from windows of a tensor to their values at the points, and back.

A thread holds a window, or a tile's points, as a tuple in row-major order along the two transforms.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.epilogue import Epilogue, store_result
from solvers.gpu.conv.kernels.indexing import Divisor, divide, shifted, unravel
from solvers.gpu.conv.kernels.magnitudes import powers_of_two
from solvers.gpu.conv.kernels.memory import (
    Layout,
    await_previous_kernel,
    inside,
    load_tile,
    pixel_offsets,
    store_tile,
)

_JOINED = tl.constexpr(4)


class Transform(NamedTuple):
    """A matrix in row-major order, applied along one axis every `step` pixels. All fields are constants."""

    axis: Any
    step: Any
    rows: Any
    columns: Any
    matrix: tuple[Any, ...]


class Tiles(NamedTuple):
    """A band's tiles, in the order of the tensor's axes."""

    first_outer: int
    origins: tuple[int, ...]  # of the first tile's window
    positions: tuple[Divisor, ...]
    channel_blocks: Divisor


@triton.jit
def _locate(tiles: Tiles, transforms: tl.tuple, index: tl.tensor) -> tl.tuple:
    """Each tile's image and position within the band, and its window's corner in the tensor."""
    outer, position = unravel(index, tiles.positions)
    corner = position
    for t in tl.static_range(2):
        corner = shifted(corner, transforms[t].axis, position[transforms[t].axis] * (transforms[t].step - 1))
    for i in tl.static_range(len(position)):
        corner = shifted(corner, i, tiles.origins[i])
    return outer, position, corner


@triton.jit
def _in_window(corner: tl.tuple, transforms: tl.tuple, down: tl.tensor, right: tl.tensor) -> tl.tuple:
    return shifted(shifted(corner, transforms[0].axis, down), transforms[1].axis, right)


@triton.jit
def _mix(values: tl.tuple, transform: Transform, LINES: tl.constexpr) -> tl.tuple:
    """Transforms each of several lines of values, and transposes the result."""
    mixed = ()
    for row in tl.static_range(transform.rows):
        for line in tl.static_range(LINES):
            total = None
            for column in tl.static_range(transform.columns):
                if transform.matrix[row * transform.columns + column] != 0:
                    term = values[line * transform.columns + column]
                    term *= transform.matrix[row * transform.columns + column]
                    total = term if total is None else total + term
            mixed += (total,)
    return mixed


@triton.jit
def _transformed(values: tl.tuple, transforms: tl.tuple) -> tl.tuple:
    return _mix(_mix(values, transforms[1], transforms[0].columns), transforms[0], transforms[1].rows)


@triton.jit
def to_points(
    source: tl.tensor,
    points: tl.tensor,
    magnitudes: tl.tensor,
    source_layout: Layout,
    point_layout: Layout,
    point_stride: tl.tensor,
    tiles: Tiles,
    transforms: tl.tuple,
    BY_CHANNEL: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Pads, scales and transforms. `magnitudes` are those of the source's channels, or of its outer axis."""
    block, channel_block = divide(tl.program_id(0), tiles.channel_blocks)
    channels = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    outer, position, corner = _locate(tiles, transforms, block * BLOCK_TILES + tl.arange(0, BLOCK_TILES))
    image, valid = tiles.first_outer + outer, outer < point_layout.outer
    await_previous_kernel(OVERLAP)
    if BY_CHANNEL:
        found = tl.load(magnitudes + channels, channels < source_layout.channels, 1)[None, :]
    else:
        found = tl.load(magnitudes + image, valid, 1)[:, None]
    scales = powers_of_two(found)[0]
    values = ()
    for down in tl.static_range(transforms[0].columns):
        for right in tl.static_range(transforms[1].columns):
            pixel = _in_window(corner, transforms, down, right)
            offsets, within = pixel_offsets(source_layout, image, pixel), inside(source_layout, image, pixel)
            values += (
                load_tile(source, source_layout, offsets, within, 0, channels).to(tl.float32) * scales,
            )
    values = _transformed(values, transforms)
    offsets = pixel_offsets(point_layout, outer, position)
    for point in tl.static_range(len(values)):
        store_tile(points + point * point_stride, point_layout, offsets, valid, 0, channels, values[point])


@triton.jit
def _load_points(
    points: tl.tensor,
    layout: Layout,
    stride: tl.tensor,
    offsets: tl.tensor,
    valid: tl.tensor,
    channels: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    values = ()
    for point in tl.static_range(COUNT):
        values += (load_tile(points + point * stride, layout, offsets, valid, 0, channels).to(tl.float32),)
    return values


@triton.jit
def _join_rows(values: tl.tuple) -> tl.tuple:
    """Each row of four results as one tile, in which they are neighbours."""
    joined = ()
    for first in tl.static_range(0, len(values), _JOINED):
        row = tl.join(
            tl.join(values[first], values[first + 2]), tl.join(values[first + 1], values[first + 3])
        )
        joined += (row.permute(0, 2, 3, 1).reshape(_JOINED * row.shape[0], row.shape[1]),)
    return joined


@triton.jit
def from_points(
    points: tl.tensor,
    result: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    epilogue: Epilogue,
    outer_magnitudes: tl.tensor,
    channel_magnitudes: tl.tensor,
    peaks: tl.tensor,
    point_layout: Layout,
    result_layout: Layout,
    point_stride: tl.tensor,
    slices: tl.tensor,
    slice_stride: tl.tensor,
    tiles: Tiles,
    transforms: tl.tuple,
    JOIN_ROWS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds up any slices, transforms, undoes the scales and stores through the epilogue.

    It raises each image's peak to the bits of its largest sum. JOIN_ROWS stores a tile's row at once.
    """
    POINTS: tl.constexpr = transforms[0].columns * transforms[1].columns
    block, channel_block = divide(tl.program_id(0), tiles.channel_blocks)
    channels = channel_block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    outer, position, corner = _locate(tiles, transforms, block * BLOCK_TILES + tl.arange(0, BLOCK_TILES))
    image, valid = tiles.first_outer + outer, outer < point_layout.outer
    offsets = pixel_offsets(point_layout, outer, position)
    await_previous_kernel(OVERLAP)
    outer_scales = powers_of_two(tl.load(outer_magnitudes + image, valid, 1))[1]
    channel_scales = powers_of_two(
        tl.load(channel_magnitudes + channels, channels < result_layout.channels, 1)
    )[1]
    known = tl.load(peaks + image, valid, 0)
    values = _load_points(points, point_layout, point_stride, offsets, valid, channels, POINTS)
    if slices is not None:
        for index in range(1, slices):
            more = _load_points(
                points + index * slice_stride, point_layout, point_stride, offsets, valid, channels, POINTS
            )
            added = ()
            for point in tl.static_range(POINTS):
                added += (values[point] + more[point],)
            values = added
    values = _transformed(values, transforms)

    sums = ()
    largest = tl.zeros((BLOCK_TILES, BLOCK_CHANNELS), tl.int32)
    for down in tl.static_range(transforms[0].rows):
        for right in tl.static_range(transforms[1].rows):
            total = (
                values[down * transforms[1].rows + right] * outer_scales[:, None] * channel_scales[None, :]
            )
            within = inside(result_layout, image, _in_window(corner, transforms, down, right))
            bits = total.to(tl.int32, bitcast=True) & 0x7FFFFFFF
            largest = tl.maximum(largest, tl.where(within[:, None], bits, 0))
            sums += (total,)
    peak = tl.max(largest, 1)
    # Atomics on one address take turns, so the tiles of the block's first image share one.
    first_image = tiles.first_outer + unravel(block * BLOCK_TILES, tiles.positions)[0]
    leads = tl.arange(0, BLOCK_TILES) == 0
    peak = tl.where(leads, tl.max(tl.where(image == first_image, peak, 0)), peak)
    tl.atomic_max(
        peaks + image, peak, valid & (peak > known) & (leads | (image != first_image)), sem="relaxed"
    )

    WIDTH: tl.constexpr = 1 if JOIN_ROWS else transforms[1].rows
    if JOIN_ROWS:
        sums = _join_rows(sums)
        lanes = tl.arange(0, _JOINED * BLOCK_TILES)
        outer, position, corner = _locate(tiles, transforms, block * BLOCK_TILES + lanes // _JOINED)
        corner = _in_window(corner, transforms, 0, lanes % _JOINED)
        image, valid = tiles.first_outer + outer, outer < point_layout.outer
    for down in tl.static_range(transforms[0].rows):
        for right in tl.static_range(WIDTH):
            pixel = _in_window(corner, transforms, down, right)
            offsets = pixel_offsets(result_layout, image, pixel)
            within = valid & inside(result_layout, image, pixel)
            total = sums[down * WIDTH + right]
            store_result(total, result, result_layout, offsets, within, 0, channels, bias, residual, epilogue)
