"""A stable radix sort of a call's indices by their rows' keys, from the lowest digit up.

A pass sorts each tile on its own, which leaves one *segment* in it for each digit. `rank_segments` lays
all segments end to end, by digit and then by tile, and whoever comes next reads the terms in that order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Divisor, divide
from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.device.kernels.search import entries_between, last_at_most
from solvers.gpu.embedding.kernels.bitonic import THREADS, TILE, TILE_BITS, stable_order
from solvers.gpu.embedding.kernels.tables import Features


class Terms(NamedTuple):
    """What each index adds to its row's gradient. Pruned terms fill the last tiles."""

    keys: Any
    places: Any  # of its bag's gradient in `grad_output`, in vectors
    scales: Any  # None where all are 1


class Segments(NamedTuple):
    """The first three have an entry for each digit and tile."""

    starts: Any  # in the tile, with a further digit for the tile's end
    ranks: Any  # where it starts in the sorted order
    moves: Any  # from there to where it lies
    firsts: Any  # for each tile of the sorted order, the segment that it starts in; then the last segment
    tiles: int
    digits: int  # a power of two


@triton.jit
def tile_positions() -> tl.tensor:
    """Of this program's terms. Denying that they adjoin deals them out to the threads one by one."""
    return tl.max_contiguous(tl.program_id(0) * TILE + tl.arange(0, TILE), 1)


@triton.jit
def _sort_tile(values: tl.tuple, shift: tl.tensor, result: Terms, segments: Segments) -> None:
    """Stores this program's keys, places and scales in the order of one digit, and where each starts."""
    tile, mask = tl.program_id(0), segments.digits - 1
    order = stable_order((values[0] >> shift).to(tl.int32) & mask)
    for i in tl.static_range(2 if result.scales is None else 3):
        tl.store(result[i] + tile_positions(), tl.gather(values[i], order, 0))
    tl.debug_barrier()
    tl.store(segments.starts + tile, 0)
    for first in range(0, segments.digits, 2 * THREADS):
        wanted = first + tl.arange(0, 2 * THREADS)
        ends = tl.zeros_like(wanted)
        for bit in tl.static_range(TILE_BITS - 1, -2, -1):
            step = 1 << max(bit, 0)  # the last step comes twice, to reach the tile's end
            found = tl.load(result.keys + tile * TILE + ends + step - 1)
            ends += tl.where((found >> shift) & mask <= wanted, step, 0)
        tl.store(segments.starts + (wanted + 1) * segments.tiles + tile, ends, wanted <= mask)


@triton.jit
def sort_first_digit(
    features: Features,
    batch: Divisor,
    indices: tl.tensor,
    offsets: tl.tensor,
    sample_weights: tl.tensor,
    unsorted: tl.tuple,
    result: Terms,
    segments: Segments,
    counters: tl.tuple,
    count: tl.tensor,
    pruned: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Makes the terms, and keeps `unsorted` keys and places if asked. It also clears the counters.

    Scales are the per-sample weights, or else those of mean pooling. `offsets` points to 32-bit
    halves, of which the lower ones suffice.
    """
    start, at = tl.program_id(0) * TILE, tile_positions()
    await_previous_kernel(OVERLAP)
    if start == 0:
        for i in tl.static_range(len(counters)):
            tl.store(counters[i], 0)
    key_type: tl.constexpr = result.keys.dtype.element_ty
    place_type: tl.constexpr = result.places.dtype.element_ty
    rows = tl.load(indices + at, at < count, -1).to(key_type)
    first_bag, bag_count = entries_between(offsets, features.size * features.batch, 2, (start, start + TILE))
    bags = last_at_most(offsets, first_bag, bag_count, at, 2)
    feature, sample = divide(bags, batch)
    keys = tl.load(features.first_keys + feature).to(key_type) + rows
    used = (at >= tl.load(offsets)) & (rows >= 0)
    keys = tl.where(used, keys, tl.cast(pruned, key_type))
    places = sample * tl.load(features.columns + features.size).to(place_type)
    places += tl.load(features.columns + feature).to(place_type)
    scales = 1.0
    if sample_weights is not None:
        scales = tl.load(sample_weights + at, at < count, 0)
    elif result.scales is not None:
        scales = 1 / (tl.load(offsets + 2 * bags + 2) - tl.load(offsets + 2 * bags)).to(tl.float32)
    if unsorted is not None:
        tl.store(unsorted[0] + at, keys)
        tl.store(unsorted[1] + at, places)
    _sort_tile((keys, places, scales), 0, result, segments)


@triton.jit
def rank_segments(segments: Segments, BLOCK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """A program for each digit. The terms before that digit are the sum of its starts."""
    first_segment = tl.program_id(0) * segments.tiles
    await_previous_kernel(OVERLAP)
    before = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, segments.tiles, BLOCK):
        tiles = first + tl.arange(0, BLOCK)
        before += tl.load(segments.starts + first_segment + tiles, tiles < segments.tiles, 0)
    rank = tl.sum(before)
    for first in range(0, segments.tiles, BLOCK):
        tiles = first + tl.arange(0, BLOCK)
        at, present = first_segment + tiles, tiles < segments.tiles
        starts = tl.load(segments.starts + at, present, 0)
        lengths = tl.load(segments.starts + at + segments.tiles, present, 0) - starts
        ranks = rank + tl.cumsum(lengths, 0) - lengths
        tl.store(segments.ranks + at, ranks, present)
        tl.store(segments.moves + at, tiles * TILE + starts - ranks, present)
        next_tile = (ranks + TILE - 1) // TILE
        tl.store(segments.firsts + next_tile, at, next_tile * TILE < ranks + lengths)
        rank += tl.sum(lengths)
    if first_segment == 0:
        tl.store(segments.firsts + segments.tiles, segments.digits * segments.tiles - 1)


@triton.jit
def find_ranks(segments: Segments, ranks: tl.tensor, first_tile: tl.tensor, end_tile: tl.tensor) -> tl.tensor:
    """Where the last pass left the terms of these ranks, which lie in these tiles of the sorted order."""
    first, last = tl.load(segments.firsts + first_tile), tl.load(segments.firsts + end_tile)
    return ranks + tl.load(segments.moves + last_at_most(segments.ranks, first, last - first + 1, ranks, 1))


@triton.jit
def sort_next_digit(
    source: Terms, result: Terms, segments: Segments, shift: tl.tensor, OVERLAP: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    await_previous_kernel(OVERLAP)
    at = find_ranks(segments, tile_positions(), tile, tile + 1)
    scales = 1.0
    if source.scales is not None:
        scales = tl.load(source.scales + at)
    _sort_tile((tl.load(source.keys + at), tl.load(source.places + at), scales), shift, result, segments)
