"""Normalisation: in one pass where a row holds all of its statistics, and else in three.

Variances come from squared distances to a mean, so data far from zero lose nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.lanes import program_index, split
from solvers.gpu.ops.kernels.reduction import UNROLL, Walk, chunk_at, load_chunk, take_columns, tile_of
from solvers.gpu.ops.kernels.terms import evaluate


class Moments(NamedTuple):
    """Three arrays of (images, channels, slices)."""

    counts: Any  # None if all are 1
    means: Any
    squares: Any  # summed, of distances to the mean


@triton.jit
def _scale(variance: tl.tensor, eps: float, FLOORED: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.maximum(variance, eps, tl.PropagateNan.ALL) if FLOORED else variance + eps)


@triton.jit
def normalise_rows(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    rows: int,
    width: int,
    eps: float,
    activation: tl.tuple,
    CENTRED: tl.constexpr,
    FLOORED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = program_index(WIDE) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    offsets, mask = row * width + column, (row < rows) & (column < width)
    share = 1 / tl.cast(width, tl.float32)
    await_previous_kernel(OVERLAP)
    values = tl.load(source + offsets, mask, 0.0).to(tl.float32)
    if weight is not None:
        # At the tile's shape, so that each thread loads its own and none are exchanged.
        everywhere = tl.broadcast_to(column, (ROWS, COLUMNS))
        weights = tl.load(weight + everywhere, everywhere < width)
        biases = tl.load(bias + everywhere, everywhere < width)
    if CENTRED:
        values = tl.where(column < width, values - tl.sum(values, 1, keep_dims=True) * share, 0.0)
    values *= _scale(tl.sum(values * values, 1, keep_dims=True) * share, eps, FLOORED)
    if weight is not None:
        values = values * weights + biases
    tl.store(result + offsets, evaluate((values,), activation).to(result.dtype.element_ty), mask)


@triton.jit
def _merged(counts: tl.tensor, means: tl.tensor, squares: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    count = tl.sum(counts, AXIS)
    mean = tl.sum(counts * means, AXIS) / count
    distances = means - tl.expand_dims(mean, AXIS)
    return count, mean, tl.sum(squares + counts * distances * distances, AXIS)


@triton.jit
def channel_moments(source: tl.tensor, moments: Moments, walk: Walk, OVERLAP: tl.constexpr) -> None:
    """Welford's method, with a running mean in every element of the tile."""
    own_slice, column, starts = take_columns(walk)
    counts = tl.zeros((walk.tile_rows, 1), tl.float32)
    means = tl.zeros((walk.tile_rows, walk.tile_columns), tl.float32)
    squares = tl.zeros_like(means)
    await_previous_kernel(OVERLAP)
    for turn in range(own_slice, walk.chunks, walk.slices):
        chunk = chunk_at(walk, turn, column)
        tiles = load_chunk(source, walk, chunk, column, starts, 0.0)
        for tile in tl.static_range(UNROLL):
            present = tile_of(walk, chunk, tile, column, starts)[2]
            values = tiles[tile].to(tl.float32)
            counts += present.to(tl.float32)
            distances = tl.where(present, values - means, 0.0)
            means += distances * (1 / tl.maximum(counts, 1.0))
            squares += distances * (values - means)
    count, mean, square = _merged(counts, means, squares, 0)
    places, valid = column * walk.slices + own_slice, column < walk.columns
    tl.store(moments.counts + places, tl.broadcast_to(count, mean.shape), valid)
    tl.store(moments.means + places, mean, valid)
    tl.store(moments.squares + places, square, valid)


@triton.jit
def group_factors(
    moments: Moments,
    weight: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    total: int,
    groups: Divisor,
    width: int,
    entries: int,
    eps: float,
    CENTRED: tl.constexpr,
    FLOORED: tl.constexpr,
    GROUPS: tl.constexpr,
    ENTRIES: tl.constexpr,
    WIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merges the `entries` of each of `total` groups into a scale and a shift for its `width` channels."""
    group = program_index(WIDE) * GROUPS + tl.arange(0, GROUPS)[:, None]
    within = tl.arange(0, ENTRIES)[None, :]
    counts = tl.zeros((GROUPS, ENTRIES), tl.float32)
    means, squares = tl.zeros_like(counts), tl.zeros_like(counts)
    await_previous_kernel(OVERLAP)
    for first in range(0, entries, ENTRIES):
        places, valid = group * entries + first + within, (group < total) & (first + within < entries)
        added = (
            valid.to(tl.float32) if moments.counts is None else tl.load(moments.counts + places, valid, 0.0)
        )
        distances = tl.where(valid, tl.load(moments.means + places, valid) - means, 0.0)
        moves = distances * (added / tl.maximum(counts + added, 1.0))
        squares += tl.load(moments.squares + places, valid, 0.0) + counts * moves * distances
        means += moves
        counts += added
    count, mean, square = _merged(counts, means, squares, 1)
    variance = square / count
    if not CENTRED:
        variance, mean = variance + mean * mean, tl.zeros_like(mean)

    for first in range(0, width, ENTRIES):
        channel, valid = first + within, (group < total) & (first + within < width)
        scale = tl.broadcast_to(_scale(variance, eps, FLOORED)[:, None], (GROUPS, ENTRIES))
        shift = tl.zeros_like(scale)
        if weight is not None:
            own = split(group, groups)[1] * width + channel
            scale, shift = scale * tl.load(weight + own, valid), tl.load(bias + own, valid)
        tl.store(scales + group * width + channel, scale, valid)
        tl.store(shifts + group * width + channel, shift - mean[:, None] * scale, valid)


@triton.jit
def scale_columns(
    source: tl.tensor,
    scales: tl.tensor,
    shifts: tl.tensor,
    result: tl.tensor,
    activation: tl.tuple,
    walk: Walk,
    OVERLAP: tl.constexpr,
) -> None:
    """A program for each chunk, from the start, where `channel_moments` ended."""
    chunk, column, starts = take_columns(walk)
    await_previous_kernel(OVERLAP)
    tiles = load_chunk(source, walk, chunk, column, starts, 0.0)
    everywhere = tl.broadcast_to(column[None, :], (walk.tile_rows, walk.tile_columns))
    scale = tl.load(scales + everywhere, everywhere < walk.columns)
    shift = tl.load(shifts + everywhere, everywhere < walk.columns)
    for tile in tl.static_range(UNROLL):
        offsets, mask, _ = tile_of(walk, chunk, tile, column, starts)
        values = evaluate((tiles[tile].to(tl.float32) * scale + shift,), activation)
        tl.store(result + offsets, values.to(result.dtype.element_ty), mask)
