"""Once a call's terms are sorted by key, each touched row is one *run* of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.embedding.kernels.bitonic import TILE
from solvers.gpu.embedding.kernels.sort import Segments, Terms, find_ranks, tile_positions

LONG = tl.constexpr(32)  # terms, from which a run gets a whole program


class Runs(NamedTuple):
    """A list in no fixed order, which is harmless: every run is summed on its own."""

    size: Any
    starts: Any  # among the sorted terms


@triton.jit
def _append(runs: Runs, chosen: tl.tensor, starts: tl.tensor) -> None:
    ones = chosen.to(tl.int32)
    slots = tl.atomic_add(runs.size, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1
    tl.store(runs.starts + slots, starts, chosen)


@triton.jit
def list_runs(
    source: Terms,
    segments: Segments,
    result: Terms,
    short_runs: Runs,
    long_runs: Runs,
    pruned: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Ends the sort, and lists where the runs start."""
    tile, count = tl.program_id(0), segments.tiles * TILE
    start, at = tile * TILE, tile_positions()
    await_previous_kernel(OVERLAP)
    origins = find_ranks(segments, at, tile, tile + 1)
    key = tl.load(source.keys + origins)
    tl.store(result.keys + at, key)
    tl.store(result.places + at, tl.load(source.places + origins))
    if source.scales is not None:
        tl.store(result.scales + at, tl.load(source.scales + origins))

    # The keys just outside the tile are needed too. Its neighbours store the same values.
    margin = tl.arange(0, 2 * LONG) - LONG
    margin = tl.minimum(tl.maximum(start + margin + (margin >= 0) * TILE, 0), count - 1)
    nearby = find_ranks(segments, margin, tl.maximum(tile - 1, 0), tl.minimum(tile + 2, segments.tiles))
    tl.store(result.keys + margin, tl.load(source.keys + nearby))
    tl.debug_barrier()

    heads = (key < tl.cast(pruned, key.dtype)) & (key != tl.load(result.keys + at - 1, at > 0, -1))
    if short_runs is not None:
        is_long = key == tl.load(result.keys + at + (LONG - 1), at + (LONG - 1) < count, -1)
        _append(short_runs, heads & ~is_long, at)
        heads &= is_long
    if tl.max(heads.to(tl.int32)) > 0:
        _append(long_runs, heads, at)
