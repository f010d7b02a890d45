"""Once a call's terms are sorted by key, each touched row is one *run* of them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.kernels.embedding_sort import TILE, Segments, Terms, find_ranks, tile_positions
from solvers.gpu.kernels.embedding_tables import segments_of
from solvers.gpu.kernels.memory import await_previous_kernel

LONG = tl.constexpr(32)  # terms, from which a run gets a whole program


class Runs(NamedTuple):
    """A list in no fixed order, which is harmless: every run is summed on its own."""

    size: Any
    starts: Any  # among the sorted terms
    lengths: Any
    tables: Any


@triton.jit
def run_lengths(
    keys: tl.tensor, at: tl.tensor, key: tl.tensor, remaining: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Of the runs that start `at`, up to twice `step`, which is a power of two."""
    lengths = tl.full(at.shape, 1, tl.int32)
    step = tl.cast(step, tl.int32)
    while step > 0:
        same = tl.load(keys + at + lengths + step - 1, step <= remaining - lengths, -1) == key
        lengths += tl.where(same, step, 0)
        step //= 2
    return lengths


@triton.jit
def _append(runs: Runs, chosen: tl.tensor, starts: tl.tensor, tables: tl.tensor) -> tl.tensor:
    ones = chosen.to(tl.int32)
    slots = tl.atomic_add(runs.size, tl.sum(ones), sem="relaxed") + tl.cumsum(ones, 0) - 1
    tl.store(runs.starts + slots, starts, chosen)
    tl.store(runs.tables + slots, tables, chosen)
    return slots


@triton.jit
def list_runs(
    source: Terms,
    segments: Segments,
    result: Terms,
    short_runs: Runs,
    long_runs: Runs,
    first_keys: tl.tensor,
    table_count: tl.tensor,
    OVERLAP: tl.constexpr,
) -> None:
    """Ends the sort, and lists the runs. The lengths of long ones are left open."""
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

    pruned = tl.load(first_keys + table_count).to(key.dtype)
    heads = (key < pruned) & (key != tl.load(result.keys + at - 1, at > 0, -1))
    bounds = (tl.load(result.keys + start), tl.load(result.keys + start + TILE - 1))
    tables = segments_of(first_keys, table_count, 1, key, bounds)
    if short_runs is not None:
        lengths = run_lengths(result.keys, at, key, heads * (count - at), LONG // 2)
        short = heads & (lengths < LONG)
        tl.store(short_runs.lengths + _append(short_runs, short, at, tables), lengths, short)
        heads &= lengths == LONG
    if tl.max(heads.to(tl.int32)) > 0:
        _append(long_runs, heads, at, tables)
