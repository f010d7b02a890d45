"""Sums and maxima along the middle axis of (outer, length, inner), and the walk that norms share."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.lanes import program_index, split

UNROLL = tl.constexpr(4)  # tiles whose loads are in flight together


class Walk(NamedTuple):
    """The tensor as columns, one for each outer and inner index, which programs walk down in chunks.

    A program has a block of columns, and every `slices`th chunk of UNROLL tiles.
    """

    length: Any
    step: Any  # between a column's elements
    columns: Any
    inner: Divisor
    outer_pitch: Any
    blocks: Divisor
    chunks: Any
    slices: Any
    # Constants:
    tile_rows: Any
    tile_columns: Any
    vector: Any  # elements in one aligned access
    run: Any  # the same, or 1 where they lie down a column
    wide: Any


@triton.jit
def take_columns(walk: Walk) -> tl.tuple:
    """This program's slice, its columns, and where each starts."""
    own_slice, block = split(program_index(walk.wide), walk.blocks)
    column = block * walk.tile_columns + tl.arange(0, walk.tile_columns)
    outer, inner = split(column, walk.inner)
    starts = tl.max_contiguous(tl.multiple_of(outer * walk.outer_pitch + inner, walk.vector), walk.run)
    return own_slice, column, starts


@triton.jit
def tile_of(
    walk: Walk, chunk: tl.tensor, tile: tl.constexpr, column: tl.tensor, starts: tl.tensor
) -> tl.tuple:
    """Its offsets, its mask, and which of its rows exist."""
    row = (chunk * UNROLL + tile) * walk.tile_rows + tl.arange(0, walk.tile_rows)
    present = (row < walk.length)[:, None]
    return (row * walk.step)[:, None] + starts[None, :], present & (column < walk.columns)[None, :], present


@triton.jit
def load_chunk(
    source: tl.tensor, walk: Walk, chunk: tl.tensor, column: tl.tensor, starts: tl.tensor, other: tl.constexpr
) -> tl.tuple:
    tiles = ()
    for tile in tl.static_range(UNROLL):
        offsets, mask, _ = tile_of(walk, chunk, tile, column, starts)
        tiles += (tl.load(source + offsets, mask, other),)
    return tiles


@triton.jit
def chunk_at(walk: Walk, turn: tl.tensor, column: tl.tensor) -> tl.tensor:
    """From the end, since the cache holds what the last kernel wrote last."""
    return tl.cast(walk.chunks - 1 - turn, column.dtype)


@triton.jit
def reduce(
    source: tl.tensor,
    result: tl.tensor,
    scale: float,
    walk: Walk,
    MAXIMUM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The result is (columns, slices)."""
    own_slice, column, starts = take_columns(walk)
    NEUTRAL: tl.constexpr = float("-inf") if MAXIMUM else 0.0
    partial = tl.full((walk.tile_rows, walk.tile_columns), NEUTRAL, tl.float32)
    await_previous_kernel(OVERLAP)
    for turn in range(own_slice, walk.chunks, walk.slices):
        tiles = load_chunk(source, walk, chunk_at(walk, turn, column), column, starts, NEUTRAL)
        for tile in tl.static_range(UNROLL):
            values = tiles[tile].to(tl.float32)
            partial = tl.maximum(partial, values, tl.PropagateNan.ALL) if MAXIMUM else partial + values
    if MAXIMUM:
        nans = tl.sum(tl.where(partial != partial, partial, 0.0), 0)  # `tl.max` passes over them
        reduced = tl.where(nans != nans, nans, tl.max(partial, 0))
    else:
        reduced = tl.sum(partial, 0) * scale
    places = result + column * walk.slices + own_slice
    tl.store(places, reduced.to(result.dtype.element_ty), column < walk.columns)
